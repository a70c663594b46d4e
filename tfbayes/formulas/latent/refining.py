"""The second pilot fit of a regression with processes, which backfitting cannot learn.

It starts from the first, which leaves them out, and climbs the marginal density of the scales.
"""

import numpy as np
import scipy.linalg
import scipy.sparse
import tensorflow as tf

from tfbayes.annotations import Stored, Values
from tfbayes.data.rows.nests import as_arrays
from tfbayes.formulas import pilot
from tfbayes.formulas.coordinates.layout import RegressionLayout, unstacked
from tfbayes.formulas.laplace.marginal import Marginal
from tfbayes.formulas.laplace.modes import Peak, find_peaks
from tfbayes.formulas.latent.expansion import expansion
from tfbayes.formulas.latent.waves import Neighbourhood, spectrum
from tfbayes.formulas.linear_predictor import LinearPredictor
from tfbayes.formulas.model import FormulaModel
from tfbayes.formulas.parameters.component import Estimates, Positive
from tfbayes.formulas.parameters.process import Process
from tfbayes.formulas.terms.term import EffectsTerm
from tfbayes.models.problem import Problem
from tfbayes.runtime.compiled.program import to_numpy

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
        if own.name in rough and own.free_shapes:
            unit = np.minimum(rough[own.name]["unit"] * by_name[own.name], 1)
            estimates[own.name] = {"value": own.estimate(values), "unit": unit}
    layout = model.layout(estimates, is_natural=True)
    for each in model.predictors:
        for term, effects in each.effects.items():
            if isinstance(effects, Process) and any(
                k.free_shapes for k in (*auxiliary, *effects.parents)
            ):
                estimates[effects.name] = _block_fields(marginal, peak, layout, each, term)
    return estimates


def _covariances(marginal: Marginal, peak: Peak, span: np.ndarray) -> np.ndarray:
    """Of all the latent values with some, given the scales."""
    units = np.zeros((len(marginal.latent.places), len(span)))
    units[span] = np.eye(len(span))
    return peak.mode.factors.solve(units)


def _block_fields(
    marginal: Marginal,
    peak: Peak,
    layout: RegressionLayout,
    predictor: LinearPredictor,
    term: EffectsTerm,
) -> Stored:
    """The fields of a process's block. `layout` has the coordinates of its parents."""
    model, latent, process = marginal.model, marginal.latent, predictor.effects[term]
    assert isinstance(process, Process)
    at_peak, fixed = marginal.constrain(peak.mode.point), predictor.fixed
    values, x = to_numpy(at_peak), as_arrays(model.rows.sample["x"])
    _, weights, powers = expansion(model, predictor, values)
    matrix = term.matrix(predictor.own(term, x))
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
    follows, origin = moves[span], np.zeros(0)
    if fixed:
        own = _covariances(marginal, peak, held := latent.spans[fixed])
        by_fixed = np.linalg.solve(own[held], own[span].T).T
        follows = np.c_[follows - by_fixed @ moves[held], by_fixed @ fixed.uncentring(-1)]
        origin = fixed.uncentring() @ mode[held]

    def log_gain(values: Values) -> float:
        return sum(power * model.links[k].forward(values[k]) for k, power in powers.items())

    gain_slope = np.array([log_gain(each) - log_gain(values) for each in nudged]) / _NUDGE
    near = Neighbourhood(values, nudged, _NUDGE, centre[places], mode[span], follows, gain_slope)
    names = {"parents": shapes, "fixed": fixed.names if fixed else (None, None), "origin": origin}
    return names | spectrum(process, information, near)
