"""Whether a call is the one that made a checkpoint folder."""

import numpy as np

from tfbayes.annotations import Stored


def differences(stored: Stored, identity: Stored) -> list[str]:
    """The stored names whose values differ: JSON values exactly, and arrays beyond rounding."""
    return [k for k, new in identity.items() if k in stored and not is_same(stored[k], new)]


def is_close(new: np.ndarray, old: np.ndarray) -> bool:
    """Equal up to rounding, which differs between devices, and between two runs on one GPU."""
    tolerance = 1e-4 if np.float32 in (new.dtype, old.dtype) else 1e-6
    return new.shape == old.shape and np.allclose(new, old, tolerance, 10 * tolerance, True)


def is_same(old: Stored, new: Stored) -> bool:
    if isinstance(old, dict) and isinstance(new, dict):
        return old.keys() == new.keys() and not differences(old, new)
    if isinstance(old, list) and isinstance(new, list):
        return len(old) == len(new) and all(map(is_same, old, new))
    if isinstance(old, np.ndarray) and isinstance(new, np.ndarray):
        return is_close(new, old)
    return not isinstance(old, np.ndarray) and not isinstance(new, np.ndarray) and bool(old == new)
