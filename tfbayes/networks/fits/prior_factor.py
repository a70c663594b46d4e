"""The factor by which Laplace's approximation departs from the prior that the evidence chose.

A saturated softmax has almost no curvature, so the Gaussian spreads to weights that get training
rows wrong, and that the true posterior rules out. Left alone, it is far too unsure everywhere.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from tfbayes.data.rows.source import rows_of
from tfbayes.likelihoods.rows import row_log_prob
from tfbayes.models.row_problem import some_rows, unweighted
from tfbayes.networks.linearised.surrogate import Linearised
from tfbayes.networks.linearised.trials import Trials
from tfbayes.networks.problem import NetworkProblem
from tfbayes.networks.validation.spread import TUNING_DRAWS, TUNING_ROWS, Tuned, best_spread
from tfbayes.runtime.replicas import Replicas

MOST_FITS = 7
FitAt = Callable[[float], Linearised]

# What averaging over the weights may cost a classifier on its training rows, in nats a row.
_MAX_AVERAGING_COST = 0.01
_FACTORS_FOR_CLASSES = (1.0, 0.5, 0.25, 0.125, 0.06, 0.015)
_FACTORS_FOR_NUMBERS: tuple[float, ...] = (1.0, 4.0, 0.25, 0.06)
# Validation rows lie near the training rows, so they say little of the variance far from them. A
# later factor is taken only if it gains this much on them, in nats.
_LEAST_GAIN_FOR_CLASSES, _LEAST_GAIN_FOR_NUMBERS = 2e-4, 0.01


def choose(
    problem: NetworkProblem, fit_at: FitAt, noise: Any, replicas: Replicas
) -> tuple[float, float | None]:
    """The factor, and the spread that goes with it if there are validation rows."""
    is_free = problem.prior_scale is None
    if problem.validation is None:
        is_tuned = is_free and problem.head.is_classifier
        return _as_sure_as_before(problem, fit_at, replicas) if is_tuned else 1.0, None
    factors, least_gain = _FACTORS_FOR_NUMBERS, _LEAST_GAIN_FOR_NUMBERS
    if problem.head.is_classifier:
        factors, least_gain = _FACTORS_FOR_CLASSES, _LEAST_GAIN_FOR_CLASSES
    rows = some_rows(problem.validation, TUNING_ROWS)
    trials, factors = Trials(problem, rows["x"], replicas), factors if is_free else (1.0,)
    outputs = [
        trials.ask(fit_at(k), lambda each, _: each.output_draws(TUNING_DRAWS)) for k in factors
    ]
    tune = partial(best_spread, problem.head, noise_scale=noise, y=rows["y"].numpy())
    tuned = {
        k: Tuned(*each) for k, each in zip(factors, replicas.shared_out(tune, outputs), strict=True)
    }
    least = min(each.loss for each in tuned.values())
    return next((k, each.spread) for k, each in tuned.items() if not each.loss > least + least_gain)


def _as_sure_as_before(problem: NetworkProblem, fit_at: FitAt, replicas: Replicas) -> float:
    rows = some_rows(unweighted(rows_of(problem.data)), 512)
    trials, y, head = Trials(problem, rows["x"], replicas), rows["y"], problem.head
    outputs = trials.ask(fit_at(1.0), lambda each, _: each.output_draws(2)).mean(-1)  # Mirrored.
    plain = head.distribution(tf.constant(outputs), None, problem.row_shape)
    floor = np.mean(row_log_prob(plain, y, head.is_masked)) - _MAX_AVERAGING_COST

    def is_sure(log_factor: float) -> bool:
        fit = fit_at(math.exp(log_factor))
        return trials.ask(fit, lambda each, at: each.log_prob_of(y.numpy()[at])).mean() >= floor

    if is_sure(0.0):
        return 1.0
    low, high = -5.0, 0.0
    for _ in range(5):
        middle = (low + high) / 2
        low, high = (middle, high) if is_sure(middle) else (low, middle)
    return math.exp(low)
