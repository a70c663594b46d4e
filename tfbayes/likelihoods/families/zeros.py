"""Families with more zeros than their other values would lead to, or with any at all."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp

from tfbayes.annotations import Distribution
from tfbayes.likelihoods.distributions.hurdles import Hurdle, PositiveCounts, log_zero
from tfbayes.likelihoods.families.bounded import BETA, GAMMA
from tfbayes.likelihoods.families.counts import NEGATIVE_BINOMIAL, POISSON
from tfbayes.likelihoods.families.family import COUNT, Auxiliary, Family, Response, Support
from tfbayes.likelihoods.families.normal import LOGNORMAL
from tfbayes.likelihoods.special import log1mexp

tfd = tfp.distributions

_NOT_NEGATIVE = Support(lambda y: y >= 0, "0 or more")
_UNIT_INTERVAL = Support(lambda y: (y >= 0) & (y <= 1), "from 0 to 1")


def _probability(typical: Callable[[Response], float]) -> Auxiliary:
    return Auxiliary(typical, lambda share: tfd.Beta(tf.ones_like(share), 1.0), "logit")


def _share_of(some: list[int], among: list[int] | None = None) -> Auxiliary:
    def typical(response: Response) -> float:
        y, weights = response
        total = weights.sum() if among is None else weights @ np.isin(y, among)
        return (weights @ np.isin(y, some) + 0.5) / (total + 1)

    return _probability(typical)


def _inflated(counts: Family) -> Family:
    """Some rows are always 0, and the others are counts that may be 0 too."""

    def distribution(eta: tf.Tensor, zero_probability: tf.Tensor, **own: tf.Tensor) -> Distribution:
        shares, zero = zero_probability * tf.ones_like(eta), tf.zeros((), eta.dtype)
        others = counts.distribution(eta, **own)
        return tfd.Inflated(others, inflated_loc_probs=shares, inflated_loc=zero)

    def log_density(
        y: tf.Tensor, eta: tf.Tensor, zero_probability: tf.Tensor, **own: tf.Tensor
    ) -> tf.Tensor:
        assert counts.log_density
        others, rest = counts.log_density(y, eta, **own), 1 - zero_probability
        share = tf.where(y > 0, rest, zero_probability + rest * tf.exp(others))
        return tf.math.log(share) + tf.sign(y) * others

    zeros = {"zero_probability": _probability(lambda response: 0.2)}
    return Family(
        distribution, "log", {**counts.parameters, **zeros}, COUNT, log_density=log_density
    )


def _with_others(family: Family, others: Family, ends: list[int]) -> Family:
    """Add the parameters of `others`, whose rough values come from the rows not at the `ends`."""

    def rest(response: Response) -> Response:
        kept = ~np.isin(response.y, ends) & (response.weights > 0)
        found = response.y[kept], response.weights[kept]
        return Response(*found) if kept.any() else Response(np.array([0.25, 0.75]), np.ones(2))

    def of_rest(own: Auxiliary) -> Auxiliary:
        return own._replace(typical=lambda response: own.typical(rest(response)))

    return replace(
        family,
        parameters={**{k: of_rest(v) for k, v in others.parameters.items()}, **family.parameters},
        rough_level=lambda response: others.level(rest(response)),
        has_one_link=others.of_log_y is not None,
    )


def _hurdle(others: Family) -> Family:
    """A row is 0 with `zero_probability`, and otherwise positive."""
    support = COUNT if others.support is COUNT else _NOT_NEGATIVE

    def distribution(eta: tf.Tensor, zero_probability: tf.Tensor, **own: tf.Tensor) -> Distribution:
        positive = others.distribution(eta, **own)
        if support is COUNT:
            positive = PositiveCounts(positive, tf.convert_to_tensor(eta), **own)
        return Hurdle(positive, {0: zero_probability}, 1, support)

    def of_counts(
        y: tf.Tensor, eta: tf.Tensor, zero_probability: tf.Tensor, **own: tf.Tensor
    ) -> tf.Tensor:
        assert others.log_density
        positive = others.log_density(y, eta, **own) - log1mexp(log_zero(eta, **own))
        share = tf.where(y > 0, 1 - zero_probability, zero_probability)
        return tf.math.log(share) + tf.sign(y) * positive

    shares, short = {"zero_probability": _share_of([0])}, of_counts if support is COUNT else None
    return _with_others(
        Family(distribution, "log", shares, support, log_density=short), others, [0]
    )


def _zero_one(
    eta: tf.Tensor, shape: tf.Tensor, zero_one_probability: tf.Tensor, one_probability: tf.Tensor
) -> Distribution:
    ones = zero_one_probability * one_probability
    shares: dict[float, tf.Tensor] = {0: zero_one_probability - ones, 1: ones}
    return Hurdle(BETA.distribution(eta, shape), shares, 0.5, _UNIT_INTERVAL)


def _zero_one_density(
    y: tf.Tensor,
    eta: tf.Tensor,
    shape: tf.Tensor,
    zero_one_probability: tf.Tensor,
    one_probability: tf.Tensor,
) -> tf.Tensor:
    is_inside, lgamma = (y > 0) & (y < 1), tf.math.lgamma
    inside = tf.where(is_inside, y, tf.constant(0.5, y.dtype))
    a, b = shape * tf.sigmoid(eta), shape * tf.sigmoid(-eta)
    beta = (a - 1) * tf.math.log(inside) + (b - 1) * tf.math.log1p(-inside)
    beta += lgamma(shape) - lgamma(a) - lgamma(b)
    at_end = zero_one_probability * tf.where(y > 0, one_probability, 1 - one_probability)
    share = tf.where(is_inside, 1 - zero_one_probability, at_end)
    return tf.math.log(share) + tf.cast(is_inside, y.dtype) * beta


ZERO_INFLATED_POISSON = _inflated(POISSON)
ZERO_INFLATED_NEGATIVE_BINOMIAL = _inflated(NEGATIVE_BINOMIAL)
HURDLE_POISSON = _hurdle(POISSON)
HURDLE_NEGATIVE_BINOMIAL = _hurdle(NEGATIVE_BINOMIAL)
HURDLE_GAMMA = _hurdle(GAMMA)
HURDLE_LOGNORMAL = _hurdle(LOGNORMAL)
_ENDS = {"zero_one_probability": _share_of([0, 1]), "one_probability": _share_of([1], [0, 1])}
ZERO_ONE_INFLATED_BETA = _with_others(
    Family(_zero_one, "logit", _ENDS, _UNIT_INTERVAL, log_density=_zero_one_density), BETA, [0, 1]
)
