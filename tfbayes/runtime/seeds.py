"""Seeds. Every random stream of a run is derived from one pair, and no global state is used."""

from typing import Any

import numpy as np

from tfbayes.errors import ModelError


def root_seed(seed: Any) -> list[int]:
    """A user's seed (an int, a stateless pair or None) as a pair of non-negative ints."""
    if seed is None:
        return np.random.SeedSequence().generate_state(2).tolist()
    values = np.asarray(seed)
    if values.dtype.kind not in "iu" or values.shape not in ((), (2,)):
        raise ModelError(f"seed must be an int, a pair of ints or None, not {seed!r}.")
    return [value % 2**64 for value in ([0, values.item()] if not values.ndim else values.tolist())]


def derive(root: list[int], *path: int, count: int = 1) -> np.ndarray:
    """`count` stateless TensorFlow seeds, of shape [count, 2], for the stream named by `path`."""
    words = np.random.SeedSequence(root, spawn_key=path).generate_state(2 * count)
    return words.view(np.int32).reshape(count, 2)


def generator(seed: Any) -> np.random.Generator:
    return np.random.default_rng(root_seed(seed))


def next_seed(rng: np.random.Generator) -> np.ndarray:
    return rng.integers(-(2**31), 2**31, 2, dtype=np.int32)
