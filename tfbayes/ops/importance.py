"""Importance sampling."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from tfbayes.annotations import Distribution
from tfbayes.ops import random
from tfbayes.ops.batch import check_one_per_point, invalid_to_minus_inf, is_invalid, sum_trailing


class ImportanceResult(NamedTuple):
    draws: tf.Tensor
    log_weights: tf.Tensor
    log_evidence: tf.Tensor
    ess: tf.Tensor
    num_invalid: tf.Tensor


def weigh(log_target: tf.Tensor, log_proposal: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """The log weights, -inf where the target is NaN or +inf, and the count of such points."""
    num_invalid = tf.reduce_sum(tf.cast(is_invalid(log_target), tf.int32))
    return invalid_to_minus_inf(log_target - log_proposal), num_invalid


def draw_and_weigh(
    log_prob: Callable[[tf.Tensor], tf.Tensor], proposal: Distribution, count: int, seed: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    draws = proposal.sample(count, seed=seed)
    log_target = check_one_per_point(log_prob(draws), count)
    return draws, *weigh(log_target, sum_trailing(proposal.log_prob(draws)))


def importance_sample(
    log_prob: Callable[[tf.Tensor], tf.Tensor], proposal: Any, num_draws: int, *, seed: Any
) -> ImportanceResult:
    """Draw from `proposal` and weigh the draws by the unnormalised, batched `log_prob`.

    Returns:
        `draws`; `log_weights`, the log of target over proposal; `log_evidence`; `ess`; and
        `num_invalid`, the draws at which `log_prob` was NaN or +inf, which get no weight.
    """
    (seed,) = random.split(seed, 1)
    draws, log_weights, num_invalid = draw_and_weigh(log_prob, proposal, num_draws, seed)
    log_total = tf.reduce_logsumexp(log_weights)
    ess = tf.exp(-tf.reduce_logsumexp(2 * (log_weights - log_total)))
    return ImportanceResult(draws, log_weights, log_total - math.log(num_draws), ess, num_invalid)
