"""Every family recovers known parameters, and the coordinates change no density."""

import numpy as np
import pandas as pd
import pytest
import scipy.special
import scipy.stats
import tensorflow as tf
import tensorflow_probability as tfp

import tfbayes as tb
from tfbayes.likelihoods import families
from tfbayes.models.target import as_problem

tfd, expit = tfp.distributions, scipy.special.expit
ROWS = 4000


def ordinal(rng, eta):
    return (eta[:, None] - 0.5 + rng.logistic(size=(ROWS, 1)) > [-1, 0.7]).sum(1)


def categorical(rng, eta):
    return np.argmax(np.c_[0 * eta, eta, -eta] + rng.gumbel(size=(ROWS, 3)), 1)


def positive(simulate):
    """Draw again wherever the count is 0."""

    def draw(rng, eta):
        y = simulate(rng, eta)
        while not y.all():
            y = np.where(y > 0, y, simulate(rng, eta))
        return y

    return draw


def with_zeros(name, change=lambda simulate: simulate):
    simulate, own = FAMILIES[name]

    def draw(rng, eta):
        return change(simulate)(rng, eta) * (rng.random(ROWS) > 0.3)

    return draw, own | {"zero_probability": 0.3}


def zero_one(rng, eta):
    return np.where(rng.random(ROWS) < 0.3, rng.random(ROWS) < 0.4, FAMILIES["beta"][0](rng, eta))


# For eta = 0.5 + 0.8 x: a simulation, and the truth that differs from that.
FAMILIES = {
    "gaussian": (lambda rng, eta: rng.normal(eta, 2), {"noise_scale": 2}),
    "student": (lambda rng, eta: eta + 2 * rng.standard_t(4, ROWS), {"noise_scale": 2, "df": 4}),
    "lognormal": (lambda rng, eta: rng.lognormal(eta, 0.5), {"noise_scale": 0.5}),
    "gamma": (lambda rng, eta: rng.gamma(3, np.exp(eta) / 3), {"shape": 3}),
    "weibull": (lambda rng, eta: np.exp(eta) * rng.weibull(1.5, ROWS), {"shape": 1.5}),
    "beta": (lambda rng, eta: rng.beta(20 * expit(eta), 20 * expit(-eta)), {"shape": 20}),
    "bernoulli": (lambda rng, eta: np.where(rng.random(ROWS) < expit(eta), "yes", "no"), {}),
    "binomial": (lambda rng, eta: rng.binomial(7, expit(eta)), {}),
    "poisson": (lambda rng, eta: rng.poisson(np.exp(eta)), {}),
    "negative_binomial": (
        lambda rng, eta: rng.negative_binomial(2, 2 / (2 + np.exp(eta))),
        {"shape": 2},
    ),
    "zero_inflated_poisson": (
        lambda rng, eta: rng.poisson(np.exp(eta)) * (rng.random(ROWS) > 0.3),
        {"zero_probability": 0.3},
    ),
    "ordinal": (ordinal, {"cutpoints": [-1, 0.7], "intercept": None}),
    "categorical": (categorical, {"intercept": [0.5, -0.5], "coefficients": [[0.8, -0.8]]}),
    "quantile": (lambda rng, eta: eta + rng.exponential(size=ROWS) - np.log(2), {}),
    "beta_binomial": (
        lambda rng, eta: rng.binomial(7, rng.beta(4 * expit(eta), 4 * expit(-eta))),
        {"shape": 4},
    ),
    "zero_one_inflated_beta": (
        zero_one,
        {"shape": 20, "zero_one_probability": 0.3, "one_probability": 0.4},
    ),
}
FAMILIES |= {
    "zero_inflated_negative_binomial": with_zeros("negative_binomial"),
    "hurdle_poisson": with_zeros("poisson", positive),
    "hurdle_negative_binomial": with_zeros("negative_binomial", positive),
    "hurdle_gamma": with_zeros("gamma"),
    "hurdle_lognormal": with_zeros("lognormal"),
}


# A Cox model's parameters depend on its knots, so `test_survival.py` recovers those.
@pytest.mark.slow
@pytest.mark.parametrize(
    "family",
    [name for name, each in families.FAMILIES.items() if each.suits_formulas and name != "cox"],
)
def test_a_family_recovers_its_parameters(family):
    rng, (simulate, own) = np.random.default_rng(0), FAMILIES[family]
    x = rng.normal(0.5, 1, ROWS)
    table = pd.DataFrame({"x": x, "y": simulate(rng, 0.5 + 0.8 * x)})
    model = tb.regression(
        "y ~ x", table, family=family, trials=7 if family in ("binomial", "beta_binomial") else None
    )
    fit = tb.fit_laplace(model, seed=0)
    truth = {k: v for k, v in ({"intercept": 0.5, "coefficients": [0.8]} | own).items() if v}
    assert set(fit.mean()) == set(truth)
    for name, value in truth.items():
        sd = np.sqrt(fit.variance()[name])
        assert np.all(np.abs(fit.mean()[name] - value) < 4 * sd), name
        assert np.all(sd < 0.12 * np.abs(value)), name
    prediction = fit.predict(table[:1000], num_draws=20)
    y = table["y"][:1000]
    if families.FAMILIES[family].classes:
        assert prediction.score(y)["ece"] < 0.08
        return
    draws = prediction.sample(300, seed=0)
    low, high = np.quantile(draws, [0.05, 0.95], 0)
    assert np.mean((low <= y) & (y <= high)) > 0.86
    errors = draws - prediction.mean()
    assert abs(errors.mean()) < 5 * np.sqrt(prediction.variance().mean() / draws.size)
    assert np.mean(errors**2 / prediction.variance()) == pytest.approx(1, 0.1)


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(3, 1, (60, 3)), columns=["x", "z", "w"])
    frame = frame.assign(g=rng.integers(4, size=60), h=rng.choice(["a", "b", "c"], 60))
    return frame.assign(y=frame["x"] + frame["g"] + rng.normal(size=60), k=rng.integers(3, size=60))


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        (["y ~ x + s(w, k=6) + (x + z | g) + (0 + w | g) + (x || h)", "noise_scale ~ (1 | h)"], {}),
        (
            "y ~ x + z + (1 | g)",
            {"priors": {"coefficients[x]": tfd.HalfNormal(2), "g_scale": tfd.Uniform(0, 5)}},
        ),
        ("k ~ x + (1 | g)", {"family": "ordinal"}),
        ("k ~ x + (1 | g)", {"family": "categorical"}),
    ],
)
def test_the_coordinates_have_the_jacobian_that_they_claim(formula, options, table):
    layout = as_problem(tb.regression(formula, table, **options)).layout
    point = np.random.default_rng(0).normal(size=layout.size)
    np.testing.assert_allclose(layout.unconstrain(layout.constrain(point)), point, atol=1e-7)
    steps = 1e-5 * np.concatenate([np.eye(layout.size), -np.eye(layout.size)])
    values = layout.constrain(tf.constant(point + steps))
    below = {k: np.tril(v, -1) for k, v in values.items() if k.endswith("correlation")}
    ahead, behind = np.split(layout.schema.to_columns(values | below), 2)
    volume = np.log(np.linalg.svd((ahead - behind) / 2e-5, compute_uv=False)).sum()
    assert float(layout.log_det(point)) == pytest.approx(volume, abs=1e-5)


def test_the_density_is_the_one_that_the_priors_describe(table):
    priors = {
        "intercept": tfd.Normal(1, 3),
        "coefficients": tfd.StudentT(3, 0, 2),
        "g_scale": tfd.Exponential([1, 2, 3]),
        "g_correlation": tfd.LKJ(3, 1.5),
        "noise_scale": tfd.HalfNormal(2),
    }
    model = tb.regression("y ~ x + (x + z | g)", table, priors=priors)
    problem, stats = as_problem(model), scipy.stats
    point = np.random.default_rng(0).normal(size=problem.layout.size)
    v = {name: value.numpy() for name, value in problem.layout.constrain(point).items()}
    own = v["g"][table["g"]]
    mean = (
        v["intercept"]
        + v["coefficients"][0] * table["x"]
        + own[:, 0]
        + (own[:, 1:] * table[["x", "z"]]).sum(axis=1)
    )
    terms = [
        stats.norm.logpdf(table["y"], mean, v["noise_scale"]),
        stats.norm.logpdf(v["intercept"], 1, 3),
        stats.t.logpdf(v["coefficients"], 3, 0, 2),
        stats.expon.logpdf(v["g_scale"], scale=[1, 1 / 2, 1 / 3]),
        tfd.LKJ(3, np.float64(1.5)).log_prob(v["g_correlation"]),
        stats.halfnorm.logpdf(v["noise_scale"], scale=2),
        stats.multivariate_normal.logpdf(
            v["g"], cov=v["g_correlation"] * np.outer(v["g_scale"], v["g_scale"])
        ),
    ]
    assert float(problem.log_prob(v, problem.data)) == pytest.approx(sum(map(np.sum, terms)))
    assert "g_scale ~ Exponential(rate=[1, 2, 3])" in repr(model)
    variance = model.prior_predictive(pd.DataFrame({"x": [0], "z": 0, "g": 0}), seed=0).variance()
    assert variance[0] == pytest.approx(9 + 2 + 4, rel=0.15)
