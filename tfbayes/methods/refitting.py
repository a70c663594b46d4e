"""Fitting a model again with some rows held out, by a method and options that a result recalls."""

import functools
import inspect
import itertools
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, ParamSpec, TypeVar

import numpy as np
import pandas as pd
import scipy.special

from tfbayes.assessment.cross_validation import Refit, Task
from tfbayes.data.rows.nests import Batch, take
from tfbayes.data.rows.opening import reweighted
from tfbayes.diagnostics.verdict import Diagnostics, Doubt, combined
from tfbayes.errors import ModelError, quietly
from tfbayes.formulas import folds as formula_folds
from tfbayes.formulas.linear import LinearModel
from tfbayes.formulas.model import FormulaModel
from tfbayes.methods.updates.routes import update
from tfbayes.models.joints import folds as joint_folds
from tfbayes.models.joints.structure import JointRows
from tfbayes.models.problem import Problem
from tfbayes.models.written_model import WrittenModel
from tfbayes.networks.fits import folds as network_folds
from tfbayes.results.base import internals, with_options
from tfbayes.results.refits import REFITTERS
from tfbayes.results.updates import METHODS, UPDATERS
from tfbayes.runtime import seeds
from tfbayes.runtime.progress import Progress
from tfbayes.series import model as series
from tfbayes.series.series import Series

Arguments = ParamSpec("Arguments")
Fit = TypeVar("Fit")

_SCORED_DRAWS = 20_000
# A density that rests on fewer draws is too low: by over 2 nats, if their terms have such an sd.
_LEAST_ESS, _MOST_SD = 3.0, 10.0
_SMALL = 2**18  # Rows times parameters.
# These belong to one run, or to its proposal, and not to the way of fitting.
_OF_ONE_RUN = ("seed", "progress", "checkpoint", "split", "log_k", "normalized")


def refittable(method: Callable[Arguments, Fit]) -> Callable[Arguments, Fit]:
    """Let a method's results recall the options that are plain values, and be fitted again."""
    REFITTERS[method.__name__] = functools.partial(refitter, method)
    METHODS[method.__name__], UPDATERS[method.__name__] = method, update
    signature = inspect.signature(method)

    @functools.wraps(method)
    def recalling(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Fit:
        result = method(*args, **kwargs)
        given = signature.bind(*args, **kwargs).arguments.items()
        plain = {k: v.item() if isinstance(v, np.generic) else v for k, v in given}
        kept = {k: v for k, v in plain.items() if isinstance(v, str | int | float)}
        return with_options(result, {k: v for k, v in kept.items() if k not in _OF_ONE_RUN})

    return recalling


def refitter(method: Callable, problem: Problem, settings: dict[str, Any], seed: Any) -> Refit:
    if problem.is_streamed:
        raise ModelError(
            "Fitting again needs the rows in memory, and this dataset is streamed. Use loo(), or "
            "set some files aside and check predict(x).score(y)."
        )
    rng, is_network = seeds.generator(seed), problem.kind == "network"
    notes = Diagnostics((), network_folds.notes(problem.structure) if is_network else ())

    # A likelihood that closes over a value for each row can only be taken at all of them.
    is_separable = not isinstance(problem.structure, WrittenModel) or problem.is_separable
    everything = np.arange(problem.num_rows)

    # Small regressions go two at a time, so that one is traced while the other is sampled.
    is_small = problem.num_rows * problem.layout.size < _SMALL
    is_paired = is_small and isinstance(problem.structure, FormulaModel)

    @quietly()  # Any warning was given for the whole model, or is in the verdict.
    def fit(task: Task, own: np.ndarray) -> tuple[np.ndarray, Diagnostics]:
        weights, places = task
        fewer, rows = _with_weights(problem, weights, places if is_separable else everything)
        if is_network and method.__name__ == "fit_laplace":
            fewer = network_folds.trained_again(fewer, own)
        result = method(fewer, **settings, seed=own, progress=False)
        found, ess, sds = _log_predictive(result, rows)[:, slice(None) if is_separable else places]
        verdict = combined(result.diagnostics, notes)
        return found, combined(verdict, _reach(problem.observed.index[places], ess, sds))

    def refit(tasks: Iterable[Task], progress: Progress) -> list[tuple[np.ndarray, Diagnostics]]:
        fits, pool = [], ThreadPoolExecutor(2)
        own_seeds = (seeds.next_seed(rng) for _ in itertools.count())
        try:
            for each in (pool.map if is_paired else map)(fit, tasks, own_seeds):  # type: ignore[operator]
                fits.append(each)
                progress.advance(1)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
        return fits

    return refit


def _with_weights(
    problem: Problem, weights: np.ndarray, places: np.ndarray
) -> tuple[Problem, Batch]:
    """The problem with these weights, and the rows at `places` as it encodes them."""
    structure, observed = problem.structure, problem.observed
    if isinstance(structure, FormulaModel):
        return formula_folds.with_weights(structure, weights, places)
    if isinstance(structure, Series):
        return series.with_weights(structure, weights, places)
    if isinstance(structure, JointRows):
        return joint_folds.with_weights(structure, weights, places)
    # The rows keep their number, so the compiled programs serve every fit.
    given, rows = reweighted(observed.given, weights), take(observed.rows.sample, places)
    if problem.kind == "network":
        return network_folds.on_rows(structure, given), rows
    if isinstance(structure, LinearModel):
        kept = reweighted(observed.given, weights, keeps_count=False)
        return structure.on(given, structure.on(kept).learned), rows
    return structure.on(given), rows


def _reach(labels: pd.Index, ess: np.ndarray, sds: np.ndarray) -> Diagnostics:
    """Judge whether the draws reach the parameters under which the held-out rows are likely."""
    sds = np.where(ess < _LEAST_ESS, sds, 0)
    if sds.max() > _MOST_SD:
        sentence = (
            f"Row {labels[sds.argmax()]} lies so far from the rest that no draw comes near it, so "
            "its elpd is far too low. Check its values, or use a family with heavier tails."
        )
        return Diagnostics((Doubt("low_ess", sentence),))
    note = "the elpd of an outlying row, which rests on a few draws and may be a little low."
    return Diagnostics((), (note,) * bool(sds.any()))


def _log_predictive(result: Any, rows: Batch) -> np.ndarray:
    """Each row's log density, the draws that it rests on in effect, and the sd of their terms."""
    report, fitted = internals(result)
    assert report.problem and report.problem.predictor
    predictor = report.problem.predictor
    if isinstance(report.problem.structure, FormulaModel):
        predictor = predictor.for_groups("new")
    parts = predictor.pointwise(fitted, fitted.equal_draws(_SCORED_DRAWS), rows)

    def summary(terms: np.ndarray) -> list[np.ndarray]:
        total, squares = (scipy.special.logsumexp(power * terms, 0) for power in (1, 2))
        return [total - np.log(len(terms)), np.exp(2 * total - squares), terms.std(0)]

    with np.errstate(invalid="ignore"):
        return np.concatenate([*map(summary, parts)], 1)
