"""Algebra on the blocks of a Gaussian over the weights, on the host and as TensorFlow operators."""

import math
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from tfbayes.annotations import Nest
from tfbayes.ops.networks.gauss_newton import Block

_WIDEST_ENTRY, _MOST_IN_ENTRY_BLOCKS = 64, 2**25


def has_entry_blocks(length: int, units: int) -> bool:
    """Whether each entry of an embedding gets its own covariance. Otherwise they share a basis."""
    return 1 < units <= _WIDEST_ENTRY and length * units**2 <= _MOST_IN_ENTRY_BLOCKS


def in_blocks(flat: np.ndarray, shapes: Sequence[tuple[int, ...]]) -> list[np.ndarray]:
    """The leading values along the last axis, as arrays of these shapes."""
    parts = zip(np.split(flat, np.cumsum([*map(math.prod, shapes)]), -1), shapes, strict=False)
    return [part.reshape(*flat.shape[:-1], *shape) for part, shape in parts]


def from_basis(block: Block, values: np.ndarray) -> np.ndarray:
    """Weights, [..., in, out], from their coordinates in the block's basis."""
    if "directions" in block:
        return block["scales"] * _shrunk(block, values)
    if "entries" in block:
        return np.einsum("iop,...ip->...io", block["entries"], values, optimize=values.ndim > 2)
    values = block["left"] @ values if "left" in block else values
    return np.tensordot(values, block["right"].T, 1) if "right" in block else values


def _shrunk(block: Block, values: np.ndarray) -> np.ndarray:
    along = np.tensordot(values, block["directions"], 1) * (1 - block["kept"])
    return values - np.tensordot(along, block["directions"].T, 1)


def transposed(block: Block) -> Block:
    """The transposes of the block's bases, which undo them if they are orthogonal."""
    return {side: basis.swapaxes(-1, -2) for side, basis in block.items() if side != "sd"}


def scaled_in_basis(block: Block, factors: np.ndarray, values: np.ndarray) -> np.ndarray:
    """B diag(factors) B' times `values`, where B is the block's basis."""
    if "directions" in block:
        return from_basis(block, factors * _shrunk(block, block["scales"] * values))
    return from_basis(block, factors * from_basis(transposed(block), values))


def draw_steps(block: Block, count: int, rng: np.random.Generator) -> np.ndarray:
    """Draws of a block about zero, of shape [count, in, out]."""
    steps = rng.standard_normal((count, *block["sd"].shape), block["sd"].dtype)
    steps *= block["sd"]
    return from_basis(block, steps)


def variances(block: Block) -> np.ndarray:
    """Each weight's variance, as [in, out]."""
    if "directions" in block:
        lost = np.square(block["directions"], dtype=float) @ (1 - block["kept"].astype(float) ** 2)
        return np.square(block["scales"], dtype=float) * np.maximum(1 - lost, 1e-12)
    squares = {side: np.square(basis) for side, basis in block.items()}
    return from_basis(squares, np.square(block["sd"], dtype=np.float64))


def root_operator(block: Block, dtype: tf.DType) -> tf.linalg.LinearOperator:
    """A square root of the block's covariance."""
    linalg = tf.linalg
    stretch = linalg.LinearOperatorDiag(tf.cast(block["sd"].ravel(), dtype), is_non_singular=True)
    if len(block) == 1:
        return stretch
    if "directions" in block:
        scales, directions, kept = (
            tf.cast(block[k], dtype) for k in ("scales", "directions", "kept")
        )
        turn = _Shrinking(directions, kept)
        stretch = linalg.LinearOperatorDiag(scales[0], is_non_singular=True)
        return linalg.LinearOperatorComposition([stretch, turn])
    if "entries" in block:
        turn = _EntryBases(tf.cast(block["entries"], dtype))
        return linalg.LinearOperatorComposition([turn, stretch])
    bases = [
        linalg.LinearOperatorFullMatrix(tf.cast(block[side], dtype), is_non_singular=True)
        if side in block
        else linalg.LinearOperatorIdentity(size, dtype=dtype)
        for side, size in zip(("left", "right"), block["sd"].shape, strict=True)
    ]
    return linalg.LinearOperatorComposition([linalg.LinearOperatorKronecker(bases), stretch])


class _Square(tf.linalg.LinearOperator):
    """An invertible matrix that is held as the tensors `parts`, and applied by `_times`."""

    def __init__(self, size: int, **parts: tf.Tensor) -> None:
        self._size, dtype = size, next(iter(parts.values())).dtype
        super().__init__(dtype, is_non_singular=True, is_square=True, parameters=parts)

    def _times(self, x: tf.Tensor, adjoint: bool, inverse: bool) -> tf.Tensor:
        raise NotImplementedError

    def _shape(self) -> tf.TensorShape:
        return tf.TensorShape([self._size] * 2)

    def _shape_tensor(self) -> tf.Tensor:
        return tf.constant([self._size] * 2)

    def _matmul(self, x: Nest, adjoint: bool = False, adjoint_arg: bool = False) -> tf.Tensor:
        return self._times(tf.linalg.adjoint(x) if adjoint_arg else x, adjoint, False)

    def _solve(self, rhs: Nest, adjoint: bool = False, adjoint_arg: bool = False) -> tf.Tensor:
        return self._times(tf.linalg.adjoint(rhs) if adjoint_arg else rhs, adjoint, True)


class _EntryBases(_Square):
    """A block-diagonal matrix of many orthogonal blocks of one size."""

    def __init__(self, bases: tf.Tensor) -> None:
        self._bases = bases
        super().__init__(bases.shape[:2].num_elements(), bases=bases)

    def _times(self, x: tf.Tensor, adjoint: bool, inverse: bool) -> tf.Tensor:
        shape = tf.shape(x)
        by_entry = tf.reshape(x, tf.concat([shape[:-2], self._bases.shape[:2], shape[-1:]], 0))
        return tf.reshape(tf.matmul(self._bases, by_entry, adjoint_a=adjoint != inverse), shape)

    def _log_abs_determinant(self) -> tf.Tensor:
        return tf.zeros((), self.dtype)


class _Shrinking(_Square):
    """The identity, but for the factors `kept` along some orthonormal `directions`."""

    def __init__(self, directions: tf.Tensor, kept: tf.Tensor) -> None:
        self._directions, self._kept = directions, kept
        super().__init__(directions.shape[0], directions=directions, kept=kept)

    def _times(self, x: tf.Tensor, adjoint: bool, inverse: bool) -> tf.Tensor:
        along = tf.matmul(self._directions, x, transpose_a=True)
        change = (1 / self._kept if inverse else self._kept) - 1
        return x + tf.matmul(self._directions, change[:, None] * along)

    def _log_abs_determinant(self) -> tf.Tensor:
        return tf.reduce_sum(tf.math.log(self._kept))
