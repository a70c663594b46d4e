"""Noticing that a user's function draws random numbers, which tracing would freeze."""

import contextlib
import functools
import hashlib
import inspect
import pickle
import random
import re
import time
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any

import numpy as np
import tensorflow as tf

from tfbayes.annotations import Nest
from tfbayes.errors import ModelError
from tfbayes.runtime.compiled import graphs

Generator = random.Random | np.random.RandomState | np.random.Generator | tf.random.Generator

_STATEFUL_OP = re.compile(r"Random(?!GammaGrad)|Rng|Multinomial|(Parameterized)?TruncatedNormal")
# The search for generators stays out of these packages' objects, and out of long containers.
_LIBRARIES = frozenset({"keras", "numpy", "pandas", "tensorflow", "tensorflow_probability"})
_DEPTH, _MOST_ITEMS = 5, 100
_CONFIRMATIONS = 8
_REMEDY = "Draw them once outside it, or make them parameters with a prior."


def refusal(name: str, remedy: str = _REMEDY) -> ModelError:
    return ModelError(
        f"{name} draws random numbers, but it must give the same result whenever it gets the same "
        f"values. {remedy}"
    )


def refuse_if_random(name: str, fn: Any, call: Callable[[], Nest], remedy: str = _REMEDY) -> None:
    """Refuse the user's `fn`, which `call` runs eagerly at fixed arguments."""
    if varies(fn, lambda: as_bytes(call()), as_bytes(call())):
        raise refusal(name, remedy)


def as_bytes(values: Nest) -> bytes:
    """Values to compare, without the last digits that the order of a sum can change."""
    with np.errstate(all="ignore"):
        return b"".join(np.asarray(each, np.float32).tobytes() for each in tf.nest.flatten(values))


def varies(fn: Any, observe: Callable[[], bytes], last: bytes, repeats: int = 1) -> bool:
    """Whether `observe`, which calls `fn` and gave `last`, changes or advances a generator.

    Watching the generators catches a draw that seldom changes the result, such as a rare event.
    """
    generators = generators_of(fn)

    def changes() -> bool:
        nonlocal last
        before, previous = list(map(_state, generators)), last
        last = observe()
        return last != previous or before != list(map(_state, generators))

    if not any(changes() for _ in range(repeats)):
        return False
    # A first call may only have filled a cache, and another thread may be using a generator.
    before = list(map(_state, generators))
    time.sleep(0.02)
    generators = [each for each, old in zip(generators, before, strict=True) if _state(each) == old]
    return any(changes() for _ in range(_CONFIRMATIONS))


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


def generators_of(fn: Any) -> list[Generator]:
    """The global generators of NumPy and Python, and those that `fn` can reach."""
    seen: dict[int, Any] = {}
    level = [fn, np.random.random, random.random]
    for _ in range(_DEPTH):
        new = {id(each): each for each in level if id(each) not in seen}
        seen |= new
        level = [inner for each in new.values() for inner in _referents(each)]
    found = (each for each in seen.values() if isinstance(each, Generator))
    return [each for each in found if not isinstance(each, random.SystemRandom)]


def _referents(value: Any) -> list[Any]:
    if isinstance(value, dict | list | tuple):
        items = value.values() if isinstance(value, dict) else value
        return list(items) if len(value) <= _MOST_ITEMS else []
    if isinstance(value, functools.partial):
        return [value.func, *value.args, *value.keywords.values()]
    if inspect.isfunction(value):
        found = [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
        for cell in value.__closure__ or ():
            with contextlib.suppress(ValueError):  # The cell is empty.
                found.append(cell.cell_contents)
        names = _names(value.__code__)
        found += [value.__globals__.get(name) for name in names]
        modules = [vars(each) for each in found if inspect.ismodule(each)]
        return found + [each[name] for each in modules for name in names if name in each]
    if inspect.isroutine(value):
        return [getattr(value, name, None) for name in ("__self__", "__func__")]
    if inspect.ismodule(value) or type(value).__module__.partition(".")[0] in _LIBRARIES:
        return []
    return list(getattr(value, "__dict__", {}).values())[:_MOST_ITEMS]


def _names(code: CodeType) -> list[str]:
    inner = (each for each in code.co_consts if isinstance(each, CodeType))
    return [*code.co_names, *(name for each in inner for name in _names(each))]


def _state(generator: Generator) -> bytes:
    if isinstance(generator, tf.random.Generator):
        return np.asarray(generator.state).tobytes()
    if isinstance(generator, np.random.Generator):
        return pickle.dumps(generator.bit_generator.state)
    if isinstance(generator, np.random.RandomState):
        return pickle.dumps(generator.get_state(legacy=False))
    return pickle.dumps(generator.getstate())


@contextlib.contextmanager
def seeded(fn: Any, rng: np.random.Generator) -> Iterator[None]:
    """Seed the generators that `fn` can reach from `rng`, and put them back afterwards."""
    with contextlib.ExitStack() as undo:
        for each in generators_of(fn):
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
