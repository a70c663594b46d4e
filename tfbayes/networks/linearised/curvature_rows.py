"""Which rows the curvature is summed over: all of them, or a sample that is scaled up."""

from collections.abc import Iterable, Iterator

import numpy as np
import tensorflow as tf

from tfbayes.data.rows.source import WINDOW_BYTES, Resident, Rows, row_weights, rows_of
from tfbayes.data.rows.streams import joined, length, num_bytes, take
from tfbayes.diagnostics import statistics
from tfbayes.networks.problem import NetworkProblem
from tfbayes.runtime.compiled.rehearsal import INDEXING_OPS
from tfbayes.runtime.replicas import Replicas

_AFFORDABLE_NUMBERS, _ENOUGH_ROWS = 2**28, 1024
# A column with fewer values other than 0 in the sample would have its weights badly judged.
_LEAST_NONZERO = 10


def usual_count(problem: NetworkProblem) -> int:
    weights, total = problem.weights, problem.num_rows
    backward_passes = 0 if len(weights.last) == len(weights.places) else problem.head.width
    count = max(_AFFORDABLE_NUMBERS // (weights.row_cost * (1 + backward_passes)), _ENOUGH_ROWS)
    # A weight that only a few rows use, such as an embedding's, needs every one of them.
    is_sparse = backward_passes and weights.anatomy.ops & INDEXING_OPS
    return total if total <= 2 * count or is_sparse or _has_rare_column(problem, count) else count


def _has_rare_column(problem: NetworkProblem, count: int) -> bool:
    for part in tf.nest.flatten(problem.data["x"]):
        if part.shape.rank == 2 and part.dtype.is_floating:
            shares = np.count_nonzero(np.asarray(part), 0) / part.shape[0]
            if np.any((shares > 0) & (shares * count < _LEAST_NONZERO)):
                return True
    return False


def weighted_parts(problem: NetworkProblem, count: int, replicas: Replicas) -> Iterator[Rows]:
    """This worker's share of about `count` rows, with "row_weights" that make them stand for all.

    It is never empty: a worker without rows gets one that has no weight.
    """
    share, at_hand = min(count / problem.num_rows, 1.0), rows_of(problem.data)
    if problem.is_streamed and count > length(at_hand) // 2:
        parts = _thinned(problem.rows.own_parts(replicas), share)
    else:  # Chosen from rows that all workers have, so that their number makes no difference.
        chosen = (
            _from_sample(problem, count)
            if problem.is_streamed
            else next(_thinned([at_hand], share))
        )
        parts = Resident(chosen).own_parts(replicas)
    yield next(parts, _as_arrays(take(at_hand, slice(1)), np.zeros(1)))
    yield from parts


def _from_sample(problem: NetworkProblem, count: int) -> Rows:
    weights = row_weights(sample := rows_of(problem.data))
    each = weights.sum() * float(problem.data["weight"]) / count
    return _as_arrays(take(sample, statistics.resample(weights, count)), np.full(count, each))


def _thinned(parts: Iterable[Rows], share: float) -> Iterator[Rows]:
    held: list[Rows] = []
    rng = np.random.default_rng(0)
    for part in parts:
        part = _as_arrays(part, row_weights(part) / share)
        if share < 1:
            size = int(share * length(part) + rng.random())
            part = take(part, np.sort(rng.choice(length(part), size, replace=False)))
        held += [part] if length(part) else []
        if num_bytes(held) >= WINDOW_BYTES // 2:
            yield joined(held) if len(held) > 1 else part
            held = []
    if held:
        yield joined(held)


def _as_arrays(rows: Rows, weights: np.ndarray) -> Rows:
    return tf.nest.map_structure(np.asarray, rows | {"row_weights": weights})
