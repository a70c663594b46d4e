"""`regression`: a `Model` from a formula and a table, with the `Problem` that it holds."""

import copy
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Self

import numpy as np
import tensorflow as tf
from formulaic.utils.context import capture_context

from tfbayes import options
from tfbayes.annotations import Stored
from tfbayes.data.rows.streams import is_dataset
from tfbayes.diagnostics import remedies
from tfbayes.errors import ModelError
from tfbayes.formulas import pilot, tables, working_scale
from tfbayes.formulas.dataset import open_table
from tfbayes.formulas.imputation.model import ImputingModel
from tfbayes.formulas.imputation.predictor import ImputingPredictor
from tfbayes.formulas.kinds import formula_model
from tfbayes.formulas.laplace.modes import modes_of_scales
from tfbayes.formulas.latent.refining import refined_pilot
from tfbayes.formulas.model import HORSESHOE, FormulaModel
from tfbayes.formulas.nonlinear import search
from tfbayes.formulas.nonlinear.model import NonlinearModel
from tfbayes.formulas.parameters.component import Estimates
from tfbayes.formulas.predictor import RegressionPredictor
from tfbayes.formulas.specification import Specification
from tfbayes.likelihoods.families import FAMILIES, LOG_CONCAVE, look_up
from tfbayes.likelihoods.families.custom import Family
from tfbayes.likelihoods.families.links import links_of
from tfbayes.likelihoods.observations import Observations
from tfbayes.models.model import Model, row_facts
from tfbayes.models.problem import Kind, Parameters, Problem, describe, model_problem
from tfbayes.models.target import hold, problem_of
from tfbayes.runtime.compiled.program import ProgramCache
from tfbayes.runtime.replicas import Replicas

_PRIORS_SHOWN = 40


def regression(
    formula: Any,
    data: Any,
    *,
    family: str | Family = "gaussian",
    link: str | None = None,
    quantile: float = 0.5,
    nonlinear: bool = False,
    priors: Any = None,
    trials: Any = None,
    known_sd: Any = None,
    censored: Any = None,
    upper: str | None = None,
    entry: str | None = None,
    row_weights: Any = None,
    missing: str = "refuse",
    covariances: Any = None,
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
            "binomial", "beta_binomial", "poisson", "negative_binomial", "ordinal", "categorical",
            "zero_inflated_poisson", "zero_inflated_negative_binomial", "zero_one_inflated_beta",
            "hurdle_poisson", "hurdle_negative_binomial", "hurdle_gamma", "hurdle_lognormal",
            "quantile", "cox", or a `Family` of your own.
        link: "identity", "log", "logit", "probit" or "cloglog", in place of the family's own.
        quantile: The one that family="quantile" predicts. It then stands for the mean of `y`.
        nonlinear: Whether the first formula is an expression, whose names the later ones predict:
            `["y ~ top * exp(-rate * x)", "top ~ 1 + (1 | g)", "rate ~ 1"]`. Each of their
            intercepts, such as "top_intercept", then needs a prior.
        priors: TFP distributions by the names of parameters, or of single coefficients, as in
            "coefficients[x]". The defaults are weak, and scale with the data. A number fixes a
            scale, or a parameter of the family. "coefficients" may have a `horseshoe`.
        trials: For "binomial" and "beta_binomial": a column's name, a number, or one number a row.
        known_sd: Each row's known noise, in place of `noise_scale`, such as the standard errors in
            a meta-analysis. It is given as `trials` are.
        censored: A column's name or an array, as for `Model`.
        upper: A column's name. Where it exceeds `y`, the truth lies above `y` and up to it, which
            may be infinite. Elsewhere it equals `y`.
        entry: A column's name. A row is in the table only because its truth lies above this, as a
            patient is who survived until joining a study.
        row_weights: A column's name or an array, as for `Model`.
        missing: "drop" leaves out the rows that have a missing value, and says how many. "impute"
            models the gaps in predictors, jointly with the response.
        covariances: By a group's column, the known covariance of its levels, such as a phylogeny's,
            as a square DataFrame with their labels.
    """
    formulas = [formula] if isinstance(formula, str) else formula
    is_list = isinstance(formulas, list | tuple)
    if not (is_list and formulas and all(isinstance(each, str) for each in formulas)):
        wanted = 'text, such as "y ~ x", or a list of such'
        raise ModelError(f"formula must be {wanted}, not {formula!r}.")
    extra = _extra_columns(
        trials=trials, known_sd=known_sd, censored=censored, row_weights=row_weights
    )
    for name, column in _extra_columns(upper=upper, entry=entry).items():
        if not isinstance(column, str):
            raise ModelError(f"{name} must be the name of a column. Put its values in the table.")
        extra[name] = column
    _check_family(family, link, extra)
    if options.probability("quantile", quantile) != 0.5 and family != "quantile":
        raise ModelError('quantile belongs to family="quantile". Pass that too, or leave it out.')
    options.choice("missing", missing, ("refuse", "drop", "impute"))
    if options.flag("nonlinear", nonlinear) and (missing == "impute" or family == "categorical"):
        other = 'missing="impute"' if missing == "impute" else 'family="categorical"'
        raise ModelError(f"nonlinear=True cannot go with {other}. Write a Model instead.")
    # Only the variables that are named, so that the caller's others can be freed.
    scope, words = capture_context(1) or {}, re.findall(r"\w+", " ".join(formulas))
    named = {word: scope[word] for word in words if word in scope}
    if not isinstance(covariances, Mapping | None):
        raise ModelError('covariances must be a dict by group, as in {"species": frame}.')
    spec = Specification(
        [*formulas],
        family,
        priors,
        extra,
        missing,
        named,
        covariances=copy.deepcopy(dict(covariances or {})),
        link=link,
        quantile=float(quantile),
        nonlinear=bool(nonlinear),
    )
    return Regression(spec, data)


def _check_family(name: Any, link: Any, extra: dict[str, Any]) -> None:
    if not isinstance(name, Family):
        options.choice("family", name, [k for k, each in FAMILIES.items() if each.suits_formulas])
    family = look_up(name)
    if link is not None:
        options.choice(f"With family={name!r}, link", link, links_of(family))
    if name == "quantile" and extra.keys() - {"row_weights"}:
        given = " or ".join(extra.keys() - {"row_weights"})
        raise ModelError(
            f'family="quantile" takes no {given}. Choose a family that models all of y.'
        )
    if family.classes and extra.keys() & {"upper", "entry"}:
        raise ModelError(f"upper and entry are for numbers, and family={name!r} has classes.")
    if "known_sd" in extra and name not in ("gaussian", "student"):
        raise ModelError(
            'known_sd is for family="gaussian" or "student". Take the logs of ratios first.'
        )
    if (family.needs == "trials") != ("trials" in extra):
        raise ModelError(
            'trials and family="binomial" or "beta_binomial" go together. Pass both, or neither.'
        )


def _extra_columns(**given: Any) -> dict[str, Any]:
    return {name: value for name, value in given.items() if value is not None}


class Regression(Model):
    """The `Model` that `regression` returns."""

    def __init__(self, spec: Specification, data: Any) -> None:
        spec, data = spec.for_data(data)

        def build(replicas: Replicas) -> Problem:
            model = formula_model(spec, open_table(spec, data, replicas))
            for key, design in model.encoder.designs.items():
                design.warn_if_collinear(model.rows.sample["x"][f"{key}fixed"].numpy())
            return _problem(model, is_dataset(data))

        self._spec = spec
        hold(self, build, data)

    def with_data(  # type: ignore[override]
        self,
        data: Any,
        *,
        trials: Any = None,
        known_sd: Any = None,
        censored: Any = None,
        row_weights: Any = None,
    ) -> Self:
        """The same formulas on another table, with its own levels and default priors.

        Options that named a column, or were one number, are kept. Arrays are not.
        """
        spec = self._spec.without_rows()
        extra = spec.extra_columns | _extra_columns(
            trials=trials, known_sd=known_sd, censored=censored, row_weights=row_weights
        )
        for name in ("trials", "known_sd"):
            if name in self._spec.extra_columns and name not in extra:
                raise ModelError(
                    f"The model's {name} were an array. Pass {name} for the new table."
                )
        _check_family(spec.family_name, spec.link, extra)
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
        formulas, family = "; ".join(self._spec.formulas), str(self._spec.family_name)
        family += f", {self._spec.link} link" if self._spec.link else ""
        family += f" {self._spec.quantile:g}" if self._spec.family_name == "quantile" else ""
        facts = [f"  {each}" for each in (*row_facts(problem), *tables.facts(problem.structure))]
        title = f"Regression({formulas}: {family}, {problem.num_rows:,} rows)"
        return "\n".join([title, *facts, *priors])


def _problem(
    model: FormulaModel, is_of_dataset: bool, fits: list[Estimates] | None = None
) -> Problem[FormulaModel]:
    """Build the problem. The pilot `fits` of a file take the place of new ones."""
    if model.family.needs == "scale" and working_scale.KEY not in model.priors.defaults:
        pilot.learn_working_scale(model)
    if isinstance(model, NonlinearModel) and not fits:
        model, fits = search.fit(model)
    estimates, *rivals = fits or pilot.fit(model)
    layout, encoder = model.layout(estimates), model.encoder
    observations = Observations(encoder, model.given, model.rows, model.likelihood())

    def restore(learned: Stored) -> Problem[FormulaModel]:
        again = formula_model(model.spec, model.given, learned)
        return _problem(again, is_of_dataset, [learned["pilot"], *learned.get("rivals", ())])

    def refine(problem: Problem[FormulaModel]) -> Problem[FormulaModel]:
        found = _problem(model, is_of_dataset, [refined_pilot(problem)])
        return replace(found, refine=None, cache=ProgramCache())

    is_rough = any(each.name not in estimates for each in model.processes)
    encodings, priors = encoder.training.encodings, model.priors.defaults
    learned = {"encodings": encodings, "priors": priors, "pilot": estimates}
    start, kind = np.zeros(layout.size), _kind(model)
    priors_of = model.log_prior, model.sample_prior
    parameters = Parameters(layout, start, *priors_of, may_swap=not model.spec.nonlinear)
    if model.feature and rivals:
        others = (model.layout(each).constrain(tf.constant(start)) for each in rivals)
        parameters = replace(parameters, guesses=[layout.unconstrain(k).numpy() for k in others])
    predictor: type = ImputingPredictor if isinstance(model, ImputingModel) else RegressionPredictor
    return model_problem(
        parameters,
        predictor(observations, model, is_of_dataset),
        kind=kind,
        structure=model,
        description=describe("Regression", layout),
        learned=learned | ({"rivals": rivals} if rivals else {}),
        restore=restore,
        refine=refine if is_rough else None,
        seeks_modes=_may_have_modes(model, bool(rivals)),
        own_modes=modes_of_scales if rivals and not model.feature else None,
        check_priors=model.check_priors,
        remedies=remedies.REGRESSION,
    )


def _kind(model: FormulaModel) -> Kind:
    if model.feature:
        return "shrunk regression" if model.feature == HORSESHOE else "model"
    return "regression with effects" if any(k.effects for k in model.predictors) else "model"


def _may_have_modes(model: FormulaModel, has_rivals: bool) -> bool:
    """Whether to search for them. A horseshoe has one for every few columns, which chains visit."""
    if model.feature == HORSESHOE:
        return False
    is_concave = model.spec.family_name in LOG_CONCAVE and not model.spec.link
    if isinstance(model, ImputingModel):
        is_concave &= not has_rivals and all(k.degree in (0, 1) for k in model.encoder.gappy)
    return not is_concave or bool(model.spec.priors) or model.spec.nonlinear
