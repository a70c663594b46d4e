"""`Specification`: a regression's formulas and options, and the rows of a table that they use."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from tfbayes.data import columns
from tfbayes.data.alignment import check_rows
from tfbayes.data.frames import as_pandas, empty_rows, refuse_units_row
from tfbayes.data.reader import as_frame
from tfbayes.data.rows.streams import is_dataset
from tfbayes.data.table import refuse_unnamed, require_columns, tidy_names
from tfbayes.data.totals import refuse_totals
from tfbayes.errors import ModelError, warn_at_caller
from tfbayes.formulas.expressions.syntax import Code, names_in, tidied, tree_of
from tfbayes.formulas.expressions.variable import columns_of
from tfbayes.formulas.nonlinear.curve import Curve
from tfbayes.formulas.terms.columns import Terms, columns_used, one_term
from tfbayes.formulas.terms.parsing import Parsed, parse, sides
from tfbayes.likelihoods.families import custom, look_up
from tfbayes.likelihoods.families.family import Family
from tfbayes.likelihoods.families.links import with_link
from tfbayes.likelihoods.families.normal import with_known_sd

MISSING_REMEDY = (
    'Pass missing="drop" to leave such rows out, or fill them in. For a predictor, '
    'missing="impute" models the gaps.'
)


@dataclass(frozen=True)
class UserTable:
    """The table as it was given. A pickle leaves it behind, with the columns that were not used."""

    num_rows: int = 0
    frame: pd.DataFrame | None = None

    def __reduce__(self) -> tuple:
        return UserTable, (self.num_rows,)


class Specification(NamedTuple):
    """The arguments of `regression`, except for the table.

    Attributes:
        extra_columns: The options that have a value for each row, such as "trials", if given.
        scope: The caller's variables and functions that the formulas name.
        table_columns: All the columns of the user's table, once `for_data` has seen it.
        borrowed: The variables of `scope` that have a value for each row, and so became columns.
        table: The user's whole table, whose other columns may split an answer or a fold.
    """

    formulas: list[str]
    family_name: str | custom.Family
    priors: Any
    extra_columns: dict[str, Any]
    missing: str
    scope: Mapping[str, Any]
    table_columns: tuple[str, ...] = ()
    borrowed: tuple[str, ...] = ()
    table: UserTable = UserTable()
    covariances: Mapping[str, Any] = {}
    link: str | None = None
    quantile: float = 0.5
    nonlinear: bool = False

    @property
    def family(self) -> Family:
        family = look_up(self.family_name)
        family = with_link(family, self.link or family.link)
        return with_known_sd(family) if "known_sd" in self.extra_columns else family

    def parsed(self) -> list[Parsed]:
        """The response's formula, and then those of auxiliary parameters and of a curve's.

        The first of a nonlinear model has a term for each part of the curve that is known.
        """
        available = self.table_columns
        taken = columns_of(response_code(sides(self.formulas[0])[0], available), available)
        taken += [value for value in self.extra_columns.values() if isinstance(value, str)]
        dot = [name for name in available if name not in taken]
        others, own = [parse(k, available, dot) for k in self._later()], [*self.family.parameters]
        if self.nonlinear:
            curve, response = self.curve(), sides(self.formulas[0])[0]
            first, own = Parsed(response, [(k,) for k in curve.parts], [], []), own + curve.names
            if any(name in taken[:1] for k in curve.parts for name in columns_of(k, available)):
                raise ModelError(f"The curve holds the response, {taken[0]}. Leave it out there.")
        else:
            first = parse(self.formulas[0], available, dot)
        names = [each.response for each in others]
        if len(set(names)) < len(names) or not set(names) <= set(own):
            raise ModelError(
                "After the first formula, each predicts another of the family's own parameters, "
                f'but these predict {names}, and family="{self.family_name}" has {own or "none"}. '
                + "For the parameters of a curve, pass nonlinear=True."
                * (not self.nonlinear)
            )
        groups = [k.factor[0] for each in (first, *others) for k in each.groups if not k.factor[1:]]
        if unknown := [name for name in self.covariances if name not in groups]:
            raise ModelError(
                f"covariances names {unknown}, but the groups of one column are {groups}. Add a "
                f"term such as (1 | {unknown[0]})."
            )
        return [first, *others]

    def _later(self) -> list[str]:
        """The formulas after the first. "a + b ~ x" is short for one of `a` and one of `b`."""
        pairs = map(sides, self.formulas[1:])
        return [f"{name.strip()} ~{right}" for left, right in pairs for name in left.split("+")]

    def curve(self) -> Curve:
        text, own = sides(self.formulas[0])[1], self.family.parameters
        names = dict.fromkeys(sides(each)[0] for each in self._later())
        used = {*names_in(tree_of(text, self.table_columns))} - {*self.table_columns}
        if taken := [name for name in own if name in used]:
            raise ModelError(f"The family has a parameter called {taken[0]}. Rename the curve's.")
        if not names.keys() - own.keys():
            raise ModelError(
                "nonlinear=True takes a list, with a formula for each parameter after the curve, "
                'as in ["y ~ top * exp(-rate * x)", "top ~ 1", "rate ~ 1 + (1 | group)"].'
            )
        return Curve(text, [name for name in names if name not in own], self.table_columns)

    def imputable(self, frame: pd.DataFrame) -> list[str]:
        """The columns whose gaps are to be modelled: the predictors, but for groups' labels."""
        if self.missing != "impute":
            return []
        parsed = self.parsed()
        others = columns_of(response_code(parsed[0].response, frame.columns), frame.columns)
        others += [name for each in parsed for group in each.groups for name in group.factor]
        others += [value for value in self.extra_columns.values() if isinstance(value, str)]
        names = (
            k for each in parsed for terms in terms_of(each) for k in columns_used(terms, frame)
        )
        return [name for name in dict.fromkeys(names) if name not in others]

    def for_data(self, data: Any) -> tuple["Specification", Any]:
        """This specification for `data`, and `data` with the caller's arrays as columns."""
        if is_dataset(data):
            element = getattr(data, "element_spec", None)
            return self._replace(
                table_columns=(*element,) if isinstance(element, dict) else ()
            ), data
        frame = as_table(data, "data")
        spec = self._replace(table_columns=(*frame.columns,))
        parsed = spec.parsed()
        codes = [k for each in parsed for terms in terms_of(each) for term in terms for k in term]
        codes.append(response_code(parsed[0].response, frame.columns))
        trees = [tree_of(code.text, frame.columns) for code in codes if not code.is_name]
        names = [k for tree in trees for k in names_in(tree, operands_only=True) if k not in frame]
        found = {name: _by_row(frame, name, self.scope.get(name)) for name in names}
        found = {name: values for name, values in found.items() if values is not None}
        spec = spec._replace(borrowed=(*found,), table=UserTable(len(frame), frame))
        return spec, frame.assign(**found) if found else data

    def without_rows(self) -> "Specification":
        """The specification for another table, without the arrays that belong to this one."""
        extra = {name: value for name, value in self.extra_columns.items() if not np.ndim(value)}
        scope = {name: value for name, value in self.scope.items() if name not in self.borrowed}
        return self._replace(extra_columns=extra, scope=scope, borrowed=(), table=UserTable())

    def columns_needed(self, frame: pd.DataFrame) -> list[str]:
        """The columns that the formulas and options read, with those of the response first."""
        parsed = self.parsed()
        names = columns_of(response_code(parsed[0].response, frame.columns), frame.columns)
        for each in parsed:
            names += [name for terms in terms_of(each) for name in columns_used(terms, frame)]
            names += [name for group in each.groups for name in group.factor]
        options = [value for value in self.extra_columns.values() if isinstance(value, str)]
        require_columns(frame, names := list(dict.fromkeys(names + options)))
        written = " ".join(self.formulas + options)
        refuse_unnamed(name for name in names if name not in written)
        return names


def as_table(data: Any, name: str) -> pd.DataFrame:
    data = as_pandas(data)
    if not isinstance(data, pd.DataFrame | Mapping):
        kind = type(data).__name__
        raise ModelError(f"{name} must be a DataFrame, a dict of columns or a dataset, not {kind}.")
    is_one_row = isinstance(data, Mapping) and all(np.ndim(each) == 0 for each in data.values())
    if not isinstance(data, pd.DataFrame):
        data = as_pandas(as_frame([data] if is_one_row else data, name))
    frame = tidy_names(data)
    if not len(frame):
        raise ModelError(f"{name} has no rows. Pass a table with at least one.")
    return frame


def terms_of(parsed: Parsed) -> list[Terms]:
    """The fixed terms, each call, and each group's terms."""
    return [parsed.fixed, *map(one_term, parsed.calls), *(each.terms for each in parsed.groups)]


def response_code(text: str, available: Collection[str]) -> Code:
    if text.startswith("cbind("):
        raise ModelError('Write the successes as the response, and pass trials="column".')
    if text.startswith("Surv("):
        raise ModelError("Write the times as the response, and pass censored=(status == 0).")
    is_quoted = text.count("`") == 2 and text[0] == text[-1] == "`"
    is_name = text in available or text.isidentifier() or is_quoted
    return Code(text.strip("`"), True) if is_name else Code(tidied(f"I({text})"))


def usable_rows(spec: Specification, data: Any) -> pd.DataFrame:
    """The rows without missing values, in the columns that are used.

    Rows that are empty in every column are always left out. An extra column that was given as
    numbers joins the others under its name in brackets: "(trials)".
    """
    frame = as_table(data, "data")
    given = {k: v for k, v in spec.extra_columns.items() if not isinstance(v, str)}
    extra = {f"({name})": _as_column(frame, name, value) for name, value in given.items()}
    table, has_values = frame, ~empty_rows(frame)
    frame = table[spec.columns_needed(table)].assign(**extra)[has_values]
    modelled = [name for name in spec.imputable(frame) if frame[name].dtype.kind not in "mM"]
    is_missing = pd.DataFrame(
        {name: columns.is_missing(k) for name, k in frame.items() if name not in modelled},
        frame.index,
    )
    is_whole = ~is_missing.to_numpy().any(1)
    refuse_units_row(frame)
    refuse_totals(table[has_values], None if spec.missing == "refuse" else is_whole)
    lacking = {name: int(count) for name, count in is_missing.sum().items() if count}
    remedy, may_lack = MISSING_REMEDY, frame.columns if spec.missing == "drop" else ()
    if spec.missing == "impute":  # A row without its response says nothing of the coefficients.
        remedy = "Groups, dates and options cannot be imputed. Drop such rows, or fill them in."
        may_lack = columns_of(response_code(spec.parsed()[0].response, frame), frame)
    for name in (name for name in lacking if name not in may_lack):
        hint = columns.units_hint(is_missing[name])
        columns.reject_rows(frame[name], is_missing[name], "a missing value", remedy + hint)
    if not is_whole.any():
        raise ModelError(f"Every row has a missing value: {lacking}. Leave out such columns.")
    if lacking:
        counts = f"{np.sum(~is_whole):,} of {len(frame):,} rows"
        warn_at_caller(f"Dropped {counts} for missing values: {lacking}.", UserWarning)
    return frame[is_whole]


def _by_row(frame: pd.DataFrame, name: str, value: Any) -> Any:
    """A variable as a column, or None if it is not one. A Series is paired by its labels."""
    has_labels = isinstance(value, pd.Series) and value.index.is_unique
    if has_labels and frame.index.isin(value.index).all():
        return value.reindex(frame.index).array
    is_array = isinstance(value, pd.Series | pd.Index | pd.Categorical | np.ndarray | list | range)
    if not (is_array and len(value) == len(frame) and np.ndim(value) == 1):
        return None
    check_rows({"data": frame, name: value}, len(frame))
    return pd.Series(value).array


def _as_column(frame: pd.DataFrame, name: str, value: Any) -> Any:
    if np.shape(value) not in ((), (len(frame),)):
        raise ModelError(
            f"{name} must be a column's name, or one number for each of the {len(frame):,} rows, "
            f"but it has shape {np.shape(value)}."
        )
    check_rows({"data": frame, name: value}, len(frame))
    return value.array if isinstance(value, pd.Series) else np.broadcast_to(value, len(frame))
