"""Validation rows: what they tune, the coverage that they give, and what they flag."""

from types import SimpleNamespace

import keras
import numpy as np
import pytest
import scipy.special
import scipy.stats

import tfbayes as tb


def mlp(width=1):
    return keras.Sequential([keras.layers.Dense(16, "tanh"), keras.layers.Dense(width)])


def coverage_by_tenth(prediction, y):
    low, high = prediction.interval(0.9)
    covered = ((low <= y) & (y <= high))[np.argsort(prediction.mean())]
    return covered.reshape(10, -1).mean(1)


@pytest.fixture(scope="module")
def classes(train):
    """Three classes, and a network whose logits are three times too large."""
    keras.utils.set_random_seed(0)
    rng = np.random.default_rng(0)
    x = rng.normal(size=(11_000, 2))
    shares = scipy.special.softmax(2 * np.column_stack([x, 0 * x[:, 0]]), 1)
    y = (rng.random((len(x), 1)) > shares.cumsum(1)).sum(1)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    network = train(mlp(3), x[:3000], y[:3000], loss)
    network.layers[-1].set_weights([3 * value for value in network.layers[-1].get_weights()])
    parts = [(x[rows], y[rows]) for rows in np.split(np.arange(len(x)), [3000, 6000])]
    best = np.log(shares[np.arange(len(x)), y])[6000:].mean()
    claimed, hits = shares[6000:].max(1), shares[6000:].argmax(1) == y[6000:]
    gaps = [(claimed - hits)[rows].mean() for rows in np.array_split(np.argsort(claimed), 10)]
    named = dict(zip(("train", "held", "test"), parts, strict=True))
    return SimpleNamespace(network=network, best=best, best_ece=np.abs(gaps).mean(), **named)


@pytest.mark.slow
def test_an_overconfident_classifier_is_cooled(classes, tmp_path):
    model = tb.neural_network(
        classes.network, *classes.train, likelihood="categorical", validation=classes.held
    )
    fit, (x, y) = tb.fit_laplace(model), classes.test
    assert fit.info["temperature"] == pytest.approx(3, rel=0.15)
    prediction = fit.predict(x)
    assert prediction.score(y)["log_prob"] > classes.best - 0.01
    # A finite sample has some calibration error even under the true probabilities.
    assert prediction.score(y)["ece"] < classes.best_ece + 0.02
    for prob in (0.9, 0.97):
        covered = prediction.class_set(prob)[np.arange(len(y)), y]
        assert covered.mean() == pytest.approx(prob, abs=0.02)
    served, entropy = fit.to_keras(entropy=True).predict(x[:50], verbose=0)
    np.testing.assert_allclose(served, prediction.probabilities()[:50], atol=1e-4)
    np.testing.assert_allclose(entropy, prediction.epistemic_entropy()[:50], atol=1e-4)
    fit.save(tmp_path / "fit")
    again = tb.load(tmp_path / "fit", model=model).predict(x)
    np.testing.assert_array_equal(again.class_set(), prediction.class_set())
    plain = tb.fit_laplace(model.with_data(*classes.train)).predict(x)
    assert plain.score(y)["ece"] > 0.05


def test_probabilities_that_are_wrong_in_a_tenth_are_flagged(classes):
    x, y = classes.held
    confidence = scipy.special.softmax(classes.network(x), 1).max(1)
    is_spoiled = (confidence > np.quantile(confidence, 0.9)) & (np.arange(len(y)) % 3 == 0)
    held = x, np.where(is_spoiled, (y + 1) % 3, y)
    model = tb.neural_network(
        classes.network, *classes.train, likelihood="categorical", validation=held
    )
    with pytest.warns(tb.InferenceWarning, match="in the highest tenth"):
        assert tb.fit_laplace(model).diagnostics.codes == ["calibration"]


@pytest.fixture(scope="module")
def prices():
    """log y is linear in x, with noise 0.2."""
    rng = np.random.default_rng(0)
    x = rng.uniform(-2, 2, (16_000, 1))
    y = np.exp(x[:, 0] + 0.2 * rng.normal(size=len(x)))
    return [(x[rows], y[rows]) for rows in np.split(np.arange(len(x)), [3000, 6000])]


def test_noise_that_grows_with_y_is_flagged_with_its_remedy(prices, train):
    fitted, held, (x, y) = prices
    model = tb.neural_network(train(mlp(), *fitted), *fitted, validation=held)
    with pytest.warns(tb.InferenceWarning, match='highest tenth.*likelihood="lognormal"'):
        fit = tb.fit_laplace(model)
    assert fit.diagnostics.codes == ["coverage"]
    covered = coverage_by_tenth(fit.predict(x), y)
    assert covered.mean() == pytest.approx(0.9, abs=0.02)
    assert covered[-1] < 0.7


@pytest.mark.parametrize(
    "method", [tb.fit_laplace, pytest.param(tb.fit_vi, marks=pytest.mark.slow)]
)
def test_the_log_scale_predicts_and_serves_in_the_units_of_y(method, prices, train):
    fitted, held, (x, y) = prices
    network = train(mlp(), fitted[0], np.log(fitted[1]))
    fit = method(
        tb.neural_network(network, *fitted, likelihood="lognormal", validation=held), seed=0
    )
    prediction, truth = fit.predict(x), scipy.stats.lognorm(0.2, scale=np.exp(x[:, 0]))
    np.testing.assert_allclose(coverage_by_tenth(prediction, y), 0.9, atol=0.05)
    assert np.mean(prediction.mean() / truth.mean()) == pytest.approx(1, abs=0.012)
    assert np.mean(prediction.variance() / truth.var()) == pytest.approx(1, abs=0.1)
    assert prediction.log_prob(y).mean() == pytest.approx(truth.logpdf(y).mean(), abs=0.02)
    assert np.mean(prediction.sample(1, seed=0)[0] / truth.mean()) == pytest.approx(1, abs=0.02)
    served = fit.to_keras(interval=0.9).predict(x[:50], verbose=0)
    own = np.array([prediction.mean(), prediction.variance(), *prediction.interval(0.9)])
    np.testing.assert_allclose(served, own[:, :50], rtol=1e-3 if method is tb.fit_laplace else 0.03)


def test_conformal_intervals_hold_under_noise_that_is_not_normal(sine):
    rng = np.random.default_rng(0)
    x = rng.uniform(-2, 2, (8000, 1))
    y = np.sin(2 * x[:, 0]) + 0.3 * rng.standard_t(2.5, len(x))
    fit = tb.fit_laplace(
        tb.neural_network(sine.network, sine.x, sine.y, validation=(x[:3000], y[:3000]))
    )
    for prob in (0.5, 0.9, 0.99):
        low, high = fit.predict(x[3000:]).interval(prob)
        error = 4 * np.sqrt(prob * (1 - prob) * (1 / 3000 + 1 / 5000))
        assert np.mean((low < y[3000:]) & (y[3000:] < high)) == pytest.approx(prob, abs=error)
    with pytest.raises(tb.ModelError, match="needs at least 9,999|needs at least 10,000"):
        fit.predict(x).interval(0.9999)


def test_validation_rows_that_lie_to_one_side_are_flagged(sine):
    model = tb.neural_network(
        sine.network, sine.x, sine.y, validation=(sine.x_new, sine.y_new + 0.5)
    )
    with pytest.warns(tb.InferenceWarning, match="y lies above the mean"):
        tb.fit_laplace(model)


def test_bad_validation_is_refused_or_warned_of(sine):
    model = tb.neural_network(sine.network, sine.x, sine.y)
    with pytest.warns(UserWarning, match="also training rows"):
        model.with_data(sine.x, sine.y, validation=(sine.x[:99], sine.y[:99]))
    for validation, message in [
        (0.2, r"must be \(x, y\) or a dataset"),
        ((sine.x_new[:5], sine.y_new[:5]), "too few"),
        ((sine.x_new, sine.y_new[:50]), "In validation: x has 2,000 rows"),
    ]:
        with pytest.raises(tb.ModelError, match=message):
            model.with_data(sine.x, sine.y, validation=validation)
    with pytest.raises(tb.ModelError, match="own units, not its log"):
        tb.neural_network(sine.network, sine.x, sine.y, likelihood="lognormal")
