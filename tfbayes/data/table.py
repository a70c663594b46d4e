"""DataFrames as tensors."""

import operator
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import tensorflow as tf

from tfbayes.annotations import Nest, Values
from tfbayes.data import columns
from tfbayes.errors import ModelError

_SEPARATOR = re.compile("[,;\t|]")
_HEADER_ROWS = 20  # How far down a header is looked for.


def tidy_name(name: Any) -> str:
    return str(name).strip("\ufeff \t\xa0")


def tidy_names(frame: pd.DataFrame) -> pd.DataFrame:
    return frame.set_axis([tidy_name(name) for name in frame.columns], axis=1)


@dataclass(frozen=True)
class TableSchema:
    """The columns of the training data: for each, its categories, or None for numbers."""

    levels: dict[str, list[Any] | None]

    @classmethod
    def of(cls, frame: pd.DataFrame) -> "TableSchema":
        frame = tidy_names(frame)
        require_columns(frame, list(frame.columns))
        return cls({name: columns.find_levels(frame[name], True) for name in frame.columns})

    def read(self, frame: pd.DataFrame) -> dict[str, np.ndarray]:
        """The schema's columns, found by name. Categories become their codes."""
        frame = tidy_names(frame)
        require_columns(frame, list(self.levels))
        return {
            k: columns.numbers(frame[k]) if levels is None else columns.codes(frame[k], levels)
            for k, levels in self.levels.items()
        }

    def _kept_levels(self, drop_first: int) -> dict[str, range]:
        """The levels that get an indicator. The last `drop_first` factors lose their first."""
        categorical = [(k, v) for k, v in self.levels.items() if v is not None]
        keep_all = len(categorical) - drop_first
        return {k: range(int(i >= keep_all), len(v)) for i, (k, v) in enumerate(categorical)}

    @property
    def num_categorical(self) -> int:
        return sum(levels is not None for levels in self.levels.values())

    def matrix_names(self, drop_first: int = 0) -> list[str]:
        kept = self._kept_levels(drop_first)
        names = []
        for name, levels in self.levels.items():
            names += [name] if levels is None else [f"{name}={levels[i]}" for i in kept[name]]
        return names

    def matrix(self, table: Values, dtype: tf.DType, drop_first: int = 0) -> tf.Tensor:
        """The columns side by side, with an indicator column for each category."""
        kept = self._kept_levels(drop_first)
        parts = [
            tf.cast(table[name], dtype)[:, None]
            if levels is None
            else tf.one_hot(table[name], len(levels), dtype=dtype)[:, kept[name].start :]
            for name, levels in self.levels.items()
        ]
        return tf.concat(parts, 1)


def without_unused_levels(value: Any) -> Any:
    """A table or a column whose categories are only those that some row has."""
    if isinstance(value, pd.DataFrame):
        return value.apply(without_unused_levels) if value.size else value
    is_categorical = isinstance(getattr(value, "dtype", None), pd.CategoricalDtype)
    return pd.Series(value).cat.remove_unused_categories() if is_categorical else value


def require_columns(frame: pd.DataFrame, names: Sequence[str]) -> None:
    present = frame.columns.to_flat_index() if frame.columns.nlevels > 1 else frame.columns
    for name in names:
        if name not in present:
            is_other_table = len(names) > 1 and not set(names) & set(present)
            cause = (
                _why_missing(frame, name) or "Check the file, and its sheet_name. " * is_other_table
            )
            raise ModelError(
                f"Column '{name}' is missing. {cause}The model needs "
                f"{[*names]}. The table has {[*present]}."
            )
        if not present.is_unique and [*present].count(name) > 1:
            raise ModelError(f"There are several columns named '{name}'. Rename or drop the rest.")


def refuse_unnamed(predictors: Iterable[Any]) -> None:
    for name in predictors:
        if re.fullmatch(r"Unnamed: [\d.]+", str(name)):
            raise ModelError(
                f"Column '{name}' would be a predictor, but it has no header, like the index that "
                "to_csv writes. Read the file with index_col=0, or drop or rename the column."
            )


def _why_missing(frame: pd.DataFrame, name: str) -> str:
    """How the file was probably misread, as a sentence with its remedy, or else nothing."""

    def holds_name(cell: Any) -> bool:
        fields = [str(cell), *_SEPARATOR.split(str(cell))]
        return name.casefold() in (tidy_name(each).strip("\"'").casefold() for each in fields)

    for header in filter(holds_name, map(str, frame.columns)):
        if header.casefold() != name.casefold() and (found := _SEPARATOR.findall(header)):
            separator = max(found, key=found.count)
            return f"The file was read with the wrong separator: pass sep={separator!r}. "
        return (
            f"It is spelt {header!r}, and the case of letters counts: write it so, or rename it. "
        )
    # Under a title of one cell, pandas takes all columns but the last for the index.
    for label, *cells in frame.head(_HEADER_ROWS).itertuples(name=None):
        if any(map(holds_name, [*(label if isinstance(label, tuple) else [label]), *cells])):
            return (
                "Its name is in a row of the table, so the file has a title or other lines above "
                "its header: pass skiprows or header when reading it. "
            )
    return ""


def _on_matrix(operation: Callable, flipped: bool = False) -> Nest:
    def method(table: "Table", *others: Any) -> tf.Tensor:
        return operation(*(table.__tf_tensor__(), *others)[:: -1 if flipped else 1])

    return method


class Table:
    """What a likelihood gets for a DataFrame: `x["age"]` is a column, and `x` is the matrix."""

    __array_priority__ = 1000

    def __init__(self, schema: TableSchema, table: Values, dtype: tf.DType) -> None:
        self._schema, self._table, self.dtype = schema, table, dtype

    def __tf_tensor__(self, dtype: Any = None, name: Any = None) -> tf.Tensor:
        matrix = self._schema.matrix(self._table, self.dtype)
        matrix.column_labels = self._schema.matrix_names()  # For naming what it multiplies.
        return matrix

    @property
    def shape(self) -> tf.TensorShape:
        return self.__tf_tensor__().shape

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, list) and all(isinstance(name, str) for name in key):
            chosen = {name: self[name] for name in key}
            levels = {name: self._schema.levels[name] for name in key}
            return Table(TableSchema(levels), chosen, self.dtype)
        if not isinstance(key, str):
            return self.__tf_tensor__()[key]
        if key not in self._table:
            raise ModelError(f"x has no column '{key}'. Its columns are {list(self._table)}.")
        return self._table[key]

    def __matmul__(self, other: Any) -> tf.Tensor:
        return tf.tensordot(self.__tf_tensor__(), other, 1)

    def __getattr__(self, name: str) -> tf.Tensor:
        if name in vars(self).get("_table", ()):
            return self._table[name]
        if name not in ("ndim", "numpy", "get_shape", "__array__"):
            raise AttributeError(f"x has no column or attribute '{name}'.")
        return getattr(self.__tf_tensor__(), name)

    def __len__(self) -> int:
        return self.shape[0]

    __abs__, __neg__ = _on_matrix(operator.abs), _on_matrix(operator.neg)
    __add__ = __radd__ = _on_matrix(operator.add)
    __mul__ = __rmul__ = _on_matrix(operator.mul)
    __sub__, __rsub__ = _on_matrix(operator.sub), _on_matrix(operator.sub, True)
    __truediv__, __rtruediv__ = _on_matrix(operator.truediv), _on_matrix(operator.truediv, True)
    __pow__, __rpow__ = _on_matrix(operator.pow), _on_matrix(operator.pow, True)
    __mod__, __floordiv__ = _on_matrix(operator.mod), _on_matrix(operator.floordiv)
    __rmatmul__ = _on_matrix(operator.matmul, True)
    __lt__, __le__ = _on_matrix(operator.lt), _on_matrix(operator.le)
    __gt__, __ge__ = _on_matrix(operator.gt), _on_matrix(operator.ge)
    __eq__, __ne__ = _on_matrix(operator.eq), _on_matrix(operator.ne)
    __hash__ = object.__hash__
