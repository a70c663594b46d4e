"""`Encoder`: the one way from the user's columns to a model's tensors."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import tensorflow as tf

from tfbayes.annotations import Nest
from tfbayes.data import columns
from tfbayes.data.alignment import check_rows, in_order
from tfbayes.data.reader import Reader, cast, count_rows, to_array
from tfbayes.data.rows.nests import Batch, length, take
from tfbayes.data.rows.rows import Given
from tfbayes.errors import ModelError


class Encoder(ABC):
    """Turns columns into tensors, by rules learned from the training rows.

    The rule for each kind of column is in `columns.py`.
    """

    @property
    def classes(self) -> list[Any] | None:
        """The labels of the classes, if `y` came with some."""
        return None

    @abstractmethod
    def inputs(self, x: Any) -> Nest:
        """`x` as tensors."""

    @abstractmethod
    def targets(self, y: Any) -> tf.Tensor:
        """`y` as one tensor, with classes as their numbers."""

    def response(self, y: Any) -> Batch:
        """The entries of a batch that come from `y`."""
        return {"y": self.targets(y)}

    def encode(self, given: Given) -> Batch:
        """`x`, `y`, weights and censoring as one batch, checked to have the same rows."""
        rows = self.response(given.y)
        count = count_rows(rows, "y")
        x = self.inputs(np.zeros((count, 0)) if given.x is None else given.x)
        if (x_rows := count_rows(x, "x")) != count:
            raise ModelError(
                f"x has {x_rows:,} rows and y has {count:,}. Their lengths must be equal."
            )
        check_rows(given._asdict(), count)
        if given.row_weights is not None:
            weights = read_weights(given.row_weights, count)
            rows["row_weights"] = tf.constant(weights, rows["y"].dtype)
        return rows | {"x": x} | censoring_masks(given.censored, count)


def read_weights(value: Any, num_rows: int) -> np.ndarray:
    weights = np.ones(num_rows) if value is None else _one_a_row(value, num_rows, "row_weights")
    if (negative := np.flatnonzero(weights < 0)).size:
        raise ModelError(
            f"row_weights is {weights[negative[0]]:g} in row {negative[0]}. A weight counts copies "
            "of a row, so it must be 0 or more."
        )
    return weights


def censoring_masks(value: Any, num_rows: int) -> Batch:
    """Masks of the rows whose truth lies "above" and "below" `y`, where there are any."""
    sides = np.zeros(0) if value is None else _one_a_row(value, num_rows, "censored")
    if (odd := np.flatnonzero(~np.isin(sides, (-1, 0, 1)))).size:
        raise ModelError(
            f"censored is {sides[odd[0]]:g} in row {odd[0]}. It must be 0 or False where y was "
            "observed, 1 or True where the truth lies above y, and -1 where it lies below."
        )
    masks = {"above": sides == 1, "below": sides == -1}
    return {name: tf.constant(mask) for name, mask in masks.items() if mask.any()}


def _one_a_row(value: Any, num_rows: int, name: str) -> np.ndarray:
    array = np.zeros(0) if isinstance(value, dict) else to_array(value, name).astype(np.float64)
    if array.shape not in ((num_rows,), (num_rows, 1)):
        raise ModelError(
            f"{name} must hold one number for each of the {num_rows:,} rows, but it has shape "
            f"{array.shape}. There can be none for each output or each step."
        )
    return array.ravel()


def rows_stand_alone(at_rows: Callable[[np.ndarray], Nest], count: int, resized: bool) -> bool:
    """Whether `at_rows(row numbers)` gives a row the same result whatever the other rows are.

    The other rows are left out if `resized`. Otherwise they are overwritten with one that is kept,
    for a function that closes over arrays with a value for each of the `count` rows.
    """
    places = np.arange(count)
    before = np.reshape(at_rows(places), (count, -1))
    sizes = np.where(np.isfinite(before), np.abs(before), 0).mean(0)
    half = np.random.default_rng(0).permutation(count) < count // 2
    # Both halves in turn, so that the row which holds a maximum is missing once.
    for kept in (half, ~half) if count > 1 else ():
        chosen = places[kept] if resized else np.where(kept, places, np.argmax(kept))
        after = np.reshape(at_rows(chosen), (len(chosen), -1))[slice(None) if resized else kept]
        if not np.allclose(after, before[kept], 1e-4, 1e-5 * sizes, equal_nan=True):
            return False
    return True


def require_rows_stand_alone(by_row: Callable[[Nest], Nest], x: Nest, name: str) -> None:
    if not rows_stand_alone(lambda places: by_row(take(x, places)), length(x), False):
        raise ModelError(
            f"What {name} gives for one row changes with the other rows of x, but each row must "
            "not depend on other rows: predictions and mini-batches see other ones. Compute a "
            "mean, a scale or a lag beforehand, and use it as a constant or a column. For rows "
            "that do depend on one another, as by carry-over, use joint_model."
        )


@dataclass(frozen=True)
class TargetReader:
    """Reads `y` as numbers, labels or named columns, the same way for fitting and for scoring."""

    dtype: tf.DType
    labels: Reader | None = None  # Turns labels into class numbers. None if `y` holds numbers.
    is_ordered: bool = False  # Whether the labels have an order of their own.
    names: tuple[Any, ...] = ()  # The columns, if the example was a table of several.

    @classmethod
    def of(cls, y: Any, dtype: tf.DType) -> "TargetReader":
        y = y.iloc[:, 0] if isinstance(y, pd.DataFrame) and y.shape[1] == 1 else y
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
        """`y` as a tensor. A single column becomes a vector."""
        if self.labels is not None:
            return tf.cast(self.labels.read(y), self.dtype)
        if self.names and (parts := in_order(y, self.names, "y")):
            y = pd.DataFrame(dict(zip(self.names, parts, strict=True)))
        values = cast(to_array(y, "y"), self.dtype, "y")
        return values[:, 0] if values.shape[1:] == (1,) else values
