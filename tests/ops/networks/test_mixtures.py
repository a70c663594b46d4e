"""Quantiles of a mixture of normals, as a served Keras model computes them."""

import numpy as np
import pytest
import scipy.stats
import tensorflow as tf

from tfbayes.ops.networks.mixtures import normal_quantile


@pytest.mark.parametrize("dtype, tolerance", [(np.float32, 2e-6), (np.float64, 1e-12)])
@pytest.mark.parametrize("num_draws", [1, 40])
def test_quantiles_are_exact_in_any_units_under_xla(dtype, tolerance, num_draws):
    rng, units = np.random.default_rng(0), np.logspace(-12, 12, 25)
    means = (rng.normal(size=(num_draws, 25)) * 2 * units).astype(dtype)
    sds = (rng.uniform(0.5, 2, means.shape) * units).astype(dtype)
    levels = (0.001, 0.5, 0.975)
    quantiles = tf.function(
        lambda means, sds: [normal_quantile(means, sds, level) for level in levels],
        [tf.TensorSpec([num_draws, None], dtype)] * 2,
        jit_compile=True,
    )
    for level, found in zip(levels, quantiles(means, sds), strict=True):
        mass = scipy.stats.norm.cdf(found.numpy().astype(float), means, sds).mean(0)
        np.testing.assert_allclose(mass, level, atol=tolerance)
