"""The pilot fit of format 3, whose files hold flat points but not the coordinates that it found.

It takes a fixed number of steps, so that every machine gets the same numbers up to rounding.
"""

from types import SimpleNamespace

import numpy as np
import scipy.special

from tfbayes.annotations import Nest, Stored
from tfbayes.data.rows.nests import as_arrays
from tfbayes.formulas.linear_predictor import LinearPredictor
from tfbayes.formulas.model import FormulaModel


def link(name: str, value: float) -> float:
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
    prior = predictor.fixed.rough_prior() if predictor.fixed else np.zeros((2, 0))
    terms = [_term(predictor.fixed_matrix(x), len(prior[0]), *prior)]
    for each, effects in predictor.effects.items():
        arrays = predictor.own(each, x)
        squares = np.square(arrays.get("terms", np.ones((1, 1)))).mean(0)
        precision = (0.1 if each.is_shared else np.where(squares > 0, squares, 1)) / unit**2
        terms.append(_term(each.matrix(arrays), len(effects.penalty), 0.0, precision, effects))
    return terms


def fit(model: FormulaModel, starts: Stored) -> Stored:
    rows, typical = model.rows.weighted_sample(), starts["typical"]
    x, ones = as_arrays(rows["x"]), np.ones((len(rows["y"]), 1))
    channels: list[Nest] = []
    for each in (*model.main, *model.auxiliary.values()):
        if isinstance(each, LinearPredictor):
            unit = starts[each.role.prefix][1]
            channels.append((each, unit, each.offset(x), _terms_of(each, x, unit)))
        else:
            channels.append(
                (each, 1.0, 0.0, [_term(ones, 1, link(each.name, typical[each.name]), 0.25)])
            )
    values = np.array(
        [offset + sum(_rows(k, k.value) for k in own) for *_, offset, own in channels]
    )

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
            k.covariance = np.linalg.inv(
                _levels(k, weights[:, None] * k.own) + np.diag(k.precision)
            )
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
            found |= _estimates(
                each.fixed.name if each.fixed else "", fixed, terms, *working(place, unit)
            )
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
