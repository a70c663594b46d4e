"""Stochastic-gradient Langevin chains with a control variate, for a posterior with one mode.

All rows are first used to find the mode. The chains move in the whitened coordinates of Laplace's
approximation. Each batch's gradient is corrected by that batch's error at the mode, the anchor.
"""

import math

import numpy as np
import tensorflow as tf

from tfbayes.annotations import Nest, Stored
from tfbayes.diagnostics import checks, convergence
from tfbayes.diagnostics.verdict import Doubt
from tfbayes.errors import InferenceError
from tfbayes.inference.approximate.mode import find_mode
from tfbayes.inference.approximate.vi_step import stretch, whiten_gradients
from tfbayes.inference.core.batches import anchored, mini_batch
from tfbayes.inference.core.run import Run
from tfbayes.inference.mcmc.chains import default_num_chains, require_even_split
from tfbayes.inference.mcmc.drawing import require_room
from tfbayes.inference.mcmc.policy import ChainOptions, Findings
from tfbayes.inference.stochastic import batch_schedule
from tfbayes.inference.stochastic.batch_schedule import BatchOptions, BatchPhase, BatchSchedule
from tfbayes.ops import random
from tfbayes.ops.mcmc import langevin
from tfbayes.results.posterior import Posterior
from tfbayes.results.surrogates import Gaussian
from tfbayes.runtime.block import Records, State, Stepper, capacity_for

_NUM_CHAINS = 8
_MAX_DENSE_DIM = 1000
# In posterior sds: the step sizes, and the time between draws.
_TRIAL_STEP, _LONGEST_STEP, _SHORTEST_STEP = 0.1, 0.5, 0.01
_TIME_PER_DRAW = 2.5
_TRIAL_STEPS, _LEAST_DRAWS, _MOST_DRAWS = 200, 250, 4000
# The share by which gradient noise is allowed to raise a variance, and at which the verdict fails.
_ALLOWED_HEAT, _MAX_HEAT = 0.03, 0.15
_UNCHECKED = (
    "Mini-batch chains have no acceptance test, and start at one mode. They are checked against "
    "the gradients that they saw, which cannot show a narrow region that they missed.",
)


def sample_anchored(run: Run, options: ChainOptions, batches: BatchOptions) -> Posterior:
    batch = min(batches.batch_size or batch_schedule.BATCH_SIZE, run.problem.num_rows)
    count = options.num_chains or default_num_chains(run, _NUM_CHAINS)
    require_room(run, count, options.num_draws)
    require_even_split(count, replicas := run.num_parts)
    schedule = BatchSchedule(run, _stepper(run, count, replicas, batch), batch)
    phase = schedule.resumed_phase() or _trial_phase(run, count, replicas, options)
    if phase.name == "trial":
        run.progress.begin("warm-up", phase.steps)
        trial = phase._replace(state=schedule.follow(phase)[0])
        phase = _sampling_phase(run, trial, options, batches.num_epochs, batch)
    frame = Gaussian(phase.numbers["loc"], phase.numbers["scale"])

    def posterior(white: np.ndarray, doubts: list[Doubt], info: dict[str, Stored]) -> Posterior:
        flat = run.cast(frame.loc + frame.stretch(white.swapaxes(0, 1)))
        report = run.report(doubts, info, unchecked=_UNCHECKED, draws=flat)
        return Posterior(report, run.constrain(flat), None, {}, "markov")

    run.recover = lambda: (
        (k := schedule.so_far()) and posterior(k["position"], [checks.INTERRUPTED], {})
    )
    run.progress.begin("sampling", phase.steps)
    state, white = schedule.follow(phase)
    points = frame.loc + frame.stretch(white.swapaxes(0, 1).astype(np.float64))
    doubts, info = _judge(run, state, points)
    info |= {
        "method": "stochastic",
        **run.split_facts,
        "batch_size": batch,
        "num_epochs": phase.steps * batch / run.problem.num_rows,
        "step_size": phase.numbers["step_size"],
        "num_gradients": run.num_gradients + count * (phase.steps + _TRIAL_STEPS),
    }
    return posterior(white, doubts, info)


def _trial_phase(run: Run, count: int, replicas: int, options: ChainOptions) -> BatchPhase:
    """A short phase from the mode, which measures the gradient noise to choose the step size."""
    mode = find_mode(run, dense=run.dim <= _MAX_DENSE_DIM)
    if mode.fault:
        raise InferenceError(
            'method="stochastic" needs the mode of the posterior, and none was found. Give every '
            'parameter a proper prior, non-centre a hierarchy, or use method="auto" on all rows.'
        )
    frame = mode.gaussian
    slope = run.evaluate_with_gradients(frame.loc[None])[1][0]
    numbers = {"loc": frame.loc, "scale": frame.scale, "slope": slope, "step_size": _TRIAL_STEP}
    state = batch_schedule.first_state(run, run.rng.standard_normal((count, run.dim)), replicas)
    steps = max(options.num_warmup or _TRIAL_STEPS, 1)
    return BatchPhase("trial", steps, steps, numbers, _reset_sums(state))


def _sampling_phase(
    run: Run, trial: BatchPhase, options: ChainOptions, num_epochs: float | None, batch: int
) -> BatchPhase:
    """Plan the draws from the gradient noise in `trial.state`, the state at the trial's end."""
    state = trial.state
    noise = np.max(state["noise"].mean(0)) / trial.steps * (1 - batch / run.problem.num_rows)
    step = float(np.clip(2 * _ALLOWED_HEAT / max(noise, 1e-9), _SHORTEST_STEP, _LONGEST_STEP))
    cycle = math.ceil(_TIME_PER_DRAW / step) * options.thin
    count = len(state["step"])
    draws = options.num_draws or max(math.ceil(1.3 * options.target_ess / count), _LEAST_DRAWS)
    if num_epochs:
        steps = math.ceil(num_epochs * run.problem.num_rows / batch)
        draws = options.num_draws or int(np.clip(steps // cycle, 1, _MOST_DRAWS))
        cycle = max(steps // draws, 1)
    numbers = trial.numbers | {"step_size": step}
    return BatchPhase("draws", draws * cycle, cycle, numbers, _reset_sums(state))


def _reset_sums(state: State) -> State:
    sums = dict.fromkeys(("noise", "virial"), np.zeros(state["position"].shape))
    return state | sums | {"step": 0 * state["step"]}


def _stepper(run: Run, num_chains: int, replicas: int, batch: int) -> Stepper:
    density, dtype = run.density, run.dtype
    shape = [num_chains // replicas, run.dim]
    capacity = capacity_for(math.prod(shape), 2**10)
    sizes = [n for n in (batch // 2, batch - batch // 2) if n]

    def noise(seed: tf.Tensor, *_: Nest) -> tf.Tensor:
        return random.normal([capacity, *shape], seed, dtype)

    def step(state: State, shared: Nest, noise: tf.Tensor) -> tuple[State, Records]:
        scale, loc = shared["scale"], shared["loc"]
        points = loc + stretch(state["position"], scale)

        def force_from(offset: int, size: int) -> tf.Tensor:
            data = mini_batch(shared["data"], shared["order"], state["cursor"][0] + offset, size)
            slopes = anchored(density.values_and_gradients, loc, shared["slope"], points, data)[1]
            return whiten_gradients(slopes, scale)

        # In two halves, whose difference measures the noise.
        halves = [force_from(at * sizes[0], size) for at, size in enumerate(sizes)]
        force = tf.add_n([each * (size / batch) for each, size in zip(halves, sizes, strict=True)])
        is_valid = tf.math.is_finite(tf.reduce_sum(tf.square(force), -1, keepdims=True))
        force = tf.where(is_valid, force, -state["position"])
        error = tf.where(is_valid, (halves[0] - halves[-1]) / 2, tf.zeros_like(force))
        size = shared["step_size"]
        momentum, move = langevin.drift(state["momentum"], force, size, 1 - tf.exp(-size), noise)
        state = state | {
            "position": state["position"] + move,
            "momentum": momentum,
            "noise": state["noise"] + tf.cast(tf.square(error), tf.float64),
            "virial": state["virial"] - tf.cast(force * state["position"], tf.float64),
            "invalid": state["invalid"] + 1 - tf.cast(is_valid[:, 0], dtype),
            "step": state["step"] + 1,
            "cursor": state["cursor"] + batch,
        }
        return state, {"position": state["position"]}

    cost = shape[0] * density.cost * batch / run.data["y"].shape[0]
    return Stepper(("anchored", num_chains, replicas, batch), noise, step, capacity, cost, replicas)


def _judge(run: Run, state: State, points: np.ndarray) -> Findings:
    doubts = checks.invalid_density(state["invalid"].sum(), run.remedies)
    remedy = "Raise num_epochs, or leave it out."
    if points.shape[1] < convergence.MIN_DRAWS:
        return [*doubts, Doubt("too_few_draws", f"The draws are too few to judge. {remedy}")], {}
    found = convergence.measure(points)
    doubts += checks.chains(found, run.layout.free.label, remedy)
    # By the virial theorem, minus the mean of position times force should be 1 in every coordinate.
    virials, ess = state["virial"].mean(0) / state["step"][0], found.ess_bulk.min()
    worst = virials[np.argmax(np.abs(virials - 1))]
    if not abs(worst - 1) <= _MAX_HEAT + 4 / np.sqrt(ess):
        sentence = (
            f"The chains ran at a temperature of {worst:.2f} in some direction, and not 1, so "
            'their spread is wrong. Raise batch_size, or use method="auto" on all rows.'
        )
        doubts.append(Doubt("gradient_noise", sentence))
    return doubts, {"ess": ess, "r_hat": found.r_hat.max(), "virial_ratio": worst}
