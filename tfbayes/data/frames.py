"""Tables as people keep them: in other libraries and dtypes, with empty rows or a row of totals."""

import contextlib
from collections.abc import Mapping
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd

from tfbayes.data.columns import is_missing
from tfbayes.errors import ModelError

_Pandas = pd.DataFrame | pd.Series
# A last row that equals the sum of the others, and is this many times the largest, is no chance.
_TOTAL_OVER_LARGEST = 4


def is_container(value: Any) -> bool:
    """A tuple of arrays, or a list of arrays, as opposed to one array written as nested lists."""
    if isinstance(value, tuple):
        return any(not np.isscalar(part) for part in value)
    return isinstance(value, list) and any(getattr(part, "shape", ()) != () for part in value)


def as_pandas(value: Any) -> Any:
    """`value`, with each table or column in it as a pandas object of the usual dtypes."""
    if isinstance(value, Mapping):
        return {key: as_pandas(part) for key, part in value.items()}
    if is_container(value):
        return (list if isinstance(value, list) else tuple)(map(as_pandas, value))
    if is_foreign := not isinstance(value, _Pandas):
        found = nw.from_native(value, pass_through=True, allow_series=True)
        if found is value:
            return value
        try:
            value = (found.collect() if isinstance(found, nw.LazyFrame) else found).to_pandas()
        except ImportError as error:
            raise ModelError(
                "Reading this table needs Arrow. Run `pip install pyarrow`."
            ) from error
    if isinstance(value, pd.Series):
        return _in_usual_dtype(value, is_foreign)
    frame = value.copy(deep=False)
    for place, dtype in enumerate(value.dtypes):
        if dtype.kind == "O" or isinstance(dtype, pd.ArrowDtype):
            frame.isetitem(place, _in_usual_dtype(value.iloc[:, place], is_foreign))
    return frame


def _in_usual_dtype(column: pd.Series, is_foreign: bool) -> pd.Series:
    """Arrow's types as NumPy's, and every kind of date as datetime64."""
    if isinstance(column.dtype, pd.ArrowDtype):
        values = column.array.__arrow_array__().to_pandas()
        column, is_foreign = values.set_axis(column.index).rename(column.name), True
    if is_foreign and column.dtype == "category" and not column.cat.ordered:
        # Arrow lists its categories as they first appear, which is no order of theirs.
        used = column.cat.remove_unused_categories()
        return used.cat.reorder_categories(used.cat.categories.sort_values())
    kind = pd.api.types.infer_dtype(column)
    with contextlib.suppress(TypeError, ValueError):  # As for mixed time zones. They stay objects.
        if kind == "period":
            return column.infer_objects().dt.to_timestamp()
        if kind in ("date", "datetime"):
            return pd.to_datetime(column)
    return column


def empty_rows(table: _Pandas) -> np.ndarray:
    """A mask of the rows with no value in any column, such as spreadsheets leave."""
    is_empty = np.ones(len(table), bool)
    for _, column in pd.DataFrame(table).items():
        if not is_empty.any():
            break
        is_empty[is_empty] = is_missing(column[is_empty])
    return is_empty


def without_empty_rows(x: Any, y: Any, *others: Any) -> tuple:
    """Leave out the rows that are empty in both `x` and `y`, from `others` as well."""
    if not (isinstance(x, _Pandas) and isinstance(y, _Pandas) and x.index.equals(y.index)):
        return x, y, *others
    kept = ~(empty_rows(x) & empty_rows(y))

    def cut(part: Any) -> Any:
        if kept.all() or np.shape(part)[:1] != kept.shape:
            return part
        return (part if isinstance(part, _Pandas) else np.asarray(part))[kept]

    return tuple(map(cut, (x, y, *others)))


def refuse_totals(table: Any) -> None:
    """Refuse a table whose last row holds the sum of the others, and so is no observation."""
    if not isinstance(table, _Pandas) or len(frame := pd.DataFrame(table)) < 4:
        return
    texts = [
        each.casefold() for each in (frame.index[-1], *frame.iloc[-1]) if isinstance(each, str)
    ]
    is_labelled = any("total" in each or each.strip() == "sum" for each in texts)
    for name, column in frame.items():
        if column.dtype.kind not in "iuf":
            continue
        values = column.to_numpy(float, na_value=np.nan)
        last, others = values[-1], values[:-1][np.isfinite(values[:-1])]
        stands_out = is_labelled or abs(last) > _TOTAL_OVER_LARGEST * np.abs(others).max(initial=0)
        if last and stands_out and np.isclose(last, others.sum(), 1e-9, 0):
            raise ModelError(
                f"The last row, {frame.index[-1]}, is a row of totals: in column '{name}' it holds "
                f"{last:g}, the sum of the others. Leave it out, as with frame.iloc[:-1]."
            )
