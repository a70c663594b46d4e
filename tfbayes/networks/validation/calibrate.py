"""Tuning a network's result on its validation rows, and adding what they show to its verdict."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TypeVar

import numpy as np
import scipy.special
import tensorflow as tf
from scipy.optimize import minimize_scalar

from tfbayes.annotations import Nest
from tfbayes.assessment import scores
from tfbayes.data.rows.nests import length, some_rows, take
from tfbayes.diagnostics.verdict import extended
from tfbayes.likelihoods.families.normal import GAUSSIAN
from tfbayes.networks import constraints
from tfbayes.networks.heads import NOISE, Head
from tfbayes.networks.network import BayesianNetwork
from tfbayes.networks.predictor import NetworkPredictor
from tfbayes.networks.validation import judge
from tfbayes.prediction.adjusted import Calibration
from tfbayes.prediction.forecast import Moments
from tfbayes.prediction.joined import over_replicas
from tfbayes.results.base import Result, internals
from tfbayes.runtime.replicas import Replicas

TUNING_DRAWS, TUNING_ROWS = 32, 5000
# Bounds on the log scale. Overfitting can leave the noise far off, but not a temperature.
_TEMPERATURES, _NOISE_FACTORS = (-2.0, 3.0), (-3.0, 12.0)
_SCORED_VALUES, _LEAST_SCORED_ROWS, _SCORING_STEPS = 2**20, 500, 16
AnyResult = TypeVar("AnyResult", bound=Result)
Loss = Callable[[float], float]


def calibrated(
    result: AnyResult,
    network: BayesianNetwork,
    spread: Nest = None,
    replicas: Replicas | None = None,
) -> AnyResult:
    """Check and calibrate a result. `spread` is the temperature or noise factor, if tuned."""
    if constraints.constrained(network.weights):
        report, fitted = internals(result)
        broken = constraints.doubts(network.weights, fitted.equal_draws(TUNING_DRAWS))
        report = replace(report, diagnostics=extended(report.diagnostics, broken))
        result = replace(result, _report=report)  # type: ignore[type-var]
    if network.validation is None:
        return result
    (report, fitted), head = internals(result), network.head
    if spread is None:
        spread = _tune_on_draws(network, fitted.equal_draws(TUNING_DRAWS))
    y = network.validation["y"].numpy()
    fitted = fitted._replace(calibration=Calibration(spread, np.zeros(0)))
    forecast = partial(NetworkPredictor.of(network).on_own_scale, fitted)
    moments = over_replicas(network.validation["x"], forecast, replicas or Replicas()).moments()
    if head.is_classifier:
        shares, classes = scores.by_class(moments.mean, y)
        own = shares[np.arange(len(classes)), classes]
        errors, doubts = 1 - own, judge.of_classes(shares, classes)
        facts = {"temperature": spread, "validation_log_prob": np.log(own + 1e-30).mean()}
    else:
        seen, factors = ~np.isnan(y), np.ones(())
        if y[0].size > 1:
            factors = _factors_by_output(y, moments)
            spread = spread * factors.reshape(*head.shape[:-1], -1)
        variance = moments.epistemic + np.square(factors) * moments.aleatoric
        errors = ((y - moments.mean) / np.sqrt(variance))[seen]
        doubts = judge.of_numbers(head, errors, moments.mean[seen], y[seen])
        facts = {"noise_factor": np.exp(np.log(spread).mean())}
    info = report.info | {name: float(value) for name, value in facts.items()}
    if NOISE in info:
        info[NOISE] = info[NOISE] * spread
    calibration = Calibration(spread, np.sort(np.abs(errors)))
    diagnostics = extended(report.diagnostics, doubts)
    report = replace(report, info=info, diagnostics=diagnostics, calibration=calibration)
    return replace(result, _report=report)  # type: ignore[type-var]


def _factors_by_output(y: np.ndarray, moments: Moments) -> np.ndarray:
    """A further factor on each output's noise, as for each step of a horizon, by Fisher scoring.

    They are shrunk towards their mean, as far as chance explains their differences.
    """
    rows = slice(max(_SCORED_VALUES // y[0].size, _LEAST_SCORED_ROWS))
    squares, seen = np.nan_to_num(np.square(y - moments.mean)[rows]), ~np.isnan(y[rows])
    logs = np.zeros(y.shape[1:])
    for _ in range(_SCORING_STEPS):
        noise = np.exp(2 * logs) * moments.aleatoric[rows]
        variance = moments.epistemic[rows] + noise
        shares = seen * noise / variance
        information = 2 * np.square(shares).sum(0) + 1e-9
        logs += np.clip(np.sum(shares * (squares / variance - 1), 0) / information, -0.5, 0.5)
    mean = np.average(logs, weights=information)
    excess = np.sum(information * np.square(logs - mean)) - np.count_nonzero(information > 1) + 1
    gain = information * max(excess, 0) / information.sum()
    return np.exp(mean + (logs - mean) * gain / (1 + gain))


def _tune_on_draws(network: BayesianNetwork, draws: dict[str, np.ndarray]) -> float:
    rows = some_rows(network.validation, TUNING_ROWS)
    outputs = [network.all_outputs(take(draws, at), rows["x"]) for at in range(length(draws))]
    noise = network.noise_scale
    if NOISE in draws:
        noise = np.sqrt(np.square(draws[NOISE], dtype=float).mean(0))
    return best_spread(network.head, np.stack(outputs, -1), noise, rows["y"].numpy())[0]


def best_spread(head: Head, outputs: np.ndarray, noise_scale: Nest, y: np.ndarray) -> tuple:
    """The best temperature or noise factor, and its loss, for `outputs` of [row, width, draw]."""
    if head.is_classifier:
        loss, bounds = _loss_of_classes(head, outputs, y), _TEMPERATURES
    else:
        loss, bounds = _loss_of_numbers(head, outputs, noise_scale, y), _NOISE_FACTORS
    options = {"xatol": 0.01}
    found = minimize_scalar(lambda log: loss(math.exp(log)), bounds=bounds, options=options)
    return math.exp(found.x), float(found.fun)


def _loss_of_classes(head: Head, outputs: np.ndarray, y: np.ndarray) -> Loss:
    logits = outputs.reshape(y.size, -1, outputs.shape[-1])[~np.isnan(y.ravel())]
    if head.num_classes is None:
        logits = np.concatenate([0 * logits, logits], 1)
    logits = logits - logits.max(1, keepdims=True)
    own = logits[np.arange(len(logits)), y[~np.isnan(y)].astype(int)].astype(np.float64)

    def loss(temperature: float) -> float:
        log_prob = own / temperature - np.log(np.exp(logits / temperature).sum(1))
        return math.log(own.shape[1]) - float(scipy.special.logsumexp(log_prob, 1).mean())

    return loss


def _loss_of_numbers(head: Head, outputs: np.ndarray, noise_scale: Nest, y: np.ndarray) -> Loss:
    """The negative log likelihood by noise factor, under a normal with the mixture's moments."""
    assert head.family is not None
    by_draw = tf.constant(np.moveaxis(outputs, -1, 0).reshape(-1, len(y), *head.shape), tf.float64)
    family = GAUSSIAN if head.family.is_joint else head.family  # Each output is judged by itself.
    if noise_scale is None and head.typical:
        noise_scale = np.asarray(head.typical[NOISE], float)
    normal = family.distribution(by_draw, **dict.fromkeys(family.parameters, noise_scale))
    means, noise = normal.mean().numpy(), normal.variance().numpy().mean(0).reshape(y.shape)
    squares = np.square(means.mean(0).reshape(y.shape) - y)
    epistemic = means.var(0).reshape(y.shape)

    def loss(factor: float) -> float:
        variance = epistemic + factor**2 * noise
        return 0.5 * float(np.nanmean(np.log(2 * np.pi * variance) + squares / variance))

    return loss
