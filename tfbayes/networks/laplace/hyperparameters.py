"""Choosing the prior's scales and the noise of a network's Laplace fit."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy.optimize
import tensorflow as tf

from tfbayes.annotations import Nest
from tfbayes.assessment import scores
from tfbayes.data.rows.nests import some_rows
from tfbayes.likelihoods.likelihood import row_log_prob
from tfbayes.networks import prior as network_prior
from tfbayes.networks.linearised.forecast import LinearisedForecast, Trials
from tfbayes.networks.linearised.jacobian import Linearisation
from tfbayes.networks.linearised.surrogate import Linearised
from tfbayes.networks.network import BayesianNetwork
from tfbayes.networks.validation.calibrate import TUNING_DRAWS, TUNING_ROWS, best_spread
from tfbayes.runtime.replicas import Replicas

_MAX_UPDATES = 100
TOLERANCE = 2e-3
FitAt = Callable[[float], Linearised]

# What averaging over the weights may cost a classifier on its training rows, in nats a row.
_MAX_AVERAGING_COST = 0.01
_LEAST_LOG_FACTOR = -5.0
_FACTORS_FOR_CLASSES = (1.0, 0.5, 0.25, 0.125, 0.06, 0.015)
_FACTORS_FOR_NUMBERS: tuple[float, ...] = (1.0, 4.0, 0.25, 0.06)
# Validation rows lie near the training rows, so they say little of the variance far from them. A
# later factor is taken only if it gains this much on them, in nats.
_LEAST_GAIN_FOR_CLASSES, _LEAST_GAIN_FOR_NUMBERS = 2e-4, 0.01
# Rows of many pixels or steps: about so many of those are tuned on, in at least so many rows.
_TUNING_SITES, _LEAST_ROWS = 2**14, 16


class Balance(NamedTuple):
    """The terms of the evidence's fixed point.

    Attributes:
        determined: For each tensor, the number of its weights that the data determine.
        sizes: For each tensor, the sum of its squared weights.
        squares: The squared errors of `num_values` values of `y`, in units of the starting noise.
    """

    determined: np.ndarray
    sizes: np.ndarray
    squares: float
    num_values: float

    @property
    def spare(self) -> float:
        """The degrees of freedom that are left for the noise."""
        return max(self.num_values - self.determined.sum(), 1)


def reference_scales(network: BayesianNetwork) -> np.ndarray:
    return np.array([float(network.constants["scales"][k]) for k in network.weights.shapes])


def maximise_evidence(
    network: BayesianNetwork,
    balance_at: Callable[[np.ndarray, float], Balance],
    scales: np.ndarray,
    learns_scales: bool,
    tolerance: float = TOLERANCE,
) -> tuple[np.ndarray, float]:
    """MacKay's fixed point: each tensor's prior sd, and a factor on the noise's starting sds."""
    reference, factor = reference_scales(network), 1.0
    for _ in range(_MAX_UPDATES):
        balance, before = balance_at(scales, factor), np.append(scales, factor)
        if learns_scales:
            scales = network_prior.learned_scale(balance.sizes, balance.determined, reference)
        if network.learns_noise:
            # Not below the start's floor, or a perfect fit would have no noise at all.
            variance = max(balance.squares, 1.0) / balance.spare
            # Halfway, since a network that nearly interpolates makes the full step swing.
            factor = math.sqrt(factor * math.sqrt(variance))
        if np.abs(np.log(np.append(scales, factor) / before)).max() < tolerance:
            break
    return scales, factor


def prior_factor(
    around: Linearisation, fit_at: FitAt, noise: Nest, replicas: Replicas, is_free: bool
) -> tuple[float, float | None]:
    """Choose a factor on the evidence's prior sds and, with validation rows, the calibration.

    A saturated softmax has almost no curvature, so the Gaussian spreads to weights that the true
    posterior rules out. Left alone, it is far too unsure everywhere.
    """
    network = around.network
    if network.validation is None:
        is_tuned = is_free and network.head.is_classifier
        return _as_sure_as_before(around, fit_at, replicas) if is_tuned else 1.0, None
    factors, least_gain = _FACTORS_FOR_NUMBERS, _LEAST_GAIN_FOR_NUMBERS
    if network.head.is_classifier:
        factors, least_gain = _FACTORS_FOR_CLASSES, _LEAST_GAIN_FOR_CLASSES
    rows = some_rows(network.validation, _num_rows(around, TUNING_ROWS))
    trials, factors = Trials(network, rows["x"], replicas), factors if is_free else (1.0,)
    outputs = [trials.ask(fit_at(k), lambda at, _: at.outputs.draws(TUNING_DRAWS)) for k in factors]
    tune = functools.partial(best_spread, network.head, noise_scale=noise, y=rows["y"].numpy())
    spreads, losses = zip(*replicas.map_over_workers(tune, outputs), strict=True)
    first = next(at for at, loss in enumerate(losses) if not loss > min(losses) + least_gain)
    return factors[first], spreads[first]


def _num_rows(around: Linearisation, usual: int) -> int:
    return min(usual, max(_TUNING_SITES // around.sites, _LEAST_ROWS))


def _as_sure_as_before(around: Linearisation, fit_at: FitAt, replicas: Replicas) -> float:
    """Shrink the prior until averaging costs the training rows almost no log likelihood."""
    network = around.network
    rows = network.unweighted_rows(_num_rows(around, 512))
    trials, y, head = Trials(network, rows["x"], replicas), rows["y"].numpy(), network.head
    outputs = trials.ask(fit_at(1.0), lambda each, _: each.outputs.draws(2)).mean(-1)  # Mirrored.
    plain = head.distribution(tf.constant(outputs), {}, network.row_shape)
    floor = np.mean(row_log_prob(plain, y, head.is_masked)) - _MAX_AVERAGING_COST * around.sites

    def log_prob(forecast: LinearisedForecast, at: slice) -> np.ndarray:
        if around.sites == 1:
            return forecast.log_prob_of(y[at])
        shares, classes = scores.by_class(forecast.moments().mean, y[at])  # Each site by itself.
        return np.log(shares[np.arange(len(classes)), classes] + 1e-30)

    @functools.cache
    def margin(log_factor: float) -> float:
        return trials.ask(fit_at(math.exp(log_factor)), log_prob).sum() / len(y) - floor

    if margin(0.0) >= 0:
        return 1.0
    if margin(_LEAST_LOG_FACTOR) < 0:
        return math.exp(_LEAST_LOG_FACTOR)
    return math.exp(scipy.optimize.bisect(margin, _LEAST_LOG_FACTOR, 0.0, xtol=0.16))
