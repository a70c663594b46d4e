"""Power-scaling sensitivity against arviz-stats and against exact refits."""

import numpy as np
import pandas as pd
import pytest
import scipy.stats
import tensorflow_probability as tfp
from arviz_stats.base import array_stats

import tfbayes as tb
from tests.results import handmade

tfd = tfp.distributions
Y = 5 + scipy.stats.norm.ppf((np.arange(20) + 0.5) / 20)
SCORES = scipy.stats.norm.ppf((np.arange(4000) + 0.5) / 4000)


def exact(sd, prior=1.0, likelihood=1.0):
    """The posterior of a normal mean, with the prior and the likelihood raised to powers."""
    precision = prior / sd**2 + likelihood * len(Y)
    return scipy.stats.norm(likelihood * Y.sum() / precision, precision**-0.5)


def fitted(sd, width=1.0):
    """Exact draws or, with another `width`, weighted ones."""
    model = tb.Model(tfd.Normal(np.float64(0), sd), lambda mean, x: tfd.Normal(mean, 1), None, Y)
    draws = exact(sd).mean() + width * exact(sd).std() * SCORES
    log_weights = None if width == 1 else (1 - width**2) * SCORES[None] ** 2 / 2
    return handmade.posterior(model, draws[None, :, None], log_weights)


@pytest.mark.parametrize(("sd", "diagnosis"), [(0.3, "prior-data conflict"), (100, "-")])
def test_a_tight_prior_far_from_the_data_is_told_from_a_weak_one(sd, diagnosis):
    fit = fitted(sd)
    found, draws = fit.sensitivity().loc["x"], fit.draws[0]
    assert found["diagnosis"] == diagnosis
    for part in ("prior", "likelihood"):
        moved = [
            exact(sd, **{part: k}).logpdf(draws) - exact(sd).logpdf(draws) for k in (0.99, 1.01)
        ]
        refits = array_stats.power_scale_sense(draws[None], *np.exp(moved)[:, None], 0.99, 1.01)
        assert found[part] == pytest.approx(refits, rel=0.03)
        assert fitted(sd, 1.2).sensitivity().loc["x", part] == pytest.approx(refits, rel=0.15)


@pytest.mark.slow
def test_a_hierarchy_is_judged_by_its_top_priors_which_arviz_gets_too():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"g": np.arange(200) % 20})
    table["y"] = rng.normal(size=20)[table["g"]] + rng.normal(size=200)
    priors = {
        "intercept": tfd.Normal(0.0, 10),
        "g_scale": tfd.HalfNormal(10.0),
        "noise_scale": tfd.HalfNormal(10.0),
    }
    fit = tb.fit_laplace(tb.regression("y ~ (1 | g)", table, priors=priors)).sample(2000, seed=0)
    assert set(fit.sensitivity()["diagnosis"]) == {"-"}
    exported, p = fit.to_arviz(by_row=False), fit.draws
    assert not any(hasattr(exported, name) for name in ("log_likelihood", "observed_data"))
    top = scipy.stats.halfnorm(0, 10).logpdf([p["g_scale"][..., 0], p["noise_scale"]]).sum(0)
    top += scipy.stats.norm(0, 10).logpdf(p["intercept"])
    effects = scipy.stats.norm(0, p["g_scale"]).logpdf(p["g"][..., 0]).sum(-1)
    np.testing.assert_allclose(exported["log_prior"]["prior"], top, 1e-6)
    np.testing.assert_allclose(exported["log_prior"]["effects"], effects, 1e-6)


def test_a_wide_proposal_does_not_change_it():
    y, normal = np.random.default_rng(1).normal(1, 1, 20), tfp.distributions.Normal
    model = tb.Model(normal(np.float64(0), 0.6), lambda mean, x: normal(mean, 1), None, y)
    weighted = tb.importance_sample(model, normal(np.float64(0), 3), num_draws=40_000, seed=0)
    found, expected = (k.sensitivity() for k in (weighted, tb.sample(model, seed=0)))
    np.testing.assert_allclose(found.iloc[0, :2].tolist(), expected.iloc[0, :2].tolist(), rtol=0.2)
