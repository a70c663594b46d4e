"""Whether a strategy's replicas divide the chains or the rows, and what dividing rows needs."""

from tfbayes.annotations import Stored
from tfbayes.data.rows.nests import batch_of, hashes
from tfbayes.errors import ModelError
from tfbayes.models.densities.for_chains import ChainDensity
from tfbayes.models.probe import Probe, data_digest
from tfbayes.models.problem import Problem
from tfbayes.runtime.checkpoints.identity import differences
from tfbayes.runtime.replicas import Replicas

SPLITS = ("auto", "chains", "rows")
# At this many numbers a point, a gradient costs about ten times its sum over the replicas.
_COST_WORTH_SPLITTING = 2**23


def first_choice(split: str, problem: Problem, stored: Stored) -> str:
    """Check the option `split`, and resolve "auto" unless that depends on the density's cost."""
    if split == "rows" and problem.observations is None:
        raise ModelError(
            'split="rows" needs a likelihood by rows, and a Target has none. Describe the problem '
            'with Model, or use split="chains".'
        )
    if split == "rows" and not problem.is_separable:
        raise ModelError(
            "The likelihood fails or changes on a part of the rows, as it does if it closes over "
            "an array with a value for every row, or uses a row's position. Put those in x, or use "
            'split="chains".'
        )
    if split != "auto":
        return split
    if stored:
        return stored["split"] if problem.observations else "chains"
    return "rows" if problem.is_streamed else "auto"


def rows_are_worthwhile(problem: Problem, probe: Probe, replicas: Replicas) -> bool:
    def is_worthwhile() -> bool:
        is_possible = problem.cost >= _COST_WORTH_SPLITTING and problem.is_separable
        return is_possible and ChainDensity.cheapest(problem, probe).cost >= _COST_WORTH_SPLITTING

    return replicas.count > 1 and all(replicas.all_gather(is_worthwhile))


def require_one_problem(problem: Problem, probe: Probe, replicas: Replicas, split: str) -> None:
    """Refuse workers whose models differ, since their sums would be the posterior of none."""
    if replicas.num_workers == 1 or problem.observations is None:
        return
    own: Stored
    if split == "rows":
        own = {"data": data_digest(problem), "start": probe["points"][0]}
        own["prior or likelihood"] = probe["log_prob"]
    else:  # Chains may start apart, and take the rows in any order.
        own = {"data": problem.memo.get("hash", lambda: int(hashes(batch_of(problem.data)).sum()))}
    if changed := _differing(replicas, own):
        raise ModelError(
            f"The workers' models differ in their {' and '.join(changed)}. Give every worker the "
            "same arrays or dataset, and each will take its share. Load a network's weights from "
            "one file, since training it on each worker gives each its own."
        )


def require_one_call(replicas: Replicas, settings: Stored) -> None:
    if changed := _differing(replicas, settings):
        raise ModelError(
            f"The workers were given different values of {', '.join(changed)}. They share one "
            "run, so make the same call on all."
        )


def _differing(replicas: Replicas, own: Stored) -> list[str]:
    first, *others = replicas.all_gather(lambda: own)
    return list(dict.fromkeys(name for each in others for name in differences(first, each)))
