"""The rows that a network's curvature is summed over: all, or a sample that is scaled up."""

from collections.abc import Iterable, Iterator

import numpy as np
import tensorflow as tf

from tfbayes.data.rows import limits, nests
from tfbayes.data.rows.nests import Batch, as_arrays, batch_of, joined, length, row_weights, take
from tfbayes.data.rows.rows import Rows
from tfbayes.diagnostics import statistics
from tfbayes.networks.network import BayesianNetwork
from tfbayes.runtime.compiled.rehearsal import INDEXING_OPS
from tfbayes.runtime.replicas import Replicas

_AFFORDABLE_NUMBERS, _ENOUGH_ROWS = 2**28, 1024
# Fewer rows are enough if each has many pixels or steps.
_MANY_SITES, _ENOUGH_IMAGES = 256, 256
# A column with fewer values other than 0 in the sample would have its weights badly judged.
_LEAST_NONZERO = 10


def usual_count(network: BayesianNetwork) -> int:
    weights, total = network.weights, network.rows.count
    backward_passes = 0 if len(weights.last) == len(weights.places) else network.head.width
    is_image = network.head.width >= _MANY_SITES * network.head.shape[-1]
    enough = _ENOUGH_IMAGES if is_image else _ENOUGH_ROWS
    count = max(_AFFORDABLE_NUMBERS // (weights.row_cost * (1 + backward_passes)), enough)
    # A weight that only a few rows use, such as an embedding's, needs every one of them.
    is_sparse = weights.tables or (backward_passes and weights.anatomy.ops & INDEXING_OPS)
    return total if total <= 2 * count or is_sparse or _has_rare_column(network, count) else count


def _has_rare_column(network: BayesianNetwork, count: int) -> bool:
    for part in tf.nest.flatten(network.data["x"]):
        if part.shape.rank == 2 and part.dtype.is_floating:
            shares = np.count_nonzero(np.asarray(part), 0) / part.shape[0]
            if np.any((shares > 0) & (shares * count < _LEAST_NONZERO)):
                return True
    return False


def weighted_parts(network: BayesianNetwork, count: int, replicas: Replicas) -> Iterator[Batch]:
    """This worker's share of about `count` rows, with "row_weights" that scale them up to all.

    A worker without rows gets one row of zero weight, so that the result is never empty.
    """
    share, at_hand = min(count / network.rows.count, 1.0), batch_of(network.data)
    if network.rows.source and count > length(at_hand) // 2:
        parts = _thinned(network.rows.parts(replicas), share)
    elif network.rows.source:  # Resample rows that all workers hold, so their number is immaterial.
        weights = row_weights(at_hand)
        each = np.full(count, weights.sum() * float(network.data["weight"]) / count)
        chosen = take(at_hand, statistics.resample(weights, count))
        parts = Rows(_weighted(chosen, each)).parts(replicas)
    else:
        parts = Rows(next(_thinned([at_hand], share))).parts(replicas)
    yield next(parts, _weighted(take(at_hand, slice(1)), np.zeros(1)))
    yield from parts


def all_weighted(rows: Rows) -> Iterator[Batch]:
    """One pass over all the rows, each with its weight."""
    return _thinned(rows.parts(), 1.0)


def _thinned(parts: Iterable[Batch], share: float) -> Iterator[Batch]:
    held: list[Batch] = []
    rng = np.random.default_rng(0)
    for part in parts:
        part = _weighted(part, row_weights(part) / share)
        if share < 1:
            size = int(share * length(part) + rng.random())
            part = take(part, np.sort(rng.choice(length(part), size, replace=False)))
        held += [part] if length(part) else []
        if nests.num_bytes(held) >= limits.WINDOW_BYTES // 2:
            yield joined(held) if len(held) > 1 else part
            held = []
    if held:
        yield joined(held)


def _weighted(rows: Batch, weights: np.ndarray) -> Batch:
    return as_arrays(rows | {"row_weights": weights})
