"""The second pilot fit of a regression with processes, which backfitting cannot learn.

It starts from the first, which leaves them out, and climbs the marginal density of the scales.
"""

import numpy as np
import scipy.linalg
import scipy.sparse
import tensorflow as tf

from tfbayes.annotations import Stored
from tfbayes.data.rows.nests import as_arrays
from tfbayes.formulas import pilot
from tfbayes.formulas.coordinates.layout import RegressionLayout, unstacked
from tfbayes.formulas.laplace.marginal import Marginal
from tfbayes.formulas.laplace.modes import Peak, find_peaks
from tfbayes.formulas.latent.expansion import expansion
from tfbayes.formulas.linear_predictor import LinearPredictor
from tfbayes.formulas.model import FormulaModel
from tfbayes.formulas.parameters.component import Estimates, Positive
from tfbayes.formulas.parameters.process import Process
from tfbayes.formulas.terms.term import EffectsTerm
from tfbayes.models.problem import Problem
from tfbayes.runtime.compiled.program import to_numpy

# A larger process has no waves, since they are a dense matrix.
_MOST_WAVES = 1000
_NUDGE = 0.01


def refined_pilot(problem: Problem[FormulaModel]) -> Estimates:
    model, marginal = problem.structure, Marginal(problem, None)
    if not (peaks := find_peaks(marginal)):
        return problem.learned["pilot"]
    peak, latent = peaks[0], marginal.latent
    values = unstacked(model.stacks, to_numpy(marginal.constrain(peak.mode.point)))
    estimates = pilot.fit(model, values)[0]
    for each in model.predictors:
        if each.fixed:
            span = latent.spans[each.fixed]
            root = np.linalg.cholesky(_covariances(marginal, peak, span)[span])
            estimates[each.fixed.name] = {
                "mean": peak.mode.point[latent.places[span]],
                "root": root,
            }
    sds = np.zeros(marginal.layout.size)
    sds[latent.outer] = np.linalg.norm(peak.axes, axis=1)
    by_name, rough = marginal.layout.free.from_columns(sds), problem.learned["pilot"]
    auxiliary = [each for each in model.auxiliary.values() if isinstance(each, Positive)]
    for own in (*auxiliary, *(k for each in model.processes for k in each.parents)):
        if own.name in rough:
            unit = np.minimum(rough[own.name]["unit"] * by_name[own.name], 1)
            estimates[own.name] = {"value": own.estimate(values), "unit": unit}
    layout = model.layout(estimates, is_natural=True)
    for each in model.predictors:
        for term, effects in each.effects.items():
            if isinstance(effects, Process):
                estimates[effects.name] = _spectrum(marginal, peak, layout, each, term)
    return estimates


def _covariances(marginal: Marginal, peak: Peak, span: np.ndarray) -> np.ndarray:
    """Of all the latent values with some, given the scales."""
    units = np.zeros((len(marginal.latent.places), len(span)))
    units[span] = np.eye(len(span))
    return peak.mode.factors.solve(units)


def _spectrum(
    marginal: Marginal,
    peak: Peak,
    layout: RegressionLayout,
    predictor: LinearPredictor,
    term: EffectsTerm,
) -> Stored:
    """The fields of the `Spectral` block. `layout` has the coordinates of its parents."""
    model, latent, process = marginal.model, marginal.latent, predictor.effects[term]
    assert isinstance(process, Process)
    at_peak, fixed = marginal.constrain(peak.mode.point), predictor.fixed
    values = unstacked(model.stacks, to_numpy(at_peak))
    _, weights, powers = expansion(model, predictor, to_numpy(at_peak))
    matrix = term.matrix(predictor.own(term, as_arrays(model.rows.sample["x"])))
    information = matrix.T @ (scipy.sparse.diags_array(weights) @ matrix)

    # Move each free coordinate of the parents, and of the auxiliary parameters, in turn.
    parents = [*process.parents, *(k for k in model.auxiliary.values() if isinstance(k, Positive))]
    shapes = {name: shape for each in parents for name, shape in each.free_shapes.items()}
    by_name = layout.free.from_columns(np.arange(layout.size))
    places = np.concatenate([np.ravel(by_name[name]) for name in shapes])
    points = np.tile(centre := layout.unconstrain(at_peak).numpy(), (len(places), 1))
    points[range(len(places)), places] += _NUDGE
    moved = layout.constrain(tf.constant(points))
    outers = marginal.layout.unconstrain(moved).numpy()[:, latent.outer]
    nudged = [{k: v[at].numpy() for k, v in moved.items()} for at in range(len(places))]
    modes = np.array([marginal.given(each, peak.mode).point for each in outers])

    # How the conditional mode follows the coefficients and, with those held, the parents.
    span, mode = latent.spans[process], peak.mode.point[latent.places]
    moves = (modes[:, latent.places] - mode).T / _NUDGE
    follows = moves[span]
    if fixed:
        own = _covariances(marginal, peak, held := latent.spans[fixed])
        by_fixed = np.linalg.solve(own[held], own[span].T).T
        follows = np.c_[follows - by_fixed @ moves[held], by_fixed @ fixed.uncentring(-1)]

    waves, inverse = _waves(process, values, information)

    def by_wave(matrix: scipy.sparse.sparray) -> np.ndarray:
        return matrix.diagonal() if waves is None else np.vecdot(waves, matrix @ waves, axis=0)

    def log_prior(values: Stored) -> np.ndarray:
        total, rows = by_wave(process.precision(values)), process.constraints(values)
        if rows is not None:
            total = total + np.square(rows if waves is None else rows @ waves).sum(0)
        return np.log(np.maximum(total, 1e-300))

    def log_gain(values: Stored) -> float:
        return sum(power * model.links[k].forward(values[k]) for k, power in powers.items())

    level, known = log_prior(values), np.maximum(by_wave(information), 0)
    prior_slope = np.array([log_prior(each) - level for each in nudged]).T / _NUDGE
    gain_slope = np.array([log_gain(each) - log_gain(values) for each in nudged]) / _NUDGE
    mean, follows = (k if inverse is None else inverse @ k for k in (mode[span], follows))
    slope = (precision := np.exp(level) + known)[:, None] * follows
    growth = np.exp(level)[:, None] * prior_slope + np.outer(known, gain_slope)
    slope[:, : len(places)] += mean[:, None] * growth
    return {
        "parents": shapes,
        "fixed": fixed.names if fixed else (None, None),
        "origin": fixed.uncentring() @ mode[latent.spans[fixed]] if fixed else np.zeros(0),
        "waves": waves,
        "inverse": inverse,
        "log_det": 0.0 if waves is None else np.linalg.slogdet(waves)[1],
        "log_prior": level - prior_slope @ centre[places],
        "prior_slope": prior_slope,
        "information": known,
        "information_slope": gain_slope,
        "pull": precision * mean - slope[:, : len(places)] @ centre[places],
        "slope": slope,
    }


def _waves(
    process: Process, values: Stored, information: scipy.sparse.sparray
) -> tuple[np.ndarray, np.ndarray] | tuple[None, None]:
    """The basis in which both the prior and the rows separate, and its inverse."""
    if process.size > _MOST_WAVES and not process.is_dense:
        return None, None
    whole, rows = (information + process.precision(values)).toarray(), process.constraints(values)
    whole += 0 if rows is None else rows.T @ rows
    try:
        waves = scipy.linalg.eigh(information.toarray(), whole)[1]
    except np.linalg.LinAlgError:
        return None, None
    return waves, np.linalg.inv(waves)
