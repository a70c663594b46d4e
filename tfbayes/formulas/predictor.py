"""`RegressionPredictor`: a regression's predictions, at new groups, times and places too."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
import pandas as pd
import tensorflow as tf

from tfbayes.annotations import Nest, Values
from tfbayes.data import picking
from tfbayes.data.rows.nests import Batch, as_arrays, length
from tfbayes.data.rows.streams import Stream, stream_of
from tfbayes.errors import ModelError
from tfbayes.formulas import tables
from tfbayes.formulas.coordinates.layout import unstacked
from tfbayes.formulas.latent import leaving_out, unseen
from tfbayes.formulas.linear_predictor import LinearPredictor
from tfbayes.formulas.model import MOVES, FormulaModel
from tfbayes.formulas.specification import as_table
from tfbayes.formulas.terms.dependent.in_time import TimeTerm
from tfbayes.prediction.forecast import DrawsForecast, IntegratedForecast
from tfbayes.prediction.predictor import Fitted, Groups, Predictor


@dataclass(frozen=True, eq=False)
class RegressionPredictor(Predictor):
    """Predicts for the groups that were seen, or for new ones drawn from their population."""

    model: FormulaModel
    is_of_dataset: bool
    groups: Groups = "seen"

    def for_groups(self, groups: Groups) -> Self:
        return replace(self, groups=groups)

    def for_population(self) -> Self:
        return self.for_groups("none")

    def own_rows(self) -> pd.DataFrame:
        return tables.whole_table(self.model)

    @property
    def columns(self) -> list[Any]:
        return tables.predictor_columns(self.model)

    def as_given(self, x: Any) -> pd.DataFrame:
        return as_table(x, "x")

    def censoring(self, x: Any, y: np.ndarray) -> np.ndarray | None:
        if self.model.spec.extra_columns.keys() & {"upper", "entry"}:
            raise ModelError(
                "Scores know nothing of the model's upper or entry. Use loo or, for rows that have "
                "neither, pass censored, or censored=False."
            )
        name = self.model.spec.extra_columns.get("censored")
        if isinstance(name, str) and name in picking.column_names(x):
            return picking.column(x, name).to_numpy()
        return super().censoring(x, y)

    def log_prior_of_effects(self, values: Values) -> Nest:
        effects = [k for each in self.model.predictors for k in each.effects.values()]
        return sum(each.log_prior(values) for each in effects) if effects else None

    @property
    def factors(self) -> list[Any]:
        designs = self.model.encoder.designs.values()
        return [name for design in designs for term in design.terms for name in term.factors]

    def population_levels(self) -> dict[str, list[str | None]]:
        return tables.population_levels(self.model)

    def interactions(self) -> list[tuple[Any, ...]]:
        return tables.interactions(self.model)

    def read(self, x: Any) -> Nest:
        if x is None and self.is_of_dataset:
            raise ModelError(
                "x is None, but the model does not keep its dataset's rows as they came. Pass the "
                "dataset."
            )
        encoder = self.model.encoder
        return encoder.inputs(encoder.training.frame if x is None else x, self.groups)

    def stream(self, dataset: Any) -> Stream:
        stream, frame = stream_of(dataset, 1, None, 1), self.model.encoder.training.frame
        given = stream.structure[0] if isinstance(stream.structure[0], dict) else ()
        used = [k for k in frame if k in given and k != self.model.encoder.y.name]
        return replace(stream, columns=tuple(used))

    def mixture(
        self, fitted: Fitted, draws: Values, weights: np.ndarray | None, inputs: Nest
    ) -> DrawsForecast:
        arguments = self.observations.likelihood, self._extended(draws, inputs), weights, inputs
        if not self._integrates:
            return DrawsForecast(*arguments)
        return IntegratedForecast(
            lambda y: self.pointwise(fitted, draws, {"x": inputs, "y": y}), *arguments
        )

    @property
    def _integrates(self) -> bool:
        return bool(self.model.processes) and len(self.model.main) == 1

    def _moved(self, draws: Values, rows: Batch, moves: np.ndarray) -> np.ndarray:
        """The rows' log likelihoods, with `moves`, [draw, row], added to the predictor."""
        x = rows["x"] | {MOVES: tf.range(moves.shape[1])}
        observed = {k: value for k, value in rows.items() if k not in ("x", "row_weights")}
        forecast = DrawsForecast(self.observations.likelihood, draws | {MOVES: moves}, None, x)
        return forecast.pointwise_log_likelihood(as_arrays(observed))

    def pointwise(self, fitted: Fitted, draws: Values, rows: Batch) -> Iterator[np.ndarray]:
        if not self._integrates:
            yield from super().pointwise(fitted, draws, rows)
            return
        model = self.model
        for _, part in self.parts(draws, rows):
            x, extended = as_arrays(part["x"]), self._extended(draws, part["x"])
            moves, variances = unseen.moves_and_variances(model, draws, extended, x)
            at = partial(self._moved, extended, part)
            if variances.any():
                terms = model.main[0].by_term(unstacked(model.stacks, extended), x)
                predictor = np.sum([*terms.values()], 0)
                yield unseen.averaged(model, at, part, predictor, moves, variances)
            else:
                yield at(moves)

    def _extended(self, draws: Values, inputs: Nest, of: Sequence[LinearPredictor] = ()) -> Values:
        """The draws, with effects for any new groups, times and places in these rows."""
        x, extended = as_arrays(inputs), dict(draws)
        terms = [(each, term) for each in of or self.model.predictors for term in each.effects]
        # Groups come first, so that a smooth does not change which random numbers they take.
        first = sum(len(each.effects) for each in self.model.predictors) if of else 0
        for place, (each, term) in enumerate(sorted(terms, key=lambda k: k[1].is_shared), first):
            effects, stream = each.effects[term], place if self.groups == "new" else None
            extended[effects.name] = term.draws_at(effects, draws, each.own(term, x), stream)
        return extended

    def left_out(self, fitted: Fitted, draws: Values, rows: Batch) -> Iterator[np.ndarray]:
        model = self.model
        if not self._integrates:
            yield from super().left_out(fitted, draws, rows)
            return
        own_effects = leaving_out.OwnEffects(model)
        for start, part in self.parts(draws, rows):
            at = partial(self._moved, draws, part)
            moves, variances = own_effects.at(draws, slice(start, start + length(part)))
            is_plain = not variances.any()
            yield at(moves) if is_plain else leaving_out.integrated(model, at, moves, variances)

    def components(self, fitted: Fitted, draws: Values, inputs: Nest) -> Values:
        x, extended = as_arrays(inputs), unstacked(self.model.stacks, self._extended(draws, inputs))
        return {
            k: v for each in self.model.predictors for k, v in each.by_term(extended, x).items()
        }

    def times(self) -> pd.Series | None:
        terms = self.model.main[0].design.terms
        return next((each.clock.times for each in terms if isinstance(each, TimeTerm)), None)

    def example(self) -> tuple[pd.DataFrame, list[Any]]:
        designs = self.model.encoder.designs.values()
        names = dict.fromkeys(name for design in designs for name in design.predictors)
        return self.model.encoder.training.frame, list(names)
