"""The map between named, constrained values and one flat, unconstrained vector."""

import copy
import math
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp

from tfbayes.annotations import Bijector, Nest, Stored, Values
from tfbayes.errors import ModelError
from tfbayes.models.parameters import stored_bijectors
from tfbayes.models.parameters.schema import LONE_NAME, AxisLabels, Schema
from tfbayes.models.parameters.supports import corrected
from tfbayes.runtime.compiled.batching import PointFunction
from tfbayes.runtime.compiled.program import Program, ProgramCache, map_rows
from tfbayes.runtime.dataflow.function import Dataflow

tfb = tfp.bijectors


class Layout:
    """A schema with a bijector for each constrained parameter. Leading axes are batch axes."""

    def __init__(
        self,
        schema: Schema,
        bijectors: dict[str, Bijector],
        dtype: tf.DType,
        free_shapes: dict[str, tuple[int, ...]] | None = None,
    ) -> None:
        self.schema, self.dtype = schema, dtype
        self.bijectors = {
            k: corrected(b) for k, b in bijectors.items() if not isinstance(b, tfb.Identity)
        }
        free_shapes = free_shapes or {name: self._free_shape(name) for name in schema.shapes}
        same = {
            k: v for k, v in schema.coordinates.items() if free_shapes.get(k) == schema.shapes[k]
        }
        axes = {k: v for k, v in schema.axes.items() if free_shapes.get(k) == schema.shapes[k]}
        self.free = Schema(free_shapes, schema.lone, same, axes=axes)
        self._sizes = [math.prod(shape) for shape in free_shapes.values()]
        self.size = sum(self._sizes)
        self._traces = ProgramCache()
        if not self.size:
            raise ModelError("The problem has no parameters. Give at least one in init or prior.")

    def _free_shape(self, name: str) -> tuple[int, ...]:
        shape = self.schema.shapes[name]
        if name not in self.bijectors:
            return shape
        try:
            return tuple(self.bijectors[name].inverse_event_shape(tf.TensorShape(shape)))
        except (ValueError, IndexError) as error:
            raise ModelError(
                f"The constraint on '{name}' does not fit its shape, {shape}: {error}"
            ) from error

    def labelled(self, axes: AxisLabels) -> "Layout":
        """The same map, with labels along the axes of some parameters."""
        other = copy.copy(self)
        other.schema = self.schema.labelled(axes)
        return other

    def stored(self) -> Stored:
        """The dtype and bijectors, for a file. A bijector that is code raises `LookupError`."""
        return {"dtype": self.dtype.name, "bijectors": stored_bijectors.describe(self.bijectors)}

    @classmethod
    def restored(cls, schema: Schema, stored: Stored) -> "Layout":
        bijectors = stored_bijectors.restore(stored["bijectors"])
        return cls(schema, bijectors, tf.as_dtype(stored["dtype"]))

    def is_constrained(self, name: str | None = None) -> bool:
        return bool(self.bijectors) if name is None else name in self.bijectors

    @property
    def is_elementwise(self) -> bool:
        """Whether each value is a function of one coordinate."""
        return all(each.forward_min_event_ndims == 0 for each in self.bijectors.values())

    def split(self, flat: tf.Tensor) -> Values:
        batch = [-1 if size is None else size for size in flat.shape[:-1]]
        parts = tf.split(flat, self._sizes, -1) if len(self._sizes) > 1 else [flat]
        return {
            name: tf.reshape(part, [*batch, *shape])
            for part, (name, shape) in zip(parts, self.free.shapes.items(), strict=True)
        }

    def join(self, free: Values) -> tf.Tensor:
        parts = []
        for name, shape in self.free.shapes.items():
            batch = free[name].shape[: free[name].shape.rank - len(shape)]
            batch = [-1 if size is None else size for size in batch]
            parts.append(tf.reshape(free[name], [*batch, math.prod(shape)]))
        return tf.concat(parts, -1)

    def constrain(self, flat: tf.Tensor) -> Values:
        return {
            name: self.bijectors[name].forward(part) if name in self.bijectors else part
            for name, part in self.split(flat).items()
        }

    def unconstrain(self, values: Values) -> tf.Tensor:
        """The flat point of `values`. It is not finite for a value on or outside its boundary."""
        free = dict(values)
        for name, bijector in self.bijectors.items():
            free[name] = bijector.inverse(tf.identity(values[name]))
        return self.join(free)

    def log_det(self, flat: tf.Tensor) -> tf.Tensor:
        """The log Jacobian determinant of `constrain`."""
        total = tf.zeros_like(flat[..., 0])
        free = self.split(flat)
        for name, bijector in self.bijectors.items():
            log_det = bijector.forward_log_det_jacobian(free[name], len(self.free.shapes[name]))
            total += tf.cast(log_det, self.dtype)
        return total

    def constrain_with_log_det(self, flat: tf.Tensor) -> tuple[Values, tf.Tensor]:
        return self.constrain(flat), self.log_det(flat)

    def flow(self) -> Dataflow | None:
        """`constrain_with_log_det` of one point. The density and `constrain` both start from it."""
        function = self._traces.get("flow", lambda: PointFunction(self.constrain_with_log_det))
        return function.flow(tf.TensorSpec([self.size], self.dtype))

    def bijector(self) -> Bijector:
        """One TFP bijector from the flat vector to the values as users see them."""
        each = {}
        for name, shape in self.free.shapes.items():
            reshape = tfb.Reshape(shape, [math.prod(shape)])
            each[name] = tfb.Chain([self.bijectors.get(name, tfb.Identity()), reshape])
        if self.schema.lone:
            return each[LONE_NAME]
        order = self.schema.pack({name: index for index, name in enumerate(each)})
        parts = tfb.JointMap(self.schema.pack(each)), tfb.Restructure(order)
        return tfb.Chain([*parts, tfb.Split(self._sizes)])


def with_bijectors(layout: Layout, bijectors: dict[str, Bijector], **schema: Nest) -> Layout:
    """`layout`, with some constraints and some fields of its schema replaced."""
    return Layout(replace(layout.schema, **schema), layout.bijectors | bijectors, layout.dtype)


def float_dtype(dtype: Any, what: str = "Parameters") -> tf.DType:
    if dtype not in (float, np.float32, np.float64, tf.float32, tf.float64, "float32", "float64"):
        raise ModelError(
            f"{what} must be continuous, in float32 or float64, not "
            f"{getattr(dtype, 'name', dtype)}. Sum a discrete parameter out of the density."
        )
    return tf.as_dtype(np.float64 if dtype is float else dtype)


def constrain(layout: Layout, cache: ProgramCache, flat: np.ndarray) -> dict[str, np.ndarray]:
    """Named arrays for points of shape [..., dim]. Unconstrained ones are views of `flat`."""
    values = layout.free.from_columns(flat)
    if not layout.is_constrained():
        return values
    if not flat.size:
        return layout.schema.from_columns(np.empty((*flat.shape[:-1], layout.schema.size)))
    names = [name for name in layout.schema.shapes if layout.is_constrained(name)]

    def constrained_only(points: np.ndarray) -> dict:
        everything = layout.constrain(points)
        return {name: everything[name] for name in names}

    def make_program() -> Program:
        if not (flow := layout.flow()):
            return Program(constrained_only, None, False, cache)
        flow = replace(flow, outputs={name: flow.outputs[0][name] for name in names})
        return Program(flow, None, "light", cache)

    program, size = (
        cache.get("constrain", make_program),
        int(np.clip(2**16 // layout.size, 4, 2**12)),
    )
    for name, value in map_rows(program, flat.reshape(-1, layout.size), size).items():
        values[name] = value.reshape(flat.shape[:-1] + value.shape[1:])
    return {name: values[name] for name in layout.schema.shapes}
