"""Whether a call is the one that made a checkpoint folder."""

from typing import Any

import numpy as np

# For each option that is newer than format 1, the value that gives the behaviour from before it.
OLD_VALUES: dict[str, Any] = {
    "num_epochs": None,
    "batch_size": None,
    "temperature": None,
    "split": "chains",
}


def differences(stored: dict[str, Any], identity: dict[str, Any]) -> list[str]:
    """The names whose values differ: JSON values exactly, and arrays beyond rounding."""
    known = OLD_VALUES | stored
    return [name for name, new in identity.items() if name in known and not _same(known[name], new)]


def is_close(new: np.ndarray, old: np.ndarray) -> bool:
    """Equal up to rounding, which differs between devices, and between two runs on one GPU."""
    tolerance = 1e-4 if np.float32 in (new.dtype, old.dtype) else 1e-6
    return new.shape == old.shape and np.allclose(new, old, tolerance, 10 * tolerance, True)


def _same(old: Any, new: Any) -> bool:
    if isinstance(old, np.ndarray) and isinstance(new, np.ndarray):
        return is_close(new, old)
    return not isinstance(old, np.ndarray) and not isinstance(new, np.ndarray) and bool(old == new)
