"""The prior on a network's weights.

Each tensor is normal with mean zero and a scale of its own. Unless that scale is given, its square
has a weak inverse-gamma prior and is integrated out, which learns the scale without a funnel.
"""

import math
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from tfbayes.annotations import Nest, Values
from tfbayes.networks.weights import Weights
from tfbayes.ops import random

# The reference scale counts for as much as this many weights.
_DEGREES = 2
_NUM_PROBES = 8


def log_prob(weight: tf.Tensor, scale: tf.Tensor, learned: bool) -> tf.Tensor:
    size = weight.shape.num_elements()
    square = tf.reduce_sum(tf.square(weight / scale))
    common = -size * tf.math.log(scale)
    if not learned:
        return common - 0.5 * square - 0.5 * size * math.log(2 * math.pi)
    power = (_DEGREES + size) / 2
    log_gammas = math.lgamma(power) - math.lgamma(_DEGREES / 2)
    constant = log_gammas - size / 2 * math.log(_DEGREES * math.pi)
    return common + constant - power * tf.math.log1p(square / _DEGREES)


def sample(shape: tuple[int, ...], scale: tf.Tensor, learned: bool, seed: tf.Tensor) -> tf.Tensor:
    """Draws of one tensor. The first axis of `shape` counts them."""
    first, second = random.split(seed)
    draws = scale * random.normal(shape, first, scale.dtype)
    if not learned:
        return draws
    noise = random.normal((_DEGREES, shape[0], *[1] * len(shape[1:])), second, scale.dtype)
    return draws * tf.math.rsqrt(tf.reduce_mean(tf.square(noise), 0))


def learned_scale(sum_of_squares: Nest, count: Nest, reference: Nest) -> Nest:
    """Estimate a prior sd from `count` weights, shrunk towards the `reference` scale."""
    return np.sqrt((sum_of_squares + _DEGREES * np.square(reference)) / (count + _DEGREES))


def reference_scales(weights: Weights, start: Values) -> dict[str, float]:
    """Each tensor's root mean square. A bias, which may be near 0, takes its layer's largest."""
    sizes = {name: _root_mean_square(value) for name, value in start.items()}

    def peers(name: str) -> list[str]:
        in_layer = [k for k in sizes if weights.layers[k] == weights.layers[name]]
        return in_layer if len(weights.shapes[name]) < 2 else [name]

    return {name: max(sizes[k] for k in peers(name)) or 1.0 for name in sizes}


def output_scales(
    outputs: Callable[[Values], tf.Tensor], start: Values, names: list[str], y: np.ndarray
) -> dict[str, float]:
    """For the last layer's tensors, the scales at which they would move the outputs as `y` moves.

    This is what frees the prior from the units of `y`, even for a network that was never trained.
    """
    watched = {name: tf.constant(start[name]) for name in names}
    with tf.GradientTape(persistent=True, watch_accessed_variables=False) as tape:
        tape.watch(watched)
        values = outputs({**start, **watched})
    rng, squares = np.random.default_rng(0), dict.fromkeys(names, 0.0)
    for _ in range(_NUM_PROBES):
        signs = tf.constant(rng.choice([-1, 1], values.shape), values.dtype)
        slopes: Nest = tape.gradient(values, watched, signs, unconnected_gradients="zero")
        for name in names:
            squares[name] += np.square(tf.convert_to_tensor(slopes[name]), dtype=float).sum()
    # A bias must reach the level of y; a kernel only its spread.
    level = _root_mean_square(y)
    spread = _root_mean_square(y - np.ma.filled(np.ma.masked_invalid(y).mean(0), 0))
    count = _NUM_PROBES * values.shape.num_elements()
    return {
        name: (spread or level if start[name].ndim > 1 else level) / math.sqrt(square / count)
        for name, square in squares.items()
        if square > 0 and level > 0
    }


def _root_mean_square(values: np.ndarray) -> float:
    return math.sqrt(np.nanmean(np.square(values, dtype=float)))
