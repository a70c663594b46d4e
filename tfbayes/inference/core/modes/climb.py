"""Climbing from many points at once, by L-BFGS on the host.

A hierarchy's density is highest in the neck of its funnel, where there is no mass. So what climbs
is not a point but a diagonal Gaussian, and its height is the evidence lower bound (ELBO), estimated
from four fixed draws, so that it is a smooth function.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

# From points and a typical scale for each coordinate, the log densities and their gradients.
Slopes = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]

_MEMORY = 8
_MAX_LOG_SD, _MAX_LOG_SD_STEP = 30.0, 2.0
# A climber stops once it gains less than this, in nats, in so many steps.
_NEGLIGIBLE_GAIN, _PATIENCE = 0.02, 5
# One that gained more than this in its last steps may be on a slope without end, and is no summit.
_STILL_RISING = 2.0


class Summits(NamedTuple):
    """Where the climbers ended: the mean and the sds of each, from the highest ELBO down."""

    centres: np.ndarray
    sds: np.ndarray
    heights: np.ndarray


def climb(slopes: Slopes, starts: np.ndarray, max_steps: int, first_log_sd: float) -> Summits:
    count, dim = starts.shape
    noise = _fixed_noise(dim)
    states = np.concatenate([starts, np.full((count, dim), first_log_sd)], 1)
    heights, gradients = _elbo(slopes, states, noise)
    moves, changes = np.zeros((2, _MEMORY, *states.shape))
    rates, history = np.ones(count), [heights.copy()]
    active = np.flatnonzero(np.isfinite(heights))
    for _ in range(max_steps):
        if not active.size:
            break
        step = _direction(states[active], gradients[active], moves[:, active], changes[:, active])
        step[:, dim:] = step[:, dim:].clip(-_MAX_LOG_SD_STEP, _MAX_LOG_SD_STEP)
        step *= rates[active, None]
        new_heights, new_gradients = _elbo(slopes, states[active] + step, noise)
        rose = new_heights > heights[active]
        risen, fallen = active[rose], active[~rose]
        for memory, newest in ((moves, step), (changes, gradients[active] - new_gradients)):
            memory[:, risen] = np.concatenate([memory[1:, risen], newest[None, rose]])
        states[risen] += step[rose]
        heights[risen], gradients[risen] = new_heights[rose], new_gradients[rose]
        # Each climber backtracks by itself, one trial a step, so that none waits for another.
        rates[risen] = np.minimum(4 * rates[risen], 1)
        rates[fallen] /= 8
        moves[:, fallen[rates[fallen] < 0.01]] = 0  # Its curvature pairs have misled it.
        history.append(heights.copy())
        if len(history) > _PATIENCE:
            is_gaining = (heights - history[-1 - _PATIENCE])[active] > _NEGLIGIBLE_GAIN
            is_backtracking = (rates[active] > 1e-9) & (rates[active] < 1e-3)
            active = active[is_gaining | is_backtracking]
    is_settled = heights - history[-min(len(history), 1 + _PATIENCE)] < _STILL_RISING
    is_bounded = states[:, dim:].max(1) < _MAX_LOG_SD - _MAX_LOG_SD_STEP
    order = [k for k in np.argsort(-heights) if is_settled[k] and is_bounded[k]]
    return Summits(states[order, :dim], np.exp(states[order, dim:]), heights[order])


def _fixed_noise(dim: int) -> np.ndarray:
    """Two antithetic pairs of unit variance, as [draw, 1, dim].

    One pair could put a draw in each of two modes, or one in a funnel's neck and one in its mouth.
    Here each coordinate has an inner pair as well as an outer one.
    """
    rng = np.random.default_rng(0)
    angles = np.radians(rng.uniform(10, 30, dim) * rng.choice([-1, 1], dim))
    angles += np.pi / 2 * rng.integers(4, size=dim)
    pair = np.sqrt(2) * np.stack([np.cos(angles), np.sin(angles)])
    return np.concatenate([pair, -pair])[:, None]


def _elbo(slopes: Slopes, states: np.ndarray, noise: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Up to a constant, with its gradient in the means and the log sds. -inf if unusable."""
    centres, log_sds = np.split(states, 2, 1)
    offsets = np.exp(log_sds) * noise
    points, sds = np.concatenate(centres + offsets), np.tile(np.exp(log_sds), (len(noise), 1))
    values, gradients = slopes(points, sds)
    gradients = gradients.reshape(offsets.shape)
    heights = values.reshape(len(noise), -1).mean(0) + log_sds.sum(1)
    gradient = np.concatenate([gradients.mean(0), 1 + (offsets * gradients).mean(0)], 1)
    is_usable = np.isfinite(heights) & np.isfinite(gradient).all(1) & (log_sds.max(1) < _MAX_LOG_SD)
    return np.where(is_usable, heights, -np.inf), gradient


def _direction(
    states: np.ndarray, gradients: np.ndarray, moves: np.ndarray, changes: np.ndarray
) -> np.ndarray:
    """L-BFGS's two loops for each climber, around the diagonal Newton step that its sds imply."""
    dim = states.shape[1] // 2
    excess_curvature = np.maximum(np.abs(1 - gradients[:, dim:]), 1)
    diagonal = np.concatenate([np.exp(2 * states[:, dim:]), np.full((len(states), dim), 0.5)], 1)
    diagonal /= np.tile(excess_curvature, 2)
    products = np.einsum("mkd,mkd->mk", moves, changes)
    inverses = np.where(products > 1e-12, 1 / products, 0)
    direction, factors = gradients.copy(), np.zeros_like(products)
    for k in reversed(range(len(moves))):
        factors[k] = inverses[k] * np.vecdot(moves[k], direction)
        direction -= factors[k][:, None] * changes[k]
    direction *= diagonal
    for k in range(len(moves)):
        correction = factors[k] - inverses[k] * np.vecdot(changes[k], direction)
        direction += correction[:, None] * moves[k]
    return direction
