"""Argument checks. They return plain Python values, which a `.keras` file can hold."""

import math
import numbers
from typing import Any

from tfbayes.errors import ModelError


def positive_int(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < 1:
        raise ModelError(f"`{name}` must be a positive integer, but is {value!r}.")
    return int(value)


def positive_float(name: str, value: Any) -> float:
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not is_number or not 0 < float(value) < math.inf:
        raise ModelError(f"`{name}` must be a positive, finite number, but is {value!r}.")
    return float(value)


def positive_pair(name: str, value: Any) -> tuple[int, int]:
    pair = value if isinstance(value, list | tuple) else (value, value)
    if len(pair) != 2:
        raise ModelError(f"`{name}` must be an integer or a pair of them, but is {value!r}.")
    return positive_int(name, pair[0]), positive_int(name, pair[1])


def known_size(layer_name: str, shape: tuple[int | None, ...], axis: int) -> int:
    if (size := shape[axis]) is None:
        raise ModelError(
            f"Layer {layer_name!r} needs the size of axis {axis} to make its weights, but its "
            f"input has shape {tuple(shape)}. Give that size in `keras.Input`."
        )
    return int(size)


def seed(value: Any) -> int | None:
    if value is not None and not isinstance(value, numbers.Integral):
        raise ModelError(f"`seed` must be an integer or None, but is {value!r}.")
    return None if value is None else int(value)
