"""Rejection sampling's envelope: the smallest k for which k times the proposal tops the target."""

from typing import NamedTuple

import numpy as np

from tfbayes.annotations import Nest
from tfbayes.errors import InferenceError
from tfbayes.inference.core.candidates import draw_weighed, log_densities
from tfbayes.inference.core.proposals import Proposal
from tfbayes.inference.core.run import Run

_CLIMBERS, _TRIES, _ROUNDS = 8, 64, 40


class Peak(NamedTuple):
    """The largest log ratio of the target's density to the proposal's, and where it is."""

    log_ratio: float
    point: np.ndarray
    is_unbounded: bool


def find_peak(run: Run, proposal: Proposal, hint: np.ndarray | None = None) -> Peak:
    """Maximise the density ratio by a random search from the best of some draws, and `hint`."""
    draws = draw_weighed(run, proposal, 4096)
    low, centre, high = np.quantile(draws.points, [0.16, 0.5, 0.84], axis=0)
    spread = np.where(high > low, (high - low) / 2, 1.0)
    points = draws.points[np.argsort(draws.log_weights)[-_CLIMBERS:]].astype(np.float64)
    points[0] = run.start if hint is None else hint
    rounding = 8 * np.finfo(run.start.dtype).eps

    def height(trials: np.ndarray) -> np.ndarray:
        target, envelope = log_densities(run, proposal, trials)
        with np.errstate(invalid="ignore"):
            # Far out, both are huge, and their difference is mostly rounding.
            ratio = target - envelope - rounding * (np.abs(target) + np.abs(envelope))
        return np.where(np.isfinite(ratio), ratio, -np.inf)

    heights, rows = height(points), np.arange(_CLIMBERS)
    first_best = heights.max()
    for attempt in range(_ROUNDS):
        sizes = 10 ** run.rng.uniform(-3, 0.5, (_CLIMBERS, _TRIES, 1))
        noise = run.rng.normal(size=(_CLIMBERS, _TRIES, run.dim))
        trials = points[:, None] + sizes * spread * noise
        trials[:, :4] = centre + (points - centre)[:, None] * np.array([[1.2], [2], [4], [16]])
        tried = height(trials.reshape(-1, run.dim)).reshape(_CLIMBERS, _TRIES)
        best, gain = tried.argmax(axis=1), tried.max() - heights.max()
        better = tried[rows, best] > heights
        points[better], heights[better] = trials[rows, best][better], tried[rows, best][better]
        far = np.abs((points[heights.argmax()] - centre) / spread).max() > 1e4
        if far or (attempt > 4 + run.dim and not gain > 1e-4):
            break
    top = int(heights.argmax())
    return Peak(float(heights[top]), points[top], bool(far and heights[top] > first_best + 3))


def _describe(run: Run, point: np.ndarray) -> tuple[Nest, str]:
    """A flat point's constrained values, and the same as text for a message."""
    values = {name: value[0] for name, value in run.constrain(run.cast(point)[None]).items()}
    parts = (f"{k} = {np.array2string(v, precision=4, threshold=10)}" for k, v in values.items())
    return run.layout.schema.pack(values), ", ".join(parts)


def no_finite_k(run: Run, peak: Peak) -> InferenceError:
    point, text = _describe(run, peak.point)
    return InferenceError(
        f"No finite k exists: the target over the proposal grows without bound, towards {text}. "
        "Use a proposal with heavier tails than the target's, such as a StudentT or a Cauchy.",
        point=point,
    )


def k_too_small(run: Run, peak: Peak, log_k: float) -> InferenceError:
    point, text = _describe(run, peak.point)
    with np.errstate(over="ignore"):
        needed, given = np.exp([peak.log_ratio, log_k])
    return InferenceError(
        f"The envelope fails: at {text} the target is above k times the proposal, which would "
        f"bias the draws. It needs k of at least {needed:.4g} (log_k = {peak.log_ratio:.5f}), not "
        f"{given:.4g}. Raise log_k, or leave it out to have it found.",
        point=point,
        log_k=peak.log_ratio,
    )
