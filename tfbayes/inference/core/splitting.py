"""Whether a strategy's replicas divide the chains or the rows, and what dividing rows needs."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import tensorflow as tf

from tfbayes.data.rows.source import rows_of
from tfbayes.data.rows.streams import length, take
from tfbayes.data.rows.survey import hashes
from tfbayes.errors import ModelError
from tfbayes.models.densities.for_chains import ChainDensity
from tfbayes.models.probe import data_digest
from tfbayes.models.problem import Problem
from tfbayes.models.row_problem import RowProblem
from tfbayes.runtime.checkpoints.identity import differences
from tfbayes.runtime.replicas import Replicas

if TYPE_CHECKING:
    from tfbayes.inference.core.run import Run

SPLITS = ("auto", "chains", "rows")
# A point that takes this many numbers makes a gradient about ten times as dear as its reduction.
_COST_WORTH_SPLITTING = 2**23


def first_choice(split: str, problem: Problem, stored: dict[str, Any]) -> str:
    """It stays "auto" if the choice depends on the density's cost."""
    if split == "rows" and not isinstance(problem, RowProblem):
        raise ModelError(
            'split="rows" needs a likelihood by rows, and a Target has none. Describe the problem '
            'with Model, or use split="chains".'
        )
    if split == "rows" and not can_split(problem):
        raise ModelError(
            "The likelihood fails or changes on a part of the rows, as it does if it closes over "
            "an array with a value for every row, or uses a row's position. Put those in x, or use "
            'split="chains".'
        )
    if split != "auto":
        return split
    if stored:
        return stored.get("split", "chains") if isinstance(problem, RowProblem) else "chains"
    return "rows" if problem.is_streamed else "auto"


def rows_are_worthwhile(run: "Run") -> bool:
    problem = run.problem
    if run.replicas.count == 1 or not isinstance(problem, RowProblem):
        return False

    def is_worthwhile() -> bool:
        if problem.cost < _COST_WORTH_SPLITTING or not can_split(problem):
            return False
        return ChainDensity.cheapest(problem, run.probe).cost >= _COST_WORTH_SPLITTING

    return all(run.replicas.from_each(is_worthwhile))


def can_split(problem: Problem) -> bool:
    """Whether the later rows have the same likelihoods without the earlier ones."""
    return isinstance(problem, RowProblem) and _once(problem, _has_separate_rows)


def _once(problem: RowProblem, find: Callable[[RowProblem], Any]) -> Any:
    """Every worker does these in full, so at each call they would cap the speed-up."""
    if (key := find.__name__) not in problem.found:
        problem.found[key] = find(problem)
    return problem.found[key]


def _has_separate_rows(problem: RowProblem) -> bool:
    rows, likelihood = rows_of(problem.data), problem.likelihood
    count = min(length(rows), likelihood.most_rows)
    # Off the start, where a slope of zero would hide what is done to x.
    point = problem.start + 0.1 * np.cos(np.arange(problem.layout.size) + 0.5)
    values = problem.layout.constrain(tf.constant(point, problem.dtype))

    def terms(start: int) -> np.ndarray:
        return likelihood.log_prob(values, problem.data | take(rows, slice(start, count))).numpy()

    try:
        whole, part = terms(0)[count // 2 :], terms(count // 2)
    except Exception:  # It closes over an array with a value for every row, and fails in any way.
        return False
    return whole.shape == part.shape and np.allclose(whole, part, 1e-3, 1e-3, equal_nan=True)


def require_one_problem(run: "Run") -> None:
    """Sums or chains from different models would be the posterior of none."""
    if run.replicas.num_workers == 1 or not isinstance(run.problem, RowProblem):
        return
    own: dict[str, Any]
    if run.split == "rows":
        own = {"data": _once(run.problem, data_digest), "start": run.start}
        own["prior or likelihood"] = run.probe["log_prob"]
    else:  # Chains may start apart, and take the rows in any order.
        own = {"data": _once(run.problem, _unordered_hash)}
    if changed := _differing(run.replicas, own):
        raise ModelError(
            f"The workers' models differ in their {' and '.join(changed)}. Give every worker the "
            "same arrays or dataset, and each will take its share. Load a network's weights from "
            "one file, since training it on each worker gives each its own."
        )


def _unordered_hash(problem: RowProblem) -> int:
    return int(hashes(tf.nest.map_structure(np.asarray, rows_of(problem.data))).sum())


def require_one_call(replicas: Replicas, settings: dict[str, Any]) -> None:
    if changed := _differing(replicas, settings):
        raise ModelError(
            f"The workers were given different values of {', '.join(changed)}. They share one "
            "run, so make the same call on all."
        )


def _differing(replicas: Replicas, own: dict[str, Any]) -> list[str]:
    first, *others = replicas.from_each(lambda: own)
    return list(dict.fromkeys(name for each in others for name in differences(first, each)))


def density_over_rows(run: "Run", num_chains: int) -> ChainDensity:
    """For a run that is split by rows, whose start may have been checked on only a sample."""
    assert run.sums
    density = run.sums.for_chains(num_chains, run.probe["points"])
    log_prob = run.evaluate(run.start[None])
    if not np.isfinite(log_prob).all():
        raise ModelError(
            f"Over all rows, the log density is {log_prob[0]} at the starting point. Check that "
            f"every y lies in the likelihood's support, or {run.remedies.start}."
        )
    return density
