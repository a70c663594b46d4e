"""Holding the host's BLAS to one thread while a sampler runs.

The samplers call it on small matrices, from threads of their own. Its threads gain nothing there,
and spin while they wait: a run then takes twice as long, or seven times on a busy machine.
"""

import contextlib
import functools
import threading
from collections.abc import Iterator

import threadpoolctl

_LOCK = threading.Lock()
# Runs may overlap in time. The last to end takes the first one's entry, with the user's setting.
_limits: list = []
_libraries = functools.cache(threadpoolctl.ThreadpoolController)


@contextlib.contextmanager
def one_thread() -> Iterator[None]:
    with _LOCK:
        _limits.append(_libraries().select(user_api="blas").limit(limits=1))
    try:
        yield
    finally:
        with _LOCK:
            _limits.pop().restore_original_limits()
