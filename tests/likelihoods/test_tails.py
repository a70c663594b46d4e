"""Rows far out in a tail, in whole models."""

import numpy as np
import pandas as pd
import pytest
import scipy.optimize
import scipy.special
import scipy.stats as st
import tensorflow as tf
import tensorflow_probability as tfp
from scipy.special import log_expit

import tfbayes as tb
from tests.results import handmade
from tfbayes.likelihoods.likelihood import observed_log_prob
from tfbayes.models.target import as_problem

tfd = tfp.distributions


def terms_and_slope(make, value, y, dtype="float32", **sides):
    point = tf.constant(value, dtype)
    with tf.GradientTape() as tape:
        tape.watch(point)
        rows = {"y": tf.constant(y, dtype)} | {k: tf.constant(v) for k, v in sides.items()}
        terms = observed_log_prob(tfd.BatchBroadcast(make(point), to_shape=[len(y)]), rows, False)
    return terms.numpy(), tape.gradient(terms, point).numpy()


@pytest.mark.slow
def test_one_late_censored_time_in_float32():
    y = np.r_[st.gamma(2, 0, 0.5).ppf((np.arange(300) + 0.5) / 300), 12]
    model = tb.Model(
        tfd.Exponential(0.1), lambda rate, x: tfd.Gamma(2, rate), None, y, censored=y == 12
    )
    fit, rates = tb.sample(model, seed=0), np.linspace(1, 3, 2001)
    exact = st.gamma(2, 0, 1 / rates)
    log_prob = exact.logpdf(y[:-1, None]).sum(0) + exact.logsf(12) - 0.1 * rates
    shares = scipy.special.softmax(log_prob)
    assert fit.mean() == pytest.approx(shares @ rates, abs=0.01)
    assert fit.variance() == pytest.approx(np.cov(rates, aweights=shares), rel=0.15)


@pytest.mark.slow
def test_one_huge_censored_count():
    y = np.r_[st.nbinom(5, 5 / 8).ppf((np.arange(500) + 0.5) / 500), 200]
    table = pd.DataFrame({"y": y, "over": y == 200})
    model = tb.regression("y ~ 1", table, family="negative_binomial", censored="over")
    fit = tb.fit_laplace(model, seed=0)

    def loss(logs):
        exact = st.nbinom(np.exp(logs[1]), scipy.special.expit(logs[1] - logs[0]))
        return -exact.logpmf(y[:-1]).sum() - exact.logsf(200)

    best = scipy.optimize.minimize(loss, [1, 0], method="Nelder-Mead").x
    assert fit.mean()["intercept"] == pytest.approx(best[0], abs=0.01)
    assert fit.mean()["shape"] == pytest.approx(np.exp(best[1]), rel=0.02)


def test_a_tail_beyond_the_range_of_float64():
    def log_sf(rate):
        return scipy.special.logsumexp(st.poisson.logpmf(np.arange(1001, 1100), rate))

    terms, slope = terms_and_slope(tfd.Poisson, 3, [1000], "float64", above=[True])
    assert terms[0] == pytest.approx(log_sf(3))
    assert slope == pytest.approx((log_sf(3 + 1e-4) - log_sf(3 - 1e-4)) / 2e-4)


@pytest.mark.parametrize("make", [lambda v: tfd.Weibull(v, 2), lambda v: tfd.LogNormal(v, 2)])
def test_a_time_censored_at_zero_says_nothing(make):
    assert terms_and_slope(make, 0.5, [0], above=[True]) == (0, 0)
    assert terms_and_slope(make, 0.5, [0], below=[True])[0] == -np.inf


def test_a_student_row_censored_at_the_centre_has_a_slope():
    terms, slope = terms_and_slope(lambda v: tfd.StudentT(4, v, 1), 0, [0], above=[True])
    assert (terms[0], slope) == pytest.approx((np.log(0.5), 2 * st.t.pdf(0, 4)), rel=1e-4)


@pytest.mark.parametrize("loc", [-900, -60, 0.5, 60, 900])
def test_an_ordinal_row_far_past_the_cutpoints(loc):
    def exact(at):
        middle = log_expit(at + 1) + log_expit(2 - at) + np.log(-np.expm1(-3))
        return np.array([log_expit(-1 - at), middle, log_expit(at - 2)])

    terms, slope = terms_and_slope(lambda v: tfd.OrderedLogistic([-1.0, 2], v), loc, [0, 1, 2])
    assert np.exp(exact(loc)).sum() == pytest.approx(1)
    np.testing.assert_allclose(terms, exact(loc), 1e-5, 1e-6)
    assert slope == pytest.approx((exact(loc + 1e-4) - exact(loc - 1e-4)).sum() / 2e-4, abs=1e-5)


@pytest.mark.parametrize("high", [3, np.inf])
def test_a_truncated_normal_far_outside_its_bound(high):
    x = np.array([-60, -12, 0, 1, 14], np.float32)
    model = tb.Model(
        tfd.Normal(1.0, 0.1),
        lambda scale, x: tfd.TruncatedNormal(x, scale, 0, high),
        x,
        np.full(5, 0.5),
    )
    prediction = handmade.posterior(model, np.ones((1, 2, 1))).predict(x)
    exact = st.truncnorm(-x.astype(float), high - x.astype(float), x)
    np.testing.assert_allclose(prediction.mean(), exact.mean(), 1e-4)
    np.testing.assert_allclose(prediction.variance(), exact.var(), 1e-3)
    np.testing.assert_allclose(prediction.log_prob(np.full(5, 0.5)), exact.logpdf(0.5), 1e-4)
    problem = as_problem(model)
    assert np.isfinite(problem.density().values_and_gradients(tf.ones((1, 1)), problem.data)[1])
