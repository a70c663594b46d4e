"""Variational inference: choosing a start, scheduling the learning rate, and stopping."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tfbayes.annotations import Stored
from tfbayes.diagnostics.remedies import sentence
from tfbayes.diagnostics.verdict import Doubt
from tfbayes.inference.approximate.descent import FITTING, Descent, VIOptions
from tfbayes.inference.approximate.fit_check import check_fit
from tfbayes.inference.approximate.mode import find_mode
from tfbayes.inference.approximate.vi_step import MAX_TRACKED
from tfbayes.inference.core.run import Run
from tfbayes.inference.core.start import axis_scales
from tfbayes.results.approximation import Approximation
from tfbayes.results.surrogates import Gaussian, Surrogate
from tfbayes.runtime.memory import require_memory

_REMEDIES = {
    "mean_field": 'Mean field ignores correlations: use family="full_rank", or sample.',
    "full_rank": 'Use family="mixture" or "flow", or sample.',
}


@dataclass(frozen=True)
class VISchedule:
    """The learning rates and stopping rule of VI. A checkpoint holds its `repr` as a version."""

    # Raise this with any change to the code of the schedule that no field shows.
    revision: int = 1
    max_steps: int = 100_000
    # Fewer cannot show whether the loss is still falling.
    min_steps: int = 200
    # The factors on the learning rate, taken in turn.
    dampings: tuple[float, ...] = (1.0, 0.3, 0.1)
    # With a given num_steps: the number of stages, and the shares of it at which the rate drops.
    num_stages: int = 8
    damping_shares: tuple[float, ...] = (0.4, 0.6)
    # Otherwise a stage is at least this part of the run so far, so that a slow fall still shows.
    growth_parts: int = 8
    # The last stage, whose mean is the result, is this many stages long, or this part of the run.
    averaged_stages: int = 8
    averaged_parts: int = 4
    # A fall of less than this, in nats a dimension, is not worth another stage.
    negligible_fall: float = 5e-4


SCHEDULE = VISchedule()
_STEPS_TO_COMPARE = 16


class Fit(NamedTuple):
    surrogate: Surrogate
    start: np.ndarray
    problems: list[Doubt]
    info: dict[str, Stored]
    history: dict[str, np.ndarray]


def optimise(
    run: Run, options: VIOptions, find_start: Callable[[], Gaussian], path_only: bool = False
) -> Fit:
    """Fit the family. `find_start` is not called if a checkpoint has got past it."""
    descent = Descent(run, options, path_only)
    plan = _begin(descent, find_start)
    run.progress.begin("fitting", options.num_steps)
    run.progress.advance(descent.num_steps)
    if options.num_steps is None:
        converged = _until_converged(descent, plan)
    else:
        converged = _for_steps(descent, options.num_steps, anneal=options.optimizer is None)
    losses = np.concatenate(descent.losses)
    doubts = []
    if not converged:
        is_short = len(losses) < SCHEDULE.min_steps
        cause = "that is too few to tell" if is_short else "the loss is still falling"
        remedy = "Leave num_steps out, or raise it" if options.num_steps else "Raise num_steps"
        message = (
            f"VI has not converged after {len(losses):,} steps: {cause}. {remedy}, or use a larger "
            "learning rate."
        )
        doubts.append(Doubt("not_converged", message))
    if skipped := int(np.isnan(descent.losses[-1]).sum()):
        message = (
            f"The loss or its gradient was NaN or infinite in {skipped:,} of the last steps, which "
            f"were skipped, so the fit may be biased. {sentence(run.remedies.support)}."
        )
        doubts.append(Doubt("invalid_loss", message))
    info = {
        "family": options.family,
        "num_steps": len(losses),
        "num_gradients": run.num_gradients + len(losses) * descent.gradients_per_step,
        "loss": _mean_and_error(descent.losses[-1])[0],
    }
    history = {"loss": losses, **descent.history()}
    return Fit(descent.surrogate(), descent.start, doubts, info, history)


def _begin(descent: Descent, find_start: Callable[[], Gaussian]) -> dict[str, Stored]:
    """Give `descent` its parameters, and return the plan to follow."""
    run, snapshot = descent.run, descent.run.resumed
    first_plan = {"rung": 0}  # The index of the damping in use.
    is_same = snapshot is not None and snapshot.schedule == repr(SCHEDULE)
    if snapshot and is_same:
        run.resume_from(snapshot)
    if snapshot and "frame" in snapshot.content:
        descent.restore(snapshot)
        if is_same:
            return snapshot.content["plan"]
        descent.take_over(list(snapshot.since))
    elif snapshot and snapshot.content:  # It is from an earlier format.
        descent.begin(find_start())
        run.checkpoint.take_up(descent)
    else:
        run.mark(FITTING, repr(SCHEDULE), {}, {})
        descent.begin(find_start())
        return first_plan
    what_follows = "the fit goes on from the stored parameters under this release's schedule"
    run.go_past(snapshot, what_follows)
    return first_plan


def _mean_and_error(losses: np.ndarray) -> tuple[float, float]:
    losses = losses[~np.isnan(losses)].astype(np.float64)
    if len(losses) < _STEPS_TO_COMPARE:
        return float(losses.mean()) if len(losses) else np.inf, np.inf
    means = losses[len(losses) % 8 :].reshape(8, -1).mean(axis=1)
    # From successive differences, so that a trend does not pass for noise.
    return float(means.mean()), float(np.sqrt(np.square(np.diff(means)).mean() / 16))


def _has_fallen(before: np.ndarray, after: np.ndarray, errors: float, slack: float) -> bool:
    (old, old_error), (new, new_error) = _mean_and_error(before), _mean_and_error(after)
    return bool(old - new > errors * min(old_error, new_error) * np.sqrt(2) + slack)


def _until_converged(descent: Descent, plan: dict[str, Stored]) -> bool:
    """Lower the learning rate each time the loss stops falling, then average a long stretch."""
    schedule, rung = SCHEDULE, plan["rung"]
    slack = schedule.negligible_fall * descent.run.dim
    while rung < len(schedule.dampings):
        if descent.num_steps >= schedule.max_steps:
            return False
        steps = max(descent.stage_steps, descent.num_steps // schedule.growth_parts)
        descent.stage(steps, schedule.dampings[rung], repr(schedule), {"rung": rung})
        *earlier, losses = descent.losses
        # A stage that a checkpoint cut short is too noisy to compare with.
        is_comparable = earlier and len(earlier[-1]) >= _STEPS_TO_COMPARE
        if is_comparable and not _has_fallen(earlier[-1], losses, 1.0, slack):
            descent.restart_from_average()
            rung += 1
    least = schedule.averaged_stages * descent.stage_steps
    steps = max(least, descent.num_steps // schedule.averaged_parts)
    descent.stage(steps, schedule.dampings[-1], repr(schedule), {"rung": rung})
    return True


def _for_steps(descent: Descent, num_steps: int, anneal: bool) -> bool:
    schedule = SCHEDULE
    edges = np.unique(np.linspace(0, num_steps, schedule.num_stages + 1).astype(int))
    for start, stop in itertools.pairwise(edges):
        rung = int(np.searchsorted(schedule.damping_shares, start / num_steps)) if anneal else 0
        if stop > descent.num_steps:
            steps = int(stop) - descent.num_steps
            descent.stage(steps, schedule.dampings[rung], repr(schedule), {"rung": rung})
    if num_steps < schedule.min_steps:
        return False
    losses = np.concatenate(descent.losses)
    before, after = losses[edges[-4] : edges[-2]], losses[edges[-2] :]
    return not _has_fallen(before, after, 4.0, 0.02 * np.sqrt(descent.run.dim))


def check_size(run: Run, options: VIOptions) -> None:
    dim, family = run.dim, options.family
    size = {"mean_field": 2 * dim, "mixture": 4 * dim**2}.get(family, dim**2)
    what = f"The {family} family for {dim:,} parameters"
    require_memory(96.0 * size, what, 'Use family="mean_field".', on_device=True)
    history = 16.0 * (options.num_steps or 0) * (1 + 2 * min(dim, MAX_TRACKED))
    require_memory(history, f"The history of {options.num_steps} steps", "Lower num_steps.")


def fit_and_check(run: Run, chosen: VIOptions) -> Approximation:
    if chosen.init_scale is None:
        fit = optimise(run, chosen, lambda: _best_start(run, chosen.family), path_only=True)
    else:
        start = Gaussian(run.start.astype(np.float64), np.full(run.dim, chosen.init_scale))
        fit = optimise(run, chosen, lambda: start)
    remedy = _REMEDIES.get(chosen.family, "Use sample or smc_sample.")
    check = check_fit(run, fit.surrogate, "Run it until it converges." if fit.problems else remedy)
    doubts = fit.problems + check.doubts
    report = run.report(doubts, fit.info | check.info, check.evidence, fit.history, (), check.draws)
    return Approximation(report, fit.surrogate, run.layout)


def _best_start(run: Run, family: str) -> Gaussian:
    """Start at the mode or the initial point, by their ELBO. A hierarchy's mode can be a spike."""
    start = run.best_start.astype(np.float64)
    mode = find_mode(run, dense=family != "mean_field" or run.dim <= 300).gaussian
    with run.on_sample():
        scales = axis_scales(run, start)
    candidates = [
        Gaussian(each.loc, each.scale * factor)
        for each in (mode, Gaussian(start, scales))
        for factor in (1.0, 0.3, 0.03, 0.001)
    ]
    points = [each.sample(32, np.random.default_rng(0)) for each in candidates]
    log_fit = np.array([k.log_prob(at) for k, at in zip(candidates, points, strict=True)])
    with np.errstate(all="ignore"):
        losses = np.mean(log_fit - run.evaluate(np.concatenate(points)).reshape(log_fit.shape), 1)
    return candidates[np.argmin(np.where(np.isfinite(losses), losses, np.inf))]
