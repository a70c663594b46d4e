"""The calls behind the stored checkpoint folders. Changing one orphans its folders."""

import functools
import warnings

import keras
import numpy as np
import tensorflow as tf

import tfbayes as tb
from tests.runtime import jobs

# One direction has an sd of 10, and the others 1.
WIDE = (np.ones(66) / np.sqrt(66)).astype(np.float32)
ROWS = np.arange(-8, 8)[:, None] / 4


@functools.cache
def ridge():
    def log_prob(x):
        return -0.5 * (tf.reduce_sum(x**2) - 0.99 * tf.reduce_sum(x * WIDE) ** 2)

    return tb.Target(log_prob, np.zeros(66, np.float32))


@functools.cache
def walled():
    """A normal that ends 1.5 sds below its mode. Trajectories diverge at the wall."""
    return tb.Target(lambda x: tf.where(x > -1.5, -0.5 * x**2, -np.inf), 0.0)


@functools.cache
def network():
    layers = [keras.layers.Dense(2, "tanh", name="hidden"), keras.layers.Dense(1, name="last")]
    model = keras.Sequential([keras.Input((1,)), *layers], name="tiny")
    model.set_weights([np.array(each) for each in ([[1, 0.5]], [0, 0.25], [[1], [0.5]], [0.0])])
    y = 1.5 * ROWS[:, 0] / (1 + np.abs(ROWS[:, 0]) / 2) + np.tile([0.125, -0.125], 8)
    return tb.neural_network(model, ROWS, y, prior_scale=1, noise_scale=0.25)


# By folder: the method, the problem and the options.
CALLS = {
    "sample": ("sample", jobs.model, {"num_chains": 4, "target_ess": 1000}),
    "metropolis_hastings": (
        "metropolis_hastings",
        jobs.model,
        {"num_chains": 4, "num_warmup": 600, "num_draws": 1500, "thin": 2},
    ),
    "fit_vi": ("fit_vi", jobs.model, {}),
    "sample_by_rows": ("sample", jobs.model, {"split": "rows", "target_ess": 1000}),
    "sample_in_warm_up": ("sample", jobs.model, {"num_chains": 4, "target_ess": 1000}),
    "sample_low_rank": ("sample", ridge, {"num_chains": 2, "num_warmup": 80, "num_draws": 1500}),
    "sample_after_nuts": ("sample", walled, {"num_chains": 4, "num_warmup": 20, "num_draws": 60}),
    "sample_network": ("sample", network, {"num_warmup": 30, "num_draws": 200}),
    "metropolis_thinned": (
        "metropolis_hastings",
        jobs.model,
        {"num_chains": 4, "num_warmup": 200, "num_draws": 1500, "thin": 3},
    ),
    "fit_vi_far_start": ("fit_vi", jobs.model, {"init_scale": 1.0}),
    "fit_vi_network": ("fit_vi", network, {"num_steps": 2400, "batch_size": 8}),
}


def call(name, folder):
    method, problem, options = CALLS[name]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", tb.InferenceWarning)  # Tests read the verdict instead.
        return getattr(tb, method)(problem(), seed=1, progress=False, checkpoint=folder, **options)


def assert_right(name, result):
    problem = CALLS[name][1]
    if problem is walled:
        assert result.info["method"] == "nuts" and "divergences" in result.diagnostics.codes
        assert result.draws.shape == (4, 60) and result.draws.min() > -1.5
        return
    assert result.diagnostics.ok, result.diagnostics
    if problem is jobs.model:
        jobs.assert_exact(result)
    elif problem is ridge:
        assert result.draws.shape == (2, 1500, 66)
        assert abs(np.std(result.draws @ WIDE) - 10) < 1.5
    else:  # The noise has an sd of 0.25.
        line = 1.5 * ROWS[:, 0] / (1 + np.abs(ROWS[:, 0]) / 2)
        assert np.std(result.predict(ROWS).mean() - line) < 0.25


def assert_begins_with(result, positions):
    """`positions` are [draw, chain, dim], of a problem without constraints."""
    count, chains, dim = positions.shape
    found = result.to_dataframe().to_numpy().reshape(chains, -1, dim)
    np.testing.assert_array_equal(found[:, :count], positions.swapaxes(0, 1))
