"""Fitting the proposal of the outer coordinates, by adaptive multiple importance sampling.

Every round's points are kept, and weighted against all rounds' mixtures (Cornuet et al., 2012).
"""

from typing import NamedTuple

import numpy as np
import scipy.special

from tfbayes.inference.mcmc.one_block.collapsed import MOST_OUTER, Collapsed
from tfbayes.inference.mcmc.one_block.mixture import Mixture, Squash, fitted, patched
from tfbayes.inference.mcmc.one_block.peaks import find_peaks

_MOST_COMPONENTS = 8
# Starts lie this far from the guess in each coordinate. A log scale may have a peak at either end.
_START_RADIUS, _STARTS, _STARTS_IF_SLOW = 2.5, 7, 3
# In seconds a point: above this, the search has fewer starts, and the rounds fewer points.
_SLOW = 1e-3
# A slow search does not seek the tails of a coordinate whose sd is less.
_NARROW = 0.1
_POINTS, _POINTS_IF_SLOW, _LEAST_ROUNDS, _MOST_ROUNDS = 512, 128, 3, 8
# The share and the width of the component that guards the tails: while exploring, and for good.
_EXPLORING, _GUARDING = (0.3, 2.0), (0.08, 2.0)
# In effective draws a proposal: enough to stop fitting, and too few to beat gradients.
_GOOD, _POOR = 0.4, 0.05
# If the latent values alone give log weights of a larger sd, their Gaussian is too rough.
_MOST_NOISE, _TRIALS = 1.2, 32
# A point whose log weight is this far above the usual gets a component of this share.
_STICKY, _SEED_SHARE = 3.0, 0.03


class Proposal(NamedTuple):
    """A mixture, with the effective draws that it promises for each proposal."""

    mixture: Mixture
    efficiency: float


def fit_proposal(collapsed: Collapsed) -> Proposal | None:
    """None if it would do badly. It has a seed of its own, so a problem needs it only once."""
    rng, start, dim = np.random.default_rng(0), collapsed.starts[0], collapsed.starts.shape[1]
    if dim > MOST_OUTER:
        return None
    if collapsed.complete and not _is_steady(collapsed, rng):
        return None
    is_slow = collapsed.seconds > _SLOW
    signs = rng.choice([-1.0, 1.0], ((_STARTS_IF_SLOW if is_slow else _STARTS) // 2, dim))
    starts = np.r_[collapsed.starts, start + _START_RADIUS * np.r_[signs, -signs]]
    narrowest = _NARROW * is_slow
    centres, covariances, masses = find_peaks(
        collapsed.log_marginal, np.unique(starts, axis=0), narrowest
    )
    if not len(centres):
        return None
    shares = scipy.special.softmax(masses) + 0.1 / len(masses)
    squash = Squash.around(centres[masses.argmax()], np.sqrt(np.diag(covariances[masses.argmax()])))
    found = _adapted(collapsed, Mixture.near(shares, centres, covariances, squash), rng)
    return found if found and found.efficiency > _POOR else None


def thinly_covered(collapsed: Collapsed, proposal: Proposal, points: np.ndarray) -> np.ndarray:
    """Those of some outer points at which a chain would stick."""
    usual = proposal.mixture.sample(_TRIALS, np.random.default_rng(0))
    both = np.r_[points, usual]
    ratios = collapsed.log_marginal(both) - proposal.mixture.log_density(both)
    return points[ratios[: len(points)] > np.median(ratios[len(points) :]) + _STICKY]


def mended(
    collapsed: Collapsed, proposal: Proposal, points: np.ndarray, rng: np.random.Generator
) -> Proposal:
    """The proposal, fitted again from components that are added at these points."""
    found = proposal.mixture.unguarded()
    for point in points:
        found = found.with_component(point, _SEED_SHARE)
    return _adapted(collapsed, found, rng, 2) or proposal


def _adapted(
    collapsed: Collapsed, found: Mixture, rng: np.random.Generator, effort: int = 1
) -> Proposal | None:
    dim, count = found.centres.shape[1], _POINTS_IF_SLOW if collapsed.seconds > _SLOW else _POINTS
    mixtures, points, heights = [], np.empty((0, dim)), np.empty(0)
    for index in range(_MOST_ROUNDS):
        even = np.sqrt(found.shares)  # Small components, which lie in the tails, get more points.
        mixtures.append(found._replace(shares=even / even.sum()).guarded(*_EXPLORING))
        new = mixtures[-1].sample(effort * count, rng)
        points, heights = np.r_[points, new], np.r_[heights, collapsed.log_marginal(new, rng)]
        drawn_from = np.logaddexp.reduce([each.log_density(points) for each in mixtures])
        if not np.isfinite(heights).any():
            return None
        weights = scipy.special.softmax(heights - drawn_from)
        # Judged before it is fitted to the latest points, which would flatter it.
        ratios = heights - found.guarded(*_GUARDING).log_density(points)
        efficiency = _efficiency(ratios, weights)
        weights = np.minimum(weights, len(weights) ** -0.5)  # Truncated, as by Ionides (2008).
        supported = weights.sum() ** 2 / (weights @ weights) / (dim + 3) ** 2 / 1.5
        found = fitted(points, weights, found, int(np.clip(supported, 1, _MOST_COMPONENTS)), rng)
        found = patched(found, points, heights, weights)
        if index + 1 >= _LEAST_ROUNDS and efficiency > _GOOD:
            break
    return Proposal(found.guarded(*_GUARDING), max(efficiency, _POOR))


def _is_steady(collapsed: Collapsed, rng: np.random.Generator) -> bool:
    heights = collapsed.log_marginal(np.tile(collapsed.starts[0], (_TRIALS, 1)), rng)
    return bool(np.isfinite(heights).all() and heights.std() < _MOST_NOISE)


def _efficiency(log_ratios: np.ndarray, weights: np.ndarray) -> float:
    """Of an independence chain, from its `log_ratios` at points that `weights` make the target."""
    order = np.argsort(log_ratios)[np.sum(~np.isfinite(log_ratios)) :]
    ratios = np.exp(np.maximum(log_ratios[order] - log_ratios[order].max(), -200))
    weights = weights[order]
    proposed = weights / ratios / np.sum(weights / ratios)
    # From a point, every higher proposal is accepted, and a lower one by its ratio.
    accepted = 1 - np.cumsum(proposed) + np.cumsum(proposed * ratios) / ratios
    return float(1 / (weights @ (2 / np.maximum(accepted, 1e-12) - 1)))
