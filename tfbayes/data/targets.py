"""Reading `y`: numbers, labels, or named columns, the same way for fitting and for scoring."""

from dataclasses import dataclass
from typing import Any

import pandas as pd
import tensorflow as tf

from tfbayes.data import columns
from tfbayes.data.alignment import in_order
from tfbayes.data.reader import Reader, cast, to_array


@dataclass(frozen=True)
class TargetReader:
    """Reads a `y` like a first example.

    Attributes:
        labels: Turns labels into class numbers. None if `y` holds numbers.
        is_ordered: Whether the labels have an order of their own.
        names: The columns, if the example was a table of several.
    """

    dtype: tf.DType
    labels: Reader | None = None
    is_ordered: bool = False
    names: tuple[Any, ...] = ()

    @classmethod
    def of(cls, y: Any, dtype: tf.DType) -> "TargetReader":
        y = _lone_column(y)
        if isinstance(y, pd.Series) and columns.find_levels(y) is not None:
            return cls(dtype, Reader.of(y, "y", dtype, False), columns.has_order(y))
        is_table = isinstance(y, pd.DataFrame) and y.columns.is_unique
        return cls(dtype, names=tuple(y.columns) if is_table else ())

    @property
    def levels(self) -> dict[str, Any]:
        """The labels by the column's name. Empty for numbers."""
        return self.labels.table.levels if self.labels and self.labels.table else {}

    @property
    def classes(self) -> list[Any] | None:
        return next(iter(self.levels.values()), None)

    def read(self, y: Any) -> tf.Tensor:
        """A single column becomes a vector."""
        if self.labels is not None:
            return tf.cast(self.labels.read(y), self.dtype)
        if self.names and (parts := in_order(y, self.names, "y")):
            y = pd.DataFrame(dict(zip(self.names, parts, strict=True)))
        values = cast(to_array(y, "y"), self.dtype, "y")
        return values[:, 0] if values.shape[1:] == (1,) else values


def _lone_column(y: Any) -> Any:
    return y.iloc[:, 0] if isinstance(y, pd.DataFrame) and y.shape[1] == 1 else y
