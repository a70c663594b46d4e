"""A regression as a `Problem`, and its `Predictor`."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from tfbayes.annotations import Nest, Stored, Values
from tfbayes.data.rows.nests import as_arrays
from tfbayes.data.rows.streams import Stream, stream_of
from tfbayes.diagnostics import remedies
from tfbayes.errors import ModelError
from tfbayes.formulas import pilot
from tfbayes.formulas.model import FormulaModel
from tfbayes.formulas.parameters.component import Estimates
from tfbayes.likelihoods.likelihood import Likelihood
from tfbayes.likelihoods.observations import Observations
from tfbayes.models.problem import Parameters, Problem, describe, model_problem
from tfbayes.prediction.forecast import DrawsForecast
from tfbayes.prediction.predictor import Fitted, Groups, Predictor


def regression_problem(
    model: FormulaModel, is_of_dataset: bool, estimates: Estimates | None = None
) -> Problem[FormulaModel]:
    """`estimates` are those of a file's pilot fit, to use in place of a new one."""
    estimates = estimates or pilot.fit(model)
    layout, encoder = model.layout(estimates), model.encoder
    likelihood = Likelihood(model.distribution, (), (), encoder.targets, model.cache)
    observations = Observations(encoder, model.given, model.rows, likelihood)

    def restore(learned: Stored) -> Problem[FormulaModel]:
        again = FormulaModel(model.spec, model.given, learned)
        return regression_problem(again, is_of_dataset, learned["pilot"])

    has_effects = any(each.effects for each in model.predictors)
    return model_problem(
        Parameters(layout, np.zeros(layout.size), model.log_prior, model.sample_prior),
        RegressionPredictor(observations, model, is_of_dataset),
        kind="regression with effects" if has_effects else "model",
        structure=model,
        description=describe("Regression", layout),
        learned={
            "encodings": encoder.training.encodings,
            "priors": model.priors.defaults,
            "pilot": estimates,
        },
        restore=restore,
        remedies=remedies.REGRESSION,
    )


@dataclass(frozen=True, eq=False)
class RegressionPredictor(Predictor):
    """It knows the population of the groups, and so can predict for new ones."""

    model: FormulaModel
    is_of_dataset: bool
    groups: Groups = "seen"

    def for_groups(self, groups: Groups) -> Self:
        return replace(self, groups=groups)

    def read(self, x: Any) -> Nest:
        if x is None and self.is_of_dataset:
            raise ModelError(
                "x is None, but the model does not keep its dataset's rows as they came. Pass the "
                "dataset."
            )
        encoder = self.model.encoder
        return encoder.inputs(encoder.training.frame if x is None else x, self.groups)

    def stream(self, dataset: Any) -> Stream:
        return stream_of(dataset, 1, None, 1)

    def mixture(
        self, fitted: Fitted, draws: Values, weights: np.ndarray | None, inputs: Nest
    ) -> DrawsForecast:
        x, extended = as_arrays(inputs), dict(draws)
        terms = [(each, term) for each in self.model.predictors for term in each.effects]
        # Groups come first, so that a smooth does not change which random numbers they take.
        for place, (each, term) in enumerate(sorted(terms, key=lambda pair: pair[1].is_shared)):
            effects, stream = each.effects[term], place if self.groups == "new" else None
            extended[effects.name] = term.draws_at(effects, draws, each.own(term, x), stream)
        return super().mixture(fitted, extended, weights, inputs)

    def example(self) -> tuple[pd.DataFrame, list[Any]]:
        designs = self.model.encoder.designs.values()
        names = dict.fromkeys(name for design in designs for name in design.predictors)
        return self.model.encoder.training.frame, list(names)
