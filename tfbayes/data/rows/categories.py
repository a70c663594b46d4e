"""Text in a dataset as categories, of which a sample must hold every one."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import tensorflow as tf

from tfbayes.data.reader import as_column
from tfbayes.data.rows.streams import joined, length, take
from tfbayes.data.rows.survey import Survey, hashes


def first_of_each(combinations: Sequence[Sequence[np.ndarray]]) -> np.ndarray:
    """The first row with each combination of values, for each set of columns."""
    frames = (pd.DataFrame(dict(enumerate(map(first_column, each)))) for each in combinations)
    return np.flatnonzero(np.any([~each.duplicated() for each in frames], 0))


def first_column(values: np.ndarray) -> np.ndarray:
    return values.reshape(len(values), -1)[:, 0]


def with_telling_rows(found: Survey) -> Survey:
    """Those that the sample lacks stand only for themselves, and the counts add up to all rows."""
    assert found.counts is not None
    extra = take(found.telling, ~np.isin(hashes(found.telling), hashes(found.rows)))
    counts = found.counts * max(found.num_rows - length(extra), 1) / found.counts.sum()
    return found._replace(
        rows=joined([found.rows, extra]), counts=np.r_[counts, np.ones(length(extra))]
    )


def has_text(dataset: Any, places: slice) -> bool:
    """In those members of its elements."""
    spec = getattr(dataset, "element_spec", None)
    members = spec[places] if isinstance(spec, tuple) else ()
    return any(part.dtype == tf.string for part in tf.nest.flatten(members))


def every_label(places: slice, rows: tuple) -> np.ndarray:
    return first_of_each([[k] for k in tf.nest.flatten(rows[places]) if k.dtype == object])


def as_labels(value: Any, name: str) -> Any:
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
        return pd.Series(column, name=name, dtype="category")
    return value
