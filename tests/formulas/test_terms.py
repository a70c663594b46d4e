"""What formulas mean, and what is refused."""

import numpy as np
import pandas as pd
import pytest
import tensorflow_probability as tfp

import tfbayes as tb
from tfbayes.models.target import as_problem

tfd = tfp.distributions
RNG = np.random.default_rng(0)
TABLE = pd.DataFrame(
    {
        "x": RNG.uniform(1, 3, 48),
        "my dose": RNG.normal(size=48),
        "g": np.tile(["b", "a", "c"], 16),
        "id": np.repeat([10, 2, 33, 4], 12),
        "notes": [None, "free text"] * 24,
        "day": pd.date_range("2020-01-01", periods=48),
    },
    index=np.arange(48) + 100,
).assign(y=lambda table: table["x"] ** 2 + RNG.normal(0, 0.1, 48))


def labels(formula):
    return as_problem(tb.regression(formula, TABLE)).layout.schema.labels()


@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        ("y ~ x * g", ["intercept", "x", "g=b", "g=c", "x:g=b", "x:g=c"]),
        ("log(y) ~ -1 + g + `my dose`", ["g=a", "g=b", "g=c", "my dose"]),
        (
            "y ~ C(id) + I(day.dt.day)",
            ["intercept", "C(id)=4", "C(id)=10", "C(id)=33", "I(day.dt.day)"],
        ),
    ],
)
def test_coefficients_are_labelled(formula, expected):
    assert labels(formula)[:-1] == [
        k if k == "intercept" else f"coefficients[{k}]" for k in expected
    ]


def test_groups_are_nested_crossed_and_independent():
    nested = labels("y ~ (1 | id/g)")
    assert {"id[2, intercept]", "id:g[33:c, intercept]", "id:g_scale[intercept]"} < set(nested)
    assert "id_correlation[intercept, x]" in labels("y ~ (x | id) + (1 | g)")
    assert labels("y ~ (x || id)") == labels("y ~ (1 | id) + (0 + x | id)")
    assert not any("correlation" in each for each in labels("y ~ (x || id)"))


def test_transforms_remember_their_training_values_and_may_be_the_callers():
    def cubed(values):
        return values**3

    formula = "y ~ poly(x, 2) + scale(`my dose`) + cubed(`my dose`) + g"
    fit = tb.fit_laplace(
        tb.regression(formula, TABLE, priors={"noise_scale": tfd.LogNormal(-2.3, 0.01)}),
        jit_compile=False,
        seed=0,
    )
    whole = fit.predict(TABLE).to_dataframe()
    x, dose = TABLE["x"], TABLE["my dose"]
    columns = np.column_stack([x, x**2, dose, dose**3, pd.get_dummies(TABLE["g"], dtype=float)])
    least_squares = columns @ np.linalg.lstsq(columns, TABLE["y"])[0]
    np.testing.assert_allclose(whole["mean"], least_squares, atol=1e-3)
    part = TABLE.iloc[[7, 3], ::-1].drop(columns="y")
    pd.testing.assert_frame_equal(fit.predict(part).to_dataframe(), whole.iloc[[7, 3]])
    with pytest.raises(tb.ModelError, match="unseen category"):
        fit.predict(part.assign(g="new"))


def test_a_smooth_follows_a_curve_and_goes_on_straight():
    x = np.linspace(0, 6, 300)
    table = pd.DataFrame({"x": x, "y": np.sin(2 * x) + RNG.normal(0, 0.2, 300)})
    fit = tb.fit_laplace(tb.regression("y ~ s(x)", table))
    assert np.abs(fit.predict(table).mean() - np.sin(2 * x)).max() < 0.2
    beyond = fit.predict({"x": [7.0, 8, 9]})
    assert np.diff(beyond.mean(), 2) == pytest.approx(0, abs=1e-6)
    assert np.all(np.diff(beyond.epistemic_variance()) > 0)


def test_missing_values_are_refused_or_dropped():
    table = TABLE.assign(x=TABLE["x"].mask(TABLE.index < 103))
    with pytest.raises(tb.ModelError, match='row 100 and in 2 more. Pass missing="drop"'):
        tb.regression("y ~ x", table)
    with pytest.warns(UserWarning, match="Dropped 3 of 48 rows"):
        model = tb.regression("y ~ x", table, missing="drop", row_weights=np.arange(48))
    assert list(as_problem(model).observed.index) == list(range(103, 148))
    assert as_problem(model).data["row_weights"][0] == 3


def test_columns_that_say_the_same_are_warned_of():
    with pytest.warns(UserWarning, match=r"\['I\(2 \* x\)'\] are constant, or sums"):
        tb.regression("y ~ x + I(2 * x)", TABLE)


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("x + g", {}, "needs a response"),
        ("y ~ x +", {}, "cannot be read"),
        ("y ~ absent", {}, "'absent' is missing"),
        ("y ~ log(absent)", {}, "cannot be worked out.*absent.*must be a column"),
        ("y ~ log(x - 2)", {}, "no finite value"),
        ("y ~ x | g", {}, "its own brackets"),
        ("y ~ x:(1 | g)", {}, "part of an interaction"),
        ("y ~ (1 | C(id))", {}, "names of columns"),
        ("y ~ (1 | g) + (x | g)", {}, "each must come once"),
        ("y ~ s(g)", {}, "needs a column of numbers"),
        ("y ~ day", {}, "dates or times"),
        (["y ~ x", "shape ~ x"], {}, r"has \['noise_scale'\]"),
        ("g ~ x", {}, "holds labels"),
        ("g ~ x", {"family": "ordinal"}, "has no order"),
        ("g ~ x", {"family": "bernoulli"}, "needs two"),
        ("y ~ x", {"family": "poisson"}, "must be a count"),
        ("id ~ x", {"family": "binomial"}, "go together"),
        ("id ~ x", {"family": "binomial", "trials": 20}, "more successes than trials"),
        ("y ~ x", {"censored": "id"}, "It must be 0 or False"),
        ("y ~ x", {"priors": {"slope": tfd.Normal(0, 1)}}, "but this model takes"),
        ("y ~ x", {"priors": {"noise_scale": tfd.Normal(0, 1)}}, "values that it cannot take"),
        ("y ~ x", {"priors": {"coefficients": tfd.Normal([0, 0], 1)}}, "has shape"),
    ],
)
def test_bad_input_is_refused_by_name(formula, options, message):
    with pytest.raises(tb.ModelError, match=message):
        tb.regression(formula, TABLE, **options)
