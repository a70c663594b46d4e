"""A network's Gauss-Newton curvature, summed over batches of rows."""

import math
import operator
from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

import numpy as np
import scipy.linalg
import tensorflow as tf

from tfbayes import options
from tfbayes.annotations import Nest
from tfbayes.errors import InferenceError
from tfbayes.networks.linearised.jacobian import Chunk, Linearisation
from tfbayes.networks.network import BayesianNetwork
from tfbayes.ops.networks import gauss_newton
from tfbayes.ops.networks.gauss_newton import Block
from tfbayes.runtime.compiled.program import to_numpy
from tfbayes.runtime.memory import require_memory
from tfbayes.runtime.replicas import Replicas

_MOST_FOR_FULL = 1500
_MOST_PRODUCTS_FOR_CLASSES = 2**34
# A longer side of a weight matrix keeps its own basis: its eigenvectors would take minutes.
_LONGEST_SIDE = 2048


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


def num_passes(kind: str) -> int:
    return 2 if kind == "kronecker" else 1


def accumulate(
    linearisation: Linearisation,
    kind: str,
    chunks: Callable[[], Iterable[Chunk]],
    replicas: Replicas,
) -> Solver:
    """`chunks` gives this worker's for each pass, at least one, and its rows have "row_weights"."""
    total = partial(_total, linearisation, replicas)
    shapes = [gauss_newton.matrix_shape(s) for s in linearisation.network.weights.shapes.values()]
    if kind == "full":
        return _full_solver(total(_gram, chunks()), [math.prod(s) for s in shapes])
    bases: list[Block] = [{} for _ in shapes]
    if kind == "kronecker":
        traces = total(_partial_traces, chunks())
        # Each is found once, since two machines could choose different eigenvectors.
        bases = tf.nest.pack_sequence_as(
            traces, replicas.map_over_workers(_eigenvectors, tf.nest.flatten(traces))
        )
    bases = tf.nest.map_structure(
        lambda b: b.astype(linearisation.network.dtype.as_numpy_dtype), bases
    )
    name = f"{kind} diagonals"
    diagonals = total(_diagonals, chunks(), tf.nest.map_structure(tf.constant, bases), name=name)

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
    linearisation: Linearisation,
    replicas: Replicas,
    fn: Callable[..., Nest],
    chunks: Iterable[Chunk],
    *shared: Nest,
    name: str = "",
) -> Nest:
    """The sum over all rows of `fn`, given the Jacobians weighed by the likelihood's curvature."""
    network = linearisation.network
    head, own = network.head, network.auxiliaries(linearisation.values)

    def of_chunk(
        outputs: Nest, pieces: list, y: Nest, weights: Nest, own: Nest, *rest: Nest
    ) -> Nest:
        roots = head.curvature_root(outputs, y, own) * tf.sqrt(weights)[:, None, None]
        return fn([gauss_newton.weigh(piece, roots) for piece in pieces], *rest)

    program = linearisation.program(name or fn.__name__, of_chunk)

    def of_rows(chunk: Chunk) -> Nest:
        outputs, pieces, rows, count = chunk
        weights = tf.cast(
            rows["row_weights"] * (np.arange(linearisation.rows) < count), network.dtype
        )
        return to_numpy(program(outputs, pieces, rows["y"], weights, own, *shared))

    def own_total() -> Nest:
        sums = replicas.on_devices(of_rows, chunks)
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


def _gram(pieces: list) -> tf.Tensor:
    # In float64, or rounding would swamp the directions that only the prior holds.
    return gauss_newton.partial_trace((tf.cast(pieces[0][0], tf.float64),), "right")


def _partial_traces(pieces: list) -> list[Block]:
    def of_piece(piece: tuple) -> Block:
        sizes = {
            "left": piece[0].shape[-2 if len(piece) == 1 else -1],
            "right": piece[-1].shape[-1],
        }
        sides = [side for side, size in sizes.items() if 1 < size <= _LONGEST_SIDE]
        return {side: gauss_newton.partial_trace(piece, side) for side in sides}

    return [of_piece(piece) for piece in pieces]


def _diagonals(pieces: list, bases: list[Block]) -> list[tf.Tensor]:
    pairs = zip(pieces, bases, strict=True)
    return [gauss_newton.diagonal(gauss_newton.rotate(piece, basis)) for piece, basis in pairs]


def _eigenvectors(matrix: np.ndarray) -> np.ndarray:
    return np.linalg.eigh(matrix)[1]
