import copy
import dataclasses
import sys

import numpy as np
import pandas as pd
import pytest
import scipy.signal
import scipy.stats
import tensorflow as tf
import tensorflow_probability as tfp

import tfbayes as tb
from tests.results import handmade

tfd = tfp.distributions
SCALAR = tb.Target(lambda x: -0.5 * (x - 1) ** 2, np.float64(0))
NAMED = tb.Target(lambda p: -(p["b"] ** 2), {"b": np.float64(0), "a": np.zeros((2, 2))})
COLUMNS = np.random.default_rng(0).normal(size=(4, 50, 5)) + np.arange(5)


@pytest.fixture(scope="module")
def chains():
    info = {"ess": 200.0, "mode": {"a": np.zeros(2)}}
    stats = {"lp": COLUMNS[..., 0].copy()}
    return handmade.posterior(NAMED, COLUMNS, None, "markov", stats, info=info)


@pytest.fixture(scope="module")
def weighted():
    """N(1, 1), as weights on the quantiles of N(0, 2²)."""
    draws = scipy.stats.norm(0, 2).ppf((np.arange(4000) + 0.5) / 4000)
    log_weights = scipy.stats.norm(1).logpdf(draws) - scipy.stats.norm(0, 2).logpdf(draws)
    return handmade.posterior(SCALAR, draws[None, :, None], log_weights[None] - 900)


def test_everything_mirrors_the_structure_of_the_parameters(chains):
    assert list(chains.draws) == ["b", "a"] and chains.draws["a"].shape == (4, 50, 2, 2)
    np.testing.assert_allclose(chains.mean()["a"].ravel(), COLUMNS.mean((0, 1))[1:])
    assert chains.variance()["b"] == pytest.approx(COLUMNS[..., 0].var())
    assert chains.quantile(0.5)["b"] == pytest.approx(np.median(COLUMNS[..., 0]), abs=1e-14)
    assert chains.quantile([0.1, 0.5, 0.9])["a"].shape == (3, 2, 2)
    labels = ["b", "a[0, 0]", "a[0, 1]", "a[1, 0]", "a[1, 1]"]
    assert list(chains.summary().index) == list(chains.to_dataframe()) == labels
    assert chains.to_dataframe().loc[(2, 7), "a[1, 0]"] == COLUMNS[2, 7, 3]
    assert chains.log_weights is None and chains.log_evidence is None


def test_nothing_that_a_result_gives_out_can_change_it(chains, weighted):
    arrays = chains.draws["a"], chains.mean()["a"], chains.variance()["a"], weighted.log_weights
    for array in (*arrays, chains.sample_stats["lp"], chains.info["mode"]["a"]):
        with pytest.raises(ValueError, match="read-only"):
            array[...] = 0
    for name in ("draws", "info", "diagnostics", "anything"):
        with pytest.raises(dataclasses.FrozenInstanceError):
            setattr(chains, name, None)
    before = chains.summary()
    for table in (chains.summary(), chains.to_dataframe()):
        table.iloc[:] = 0.0
    for container in (chains.draws, chains.info, chains.sample_stats):
        container.clear()
    chains.diagnostics.problems.append("none")
    pd.testing.assert_frame_equal(chains.summary(), before)
    assert chains.diagnostics.ok and chains.info["ess"] == 200 and "lp" in chains.sample_stats


def test_a_result_can_be_copied(chains):
    chains.expectation(lambda p: p["b"])
    np.testing.assert_array_equal(copy.deepcopy(chains).draws["a"], chains.draws["a"])


def test_chain_statistics_are_shown_for_chains_only(chains, weighted):
    assert {"r_hat", "ess_bulk", "ess_tail", "mcse_mean"} <= set(chains.summary())
    assert list(weighted.summary()) == ["mean", "sd", "5%", "50%", "95%", "mcse_mean"]


@pytest.mark.parametrize("shape", [(1, 1), (1, 3), (2, 1), (1, 40)])
def test_very_short_chains_can_still_be_read(shape):
    columns = COLUMNS[: shape[0], : shape[1]]
    short = handmade.posterior(NAMED, columns, None, "markov")
    np.testing.assert_allclose(short.summary()["mean"], columns.mean((0, 1)))
    assert short.expectation(lambda p: p["b"]).value == pytest.approx(columns[..., 0].mean())


def test_weights_are_respected_everywhere(weighted):
    exact = scipy.stats.norm(1)
    assert weighted.mean() == pytest.approx(1, abs=1e-4)
    assert weighted.variance() == pytest.approx(1, abs=1e-3)
    np.testing.assert_allclose(weighted.quantile([0.1, 0.9]), exact.ppf([0.1, 0.9]), atol=3e-3)
    row = weighted.summary().loc["x", ["mean", "sd", "5%", "95%"]]
    np.testing.assert_allclose(row, [1, 1, *exact.ppf([0.05, 0.95])], atol=4e-3)
    assert weighted.expectation(tf.square).value == pytest.approx(2, abs=1e-3)
    frame = weighted.to_dataframe()
    assert frame["x"] @ frame["weight"] == pytest.approx(1, abs=1e-4)
    exported = weighted.to_arviz().posterior["x"].to_numpy()
    assert scipy.stats.kstest(exported.ravel(), exact.cdf).statistic < 1e-3


def test_a_draw_without_weight_counts_for_nothing_even_if_nan():
    log_weights = np.array([[0, -np.inf, 0]])
    fit = handmade.posterior(SCALAR, np.array([[[1.0], [np.nan], [3.0]]]), log_weights)
    assert (fit.mean(), fit.variance(), fit.quantile(1)) == (2, 1, 3)
    assert fit.expectation(lambda x: 2 * x).value == 4
    assert np.isfinite(fit.summary()).all(axis=None)


@pytest.mark.parametrize(
    "fn",
    [
        lambda p: p["b"] > 0,
        lambda p: 1.0 if p["b"] > 0 else 0.0,
        lambda p: scipy.stats.bernoulli(0.5).cdf(np.sign(p["b"])),
    ],
    ids=["boolean", "branch", "scipy"],
)
def test_expectation_takes_any_function_of_one_point(chains, fn):
    assert chains.expectation(fn).value == pytest.approx(np.mean(COLUMNS[..., 0] > 0))


def test_expectation_keeps_the_structure_of_its_values(chains):
    estimate = chains.expectation(lambda p: {"row": p["a"][0], "one": 1.0})
    np.testing.assert_allclose(estimate.value["row"], COLUMNS.mean((0, 1))[1:3])
    assert estimate.standard_error["row"].shape == (2,)
    assert (estimate.value["one"], estimate.standard_error["one"]) == (1, 0)


def test_the_error_of_an_expectation_allows_for_autocorrelation():
    noise = np.random.default_rng(0).normal(size=(4, 20_000, 1))
    series = scipy.signal.lfilter([1], [1, -0.9], noise, axis=1)
    errors = [
        handmade.posterior(SCALAR, series, None, dependence).expectation(lambda x: x).standard_error
        for dependence in ("markov", "independent")
    ]
    np.testing.assert_allclose(errors, np.array([10, 0.19**-0.5]) / np.sqrt(80_000), rtol=0.1)


@pytest.mark.parametrize("q", [95, -0.1, np.nan, "median", [[0.5]]])
def test_a_wrong_quantile_is_refused(chains, q):
    with pytest.raises(tb.ModelError, match="between 0 and 1"):
        chains.quantile(q)


def test_the_views_show_the_run_and_its_verdict(chains):
    assert "4 chains of 50 draws" in repr(chains) and "Verdict: ok" in repr(chains)
    failed = handmade.posterior(NAMED, COLUMNS, problems=["ESS is <b>low</b>."])
    assert "Verdict: failed\n- ESS is <b>low</b>." in repr(failed)
    assert "&lt;b&gt;low" in failed._repr_html_() and "a[1, 1]" in failed._repr_html_()
    wide = handmade.posterior(tb.Target(tf.reduce_sum, np.zeros(5000)), np.zeros((1, 2, 5000)))
    assert "20 of 5,000" in repr(wide) and len(repr(wide)) < 1000
    assert repr(tb.Estimate(np.float32(1.5), np.float32(0.25))) == "Estimate(1.5 ± 0.25)"
    assert float(tb.Estimate(1.5, 0.25)) == 1.5


def test_a_hierarchical_model_works_in_arviz_with_its_labels():
    az = pytest.importorskip("arviz")
    rng, sites = np.random.default_rng(0), ["east", "north", "south"]
    frame = pd.DataFrame({"site": sites * 10}, index=[f"row {i}" for i in range(30)])
    frame["y"] = np.tile([-1.0, 0.0, 1.0], 10) + rng.normal(size=30)
    prior = {
        "spread": tfd.LogNormal(0.0, 0.3),
        "effect": lambda spread: tfd.Sample(tfd.Normal(0.0, spread), 3),
    }
    model = tb.Model(
        prior,
        lambda p, x: tfd.Normal(tf.gather(p["effect"], x["site"]), 1.0),
        frame[["site"]],
        frame["y"],
    )
    fit = tb.sample(model, target_ess=1000, seed=0)
    data = fit.to_arviz()
    assert set(az.summary(data).index) == {"spread", *(f"effect[{site}]" for site in sites)}
    mean = fit.draws["effect"][..., np.tile([0, 1, 2], 10)]
    pointwise = data.log_likelihood["y"]
    np.testing.assert_allclose(pointwise, scipy.stats.norm(mean).logpdf(frame["y"]), rtol=1e-5)
    assert list(pointwise["y_dim_0"]) == list(frame.index)
    loo = az.loo(data)
    assert 1.5 < (loo.p_loo if hasattr(loo, "p_loo") else loo.p) < 4
    assert np.all(np.asarray(az.bfmi(data) if hasattr(loo, "p_loo") else 1) > 0.3)


def test_a_missing_arviz_names_the_extra(chains, monkeypatch):
    monkeypatch.setitem(sys.modules, "arviz", None)
    with pytest.raises(ImportError, match=r"\[arviz\]"):
        chains.to_arviz()
