"""`Specification`: a regression's formulas and options, and the rows of a table that they use."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from formulaic import SimpleFormula

from tfbayes.data import columns
from tfbayes.data.alignment import check_rows
from tfbayes.data.reader import as_frame
from tfbayes.data.table import require_columns, tidy_names
from tfbayes.errors import ModelError, warn_at_caller
from tfbayes.formulas.terms.columns import columns_used, one_term
from tfbayes.formulas.terms.parsing import Parsed, parse
from tfbayes.likelihoods.families import FAMILIES
from tfbayes.likelihoods.families.family import Family

MISSING_REMEDY = 'Pass missing="drop" to leave such rows out, or fill them in.'


class Specification(NamedTuple):
    """The arguments of `regression`, except for the table.

    Attributes:
        extra_columns: Whichever of "trials", "censored" and "row_weights" were given.
        scope: The caller's variables and functions that the formulas name.
    """

    formulas: list[str]
    family_name: str
    priors: Any
    extra_columns: dict[str, Any]
    drops_missing: bool
    scope: Mapping[str, Any]

    @property
    def family(self) -> Family:
        return FAMILIES[self.family_name]

    def parsed(self) -> list[Parsed]:
        """The response's formula, and then the formulas of auxiliary parameters."""
        first, *others = map(parse, self.formulas)
        names, own = [each.response for each in others], list(self.family.parameters)
        if len(set(names)) < len(names) or not set(names) <= set(own):
            raise ModelError(
                "After the first formula, each predicts another of the family's own parameters, "
                f'but these predict {names}, and family="{self.family_name}" has {own or "none"}.'
            )
        return [first, *others]

    def columns_needed(self, frame: pd.DataFrame) -> list[str]:
        """The columns that the formulas and options read, with those of the response first."""
        parsed = self.parsed()
        names = columns_used(response_terms(parsed[0].response, frame), frame)
        for each in parsed:
            names += [name for terms in terms_of(each) for name in columns_used(terms, frame)]
            names += [name for group in each.groups for name in group.factor]
        names += [value for value in self.extra_columns.values() if isinstance(value, str)]
        require_columns(frame, names := list(dict.fromkeys(names)))
        return names


def as_table(data: Any, name: str) -> pd.DataFrame:
    if not isinstance(data, pd.DataFrame | Mapping):
        kind = type(data).__name__
        raise ModelError(f"{name} must be a DataFrame, a dict of columns or a dataset, not {kind}.")
    is_one_row = isinstance(data, Mapping) and all(np.ndim(each) == 0 for each in data.values())
    frame = tidy_names(as_frame([data] if is_one_row else data, name))
    if not len(frame):
        raise ModelError(f"{name} has no rows. Pass a table with at least one.")
    return frame


def terms_of(parsed: Parsed) -> list[SimpleFormula]:
    """The fixed terms, each call, and each group's terms."""
    return [parsed.fixed, *map(one_term, parsed.calls), *(each.terms for each in parsed.groups)]


def response_terms(code: str, frame: pd.DataFrame) -> SimpleFormula:
    if code.startswith("cbind("):
        raise ModelError('Write the successes as the response, and pass trials="column".')
    is_quoted = code.count("`") == 2 and code[0] == code[-1] == "`"
    is_name = code in frame.columns or code.isidentifier() or is_quoted
    return one_term(f"`{code.strip('`')}`" if is_name else f"I({code})")


def usable_rows(spec: Specification, data: Any) -> pd.DataFrame:
    """The rows without missing values, in the columns that are used.

    An extra column that was given as numbers joins them under its name in brackets: "(trials)".
    """
    frame = as_table(data, "data")
    given = {k: v for k, v in spec.extra_columns.items() if not isinstance(v, str)}
    extra = {f"({name})": _as_column(frame, name, value) for name, value in given.items()}
    frame = frame[spec.columns_needed(frame)].assign(**extra)
    is_missing = frame.isna()
    lacking = {name: int(count) for name, count in is_missing.sum().items() if count}
    for name in () if spec.drops_missing else lacking:
        columns.reject_rows(frame[name], is_missing[name], "a missing value", MISSING_REMEDY)
    is_whole = ~is_missing.to_numpy().any(1)
    if not is_whole.any():
        raise ModelError(f"Every row has a missing value: {lacking}. Leave out such columns.")
    if lacking:
        counts = f"{np.sum(~is_whole):,} of {len(frame):,} rows"
        warn_at_caller(f"Dropped {counts} for missing values: {lacking}.", UserWarning)
    return frame[is_whole]


def _as_column(frame: pd.DataFrame, name: str, value: Any) -> Any:
    if np.shape(value) not in ((), (len(frame),)):
        raise ModelError(
            f"{name} must be a column's name, or one number for each of the {len(frame):,} rows, "
            f"but it has shape {np.shape(value)}."
        )
    check_rows({"data": frame, name: value}, len(frame))
    return value.array if isinstance(value, pd.Series) else np.broadcast_to(value, len(frame))
