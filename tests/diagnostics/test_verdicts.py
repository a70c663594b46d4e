import sys

import numpy as np
import pytest
import scipy.signal
import scipy.stats
import tensorflow as tf
from arviz_stats.base import array_stats

import tfbayes as tb
from tests.problems import worked_example
from tests.results import handmade
from tfbayes.diagnostics import checks, convergence, statistics
from tfbayes.diagnostics.checks import where_divergent
from tfbayes.legacy.results import code_of


def autoregression(correlation, shape):
    noise = np.random.default_rng(0).normal(size=shape)
    noise[:, 0] /= np.sqrt(1 - correlation**2)
    return scipy.signal.lfilter([1], [1, -correlation], noise, axis=1)


def by_arviz(draws):
    values = np.moveaxis(draws, -1, 0)
    return {
        "mcse_mean": array_stats.mcse(values, method="mean"),
        "ess_bulk": array_stats.ess(values, method="bulk"),
        "ess_tail": array_stats.ess(values, method="tail", prob=(0.05, 0.95)),
        "r_hat": array_stats.rhat(values),
    }


def problems_of(draws, superchains=True):
    return checks.chains(convergence.measure(draws, superchains=superchains), str, "")


@pytest.mark.parametrize("correlation", [-0.3, 0.0, 0.8])
@pytest.mark.parametrize("ties", [False, True])
def test_the_quick_diagnostics_agree_with_arviz(correlation, ties):
    draws = autoregression(correlation, (8, 1000, 3)) ** 3
    draws = np.repeat(draws, 2, axis=1) if ties else draws
    ours, theirs = convergence.measure(draws), by_arviz(draws)
    np.testing.assert_allclose(ours.r_hat, theirs["r_hat"], atol=1e-4)
    np.testing.assert_allclose(ours.ess_bulk, theirs["ess_bulk"], rtol=0.01)
    np.testing.assert_allclose(ours.ess_tail, theirs["ess_tail"], rtol=0.01)


@pytest.mark.parametrize("shape", [(4, 1001, 3), (4, 30_000, 2)])
def test_a_summary_has_arvizs_values_without_calling_it(shape, monkeypatch):
    draws = autoregression(0.6, shape)
    # Of an odd number of draws, ArviZ leaves out the middle one, and we the first.
    expected = by_arviz(draws[:, shape[1] % 2 :])
    monkeypatch.setitem(sys.modules, "arviz_stats.base", None)
    target = tb.Target(lambda x: -tf.reduce_sum(x**2), np.zeros(shape[-1]))
    table = handmade.posterior(target, draws, dependence="markov").summary()
    for name, values in expected.items():
        np.testing.assert_allclose(table[name], values, rtol=1e-3 if name == "r_hat" else 0.02)


@pytest.mark.parametrize("num_draws", [4, 5, 9])
def test_a_summary_of_very_few_draws_with_a_constant(num_draws):
    draws = autoregression(0, (1, num_draws, 2)) * [1, 0]
    table = convergence.summary_columns(draws, draws.var((0, 1)))
    assert table["mcse_mean"][0] > 0 == table["mcse_mean"][1]
    assert np.isfinite(table["r_hat"][0]) and table["ess_bulk"][1] == num_draws


def test_every_problem_has_a_code_that_a_file_keeps(tmp_path):
    with pytest.warns(tb.InferenceWarning):
        result = tb.metropolis_hastings(worked_example(), step_size=0.01, num_draws=200, seed=0)
    result.save(tmp_path / "result")
    for verdict in (result.diagnostics, tb.load(tmp_path / "result").diagnostics):
        assert verdict.codes == ["r_hat", "low_ess"] and len(verdict.problems) == 2
    assert [code_of(sentence) for sentence in result.diagnostics.problems] == verdict.codes


@pytest.mark.parametrize("shape", [(4, 200_000, 2), (400, 2000, 2)])
def test_batch_means_give_the_exact_ess_of_an_autoregression(shape):
    draws = autoregression(0.9, shape)
    np.testing.assert_allclose(convergence.batch_means_ess(draws), 800_000 / 19, rtol=0.4)


@pytest.mark.parametrize("shape", [(4, 1000, 3), (1, 4000, 3), (1024, 10, 3), (4, 300_000, 1)])
def test_healthy_chains_pass(shape):
    assert problems_of(autoregression(0.3, shape)) == []


def test_chains_with_equal_means_and_unequal_spreads_fail():
    draws = autoregression(0, (4, 1000, 1)) * np.array([1, 1, 3, 3])[:, None, None]
    assert "R-hat" in problems_of(draws)[0].sentence


@pytest.mark.parametrize("levels", [[1, 1, 1, 1], [1, 2, 3, 4]])
def test_constant_chains_fail(levels):
    assert problems_of(np.ones((4, 1000, 1)) * np.array(levels)[:, None, None])


def test_short_chains_that_remember_their_starts_fail():
    draws = autoregression(0, (256, 20, 1)) + 0.1 * (np.arange(256) % 8)[:, None, None]
    assert "nested R-hat" in problems_of(draws)[0].sentence


def test_chains_that_drift_together_are_not_excused_without_superchains():
    draws = autoregression(0, (256, 100, 1)) + np.linspace(0, 1, 100)[:, None]
    assert [each.code for each in problems_of(draws, superchains=False)][:1] == ["r_hat"]


def test_energy_that_mixes_slowly_fails():
    assert "E-BFMI" in checks.energy(autoregression(0.95, (4, 1000)))[0].sentence
    assert checks.energy(autoregression(0.5, (4, 1000))) == []
    one_slow = np.concatenate([autoregression(0.5, (15, 1000)), autoregression(0.97, (1, 1000))])
    assert "1 of 16 chains" in checks.energy(one_slow)[0].sentence


@pytest.mark.parametrize("k", [0.2, 0.8])
def test_pareto_k_has_the_right_sign_and_size(k):
    weights = scipy.stats.genpareto.rvs(k, size=400_000, random_state=0)
    assert statistics.pareto_k(np.log(weights)) == pytest.approx(k, abs=0.15)


def test_equal_weights_have_no_tail():
    assert statistics.pareto_k(np.zeros(1000)) == 0


def test_the_slowest_of_many_columns_are_found():
    draws = autoregression(0, (8, 400, 500))
    draws[..., 7] = autoregression(0.9, (8, 400))
    draws[0, :, 99] *= 3
    draws[1, :, 250] += 0.5
    draws[..., 401] = 1
    assert {7, 99, 250, 401} <= set(convergence.slowest_columns(draws, 8))


def test_the_region_of_divergences_is_named_only_if_there_is_one():
    draws = autoregression(0, (4, 1000, 3))
    sentence = where_divergent(draws, draws[..., 1] > 2, "abc".__getitem__)
    assert "where b is above 2" in sentence and "where a" not in sentence
    anywhere = np.arange(4000).reshape(4, -1) % 50 == 0
    assert "do not gather" in where_divergent(draws, anywhere, str)
