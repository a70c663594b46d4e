"""The layout of a regression, in which each block may depend on those before it."""

from collections.abc import Callable, Sequence
from functools import partial

import tensorflow as tf
import tensorflow_probability as tfp

from tfbayes.annotations import Bijector, Nest, Stored, Values
from tfbayes.formulas.coordinates import blocks, processes
from tfbayes.formulas.coordinates.blocks import Block
from tfbayes.formulas.coordinates.constant import BATCH, Constant
from tfbayes.formulas.coordinates.shrunk import Shrunk
from tfbayes.models.parameters import stored_bijectors
from tfbayes.models.parameters.layout import Layout
from tfbayes.models.parameters.schema import Schema

tfb = tfp.bijectors

# For each parameter that has a last axis of classes, the blocks' own names for its columns.
Stacks = dict[str, list[str]]

# The only classes that a file may name.
BLOCKS = (
    *(blocks.Affine, blocks.Elementwise, blocks.Increasing, blocks.MixedCovariance),
    *(blocks.PartialCorrelations, blocks.Rotated, blocks.Saturated, blocks.Standardised),
    *(processes.Convolved, processes.Spectral, processes.Stationary, processes.Unchanged),
    Constant,
    Shrunk,
)

_stack_last = partial(tf.stack, axis=-1)


def stacked(stacks: Stacks, values: Values, stack: Callable = _stack_last) -> Values:
    """The blocks' values as users see them: each class's column joins one stacked array."""
    owners = {own: name for name, columns in stacks.items() for own in columns}
    names = dict.fromkeys(owners.get(own, own) for own in values)
    return {k: stack([values[c] for c in stacks[k]]) if k in stacks else values[k] for k in names}


def unstacked(stacks: Stacks, values: Values) -> Values:
    columns = ((name, at, own) for name, each in stacks.items() for at, own in enumerate(each))
    return values | {own: values[name][..., at] for name, at, own in columns}


class RegressionLayout(Layout):
    def __init__(
        self, schema: Schema, free_shapes: dict[str, tuple], stacks: Stacks, blocks: Sequence[Block]
    ) -> None:
        self._stacks, self._blocks = stacks, blocks
        # Only a marker: no parameter is a function of its own coordinates alone.
        joint = tfb.Inline(forward_min_event_ndims=1)
        super().__init__(schema, dict.fromkeys(schema.shapes, joint), tf.float64, free_shapes)

    def stored(self) -> Stored:
        blocks = [[type(k).__name__, stored_bijectors.describe(vars(k))] for k in self._blocks]
        return {"free_shapes": self.free.shapes, "stacks": self._stacks, "blocks": blocks}

    @classmethod
    def restored(cls, schema: Schema, stored: Stored) -> "RegressionLayout":
        kinds = {each.__name__: each for each in BLOCKS}
        blocks = [kinds[kind](**stored_bijectors.restore(own)) for kind, own in stored["blocks"]]
        shapes = {name: tuple(shape) for name, shape in stored["free_shapes"].items()}
        return cls(schema, shapes, stored["stacks"], blocks)

    def constrain_with_log_det(self, flat: tf.Tensor) -> tuple[Values, tf.Tensor]:
        flat = tf.convert_to_tensor(flat)
        free, total = unstacked(self._stacks, self.split(flat)), tf.zeros_like(flat[..., 0])
        free[BATCH] = total
        values: Values = {}
        for block in self._blocks:
            own, log_det = block.constrain(free, values)
            values, total = values | own, total + log_det
        return stacked(self._stacks, values), total

    def constrain(self, flat: tf.Tensor) -> Values:
        return self.constrain_with_log_det(flat)[0]

    def log_det(self, flat: tf.Tensor) -> tf.Tensor:
        return self.constrain_with_log_det(flat)[1]

    def unconstrain(self, values: Values) -> tf.Tensor:
        own = unstacked(self._stacks, tf.nest.map_structure(tf.convert_to_tensor, values))
        free: Values = {}
        for block in self._blocks:
            free |= block.unconstrain(own | {processes.free_name(k): v for k, v in free.items()})
        return self.join(stacked(self._stacks, free))

    def bijector(self) -> Bijector:
        return _AsBijector(self)


class _AsBijector(tfb.Bijector):  # type: ignore[name-defined]
    def __init__(self, layout: RegressionLayout) -> None:
        self._layout, self._shapes = layout, layout.schema.shapes
        super().__init__(
            forward_min_event_ndims=1,
            inverse_min_event_ndims={name: len(shape) for name, shape in self._shapes.items()},
            parameters={"layout": layout},
            name="regression",
        )

    @classmethod
    def _parameter_properties(cls, dtype: Nest) -> dict:
        return {}

    def _forward(self, flat: tf.Tensor) -> Values:
        return self._layout.constrain(flat)

    def _inverse(self, values: Values) -> tf.Tensor:
        return self._layout.unconstrain(values)

    def _forward_log_det_jacobian(self, flat: tf.Tensor) -> tf.Tensor:
        return self._layout.log_det(flat)

    def _forward_dtype(self, dtype: tf.DType) -> Nest:
        return dict.fromkeys(self._shapes, tf.float64)

    def _inverse_dtype(self, dtypes: Nest) -> tf.DType:
        return tf.float64

    def _forward_event_shape(self, _: Nest) -> Nest:
        return {name: tf.TensorShape(shape) for name, shape in self._shapes.items()}

    def _forward_event_shape_tensor(self, _: Nest) -> Nest:
        return {name: tf.constant(shape, tf.int32) for name, shape in self._shapes.items()}

    def _inverse_event_shape(self, _: Nest) -> Nest:
        return tf.TensorShape([self._layout.size])

    def _inverse_event_shape_tensor(self, _: Nest) -> Nest:
        return tf.constant([self._layout.size])
