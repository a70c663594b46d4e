"""The bijector onto a distribution's support, with a Jacobian that suits TFP's densities."""

import math
from typing import Any

import tensorflow as tf
import tensorflow_probability as tfp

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


def corrected(bijector: Any) -> Any:
    """`bijector`, with `Simplex` in place of each `SoftmaxCentered`."""
    if type(bijector) is tfb.SoftmaxCentered:
        return Simplex()
    if isinstance(bijector, tfb.Chain):
        parts = [corrected(part) for part in bijector.bijectors]
        if any(new is not old for new, old in zip(parts, bijector.bijectors, strict=True)):
            return tfb.Chain(parts)
    return bijector


def support(distribution: Any) -> Any:
    """None for a distribution that is discrete or does not state its support."""
    # These wrappers only repeat a part, whose own bijector broadcasts and is easier to store.
    while isinstance(distribution, tfd.Independent) or (
        isinstance(distribution, tfd.Sample) and distribution.batch_shape == ()
    ):
        distribution = distribution.distribution
    if isinstance(distribution, tfd.LKJ):
        return Correlation(distribution.input_output_cholesky)
    if isinstance(distribution, tfd.MixtureSameFamily):
        return _common_support([distribution.components_distribution])
    if isinstance(distribution, tfd.Mixture):
        return _common_support(distribution.components)
    try:
        return corrected(distribution.experimental_default_event_space_bijector())
    except NotImplementedError:
        return None


def _common_support(components: list[Any]) -> Any:
    """A mixture states no support, but has its components' if that is one fixed set."""
    first, *others = map(support, components)
    alike = first is not None and all(type(other) is type(first) for other in others)
    if not alike or isinstance(first, tfb.Chain):
        return None
    has_bounds = any(each.parameters.get("low") is not None for each in (first, *others))
    return None if has_bounds or not isinstance(first, _FIXED) else first


_FIXED = (tfb.Identity, tfb.Exp, tfb.Softplus, tfb.Sigmoid, Simplex)
