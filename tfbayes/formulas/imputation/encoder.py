"""`ImputingEncoder`: the arrays of a table that has gaps in its predictors."""

import dataclasses
import itertools
import re
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import tensorflow as tf

from tfbayes.annotations import Stored
from tfbayes.data import columns
from tfbayes.data.rows.nests import Batch
from tfbayes.data.rows.rows import Given, Rows
from tfbayes.data.table import require_columns
from tfbayes.errors import ModelError
from tfbayes.formulas.encoder import READING, TableEncoder
from tfbayes.formulas.imputation import changes, predictors
from tfbayes.formulas.imputation.filling import filled
from tfbayes.formulas.imputation.gappy import Gappy
from tfbayes.formulas.specification import Specification, as_table, terms_of
from tfbayes.formulas.terms.columns import columns_used
from tfbayes.formulas.terms.design import Design
from tfbayes.formulas.terms.group import GroupSyntax
from tfbayes.formulas.terms.parsing import Parsed
from tfbayes.formulas.terms.term import Arrays
from tfbayes.prediction.predictor import Groups

# Arrays of [row, gappy column]. The first has the values that the other arrays were worked out at.
# The second has `KNOWN`, `NEW` for a gap in a new row, or the row's place among `incomplete`.
STAND_INS, PLACES = "\nstand-ins", "\nplaces"
KNOWN, NEW = -1, -2
# Each row's own random stream.
STREAMS = "\nstreams"
_ROWS_PROBED, _LEAST_AGREEING = 40, 10
_OWN_FILLING = re.compile(r"\b(fillna|isna|isnull|notna|notnull|isnan|nan_to_num)(?=\()")


def gaps_in(spec: Specification, frame: pd.DataFrame) -> dict[str, np.ndarray]:
    """A mask for each predictor that has any gaps."""
    masks = {name: columns.is_missing(frame[name]) for name in spec.imputable(frame)}
    return {name: mask for name, mask in masks.items() if mask.any()}


def marker(name: str) -> str:
    """The column that says which training rows have only a stand-in for a column's value."""
    return f"(gap in {name})"


class ImputingEncoder(TableEncoder):
    """Its `training` table has stand-ins in the gaps.

    Attributes:
        gappy: The columns with gaps, with categories first.
        of_gaps: The design of each, from the complete predictors and the earlier of `gappy`, both
            as they are and as the formulas' terms use them.
        is_linear: Whether the gappy numbers are jointly normal, given the categories.
        incomplete: The places of the training rows that have gaps.
        markers: Columns that make the training table's stand-ins count as its gaps.
    """

    def __init__(self, spec: Specification, rows: Rows, encodings: Stored = None) -> None:
        if own := _OWN_FILLING.search(" ".join(spec.formulas)):
            raise ModelError(
                f'The formula handles gaps by itself, with {own[0]}, and missing="impute" would '
                "fill them first. Work that term out as a column of the table."
            )
        self._given, gaps = rows.sample.x, gaps_in(spec, rows.sample.x)
        super().__init__(spec, Rows(Given(filled(self._given, gaps))), encodings)
        frame, parsed = self.training.frame, spec.parsed()
        factors = dict.fromkeys(group.factor for each in parsed for group in each.groups)
        for (name, is_gap), factor in itertools.product(gaps.items(), factors):
            _refuse_fact_of_groups(frame[~is_gap], name, [*factor])
        found = [self._learned(frame[name][~is_gap]) for name, is_gap in gaps.items()]
        self.gappy = sorted(found, key=lambda each: (each.levels is None, gaps[each.name].sum()))
        self.incomplete = np.flatnonzero(np.any([*gaps.values()], 0))
        order = np.searchsorted(self.incomplete, range(len(frame)))
        self.markers = {marker(name): np.where(mask, order, KNOWN) for name, mask in gaps.items()}

        shared = [k for k in factors if 2 * frame.duplicated([*k]).sum() >= len(frame)]
        groups = [GroupSyntax([()], factor, True) for factor in shared]
        complete = [name for name in spec.imputable(frame) if name not in gaps]
        self.of_gaps: dict[str, Design] = {}
        self.is_linear = True
        for place, each in enumerate(self.gappy):
            terms, calls, is_linear = predictors.of_gaps(
                parsed, frame, complete, self.gappy[:place]
            )
            syntax = Parsed(f"gaps in {each.name}", terms, calls, groups)
            self.of_gaps[f"{syntax.response} "] = Design(syntax, self.training)
            self.is_linear &= is_linear
        names = [each.name for each in self.gappy]
        every = (term for each in parsed for formula in terms_of(each) for term in formula)
        sets = [
            sorted(names.index(k) for k in columns_used([t], frame) if k in gaps) for t in every
        ]
        subsets = (itertools.combinations(k, size + 1) for k in sets for size in range(len(k)))
        self._together = sorted({*itertools.chain(*subsets)})

    def _learned(self, observed: pd.Series) -> Gappy:
        frame, encodings = self.training.frame, self.training.encodings
        rows = frame.iloc[:: -(-len(frame) // _ROWS_PROBED)]

        def terms(values: np.ndarray) -> np.ndarray:
            table = rows.iloc[np.tile(range(len(rows)), len(values))].reset_index(drop=True)
            table[observed.name] = values.repeat(len(rows))
            arrays = _numbers(self.designs, "seen", table).values()
            return np.concatenate([each.reshape(len(values), -1) for each in arrays], 1)

        if stored := encodings.get(key := f"kind of the gaps in {observed.name}"):
            return Gappy(str(observed.name), None, **stored)
        if not (found := Gappy.learned(observed, terms)).levels:
            encodings[key] = dict([*dataclasses.asdict(found).items()][2:])
        return found

    def encode(self, given: Given) -> Batch:
        assert given.x is self._given
        rows = super().encode(Given(self.training.frame))
        marked, every_row = self.training.frame.assign(**self.markers), np.ones(len(given.x), bool)
        return rows | {"x": self._arrays(marked, "seen", every_row)}

    def inputs(self, x: Any, groups: Groups = "seen") -> Arrays:
        with READING:
            frame = as_table(x, "x")
            require_columns(frame, [each.name for each in self.gappy])
            masks = [columns.is_missing(frame[each.name]) for each in self.gappy]
            if not (np.any(masks) or self.markers.keys() & {*frame}):
                return super().inputs(frame, groups)
            return self._arrays(frame, groups, np.any(masks, 0))

    def _arrays(self, frame: pd.DataFrame, groups: Groups, is_modelled: np.ndarray) -> Arrays:
        """Only the rows that `is_modelled` get true arrays for the designs `of_gaps`."""
        places = np.full((len(frame), len(self.gappy)), KNOWN, np.int32)
        for place, name in enumerate(each.name for each in self.gappy):
            places[:, place] = frame.get(marker(name), KNOWN)
            if (is_new := columns.is_missing(frame[name])).any():
                values = frame[name].to_numpy(object, True)
                like = self.training.frame[name].iloc[0] if is_new.all() else values[~is_new][0]
                values[is_new], places[is_new, place] = like, NEW
                frame = frame.assign(**{name: pd.Series(values).infer_objects().array})
        arrays, designs = super().inputs(frame, groups), dict(self.designs)
        if is_modelled.any():
            designs |= self.of_gaps
            own = frame.iloc[np.where(is_modelled, range(len(frame)), is_modelled.argmax())]
            for key, design in self.of_gaps.items():
                arrays |= {key + k: value for k, value in design.arrays(own, groups).items()}
        read, whole = partial(_numbers, designs, groups), self._with_borrowed(frame)
        for together in self._together:
            if len(rows := np.flatnonzero((places[:, together] != KNOWN).all(1))):
                arrays |= changes.tabulated(read, whole, rows, self.gappy, together)
        stand_ins = np.column_stack([each.read(frame[each.name]) for each in self.gappy])
        labels = pd.util.hash_pandas_object(frame.index, index=False).reset_index(drop=True)
        streams = (labels.to_numpy() >> 2).astype(np.int64) + labels.groupby(labels).cumcount()
        arrays |= {STAND_INS: stand_ins, PLACES: places, STREAMS: streams.to_numpy()}
        return {name: tf.constant(value) for name, value in arrays.items()}


def _numbers(designs: dict[str, Design], groups: Groups, frame: pd.DataFrame) -> Arrays:
    """The designs' arrays, without the codes of groups. Those do not depend on any gap."""
    pairs = ((key, design.arrays(frame, groups)) for key, design in designs.items())
    return {key + k: v for key, own in pairs for k, v in own.items() if v.dtype.kind == "f"}


def _refuse_fact_of_groups(observed: pd.DataFrame, name: str, factor: list[str]) -> None:
    repeats = observed.duplicated(factor).sum()
    if repeats >= _LEAST_AGREEING and repeats == observed.duplicated([*factor, name]).sum():
        raise ModelError(
            f"Column '{name}' never varies within a level of '{':'.join(factor)}', so its gaps "
            "cannot be modelled row by row. Fill them from the group's other rows. If whole groups "
            "lack it, impute several tables of the groups, fit each, and join the fits with pool."
        )
