"""Users' data as checked tensors, read the same way for fitting and for predicting."""

import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import pandas as pd
import tensorflow as tf

from tfbayes.annotations import Nest
from tfbayes.data import columns
from tfbayes.data.alignment import check_rows
from tfbayes.data.frames import as_pandas, is_container
from tfbayes.data.table import Table, TableSchema, tidy_name
from tfbayes.errors import FunctionError, ModelError

Choice = TypeVar("Choice")
Made = TypeVar("Made")

_MOST_READERS = 24


def to_array(value: Any, name: str) -> np.ndarray:
    """A numeric array, checked to be finite."""
    if value is None:
        raise ModelError(f"{name} is None. Pass an array or a DataFrame.")
    if isinstance(value, pd.DataFrame) and value.shape[1]:
        return np.stack([columns.numbers(part) for _, part in value.items()], 1)
    if isinstance(value, pd.Series):
        return columns.numbers(value if value.name is not None else value.rename(name))
    try:
        array = np.asarray(value)
        if np.ma.is_masked(value):
            array = value.astype(float).filled(np.nan)
        if array.dtype.kind == "O":
            array = array.astype(float)
        if array.dtype.kind not in "biuf":
            raise TypeError(f"its type is {array.dtype}")
    except (TypeError, ValueError) as error:
        raise ModelError(
            f"{name} must be an array of numbers, but {error}. Pass text and categories in a "
            "DataFrame."
        ) from error
    if not np.isfinite(array).all():
        place = np.argwhere(~np.isfinite(np.atleast_1d(array)))[0]
        column = f", column {place[1]}" if len(place) > 1 else ""
        raise ModelError(
            f"{name} has a missing or infinite value in row {place[0]}{column}. Drop such rows or "
            "fill them in."
        )
    return array


def _to_text(value: Any, name: str) -> np.ndarray:
    """An array of `str` or `bytes` objects."""
    array = np.asarray(value, object)
    is_text = np.vectorize(lambda each: isinstance(each, str | bytes), otypes=[bool])(array)
    if not is_text.all():
        place = tuple(np.argwhere(~np.atleast_1d(is_text))[0])
        raise ModelError(
            f"{name} must be text, but has {np.atleast_1d(array)[place]!r} in row {place[0]}. Fill "
            "in missing values, and convert numbers with astype(str)."
        )
    return array


def cast(array: np.ndarray, dtype: tf.DType, name: str) -> tf.Tensor:
    """`array` as a tensor of `dtype`, unless that would change a value beyond rounding."""
    with np.errstate(all="ignore"):
        converted = array.astype(dtype.as_numpy_dtype, copy=False)
    changed = ~np.isfinite(converted) if dtype.is_floating else converted != array
    if changed.any():
        place = tuple(np.argwhere(np.atleast_1d(changed))[0])
        raise ModelError(
            f"{name} has the value {np.atleast_1d(array)[place]} in row {place[0]}, which the "
            f"model's {dtype.name} cannot hold. Correct it, or give the model another dtype."
        )
    return tf.constant(converted)


@dataclass(frozen=True)
class Reader:
    """Reads data shaped like an example: an array, a DataFrame, or a dict or tuple of them."""

    name: str
    spec: Nest  # A `TensorSpec` for an array; for a container, a dict or tuple of readers.
    table: TableSchema | None = None  # The columns, if the example was a DataFrame.

    @classmethod
    def of(
        cls,
        example: Any,
        name: str,
        dtype: tf.DType,
        keep_integers: bool | Collection[str],
        dtypes: Mapping[str, tf.DType] | None = None,
    ) -> "Reader":
        """Learn a reader from `example`. Numbers become `dtype`, and categories their codes.

        Args:
            keep_integers: Whether to leave integers and booleans as they are, or the names of the
                parts to leave, as `integer_parts` gives them.
            dtypes: The dtypes that some parts must have, by name. `tf.string` keeps text as text.
        """
        example, dtypes = as_pandas(example), dtypes or {}

        def spec_of(array: np.ndarray, part: str = name, codes: bool = False) -> tf.TensorSpec:
            keep = keep_integers if isinstance(keep_integers, bool) else part in keep_integers
            kept = (keep or codes) and array.dtype.kind != "f"
            return tf.TensorSpec(array.shape, dtypes.get(part, array.dtype if kept else dtype))

        def reader_of(part: Any, key: Any) -> "Reader":
            return cls.of(part, f"{name}[{key!r}]", dtype, keep_integers, dtypes)

        if dtypes.get(name) == tf.string:
            return cls(name, spec_of(_to_text(example, name)))
        if isinstance(example, pd.Series) and columns.find_levels(example) is not None:
            example = example.to_frame(example.name or name)
            table = TableSchema.of(example)
            (codes,) = table.read(example).values()
            return cls(name, tf.TensorSpec(codes.shape, codes.dtype), table)
        if isinstance(example, pd.DataFrame):
            if not example.shape[1]:
                raise ModelError(
                    f"{name} has no columns. Read the file with the right sep, or pass None if "
                    "there are no predictors."
                )
            table = TableSchema.of(example)
            specs = {
                key: spec_of(part, f"{name}[{key!r}]", table.levels[key] is not None)
                for key, part in table.read(example).items()
            }
            return cls(name, specs, table)
        if isinstance(example, Mapping):
            return cls(name, {key: reader_of(part, key) for key, part in example.items()})
        if is_container(example):
            return cls(name, tuple(reader_of(part, index) for index, part in enumerate(example)))
        return cls(name, spec_of(to_array(example, name)))

    def integer_parts(self) -> list[str]:
        """The names of the parts that are kept as integers, categories aside."""
        if self.table is not None:
            numeric = [key for key, levels in self.table.levels.items() if levels is None]
            return [f"{self.name}[{k!r}]" for k in numeric if not self.spec[k].dtype.is_floating]
        if isinstance(self.spec, tf.TensorSpec):
            return [] if self.spec.dtype.is_floating else [self.name]
        parts = self.spec.values() if isinstance(self.spec, dict) else self.spec
        return [name for part in parts for name in part.integer_parts()]

    def read(self, value: Any) -> Nest:
        """`value` as a nest of tensors. The number of rows may differ from the example's."""
        value = as_pandas(value)
        if self.table is not None:
            found = self.table.read(named_frame(value, list(self.table.levels), self.name))
            if isinstance(self.spec, tf.TensorSpec):  # One column of labels.
                return tf.constant(*found.values())
            return {k: cast(v, self.spec[k].dtype, f"Column '{k}'") for k, v in found.items()}
        if isinstance(self.spec, tf.TensorSpec):
            if self.spec.dtype == tf.string:
                return tf.constant(self._like_example(_to_text(value, self.name)), tf.string)
            return cast(self._like_example(to_array(value, self.name)), self.spec.dtype, self.name)
        keys = list(self.spec) if isinstance(self.spec, dict) else range(len(self.spec))
        try:
            parts = {key: value[key] for key in keys}
        except (KeyError, IndexError, TypeError) as error:
            raise ModelError(
                f"{self.name} must have the parts {list(keys)}, as at first, but one is missing: "
                f"{error}"
            ) from error
        tensors = {key: self.spec[key].read(part) for key, part in parts.items()}
        return tensors if isinstance(self.spec, dict) else tuple(tensors.values())

    def present(self, tensors: Nest, dtype: tf.DType) -> Any:
        """Wrap the tensors from `read` as the user's function takes them: tables as `Table`."""
        if isinstance(self.spec, tf.TensorSpec):
            return tensors
        if self.table is not None:
            return Table(self.table, tensors, dtype)
        if isinstance(self.spec, dict):
            return {key: part.present(tensors[key], dtype) for key, part in self.spec.items()}
        return tuple(r.present(part, dtype) for r, part in zip(self.spec, tensors, strict=True))

    def _like_example(self, array: np.ndarray) -> np.ndarray:
        row = tuple(self.spec.shape[1:]) if self.spec.shape.rank else None
        if row is None or (array.ndim and array.shape[1:] == row):
            return array
        if row in ((), (1,)) and array.shape[1:] in ((), (1,)):
            return array.reshape(-1, *row)
        raise ModelError(
            f"{self.name} has shape {array.shape}, but its rows must have shape {row}, as at "
            "first. The first axis counts the rows."
        )


def as_column(column: Any) -> Any:
    """Decode bytes and flatten the shape [row, 1], both of which TensorFlow's parsers give."""
    if not isinstance(column, np.ndarray):
        return column
    column = column[:, 0] if column.shape[1:] == (1,) else column
    if column.ndim == 1 and column.size and isinstance(column[0], bytes):
        return pd.Series(column).str.decode("utf-8").to_numpy()
    return column


def as_frame(value: Any, name: str) -> pd.DataFrame:
    if isinstance(value, Mapping):
        value = {key: as_column(part) for key, part in value.items()}
    check_rows({name: value})  # pandas would align the parts, and so reorder the rows.
    try:
        return pd.DataFrame(value)
    except (TypeError, ValueError) as error:
        raise ModelError(f"{name} cannot be read as a table: {error}") from error


def named_frame(value: Any, names: list[str], name: str) -> pd.DataFrame:
    """`value` as a DataFrame. Its columns get `names` by position only if they have none."""
    if isinstance(value, pd.DataFrame):
        return value
    if isinstance(value, pd.Series) and any(tidy_name(key) in names for key in value.index[:999]):
        value = value.to_dict()  # One row of a table.
    if isinstance(value, Mapping):
        one_row = all(np.ndim(part) == 0 for part in value.values())
        return as_frame([value] if one_row else value, name)
    frame = as_frame([value] if np.isscalar(value) else as_column(value), name)
    if any(isinstance(column, str) for column in frame.columns):
        return frame
    if frame.shape[1] != len(names):
        raise ModelError(
            f"{name} must be a DataFrame with the columns {names}, or an array with "
            f"{len(names)} columns in that order, but it has shape {frame.shape}."
        )
    return frame.set_axis(names, axis=1)


def count_rows(tensors: Nest, name: str) -> int:
    counts = {part.shape[0] if part.shape.rank else 0 for part in tf.nest.flatten(tensors)}
    if len(counts) > 1:
        raise ModelError(f"The parts of {name} have unequal lengths, {sorted(counts)} rows.")
    if counts <= {0}:
        raise ModelError(f"{name} has no rows. Pass an array or a DataFrame with at least one.")
    return counts.pop()


def readers(example: Any, name: str, dtype: tf.DType, integers_first: bool) -> Iterator[Reader]:
    """Readers to try: with all integer and boolean parts as floats, with none, and with some.

    TensorFlow does not promote types, so a column that is multiplied must be floats, and one that
    indexes or masks must not. Only the user's function knows which it is.
    """
    kept = Reader.of(example, name, dtype, True)
    parts = kept.integer_parts()
    some = (each for size in range(1, len(parts)) for each in itertools.combinations(parts, size))
    ends = [tuple(parts), ()][:: 1 if integers_first else -1] if parts else [()]
    for keep in itertools.islice(itertools.chain(ends, some), _MOST_READERS):
        yield kept if len(keep) == len(parts) else Reader.of(example, name, dtype, keep)


def first_that_runs(attempt: Callable[[Choice], Made], choices: Iterable[Choice]) -> Made:
    """What `attempt` gives for the first choice on which the user's function does not raise."""
    failures = []
    for choice in choices:
        try:
            return attempt(choice)
        except FunctionError as error:
            failures.append(error)
    first, *others = failures
    if others and str(others[0]) != str(first):
        other = str(others[0].__cause__)[:400]
        raise FunctionError(
            f"{first}\nWith whole numbers and booleans read the other way, as floats or as they "
            f"are, it failed with: {other}"
        ) from first.__cause__
    raise first
