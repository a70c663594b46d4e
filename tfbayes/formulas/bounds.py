"""Rows that are censored by an interval, or that entered late."""

import numpy as np
import pandas as pd
import tensorflow as tf

from tfbayes.data import columns
from tfbayes.data.rows.nests import Batch, censored_sides


def with_bounds(rows: Batch, upper: pd.Series | None, entry: pd.Series | None) -> Batch:
    """Add "upper" and "entry". An interval counts as "above" `y`. In other rows "upper" is `y`."""
    if upper is None and entry is None:
        return rows
    y, sides, found = rows["y"].numpy(), censored_sides(rows), {}
    if upper is not None:
        is_open = upper.isin([np.inf]).to_numpy()
        ends = np.where(is_open, y, columns.numbers(upper.mask(is_open, 0)))
        columns.reject_rows(upper, ends < y, "a value below y", "Where y is exact, repeat it.")
        is_above = is_open | (ends > y)
        remedy = "Where the truth lies below y, repeat y."
        columns.reject_rows(upper, is_above & (sides < 0), "a value above y", remedy)
        sides, found["upper"] = np.where(is_above, 1, sides), ends
    if entry is not None:
        found["entry"] = starts = columns.numbers(entry).astype(np.float64)
        is_late = np.where(sides > 0, starts > y, starts >= y)
        columns.reject_rows(
            entry, is_late, "a value that is not below y", "A row enters before it ends."
        )
        remedy = "For a truth between entry and a bound, set y to entry and upper to the bound."
        columns.reject_rows(entry, sides < 0, "a row that is censored below", remedy)
    return rows | {
        name: tf.constant(value) for name, value in (found | {"above": sides > 0}).items()
    }
