"""Drawing a regression's latent values at once, given its scales, for the one-block sampler."""

from dataclasses import replace

import numpy as np
import scipy.sparse
import tensorflow as tf

from tfbayes.annotations import Values
from tfbayes.formulas.latent.banded import Cholesky, Parts
from tfbayes.formulas.latent.expansion import expansion
from tfbayes.formulas.latent.places import Latent
from tfbayes.formulas.model import FormulaModel
from tfbayes.formulas.parameters.component import Positive
from tfbayes.formulas.slopes import is_normal
from tfbayes.inference.mcmc.one_block.collapsed import Collapsed
from tfbayes.models.parameters.layout import Layout
from tfbayes.models.problem import Problem
from tfbayes.runtime.compiled.program import ProgramCache, to_numpy

# In seconds a draw: past these gradients are quicker, for groups and smooths and for processes.
_SLOWEST, _SLOWEST_PROCESS = 5e-4, 0.3
# The graph's time for each row.
_A_ROW = 1e-8
_PRIOR_DRAWS = 128


def collapsed(problem: Problem[FormulaModel]) -> Collapsed | None:
    """The problem with its latent values drawn together, if that suits it."""
    model = problem.structure
    slowest = _SLOWEST_PROCESS if model.processes else _SLOWEST
    seconds = _A_ROW * problem.num_rows + sum(each.seconds for each in model.processes)
    if problem.is_streamed or seconds > slowest or not _has_one_gaussian(model):
        return None
    problem = problem if is_normal(model) else problem.refined()
    # With units of 1, a scale's coordinate is its log.
    pilot = {
        k: v | {"unit": 1.0} if "unit" in v else v for k, v in problem.learned["pilot"].items()
    }
    latent = Latent(model, pilot)
    if (seconds := seconds + latent.ordering.seconds) > slowest or not len(latent.outer):
        return None
    layouts = [problem.layout, *map(model.layout, problem.learned.get("rivals", ()))]
    fits = [each.constrain(tf.constant(problem.start)) for each in layouts]
    starts = np.array([latent.layout.unconstrain(each) for each in fits])
    outer = model.layout(pilot, without=latent.spans)
    conditional = Conditional(latent, outer, to_numpy(fits[0]))
    parameters = replace(problem.parameters, layout=latent.layout, start=starts[0])
    natural = replace(problem, parameters=parameters, cache=ProgramCache(), refine=None)
    natural = replace(natural, seeks_modes=False, own_modes=None)
    starts = np.r_[starts[:, latent.outer], _across_priors(model, outer, fits[0])]
    return Collapsed(natural, starts, seconds, conditional.complete)


def _across_priors(model: FormulaModel, outer: Layout, fit: Values) -> np.ndarray:
    """More starts, spread over each prior that the user gave a scale: it may have two modes."""
    found = [np.empty((0, outer.size))]
    for each in model.components:
        if isinstance(each, Positive) and not each.is_default:
            drawn = np.sort(each.sample_prior(_PRIOR_DRAWS, tf.constant([0, 0]), {})[each.name], 0)
            for value in drawn[_PRIOR_DRAWS // 8 :: _PRIOR_DRAWS // 4]:
                found.append(outer.unconstrain(fit | {each.name: value}).numpy()[None])
    return np.concatenate(found)


def _has_one_gaussian(model: FormulaModel) -> bool:
    """Whether one Gaussian is exact for the latent values or, with processes, worth a trial."""
    fixed = model.main[0].fixed
    if (
        len(model.predictors) > 1
        or model.family.outcome == "categorical"
        or (fixed and fixed.bounds)
    ):
        return False
    return bool(model.processes) or (is_normal(model) and (not fixed or fixed.is_normal))


class Conditional:
    """A Gaussian for the latent values, from the log likelihood's expansion at some `values`.

    It is their exact posterior for a normal response under normal priors.
    """

    def __init__(self, latent: Latent, outer: Layout, values: Values) -> None:
        model, ordering, size = latent.model, latent.ordering, len(latent.places)
        self._latent, self._outer, main = latent, outer, model.main[0]
        pulls, weights, self._powers = expansion(model, main, values)
        self._levels = {name: model.links[name].forward(values[name]) for name in self._powers}
        # The mean is found as a move from the prior's, which keeps the digits of a large intercept.
        self._origin, prior = np.zeros(size), scipy.sparse.lil_array((size, size))
        if main.fixed:
            span, (means, root) = latent.spans[main.fixed], main.fixed.rough_prior
            self._origin[span], prior[np.ix_(span, span)] = means, root.T @ root
        matrix = latent.matrix(model.rows.sample)
        self._pull = (pulls - weights * (matrix @ self._origin)) @ matrix
        self._rows = ordering.split(matrix.T @ (scipy.sparse.diags_array(weights) @ matrix))
        self._fixed = ordering.split(prior)
        self._entries = {k: ordering.locate(*latent.spans[k][[*k.pattern]]) for k in latent.effects}

    def complete(self, outer: tf.Tensor, seed: tf.Tensor, spread: tf.Tensor) -> list[tf.Tensor]:
        """Graph code for `Collapsed.complete`."""
        latent, count = self._latent, outer.shape[0]
        values = self._outer.constrain(outer)

        def draw(outer: np.ndarray, seed: np.ndarray, spread: float, *parts: np.ndarray) -> tuple:
            points = np.empty((count, latent.layout.size))
            rng = np.random.default_rng(seed.view(np.uint32))
            noise = rng.standard_normal(shape) if spread else np.zeros(shape)
            found, log_density = self._draw(dict(zip(values, parts, strict=True)), noise)
            points[:, latent.outer], points[:, latent.places] = outer, found
            return points, log_density

        shape, arguments = (count, len(latent.places)), [outer, seed, spread, *values.values()]
        found = tf.numpy_function(draw, arguments, [tf.float64] * 2, False)
        return [*map(tf.ensure_shape, found, [(count, latent.layout.size), (count,)])]

    @np.errstate(all="ignore")
    def _draw(self, values: Values, noise: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The draws, and their log density up to a constant. It is +inf where there is no draw."""
        links, gain = self._latent.model.links, np.ones(len(noise))
        for name, power in self._powers.items():
            gain *= np.exp(power * (links[name].forward(values[name]) - self._levels[name]))
        gain[is_lost := ~np.isfinite(gain)] = 1
        band, across, corner = self._rows
        parts = Parts(
            np.multiply.outer(gain, band),
            across[:, None] * gain[:, None],
            np.multiply.outer(gain, corner) + self._fixed.corner,
        )
        if self._fixed.band.any():
            parts.band[...] += self._fixed.band
        for effects, (name, places) in self._entries.items():
            getattr(parts, name).reshape(len(gain), -1)[:, places] += effects.entries(values)
        factor = Cholesky(self._latent.ordering, parts, self._latent.constraints(values))
        found = self._origin + factor.draws(gain[:, None] * self._pull, noise)
        log_density = 0.5 * (factor.log_det - np.vecdot(noise, noise))
        is_lost |= ~np.isfinite(log_density + found.sum(1))
        found[is_lost], log_density[is_lost] = 0, np.inf
        return found, log_density
