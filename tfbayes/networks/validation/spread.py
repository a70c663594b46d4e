"""The temperature, or the factor on the noise, under which validation rows are likeliest."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy.optimize
import scipy.special
import tensorflow as tf

from tfbayes.annotations import Nest
from tfbayes.networks.heads import Head

TUNING_DRAWS, TUNING_ROWS = 32, 5000
# In logs. Noise can be far off after overfitting, and a temperature cannot.
_TEMPERATURES, _NOISE_FACTORS = (-2.0, 3.0), (-3.0, 12.0)


class Tuned(NamedTuple):
    """`loss` is the mean negative log likelihood of a value of `y`."""

    spread: float
    loss: float


def best_spread(head: Head, outputs: np.ndarray, noise_scale: Nest, y: np.ndarray) -> Tuned:
    """`outputs` are draws of shape [row, width, draw]."""
    if head.is_classifier:
        loss, bounds = _loss_of_classes(head, outputs, y), _TEMPERATURES
    else:
        loss, bounds = _loss_of_numbers(head, outputs, noise_scale, y), _NOISE_FACTORS
    found = scipy.optimize.minimize_scalar(
        lambda log: loss(math.exp(log)), bounds=bounds, options={"xatol": 0.01}
    )
    return Tuned(math.exp(found.x), float(found.fun))


def _loss_of_classes(head: Head, outputs: np.ndarray, y: np.ndarray) -> Callable[[float], float]:
    logits = outputs.reshape(y.size, -1, outputs.shape[-1])[~np.isnan(y.ravel())]
    if head.num_classes is None:
        logits = np.concatenate([0 * logits, logits], 1)
    logits = logits - logits.max(1, keepdims=True)
    own = logits[np.arange(len(logits)), y[~np.isnan(y)].astype(int)].astype(np.float64)

    def loss(temperature: float) -> float:
        log_prob = own / temperature - np.log(np.exp(logits / temperature).sum(1))
        return math.log(own.shape[1]) - float(scipy.special.logsumexp(log_prob, 1).mean())

    return loss


def _loss_of_numbers(
    head: Head, outputs: np.ndarray, noise_scale: Nest, y: np.ndarray
) -> Callable[[float], float]:
    """That of a normal with the mixture's moments."""
    assert head.family is not None
    by_draw = tf.constant(np.moveaxis(outputs, -1, 0).reshape(-1, len(y), *head.shape), tf.float64)
    normal = head.family.distribution(by_draw, **dict.fromkeys(head.parameters, noise_scale))
    means, noise = normal.mean().numpy(), normal.variance().numpy().mean(0).reshape(y.shape)
    squares, doubt = np.square(means.mean(0).reshape(y.shape) - y), means.var(0).reshape(y.shape)

    def loss(factor: float) -> float:
        variance = doubt + factor**2 * noise
        return 0.5 * float(np.nanmean(np.log(2 * np.pi * variance) + squares / variance))

    return loss
