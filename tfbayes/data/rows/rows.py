"""`Rows`: a model's rows, whether they are held in memory or streamed from a dataset."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfbayes.annotations import Nest
from tfbayes.data.rows import limits
from tfbayes.data.rows.nests import Batch, hashes, joined, length, row_bytes, row_weights, take
from tfbayes.data.rows.shards import Shard, gather_rows, rows_by_shard
from tfbayes.data.rows.streams import Stream
from tfbayes.errors import InferenceError, ModelError
from tfbayes.runtime.replicas import Replicas

# The sizes of this many windows are worked out at a time.
_WINDOWS_PLANNED = 4096


class Given(NamedTuple):
    """Some rows in the user's own form, before they are encoded."""

    x: Any
    y: Any = None
    row_weights: Any = None
    censored: Any = None


class Source(NamedTuple):
    """A dataset that is too large to hold."""

    stream: Stream
    num_rows: int
    fingerprint: str  # A hash of all its rows, which does not depend on their order.
    counts: np.ndarray  # How many rows each sampled row counts for, up to a common factor.
    shard: Shard | None  # This worker's files, if the workers could split them.
    row_bytes: int
    is_sorted: bool  # Whether the rows come in the order of y.


@dataclass(frozen=True, eq=False)
class Rows:
    """A model's rows: `Given` values when opened, and a `Batch` of tensors once `encoded`."""

    sample: Nest  # All the rows or, if they are streamed from a `source`, a random sample.
    source: Source | None = None
    order: np.ndarray | None = None  # Each row's first position, if a shuffled dataset was sorted.
    encode: Callable[[Given], Nest] = lambda given: given
    hash_order: np.ndarray | None = None  # Sorts the rows by hash, if they were moved from that.

    def encoded(self, encode: Callable[[Given], Batch]) -> "Rows":
        return replace(self, sample=encode(self.sample), encode=encode)

    @property
    def count(self) -> int:
        return self.source.num_rows if self.source else length(self.sample)

    def weighted_sample(self) -> Batch:
        """The encoded sample, with `row_weights` that make it represent all the rows."""
        if self.source is None:
            return self.sample
        weights = row_weights(self.sample) * self.source.counts
        return self.sample | {"row_weights": tf.constant(weights, self.sample["y"].dtype)}

    def own_count(self, replicas: Replicas) -> int:
        """About how many rows are this worker's."""
        if shard := self._shard_for(replicas):
            return shard.counts[replicas.worker]
        own = range(self.count)[replicas.own_slice(self.count)]
        return math.ceil(self.count / replicas.num_workers) if self.source else len(own)

    def parts(self, replicas: Replicas | None = None, size: int | None = None) -> Iterator[Batch]:
        """One pass over this worker's rows, of which there may be none, `size` at a time."""
        replicas = replicas or Replicas()
        if self.source is None:
            own, size = replicas.own_slice(self.count), size or self.count
            for start in range(own.start, own.stop, size):
                yield take(self.sample, slice(start, min(start + size, own.stop)))
            return
        shard = self._shard_for(replicas)
        stream, seen = shard.stream if shard else self.source.stream, []

        def is_own(rows: tuple) -> np.ndarray:
            seen.append(length(rows))
            return hashes(rows) % np.uint64(replicas.num_workers) == replicas.worker

        # Without a shard, rows are dealt out by hash, since each worker shuffles in its own way.
        is_dealt = replicas.num_workers > 1 and not shard
        for part in (stream.where(is_own) if is_dealt else stream).parts(size or self._part_size):
            seen += [] if is_dealt else [length(part)]
            yield self._encode_part(part)
        expected = self.own_count(replicas) if shard else self.count
        if (count := sum(seen)) != expected:
            raise ModelError(
                f"The dataset gave {expected:,} rows when the model was made, and gives {count:,} "
                "now. Make the model again, from files and filters that do not change."
            )

    def window_size(self, batch_size: int) -> int:
        """The number of rows that mini-batches are shuffled within: all, if they are held."""
        if self.source is None:
            return self.count
        if self.source.is_sorted:
            raise ModelError(
                "The dataset's rows come in the order of y, and it is too large to hold, so "
                "mini-batches would lean towards its last part. Shuffle the rows before they are "
                "stored, or interleave the files. Or use fit_laplace, which needs no order."
            )
        return math.ceil(min(self._part_size, self.count) / batch_size) * batch_size

    def windows(self, size: int, first: int, replicas: Replicas) -> Iterator[Batch]:
        """A stream repeated without end and cut into windows, from number `first` on.

        Every worker gets the same ones. Each has its share of every shard, so that it is a fair
        sample however the files are sorted.
        """
        assert self.source
        shard = self._shard_for(replicas)
        stream = shard.stream if shard else self.source.stream
        counts = shard.counts if shard else [self.count]
        worker = replicas.worker if shard else 0
        while True:
            numbers = range(first, first + _WINDOWS_PLANNED + 1)
            ends = [rows_by_shard(counts, k * size)[worker] for k in numbers]
            own = _repeated(stream, ends[0] % max(counts[worker], 1), np.diff(ends).tolist())
            for _ in range(_WINDOWS_PLANNED):
                read = gather_rows(replicas, stream.structure, own.__next__) if shard else next(own)
                yield self._encode_part(joined(read))
            first = numbers[-1]

    @property
    def _part_size(self) -> int:
        assert self.source
        widest = max(self.source.row_bytes, row_bytes(self.sample))  # As read, or as encoded.
        return max(limits.WINDOW_BYTES // widest, 1)

    def _shard_for(self, replicas: Replicas) -> Shard | None:
        shard = self.source.shard if self.source else None
        if replicas.num_workers == 1 and shard and shard.is_private:
            raise ModelError(
                "This needs all rows on one worker, but with auto_shard_policy OFF each has only "
                'its own. Use a method with the strategy, and not split="chains".'
            )
        return shard if replicas.num_workers > 1 else None

    def _encode_part(self, part: tuple) -> Batch:
        try:
            return self.encode(Given(*part))
        except ModelError as error:
            raise ModelError(f"In a later part of the dataset: {error}") from error


def _repeated(stream: Stream, skipped: int, sizes: list[int]) -> Iterator[list[tuple]]:
    """For each of the `sizes`, a list of one part with so many rows, or an empty list for 0."""
    parts = stream.repeated(skipped, [*filter(None, sizes)]) if any(sizes) else iter(())
    try:
        for size in sizes:
            yield [next(parts)] if size else []
    except (ModelError, StopIteration) as error:  # The run is under way.
        message = str(error) or "Reading the dataset failed: it is now empty."
        raise InferenceError(message) from error
