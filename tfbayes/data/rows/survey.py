"""A first look at a stream: its count of rows, its fingerprint, and a fair sample of it.

Each row is known by a hash of its contents, so that nothing here depends on the rows' order.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfbayes.data.rows.streams import EMPTY, Stream, joined, length, num_bytes, take
from tfbayes.errors import ModelError, warn_at_caller
from tfbayes.runtime.memory import require_memory

# A stream up to this size is held in memory.
RESIDENT_BYTES = 2**27
_SAMPLE_BYTES, _LEAST_SAMPLED, _MOST_SAMPLED = 2**25, 256, 2**14
# With fewer distinct rows, their counts could look regular by chance.
_LEAST_DISTINCT = 16
# Shuffling before drop_remainder leaves out a few other rows in each pass.
_MOST_CHANGED = 0.15
# The share of the variance of y that may lie between chunks, beyond which the rows are in order.
_MOST_BETWEEN_CHUNKS = 0.2

# Chooses rows that a sample must not miss, such as the first of each category.
Pick = Callable[[tuple], np.ndarray]


class Survey(NamedTuple):
    """What a pass showed.

    Attributes:
        rows: All the rows, or else a sample of the distinct ones.
        counts: How often each row of a sample occurs. None if `rows` are all of them.
        is_shuffled: Whether another pass may bring the rows in another order.
        telling: The rows that a `Pick` chose from all, if there was one.
    """

    num_rows: int
    fingerprint: str
    rows: tuple
    counts: np.ndarray | None
    is_shuffled: bool
    telling: Any
    num_dropped: int


def hashes(rows: Any) -> np.ndarray:
    total = np.zeros(length(rows), np.uint64)
    with tf.device("CPU"):
        for part in tf.nest.flatten(rows):
            if part.size:
                own = tf.fingerprint(part).numpy().view(np.uint64)[:, 0]
                total = total * np.uint64(0x9E3779B97F4A7C15) + own
    return total


class Tally:
    """The distinct rows with the lowest hashes, and how often each has come."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.keys: np.ndarray = np.zeros(0, np.uint64)
        self.counts: np.ndarray = np.zeros(0)
        self.rows: Any = None

    def add(self, chunk: Any, keys: np.ndarray, counts: np.ndarray | None = None) -> None:
        """A `chunk` of None keeps no rows."""
        is_full = len(self.keys) == self.size
        low = np.flatnonzero(keys <= self.keys[-1]) if is_full else np.arange(len(keys))
        counts = np.concatenate([self.counts, np.ones(len(low)) if counts is None else counts[low]])
        found = np.unique(np.concatenate([self.keys, keys[low]]), True, True)
        self.keys, self.counts = found[0][: self.size], np.bincount(found[2], counts)[: self.size]
        if chunk is not None:
            rows = take(chunk, low) if self.rows is None else joined([self.rows, take(chunk, low)])
            self.rows = take(rows, found[1][: self.size])


class Totals(NamedTuple):
    """What adds up over the parts of a stream. `levels` has a row for each chunk."""

    num_rows: int
    num_bytes: int
    hash_sum: int
    num_dropped: int
    levels: list


class Look:
    """A pass over a stream, and another as far as it takes to see whether passes agree.

    Args:
        most_held: The stream is held if it has no more bytes than this.
    """

    def __init__(self, stream: Stream, most_held: float, pick: Pick | None) -> None:
        self.held: list[tuple] | None = []
        self.tally, self.telling = Tally(0), None
        count, size, total, levels, first_keys = 0, 0, 0, [], np.zeros(0)
        for chunk in stream.chunks():
            _check_finite(chunk, count)
            keys = hashes(chunk)
            if not count:
                fitting = _SAMPLE_BYTES * len(keys) // max(num_bytes(chunk), 1)
                first_keys = keys
                self.tally = Tally(int(np.clip(fitting, _LEAST_SAMPLED, _MOST_SAMPLED)))
            self.tally.add(chunk, keys)
            self.telling = pick and most_telling([self.telling, chunk], pick)
            levels.append(_level(chunk))
            count, size, total = count + len(keys), size + num_bytes(chunk), total + int(keys.sum())
            if most_held == math.inf:
                require_memory(3.0 * size, "Holding the dataset", "Pass a part of it, with take().")
            self.held = None if self.held is None or size > most_held else [*self.held, chunk]
        self.totals = Totals(count, size, total, stream.num_dropped, levels)
        is_reordered = count and _compare_passes(stream, self.tally, first_keys)
        self.is_shuffled = bool(is_reordered or stream.mixes_rows)


def most_telling(parts: list[Any], pick: Pick) -> tuple:
    """Of rows that tell the same, the one with the lowest hash, whatever their order."""
    rows = joined([each for each in parts if each is not None])
    rows = take(rows, np.argsort(hashes(rows)))
    return take(rows, pick(rows))


def survey(stream: Stream, whole: bool = False, pick: Pick | None = None) -> Survey:
    look = Look(stream, math.inf if whole else RESIDENT_BYTES, pick)
    return conclude(look.totals, look.tally, look.held, look.is_shuffled, look.telling)


def conclude(
    totals: Totals, tally: Tally, held: list[tuple] | None, is_shuffled: bool, telling: Any
) -> Survey:
    if not totals.num_rows:
        raise ModelError(EMPTY)
    _warn_of_repeats(tally.counts)
    if held is None:
        _warn_of_order(np.array(totals.levels))
    rows, counts = (tally.rows, tally.counts) if held is None else (joined(held), None)
    fingerprint = f"{totals.num_rows} rows, {totals.hash_sum % 2**64:x}"
    return Survey(
        totals.num_rows, fingerprint, rows, counts, is_shuffled, telling, totals.num_dropped
    )


def _check_finite(chunk: tuple, offset: int) -> None:
    for name, value in zip(("x", "y", "The sample weight"), chunk, strict=False):
        for part in tf.nest.flatten(value):
            if part.dtype.kind == "f" and not np.isfinite(part).all():
                raise ModelError(
                    f"{name} has a missing or infinite value in row "
                    f"{offset + np.argwhere(~np.isfinite(part))[0, 0]} of the dataset. Drop such "
                    "rows with filter(), or fill them in."
                )


def _compare_passes(stream: Stream, first: Tally, first_keys: np.ndarray) -> bool:
    """Warn if a second pass has other rows. Returns whether it has another order."""
    second = Tally(first.size)
    for chunk in stream.chunks():
        keys = hashes(chunk)
        if not len(second.keys) and np.array_equal(keys, first_keys):
            return False
        second.add(None, keys)
    shared = first.keys[first.keys <= second.keys[-1]]
    changed = 1 - np.isin(shared, second.keys).mean() if len(shared) else 1.0
    if changed > _MOST_CHANGED:
        warn_at_caller(
            f"Two passes over the dataset differ in {changed:.0%} of their rows, as they do under "
            "random augmentation. The posterior takes each row for an observation, so it would "
            "read those changes as noise in y. Pass the dataset without its augmentation.",
            UserWarning,
        )
    return True


def _warn_of_repeats(counts: np.ndarray) -> None:
    """Rows that are equal by chance have uneven counts, and those of a repeat have even ones."""
    if len(counts) < _LEAST_DISTINCT:
        return
    times = counts.mean() if np.ptp(counts) <= 1 else np.gcd.reduce(counts.astype(np.int64))
    if times > 1.3:
        warn_at_caller(
            f"The dataset's rows repeat, each about {times:.2g} times, as they do after repeat(). "
            f"Every copy counts as evidence, so the epistemic sd would be {times**0.5:.2g} times "
            "too small. Leave out repeat(), or pass num_rows, the length of one pass.",
            UserWarning,
        )


def _level(chunk: tuple) -> tuple[float, float, int]:
    """The mean and variance of the first column of y, and the number of rows."""
    y = tf.nest.flatten(chunk[1 if len(chunk) > 1 else 0])[0]
    column = y.reshape(len(y), -1)[:, 0] if y.dtype.kind in "biuf" else np.zeros(1)
    return column.mean(dtype=float), column.var(dtype=float), len(y)


def _warn_of_order(levels: np.ndarray) -> None:
    means, variances, sizes = levels.T
    between = np.average(np.square(means - np.average(means, weights=sizes)), weights=sizes)
    total = between + np.average(variances, weights=sizes)
    if between > (_MOST_BETWEEN_CHUNKS + 3 / sizes.mean()) * total:
        warn_at_caller(
            "The dataset's rows come in the order of y. It is too large to hold, so fit_vi and "
            "sample can shuffle only a part at a time, and will lean towards the last part. "
            "Shuffle the files or the rows before they are stored.",
            UserWarning,
        )
