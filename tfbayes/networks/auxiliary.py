"""The auxiliary parameters of a network's family, such as a noise scale for each output."""

import math
from typing import Any

import numpy as np
import scipy.optimize
import scipy.special
import tensorflow as tf
import tensorflow_probability as tfp

from tfbayes.annotations import Bijector, Distribution, Nest, Values
from tfbayes.errors import ModelError
from tfbayes.likelihoods.families.family import Response
from tfbayes.models.parameters.supports import Correlation
from tfbayes.networks.heads import NOISE, Head
from tfbayes.options import positive_number

tfb = tfp.bijectors

_DIFFERENCE = 1e-3
_BIJECTORS = {
    "identity": tfb.Identity,
    "log": tfb.Exp,
    "logit": tfb.Sigmoid,
    "increasing": tfb.Ascending,
    "correlation": Correlation,
}


def bijector(head: Head, name: str) -> Bijector:
    return _BIJECTORS[head.parameters[name].link]()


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
    if head.num_levels:
        below = np.cumsum(np.bincount(y.astype(int), minlength=head.num_levels) + 0.5)
        return scipy.special.logit(below[:-1] / below[-1])
    columns = y.reshape(-1, head.shape[-1]).T
    # An output that is masked in every row has no values.
    seen = (np.zeros(1) if np.isnan(each).all() else each[~np.isnan(each)] for each in columns)
    found = [head.parameters[name].typical(Response(each, np.ones(len(each)))) for each in seen]
    return np.resize(found, head.auxiliary_shape)


def prior(head: Head, name: str, constants: Nest) -> Distribution:
    return head.parameters[name].prior(constants[constant_of(name)])


def sample_prior(head: Head, name: str, constants: Nest, count: int, seed: tf.Tensor) -> tf.Tensor:
    draws = prior(head, name, constants).sample(count, seed=seed)
    return tf.sort(draws) if head.num_levels else draws


def estimate(
    head: Head, names: list[str], outputs: Nest, y: Nest, constants: Nest, copies: float = 1
) -> tuple[Values, Values]:
    """Estimate each named parameter's mode and sd, on its link's scale, given the outputs.

    `y` comes from `head.observed`, and each row counts `copies` times. Gaussian noise is the
    residuals' root mean square.
    """
    shape = head.auxiliary_shape
    if head.is_gaussian:
        squares = np.square(y - outputs.reshape(y.shape), dtype=float).reshape(-1, *shape)
        counts = np.sum(~np.isnan(squares), 0)
        variance = np.nansum(squares, 0) / np.maximum(counts, 1)
        log_sd = np.log(np.maximum(variance**0.5, 1e-5 * np.asarray(constants["y_scale"])))
        return {NOISE: _partly_pooled(log_sd, counts) if len(shape) > 1 else log_sd}, {}
    if head.family and head.family.is_joint:
        return _of_joint_noise(head, names, y.reshape(outputs.shape) - outputs, constants, copies)
    keys = constants.keys() & {NOISE, *map(constant_of, names)}
    constants = {key: tf.constant(np.asarray(constants[key], np.float64)) for key in keys}
    bijectors, shape = [bijector(head, name) for name in names], head.shape_of(names[0])
    outputs, y = (tf.constant(each, tf.float64) for each in (outputs, y))

    def cost(flat: np.ndarray) -> tuple[float, np.ndarray]:
        with tf.GradientTape() as tape:
            tape.watch(free := tf.constant(flat.reshape(len(names), *shape)))
            own = {name: to.forward(k) for name, to, k in zip(names, bijectors, free, strict=True)}
            total = copies * tf.reduce_sum(head.log_prob(outputs, constants | own, y))
            total += sum(tf.reduce_sum(prior(head, k, constants).log_prob(own[k])) for k in names)
        return -float(total), -tape.gradient(total, free).numpy().ravel()

    typical = [constants[constant_of(name)] for name in names]
    start = np.ravel([to.inverse(each) for to, each in zip(bijectors, typical, strict=True)])
    bounds = scipy.optimize.Bounds(start - 12, start + 12)
    mode = scipy.optimize.minimize(cost, start, jac=True, bounds=bounds).x
    # Outputs do not share a parameter, so one difference serves them all. Cutpoints need one each.
    count = len(start) if head.num_levels else len(names)
    steps = _DIFFERENCE * np.repeat(np.eye(count), len(start) // count, 1)
    columns = np.array([cost(mode + step)[1] - cost(mode - step)[1] for step in steps])
    hessians = columns.reshape(count, count, -1).T / (2 * _DIFFERENCE)
    # The floor bounds the sd where the rows say nothing, as of a dispersion that is not needed.
    sds = np.einsum("kii->ik", np.linalg.inv(hessians + 0.1 * np.eye(count))) ** 0.5
    modes, sds = (dict(zip(names, k.reshape(len(names), *shape), strict=True)) for k in (mode, sds))
    return modes, sds


def _of_joint_noise(
    head: Head, names: list[str], errors: np.ndarray, constants: Nest, copies: float
) -> tuple[Values, Values]:
    """The residuals' covariance, with the sds that Bartlett's decomposition of a Wishart gives."""
    squares, count = errors.T @ errors / len(errors), copies * len(errors)
    sds = np.maximum(np.diag(squares) ** 0.5, 1e-5 * np.asarray(constants.get("y_scale", 1e-9)))
    # As if one more row were uncorrelated, so that the matrix has full rank.
    correlation = squares / np.outer(sds, sds) * len(errors) / (len(errors) + 1)
    np.fill_diagonal(correlation, 1)
    factor = np.linalg.cholesky(correlation)
    ratios = factor / np.diag(factor)[:, None]  # The bijector's coordinates, as a triangle.
    spreads = np.cumsum(np.square(ratios)[:, ::-1], 1)[:, ::-1] ** 0.5 / math.sqrt(count)
    free, free_sds = (
        tfb.FillTriangular().inverse(np.tril(k[1:, :-1])).numpy() for k in (ratios, spreads)
    )
    modes = {NOISE: np.log(sds), "noise_correlation": free}
    spread = {NOISE: np.full(head.width, (2 * count) ** -0.5), "noise_correlation": free_sds}
    return {name: modes[name] for name in names}, {name: spread[name] for name in names}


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
