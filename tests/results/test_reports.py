"""What goes into a report: tables, derived quantities, plots and the export."""

import arviz
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
import tensorflow_probability as tfp

import tfbayes as tb

tfd = tfp.distributions


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


@pytest.fixture(scope="module")
def study():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"dose": np.tile(np.linspace(0, 3, 10), 24), "site": np.arange(240) // 10})
    own = rng.normal(size=(24, 2))[table["site"]]
    table["arm"] = np.where(table["site"] % 2, "new", "old")
    table["gain"] = 5 + own[:, 0] + (2 + own[:, 1]) * table["dose"] + rng.normal(0, 0.5, 240)
    fit = tb.fit_laplace(tb.regression("gain ~ dose + arm + (dose | site)", table))
    return table, fit.sample(1000, seed=0)


def test_a_summary_of_some_names_at_any_probability(study):
    result = study[1]
    table = result.summary(["noise_scale", "coefficients[0]", "site_scale"], prob=0.95)
    assert list(table.index) == [
        "noise_scale",
        "coefficients[dose]",
        "site_scale[intercept]",
        "site_scale[dose]",
    ]
    assert table.loc["noise_scale", "97.5%"] == np.quantile(result.draws["noise_scale"], 0.975)
    with pytest.raises(tb.ModelError, match="no parameter 'slope'"):
        result.summary("slope")


def test_the_repr_shows_intervals_with_scalars_first_and_no_constants(study):
    lines = repr(study[1]).splitlines()
    assert lines[1].split() == ["mean", "sd", "5%", "95%"]
    names = [line.rsplit(maxsplit=4)[0] for line in lines[2:-1]]
    assert names.index("noise_scale") < names.index("site[0, intercept]")
    assert [name for name in names if "correlation" in name] == [
        "site_correlation[intercept, dose]"
    ]


def test_a_derived_quantity_keeps_its_weights_and_verdict(study, tmp_path):
    result = study[1]
    ratio = result.derive(
        lambda p: {"ratio": p["site_scale"] / p["noise_scale"], "up": p["intercept"] > 5}
    )
    expected = result.draws["site_scale"] / result.draws["noise_scale"][..., None]
    np.testing.assert_allclose(ratio.draws["ratio"], expected)
    assert ratio.mean()["up"] == pytest.approx(np.mean(result.draws["intercept"] > 5))
    ratio.save(tmp_path / "ratio")
    pd.testing.assert_frame_equal(tb.load(tmp_path / "ratio").summary(), ratio.summary())
    with pytest.warns(tb.InferenceWarning):
        weighted = tb.importance_sample(
            tfd.Normal(1.0, 1.0), tfd.Normal(0.0, 1.0), num_draws=50, seed=0
        )
    squares = weighted.derive(tf.square)
    assert squares.mean() == pytest.approx(weighted.expectation(tf.square).value)
    assert squares.diagnostics == weighted.diagnostics


def test_plots_show_the_numbers_and_the_names(study):
    table, result = study
    forest = result.plot("forest", names="coefficients").axes[0]
    np.testing.assert_allclose(forest.lines[0].get_xdata(), result.quantile(0.5)["coefficients"])
    assert len(result.plot("forest", names="site").axes) == 2
    assert len(result.plot("pairs").axes) == 10
    assert result.plot("check").axes[0].get_xlabel() == "gain"
    dose, arm = result.plot("effects").axes
    assert (dose.get_xlabel(), dose.get_ylabel(), arm.get_xlabel()) == (
        "dose",
        "mean of gain",
        "arm",
    )
    slope = np.polyfit(*dose.lines[0].get_data(), 1)[0]
    assert slope == pytest.approx(result.mean()["coefficients"][0])


def test_grouped_rows_get_a_line_each_and_others_a_point(study):
    table, result = study
    ax = result.predict(table).plot("dose")
    assert ax.get_ylabel() == "gain"
    assert [len(line.get_xdata()) for line in ax.lines] == [10] * 24
    loose = result.predict(table.sample(30, random_state=0)).plot("dose")
    assert [line.get_linestyle() for line in loose.lines] == ["None"]


def test_arviz_gets_labels_and_a_replicate_for_each_draw(study):
    table, result = study
    exported = result.to_arviz()
    assert list(exported.posterior["site"]["site_dim_1"].values) == ["intercept", "dose"]
    replicates = exported.posterior_predictive["y"].values[0]
    own = (
        result.draws["site"][0, :, 0, 0]
        + result.draws["intercept"][0]
        + result.draws["coefficients"][0, :, 1]
    )
    assert np.std(replicates[:, 0] - own) == pytest.approx(result.mean()["noise_scale"], rel=0.08)
    if arviz.__version__.startswith("0."):
        assert arviz.plot_ppc(exported, num_pp_samples=3).lines
