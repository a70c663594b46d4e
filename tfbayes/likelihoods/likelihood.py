"""`Likelihood`: the distribution of `y` at given parameters, and each row's log likelihood."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp

from tfbayes.annotations import Distribution, Nest, Values
from tfbayes.data.rows.nests import Batch, length
from tfbayes.errors import ModelError
from tfbayes.likelihoods.distributions.base import Tailed
from tfbayes.likelihoods.special import log1mexp
from tfbayes.likelihoods.support import log_prob_inside, unwrapped
from tfbayes.likelihoods.tails import is_discrete, log_tail
from tfbayes.runtime.compiled.program import ProgramCache

tfd = tfp.distributions


@dataclass(frozen=True)
class Likelihood:
    """The distribution of `y`, given one point of the parameters and some rows of `x`.

    Attributes:
        function: Graph code from `(values, x, constants)` to a TFP distribution.
        row_shape: The shape of one row of `y`.
        constants: Tensors that do not vary by row. They are arguments of every program, so that
            new values need no new compile.
        read_y: Turns a user's `y` into a tensor of [row, *row_shape].
        cache: Holds the programs that are compiled from `function`.
        is_observed: Maps `x` to a mask like `y`, if some values do not count, as padded steps do
            not. A `y` that has passed through `with_gaps` has NaN there.
        most_rows: The most rows to evaluate at once.
        own_rows: The number of training rows, if `function` may close over a value for each.
        is_of_network: Whether it holds a Keras network, whose large products TensorFlow maps.
        closed_form: Graph code for each row's unweighted log likelihood, if that is shorter.
    """

    function: Callable[[Values, Nest, Nest], Distribution]
    row_shape: tuple[int, ...]
    constants: Nest
    read_y: Callable[[Any], tf.Tensor]
    cache: ProgramCache
    is_observed: Callable[[Nest], np.ndarray] | None = None
    most_rows: int = 2**31
    own_rows: int | None = None
    is_of_network: bool = False
    closed_form: Callable[[Values, Batch], tf.Tensor] | None = None

    @property
    def has_gaps(self) -> bool:
        return self.is_observed is not None

    def with_gaps(self, x: Nest, y: np.ndarray) -> np.ndarray:
        if self.is_observed is None:
            return y
        return np.where(self.is_observed(x).reshape(y.shape), y, np.nan)

    def distribution(self, values: Values, x: Nest, constants: Nest) -> Distribution:
        """The distribution of `y`, with the rows of `x` as its first batch axis."""
        return by_row(self.function(values, x, constants), length(x), self.row_shape)

    def log_prob(self, values: Values, data: Nest) -> tf.Tensor:
        """The log likelihood of each row of `data`, which holds rows and `constants`."""
        if self.closed_form:
            log_prob = self.closed_form(values, data)
        else:
            distribution = self.distribution(values, data["x"], data["constants"])
            log_prob = observed_log_prob(distribution, data, self.has_gaps)
        if "row_weights" not in data:
            return log_prob
        return log_prob * tf.cast(data["row_weights"], log_prob.dtype)


def by_row(distribution: Distribution, num_rows: int, row_shape: tuple[int, ...]) -> Distribution:
    """`distribution` with the rows as its first batch axis, each a value of `row_shape`'s size.

    Anything else is refused: a mean of shape (n, 1) against a `y` of shape (n,) would otherwise
    broadcast to (n, n) without a word.
    """
    if not isinstance(distribution, tfd.Distribution):
        raise ModelError(
            "likelihood(params, x) must return the TFP distribution of y, such as "
            f"tfd.Normal(mean, scale), not {type(distribution).__name__}."
        )
    require_known_shape(distribution, "The likelihood")
    while isinstance(distribution, tfd.Independent):
        distribution = distribution.distribution
    if isinstance(distribution, tfd.Sample) and distribution.batch_shape == ():
        repeats = tuple(np.atleast_1d(tf.get_static_value(distribution.sample_shape)))
        if repeats == (num_rows,):
            distribution = distribution.distribution
    batch, event = tuple(distribution.batch_shape), tuple(distribution.event_shape)
    if batch[:1] == (num_rows,) and math.prod(batch[1:] + event) == math.prod(row_shape):
        return distribution
    if batch + event == row_shape or math.prod(batch + event) == math.prod(row_shape) == 1:
        return tfd.BatchBroadcast(distribution, to_shape=(num_rows, *batch))
    raise ModelError(
        f"The likelihood has batch shape {batch} and event shape {event}, but y has shape "
        f"{(num_rows, *row_shape)}. It needs one batch member for each row. Look for a column of "
        "shape (n, 1) added to a vector of shape (n,). For rows that depend on one another, as in "
        "a Gaussian process, use joint_model."
    )


def require_known_shape(distribution: Distribution, what: str) -> None:
    if None in (distribution.batch_shape.rank, distribution.event_shape.rank):
        raise ModelError(
            f"{what} is a {type(distribution).__name__} distribution that does not state its "
            "shape. Write its log density in a Target."
        )


def row_log_prob(distribution: Distribution, y: tf.Tensor, has_gaps: bool = False) -> tf.Tensor:
    """The log likelihood of each row, for a distribution from `by_row`.

    With `has_gaps`, a NaN in `y` is a value that was not observed, and counts for nothing.
    """
    y = tf.reshape(y, (*distribution.batch_shape, *distribution.event_shape))
    if has_gaps:
        gaps = tf.math.is_nan(y)
        # Any value in the support will do. NaN would reach the gradient.
        y = tf.where(gaps, tf.ones_like(y), y)
    log_prob = log_prob_inside(distribution, tf.cast(y, distribution.dtype))
    if log_prob.shape != distribution.batch_shape:  # A flat density may give one number for all.
        log_prob = tf.broadcast_to(log_prob, distribution.batch_shape)
    if has_gaps:
        gaps = tf.reduce_any(gaps, tf.range(log_prob.shape.rank, y.shape.rank))
        log_prob = tf.where(gaps, tf.zeros_like(log_prob), log_prob)
    return tf.reduce_sum(log_prob, list(range(1, log_prob.shape.rank)))


def observed_log_prob(distribution: Distribution, rows: Batch, has_gaps: bool) -> tf.Tensor:
    """Each row's unweighted log likelihood, whether `y` is exact, censored or a soft label."""
    if "soft_labels" in rows:
        return _soft_log_prob(unwrapped(distribution), rows["soft_labels"], rows["y"])
    if {"above", "below"} & rows.keys():
        return _censored_log_prob(distribution, rows)
    return row_log_prob(distribution, rows["y"], has_gaps)


def _soft_log_prob(distribution: Distribution, labels: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    """Minus the cross-entropy. `y` has NaN at the steps that do not count."""
    logits = tf.reshape(distribution.logits_parameter(), labels.shape)
    if isinstance(distribution, tfd.Bernoulli):
        terms = -tf.nn.sigmoid_cross_entropy_with_logits(labels, logits)
    else:
        terms = tf.reduce_sum(labels * tf.nn.log_softmax(logits), -1)
    terms = tf.where(tf.math.is_nan(y), tf.zeros_like(y), tf.reshape(terms, y.shape))
    return tf.reduce_sum(terms, list(range(1, y.shape.rank)))


def _censored_log_prob(distribution: Distribution, rows: Batch) -> tf.Tensor:
    own, y = unwrapped(distribution), tf.convert_to_tensor(rows["y"])
    if y.shape.rank != 1 or distribution.event_shape.rank:
        raise ModelError("censored needs a y of one number a row. Leave it out, or use a Target.")
    y = tf.reshape(y, distribution.batch_shape)
    masks = {side: tf.reshape(rows[side], y.shape) for side in ("above", "below") if side in rows}
    # A term that a row does not use is taken at the middle, as an infinite one spoils the gradient.
    middle = _middle(own, y)
    exact = y if is_discrete(own) else tf.where(tf.reduce_any([*masks.values()], 0), middle, y)
    log_prob = row_log_prob(distribution, exact)
    for side, applies in masks.items():
        mass = _tail(own, tf.where(applies, y, middle), side)
        if side == "above" and "upper" in rows:
            is_closed = rows["upper"] > rows["y"]
            beyond = _tail(own, tf.where(is_closed, rows["upper"], middle), side)
            gap = tf.where(is_closed, beyond - mass, -tf.ones_like(mass))
            mass += tf.where(is_closed, log1mexp(gap), tf.zeros_like(mass))
        log_prob = tf.where(rows[side], tf.cast(mass, log_prob.dtype), log_prob)
    return log_prob - _tail(own, rows["entry"], "above") if "entry" in rows else log_prob


def _tail(distribution: Distribution, y: tf.Tensor, side: str) -> tf.Tensor:
    try:
        return tf.reshape(log_tail(distribution, y, side), [-1])
    except NotImplementedError as error:
        raise ModelError(
            f"censored needs the CDF of the {type(distribution).__name__} likelihood, which TFP "
            "does not give. Choose another distribution."
        ) from error


def _middle(distribution: Distribution, y: tf.Tensor) -> tf.Tensor:
    if isinstance(distribution, Tailed):  # Its terms are finite, and its mean may be expensive.
        return y
    try:
        is_truncated = isinstance(distribution, tfd.TruncatedNormal)
        mean = tf.cast(distribution.mode() if is_truncated else distribution.mean(), y.dtype)
    except NotImplementedError:
        return y
    return tf.where(tf.math.is_finite(mean), tf.stop_gradient(mean), y)
