"""Families of classes: two, several in order, or several without one."""

import math

import tensorflow as tf
import tensorflow_probability as tfp

from tfbayes.likelihoods.families.family import Auxiliary, Family, Support, diagonal_root

tfd = tfp.distributions


def _categorical_root(logits: tf.Tensor) -> tf.Tensor:
    p = tf.nn.softmax(logits)
    roots = tf.linalg.diag(tf.sqrt(p)) - p[..., None] * tf.sqrt(p)[..., None, :]
    if p.shape.rank == 2:
        return roots
    count, classes = math.prod(p.shape[1:-1]), p.shape[-1]  # A block for each step or head.
    blocks = tf.reshape(roots, [-1, count, classes, 1, classes])
    spread = blocks * tf.eye(count, dtype=p.dtype)[:, None, :, None]
    return tf.reshape(spread, [-1, count * classes, count * classes])


BERNOULLI = Family(
    lambda eta: tfd.Bernoulli(logits=eta, dtype=eta.dtype),
    "logit",
    support=Support(lambda y: (y == 0) | (y == 1), "0 or 1"),
    classes="two",
    information_root=lambda eta: diagonal_root(tf.sqrt(tf.sigmoid(eta) * tf.sigmoid(-eta))),
    log_density=lambda y, eta: y * eta - tf.nn.softplus(eta),
)
ORDINAL = Family(
    lambda eta, cutpoints: tfd.OrderedLogistic(cutpoints, eta),
    "logit",
    classes="ordered",
    needs="cutpoints",
)
# A network's. Each has the same wide prior, so that sorted draws of it are the ordered prior's.
CUTPOINTS = Auxiliary(lambda response: 0.0, lambda like: tfd.Normal(0 * like, 10.0), "increasing")
CATEGORICAL = Family(
    lambda eta: tfd.Categorical(logits=eta),
    "logit",
    classes="unordered",
    information_root=_categorical_root,
    outputs_per_value=None,
    has_one_link=True,
)
