"""The peaks of a density of a few coordinates, by Newton's method on finite differences."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

Density = Callable[[np.ndarray], np.ndarray]

_NUDGE, _MAX_ITERATIONS, _FAR = 0.05, 40, 2.5
# A flatter direction, such as a log scale's far below its mode, is taken to bend by this much.
_LEAST_BEND, _LONGEST_STEP = 0.25, 3.0
_SHARES = np.array([3.0, 1.0, 0.4, 0.1, 0.02])
# In nats: the gain of a last step, and how much lighter than the best a peak holds no mass.
_NEGLIGIBLE_GAIN, _HOPELESS_GAP = 0.05, 10.0


class Peaks(NamedTuple):
    centres: np.ndarray
    covariances: np.ndarray
    log_masses: np.ndarray


def find_peaks(log_density: Density, starts: np.ndarray, narrowest: float) -> Peaks:
    """The distinct ends that hold any mass, and then the crests of the heaviest one's long tails.

    A tail is sought by holding one coordinate far out, if its sd is at least the `narrowest`.
    """
    found = _climb(log_density, starts, np.zeros(starts.shape, bool))
    if not found.log_masses.size:
        return found
    sds = np.sqrt(np.diag(found.covariances[best := found.log_masses.argmax()]))
    moves = np.diag(np.maximum(3 * sds, _FAR))[sds >= narrowest]
    moves = np.r_[moves, -moves]
    tails = _climb(log_density, found.centres[best] + moves, moves != 0, found.log_masses[best])
    joined = Peaks(*map(np.concatenate, zip(found, tails, strict=True)))
    kept = joined.log_masses >= joined.log_masses.max() - _HOPELESS_GAP
    return Peaks(*(each[kept] for each in joined))


def _climb(
    log_density: Density, starts: np.ndarray, is_held: np.ndarray, rival: float = -np.inf
) -> Peaks:
    if not len(starts):
        return Peaks(starts, starts[..., None] * starts[:, None], np.empty(0))
    points, dim = starts.copy(), starts.shape[1]
    heights, covariances = log_density(points), np.tile(np.eye(dim), (len(points), 1, 1))
    is_active = np.isfinite(heights)
    for _ in range(_MAX_ITERATIONS):
        if not (active := np.flatnonzero(is_active)).size:
            break
        gradients, hessians = _derivatives(log_density, points[active], heights[active])
        is_free = ~is_held[active]
        gradients *= is_free
        hessians = np.where(is_free[:, None] & is_free[..., None], hessians, -np.eye(dim))
        bends, axes = np.linalg.eigh(-hessians)
        covariances[active] = axes / np.maximum(np.abs(bends), _LEAST_BEND)[:, None] @ axes.mT
        steps = np.matvec(covariances[active], gradients)
        steps *= _LONGEST_STEP / np.maximum(np.abs(steps).max(1, keepdims=True), _LONGEST_STEP)
        trials = points[active, None] + _SHARES[:, None] * steps[:, None]
        found = log_density(trials.reshape(-1, dim)).reshape(trials.shape[:2])
        gains = found.max(1) - heights[active]
        risen = np.flatnonzero(gains > 0)
        points[active[risen]] = trials[risen, found.argmax(1)[risen]]
        heights[active[risen]] += gains[risen]
        # A climb ends too if many more steps like its last would leave it far below the rival.
        could_matter = heights[active] + 5 * gains > rival - _HOPELESS_GAP
        is_active[active] = (gains > _NEGLIGIBLE_GAIN) & could_matter
        heights[_is_beside_a_higher(points, covariances, heights, ~is_active)] = -np.inf
        is_active &= np.isfinite(heights)
    masses = heights + 0.5 * np.linalg.slogdet(covariances)[1]
    kept = np.isfinite(masses)
    return Peaks(points[kept], covariances[kept], masses[kept])


def _is_beside_a_higher(
    points: np.ndarray, covariances: np.ndarray, heights: np.ndarray, has_ended: np.ndarray
) -> np.ndarray:
    """Whether a point is within an sd of a higher one, or within two if that one has ended."""
    gaps = points[:, None] - points
    squares = np.vecdot(gaps, np.matvec(np.linalg.inv(covariances), gaps))
    return ((squares < np.where(has_ended, 4, 1)) & (heights[:, None] < heights)).any(1)


@np.errstate(invalid="ignore")
def _derivatives(
    log_density: Density, points: np.ndarray, heights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    count, dim = points.shape
    rows, columns = np.array([*itertools.combinations(range(dim), 2)], int).reshape(-1, 2).T
    steps = _NUDGE * np.r_[np.eye(dim), np.eye(dim)[rows] + np.eye(dim)[columns]]
    around = (points[:, None] + np.r_[steps, -steps]).reshape(-1, dim)
    rises = log_density(around).reshape(count, -1) - heights[:, None]
    ahead, behind = np.split(np.where(np.isfinite(rises), rises, -1.0), 2, 1)
    own, paired = np.split(ahead + behind, [dim], 1)
    second = own[:, None] * np.eye(dim)
    crossed = (paired - own[:, rows] - own[:, columns]) / 2
    second[:, rows, columns] = second[:, columns, rows] = crossed
    return (ahead - behind)[:, :dim] / (2 * _NUDGE), second / _NUDGE**2
