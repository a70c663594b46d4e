"""Scores, sets and intervals for the mean, against closed forms."""

import numpy as np
import pytest
import scipy.special
import scipy.stats
import tensorflow_probability as tfp

import tfbayes as tb

tfd = tfp.distributions
RNG = np.random.default_rng(0)


def known(likelihood, x, y):
    """The prediction of a likelihood that ignores its parameter."""
    model = tb.Model(tfd.Normal(0.0, 1.0), lambda unused, x: likelihood(x + 0 * unused), x, y)
    return model.prior_predictive(x, seed=0, num_draws=4)


def test_scores_of_a_normal():
    x = RNG.normal(size=500)
    y = x + 3 * RNG.normal(size=500)
    prediction, z, normal = known(lambda x: tfd.Normal(x, 2.0), x, y), (y - x) / 2, scipy.stats.norm
    expected = {
        "log_prob": normal.logpdf(y, x, 2).mean(),
        "rmse": np.sqrt(np.mean(np.square(y - x))),
        "crps": 2 * np.mean(z * (2 * normal.cdf(z) - 1) + 2 * normal.pdf(z) - np.pi**-0.5),
        "coverage": np.mean(abs(z) < normal.ppf(0.95)),
    }
    assert prediction.score(y).to_dict() == pytest.approx(expected, rel=3e-3)
    line = prediction.plot_calibration(y).lines[1]
    assert line.get_ydata()[list(line.get_xdata()).index(0.9)] == expected["coverage"]


def test_scores_and_sets_of_classes():
    shares = np.array([[0.7, 0.25, 0.05]] * 2 + [[0.02, 0.03, 0.95]] * 2)
    y = np.array([0, 1, 2, 2])
    prediction = known(lambda x: tfd.Categorical(logits=x), np.log(shares), y)
    expected = {
        "log_prob": np.log([0.7, 0.25, 0.95, 0.95]).mean(),
        "accuracy": 0.75,
        "brier": np.square(shares - np.eye(3)[y]).sum(1).mean(),
        "ece": (0.2 + 0.05) / 2,
    }
    assert prediction.score(y).to_dict() == pytest.approx(expected, rel=1e-5)
    assert (
        prediction.class_set(0.9).tolist() == [[True, True, False]] * 2 + [[False, False, True]] * 2
    )
    assert prediction.plot_calibration(y).get_ylabel() == "share that is right"


def test_the_brier_score_of_a_bernoulli_has_one_term():
    p, y = np.array([0.9, 0.2, 0.6]), np.array([1, 0, 0])
    scores = known(lambda x: tfd.Bernoulli(logits=x), scipy.special.logit(p), y).score(y)
    assert scores["brier"] == pytest.approx(np.mean(np.square(p - y)), rel=1e-5)


def test_the_interval_for_the_mean_and_the_number_of_draws():
    x = RNG.normal(size=(30, 1))
    fit = tb.fit_laplace(tb.linear_regression(x, RNG.normal(size=30), noise_scale=1))
    prediction = fit.predict(x)
    low, high = prediction.mean_interval(0.8)
    width = 2 * scipy.stats.norm.ppf(0.9) * np.sqrt(prediction.epistemic_variance())
    np.testing.assert_allclose(high - low, width, rtol=0.05)
    draws = fit.sample(100, seed=0)
    two = draws.draws["intercept"][0, [25, 75]]
    assert draws.predict([[0.0]], num_draws=2).mean()[0] == pytest.approx(two.mean())


def test_censored_rows_are_scored_by_what_is_known_of_them():
    x, normal = RNG.normal(size=2000), scipy.stats.norm
    truth = x + RNG.normal(size=2000)
    y, sides = truth.clip(-1.5, 0), 1 * (truth > 0) - (truth < -1.5)
    prior = tfd.Normal(0.0, 1.0)
    model = tb.Model(prior, lambda unused, x: tfd.Normal(x + 0 * unused, 1), x, y, censored=sides)
    prediction = model.prior_predictive(x, seed=0, num_draws=4)
    found = prediction.score(y)
    exact = np.choose(sides + 1, [normal.logcdf(y, x), normal.logpdf(y, x), normal.logsf(y, x)])
    assert found["log_prob"] == pytest.approx(exact.mean(), rel=1e-5)
    assert found["coverage"] == pytest.approx(0.9, abs=0.02) and found["rmse"] < 1
    assert found.equals(prediction.score(y, censored=sides))
    for censored, is_calibrated in ((None, True), (False, False)):
        levels, shares = prediction.plot_calibration(y, censored=censored).lines[1].get_data()
        assert (np.abs(shares - levels).max() < 0.035) == is_calibrated
    with pytest.warns(UserWarning, match="Pass censored"):
        prediction.score(truth)


def test_the_cdf_of_counts_and_of_a_distribution_that_has_none():
    rates = np.array([0.5, 4.0])
    prediction = known(tfd.Poisson, rates, [0, 1])
    for y in (-1, 0, 2.5, [3, 4]):
        np.testing.assert_allclose(prediction.cdf(y), scipy.stats.poisson.cdf(y, rates), 1e-5)
    pairs = known(lambda x: tfd.MultivariateNormalDiag(x), np.eye(2), np.eye(2))
    np.testing.assert_allclose(pairs.cdf(0), scipy.stats.norm.cdf(-np.eye(2)), atol=0.02)
