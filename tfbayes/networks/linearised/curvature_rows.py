"""Which rows the curvature is summed over: all of them, or a sample that is scaled up."""

from collections.abc import Iterable, Iterator

import numpy as np
import tensorflow as tf

from tfbayes.data.rows import limits
from tfbayes.data.rows.nests import (
    Batch,
    batch_of,
    joined,
    length,
    num_bytes,
    row_weights,
    take,
)
from tfbayes.data.rows.rows import Rows
from tfbayes.diagnostics import statistics
from tfbayes.networks.network import BayesianNetwork
from tfbayes.runtime.compiled.rehearsal import INDEXING_OPS
from tfbayes.runtime.replicas import Replicas

_AFFORDABLE_NUMBERS, _ENOUGH_ROWS = 2**28, 1024
# A column with fewer values other than 0 in the sample would have its weights badly judged.
_LEAST_NONZERO = 10


def usual_count(network: BayesianNetwork) -> int:
    weights, total = network.weights, network.rows.count
    backward_passes = 0 if len(weights.last) == len(weights.places) else network.head.width
    count = max(_AFFORDABLE_NUMBERS // (weights.row_cost * (1 + backward_passes)), _ENOUGH_ROWS)
    # A weight that only a few rows use, such as an embedding's, needs every one of them.
    is_sparse = backward_passes and weights.anatomy.ops & INDEXING_OPS
    return total if total <= 2 * count or is_sparse or _has_rare_column(network, count) else count


def _has_rare_column(network: BayesianNetwork, count: int) -> bool:
    for part in tf.nest.flatten(network.data["x"]):
        if part.shape.rank == 2 and part.dtype.is_floating:
            shares = np.count_nonzero(np.asarray(part), 0) / part.shape[0]
            if np.any((shares > 0) & (shares * count < _LEAST_NONZERO)):
                return True
    return False


def weighted_parts(network: BayesianNetwork, count: int, replicas: Replicas) -> Iterator[Batch]:
    """This worker's share of about `count` rows, with "row_weights" that make them stand for all.

    It is never empty: a worker without rows gets one that has no weight.
    """
    share, at_hand = min(count / network.rows.count, 1.0), batch_of(network.data)
    if network.rows.source and count > length(at_hand) // 2:
        parts = _thinned(network.rows.parts(replicas), share)
    else:  # Chosen from rows that all workers have, so that their number makes no difference.
        chosen = (
            _from_sample(network, count)
            if network.rows.source
            else next(_thinned([at_hand], share))
        )
        parts = Rows(chosen).parts(replicas)
    yield next(parts, _as_arrays(take(at_hand, slice(1)), np.zeros(1)))
    yield from parts


def _from_sample(network: BayesianNetwork, count: int) -> Batch:
    weights = row_weights(sample := batch_of(network.data))
    each = weights.sum() * float(network.data["weight"]) / count
    return _as_arrays(take(sample, statistics.resample(weights, count)), np.full(count, each))


def _thinned(parts: Iterable[Batch], share: float) -> Iterator[Batch]:
    held: list[Batch] = []
    rng = np.random.default_rng(0)
    for part in parts:
        part = _as_arrays(part, row_weights(part) / share)
        if share < 1:
            size = int(share * length(part) + rng.random())
            part = take(part, np.sort(rng.choice(length(part), size, replace=False)))
        held += [part] if length(part) else []
        if num_bytes(held) >= limits.WINDOW_BYTES // 2:
            yield joined(held) if len(held) > 1 else part
            held = []
    if held:
        yield joined(held)


def _as_arrays(rows: Batch, weights: np.ndarray) -> Batch:
    return tf.nest.map_structure(np.asarray, rows | {"row_weights": weights})
