"""Smooths by level, in two dimensions, and cyclic."""

import pickle

import numpy as np
import pandas as pd
import pytest

import tfbayes as tb
from tests.formulas.test_meaning import encoder

RNG, N = np.random.default_rng(0), 300
TABLE = pd.DataFrame(
    {"x": RNG.uniform(0, 6, N), "z": RNG.uniform(0, 3, N), "g": np.tile(["a", "b", "c"], N // 3)}
)
TABLE = TABLE.assign(id=TABLE["g"].map({"a": 7, "b": 8, "c": 30}), y=RNG.normal(0, 0.2, N))
TABLE["day"] = pd.Timestamp("2020-01-01") + pd.to_timedelta(TABLE["x"], "D")
X, Z, LEVEL = TABLE["x"], TABLE["z"], np.arange(N) % 3
TRUTHS = {
    "s(x, by=g)": 50 * LEVEL + LEVEL * X + np.sin(X + 2 * LEVEL),
    "s(x, z)": np.sin(X) * np.cos(Z) + Z,
    "s(day, period=2)": np.exp(np.sin(np.pi * X)),
}


def arrays(formula, table=TABLE, at=None):
    found = encoder(f"y ~ {formula}", table).inputs(table if at is None else at)
    return found.pop("fixed").numpy(), np.column_stack([*found.values()])


def prior_of_predictor(formula, table=TABLE):
    """The span of the fixed columns and the covariance of the rest, which decide the fit."""
    fixed, basis = arrays(formula, table)
    assert not fixed.size or np.linalg.matrix_rank(fixed) == fixed.shape[1]
    return np.c_[fixed @ np.linalg.pinv(fixed), basis @ basis.T]


@pytest.mark.slow
@pytest.mark.parametrize("term", TRUTHS)
def test_it_finds_the_truth_and_is_stored(term, tmp_path):
    table = TABLE.assign(y=TABLE["y"] + TRUTHS[term])
    fit = tb.fit_laplace(model := tb.regression(f"y ~ {term}", table), seed=0)
    prediction = fit.predict(table)
    errors = prediction.mean() - TRUTHS[term]
    assert fit.diagnostics.ok and errors.std() < 0.08
    assert np.mean(errors**2 < 4 * prediction.epistemic_variance()) > 0.85
    plain = np.column_stack([np.ones(N), *arrays("g + s(x, k=6) + s(z, k=6)")])
    assert np.std(plain @ np.linalg.lstsq(plain, table["y"])[0] - TRUTHS[term]) > 0.25
    fit.save(tmp_path / "fit")
    again = pickle.loads(pickle.dumps(tb.load(tmp_path / "fit", model)))
    np.testing.assert_allclose(again.predict(table).mean(), prediction.mean())


@pytest.mark.slow
@pytest.mark.parametrize(("term", "lines"), zip(TRUTHS, [[1, 1, 3], [1, 1, 3], [1]], strict=True))
def test_it_is_sampled_and_plotted(term, lines):
    table = TABLE.assign(y=TABLE["y"] + TRUTHS[term])
    fit = tb.sample(tb.regression(f"y ~ {term}", table), seed=0)
    assert fit.diagnostics.ok and np.std(fit.predict(table).mean() - TRUTHS[term]) < 0.08
    drawn = [len(each.lines) for each in fit.plot("effects").axes]
    assert drawn == lines


def test_curves_by_level_are_the_same_beside_any_of_their_lines():
    alone = prior_of_predictor("s(x, by=g)")
    for other in ("g + s(x, by=g)", "x * g + s(x, by=id)", "s(day, by=factor(id)) + x"):
        np.testing.assert_allclose(prior_of_predictor(other), alone, atol=1e-6)
    assert arrays("0 + s(x, by=g)")[0].shape[1] == 6
    assert np.linalg.matrix_rank(fixed := arrays("s(x, by=g) + s(x) + s(x, z)")[0]) == 6
    assert fixed.shape[1] == 6


@pytest.mark.parametrize("term", ["s(x, z)", "s(x, z, by=g, k=16)", "s(x, by=g)", "s(z, period=1)"])
def test_origins_and_units_do_not_matter(term):
    moved = TABLE.assign(x=2015 - 1e3 * X, z=Z + 0.37)
    np.testing.assert_allclose(prior_of_predictor(term, moved), prior_of_predictor(term), atol=1e-6)
    bent = prior_of_predictor(term, TABLE.assign(x=X**2, z=Z**2))
    assert np.abs(bent - prior_of_predictor(term)).max() > 0.1


def test_a_cycle_repeats_and_a_second_number_is_k():
    later = TABLE.assign(day=TABLE["day"] + pd.Timedelta(days=70))
    fixed, basis = arrays("s(day, period=3.5)")
    np.testing.assert_allclose(arrays("s(day, period=3.5)", at=later)[1], basis, atol=1e-6)
    assert not fixed.size and np.abs(arrays("s(day, period=3)", at=later)[1] - basis).max() > 0.5
    np.testing.assert_array_equal(arrays("s(x, 8)")[1], arrays("s(x, k=8)")[1])
    assert [arrays(k)[1].shape[1] for k in ("s(x, 8)", "s(x, z, 25)")] == [6, 22]


@pytest.mark.parametrize(
    ("term", "message"),
    [
        ("s(x, by=z)", "300 different numbers"),
        ("s(x, by='g')", "without quotes"),
        ("s(x, g)", "by=group"),
        ("s(x, z, period=2)", "two without a period"),
        ("s(x, period=0)", "must be positive"),
        ("s(round(x), period=2)", "2 different values within the period"),
        ("s(x, by=g, k=200)", "past the limit"),
        ("s(pmin(x, 3), by=x > 3)", "level True do not vary"),
    ],
)
def test_bad_input_is_refused(term, message):
    with pytest.raises(tb.ModelError, match=message):
        arrays(term)


@pytest.mark.parametrize(("name", "label"), [("g", "d"), ("id", 9)])
def test_an_unseen_level_is_refused(name, label):
    with pytest.raises(tb.ModelError, match=f"'{name}' has an unseen category"):
        arrays(f"s(x, by={name})", at=TABLE.assign(**{name: label}))
