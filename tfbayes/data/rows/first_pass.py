"""The first pass over a stream: its number of rows, its fingerprint, and a random sample of it.

Each row is identified by a hash of its contents, so that nothing here depends on the rows' order.
"""

import hashlib
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tfbayes.annotations import Nest
from tfbayes.data.rows import limits
from tfbayes.data.rows.nests import hashes, joined, length, num_bytes, row_bytes, take
from tfbayes.data.rows.pipelines import takes_at_random
from tfbayes.data.rows.streams import EMPTY, Stream
from tfbayes.errors import ModelError
from tfbayes.runtime.memory import require_memory

# With fewer distinct rows, their counts could look regular by chance.
_LEAST_DISTINCT = 16
# Shuffling before drop_remainder leaves out a few other rows in each pass.
_MOST_CHANGED = 0.15
# The share of the variance of y that may lie between chunks, beyond which the rows are sorted.
_MOST_BETWEEN_CHUNKS = 0.2

# Gives the places of the rows that a sample must not miss, such as the first of each category.
Require = Callable[[tuple], np.ndarray]


class Totals(NamedTuple):
    """Sums that add up over a stream's shards. `moments` lists `_moments_of_y` by chunk."""

    num_rows: int
    num_bytes: int
    hash_sum: int
    num_dropped: int
    moments: list


class Survey(NamedTuple):
    """What the first pass showed, once the workers have combined theirs."""

    num_rows: int
    fingerprint: str
    rows: tuple  # All the rows, or else a sample of the distinct ones.
    counts: np.ndarray | None  # How often each sampled row occurs. None if `rows` are all of them.
    is_shuffled: bool  # Whether another pass may bring the rows in another order.
    required: tuple | None  # The rows that a `Require` chose from all, if there was one.
    num_dropped: int
    copies: float  # How many times every row seems to be repeated.
    is_sorted: bool  # Whether the rows are streamed, and come in the order of y.


class HashSample:
    """A bottom-k sample: the `size` distinct rows with the lowest hashes, and their counts."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.keys: np.ndarray = np.zeros(0, np.uint64)
        self.counts: np.ndarray = np.zeros(0)
        self.rows: Nest = None

    def add(self, chunk: Nest, keys: np.ndarray, counts: np.ndarray | None = None) -> None:
        """With a `chunk` of None, only the hashes and counts are kept."""
        is_full = len(self.keys) == self.size
        low = np.flatnonzero(keys <= self.keys[-1]) if is_full else np.arange(len(keys))
        counts = np.concatenate([self.counts, np.ones(len(low)) if counts is None else counts[low]])
        distinct, first, inverse = np.unique(np.concatenate([self.keys, keys[low]]), True, True)
        self.keys, self.counts = distinct[: self.size], np.bincount(inverse, counts)[: self.size]
        if chunk is not None:
            rows = take(chunk, low) if self.rows is None else joined([self.rows, take(chunk, low)])
            self.rows = take(rows, first[: self.size])


class FirstPass:
    """Counts a stream's rows, and holds them if they take no more than `most_held` bytes."""

    def __init__(self, stream: Stream, most_held: float) -> None:
        self.held: list[tuple] | None = []  # The chunks, or None if they are too large.
        self.digests: list[bytes] = []  # By chunk, to tell if a later pass has the same order.
        self.num_rows = self.num_bytes = self.num_dropped = 0
        for chunk, dropped in stream.counted_chunks():
            self.num_dropped += dropped
            if not length(chunk):
                continue
            keys = hashes(chunk)
            self._visit(chunk, keys)
            self.digests.append(digest(keys))
            self.num_rows += len(keys)
            self.num_bytes += num_bytes(chunk)
            if most_held == math.inf:
                remedy = "Pass a part of it, with take()."
                require_memory(3.0 * self.num_bytes, "Holding the dataset", remedy)
            self.held = [*(self.held or ()), chunk] if self.num_bytes <= most_held else None
        if stream.num_rows and self.num_rows < stream.num_rows:
            raise ModelError(
                f"num_rows is {stream.num_rows:,}, but the dataset ends after {self.num_rows:,} "
                "rows. Leave it out."
            )

    def _visit(self, chunk: tuple, keys: np.ndarray) -> None:
        pass


class SamplingPass(FirstPass):
    """A first pass over training rows, which also checks and samples them.

    A second pass then runs until it is clear whether the two passes agree.
    """

    def __init__(self, stream: Stream, most_held: float, require: Require | None) -> None:
        self.sample = HashSample(0)
        self.required: tuple | None = None
        self._require, self._hash_sum = require, 0
        self._moments: list[tuple[float, float, int]] = []
        super().__init__(stream, most_held)
        counts = self.num_rows, self.num_bytes, self._hash_sum, self.num_dropped
        self.totals = Totals(*counts, self._moments)
        self.is_shuffled = bool(self.num_rows and self._is_reordered(stream)) or stream.mixes_rows

    def _visit(self, chunk: tuple, keys: np.ndarray) -> None:
        _check_finite(chunk, self.num_rows)
        if not self.num_rows:
            fitting = limits.SAMPLE_BYTES // max(row_bytes(chunk), 1)
            self.sample = HashSample(min(max(fitting, limits.LEAST_SAMPLED), limits.MOST_SAMPLED))
        self.sample.add(chunk, keys)
        if self._require:
            self.required = required_rows([*filter(None, [self.required]), chunk], self._require)
        self._moments.append(_moments_of_y(chunk))
        self._hash_sum += int(keys.sum())

    def _is_reordered(self, stream: Stream) -> bool:
        """Whether a second pass has another order. Refuse it if that pass has other rows."""
        second = HashSample(self.sample.size)
        for keys in map(hashes, stream.chunks()):
            if not len(second.keys) and digest(keys) == self.digests[0]:
                return False
            second.add(None, keys)
        if not len(second.keys):
            raise ModelError(f"{EMPTY} It gave rows once, but it must give them at every pass.")
        last = min(self.sample.keys[-1], second.keys[-1])
        _, ours, theirs = np.intersect1d(self.sample.keys, second.keys, True, True)
        shared = np.minimum(self.sample.counts[ours], second.counts[theirs]).sum()
        changed = 1 - shared / max(self.sample.counts[self.sample.keys <= last].sum(), 1)
        if changed and takes_at_random(stream.source):
            raise ModelError(
                "The dataset takes or skips rows after shuffle(), so each pass has other rows, and "
                "a split into training and test rows leaks. Shuffle last, or pass "
                "reshuffle_each_iteration=False and a seed."
            )
        if changed > _MOST_CHANGED:
            raise ModelError(
                f"Two passes over the dataset differ in {changed:.0%} of their rows, but a "
                "posterior is of one set of observations. If that is random augmentation, train "
                "the network on the augmented dataset, and pass the one from before that map() "
                "here. Or augment with Keras layers, such as RandomFlip, which act only in "
                "training. Otherwise leave out drop_remainder, or whatever picks rows at random."
            )
        return True


def digest(keys: np.ndarray) -> bytes:
    return hashlib.sha256(keys.tobytes()).digest()


def required_rows(parts: list[tuple], require: Require) -> tuple:
    """Keep one row for each category. Break ties by hash, so that row order does not matter."""
    rows = joined(parts)
    rows = take(rows, np.argsort(hashes(rows)))
    return take(rows, require(rows))


def survey(stream: Stream, most_held: float, require: Require | None) -> Survey:
    found = SamplingPass(stream, most_held, require)
    return conclude(found.totals, found.sample, found.held, found.is_shuffled, found.required)


def conclude(
    totals: Totals, sample: HashSample, held: Nest, is_shuffled: bool, required: tuple | None
) -> Survey:
    """The survey of all rows. `held` has all the chunks, or is None."""
    if not totals.num_rows:
        raise ModelError(EMPTY)
    rows, counts = (sample.rows, sample.counts) if held is None else (joined(held), None)
    fingerprint = f"{totals.num_rows} rows, {totals.hash_sum % 2**64:x}"
    is_sorted = held is None and _is_sorted(np.array(totals.moments))
    faults = totals.num_dropped, _copies_of_each(sample.counts), is_sorted
    return Survey(totals.num_rows, fingerprint, rows, counts, is_shuffled, required, *faults)


def _check_finite(chunk: tuple, offset: int) -> None:
    for name, value in zip(("x", "y", "The sample weight"), chunk, strict=False):
        for part in tf.nest.flatten(value):
            if part.dtype.kind == "f" and not np.isfinite(part).all():
                raise ModelError(
                    f"{name} has a missing or infinite value in row "
                    f"{offset + np.argwhere(~np.isfinite(part))[0, 0]} of the dataset. Drop such "
                    "rows with filter(), or fill them in."
                )


def _copies_of_each(counts: np.ndarray) -> float:
    """How often all rows repeat. `repeat()` gives equal counts, unlike duplicates by chance."""
    if len(counts) < _LEAST_DISTINCT:
        return 1
    if counts.min() < 2:  # Chance would not give so many pairs without a triple.
        pairs = np.sum(counts == 2)
        return (
            counts.mean() if counts.max() == 2 and pairs**2 > _LEAST_DISTINCT * len(counts) else 1
        )
    return counts.mean() if np.ptp(counts) <= 1 else np.gcd.reduce(counts.astype(np.int64))


def _moments_of_y(chunk: tuple) -> tuple[float, float, int]:
    """The mean and variance of the first column of y, and the number of rows."""
    y = tf.nest.flatten(chunk[1 if len(chunk) > 1 else 0])[0]
    column = y.reshape(len(y), -1)[:, 0]
    column = column if column.dtype.kind in "biuf" else hashes(column) / 2.0**64
    return column.mean(dtype=float), column.var(dtype=float), len(y)


def _is_sorted(moments: np.ndarray) -> bool:
    means, variances, sizes = moments.T
    between = np.average(np.square(means - np.average(means, weights=sizes)), weights=sizes)
    total = between + np.average(variances, weights=sizes)
    return bool(between > (_MOST_BETWEEN_CHUNKS + 3 / sizes.mean()) * total)
