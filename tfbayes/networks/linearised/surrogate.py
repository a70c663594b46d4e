"""A network's Laplace approximation: a Gaussian in blocks, which predicts by linearising."""

from dataclasses import dataclass

import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp

from tfbayes.annotations import Distribution, Nest, Stored
from tfbayes.networks.linearised.blocks import draw_steps, root_operator, variances
from tfbayes.ops.networks.gauss_newton import Block
from tfbayes.results.surrogates import Surrogate

tfd = tfp.distributions


@dataclass(frozen=True, eq=False)
class Linearised(Surrogate):
    """Independent blocks of weights, and then the family's own parameters, unconstrained.

    Attributes:
        joined: Whether one block holds all weights. Otherwise each tensor has its own.
        noise_sd: The sds of the family's parameters. Predictions fix all but cutpoints.
        shortcut: If predictions differentiate only some `tensors`: their places, and the
            `inflation` of their covariance that stands for the rest.
        num_output_draws: A reduced number of output draws to average, or None for the default.
            Reduced draws use a triangular root of the covariance, and not the symmetric one.
        centre: The flat point about which the network is linear, if that is not `loc`.
        errors: After an update under Gaussian noise, the sums from which the next one learns it.
    """

    kind = "linearised"
    is_linearised = True
    loc: np.ndarray
    blocks: list[Block]
    joined: bool
    noise_sd: np.ndarray
    shortcut: dict[str, Nest] | None = None
    num_output_draws: int | None = None
    centre: np.ndarray | None = None
    errors: dict[str, Nest] | None = None

    def content(self) -> Stored:
        """The last two fields make earlier releases refuse a fit that they would misread."""
        is_plain = all(block.keys() <= {"sd", "left", "right"} for block in self.blocks)
        omitted = ("centre", "errors") if is_plain else ()
        return {k: v for k, v in vars(self).items() if v is not None or k not in omitted}

    def drawn(self, rng: np.random.Generator, with_own: bool) -> "Linearised":
        """All the mass at one draw of the weights: that of a prediction with this generator."""
        step = np.concatenate([draw_steps(block, 1, rng).ravel() for block in self.blocks])
        loc = self.loc + np.r_[step, self.own_steps(1, rng)[0] * with_own]
        centre = self.loc if self.centre is None else self.centre
        return Linearised(loc, [], False, self.noise_sd, centre=centre)

    def own_steps(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Draws of the family's parameters, less their estimates. They come in mirrored pairs."""
        half = self.noise_sd * rng.standard_normal((-(-count // 2), self.noise_sd.size))
        return np.stack([half, -half], 1).reshape(2 * len(half), self.noise_sd.size)[:count]

    @property
    def tensors(self) -> list[int] | None:
        return self.shortcut["tensors"] if self.shortcut else None

    @property
    def curvature(self) -> str:
        has_bases = any(len(block) > 1 for block in self.blocks)
        return "full" if self.joined else "kronecker" if has_bases else "diagonal"

    @property
    def is_low_rank(self) -> bool:
        return any("directions" in block for block in self.blocks)

    def log_det(self) -> float:
        """The log determinant of the root of the weights' covariance."""
        factors = [k[key] for k in self.blocks for key in ("sd", "scales", "kept") if key in k]
        if self.joined and not self.is_low_rank:  # Its basis is triangular, and not orthogonal.
            factors.append(np.diag(self.blocks[0]["right"]))
        return sum(np.log(each, dtype=float).sum() for each in factors)

    @property
    def all_blocks(self) -> list[Block]:
        return [*self.blocks, {"sd": self.noise_sd[None]}] if self.noise_sd.size else self.blocks

    def sample(self, count: int, rng: np.random.Generator) -> np.ndarray:
        steps = [draw_steps(block, count, rng).reshape(count, -1) for block in self.all_blocks]
        points = np.concatenate(steps, 1)
        points += self.loc
        return points

    def moments(self) -> tuple[np.ndarray, np.ndarray]:
        return self.loc, np.concatenate([variances(block).ravel() for block in self.all_blocks])

    def distribution(self, dtype: tf.DType) -> Distribution:
        blocks = self.all_blocks
        scale = tf.linalg.LinearOperatorBlockDiag([root_operator(k, dtype) for k in blocks])
        normal = tfd.MultivariateNormalLinearOperator(tf.constant(self.loc, dtype), scale)
        normal.linearised = self  # So that, as a network's prior, it keeps its blocks and centre.
        return normal
