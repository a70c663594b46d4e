"""Whether a result's draws cover every mode that holds real mass."""

from typing import NamedTuple

import numpy as np
import scipy.special

from tfbayes.diagnostics.verdict import Doubt
from tfbayes.inference.core.evaluation import Evaluator
from tfbayes.inference.core.modes.search import Mode

# A mode matters if it holds this share of the mass and would add this much to a variance.
_LEAST_SHARE, _LEAST_VARIANCE = 1e-4, 0.05
# One within so many of the draws' sds is a part of what they cover.
_NEAR = 4.0
_JUDGED_DRAWS, _DRAWS_A_DIMENSION = 4000, 20


class Coverage(NamedTuple):
    """For a verdict: its doubts, and its remarks on what is not checked."""

    doubts: list[Doubt]
    remarks: tuple[str, ...]


class _Summary(NamedTuple):
    """A mode in constrained values: its centre, and a robust sd for each entry."""

    values: np.ndarray
    sds: np.ndarray


def check_coverage(run: Evaluator, modes: list[Mode], draws: np.ndarray) -> Coverage:
    """`draws` are flat, equally weighted, and of shape [draw, dim]."""
    if not modes or len(draws) < _DRAWS_A_DIMENSION:
        return Coverage([], ())
    rng = np.random.default_rng(0)
    draws = draws[rng.integers(len(draws), size=min(len(draws), _JUDGED_DRAWS))].astype(np.float64)
    summaries = [_summary(run, each, rng) for each in modes]
    # For each mode, the heaviest one that it merely relabels, which may be itself.
    originals: list[int] = []
    may_swap = run.problem.parameters.may_swap
    for place, own in enumerate(summaries):
        alike = (k for k in originals if may_swap and _is_relabelling(summaries[k], own))
        originals.append(next(alike, place))
    distinct = sorted(set(originals))
    shares = scipy.special.softmax([modes[k].log_mass for k in distinct])
    distances, reached = np.transpose([_reach(draws, each) for each in modes])
    home = int(np.argmin(distances))
    # A draw is itself about sqrt(dim) sds out along its own direction, so that tells nothing.
    scores = np.abs([each.gaussian.loc for each in modes] - draws.mean(0)) / (draws.std(0) + 1e-30)
    is_far = (scores.max(1) > _NEAR) | (distances > np.sqrt(run.dim) + _NEAR / 2)

    doubts = []
    for place, share in zip(distinct, shares, strict=True):
        copies = np.equal(originals, place)
        distance = distances[copies].min()
        matters = share > _LEAST_SHARE and share * distance**2 > _LEAST_VARIANCE
        is_missed = distance > _NEAR and is_far[copies].all() and reached[copies].max() < share / 10
        if matters and is_missed and not copies[home]:
            doubts.append(_missed(run, summaries[home], summaries[place], share))
    twins = [k for k, each in enumerate(originals) if each == originals[home] and k != home]
    remarks = [_relabelled(run, summaries[home], summaries[k]) for k in twins[:1]]
    return Coverage(doubts[:1], tuple(remarks))


def _summary(run: Evaluator, mode: Mode, rng: np.random.Generator) -> _Summary:
    points = np.concatenate([mode.gaussian.loc[None], mode.gaussian.sample(63, rng)])
    columns = run.layout.schema.to_columns(run.constrain(run.cast(points))).astype(np.float64)
    return _Summary(columns[0], 1.5 * np.median(np.abs(columns - columns[0]), 0) + 1e-30)


def _is_relabelling(one: _Summary, other: _Summary) -> bool:
    """Whether entries have only swapped their values, and any share p has become 1 - p."""
    moved = np.flatnonzero(np.abs(one.values - other.values) > one.sds + other.sds)
    if not 2 <= len(moved) <= 2000:
        return False
    values, sds = other.values[moved, None], other.sds[moved, None]
    is_as_wide = np.abs(np.log(one.sds / sds)) < 0.7
    is_swapped = ((np.abs(one.values - values) < sds) & is_as_wide).any(1)
    is_complement = np.abs(one.values + other.values - 1)[moved] < other.sds[moved]
    return bool(is_swapped.sum() >= 2 and (is_swapped | is_complement).all())


def _reach(draws: np.ndarray, mode: Mode) -> tuple[float, float]:
    """Along the direction that best tells a mode from the draws: its distance, in their sds, and
    the share of them that come within one of its own sds."""
    mean, sds = draws.mean(0), draws.std(0) + 1e-30
    white, offset = (draws - mean) / sds, (mode.gaussian.loc - mean) / sds
    direction = offset
    if len(draws) >= _DRAWS_A_DIMENSION * len(mean) and len(mean) <= 200:
        covariance = white.T @ white / len(white) + 1e-9 * np.eye(len(mean))
        direction = np.linalg.solve(covariance, offset)
    along, place = white @ direction, offset @ direction
    scale = mode.gaussian.scale
    width = np.linalg.norm(direction / sds * scale if scale.ndim == 1 else direction / sds @ scale)
    return place / (along.std() + 1e-30), np.mean(np.abs(along - place) < width)


def _differences(run: Evaluator, home: _Summary, other: _Summary) -> str:
    gaps = np.abs(home.values - other.values) / (home.sds + other.sds)
    return ", and ".join(
        f"{run.layout.schema.label(k)} is {other.values[k]:.3g} and not {home.values[k]:.3g}"
        for k in np.argsort(-gaps)[:2]
        if gaps[k] >= min(gaps.max(), 1)
    )


def _missed(run: Evaluator, home: _Summary, other: _Summary, share: float) -> Doubt:
    return Doubt(
        "modes",
        f"The posterior has several modes, and the result misses one with about {100 * share:.2g}% "
        f"of the mass, where {_differences(run, home, other)}. Use smc_sample, from a prior or a "
        "proposal that covers them all, or rule a mode out by a prior or a constraint.",
    )


def _relabelled(run: Evaluator, home: _Summary, other: _Summary) -> str:
    return (
        "the modes that are a mere relabelling of this one, as of a mixture's components. In one, "
        f"{_differences(run, home, other)}. The labels are arbitrary; an order, as by "
        "tfb.Ascending, would fix them."
    )
