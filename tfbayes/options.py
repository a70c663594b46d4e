"""Checks of the options that users pass."""

import difflib
import math
import numbers
import re
from collections.abc import Iterable
from typing import Any

import numpy as np
import tensorflow as tf

from tfbayes.errors import ModelError


def count(name: str, value: Any, least: int = 1) -> int:
    """Check a whole number, and return it as an int. A float such as 1e6 is accepted."""
    real = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not (real and least <= value < math.inf and value == int(value)):
        raise ModelError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    return int(value)


def optional_count(name: str, value: Any, least: int = 1) -> int | None:
    return None if value is None else count(name, value, least)


def finite_number(name: str, value: Any) -> float:
    array = np.asarray(value if np.isscalar(value) or hasattr(value, "shape") else None)
    if array.dtype.kind not in "iuf" or array.size != 1 or not np.isfinite(array).all():
        raise ModelError(f"{name} must be a finite number, not {value!r}.")
    return float(array.item())


def positive_number(name: str, value: Any) -> float | None:
    """Check a positive number. None, for an option that was left out, passes through."""
    if value is not None and finite_number(name, value) <= 0:
        raise ModelError(f"{name} must be positive, not {value!r}.")
    return None if value is None else finite_number(name, value)


def probability(name: str, value: Any) -> float:
    if not 0 < finite_number(name, value) < 1:
        raise ModelError(f"{name} must lie between 0 and 1, as in 0.9, not {value}.")
    return float(value)


def choice(name: str, value: Any, allowed: Iterable[str]) -> str:
    if not isinstance(value, str) or value not in allowed:
        raise ModelError(f"{name} must be one of {', '.join(map(repr, allowed))}, not {value!r}.")
    return value


def flag(name: str, value: Any) -> bool | None:
    if value is not None and not isinstance(value, bool | np.bool_):
        raise ModelError(f"{name} must be True, False or None, not {value!r}.")
    return None if value is None else bool(value)


def suggestion(name: Any, known: Iterable[Any]) -> str:
    """A sentence that offers the known names nearest to one that was not found, if any are near."""
    wanted = str(name).casefold()

    def nearness(other: Any) -> float:
        text = str(other).casefold()
        entry = text.partition("[")[2][:-1]
        parts = dict.fromkeys(re.findall(r"\w+", text), 0.95) | {text: 1.0, entry: 0.99}
        return max(difflib.SequenceMatcher(None, wanted, k).ratio() * v for k, v in parts.items())

    found = sorted(((nearness(each), each) for each in known), key=lambda pair: -pair[0])[:4]
    near = [repr(each) for score, each in found if score >= max(0.7, found[0][0] - 0.1)]
    return f" Did you mean {' or '.join(near)}?" if near else ""


def require_eager() -> None:
    if not tf.executing_eagerly():
        raise ModelError(
            "Models and methods of tfbayes build and tune graphs of their own, so they cannot run "
            "inside a tf.function. Call them outside it, or use the graph ops of tfbayes.ops."
        )
