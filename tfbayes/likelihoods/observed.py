"""The log likelihood of what a row says of `y`: its value, a bound on it, or shares of classes."""

import tensorflow as tf
import tensorflow_probability as tfp

from tfbayes.annotations import Distribution, Nest
from tfbayes.errors import ModelError
from tfbayes.likelihoods.by_row import row_log_prob, unwrapped

tfd = tfp.distributions

_COUNTS = (tfd.Poisson, tfd.NegativeBinomial, tfd.Binomial, tfd.Geometric)


def observed_log_prob(
    distribution: Distribution, rows: dict[str, Nest], has_gaps: bool
) -> tf.Tensor:
    """The unweighted log likelihood of each row, for a distribution from `by_row`."""
    if "soft_labels" in rows:
        return _soft_log_prob(unwrapped(distribution), rows["soft_labels"], rows["y"])
    log_prob = row_log_prob(distribution, rows["y"], has_gaps)
    for side in ("above", "below"):
        if side in rows:
            beyond = _log_tail(distribution, rows["y"], rows[side], side)
            log_prob = tf.where(rows[side], beyond, log_prob)
    return log_prob


def _soft_log_prob(distribution: Distribution, labels: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    """Minus the cross-entropy. `y` has NaN at the steps that do not count."""
    logits = tf.reshape(distribution.logits_parameter(), labels.shape)
    if isinstance(distribution, tfd.Bernoulli):
        terms = -tf.nn.sigmoid_cross_entropy_with_logits(labels, logits)
    else:
        terms = tf.reduce_sum(labels * tf.nn.log_softmax(logits), -1)
    terms = tf.where(tf.math.is_nan(y), tf.zeros_like(y), tf.reshape(terms, y.shape))
    return tf.reduce_sum(terms, list(range(1, y.shape.rank)))


def _log_tail(distribution: Distribution, y: tf.Tensor, applies: tf.Tensor, side: str) -> tf.Tensor:
    own = unwrapped(distribution)
    if y.shape.rank != 1 or distribution.event_shape.rank:
        raise ModelError("censored needs a y of one number a row. Leave it out, or use a Target.")
    y = tf.reshape(tf.cast(y, own.dtype), distribution.batch_shape)
    applies = tf.reshape(applies, y.shape)
    if isinstance(own, _COUNTS) and side == "below":
        y -= 1
    if isinstance(own, tfd.Weibull):  # TFP goes by way of the CDF, which rounds to 1.
        hazard = tf.exp(own.concentration * tf.math.log(y / own.scale))
        return tf.reshape(-hazard if side == "above" else tfp.math.log1mexp(hazard), [-1])
    try:
        # Other rows are moved to the middle, since an infinite term there would spoil the gradient.
        y = tf.where(applies, y, _middle(own, y))
        mass = own.log_survival_function(y) if side == "above" else own.log_cdf(y)
    except NotImplementedError as error:
        raise ModelError(
            f"censored needs the CDF of the {type(own).__name__} likelihood, which TFP does not "
            "give. Choose another distribution."
        ) from error
    return tf.reshape(mass, [-1])


def _middle(distribution: Distribution, y: tf.Tensor) -> tf.Tensor:
    try:
        mean = tf.stop_gradient(distribution.mean())
    except NotImplementedError:
        return y
    return tf.where(tf.math.is_finite(mean), mean, y)
