import keras
import numpy as np
import pytest
import scipy.stats
import tensorflow as tf

from tfbayes.ops.vi.families import Flow, FullRank, MeanField, Mixture
from tfbayes.ops.vi.optimizer import PureOptimizer

OPTIMIZERS = {
    "adam": lambda: keras.optimizers.Adam(0.1, clipnorm=1.0, weight_decay=0.01),
    "sgd": lambda: keras.optimizers.SGD(0.1, momentum=0.9),
    "rmsprop": lambda: keras.optimizers.RMSprop(
        keras.optimizers.schedules.ExponentialDecay(0.1, 2, 0.5)
    ),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_pure_optimizer_takes_the_steps_of_the_keras_one(name):
    real, variable = OPTIMIZERS[name](), keras.Variable(np.array([1.0, -2.0], np.float32))
    pure = PureOptimizer(real, 2, tf.float32)
    parameters, state = tf.constant(variable.numpy()), list(map(tf.constant, pure.initial_state()))
    for _ in range(5):
        parameters, state = tf.function(pure.apply)(state, 3 * parameters, parameters)
        real.apply([3 * variable.value], [variable])
    assert not np.allclose(parameters, [1, -2])
    np.testing.assert_allclose(parameters, variable.numpy(), rtol=1e-5)


@pytest.mark.parametrize("family", [MeanField(2), FullRank(2), Mixture(2), Flow(2)])
def test_a_family_draws_from_its_own_normalised_density(family):
    rng = np.random.default_rng(0)
    initial = family.initial(rng)
    parameters = tf.constant(initial + 0.1 * rng.normal(size=initial.shape))
    points, weights = family.draw(parameters, tf.constant(rng.normal(size=(100_000, 2))))
    # Under q, the mean of r / q is 1 for any density r, and the mean of x r / q is r's mean.
    narrow = scipy.stats.norm(0.2, 0.5).logpdf(points).sum(-1)
    ratios = weights.numpy() * np.exp(narrow - family.log_prob(parameters, points))
    assert ratios.sum() == pytest.approx(1, abs=0.03)
    np.testing.assert_allclose(ratios @ points.numpy(), 0.2, atol=0.02)
