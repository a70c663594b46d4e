"""`Stream`: passes over a `tf.data.Dataset` or a `keras.utils.PyDataset`, as NumPy arrays."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property
from typing import Any

import numpy as np
import tensorflow as tf

from tfbayes.annotations import Nest
from tfbayes.data.rows import limits
from tfbayes.data.rows.nests import as_arrays, length, take
from tfbayes.data.rows.pipelines import ends_in_batches, has_stage, is_endless
from tfbayes.errors import ModelError

_ROWS_A_BATCH, _ROWS_OF_UNKNOWN_SIZE = 1024, 256
# Python code can yield for ever without saying so.
_MOST_GENERATED_BATCHES = 200_000
EMPTY = "The dataset is empty. Check its filters, and drop_remainder."
_ENDLESS = (
    "Pass num_rows, the length of one pass, to a Model or a network. Or leave out repeat(), and "
    "give make_csv_dataset num_epochs=1."
)
_RAGGED = "If its rows differ in shape between batches, pad them to one shape."
_as_written = tf.autograph.experimental.do_not_convert


def is_dataset(value: Any) -> bool:
    is_keras = any(kind.__name__ == "PyDataset" for kind in type(value).__mro__)
    return is_keras or isinstance(value, tf.data.Dataset)


@dataclass(frozen=True, eq=False)
class Stream:
    """A dataset whose rows come as tuples of arrays. Each pass starts it afresh."""

    source: tf.data.Dataset
    x_rank: int  # The number of axes in a batch of the first input, to tell batches from rows.
    num_rows: int | None = None  # Ends each pass after so many rows.
    num_inputs: int | None = None  # If given, whatever comes beside that many inputs is dropped.
    filters: tuple[Callable[[tuple], np.ndarray], ...] = ()  # Each gives a mask of rows to keep.
    columns: tuple[str, ...] = ()  # The names of the only columns that matter, if they are known.

    @property
    def mixes_rows(self) -> bool:
        return has_stage(self.source, "Shuffle", "Interleave")

    @property
    def has_own_files(self) -> bool:
        """Whether it is this worker's alone, which is what OFF means in `tf.distribute`."""
        policy = self.source.options().experimental_distribute.auto_shard_policy
        return policy == tf.data.experimental.AutoShardPolicy.OFF

    @property
    def structure(self) -> tuple:
        """The nesting of the tuples that a pass gives."""
        return self._as_tuple(self._batched.element_spec)

    @property
    def num_elements(self) -> float | Fraction:
        """How many of the source's rows or batches a pass takes, at the most."""
        if self.num_rows is None or not _is_batched(self.source, self.x_rank):
            return self.num_rows or math.inf
        return Fraction(self.num_rows, max([1, *map(length, _read(self.source.take(2)))]))

    def where(self, keep: Callable[[tuple], np.ndarray]) -> "Stream":
        return replace(self, filters=(*self.filters, keep))

    def chunks(self) -> Iterator[tuple]:
        """One pass, several megabytes at a time."""
        return (chunk for chunk, _ in self.counted_chunks() if length(chunk))

    def counted_chunks(self) -> Iterator[tuple[tuple, int]]:
        """The same pass, with the number of rows that the filters dropped from each chunk."""

        @_as_written
        def labelled(index: tf.Tensor, rows: Nest) -> tuple[tf.Tensor, Nest]:
            """Mark each row with its batch's number and its shape, which `rebatch` forgets."""
            shapes = [tf.shape(part, tf.int64) for part in tf.nest.flatten(rows)]
            label = tf.concat([[index], *(shape[1:] for shape in shapes)], 0)
            return tf.repeat(label[None], shapes[0][0], 0), rows

        is_unbounded = not self.num_rows and self.source.cardinality() < 0
        may_not_end = is_unbounded and has_stage(self.source, "FlatMap")
        most = _MOST_GENERATED_BATCHES if may_not_end else 2**62
        batches, shapes = self._batched.take(most + 1).enumerate().map(labelled), None
        for labels, element in _read(batches.rebatch(self._chunk_rows)):
            if labels[-1, 0] == most:
                raise ModelError(f"The dataset has not ended after {most:,} batches. {_ENDLESS}")
            shapes = labels[0, 1:] if shapes is None else shapes
            if not np.array_equiv(labels[:, 1:], shapes):
                raise ModelError(f"The dataset cannot be read as one table. {_RAGGED}")
            chunk = self._as_tuple(element)
            for keep in self.filters:
                chunk = take(chunk, keep(chunk))
            yield chunk, len(labels) - length(chunk)

    def parts(self, size: int) -> Iterator[tuple]:
        """One pass, in parts of exactly `size` rows and then one of any that are left."""
        return map(self._as_tuple, _read(self._kept.rebatch(size)))

    def repeated(self, skipped: int, sizes: list[int]) -> Iterator[tuple]:
        """Parts of the given `sizes` from the rows repeated without end, after `skipped` rows."""
        whole, rest = divmod(skipped, self._chunk_rows)
        before = [self._chunk_rows] * whole + [rest] * bool(rest)
        dataset = self._kept.repeat().rebatch(before + sizes).skip(len(before))
        return map(self._as_tuple, _read(dataset))

    @cached_property
    def _batched(self) -> tf.data.Dataset:
        is_batched = _is_batched(self.source, self.x_rank)
        batches = self.source if is_batched else self.source.batch(_ROWS_A_BATCH)
        if (count := self.num_rows) is None:
            return batches

        @_as_written
        def cut(index: tf.Tensor, rows: Nest) -> Nest:
            return take(rows, slice(count - index * _ROWS_A_BATCH))

        return batches.rebatch(_ROWS_A_BATCH).take(-(-count // _ROWS_A_BATCH)).enumerate().map(cut)

    @cached_property
    def _kept(self) -> tf.data.Dataset:
        return _generated(self.chunks, self.structure) if self.filters else self._batched

    @property
    def _chunk_rows(self) -> int:
        specs = tf.nest.flatten(self._batched.element_spec)
        if not all(spec.shape[1:].is_fully_defined() for spec in specs):
            return _ROWS_OF_UNKNOWN_SIZE
        row_bytes = sum(spec.shape[1:].num_elements() * spec.dtype.size for spec in specs)
        return max(limits.CHUNK_BYTES // max(row_bytes, 1), 1)

    def _as_tuple(self, element: Nest) -> tuple:
        if not isinstance(element, tuple):
            return (element,)
        if self.num_inputs is None:
            return element
        has_targets = len(tf.nest.flatten(element)) > self.num_inputs
        return (element[0] if has_targets or len(element) == 1 else element,)


def stream_of(
    dataset: Any, x_rank: int, num_rows: int | None = None, num_inputs: int | None = None
) -> Stream:
    """The user's dataset as a `Stream`. One that has no end needs `num_rows`."""
    if isinstance(dataset, tf.data.Dataset):
        has_no_end = is_endless(dataset)
    else:
        count = len(dataset) if hasattr(dataset, "__len__") else dataset.num_batches
        dataset, has_no_end = _from_keras(dataset, count), count is None
    if has_no_end and num_rows is None:
        raise ModelError(f"The dataset repeats for ever, so its rows cannot be counted. {_ENDLESS}")
    return Stream(dataset, x_rank, num_rows, num_inputs)


def _from_keras(dataset: Any, num_batches: int | None) -> tf.data.Dataset:
    def batch(index: int) -> Nest:
        return as_arrays(_with_tuples(dataset[index]))

    def batches() -> Iterator[Nest]:
        try:
            yield from map(batch, itertools.islice(itertools.count(), num_batches))
        finally:
            dataset.on_epoch_end()

    if num_batches == 0:
        raise ModelError(EMPTY)
    return _generated(batches, tf.nest.map_structure(tf.constant, batch(0)))


def _with_tuples(value: Any) -> Any:
    """`tf.data` would take a list of arrays for one array."""
    return tuple(map(_with_tuples, value)) if isinstance(value, list | tuple) else value


def _generated(batches: Callable[[], Iterator[Nest]], like: Nest) -> tf.data.Dataset:
    def spec(part: tf.Tensor | tf.TensorSpec) -> tf.TensorSpec:
        return tf.TensorSpec(tf.TensorShape([None]).concatenate(part.shape[1:]), part.dtype)

    specs = tf.nest.map_structure(spec, like)
    return tf.data.Dataset.from_generator(batches, output_signature=specs)


def _read(dataset: tf.data.Dataset) -> Iterator[Nest]:
    try:
        yield from dataset.as_numpy_iterator()
    except tf.errors.OpError as error:
        raise ModelError(
            f"Reading the dataset failed: {error.message}\nCheck its files and their parsing. "
            + _RAGGED
        ) from error


def _is_batched(dataset: tf.data.Dataset, x_rank: int) -> bool:
    shapes = [part.shape for part in tf.nest.flatten(dataset.element_spec)]
    if any(shape.rank == 0 for shape in shapes):
        return False
    if any(shape.rank is None or shape[0] is None for shape in shapes):
        return True
    # With drop_remainder, a batch of plain columns has the shape of one row of vectors.
    is_of_columns = shapes[0].rank == 1 and x_rank <= 2 and ends_in_batches(dataset)
    return len({shape[0] for shape in shapes}) == 1 and (shapes[0].rank >= x_rank or is_of_columns)
