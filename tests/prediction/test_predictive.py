import threading

import numpy as np
import pandas as pd
import psutil
import pytest
import scipy.special
import scipy.stats
import tensorflow as tf
import tensorflow_probability as tfp

import tfbayes as tb
from tests.results import handmade
from tfbayes.models.target import as_problem
from tfbayes.prediction import sweep
from tfbayes.results.surrogates import Gaussian

tfd = tfp.distributions
ONE = np.float64(1)
# The last row is far from the data, where doubt about the parameters outweighs the noise.
NEW = pd.DataFrame({"age": [0.0, 1.0, 6.0], "dose": [0.0, 1.5, -6.0]}, index=["a", "b", "c"])


@pytest.fixture(scope="module")
def posterior(linreg):
    return handmade.posterior(linreg.model, linreg.draws(4000)[None])


@pytest.fixture(scope="module")
def exact(linreg):
    mean, variance = linreg.predictive(NEW)
    return scipy.stats.norm(mean, np.sqrt(variance + linreg.noise**2))


def test_the_moments_are_the_closed_form(linreg, posterior):
    prediction, (mean, variance) = posterior.predict(NEW), linreg.predictive(NEW)
    np.testing.assert_allclose(prediction.mean(), mean)
    np.testing.assert_allclose(prediction.epistemic_variance(), variance)
    np.testing.assert_allclose(prediction.aleatoric_variance(), 0.25)
    np.testing.assert_allclose(prediction.variance(), variance + 0.25)
    assert not prediction.mean().flags.writeable


def test_the_interval_and_density_are_the_closed_form(posterior, exact):
    prediction = posterior.predict(NEW)
    # Three standard errors of a share of 4,000 draws, which bounds that of a mixture.
    for bound, level in zip(prediction.interval(0.8), (0.1, 0.9), strict=True):
        np.testing.assert_allclose(exact.cdf(bound), level, atol=3 * np.sqrt(0.09 / 4000))
    y = exact.ppf(0.7)
    np.testing.assert_allclose(prediction.log_prob(y), exact.logpdf(y), atol=0.07)
    np.testing.assert_array_equal(prediction.log_prob(y[:, None]), prediction.log_prob(y))


def test_samples_follow_the_closed_form_and_the_seed(linreg, posterior, exact):
    prediction = posterior.predict(NEW)
    draws = prediction.sample(4000, seed=0)
    assert draws.shape == (4000, 3)
    for column in exact.cdf(draws).T:
        assert scipy.stats.kstest(column, "uniform").pvalue > 1e-4
    np.testing.assert_array_equal(draws, prediction.sample(4000, seed=0))
    assert not np.array_equal(draws, prediction.sample(4000, seed=1))


def test_rows_in_different_chunks_share_parameters_but_not_noise(linreg, posterior, monkeypatch):
    monkeypatch.setattr(sweep, "_MAX_ROWS", 2)
    draws = posterior.predict(NEW.iloc[[2] * 5]).sample(2000, seed=0)
    shared = linreg.predictive(NEW)[1][2]
    correlation = np.corrcoef(draws.T)[np.triu_indices(5, 1)]
    np.testing.assert_allclose(correlation, shared / (shared + 0.25), atol=0.03)


def test_an_approximation_predicts_the_closed_form(linreg):
    gaussian = Gaussian(linreg.mean, np.linalg.cholesky(linreg.covariance))
    fit = tb.Approximation(handmade.report(linreg.model), gaussian, as_problem(linreg.model).layout)
    prediction, (mean, variance) = fit.predict(NEW), linreg.predictive(NEW)
    np.testing.assert_allclose(prediction.mean(), mean)
    np.testing.assert_allclose(prediction.epistemic_variance(), variance, rtol=1e-6)


def test_weights_are_respected(linreg):
    draws = np.array([[[0, 0, 0.0], [0, 0, 10.0], [0, 0, np.inf]]])
    log_weights = np.array([[np.log(0.25), np.log(0.75), -np.inf]]) + 500
    prediction = handmade.posterior(linreg.model, draws, log_weights).predict(NEW)
    np.testing.assert_allclose(prediction.mean(), 7.5)
    np.testing.assert_allclose(prediction.epistemic_variance(), 18.75)
    low, high = prediction.interval(0.75)
    np.testing.assert_allclose(low, 0, atol=1e-3)
    np.testing.assert_allclose(high, scipy.stats.norm(10, 0.5).ppf(5 / 6), atol=1e-3)
    at_zero = np.log(0.25) + scipy.stats.norm(0, 0.5).logpdf(0)
    np.testing.assert_allclose(prediction.log_prob(np.zeros(3)), at_zero)
    assert np.mean(prediction.sample(400, seed=0) > 5) == 0.75


def test_columns_are_found_by_name_and_rows_keep_their_index(posterior):
    frame = posterior.predict(NEW).to_dataframe()
    assert list(frame) == ["mean", "variance", "epistemic_variance", "aleatoric_variance"]
    assert list(frame.index) == ["a", "b", "c"]
    shuffled = NEW[["dose", "age"]].assign(note=None)
    pd.testing.assert_frame_equal(posterior.predict(shuffled).to_dataframe(), frame)
    assert "3 rows" in repr(posterior.predict(NEW))
    assert "<table" in posterior.predict(NEW)._repr_html_()


def test_the_size_of_a_chunk_changes_nothing(linreg, posterior, monkeypatch):
    monkeypatch.setattr(sweep, "_MAX_ROWS", 7)
    monkeypatch.setattr(sweep, "_CHUNK_COST", 50_000)
    prediction, (mean, variance) = (
        posterior.predict(linreg.x[:20]),
        linreg.predictive(linreg.x[:20]),
    )
    np.testing.assert_allclose(prediction.mean(), mean)
    np.testing.assert_allclose(prediction.epistemic_variance(), variance)


@pytest.mark.slow
def test_many_draws_by_many_rows_are_never_held_at_once(linreg, posterior):
    x = np.random.default_rng(0).normal(size=(50_000, 2))  # 1.6 GB, if they were.
    process, finished = psutil.Process(), threading.Event()
    sizes = [process.memory_info().rss]

    def watch():
        while not finished.wait(0.02):
            sizes.append(process.memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    try:
        prediction = posterior.predict(x)
        found = prediction.mean(), prediction.epistemic_variance()
    finally:
        finished.set()
    assert max(sizes[1:]) - sizes[0] < 4e8
    np.testing.assert_allclose(found, linreg.predictive(x), atol=1e-9)


def test_a_small_spread_survives_beside_a_large_mean_in_float32():
    model = tb.Model(tfd.Normal(0.0, 1.0), lambda m, x: tfd.Normal(m, 1.0), None, [0.0])
    draws = 1e5 + np.tile([-0.5, 0.5], 1000).reshape(1, -1, 1)
    prediction = handmade.posterior(model, draws).predict(None)
    np.testing.assert_allclose(prediction.epistemic_variance(), 0.25, rtol=1e-5)


def test_the_prior_predictive_is_the_closed_form(linreg):
    prediction = linreg.model.prior_predictive(NEW, seed=0)
    variance = 25 * np.square(linreg.design(NEW)).sum(1)
    assert np.all(np.abs(prediction.mean()) < 4 * np.sqrt(variance / 4000))
    np.testing.assert_allclose(
        prediction.epistemic_variance(), variance, rtol=4 * np.sqrt(2 / 4000)
    )
    np.testing.assert_allclose(prediction.aleatoric_variance(), 0.25)
    np.testing.assert_array_equal(
        linreg.model.prior_predictive(NEW, seed=0).mean(), prediction.mean()
    )
    with pytest.raises(tb.ModelError, match="num_draws"):
        linreg.model.prior_predictive(NEW, num_draws=0)


def test_the_prior_predictive_of_a_joint_prior_draws_its_parts_together():
    prior = {"a": tfd.Normal(0.0, 1.0), "b": lambda a: tfd.Normal(a, 0.1)}
    model = tb.Model(prior, lambda p, x: tfd.Normal(p["b"] - p["a"], 1.0), None, [0.0])
    variance = model.prior_predictive(None, seed=0, num_draws=1000).epistemic_variance()
    np.testing.assert_allclose(variance, 0.01, rtol=4 * np.sqrt(2 / 1000))


def two_draws(likelihood, x, y, draws):
    model = tb.Model({"w": tfd.Normal(np.zeros(len(draws[0])), ONE)}, likelihood, x, y)
    return handmade.posterior(model, np.array([draws]))


def test_two_classes():
    x, y = np.array([0.0, 3.0]), pd.Series(["no", "yes"])
    fit = two_draws(lambda p, x: tfd.Bernoulli(logits=p["w"][0] * x), x, y, [[1.0], [-0.5]])
    prediction, each = fit.predict(x), scipy.special.expit(np.outer([1, -0.5], x))
    p, entropy = each.mean(0), lambda p: scipy.stats.bernoulli(p).entropy()
    np.testing.assert_allclose(prediction.probabilities(), p)
    np.testing.assert_allclose(prediction.variance(), p * (1 - p))
    np.testing.assert_allclose(prediction.entropy(), entropy(p))
    np.testing.assert_allclose(prediction.aleatoric_entropy(), entropy(each).mean(0))
    assert prediction.epistemic_entropy()[0] < 1e-12 < prediction.epistemic_entropy()[1]
    np.testing.assert_allclose(prediction.log_prob(y), np.log([1 - p[0], p[1]]))
    np.testing.assert_allclose(prediction.log_prob(["no", "yes"]), np.log([1 - p[0], p[1]]))
    assert list(prediction.to_dataframe())[:2] == ["probability", "entropy"]


@pytest.mark.parametrize("x", [np.array([1.0, -2.0]), None])
def test_several_classes(x):
    draws = np.array([[1.0, 0.0, -1.0], [0.0, 2.0, 0.0]])

    def likelihood(p, rows):
        return tfd.Categorical(logits=p["w"] if x is None else rows[:, None] * p["w"])

    prediction = two_draws(likelihood, x, [0, 2], draws).predict(x)
    each = scipy.special.softmax(draws[:, None] * (np.ones(2) if x is None else x)[:, None], -1)
    p = each.mean(0)
    np.testing.assert_allclose(prediction.probabilities(), p)
    np.testing.assert_allclose(prediction.entropy(), scipy.stats.entropy(p, axis=-1))
    np.testing.assert_allclose(
        prediction.aleatoric_entropy(), scipy.stats.entropy(each, axis=-1).mean(0)
    )
    np.testing.assert_allclose(prediction.log_prob([1, 2]), np.log(p[[0, 1], [1, 2]]))
    shares = np.mean(prediction.sample(2000, seed=0)[..., None] == np.arange(3), 0)
    np.testing.assert_allclose(shares, p, atol=4 * np.sqrt(0.25 / 2000))
    assert prediction.to_dataframe().shape == (2, 6)
    with pytest.raises(tb.ModelError, match="row 1.*0 to 2"):
        prediction.log_prob([1, 3])


def test_ordered_classes():
    x, cuts, slopes = np.array([1.0, -2.0]), np.array([-1.0, 0.5]), np.array([[1.0], [-0.5]])

    def likelihood(p, rows):
        return tfd.OrderedLogistic(cuts, rows * p["w"][0])

    prediction = two_draws(likelihood, x, [0, 2], slopes).predict(x)
    below = scipy.special.expit(cuts - (slopes * x)[..., None])
    each = np.diff(below, prepend=0, append=1)
    np.testing.assert_allclose(prediction.probabilities(), each.mean(0))
    np.testing.assert_allclose(
        prediction.aleatoric_entropy(), scipy.stats.entropy(each, axis=-1).mean(0)
    )
    with pytest.raises(tb.ModelError, match="row 1.*0 to 2"):
        two_draws(likelihood, x, [1, 3], slopes)


def test_counts_have_exact_moments_and_whole_intervals():
    x = np.array([1.0, 2.0])
    fit = two_draws(lambda p, x: tfd.Poisson(tf.exp(p["w"][0]) * x), x, [1, 2], np.log([[2], [6]]))
    prediction = fit.predict(x)
    np.testing.assert_allclose(prediction.mean(), 4 * x)
    np.testing.assert_allclose(prediction.variance(), 4 * x + 4 * x**2)
    cdf = scipy.stats.poisson(np.outer([2, 6], x)).cdf(np.arange(40)[:, None, None]).mean(1)
    np.testing.assert_array_equal(prediction.interval(0.8), [(cdf < q).sum(0) for q in (0.1, 0.9)])


@pytest.mark.parametrize("family", [tfd.Normal, lambda m, s: tfd.MultivariateNormalDiag(m)])
def test_rows_of_several_outputs(family):
    x, draws = np.array([1.0, 2.0, 3.0]), np.array([[1.0, 0.0], [3.0, 0.0]])
    fit = two_draws(lambda p, x: family(x[:, None] * p["w"], ONE), x, np.zeros((3, 2)), draws)
    prediction = fit.predict(x)
    np.testing.assert_allclose(prediction.mean(), np.outer(x, [2, 0]))
    np.testing.assert_allclose(prediction.variance(), 1 + np.outer(x**2, [1, 0]))
    assert prediction.sample(5, seed=0).shape == (5, 3, 2)
    assert "mean[1]" in prediction.to_dataframe()
    if family is tfd.Normal:
        np.testing.assert_allclose(prediction.interval(0.9)[1][:, 1], 1.6449, atol=1e-3)


def test_an_infinite_variance_is_pointed_out():
    draws = [[1.5], [5.0], [1.5]]
    fit = two_draws(lambda p, x: tfd.StudentT(1 + abs(p["w"][0] - 1), x, ONE), [0.0], [0.0], draws)
    with pytest.warns(RuntimeWarning, match="Use interval") as caught:
        assert fit.predict([2.0]).variance() == np.inf
    assert caught[0].filename == __file__


def test_a_likelihood_without_moments_says_what_to_use():
    def likelihood(p, x):
        return tfp.bijectors.Sinh()(tfd.Normal(p["w"][0] * x, ONE))

    prediction = two_draws(likelihood, np.ones(1), [0.0], [[0.0], [0.0]]).predict(np.ones(1))
    with pytest.raises(tb.ModelError, match="sample, interval or log_prob"):
        prediction.mean()
    assert "1 row" in prediction._repr_html_()


@pytest.mark.parametrize(
    "ask, message",
    [
        (lambda p: p.interval(90), "between 0 and 1"),
        (lambda p: p.log_prob([1.0]), "one observation for each row"),
        (lambda p: p.log_prob([1.0, np.nan, 0.0]), "row 1"),
        (lambda p: p.log_prob(NEW.age[::-1]), "different orders"),
        (lambda p: p.sample(0), "whole number"),
        (lambda p: p.sample(1e13), "GB"),
        (lambda p: p.entropy(), "Bernoulli or categorical"),
    ],
)
def test_a_wrong_request_is_refused(posterior, ask, message):
    with pytest.raises(tb.ModelError, match=message):
        ask(posterior.predict(NEW))


def test_a_plain_target_cannot_predict():
    fit = handmade.posterior(tb.Target(lambda x: -x * x, 0.0), np.zeros((1, 4, 1)))
    with pytest.raises(tb.ModelError, match="needs a likelihood"):
        fit.predict([1.0])
