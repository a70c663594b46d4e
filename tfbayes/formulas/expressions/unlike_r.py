"""Refusing code that both R and Python can run, with different results."""

from typing import Any

import numpy as np
import pandas as pd

from tfbayes.errors import ModelError

_NUMBERS = ("integer", "floating", "mixed-integer-float", "decimal", "boolean")


def refuse_positions(values: Any, index: Any) -> None:
    """Refuse a position in a vector. R has no position 0 or open slice, so those are Python's."""
    if not isinstance(values, pd.Series | np.ndarray) or values.ndim != 1:
        return
    places = np.asarray(index.start if isinstance(index, slice) else index)
    if places.dtype.kind in "iuf" and places.all():
        raise ModelError(
            "R counts positions from 1, and Python from 0. Say which is meant with .iloc, as in "
            "x.iloc[0] for the first row, or look values up with x.map({1: ...})."
        )


def refuse_text_beside_numbers(one: Any, other: Any) -> None:
    """R would turn the numbers into text, where Python finds that nothing is equal."""
    kinds = {_kind(one), _kind(other)}
    if "string" in kinds and not kinds.isdisjoint(_NUMBERS):
        raise ModelError(
            "Text is compared with a number or a boolean, which it never equals. Write numbers and "
            'TRUE without quotes, as in k == 1, and labels that are text with them: g == "1".'
        )


def _kind(values: Any) -> str:
    if isinstance(getattr(values, "dtype", None), pd.CategoricalDtype):
        values = values.dtype.categories
    if isinstance(values, set | frozenset):
        values = list(values)
    is_vector = isinstance(values, list | tuple) or np.ndim(values) > 0
    return pd.api.types.infer_dtype(values if is_vector else [values])
