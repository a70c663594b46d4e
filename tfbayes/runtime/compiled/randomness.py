"""Noticing that a user's function draws random numbers, which tracing would freeze."""

import contextlib
import dis
import functools
import hashlib
import inspect
import itertools
import operator
import os
import pickle
import random
import re
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from types import FrameType, GeneratorType
from typing import Any, TypeVar, cast

import numpy as np
import tensorflow as tf

from tfbayes.annotations import Nest
from tfbayes.errors import ModelError, private_member
from tfbayes.runtime.compiled import graphs
from tfbayes.runtime.compiled.reach import Generator, Reach, TFFunction, is_library

Function = TypeVar("Function", bound=Callable)

_STATEFUL_OP = re.compile(r"Random(?!GammaGrad)|Rng|Multinomial|(Parameterized)?TruncatedNormal")
_GO_BETWEEN = re.compile(r"random$|secrets$|tensorflow\.python\.autograph")
_BEFORE_ARGUMENTS = ("PRECALL", "PUSH_NULL")
_CONFIRMATIONS = 8
_COST_OF_WATCHING = 4  # In calls that are not watched.
_REMEDY = "Draw them once outside it, or make them parameters with a prior."
# NumPy's and Python's global generators serve every thread.
_DRAWING = threading.RLock()


def refusal(name: str, remedy: str = _REMEDY) -> ModelError:
    return ModelError(
        f"{name} draws random numbers, but it must give the same result whenever it gets the same "
        f"values. {remedy}"
    )


def refuse_if_random(name: str, fn: Any, call: Callable[[], Nest], remedy: str = _REMEDY) -> None:
    """Refuse the user's `fn`, which `call` runs eagerly at fixed arguments."""
    if varies(Reach(fn), lambda: as_bytes(call()), as_bytes(call())):
        raise refusal(name, remedy)


def as_bytes(values: Nest) -> bytes:
    """Values to compare, without the last digits that the order of a sum can change."""
    with np.errstate(all="ignore"):
        return b"".join(np.asarray(each, np.float32).tobytes() for each in tf.nest.flatten(values))


def varies(reach: Reach, observe: Callable[[], bytes], last: bytes, repeats: int = 1) -> bool:
    """Whether `observe`, which calls the user's code and gave `last`, changes or draws.

    Watching the sources catches a draw that seldom changes the result, such as a rare event.
    """
    return _varies(reach, observe, last, repeats) or bool(frozen_functions(reach))


def _varies(reach: Reach, observe: Callable[[], bytes], last: bytes, repeats: int) -> bool:
    sources = [*_generators(reach), *reach.iterators]

    def changes(is_watched: bool) -> bool:
        nonlocal last
        before, previous = list(map(_state, sources)), last
        with _watching(reach, is_watched) as draws:
            last = observe()
        return bool(draws) or last != previous or before != list(map(_state, sources))

    repeats = max(repeats - _COST_OF_WATCHING * reach.may_draw, 1)
    if not any(changes(reach.may_draw and not turn) for turn in range(repeats)):
        return False
    # A first call may only have filled a cache, and another thread may be using a generator.
    before = list(map(_state, sources))
    time.sleep(0.02)
    sources = [each for each, old in zip(sources, before, strict=True) if _state(each) == old]
    return any(changes(reach.may_draw and not turn) for turn in range(_CONFIRMATIONS))


@contextlib.contextmanager
def _watching(reach: Reach, is_wanted: bool) -> Iterator[list[FrameType]]:
    """List where this thread seeds a generator from the system, or resumes a Python generator."""
    waiting = {each.gi_frame for each in reach.iterators if isinstance(each, GeneratorType)}
    seeding, draws = random.Random.seed.__code__, []

    def note(frame: FrameType, event: str, called: Any) -> None:
        if event == "call" and frame in waiting:
            draws.append(frame)
        elif called is os.urandom or (frame.f_code is seeding and frame.f_locals["a"] is None):
            callers = (each for each, _ in traceback.walk_stack(frame))
            caller = next(k for k in callers if not _GO_BETWEEN.match(_module_of(k)))
            if not (is_library(_module_of(caller)) or _seeds_again(caller)):
                draws.append(caller)

    if not is_wanted or sys.getprofile():  # A profiler that is written in C could not be put back.
        yield draws
        return
    sys.setprofile(note)
    try:
        yield draws
    finally:
        sys.setprofile(None)


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _seeds_again(frame: FrameType) -> bool:
    """`RandomState(seed)` and `jumped()` take the system's entropy, and then overwrite it."""
    known = {**frame.f_globals, **frame.f_locals}
    names = ["RandomState", *(name for name, k in known.items() if k is np.random.RandomState)]
    steps = (k for k in dis.get_instructions(frame.f_code) if k.opname not in _BEFORE_ARGUMENTS)
    return any(
        step.argval == "jumped" or (step.argval in names and after.argval not in (None, ()))
        for step, after in itertools.pairwise(steps)
        if step.argval == "jumped" or (after.opname, after.arg) != ("CALL", 0)
    )


def frozen_functions(reach: Reach) -> list[Any]:
    """The user's `tf.function`s that drew numbers in Python when they were traced."""

    def is_frozen(function: Any) -> bool:
        if not (inner := Reach(function.python_function)).may_draw:
            return False
        for traced in private_member(function, "_list_all_concrete_functions")()[-1:]:

            def observe(signature: Any = traced.structured_input_signature) -> bytes:
                again = tf.function(function.python_function)
                return frozen_numbers(again.get_concrete_function(*signature[0], **signature[1]))

            with contextlib.suppress(TypeError, ValueError):  # Not every argument has a spec.
                return _varies(inner, observe, observe(), 1)
        return False

    return [
        each
        for each in reach.tf_functions
        if each.experimental_get_tracing_count() and is_frozen(each)
    ]


def thawed(name: str, fn: Any) -> Any:
    """`fn`, which draws in Python, without a `tf.function` that would freeze its numbers."""
    plain = fn.python_function if isinstance(fn, TFFunction) else fn
    for each in frozen_functions(Reach(plain)):
        raise ModelError(
            f"{name} calls {getattr(each, '__name__', 'code')}, a tf.function that draws random "
            "numbers in Python, so all points would share one draw. Leave out @tf.function, or "
            "draw with tf.random."
        )
    return plain


def draws_in_graph(traced: graphs.Traced) -> bool:
    """Whether a traced function's results come from TensorFlow's or Keras's stateful generators."""
    ops = graphs.op_types(traced)
    if "AssignVariableOp" in ops and any(op.startswith("StatelessRandom") for op in ops):
        return True
    if not any(map(_STATEFUL_OP.match, ops)):
        return False
    used = (op for each in traced.graph.outputs for op in graphs.upstream(each))
    return draws_in_nested(traced) or any(_STATEFUL_OP.match(op.type) for op in used)


def draws_in_nested(traced: graphs.Traced) -> bool:
    """Whether a branch, a loop or an inner `tf.function` holds a stateful random op."""
    functions = traced.graph.as_graph_def().library.function
    return any(_STATEFUL_OP.match(node.op) for each in functions for node in each.node_def)


def frozen_numbers(traced: graphs.Traced) -> bytes:
    """A hash of the numbers that tracing has made constants."""
    tensors = (node.attr["value"].tensor for node in graphs.nodes(traced) if node.op == "Const")
    parts = [each.SerializeToString() for each in tensors if each.dtype != tf.string]
    parts += [np.asarray(k).tobytes() for k in traced.captured_inputs if k.dtype.is_numeric]
    return b"".join(sorted(hashlib.sha256(part).digest() for part in parts))


def _generators(reach: Reach) -> list[Generator]:
    """The global generators of NumPy and Python, and those within reach."""
    everyones = [cast(Any, each).__self__ for each in (np.random.random, random.random)]
    found = {id(each): each for each in (*everyones, *reach.generators)}
    return [each for each in found.values() if not isinstance(each, random.SystemRandom)]


def _state(generator: Any) -> bytes | int:
    if not isinstance(generator, Generator):
        return operator.length_hint(generator)
    if isinstance(generator, tf.random.Generator):
        return np.asarray(generator.state).tobytes()
    if isinstance(generator, np.random.Generator):
        return pickle.dumps(generator.bit_generator.state)
    if isinstance(generator, np.random.RandomState):
        return pickle.dumps(generator.get_state(legacy=False))
    return pickle.dumps(generator.getstate())


def in_turn(method: Function) -> Function:
    """Have threads wait for one another in `method`, if its argument `fn` may draw in Python."""

    @functools.wraps(method)
    def waiting(*args: Any, **kwargs: Any) -> Any:
        fn = inspect.signature(method).bind(*args, **kwargs).arguments["fn"]
        # A graph calls back on a thread of its own, while the caller still has the turn.
        modules = (_module_of(frame) for frame, _ in traceback.walk_stack(None))
        is_free = not Reach(fn).may_draw or any(k.endswith(".script_ops") for k in modules)
        with contextlib.nullcontext() if is_free else _DRAWING:
            return method(*args, **kwargs)

    return cast(Function, waiting)


@contextlib.contextmanager
def seeded(fn: Any, rng: np.random.Generator) -> Iterator[None]:
    """Seed the generators that `fn` can reach from `rng`, and put them back afterwards."""
    with contextlib.ExitStack() as undo:
        for each in _generators(Reach(fn)):
            seed = int(rng.integers(2**31))
            if isinstance(each, tf.random.Generator):
                undo.callback(each.reset, np.array(each.state))
                each.reset_from_seed(seed)
            elif isinstance(each, np.random.Generator):
                bits = each.bit_generator
                undo.callback(setattr, bits, "state", bits.state)
                bits.state = type(bits)(seed).state
            elif isinstance(each, np.random.RandomState):
                undo.callback(each.set_state, each.get_state(legacy=False))
                each.seed(seed)
            else:
                undo.callback(each.setstate, each.getstate())
                each.seed(seed)
        yield
