"""`Reach`: the code and the objects that a user's function can get at, found without calling it."""

import collections
import contextlib
import dis
import functools
import gc
import inspect
import itertools
import random
import re
import sys
from collections.abc import Iterator
from types import CodeType, GeneratorType, ModuleType, SimpleNamespace
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import tensorflow as tf
import tensorflow_probability as tfp

Generator: TypeAlias = (
    random.Random | np.random.RandomState | np.random.Generator | tf.random.Generator
)
TFFunction: Any = tf.types.experimental.PolymorphicFunction

# The search stays out of these packages' objects, and out of long containers.
_CLOSED = frozenset({"keras", "numpy", "pandas", "tensorflow", "tensorflow_probability"})
_LIBRARIES = _CLOSED | {"scipy", "tfbayes"} | sys.stdlib_module_names
_DEPTH, _MOST_ITEMS = 8, 100
# These packages draw only by TensorFlow's ops, which a trace shows, or by the names below.
_PLAIN_PACKAGES = frozenset({"math", "numpy", "tensorflow", "tensorflow_probability"})
_RANDOM_NAME = re.compile(
    r"rand|Random|rng|rvs|secrets|^sample$|[Ss]eed|shuffle|^Generator$|^pop(left)?$"
    r"|PCG64|MT19937|Philox|SFC64"
)
_STATEFUL_NAME = re.compile(
    r"__\w+__|next|send|append|extend|insert|remove|reverse|clear|update|setdefault|fill|put|keras"
    r"|eval|exec|open|input|globals|vars|[gs]etattr|id|hash|load\w*|from(file|txt)|datetime64|empty"
)
_STATEFUL_CODE = frozenset({"STORE_GLOBAL", "STORE_ATTR", "STORE_SUBSCR", "IMPORT_NAME"})
_SCALARS = bool, int, float, complex, str, bytes, type(None), range, slice, np.generic
_DATA = *_SCALARS, np.ufunc, np.dtype, tf.Tensor, tf.Variable, tf.DType, pd.Series, pd.DataFrame
_PARAMETERISED = tfp.distributions.Distribution, tfp.bijectors.Bijector, tf.linalg.LinearOperator


class Reach:
    """What `fn` names, closes over or holds, and so on from those.

    Attributes:
        generators: Random generators, but for the global ones.
        iterators: Iterators, and lists that it may pop. A counter of calls is not among them.
        tf_functions: The user's own `tf.function`s.
        may_draw: Whether it has such generators or iterators, or names a source of random numbers.
        is_plain: Whether all of it is known, and can neither draw in Python nor keep any state.
    """

    def __init__(self, fn: Any) -> None:
        self._names: set[str] = set()
        self._is_known = True
        seen: dict[int, Any] = {}
        level = [fn]
        for _ in range(_DEPTH):
            new = {id(each): each for each in level if id(each) not in seen}
            seen |= new
            level = [inner for each in new.values() for inner in self._referents(each)]
        found = list(seen.values())
        self.generators = [k for k in found if isinstance(k, Generator)]
        pops = not self._names.isdisjoint(("pop", "popleft"))
        kinds = Iterator | list | collections.deque if pops else Iterator
        self.iterators = [
            k for k in found if isinstance(k, kinds) and type(k) is not itertools.count
        ]
        self.tf_functions = [k for k in found if isinstance(k, TFFunction)]
        is_named = any(map(_RANDOM_NAME.search, self._names))
        self.may_draw = bool(is_named or self.generators or self.iterators)
        keeps_state = any(map(_STATEFUL_NAME.fullmatch, self._names))
        is_whole = self._is_known and all(id(k) in seen or isinstance(k, _DATA) for k in level)
        self.is_plain = is_whole and not (self.may_draw or keeps_state)

    def _referents(self, value: Any) -> list[Any]:
        if isinstance(value, _DATA) or (isinstance(value, np.ndarray) and value.dtype != object):
            return []
        if isinstance(value, dict | list | tuple):
            items = value.values() if isinstance(value, dict) else value
            is_short = len(value) <= _MOST_ITEMS
            self._is_known &= is_short or set(map(type, items)) <= {*_SCALARS}
            self._is_known &= not isinstance(value, dict) or not hasattr(value, "__missing__")
            return list(items) if is_short else []
        if isinstance(value, functools.partial):
            return [value.func, *value.args, *value.keywords.values()]
        if isinstance(value, TFFunction):
            return [value.python_function]
        if inspect.isfunction(value):
            return self._of_function(value)
        if inspect.ismethod(value):
            return [value.__self__, value.__func__]
        if isinstance(value, ModuleType) or inspect.isclass(value) or inspect.isroutine(value):
            return self._of_definition(value)
        if isinstance(value, GeneratorType) and (frame := value.gi_frame):
            return self._of_code(value.gi_code, frame.f_globals, [*frame.f_locals.values()])
        if isinstance(value, _PARAMETERISED):
            with contextlib.suppress(AttributeError):  # A subclass need not record them.
                return [type(value), *value.parameters.values()]
        self._is_known &= type(value) is SimpleNamespace
        if _package(type(value).__module__) in _CLOSED:
            return []
        if isinstance(value, Iterator) and not hasattr(value, "__dict__"):
            return gc.get_referents(value)[:_MOST_ITEMS]
        members = list(getattr(value, "__dict__", {}).values())
        self._is_known &= len(members) <= _MOST_ITEMS
        own = _members(type(value))
        bound = [getattr(value, name) for name, k in own.items() if isinstance(k, TFFunction)]
        return [*members[:_MOST_ITEMS], *own.values(), *bound]

    def _of_definition(self, value: Any) -> list[Any]:
        """A module, a class or a compiled function. The code that names a module looks into it."""
        is_module = isinstance(value, ModuleType)
        module = value.__name__ if is_module else getattr(value, "__module__", None)
        self._note_library(f"{module}.{getattr(value, '__name__', '')}")
        if inspect.isclass(value):
            return list(_members(value).values())
        return [] if is_module else [getattr(value, k, None) for k in ("__self__", "__func__")]

    def _note_library(self, name: str) -> None:
        self._is_known &= _package(name) in _PLAIN_PACKAGES
        self._names.add(name)

    def _of_function(self, function: Any) -> list[Any]:
        found = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # The cell is empty.
                found.append(cell.cell_contents)
        if not is_library(module := function.__globals__.get("__name__")):
            return self._of_code(function.__code__, function.__globals__, found)
        if (inner := inspect.unwrap(function)) is not function:
            self._is_known &= _package(module) in _PLAIN_PACKAGES
            return [inner]
        self._note_library(f"{module}.{function.__name__}")
        return found if function.__closure__ else []

    def _of_code(self, code: CodeType, scope: dict[str, Any], found: list[Any]) -> list[Any]:
        steps = [step for each in _nested(code) for step in dis.get_instructions(each)]
        self._is_known &= not any(
            k.opname in _STATEFUL_CODE
            or (k.opname == "STORE_DEREF" and k.argval in code.co_freevars)
            for k in steps
        )
        names = dict.fromkeys(name for each in _nested(code) for name in each.co_names)
        self._names.update(names)
        found = found + [scope.get(k.argval) for k in steps if k.opname == "LOAD_GLOBAL"]
        # TensorFlow's and NumPy's modules hold only their own code, which its name gives away.
        modules = [k for k in found if isinstance(k, ModuleType)]
        opened = [vars(k) for k in modules if _package(k.__name__) not in _PLAIN_PACKAGES]
        return found + [each[name] for each in opened for name in names if name in each]


def is_library(module: Any) -> bool:
    return _package(module) in _LIBRARIES


def _package(module: Any) -> str:
    return str(module).partition(".")[0]


def _members(kind: type) -> dict[str, Any]:
    """The methods and attributes that the user's own classes give to `kind`."""
    own = [vars(each) for each in kind.__mro__[::-1] if not is_library(each.__module__)]
    found = {name: k for each in own for name, k in each.items() if name[:2] != "__" or callable(k)}
    return {name: k.fget if isinstance(k, property) else k for name, k in found.items()}


def _nested(code: CodeType) -> list[CodeType]:
    inner = (each for each in code.co_consts if isinstance(each, CodeType))
    return [code, *(part for each in inner for part in _nested(each))]
