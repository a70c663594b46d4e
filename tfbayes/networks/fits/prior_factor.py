"""The factor by which Laplace's approximation departs from the prior that the evidence chose.

A saturated softmax has almost no curvature, so the Gaussian spreads to weights that get training
rows wrong, and that the true posterior rules out. Left alone, it is far too unsure everywhere.
"""

import functools
import math
from collections.abc import Callable

import numpy as np
import scipy.optimize
import tensorflow as tf

from tfbayes.annotations import Nest
from tfbayes.data.rows.nests import (
    batch_of,
    some_rows,
    unweighted,
)
from tfbayes.likelihoods.likelihood import row_log_prob
from tfbayes.networks.linearised.surrogate import Linearised
from tfbayes.networks.linearised.trials import Trials
from tfbayes.networks.network import BayesianNetwork
from tfbayes.networks.validation.spread import TUNING_DRAWS, TUNING_ROWS, Tuned, best_spread
from tfbayes.runtime.replicas import Replicas

MOST_FITS = 8
FitAt = Callable[[float], Linearised]

# What averaging over the weights may cost a classifier on its training rows, in nats a row.
_MAX_AVERAGING_COST = 0.01
_LEAST_LOG_FACTOR = -5.0
_FACTORS_FOR_CLASSES = (1.0, 0.5, 0.25, 0.125, 0.06, 0.015)
_FACTORS_FOR_NUMBERS: tuple[float, ...] = (1.0, 4.0, 0.25, 0.06)
# Validation rows lie near the training rows, so they say little of the variance far from them. A
# later factor is taken only if it gains this much on them, in nats.
_LEAST_GAIN_FOR_CLASSES, _LEAST_GAIN_FOR_NUMBERS = 2e-4, 0.01


def choose(
    network: BayesianNetwork, fit_at: FitAt, noise: Nest, replicas: Replicas
) -> tuple[float, float | None]:
    """The factor, and the spread that goes with it if there are validation rows."""
    is_free = network.prior_scale is None
    if network.validation is None:
        is_tuned = is_free and network.head.is_classifier
        return _as_sure_as_before(network, fit_at, replicas) if is_tuned else 1.0, None
    factors, least_gain = _FACTORS_FOR_NUMBERS, _LEAST_GAIN_FOR_NUMBERS
    if network.head.is_classifier:
        factors, least_gain = _FACTORS_FOR_CLASSES, _LEAST_GAIN_FOR_CLASSES
    rows = some_rows(network.validation, TUNING_ROWS)
    trials, factors = Trials(network, rows["x"], replicas), factors if is_free else (1.0,)
    outputs = [
        trials.ask(fit_at(k), lambda each, _: each.output_draws(TUNING_DRAWS)) for k in factors
    ]
    tune = functools.partial(best_spread, network.head, noise_scale=noise, y=rows["y"].numpy())
    tuned = {
        k: Tuned(*each)
        for k, each in zip(factors, replicas.map_over_workers(tune, outputs), strict=True)
    }
    least = min(each.loss for each in tuned.values())
    return next((k, each.spread) for k, each in tuned.items() if not each.loss > least + least_gain)


def _as_sure_as_before(network: BayesianNetwork, fit_at: FitAt, replicas: Replicas) -> float:
    rows = some_rows(unweighted(batch_of(network.data)), 512)
    trials, y, head = Trials(network, rows["x"], replicas), rows["y"], network.head
    outputs = trials.ask(fit_at(1.0), lambda each, _: each.output_draws(2)).mean(-1)  # Mirrored.
    plain = head.distribution(tf.constant(outputs), {}, network.row_shape)
    floor = np.mean(row_log_prob(plain, y, head.is_masked)) - _MAX_AVERAGING_COST

    @functools.cache
    def margin(log_factor: float) -> float:
        fit = fit_at(math.exp(log_factor))
        return trials.ask(fit, lambda each, at: each.log_prob_of(y.numpy()[at])).mean() - floor

    if margin(0.0) >= 0:
        return 1.0
    if margin(_LEAST_LOG_FACTOR) < 0:
        return math.exp(_LEAST_LOG_FACTOR)
    return math.exp(scipy.optimize.bisect(margin, _LEAST_LOG_FACTOR, 0.0, xtol=0.16))
