"""A regression with more rows, under the encodings and default priors that it already has."""

from typing import Any

import numpy as np
import pandas as pd

from tfbayes.data.picking import text_of
from tfbayes.data.rows.rows import Given, Rows
from tfbayes.data.table import require_columns
from tfbayes.errors import ModelError, quietly
from tfbayes.formulas import tables
from tfbayes.formulas.imputation.encoder import gaps_in
from tfbayes.formulas.kinds import formula_model
from tfbayes.formulas.model import FormulaModel
from tfbayes.formulas.regression import _problem
from tfbayes.formulas.specification import Specification, UserTable, as_table, usable_rows
from tfbayes.models.problem import Problem

_UNLESS_GIVEN = {"(row_weights)": 1.0, "(censored)": 0}


def with_rows(problem: Problem[FormulaModel], data: Any, given: dict[str, Any]) -> Problem:
    """The problem with the rows of `data` too. Its coordinates stay, unless a group is new.

    `given` holds any of the new rows' "trials", "censored" and "row_weights".
    """
    model, table = problem.structure, as_table(data, "x")
    spec = model.spec._replace(extra_columns=_extra_columns(model.spec, table, given))
    old = tables.whole_table(model)
    require_columns(table, spec.borrowed)
    new = usable_rows(spec, table)
    has_gaps = bool(gaps_in(spec, new) or gaps_in(spec, old))
    if not has_gaps:
        model.encoder.inputs(new, "new")  # Refuses a category that has no coefficient.
    if len(new) == len(table):  # The columns that are not used may yet split an answer.
        new = table.loc[:, table.columns.isin(old) & ~table.columns.duplicated()].assign(**new)
    old = old.assign(**{k: v for k, v in _UNLESS_GIVEN.items() if k in new and k not in old})
    whole = pd.DataFrame({name: _joined(old[name], new[name]) for name in old if name in new})
    arrays = {k: whole[f"({k})"].to_numpy() for k in spec.extra_columns if f"({k})" in whole}
    varying = [k for k in arrays if k in given or np.ndim(spec.extra_columns[k])]
    extra = spec.extra_columns | {name: arrays[name] for name in varying}
    spec = spec._replace(extra_columns=extra, table=UserTable(len(whole), whole))
    with quietly():
        # Which columns have gaps decides which parameters there are, so all is learned again.
        learned = None if has_gaps else problem.learned
        again = formula_model(spec, Rows(Given(usable_rows(spec, whole))), learned)
    if again.encoder.classes != model.encoder.classes:
        raise ModelError(
            f"The response would have the classes {again.encoder.classes}, and it had "
            f"{model.encoder.classes}."
        )
    shapes = [[each.shapes for each in k.components] for k in (model, again)]
    fits = [problem.learned["pilot"], *problem.learned.get("rivals", ())]
    return _problem(again, False, fits if shapes[0] == shapes[1] and not has_gaps else None)


def with_new_pilot(problem: Problem[FormulaModel]) -> Problem:
    model = problem.structure  # Its programs are for the old coordinates, so it is made anew.
    return _problem(formula_model(model.spec, model.given, problem.learned), False)


def _extra_columns(spec: Specification, table: pd.DataFrame, given: dict[str, Any]) -> dict:
    """The options for the new rows. One that named a column goes on doing so."""
    extra = dict(spec.extra_columns)
    if "trials" in given and "trials" not in extra:
        raise ModelError('trials is for family="binomial". Leave it out.')
    for name, value in given.items():
        if isinstance(extra.get(name), str):
            raise ModelError(
                f"The model takes {name} from the column '{extra[name]}'. Put it there."
            )
        require_columns(table, [value] if isinstance(value, str) else [])
        extra[name] = table[value] if isinstance(value, str) else value
    for name in [k for k, value in extra.items() if k not in given and np.ndim(value)]:
        if name != "row_weights":
            raise ModelError(f"The model took {name} as an array. Pass one for the new rows too.")
        extra[name] = np.ones(len(table))
    return extra


def _joined(old: pd.Series, new: pd.Series) -> pd.Series:
    """One column of both. Categories keep their order, and ids match as numbers or as text."""
    new = new.astype(new.cat.categories.dtype) if new.dtype == "category" else new
    kind = old.cat.categories.dtype if old.dtype == "category" else old.dtype
    if "b" in (kind.kind, new.dtype.kind) and kind.kind != "O" and new.isin([0, 1]).all():
        new = new.astype(kind)
    elif "O" in (kind.kind, new.dtype.kind):
        known = {text_of(value): value for value in old.unique()}
        new = new.astype(object).map(lambda value: known.get(text_of(value), value))
    if old.dtype == "category":
        added = pd.Index(new.dropna().unique()).difference(old.cat.categories, sort=False)
        old = old.cat.add_categories(added)
        new = new.astype(old.dtype)
    return pd.concat([old, new], ignore_index=True)
