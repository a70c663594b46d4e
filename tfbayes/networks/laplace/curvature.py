"""A network's Gauss-Newton curvature, and the Gaussian that it makes with a prior."""

import math
import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import scipy.linalg
import tensorflow as tf

from tfbayes.annotations import Nest, Values
from tfbayes.errors import InferenceError
from tfbayes.networks.linearised.blocks import has_entry_blocks, in_blocks, scaled_in_basis
from tfbayes.networks.linearised.jacobian import Chunk, Linearisation
from tfbayes.networks.linearised.surrogate import Linearised
from tfbayes.ops.networks import gauss_newton
from tfbayes.ops.networks.gauss_newton import Block, Piece
from tfbayes.runtime.compiled.program import to_numpy
from tfbayes.runtime.replicas import Replicas

# A longer side of a weight matrix keeps its own basis: its eigenvectors would take minutes.
LONGEST_SIDE = 2048


class Solution(NamedTuple):
    """The Gaussian that a curvature and a prior make.

    Attributes:
        determined: For each tensor, the number of its weights that the data determine.
        log_det: The log determinant of the precision over the prior's.
    """

    blocks: list[Block]
    determined: np.ndarray
    log_det: float

    @classmethod
    def of(cls, fit: Linearised, scales: np.ndarray, sizes: list[int]) -> "Solution":
        """That of a fit under a prior of these sds."""
        each = np.repeat(scales, sizes)
        shares = 1 - fit.moments()[1][: len(each)] / each**2
        log_det = 2 * (np.log(each).sum() - fit.log_det())
        return cls(fit.blocks, np.add.reduceat(shares, np.cumsum([0, *sizes[:-1]])), log_det)


# Gives this worker's chunks for one pass over the rows: at least one, with "row_weights".
Pass = Callable[[], Iterable[Chunk]]


@dataclass(frozen=True, eq=False)
class Curvature:
    """The Gauss-Newton matrix of some rows.

    Attributes:
        sizes: The number of weights in each tensor.
        values: The whole matrix if there are no `bases`. Otherwise each tensor's diagonal,
            [in, out], in its basis.
    """

    sizes: list[int]
    values: list[np.ndarray]
    bases: list[Block] | None = None

    @classmethod
    def behind(cls, fit: Linearised, scales: np.ndarray, sizes: list[int]) -> "Curvature":
        """The curvature that gives this fit under a prior of these sds."""
        if not fit.joined:
            pairs = zip(fit.blocks, scales, strict=True)
            values = [np.maximum(k["sd"].astype(float) ** -2 - scale**-2, 0) for k, scale in pairs]
            bases = [{side: k[side] for side in k.keys() - {"sd"}} for k in fit.blocks]
            return cls(sizes, values, bases)
        inverse = scipy.linalg.lapack.dtrtri(fit.blocks[0]["right"].T.astype(float), lower=True)[0]
        precision = inverse @ inverse.T
        precision[np.diag_indices(sum(sizes))] -= np.repeat(scales, sizes) ** -2.0
        return cls(sizes, [precision])

    def solve(self, scales: np.ndarray, factor: float) -> Solution:
        """The Gaussian under each tensor's prior sd, with the curvature times `factor`."""
        if self.bases is None:
            return self._solve_whole(scales, factor)
        gains = [factor * s**2 * each for s, each in zip(scales, self.values, strict=True)]
        blocks = [
            {**basis, "sd": scale / np.sqrt(1 + gain)}
            for basis, scale, gain in zip(self.bases, scales, gains, strict=True)
        ]
        determined = np.array([np.sum(gain / (1 + gain)) for gain in gains])
        return Solution(blocks, determined, sum(np.log1p(gain).sum() for gain in gains))

    def _solve_whole(self, scales: np.ndarray, factor: float) -> Solution:
        # In units of the prior, where no eigenvalue is below 1.
        each = np.repeat(scales, self.sizes)
        precision = self.values[0] * (factor * each) * each[:, None]
        precision[np.diag_indices(len(each))] += 1
        upper = scipy.linalg.cholesky(precision.T, overwrite_a=True, check_finite=False)
        log_det = 2 * np.log(np.diag(upper)).sum()
        root = scipy.linalg.lapack.dtrtri(upper, overwrite_c=True)[0]
        shares = 1 - np.einsum("ij,ij->i", root, root)
        determined = np.add.reduceat(shares, np.cumsum([0, *self.sizes[:-1]]))
        root *= each[:, None]
        return Solution([{"sd": np.ones((1, len(each))), "right": root}], determined, log_det)

    def times(self, flat: np.ndarray) -> np.ndarray:
        if self.bases is None:
            return self.values[0] @ flat
        parts = in_blocks(flat, [each.shape for each in self.values])
        return np.concatenate([*map(scaled_in_basis, self.bases, self.values, parts)], None)

    def plus(self, around: Linearisation, own: Values, chunks: Pass) -> "Curvature":
        """With more rows added. Bases are kept, except those of the entries that they look up."""
        total = partial(_total, around, own, Replicas(), chunks)
        if self.bases is None:
            return replace(self, values=[self.values[0] + total("gram", _gram)[0]["whole"]])
        kept = [{} if "entries" in basis else basis for basis in self.bases]
        by_entry = tuple("entries" in basis for basis in self.bases)
        fns = [_entry_blocks if each else _diagonal for each in by_entry]
        added = total(f"added {by_entry} {[*map(sorted, kept)]}", fns, kept)
        pairs = [*map(_with_added, self.bases, self.values, added)]
        return replace(self, values=[k[1] for k in pairs], bases=[k[0] for k in pairs])


def _with_added(basis: Block, values: np.ndarray, added: Block) -> tuple[Block, np.ndarray]:
    if "entries" not in basis:
        return basis, values + added["diagonal"]
    vectors, values = basis["entries"].copy(), values.copy()
    used = np.flatnonzero(np.einsum("ioo->i", added["entries"]))
    before = (vectors[used] * values[used, None]) @ vectors[used].swapaxes(1, 2)
    values[used], vectors[used] = np.linalg.eigh(before + added["entries"][used])
    return {"entries": vectors}, np.maximum(values, 0)


def accumulate(around: Linearisation, kind: str, chunks: Pass, replicas: Replicas) -> Curvature:
    """Sum the curvature over the rows, in one pass or, for Kronecker factors, in two."""
    network = around.network
    total = partial(_total, around, network.auxiliaries(around.values), replicas, chunks)
    sizes = [math.prod(shape) for shape in network.weights.shapes.values()]
    if kind == "full":
        return Curvature(sizes, [total("gram", _gram)[0]["whole"]])
    bases: list[Block] = [{} for _ in sizes]
    if kind == "kronecker":
        traces = total("traces", _partial_traces)
        # One worker finds each basis, since two machines could choose different eigenvectors.
        vectors = replicas.map_over_workers(lambda k: np.linalg.eigh(k)[1], tf.nest.flatten(traces))
        bases = tf.nest.pack_sequence_as(traces, vectors)
    bases = tf.nest.map_structure(lambda basis: basis.astype(network.dtype.name), bases)
    diagonals = total(f"{kind} diagonals", _diagonal, bases)
    return Curvature(sizes, [each["diagonal"] for each in diagonals], bases)


def weighted_roots(around: Linearisation) -> Callable[..., tf.Tensor]:
    """Gives R, where RR' is each row's or site's weighted curvature in its outputs."""
    head, sites = around.network.head, around.sites
    of_a_site = replace(head, shape=head.shape[-1:])

    def roots(outputs: tf.Tensor, y: tf.Tensor, weights: tf.Tensor, own: Values) -> tf.Tensor:
        factors = tf.repeat(tf.sqrt(weights), sites)[:, None, None]
        if sites == 1:
            return head.curvature_root(outputs, y, own) * factors
        by_site, shape = [outputs.shape[0] * sites, -1], (outputs.shape[0], *head.shape)
        own = {k: tf.reshape(tf.broadcast_to(v, shape), by_site) for k, v in own.items()}
        y = tf.reshape(y, by_site[:1] if head.num_classes else by_site)
        return of_a_site.curvature_root(tf.reshape(outputs, by_site), y, own) * factors

    return roots


def weighted(pieces: list[Piece], roots: tf.Tensor, joined: bool) -> list[Piece]:
    if joined:  # Rounding would swamp the directions that only the prior holds.
        roots, pieces = tf.cast(roots, tf.float64), [(tf.cast(pieces[0][0], tf.float64),)]
    return [gauss_newton.weigh(piece, roots) for piece in pieces]


def root_inputs(around: Linearisation, chunk: Chunk) -> tuple[Nest, tf.Tensor]:
    """The `y` and the weights that `weighted_roots` takes."""
    return around.network.head.observed(chunk.rows), real_weights(chunk)


def real_weights(chunk: Chunk) -> tf.Tensor:
    """The weights of a chunk's rows, which are 0 for its padding."""
    is_real = np.arange(len(chunk.outputs)) < chunk.size
    return tf.cast(chunk.rows["row_weights"] * is_real, chunk.outputs.dtype)


def _total(
    around: Linearisation,
    own: Values,
    replicas: Replicas,
    chunks: Pass,
    name: str,
    fn: Callable | list[Callable],
    *bases: list[Block],
) -> list[Block]:
    """For each block, the sums over all rows of `fn(curvature-weighted Jacobian, any basis)`."""
    roots_of, bases = weighted_roots(around), tf.nest.map_structure(tf.constant, bases)
    fns = fn if isinstance(fn, list) else [fn] * len(around.shapes)

    def of_chunk(mean: Nest, pieces: list, y: Nest, weights: Nest, own: Nest, *rest: Nest) -> Nest:
        roots = roots_of(mean, y, weights, own)
        return list(map(operator.call, fns, weighted(pieces, roots, around.joined), *rest))

    program = around.program(name, of_chunk)

    def of_rows(chunk: Chunk) -> Nest:
        return to_numpy(program(*chunk[:2], *root_inputs(around, chunk), own, *bases))

    def own_total() -> list[Block]:
        totals: list[Block] = [{} for _ in around.shapes]
        for sums in replicas.on_devices(of_rows, chunks()):
            for total, each, shape in zip(totals, sums, around.shapes, strict=True):
                _add(total, each, shape[0])
        return totals

    totals = replicas.sum(replicas.everywhere(own_total))
    require_finite(totals)
    return totals


def require_finite(sums: Nest) -> None:
    if not all(np.isfinite(each).all() for each in tf.nest.flatten(sums)):
        raise InferenceError(
            "The curvature is not finite: the network's outputs or their gradients overflow on the "
            "training rows. Scale x, or train the network again."
        )


def _add(total: Block, sums: Block, num_entries: int) -> None:
    """Add a chunk's sums in place. Those with "ids" are for only those entries of an embedding."""
    ids = sums.pop("ids", None)
    for name, part in sums.items():
        if name not in total:
            total[name] = np.zeros(part.shape if ids is None else (num_entries, *part.shape[1:]))
        total[name][... if ids is None else ids] += part


def _gram(piece: Piece) -> Block:
    return {"whole": gauss_newton.partial_trace(piece, "right")}


def _partial_traces(piece: Piece) -> Block:
    sizes = {"left": piece[0].shape[-2 if len(piece) == 1 else -1], "right": piece[-1].shape[-1]}
    if len(piece) == 3:  # An embedding's entries are taken to be independent.
        if has_entry_blocks(piece[0].shape[0], sizes["right"]):
            return _entry_blocks(piece)
        del sizes["left"]
    sides = [side for side, size in sizes.items() if 1 < size <= LONGEST_SIDE]
    return {side: gauss_newton.partial_trace(piece, side) for side in sides}


def _entry_blocks(piece: Piece, _: Block | None = None) -> Block:
    ids, piece = gauss_newton.used_entries(piece)
    return {"ids": ids, "entries": gauss_newton.entry_blocks(piece)}


def _diagonal(piece: Piece, basis: Block) -> Block:
    if len(piece := gauss_newton.rotate(piece, basis)) != 3:
        return {"diagonal": gauss_newton.diagonal(piece)}
    ids, piece = gauss_newton.used_entries(piece)
    return {"ids": ids, "diagonal": gauss_newton.diagonal(piece)}
