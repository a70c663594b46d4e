"""The Metropolis-Hastings decision."""

from typing import NamedTuple

import tensorflow as tf

from tfbayes.annotations import Nest
from tfbayes.ops.batch import invalid_to_minus_inf, is_invalid, select


class Decision(NamedTuple):
    is_accepted: tf.Tensor
    log_accept_ratio: tf.Tensor
    is_invalid: tf.Tensor

    @property
    def probability(self) -> tf.Tensor:
        return tf.exp(tf.minimum(self.log_accept_ratio, 0))


def hastings_correction(log_forward: tf.Tensor, log_backward: tf.Tensor) -> tf.Tensor:
    """log q(x | x') - log q(x' | x), where the move goes forward from x to x'."""
    return log_backward - log_forward


def step(
    current: tuple[Nest, tf.Tensor],
    proposed: tuple[Nest, tf.Tensor],
    log_correction: tf.Tensor | float,
    log_uniform: tf.Tensor,
) -> tuple[tuple[Nest, tf.Tensor], Decision]:
    """Accept or reject a proposed (state, log density) pair, for each chain by itself."""
    log_ratio = invalid_to_minus_inf(proposed[1] - current[1] + log_correction)
    accepted = log_uniform <= log_ratio
    decision = Decision(accepted, log_ratio, is_invalid(proposed[1]))
    return select(accepted, proposed, current), decision
