"""`RowSource`: the rows of a problem as tensors, from memory or from a stream."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Protocol

import numpy as np
import tensorflow as tf

from tfbayes.data.rows.given import GivenRows
from tfbayes.data.rows.shards import Shard, Surveyed, gather_rows, rows_by_shard
from tfbayes.data.rows.streams import joined, length, num_bytes, take
from tfbayes.data.rows.survey import hashes
from tfbayes.data.rows.windows import Cursor, LatestWindow, Windows
from tfbayes.errors import ModelError
from tfbayes.runtime.replicas import Replicas

# Tensors by name, each with one entry a row: "x", "y", and those of the rest that apply.
Rows = dict[str, Any]
ROW_KEYS = ("x", "y", "row_weights", "soft_labels", "above", "below")
WINDOW_BYTES = 2**25


def rows_of(data: dict[str, Any]) -> Rows:
    return {key: data[key] for key in ROW_KEYS if key in data}


def row_bytes(rows: Any) -> int:
    return num_bytes(tf.nest.map_structure(np.asarray, take(rows, slice(1))))


def row_weights(rows: Rows) -> np.ndarray:
    return np.asarray(rows.get("row_weights", np.ones(length(rows))), np.float64)


class RowSource(Protocol):
    num_rows: int

    def parts(self) -> Iterator[Rows]:
        """One pass."""

    def own_count(self, replicas: Replicas) -> int:
        """About how many rows are this worker's."""

    def own_parts(self, replicas: Replicas, size: int | None = None) -> Iterator[Rows]:
        """One pass over this worker's rows, of which there may be none, `size` at a time."""

    def windows(self, batch_size: int, replicas: Replicas) -> Windows:
        """Every worker gets the same ones."""


class Resident:
    """Rows in memory. They are one part, and every window."""

    def __init__(self, rows: Rows) -> None:
        self._rows = rows
        self.num_rows = self.size = length(rows)

    def parts(self) -> Iterator[Rows]:
        yield self._rows

    def own_count(self, replicas: Replicas) -> int:
        return len(range(self.num_rows)[replicas.own_slice(self.num_rows)])

    def own_parts(self, replicas: Replicas, size: int | None = None) -> Iterator[Rows]:
        own, size = replicas.own_slice(self.num_rows), size or self.num_rows
        for start in range(own.start, own.stop, size):
            yield take(self._rows, slice(start, min(start + size, own.stop)))

    def windows(self, batch_size: int, replicas: Replicas) -> Windows:
        return self

    def at(self, index: int) -> Rows:
        return self._rows


class Streamed:
    """Rows that are read afresh for each pass, and turned into tensors by `read`.

    Args:
        example: Some rows as they are read, which can be wider than they come.
    """

    def __init__(
        self, surveyed: Surveyed, read: Callable[[GivenRows], Rows], example: Rows
    ) -> None:
        self._stream, found, self._shard = surveyed
        self.num_rows, self.fingerprint = found.num_rows, tf.constant(found.fingerprint)
        widest = max(row_bytes(example), row_bytes(found.rows))
        self._read, self._most = read, max(WINDOW_BYTES // widest, 1)

    def parts(self) -> Iterator[Rows]:
        """In two sizes at most, since a program is compiled for each."""
        return self.own_parts(Replicas())

    def own_count(self, replicas: Replicas) -> int:
        if shard := self._shard_for(replicas):
            return shard.counts[replicas.worker]
        return math.ceil(self.num_rows / replicas.num_workers)

    def own_parts(self, replicas: Replicas, size: int | None = None) -> Iterator[Rows]:
        shard, count = self._shard_for(replicas), replicas.num_workers
        chunks = self._checked_pass(shard, replicas)
        if count > 1 and not shard:  # By their contents, since each worker shuffles otherwise.
            chunks = (take(k, hashes(k) % np.uint64(count) == replicas.worker) for k in chunks)
        return map(self._read_part, _cut(chunks, size or self._most))

    def windows(self, batch_size: int, replicas: Replicas) -> Windows:
        size = math.ceil(min(self._most, self.num_rows) / batch_size) * batch_size
        shard = self._shard_for(replicas)
        cursor = Cursor(
            shard.stream if shard else self._stream,
            self.own_count(replicas) if shard else self.num_rows,
        )

        def window(index: int) -> Rows:
            if not shard:
                return self._read_part(joined(cursor.read(index * size, (index + 1) * size)))
            # A share from every shard, so that it is a fair sample however the files are sorted.
            ends = [rows_by_shard(shard.counts, k * size) for k in (index, index + 1)]
            read = partial(cursor.read, *(each[replicas.worker] for each in ends))
            return self._read_part(joined(gather_rows(replicas, shard.stream.structure, read)))

        return LatestWindow(size, window)

    def _shard_for(self, replicas: Replicas) -> Shard | None:
        if replicas.num_workers == 1 and self._shard and self._shard.is_private:
            raise ModelError(
                "This needs all rows on one worker, but with auto_shard_policy OFF each has only "
                'its own. Use a method with the strategy, and not split="chains".'
            )
        return self._shard if replicas.num_workers > 1 else None

    def _checked_pass(self, shard: Shard | None, replicas: Replicas) -> Iterator[tuple]:
        count, expected = 0, self.own_count(replicas) if shard else self.num_rows
        for chunk in (shard.stream if shard else self._stream).chunks():
            count += length(chunk)
            yield chunk
        if count != expected:
            raise ModelError(
                f"The dataset gave {expected:,} rows when the model was made, and gives {count:,} "
                "now. Make the model again, from files and filters that do not change."
            )

    def _read_part(self, part: tuple) -> Rows:
        try:
            return self._read(GivenRows(*part))
        except ModelError as error:
            raise ModelError(f"In a later part of the dataset: {error}") from error


def _cut(chunks: Iterator[tuple], size: int) -> Iterator[tuple]:
    """The same rows in parts of `size`, and then any that are left."""
    held, count = [], 0
    for chunk in chunks:
        held.append(chunk)
        count += length(chunk)
        if count >= size:
            rows, used = joined(held), count - count % size
            held, count = [joined([take(rows, slice(used, None))])], count - used
            yield from (take(rows, slice(at, at + size)) for at in range(0, used, size))
    if count:
        yield joined(held)
