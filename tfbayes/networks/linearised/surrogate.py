"""A network's Laplace approximation: a Gaussian in blocks, which predicts by linearising."""

from dataclasses import dataclass

import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp

from tfbayes.annotations import Distribution, Nest
from tfbayes.ops.networks.gauss_newton import Block
from tfbayes.results.surrogates import Surrogate

tfd = tfp.distributions


@dataclass(frozen=True, eq=False)
class Linearised(Surrogate):
    """Independent blocks of weights, and then the family's own parameters, unconstrained.

    Attributes:
        joined: Whether one block holds all weights. Otherwise each tensor has its own.
        noise_sd: The sds of the family's parameters. Predictions fix those at their estimates.
        shortcut: If predictions differentiate only some `tensors`: their places, and the
            `inflation` of their covariance that stands for the rest.
        num_output_draws: A reduced number of output draws to average, or None for the default.
            Reduced draws use a triangular root of the covariance, and not the symmetric one.
    """

    kind = "linearised"
    is_linearised = True
    loc: np.ndarray
    blocks: list[Block]
    joined: bool
    noise_sd: np.ndarray
    shortcut: dict[str, Nest] | None = None
    num_output_draws: int | None = None

    @property
    def tensors(self) -> list[int] | None:
        return self.shortcut["tensors"] if self.shortcut else None

    @property
    def _all_blocks(self) -> list[Block]:
        return [*self.blocks, {"sd": self.noise_sd[None]}] if self.noise_sd.size else self.blocks

    def sample(self, count: int, rng: np.random.Generator) -> np.ndarray:
        steps = [draw_steps(block, count, rng).reshape(count, -1) for block in self._all_blocks]
        points = np.concatenate(steps, 1)
        points += self.loc
        return points

    def moments(self) -> tuple[np.ndarray, np.ndarray]:
        return self.loc, np.concatenate([_variances(block).ravel() for block in self._all_blocks])

    def distribution(self, dtype: tf.DType) -> Distribution:
        scale = tf.linalg.LinearOperatorBlockDiag([_root(b, dtype) for b in self._all_blocks])
        return tfd.MultivariateNormalLinearOperator(tf.constant(self.loc, dtype), scale)


def draw_steps(block: Block, count: int, rng: np.random.Generator) -> np.ndarray:
    """Draws of a block about zero, of shape [count, in, out]."""
    steps = rng.standard_normal((count, *block["sd"].shape), block["sd"].dtype)
    steps *= block["sd"]
    steps = block["left"] @ steps if "left" in block else steps
    return np.tensordot(steps, block["right"].T, 1) if "right" in block else steps


def _variances(block: Block) -> np.ndarray:
    """Each weight's variance, as [in, out]."""
    variances = np.square(block["sd"], dtype=np.float64)
    variances = np.square(block["left"]) @ variances if "left" in block else variances
    return variances @ np.square(block["right"]).T if "right" in block else variances


def _root(block: Block, dtype: tf.DType) -> tf.linalg.LinearOperator:
    linalg = tf.linalg
    stretch = linalg.LinearOperatorDiag(tf.cast(block["sd"].ravel(), dtype), is_non_singular=True)
    if len(block) == 1:
        return stretch
    bases = [
        linalg.LinearOperatorFullMatrix(tf.cast(block[side], dtype), is_non_singular=True)
        if side in block
        else linalg.LinearOperatorIdentity(size, dtype=dtype)
        for side, size in zip(("left", "right"), block["sd"].shape, strict=True)
    ]
    return linalg.LinearOperatorComposition([linalg.LinearOperatorKronecker(bases), stretch])
