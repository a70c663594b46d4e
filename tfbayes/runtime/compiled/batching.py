"""Turning a user's function of one point into graph code on a batch of points."""

import contextvars
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from tfbayes.annotations import Nest
from tfbayes.errors import FunctionError, ModelError, PrivateAPIError
from tfbayes.runtime.compiled import batch_last, broadcasts, fused_loop, graphs, rehearsal
from tfbayes.runtime.memory import is_out_of_memory, out_of_memory

# Set while a program is traced again because its vectorised or fused form failed.
one_at_a_time: contextvars.ContextVar[bool] = contextvars.ContextVar("one_at_a_time", default=False)

# `vectorized_map` accepts these, but what it makes of them does not compile.
_SEQUENTIAL_OPS = (
    graphs.PYTHON_OPS | graphs.LOOP_OPS | graphs.BRANCH_OPS | {"StatelessRandomGetKeyCounter"}
)


class PointFunction:
    """`fn(point, *shared)`, traced once and mapped over the leading axis of a nest of points."""

    def __init__(self, fn: Callable[..., Nest]) -> None:
        self._one = tf.function(lambda *args: fn(*args), autograph=False)
        self._many = tf.function(self._map, autograph=False)

    def __call__(self, points: Nest, *shared: Nest) -> Nest:
        return self._many(points, shared, one_at_a_time.get())

    def _map(self, points: Nest, shared: tuple, sequential: bool) -> Nest:
        spec = tf.nest.map_structure(lambda part: tf.TensorSpec(part.shape[1:], part.dtype), points)
        concrete = self._one.get_concrete_function(spec, *shared)
        outputs = tf.nest.map_structure(tf.TensorSpec.from_tensor, concrete.structured_outputs)

        def one(point: Nest) -> Nest:
            return concrete(point, *shared)

        count = tf.nest.flatten(points)[0].shape[0]

        def loop() -> Nest:
            if count != 1:
                return tf.map_fn(one, points, fn_output_signature=outputs)
            only = one(tf.nest.map_structure(lambda part: part[0], points))
            return tf.nest.map_structure(lambda part: part[None], only)

        if not sequential and fused_loop.is_worthwhile(concrete):
            values = fused_loop.fuse(loop)
        elif sequential or count == 1 or graphs.op_types(concrete) & _SEQUENTIAL_OPS:
            values = loop()
        else:
            values = batch_last.vectorized_map(one, points)
        return tf.nest.map_structure(
            lambda value, spec: tf.ensure_shape(value, [count, *spec.shape]), values, outputs
        )


class UserFunction:
    """A user's `fn(point, *shared)` in a form that can be traced.

    Python control flow goes through AutoGraph. NumPy and SciPy code is called back from the graph.

    Attributes:
        fn: The traceable form.
        batched: Whether `fn` takes a leading batch axis.
        outputs: The specs of the outputs for one point.
        in_python: Whether it calls back into Python, and so has neither XLA nor a gradient.
        cost: About how many numbers are computed for one point.
        broadcast: The n of an accidental n by n broadcast in it, if there is one.
    """

    def __init__(
        self, fn: Callable[..., Nest], point: Nest, *shared: Nest, name: str, batched: bool = False
    ) -> None:
        if not callable(fn):
            raise ModelError(f"{name} must be callable, not {type(fn).__name__}.")
        self.batched = batched
        dtype = tf.nest.flatten(point)[0].dtype
        example = _add_batch_axis(point) if batched else point

        def as_tensors(result: Nest) -> Nest:
            if result is None:
                raise ModelError(f"{name} returned None. It must return a value.")
            if isinstance(result, dict):
                return {key: as_tensors(part) for key, part in result.items()}
            return tf.convert_to_tensor(result, dtype_hint=dtype)

        for traceable in (lambda plain: plain, _with_autograph):
            try:
                inner = traceable(fn)
                self.fn: Callable = lambda *args, inner=inner: as_tensors(inner(*args))
                concrete = graphs.trace(self.fn, example, *shared)
                break
            except (ModelError, PrivateAPIError):
                raise
            except Exception:  # Any failure here recurs, with a clearer trace, when run eagerly.
                continue
        else:
            self.fn = _called_from_graph(fn, example, shared, name, batched)
            self.batched = True
            concrete = graphs.trace(self.fn, _add_batch_axis(point), *shared)
        self._name, self._traced = name, concrete
        self.broadcast = broadcasts.find_accident(concrete)
        self.in_python = bool(graphs.op_types(concrete) & graphs.PYTHON_OPS)
        self.cost = 50_000 if self.in_python else graphs.cost(concrete)
        self.outputs = tf.nest.map_structure(
            lambda out: tf.TensorSpec(out.shape[1:] if self.batched else out.shape, out.dtype),
            concrete.structured_outputs,
        )

    def rehearse(self, point: Nest, *shared: Nest) -> None:
        """Run the function once on the CPU, to refuse an index that is out of range."""
        if not self.in_python or "GatherV2" in graphs.op_types(self._traced):
            example = _add_batch_axis(point) if self.batched else point
            rehearsal.check_indices(self.fn, (example, *shared), self._name, self._traced)

    def over_batch(self) -> Callable[..., Nest]:
        return self.fn if self.batched else PointFunction(self.fn)


def _add_batch_axis(point: Nest) -> Nest:
    return tf.nest.map_structure(lambda part: part[None], point)


def _with_autograph(fn: Callable[..., Nest]) -> Callable[..., Nest]:
    def call(*args: Nest) -> Nest:
        return fn(*args)

    # Inline, since the gradient of a branch inside a nested `tf.function` does not compile.
    return tf.autograph.to_graph(call)


def _called_from_graph(
    fn: Callable[..., Nest], example: Nest, shared: tuple, name: str, batched: bool
) -> Callable[..., tf.Tensor]:
    """A batched graph op that calls `fn` on NumPy arrays or, if it needs them, eager tensors."""
    failure = None
    for convert in (lambda value: np.asarray(value)[()], tf.convert_to_tensor):
        try:
            result = fn(*tf.nest.map_structure(convert, (example, *shared)))
            first = np.asarray(result, np.float64)
            # TensorFlow code that runs only on NumPy input has a fault, such as a wrong dtype.
            if convert is tf.convert_to_tensor or not tf.is_tensor(result):
                break
        except Exception as error:
            rehearsal.refuse_bad_index(error, name)
            if is_out_of_memory(error):
                raise ModelError(out_of_memory(name, error)) from error
            failure = error
    else:
        raise FunctionError(
            f"{name} failed at the starting point with {type(failure).__name__}: {failure}\n"
            "Check that it takes the structure and shapes that it is given, and that its "
            f"constants have their dtype, {tf.nest.flatten(example)[0].dtype.name}."
        ) from failure
    shape = first.shape[1:] if batched else first.shape
    num_parts = len(tf.nest.flatten(example))

    def on_host(*flat: np.ndarray) -> np.ndarray:
        parts, rest = flat[:num_parts], tf.nest.pack_sequence_as(shared, flat[num_parts:])
        rest = tf.nest.map_structure(convert, rest)

        def call(values: Nest) -> Nest:
            if not tf.nest.is_nested(example):
                return fn(convert(values[0]), *rest)
            return fn(tf.nest.pack_sequence_as(example, [convert(v) for v in values]), *rest)

        with np.errstate(all="ignore"):  # Values that are not finite are counted by the caller.
            values = call(parts) if batched else [call(row) for row in zip(*parts, strict=True)]
        return np.asarray(values, np.float64)

    def in_graph(points: Nest, *inner: Nest) -> tf.Tensor:
        flat = tf.nest.flatten((points, inner))
        values = tf.numpy_function(on_host, flat, tf.float64)
        return tf.ensure_shape(values, [flat[0].shape[0], *shape])

    return in_graph
