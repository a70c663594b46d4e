"""Handing values back to users: arrays that cannot change a result, and text that stays text."""

from typing import Any

import numpy as np


def read_only(value: Any) -> Any:
    """A view of an array, or a new dict of such views, that cannot be written to."""
    if isinstance(value, dict):
        return {name: read_only(part) for name, part in value.items()}
    if isinstance(value, np.ndarray):
        value = value.view()
        value.flags.writeable = False
    return value


def without_mathematics(markup: str) -> str:
    """HTML in which a notebook does not typeset the text between two dollar signs."""
    return f'<div class="tex2jax_ignore mathjax_ignore">{markup}</div>'


def scalar_or_array(value: np.ndarray) -> Any:
    return np.asarray(value)[()]
