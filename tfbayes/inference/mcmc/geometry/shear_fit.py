"""Learning a `Shear`, which lets an intercept absorb the mean of non-centred effects.

It uses a few rows of the Hessian, from differences of gradients. An intercept has the same
curvature everywhere, and its Hessian entry with a raw effect is proportional to the effect's scale.
"""

import numpy as np

from tfbayes.inference.mcmc.geometry.points import Evaluate, take_points
from tfbayes.ops.mcmc.hamiltonian import Point
from tfbayes.ops.mcmc.reparameterisation import Shear

_NUM_POINTS, _NUM_CANDIDATES = 12, 12
# A ridge is thin if a coordinate's variance is this many times what the others leave it.
_LEAST_THINNESS = 4.0
# A curvature is steady if its sd is under this share of its mean.
_STEADY = 0.25
_LEAST_CORRELATION = 0.9
# To be worth having, a shear must move an intercept by this many of the ridge's widths.
_LEAST_SHIFT = 0.7


def fit_shear(points: Point, parents: list[int], evaluate: Evaluate, size: int) -> Shear:
    """Fit a shear, padded to `size` parents and intercepts: the identity if no ridge is curved."""
    x, _, g = points
    dim = x.shape[1]
    shapes = (dim, size), (size,), (size, dim), (dim, size), (dim, size)
    shear = Shear(*(np.zeros(shape) for shape in shapes))
    thinness = x.var(0) * g.var(0)
    thinness[parents] = 0
    # A raw effect's gradient has heavy tails, since it is multiplied by a scale.
    steadiness = np.abs(g).mean(0) / g.std(0)
    ranked = np.argsort(-steadiness * (thinness > _LEAST_THINNESS), kind="stable")
    candidates = ranked[:_NUM_CANDIDATES]
    if not (candidates := candidates[thinness[candidates] > _LEAST_THINNESS]).size:
        return shear
    few = take_points(points, slice(_NUM_POINTS))
    rows = _hessian_rows(few, candidates, 0.2 / g.std(0)[candidates], evaluate)
    own = rows[np.arange(len(candidates)), :, candidates]
    is_steady = (own.std(1) < -_STEADY * own.mean(1)) & np.isfinite(rows).all((1, 2))
    intercepts, rows = candidates[is_steady][:size], rows[is_steady][:size]
    if not intercepts.size:
        return shear
    precision = -rows.mean(1)[:, intercepts]
    strength = np.linalg.norm(rows / np.sqrt(np.diag(precision))[:, None, None], axis=0)
    is_soft, powers = _scale_forms(few.position[:, parents], np.log(strength + 1e-300))
    powers[:, [*parents, *intercepts]] = 0
    scale = np.exp(_log_scales(x[:, parents], is_soft) @ powers)
    entries = np.mean(rows / scale[:_NUM_POINTS], 1) * powers.any(0)
    weights = np.linalg.lstsq(precision, entries, 1e-10)[0].T
    shift = ((x - x.mean(0)) * (scale - scale.mean(0))) @ weights
    if not np.mean(np.sum(shift @ precision * shift, 1)) > _LEAST_SHIFT**2:
        return shear
    first, used = np.arange(len(parents)), np.arange(len(intercepts))
    shear.pick[parents, first], shear.is_soft[first], shear.powers[first] = 1, is_soft, powers
    shear.weights[:, used], shear.place[intercepts, used] = weights, 1
    return shear


def _hessian_rows(
    points: Point, axes: np.ndarray, steps: np.ndarray, evaluate: Evaluate
) -> np.ndarray:
    """The Hessian's rows for `axes` at each point, by forward differences: [axis, point, dim]."""
    moved = np.repeat(points.position[None], len(axes), 0)
    moved[np.arange(len(axes)), :, axes] += steps[:, None]
    gradients = evaluate(moved.reshape(-1, moved.shape[-1])).gradient.reshape(moved.shape)
    return (gradients - points.gradient) / steps[:, None, None]


def _log_scales(parents: np.ndarray, is_soft: np.ndarray) -> np.ndarray:
    return np.where(is_soft, np.log(np.logaddexp(0, parents) + 1e-300), parents)


def _scale_forms(parents: np.ndarray, strength: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Whether each parent's scale is softplus or exp, and its power in each log `strength`."""
    count, strength = parents.shape[1], strength - strength.mean(0)
    logs = np.stack([_log_scales(parents, np.full(count, each)) for each in (False, True)])
    logs -= logs.mean(1, keepdims=True)
    shared, own = logs.swapaxes(1, 2) @ strength, np.square(logs).sum(1)[..., None] + 1e-300
    fits = np.abs(shared) / np.sqrt(own) / (np.linalg.norm(strength, axis=0) + 1e-3)
    follows = (fits.max(0) == fits.max((0, 1))) & (fits.max(0) > _LEAST_CORRELATION)
    forms = np.sum(fits * follows, 2).argmax(0)
    # A scale is an sd, a variance or a precision, so its power is a multiple of a half.
    return forms.astype(bool), np.round(2 * (shared / own)[forms, np.arange(count)]) / 2 * follows
