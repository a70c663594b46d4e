"""Zero density outside a support. Many TFP densities are finite there, or NaN."""

import math

import tensorflow as tf
import tensorflow_probability as tfp

from tfbayes.annotations import Bijector, Distribution

tfb, tfd = tfp.bijectors, tfp.distributions

# Supports that no parameter moves. Observations are checked against these once, on the host.
POSITIVE = (
    tfd.Chi,
    tfd.Chi2,
    tfd.Exponential,
    tfd.Gamma,
    tfd.GammaGamma,
    tfd.HalfNormal,
    tfd.InverseGamma,
    tfd.InverseGaussian,
    tfd.LogLogistic,
    tfd.LogNormal,
    tfd.NoncentralChi2,
    tfd.Weibull,
)
UNIT_INTERVAL = (tfd.Beta, tfd.ContinuousBernoulli, tfd.Kumaraswamy, tfd.LogitNormal)


def log_prob_inside(distribution: Distribution, y: tf.Tensor) -> tf.Tensor:
    """`distribution.log_prob(y)`, but -inf where `y` is outside a support that can move."""
    while isinstance(distribution, tfd.BatchBroadcast):
        distribution = distribution.distribution
    if isinstance(distribution, tfd.MixtureSameFamily | tfd.Mixture):
        return _mixture_log_prob(distribution, y)
    log_prob = distribution.log_prob(y)
    if isinstance(distribution, POSITIVE + UNIT_INTERVAL):
        return log_prob
    return unless_outside(is_outside(distribution, y), log_prob)


def unless_outside(outside: tf.Tensor | None, log_prob: tf.Tensor) -> tf.Tensor:
    impossible = tf.constant(-math.inf, log_prob.dtype)
    return log_prob if outside is None else tf.where(outside, impossible, log_prob)


def is_outside(distribution: Distribution, y: tf.Tensor) -> tf.Tensor | None:
    """A mask with the shape of `log_prob(y)`. None if there are no bounds, or none are known."""
    inner: Distribution = getattr(distribution, "distribution", None)
    if isinstance(distribution, tfd.BatchBroadcast):
        return is_outside(inner, y)
    if isinstance(distribution, tfd.Independent):
        count = distribution.event_shape.rank - inner.event_shape.rank
        return _any(is_outside(inner, y), range(-count, 0))
    if isinstance(distribution, tfd.Sample):
        # The repeats lie between the batch and the event axes, and only leading axes broadcast.
        first, rank = y.shape.rank - distribution.event_shape.rank, y.shape.rank
        repeats = list(range(first, rank - inner.event_shape.rank))
        moved = tf.transpose(y, repeats + [axis for axis in range(rank) if axis not in repeats])
        return _any(is_outside(inner, moved), range(len(repeats)))
    if isinstance(distribution, tfd.Masked):
        outside = is_outside(inner, y)
        return None if outside is None else outside & distribution.validity_mask
    if type(distribution).__name__.strip("_") == "TransformedDistribution":  # Not its subclasses.
        before = distribution.bijector.inverse(tf.identity(y))
        unreached = _any(tf.math.is_nan(before), range(-inner.event_shape.rank, 0))
        outside = is_outside(inner, before)
        return unreached if outside is None else unreached | outside
    bijector = _onto_interval(distribution)
    return None if bijector is None else tf.math.is_nan(bijector.inverse(tf.identity(y)))


def _any(mask: tf.Tensor | None, axes: range) -> tf.Tensor:
    return None if mask is None else tf.reduce_any(mask, tf.constant(list(axes), tf.int32))


def _onto_interval(distribution: Distribution) -> Bijector | None:
    """The bijector onto a scalar distribution's support, if that is bounded. Angles are not."""
    if distribution.event_shape.rank or isinstance(distribution, tfd.VonMises):
        return None
    try:
        bijector = distribution.experimental_default_event_space_bijector()
    except NotImplementedError:
        return None
    return None if isinstance(bijector, tfb.Identity) else bijector


def _mixture_log_prob(mixture: Distribution, y: tf.Tensor) -> tf.Tensor:
    is_one_family = isinstance(mixture, tfd.MixtureSameFamily)
    parts = [mixture.components_distribution] if is_one_family else mixture.components
    value = tf.expand_dims(y, -1 - mixture.event_shape.rank) if is_one_family else y
    masks = [is_outside(part, value) for part in parts]
    # A spike is a mass and not a density, so its mixture is no sum of densities.
    if all(mask is None for mask in masks) or has_spike(mixture):
        return mixture.log_prob(y)
    terms = []
    for part, outside in zip(parts, masks, strict=True):
        inside = value
        if outside is not None and (bijector := _onto_interval(part)) is not None:
            # A NaN outside would reach the gradient, although its term is dropped.
            inside = tf.where(outside, tf.stop_gradient(bijector.forward(0 * value)), value)
        terms.append(unless_outside(outside, part.log_prob(inside)))
    shares = mixture.mixture_distribution if is_one_family else mixture.cat
    if not is_one_family:
        terms = [tf.stack(terms, -1)]
    return tf.reduce_logsumexp(terms[0] + tf.nn.log_softmax(shares.logits_parameter()), -1)


def has_spike(distribution: Distribution) -> bool:
    parts = distribution.components if isinstance(distribution, tfd.Mixture) else ()
    return any(isinstance(part, tfd.Deterministic) for part in parts)
