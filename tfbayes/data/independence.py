"""Checking that rows stand alone: what is computed for one does not depend on the others."""

from collections.abc import Callable

import numpy as np

from tfbayes.annotations import Nest
from tfbayes.data.rows.nests import length, take
from tfbayes.errors import ModelError


def rows_stand_alone(at_rows: Callable[[np.ndarray], Nest], count: int, resized: bool) -> bool:
    """Whether `at_rows`, given the places of some rows, gives each what it gives among all.

    The other rows are left out if `resized`. Otherwise they are overwritten with one that is kept,
    for a function that closes over arrays with a value for each of the `count` rows.
    """
    places = np.arange(count)
    before = np.reshape(at_rows(places), (count, -1))
    sizes = np.where(np.isfinite(before), np.abs(before), 0).mean(0)
    half = np.random.default_rng(0).permutation(count) < count // 2
    # Both halves in turn, so that the row which holds a maximum is missing once.
    for kept in (half, ~half) if count > 1 else ():
        chosen = places[kept] if resized else np.where(kept, places, np.argmax(kept))
        after = np.reshape(at_rows(chosen), (len(chosen), -1))[slice(None) if resized else kept]
        if not np.allclose(after, before[kept], 1e-4, 1e-5 * sizes, equal_nan=True):
            return False
    return True


def require_rows_stand_alone(by_row: Callable[[Nest], Nest], x: Nest, name: str) -> None:
    if not rows_stand_alone(lambda places: by_row(take(x, places)), length(x), False):
        raise ModelError(
            f"What {name} gives for one row changes with the other rows of x, but each row must "
            "not depend on other rows: predictions and mini-batches see other ones. Compute a "
            "mean, a scale or a lag beforehand, and use it as a constant or a column."
        )
