"""The full curvature of far fewer rows than weights, held as the rows' own Jacobians."""

import math
from dataclasses import dataclass, replace

import numpy as np
import tensorflow as tf

from tfbayes.annotations import Nest, Values
from tfbayes.networks.laplace.curvature import (
    LONGEST_SIDE,
    Curvature,
    Pass,
    Solution,
    require_finite,
    root_inputs,
    weighted,
    weighted_roots,
)
from tfbayes.networks.linearised.jacobian import Linearisation
from tfbayes.networks.linearised.surrogate import Linearised
from tfbayes.ops.networks.gauss_newton import Block, matrix_shape
from tfbayes.runtime.replicas import Replicas

# A direction whose curvature is this small beside the prior's, or the largest, is left out.
_LEAST_GAIN, _LEAST_SHARE = 1e-6, 1e-13


@dataclass(frozen=True, eq=False)
class LowRank(Curvature):
    """The matrix is Z'Z, and `values` holds Z, which is [row × output, weight]."""

    @classmethod
    def of(cls, around: Linearisation, own: Values, chunks: Pass, replicas: Replicas) -> "LowRank":
        roots_of, size = weighted_roots(around), around.network.weights.size

        def of_chunk(outputs: Nest, pieces: list, y: Nest, weights: Nest, own: Nest) -> tf.Tensor:
            return weighted(pieces, roots_of(outputs, y, weights, own), True)[0][0]

        def own_rows() -> np.ndarray:
            found = [
                program(*chunk[:2], *root_inputs(around, chunk), own)[: chunk.size * sites]
                for chunk in chunks()
            ]
            return np.concatenate(found).reshape(-1, size)

        program, sites = around.program("weighted", of_chunk), around.sites
        require_finite(rows := np.concatenate(replicas.all_gather(own_rows)))
        return cls([math.prod(shape) for shape in around.network.weights.shapes.values()], [rows])

    @classmethod
    def behind(cls, fit: Linearised, scales: np.ndarray, sizes: list[int]) -> "LowRank":
        """The curvature that gives this fit under the prior that it holds."""
        block = fit.blocks[0]
        gains = np.maximum(block["kept"].astype(float) ** -2 - 1, 0)
        return cls(sizes, [np.sqrt(gains)[:, None] * block["directions"].T / block["scales"]])

    def solve(self, scales: np.ndarray, factor: float) -> Solution:
        each = np.repeat(scales, self.sizes)
        rows = self.values[0] * (math.sqrt(factor) * each)
        gains, vectors = np.linalg.eigh(rows @ rows.T)
        counts = gains > max(_LEAST_GAIN, _LEAST_SHARE * gains.max(initial=0))
        gains, vectors = gains[counts], vectors[:, counts]
        directions = rows.T @ (vectors / np.sqrt(gains))
        shares = np.einsum("ij,ij,j->i", directions, directions, gains / (1 + gains))
        determined = np.add.reduceat(shares, np.cumsum([0, *self.sizes[:-1]]))
        block = {"sd": np.ones((1, len(each))), "scales": each[None]}
        block |= {"directions": directions, "kept": (1 + gains) ** -0.5}
        return Solution([block], determined, np.log1p(gains).sum())

    def times(self, flat: np.ndarray) -> np.ndarray:
        return (self.values[0] @ flat) @ self.values[0]

    def plus(self, around: Linearisation, own: Values, chunks: Pass) -> "LowRank":
        added = self.of(around, own, chunks, Replicas())
        return replace(self, values=[np.concatenate([self.values[0], added.values[0]])])

    def in_kronecker_form(self, shapes: list[tuple[int, ...]]) -> Curvature:
        """What `accumulate` would keep of it, for tensors of these shapes."""
        bases: list[Block] = []
        diagonals = []
        parts = np.split(self.values[0], np.cumsum(self.sizes)[:-1], 1)
        for part, shape in zip(parts, map(matrix_shape, shapes), strict=True):
            part, basis = part.reshape(len(part), *shape), {}
            for side, axis in (("left", 1), ("right", 2)):
                if 1 < part.shape[axis] <= LONGEST_SIDE:
                    basis[side] = np.linalg.eigh(np.tensordot(part, part, ((0, 3 - axis),) * 2))[1]
                    part = np.moveaxis(np.tensordot(part, basis[side], (axis, 0)), 2, axis)
            bases.append(basis)
            diagonals.append(np.square(part).sum(0))
        return Curvature(self.sizes, diagonals, bases)
