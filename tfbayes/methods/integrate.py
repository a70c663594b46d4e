"""`integrate` and `expectation`."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp

from tfbayes import options
from tfbayes.errors import ModelError
from tfbayes.inference.weighted.integrate import estimate_mean
from tfbayes.models.parameters.distributions import Named, as_named
from tfbayes.ops.batch import sum_trailing
from tfbayes.results.approximation import Approximation
from tfbayes.results.estimate import Estimate
from tfbayes.runtime.compiled.batching import PointFunction
from tfbayes.runtime.precision import without_tf32

tfd = tfp.distributions


@without_tf32
def integrate(
    fn: Callable[[Any], Any],
    proposal: Any = None,
    *,
    bounds: tuple[Any, Any] | None = None,
    num_draws: int = 2**17,
    quasi: bool = False,
    seed: Any = None,
    progress: bool | None = None,
    jit_compile: bool | None = None,
) -> Estimate:
    """The integral of `fn`, as the mean of `fn` over the proposal's density.

    Args:
        fn: Maps one point to a number, an array or a dict of them.
        proposal: A distribution whose support is the region. With `bounds`, it must cover them.
        bounds: `(low, high)`, numbers or arrays. Without a proposal, points are uniform in them.
        num_draws: The number of points.
        quasi: Use 32 randomly shifted copies of a Sobol sequence, each rounded up to a whole
            batch. A smooth `fn` then converges faster. The proposal needs quantiles.
    """
    options.require_eager()
    box = None if bounds is None else _box(bounds, finite=proposal is None)
    if proposal is None:
        if box is None:
            raise ModelError("integrate needs a region: give bounds=(low, high) or a proposal.")
        proposal, box = tfd.Uniform(*box), None
    named = _named(proposal)

    def weight(points: dict[str, tf.Tensor]) -> tf.Tensor:
        inverse = tf.exp(-tf.cast(PointFunction(named.log_prob)(points), tf.float64))
        if box is None:
            return inverse
        point = tf.cast(named.schema.pack(points), tf.float64)
        outside = sum_trailing(tf.cast((point < box[0]) | (point > box[1]), tf.int32))
        return tf.where(outside > 0, tf.zeros_like(inverse), inverse)

    if box is not None and not named.schema.lone:
        raise ModelError("bounds go with a proposal over one array, not over a dict.")
    settings = num_draws, quasi, seed, progress, jit_compile
    return estimate_mean("integrate", fn, named, weight, *settings)


@without_tf32
def expectation(
    fn: Callable[[Any], Any],
    distribution: Any,
    *,
    num_draws: int = 2**17,
    quasi: bool = False,
    seed: Any = None,
    progress: bool | None = None,
    jit_compile: bool | None = None,
) -> Estimate:
    """The mean of `fn` under a TFP distribution. The other arguments are those of `integrate`."""
    settings = num_draws, quasi, seed, progress, jit_compile
    return estimate_mean("expectation", fn, _named(distribution), None, *settings)


def _named(distribution: Any) -> Named:
    options.require_eager()
    fitted = isinstance(distribution, Approximation)
    return as_named(distribution.distribution if fitted else distribution, "distribution")


def _box(bounds: Any, finite: bool) -> tuple[np.ndarray, np.ndarray]:
    try:
        wide = any(getattr(bound, "dtype", None) in ("float64",) for bound in bounds)
        low, high = np.broadcast_arrays(*(np.asarray(bound, np.float64) for bound in bounds))
    except (TypeError, ValueError) as error:
        raise ModelError(f"bounds must be (low, high), with equal shapes: {error}") from error
    if not np.all(low < high):
        raise ModelError(f"bounds must have low below high, but they are {low} and {high}.")
    if finite and not np.isfinite(high - low).all():
        example = "such as a tfd.StudentT"
        raise ModelError(f"An infinite region needs a proposal, {example}, to cover it.")
    dtype = np.float32 if finite and not wide else np.float64
    return low.astype(dtype), high.astype(dtype)
