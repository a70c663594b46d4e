"""Reading one column of a table, with errors that name the column and the row."""

import datetime
import unicodedata
from typing import Any

import numpy as np
import pandas as pd

from tfbayes.data import spelling
from tfbayes.errors import ModelError

# Text with more distinct values than this is no category if they are rare, or if there are very
# many and they hold digits.
_FEW_LEVELS = 20
_MANY_LEVELS = 100
_TIMES = datetime.date, datetime.time, datetime.timedelta, pd.Period, np.datetime64
_READ_AS_NUMBERS = (
    "Read the file with the right sep, decimal, thousands and na_values, or convert the column "
    "with pd.to_numeric. If its values are labels, use astype('category')."
)


def reject_rows(column: pd.Series, bad: np.ndarray | pd.Series, fault: str, remedy: str) -> None:
    if (rows := np.flatnonzero(bad)).size:
        more = f" and in {rows.size - 1:,} more" if rows.size > 1 else ""
        value = column.iloc[rows[0]]
        shown = repr(value) if isinstance(value, str) else value
        raise ModelError(
            f"Column '{column.name}' has {fault} ({shown}) in row {column.index[rows[0]]}{more}. "
            f"{remedy}"
        )


def units_hint(bad: np.ndarray | pd.Series) -> str:
    """A sentence to add to the remedy if, of several rows, only the first is bad."""
    is_first = len(bad) > 1 and np.flatnonzero(bad).tolist() == [0]
    return " If that row holds units under the header, leave it out with skiprows=[1]." * is_first


def _reject_missing(column: pd.Series, bad: np.ndarray | pd.Series) -> None:
    remedy = "Drop such rows, as with frame.dropna(), or fill them in."
    if len(column) > 1 and np.all(bad):
        remedy = "It is empty in every row, so leave the column out."
    reject_rows(column, bad, "a missing or infinite value", remedy)


def is_missing(column: pd.Series) -> np.ndarray:
    """A mask of the cells that hold nothing, or only spaces."""
    if column.dtype.kind != "O":
        return column.isna().to_numpy()
    is_blank = [isinstance(each, str) and not each.strip() for each in column.to_numpy(object)]
    return column.isna().to_numpy() | np.array(is_blank, bool)


def numbers(column: pd.Series) -> np.ndarray:
    """A numeric or boolean column, nullable or not, as a NumPy array."""
    is_plain = isinstance(column.dtype, np.dtype) and column.dtype.kind in "biuf"
    if is_plain and len(column) and np.isfinite(values := column.to_numpy()).all():
        return values
    column = column.infer_objects()
    if column.empty:
        return np.zeros(0)
    if not pd.api.types.is_numeric_dtype(column) or pd.api.types.is_complex_dtype(column):
        _reject_missing(column, column.isna())
        if pd.api.types.infer_dtype(column) not in ("decimal", "mixed-integer-float"):
            words = ~spelling.looks_numeric(column)
            unparsed = pd.to_numeric(column.astype(str), errors="coerce").isna()
            worst = next(rows for rows in (words, unparsed, ~words) if rows.any())
            remedy = _READ_AS_NUMBERS + units_hint(worst)
            reject_rows(column, worst, "text where numbers are expected", remedy)
        column = column.astype(float)
    _reject_missing(column, ~np.isfinite(column.to_numpy(float, na_value=np.nan)))
    return column.to_numpy(getattr(column.dtype, "numpy_dtype", None))


def labels(column: pd.Series) -> pd.Series:
    def tidy(label: Any) -> Any:
        return unicodedata.normalize("NFC", label.strip()) if isinstance(label, str) else label

    _reject_missing(column, column.isna())
    if isinstance(column.dtype, np.dtype) and column.dtype in (np.int64, np.float64):
        return column
    tidied = column.astype(object).map(tidy)
    _reject_missing(column, tidied == "")
    return tidied


def find_levels(column: pd.Series, declared: bool = False) -> list[Any] | None:
    """The categories of a column, or None if it should hold numbers.

    With `declared`, a categorical column keeps the levels that none of its rows has.
    """
    if isinstance(column.dtype, pd.CategoricalDtype):
        levels = (column if declared else column.cat.remove_unused_categories()).cat.categories
        return labels(pd.Series(levels, name=column.name)).unique().tolist()
    if pd.api.types.is_numeric_dtype(column.infer_objects()):
        return None
    found = column if column.dtype.kind in "mM" else labels(column)
    nested = found.map(lambda value: not pd.api.types.is_scalar(value))
    reject_rows(column, nested, "several values in one cell", "Give each a column of its own.")
    counts = found.value_counts(sort=False)
    if any(isinstance(each, _TIMES) for each in counts.index):
        raise ModelError(
            f"Column '{column.name}' holds dates or times. Turn it into numbers, such as days "
            "since a start, or leave it out."
        )
    numeric = spelling.looks_numeric(counts.index.to_series()).to_numpy()
    if numeric.mean() > 0.5 or counts[numeric].sum() >= 0.5 * len(column):
        parts = counts[numeric], counts[~numeric], column.name
        if len(counts) > _FEW_LEVELS or not spelling.are_levels_beside_numbers(*parts):
            return None
    with_digits = counts.index.astype(str).str.contains(r"\d").sum()
    if len(counts) > max(_FEW_LEVELS, len(column) / 4) or with_digits >= _MANY_LEVELS:
        raise ModelError(
            f"Column '{column.name}' is text with {len(counts):,} different values in "
            f"{len(column):,} rows, such as {found.iloc[0]!r}. If it holds numbers or dates, "
            "read the file with the right sep and decimal, or convert it. If it names the rows, "
            "leave it out. If these are categories, use astype('category')."
        )
    check_spelling(found)
    return sorted(counts.index, key=str)


def check_spelling(column: pd.Series) -> None:
    """Refuse text in which a slip would be a category. Declared categories are as they are."""
    if column.dtype.kind != "O" or isinstance(column.dtype, pd.CategoricalDtype):
        return
    counts = (found := labels(column)).value_counts(sort=False)
    remedy = "Write the label out in each row. If it is a category, use astype('category')."
    reject_rows(found, found.isin(spelling.ditto_marks(counts.index)), "a ditto mark", remedy)
    if pair := spelling.two_spellings(counts.index):
        remedy = f"Spell it one way. If it does differ from {pair[0]!r}, use astype('category')."
        reject_rows(found, found == pair[1], "a second spelling of a category", remedy)
    remedy = "Read the file with it among na_values. If it is a category, use astype('category')."
    is_mark = found.isin(spelling.missing_marks(counts))
    is_header = is_mark & (found == column.name)
    reject_rows(found, is_header, "its own name", "Drop the rows that repeat the header.")
    reject_rows(found, is_mark, "what looks like a missing value", remedy)


def codes(column: pd.Series, levels: list[Any]) -> np.ndarray:
    found = pd.Index(levels, dtype=object).get_indexer(labels(column))
    known = ", ".join(map(repr, levels[:8])) + (", ..." if len(levels) > 8 else "")
    remedy = f"The categories in the training data are {known}."
    reject_rows(column, found < 0, "an unseen category", remedy)
    return found.astype(np.int32)


def has_order(column: pd.Series) -> bool:
    """Whether categories have an order. The alphabetical one of `astype("category")` is none."""
    if not isinstance(column.dtype, pd.CategoricalDtype):
        return False
    levels = column.cat.categories
    is_string = pd.api.types.infer_dtype(levels) == "string"
    is_text = is_string and not spelling.looks_numeric(levels.to_series()).all()
    return bool(column.cat.ordered) or not (is_text and levels.is_monotonic_increasing)
