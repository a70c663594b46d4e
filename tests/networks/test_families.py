"""Networks take the families of formulas, and predict through one predictor."""

import warnings

import keras
import numpy as np
import pandas as pd
import pytest
import scipy.stats
import tensorflow_probability as tfp

import tfbayes as tb
from tfbayes.likelihoods.families import FAMILIES

tfd = tfp.distributions
RNG = np.random.default_rng(0)
X = RNG.normal(size=(600, 1))
ETA = 0.8 + 0.5 * X[:, 0]
RESPONSES = {
    "student": ETA + 0.3 * RNG.standard_t(4, 600),
    "gamma": RNG.gamma(3, np.exp(ETA) / 3),
    "weibull": np.exp(ETA) * RNG.weibull(2, 600),
    "beta": RNG.beta(8 / (1 + np.exp(-ETA)), 8 / (1 + np.exp(ETA))),
    "poisson": RNG.poisson(np.exp(ETA)),
    "negative_binomial": RNG.negative_binomial(3, 3 / (3 + np.exp(ETA))),
    "zero_inflated_poisson": RNG.poisson(np.exp(ETA)) * (RNG.random(600) > 0.3),
}
KEPT = RNG.random(600) > 0.3
RESPONSES |= {
    "zero_inflated_negative_binomial": KEPT * RESPONSES["negative_binomial"],
    "hurdle_poisson": KEPT * RESPONSES["poisson"],
    "hurdle_negative_binomial": KEPT * RESPONSES["negative_binomial"],
    "hurdle_gamma": KEPT * RESPONSES["gamma"],
    "hurdle_lognormal": KEPT * np.exp(ETA + 0.3 * RNG.normal(size=600)),
    "zero_one_inflated_beta": np.where(KEPT, RESPONSES["beta"], RNG.random(600) < 0.5),
}


def line():
    keras.utils.set_random_seed(0)
    return keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, name="line")])


def test_every_family_is_tested_here_or_has_tests_of_its_own():
    others = {name for name, k in FAMILIES.items() if k.classes or k.needs or k.is_normal}
    assert set(FAMILIES) == {*RESPONSES, *others, "lognormal"}


@pytest.mark.filterwarnings("ignore::tfbayes.InferenceWarning")
@pytest.mark.parametrize("family", RESPONSES)
@pytest.mark.slow
def test_one_dense_unit_has_the_posterior_of_the_regression(family):
    y = RESPONSES[family]
    fit = tb.fit_laplace(tb.neural_network(line(), X, y, likelihood=family, prior_scale=10))
    table = pd.DataFrame({"x": X[:, 0], "y": y})
    exact = tb.fit_laplace(tb.regression("y ~ x", table, family=family), jit_compile=False)
    found, expected = fit.summary("line.kernel").iloc[0], exact.summary("coefficients").iloc[0]
    assert abs(found["mean"] - expected["mean"]) < 0.25 * expected["sd"]
    assert found["sd"] == pytest.approx(expected["sd"], rel=0.15)
    np.testing.assert_allclose(fit.predict(X[:5]).mean(), exact.predict(table[:5]).mean(), 0.03)
    served, prediction = fit.to_keras(interval=0.8)(X[:5]), fit.predict(X[:5])
    np.testing.assert_allclose(served[:2], [prediction.mean(), prediction.variance()], 1e-3)
    for end, level in zip(np.array(served[2:], float), (0.1, 0.9), strict=True):
        assert np.all(prediction.cdf(end + 1e-3) >= level) and np.all(
            prediction.cdf(end - 1e-3) < level
        )


def test_a_family_that_needs_more_than_outputs_is_refused():
    with pytest.raises(tb.ModelError, match="likelihood"):
        tb.neural_network(line(), X, RESPONSES["poisson"], likelihood="binomial")


def test_a_laplace_fit_its_draws_its_loo_and_its_file_predict_alike(train, tmp_path):
    x = np.linspace(-2, 2, 200)[:, None]
    y = np.sin(2 * x[:, 0]) + 0.1 * np.random.default_rng(1).normal(size=200)
    keras.utils.set_random_seed(0)
    layers = [keras.Input((1,)), keras.layers.Dense(16, "tanh"), keras.layers.Dense(1)]
    model = tb.neural_network(train(keras.Sequential(layers), x, y, "mse"), x, y)
    fit = tb.fit_laplace(model)
    wanted, draws = fit.predict(x), fit.sample(2000, seed=0)
    draws.save(tmp_path / "draws")
    for result in (draws, tb.load(tmp_path / "draws", model)):
        found = result.predict(x)
        np.testing.assert_allclose(found.epistemic_variance(), wanted.epistemic_variance(), 0.2)
        np.testing.assert_allclose(found.mean(), wanted.mean(), atol=0.01)

    # Leaving a row out of a linear model has a closed form, by the row's leverage.
    noise = wanted.aleatoric_variance()
    rest = 1 - wanted.epistemic_variance() / noise
    exact = scipy.stats.norm.logpdf((y - wanted.mean()) / rest, scale=np.sqrt(noise / rest))
    with warnings.catch_warnings(action="ignore", category=tb.InferenceWarning):
        assert fit.loo().elpd == pytest.approx(exact.sum(), abs=1)
    exported = fit.to_arviz()["posterior_predictive"]["y"].values
    assert np.mean(exported.var((0, 1)) / wanted.variance()) == pytest.approx(1, abs=0.05)


def test_a_kinked_likelihood_has_the_sd_that_its_fisher_information_gives():
    y = ETA + np.random.default_rng(2).laplace(0, 0.5, 600)
    model = tb.neural_network(line(), X, y, likelihood=lambda out: tfd.Laplace(out[:, 0], 0.5))
    sd = tb.fit_laplace(model).summary("line.bias")["sd"].iloc[0]
    assert sd == pytest.approx(0.5 / np.sqrt(600), rel=0.05)
