"""The pilot fit of a curve: a search with the effects at 0, and then backfitting from its ends."""

from dataclasses import replace

import numpy as np
import tensorflow as tf

from tfbayes.annotations import Nest, Values
from tfbayes.data.rows.nests import Batch, as_arrays, length, take
from tfbayes.diagnostics import remedies
from tfbayes.errors import ModelError
from tfbayes.formulas import pilot
from tfbayes.formulas.nonlinear.model import KEY, NonlinearModel
from tfbayes.formulas.parameters.component import Estimates, Positive
from tfbayes.inference.core.evaluation import Evaluator
from tfbayes.inference.core.modes.search import local_peaks, separate_summits
from tfbayes.likelihoods.observations import Observations
from tfbayes.models.problem import Parameters, Problem, model_problem
from tfbayes.ops import random
from tfbayes.prediction.predictor import Predictor
from tfbayes.runtime.compiled.program import ProgramCache, to_numpy

_CLIMBERS, _STEPS, _MOST_ROWS, _MOST_SUMMITS = 24, 150, 1000, 4
# Draws of the prior, times rows, from which the climbers' starts are chosen; and the most draws.
_SCREENED_NUMBERS, _MOST_SCREENED, _SHORTLIST = 2**23, 2**13, 256
# A wider first Gaussian would smooth a narrow optimum away.
_FIRST_LOG_SD = -6.0


def fit(model: NonlinearModel) -> tuple[NonlinearModel, list[Estimates]]:
    """The model with default priors that suit the data, and its fits from the heaviest down."""
    summits = _summits(model)
    if KEY not in model.priors.defaults:
        learned = {"encodings": model.encoder.training.encodings}
        learned["priors"] = {KEY: _sizes(model, summits[0])}
        model = NonlinearModel(model.spec, model.given, learned)
    return model, pilot.fit_from(model, summits)


def _summits(model: NonlinearModel) -> list[Values]:
    problem, effects = _without_effects(model)
    rows, rng = model.rows.sample, np.random.default_rng(0)
    places = np.sort(rng.permutation(length(rows))[:_MOST_ROWS])
    data = problem.observed.standing_for_all(take(rows, places))
    run = Evaluator(problem, data, None, True)
    starts = _promising(run, min(_SCREENED_NUMBERS // len(places), _MOST_SCREENED))
    found = separate_summits(run, starts, _STEPS, _FIRST_LOG_SD).centres[:_MOST_SUMMITS]
    if not len(found):
        raise ModelError(
            f"No values were found at which the curve {model.design.curve.text} and its slopes "
            "are finite at every row. Look for a division by 0, or a log or power of a negative "
            "number, and give priors that keep to plausible values."
        )
    return [to_numpy(problem.layout.constrain(tf.constant(each))) | effects for each in found]


@np.errstate(all="ignore")
def _promising(run: Evaluator, count: int) -> np.ndarray:
    """The start, the best of `count` draws of the prior in different places, and some others."""
    points = run.layout.unconstrain(run.problem.sample_prior(count, tf.constant([0, 0]))).numpy()
    points[::4] *= 0.1  # A vague prior's own draws overflow.
    values = run.evaluate(points)
    points, values = points[np.isfinite(values)], values[np.isfinite(values)]
    best = np.argsort(-values)[:_SHORTLIST]
    peaks = best[local_peaks(points[best], values[best])][: 2 * _CLIMBERS // 3]
    return np.vstack([run.problem.start, points[peaks], points[: _CLIMBERS // 3]])


def _without_effects(model: NonlinearModel) -> tuple[Problem, Values]:
    """The problem of the other parameters, in the units of their priors, and the effects' zeros."""
    effects = [k for each in model.predictors for k in each.effects.values()]
    left_out = [k for each in effects for k in each.components]
    kept = [each for each in model.components if each not in left_out]
    zeros = {name: np.zeros(shape) for each in effects for name, shape in each.shapes.items()}
    rough = {name: {"value": value, "unit": 1.0} for name, value in model.typical.items()}
    rough |= {each.name: each.guess for each in kept if isinstance(each, Positive) and each.guess}
    fixed = [each.fixed for each in model.predictors if each.fixed]
    for each in fixed:
        rough[each.name] = {"mean": each.rough_prior[0], "root": np.linalg.inv(each.rough_prior[1])}
    layout, whole = model.layout(rough, without=left_out), model.likelihood()

    def log_prior(values: Values, constants: Nest) -> tf.Tensor:
        return sum(each.log_prior(values) for each in kept)

    def starts(count: int, seed: tf.Tensor, constants: Nest) -> Values:
        """Only the curve's intercepts are drawn, or the coefficients of one that has none."""
        values = layout.constrain(tf.zeros((count, layout.size), tf.float64))
        for each, own in zip(model.main, random.split(seed, len(model.main)), strict=True):
            if each.fixed:
                name, drawn = each.fixed.names[0] or each.fixed.name, dict(values)
                values[name] = each.fixed.sample_prior(count, own, drawn)[name]
        return values

    def log_prob(values: Values, rows: Batch) -> tf.Tensor:
        assert whole.closed_form
        return whole.closed_form(values | zeros, rows)

    likelihood = replace(whole, closed_form=log_prob, cache=ProgramCache())
    predictor = Predictor(Observations(model.encoder, model.given, model.rows, likelihood))
    parameters = Parameters(layout, np.zeros(layout.size), log_prior, starts)
    others = {"kind": "model", "structure": model, "remedies": remedies.REGRESSION}
    return model_problem(parameters, predictor, description="", **others), zeros


def _sizes(model: NonlinearModel, values: Values) -> dict[str, np.ndarray]:
    """Each parameter's mean, and the change in it that makes a large one in the curve."""
    x, weights = as_arrays(model.rows.sample["x"]), model.encoder.training.weights
    parameters = [each(values, x) for each in model.main]
    with tf.GradientTape() as tape:
        tape.watch(parameters)
        curve = model.design.value(parameters, x)
    slopes = tape.gradient(curve, parameters, unconnected_gradients="zero")
    large, found = model.family.level(model.response)[1], {}
    for name, each, own, slope in zip(
        model.design.curve.names, model.main, parameters, slopes, strict=True
    ):
        level, squares = (np.average(k, weights=weights) for k in (own, np.square(slope)))
        # A parameter that hardly moves the curve here has only its prior to go by.
        widest = 2 * max(each.role.unit, abs(level))
        found[name] = np.array([level, np.fmin(large / np.sqrt(squares + 1e-300), widest)])
    return found
