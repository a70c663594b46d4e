"""The No-U-Turn sampler: iterative, multinomial, with all chains doubling in lockstep."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import tensorflow as tf

from tfbayes.annotations import Nest
from tfbayes.ops import random
from tfbayes.ops.batch import invalid_to_minus_inf, is_invalid, select
from tfbayes.ops.mcmc import hamiltonian
from tfbayes.ops.mcmc.hamiltonian import PhasePoint, Point, Transition, ValueAndGradient
from tfbayes.ops.mcmc.metric import Metric

MAX_DEPTH = 10


class _Tree(NamedTuple):
    choice: tuple[Point, tf.Tensor]  # The point drawn so far, and its energy.
    log_weight: tf.Tensor
    momentum_sum: tf.Tensor
    growing: tf.Tensor


class _Stats(NamedTuple):
    acceptance: tf.Tensor
    leaves: tf.Tensor
    diverging: tf.Tensor
    invalid: tf.Tensor


def step(
    density: ValueAndGradient,
    metric: Metric,
    point: Point,
    step_size: tf.Tensor,
    max_depth: tf.Tensor,
    momentum: tf.Tensor,
    seed: tf.Tensor,
) -> tuple[Point, Transition, tf.Tensor]:
    """One NUTS transition. Also returns each chain's tree depth."""
    start = hamiltonian.launch(metric, point, momentum)
    start_energy = start.energy
    chains, dtype = point.log_prob.shape, point.log_prob.dtype
    no_weight = tf.fill(chains, tf.constant(-math.inf, dtype))

    def double(
        level: tf.Tensor, tree: _Tree, ends: tuple[PhasePoint, ...], stats: _Stats, depth: tf.Tensor
    ) -> tuple:
        coins = random.uniform([2, *chains], seed + tf.stack([level, 0]), dtype)
        forward = coins[0] <= 0.5
        tip = select(forward, ends[1], ends[0])
        size = tf.where(forward, step_size, -step_size)[:, None]
        leapfrog = partial(hamiltonian.leapfrog, density, metric, step=size)
        empty = _Tree((tip.point, start_energy), no_weight, tf.zeros_like(momentum), tree.growing)
        branch, tip, stats = _grow_branch(leapfrog, empty, tip, level, stats, seed)
        ends = select(forward, (ends[0], tip), (tip, ends[1]))
        # Biased progressive sampling: favouring the new half moves further, and is still valid.
        jump = branch.growing & (tf.math.log(coins[1]) <= branch.log_weight - tree.log_weight)
        momentum_sum = tree.momentum_sum + branch.momentum_sum
        log_weight = _log_add(tree.log_weight, branch.log_weight)
        growing = branch.growing & ~_is_u_turn(ends[0].momentum, ends[1].momentum, momentum_sum)
        grown = _Tree(select(jump, branch.choice, tree.choice), log_weight, momentum_sum, growing)
        return level + 1, grown, ends, stats, depth + tf.cast(tree.growing, tf.int32)

    zeros, counts, no = (tf.zeros(chains, kind) for kind in (dtype, tf.int32, tf.bool))
    root = _Tree((point, start_energy), zeros, momentum, ~no)
    _, tree, _, stats, depth = tf.while_loop(
        lambda level, tree, *_: (level < max_depth) & tf.reduce_any(tree.growing),
        double,
        (0, root, (start, start), _Stats(zeros, counts, no, no), counts),
    )
    point, energy = tree.choice
    acceptance = stats.acceptance / tf.cast(stats.leaves, dtype)
    transition = Transition(acceptance, stats.diverging, energy, stats.leaves, stats.invalid)
    return point, transition, depth


def _grow_branch(
    leapfrog: Callable, empty: _Tree, tip: PhasePoint, level: tf.Tensor, stats: _Stats, seed: Nest
) -> tuple[_Tree, PhasePoint, _Stats]:
    """Take 2 ** `level` leapfrog steps from `tip`. A chain stops at a divergence or a U-turn.

    The `empty` branch holds the energy at the start of the whole trajectory.
    """
    start_energy, num_leaves = empty.choice[1], tf.bitwise.left_shift(1, level)
    dtype = start_energy.dtype

    def add_leaf(
        leaf: tf.Tensor, branch: _Tree, before: PhasePoint, stats: _Stats, starts: tf.TensorArray
    ) -> tuple:
        tip = leapfrog(before)
        gain = invalid_to_minus_inf(start_energy - tip.energy)
        diverged = gain < -hamiltonian.MAX_ENERGY_ERROR
        live = branch.growing
        log_weight = _log_add(branch.log_weight, gain)
        coin = random.log_uniform(gain.shape, seed + tf.stack([level, 1 + leaf]), dtype)
        momentum_sum = branch.momentum_sum + tip.momentum
        # A subtree starts at an even leaf, and no two open ones have the same count of set bits.
        slot = _count_bits(leaf // 2)
        row = tf.where(leaf % 2 == 0, slot, MAX_DEPTH)
        starts = starts.write(row, tf.stack([tip.momentum, branch.momentum_sum]))

        def check_subtree(closed: tf.Tensor, turned: tf.Tensor) -> tuple:
            first, sum_before = tf.unstack(starts.read(slot - closed), 2)
            return closed + 1, turned | _is_u_turn(first, tip.momentum, momentum_sum - sum_before)

        num_closed = _count_bits(tf.bitwise.bitwise_xor(leaf, leaf + 1)) - 1
        _, stopped = tf.while_loop(lambda done, _: done < num_closed, check_subtree, (0, diverged))
        choice = select(coin <= gain - log_weight, (tip.point, tip.energy), branch.choice)
        # A NaN or +inf at the end of a divergence is no fault of the density.
        was_stable = tf.abs(before.energy - start_energy) < 2.0
        stats = _Stats(
            acceptance=stats.acceptance + tf.cast(live, dtype) * tf.exp(tf.minimum(gain, 0)),
            leaves=stats.leaves + tf.cast(live, tf.int32),
            diverging=stats.diverging | (live & diverged),
            invalid=stats.invalid | (live & was_stable & is_invalid(tip.point.log_prob)),
        )
        branch = _Tree(choice, log_weight, momentum_sum, live & ~stopped)
        return leaf + 1, branch, tip, stats, starts

    starts = tf.TensorArray(dtype, MAX_DEPTH + 1, element_shape=[2, *tip.momentum.shape])
    _, branch, tip, stats, _ = tf.while_loop(
        lambda leaf, branch, *_: (leaf < num_leaves) & tf.reduce_any(branch.growing),
        add_leaf,
        (0, empty, tip, stats, starts),
    )
    return branch, tip, stats


def _is_u_turn(first: tf.Tensor, last: tf.Tensor, momentum_sum: tf.Tensor) -> tf.Tensor:
    span = momentum_sum - 0.5 * (first + last)
    return (tf.reduce_sum(first * span, -1) <= 0) | (tf.reduce_sum(last * span, -1) <= 0)


def _log_add(first: tf.Tensor, second: tf.Tensor) -> tf.Tensor:
    return tf.maximum(first, second) + tf.math.log1p(tf.exp(-tf.abs(first - second)))


def _count_bits(value: tf.Tensor) -> tf.Tensor:
    return tf.cast(tf.raw_ops.PopulationCount(x=value), tf.int32)
