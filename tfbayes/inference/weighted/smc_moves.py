"""The moves of tempered SMC, as a stepper whose batch is the particles."""

from collections.abc import Callable
from functools import partial

import numpy as np
import tensorflow as tf

from tfbayes.annotations import Nest
from tfbayes.inference.core.proposals import Proposal
from tfbayes.inference.core.run import Run
from tfbayes.models.densities.density import with_gradient
from tfbayes.ops import random
from tfbayes.ops.mcmc import chees, metropolis
from tfbayes.ops.mcmc.hamiltonian import Point
from tfbayes.runtime.block import Records, State, Stepper, capacity_for
from tfbayes.runtime.compiled.batching import PointFunction
from tfbayes.runtime.compiled.program import map_rows


def move_stepper(run: Run, base: Proposal, count: int) -> tuple[Stepper, Callable[..., State]]:
    """MCMC steps on base^(1 - beta) target^beta: HMC if there is a gradient, else a random walk.

    Also returns a function from `(points, shared)` to their state at that temperature. `shared`
    holds `data`, `proposal`, `beta`, `metric`, `step_size` and `num_steps`.
    """
    density, dtype, dim = run.density, run.dtype, run.dim
    hamiltonian = run.has_gradient
    replicas = run.num_replicas(count, density.cost)
    width = count // replicas
    capacity, chunk = capacity_for(width * dim, 8), min(width, run.batch_size(2**14))
    base_with_gradient = PointFunction(with_gradient(base.log_prob_one))

    def tempered(points: tf.Tensor, shared: Nest) -> Nest:
        def blend(start: tf.Tensor, end: tf.Tensor) -> tf.Tensor:
            return tf.math.multiply_no_nan(start, 1 - shared["beta"]) + shared["beta"] * end

        def part(rows: tf.Tensor) -> Nest:
            of_base = base_with_gradient if hamiltonian else base.log_prob
            of_target = density.values_and_gradients if hamiltonian else density.values
            ends = of_base(rows, shared["proposal"]), of_target(rows, shared["data"])
            return tf.nest.map_structure(blend, *ends)

        if chunk == width:
            return part(points)
        # In chunks, so that memory does not grow with particles times rows.
        padded = tf.pad(points, [[0, -width % chunk], [0, 0]], "SYMMETRIC")
        signature = (dtype, dtype) if hamiltonian else dtype
        parts = tf.map_fn(part, tf.reshape(padded, [-1, chunk, dim]), fn_output_signature=signature)
        return tf.nest.map_structure(lambda p: tf.reshape(p, [-1, *p.shape[2:]])[:width], parts)

    def noise(seed: tf.Tensor, *_: Nest) -> tuple:
        seeds = random.split(seed, 3)
        return (
            random.normal([capacity, width, dim], seeds[0], dtype),
            random.uniform([capacity, width], seeds[1], dtype),
            random.log_uniform([capacity, width], seeds[2], dtype),
        )

    def step(state: State, shared: Nest, noise: tuple) -> tuple[State, Records]:
        normal, jitter, log_uniform = noise
        # Steps of mixed sizes suit modes and tails that one covariance cannot describe.
        step_size = shared["step_size"] * tf.exp(np.log(4.0) * (0.5 - jitter))
        if hamiltonian:
            trajectory = Point(**state), step_size, shared["num_steps"], normal
            target = partial(tempered, shared=shared)
            point, report, end = chees.step(target, shared["metric"], *trajectory, log_uniform)
            state, rate = point._asdict(), report.acceptance_rate
            # Do not count the longer steps, which may well fail, or steps out of the support.
            diverged = report.diverging & (jitter > 0.5) & (end.point.log_prob > -np.inf)
        else:
            proposed = state["position"] + step_size[:, None] * shared["metric"].push(normal)
            old = state["position"], state["log_prob"]
            new = proposed, tempered(proposed, shared)
            (position, log_prob), decision = metropolis.step(old, new, 0.0, log_uniform)
            state, rate = {"position": position, "log_prob": log_prob}, decision.probability
            diverged = tf.zeros([width], tf.bool)
        divergences = tf.reduce_sum(tf.cast(diverged, tf.int32))[None]
        return state, {"acceptance_rate": tf.reduce_mean(rate)[None], "divergences": divergences}

    cost = width * density.cost * (10 if hamiltonian else 1)
    key = ("smc", base.key, width, hamiltonian)
    program = run.cache.program(("tempered", *key), tempered, run.jit_compile)

    def state_at(points: np.ndarray, shared: Nest) -> State:
        values = tf.nest.flatten(map_rows(program, points, width, shared))
        return dict(zip(Point._fields, (points, *values), strict=False))

    return Stepper(key, noise, step, capacity, cost, replicas), state_at
