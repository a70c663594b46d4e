"""Labels decide what goes with what, never position."""

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
import tensorflow_probability as tfp

import tfbayes as tb

tfb, tfd = tfp.bijectors, tfp.distributions

GRADES = ["bad", "poor", "fair", "good", "best"]
ROWS = pd.DataFrame({"x": np.linspace(-1, 1, 30), "y": np.linspace(-2, 2, 30)})


def mode_of(model):
    return tb.fit_laplace(model, jit_compile=False, seed=0)


def ordinal(y):
    cutpoints = tfd.TransformedDistribution(tfd.Sample(tfd.Normal(0.0, 2.0), 4), tfb.Ascending())
    return tb.Model({"cuts": cutpoints}, lambda p, x: tfd.OrderedLogistic(p["cuts"], 0.0), None, y)


def line(x, y):
    return tb.Model(
        {"b": tfd.Normal(0.0, 5.0)}, lambda p, x: tfd.Normal(p["b"] * x["x"], 1.0), x, y
    )


@pytest.mark.filterwarnings("ignore:The fit does not match")
def test_a_grade_that_nobody_got_keeps_its_place():
    y = pd.Series(pd.Categorical(np.repeat(GRADES, [30, 50, 0, 80, 40]), GRADES, ordered=True))
    shares = mode_of(ordinal(y)).predict(None).probabilities()[0]
    np.testing.assert_allclose(shares, [0.15, 0.25, 0, 0.4, 0.2], atol=0.015)


@pytest.mark.parametrize("kind", ["str", "category"])
def test_text_has_no_order(kind):
    with pytest.raises(tb.ModelError, match="no order.*ordered=True"):
        ordinal(pd.Series(["low", "medium", "high"] * 5, dtype=kind))


def test_a_level_without_rows_keeps_its_label_and_predicts_from_the_prior():
    sites = pd.Categorical(np.repeat(list("acd"), 25), list("abcd"))
    model = tb.Model(
        {"effect": tfd.Normal(tf.zeros(4), 3.0)},
        lambda p, x: tfd.Normal(tf.gather(p["effect"], x["site"]), 0.1),
        pd.DataFrame({"site": sites}),
        np.repeat([1.0, 3.0, 4.0], 25),
    )
    fit = mode_of(model)
    assert list(fit.summary().index) == [f"effect[{name}]" for name in "abcd"]
    prediction = fit.predict(pd.DataFrame({"site": list("dcba")}))
    np.testing.assert_allclose(prediction.mean(), [4, 3, 0, 1], atol=0.2)
    assert prediction.epistemic_variance()[2] == pytest.approx(9, rel=0.1)


@pytest.mark.parametrize(
    "build",
    [
        line,
        tb.linear_regression,
        lambda x, y: line({"x": x["x"]}, y),
        lambda x, y: line(ROWS[["x"]], ROWS["y"]).with_data(x, y),
        lambda x, y: tb.Target(lambda p, d: -(p**2), 0.0, data={"x": x, "rest": (y,)}),
    ],
)
def test_rows_with_other_labels_are_refused(build):
    with pytest.raises(tb.ModelError, match=r"only the first has \[20\].*second has \[3\]"):
        build(ROWS[["x"]].drop(3), ROWS["y"].drop(20))
    with pytest.raises(tb.ModelError, match="different orders"):
        build(ROWS[["x"]], ROWS["y"][::-1])
    assert isinstance(build(ROWS[["x"]].drop(3), ROWS["y"].drop(3)), tb.Target)


@pytest.mark.parametrize("labels", [range(30), range(100, 130), pd.date_range("2020", periods=30)])
def test_a_shuffled_x_beside_a_default_index_is_refused(labels):
    x = ROWS[["x"]].set_axis(labels)
    with pytest.raises(tb.ModelError, match="by position"):
        tb.linear_regression(x.sample(frac=1, random_state=0), ROWS["y"])
    assert isinstance(tb.linear_regression(x, ROWS["y"]), tb.Model)


def test_observations_to_score_must_have_the_predictions_labels():
    prediction = mode_of(line(ROWS[["x"]], ROWS["y"])).predict(ROWS)
    assert prediction.log_prob(ROWS["y"]).shape == (30,)
    with pytest.raises(tb.ModelError, match="different orders"):
        prediction.log_prob(ROWS["y"][::-1])


def test_columns_of_y_are_found_by_name():
    y = pd.DataFrame({"near": np.zeros(9), "far": np.full(9, 5.0)})
    model = tb.Model(
        {"m": tfd.Normal(tf.zeros(2), 9.0)}, lambda p, x: tfd.Normal(p["m"], 1.0), None, y
    )
    swapped = mode_of(model.with_data(None, y[["far", "near"]]))
    np.testing.assert_allclose(swapped.mean()["m"], [0, 5], atol=0.05)


def test_a_boolean_column_can_be_a_mask():
    x = pd.DataFrame({"seen": np.arange(40) % 2 == 0})
    model = tb.Model(
        {"m": tfd.Normal(0.0, 10.0)},
        lambda p, x: tfd.Masked(tfd.Normal(p["m"], 1.0), x["seen"]),
        x,
        np.where(x["seen"], 2.0, -50.0),
    )
    assert mode_of(model).mean()["m"] == pytest.approx(2, abs=0.02)
