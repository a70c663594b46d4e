"""Whether a strategy's replicas divide the chains or the rows, and what dividing rows needs."""

from typing import TYPE_CHECKING, Any

import numpy as np

from tfbayes.data.rows.source import rows_of
from tfbayes.data.rows.streams import take
from tfbayes.errors import ModelError
from tfbayes.models.densities.density import Density
from tfbayes.models.densities.for_chains import ChainDensity
from tfbayes.models.probe import data_digest
from tfbayes.models.problem import Problem
from tfbayes.models.row_problem import RowProblem
from tfbayes.runtime.checkpoints.identity import differences, is_close
from tfbayes.runtime.replicas import Local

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
        if problem.cost < _COST_WORTH_SPLITTING or not _takes_some_rows(problem):
            return False
        return ChainDensity.cheapest(problem, run.probe).cost >= _COST_WORTH_SPLITTING

    return all(run.replicas.from_each(is_worthwhile))


def _takes_some_rows(problem: RowProblem) -> bool:
    some = problem.data | take(rows_of(problem.data), slice(problem.num_rows // 2))
    try:
        Density(problem.log_prob, problem.layout, problem.start, some)
    except ModelError:  # It closes over an array with a value for every row.
        return False
    return True


def require_one_problem(run: "Run") -> None:
    """Sums over different models would be the posterior of none."""
    if run.replicas.num_workers == 1:
        return
    own = {
        "data": data_digest(run.problem),
        "start": run.start,
        "prior or likelihood": run.probe["log_prob"],
    }
    if changed := _differing(run.replicas, own):
        raise ModelError(
            f"The workers' models differ in their {' and '.join(changed)}. Give every worker the "
            "same arrays or dataset, and each will take its share. Load a network's weights from "
            "one file, since training it on each worker gives each its own."
        )


def require_one_call(replicas: Local, settings: dict[str, Any]) -> None:
    if changed := _differing(replicas, settings):
        raise ModelError(
            f"The workers were given different values of {', '.join(changed)}. They share one "
            "run, so make the same call on all."
        )


def _differing(replicas: Local, own: dict[str, Any]) -> list[str]:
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
    is_checked = run.problem.probe_data is run.problem.data and not run.problem.is_streamed
    if is_checked and not is_close(log_prob, run.probe["log_prob"][:1]):
        raise ModelError(
            "The likelihood gives another sum over parts of the rows than over all at once, so it "
            'does not treat each row by itself. Use split="chains".'
        )
    return density
