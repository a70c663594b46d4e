"""The map between named, constrained values and one flat, unconstrained vector."""

import copy
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp

from tfbayes.annotations import Bijector, Nest, Stored, Values
from tfbayes.errors import ModelError
from tfbayes.models import stored_bijectors
from tfbayes.models.supports import corrected
from tfbayes.ops.circle import wrap

tfb = tfp.bijectors

LONE_NAME = "x"


@dataclass(frozen=True)
class Schema:
    """The names and shapes of a problem's parameters.

    Attributes:
        lone: Whether users see one array, not a dict.
        coordinates: Names for the entries of those vectors that have them.
        angles: For each parameter that is an angle, the low end of its range.
        axes: For those arrays of several axes that have labels: each axis's, or else None.
    """

    shapes: dict[str, tuple[int, ...]]
    lone: bool
    coordinates: dict[str, list[str]] = field(default_factory=dict)
    angles: dict[str, float] = field(default_factory=dict)
    axes: dict[str, list[list[str] | None]] = field(default_factory=dict)

    def pack(self, values: Values) -> Any:
        return values[LONE_NAME] if self.lone else {name: values[name] for name in self.shapes}

    def unpack(self, structure: Any) -> Values:
        return {LONE_NAME: structure} if self.lone else dict(structure)

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes.values()))

    def labelled(self, axes: dict[str, list[list[str] | None]]) -> "Schema":
        vectors = {name: each[0] for name, each in axes.items() if len(each) == 1 and each[0]}
        arrays = {name: each for name, each in axes.items() if len(each) > 1}
        return replace(self, coordinates=vectors, axes=arrays)

    def labels_of(self, name: str) -> list[list[str] | None]:
        """The labels along each axis of a parameter, or None for an axis that has none."""
        if name in self.coordinates:
            return [self.coordinates[name]]
        return self.axes.get(name) or [None] * len(self.shapes[name])

    def label(self, index: int, by_position: bool = False) -> str:
        """The name of one column of `to_columns`."""
        for name, shape in self.shapes.items():
            if index < math.prod(shape):
                places = (
                    zip(self.labels_of(name), np.unravel_index(index, shape), strict=True)
                    if shape
                    else ()
                )
                position = ", ".join(
                    str(k[at] if k and not by_position else at) for k, at in places
                )
                return f"{name}[{position}]" if shape else name
            index -= math.prod(shape)
        raise IndexError(index)

    def labels(self) -> list[str]:
        return [self.label(index) for index in range(self.size)]

    def find(self, names: Any) -> list[int]:
        """The columns of some parameters, or of some entries by their labels or positions."""
        places = self.from_columns(np.arange(self.size))
        chosen: list[int] = []
        for name in [names] if isinstance(names, str) else names:
            whole = next((k for k in places if str(name).startswith(f"{k}[")), "")
            found = list(np.ravel(places[name] if name in places else places.get(whole, [])))
            if name not in places:
                found = [k for k in found if self.label(k) == name] or [
                    k for k in found if self.label(k, True) == name
                ]
            if not found:
                raise ModelError(f"There is no parameter {name!r}. There are {list(self.shapes)}.")
            chosen += map(int, found)
        if not chosen:
            raise ModelError("names must hold at least one parameter.")
        return chosen

    def to_columns(self, values: Values) -> np.ndarray:
        """All parameters side by side along a last axis."""
        parts = []
        for name, shape in self.shapes.items():
            value = np.asarray(values[name])
            parts.append(value.reshape(*value.shape[: value.ndim - len(shape)], math.prod(shape)))
        return parts[0] if len(parts) == 1 else np.concatenate(parts, -1)

    def from_columns(self, columns: np.ndarray) -> Values:
        values, start = {}, 0
        for name, shape in self.shapes.items():
            part = columns[..., start : start + math.prod(shape)]
            values[name] = part.reshape((*columns.shape[:-1], *shape))
            start += math.prod(shape)
        return values

    def unwrapped(self, columns: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
        """Draws of [chain, draw, column], with each angle within half a turn of its mean direction.

        Their plain moments and quantiles then make sense.
        """
        if not self.angles:
            return columns
        values = self.from_columns(columns)
        shares = np.ones(columns.shape[:2]) if weights is None else weights
        for name, low in self.angles.items():
            resultant = np.tensordot(shares / shares.sum(), np.exp(1j * values[name]), 2)
            ends = wrap(np.angle(resultant), low) - math.pi
            # Draws that are spread all round the circle have no mean direction.
            values[name] = wrap(values[name], np.where(np.abs(resultant) > 0.1, ends, low))
        return self.to_columns(values)

    def wrapped(self, row: np.ndarray) -> np.ndarray:
        """One value for each column, with the angles back in their ranges."""
        values = self.from_columns(row)
        return self.to_columns(values | {k: wrap(values[k], low) for k, low in self.angles.items()})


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
        free_shapes = free_shapes or {
            name: self._free_shape(name, shape) for name, shape in schema.shapes.items()
        }
        same = {k: v for k, v in schema.coordinates.items() if free_shapes[k] == schema.shapes[k]}
        axes = {k: v for k, v in schema.axes.items() if free_shapes[k] == schema.shapes[k]}
        self.free = Schema(free_shapes, schema.lone, same, axes=axes)
        self.size = self.free.size
        if not self.size:
            raise ModelError("The problem has no parameters. Give at least one in init or prior.")

    def _free_shape(self, name: str, shape: tuple[int, ...]) -> tuple[int, ...]:
        if name not in self.bijectors:
            return shape
        try:
            return tuple(self.bijectors[name].inverse_event_shape(tf.TensorShape(shape)))
        except (ValueError, IndexError) as error:
            raise ModelError(
                f"The constraint on '{name}' does not fit its shape, {shape}: {error}"
            ) from error

    def labelled(self, axes: dict[str, list[list[str] | None]]) -> "Layout":
        """The same map, with labels along the axes of some parameters."""
        other = copy.copy(self)
        other.schema = self.schema.labelled(axes)
        return other

    def stored(self) -> Stored:
        """What a file holds of it. A constraint that is code raises `LookupError`."""
        return {"dtype": self.dtype.name, "bijectors": stored_bijectors.describe(self.bijectors)}

    @classmethod
    def restored(cls, schema: Schema, stored: Stored) -> "Layout":
        return cls(
            schema, stored_bijectors.restore(stored["bijectors"]), tf.as_dtype(stored["dtype"])
        )

    def is_constrained(self, name: str | None = None) -> bool:
        return bool(self.bijectors) if name is None else name in self.bijectors

    def split(self, flat: tf.Tensor) -> Values:
        sizes = [math.prod(shape) for shape in self.free.shapes.values()]
        batch = [-1 if size is None else size for size in flat.shape[:-1]]
        parts = tf.split(flat, sizes, -1) if len(sizes) > 1 else [flat]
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
        """Not finite for a value on or outside the boundary."""
        free = dict(values)
        for name, bijector in self.bijectors.items():
            free[name] = bijector.inverse(tf.identity(values[name]))
        return self.join(free)

    def log_det(self, flat: tf.Tensor) -> tf.Tensor:
        """The log Jacobian determinant of `constrain`."""
        total = tf.zeros_like(flat[..., 0])
        free = self.split(flat)
        for name, bijector in self.bijectors.items():
            shape = self.free.shapes[name]
            log_det = bijector.forward_log_det_jacobian(free[name], len(shape))
            total += tf.cast(log_det, self.dtype)
        return total

    def constrain_with_log_det(self, flat: tf.Tensor) -> tuple[Values, tf.Tensor]:
        return self.constrain(flat), self.log_det(flat)

    def bijector(self) -> Bijector:
        """One TFP bijector from the flat vector to the values as users see them."""
        each = {
            name: tfb.Chain(
                [self.bijectors.get(name, tfb.Identity()), tfb.Reshape(shape, [math.prod(shape)])]
            )
            for name, shape in self.free.shapes.items()
        }
        if self.schema.lone:
            return each[LONE_NAME]
        sizes = [math.prod(shape) for shape in self.free.shapes.values()]
        order = {name: index for index, name in enumerate(each)}
        return tfb.Chain([tfb.JointMap(each), tfb.Restructure(order), tfb.Split(sizes)])


def with_bijectors(layout: Layout, bijectors: dict[str, Bijector], **schema: Nest) -> Layout:
    """`layout`, with some constraints and some fields of its schema replaced."""
    return Layout(replace(layout.schema, **schema), layout.bijectors | bijectors, layout.dtype)


def layout_from_init(init: Any, constraints: Any, dtype: Any) -> tuple[Layout, Values]:
    """The layout that `init` and `constraints` describe, and `init` as named arrays."""
    lone = not isinstance(init, Mapping)
    given = {LONE_NAME: init} if lone else dict(init)
    if dtype is None:
        wide = any(getattr(value, "dtype", None) in ("float64",) for value in given.values())
        dtype = tf.float64 if wide else tf.float32
    dtype = float_dtype(dtype)
    values = {name: initial_value(name, value, dtype) for name, value in given.items()}
    schema = Schema({name: value.shape for name, value in values.items()}, lone)
    return Layout(schema, _named_constraints(constraints, schema), dtype), values


def float_dtype(dtype: Any, what: str = "Parameters") -> tf.DType:
    if dtype not in (float, np.float32, np.float64, tf.float32, tf.float64, "float32", "float64"):
        raise ModelError(
            f"{what} must be continuous, in float32 or float64, not "
            f"{getattr(dtype, 'name', dtype)}. Sum a discrete parameter out of the density."
        )
    return tf.as_dtype(np.float64 if dtype is float else dtype)


def initial_value(name: Any, value: Any, dtype: tf.DType) -> np.ndarray:
    try:
        if not isinstance(name, str) or value is None:
            raise TypeError("a name must be a string, and a value must be given")
        array = np.array(value, dtype.as_numpy_dtype)
    except (TypeError, ValueError) as error:
        raise ModelError(
            f"init must be a number, an array or a flat dict of them, but {name!r} is not: {error}"
        ) from error
    if not np.isfinite(array).all():
        raise ModelError(f"The starting value of '{name}' is not finite. Give finite numbers.")
    return array


def _named_constraints(constraints: Any, schema: Schema) -> dict[str, Bijector]:
    if constraints is None:
        return {}
    if not isinstance(constraints, Mapping):
        if not schema.lone:
            raise ModelError("init is a dict, so constraints must be a dict of bijectors by name.")
        constraints = {LONE_NAME: constraints}
    for name, bijector in constraints.items():
        if name not in schema.shapes:
            raise ModelError(
                f"constraints names '{name}', which is not in init. The parameters are "
                f"{', '.join(schema.shapes)}."
            )
        if bijector is not None and not isinstance(bijector, tfb.Bijector):
            raise ModelError(
                f"The constraint on '{name}' must be a TFP bijector, such as tfb.Exp() for a "
                f"positive value, not {bijector!r}."
            )
    return {name: bijector for name, bijector in constraints.items() if bijector is not None}


def _check_batch_shape(name: str, bijector: Bijector, shape: tuple[int, ...]) -> None:
    try:
        fits = bijector.experimental_batch_shape(x_event_ndims=len(shape)) == ()
    except NotImplementedError:  # A user's own bijector need not say.
        return
    except ValueError:
        fits = False
    if not fits:
        raise ModelError(
            f"The constraint on '{name}' has more axes than the parameter, whose shape is {shape}. "
            "Give init one value for each bound."
        )


def flat_start(layout: Layout, values: Values) -> np.ndarray:
    """`values` as a flat vector, checked to lie inside their constraints."""
    tensors = {name: tf.constant(value, layout.dtype) for name, value in values.items()}
    for name, bijector in layout.bijectors.items():
        _check_batch_shape(name, bijector, layout.free.shapes[name])
    try:
        flat = layout.unconstrain(tensors)
        back = layout.constrain(tf.identity(flat))
    except (TypeError, ValueError, tf.errors.OpError) as error:
        raise ModelError(
            f"The constraints on {', '.join(layout.bijectors)} do not accept the starting values. "
            f"Their own numbers must be {layout.dtype.name}, like the parameters: {error}"
        ) from error
    free = layout.split(flat)
    for name, value in values.items():
        if not (np.isfinite(free[name]).all() and np.allclose(back[name], value, 1e-3, 1e-6)):
            raise ModelError(
                f"The starting value of '{name}', {np.array2string(np.asarray(value), threshold=8)}"
                ", is on or outside the boundary of its constraint. Start strictly inside it."
            )
    return flat.numpy()
