"""`NetworkEncoder`: `x` and `y` as Keras's `fit` would pair them with a network."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from tfbayes.annotations import Nest
from tfbayes.data.encoder import Encoder
from tfbayes.data.rows.nests import Batch, as_arrays, censored_sides, length
from tfbayes.data.rows.rows import Given
from tfbayes.errors import ModelError
from tfbayes.networks.heads import Head
from tfbayes.networks.reading.inputs import InputReader, check_indices
from tfbayes.networks.reading.targets import NetworkTargets
from tfbayes.networks.weights import Weights
from tfbayes.ops.networks import keras_call
from tfbayes.runtime.compiled import rehearsal
from tfbayes.runtime.compiled.program import ProgramCache, map_rows


@dataclass(frozen=True, eq=False)
class NetworkEncoder(Encoder):
    """Encodes rows for a network. Values of `y` at the steps that it masks become NaN.

    Attributes:
        values: The values of all the network's weights.
        has_soft_labels: Whether to keep class probabilities even in rows where all are 0 or 1.
    """

    weights: Weights
    head: Head
    x_reader: InputReader
    y_reader: NetworkTargets
    cache: ProgramCache
    values: list[np.ndarray]
    has_soft_labels: bool = False

    @property
    def classes(self) -> list[Any] | None:
        first, *others = self.y_reader.readers
        levels = None if others else first.classes
        return (
            levels
            if levels and len(levels) == (self.head.num_classes or self.head.num_levels or 2)
            else None
        )

    def inputs(self, x: Any) -> Nest:
        inputs = self.x_reader.read(x)
        if self.weights.anatomy.ops & rehearsal.INDEXING_OPS:
            check_indices(self.weights.network, inputs, self.weights.rows_a_pass)
        return inputs

    def targets(self, y: Any) -> tf.Tensor:
        return self.y_reader.read(y)

    def response(self, y: Any) -> Batch:
        labels = self.y_reader.soft_labels(y, self.has_soft_labels)
        if labels is None:
            return super().response(y)
        likeliest = tf.argmax(labels, -1) if self.head.num_classes else tf.round(labels)
        return {"y": tf.cast(likeliest, labels.dtype), "soft_labels": labels}

    def encode(self, given: Given) -> Batch:
        rows = super().encode(given)
        self.head.check_shape_of_y(row_shape := tuple(rows["y"].shape[1:]))
        if censored_sides(rows).any():
            self._check_censoring(row_shape)
        if self.head.is_masked:
            rows["y"] = tf.where(self.is_observed(row_shape, rows["x"]), rows["y"], math.nan)
        self._refuse_ignored_class(rows["y"].numpy())
        self.head.check_y(rows["y"].numpy())
        return rows

    def _check_censoring(self, row_shape: tuple[int, ...]) -> None:
        if row_shape or self.head.is_classifier or self.head.is_masked:
            raise ModelError(
                "censored needs a y of one number a row, and not of classes. Leave it out."
            )
        if not self.head.is_censored:
            raise ModelError(
                "The model was made without censored. Call neural_network again with it."
            )

    def _refuse_ignored_class(self, y: np.ndarray) -> None:
        outputs = self.head.outputs
        is_one_each = y.shape[1:] == (len(outputs),)
        for place, output in enumerate(outputs):
            ignored = output.loss.ignored if output.loss else None
            if ignored is not None and np.any((y[:, place] if is_one_each else y) == ignored):
                raise ModelError(
                    f"The network's loss has ignore_class={ignored}, but y holds that class, which "
                    f"the posterior would count. Leave those rows out, as with x[y != {ignored}]. "
                    "For steps within a row, have the network mask them."
                )

    def is_observed(self, row_shape: tuple[int, ...], x: Nest) -> np.ndarray:
        """A mask like `y`, of the steps that the network does not mask."""

        def counted(x: Nest, values: Nest) -> tf.Tensor:
            return self.head.joining.counted(keras_call.call(self.weights.network, values, x))

        program, size = self.cache.program("masks", counted, False), self.weights.rows_a_pass
        values = [tf.constant(value) for value in self.values]
        found = map_rows(program, as_arrays(x), min(size, length(x)), values)
        return self.head.like_y(found, row_shape)
