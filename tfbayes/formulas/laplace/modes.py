"""The modes of the scales' marginal density, climbed from each of the pilot's fits."""

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tfbayes.formulas.laplace.marginal import ConditionalMode, Marginal
from tfbayes.formulas.model import FormulaModel
from tfbayes.inference.core.modes.search import Mode
from tfbayes.models.problem import Problem
from tfbayes.results.surrogates import FactorGaussian, Gaussian

_MAX_ITERATIONS, _HALVINGS = 30, 10
# In sds: the step of a finite difference, the longest step of the search, and its last.
_NUDGE, _LONGEST_STEP, _LAST_STEP = 0.05, 5.0, 0.1
# How much longer the axes may grow in one iteration.
_MOST_GROWTH = 2.0
# In nats: a mode that is so much lighter than the best holds no mass.
_HOPELESS_GAP = 15.0
_NUM_DRAWS, _MAX_DENSE = 500, 200


class Peak(NamedTuple):
    """Where a climb ended, with axes that are one sd long, and whether that is a mode."""

    mode: ConditionalMode
    axes: np.ndarray
    is_mode: bool

    @property
    def log_mass(self) -> float:
        log_volume = 0.5 * len(self.axes) * math.log(2 * math.pi) + np.linalg.slogdet(self.axes)[1]
        return self.mode.log_prob + log_volume


def find_peaks(marginal: Marginal, advance: Callable[[], None] = lambda: None) -> list[Peak]:
    """The different ends that hold any mass, from the heaviest down."""
    peaks: list[Peak] = []
    for start in marginal.starts:
        if peak := _climb(marginal, start, [k for k in peaks if k.is_mode], advance):
            peaks.append(peak)
    # A climb that got stuck matters only if it is above every mode.
    highest = max((k.mode.log_prob for k in peaks if k.is_mode), default=-np.inf)
    peaks = [k for k in peaks if k.is_mode or k.mode.log_prob > highest + 1]
    peaks.sort(key=lambda each: (each.is_mode, -each.log_mass))
    return [k for k in peaks if k.log_mass > peaks[0].log_mass - _HOPELESS_GAP]


def _is_near(marginal: Marginal, point: np.ndarray, peak: Peak) -> bool:
    gap = (point - peak.mode.point)[marginal.outer]
    return bool(np.linalg.norm(np.linalg.solve(peak.axes, gap)) < 1)


def _climb(
    marginal: Marginal, start: np.ndarray, known: list[Peak], advance: Callable[[], None]
) -> Peak | None:
    """Newton's method on finite differences. None if it meets a `known` mode, or cannot start."""
    here, axes = ConditionalMode(start, None, -np.inf), np.eye(len(marginal.outer))

    def moved(step: np.ndarray) -> ConditionalMode:
        """A step from here, in units of the axes."""
        advance()
        return marginal.given(here.point[marginal.outer] + axes @ step, here)

    if not np.isfinite((here := moved(np.zeros(len(axes)))).log_prob):
        return None
    if not len(axes):  # The user has fixed every scale.
        return Peak(here, axes, True)
    for _ in range(_MAX_ITERATIONS):
        if any(_is_near(marginal, here.point, each) for each in known):
            return None
        gradient, hessian = _derivatives(lambda k: moved(k).log_prob, here.log_prob, len(axes))
        if not np.isfinite(hessian).all():
            break
        values, vectors = np.linalg.eigh(-hessian)
        if (
            values.min() > 0
            and np.linalg.norm(gradient @ (root := vectors / values**0.5)) < _LAST_STEP
        ):
            last = moved(root @ (gradient @ root))
            directions, sds, _ = np.linalg.svd(axes @ root)
            return Peak(max(here, last, key=lambda each: each.log_prob), directions * sds, True)
        root = vectors / np.maximum(np.abs(values), 1e-6) ** 0.5
        step = root @ (gradient @ root)
        step *= min(1, _LONGEST_STEP / (np.linalg.norm(step) + 1e-300))
        trials = (moved(step * 0.5**k) for k in range(_HALVINGS))
        if (higher := next((k for k in trials if k.log_prob > here.log_prob), None)) is None:
            break
        here, axes = higher, axes @ vectors / np.maximum(np.abs(values), _MOST_GROWTH**-2) ** 0.5
    return Peak(here, axes, False)


@np.errstate(invalid="ignore")
def _derivatives(
    height: Callable[[np.ndarray], float], centre: float, size: int
) -> tuple[np.ndarray, np.ndarray]:
    steps = _NUDGE * np.eye(size)
    ahead, behind = (np.array([height(sign * k) - centre for k in steps]) for sign in (1, -1))
    second = np.diag(ahead + behind)
    for i, j in itertools.combinations(range(size), 2):
        second[i, j] = second[j, i] = height(steps[i] + steps[j]) - centre - ahead[i] - ahead[j]
    return (ahead - behind) / (2 * _NUDGE), second / _NUDGE**2


def in_flat_coordinates(marginal: Marginal, peak: Peak) -> FactorGaussian:
    """A factor Gaussian, whose common factors are the scales, the coefficients and the smooths.

    Given these, the groups' effects are taken to be independent of one another.
    """
    mode, is_shared = peak.mode, marginal.is_shared
    units = np.zeros((len(is_shared), is_shared.sum()))
    units[is_shared] = np.eye(is_shared.sum())
    covariances = mode.factors.solve(units)
    root = np.linalg.cholesky(covariances[is_shared])
    by_common = np.linalg.solve(root, covariances.T).T
    noise = np.random.default_rng(0).standard_normal((len(is_shared), _NUM_DRAWS))
    draws = mode.factors.draws(noise)
    draws -= by_common @ np.linalg.solve(root, draws[is_shared])

    outer = mode.point[marginal.outer]
    nudged = [marginal.given(outer + _NUDGE * axis, mode).point for axis in peak.axes.T]
    # At fixed scales the map to flat coordinates is affine, so moves need not be small.
    points = np.tile(mode.point, (len(root) + _NUM_DRAWS, 1))
    points[:, marginal.latent.places] += np.c_[by_common, draws].T
    flat = marginal.flat(np.concatenate([[mode.point, *nudged], points]))
    by_scales, by_common, rest = np.split(flat[1:] - flat[0], [len(nudged), -_NUM_DRAWS])
    factors = np.concatenate([by_scales / _NUDGE, by_common]).T
    own = np.sqrt(np.square(rest).mean(0) + 1e-8 * np.square(factors).sum(1))
    return FactorGaussian(flat[0].copy(), factors, own)


def as_mode(marginal: Marginal, peak: Peak) -> Mode:
    fit = in_flat_coordinates(marginal, peak)
    scale = np.sqrt(fit.moments()[1])
    if len(scale) <= _MAX_DENSE and np.isfinite(scale).all():
        upper = np.linalg.qr(np.c_[fit.factors, np.diag(fit.own)].T).R
        scale = upper.T * np.sign(np.diag(upper))
    return Mode(Gaussian(fit.loc, scale), peak.log_mass)


def modes_of_scales(problem: Problem[FormulaModel]) -> list[Mode]:
    """From the heaviest down. Empty if the only one that holds mass is at the problem's start."""
    marginal = Marginal(problem, None)
    peaks = [each for each in find_peaks(marginal) if each.is_mode]
    if len(peaks) == 1 and _is_near(marginal, marginal.starts[0], peaks[0]):
        return []
    modes = (as_mode(marginal, each) for each in peaks)
    # A normal can reach past a bound that the user's prior sets on a coefficient.
    return [each for each in modes if np.isfinite(each.gaussian.scale).all()]
