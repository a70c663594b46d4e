"""Ordered classes, censored times and text, and the losses that name a family."""

import warnings

import keras
import numpy as np
import pandas as pd
import pytest
import scipy.special
import scipy.stats
from statsmodels.miscmodels.ordinal_model import OrderedModel

import tfbayes as tb
from tfbayes.models.target import as_problem

RNG = np.random.default_rng(0)
X = RNG.normal(size=(800, 1))
CUTS, LABELS = [-1.0, 0.5, 2.0], ["poor", "fair", "good", "best"]
CODES = np.searchsorted(CUTS, 1.5 * X[:, 0] + RNG.logistic(size=len(X)))
RATINGS = pd.Series(pd.Categorical.from_codes(CODES, LABELS, ordered=True))
TIMES = np.exp(0.5 + 0.8 * X[:, 0]) * RNG.weibull(2, len(X))
SEEN, CENSORED = np.minimum(TIMES, 1.5), TIMES > 1.5


def line():
    return keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, name="line")])


def curved():
    hidden = keras.layers.Dense(4, "tanh")
    return keras.Sequential([keras.Input((1,)), hidden, keras.layers.Dense(1)])


def test_ordered_classes_agree_with_statsmodels_and_are_served(tmp_path):
    model = tb.neural_network(line(), X, RATINGS, likelihood="ordinal", prior_scale=5)
    result = tb.fit_laplace(model, seed=0, jit_compile=False)
    exact = OrderedModel(CODES, X, distr="logit").fit(method="bfgs", disp=False)
    slope = result.summary("line.kernel").iloc[0]
    assert result.diagnostics.ok and abs(slope["mean"] - exact.params[0]) < 0.3 * exact.bse[0]
    assert slope["sd"] == pytest.approx(exact.bse[0], rel=0.2)
    result.save(tmp_path / "result")
    prediction = tb.load(tmp_path / "result", model).predict(X[:20])
    assert prediction.classes == LABELS and set(prediction.sample(50).ravel()) == set(LABELS)
    np.testing.assert_allclose(prediction.probabilities(), exact.predict(X[:20]), atol=0.02)
    result.to_keras(entropy=True).save(tmp_path / "served.keras")
    shares, doubt = keras.models.load_model(tmp_path / "served.keras").predict(X[:20], verbose=0)
    np.testing.assert_allclose(shares, prediction.probabilities(), atol=0.02)
    assert doubt.shape == (20,)


@pytest.mark.slow
def test_draws_of_an_ordinal_network_are_served():
    members = [line(), line()]
    for slope, each in zip((1.2, 1.8), members, strict=True):
        each.set_weights([np.full((1, 1), slope), np.full(1, slope)])
    result = tb.ensemble(members, X, CODES, likelihood="ordinal")
    eta = np.array([1.2, 1.8])[:, None, None] * (X[:20] + 1)
    below = scipy.special.expit(result.draws["cutpoints"][0][:, None] - eta).mean(0)
    np.testing.assert_allclose(np.cumsum(result.to_keras()(X[:20]), 1)[:, :-1], below, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("loss", [tb.layers.FamilyNLL("ordinal", cutpoints=CUTS), "mse"])
def test_a_curved_ordinal_network_finds_the_probabilities_whatever_its_loss(loss, train):
    network = train(curved(), X, CODES, loss, steps=500)
    fit = tb.fit_laplace(tb.neural_network(network, X, CODES, likelihood="ordinal"), seed=0)
    below = scipy.special.expit(CUTS - 1.5 * X)
    found = fit.predict(X).probabilities().cumsum(1)[:, :-1]
    assert fit.diagnostics.ok and np.abs(found - below).mean() < 0.025


@pytest.mark.slow
def test_censored_rows_count_as_in_a_regression():
    family = "lognormal"
    model = tb.neural_network(line(), X, SEEN, likelihood=family, censored=CENSORED, prior_scale=10)
    table = pd.DataFrame({"x": X[:, 0], "y": SEEN})
    exact = tb.fit_laplace(tb.regression("y ~ x", table, family=family, censored=CENSORED))
    fit = tb.fit_laplace(model)
    found, wanted = fit.summary("line.kernel").iloc[0], exact.summary("coefficients").iloc[0]
    assert abs(found["mean"] - wanted["mean"]) < 0.25 * wanted["sd"]
    assert found["sd"] == pytest.approx(wanted["sd"], rel=0.2)
    assert fit.loo().elpd == pytest.approx(exact.loo().elpd, abs=3)
    np.testing.assert_allclose(fit.to_keras()(X[:5])[0], exact.predict(table[:5]).mean(), 0.03)


@pytest.mark.slow
def test_a_network_that_was_trained_on_censored_times_as_if_seen_is_set_right(train):
    network = train(curved(), X, SEEN, tb.layers.FamilyNLL("weibull", shape=2), steps=500)
    x, mean = np.array([[0.0], [0.5]]), np.exp([0.5, 0.9]) * scipy.special.gamma(1.5)
    fit = tb.fit_laplace(tb.neural_network(network, X, SEEN, censored=CENSORED), seed=0)
    assert fit.diagnostics.ok and fit.info["likelihood"] == "weibull"
    np.testing.assert_allclose(fit.predict(x).mean(), mean, 0.15)
    assert tb.fit_laplace(tb.neural_network(network, X, SEEN)).predict(x).mean()[1] < 0.7 * mean[1]


def test_a_familys_loss_is_its_log_likelihood_and_names_it():
    eta = np.array([[0.3], [-1.0], [60.0]])
    loss = tb.layers.FamilyNLL("negative_binomial", shape=2)
    loss = keras.losses.deserialize(keras.losses.serialize(loss))
    exact = scipy.stats.nbinom.logpmf([3, 0], 2, 2 / (2 + np.exp(eta[:2, 0])))
    assert float(loss(np.array([3, 0]), eta[:2])) == pytest.approx(-exact.mean(), 1e-5)
    ends = scipy.stats.logistic.logcdf([[-1 - 0.3, 0.5 - 0.3], [-np.inf, 0], [-np.inf, -61]])
    exact = ends[:, 1] + np.log1p(-np.exp(ends[:, 0] - ends[:, 1]))
    ordinal = tb.layers.FamilyNLL("ordinal", cutpoints=CUTS)
    assert float(ordinal(np.array([1, 0, 0]), eta)) == pytest.approx(-exact.mean(), 1e-5)
    for given, y, name in [
        (loss, CODES, "negative_binomial"),
        (ordinal, CODES, "ordinal"),
        (lambda y, out: keras.ops.mean(y * keras.ops.exp(-out) + out), TIMES, "gamma"),
    ]:
        (network := line()).compile(loss=given)
        assert f"likelihood='{name}'" in repr(tb.neural_network(network, X, y))
    with pytest.raises(tb.ModelError, match=r"needs the values \['shape'\]"):
        tb.layers.FamilyNLL("gamma")


@pytest.mark.parametrize(
    ("y", "options", "message"),
    [
        (CODES + 1, {"likelihood": "ordinal"}, "Count from 0"),
        (RATINGS.astype(str), {"likelihood": "ordinal"}, "no order"),
        (CODES, {"likelihood": "ordinal", "validation": (X, CODES)}, "validation tunes"),
        (CODES > 1, {"likelihood": "bernoulli", "censored": CENSORED}, "not of classes"),
        (SEEN, {"censored": CENSORED, "validation": (X, SEEN)}, "which of its rows"),
    ],
)
def test_what_these_outcomes_cannot_take_is_refused(y, options, message):
    with pytest.raises(tb.ModelError, match=message):
        tb.neural_network(line(), X, y, **options)


def test_a_text_layer_is_fitted_without_a_warning():
    texts = np.resize(["a good film", "a bad film"], 200)
    y = RNG.random(200) < np.resize([0.8, 0.2], 200)
    words = keras.layers.TextVectorization(output_mode="multi_hot", vocabulary=["good", "bad"])
    layers = [keras.Input((), dtype="string"), words, keras.layers.Dense(1)]
    model = tb.neural_network(keras.Sequential(layers), texts, y, likelihood="bernoulli")
    with warnings.catch_warnings(action="error"):
        shares = tb.fit_laplace(model, seed=0).predict(texts[:2]).mean()
    np.testing.assert_allclose(shares, [y[::2].mean(), y[1::2].mean()], atol=0.03)
    assert not as_problem(model).density().in_python  # Which would leave it without a gradient.


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The fit does not match")
def test_an_ordinal_laplace_fit_doubts_its_cutpoints_as_a_regression_does():
    x = (rng := np.random.default_rng(0)).normal(size=(600, 1))
    y = np.digitize(x[:, 0] + rng.logistic(size=600), [-0.7, 0.7])
    network = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, use_bias=False)])
    fit = tb.fit_laplace(tb.neural_network(network, x, y, likelihood="ordinal"), seed=0)
    other = tb.fit_laplace(tb.regression("y ~ x", {"x": x[:, 0], "y": y}, family="ordinal"), seed=0)
    found, exact = fit.predict([[0.0]]), other.predict({"x": [0.0]}).epistemic_variance() ** 0.5
    # The fit leaves out the cutpoints' correlation, which widens the top class's share.
    for sds in (found.epistemic_variance() ** 0.5, found.mean_draws(2000, seed=0).std(0)):
        assert np.all((0.8 * exact < sds) & (sds < 1.5 * exact))
    drawn = fit.to_keras(sample=3)(np.zeros((1, 1)))
    np.testing.assert_allclose(drawn, found.mean_draws(1, seed=3)[0], atol=1e-5)
