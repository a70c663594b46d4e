"""Cyclical stochastic-gradient HMC, for posteriors that are far from Gaussian.

Zhang, Li, Zhang, Chen and Wilson (2020), "Cyclical stochastic gradient MCMC for Bayesian deep
learning". Each cycle starts with long steps, whose gradient noise heats the chain and carries it
far, and ends with steps so short that it has cooled to the posterior. Only that end is kept.
"""

import math
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from tfbayes.annotations import Nest
from tfbayes.inference.core.batches import mini_batch
from tfbayes.inference.core.run import Run
from tfbayes.inference.stochastic.batch_schedule import BatchPhase, first_state
from tfbayes.ops import random
from tfbayes.ops.mcmc import langevin
from tfbayes.runtime.block import Records, State, Stepper, capacity_for


@dataclass(frozen=True)
class Cycles:
    """The tuning of cyclical SGHMC. Steps are in units of each coordinate's conditional sd."""

    # The share of its momentum that a chain loses in a step.
    friction: float = 0.02
    # The log likelihood is divided by this. The prior is left as it is.
    temperature: float = 1.0
    # What gradient noise adds to that temperature, in a typical direction, at the longest step.
    heat: float = 1.0
    # The longest step in radians of an orbit in the stiffest direction. It is unstable at 2.
    stiffest_angle: float = 0.8
    # The estimates of curvature forget over this many steps. A diagonal that follows the chain
    # closely biases it, so in a long run that one's memory is a tenth of the run.
    diagonal_memory: int = 1000
    stiffest_memory: int = 100

    def phase(
        self, run: Run, starts: np.ndarray, replicas: int, batch: int, prior_sd: Nest, size: tuple
    ) -> BatchPhase:
        """The run's one phase. `size` is the number of cycles, and of the steps in each."""
        steps = math.prod(size)
        ratio = run.problem.num_rows / batch / self.temperature
        squared_step = 2 * self.friction * self.heat / self.temperature / max(ratio - 1, 1e-3)
        numbers = vars(self) | {"diagonal_memory": max(self.diagonal_memory, steps / 10)}
        numbers |= {"ratio": ratio, "longest": math.sqrt(squared_step), "floor": prior_sd**-2.0}
        state = first_state(run, starts, replicas)
        state |= {"diagonal": 0 * state["position"], "stiffest": state["momentum"]}
        return BatchPhase("cycles", steps, size[1], numbers, state)


def cyclical_stepper(run: Run, num_chains: int, replicas: int, batch: int) -> Stepper:
    density, dtype = run.density, run.dtype
    shape = [num_chains // replicas, run.dim]
    capacity = capacity_for(math.prod(shape) // 4 + 1, 2**10)

    def noise(seed: tf.Tensor, *_: Nest) -> tf.Tensor:
        # Uniform noise is far quicker to draw, and a sum over some steps of it is normal.
        return (random.uniform([capacity, *shape], seed, dtype) - 0.5) * math.sqrt(12)

    def step(state: State, shared: Nest, noise: tf.Tensor) -> tuple[State, Records]:
        data = mini_batch(shared["data"], shared["order"], state["cursor"][0], batch)
        data["weight"] /= shared["temperature"]
        gradient = density.values_and_gradients(state["position"], data)[1]
        is_valid = tf.math.is_finite(tf.reduce_sum(tf.square(gradient), -1, keepdims=True))
        gradient = tf.where(is_valid, gradient, tf.zeros_like(gradient))
        count = tf.cast(state["step"][0] + 1, dtype)
        rates = [1 / tf.minimum(count, shared[f"{k}_memory"]) for k in ("diagonal", "stiffest")]
        known = langevin.Curvature(state["diagonal"], state["stiffest"])
        floor, ratio = shared["floor"], shared["ratio"]
        known, scale = langevin.learn_curvature(known, gradient, floor, ratio, rates)
        stiffness = tf.norm(known.stiffest, axis=-1, keepdims=True) + 1
        longest = tf.minimum(shared["stiffest_angle"] * tf.math.rsqrt(stiffness), shared["longest"])
        phase = tf.cast(state["step"][0] % shared["cycle"] / shared["cycle"], dtype)
        ramp = tf.minimum(count / shared["stiffest_memory"], 1)
        size, force = longest * tf.cos(0.5 * math.pi * phase) * ramp, scale * gradient
        momentum, move = langevin.drift(state["momentum"], force, size, shared["friction"], noise)
        position = state["position"] + scale * move
        state = state | known._asdict() | {"position": position, "momentum": momentum}
        state["invalid"] += 1 - tf.cast(is_valid[:, 0], dtype)
        state |= {"step": state["step"] + 1, "cursor": state["cursor"] + batch}
        return state, {"position": position}

    cost = shape[0] * (density.cost * batch / run.data["y"].shape[0] + 20 * run.dim)
    return Stepper(("cyclical", num_chains, replicas, batch), noise, step, capacity, cost, replicas)
