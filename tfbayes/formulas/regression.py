"""`regression`: a `Model` from a formula and a table, with the `Problem` that it holds."""

import re
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
from formulaic.utils.context import capture_context

from tfbayes import options
from tfbayes.annotations import Nest, Stored, Values
from tfbayes.data import picking
from tfbayes.data.rows.nests import as_arrays
from tfbayes.data.rows.streams import Stream, is_dataset, stream_of
from tfbayes.diagnostics import remedies
from tfbayes.errors import ModelError
from tfbayes.formulas import pilot, tables
from tfbayes.formulas.dataset import open_table
from tfbayes.formulas.laplace.modes import modes_of_scales
from tfbayes.formulas.model import FormulaModel
from tfbayes.formulas.parameters.component import Estimates
from tfbayes.formulas.specification import Specification, as_table
from tfbayes.likelihoods.families import FAMILIES, LOG_CONCAVE
from tfbayes.likelihoods.observations import Observations
from tfbayes.models.model import Model, row_facts
from tfbayes.models.problem import Parameters, Problem, describe, model_problem
from tfbayes.models.target import hold, problem_of
from tfbayes.prediction.forecast import DrawsForecast
from tfbayes.prediction.predictor import Fitted, Groups, Predictor
from tfbayes.runtime.replicas import Replicas

_PRIORS_SHOWN = 40


def regression(
    formula: Any,
    data: Any,
    *,
    family: str = "gaussian",
    priors: Any = None,
    trials: Any = None,
    censored: Any = None,
    row_weights: Any = None,
    missing: str = "refuse",
) -> Model:
    """A regression in lme4's notation, in float64. Printing it shows its priors.

    A formula is code, like the rest of your script. Never pass one that came from a file or
    from another person's input.

    Args:
        formula: Such as "y ~ x * g + s(t) + offset(log(n)) + (1 + x | subject)". In a list, the
            later ones predict the family's own parameters, as in "noise_scale ~ x".
        data: A pandas, polars or Arrow table, a dict of columns, or a dataset of such dicts, which
            is streamed if large. Columns that are not used do not matter.
        family: "gaussian", "student", "lognormal", "gamma", "weibull", "beta", "bernoulli",
            "binomial", "poisson", "negative_binomial", "zero_inflated_poisson", "ordinal" or
            "categorical".
        priors: TFP distributions by the names of parameters, or of single coefficients, as in
            "coefficients[x]". The defaults are weak, and scale with the data.
        trials: For "binomial": a column's name, a number, or one number a row.
        censored: A column's name or an array, as for `Model`.
        row_weights: A column's name or an array, as for `Model`.
        missing: "drop" leaves out the rows that have a missing value, and says how many.
    """
    formulas = [formula] if isinstance(formula, str) else formula
    is_list = isinstance(formulas, list | tuple)
    if not (is_list and formulas and all(isinstance(each, str) for each in formulas)):
        wanted = 'text, such as "y ~ x", or a list of such'
        raise ModelError(f"formula must be {wanted}, not {formula!r}.")
    names = [name for name, each in FAMILIES.items() if each.suits_formulas]
    needs_trials = FAMILIES[options.choice("family", family, names)].needs == "trials"
    if needs_trials != (trials is not None):
        raise ModelError('trials and family="binomial" go together. Pass both, or neither.')
    drops = options.choice("missing", missing, ("refuse", "drop")) == "drop"
    # Only the variables that are named, so that the caller's others can be freed.
    scope, words = capture_context(1) or {}, re.findall(r"\w+", " ".join(formulas))
    named = {word: scope[word] for word in words if word in scope}
    extra = _extra_columns(trials, censored, row_weights)
    return Regression(Specification([*formulas], family, priors, extra, drops, named), data)


def _extra_columns(trials: Any, censored: Any, row_weights: Any) -> dict[str, Any]:
    given = {"trials": trials, "censored": censored, "row_weights": row_weights}
    return {name: value for name, value in given.items() if value is not None}


class Regression(Model):
    """The `Model` that `regression` returns."""

    def __init__(self, spec: Specification, data: Any) -> None:
        spec, data = spec.for_data(data)

        def build(replicas: Replicas) -> Problem:
            model = FormulaModel(spec, open_table(spec, data, replicas))
            for key, design in model.encoder.designs.items():
                design.warn_if_collinear(model.rows.sample["x"][f"{key}fixed"].numpy())
            return _problem(model, is_dataset(data))

        self._spec = spec
        hold(self, build, data)

    def with_data(  # type: ignore[override]
        self, data: Any, *, trials: Any = None, censored: Any = None, row_weights: Any = None
    ) -> Self:
        """The same formulas on another table, with its own levels and default priors.

        Options that named a column, or were one number, are kept. Arrays are not.
        """
        spec = self._spec.without_rows()
        extra = spec.extra_columns | _extra_columns(trials, censored, row_weights)
        if spec.family.needs == "trials" and "trials" not in extra:
            raise ModelError("The model's trials were an array. Pass trials for the new table.")
        return type(self)(spec._replace(extra_columns=extra), data)

    def __repr__(self) -> str:
        problem = problem_of(self)
        described = (each.describe().items() for each in problem.structure.components)
        priors = [f"  {name} ~ {text}" for each in described for name, text in each]
        if (hidden := len(priors) - _PRIORS_SHOWN) > 0:
            priors[_PRIORS_SHOWN // 2 : -_PRIORS_SHOWN // 2] = [f"  ... and {hidden:,} more"]
        if any(each.fixed and each.fixed.is_mixed for each in problem.structure.predictors):
            priors.append(
                "  Default priors of coefficients are independent on the orthogonalised design."
            )
        formulas, family = "; ".join(self._spec.formulas), self._spec.family_name
        facts = [f"  {each}" for each in (*row_facts(problem), *tables.facts(problem.structure))]
        title = f"Regression({formulas}: {family}, {problem.num_rows:,} rows)"
        return "\n".join([title, *facts, *priors])


def _problem(
    model: FormulaModel, is_of_dataset: bool, fits: list[Estimates] | None = None
) -> Problem[FormulaModel]:
    """Build the problem. The pilot `fits` of a file take the place of new ones."""
    estimates, *rivals = fits or pilot.fit(model)
    layout, encoder = model.layout(estimates), model.encoder
    observations = Observations(encoder, model.given, model.rows, model.likelihood())

    def restore(learned: Stored) -> Problem[FormulaModel]:
        again = FormulaModel(model.spec, model.given, learned)
        return _problem(again, is_of_dataset, [learned["pilot"], *learned.get("rivals", ())])

    has_effects = any(each.effects for each in model.predictors)
    encodings, priors = encoder.training.encodings, model.priors.defaults
    learned = {"encodings": encodings, "priors": priors, "pilot": estimates}
    return model_problem(
        Parameters(layout, np.zeros(layout.size), model.log_prior, model.sample_prior),
        RegressionPredictor(observations, model, is_of_dataset),
        kind="regression with effects" if has_effects else "model",
        structure=model,
        description=describe("Regression", layout),
        learned=learned | ({"rivals": rivals} if rivals else {}),
        restore=restore,
        seeks_modes=bool(model.spec.priors) or model.spec.family_name not in LOG_CONCAVE,
        own_modes=modes_of_scales if rivals else None,
        check_priors=model.check_priors,
        remedies=remedies.REGRESSION,
    )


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
        name = self.model.spec.extra_columns.get("censored")
        if isinstance(name, str) and name in picking.column_names(x):
            return picking.column(x, name).to_numpy()
        return super().censoring(x, y)

    def log_prior_of_effects(self, values: Values) -> Nest:
        effects = [k for each in self.model.predictors for k in each.effects.values()]
        return sum(each.log_prior(values) for each in effects) if effects else None

    @property
    def factors(self) -> list[Any]:
        return [k for each in self.model.spec.parsed() for g in each.groups for k in g.factor]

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
