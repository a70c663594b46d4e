"""Checking a fitted distribution against its target, by importance weights."""

from typing import NamedTuple

import numpy as np

from tfbayes.annotations import Stored
from tfbayes.diagnostics import checks, statistics
from tfbayes.diagnostics.verdict import Doubt
from tfbayes.inference.core.run import Run
from tfbayes.inference.weighted.importance import log_mean_weight
from tfbayes.results.surrogates import Surrogate

_MAX_PARETO_K = 0.7
_MAX_SHIFT = 0.15
_MAX_SD_CHANGE = 0.13


class FitCheck(NamedTuple):
    doubts: list[Doubt]
    info: dict[str, Stored]
    evidence: tuple[float, float] | None
    draws: np.ndarray | None = None


def check_fit(run: Run, surrogate: Surrogate, remedy: str) -> FitCheck:
    """Reweight draws from the fit: if the moments then change, the fit had them wrong."""
    count = int(np.clip(min(2**32 // run.problem.cost, 2**23 // run.dim), 500, 16_000))
    draws = run.cast(surrogate.sample(count, run.rng))
    log_target = run.evaluate(draws)
    invalid = int(np.sum(~(log_target < np.inf)))
    log_weights = _log_weights(log_target, surrogate.log_prob(draws))
    if not np.isfinite(log_weights).any():
        sentence = f"The fit lies wholly outside the target's support. {remedy}"
        return FitCheck([Doubt("fit_outside_support", sentence)], {}, None)
    ess, pareto_k = statistics.weights_ess(log_weights), statistics.pareto_k(log_weights)
    doubts = checks.invalid_density(invalid, run.remedies)
    label = run.layout.free.label
    doubts += checks.precision(log_target, draws, label, run.remedies, run.evaluate, bool(run.sums))
    points, weights = _with_wider_draws(run, surrogate, draws, log_target)
    mismatch = _mismatch(run, draws, points, statistics.normalise(weights))
    if pareto_k > _MAX_PARETO_K and ess < 0.5 * count:
        detail = f", and {mismatch}" if mismatch else ": it is too narrow in some direction"
        mismatch = f"Pareto k is {pareto_k:.2f}, above {_MAX_PARETO_K}{detail}"
    elif ess < 100:
        mismatch = f"only {ess:.0f} of its {count:,} draws count when they are reweighted"
    if mismatch:
        sentence = f"The fit does not match the posterior: {mismatch}. {remedy}"
        doubts.append(Doubt("fit_mismatch", sentence))
    info = {"ess": ess, "pareto_k": pareto_k, "num_invalid": invalid}
    return FitCheck(doubts, info, log_mean_weight(weights), draws)


def _log_weights(log_target: np.ndarray, log_proposal: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        log_weights = log_target - log_proposal
    return np.where(log_weights < np.inf, log_weights, -np.inf)


def _with_wider_draws(
    run: Run, surrogate: Surrogate, draws: np.ndarray, log_target: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Add draws from stretched copies of the fit, which see tails and modes that it misses."""
    centre = draws.mean(axis=0, dtype=np.float64)
    near = 1 + min(1.5, 2 / np.sqrt(run.dim))
    counts = {near: len(draws) // 4, 8.0: len(draws) // 16, 40.0: len(draws) // 16}
    wide = [centre + by * (surrogate.sample(n, run.rng) - centre) for by, n in counts.items()]
    points = np.concatenate([draws, *map(run.cast, wide)])
    parts = []
    for by, n in {1.0: len(draws), **counts}.items():
        log_prob = surrogate.log_prob(centre + (points - centre) / by)
        parts.append(log_prob + np.log(n / len(points)) - run.dim * np.log(by))
    log_target = np.concatenate([log_target, run.evaluate(points[len(draws) :])])
    with np.errstate(invalid="ignore"):
        return points, _log_weights(log_target, np.logaddexp.reduce(parts))


def _mismatch(run: Run, draws: np.ndarray, points: np.ndarray, weights: np.ndarray) -> str | None:
    schema = run.layout.schema
    columns = schema.unwrapped(schema.to_columns(run.constrain(points[None])), weights[None])
    with np.errstate(all="ignore"):
        mean, variance = statistics.moments(columns[:, : len(draws)], None)
        true_mean, true_variance = statistics.moments(columns, weights[None])
        varies = variance > 0
        shift = np.where(varies, np.abs(true_mean - mean) / np.sqrt(true_variance), 0)
        change = np.where(varies, 0.5 * np.log(true_variance / variance), 0)
    # The largest of many errors is larger by chance, so allow for that, up to a limit.
    noise = min(np.sqrt(np.square(weights).sum() * 2 * np.log(len(mean))), 0.05)
    worst = int(np.argmax(np.abs(change)))
    if not abs(change[worst]) <= _MAX_SD_CHANGE + noise / 2:
        return (
            f"it is too {'narrow' if change[worst] > 0 else 'wide'} for {schema.label(worst)}, "
            f"whose sd changes {np.exp(change[worst]):.2f}-fold under importance weights"
        )
    if not shift.max() <= _MAX_SHIFT + noise / 2:
        label = schema.label(int(np.argmax(shift)))
        return f"the mean of {label} moves by {shift.max():.2f} sd under importance weights"
    return None
