"""`ImputingPredictor`: predictions at rows with gaps, and what is known of the training rows'."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import tensorflow as tf

from tfbayes.annotations import Nest, Values
from tfbayes.data import columns, picking
from tfbayes.data.rows.nests import Batch, as_arrays, length, take
from tfbayes.errors import ModelError
from tfbayes.formulas.coordinates.layout import unstacked
from tfbayes.formulas.imputation import changes, drawing
from tfbayes.formulas.imputation.encoder import KNOWN, NEW, PLACES, STAND_INS, marker
from tfbayes.formulas.imputation.model import DRAWN, ImputingModel
from tfbayes.formulas.linear_predictor import LinearPredictor
from tfbayes.formulas.predictor import RegressionPredictor
from tfbayes.formulas.terms.term import Arrays
from tfbayes.prediction.forecast import DrawsForecast
from tfbayes.prediction.predictor import Fitted

_ROWS_AT_ONCE = 128


@dataclass(frozen=True, eq=False)
class ImputingPredictor(RegressionPredictor):
    """The training rows' gaps take their posterior draws. Others follow the row's predictors."""

    model: ImputingModel
    noise: np.ndarray | None = None

    def own_rows(self) -> pd.DataFrame:
        encoder = self.model.encoder
        stand_ins = {each.name: encoder.training.frame[each.name].array for each in encoder.gappy}
        return super().own_rows().assign(**stand_ins, **encoder.markers)

    def read(self, x: Any) -> Nest:
        return super().read(self.own_rows() if x is None else x)

    def to_change(self, x: Any, column: Any, is_shift: bool) -> Any:
        gappy = {each.name: each for each in self.model.encoder.gappy}
        if any(columns.is_missing(x[name]).any() for name in gappy if name in x):
            raise ModelError(
                "x has gaps, whose imputed values would follow the column that is changed. Leave x "
                "out, to use the training rows, or pass complete rows."
            )
        is_kept = column not in gappy or (is_shift and not gappy[column].levels)
        return x if is_kept else x.drop(columns=marker(column), errors="ignore")

    def require_known(self, x: Any, column: Any) -> None:
        if isinstance(column, str) and marker(column) in picking.column_names(x):
            raise ModelError(
                f"Column '{column}' has gaps, so it cannot split or weight the rows. Pass x with "
                "the rows that have it."
            )

    def log_prior_of_effects(self, values: Values) -> Nest:
        effects = super().log_prior_of_effects(values)
        own = [k for each in self._of_gaps for k in each.effects.values()]
        own += [each.imputed for each in self.model.by_column if each.imputed]  # type: ignore[misc]
        terms = [each.log_prior(values) for each in own] + [effects] * (effects is not None)
        return sum(terms) if terms else None

    @property
    def _of_gaps(self) -> list[LinearPredictor]:
        return [own for each in self.model.by_column for own in each.predictors]

    def _drawn(self, draws: Values, x: Arrays) -> tuple[np.ndarray, np.ndarray]:
        """The rows that have gaps, and their gappy columns at each draw."""
        rows = drawing.rows_with_gaps(x)
        if (x[PLACES] == NEW).any():
            draws = self._extended(draws, x, self._of_gaps)
        return rows, drawing.cells(self.model, draws, take(x, rows), self.noise)

    def mixture(
        self, fitted: Fitted, draws: Values, weights: np.ndarray | None, inputs: Nest
    ) -> DrawsForecast:
        x = as_arrays(inputs)
        if len(drawing.rows_with_gaps(x)):
            rows, cells = self._drawn(draws, x)
            # The arrays of a row without gaps do not change, whichever values it is given.
            x[DRAWN], draws = np.zeros(length(x), np.int32), draws | {DRAWN: cells}
            x[DRAWN][rows] = range(len(rows))
        return super().mixture(fitted, draws, weights, tf.nest.map_structure(tf.constant, x))

    def left_out(self, fitted: Fitted, draws: Values, rows: Batch) -> Iterator[np.ndarray]:
        """A row's imputed values know its `y`, so its likelihood is averaged over new ones."""
        for _, part in self.parts(draws, rows):
            found = np.concatenate([*self.pointwise(fitted, draws, part)], 1)
            places = drawing.rows_with_gaps(as_arrays(part["x"]))
            for at in range(0, len(places), _ROWS_AT_ONCE):
                own = places[at : at + _ROWS_AT_ONCE]
                found[:, own] = self._averaged(fitted, draws, take(as_arrays(part), own))
            yield found

    def _averaged(self, fitted: Fitted, draws: Values, rows: Batch) -> np.ndarray:
        places = rows["x"][PLACES] = np.where(rows["x"][PLACES] == KNOWN, KNOWN, NEW)

        def at(noise: np.ndarray) -> np.ndarray:
            return np.concatenate([*replace(self, noise=noise).pointwise(fitted, draws, rows)], 1)

        return drawing.averaged(at, (length(draws), len(places), places.shape[1] + 1))

    def components(self, fitted: Fitted, draws: Values, inputs: Nest) -> Values:
        found, x = super().components(fitted, draws, inputs), as_arrays(inputs)
        if not len(drawing.rows_with_gaps(x)):
            return found
        (rows, cells), model = self._drawn(draws, x), self.model
        own, extended = take(x, rows), unstacked(model.stacks, self._extended(draws, x))
        base = {name: each[:, rows] for name, each in found.items()}
        values = tf.unstack(cells, axis=2)
        for array, change, weights in changes.parts(own, model.encoder.gappy, values):
            for node, weight in enumerate(np.moveaxis(weights, -1, 0)):
                moved = own | {array: own[array] + change[:, node]}
                for each in model.predictors:
                    for name, term in each.by_term(extended, moved).items():
                        found[name][:, rows] += weight * (term - base[name])
        return found

    def imputed(self, draws: Values, column: Any, levels: np.ndarray) -> pd.DataFrame:
        model, encoder = self.model, self.model.encoder
        names = [each.name for each in encoder.gappy]
        picking.require_column(column, names, "The list of the columns with gaps")
        each, own = model.by_column[names.index(column)], encoder.markers[marker(column)]
        index = encoder.training.frame.index[own != KNOWN]
        if each.imputed:
            values = draws[each.imputed.name]
            table = np.c_[values.mean(0), values.std(0), np.quantile(values, levels, 0).T]
            titles = [f"{round(100 * level, 6):g}%" for level in levels]
            return pd.DataFrame(table, index, ["mean", "sd", *titles])
        codes = np.r_[model.copied["x"][STAND_INS][:, names.index(column)], -1][model.copies]
        shares = drawing.shares_of_copies(model, draws).mean(0)[..., None]
        table = np.sum(shares * each.gappy.weights(tf.constant(codes)).numpy(), 1)
        return pd.DataFrame(table[own[own != KNOWN]], index, each.gappy.levels)
