"""Updating posterior draws with new rows, by iterated batch importance sampling (Chopin, 2002).

The draws are resampled by the new rows' likelihood. Once too few distinct ones are left, an
independence sampler on all rows moves them, so that they never degenerate.
"""

from typing import NamedTuple

import numpy as np
import scipy.special
import tensorflow as tf

from tfbayes.annotations import Values
from tfbayes.diagnostics import checks, statistics
from tfbayes.inference.core.run import Run
from tfbayes.inference.weighted.fitted_proposal import weighted_gaussian
from tfbayes.inference.weighted.importance import log_mean_weight
from tfbayes.results.posterior import Posterior
from tfbayes.results.report import Report

MOST_PARTICLES = 8000
# Above the first ESS the draws need no move. Below the second they cannot shape a proposal.
_AMPLE_ESS, _LEAST_ESS = 2000, 100
_MOST_DIMENSIONS, _MOST_ROUNDS = 60, 10
_LEAST_ACCEPTANCE, _MOST_CORRELATION = 0.3, 0.15
_MOST_PARETO_K = 0.7


class _Moved(NamedTuple):
    points: np.ndarray
    ess: float
    evidence: tuple[float, float]


def reweight_and_move(
    run: Run, draws: Values, log_weights: np.ndarray, before: Report
) -> tuple[Posterior, str] | None:
    """Draws for `run`'s problem and how they were made, or None if the old ones cannot serve."""
    tensors = {name: tf.constant(value) for name, value in draws.items()}
    points = run.layout.unconstrain(tensors).numpy()
    is_finite = np.isfinite(points).all() and np.isfinite(log_weights.max())
    if not is_finite or _has_heavy_tail(log_weights):
        return None
    chosen = statistics.resample(statistics.normalise(log_weights), len(points), run.rng.random())
    copies_of = np.unique(points, axis=0, return_inverse=True)[1].ravel()
    earlier, later = (np.square(np.bincount(k)).sum() for k in (copies_of, copies_of[chosen]))
    ess = min(before.info.get("ess", np.inf), len(points)) * min(earlier / later, 1)
    points, evidence, route = points[run.rng.permutation(chosen)], None, "reweighted"
    if before.log_evidence:
        gain, error = log_mean_weight(log_weights)
        value, known_error = before.log_evidence.value, before.log_evidence.standard_error
        evidence = value + gain, np.hypot(known_error, error * np.sqrt(len(points) / ess))
    if ess < _AMPLE_ESS:
        if not (moved := _move(run, points, ess)):
            return None
        points, ess, route = moved.points, moved.ess, "moved"
        evidence = evidence and moved.evidence

    def posterior() -> Posterior:
        few = points[:256]
        doubts = checks.precision(
            run.evaluate(few), few, run.layout.free.label, run.remedies, run.evaluate
        )
        report = run.report(doubts, {"ess": float(ess)}, evidence, draws=points)
        return Posterior(report, run.constrain(points[None]), _dependence="particles")

    return (run.execute(posterior), route) if ess >= checks.MIN_ESS else None


def _has_heavy_tail(log_weights: np.ndarray) -> bool:
    is_even = statistics.weights_ess(log_weights) > 0.9 * len(log_weights)
    return not (is_even or statistics.pareto_k(log_weights) <= _MOST_PARETO_K)


def _move(run: Run, start: np.ndarray, ess: float) -> _Moved | None:
    """Propose from a t that is fitted to the points, until they have forgotten their start."""
    if ess < _LEAST_ESS or run.dim > _MOST_DIMENSIONS:
        return None
    (count, dim), rng, points = start.shape, run.rng, start
    degrees, log_target = 10.0 + 3 * dim, run.evaluate(start).astype(np.float64)
    gammas = scipy.special.gammaln((degrees + dim) / 2) - scipy.special.gammaln(degrees / 2)
    origin = np.column_stack([start, log_target])
    for _ in range(_MOST_ROUNDS):
        shape = weighted_gaussian(points)
        log_norm = gammas - 0.5 * dim * np.log(degrees * np.pi) - np.log(np.diag(shape.scale)).sum()
        widths = np.sqrt(degrees / rng.chisquare(degrees, (count, 1)))
        proposed = run.cast(shape.loc + widths * shape.stretch(rng.standard_normal((count, dim))))
        distances = (np.square(shape.whiten(k)).sum(1) for k in (points, proposed))
        here, there = (log_norm - 0.5 * (degrees + dim) * np.log1p(k / degrees) for k in distances)
        found = run.evaluate(proposed).astype(np.float64)
        if not np.all(found < np.inf):
            return None
        is_accepted = np.log(1 - rng.random(count)) < (found - there) - (log_target - here)
        if is_accepted.mean() < _LEAST_ACCEPTANCE:
            return None
        points = np.where(is_accepted[:, None], proposed, points)
        log_target = np.where(is_accepted, found, log_target)
        pair = (k - k.mean(0) for k in (origin, np.column_stack([points, log_target])))
        first, last = (k / np.linalg.norm(k, axis=0) for k in pair)
        if (correlation := np.abs(np.sum(first * last, 0)).max()) < _MOST_CORRELATION:
            if _has_heavy_tail(found - there):  # The proposal misses a tail of the posterior.
                return None
            ess = 1 / (1 / count + correlation**2 / ess)
            return _Moved(points, ess, log_mean_weight(found - there))
    return None
