"""`pool` against Rubin's rules."""

import functools

import numpy as np
import pandas as pd
import pytest

import tfbayes as tb

pytestmark = pytest.mark.filterwarnings("ignore:.*The fit does not match")

RNG = np.random.default_rng(0)
X = RNG.normal(size=400)
Y = 1 + 2 * X + RNG.normal(size=400)


@functools.cache
def fit(table, formula="y ~ x", shift=0.05):
    """Each table has its own error in `x`, which moves the intercept."""
    x = X + shift * np.cos(2.0 * table) * (np.arange(400) % 2)
    return tb.fit_laplace(tb.regression(formula, {"x": x, "y": Y}), seed=0, jit_compile=False)


def test_the_variance_is_that_within_the_tables_plus_that_between(tmp_path):
    pooled = tb.pool(fits := [fit(each) for each in range(4)])
    means, variances = np.transpose(
        [[k.mean()["intercept"], k.variance()["intercept"]] for k in fits]
    )
    assert pooled.diagnostics.ok and means.var() > 0.3 * variances.mean()
    assert pooled.mean()["intercept"] == pytest.approx(means.mean(), abs=0.003)
    assert pooled.variance()["intercept"] == pytest.approx(variances.mean() + means.var(), rel=0.06)

    rows = pd.DataFrame({"x": [0.0, 3.0]})
    each = np.mean([k.predict(rows).mean() for k in fits], 0)
    pooled.save(tmp_path / "pooled")
    model = tb.regression("y ~ x", {"x": X + 0.05 * (np.arange(400) % 2), "y": Y})
    for result in (pooled, tb.load(tmp_path / "pooled", model)):
        np.testing.assert_allclose(result.predict(rows).mean(), each, atol=0.01)
    assert tb.pool([k.slope("x") for k in fits]).mean() == pytest.approx(2, abs=0.25)
    assert "log_likelihood" not in pooled.to_arviz()
    for ask in (pooled.loo, pooled.average, pooled.r2):
        with pytest.raises(tb.ModelError, match="pool the answers"):
            ask()


def test_few_tables_that_differ_much_fail_the_verdict():
    with pytest.warns(tb.InferenceWarning, match="2 tables are too few"):
        assert not tb.pool([fit(0, shift=0.3), fit(1, shift=0.3)]).diagnostics.ok


@pytest.mark.parametrize(
    ("results", "message"),
    [
        (lambda: fit(0), "at least two results"),
        (lambda: [fit(0), fit(0, "y ~ 1")], "differs in"),
        (lambda: [fit(0), fit(0, "abs(y) ~ x")], "different responses"),
        (lambda: [fit(0, "y ~ scale(x)"), fit(1, "y ~ scale(x)")], "mean different things"),
    ],
)
def test_unlike_results_are_refused(results, message):
    with pytest.raises(tb.ModelError, match=message):
        tb.pool(results())
