"""Keeping a GPU from rounding float32 matrix products to TF32's ten bits."""

import contextlib
import contextvars
import threading
from collections.abc import Iterator

import tensorflow as tf

from tfbayes.runtime.within import within

_keeps_tf32: contextvars.ContextVar[bool] = contextvars.ContextVar("keeps_tf32", default=False)
# The setting is global to all threads. The last caller to leave restores what the first one found.
_settings_found: list[bool] = []
_LOCK = threading.Lock()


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


@contextlib.contextmanager
def _tf32_off() -> Iterator[None]:
    with _LOCK:
        _settings_found.append(tf.config.experimental.tensor_float_32_execution_enabled())
        tf.config.experimental.enable_tensor_float_32_execution(False)
    try:
        yield
    finally:
        with _LOCK:
            tf.config.experimental.enable_tensor_float_32_execution(_settings_found.pop())


without_tf32 = within(lambda: contextlib.nullcontext() if _keeps_tf32.get() else _tf32_off())
