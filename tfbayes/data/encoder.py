"""`Encoder`: the one way from the user's columns to a model's tensors."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import tensorflow as tf

from tfbayes.annotations import Nest
from tfbayes.data.alignment import check_rows
from tfbayes.data.reader import count_rows, to_array
from tfbayes.data.rows.nests import Batch
from tfbayes.data.rows.rows import Given
from tfbayes.errors import ModelError


class Encoder(ABC):
    """It learns its rules from the training rows, and applies them to all later rows.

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
        """All that a training row keeps of `y`."""
        return {"y": self.targets(y)}

    def encode(self, given: Given) -> Batch:
        """Rows with all that is observed of them, checked to line up."""
        rows = self.response(given.y)
        count = count_rows(rows, "y")
        x = self.inputs(np.zeros((count, 0)) if given.x is None else given.x)
        if (x_rows := count_rows(x, "x")) != count:
            raise ModelError(
                f"x has {x_rows:,} rows and y has {count:,}. Their lengths must be equal."
            )
        check_rows(given._asdict(), count)
        if given.row_weights is not None:
            rows["row_weights"] = tf.constant(
                read_weights(given.row_weights, count), rows["y"].dtype
            )
        return rows | {"x": x} | _censoring_masks(given.censored, count)


def read_weights(value: Any, num_rows: int) -> np.ndarray:
    weights = np.ones(num_rows) if value is None else _one_a_row(value, num_rows, "row_weights")
    if (negative := np.flatnonzero(weights < 0)).size:
        raise ModelError(
            f"row_weights is {weights[negative[0]]:g} in row {negative[0]}. A weight counts copies "
            "of a row, so it must be 0 or more."
        )
    return weights


def _censoring_masks(value: Any, num_rows: int) -> Batch:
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
