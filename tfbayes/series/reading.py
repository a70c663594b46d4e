"""A user's series as evenly spaced steps, with the labels of those and of later ones."""

from typing import Any

import numpy as np
import pandas as pd
import tensorflow_probability as tfp

from tfbayes.data import columns
from tfbayes.data.frames import as_pandas
from tfbayes.errors import ModelError


def read_series(y: Any) -> pd.Series:
    if (count := (found := as_series(y)).count()) < 2:
        raise ModelError(f"y has {count} values that are not missing. It needs at least 2.")
    labels_of(found.index, np.array([len(found)]))
    return found


def as_series(y: Any) -> pd.Series:
    """Floats, with NaN at the steps that are missing."""
    if isinstance(y, tfp.sts.MaskedTimeSeries):
        found = as_series(y.time_series)
        return found if y.is_missing is None else found.mask(np.ravel(y.is_missing))
    y = as_pandas(y)
    if np.ndim(y) not in (1, 2) or np.shape(y)[1:] not in ((), (1,)):
        raise ModelError(
            f"y must be one series, of shape (steps,), but it has shape {np.shape(y)}. Pass one "
            "column, with any dates as its index."
        )
    if not isinstance(y, pd.Series):
        is_table = isinstance(y, pd.DataFrame)
        y = y.iloc[:, 0] if is_table else pd.DataFrame(y if np.ma.isMA(y) else np.asarray(y))[0]
        y = y if is_table else y.rename("y")
    values, is_known = np.full(len(y), np.nan), ~columns.is_missing(y)
    values[is_known] = columns.numbers(y[is_known].rename(y.name or "y"))
    return pd.Series(values, y.index, name=y.name)


def labels_of(index: pd.Index, steps: np.ndarray) -> pd.Index:
    """The labels of any steps."""
    count, remedy = max(int(steps.max()) + 1, len(index)), "Sort it, and give missing times NaN"
    if index.inferred_type in ("date", "datetime", "datetime64"):
        dates = pd.DatetimeIndex(index)
        step = dates.freq or (pd.infer_freq(dates) if len(dates) > 2 else dates[1] - dates[0])
        if step is None and dates.day.nunique() == 1:  # Months that are dated by another day.
            months = np.diff(dates.to_period("M").asi8)
            step = pd.DateOffset(months=int(months[0])) if np.ptp(months) == 0 else None
        if step and dates.is_monotonic_increasing:
            return pd.date_range(dates[0], periods=count, freq=step, name=index.name)[steps]
        remedy += ", as with y.sort_index().asfreq('D')"
    elif isinstance(index, pd.PeriodIndex) or index.dtype.kind in "iuf":
        ticks = index.asi8 if isinstance(index, pd.PeriodIndex) else index.to_numpy()
        gaps = np.diff(ticks.astype(float))
        if gaps.min() > 0 and np.ptp(gaps) <= 0.05 * gaps.min() * (index.dtype.kind == "f"):
            step = gaps.mean() if index.dtype.kind == "f" else int(gaps[0])
            later = ticks[-1] + step * np.arange(1, count - len(index) + 1)
            if isinstance(index, pd.PeriodIndex):
                later = pd.PeriodIndex.from_ordinals(later, freq=index.freq)
            return index.append(pd.Index(later, name=index.name))[steps]
        remedy += ", as with reindex"
    elif index.inferred_type == "string" and index.str.match(r"\d{4}-\d\d").all():
        return labels_of(pd.to_datetime(index, format="ISO8601", errors="coerce"), steps)
    else:
        raise ModelError(
            f"The index of y holds labels such as {index[0]!r}, whose order in time is not known. "
            "Make them dates with pd.to_datetime. To count each row as a step, pass y.to_numpy()."
        )
    raise ModelError(
        f"The index of y is not evenly spaced and rising, so its rows are not one step apart. "
        f"{remedy}. To count each row as a step, pass y.to_numpy()."
    )
