"""A Gaussian at the mode of the scales' marginal density, and one for the rest given the scales."""

import itertools
import math

import numpy as np
import tensorflow as tf

from tfbayes.diagnostics.verdict import Doubt
from tfbayes.errors import InferenceError
from tfbayes.formulas.laplace.marginal import Conditional, Marginal
from tfbayes.formulas.problem import RegressionProblem
from tfbayes.inference.core.run import Run
from tfbayes.results.approximation import Approximation
from tfbayes.results.surrogates import FactorGaussian

_MAX_ROUNDS, _HALVINGS = 30, 10
# In sds of the scales: the width of a difference, the longest step, and one that ends the search.
_NUDGE, _LONGEST_STEP, _LAST_STEP = 0.1, 5.0, 0.3
# Two sds out, a normal's log density has fallen by 2. These bounds are a factor of 1.4 in the sd.
_LEAST_FALL, _MOST_FALL = 1.1, 3.8
_NUM_DRAWS = 500
_UNCHECKED = (
    "The effects are taken to be normal given their scales, which is exact only for a Gaussian "
    "response. With few binary or small counts in each group, it understates the scales. Use "
    "sample to be sure.",
)


def marginal_laplace(run: Run[RegressionProblem]) -> Approximation:
    marginal = Marginal(run.problem, run.readers)
    run.progress.begin("finding the mode", None, "evaluation")
    mode, axes = _climb(run, marginal)
    outer = mode.point[marginal.outer]
    sides = [[marginal.given(outer + by * axis, mode) for by in (-2, 2)] for axis in axes.T]
    falls = mode.log_prob - np.array([[side.log_prob for side in pair] for pair in sides])
    doubts = []
    if (is_odd := ~((falls > _LEAST_FALL) & (falls < _MOST_FALL)).all(1)).any():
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
    info = {
        "family": "effects integrated out",
        "curvature": "sparse",
        "mode": run.layout.schema.pack({name: value[0] for name, value in values.items()}),
        "num_evaluations": marginal.num_evaluations,
    }
    is_exact = (
        run.problem.spec.family in ("gaussian", "lognormal") and len(run.problem.spec.formulas) == 1
    )
    report = run.report(doubts, info, (evidence, math.nan), None, () if is_exact else _UNCHECKED)
    return Approximation(report, fit, run.layout)


def _climb(run: Run, marginal: Marginal) -> tuple[Conditional, np.ndarray]:
    """Newton's method by differences. Returns the mode, and columns that are one sd long."""
    size = len(marginal.outer)
    here, axes = marginal.given(marginal.start[marginal.outer]), np.eye(size)
    for _ in range(_MAX_ROUNDS):

        def at(
            white: np.ndarray, near: Conditional = here, frame: np.ndarray = axes
        ) -> Conditional:
            run.progress.advance(1)
            return marginal.given(near.point[marginal.outer] + frame @ white, near)

        units = _NUDGE * np.eye(size)
        ahead, behind = (
            np.array([at(by * k).log_prob for k in units]) - here.log_prob for by in (1, -1)
        )
        bends = np.diag(ahead + behind)
        for i, j in itertools.combinations(range(size), 2):
            both = at(units[i] + units[j]).log_prob - here.log_prob
            bends[i, j] = bends[j, i] = both - ahead[i] - ahead[j]
        if not np.isfinite(bends).all():
            break
        values, vectors = np.linalg.eigh(-bends / _NUDGE**2)
        stretch = vectors * np.clip(np.abs(values), 0.04, None) ** -0.5
        step = stretch.T @ (ahead - behind) / (2 * _NUDGE)
        length = np.linalg.norm(step)
        step = stretch @ step * min(1, _LONGEST_STEP / (length + 1e-300))
        trials = (at(share * step) for share in 0.5 ** np.arange(_HALVINGS))
        here, axes = (
            next((k for k in trials if k.log_prob >= here.log_prob - 1e-3), here),
            axes @ stretch,
        )
        if length < _LAST_STEP and values.min() > 0.04:
            return here, axes
    raise InferenceError(
        "No mode was found for the scales of the effects. Give them tighter priors, or use sample."
    )


def _in_flat_coordinates(
    run: Run, marginal: Marginal, mode: Conditional, axes: np.ndarray
) -> FactorGaussian:
    """The scales, the coefficients and the smooths are the common factors.

    Given those, the groups' effects are taken to be independent of one another.
    """

    def flat(points: np.ndarray) -> np.ndarray:
        return run.layout.unconstrain(marginal.layout.constrain(tf.constant(points))).numpy()

    def flat_moves(latent_moves: np.ndarray) -> np.ndarray:
        """Exact, since the map is affine at fixed scales."""
        points = np.tile(mode.point, (latent_moves.shape[1], 1))
        points[:, marginal.latent] += latent_moves.T
        return (flat(points) - loc).T

    loc, solver, is_common = flat(mode.point), mode.factors, marginal.is_common
    moved = [
        marginal.given(mode.point[marginal.outer] + _NUDGE * axis, mode).point for axis in axes.T
    ]
    by_scales = (flat(np.array(moved)) - loc).T / _NUDGE
    units = np.zeros((len(is_common), is_common.sum()))
    units[is_common] = np.eye(is_common.sum())
    covariances = solver.solve(units)
    root = np.linalg.cholesky(covariances[is_common])
    by_common = np.linalg.solve(root, covariances.T).T
    # The curvature is P'LDL'P, so this is noise whose covariance is its inverse.
    noise = np.random.default_rng(0).standard_normal((len(is_common), _NUM_DRAWS))
    draws = solver.solve(
        (solver.L @ (np.sqrt(np.abs(solver.U.diagonal()))[:, None] * noise))[solver.perm_r]
    )
    rest = flat_moves(draws - by_common @ np.linalg.solve(root, draws[is_common]))
    factors = np.concatenate([by_scales, flat_moves(by_common)], 1)
    own = np.sqrt(np.square(rest).mean(1) + 1e-8 * np.square(factors).sum(1))
    return FactorGaussian(loc, factors, own)
