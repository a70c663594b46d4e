"""A Gaussian at the marginal mode of the scales, and a conditional Gaussian for the rest."""

import contextlib
import functools
import itertools
import math
from dataclasses import replace

import numpy as np
import scipy.optimize
import tensorflow as tf

from tfbayes.diagnostics.verdict import Doubt
from tfbayes.errors import InferenceError
from tfbayes.formulas.laplace import quadrature
from tfbayes.formulas.laplace.marginal import ConditionalMode, Marginal
from tfbayes.formulas.model import FormulaModel
from tfbayes.inference.core.run import Run
from tfbayes.results.approximation import Approximation
from tfbayes.results.surrogates import FactorGaussian

_MAX_ITERATIONS = 30
# In the pilot's coordinates, whose unit is about an sd: the step of a finite difference, the
# longest step of the search, and the gradient at which the search ends.
_NUDGE, _LONGEST_STEP, _LEAST_GRADIENT = 0.05, 5.0, 0.05
# Two sds out, a normal's log density has fallen by 2. These bounds are a factor of 1.4 in the sd.
_LEAST_FALL, _MOST_FALL = 1.1, 3.8
_NUM_DRAWS = 500
# In sds: how far quadrature over the effects may move the mode of the scales.
_MOST_BIAS = 0.5


def marginal_laplace(run: Run[FormulaModel]) -> Approximation:
    marginal = Marginal(run.problem, run.readers)
    run.progress.begin("finding the mode", None, "evaluation")
    mode, axes = _find_mode(run, marginal)
    outer = mode.point[marginal.outer]
    sides = [[marginal.given(outer + by * axis, mode) for by in (-2, 2)] for axis in axes.T]
    falls = mode.log_prob - np.array([[side.log_prob for side in pair] for pair in sides])
    model, doubts = run.problem.structure, []
    is_exact = (model.family.of_log_y or model.family).is_normal and len(model.predictors) == 1
    bias = np.zeros(len(axes)) if is_exact else axes @ _corrections(marginal, sides)
    bias = np.abs(bias) / np.linalg.norm(axes, axis=1)
    if bias.max() > _MOST_BIAS:
        sentence = (
            "The fit does not match the posterior: the groups have too little data for their "
            f"effects to be normal, so {run.layout.free.label(marginal.outer[bias.argmax()])} is "
            f"off by about {bias.max():.1f} sds. Use sample."
        )
        doubts.append(Doubt("fit_mismatch", sentence))
    elif (is_odd := ~((falls > _LEAST_FALL) & (falls < _MOST_FALL)).all(1)).any():
        axis = axes[:, np.argmax(is_odd)] / np.linalg.norm(axes, axis=1)
        name = run.layout.free.label(marginal.outer[np.argmax(np.abs(axis))])
        sentence = (
            f"The fit does not match the posterior: that of {name} is far from normal, as it is "
            "with few groups or a scale near 0. Its mode is right, but its interval is not. Use "
            "sample."
        )
        doubts.append(Doubt("fit_mismatch", sentence))
    fit = _in_flat_coordinates(run, marginal, mode, axes)
    evidence = mode.log_prob + 0.5 * len(outer) * math.log(2 * math.pi) + np.linalg.slogdet(axes)[1]
    values = run.constrain(fit.loc[None])
    at_mode = run.layout.schema.pack({name: value[0] for name, value in values.items()})
    info = {"family": "effects integrated out", "curvature": "sparse", "mode": at_mode}
    info["num_evaluations"] = marginal.num_evaluations
    if not is_exact:
        mean = mode.point.copy()
        mean[marginal.latent] += quadrature.mean_shift(marginal, mode)
        fit = replace(fit, loc=_flat(run, marginal, mean))
    return Approximation(run.report(doubts, info, (evidence, math.nan)), fit, run.layout)


def _corrections(marginal: Marginal, sides: list[list[ConditionalMode]]) -> np.ndarray:
    """How far quadrature would move the mode along each axis, from `sides` two sds either way."""

    def slope(low: ConditionalMode, high: ConditionalMode) -> float:
        if not np.isfinite(low.log_prob + high.log_prob):  # The check of normality fails it.
            return 0.0
        ends = [quadrature.log_correction(marginal, each) for each in (low, high)]
        return (ends[1] - ends[0]) / 4

    return np.array([slope(*pair) for pair in sides])


def _flat(run: Run, marginal: Marginal, points: np.ndarray) -> np.ndarray:
    return run.layout.unconstrain(marginal.layout.constrain(tf.constant(points))).numpy()


def _find_mode(run: Run, marginal: Marginal) -> tuple[ConditionalMode, np.ndarray]:
    """Trust-region Newton on finite differences. Also returns axes that are one sd long."""
    start = marginal.start[marginal.outer]
    nearest, steps = [marginal.given(start)], _NUDGE * np.eye(len(start))

    @functools.cache
    def cost(*outer: float) -> float:
        run.progress.advance(1)
        found = marginal.given(np.array(outer), nearest[0])
        nearest[0] = max(nearest[0], found, key=lambda each: each.log_prob)
        return -found.log_prob

    def gradient(x: np.ndarray) -> np.ndarray:
        return np.array([cost(*x + k) - cost(*x - k) for k in steps]) / (2 * _NUDGE)

    def hessian(x: np.ndarray) -> np.ndarray:
        ahead = np.array([cost(*x + k) for k in steps]) - cost(*x)
        second = np.diag(ahead + [cost(*x - k) for k in steps] - cost(*x))
        for i, j in itertools.combinations(range(len(x)), 2):
            both = cost(*x + steps[i] + steps[j]) - cost(*x)
            second[i, j] = second[j, i] = both - ahead[i] - ahead[j]
        return second / _NUDGE**2

    options = {"maxiter": _MAX_ITERATIONS, "gtol": _LEAST_GRADIENT}
    options |= {"initial_trust_radius": 2.0, "max_trust_radius": _LONGEST_STEP}
    with contextlib.suppress(ValueError, np.linalg.LinAlgError):  # The curvature is not finite.
        found = scipy.optimize.minimize(
            lambda x: cost(*x), start, (), "trust-exact", gradient, hessian, options=options
        )
        values, vectors = np.linalg.eigh(found.hess)
        if values.min() > 0 and np.linalg.norm(found.jac @ (axes := vectors / values**0.5)) < 0.3:
            return marginal.given(found.x, nearest[0]), axes
    remedy = "Give them tighter priors, or use sample."
    raise InferenceError(f"No mode was found for the scales of the effects. {remedy}")


def _in_flat_coordinates(
    run: Run, marginal: Marginal, mode: ConditionalMode, axes: np.ndarray
) -> FactorGaussian:
    """A factor Gaussian, whose common factors are the scales, the coefficients and the smooths.

    Given these, the groups' effects are taken to be independent of one another.
    """

    flat = functools.partial(_flat, run, marginal)

    def flat_moves(latent_moves: np.ndarray) -> np.ndarray:
        """Moves of the latent values in flat coordinates. The map is affine at fixed scales."""
        points = np.tile(mode.point, (latent_moves.shape[1], 1))
        points[:, marginal.latent] += latent_moves.T
        return (flat(points) - loc).T

    loc, solver, is_shared = flat(mode.point), mode.factors, marginal.is_shared
    outer = mode.point[marginal.outer]
    moved = [marginal.given(outer + _NUDGE * axis, mode).point for axis in axes.T]
    by_scales = (flat(np.array(moved)) - loc).T / _NUDGE
    units = np.zeros((len(is_shared), is_shared.sum()))
    units[is_shared] = np.eye(is_shared.sum())
    covariances = solver.solve(units)
    root = np.linalg.cholesky(covariances[is_shared])
    by_common = np.linalg.solve(root, covariances.T).T
    # The curvature is P'LDL'P, so this is noise whose covariance is its inverse.
    noise = np.random.default_rng(0).standard_normal((len(is_shared), _NUM_DRAWS))
    pivots = np.sqrt(np.abs(solver.U.diagonal()))
    draws = solver.solve((solver.L @ (pivots[:, None] * noise))[solver.perm_r])
    rest = flat_moves(draws - by_common @ np.linalg.solve(root, draws[is_shared]))
    factors = np.concatenate([by_scales, flat_moves(by_common)], 1)
    own = np.sqrt(np.square(rest).mean(1) + 1e-8 * np.square(factors).sum(1))
    return FactorGaussian(loc, factors, own)
