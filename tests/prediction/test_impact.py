"""`impact`: what was observed, less joint draws of what was predicted."""

import pickle

import numpy as np
import pandas as pd
import pytest
import tensorflow_probability as tfp

import tfbayes as tb

tfd = tfp.distributions

BEFORE, AFTER = 10, 30
DAYS = pd.date_range("2024-03-01", periods=BEFORE + AFTER)
X = pd.DataFrame({"one": 1.0}, DAYS)
Y = pd.Series(20 + np.random.default_rng(0).normal(size=len(X)) + 2 * (DAYS[BEFORE] <= DAYS), DAYS)


@pytest.fixture(scope="module")
def fit():
    prior = {"level": tfd.Normal(np.float64(0), 1000)}
    model = tb.Model(
        prior, lambda p, x: tfd.Normal(p["level"] * x["one"], 1), X[:BEFORE], Y[:BEFORE]
    )
    return tb.fit_laplace(model, jit_compile=False, seed=0)


def test_it_has_the_exact_posterior_and_the_verdict(fit):
    found = fit.predict(X[BEFORE:]).impact(Y[BEFORE:], seed=0)
    level, sd = Y[:BEFORE].mean(), np.sqrt(1 / BEFORE + 1 / AFTER)
    mean, variance, effect = found.mean(), found.variance(), Y[BEFORE:].mean() - level
    assert found.diagnostics == fit.diagnostics and found.diagnostics.ok
    assert mean["average"] == pytest.approx(effect, abs=5 * sd / 4000**0.5)
    assert variance["average"] ** 0.5 == pytest.approx(sd, rel=0.06)
    assert variance["pointwise"].sum() < variance["total"] / 3  # Rows drawn apart would not do.
    assert mean["total"] == pytest.approx(AFTER * mean["average"])
    assert mean["relative"] == pytest.approx(effect / level, abs=0.003)
    np.testing.assert_allclose(mean["pointwise"], Y[BEFORE:] - level, atol=0.1)
    assert found.summary().index[3] == "pointwise[2024-03-11]"


def test_y_is_matched_by_label(fit):
    prediction = fit.predict(X[BEFORE:])
    expected = prediction.impact(Y[BEFORE:].to_numpy(), seed=0).summary()
    pd.testing.assert_frame_equal(prediction.impact(Y[::-1], seed=0).summary(), expected)
    with pytest.raises(tb.ModelError, match="different row labels"):
        prediction.impact(Y[:AFTER])
    with pytest.raises(tb.ModelError, match="one observation for each row"):
        fit.predict(X[BEFORE:].reset_index(drop=True)).impact(Y.reset_index(drop=True))


@pytest.mark.parametrize("index", [DAYS, DAYS.to_period(), DAYS.strftime("day %j")])
def test_its_plot_has_three_panels_also_from_a_file(fit, index, tmp_path):
    x, y = (each.set_axis(index)[BEFORE:] for each in (X, Y))
    found = fit.predict(x).impact(y, num_draws=200, seed=0)
    found.save(tmp_path / "impact")
    first, _, last = pickle.loads(pickle.dumps(tb.load(tmp_path / "impact"))).plot().axes
    np.testing.assert_allclose(first.lines[1].get_ydata(), y)
    assert last.lines[0].get_ydata()[-1] == pytest.approx(found.mean()["total"])


def test_classes_are_refused():
    table = pd.DataFrame({"y": np.resize(["a", "b", "c"], 12)})
    prediction = tb.regression("y ~ 1", table, family="categorical").prior_predictive(table)
    with pytest.raises(tb.ModelError, match="y has classes"):
        prediction.impact(table["y"])
