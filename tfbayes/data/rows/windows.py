"""Windows: a stream, repeated without end and held a stretch at a time, for mini-batches."""

from collections.abc import Callable, Iterator
from typing import Any, Protocol

import tensorflow as tf

from tfbayes.data.rows.streams import EMPTY, Stream, length, take
from tfbayes.errors import InferenceError


class Windows(Protocol):
    """The rows, repeated without end and cut into windows of `size`, to draw mini-batches from."""

    size: int

    def at(self, index: int) -> dict[str, Any]: ...


class LatestWindow:
    def __init__(self, size: int, read: Callable[[int], dict[str, Any]]) -> None:
        self.size, self._read, self._index = size, read, -1
        self._rows: dict[str, Any] = {}

    def at(self, index: int) -> dict[str, Any]:
        if index != self._index:
            self._rows = {}  # So that two are not held at once.
            self._rows, self._index = self._read(index), index
        return self._rows


class Cursor:
    """A place in a stream of `num_rows` that is repeated without end."""

    def __init__(self, stream: Stream, num_rows: int) -> None:
        self._stream, self._num_rows, self._place = stream, num_rows, -1

    def read(self, start: int, stop: int) -> list[tuple]:
        """Quick from where the last call stopped. Any other place is found by reading up to it."""
        if start != self._place and start < stop:
            self._chunks, self._place = self._endless(start % self._num_rows), start
            self._rest: tuple | None = None
        found = []
        while start < stop:
            chunk = self._rest or next(self._chunks)
            found.append(take(chunk, slice(stop - start)))
            self._rest = (
                take(chunk, slice(stop - start, None)) if length(chunk) > stop - start else None
            )
            start = self._place = start + length(found[-1])
        return found

    def _endless(self, skip: int) -> Iterator[tuple]:
        while True:  # It is read for as long as the run lasts.
            chunk = None
            try:
                for chunk in self._stream.chunks():
                    if skip < length(chunk):
                        yield take(chunk, slice(skip, None))
                    skip = max(skip - length(chunk), 0)
            except tf.errors.OpError as error:
                raise InferenceError(f"Reading the dataset failed: {error.message}") from error
            if chunk is None:
                raise InferenceError(f"Reading the dataset failed. {EMPTY}")
