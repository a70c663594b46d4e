"""Fitted densities over the flat, unconstrained vector."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import scipy.linalg
import tensorflow as tf
import tensorflow_probability as tfp

from tfbayes.annotations import Distribution, Stored
from tfbayes.ops.vi.families import Flow

tfb, tfd = tfp.bijectors, tfp.distributions


class Surrogate(ABC):
    """A fitted density. Each subclass is a dataclass of plain values, stored under its `kind`."""

    kind: ClassVar[str]
    # Whether it is the posterior of a linearised network, and not of the network itself.
    is_linearised: ClassVar[bool] = False
    KINDS: ClassVar[dict[str, type["Surrogate"]]] = {}

    def __init_subclass__(cls) -> None:
        Surrogate.KINDS[cls.kind] = cls

    @abstractmethod
    def sample(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Points of shape [count, dim]."""

    @abstractmethod
    def distribution(self, dtype: tf.DType) -> Distribution:
        """A TFP distribution with event shape [dim]."""

    def log_prob(self, points: np.ndarray) -> np.ndarray:
        return self.distribution(tf.float64).log_prob(points.astype(np.float64)).numpy()

    def moments(self) -> tuple[np.ndarray, np.ndarray] | None:
        """Each coordinate's mean and variance, if known exactly."""
        return None

    def content(self) -> Stored:
        return dict(vars(self))


@dataclass(frozen=True, eq=False)
class Gaussian(Surrogate):
    """A normal whose `scale` is its sds, [dim], or a lower Cholesky factor, [dim, dim]."""

    kind = "gaussian"
    loc: np.ndarray
    scale: np.ndarray

    @property
    def sd(self) -> np.ndarray:
        return self.scale if self.scale.ndim == 1 else np.linalg.norm(self.scale, axis=1)

    def stretch(self, noise: np.ndarray) -> np.ndarray:
        return noise * self.scale if self.scale.ndim == 1 else noise @ self.scale.T

    def whiten(self, points: np.ndarray) -> np.ndarray:
        if self.scale.ndim == 1:
            return (points - self.loc) / self.scale
        centred = (points - self.loc).T
        return scipy.linalg.solve_triangular(self.scale, centred, lower=True, check_finite=False).T

    def sample(self, count: int, rng: np.random.Generator) -> np.ndarray:
        return self.loc + self.stretch(rng.standard_normal((count, len(self.loc))))

    def log_prob(self, points: np.ndarray) -> np.ndarray:
        log_det = np.log(self.scale if self.scale.ndim == 1 else np.diag(self.scale)).sum()
        return -0.5 * (np.square(self.whiten(points)) + np.log(2 * np.pi)).sum(-1) - log_det

    def moments(self) -> tuple[np.ndarray, np.ndarray]:
        return self.loc, np.square(self.sd)

    def distribution(self, dtype: tf.DType) -> Distribution:
        kind = tfd.MultivariateNormalDiag if self.scale.ndim == 1 else tfd.MultivariateNormalTriL
        return kind(tf.constant(self.loc, dtype), tf.constant(self.scale, dtype))


@dataclass(frozen=True, eq=False)
class GaussianMixture(Surrogate):
    kind = "mixture"
    shares: np.ndarray
    locs: np.ndarray
    factors: np.ndarray

    def sample(self, count: int, rng: np.random.Generator) -> np.ndarray:
        sizes = rng.multinomial(count, self.shares)
        parts = zip(self.locs, self.factors, sizes, strict=True)
        return rng.permutation(np.concatenate([Gaussian(m, s).sample(n, rng) for m, s, n in parts]))

    def moments(self) -> tuple[np.ndarray, np.ndarray]:
        mean = self.shares @ self.locs
        return mean, self.shares @ (np.square(self.factors).sum(-1) + np.square(self.locs - mean))

    def distribution(self, dtype: tf.DType) -> Distribution:
        shares, locs, factors = (tf.constant(v, dtype) for v in self.content().values())
        components = tfd.MultivariateNormalTriL(locs, factors)
        return tfd.MixtureSameFamily(tfd.Categorical(probs=shares), components)


@dataclass(frozen=True, eq=False)
class FlowSurrogate(Surrogate):
    """Standard normal noise, through a flow, and then through `loc + factor @ z`."""

    kind = "flow"
    loc: np.ndarray
    factor: np.ndarray
    parameters: np.ndarray
    num_layers: int
    width: int

    @property
    def _flow(self) -> Flow:
        return Flow(len(self.loc), self.num_layers, self.width)

    def sample(self, count: int, rng: np.random.Generator) -> np.ndarray:
        noise = tf.constant(rng.standard_normal((count, len(self.loc))))
        bent = self._flow.forward(tf.constant(self.parameters, tf.float64), noise).numpy()
        return self.loc + bent @ self.factor.T

    def distribution(self, dtype: tf.DType) -> Distribution:
        flow, arrays = self._flow, (self.loc, self.factor, self.parameters)
        loc, factor, parameters = (tf.constant(value, dtype) for value in arrays)
        bend = tfb.Inline(
            forward_fn=lambda noise: flow.forward(parameters, noise),
            inverse_fn=lambda points: flow.inverse(parameters, points)[0],
            inverse_log_det_jacobian_fn=lambda points: flow.inverse(parameters, points)[1],
            forward_min_event_ndims=1,
        )
        chain = tfb.Chain([tfb.Shift(loc), tfb.ScaleMatvecTriL(factor), bend])
        return tfd.TransformedDistribution(tfd.MultivariateNormalDiag(tf.zeros_like(loc)), chain)


@dataclass(frozen=True, eq=False)
class FactorGaussian(Surrogate):
    """A few common factors, [dim, factor], and independent noise of sds `own`."""

    kind = "factors"
    loc: np.ndarray
    factors: np.ndarray
    own: np.ndarray

    def sample(self, count: int, rng: np.random.Generator) -> np.ndarray:
        common = rng.standard_normal((count, self.factors.shape[1])) @ self.factors.T
        return self.loc + common + self.own * rng.standard_normal((count, len(self.loc)))

    def moments(self) -> tuple[np.ndarray, np.ndarray]:
        return self.loc, np.square(self.own) + np.square(self.factors).sum(1)

    def distribution(self, dtype: tf.DType) -> Distribution:
        parts = (tf.constant(v, dtype) for v in (self.loc, np.square(self.own), self.factors))
        return tfd.MultivariateNormalDiagPlusLowRankCovariance(*parts)
