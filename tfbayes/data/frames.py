"""Tables as people keep them: in other libraries and dtypes, with rows that are no data."""

import contextlib
from collections.abc import Mapping
from typing import Any, TypeAlias

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd

from tfbayes.data import columns
from tfbayes.data.totals import refuse_totals
from tfbayes.errors import ModelError

_Pandas: TypeAlias = pd.DataFrame | pd.Series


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
        is_empty[is_empty] = columns.is_missing(column[is_empty])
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


def refuse_units_row(table: pd.DataFrame) -> None:
    """Blame a first row that has gaps on its text among numbers, and not on the gaps."""
    texts = [each for _, each in table.items() if each.dtype.kind == "O"]
    if len(table) < 3 or not texts or not columns.is_missing(table.iloc[0]).any():
        return
    for column in texts:
        if column.dtype != "category" and all(map(_only_first_is_text, (column.iloc[:20], column))):
            columns.numbers(column.dropna())


def _only_first_is_text(column: pd.Series) -> bool:
    is_number = pd.to_numeric(column, errors="coerce").notna().to_numpy()
    is_text = ~is_number & ~columns.is_missing(column)
    return is_number.any() and np.flatnonzero(is_text).tolist() == [0]


def refuse_other_rows(x: Any, y: Any) -> None:
    """Refuse rows of units or totals. Their label may be in `x`, and their numbers in `y`."""
    tables = [pd.DataFrame(each) for each in (x, y) if isinstance(each, _Pandas)]
    if len(tables) == 2 and tables[0].index.equals(tables[1].index):
        tables = [pd.concat(tables, axis=1)]
    elif len(tables) == 1 and isinstance(y, np.ndarray) and y.shape == (len(tables[0]),):
        tables = [pd.concat([tables[0], pd.Series(y, tables[0].index, name="y")], axis=1)]
    for table in tables:
        refuse_units_row(table)
        refuse_totals(table)
