"""Rejection sampling."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from tfbayes.ops import random
from tfbayes.ops.importance import draw_and_weigh

# Lets the exact k, rounded or in float32, pass at the point where the envelope touches.
ENVELOPE_SLACK = 1e-4


class RejectionResult(NamedTuple):
    draws: tf.Tensor
    ok: tf.Tensor
    num_accepted: tf.Tensor
    num_candidates: tf.Tensor
    max_log_ratio: tf.Tensor
    num_invalid: tf.Tensor


def accept(
    log_ratio: tf.Tensor, log_k: tf.Tensor, uniform: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """Which candidates to keep, and the probability with which each was kept."""
    probability = tf.exp(log_ratio - log_k)
    return uniform <= probability, probability


def rejection_sample(
    log_prob: Callable[[tf.Tensor], tf.Tensor],
    proposal: Any,
    num_draws: int,
    *,
    log_k: Any,
    seed: Any,
    max_candidates: int | None = None,
) -> RejectionResult:
    """Draw from the unnormalised, batched `log_prob` under the envelope `k * proposal`.

    `max_candidates` defaults to 1,000 for each draw.

    Returns:
        `draws`; `ok`; `num_accepted`; `num_candidates`; `max_log_ratio`, the smallest `log_k`
        that covers the candidates seen; and `num_invalid`, those at which `log_prob` was NaN or
        +inf. Where the envelope failed or a density was invalid, all draws are NaN. Where the
        candidates ran out, the missing ones are. `ok` says that none of this happened.
    """
    limit = min(max_candidates or 1000 * num_draws, 2**30)
    batch = min(max(2 * num_draws, 64), 2**18, limit)
    dtype = proposal.dtype
    log_k = tf.cast(tf.convert_to_tensor(log_k, dtype_hint=dtype), dtype)
    shape = [*proposal.batch_shape, *proposal.event_shape]

    def one_batch(seed: tf.Tensor, so_far: RejectionResult) -> tuple[tf.Tensor, RejectionResult]:
        seed, draw_seed, test_seed = random.split(seed, 3)
        candidates, log_ratio, num_invalid = draw_and_weigh(log_prob, proposal, batch, draw_seed)
        kept, _ = accept(log_ratio, log_k, random.uniform([batch], test_seed, dtype))
        counts = so_far.num_accepted + tf.cumsum(tf.cast(kept, tf.int32))
        # Shapes are static under XLA, so what is not kept lands in a spare last row.
        rows = tf.where(kept, tf.minimum(counts - 1, num_draws), num_draws)
        max_log_ratio = tf.maximum(so_far.max_log_ratio, tf.reduce_max(log_ratio))
        return seed, RejectionResult(
            draws=tf.tensor_scatter_nd_update(so_far.draws, rows[:, None], candidates),
            ok=so_far.ok & (max_log_ratio <= log_k + ENVELOPE_SLACK) & (num_invalid == 0),
            num_accepted=counts[-1],
            num_candidates=so_far.num_candidates + batch,
            max_log_ratio=max_log_ratio,
            num_invalid=so_far.num_invalid + num_invalid,
        )

    zero = tf.constant(0)
    nan, minus_inf = tf.constant(math.nan, dtype), tf.constant(-math.inf, dtype)
    empty = tf.fill([num_draws + 1, *shape], nan)
    start = RejectionResult(empty, tf.constant(True), zero, zero, minus_inf, zero)
    _, result = tf.while_loop(
        lambda _, so_far: so_far.ok & (so_far.num_accepted < num_draws),
        one_batch,
        (random.split(seed, 1)[0], start),
        maximum_iterations=limit // batch,
    )
    draws = tf.where(result.ok, result.draws[:num_draws], nan)
    return result._replace(draws=draws, ok=result.ok & (result.num_accepted >= num_draws))
