"""The graph ops inside a user's own functions, data pipelines and layers."""

import math

import keras
import numpy as np
import pytest
import tensorflow as tf
import tensorflow_probability as tfp

import tfbayes as tb
from tests.problems import LOG_Z, MEAN, SMALLEST_K, VARIANCE, two_bumps
from tfbayes import ops

tfd, tfb = tfp.distributions, tfp.bijectors
COUNT = 20_000
TOLERANCE = 5 * math.sqrt(VARIANCE / (0.7 * COUNT))


def by_rejection(seed):
    result = ops.rejection_sample(
        two_bumps, tfd.Normal(0.0, 1.0), COUNT, log_k=math.log(SMALLEST_K), seed=seed
    )
    return tf.reduce_mean(result.draws)


def by_importance(seed):
    result = ops.importance_sample(two_bumps, tfd.Normal(0.0, 1.0), COUNT, seed=seed)
    return tf.reduce_sum(tf.nn.softmax(result.log_weights) * result.draws)


def by_metropolis(seed):
    kernel = ops.MetropolisHastings(two_bumps, step_size=2.2)
    draws = tfp.mcmc.sample_chain(
        1, tf.zeros(COUNT), kernel=kernel, num_burnin_steps=50, trace_fn=None, seed=seed
    )
    return tf.reduce_mean(draws)


def in_layer(op):
    class Sampler(keras.layers.Layer):
        def call(self, seeds):
            return tf.reshape(op(seeds[0]), [1])

    model = keras.Sequential([keras.Input([2], dtype="int32"), Sampler()])
    return lambda seed: model.predict(seed[None], verbose=0)[0]


PLACES = {
    "graph": lambda op: tf.function(op, autograph=False),
    "xla": lambda op: tf.function(op, jit_compile=True, autograph=False),
    "dataset": lambda op: lambda seed: next(iter(tf.data.Dataset.from_tensors(seed).map(op))),
    "layer": in_layer,
}


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("op", [by_rejection, by_importance, by_metropolis])
def test_op_finds_the_mean(op, place):
    assert float(PLACES[place](op)(tf.constant([0, 1]))) == pytest.approx(MEAN, abs=TOLERANCE)


@pytest.mark.parametrize("place", PLACES)
def test_vi_step_reaches_the_best_gaussian(place):
    loc, log_scale = keras.Variable(0.0), keras.Variable(-1.0)
    optimizer = keras.optimizers.Adam(0.02)
    optimizer.build([loc, log_scale])

    def fit(seed):
        def step(index):
            ops.vi_step(two_bumps, loc, log_scale, optimizer, num_draws=1024, seed=seed + index)
            return [index + 1]

        return tf.cast(tf.while_loop(lambda index: index < 300, step, [0])[0], tf.float32)

    PLACES[place](fit)(tf.constant([0, 1]))
    assert float(loc) == pytest.approx(0.516623, abs=0.06)
    assert math.exp(log_scale) == pytest.approx(0.876246, abs=0.06)


def test_importance_op_reports_evidence_and_ess():
    result = ops.importance_sample(two_bumps, tfd.Normal(0.0, 1.0), 100_000, seed=3)
    assert float(result.log_evidence) == pytest.approx(LOG_Z, abs=0.01)
    assert float(result.ess) / 100_000 == pytest.approx(0.704574, abs=0.01)


def test_rejection_op_gives_no_draws_under_a_broken_envelope():
    @tf.function(jit_compile=True)
    def draw(log_k):
        return ops.rejection_sample(two_bumps, tfd.Normal(0.0, 1.0), 500, log_k=log_k, seed=[0, 1])

    broken, starved = draw(tf.constant(0.0)), draw(tf.constant(9.0))
    assert not broken.ok
    assert np.isnan(broken.draws).all()
    assert float(broken.max_log_ratio) == pytest.approx(math.log(SMALLEST_K), abs=0.01)
    assert not starved.ok
    assert np.isfinite(starved.draws).sum() == starved.num_accepted < 500


def test_kernel_works_on_parts_under_a_transformation():
    def log_prob(rate, location):
        return tfd.Gamma(3.0, 1.0).log_prob(rate) + tfd.Normal(2.0, 1.0).log_prob(location)

    inner = ops.MetropolisHastings(log_prob, step_size=[0.8, 1.5])
    kernel = tfp.mcmc.TransformedTransitionKernel(inner, [tfb.Exp(), tfb.Identity()])
    rate, location = tf.function(tfp.mcmc.sample_chain, autograph=False)(
        1, [tf.ones(COUNT)] * 2, kernel=kernel, num_burnin_steps=100, trace_fn=None, seed=(0, 1)
    )
    assert np.mean(rate) == pytest.approx(3, abs=5 * math.sqrt(3 / COUNT))
    assert np.mean(location) == pytest.approx(2, abs=5 * math.sqrt(1 / COUNT))


def test_op_refuses_a_density_that_sums_over_the_batch():
    with pytest.raises(tb.ModelError, match="one value for each"):
        ops.importance_sample(tf.reduce_sum, tfd.Normal(0.0, 1.0), 10, seed=0)
