"""LAPACK's banded Cholesky routines, in place, on C-ordered bands of shape [column, lag].

`scipy.linalg.lapack` holds Python's lock while they run, so two threads would take turns. Called
through SciPy's Cython interface, they do not.
"""

import ctypes
import functools
from collections.abc import Callable

import numpy as np
from scipy.linalg import cython_lapack


@functools.cache
def _routine(name: str) -> Callable:
    capsule, api, text = cython_lapack.__pyx_capi__[name], ctypes.pythonapi, ctypes.c_char_p
    label = ctypes.PYFUNCTYPE(text, ctypes.py_object)(("PyCapsule_GetName", api))(capsule)
    pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, text)
    return ctypes.CFUNCTYPE(None)(pointer_of(("PyCapsule_GetPointer", api))(capsule, label))


def _call(name: str, *arguments: bytes | int | np.ndarray) -> int:
    def passed(value: bytes | int | np.ndarray) -> object:
        if isinstance(value, np.ndarray):
            assert value.flags.c_contiguous and value.dtype == np.float64
            return ctypes.c_void_p(value.ctypes.data)
        return value if isinstance(value, bytes) else ctypes.byref(ctypes.c_int(value))

    _routine(name)(*map(passed, arguments), ctypes.byref(info := ctypes.c_int()))
    return info.value


def factor(band: np.ndarray) -> int:
    """Returns 0, or the column at which it failed, counted from 1."""
    size, height = band.shape
    return _call("dpbtrf", b"L", size, height - 1, band, height)


def divide(band: np.ndarray, right: np.ndarray, is_transposed: bool) -> None:
    """Solve with the lower factor, or its transpose, for each row of `right`."""
    (size, height), how = band.shape, b"T" if is_transposed else b"N"
    _call("dtbtrs", b"L", how, b"N", size, height - 1, len(right), band, height, right, size)
