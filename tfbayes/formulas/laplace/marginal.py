"""The density of a regression's scales, with its coefficients and effects integrated out.

As in lme4 (Bates, Maechler, Bolker and Walker, 2015), these latent values are moved to their mode
for each value of the scales, and the Hessian there is factored.
"""

import math
from collections.abc import Callable
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import scipy.sparse
import tensorflow as tf

from tfbayes.annotations import Nest, Values
from tfbayes.data.rows.nests import Batch, batch_of, row_bytes, row_weights
from tfbayes.formulas.coordinates.layout import RegressionLayout
from tfbayes.formulas.laplace.factors import Banded, Factors, Partition, Split
from tfbayes.formulas.latent.places import Latent
from tfbayes.formulas.linear_predictor import LinearPredictor
from tfbayes.formulas.model import FormulaModel
from tfbayes.formulas.parameters.effects import Effects
from tfbayes.formulas.parameters.fixed import Coefficients, Cutpoints
from tfbayes.formulas.slopes import Slopes, curvature, is_normal, slopes_at
from tfbayes.models.problem import Problem
from tfbayes.runtime.compiled.program import to_numpy
from tfbayes.runtime.memory import require_memory
from tfbayes.runtime.replicas import Replicas

_MAX_STEPS, _HALVINGS = 50, 20
# In nats: a Newton step that promises less is the last.
_NEGLIGIBLE_GAIN = 1e-9
# The parameters that change with the latent values.
_LINEAR = (Coefficients, Cutpoints, Effects)


class ConditionalMode(NamedTuple):
    """Given the scales: the whole point at the mode, the factored curvature, and the marginal."""

    point: np.ndarray
    factors: Nest
    log_prob: float


class _Joint(NamedTuple):
    """A point, with the log density, its gradient in the latent values, and the parameters."""

    point: np.ndarray
    log_prob: float
    gradient: np.ndarray
    values: Values


class Marginal:
    """The marginal density of the scales. In its `layout`, the predictors are linear.

    Attributes:
        latent: Its coefficients and effects, of this `size`. `outer` is where a point has the rest.
        is_shared: For each latent value, whether all rows share it, as they do a coefficient.
        is_quadratic: Whether the log likelihood is exactly so in the latent values.
        parts: This worker's rows, each part with the sparse matrix from the latent values to them.
        starts: The point of each of the pilot's fits.
    """

    def __init__(self, problem: Problem[FormulaModel], replicas: Replicas | None) -> None:
        """Each of the `replicas`' workers holds its own rows, and all make the same calls.

        Without them, a stream's weighted sample stands in for it.
        """
        self.problem, self.model = problem, problem.structure
        model, self._replicas = self.model, replicas or Replicas()
        self.latent = latent = Latent(model, problem.learned["pilot"])
        self.layout, self.outer, self.size = latent.layout, latent.outer, len(latent.places)
        self.is_shared, groups = np.ones(self.size, bool), []
        for term, effects in (pair for each in model.predictors for pair in each.effects.items()):
            if not term.is_shared:
                self.is_shared[latent.spans[effects]] = False
                groups.append(latent.spans[effects].reshape(effects.shapes[effects.name]))
        is_banded, layout = bool(model.processes), self.layout
        self._partition: Nest = Banded(latent) if is_banded else Partition(groups, self.is_shared)
        self.is_quadratic = is_normal(model) and len(model.predictors) == 1
        if replicas:
            self.parts = replicas.everywhere(self._read_parts)
        else:
            self.parts = [self._with_matrix(model.rows.weighted_sample())]
        layouts = [problem.layout, *map(model.layout, problem.learned.get("rivals", ()))]
        self.starts = [layout.unconstrain(k.constrain(problem.start)).numpy() for k in layouts]
        graph = partial(_prior_and_values, model, layout)
        self._prior = problem.cache.program("natural prior", graph, False)
        self._constant = self._plain_products() if self.is_quadratic else None
        self.num_evaluations = 0

    def _with_matrix(self, rows: Batch) -> tuple[Batch, scipy.sparse.sparray]:
        return rows, self.latent.matrix(rows)

    def _read_parts(self) -> list[tuple[Batch, scipy.sparse.sparray]]:
        observed, replicas = self.problem.observed, self._replicas
        size = 3.0 * row_bytes(batch_of(observed.data)) * observed.rows.own_count(replicas)
        work = "Integrating out the effects, on this worker's rows,"
        require_memory(size, work, "Add workers, or use fit_vi.")
        return [*map(self._with_matrix, observed.rows.parts(replicas))]

    @cached_property
    def _units(self) -> dict[int, float]:
        """The units of the channels that are linear predictors, by place."""
        sources = enumerate(self.model.sources)
        return {at: each.role.unit for at, each in sources if isinstance(each, LinearPredictor)}

    def constrain(self, point: np.ndarray) -> Values:
        return self._prior(point)[2]

    def flat(self, points: np.ndarray) -> np.ndarray:
        """The same points in the problem's own coordinates."""
        return self.problem.layout.unconstrain(self.layout.constrain(tf.constant(points))).numpy()

    def _channels(self, point: np.ndarray, values: Values, rows: Batch, matrix: Nest) -> np.ndarray:
        """As `FormulaModel.channels`, but by one sparse product."""
        model, linear = (
            self.model,
            (matrix @ point[self.latent.places]).reshape(len(self._units), -1),
        )
        channels = np.empty((len(model.main) + len(model.auxiliary), linear.shape[1]))
        for place, each, own in zip(self._units, model.predictors, linear, strict=True):
            channels[place] = own + np.asarray(each.offset(rows["x"]))
        for place, name in enumerate(model.auxiliary, len(model.main)):
            if place not in self._units:
                channels[place] = model.links[name].forward(values[name])
        if "cutpoints" in values and (fixed := model.main[0].fixed):  # They hold the mean row.
            channels[0] += fixed.centre @ values[fixed.name]
        return channels

    def _joint(self, point: np.ndarray) -> _Joint:
        prior, pull, values = to_numpy(self._prior(point))

        def own_sum() -> tuple[np.ndarray, np.ndarray]:
            value, gradient = np.zeros(()), np.zeros(self.size)
            for rows, matrix in self.parts:
                total, slopes = self.slopes(values, rows)(
                    self._channels(point, values, rows, matrix)
                )
                value, gradient = value + total, gradient + slopes[[*self._units]].ravel() @ matrix
            return np.asarray(value), gradient

        value, gradient = self.sum(own_sum)
        return _Joint(point, float(value + prior), gradient + pull[self.latent.places], values)

    def log_joint(self, point: np.ndarray) -> float:
        return self._joint(point).log_prob

    def sum(self, own: Callable[[], Nest]) -> Nest:
        """The sum over the workers of what each finds on its own `parts` of the rows."""
        return self._replicas.sum(self._replicas.everywhere(own))

    def slopes(self, values: Values, rows: Batch) -> Slopes:
        return slopes_at(self.model, rows, self.model.shared(values))

    def _row_curvature(self, here: _Joint, rows: Batch, matrix: Nest) -> scipy.sparse.sparray:
        """The positive part of each row's curvature, so that the whole can be factored."""
        channels = self._channels(here.point, here.values, rows, matrix)
        slopes = self.slopes(here.values, rows)
        hessians = [curvature(slopes, channels, *k)[[*self._units]] for k in self._units.items()]
        if len(hessians) == 1:
            return scipy.sparse.diags_array(np.maximum(np.nan_to_num(hessians[0][0]), 0))
        sizes, vectors = np.linalg.eigh(np.nan_to_num(np.array(hessians).T))
        positive = np.einsum("nik,nk,njk->ijn", vectors, np.maximum(sizes, 0), vectors)
        return scipy.sparse.block_array([[*map(scipy.sparse.diags_array, k)] for k in positive])

    def _products(self, by_row: Callable[[Batch, Nest], Nest]) -> scipy.sparse.csr_array:
        """The design's weighted cross-products, over the rows of all workers."""
        none = scipy.sparse.csr_array((self.size,) * 2)

        def own_entries() -> list[np.ndarray]:
            terms = (matrix.T @ (by_row(rows, matrix) @ matrix) for rows, matrix in self.parts)
            own = scipy.sparse.csr_array(sum(terms, none))
            return [own.data, own.indices, own.indptr]

        entries = self._replicas.all_gather(own_entries)
        return sum((scipy.sparse.csr_array(tuple(each), none.shape) for each in entries), none)

    def _plain_products(self) -> Split:
        def weights(rows: Batch, _: Nest) -> scipy.sparse.sparray:
            return scipy.sparse.diags_array(
                row_weights(rows) / np.square(rows["x"].get("known_sd", 1))
            )

        return self._partition.split(self._products(weights), is_reused=True)

    def _factor(self, here: _Joint) -> Factors:
        priors, values = [], here.values
        for each in self.model.predictors:
            roots = [each.fixed.rough_prior[1]] if each.fixed else []
            priors += [root.T @ root for root in roots]
            priors += [effects.precision(values) for effects in each.effects.values()]
        prior = scipy.sparse.csr_array(scipy.sparse.block_diag(priors))
        rest = prior, self.latent.constraints(values)
        if self._constant:
            return self._partition.factor(
                self._constant, values.get("noise_scale", 1.0) ** -2, *rest
            )
        products = self._products(partial(self._row_curvature, here))
        return self._partition.factor(self._partition.split(products), 1.0, *rest)

    def given(self, outer: np.ndarray, near: ConditionalMode) -> ConditionalMode:
        """The mode at these scales, from `near`. Its density is -inf where they are absurd."""
        self.num_evaluations += 1
        point = near.point.copy()
        point[self.outer] = outer
        try:
            with np.errstate(all="ignore"):
                found = self._newton(point, near.factors)
        except np.linalg.LinAlgError:
            found = None
        if found is None or not np.isfinite(found.log_prob):
            return ConditionalMode(point, None, -np.inf)
        return found

    def _newton(self, point: np.ndarray, factors: Factors | None) -> ConditionalMode | None:
        """Newton's method, which reuses a Hessian for as long as convergence is fast."""
        here, promised = self._joint(point), np.inf
        if not np.isfinite(here.log_prob):
            return None
        if self.is_quadratic or factors is None:
            factors = self._factor(here)
        for _ in range(_MAX_STEPS):
            gain = (step := factors.solve(here.gradient)) @ here.gradient
            if self.is_quadratic and gain < _NEGLIGIBLE_GAIN:
                break
            if not self.is_quadratic and gain > 0.3 * promised:
                factors = self._factor(here)
                step = factors.solve(here.gradient)
            promised = gain
            for share in 0.5 ** np.arange(_HALVINGS):
                trial = here.point.copy()
                trial[self.latent.places] += share * step
                found = self._joint(trial)
                if found.log_prob >= here.log_prob - 1e-12 * abs(here.log_prob):
                    here = found
                    break
            else:
                if self.is_quadratic:  # No other Hessian would do better.
                    break
            if gain < _NEGLIGIBLE_GAIN:
                break
        factors = factors if self.is_quadratic else self._factor(here)
        log_volume = 0.5 * (self.size * math.log(2 * math.pi) - factors.log_det)
        return ConditionalMode(here.point, factors, float(here.log_prob + log_volume))


def _prior_and_values(model: FormulaModel, layout: RegressionLayout, point: tf.Tensor) -> tuple:
    """Graph code for the log prior density of a point, its gradient, and the parameters."""
    values, log_det = layout.constrain_with_log_det(point)
    total = model.log_prior(values, ())
    # The gradient is of use only in the latent values, so the scales' part is not built.
    scales = [k for each in model.components for k in each.shapes if not isinstance(each, _LINEAR)]
    gradient = tf.gradients(total, point, stop_gradients=[values[name] for name in scales])[0]
    return total + log_det, tf.convert_to_tensor(gradient), values
