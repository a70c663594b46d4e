"""`Move`: one kind of gradient transition, as the driver sees it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import tensorflow as tf

from tfbayes.ops.mcmc import nuts
from tfbayes.ops.mcmc.hamiltonian import Point, Transition, ValueAndGradient
from tfbayes.ops.mcmc.metric import Metric
from tfbayes.runtime.block import Records

MAX_STEPS = 2**nuts.MAX_DEPTH - 1


class AdaptationSettings(NamedTuple):
    """How warm-up adapts the tuning. With both rates at 0, a move must keep the target invariant.

    Attributes:
        step_rate: How fast the log step size follows the acceptance rate.
        length_rate: How fast the log trajectory length follows the move's criterion.
        pooled: 1 tunes all chains' steps together. 0 tunes each by itself, so that one chain in a
            hard place does not hold up the rest.
        max_steps: The most gradients in a trajectory.
    """

    step_rate: float | tf.Tensor = 0.0
    length_rate: float | tf.Tensor = 0.0
    pooled: float | tf.Tensor = 1.0
    max_steps: float | tf.Tensor = MAX_STEPS
    target_accept: float | tf.Tensor = 0.75


class Inputs(NamedTuple):
    """What a move gets for one step of the chains on one replica.

    Attributes:
        centre: An estimate of the posterior's mean.
        log_step: The log step size of each chain.
        length: Of shape [1, 2]: the log trajectory length, and the state of its optimiser.
        jitter: One number in [0, 1) for all chains.
        momentum: Standard normal, [chain, dim].
        choice: One row of what the move's `draw_choices` gave.
        gradient_only: A cheaper `density`, if any, for leapfrog steps that use only the gradient.
        memory: What the last step left for this one, by chain, if the move keeps anything.
    """

    density: ValueAndGradient
    metric: Metric
    centre: tf.Tensor
    settings: AdaptationSettings
    point: Point
    log_step: tf.Tensor
    length: tf.Tensor
    jitter: tf.Tensor
    momentum: tf.Tensor
    choice: tf.Tensor
    gradient_only: ValueAndGradient | None = None
    memory: tf.Tensor | None = None


class Outputs(NamedTuple):
    """What a move gives back.

    Attributes:
        length: `Inputs.length`, after any adaptation.
        extras: More statistics for the result's `sample_stats`.
        step_size: The step that each chain took, if that is not the tuned one.
        num_steps: The steps in the trajectory, if the report counts other gradients too.
        memory: The next step's `Inputs.memory`.
    """

    point: Point
    report: Transition
    length: tf.Tensor
    extras: Records
    step_size: tf.Tensor | None = None
    num_steps: tf.Tensor | None = None
    memory: tf.Tensor | None = None


@dataclass(frozen=True)
class Move:
    """A gradient transition, as two functions of graph code.

    Attributes:
        draw_choices: `(seed, steps, chains, dtype)` to the randomness, beyond the momenta, of a
            block of steps.
        transition: Takes one step. The driver tunes the step size from its acceptance rate.
    """

    draw_choices: Callable[[tf.Tensor, int, int, tf.DType], tf.Tensor]
    transition: Callable[[Inputs], Outputs]
