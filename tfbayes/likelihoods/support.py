"""Observations outside their support, where many TFP densities are finite or NaN, not zero."""

import math

import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp

from tfbayes.annotations import Bijector, Distribution
from tfbayes.errors import ModelError
from tfbayes.likelihoods import tails
from tfbayes.likelihoods.distributions.base import Tailed
from tfbayes.likelihoods.families.family import REAL, Outcome, Support

tfb, tfd = tfp.bijectors, tfp.distributions

# Supports that no parameter moves. Observations are checked against these once, on the host.
_GAMMAS = (tfd.Chi, tfd.Chi2, tfd.Exponential, tfd.Gamma, tfd.GammaGamma, tfd.InverseGamma)
_NORMALS = (tfd.HalfNormal, tfd.InverseGaussian, tfd.LogNormal, tfd.NoncentralChi2)
_POSITIVE = (*_GAMMAS, *_NORMALS, tfd.LogLogistic, tfd.Weibull)
_UNIT_INTERVAL = (tfd.Beta, tfd.ContinuousBernoulli, tfd.Kumaraswamy, tfd.LogitNormal)
# How far from 1 the sum or the length of a vector may be, if it was rounded to two decimals.
_ROUNDED = 0.03


def outcome_of(distribution: Distribution) -> Outcome:
    if type(distribution) in (tfd.Categorical, tfd.OrderedLogistic):
        return "categorical"
    return "bernoulli" if type(distribution) is tfd.Bernoulli else "numeric"


def check_support(distribution: Distribution, y: np.ndarray, stated: Support | None = None) -> None:
    """Refuse a `y` outside a family's `stated` support, or else outside the distribution's."""
    distribution = unwrapped(distribution)
    whole, positive = (y == np.round(y)) & (y >= 0), y >= 0
    stated = distribution.stated_support if isinstance(distribution, Tailed) else stated
    if stated and stated is not REAL:
        valid, expected = stated.contains(y), stated.words
    elif isinstance(distribution, tfd.Bernoulli):
        valid, expected = (y == 0) | (y == 1), "0 or 1"
    elif isinstance(distribution, tfd.Categorical):
        scores = distribution.probs if distribution.logits is None else distribution.logits
        last = scores.shape[-1] - 1
        valid, expected = whole & (y <= last), f"a class from 0 to {last}"
    elif isinstance(distribution, tfd.OrderedLogistic):
        last = distribution.cutpoints.shape[-1]
        valid, expected = whole & (y <= last), f"a class from 0 to {last}"
    elif isinstance(distribution, tfd.Binomial | tfd.BetaBinomial):
        most = distribution.total_count
        most = np.inf if tf.is_symbolic_tensor(most) else np.squeeze(most)
        valid, expected = whole & (y <= most), "a count no larger than total_count"
    elif isinstance(distribution, tfd.Poisson | tfd.NegativeBinomial | tfd.Geometric):
        valid, expected = whole, "a count"
    elif isinstance(distribution, _POSITIVE):
        valid, expected = positive, "positive"
    elif isinstance(distribution, _UNIT_INTERVAL):
        valid, expected = positive & (y <= 1), "between 0 and 1"
    elif isinstance(distribution, tfd.Dirichlet | tfd.FlatDirichlet | tfd.RelaxedOneHotCategorical):
        valid = positive & (np.abs(y.sum(-1, keepdims=True) - 1) < _ROUNDED)
        expected = "one of shares that add up to 1"
    elif isinstance(distribution, tfd.ExpRelaxedOneHotCategorical):
        valid = np.abs(np.exp(y).sum(-1, keepdims=True) + 0 * y - 1) < _ROUNDED
        expected = "the log of one of shares that add up to 1"
    elif isinstance(distribution, tfd.VonMisesFisher | tfd.PowerSpherical | tfd.SphericalUniform):
        valid = np.abs(np.linalg.norm(y, axis=-1, keepdims=True) + 0 * y - 1) < _ROUNDED
        expected = "part of a vector of length 1"
    else:
        return
    valid |= np.isnan(y)  # A step that a network masks.
    if not valid.all():
        place = tuple(np.argwhere(~valid)[0])
        raise ModelError(
            f"y is {y[place]:g} in row {place[0]}, but under the {type(distribution).__name__} "
            f"likelihood it must be {expected}. Correct the data or change the likelihood."
        )


def check_classes(distribution: Distribution, name: str, is_ordered: bool) -> None:
    """Refuse a likelihood that would take labels' codes for measurements, counts or ranks."""
    distribution = unwrapped(distribution)
    while isinstance(distribution, tfd.Masked):
        distribution = distribution.distribution
    kind = type(distribution).__name__
    if not (isinstance(distribution, tfd.Bernoulli) or distribution.dtype.is_integer):
        raise ModelError(
            f"Column '{name}' holds labels, but the likelihood is a {kind}. Use a Bernoulli or a "
            "Categorical, or convert the column to numbers."
        )
    if isinstance(distribution, tfd.OrderedLogistic | tfd.StoppingRatioLogistic) and not is_ordered:
        raise ModelError(
            f"Column '{name}' holds text, which has no order, but the {kind} likelihood needs one. "
            "Give its levels from lowest to highest, as in astype(pd.CategoricalDtype(['low', "
            "'medium', 'high'], ordered=True))."
        )


def unwrapped(distribution: Distribution) -> Distribution:
    """A distribution without the `BatchBroadcast` that `by_row` may have put around it."""
    while isinstance(distribution, tails.BROADCAST):
        distribution = distribution.distribution
    return distribution


def log_prob_inside(distribution: Distribution, y: tf.Tensor) -> tf.Tensor:
    """`distribution.log_prob(y)`, but -inf where `y` is outside a support that can move."""
    distribution = unwrapped(distribution)
    if isinstance(distribution, tfd.MixtureSameFamily | tfd.Mixture):
        return _mixture_log_prob(distribution, y)
    if type(distribution) is tfd.OrderedLogistic:
        return tails.ordinal_log_prob(distribution, y)
    if type(distribution) is tfd.TruncatedNormal:
        return tails.truncated_log_prob(distribution, y)
    log_prob = distribution.log_prob(y)
    if isinstance(distribution, _POSITIVE + _UNIT_INTERVAL):
        return log_prob
    return unless_outside(is_outside(distribution, y), log_prob)


def unless_outside(outside: tf.Tensor | None, log_prob: tf.Tensor) -> tf.Tensor:
    impossible = tf.constant(-math.inf, log_prob.dtype)
    return log_prob if outside is None else tf.where(outside, impossible, log_prob)


def is_outside(distribution: Distribution, y: tf.Tensor) -> tf.Tensor | None:
    """Where `y` is outside the support, shaped like `log_prob(y)`. None if it has no bounds."""
    distribution = unwrapped(distribution)
    inner: Distribution = getattr(distribution, "distribution", None)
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
    # A point mass is not a density, so its mixture is no sum of densities.
    if all(mask is None for mask in masks) or has_point_mass(mixture):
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


def has_point_mass(distribution: Distribution) -> bool:
    parts = distribution.components if isinstance(distribution, tfd.Mixture) else ()
    return any(isinstance(part, tfd.Deterministic) for part in parts)


def is_probability(distribution: Distribution, y: np.ndarray) -> np.ndarray:
    """For each value of `y`, whether its likelihood is a probability, and not a density."""
    distribution = unwrapped(distribution)
    if isinstance(distribution, Tailed):
        return np.isin(y, distribution.atoms) | tails.is_discrete(distribution)
    if tails.is_discrete(distribution) or not has_point_mass(distribution):
        return np.full(y.shape, tails.is_discrete(distribution))
    parts = (each for each in distribution.components if isinstance(each, tfd.Deterministic))
    atoms = [getattr(distribution, "inflated_loc", each.loc) for each in parts]
    known = [each for each in map(tf.get_static_value, atoms) if each is not None]
    return np.isin(y, np.concatenate([[], *map(np.ravel, known)]))
