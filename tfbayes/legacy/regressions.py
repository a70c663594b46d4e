"""The default priors of regressions in formats 1 to 3, whose files do not hold their numbers."""

from dataclasses import replace

import numpy as np
import scipy.special
import tensorflow as tf

from tfbayes.annotations import Stored
from tfbayes.data.rows.nests import as_arrays
from tfbayes.formulas.linear import LinearModel
from tfbayes.formulas.linear_predictor import LinearPredictor
from tfbayes.formulas.model import FormulaModel
from tfbayes.legacy import pilot
from tfbayes.models.problem import Problem


def linear_problem(problem: Problem[LinearModel]) -> Problem:
    model, data = problem.structure, problem.data

    def centre_and_scale(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        centre, size = values.mean(axis=0) * model.has_intercept, np.abs(values).max(axis=0)
        scale = np.sqrt(np.mean((values - centre) ** 2, axis=0))
        return centre, np.where(scale > 1e-12 * size, scale, np.where(size > 0, size, 1.0))

    (x_mean, x_scale), (y_mean, y_scale) = (centre_and_scale(data[k].numpy()) for k in "xy")
    y_scale, given = np.maximum(y_scale, model.noise_scale or 0.0), model.prior_scale
    height, centre = 0.0 if given else y_mean, x_mean * (not given)
    sds = np.full(len(x_scale) + 1, given) if given else 10.0 * y_scale / np.r_[1, x_scale]
    own = slice(int(not model.has_intercept), None)
    numbers = {"means": np.r_[height, 0 * centre][own], "sds": sds[own], "centre": centre}
    hashed = [tf.constant(k, tf.float64) for k in (height, centre, sds[0], sds[1:], y_scale)]
    old = model.on(problem.observed.given, numbers | {"y_scale": y_scale})
    return replace(old, fingerprint=[*hashed, data["x"], data["y"]])


def formula_problem(problem: Problem[FormulaModel]) -> Problem:
    model = problem.structure
    assert problem.restore
    starts = _starts(model)
    priors: Stored = {}
    for each in model.predictors:
        priors |= _priors_of(each, model, *starts[each.role.prefix])
    for name, typical in starts["typical"].items():
        priors[name] = {
            "noise_scale": _prior("Exponential", rate=1 / typical),
            "shape": _prior("LogNormal", loc=np.log(abs(typical)), scale=2.0),
            "df": _prior("Gamma", concentration=2.0, rate=0.1),
            "zero_probability": _prior("Beta", concentration1=1.0, concentration0=1.0),
            "cutpoints": _prior("Normal", loc=0.0, scale=5.0),
        }[name]
    estimates = pilot.fit(FormulaModel(model.spec, model.given, {"priors": priors}), starts)
    return problem.restore({"priors": priors, "pilot": estimates})


def _prior(kind: str, **numbers: Stored) -> Stored:
    return {"kind": kind, "numbers": {key: np.asarray(value) for key, value in numbers.items()}}


def _starts(model: FormulaModel) -> Stored:
    """By its prefix, each predictor's level and unit. And the "typical" auxiliary parameters."""
    name, (y, weights) = model.spec.family_name, model.response

    def moments(values: np.ndarray) -> tuple[float, float]:
        mean = np.average(values, weights=weights)
        sd = np.sqrt(np.average(np.square(values - mean), weights=weights))
        return mean, sd if sd > 1e-12 * abs(mean) else abs(mean) or 1.0

    mean, sd = moments(np.log(y) if name in ("lognormal", "weibull") else y)
    shape = {"gamma": (mean / sd) ** 2, "weibull": 1.28 / sd, "beta": mean * (1 - mean) / sd**2 - 1}
    typical = {"noise_scale": sd, "df": 10.0, "shape": np.clip(shape.get(name, 2.0), 0.1, 1e6)}
    typical = {k: np.float64(typical.get(k, 0.2)) for k in model.auxiliary}
    starts: Stored = {f"{k}_": (pilot.link(k, value), 0.5) for k, value in typical.items()}
    if name in ("ordinal", "categorical"):
        counts = np.bincount(y.astype(int), weights, len(model.encoder.classes or ())) + 0.5
        odds = np.log(counts[1:] / counts[0])
        starts |= {each.role.prefix: (k, 1.0) for each, k in zip(model.main, odds, strict=False)}
        if name == "ordinal":
            starts[""] = 0.0, 1.0
            typical["cutpoints"] = scipy.special.logit(np.cumsum(counts)[:-1] / counts.sum())
    elif name in ("beta", "bernoulli", "binomial"):
        starts[""] = scipy.special.logit(np.clip(mean, 1e-3, 1 - 1e-3)), 1.0
    elif name in ("gaussian", "student", "lognormal"):
        starts[""] = mean, sd
    else:
        starts[""] = np.log(max(moments(y)[0], 0.5 / weights.sum() * (y.min() == 0))), 1.0
    return starts | {"typical": typical}


def _priors_of(
    predictor: LinearPredictor, model: FormulaModel, level: float, unit: float
) -> Stored:
    x, weights = as_arrays(model.rows.sample["x"]), model.encoder.training.weights

    def sizes(columns: np.ndarray, centred: bool) -> np.ndarray:
        square = np.average(columns**2, 0, weights) if columns.size else np.zeros(0)
        variance = weights @ (columns - weights @ columns / weights.sum()) ** 2 / weights.sum()
        return np.sqrt(
            np.where(centred & (variance > 1e-20 * square), variance, square + (square == 0))
        )

    level -= np.average(predictor.offset(x) + 0 * weights, weights=weights)
    is_of_y = (
        model.spec.family_name in ("gaussian", "student", "lognormal") and not predictor.role.key
    )
    width = (10.0 if is_of_y else 5.0) * (
        unit if predictor.design.has_intercept else np.hypot(unit, level)
    )
    sds = width / sizes(predictor.fixed_matrix(x), False)
    means = level * predictor.has_intercept * (np.arange(len(sds)) == 0)
    priors = {f"{predictor.role.prefix}coefficients": _prior("Normal", loc=means, scale=sds)}
    for term, effects in predictor.effects.items():
        if term.is_shared:
            priors[effects.scale.name] = _prior("HalfStudentT", df=3.0, loc=0.0, scale=10 * unit)
            continue
        columns = predictor.own(term, x).get("terms", np.ones((len(weights), 1)))
        spread = sizes(columns, True)
        reach = np.where(np.ptp(columns, 0) == 0, np.linalg.norm(sizes(columns, False) / spread), 1)
        priors[effects.scale.name] = _prior("HalfNormal", scale=2.5 * unit * reach / spread)
        numbers = {"dimension": len(spread), "concentration": np.asarray(2.0)}
        priors[f"{effects.name}_correlation"] = {"kind": "LKJ", "numbers": numbers}
    return priors
