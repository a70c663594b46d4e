"""`cross_validate`."""

import contextlib
from typing import Any

from tfbayes import options
from tfbayes.assessment import cross_validation
from tfbayes.assessment.loo import LeaveOneOut
from tfbayes.data import picking
from tfbayes.data.rows.nests import row_weights
from tfbayes.errors import ModelError
from tfbayes.methods.refitting import refitter
from tfbayes.methods.sample import sample
from tfbayes.models.model import Model
from tfbayes.models.parameters.distributions import Pinned
from tfbayes.models.target import as_problem
from tfbayes.results.base import Result, internals
from tfbayes.results.refits import refit_of
from tfbayes.runtime import seeds
from tfbayes.runtime.progress import Progress

# Each fit's Monte Carlo error averages out over the folds, so it needs fewer draws than one alone.
_TARGET_ESS = 1000


def cross_validate(
    model: Any,
    *,
    folds: int = 10,
    groups: Any = None,
    time: Any = None,
    seed: Any = None,
    progress: bool | None = None,
) -> LeaveOneOut:
    """K-fold cross-validation, by fitting again without each fold. `compare` takes what it gives.

    Transforms and default priors are learned again without the held-out rows. A weighted row is
    held out whole, and counts by its weight.

    Args:
        model: A `Model`, which is fitted by `sample`; or a result, whose own method and options are
            used, as for `cross_validate(fit_laplace(model))`.
        folds: The number of fits, which is cut to what `groups` or `time` allows.
        groups: A column's name, or one label a row. Whole groups are held out, and a regression
            predicts each as a new group. The standard error is then by group.
        time: A column's name, or one time a row. The times are cut into `folds` + 1 spans, and
            each but the first is predicted from those before it. The first is not in the result.
    """
    count, rng = options.count("folds", folds, 2 - (time is not None)), seeds.generator(seed)
    if groups is not None and time is not None:
        raise ModelError("groups and time are two ways to choose the folds. Pass only one.")
    report = internals(model)[0] if isinstance(model, Result) else None
    problem = as_problem(model) if isinstance(model, Model | Pinned) else report and report.problem
    if not (problem and (predictor := problem.predictor)):
        raise ModelError(
            "cross_validate needs a Model, or a result that has one. A Target has no likelihood, "
            "and a result from a file needs load(path, model=...)."
        )
    own = seeds.next_seed(rng)
    default = {"target_ess": _TARGET_ESS}
    refit = refit_of(report, own) if report else refitter(sample, problem, default, own)
    rows, x = problem.observed.rows.sample, predictor.own_rows()
    counted = row_weights(rows) > 0
    if time is not None:
        times = picking.one_a_row(x, time, len(counted), "time")
        chosen = cross_validation.forwards(times, counted, count)
    elif groups is not None:
        labels = picking.one_a_row(x, groups, len(counted), "groups")
        chosen = cross_validation.by_group(labels, counted, count, rng)
    else:
        chosen = cross_validation.at_random(counted, count, rng)
    scored, index = problem.scored(), problem.observed.index
    with contextlib.closing(Progress("cross_validate", options.flag("progress", progress))) as bar:
        return cross_validation.by_folds(refit, chosen, scored, index, bar)
