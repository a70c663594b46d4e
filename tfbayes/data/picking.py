"""Picking and replacing columns and rows of `x`, whether it is a table, an array or several."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd

from tfbayes import options
from tfbayes.data.alignment import check_rows, pandas_parts, row_index
from tfbayes.data.frames import as_pandas, is_container
from tfbayes.data.reader import as_column
from tfbayes.data.table import tidy_name
from tfbayes.errors import ModelError


def _paths(x: Any) -> Iterator[tuple[Any, tuple]]:
    """Each column's name, and the keys that lead to it. An array's are named by position."""
    if isinstance(x, pd.DataFrame):
        yield from ((k if isinstance(k, int) else tidy_name(k), (k,)) for k in x.columns)
    elif isinstance(x, Mapping) or is_container(x):
        for key, part in x.items() if isinstance(x, Mapping) else enumerate(x):
            inner = list(_paths(part))
            if isinstance(part, pd.DataFrame | Mapping):
                yield from ((name, (key, *path)) for name, path in inner)
            elif len(inner) == 1:
                yield key, (key, *inner[0][1])
            else:
                yield from (((key, name), (key, *path)) for name, path in inner)
    elif np.ndim(x) == 1:
        yield (0 if getattr(x, "name", None) is None else x.name), ()
    elif np.ndim(x) == 2:
        yield from ((place, (place,)) for place in range(np.shape(x)[1]))


def column_names(x: Any) -> list[Any]:
    return [name for name, _ in _paths(x)]


def require_column(name: Any, known: list[Any], owner: str = "x") -> None:
    if not (isinstance(name, str | int | np.integer | tuple) and name in known):
        shown = f"{known[:20]}{' and more' * (len(known) > 20)}"
        listed = f"Its columns are {shown}." if known else "It has no columns of one value a row."
        hint = options.suggestion(name, known)
        raise ModelError(f"{owner} has no column {name!r}.{hint} {listed}")


def _path(x: Any, name: Any) -> tuple:
    paths = dict(_paths(x))
    require_column(name, list(paths))
    return paths[name]


def _has_keys(x: Any) -> bool:
    return isinstance(x, pd.DataFrame | Mapping) or is_container(x)


def column(x: Any, name: Any) -> pd.Series:
    for key in _path(x, name):
        x = x[key] if _has_keys(x) else np.asarray(x)[:, key]
    return (x if isinstance(x, pd.Series) else pd.Series(as_column(np.asarray(x)))).rename(name)


def with_column(x: Any, name: Any, values: pd.Series) -> Any:
    """A copy of `x` in which one column has other values, paired by position."""

    def replaced(part: Any, path: tuple) -> Any:
        if not path:
            is_series = isinstance(part, pd.Series)
            return values.set_axis(part.index).rename(part.name) if is_series else values.to_numpy()
        if not _has_keys(part):
            array, new = np.asarray(part), values.to_numpy()
            is_kept = array.dtype.kind == "f" and new.dtype.kind in "biuf"
            array = array.astype(array.dtype if is_kept else np.result_type(array, new))
            array[:, path[0]] = new
            return array
        copy: Any = list(part) if is_container(part) else part.copy()
        copy[path[0]] = replaced(part[path[0]], path[1:])
        return tuple(copy) if isinstance(part, tuple) else copy

    return replaced(x, _path(x, name))


def count_of(x: Any) -> int:
    while isinstance(x, Mapping) or is_container(x):
        x = next(iter(x.values() if isinstance(x, Mapping) else x), ())
    if not (np.ndim(x) and len(x)):
        raise ModelError("x has no rows. Pass an array or a DataFrame with at least one.")
    return len(x)


def is_name(value: Any) -> bool:
    return isinstance(value, str | int | np.integer) and not isinstance(value, bool)


def one_a_row(x: Any, given: Any, count: int, option: str) -> pd.Series:
    """An option that is a column's name or one value a row. A Series is paired by its labels."""
    if is_name(given):
        found = column(x, given)
    else:
        found, index = as_pandas(given), row_index(x, count)
        has_labels = isinstance(found, pd.Series) and any(pandas_parts(x, "x"))
        if has_labels and found.index.is_unique and index.isin(found.index).all():
            found = found.reindex(index)
        if np.shape(found) != (count,):
            raise ModelError(
                f"{option} must be a column's name, or one value for each of the {count:,} rows, "
                f"but it has shape {np.shape(found)}."
            )
        check_rows({"x": x, option: found}, count)
        found = found if isinstance(found, pd.Series) else pd.Series(found)
    if (missing := np.flatnonzero(found.isna())).size:
        row = found.index[missing[0]]
        raise ModelError(f"{option} has a missing value in row {row}. Drop such rows, or fill it.")
    return found.reset_index(drop=True)


def at_rows(x: Any, places: np.ndarray) -> Any:
    """Some rows of `x`, in its own form but without row labels."""
    if isinstance(x, pd.DataFrame | pd.Series):
        return x.iloc[places].reset_index(drop=True)
    if isinstance(x, Mapping):
        return {key: at_rows(part, places) for key, part in x.items()}
    if is_container(x):
        return (list if isinstance(x, list) else tuple)(at_rows(part, places) for part in x)
    return None if x is None else np.asarray(x)[places]


def text_of(value: Any) -> str:
    """A value as a label: a whole number without its point, and a date without its midnight."""
    if isinstance(value, float | np.floating):
        return f"{value:.12g}" if isinstance(value, float) else str(value).removesuffix(".0")
    return str(value).removesuffix(" 00:00:00")
