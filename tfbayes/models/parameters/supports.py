"""The bijector onto a distribution's support, with a Jacobian that suits TFP's densities."""

import math

import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp

from tfbayes.annotations import Bijector, Distribution, Nest
from tfbayes.ops.circle import wrap

tfb, tfd = tfp.bijectors, tfp.distributions


class Simplex(tfb.SoftmaxCentered):  # type: ignore[name-defined]
    """TFP's Jacobian measures a simplex's surface, but its densities measure all entries but one.

    The constant between the two would otherwise end up in the log evidence.
    """

    def _forward_log_det_jacobian(self, x: tf.Tensor) -> tf.Tensor:
        return super()._forward_log_det_jacobian(x) - 0.5 * math.log(x.shape[-1] + 1)

    def _inverse_log_det_jacobian(self, y: tf.Tensor) -> tf.Tensor:
        return super()._inverse_log_det_jacobian(y) + 0.5 * math.log(y.shape[-1])


class Correlation(tfb.CorrelationCholesky):  # type: ignore[name-defined]
    """Onto a correlation matrix, or its Cholesky factor, measuring the matrix's lower entries.

    TFP's own chain for `LKJ` measures the fixed diagonal too, which adds 1/2 to the concentration.
    """

    def __init__(self, as_factor: bool = False) -> None:
        super().__init__()
        self._as_factor, self._parameters = as_factor, {"as_factor": as_factor}

    def _forward(self, x: tf.Tensor) -> tf.Tensor:
        factor = super()._forward(x)
        if self._as_factor:
            return factor
        return tf.clip_by_value(tf.matmul(factor, factor, transpose_b=True), -1, 1)

    def _inverse(self, y: tf.Tensor) -> tf.Tensor:
        return super()._inverse(y if self._as_factor else tf.linalg.cholesky(y))

    def _forward_log_det_jacobian(self, x: tf.Tensor) -> tf.Tensor:
        log_diagonal = tf.math.log(tf.linalg.diag_part(super()._forward(x)))
        size = log_diagonal.shape[-1]
        # Row i gives the power i + 2 when scaled to unit length, and size - 1 - i in the product.
        return tf.reduce_sum(log_diagonal, -1) * (size + 1)

    def _inverse_log_det_jacobian(self, y: tf.Tensor) -> tf.Tensor:
        return -self._forward_log_det_jacobian(self._inverse(y))


class Covariance(tfb.FillTriangular):  # type: ignore[name-defined]
    """Onto a positive definite matrix, or its Cholesky factor, measuring the lower entries.

    TFP's own chain for a Wishart applies softplus twice, so the factor's diagonal exceeds log 2.
    """

    def __init__(self, as_factor: bool = False) -> None:
        super().__init__()
        self._as_factor, self._parameters = as_factor, {"as_factor": as_factor}
        self._is_constant_jacobian = False

    def _forward(self, x: tf.Tensor) -> tf.Tensor:
        raw = super()._forward(x)
        factor = tf.linalg.set_diag(raw, tf.exp(tf.linalg.diag_part(raw)))
        return factor if self._as_factor else tf.matmul(factor, factor, transpose_b=True)

    def _inverse(self, y: tf.Tensor) -> tf.Tensor:
        factor = y if self._as_factor else tf.linalg.cholesky(y)
        log_diagonal = tf.math.log(tf.linalg.diag_part(factor))
        return super()._inverse(tf.linalg.set_diag(factor, log_diagonal))

    def _forward_log_det_jacobian(self, x: tf.Tensor) -> tf.Tensor:
        log_diagonal = tf.linalg.diag_part(super()._forward(x))
        size = log_diagonal.shape[-1]
        # Row i, counted from 0, gives the power size - i in the product, and 1 more through exp.
        powers = tf.range(size + 1, 1, -1, dtype=x.dtype)
        return size * math.log(2) + tf.reduce_sum(powers * log_diagonal, -1)

    def _inverse_log_det_jacobian(self, y: tf.Tensor) -> tf.Tensor:
        return -self._forward_log_det_jacobian(self._inverse(y))


class Angle(tfb.Bijector):  # type: ignore[name-defined]
    """Onto the circle [low, low + 2 pi), with its two ends meeting opposite `centre`."""

    def __init__(self, low: float, centre: Nest) -> None:
        parameters = {"low": low, "centre": centre}
        super().__init__(forward_min_event_ndims=0, parameters=parameters, name="angle")
        self._low, self._centre = low, np.asarray(centre)

    def _forward(self, x: tf.Tensor) -> tf.Tensor:
        return wrap(math.pi * tf.tanh(x / 2) + self._centre, self._low)

    def _inverse(self, y: tf.Tensor) -> tf.Tensor:
        x = 2 * tf.atanh(wrap(y - self._centre, -math.pi) / math.pi)
        inside = (y >= self._low) & (y <= self._low + 2 * math.pi)
        return tf.where(inside, x, tf.constant(math.nan, y.dtype))

    def _forward_log_det_jacobian(self, x: tf.Tensor) -> tf.Tensor:
        return math.log(2 * math.pi) - tf.nn.softplus(x) - tf.nn.softplus(-x)


def corrected(bijector: Bijector) -> Bijector:
    """`bijector`, with `Simplex` in place of each `SoftmaxCentered`."""
    if type(bijector) is tfb.SoftmaxCentered:
        return Simplex()
    if isinstance(bijector, tfb.Chain):
        parts = [corrected(part) for part in bijector.bijectors]
        if any(new is not old for new, old in zip(parts, bijector.bijectors, strict=True)):
            return tfb.Chain(parts)
    return bijector


def support(distribution: Distribution) -> Bijector | None:
    """The bijector onto the support. None if that is discrete or unstated, or for a `fault`."""
    # These wrappers only repeat a part, whose own bijector broadcasts and is easier to store.
    while isinstance(distribution, tfd.Independent) or (
        isinstance(distribution, tfd.Sample) and distribution.batch_shape == ()
    ):
        distribution = distribution.distribution
    if fault(distribution):
        return None
    if isinstance(distribution, tfd.LKJ):
        return Correlation(distribution.input_output_cholesky)
    if isinstance(distribution, tfd.WishartLinearOperator):
        return Covariance(distribution.input_output_cholesky)
    if isinstance(distribution, tfd.GeneralizedPareto):
        # TFP's also evaluates its bounded branch, whose gradient is NaN far out.
        shape = tf.get_static_value(distribution.concentration)
        if shape is not None and np.all(shape >= 0):
            return tfb.Chain([tfb.Shift(distribution.loc), tfb.Softplus()])
    if isinstance(distribution, tfd.MixtureSameFamily):
        return _common_support([distribution.components_distribution])
    if isinstance(distribution, tfd.Mixture):
        return _common_support(distribution.components)
    if _is_or_wraps(distribution, _MATRICES):  # TFP's bijector would be built on the faulty one.
        inner = support(distribution.distribution)
        if isinstance(distribution, tfd.TransformedDistribution):
            return inner and tfb.Chain([distribution.bijector, inner])
        return inner if isinstance(distribution, _REPEATERS) else None
    try:
        return corrected(distribution.experimental_default_event_space_bijector())
    except NotImplementedError:
        return None


def fault(distribution: Distribution) -> str | None:
    """Why a continuous distribution cannot be a prior, and what to write in its place."""
    return next((why for kinds, why in _REFUSED.items() if _is_or_wraps(distribution, kinds)), None)


def _is_or_wraps(distribution: Distribution, kinds: Nest) -> bool:
    while isinstance(distribution, tfd.Distribution) and not isinstance(distribution, kinds):
        distribution = getattr(distribution, "distribution", None)
    return isinstance(distribution, kinds)


def _common_support(components: list[Distribution]) -> Bijector | None:
    """A mixture states no support, but has its components' if that is one fixed set."""
    bijectors: list[Bijector] = [support(each) for each in components]
    if len(set(map(type, bijectors))) > 1 or not isinstance(bijectors[0], _FIXED):
        return None
    has_bounds = any(each.parameters.get("low") is not None for each in bijectors)
    return None if has_bounds else bijectors[0]


_FIXED = (tfb.Identity, tfb.Exp, tfb.Softplus, tfb.Sigmoid, Simplex)
_MATRICES = (tfd.LKJ, tfd.WishartLinearOperator)
_REPEATERS = (tfd.BatchBroadcast, tfd.BatchReshape, tfd.Independent, tfd.Sample)
_REFUSED: dict[Nest, str] = {
    (tfd.VonMisesFisher, tfd.PowerSpherical, tfd.SphericalUniform): (
        "lives on a sphere, and TFP's bijector for it reaches only one orthant. For a direction in "
        "the plane, use a VonMises angle. Otherwise give a vector a Normal prior, and divide it by "
        "its length"
    ),
    tfd.Blockwise: "joins parts that have supports of their own. Give its parts in a dict instead",
    tfd.Masked: "has no density where it is masked. Leave the masked entries out",
}
