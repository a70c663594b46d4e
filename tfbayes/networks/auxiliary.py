"""The auxiliary parameters of a network's family, such as a noise scale: one for each output."""

import math
from typing import Any

import numpy as np
import scipy.optimize
import scipy.special
import tensorflow as tf

from tfbayes.annotations import Distribution, Nest, Values
from tfbayes.errors import ModelError
from tfbayes.likelihoods.families.family import LINKS, Response
from tfbayes.likelihoods.likelihood import row_log_prob
from tfbayes.networks.heads import NOISE, Head
from tfbayes.options import positive_number

_DIFFERENCE = 1e-3


def given_noise(noise: Any, head: Head) -> np.ndarray | None:
    if noise is None:
        return None
    if NOISE not in head.parameters:
        raise ModelError('noise_scale belongs to likelihood="gaussian". Leave it out.')
    values = np.array([positive_number("noise_scale", value) for value in np.ravel(noise).tolist()])
    if values.size not in (1, head.shape[-1], head.width):
        raise ModelError(
            f"noise_scale has {values.size} values for {head.width} outputs. Give one number, or "
            "one for each output."
        )
    return np.resize(values, head.shape if values.size > head.shape[-1] else head.last_axis)


def constant_of(name: str) -> str:
    """The key in the network's constants of the typical value that sets a parameter's prior."""
    return "y_scale" if name == NOISE else f"typical {name}"


def typical_value(head: Head, name: str, y: np.ndarray) -> np.ndarray:
    columns = y.reshape(-1, head.shape[-1]).T
    # An output that is masked in every row has no values.
    seen = (np.zeros(1) if np.isnan(each).all() else each[~np.isnan(each)] for each in columns)
    found = [head.parameters[name].typical(Response(each, np.ones(len(each)))) for each in seen]
    return np.resize(found, head.auxiliary_shape)


def prior(head: Head, name: str, constants: Nest) -> Distribution:
    return head.parameters[name].prior(constants[constant_of(name)])


def estimate(
    head: Head, names: list[str], outputs: Nest, y: Nest, constants: Nest, copies: float = 1
) -> tuple[Values, Values]:
    """Estimate each named parameter's mode and sd, on its link's scale, given the outputs.

    Each row counts `copies` times. Gaussian noise is the residuals' root mean square.
    """
    shape = head.auxiliary_shape
    if head.is_gaussian:
        squares = np.square(y - outputs.reshape(y.shape), dtype=float).reshape(-1, *shape)
        counts = np.sum(~np.isnan(squares), 0)
        variance = np.nansum(squares, 0) / np.maximum(counts, 1)
        log_sd = np.log(np.maximum(variance**0.5, 1e-5 * np.asarray(constants["y_scale"])))
        return {NOISE: _partly_pooled(log_sd, counts) if len(shape) > 1 else log_sd}, {}
    keys = constants.keys() & {NOISE, *map(constant_of, names)}
    constants = {key: tf.constant(np.asarray(constants[key], np.float64)) for key in keys}
    links = [LINKS[head.parameters[name].link] for name in names]
    outputs, y = (tf.constant(each, tf.float64) for each in (outputs, y))

    def cost(flat: np.ndarray) -> tuple[float, np.ndarray]:
        with tf.GradientTape() as tape:
            tape.watch(free := tf.constant(flat.reshape(len(names), *shape)))
            own = {name: link.inverse(k) for name, link, k in zip(names, links, free, strict=True)}
            distribution = head.distribution(outputs, constants | own, y.shape[1:])
            total = copies * tf.reduce_sum(row_log_prob(distribution, y, head.is_masked))
            total += sum(tf.reduce_sum(prior(head, k, constants).log_prob(own[k])) for k in names)
        return -float(total), -tape.gradient(total, free).numpy().ravel()

    typical = [constants[constant_of(name)].numpy() for name in names]
    start = np.ravel([link.forward(each) for link, each in zip(links, typical, strict=True)])
    bounds = scipy.optimize.Bounds(start - 12, start + 12)
    mode = scipy.optimize.minimize(cost, start, jac=True, bounds=bounds).x
    # Outputs do not share a parameter, so one difference serves them all.
    steps = _DIFFERENCE * np.repeat(np.eye(len(names)), math.prod(shape), 1)
    columns = np.array([cost(mode + step)[1] - cost(mode - step)[1] for step in steps])
    hessians = columns.reshape(len(names), len(names), -1).T / (2 * _DIFFERENCE)
    # The floor bounds the sd where the rows say nothing, as of a dispersion that is not needed.
    sds = np.einsum("kii->ik", np.linalg.inv(hessians + 0.1 * np.eye(len(names)))) ** 0.5
    modes, sds = (dict(zip(names, k.reshape(len(names), *shape), strict=True)) for k in (mode, sds))
    return modes, sds


def _partly_pooled(log_sd: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Shrink the steps' log sds towards their mean, as far as chance explains their differences.

    A step that few rows reach, or none, then takes its noise from the other steps.
    """
    steps, half = tuple(range(log_sd.ndim - 1)), np.maximum(counts, 1) / 2
    log_sd = log_sd - (scipy.special.digamma(half) - np.log(half)) / 2
    precision = np.where(counts > 0, 4 / scipy.special.polygamma(1, half), 1e-9)
    mean = np.average(log_sd, steps, precision)
    excess = np.sum(precision * np.square(log_sd - mean) - (counts > 0), steps)
    gain = precision * np.maximum(excess, 0) / precision.sum(steps)
    return mean + (log_sd - mean) * gain / (1 + gain)
