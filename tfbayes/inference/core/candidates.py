"""Importance weights of a proposal's draws, for every method that uses a proposal."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy.special
import tensorflow as tf

from tfbayes.annotations import Nest
from tfbayes.diagnostics.verdict import Doubt
from tfbayes.inference.core.proposals import Proposal
from tfbayes.inference.core.run import Run
from tfbayes.ops import importance, random
from tfbayes.runtime.block import Records, State, Stepper, capacity_for
from tfbayes.runtime.compiled.program import map_rows

_MAX_UNCOVERED = 0.005


class Weighed(NamedTuple):
    points: Nest
    log_target: Nest
    log_weights: Nest
    num_invalid: Nest


# From a weighed batch, a uniform number for each candidate, and `shared_inputs`, to what is kept.
Recorder = Callable[[Weighed, tf.Tensor, Nest], Records]


def shared_inputs(run: Run, proposal: Proposal) -> dict[str, Nest]:
    return {"data": run.data, "proposal": proposal.params}


def candidate_stepper(
    run: Run, name: str, proposal: Proposal, most: int, record: Recorder, replicas: int = 1
) -> tuple[Stepper, int]:
    """A stepper that weighs a batch of candidates at each step, and the size of that batch."""
    size, dtype = run.batch_size(capacity_for(run.dim, most)), run.dtype
    density = run.density  # Programs outlive the run, and must not keep it alive.

    def noise(seed: tf.Tensor, shared: Nest, _: tf.Tensor) -> tuple:
        first, second = random.split(seed)
        points = proposal.sample(size, first, shared["proposal"])
        return points[None], random.uniform([1, size], second, dtype)

    def step(state: State, shared: Nest, noise: tuple) -> tuple[State, Records]:
        points, uniform = noise
        inside = tf.reduce_all(tf.math.is_finite(points), -1)
        safe = tf.where(inside[:, None], points, tf.zeros_like(points))
        impossible = tf.constant(-np.inf, points.dtype)
        log_target = tf.where(inside, density.values(safe, shared["data"]), impossible)
        log_proposal = proposal.log_prob(safe, shared["proposal"])
        weighed = Weighed(safe, log_target, *importance.weigh(log_target, log_proposal))
        return state, record(weighed, uniform, shared)

    return Stepper((name, proposal.key, size), noise, step, 1, size * density.cost, replicas), size


def draw_weighed(run: Run, proposal: Proposal, count: int) -> Weighed:
    """`count` weighed draws, on the host."""

    def record(weighed: Weighed, *_: Nest) -> Records:
        return {name: getattr(weighed, name) for name in Weighed._fields[:3]}

    stepper, size = candidate_stepper(run, "importance", proposal, 2**13, record)
    steps = -(-count // size)
    run.progress.begin("weighing", steps, "batch")
    _, records = run.runner.run(stepper, {}, shared_inputs(run, proposal), steps)
    kept = (records[name] for name in Weighed._fields[:3])
    points, log_target, log_weights = (k.reshape(steps * size, *k.shape[2:])[:count] for k in kept)
    return Weighed(points, log_target, log_weights, int(np.sum(~(log_target < np.inf))))


def log_densities(run: Run, proposal: Proposal, points: np.ndarray) -> np.ndarray:
    """The target's and the proposal's log densities at any points, as two float64 rows."""
    density = run.density

    def both(points: tf.Tensor, shared: Nest) -> tuple:
        return density.values(points, shared["data"]), proposal.log_prob(points, shared["proposal"])

    program = run.cache.program(("densities", proposal.key), both, run.jit_compile)
    values = map_rows(program, run.cast(points), run.batch_size(512), shared_inputs(run, proposal))
    return np.array(values, np.float64)


def uncovered_support(run: Run, proposal: Proposal, draws: Weighed | None = None) -> list[Doubt]:
    """Look for the target's mass just outside a bounded proposal, which no weight can show."""
    if not proposal.is_bounded:
        return []
    draws = draws or draw_weighed(run, proposal, 2048)
    points = draws.points[np.isfinite(draws.log_weights)][:2048].astype(np.float64)
    if len(points) < 16:
        return []
    centre, own = np.median(points, axis=0), log_densities(run, proposal, points)[1]
    log_inside = scipy.special.logsumexp(draws.log_weights[:2048])
    for stretch in (1.5, 4.0):
        # Stretched draws are importance draws too, from a wider distribution.
        target, covering = log_densities(run, proposal, centre + stretch * (points - centre))
        outside = np.isneginf(covering) & np.isfinite(target)
        log_weights = (target - own + run.dim * np.log(stretch))[outside]
        share = scipy.special.expit(np.logaddexp.reduce(log_weights) - log_inside)
        if share > _MAX_UNCOVERED:
            sentence = (
                f"The proposal does not cover the target's support: at least {share:.1%} of the "
                "mass seems to lie where it never draws. Widen the proposal, or, if the target "
                f"ends there, {run.remedies.support}."
            )
            return [Doubt("uncovered_support", sentence)]
    return []
