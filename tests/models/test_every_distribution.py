"""Every continuous distribution of TFP is a correct prior and likelihood, or is refused by name.

The samplers are tested by themselves, so it is enough that the flat density which they are given is
that of the distribution's own draws. Stein's identities test that, with no need for its constant.
"""

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_probability as tfp

import tfbayes as tb
from tests.models.tfp_catalogue import ARGUMENTS, OTHERS, VARIANTS, example, exported
from tfbayes.models.parameters.supports import Covariance
from tfbayes.models.target import as_problem

tfd = tfp.distributions

pytestmark = pytest.mark.slow

NAMES = [*ARGUMENTS, *VARIANTS]
REFUSED = {"Blockwise", "Masked", "PowerSpherical", "SphericalUniform", "VonMisesFisher"}
REFUSED |= {"Autoregressive", "BatchConcat", "BetaQuotient"}
NUM_DRAWS = 10_000


def stein_score(distribution):
    """The largest z-score of E[f' + f dlogp] = 0, for bounded f that vanish at the median."""
    problem = as_problem(distribution)
    draws = tf.identity(distribution.sample(NUM_DRAWS, seed=(1, 2)))
    flat = problem.layout.unconstrain({"x": draws}).numpy()
    assert np.isfinite(flat).all(1).mean() > 0.999
    flat = flat[np.isfinite(flat).all(1)]
    with tf.GradientTape() as tape:  # All at once, where the density takes one point at a time.
        tape.watch(points := tf.constant(flat))
        terms = distribution.log_prob(tf.identity(problem.layout.constrain(points)["x"]))
        total = tf.reduce_sum(terms) + tf.reduce_sum(problem.layout.log_det(points))
    slope = tape.gradient(total, points, unconnected_gradients="zero").numpy()
    own = problem.density().values_and_gradients(points[:1], ())[1]
    np.testing.assert_allclose(own, slope[:1], 1e-3, 1e-3, equal_nan=False)
    # Some densities are singular at zero, where the identity needs f to vanish.
    scale = np.median(np.abs(flat), 0)
    t = np.tanh(flat / scale)
    terms = [(1 - t**2) / scale * k * t ** (k - 1) + t**k * slope for k in (1, 2, 3)]
    return max(np.abs(each.mean(0) / each.std(0)).max() for each in terms) * len(flat) ** 0.5


def test_the_catalogue_is_whole():
    assert exported() - OTHERS == exported() & set(ARGUMENTS)


@pytest.mark.parametrize("name", NAMES)
def test_as_a_prior(name):
    if name in REFUSED:
        with pytest.raises(tb.ModelError, match=name):
            as_problem(example(name))
    else:
        assert stein_score(example(name)) < 5


def test_a_wrong_jacobian_is_caught(monkeypatch):
    right = Covariance._forward_log_det_jacobian
    monkeypatch.setattr(Covariance, "_forward_log_det_jacobian", lambda b, x: 0.8 * right(b, x))
    assert stein_score(tfd.WishartTriL(6.0, tf.eye(2))) > 10


def log_likelihoods(distribution, y):
    model = tb.Model(tfd.Normal(0.0, 1.0), lambda p, x: distribution, None, y)
    problem = as_problem(model)
    return problem.observed.likelihood.log_prob({"x": 0.0}, problem.data).numpy()


@pytest.mark.parametrize("name", NAMES)
def test_as_a_likelihood(name):
    distribution = example(name)
    if name == "Autoregressive":
        with pytest.raises(tb.ModelError, match=name):
            log_likelihoods(distribution, np.zeros((7, 2)))
        return
    draws = distribution.sample(2000, seed=(1, 2)).numpy()
    y = draws[:7]
    expected = [float(tf.reduce_sum(distribution.log_prob(row))) for row in y]
    np.testing.assert_allclose(log_likelihoods(distribution, y), expected, 1e-4, 1e-4)
    if name in ("VonMises", "Masked") or distribution.event_shape.rank > 1:
        return
    # Where no draw falls, the density may not stay as high as it is among them.
    low, high = np.quantile(draws, [0.1, 0.9], axis=0)
    for far in (draws.min(0) - 3 * (high - low), draws.max(0) + 3 * (high - low)):
        try:
            found = log_likelihoods(distribution, np.stack([far] * 7))
        except tb.ModelError as error:
            assert "must be" in str(error)
        else:
            assert not np.any(found > np.quantile(distribution.log_prob(draws), 0.02))
