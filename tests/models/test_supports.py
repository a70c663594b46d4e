"""Supports that TFP's own bijectors or densities get wrong, and finding a start inside them."""

import numpy as np
import pytest
import scipy.integrate
import scipy.stats
import tensorflow as tf
import tensorflow_probability as tfp

import tfbayes as tb
from tests.problems import assert_moments
from tfbayes.models.parameters import supports

tfb, tfd = tfp.bijectors, tfp.distributions


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.slow
def test_a_small_precision_matrix_is_within_a_wisharts_reach(dtype):
    y = 3 * np.random.default_rng(0).normal(size=(200, 2))

    def likelihood(p, x):
        return tfd.MultivariateNormalTriL(scale_tril=tf.linalg.cholesky(tf.linalg.inv(p["w"])))

    prior = {"w": tfd.WishartTriL(dtype(3), np.eye(2, dtype=dtype))}
    result = tb.importance_sample(tb.Model(prior, likelihood, None, y), seed=0, jit_compile=False)
    scale = np.linalg.inv(np.eye(2) + y.T @ y)
    variance = 203 * (scale**2 + np.outer(scale.diagonal(), scale.diagonal()))
    assert_moments(result, 203 * scale, variance, "w")


@pytest.mark.parametrize(
    "distribution",
    [
        tfd.VonMisesFisher([1.0, 0.0, 0.0], 3.0),
        tfd.Sample(tfd.SphericalUniform(3), 2),
        tfd.Blockwise([tfd.Normal(0.0, 1.0), tfd.Gamma(2.0, 1.0)]),
    ],
)
def test_what_cannot_be_sampled_is_refused_by_name(distribution):
    with pytest.raises(tb.ModelError, match="VonMisesFisher|SphericalUniform|Blockwise"):
        tb.sample(distribution)


def test_a_bijector_that_loses_the_priors_own_draws_is_refused():
    class Lopsided(tfd.Normal):
        def _default_event_space_bijector(self):
            return tfb.Exp()

    with pytest.raises(tb.ModelError, match="Lopsided.*cannot reach"):
        tb.sample(Lopsided(0.0, 1.0))


def test_a_faulty_bijector_of_tfps_would_be_caught_unaided(monkeypatch):
    monkeypatch.setattr(supports, "_REFUSED", {})
    with pytest.raises(tb.ModelError, match="PowerSpherical.*cannot reach"):
        tb.sample(tfd.PowerSpherical([1.0, 0.0, 0.0], 3.0))


def test_a_threshold_stays_below_every_observation():
    y = scipy.stats.genpareto(0.2, 5).rvs(80, random_state=np.random.default_rng(0))
    model = tb.Model(
        tfd.Uniform(3.0, 7.0), lambda t, x: tfd.GeneralizedPareto(t, 1.0, 0.2), None, y
    )
    grid = np.linspace(y.min() - 0.5, y.min(), 5001)
    weights = scipy.special.softmax(scipy.stats.genpareto.logpdf(y[:, None], 0.2, grid).sum(0))
    mean = weights @ grid
    result = tb.metropolis_hastings(model, seed=0)
    assert result.draws.max() <= y.min() + 1e-6
    assert_moments(result, mean, weights @ (grid - mean) ** 2, kurtosis=9)


@pytest.fixture(scope="module")
def headings():
    y = np.random.default_rng(0).vonmises(0, 4, 40)
    y = np.angle(np.exp(1j * (y - np.angle(np.exp(1j * y).sum()) + 3.12)))
    return tb.Model(tfd.Uniform(-np.pi, np.pi), lambda mu, x: tfd.VonMises(mu, 4.0), None, y)


@pytest.mark.parametrize("method", [tb.sample, pytest.param(tb.smc_sample, marks=pytest.mark.slow)])
def test_an_angle_crosses_its_seam(headings, method):
    result = method(headings, seed=0)
    assert 0.3 < np.mean(result.draws < 0) < 0.5
    assert result.mean() == pytest.approx(3.12, abs=0.01)
    assert result.variance() < 0.01
    assert result.predict(None).mean()[0] == pytest.approx(3.12, abs=0.01)


def test_a_range_of_a_full_turn_is_no_angle_unless_the_density_is_periodic():
    model = tb.Model(tfd.Uniform(-np.pi, np.pi), lambda m, x: tfd.Normal(m, 1.0), None, [3.0] * 4)
    result = tb.importance_sample(model, seed=0, jit_compile=False)
    exact = scipy.stats.truncnorm(-12.3, (np.pi - 3) / 0.5, 3, 0.5)
    assert_moments(result, exact.mean(), exact.var(), kurtosis=4)


@pytest.mark.parametrize(
    "prior",
    [tfd.Horseshoe(1.0), tfd.DoublesidedMaxwell(0.0, 1.0), tfd.GeneralizedNormal(0.0, 1.0, 0.7)],
)
def test_a_prior_that_is_singular_at_zero_starts_by_itself(prior):
    model = tb.Model(prior, lambda m, x: tfd.Normal(m, 1.0), None, [3.0] * 100)
    assert tb.fit_laplace(model, jit_compile=False, seed=0).mean() == pytest.approx(3, abs=0.03)


def test_a_spike_in_a_mixture_points_to_inflated():
    def likelihood(p, x):
        parts = [tfd.Deterministic(0.0), tfd.LogNormal(p, 1.0)]
        return tfd.Mixture(tfd.Categorical(probs=[0.3, 0.7]), parts)

    with pytest.raises(tb.ModelError, match="tfd.Inflated"):
        tb.sample(tb.Model(tfd.Normal(0.0, 1.0), likelihood, None, [0.0, 1.0]), jit_compile=False)


def test_init_may_name_some_parameters_and_so_picks_a_mode():
    def model(init):
        prior = {"root": tfd.Normal(0.0, 3.0), "other": tfd.Normal(1.0, 1.0)}
        return tb.Model(prior, lambda p, x: tfd.Normal(p["root"] ** 2, 0.1), None, [4.0], init=init)

    for sign in (1, -1):
        with pytest.warns(tb.InferenceWarning, match="misses one with about 50%"):
            mode = tb.fit_laplace(model({"root": sign}), jit_compile=False, seed=0).info["mode"]
        assert mode == pytest.approx({"root": 2 * sign, "other": 1}, abs=0.01)
    with pytest.raises(tb.ModelError, match="init names 'rot'"):
        model({"rot": 1})


def test_a_model_without_a_start_is_told_what_a_model_can_do():
    model = tb.Model(tfd.Uniform(0.0, 1.0), lambda top, x: tfd.Uniform(0.0, top), None, [0.5, 2.0])
    with pytest.raises(tb.ModelError, match=r"No draw of the prior.*row 1.*Model\(\.\.\., init="):
        tb.metropolis_hastings(model, jit_compile=False)
