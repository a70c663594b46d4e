"""Fitting the proposal of the outer coordinates, by adaptive multiple importance sampling.

Every round's points are kept, and weighted against all rounds' mixtures (Cornuet et al., 2012).
"""

from typing import NamedTuple

import numpy as np
import scipy.special

from tfbayes.inference.mcmc.one_block.collapsed import Collapsed
from tfbayes.inference.mcmc.one_block.mixture import Mixture, Squash, fitted
from tfbayes.inference.mcmc.one_block.peaks import find_peaks

_MOST_OUTER, _MOST_COMPONENTS = 14, 8
# Starts lie this far from the guess in each coordinate. A log scale may have a peak at either end.
_START_RADIUS, _STARTS, _STARTS_IF_SLOW = 2.5, 9, 3
# In seconds a point: above this, the search has fewer starts, and the rounds fewer points.
_SLOW = 1e-3
_POINTS, _POINTS_IF_SLOW, _LEAST_ROUNDS, _MOST_ROUNDS = 512, 128, 3, 8
# The share and the width of the component that guards the tails: while exploring, and for good.
_EXPLORING, _GUARDING = (0.4, 2.2), (0.08, 2.0)
_EMPHASIS = 0.5
# In effective draws a proposal: enough to stop fitting, and too few to beat gradients.
_GOOD, _POOR = 0.4, 0.05
# If the latent values alone give log weights of a larger sd, their Gaussian is too rough.
_MOST_NOISE, _TRIALS = 1.2, 32


class Proposal(NamedTuple):
    """A mixture, with the effective draws that it promises for each proposal."""

    mixture: Mixture
    efficiency: float


def fit_proposal(collapsed: Collapsed) -> Proposal | None:
    """None if it would do badly. It has a seed of its own, so a problem needs it only once."""
    rng, start, dim = np.random.default_rng(0), collapsed.start, len(collapsed.start)
    if dim > _MOST_OUTER:
        return None
    if collapsed.complete and not _is_steady(collapsed, rng):
        return None
    is_slow = collapsed.seconds > _SLOW
    signs = rng.choice([-1.0, 1.0], ((_STARTS_IF_SLOW if is_slow else _STARTS) // 2, dim))
    starts = start + _START_RADIUS * np.r_[np.zeros((1, dim)), signs, -signs]
    centres, covariances, masses = find_peaks(collapsed.log_marginal, np.unique(starts, axis=0))
    if not 0 < len(centres) <= _MOST_COMPONENTS:
        return None
    shares = scipy.special.softmax(masses) + 0.1 / len(masses)
    sds = np.sqrt(np.einsum("kdd->kd", covariances).max(0) + centres.var(0))
    found = Mixture.near(shares, centres, covariances, Squash.around(centres.mean(0), sds))
    mixtures, points, heights = [], np.empty((0, dim)), np.empty(0)
    for index in range(_MOST_ROUNDS):
        mixtures.append(found.guarded(*_EXPLORING))
        new = mixtures[-1].sample(_POINTS_IF_SLOW if is_slow else _POINTS, rng)
        points, heights = np.r_[points, new], np.r_[heights, collapsed.log_marginal(new, rng)]
        drawn_from = np.logaddexp.reduce([each.log_density(points) for each in mixtures])
        if not np.isfinite(heights).any():
            return None
        weights = scipy.special.softmax(heights - drawn_from)
        # Judged before it is fitted to the latest points, which would flatter it.
        ratios = heights - found.guarded(*_GUARDING).log_density(points)
        efficiency = _efficiency(ratios, weights)
        # A chain sticks where the mixture is too thin, so those points count for more.
        weights *= np.exp(_EMPHASIS * (ratios - ratios.max()))
        weights = np.minimum(weights / weights.sum(), len(weights) ** -0.5)
        supported = weights.sum() ** 2 / (weights @ weights) / (dim + 3) ** 2 / 1.5
        found = fitted(points, weights, found, int(np.clip(supported, 1, _MOST_COMPONENTS)), rng)
        if index + 1 >= _LEAST_ROUNDS and efficiency > _GOOD:
            break
    return Proposal(found.guarded(*_GUARDING), efficiency) if efficiency > _POOR else None


def _is_steady(collapsed: Collapsed, rng: np.random.Generator) -> bool:
    heights = collapsed.log_marginal(np.tile(collapsed.start, (_TRIALS, 1)), rng)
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
