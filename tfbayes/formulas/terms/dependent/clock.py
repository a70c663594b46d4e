"""`Clock`: whole numbers, dates or periods, as counts of one step."""

import numpy as np
import pandas as pd

from tfbayes.data import columns
from tfbayes.errors import ModelError

MOST_STEPS = 100_000
# Past this many steps, most must have a row.
_FEW_STEPS, _MOST_STEPS_A_ROW = 2_000, 50
# In steps: how far a fraction, such as 1949.083 for February, may lie from its step.
_ROUNDING = 0.03
_NUMBER_THEM = "Number the steps 0, 1, 2, ... in a new column, or pass dates or periods."
_ROUND_THEM = "Round the times to the step that you mean, as with dt.to_period('W')."


class Clock:
    """The longest step on which all the training times lie. The first of them is step 0.

    Attributes:
        times: The training times.
        kind: "numbers", "periods", "months" or "dates".
        step: Its length, in the numbers' units, periods, months or microseconds.
    """

    def __init__(self, column: pd.Series) -> None:
        self.times = times = _as_times(column)
        self.kind = "periods" if isinstance(times.dtype, pd.PeriodDtype) else "numbers"
        if times.dtype.kind == "M":
            local = times.dt.tz_localize(None)
            # Days follow the local clock, which daylight saving moves, and hours do not.
            self._is_local = (local - local.dt.normalize()).nunique() == 1
            self._days = "last" if local.dt.is_month_end.all() else local.dt.day.iloc[0]
            is_monthly = self._is_local and self._is_on_its_day(local).all()
            self.kind = "months" if is_monthly else "dates"
        ticks = np.unique(self._ticks(times))
        if len(ticks) < 3:
            raise ModelError(f"'{column.name}' has only {len(ticks)} different times. It needs 3.")
        self._origin, gaps = ticks[0], np.diff(ticks)
        if self.kind == "numbers":
            _refuse_digits_of_dates(ticks, column.name)
        if ticks.dtype.kind == "f":
            self.step = np.ptp(ticks) / np.round(gaps / _least_gap(gaps)).sum()
        else:
            self.step = np.gcd.reduce(gaps)
        self.steps(column)
        require_few_steps(round(np.ptp(ticks) / self.step) + 1, len(ticks), self.remedy)

    @property
    def remedy(self) -> str:
        return _NUMBER_THEM if self.kind == "numbers" else _ROUND_THEM

    @property
    def has_only_weekdays(self) -> bool:
        if self.kind != "dates" or self.step != pd.Timedelta(days=1) // pd.Timedelta(1, "us"):
            return False
        return self.times.dt.dayofweek.nunique() < 7 <= self.times.nunique()

    def _is_on_its_day(self, local: pd.Series) -> pd.Series:
        return local.dt.is_month_end if self._days == "last" else local.dt.day == self._days

    def _ticks(self, times: pd.Series) -> np.ndarray:
        if self.kind == "numbers":
            return times.to_numpy()
        if self.kind == "periods":
            return times.astype(np.int64).to_numpy()
        if times.dt.tz is not None:
            times = times.dt.tz_convert(self.times.dt.tz if self._is_local else "UTC")
        local = times.dt.tz_localize(None)
        if self.kind == "months":
            remedy = f"The training times are months, such as {self.times.iloc[0]}."
            columns.reject_rows(times, ~self._is_on_its_day(local), "a time between steps", remedy)
        return local.to_numpy().astype("M8[M]" if self.kind == "months" else "M8[us]").astype(int)

    def steps(self, column: pd.Series) -> np.ndarray:
        times = _as_times(column)
        if _sort_of(times) != _sort_of(self.times):
            raise ModelError(
                f"'{column.name}' holds {_sort_of(times)}, but the training data had "
                f"{_sort_of(self.times)}. Convert it."
            )
        exact = (self._ticks(times) - self._origin) / self.step
        steps, leeway = np.round(exact), _ROUNDING * isinstance(self.step, float)
        remedy = f"The steps are {', '.join(self.labels(np.arange(3)))}, ... {self.remedy}"
        columns.reject_rows(column, np.abs(exact - steps) > leeway, "a time between steps", remedy)
        return steps.clip(-(2**60), 2**60).astype(np.int64)

    def labels(self, steps: np.ndarray) -> list[str]:
        ticks = self._origin + self.step * steps
        if self.kind == "numbers":
            return [f"{each:.15g}" for each in np.round(ticks, 4 - int(np.log10(self.step)))]
        if self.kind == "periods":
            return [*pd.PeriodIndex.from_ordinals(ticks, freq=self.times.dt.freq).astype(str)]
        if self.kind == "months":
            return ticks.astype("M8[M]").astype(str).tolist()
        dates, zone = pd.DatetimeIndex(ticks.astype("M8[us]")), self.times.dt.tz
        dates = dates.tz_localize("UTC").tz_convert(zone) if zone and not self._is_local else dates
        return [*dates.astype(str)]


def require_few_steps(count: int, num_times: int, remedy: str) -> None:
    if count > min(MOST_STEPS, max(_FEW_STEPS, _MOST_STEPS_A_ROW * num_times)):
        raise ModelError(
            f"The {num_times:,} times span {count:,} steps, but the limit is {MOST_STEPS:,}, and "
            f"{_MOST_STEPS_A_ROW} for each time. {remedy} For times that keep no step, use gp()."
        )


def _least_gap(gaps: np.ndarray) -> float:
    """The mean of the shortest gaps, since each is rounded."""
    return gaps[gaps < 1.2 * gaps.min()].mean()


def _sort_of(times: pd.Series) -> str:
    if isinstance(times.dtype, pd.PeriodDtype):
        return str(times.dtype)
    if times.dtype.kind == "M":
        return "dates" + " with a time zone" * (times.dt.tz is not None)
    return "numbers"


def _as_times(column: pd.Series) -> pd.Series:
    """Numbers, which are integers if they can be; periods; or datetimes."""
    columns.reject_rows(column, columns.is_missing(column), "no time", "Drop such rows.")
    if not (isinstance(column.dtype, pd.PeriodDtype) or column.dtype.kind in "iuf"):
        column = column if column.dtype.kind == "M" else column.astype(object).infer_objects()
    sort = pd.api.types.infer_dtype(column)
    if sort == "period":
        return column
    if sort in ("datetime64", "datetime", "date", "string"):
        is_aware = sort != "string" or column.str.contains(r":\d\d(?:Z|[+-][\d:]+)$").any()
        is_mixed = is_aware and sort == "string"
        dates = pd.to_datetime(column, format="ISO8601", errors="coerce", utc=is_mixed)
        remedy = "Convert it with pd.to_datetime and the right format, or with pd.to_numeric."
        columns.reject_rows(column, dates.isna(), "text that is no ISO date", remedy)
        return dates
    values = columns.numbers(column)
    values = values.astype(float if np.any(values % 1) else np.int64)
    return pd.Series(values, column.index, name=column.name)


def _refuse_digits_of_dates(ticks: np.ndarray, name: object) -> None:
    """From 201912 or 2019.12 to January is one month, and not 89 steps."""
    scales = (k for k in (1, 10, 100) if np.allclose(k * ticks, np.round(k * ticks), 0, 1e-6))
    if (scale := next(scales, None)) is None or np.ptp(np.diff(ticks)) < 1e-6:
        return
    digits, years = np.round(scale * ticks).astype(np.int64), 1e5 < ticks[0] < ticks[-1] < 3e7
    # Quarters stop at 4, and months, days, weeks and minutes short of 60.
    for base, most in ((10, 4), (100, 59)):
        whole, last = np.divmod(digits, base)
        rolls_over = np.sum(np.diff(whole) == 1)
        repeats = np.sum(np.unique(last, return_counts=True)[1] > 1) >= 3
        is_dated = years and base == 100 and 1 <= last.min() <= last.max() <= 31
        if last.max() <= most and (rolls_over * is_dated or (rolls_over > (base == 10)) * repeats):
            at = np.argmax(np.diff(whole) == 1)
            raise ModelError(
                f"'{name}' looks like times written as digits, since it jumps from {ticks[at]} to "
                f"{ticks[at + 1]}. Convert it with pd.to_datetime and the right format. If the "
                "gaps are real, pass dates or periods."
            )
