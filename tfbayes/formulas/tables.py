"""What a regression knows of its table: the rows that it kept, and the columns that it reads."""

from typing import Any

import numpy as np
import pandas as pd

from tfbayes.data import columns
from tfbayes.formulas.model import FormulaModel
from tfbayes.formulas.parameters.effects import GroupEffects
from tfbayes.formulas.specification import terms_of
from tfbayes.formulas.terms.columns import columns_used


def whole_table(model: FormulaModel) -> pd.DataFrame:
    """The training rows, with the columns that the formulas do not use as well."""
    frame, table = model.given.sample.x, model.spec.table.frame
    if table is None:
        return frame
    if len(table) > len(frame):
        given: list[Any] = [
            *model.spec.extra_columns.values(),
            *map(model.spec.scope.get, model.spec.borrowed),
        ]
        modelled = model.spec.imputable(frame)
        used = [table[name] for name in frame if name in table and name not in modelled]
        used += [pd.Series(each) for each in given if np.shape(each) == (len(table),)]
        table = table[~np.any([columns.is_missing(each) for each in used], 0)]
    if not table.index.equals(frame.index):
        return frame
    others = table.loc[:, ~(table.columns.isin(frame.columns) | table.columns.duplicated())]
    return pd.concat([frame, others], axis=1)


def predictor_columns(model: FormulaModel) -> list[Any]:
    frame, parsed = model.encoder.training.frame, model.spec.parsed()
    names = [k for each in parsed for terms in terms_of(each) for k in columns_used(terms, frame)]
    names += [name for each in parsed for group in each.groups for name in group.factor]
    trials = model.spec.extra_columns.get("trials")
    return list(dict.fromkeys(names + [trials] * isinstance(trials, str)))


def interactions(model: FormulaModel) -> list[tuple[str, ...]]:
    frame, terms = model.encoder.training.frame, model.spec.parsed()[0].fixed
    found = {frozenset(k): tuple(k) for k in (columns_used([term], frame) for term in terms[::-1])}
    calls = (k.predictors for k in model.encoder.designs[""].terms[::-1])
    found = {frozenset(k): k for k in calls} | found
    return [names for names in found.values() if len(names) > 1][::-1]


def population_levels(model: FormulaModel) -> dict[str, list[str | None]]:
    found = {}
    for each in model.predictors:
        prefix, labels = each.role.prefix, each.design.labels
        # The classes of a categorical response share their arrays of coefficients.
        is_stacked = each in model.main and model.family.has_output_per_class
        start, end = ("", f", {prefix[:-1]}") if is_stacked else (prefix, "")
        known = {label: f"{start}coefficients[{label}{end}]" for label in labels}
        if each.has_intercept:
            known["intercept"] = f"intercept[{prefix[:-1]}]" if is_stacked else f"{prefix}intercept"
        for effects in each.effects.values():
            if isinstance(effects, GroupEffects):
                found[effects.name] = [*map(known.get, effects.axes[effects.name][1] or ())]
    return found


def facts(model: FormulaModel) -> list[str]:
    """Lines on the dropped rows and the groups, for printing the model."""
    frame = model.encoder.training.frame
    dropped = max(model.spec.table.num_rows - len(frame), 0)
    lines = [f"Dropped: {dropped:,} of {dropped + len(frame):,} rows, for missing values"]
    factors = dict.fromkeys(k.factor for each in model.spec.parsed() for k in each.groups)
    counts = [f"{':'.join(k)} ({len(frame[[*k]].drop_duplicates()):,} levels)" for k in factors]
    return lines * bool(dropped) + [f"Groups: {', '.join(counts)}"] * bool(counts)
