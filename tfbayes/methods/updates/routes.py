"""Updating a result: by a shortcut that the rows confirm, or else by fitting all rows again."""

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np

from tfbayes.data.rows.nests import row_weights
from tfbayes.diagnostics.verdict import announce
from tfbayes.errors import InferenceError, ModelError, quietly
from tfbayes.formulas.appending import with_new_pilot
from tfbayes.formulas.imputation.model import ImputingModel
from tfbayes.formulas.model import FormulaModel
from tfbayes.inference.approximate.added_curvature import with_added_curvature
from tfbayes.inference.core.proposals import same_coordinates
from tfbayes.inference.core.run import Run
from tfbayes.inference.weighted.resample_move import MOST_PARTICLES, reweight_and_move
from tfbayes.methods.updates.rows import added_rows, only_adds_rows, with_rows
from tfbayes.models.joints.structure import JointRows
from tfbayes.models.problem import Problem
from tfbayes.networks.fits import folds as network_folds
from tfbayes.networks.fits.update import update_network_laplace
from tfbayes.results.approximation import Approximation
from tfbayes.results.base import Result, internals
from tfbayes.results.distribution import flat_fit
from tfbayes.results.posterior import Posterior
from tfbayes.results.surrogates import Gaussian
from tfbayes.results.updates import METHODS, NewRows, as_update
from tfbayes.runtime import seeds
from tfbayes.runtime.precision import without_tf32
from tfbayes.series.series import Series

# From a result, the problem of all rows and a seed, to a result with the name of its route.
Shortcut = Callable[[Any, Problem, Any], tuple[Any, str] | None]


@without_tf32
def update(result: Result, new: NewRows, seed: Any, progress: bool | None) -> Any:
    """The way for any result. Draws are reweighted, and a Laplace fit has curvature added."""
    report = internals(result)[0]
    assert report.problem
    problem, rng = with_rows(report.problem, new), seeds.generator(seed)
    shortcut = _shortcut(result, report.problem, problem)
    with quietly(), contextlib.suppress(ModelError, InferenceError):
        found = shortcut and shortcut(result, problem, seeds.next_seed(rng))
        if found and found[0].diagnostics.ok:
            return as_update(found[0], result, found[1])
    if isinstance(problem.structure, FormulaModel):
        problem = with_new_pilot(problem)
    elif problem.kind == "network" and report.method == "fit_laplace":
        problem = network_folds.trained_again(problem, seeds.next_seed(rng))
    own = {"seed": seeds.next_seed(rng), "progress": progress}
    return as_update(METHODS[report.method](problem, **report.options, **own), result, "refitted")


@without_tf32
def update_network(result: Approximation, new: NewRows, seed: Any, progress: bool | None) -> Any:
    """A network's Laplace fit has curvature added, unless it is censored or its noise is tied."""
    problem = internals(result)[0].problem
    assert problem
    head = problem.structure.head
    is_tied = head.num_levels or (head.family and head.family.is_joint)
    if is_tied or head.is_censored or set(new.extra_columns) - {"row_weights"}:
        return update(result, new, seed, progress)
    found = update_network_laplace(result, new.x, new.y, new.row_weights)
    announce(found.diagnostics)
    return as_update(found, result, "curvature added")


def _shortcut(result: Result, before: Problem, after: Problem) -> Shortcut | None:
    """Both shortcuts take the posterior to be the old one times the new rows' likelihood."""
    if before.kind == "network" or isinstance(before.structure, Series | JointRows):
        return None
    if not result.diagnostics.ok or isinstance(after.structure, ImputingModel):
        return None
    if after.kind == "shrunk regression":  # Moves of all its scales at once are never accepted.
        return None
    if not (only_adds_rows(before, after) and after.is_separable):
        return None
    if isinstance(result, Posterior):
        return _from_draws
    return _from_curvature if result.info.get("curvature") == "full" else None


def _from_draws(result: Posterior, problem: Problem, seed: Any) -> tuple[Posterior, str] | None:
    report, fitted = internals(result)
    assert report.problem and problem.predictor
    draws, rows = fitted.equal_draws(MOST_PARTICLES), added_rows(report.problem, problem)
    terms = np.concatenate([*problem.predictor.pointwise(fitted, draws, rows)], 1)
    weights = row_weights(rows)
    log_weights = terms[:, weights > 0] @ weights[weights > 0]
    run: Run = Run(report.method, problem, seed, False, report.options.get("jit_compile"))
    return reweight_and_move(run, draws, log_weights, report)


def _from_curvature(
    result: Approximation, problem: Problem, seed: Any
) -> tuple[Approximation, str] | None:
    report, (layout, gaussian) = internals(result)[0], flat_fit(result)
    assert report.problem
    if not (isinstance(gaussian, Gaussian) and same_coordinates(layout, problem.layout)):
        return None
    jit_compile = report.options.get("jit_compile")
    run: Run = Run(report.method, problem, seed, False, jit_compile, gradient=None)
    found = with_added_curvature(run, gaussian, added_rows(report.problem, problem))
    return (found, "curvature added") if found else None
