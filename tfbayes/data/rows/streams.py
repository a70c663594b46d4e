"""`Stream`: passes over a `tf.data.Dataset` or a `keras.utils.PyDataset`, as NumPy arrays."""

import copy
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from tfbayes.data.rows.files import stages_of
from tfbayes.errors import ModelError, private_member

_CHUNK_BYTES = 2**23
_ROWS_A_BATCH = 1024
# Python code can yield for ever without saying so.
_MOST_GENERATED_BATCHES = 200_000
_MOST_BATCHES = 2**32
EMPTY = "The dataset is empty. Check its filters, and drop_remainder."
_ENDLESS = "Pass num_rows, the length of one pass, or leave out repeat()."


def is_stream(value: Any) -> bool:
    is_keras = any(kind.__name__ == "PyDataset" for kind in type(value).__mro__)
    return is_keras or isinstance(value, tf.data.Dataset)


class Stream:
    """Each pass starts the source afresh.

    Args:
        x_rank: The number of axes in a batch of the first input, to tell batches from single rows.
        num_rows: Ends each pass after so many rows.
        num_inputs: If given, whatever comes beside that many inputs is dropped.
        keep: Maps a chunk to a mask of the rows to keep.

    Attributes:
        given: The source, as the user passed it.
        num_dropped: The rows that `keep` left out of the last whole pass.
    """

    def __init__(
        self,
        source: Any,
        x_rank: int,
        num_rows: int | None = None,
        num_inputs: int | None = None,
        keep: Callable[[tuple], np.ndarray] | None = None,
    ) -> None:
        self.given, self.is_cut_short, self.num_dropped = source, num_rows is not None, 0
        self._num_rows, self._num_inputs, self._keep = num_rows, num_inputs, keep
        self._may_be_empty = False
        self._is_tensorflow = isinstance(source, tf.data.Dataset)
        stages = [type(each).__name__ for each in stages_of(source)] if self._is_tensorflow else []
        self.mixes_rows = any("Shuffle" in name or "Interleave" in name for name in stages)
        is_generated = any("FlatMap" in name or "Generator" in name for name in stages)
        is_bounded = num_rows or not is_generated or source.cardinality() >= 0
        self._most_batches = _MOST_BATCHES if is_bounded else _MOST_GENERATED_BATCHES
        if num_rows is None and _is_endless(source):
            raise ModelError(
                f"The dataset repeats for ever, so its rows cannot be counted. {_ENDLESS}"
            )
        self._is_of_rows = self._is_tensorflow and not _is_batched(source.element_spec, x_rank)
        self._source = source.batch(_ROWS_A_BATCH) if self._is_of_rows else source

    @property
    def structure(self) -> tuple:
        """That of a chunk of a `tf.data.Dataset`."""
        spec = self.given.element_spec
        return spec if isinstance(spec, tuple) else (spec,)

    def on_shard(self, dataset: tf.data.Dataset) -> "Stream":
        """The same reading of a part of the source."""
        other = copy.copy(self)
        source = dataset.batch(_ROWS_A_BATCH) if self._is_of_rows else dataset
        vars(other).update(_source=source, _may_be_empty=True)
        return other

    def chunks(self) -> Iterator[tuple]:
        """One pass, as tuples like the source's elements, of several megabytes each."""
        dropped = 0
        for chunk in self._whole_chunks():
            if self._keep and not (is_kept := self._keep(chunk)).all():
                chunk, dropped = take(chunk, is_kept), dropped + int(np.sum(~is_kept))
            if length(chunk):
                yield chunk
        self.num_dropped = dropped

    def _whole_chunks(self) -> Iterator[tuple]:
        held: list[tuple] = []
        size, count, wanted = 0, 0, self._num_rows
        for batch in self._batches():
            if wanted is not None and count + length(batch) > wanted:
                batch = take(batch, slice(wanted - count))
            held.append(batch)
            size, count = size + num_bytes(batch), count + length(batch)
            if size >= _CHUNK_BYTES:
                chunk, held, size = joined(held), [], 0
                yield chunk
            if count == wanted:
                break
        if not (count or self._may_be_empty):
            raise ModelError(EMPTY)
        if wanted is not None and count < wanted:
            raise ModelError(
                f"num_rows is {wanted:,}, but the dataset ends after {count:,} rows. Leave it out."
            )
        if held:
            yield joined(held)

    def _batches(self) -> Iterator[tuple]:
        elements = self._source.as_numpy_iterator() if self._is_tensorflow else self._items()
        for count, element in enumerate(elements):
            if count == self._most_batches:
                raise ModelError(f"The dataset has not ended after {count:,} batches. {_ENDLESS}")
            is_pair = isinstance(element, tuple)
            if self._num_inputs is not None:
                has_more = is_pair and len(tf.nest.flatten(element)) > self._num_inputs
                yield (element[0] if has_more or (is_pair and len(element) == 1) else element,)
            else:
                yield element if is_pair else (element,)

    def _items(self) -> Iterator[Any]:
        count = _num_batches(self._source)
        try:
            for index in itertools.count() if count is None else range(count):
                yield tf.nest.map_structure(np.asarray, self._source[index])
        finally:
            self._source.on_epoch_end()


def length(rows: Any) -> int:
    return tf.nest.flatten(rows)[0].shape[0]


def num_bytes(rows: Any) -> int:
    return sum(part.nbytes for part in tf.nest.flatten(rows))


def take(rows: Any, which: Any) -> Any:
    """Some rows of a nest of arrays or tensors, by a slice or by their numbers."""

    def of_part(part: Any) -> Any:
        is_gather = isinstance(part, tf.Tensor) and not isinstance(which, slice)
        return tf.gather(part, which) if is_gather else part[which]

    return tf.nest.map_structure(of_part, rows)


def joined(parts: Iterable[Any]) -> Any:
    try:
        return tf.nest.map_structure(lambda *each: np.concatenate(each), *parts)
    except ValueError as error:
        raise ModelError(
            f"The dataset's rows differ in shape between batches: {error}. Pad them to one shape."
        ) from error


def _num_batches(source: Any) -> int | None:
    return len(source) if hasattr(source, "__len__") else source.num_batches


def _is_endless(source: Any) -> bool:
    if not isinstance(source, tf.data.Dataset):
        return _num_batches(source) is None
    if source.cardinality() != tf.data.UNKNOWN_CARDINALITY:
        return source.cardinality() == tf.data.INFINITE_CARDINALITY
    # A filter hides the length of what it is given, and so does a repeat of an unknown length.
    kind, inputs = type(source).__name__, private_member(source, "_inputs")()
    if "Repeat" in kind and private_member(source, "_count") < 0:
        return True
    return bool(inputs) and "Take" not in kind and all(map(_is_endless, inputs))


def _is_batched(spec: Any, x_rank: int) -> bool:
    shapes = [part.shape for part in tf.nest.flatten(spec)]
    if any(shape.rank == 0 for shape in shapes):
        return False
    if any(shape.rank is None or shape[0] is None for shape in shapes):
        return True
    return len({shape[0] for shape in shapes}) == 1 and shapes[0].rank >= x_rank
