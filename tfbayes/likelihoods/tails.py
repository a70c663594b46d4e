"""The tails of TFP's distributions, in one table, and the densities and moments that rest on them.

Most of TFP's own are log(1 - cdf), which is flat or -inf from about 1e-7 in float32.
"""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
import scipy.special
import tensorflow as tf
import tensorflow_probability as tfp

from tfbayes.annotations import Distribution
from tfbayes.errors import private_member
from tfbayes.likelihoods import special
from tfbayes.likelihoods.distributions.base import Tailed
from tfbayes.likelihoods.special import IMPOSSIBLE, Tails, log1mexp, positive

tfd = tfp.distributions
log = tf.math.log

_DISTRIBUTION_MODULE = "tensorflow_probability.python.distributions.distribution"
# Around a distribution that is not TFP's own, `tfd.BatchBroadcast` makes an instance of its base.
BROADCAST = tfd.BatchBroadcast.__base__
_NODES, _WEIGHTS = scipy.special.roots_legendre(32)


def log_tail(distribution: Distribution, y: tf.Tensor, side: str) -> tf.Tensor:
    """The log probability of a value strictly "above" or "below" `y`, in float64.

    Raises `NotImplementedError` for a distribution with no CDF.
    """
    found = getattr(tails_of(distribution, _wide(y), side == "below"), side)
    return tf.where(found <= IMPOSSIBLE, _wide(-math.inf), found)


def is_discrete(distribution: Distribution) -> bool:
    """Whether `log_prob` is everywhere the log of a probability, and not of a density."""
    mixin = private_member(_DISTRIBUTION_MODULE, "DiscreteDistributionMixin")
    if isinstance(distribution, (mixin, tfd.Deterministic)) or not distribution.dtype.is_floating:
        return True
    if isinstance(distribution, tfd.Mixture):
        return all(map(is_discrete, distribution.components))
    inner = getattr(distribution, "distribution", None)
    inner = getattr(distribution, "components_distribution", inner)
    return isinstance(inner, tfd.Distribution) and is_discrete(inner)


def tails_of(d: Distribution, y: tf.Tensor, is_strict: tf.Tensor | bool) -> Tails:
    """With `is_strict`, a point mass at `y` counts as above it. Otherwise it counts as below."""
    if isinstance(d, Tailed):
        return d.log_tails(y, is_strict)
    for kind in type(d).__mro__:
        if kind in _CONTINUOUS:
            rule, *names = _CONTINUOUS[kind]
            return rule(y, *(_parameter(d, name) for name in names))
        if kind in _COUNTS:
            rule, *names = _COUNTS[kind]
            return rule(_count(y, is_strict), *(_parameter(d, name) for name in names))
    if isinstance(d, BROADCAST):
        return tails_of(d.distribution, y, is_strict)
    if isinstance(d, tfd.Deterministic):
        is_under = tf.where(is_strict, y <= _wide(d.loc), y < _wide(d.loc))
        return Tails(y, y).outside(is_under, ~is_under)
    if isinstance(d, tfd.Mixture):
        parts = zip(*(tails_of(each, y, is_strict) for each in d.components), strict=True)
        return _mixed(d.cat, Tails(*(tf.stack(each, -1) for each in parts)))
    if isinstance(d, tfd.MixtureSameFamily):
        each = tails_of(d.components_distribution, tf.expand_dims(y, -1), is_strict)
        return _mixed(d.mixture_distribution, each)
    if isinstance(d, tfd.TransformedDistribution):
        return _transformed(d, y, is_strict)
    if isinstance(d, tfd.FiniteDiscrete | tfd.Empirical):  # Their outcomes need not be whole.
        y -= 1e-5 * tf.cast(is_strict, y.dtype) * tf.maximum(tf.abs(y), 1)
    elif is_discrete(d):
        y = _count(y, is_strict)
    y = tf.cast(y, d.dtype)
    return Tails(_wide(d.log_cdf(y)), _wide(d.log_survival_function(y)))


def _wide(value: tf.Tensor | float) -> tf.Tensor:
    return tf.cast(tf.convert_to_tensor(value, dtype_hint=tf.float64), tf.float64)


def _parameter(distribution: Distribution, name: str) -> tf.Tensor:
    if name == "rate" and isinstance(distribution, tfd.Gamma) and distribution.rate is None:
        return tf.exp(_wide(distribution.log_rate))
    value = getattr(distribution, name)
    return _wide(value() if name.endswith("_parameter") else value)


def _count(y: tf.Tensor, is_strict: tf.Tensor | bool) -> tf.Tensor:
    """The largest whole number in the lower tail."""
    return tf.where(is_strict, -tf.floor(-y) - 1, tf.floor(y))


def _mixed(shares: Distribution, parts: Tails) -> Tails:
    log_shares = tf.nn.log_softmax(_wide(shares.logits_parameter()))
    return Tails(*(tf.reduce_logsumexp(each + log_shares, -1) for each in parts))


def _transformed(d: Distribution, y: tf.Tensor, is_strict: tf.Tensor | bool) -> Tails:
    falls = tf.logical_not(private_member(d.bijector, "_internal_is_increasing")())
    y = tf.cast(y, d.dtype)
    is_outside = ~tf.math.is_finite(d.bijector.inverse(y))
    inside = tf.stop_gradient(d.bijector.forward(0.5 * tf.ones_like(y)))
    before = _wide(d.bijector.inverse(tf.where(is_outside, inside, y)))
    tails = tails_of(d.distribution, before, tf.not_equal(is_strict, falls)).swapped(falls)
    return tails.outside(is_outside & (y < inside), is_outside & (y > inside))


def _standardised(tails: Callable[..., Tails]) -> Callable[..., Tails]:
    """A rule on `(y, loc, scale, *others)`, from one on `(z, *others)`."""
    return lambda y, loc, scale, *others: tails((y - loc) / scale, *others)


def _of_log(rule: Callable[..., Tails]) -> Callable[..., Tails]:
    """The rule of a positive variable, from that of its log."""
    return lambda y, *others: positive(y, lambda y: rule(log(y), *others))


def _of_logit(rule: Callable[..., Tails]) -> Callable[..., Tails]:
    """The rule of a proportion, from that of its logit."""

    def of_proportion(y: tf.Tensor, *others: tf.Tensor) -> Tails:
        inside = tf.where((y > 0) & (y < 1), y, _wide(0.5))
        return rule(log(inside) - tf.math.log1p(-inside), *others).outside(y <= 0, y >= 1)

    return of_proportion


def _gamma(y: tf.Tensor, shape: tf.Tensor, rate: tf.Tensor) -> Tails:
    return positive(y * rate, partial(special.gamma, shape))


def _inverse_gamma(y: tf.Tensor, shape: tf.Tensor, scale: tf.Tensor) -> Tails:
    return positive(y, lambda y: special.gamma(shape, scale / y).swapped())


def _half_normal(y: tf.Tensor, scale: tf.Tensor) -> Tails:
    return positive(y / scale, lambda z: special.from_above(special.log_ndtr(-z) + math.log(2)))


def _half_student(z: tf.Tensor, df: tf.Tensor) -> Tails:
    return positive(z, lambda z: special.beta(_wide(0.5), df / 2, 2 * log(z) - log(df)))


def _half_cauchy(z: tf.Tensor) -> Tails:
    return positive(z, lambda z: Tails(*(log(tf.atan(k) * 2 / math.pi) for k in (z, 1 / z))))


def _inverse_gaussian(y: tf.Tensor, mean: tf.Tensor, shape: tf.Tensor) -> Tails:
    def tails(y: tf.Tensor) -> Tails:
        root = tf.sqrt(shape / y)
        below, above = special.normal(root * (y / mean - 1))
        mirrored = 2 * shape / mean + special.log_ndtr(-root * (y / mean + 1))
        return Tails(below + tf.nn.softplus(mirrored - below), above + log1mexp(mirrored - above))

    return positive(y, tails)


def _power_law(z: tf.Tensor, shape: tf.Tensor, tails: Callable[[tf.Tensor], Tails]) -> Tails:
    """The `tails` at log(1 + shape z) / shape, as for the distributions of extremes."""
    is_flat, is_outside = tf.abs(shape) < 1e-8, shape * z <= -1
    power = tf.math.log1p(tf.where(is_outside, _wide(0), shape * z))
    x = tf.where(is_flat, z - shape * z * z / 2, power / tf.where(is_flat, _wide(1), shape))
    return tails(x).outside(is_outside & (z < 0), is_outside & (z > 0))


def _exponential(x: tf.Tensor) -> Tails:
    return positive(x, lambda x: special.from_above(-x))


def _gumbel(z: tf.Tensor) -> Tails:
    return special.of_log_hazard(-z).swapped()


def _scores(loc: tf.Tensor, scale: tf.Tensor, *bounds: tf.Tensor) -> list[tf.Tensor]:
    """Standardise bounds. An infinite one stays out of the gradient."""
    finite = [tf.where(tf.math.is_inf(each), tf.zeros_like(each), each) for each in bounds]
    pairs = zip(bounds, finite, strict=True)
    return [tf.where(tf.math.is_inf(each), each, (safe - loc) / scale) for each, safe in pairs]


def _truncated_normal(y: tf.Tensor, *parameters: tf.Tensor) -> Tails:
    low, high, z = _scores(*parameters, y)
    inside, whole = tf.minimum(tf.maximum(z, low), high), special.log_normal_mass(low, high)
    masses = special.log_normal_mass(low, inside), special.log_normal_mass(inside, high)
    return Tails(*(each - whole for each in masses)).outside(z <= low, z >= high)


def _binomial(k: tf.Tensor, trials: tf.Tensor, logit: tf.Tensor) -> Tails:
    tails = special.beta(tf.maximum(trials - k, 1), tf.maximum(k + 1, 1), -logit)
    return tails.outside(k < 0, k >= trials)


def _beta_binomial(k: tf.Tensor, trials: tf.Tensor, a: tf.Tensor, b: tf.Tensor) -> Tails:
    """By a sum over every count up to the most trials."""
    counts, lgamma = tf.range(tf.reduce_max(trials) + 1), tf.math.lgamma
    last, a, b = (each[..., None] for each in (trials, a, b))
    rest = tf.maximum(last - counts, 0)
    terms = lgamma(counts + a) - lgamma(counts + 1) + lgamma(rest + b) - lgamma(rest + 1)
    terms += lgamma(last + 1) - lgamma(last + a + b) + lgamma(a + b) - lgamma(a) - lgamma(b)
    sides = counts <= k[..., None], counts > k[..., None]
    kept = (tf.where(side & (counts <= last), terms, IMPOSSIBLE) for side in sides)
    return Tails(*(tf.reduce_logsumexp(each, -1) for each in kept))


def _ordinal(k: tf.Tensor, cutpoints: tf.Tensor, loc: tf.Tensor) -> Tails:
    tails = special.logistic(_entry(cutpoints, k) - loc)
    return tails.outside(k < 0, k >= cutpoints.shape[-1])


def _categorical(k: tf.Tensor, logits: tf.Tensor) -> Tails:
    is_below = tf.range(logits.shape[-1], dtype=k.dtype) <= tf.expand_dims(k, -1)
    terms = (tf.where(m, tf.nn.log_softmax(logits), IMPOSSIBLE) for m in (is_below, ~is_below))
    return Tails(*(tf.reduce_logsumexp(each, -1) for each in terms))


def _entry(values: tf.Tensor, place: tf.Tensor) -> tf.Tensor:
    """The entry at `place` along the last axis, or 0 if there is none."""
    is_chosen = tf.expand_dims(place, -1) == tf.range(values.shape[-1], dtype=place.dtype)
    return tf.reduce_sum(tf.where(is_chosen, values, tf.zeros((), values.dtype)), -1)


_normal, _logistic = _standardised(special.normal), _standardised(special.logistic)
_PLACE, _SHAPES = ("loc", "scale"), ("concentration1", "concentration0")

# Each row has a rule, and the names of the parameters that it takes after `y`.
_CONTINUOUS: dict[type, tuple] = {
    tfd.Normal: (_normal, *_PLACE),
    tfd.LogNormal: (_of_log(_normal), *_PLACE),
    tfd.LogitNormal: (_of_logit(_normal), *_PLACE),
    tfd.HalfNormal: (_half_normal, "scale"),
    tfd.TruncatedNormal: (_truncated_normal, *_PLACE, "low", "high"),
    tfd.Logistic: (_logistic, *_PLACE),
    tfd.LogLogistic: (_of_log(_logistic), *_PLACE),
    tfd.Laplace: (_standardised(lambda z: special.symmetric(z, _exponential)), *_PLACE),
    tfd.Cauchy: (_standardised(lambda z: special.symmetric(z, _half_cauchy)), *_PLACE),
    tfd.HalfCauchy: (_standardised(_half_cauchy), *_PLACE),
    tfd.StudentT: (
        _standardised(lambda z, df: special.symmetric(z, partial(_half_student, df=df))),
        *_PLACE,
        "df",
    ),
    tfd.HalfStudentT: (_standardised(_half_student), *_PLACE, "df"),
    tfd.Exponential: (lambda y, rate: _exponential(y * rate), "rate"),
    tfd.Gamma: (_gamma, "concentration", "rate"),
    tfd.Chi2: (lambda y, df: _gamma(y, df / 2, 0.5), "df"),
    tfd.InverseGamma: (_inverse_gamma, "concentration", "scale"),
    tfd.InverseGaussian: (_inverse_gaussian, "loc", "concentration"),
    tfd.Weibull: (
        _of_log(lambda log_y, shape, scale: special.of_log_hazard(shape * (log_y - log(scale)))),
        "concentration",
        "scale",
    ),
    tfd.Gumbel: (_standardised(_gumbel), *_PLACE),
    tfd.GeneralizedExtremeValue: (
        _standardised(partial(_power_law, tails=_gumbel)),
        *_PLACE,
        "concentration",
    ),
    tfd.GeneralizedPareto: (
        _standardised(partial(_power_law, tails=_exponential)),
        *_PLACE,
        "concentration",
    ),
    tfd.Pareto: (
        _of_log(lambda log_y, shape, scale: _exponential(shape * (log_y - log(scale)))),
        "concentration",
        "scale",
    ),
    tfd.Beta: (_of_logit(lambda logit, a, b: special.beta(a, b, logit)), *_SHAPES),
    tfd.Kumaraswamy: (
        _of_logit(lambda z, a, b: special.from_above(b * log1mexp(a * tf.math.log_sigmoid(z)))),
        *_SHAPES,
    ),
    tfd.Uniform: (
        lambda y, low, high: _of_logit(special.logistic)((y - low) / (high - low)),
        "low",
        "high",
    ),
}
# These rules take the largest count in the lower tail.
_COUNTS: dict[type, tuple] = {
    tfd.Poisson: (
        lambda k, rate: positive(k + 1, lambda shape: special.gamma(shape, tf.exp(rate)).swapped()),
        "log_rate_parameter",
    ),
    tfd.NegativeBinomial: (
        lambda k, shape, logit: positive(k + 1, lambda b: special.beta(shape, b, -logit)),
        "total_count",
        "logits_parameter",
    ),
    tfd.Geometric: (
        lambda k, logit: _exponential((k + 1) * tf.nn.softplus(logit)),
        "logits_parameter",
    ),
    tfd.Binomial: (_binomial, "total_count", "logits_parameter"),
    tfd.BetaBinomial: (_beta_binomial, "total_count", *_SHAPES),
    tfd.Bernoulli: (
        lambda k, logit: special.logistic(-logit).outside(k < 0, k >= 1),
        "logits_parameter",
    ),
    tfd.OrderedLogistic: (_ordinal, "cutpoints", "loc"),
    tfd.Categorical: (_categorical, "logits_parameter"),
}


def ordinal_log_prob(d: Distribution, y: tf.Tensor) -> tf.Tensor:
    """An `OrderedLogistic`'s log probability, as a product of tails and not their difference."""
    cutpoints = tf.convert_to_tensor(d.cutpoints)
    k, last, zero = tf.cast(y, cutpoints.dtype), cutpoints.shape[-1], tf.zeros((), cutpoints.dtype)
    lower, upper = _entry(cutpoints, k - 1), _entry(cutpoints, k)
    over = tf.where(k > 0, tf.math.log_sigmoid(d.loc - lower), zero)
    under = tf.where(k < last, tf.math.log_sigmoid(upper - d.loc), zero)
    gaps = cutpoints[..., :-1] - cutpoints[..., 1:]
    log_prob = over + under + _entry(log1mexp(gaps), k - 1)
    is_possible = (k >= 0) & (k <= last) & tf.reduce_all(gaps <= 0, -1)
    return tf.where(is_possible, log_prob, zero - math.inf)


def truncated_log_prob(d: Distribution, y: tf.Tensor) -> tf.Tensor:
    """A `TruncatedNormal`'s log density. TFP's has no gradient if a bound is infinite."""
    log_mass = special.log_normal_mass(*_scores(d.loc, d.scale, d.low, d.high))
    log_prob = tfd.Normal(d.loc, d.scale).log_prob(y) - log_mass
    return tf.where((y < d.low) | (y > d.high), tf.constant(-math.inf, y.dtype), log_prob)


def truncated_moments(d: Distribution) -> tuple[tf.Tensor, tf.Tensor]:
    """A `TruncatedNormal`'s mean and variance, by quadrature about its mode.

    The closed forms are differences of large terms when `loc` lies far outside the bounds.
    """
    mode = tf.minimum(tf.maximum(d.loc, d.low), d.high)
    slope = (mode - d.loc) / d.scale
    reach = 40 / (tf.sqrt(slope**2 + 40) + tf.abs(slope))  # The log density falls by 20 in it.
    low, high = _scores(mode, d.scale, d.low, d.high)
    low, high = tf.maximum(low, -reach)[..., None], tf.minimum(high, reach)[..., None]
    steps = low + (high - low) * ((1 + _NODES) / 2)
    shares = tf.nn.softmax(-steps * (slope[..., None] + steps / 2) + np.log(_WEIGHTS))
    shift = tf.reduce_sum(shares * steps, -1)
    variance = tf.reduce_sum(shares * tf.square(steps - shift[..., None]), -1)
    return mode + d.scale * shift, d.scale**2 * variance
