"""A family's short log density, and its slopes, are those of its distribution."""

import numpy as np
import pytest
import tensorflow as tf

from tfbayes.likelihoods.families import FAMILIES


@pytest.mark.parametrize("name", [name for name, each in FAMILIES.items() if each.log_density])
def test_values_and_slopes(name):
    family, rng = FAMILIES[name], np.random.default_rng(0)
    eta = tf.constant(np.linspace(-30, 8, 200))
    own = {key: tf.constant(np.exp(rng.uniform(-5, 10, 200))) for key in family.parameters}
    own |= {k: v / (1 + v) for k, v in own.items() if family.parameters[k].link == "logit"}
    given = {"trials": tf.constant(rng.integers(0, 500, 200), tf.float64)} if family.needs else {}
    y = family.distribution(rng.normal(1, 2, 200), **own, **given).sample(seed=(0, 1))
    with tf.GradientTape(persistent=True) as tape:
        tape.watch((eta, own))
        expected = family.distribution(eta, **own, **given).log_prob(y)
        found = family.log_density(y, eta, **own, **given)
    np.testing.assert_allclose(found, expected, 1e-7, 1e-8)
    slopes = (tf.nest.flatten(tape.gradient(each, (eta, own))) for each in (found, expected))
    np.testing.assert_allclose(*slopes, 1e-6, 1e-8)
