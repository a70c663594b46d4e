"""The density of a regression's scales, with its coefficients and effects integrated out.

As in lme4 (Bates, Maechler, Bolker and Walker, 2015), these latent values are moved to their mode
for each value of the scales, and the Hessian there is factored as a sparse matrix.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import scipy.sparse
import scipy.sparse.linalg

from tfbayes.annotations import Nest
from tfbayes.data.rows.nests import as_arrays, batch_of, row_bytes
from tfbayes.errors import ModelError
from tfbayes.formulas import pilot
from tfbayes.formulas.coordinates.layout import unstacked
from tfbayes.formulas.linear_predictor import LinearPredictor
from tfbayes.formulas.model import FormulaModel
from tfbayes.models.densities.density import Density, with_gradient
from tfbayes.models.problem import Problem
from tfbayes.runtime.compiled.program import to_numpy
from tfbayes.runtime.memory import require_memory
from tfbayes.runtime.replicas import Replicas

_MAX_STEPS, _HALVINGS = 50, 20
# In nats: a Newton step that promises less is the last.
_NEGLIGIBLE_GAIN = 1e-9


class ConditionalMode(NamedTuple):
    """Given the scales: the whole point at the mode, the factored curvature, and the marginal."""

    point: np.ndarray
    factors: Nest
    log_prob: float


class Marginal:
    """The marginal density of the scales. In its `layout`, the predictors are linear.

    Attributes:
        latent: Where a point has its coefficients and effects. `outer` is where it has the rest.
        is_shared: For each latent value, whether all rows share it, as they do a coefficient.
    """

    def __init__(self, problem: Problem[FormulaModel], replicas: Replicas) -> None:
        """Each of the `replicas`' workers holds its own rows, and all make the same calls."""
        self._problem, self.model, self._replicas = problem, problem.structure, replicas
        self.layout = layout = self.model.layout(problem.learned["pilot"], is_natural=True)
        if any(each.fixed and each.fixed.bounds for each in self.model.predictors):
            raise ModelError(
                "fit_laplace integrates the coefficients out with the effects, so their priors "
                "must allow every value. Use such priors, or use sample."
            )
        places = unstacked(self.model.stacks, layout.free.from_columns(np.arange(layout.size)))
        shared: dict[str, bool] = {}
        for each in self.model.predictors:
            shared |= dict.fromkeys(each.fixed.shapes if each.fixed else (), True)
            shared |= {effects.name: term.is_shared for term, effects in each.effects.items()}
        self.latent = np.concatenate([np.ravel(places[name]) for name in shared])
        self.is_shared = np.repeat([*shared.values()], [np.size(places[name]) for name in shared])
        self.outer = np.setdiff1d(np.arange(layout.size), self.latent)
        self.parts = replicas.everywhere(self._read_parts)
        self.start = layout.unconstrain(problem.layout.constrain(problem.start)).numpy()
        density = Density(problem.log_prob, layout, self.start, problem.data)
        self._density = problem.cache.program("natural", with_gradient(density.value), False)
        self.constrain = problem.cache.program("natural values", layout.constrain, False)
        self.num_evaluations = 0

    def _read_parts(self) -> list[tuple[Nest, scipy.sparse.sparray]]:
        """This worker's rows, each part with the sparse matrix from the latent values to them."""
        observed, replicas = self._problem.observed, self._replicas
        size = 3.0 * row_bytes(batch_of(observed.data)) * observed.rows.own_count(replicas)
        work = "Integrating out the effects, on this worker's rows,"
        require_memory(size, work, "Add workers, or use fit_vi.")
        parts = []
        for rows in observed.rows.parts(replicas):
            blocks = [_matrix(each, as_arrays(rows["x"])) for each in self.model.predictors]
            parts.append((observed.standing_for_all(rows), scipy.sparse.block_diag(blocks, "csr")))
        return parts

    def _joint(self, point: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        def own_sum() -> tuple[np.ndarray, np.ndarray]:
            value, gradient = np.zeros(()), np.zeros(len(point))
            for rows, _ in self.parts:  # Each stands for all, so the density is their average.
                found, weight = to_numpy(self._density(point, rows)), float(rows["weight"])
                value, gradient = value + found[0] / weight, gradient + found[1] / weight
            return value, gradient

        return self.sum(own_sum)

    def sum(self, own: Callable[[], Nest]) -> Nest:
        """The sum over the workers of what each finds on its own `parts` of the rows."""
        return self._replicas.sum(self._replicas.everywhere(own))

    def slopes(self, point: Nest, rows: Nest) -> pilot.Slopes:
        return partial(self.model.slopes, cutpoints=point.get("cutpoints", np.zeros(0)), rows=rows)

    def _information(self, point: Nest, rows: Nest, matrix: Nest) -> scipy.sparse.sparray:
        """The curvature of the log likelihood in the latent values, at a constrained point."""
        model, channels = self.model, self.model.channels(point, rows["x"])
        slopes = self.slopes(point, rows)
        sources = enumerate([*model.main, *model.auxiliary.values()])
        units = {at: each.role.unit for at, each in sources if isinstance(each, LinearPredictor)}
        hessians = [pilot.curvature(slopes, channels, *k)[[*units]] for k in units.items()]
        # Only the positive part of each row's curvature, so that the whole can be factored.
        values, vectors = np.linalg.eigh(np.nan_to_num(np.array(hessians).T))
        positive = np.einsum("nik,nk,njk->ijn", vectors, np.maximum(values, 0), vectors)
        by_row = scipy.sparse.block_array([[*map(scipy.sparse.diags_array, k)] for k in positive])
        return matrix.T @ (by_row @ matrix)

    def _factor(self, point: np.ndarray) -> scipy.sparse.linalg.SuperLU:
        shape, values = (len(self.latent),) * 2, self.constrain(point)

        def own_entries() -> list[np.ndarray]:
            terms = (self._information(values, *each) for each in self.parts)
            own = scipy.sparse.csr_array(sum(terms, scipy.sparse.csr_array(shape)))
            return [own.data, own.indices, own.indptr]

        entries = self._replicas.all_gather(own_entries)
        priors = []
        for each in self.model.predictors:
            roots = [each.fixed.rough_prior[1]] if each.fixed else []
            priors += [root.T @ root for root in roots]
            priors += [effects.precision(to_numpy(values)) for effects in each.effects.values()]
        by_worker = (scipy.sparse.csr_array(tuple(each), shape) for each in entries)
        whole = sum(by_worker, scipy.sparse.block_diag(priors))
        symmetric = {"diag_pivot_thresh": 0, "options": {"SymmetricMode": True}}
        return scipy.sparse.linalg.splu(scipy.sparse.csc_array(whole), "MMD_AT_PLUS_A", **symmetric)

    def given(self, outer: np.ndarray, near: ConditionalMode | None = None) -> ConditionalMode:
        """Newton's method from `near`, reusing its Hessian for as long as convergence is fast."""
        self.num_evaluations += 1
        point = (self.start if near is None else near.point).copy()
        point[self.outer] = outer
        value, gradient = self._joint(point)
        if not np.isfinite(value):
            return ConditionalMode(point, None, -np.inf)
        factors, promised = near.factors if near else self._factor(point), np.inf
        for _ in range(_MAX_STEPS):
            step = factors.solve(gradient[self.latent])
            if (gain := step @ gradient[self.latent]) > 0.3 * promised:
                factors = self._factor(point)
                step = factors.solve(gradient[self.latent])
            promised = gain
            for share in 0.5 ** np.arange(_HALVINGS):
                trial = point.copy()
                trial[self.latent] += share * step
                found = self._joint(trial)
                if found[0] >= value - 1e-12 * abs(value):
                    point, (value, gradient) = trial, found
                    break
            if gain < _NEGLIGIBLE_GAIN:
                break
        factors = self._factor(point)
        log_det = np.log(np.abs(factors.U.diagonal())).sum()
        log_volume = 0.5 * (len(self.latent) * math.log(2 * math.pi) - log_det)
        return ConditionalMode(point, factors, float(value + log_volume))


def _matrix(predictor: LinearPredictor, x: dict[str, np.ndarray]) -> scipy.sparse.sparray:
    terms = (term.matrix(predictor.own(term, x)) for term in predictor.effects)
    return scipy.sparse.hstack([*map(scipy.sparse.csr_array, (predictor.fixed_matrix(x), *terms))])
