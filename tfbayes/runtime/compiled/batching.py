"""Turning a user's function of one point into graph code on a batch of points."""

import contextlib
import contextvars
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import numpy as np
import tensorflow as tf

from tfbayes.annotations import Nest
from tfbayes.errors import ModelError, PrivateAPIError
from tfbayes.runtime import seeds
from tfbayes.runtime.compiled import (
    batch_last,
    broadcasts,
    fused_loop,
    graphs,
    randomness,
    rehearsal,
)
from tfbayes.runtime.compiled.in_python import called_from_graph
from tfbayes.runtime.dataflow.function import Dataflow
from tfbayes.runtime.dataflow.node import Unsupported

# Set while a program is traced again because its vectorised or fused form failed.
one_at_a_time: contextvars.ContextVar[bool] = contextvars.ContextVar("one_at_a_time", default=False)

# `vectorized_map` accepts these, but what it makes of them does not compile.
_SEQUENTIAL_OPS = (
    graphs.PYTHON_OPS | graphs.LOOP_OPS | graphs.BRANCH_OPS | {"StatelessRandomGetKeyCounter"}
)
# A small function is traced again up to this often, or for this many ops, to see if it is random.
_MOST_REPEATS, _REPEATED_OPS = 12, 200


class PointFunction:
    """`fn(point, *shared)`, traced once and mapped over the leading axis of a nest of points.

    Args:
        read: Gives the `Dataflow` for such arguments, if there is a better way than to trace `fn`.
    """

    def __init__(
        self, fn: Callable[..., Nest], read: Callable[..., Dataflow | None] | None = None
    ) -> None:
        self._read = read or (lambda *args: Dataflow.of(graphs.trace(fn, *args), *args))
        self._mapped = MappedFunction(fn)
        self._flows: dict[str, Dataflow | None] = {}

    def flow(self, point: Nest, *shared: Nest) -> Dataflow | None:
        """The nodes for arguments of these shapes, or None if TensorFlow must map the function."""
        if (key := graphs.structure((point, *shared))) not in self._flows:
            try:
                with graphs.without_collecting():
                    self._flows[key] = self._read(point, *shared)
            except Unsupported:
                self._flows[key] = None
        return self._flows[key]

    def __call__(self, points: Nest, *shared: Nest) -> Nest:
        if tf.nest.flatten(points)[0].shape[0] is None:
            return self._mapped(points, *shared)
        point = tf.nest.map_structure(lambda k: tf.TensorSpec(k.shape[1:], k.dtype), points)
        return (self.flow(point, *shared) or self._mapped)(points, *shared)


class MappedFunction:
    """As `PointFunction`, but by TensorFlow's own maps. They take any op, and trace slowly."""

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
        draws_in_graph: Whether it draws random numbers by stateful TensorFlow ops.
    """

    def __init__(
        self, fn: Callable[..., Nest], point: Nest, *shared: Nest, name: str, batched: bool = False
    ) -> None:
        if not callable(fn):
            raise ModelError(f"{name} must be callable, not {type(fn).__name__}.")
        self.batched, self._name, self._is_random = batched, name, False
        self._given, self._point, self._shared = fn, point, shared
        dtype = tf.nest.flatten(point)[0].dtype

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
                concrete = self._trace()
                break
            except (ModelError, PrivateAPIError):
                raise
            except Exception:  # Any failure here recurs, with a clearer trace, when run eagerly.
                continue
        else:
            concrete = self._call_back()
        self._describe(concrete)

    @property
    def _arguments(self) -> tuple:
        return _add_batch_axis(self._point) if self.batched else self._point, *self._shared

    @cached_property
    def has_small_loop(self) -> bool:
        """Whether it holds a loop that XLA makes one kernel of."""
        return not self.in_python and fused_loop.is_worthwhile(self._traced)

    def traced_for(self, *shared: Nest) -> graphs.Traced:
        if graphs.structure(shared) == graphs.structure(self._shared):
            return self._traced
        return graphs.trace(self.fn, self._arguments[0], *shared)

    def _trace(self) -> graphs.Traced:
        return graphs.trace(self.fn, *self._arguments)

    def _call_back(self) -> graphs.Traced:
        """Have the graph call the user's function in Python, and trace that."""
        example = self._arguments[0]
        self.fn = called_from_graph(self._given, example, self._shared, self._name, self.batched)
        self.batched = True
        return self._trace()

    def _describe(self, concrete: graphs.Traced) -> None:
        self._traced, self.broadcast = concrete, broadcasts.find_accident(concrete)
        self.draws_in_graph = randomness.draws_in_graph(concrete)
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

    def draws_in_python(self, written: Any) -> bool:
        """Whether it draws random numbers in Python. `written` is the user's code within it."""
        if (reach := randomness.Reach(written)).is_plain:
            return False

        def observe(traced: graphs.Traced) -> bytes:
            with rehearsal.on_cpu(), contextlib.suppress(tf.errors.OpError):  # The run reports it.
                values = traced(*self._arguments) if self.in_python else ()
                return randomness.frozen_numbers(traced) + randomness.as_bytes(values)
            return b""

        size = len(self._traced.graph.get_operations())
        repeats = int(np.clip(_REPEATED_OPS // size, 1, _MOST_REPEATS))
        return randomness.varies(
            reach, lambda: observe(self._trace()), observe(self._traced), repeats
        )

    def refuse_if_random(self, written: Any) -> None:
        if self.draws_in_graph or self.draws_in_python(written):
            raise randomness.refusal(self._name)

    def over_draws(self, seed: Any) -> Callable[[Nest], Nest]:
        """Graph code on a batch of points, each of which gets its own random numbers, if any.

        Call this before reading the attributes, which it may change. Run the code within `seeded`.
        """
        in_python = self.draws_in_python(self._given)
        self._is_random = in_python or self.draws_in_graph
        if in_python:
            self._given = randomness.thawed(self._name, self._given)
        if in_python and not self.batched:
            self._describe(self._call_back())
        if not self.draws_in_graph:
            return self.fn if self.batched else PointFunction(self.fn)
        # Nested graphs that share a seed would also share their numbers.
        is_seeded = seed is not None and not randomness.draws_in_nested(self._traced)
        graph_seed = int(seeds.generator(seed).integers(1, 2**31)) if is_seeded else None

        def one(point: Nest) -> Nest:
            tf.compat.v1.get_default_graph().seed = graph_seed
            return self.fn(point)

        return partial(tf.map_fn, one, fn_output_signature=self.outputs, parallel_iterations=1)

    def seeded(self, seed: Any) -> contextlib.AbstractContextManager:
        """A context in which the generators that the function draws from start at `seed`."""
        rng = seeds.generator(seed)
        is_seeded = seed is not None and self._is_random
        return randomness.seeded(self._given, rng) if is_seeded else contextlib.nullcontext()


def _add_batch_axis(point: Nest) -> Nest:
    return tf.nest.map_structure(lambda part: part[None], point)


def _with_autograph(fn: Callable[..., Nest]) -> Callable[..., Nest]:
    def call(*args: Nest) -> Nest:
        return fn(*args)

    # Inline, since the gradient of a branch inside a nested `tf.function` does not compile.
    return tf.autograph.to_graph(call)
