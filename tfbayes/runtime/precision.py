"""Keeping a GPU from rounding float32 matrix products to TF32's ten bits."""

import contextlib
import contextvars
import functools
import threading
from collections.abc import Callable, Iterator
from typing import ParamSpec, TypeVar

import tensorflow as tf

Arguments = ParamSpec("Arguments")
Value = TypeVar("Value")

_keeps_tf32: contextvars.ContextVar[bool] = contextvars.ContextVar("keeps_tf32", default=False)


@contextlib.contextmanager
def keep_tf32() -> Iterator[None]:
    """Inside this `with` block, tfbayes leaves TensorFlow's TF32 setting as it is.

    From Ampere on, a GPU rounds the inputs of float32 matrix products to ten bits by default. That
    is faster, but can move a posterior by several sds. So methods and predictions otherwise switch
    it off while they run, and restore it afterwards.
    """
    token = _keeps_tf32.set(True)
    try:
        yield
    finally:
        _keeps_tf32.reset(token)


class _TF32Off:
    """Turns TF32 off. The setting is global, so the last caller to leave restores it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._depth, self._was_on = 0, False

    def __enter__(self) -> None:
        with self._lock:
            if not self._depth:
                self._was_on = tf.config.experimental.tensor_float_32_execution_enabled()
                tf.config.experimental.enable_tensor_float_32_execution(False)
            self._depth += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._depth -= 1
            if not self._depth:
                tf.config.experimental.enable_tensor_float_32_execution(self._was_on)


_TF32_OFF = _TF32Off()


def without_tf32(function: Callable[Arguments, Value]) -> Callable[Arguments, Value]:
    @functools.wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Value:
        with contextlib.nullcontext() if _keeps_tf32.get() else _TF32_OFF:
            return function(*args, **kwargs)

    return call
