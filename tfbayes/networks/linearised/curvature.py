"""A network's Gauss-Newton curvature, summed over all rows or over a sample that is scaled up."""

import math
import operator
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import scipy.linalg
import tensorflow as tf

from tfbayes import options
from tfbayes.annotations import Nest
from tfbayes.data.rows import limits, nests
from tfbayes.data.rows.nests import Batch, as_arrays, batch_of, joined, length, row_weights, take
from tfbayes.data.rows.rows import Rows
from tfbayes.diagnostics import statistics
from tfbayes.errors import InferenceError
from tfbayes.networks.linearised.jacobian import Chunk, Linearisation
from tfbayes.networks.network import BayesianNetwork
from tfbayes.ops.networks import gauss_newton
from tfbayes.ops.networks.gauss_newton import Block, Piece
from tfbayes.runtime.compiled.program import to_numpy
from tfbayes.runtime.compiled.rehearsal import INDEXING_OPS
from tfbayes.runtime.memory import require_memory
from tfbayes.runtime.replicas import Replicas

_MOST_FOR_FULL = 1500
_MOST_PRODUCTS_FOR_CLASSES = 2**34
# A longer side of a weight matrix keeps its own basis: its eigenvectors would take minutes.
_LONGEST_SIDE = 2048
_AFFORDABLE_NUMBERS, _ENOUGH_ROWS = 2**28, 1024
# A column with fewer values other than 0 in the sample would have its weights badly judged.
_LEAST_NONZERO = 10


class Solution(NamedTuple):
    """The Gaussian that a curvature and a prior make.

    Attributes:
        determined: For each tensor, the number of its weights that the data determine.
        log_det: The log determinant of the precision over the prior's.
    """

    blocks: list[Block]
    determined: np.ndarray
    log_det: float


# Maps each tensor's prior sd, and a factor on the curvature, to the Gaussian.
Solver = Callable[[np.ndarray, float], Solution]
# Gives this worker's chunks for one pass over the rows: at least one, with "row_weights".
Pass = Callable[[], Iterable[Chunk]]


def choose(curvature: str, network: BayesianNetwork, num_rows: int) -> str:
    kind = options.choice("curvature", curvature, ("auto", "full", "kronecker", "diagonal"))
    size = network.facts["num_weights"]
    if kind == "full":
        require_memory(
            5 * 8.0 * size**2,
            f"Full curvature for {size:,} weights is a matrix of {size:,} x {size:,} "
            f"({8 * size**2 / 1e9:,.1f} GB), and working with it",
            'Use curvature="kronecker" or "diagonal", or weights="last_layer".',
            on_device=True,
        )
    products = num_rows * (network.head.num_classes or 0) * size**2
    is_affordable = size <= _MOST_FOR_FULL and products <= _MOST_PRODUCTS_FOR_CLASSES
    return ("full" if is_affordable else "kronecker") if kind == "auto" else kind


def accumulate(around: Linearisation, kind: str, chunks: Pass, replicas: Replicas) -> Solver:
    """Sum the curvature over the rows, in one pass or, for Kronecker factors, in two."""
    total = partial(_total, around, replicas, chunks)
    shapes = [gauss_newton.matrix_shape(s) for s in around.network.weights.shapes.values()]
    if kind == "full":
        return _full_solver(total("gram", _gram)[0], [math.prod(s) for s in shapes])
    bases: list[Block] = [{} for _ in shapes]
    if kind == "kronecker":
        traces = total("traces", _partial_traces)
        # One worker finds each basis, since two machines could choose different eigenvectors.
        vectors = replicas.map_over_workers(lambda k: np.linalg.eigh(k)[1], tf.nest.flatten(traces))
        bases = tf.nest.pack_sequence_as(traces, vectors)
    dtype = around.network.dtype.as_numpy_dtype
    bases = tf.nest.map_structure(lambda basis: basis.astype(dtype), bases)
    diagonals = total(f"{kind} diagonals", _diagonal, tf.nest.map_structure(tf.constant, bases))

    def solve(scales: np.ndarray, factor: float) -> Solution:
        gains = [factor * s**2 * diagonal for s, diagonal in zip(scales, diagonals, strict=True)]
        blocks = [
            {**basis, "sd": scale / np.sqrt(1 + gain)}
            for basis, scale, gain in zip(bases, scales, gains, strict=True)
        ]
        determined = np.array([np.sum(gain / (1 + gain)) for gain in gains])
        return Solution(blocks, determined, sum(np.log1p(gain).sum() for gain in gains))

    return solve


def _full_solver(curvature: np.ndarray, sizes: list[int]) -> Solver:
    def solve(scales: np.ndarray, factor: float) -> Solution:
        # In units of the prior, where no eigenvalue is below 1.
        each = np.repeat(scales, sizes)
        precision = curvature * (factor * each) * each[:, None]
        precision[np.diag_indices(len(each))] += 1
        upper = scipy.linalg.cholesky(precision.T, overwrite_a=True, check_finite=False)
        log_det = 2 * np.log(np.diag(upper)).sum()
        root = scipy.linalg.lapack.dtrtri(upper, overwrite_c=True)[0]
        shares = 1 - np.einsum("ij,ij->i", root, root)
        determined = np.add.reduceat(shares, np.cumsum([0, *sizes[:-1]]))
        root *= each[:, None]
        return Solution([{"sd": np.ones((1, len(each))), "right": root}], determined, log_det)

    return solve


def _total(
    around: Linearisation, replicas: Replicas, chunks: Pass, name: str, fn: Callable, *bases: Nest
) -> Nest:
    """For each block, the sum over all rows of `fn(curvature-weighted Jacobian, any basis)`."""
    network = around.network
    head, own = network.head, network.auxiliaries(around.values)

    def of_chunk(mean: Nest, pieces: list, y: Nest, weights: Nest, own: Nest, *rest: Nest) -> Nest:
        roots = head.curvature_root(mean, y, own) * tf.sqrt(weights)[:, None, None]
        return list(map(fn, [gauss_newton.weigh(piece, roots) for piece in pieces], *rest))

    program = around.program(name, of_chunk)

    def of_rows(chunk: Chunk) -> Nest:
        outputs, pieces, rows, count = chunk
        is_real = np.arange(around.rows) < count
        weights = tf.cast(rows["row_weights"] * is_real, network.dtype)
        return to_numpy(program(outputs, pieces, head.observed(rows), weights, own, *bases))

    def own_total() -> Nest:
        sums = replicas.on_devices(of_rows, chunks())
        total = tf.nest.map_structure(lambda part: part.astype(np.float64), next(sums))
        for each in sums:
            tf.nest.map_structure(operator.iadd, total, each)
        return total

    totals = replicas.sum(replicas.everywhere(own_total))
    if not all(np.isfinite(total).all() for total in tf.nest.flatten(totals)):
        raise InferenceError(
            "The curvature is not finite: the network's outputs or their gradients overflow on the "
            "training rows. Scale x, or train the network again."
        )
    return totals


def _gram(piece: Piece) -> tf.Tensor:
    # In float64, or rounding would swamp the directions that only the prior holds.
    return gauss_newton.partial_trace((tf.cast(piece[0], tf.float64),), "right")


def _partial_traces(piece: Piece) -> Block:
    sizes = {"left": piece[0].shape[-2 if len(piece) == 1 else -1], "right": piece[-1].shape[-1]}
    if len(piece) == 3:  # An embedding's entries are taken to be independent.
        del sizes["left"]
    sides = [side for side, size in sizes.items() if 1 < size <= _LONGEST_SIDE]
    return {side: gauss_newton.partial_trace(piece, side) for side in sides}


def _diagonal(piece: Piece, basis: Block) -> tf.Tensor:
    return gauss_newton.diagonal(gauss_newton.rotate(piece, basis))


def usual_count(network: BayesianNetwork) -> int:
    weights, total = network.weights, network.rows.count
    backward_passes = 0 if len(weights.last) == len(weights.places) else network.head.width
    count = max(_AFFORDABLE_NUMBERS // (weights.row_cost * (1 + backward_passes)), _ENOUGH_ROWS)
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
