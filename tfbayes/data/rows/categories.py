"""Text in a dataset as categories, of which a sample must hold every one."""

from collections.abc import Iterable

import numpy as np
import pandas as pd
import tensorflow as tf

from tfbayes.annotations import Nest
from tfbayes.data.columns import check_spelling
from tfbayes.data.reader import as_column
from tfbayes.errors import ModelError

_MOST_LEVELS = 2**20


def first_of_each(sets: Iterable[dict[str, np.ndarray]]) -> np.ndarray:
    """The first row with each combination of values, for each set of columns."""
    chosen = [np.zeros(0, int)]
    for columns in sets:
        frame = pd.DataFrame({name: first_column(values) for name, values in columns.items()})
        chosen.append(np.flatnonzero(~frame.duplicated()))
        if len(chosen[-1]) > _MOST_LEVELS:
            raise ModelError(
                f"The dataset's {' and '.join(map(repr, columns))} has over {_MOST_LEVELS:,} "
                "different values, which is too many for a category. If it names or dates the "
                "rows, leave it out with map()."
            )
    return np.unique(np.concatenate(chosen))


def first_column(values: np.ndarray) -> np.ndarray:
    return values.reshape(len(values), -1)[:, 0]


def every_label(members: slice, rows: tuple) -> np.ndarray:
    """The first row with each value of each text column, in those `members` of `(x, y)`."""
    named: dict[str, Nest] = {}
    for name, member in list(zip("xy", rows, strict=False))[members]:
        named |= member if isinstance(member, dict) else {name: member}
    parts = ((name, k) for name, member in named.items() for k in tf.nest.flatten(member))
    return first_of_each({name: part} for name, part in parts if part.dtype == object)


def as_labels(value: Nest, name: str) -> Nest:
    """An array of text as a categorical Series, and a dict of columns with text as a DataFrame."""
    if isinstance(value, dict):
        parts = {key: as_labels(part, key) for key, part in value.items()}
        is_table = any(isinstance(part, pd.Series) for part in parts.values()) and all(
            np.ndim(as_column(part)) == 1 for part in parts.values()
        )
        return pd.DataFrame({k: as_column(v) for k, v in parts.items()}) if is_table else parts
    if isinstance(value, tuple):
        return tuple(as_labels(part, name) for part in value)
    is_text = isinstance(value, np.ndarray) and value.dtype == object
    if is_text and (column := as_column(value)).ndim == 1:
        check_spelling(labels := pd.Series(column, name=name))
        return labels.astype("category")
    return value
