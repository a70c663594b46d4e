"""`compare` ranks only like with like, and no result passes its verdict with a NaN in it."""

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
import tensorflow_probability as tfp

import tfbayes as tb
from tests.results import handmade
from tfbayes.assessment.loo import Scored, assembled, reweighted
from tfbayes.diagnostics.verdict import Diagnostics
from tfbayes.models.target import as_problem
from tfbayes.results.surrogates import Gaussian

tfd = tfp.distributions
Y = np.array([0.0, 0, 1, 0, 2, 0, 1, 0])
DRAWS = np.random.default_rng(0).normal(0.5, 0.01, (1, 1000, 1))
SCALAR = tb.Target(lambda x: -(x**2), 0.0)


def fitted(likelihood, y=Y, **options):
    model = tb.Model(tfd.Normal(0.5, 0.01), lambda mean, x: likelihood(mean), None, y, **options)
    return handmade.posterior(model, DRAWS)


def normal(mean):
    return tfd.Normal(mean, 1)


def inflated(distribution):
    return tfd.Inflated(distribution, inflated_loc_probs=0.3)


def test_probabilities_are_ranked_only_against_probabilities():
    counts, measured = fitted(tfd.Poisson), fitted(normal)
    others = {"zeros": fitted(lambda mean: inflated(tfd.Poisson(mean)))}
    assert len(tb.compare({"counts": counts, **others})) == 2
    for other in (counts, fitted(lambda mean: inflated(normal(mean)))):
        with pytest.raises(tb.ModelError, match="a probability and the other a density"):
            tb.compare({"measured": measured, "other": other})
    with pytest.raises(tb.ModelError, match="do not censor the same rows"):
        tb.compare({"measured": measured, "other": fitted(normal, censored=Y == 2)})


def test_responses_that_differ_by_little_are_told_apart_before_any_long_work(monkeypatch):
    monkeypatch.setattr(tb.Posterior, "loo", None)
    results = {k: fitted(lambda m: normal(m + 2e4), 2e4 + k * Y / 2) for k in (1, 2)}
    with pytest.raises(tb.ModelError, match="different rows or responses"):
        tb.compare(results)


@pytest.mark.parametrize("outlier", [-800.0, -1e5, np.nan])
def test_loo_fails_where_one_draw_takes_all_the_weight(outlier):
    terms = np.random.default_rng(0).normal(-1, 0.1, (4000, 2))
    terms[0, 0] = outlier
    rows = Scored(*np.ones((5, 2)))
    with pytest.warns(tb.InferenceWarning):
        found = assembled(
            reweighted([terms], rows.weights), rows, pd.RangeIndex(2), Diagnostics(), Diagnostics()
        )
    assert "pareto_k" in found.diagnostics.codes
    assert np.isnan(outlier) or found.pointwise[0] == pytest.approx(outlier + np.log(4000), 0.01)


def test_a_nan_in_a_result_fails_its_verdict():
    fit, spoiled = handmade.posterior(SCALAR, DRAWS), np.where(DRAWS > 0.52, np.nan, DRAWS)
    assert fit.derive(tf.math.log).diagnostics.ok
    with pytest.warns(tb.InferenceWarning, match="NaN or infinite"):
        results = [ask(lambda x: tf.sqrt(x - 0.5)) for ask in (fit.derive, fit.expectation)]
    results += [
        handmade.posterior(SCALAR, spoiled),
        handmade.posterior(SCALAR, DRAWS, spoiled[..., 0]),
        handmade.posterior(SCALAR, DRAWS, log_evidence=tb.Estimate(np.nan, 1.0)).log_evidence,
        tb.Approximation(
            handmade.report(SCALAR),
            Gaussian(np.zeros(1), np.full(1, np.nan)),
            as_problem(SCALAR).layout,
        ),
    ]
    assert [each.diagnostics.codes for each in results] == [["invalid_values"]] * 6


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::tfbayes.errors.InferenceWarning")
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_terms_that_cancel_in_float32_are_flagged(dtype):
    y = np.random.default_rng(0).poisson(1e6, 60).astype(dtype)

    def log_prob(eta):
        return tf.reduce_sum(y * eta - tf.exp(eta) - tf.math.lgamma(y + 1)) - eta**2 / 200

    fit = tb.sample(tb.Target(log_prob, 13.8, dtype=dtype), num_draws=500, seed=0)
    assert ("precision" in fit.diagnostics.codes) == (dtype == "float32")
    assert dtype == "float32" or fit.mean() == pytest.approx(np.log(y.mean()), abs=2e-5)
