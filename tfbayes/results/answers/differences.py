"""The ends of a finite difference for each row, close enough for the mean to be straight."""

from collections.abc import Callable

import numpy as np

from tfbayes.errors import ModelError

# The first step, in sds of the column, by the bytes of the model's floats.
_STEPS = {4: 2.0**-7, 8: 2.0**-20}
# A step is quartered until that changes the slope by less than this share.
_TOLERANCE, _MOST_QUARTERINGS = 0.05, 14
# In the spacing of the floats: the least step, and the rounding error of a mean.
_ROUNDING = 8


def ends(
    means: Callable[[np.ndarray], np.ndarray], at: np.ndarray, trained: np.ndarray, dtype: np.dtype
) -> np.ndarray:
    """The lower and upper ends, [2, row]. At a jump or an edge, the difference is one-sided.

    `means` maps the column's values to some means of each row, as [row, mean].
    """
    low, high, eps = trained.min(), trained.max(), _ROUNDING * np.finfo(dtype).eps
    # A power of two is added without rounding, unless it is below the values' own precision.
    size = (trained.std() or abs(high) or 1.0) * _STEPS[dtype.itemsize]
    first = 2.0 ** np.ceil(np.log2(np.maximum(size, 4 * eps * np.abs(at))))
    # A transform may end where the data end.
    is_inside, middle = (low <= at) & (at <= high) & (low < high), means(at)

    def moved(steps: np.ndarray) -> np.ndarray:
        return np.where(is_inside, (at + steps).clip(low, high), at + steps)

    def settled(steps: np.ndarray) -> np.ndarray:
        """On one side, each row's longest step that is short enough, or 0 if there is none."""
        found, is_open, before, last = np.zeros(len(at)), moved(steps) != at, None, steps
        for level in range(_MOST_QUARTERINGS):
            lengths = np.where(is_open, moved(steps) - at, 0)
            with np.errstate(all="ignore"):
                slopes = (means(at + lengths) - middle) / lengths[:, None]
                noise = eps * np.abs(middle).sum(1) / np.abs(lengths)
            if before is not None:
                change, own = (np.abs(each).sum(1) for each in (slopes - before, slopes))
                # Later slopes that are both 0 are only changes that rounding has lost.
                is_near = (change <= _TOLERANCE * own + noise) & ((own + change > 0) | (level == 1))
                is_near &= is_open & (np.abs(last) > 2 * np.abs(lengths))
                found[is_near], is_open = np.abs(last[is_near]), is_open & ~is_near
            before, last = slopes, lengths
            steps = np.where(is_open, lengths, steps) / 4
            if not (is_open := is_open & (np.abs(steps) >= eps * np.abs(at) / 4)).any():
                break
        return found

    steps = np.array([settled(-first), settled(first)])
    has_jump = ((steps == 0) & (moved(np.array([-first, first])) != at)).any(0)
    if not steps.any(0).all() or has_jump.sum() > max(len(at), len(trained)) / 2:
        where = at[np.argmax(has_jump)]
        raise ModelError(
            f"The mean has no slope at {where:g}: it jumps, or is vertical. Use contrast."
        )
    # Equal steps make the difference central. A one-sided one is less exact, so it is shorter.
    steps = np.where(steps.all(0), steps.min(0), steps / 4)
    return at + steps * [[-1], [1]]
