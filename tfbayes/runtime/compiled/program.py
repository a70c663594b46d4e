"""Compiled programs: tracing, the fallback from XLA, and the cache that holds them."""

import contextlib
import re
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from functools import partial
from typing import Literal, TypeVar, cast

import numpy as np
import tensorflow as tf

from tfbayes import errors
from tfbayes.annotations import Nest
from tfbayes.errors import InferenceError, ModelError
from tfbayes.runtime.collectives import fault_of_workers
from tfbayes.runtime.compiled import graphs, light
from tfbayes.runtime.compiled.batching import one_at_a_time
from tfbayes.runtime.interrupts import keeping_interrupts
from tfbayes.runtime.memory import is_out_of_memory, out_of_memory
from tfbayes.runtime.precision import without_tf32

Value = TypeVar("Value")

# How a program runs: as the option `jit_compile` says, or as a plain graph of a few small ops.
Mode = bool | None | Literal["light"]

_CACHE_SIZE = 64
_MISSING, _CHANGING_A_CACHE = object(), threading.RLock()


class ProgramCache:
    """A least-recently-used cache of what has been compiled for one problem.

    Attributes:
        prefers_plain: Whether its programs are faster without XLA, for `jit_compile=None`.
    """

    def __init__(self, size: int = _CACHE_SIZE) -> None:
        self._size, self.prefers_plain = size, False
        self.entries: OrderedDict[Hashable, object] = OrderedDict()
        self.num_traces = 0
        self._announced_fallback = False

    def __getstate__(self) -> dict:
        """A copy in another process compiles anew."""
        return vars(self) | {"entries": OrderedDict()}

    def get(self, key: Hashable, make: Callable[[], Value]) -> Value:
        found = self.entries.get(key, _MISSING)
        found = make() if found is _MISSING else found
        with _CHANGING_A_CACHE:
            found = self.entries.setdefault(key, found)
            self.entries.move_to_end(key)
            if len(self.entries) > self._size:
                self.entries.popitem(last=False)
        return cast(Value, found)

    def program(
        self, key: Hashable, fn: Callable, mode: Mode, prepare: Callable | None = None
    ) -> "Program":
        mode = False if mode is None and self.prefers_plain else mode
        return self.get((key, mode), lambda: Program(fn, prepare, mode, self))

    def announce_fallback(self, reason: str) -> None:
        if not self._announced_fallback:
            self._announced_fallback = True
            errors.warn_at_caller(
                f"Running as a plain graph, without XLA, which is slower: {reason}. Write the "
                "problem in TensorFlow ops that compile, or pass jit_compile=False to hide this.",
                UserWarning,
            )


# For programs that hold nothing of any one problem, so that all problems of one form share them.
SHARED_PROGRAMS = ProgramCache(size=48)


class Trace:
    """A program for one set of argument shapes, with its arguments and results flattened."""

    def __init__(self, concrete: graphs.Traced, compiled_part: graphs.Traced | None) -> None:
        """A light program has no `compiled_part` of its own."""
        self.concrete, self.compiled_part = concrete, compiled_part or concrete
        self._context: Callable = contextlib.nullcontext
        if compiled_part is None:
            self._context = partial(light.lightly, light.suits_one_thread(concrete))
        self._outputs = concrete.structured_outputs
        # Calling the concrete function itself spends longer on binding than a small block runs.
        self._call = errors.private_member(concrete, "inference_fn.call_flat")

    def __call__(self, flat: list[Nest]) -> Nest:
        tensors = [part if isinstance(part, tf.Tensor) else tf.constant(part) for part in flat]
        with self._context():
            outputs = self._call(*tensors, *self.concrete.captured_inputs)
        return tf.nest.pack_sequence_as(self._outputs, outputs or [])


class Program:
    """A function of nests of arrays, compiled once for each set of shapes.

    `prepare` maps the arguments to `fn`'s in a plain graph. Noise is drawn there: TensorFlow's
    own kernels are faster than XLA's, take no time to compile and cover every distribution.
    With `jit_compile=None`, what XLA refuses runs as a plain graph.
    """

    def __init__(
        self, fn: Callable, prepare: Callable | None, mode: Mode, cache: ProgramCache
    ) -> None:
        self._fn, self._prepare, self._mode, self._cache = fn, prepare, mode, cache
        self._jit_compile = False if mode == "light" else mode
        self.traces: OrderedDict[tuple, Trace] = OrderedDict()
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple:
        return Program, (self._fn, self._prepare, self._mode, ProgramCache())

    @without_tf32
    def __call__(self, *args: Nest) -> Nest:
        flat = tf.nest.flatten(args)
        try:
            with self._lock:
                if (trace := self.traces.get(_signature(flat))) is None:
                    with keeping_interrupts():
                        return self._first_call(args, flat)
            return trace(flat)
        except tf.errors.OpError as error:
            if is_out_of_memory(error):
                raise InferenceError(out_of_memory("The problem's code", error)) from error
            if fault := fault_of_workers(error):
                raise fault from error
            raise InferenceError(
                f"The problem's own code failed during the run: {error.message.strip()[-800:]}\n"
                "Make it give a log density of -inf there, and not raise an error."
            ) from error

    @without_tf32
    def trace_for(self, *args: Nest) -> Trace:
        signature = _signature(tf.nest.flatten(args))
        if signature not in self.traces:
            self(*args)
        return self.traces[signature]

    def _first_call(self, args: tuple, flat: list[Nest]) -> Nest:
        """Trace and run the fastest form that works: XLA before plain, vectorised before looped."""
        reason = ""
        for xla in {None: (True, False), True: (True,), False: (False,)}[self._jit_compile]:
            for sequential in (False, True):
                trace = None
                try:
                    trace = self._trace(args, flat, xla, sequential)
                    if xla and graphs.op_types(trace.compiled_part) & graphs.PYTHON_OPS:
                        reason = "the problem calls back into Python (NumPy or SciPy code)"
                        break
                    result = trace(flat)
                except Exception as error:  # `vectorized_map` and XLA each raise many kinds.
                    if isinstance(error, ModelError | errors.PrivateAPIError):
                        raise
                    # Repeating an all-reduce would put this worker out of step with the rest.
                    ops = graphs.op_types(trace.concrete) if trace else frozenset()
                    if is_out_of_memory(error) or "CollectiveReduceV2" in ops:
                        raise
                    if sequential and not (xla and isinstance(error, tf.errors.OpError)):
                        raise
                    reason = _why_xla_failed(error)
                    continue
                if not xla and self._jit_compile is None:
                    self._cache.announce_fallback(reason)
                self.traces[_signature(flat)] = trace
                if len(self.traces) > _CACHE_SIZE:
                    self.traces.popitem(last=False)
                return result
        raise ModelError(f"jit_compile=True cannot be met, as {reason}. Leave jit_compile out.")

    def _trace(self, args: tuple, flat: list[Nest], xla: bool, sequential: bool) -> Trace:
        self._cache.num_traces += 1
        inner = tf.function(lambda *parts: self._fn(*parts), jit_compile=xla, autograph=False)
        compiled = []

        def outer(*tensors: tf.Tensor) -> Nest:
            parts = tf.nest.pack_sequence_as(args, tensors)
            parts = self._prepare(*parts) if self._prepare else parts
            if self._mode == "light":
                return self._fn(*parts)
            compiled.append(inner.get_concrete_function(*parts))
            return inner(*parts)

        token = one_at_a_time.set(sequential)
        try:
            with light.lightly() if self._mode == "light" else contextlib.nullcontext():
                whole = graphs.trace(outer, *flat)
            return Trace(whole, compiled[-1] if compiled else None)
        finally:
            one_at_a_time.reset(token)


def _why_xla_failed(error: Exception) -> str:
    message = str(getattr(error, "message", error)).strip()
    missing = re.search(r"No registered '(\w+)' OpKernel", message)
    return f"XLA has no {missing[1]} op" if missing else f"XLA said: {message[:200]}"


def _signature(flat: list[Nest]) -> tuple:
    # XLA fixes the precision of matrix products as it compiles them.
    tf32 = tf.config.experimental.tensor_float_32_execution_enabled()
    return tf32, *((tuple(part.shape), tf.as_dtype(part.dtype)) for part in flat)


def to_numpy(nest: Nest) -> Nest:
    return tf.nest.map_structure(lambda part: part.numpy(), nest)


def map_rows(program: Callable[..., Nest], rows: Nest, size: int, *shared: Nest) -> Nest:
    """Apply `program` to a nest of arrays, `size` rows a call; a short last call is padded."""
    count = len(tf.nest.flatten(rows)[0])
    outputs: list[np.ndarray] = []
    for start in range(0, count, size):
        span: slice | np.ndarray = slice(start, start + size)
        if start + size > count:
            span = np.minimum(np.arange(start, start + size), count - 1)
        result = program(tf.nest.map_structure(lambda part, at=span: part[at], rows), *shared)
        parts = [part.numpy() for part in tf.nest.flatten(result)]
        outputs = outputs or [np.empty((count, *part.shape[1:]), part.dtype) for part in parts]
        for output, part in zip(outputs, parts, strict=True):
            output[start : start + size] = part[: count - start]
    return tf.nest.pack_sequence_as(result, outputs)
