"""A problem's log density on batches of flat, unconstrained points."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from tfbayes.annotations import Nest, Values
from tfbayes.data.rows.nests import length, take
from tfbayes.errors import ModelError, PrivateAPIError
from tfbayes.models.parameters.layout import Layout
from tfbayes.runtime.compiled import graphs, randomness
from tfbayes.runtime.compiled.batching import PointFunction, UserFunction
from tfbayes.runtime.dataflow.algebra import apply, plus
from tfbayes.runtime.dataflow.function import Dataflow, arguments_like, call
from tfbayes.runtime.dataflow.shapes import reshape


class Density:
    """`log_prob(params, data)` with its constraints' Jacobian, checked for shape as it is built.

    `values` and `values_and_gradients` are graph code on `(points, data)`.
    With `is_term`, `log_prob` is one term of a sum, so gets no Jacobian and is float64.
    A network is left to TensorFlow's maps, since its large products want the batch axis first.
    """

    def __init__(
        self,
        log_prob: Callable[[Any, Nest], Any],
        layout: Layout,
        start: np.ndarray,
        data: Nest,
        batched: bool = False,
        is_term: bool = False,
        is_network: bool = False,
    ) -> None:
        self._layout, self._is_term = layout, is_term
        self._start = self._params_at(start)
        self._user = UserFunction(log_prob, self._start, data, name="log_prob", batched=batched)
        if self._user.draws_in_graph:
            raise randomness.refusal("The log density")
        self.is_batched = self._user.batched
        self._may_flow = not (self.is_batched or is_network)
        self._point = tf.TensorSpec([layout.size], layout.dtype)
        self._values = PointFunction(self.value, self._read)
        # The tape goes inside the map. Around it, XLA compiles again at every call.
        self._both = PointFunction(with_gradient(self.value), self._read_with_gradient)
        self.cost = self._user.cost + 4 * layout.size
        self.in_python, self.broadcast = self._user.in_python, self._user.broadcast
        if batched:
            self._check_batched(start, data)
        elif not isinstance(self._user.outputs, tf.TensorSpec):
            raise ModelError("log_prob must return one number, not a dict.")
        elif self._user.outputs.shape.num_elements() not in (1, None):
            raise ModelError(
                f"log_prob returned shape {self._user.outputs.shape} for one point. It must "
                "return one number: add its terms up with tf.reduce_sum. If it takes a batch of "
                "points, pass batched=True."
            )

    @property
    def has_small_loop(self) -> bool:
        return self._may_flow and self._user.has_small_loop

    def _params_at(self, flat: np.ndarray) -> Nest:
        layout = self._layout
        return layout.schema.pack(layout.constrain(tf.constant(flat, layout.dtype)))

    def rehearse(self, data: Nest) -> None:
        self._user.rehearse(self._start, data)

    def refuse_if_random(self, written: Any) -> None:
        """Refuse a density that draws random numbers. `written` is the user's code within it."""
        self._user.refuse_if_random(written)

    def constrained(self, values: Values, data: Nest) -> np.ndarray:
        """The user's own log density at a few constrained points, without compiling."""
        schema, count = self._layout.schema, length(values)
        points = [take(values, slice(k, k + 1) if self.is_batched else k) for k in range(count)]
        function = graphs.trace(self._user.fn, schema.pack(points[0]), data)
        found = [function(schema.pack(point), data) for point in points]
        return np.ravel(found).astype(self._layout.dtype.name)

    def flow(self, data: Nest, with_gradient: bool = False) -> Dataflow | None:
        """The density of one flat point on such data, or None if TensorFlow must map it."""
        return (self._both if with_gradient else self._values).flow(self._point, data)

    def _read(self, point: tf.TensorSpec, data: Nest) -> Dataflow | None:
        layout = self._layout
        if not (self._may_flow and (constrained := layout.flow())):
            return None
        (values, log_det), shared = constrained.outputs, arguments_like(data, varies=False)
        value = reshape(call(self._user.traced_for(data), layout.schema.pack(values), shared), ())
        value = apply("Cast", value, dtype=tf.float64 if self._is_term else layout.dtype)
        total = value if self._is_term else plus(value, log_det)
        return Dataflow(constrained.point, (shared,), total)

    def _read_with_gradient(self, point: tf.TensorSpec, data: Nest) -> Dataflow | None:
        plain = self.flow(data)
        return plain and plain.with_gradient()

    def values(self, points: tf.Tensor, data: Nest) -> tf.Tensor:
        return (self.value if self.is_batched else self._values)(points, data)

    def values_and_gradients(self, points: tf.Tensor, data: Nest) -> tuple[tf.Tensor, tf.Tensor]:
        return (with_gradient(self.value) if self.is_batched else self._both)(points, data)

    def value(self, flat: tf.Tensor, data: Nest) -> tf.Tensor:
        layout = self._layout
        values, log_det = layout.constrain_with_log_det(flat)
        value = self._user.fn(layout.schema.pack(values), data)
        if self._is_term:
            return tf.cast(value, tf.float64)
        value = tf.reshape(tf.cast(value, layout.dtype), flat.shape[:-1])
        return value + log_det if layout.is_constrained() else value

    def _check_batched(self, start: np.ndarray, data: Nest) -> None:
        """Check that points do not affect one another, in a batch whose size no other axis has."""
        shapes = [*self._layout.schema.shapes.values(), *(k.shape for k in tf.nest.flatten(data))]
        taken = {size for shape in shapes for size in shape}
        count = next(size for size in range(5, 6 + len(taken)) if size not in taken)
        points = start + 1e-2 * np.arange(count)[:, None]
        batches = points, np.concatenate([points[:1], points[1:] + 0.3])
        remedy = "Sum over the other axes only, or write it for one point and leave batched out."
        try:
            together, shifted = (np.array(self._user.fn(self._params_at(k), data)) for k in batches)
        except PrivateAPIError:
            raise
        except Exception as error:
            raise ModelError(
                f"With batched=True, log_prob failed on a batch of {count} points: {error}\n"
                + remedy
            ) from error
        if together.shape not in ((count,), (count, 1)):
            raise ModelError(
                f"With batched=True, log_prob must return one value for each point, but a batch of "
                f"{count} gave shape {together.shape}. {remedy}"
            )
        if not np.allclose(together[0], shifted[0], 1e-5, 1e-6, equal_nan=True):
            raise ModelError(
                "With batched=True, the value of log_prob for one point changes with the other "
                f"points in the batch. {remedy}"
            )


def with_gradient(fn: Callable[..., tf.Tensor]) -> Callable[..., tuple[tf.Tensor, tf.Tensor]]:
    def value_and_gradient(point: tf.Tensor, *shared: Nest) -> tuple[tf.Tensor, tf.Tensor]:
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(point)
            value = fn(point, *shared)
        gradient = tape.gradient(value, point, unconnected_gradients="zero")
        return value, tf.ensure_shape(tf.convert_to_tensor(gradient), point.shape)

    return value_and_gradient
