"""The table of a regression: its formulas, the rows that are used, and what stands beside `y`."""

import operator
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from tfbayes.data import columns
from tfbayes.data.alignment import check_rows
from tfbayes.data.reader import as_frame
from tfbayes.data.table import tidy_names
from tfbayes.errors import ModelError, warn_at_caller
from tfbayes.formulas.terms.columns import Columns, columns_used, one_term, require_columns
from tfbayes.formulas.terms.parsing import Parsed, parse
from tfbayes.likelihoods.responses import RESPONSES, Response

MISSING_REMEDY = 'Pass missing="drop" to leave such rows out, or fill them in.'


class Specification(NamedTuple):
    """The arguments of `regression` but for the table, and the caller's variables."""

    formulas: list[str]
    family: str
    priors: Any
    beside: dict[str, Any]
    drops_missing: bool
    context: Mapping[str, Any]

    @property
    def response(self) -> Response:
        return RESPONSES[self.family]

    def parsed(self) -> tuple[Parsed, dict[str, Parsed]]:
        """The first formula, and the others by the parameter that each predicts."""
        first, *others = map(parse, self.formulas)
        names, own = [each.response for each in others], list(self.response.own)
        if len(set(names)) < len(names) or not set(names) <= set(own):
            raise ModelError(
                "After the first formula, each predicts another of the family's own parameters, "
                f'but these predict {names}, and family="{self.family}" has {own or "none"}.'
            )
        return first, dict(zip(names, others, strict=True))


def as_table(data: Any, name: str) -> pd.DataFrame:
    if not isinstance(data, pd.DataFrame | Mapping):
        raise ModelError(
            f"{name} must be a DataFrame, a dict of columns or a dataset, not "
            f"{type(data).__name__}."
        )
    is_one_row = isinstance(data, Mapping) and all(np.ndim(each) == 0 for each in data.values())
    frame = tidy_names(as_frame([data] if is_one_row else data, name))
    if not len(frame):
        raise ModelError(f"{name} has no rows. Pass a table with at least one.")
    return frame


def term_lists(spec: Specification) -> list[Any]:
    """Every right-hand side, and every offset, smooth and group's terms, as formulaic's terms."""
    first, others = spec.parsed()
    return [terms for each in (first, *others.values()) for terms in _terms_of(each)]


def _terms_of(parsed: Parsed) -> list[Any]:
    calls = map(one_term, parsed.offsets + parsed.smooths)
    return [parsed.fixed, *calls, *(group.terms for group in parsed.groups)]


def columns_needed(spec: Specification, frame: pd.DataFrame) -> list[str]:
    first, others = spec.parsed()
    names = columns_used(_response_terms(first.response, frame), frame)
    for each in (first, *others.values()):
        names += [name for terms in _terms_of(each) for name in columns_used(terms, frame)]
        names += [name for group in each.groups for name in group.factor]
    names += [value for value in spec.beside.values() if isinstance(value, str)]
    require_columns(frame, names)
    return list(dict.fromkeys(names))


def usable_rows(spec: Specification, data: Any) -> tuple[pd.DataFrame, dict[str, pd.Series]]:
    """The columns that the formulas read, and `trials`, `censored` and `row_weights` if given."""
    frame = as_table(data, "data")
    names = columns_needed(spec, frame)
    beside = {name: _column(frame, name, value) for name, value in spec.beside.items()}
    frame = frame[names]
    parts = [*(column for _, column in frame.items()), *beside.values()]
    if not spec.drops_missing:
        for column in parts:
            columns.reject_rows(column, column.isna(), "a missing value", MISSING_REMEDY)
    is_whole = np.all([column.notna().to_numpy() for column in parts], 0)
    lacking = {column.name: int(column.isna().sum()) for column in parts if column.hasnans}
    if not is_whole.any():
        raise ModelError(f"Every row has a missing value: {lacking}. Leave out such columns.")
    if lacking:
        message = (
            f"Dropped {np.sum(~is_whole):,} of {len(frame):,} rows for missing values: {lacking}."
        )
        warn_at_caller(message, UserWarning)
    return frame[is_whole], {name: column[is_whole] for name, column in beside.items()}


def _column(frame: pd.DataFrame, name: str, value: Any) -> pd.Series:
    if isinstance(value, str):
        return frame[value]
    if np.shape(value) not in ((), (len(frame),)):
        raise ModelError(
            f"{name} must be a column's name, or one number for each of the {len(frame):,} rows, "
            f"but it has shape {np.shape(value)}."
        )
    check_rows({"data": frame, name: value}, len(frame))
    return pd.Series(value.array if isinstance(value, pd.Series) else value, frame.index, name=name)


def _response_terms(code: str, frame: pd.DataFrame) -> Any:
    if code.startswith("cbind("):
        raise ModelError('Write the successes as the response, and pass trials="column".')
    is_name = (
        code in frame.columns
        or code.strip("`").isidentifier()
        or code.count("`") == 2
        and code[0] == code[-1] == "`"
    )
    return one_term(f"`{code.strip('`')}`" if is_name else f"I({code})")


def response_reader(spec: Specification, code: str, frame: pd.DataFrame) -> Callable:
    """Maps a table to its response. Any transform remembers `frame`."""
    if (name := code.strip("`")) in frame.columns:
        return operator.itemgetter(name)
    terms = Columns(_response_terms(code, frame), frame, spec.context)
    return lambda table: pd.Series(terms.read(table)[:, 0], table.index, name=code)


def read_response(spec: Specification, y: pd.Series, classes: list[Any] | None = None) -> pd.Series:
    """Numbers or, for a family of classes, a categorical column, whose `classes` may be known."""
    family, name = spec.response, y.name
    if classes:
        return _as_classes(y, classes)
    levels = columns.find_levels(y, declared=True)
    if family.classes is None or (family.classes == "two" and levels is None):
        if levels is not None:
            raise ModelError(
                f"Column '{name}' holds labels, but family=\"{spec.family}\" needs numbers. Use "
                '"bernoulli", "ordinal" or "categorical".'
            )
        y = pd.Series(columns.numbers(y).astype(np.float64), y.index, name=y.name)
        remedy = f'With family="{spec.family}" it must be {family.expected}.'
        columns.reject_rows(y, ~family.is_valid(y.to_numpy()), "a value out of range", remedy)
        return y
    if levels is None:
        whole = columns.numbers(y) % 1 == 0
        columns.reject_rows(y, ~whole, "a fraction", f'family="{spec.family}" needs classes.')
        levels = np.unique(columns.numbers(y).astype(np.int64)).tolist()
    elif family.classes == "ordered" and not columns.has_order(y):
        raise ModelError(
            f"Column '{name}' holds text, which has no order. Give its levels from lowest to "
            "highest, as in astype(pd.CategoricalDtype(['low', 'high'], ordered=True))."
        )
    if len(levels) < 2 or (family.classes == "two" and len(levels) > 2):
        raise ModelError(
            f"Column '{name}' has the classes {levels[:8]}, but family=\"{spec.family}\" needs "
            f"{'two' if family.classes == 'two' else 'at least two'}."
        )
    return _as_classes(y, levels)


def _as_classes(y: pd.Series, levels: list[Any]) -> pd.Series:
    return pd.Series(
        pd.Categorical.from_codes(columns.codes(y, levels), levels, True), y.index, name=y.name
    )
