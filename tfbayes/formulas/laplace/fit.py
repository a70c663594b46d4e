"""A Gaussian at the marginal mode of the scales, and a conditional Gaussian for the rest."""

import math
from dataclasses import replace

import numpy as np

from tfbayes.diagnostics.verdict import Doubt
from tfbayes.errors import InferenceError, ModelError
from tfbayes.formulas.laplace import modes, quadrature
from tfbayes.formulas.laplace.marginal import ConditionalMode, Marginal
from tfbayes.formulas.model import FormulaModel
from tfbayes.inference.core.modes.coverage import check_coverage
from tfbayes.inference.core.run import Run
from tfbayes.results.approximation import Approximation

# Two sds out, a normal's log density has fallen by 2. These bounds are a factor of 1.4 in the sd.
_LEAST_FALL, _MOST_FALL = 1.1, 3.8
_JUDGED_DRAWS = 1000
# In sds: how far quadrature over the effects may move the mode of the scales.
_MOST_BIAS = 0.5
_MOST_DEPENDENT, _TRIAL_DRAWS = 4000, 100


def marginal_laplace(run: Run[FormulaModel]) -> Approximation:
    if any(each.fixed and each.fixed.bounds for each in run.problem.structure.predictors):
        raise ModelError(
            "fit_laplace integrates the coefficients out with the effects, so their priors "
            "must allow every value. Use such priors, or use sample."
        )
    marginal = Marginal(run.problem, run.readers)
    if sum(each.size for each in marginal.model.processes) > _MOST_DEPENDENT:
        raise ModelError(
            f"fit_laplace holds the covariance of effects that depend on one another, so it takes "
            f"up to {_MOST_DEPENDENT:,} of them. Use sample, which has no such limit."
        )
    run.progress.begin("finding the mode", None, "evaluation")
    peaks = modes.find_peaks(marginal, lambda: run.progress.advance(1))
    if not peaks or not peaks[0].is_mode:
        remedy = "Give them tighter priors, or use sample."
        raise InferenceError(f"No mode was found for the scales of the effects. {remedy}")
    best, *others = [each for each in peaks if each.is_mode]
    mode, axes, fit = best.mode, best.axes, modes.in_flat_coordinates(marginal, best)
    doubts = _mismatch(run, marginal, mode, axes)
    if others:
        found = [modes.as_mode(marginal, each) for each in (best, *others)]
        draws = fit.sample(_JUDGED_DRAWS, np.random.default_rng(0))
        doubts += check_coverage(run, found, draws).doubts
    values = run.constrain(fit.loc[None])
    at_mode = run.layout.schema.pack({name: value[0] for name, value in values.items()})
    info = {"family": "effects integrated out", "curvature": "sparse", "mode": at_mode}
    info["num_evaluations"] = marginal.num_evaluations
    if not marginal.is_quadratic:
        mean = mode.point.copy()
        mean[marginal.latent.places] += quadrature.mean_shift(marginal, mode)
        fit = replace(fit, loc=marginal.flat(mean))
    return Approximation(run.report(doubts, info, (best.log_mass, math.nan)), fit, run.layout)


def _mismatch(run: Run, marginal: Marginal, mode: ConditionalMode, axes: np.ndarray) -> list[Doubt]:
    """Check that the scales' posterior, and the effects' given the scales, are about normal."""
    outer = mode.point[marginal.outer]
    sides = [[marginal.given(outer + by * axis, mode) for by in (-2, 2)] for axis in axes.T]
    falls = mode.log_prob - np.array([[side.log_prob for side in pair] for pair in sides])
    falls = falls.reshape(-1, 2)
    is_exact, doubts = marginal.is_quadratic, []
    bias = np.zeros(len(axes)) if is_exact else axes @ _corrections(marginal, sides)
    bias = np.abs(bias) / np.linalg.norm(axes, axis=1)
    if bias.max(initial=0) > _MOST_BIAS:
        sentence = (
            "The fit does not match the posterior: the groups have too little data for their "
            f"effects to be normal, so {run.layout.free.label(marginal.outer[bias.argmax()])} is "
            f"off by about {bias.max():.1f} sds. Use sample."
        )
        doubts.append(Doubt("fit_mismatch", sentence))
    elif marginal.model.processes and not is_exact and _skew(marginal, mode) > _MOST_BIAS:
        sentence = (
            "The fit does not match the posterior: the rows say too little of the effects that "
            "depend on one another for those to be normal. Use sample."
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
    return doubts


def _skew(marginal: Marginal, mode: ConditionalMode) -> float:
    """The sd of the log of the latent values' density over its normal, which bounds the bias."""
    noise = np.random.default_rng(0).standard_normal((marginal.size, _TRIAL_DRAWS))
    points = np.tile(mode.point, (_TRIAL_DRAWS, 1))
    points[:, marginal.latent.places] += mode.factors.draws(noise).T
    ratios = np.array([*map(marginal.log_joint, points)]) + 0.5 * np.square(noise).sum(0)
    return ratios.std() if np.isfinite(ratios).all() else np.inf


def _corrections(marginal: Marginal, sides: list[list[ConditionalMode]]) -> np.ndarray:
    """How far quadrature would move the mode along each axis, from `sides` two sds either way."""

    def slope(low: ConditionalMode, high: ConditionalMode) -> float:
        if not np.isfinite(low.log_prob + high.log_prob):  # The check of normality fails it.
            return 0.0
        ends = [quadrature.log_correction(marginal, each) for each in (low, high)]
        return (ends[1] - ends[0]) / 4

    return np.array([slope(*pair) for pair in sides])
