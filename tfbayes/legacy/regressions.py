"""The default priors and the pilot fit of regressions in formats 1 to 3, whose files lack them."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import scipy.special
import tensorflow as tf

from tfbayes.annotations import Nest, Stored
from tfbayes.data.rows.nests import as_arrays, batch_of, take
from tfbayes.formulas.linear import LinearModel
from tfbayes.formulas.linear_predictor import LinearPredictor
from tfbayes.formulas.model import FormulaModel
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
    estimates = _pilot_fit(FormulaModel(model.spec, model.given, {"priors": priors}), starts)
    old = problem.restore({"priors": priors, "pilot": estimates})
    if (order := model.given.hash_order) is None:
        return old
    return replace(old, fingerprint=old.data | take(batch_of(old.data), order))


def _prior(kind: str, **numbers: Stored) -> Stored:
    return {"kind": kind, "numbers": {key: np.asarray(value) for key, value in numbers.items()}}


def _starts(model: FormulaModel) -> Stored:
    """Each predictor's level and unit by its prefix, and the "typical" auxiliary parameters."""
    name, (y, weights) = str(model.spec.family_name), model.response

    def moments(values: np.ndarray) -> tuple[float, float]:
        mean = np.average(values, weights=weights)
        sd = np.sqrt(np.average(np.square(values - mean), weights=weights))
        return mean, sd if sd > 1e-12 * abs(mean) else abs(mean) or 1.0

    mean, sd = moments(np.log(y) if name in ("lognormal", "weibull") else y)
    shape = {"gamma": (mean / sd) ** 2, "weibull": 1.28 / sd, "beta": mean * (1 - mean) / sd**2 - 1}
    typical = {"noise_scale": sd, "df": 10.0, "shape": np.clip(shape.get(name, 2.0), 0.1, 1e6)}
    typical = {k: np.float64(typical.get(k, 0.2)) for k in model.auxiliary}
    starts: Stored = {f"{k}_": (_link(k, value), 0.5) for k, value in typical.items()}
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


def _priors_of(predictor: LinearPredictor, model: FormulaModel, level: Nest, unit: Nest) -> Stored:
    x, weights = as_arrays(model.rows.sample["x"]), model.encoder.training.weights

    def sizes(columns: np.ndarray, centred: bool) -> np.ndarray:
        square = np.average(columns**2, 0, weights) if columns.size else np.zeros(0)
        variance = weights @ (columns - weights @ columns / weights.sum()) ** 2 / weights.sum()
        varies = centred & (variance > 1e-20 * square)
        return np.sqrt(np.where(varies, variance, square + (square == 0)))

    level -= np.average(predictor.offset(x) + 0 * weights, weights=weights)
    is_identity = model.spec.family_name in ("gaussian", "student", "lognormal")
    size = unit if predictor.design.has_intercept else np.hypot(unit, level)
    width = (10.0 if is_identity and not predictor.role.key else 5.0) * size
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


def _link(name: str, value: float) -> float:
    return scipy.special.logit(value) if name == "zero_probability" else np.log(value)


def _term(matrix: Nest, width: int, mean: Nest, precision: Nest, effects: Nest = None) -> Nest:
    """Values of shape [level, width], with independent normal priors."""
    count = matrix.shape[1] // width if effects else 1
    own = matrix @ np.tile(np.eye(width), (count, 1))
    numbers = {"mean": mean, "precision": precision * np.ones(width), "floor": 1e-6 / precision}
    value = np.zeros((count, width)) + mean
    return SimpleNamespace(matrix=matrix, own=own, value=value, effects=effects, **numbers)


def _rows(term: Nest, value: np.ndarray) -> np.ndarray:
    return term.matrix @ value.reshape(term.matrix.shape[1], *value.shape[2:])


def _levels(term: Nest, rows: np.ndarray) -> np.ndarray:
    return (term.matrix.T @ rows).reshape(*term.value.shape, *rows.shape[1:])


def _terms_of(predictor: LinearPredictor, x: Nest, unit: float) -> list[Nest]:
    mean, root = predictor.fixed.as_normal(False) if predictor.fixed else (np.zeros(0), np.eye(0))
    terms = [_term(predictor.fixed_matrix(x), len(mean), mean, np.diag(root) ** 2)]
    for each, effects in predictor.effects.items():
        arrays = predictor.own(each, x)
        squares = np.square(arrays.get("terms", np.ones((1, 1)))).mean(0)
        precision = (0.1 if each.is_shared else np.where(squares > 0, squares, 1)) / unit**2
        terms.append(_term(each.matrix(arrays), len(effects.penalty), 0.0, precision, effects))
    return terms


def _pilot_fit(model: FormulaModel, starts: Stored) -> Stored:
    """Backfitting with a fixed number of steps, so that every machine gets the same numbers."""
    rows, typical = model.rows.weighted_sample(), starts["typical"]
    x, ones = as_arrays(rows["x"]), np.ones((len(rows["y"]), 1))
    channels: list[Nest] = []
    for each in (*model.main, *model.auxiliary.values()):
        if isinstance(each, LinearPredictor):
            unit = starts[each.role.prefix][1]
            channels.append((each, unit, each.offset(x), _terms_of(each, x, unit)))
        else:
            constant = _term(ones, 1, _link(each.name, typical[each.name]), 0.25)
            channels.append((each, 1.0, 0.0, [constant]))
    sums = [offset + sum(_rows(k, k.value) for k in own) for *_, offset, own in channels]
    values = np.array(sums)

    def moved(place: int, by: Nest) -> tuple[float, np.ndarray]:
        shifted = values + by * (np.arange(len(values)) == place)[:, None]
        total, slopes = model.slopes(shifted, typical.get("cutpoints", np.zeros(0)), rows)
        return total, slopes[place]

    def working(place: int, unit: float) -> tuple[np.ndarray, np.ndarray]:
        second = (moved(place, -1e-4 * unit)[1] - moved(place, 1e-4 * unit)[1]) / (2e-4 * unit)
        first, second = (np.nan_to_num(k, posinf=0, neginf=0) for k in (moved(place, 0)[1], second))
        return first, np.maximum(second, 0)

    for place, (_, unit, _, terms) in [*enumerate(channels)] * 12:
        (slopes, weights), move = working(place, unit), np.zeros(len(ones))
        for k in terms:
            information = _levels(k, weights[:, None] * k.own)
            k.covariance = np.linalg.inv(information + np.diag(k.precision))
            pull = _levels(k, slopes - weights * move) - k.precision * (k.value - k.mean)
            k.step = np.einsum("jkl,jl->jk", k.covariance, pull)
            move += _rows(k, k.step)
        longest, floor = min(1.0, 3 * unit / (np.sqrt(np.mean(move**2)) + 1e-300)), None
        for share in (0.0, *longest * 0.5 ** np.arange(12), 0.0):
            costs = [np.sum(k.precision * (k.value + share * k.step - k.mean) ** 2) for k in terms]
            objective = moved(place, share * move)[0] - 0.5 * sum(costs)
            if floor is None:
                floor = objective - 1e-6 * (1 + abs(objective))
            elif objective >= floor:
                break
        values[place] += share * move
        for k in terms:
            k.value = k.value + share * k.step
            if k.effects:
                axis = 0 if k.effects.axes else None
                determined = (1 - k.precision * np.einsum("jkk->jk", k.covariance)).sum(axis)
                squares = np.square(k.value).sum(axis) + 1 / k.precision
                k.precision = 1 / np.maximum(squares / (determined + 1), k.floor)

    unit = min(2 / model.encoder.training.weights.sum() ** 0.5, 1.0)
    found = {"cutpoints": {"value": typical.get("cutpoints"), "unit": unit}}
    for place, (each, unit, _, (fixed, *terms)) in enumerate(channels):
        if isinstance(each, LinearPredictor):
            name = each.fixed.name if each.fixed else ""
            found |= _estimates(name, fixed, terms, *working(place, unit))
        else:
            inverse = scipy.special.expit if each.name == "zero_probability" else np.exp
            sd = fixed.covariance.item() ** 0.5
            found[each.name] = {"value": inverse(fixed.value[0, 0]), "unit": min(sd, 1)}
    return found


def _estimates(name: str, fixed: Nest, terms: list, slopes: Nest, weights: Nest) -> Stored:
    left, total = fixed.matrix, np.diag(fixed.precision)
    found: Stored = {}
    for k in sorted(terms, key=lambda k: k.precision[0] * len(k.value)):
        information, slope = (_levels(k, weights[:, None] * each) for each in (k.own, -left))
        pull, scales = _levels(k, slopes + weights * _rows(k, k.value)), k.precision**-0.5
        follows = np.linalg.solve(information + np.diag(k.precision), slope)
        left = left + _rows(k, follows)
        total = total + np.einsum("jkp,k,jkq->pq", follows, k.precision, follows)
        own = {"precision": information, "pull": pull, "slope": slope}
        if not k.effects.axes:  # A smooth.
            values, turn = np.linalg.eigh(information[0])
            turn, scales = turn * np.sign(np.cos(np.arange(len(values))) @ turn), scales[0]
            own = {"pull": (turn.T @ pull[0])[:, None], "slope": (turn.T @ slope[0])[:, None]}
            own |= {"precision": np.maximum(values, 0)[:, None, None], "rotation": turn}
        found[k.effects.name] = own
        found[k.effects.scale.name] = {"value": scales, "unit": min(0.5, len(own["pull"]) ** -0.5)}
    covariance = np.linalg.inv(total + left.T @ (weights[:, None] * left))
    return found | {name: {"mean": fixed.value[0], "covariance": covariance}}
