"""A result as a distribution. A `Posterior`'s is a mixture of normals, fitted to its draws."""

import weakref
from abc import abstractmethod
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import scipy.special
import tensorflow as tf
import tensorflow_probability as tfp

from tfbayes.diagnostics.verdict import Diagnostics, Doubt, announce
from tfbayes.errors import ModelError
from tfbayes.models.parameters.fitted import FittedDensity, HasDensity, remember
from tfbayes.models.parameters.layout import Layout
from tfbayes.models.parameters.schema import LONE_NAME
from tfbayes.models.problem import Problem
from tfbayes.models.written_model import WrittenModel
from tfbayes.results.draws import DrawSet
from tfbayes.results.encodings import Encodings
from tfbayes.results.report import Report
from tfbayes.results.surrogates import Gaussian, GaussianMixture, Surrogate
from tfbayes.runtime.compiled.program import ProgramCache, map_rows

tfd = tfp.distributions

_FITTED_DRAWS, _JUDGED_DRAWS = 20_000, 2000
_COMPONENTS, _EM_STEPS, _DRAWS_A_NUMBER = (2, 4, 8), 40, 10
# Variances of the log ratio of the two densities, which are about twice their KL divergence.
_CLOSE, _TOLERATED, _MOST_NOISE = 0.01, 0.1, 1.0


class FlatFit(NamedTuple):
    """A density of flat points, the layout that names and constrains them, and its verdict."""

    layout: Layout
    surrogate: Surrogate
    verdict: Diagnostics


_REPORTS: "weakref.WeakKeyDictionary[Any, Report]" = weakref.WeakKeyDictionary()


class Fittable(HasDensity):
    _report: Report

    @property
    def distribution(self) -> Any:
        """The result as a `tfd.Distribution` over the constrained values.

        A `Posterior`'s is a mixture of normals on the unconstrained values, fitted to its draws. If
        none fits, that is a warning here, and a failed verdict for a `Model` that has it as prior.
        """
        return self._made.get("distribution", self._new_distribution)

    @cached_property
    def _made(self) -> ProgramCache:
        """A pickle leaves these out. TFP's mixtures would not come back from one."""
        return ProgramCache()

    def _new_distribution(self) -> Any:
        with tf.init_scope():  # It is cached, so it must not be in a caller's graph.
            layout, surrogate, verdict = self._flat_fit
            if verdict != self.diagnostics:
                announce(verdict)
            _REPORTS[distribution := _constrained(layout, surrogate)] = self._report
            return remember(distribution, self._density())

    def _density(self) -> FittedDensity:
        layout, surrogate, verdict = self._flat_fit
        model = self._report.problem.structure if self._report.problem else None
        known = (
            Encodings.of(model.x_reader, model.y_reader)
            if isinstance(model, WrittenModel)
            else None
        )
        return FittedDensity(layout, surrogate.distribution, verdict, known)

    @property
    @abstractmethod
    def diagnostics(self) -> Diagnostics: ...

    @property
    @abstractmethod
    def _flat_fit(self) -> FlatFit: ...


def flat_fit(result: Fittable) -> tuple[Layout, Surrogate]:
    return result._flat_fit[:2]  # noqa: SLF001 (its own module)


def report_of(prior: Any) -> Report | None:
    """The report of a result, or of the result whose `distribution` this is."""
    if isinstance(prior, Fittable):
        return prior._report  # noqa: SLF001 (its own module)
    return _REPORTS.get(prior) if isinstance(prior, tfd.Distribution) else None


def _constrained(layout: Layout, surrogate: Surrogate) -> Any:
    shape = layout.free.shapes.get(LONE_NAME) if layout.schema.lone else None
    if shape == () and isinstance(surrogate, Gaussian):
        loc, sd = (tf.constant(v[0], layout.dtype) for v in (surrogate.loc, surrogate.sd))
        normal, bijector = tfd.Normal(loc, sd), layout.bijectors.get(LONE_NAME)
        return normal if bijector is None else tfd.TransformedDistribution(normal, bijector)
    flat = surrogate.distribution(layout.dtype)
    if shape == (layout.size,) and not layout.is_constrained():
        return flat
    return tfd.TransformedDistribution(flat, layout.bijector())


def fit_density(problem: Problem, draws: DrawSet, ess: float) -> tuple[Surrogate, list[Doubt]]:
    """The smallest mixture whose log density follows the problem's own at the draws."""
    layout, values = problem.layout, draws.equally_weighted(_FITTED_DRAWS)
    points = layout.unconstrain({k: tf.constant(v) for k, v in values.items()}).numpy()
    points = points[np.isfinite(points).all(1)]
    size, ess = layout.size * (layout.size + 3) / 2, min(ess, len(points))
    if size > _MOST_NOISE * ess:
        raise ModelError(
            f"An effective sample size of {ess:,.0f} is too small to fit a density of "
            f"{layout.size:,} parameters. Use update, or a result from fit_laplace or fit_vi."
        )
    judged = points[:: -(-len(points) // _JUDGED_DRAWS)]
    log_prob, points = _log_prob(problem.in_memory(), judged), points.astype(np.float64)
    try:
        normal = Gaussian(points.mean(0), np.linalg.cholesky(np.atleast_2d(np.cov(points.T))))
    except np.linalg.LinAlgError as error:
        raise ModelError(
            "The draws do not vary in every direction, so they have no density. See the verdict."
        ) from error
    best: Surrogate = normal
    # Even the right family is off by this much, for the Monte Carlo error of its numbers.
    misfit, noise = np.var(log_prob - normal.log_prob(judged)), 2 * size / ess
    for count in _COMPONENTS:
        if misfit < _CLOSE + noise or count * size * _DRAWS_A_NUMBER > ess:
            break
        mixture = _mixture(points, normal, count)
        if (found := np.var(log_prob - mixture.log_prob(judged))) < misfit:
            best, misfit = mixture, found
    sentence = (
        f"No mixture of normals fits the draws: its log density is off by about {misfit**0.5:.1f}. "
        "To add rows to this posterior, use update."
    )
    return best, [] if misfit < _TOLERATED + noise else [Doubt("fit_mismatch", sentence)]


def _log_prob(problem: Problem, points: np.ndarray) -> np.ndarray:
    density = problem.density()
    program = problem.cache.program(("probe", problem.data_shapes), density.values, False)
    size = int(np.clip(2**24 // density.cost, 1, len(points)))
    return map_rows(program, points, size, problem.data).astype(np.float64)


def _mixture(points: np.ndarray, whole: Gaussian, count: int) -> GaussianMixture:
    """Expectation-maximisation, in the coordinates that whiten all the points."""
    white, dim = whole.whiten(points), points.shape[1]
    centres = white[np.random.default_rng(0).choice(len(white), count, replace=False)]
    log_shares = -np.square(white[None] - centres[:, None]).sum(-1)
    for _ in range(_EM_STEPS):
        shares = scipy.special.softmax(log_shares, 0) + 1e-12
        sizes = shares.sum(1)
        parts = []
        for own, size in zip(shares, sizes, strict=True):
            centred = white - (loc := own @ white / size)
            # One more draw of the whole's spread keeps a component from shrinking onto a point.
            covariance = ((centred.T * own) @ centred + np.eye(dim) / count**2) / (size + 1)
            parts.append(Gaussian(loc, np.linalg.cholesky(covariance)))
        log_shares = np.log(sizes)[:, None] + [each.log_prob(white) for each in parts]
    locs = whole.loc + whole.stretch(np.array([each.loc for each in parts]))
    factors = np.array([whole.scale @ each.scale for each in parts])
    return GaussianMixture(sizes / sizes.sum(), locs, factors)
