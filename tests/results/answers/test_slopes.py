"""Slopes where one step cannot serve all rows: on skewed columns, and at jumps."""

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
import tensorflow_probability as tfp

import tfbayes as tb
from tests.results import handmade

tfd = tfp.distributions
SKEWED = np.exp(np.random.default_rng(0).normal(0, 3, 60))
YEARS = np.arange(1990.0, 2020)
DRAWS = np.random.default_rng(1).normal([3, 0.7], 0.05, (1, 40, 2))


def slope(curve, x, dtype):
    prior = tfd.Normal(np.zeros(2, dtype), 9)
    model = tb.Model(
        prior,
        lambda b, x: tfd.Normal(b[0] + b[1] * curve(x["x"]), 1),
        pd.DataFrame({"x": x}),
        0 * x,
    )
    return handmade.posterior(model, DRAWS.astype(dtype)).slope("x").draws[0] / DRAWS[0, :, 1]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    "curve, x, exact",
    [
        (tf.math.log, SKEWED, np.mean(1 / SKEWED)),
        (lambda x: x / 1000, SKEWED, 1e-3),
        (lambda x: x + 50 * tf.cast(x >= 2005, x.dtype), YEARS, 1),
        (lambda x: tf.square(x - 2000), YEARS, 9),
    ],
    ids=["log", "line", "jump", "parabola"],
)
def test_the_average_slope_is_exact(curve, x, exact, dtype):
    np.testing.assert_allclose(slope(curve, x, dtype), exact, rtol=0.02)


@pytest.mark.parametrize("curve", [tf.sqrt, tf.floor])
def test_a_slope_that_does_not_exist_is_refused(curve):
    with pytest.raises(tb.ModelError, match="no slope at.*Use contrast"):
        slope(curve, np.arange(30.0) % 5, np.float64)
