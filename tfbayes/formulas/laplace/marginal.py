"""The density of a regression's scales, with its coefficients and effects integrated out.

As in lme4 (Bates, Maechler, Bolker and Walker, 2015), those are moved to their mode for each value
of the scales, and the curvature there is factored as a sparse matrix.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
import scipy.sparse.linalg
import tensorflow as tf

from tfbayes.data.rows.source import row_bytes, rows_of
from tfbayes.errors import ModelError
from tfbayes.formulas import pilot
from tfbayes.formulas.predictors import Predictor
from tfbayes.formulas.problem import RegressionProblem
from tfbayes.models.densities.density import Density, with_gradient
from tfbayes.runtime.compiled.program import to_numpy
from tfbayes.runtime.memory import require_memory
from tfbayes.runtime.replicas import Replicas

_MAX_STEPS, _HALVINGS = 50, 20
# In nats: a Newton step that promises less is the last.
_NEGLIGIBLE_GAIN = 1e-9


class Conditional(NamedTuple):
    """Given the scales: the whole point at the mode, the factored curvature, and the marginal."""

    point: np.ndarray
    factors: Any
    log_prob: float


class Marginal:
    """Points are in the `layout` where coefficients and effects are their own coordinates.

    Attributes:
        latent: The places of those in a point, and `outer` the places of the rest.
        is_common: For each latent value, whether it is a coefficient or a smooth's effect.
    """

    def __init__(self, problem: RegressionProblem, replicas: Replicas) -> None:
        """Each of the `replicas`' workers holds its own rows, and all make the same calls."""
        self._replicas = replicas
        self._problem, self.layout = problem, problem.layout.as_natural()
        layout = self.layout
        self._places = layout.unpacked(layout.free.from_columns(np.arange(layout.size)))
        self._channels = [at for at, each in enumerate(problem.predictors) if each]
        self._predictors = [each for each in problem.predictors if each]
        self._effects = [effects for each in self._predictors for effects in each.effects]
        if any(each.fixed and each.fixed.is_bounded for each in self._predictors):
            raise ModelError(
                "fit_laplace integrates the coefficients out with the effects, so their priors "
                "must allow every value. Use such priors, or use sample."
            )
        self._find_latent()
        self._parts = replicas.everywhere(self._read_parts)
        self.outer = np.setdiff1d(np.arange(layout.size), self.latent)
        self.start = layout.unconstrain(problem.layout.constrain(problem.start)).numpy()
        density = Density(problem.log_prob, layout, self.start, problem.data)
        self._density = problem.cache.program("natural", with_gradient(density.value), False)
        self._lowers = problem.cache.program("prior factors", self._prior_factors, False)
        self._channels_at = problem.cache.program(
            "channels", lambda point, x: problem.channels(layout.constrain(point), x), False
        )
        self.num_evaluations = 0

    def _find_latent(self) -> None:
        places, common = [], []
        for predictor in self._predictors:
            shapes = predictor.fixed.shapes if predictor.fixed else {}
            kinds = dict.fromkeys(shapes, True) | {k.name: k.is_smooth for k in predictor.effects}
            for name, is_common in kinds.items():
                places.append(np.ravel(self._places[name]))
                common += [is_common] * places[-1].size
        self.latent, self.is_common = np.concatenate(places), np.array(common)

    def _read_parts(self) -> list[tuple[dict[str, Any], Any]]:
        """This worker's rows, each part with the sparse matrix from the latent values to them."""
        problem = self._problem
        require_memory(
            3.0 * row_bytes(rows_of(problem.data)) * problem.rows.own_count(self._replicas),
            "Integrating out the effects, on this worker's rows,",
            "Add workers, or use fit_vi.",
        )
        parts = []
        for rows in problem.rows.own_parts(self._replicas):
            blocks = [_matrix(each, to_numpy(rows["x"])) for each in self._predictors]
            parts.append((problem.standing_for_all(rows), scipy.sparse.block_diag(blocks, "csr")))
        return parts

    def _joint(self, point: np.ndarray) -> tuple[Any, np.ndarray]:
        def own_sum() -> tuple[Any, np.ndarray]:
            value, gradient = np.zeros(()), np.zeros(len(point))
            for rows, _ in self._parts:  # Each stands for all, so the density is their average.
                found, weight = to_numpy(self._density(point, rows)), float(rows["weight"])
                value, gradient = value + found[0] / weight, gradient + found[1] / weight
            return value, gradient

        return self._replicas.sum(self._replicas.everywhere(own_sum))

    def _prior_factors(self, point: tf.Tensor) -> list:
        values = self.layout.unpacked(self.layout.constrain(point))
        return [
            tf.stack([tf.pad(tf.concat(row, 0), [[0, len(k) - len(row)]]) for row in k])
            for k in (each.factor(values) for each in self._effects)
        ]

    def _information(self, point: np.ndarray, rows: Any, matrix: Any) -> Any:
        channels, cutpoints = to_numpy(self._channels_at(point, rows["x"]))
        slopes = self._problem.slopes_at(cutpoints, rows)
        pairs = zip(self._channels, self._predictors, strict=True)
        bends = np.array(
            [pilot.curvature(slopes, channels, at, k.role.unit)[self._channels] for at, k in pairs]
        )
        # Only the positive part of each row's curvature, so that the whole can be factored.
        values, vectors = np.linalg.eigh(np.nan_to_num(bends.T))
        bends = np.einsum("nik,nk,njk->ijn", vectors, np.maximum(values, 0), vectors)
        by_row = scipy.sparse.block_array(
            [[scipy.sparse.diags_array(k) for k in row] for row in bends]
        )
        return matrix.T @ (by_row @ matrix)

    def _factor(self, point: np.ndarray) -> Any:
        shape = (len(self.latent),) * 2

        def own_entries() -> list[np.ndarray]:
            terms = (self._information(point, *each) for each in self._parts)
            own = scipy.sparse.csr_array(sum(terms, scipy.sparse.csr_array(shape)))
            return [own.data, own.indices, own.indptr]

        entries = self._replicas.from_each(own_entries)
        lowers = iter(to_numpy(self._lowers(point)))
        priors = []
        for predictor in self._predictors:
            priors += [np.diag(predictor.fixed.rough_prior()[1])] if predictor.fixed else []
            for effects in predictor.effects:
                inverse = np.linalg.inv(next(lowers))
                priors.append(
                    scipy.sparse.kron(scipy.sparse.eye(effects.num_levels), inverse.T @ inverse)
                )
        whole = sum(
            (scipy.sparse.csr_array(tuple(k), shape) for k in entries),
            scipy.sparse.block_diag(priors),
        )
        symmetric = {"diag_pivot_thresh": 0, "options": {"SymmetricMode": True}}
        return scipy.sparse.linalg.splu(scipy.sparse.csc_array(whole), "MMD_AT_PLUS_A", **symmetric)

    def given(self, outer: np.ndarray, near: Conditional | None = None) -> Conditional:
        """Newton's method from `near`, whose curvature serves for as long as it converges fast."""
        self.num_evaluations += 1
        point = (self.start if near is None else near.point).copy()
        point[self.outer] = outer
        value, gradient = self._joint(point)
        if not np.isfinite(value):
            return Conditional(point, None, -np.inf)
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
        return Conditional(
            point,
            factors,
            float(value + 0.5 * (len(self.latent) * math.log(2 * math.pi) - log_det)),
        )


def _matrix(predictor: Predictor, x: dict[str, np.ndarray]) -> Any:
    blocks = [scipy.sparse.csr_array(predictor.fixed_matrix(x))]
    count = blocks[0].shape[0]
    for effects in predictor.effects:
        if effects.is_smooth:
            blocks.append(scipy.sparse.csr_array(predictor.array_of(effects, "basis", x)))
            continue
        terms, width = predictor.array_of(effects, "terms", x), effects.num_terms
        columns = width * predictor.array_of(effects, "codes", x)[:, None] + np.arange(width)
        entries = terms.ravel(), (np.arange(count).repeat(width), columns.ravel())
        blocks.append(scipy.sparse.csr_array(entries, (count, effects.num_levels * width)))
    return scipy.sparse.hstack(blocks)
