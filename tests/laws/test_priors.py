"""Default priors: they ignore origins and units, are weak, and never decide the answer unseen."""

import numpy as np
import pandas as pd
import pytest
import scipy.optimize
import scipy.special
import scipy.stats
import tensorflow as tf
import tensorflow_probability as tfp

import tfbayes as tb
from tests.laws.test_rows import CALLS
from tfbayes.formulas.terms import TERMS
from tfbayes.likelihoods.families import FAMILIES
from tfbayes.models.target import as_problem

tfd = tfp.distributions
# Laplace's method is here the cheapest way to an answer, and its own fit is not on trial.
pytestmark = pytest.mark.filterwarnings("ignore:The fit does not match")
each_family = pytest.mark.parametrize(
    "name", [name for name, each in FAMILIES.items() if each.suits_formulas]
)
NEEDED = {"trials": 7, "cutpoints": [-0.5, 0.7], "scale": 0.5, "baseline": [1, 2, 1.5]}


def laplace(model):
    return tb.fit_laplace(model, jit_compile=False, seed=0)


def simulated(name, count):
    """A table from the family's own distribution, whose columns are strongly correlated."""
    rng, family = np.random.default_rng(0), FAMILIES[name]
    x, kind = rng.normal(size=count), rng.integers(2, size=count)
    z, own = x + 0.01 * rng.normal(size=count), {}
    eta = 0.3 + 0.4 * x - 0.8 * x * kind + 30 * (z - x)
    for key, each in family.parameters.items():
        own[key] = np.float64(0.2 if each.link == "logit" else 4 if key != "noise_scale" else 0.5)
    if family.needs:
        own[family.needs] = np.array(NEEDED[family.needs], float)
    eta = np.c_[0 * eta, eta, -eta] if family.has_output_per_class else eta
    seed = tf.constant(rng.integers(2**31, size=2), tf.int32)
    y = family.distribution(tf.constant(eta), **own).sample(seed=seed).numpy()
    table = pd.DataFrame({"x": x, "z": z, "kind": np.array(["a", "b"])[kind], "y": y})
    options = {"family": name, "trials": 7 if family.needs == "trials" else None}
    return table.assign(g=np.arange(count) % 6), options


def fingerprint(model):
    """The prior and the rows' likelihoods at one point of the coordinates that methods use.

    Where the posterior predictions of two models agree, so do these.
    """
    problem = as_problem(model)
    free = problem.layout.free.from_columns(0.7 * np.cos(np.arange(problem.layout.size)))
    # The coordinates of a level's effects are the same only up to a rotation.
    free |= {name: 0 * value for name, value in free.items() if name.split("_")[-1] == "g"}
    point = tf.constant(problem.layout.free.to_columns(free))
    values, log_det = problem.layout.constrain_with_log_det(point)
    rows = problem.observed.likelihood.log_prob(values, problem.data).numpy()
    return np.r_[problem.parameters.log_prior(values, problem.data["constants"]) + log_det, rows]


# A family with excess zeros joins two that are tried without it.
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.slow] * name.startswith(("hurdle", "zero")))
        for name, each in FAMILIES.items()
        if each.suits_formulas
    ],
)
def test_origin_and_units_change_no_prediction(name):
    table, options = simulated(name, 120)
    own = [f"{key} ~ x * kind" for key in FAMILIES[name].parameters][:1]
    formulas = ["y ~ x * kind + z + I(x**2) + (x | g)", *own]
    moved = table.assign(x=2015 + 3 * table["x"], z=1e-4 * table["z"] - 7)
    first, second = (fingerprint(tb.regression(formulas, k, **options)) for k in (table, moved))
    np.testing.assert_allclose(first, second, atol=1e-3)


def test_scaling_a_gaussian_response_scales_the_predictions():
    table, formula = simulated("gaussian", 120)[0], "y ~ x * kind + s(z, k=5) + (x | g)"
    first = fingerprint(tb.regression(formula, table))
    second = fingerprint(tb.regression(formula, table.assign(y=1e3 * table["y"] - 5e4)))
    second[1:] += np.log(1e3)
    np.testing.assert_allclose(first, second, atol=1e-4)


@pytest.mark.parametrize("name", [name for name, kind in TERMS.items() if hasattr(kind, "usage")])
def test_origin_and_units_change_nothing_of_a_process(name):
    table = simulated("gaussian", 30)[0].assign(t=range(30), g=[*"uvw"] * 10)
    formula = f"y ~ x + {CALLS.get(name, f'{name}(x, z)')}"
    moved = table.assign(x=2015 + 3 * table["x"], z=1e-4 * table["z"] - 7, t=table["t"] + 1990)
    first, second = (fingerprint(tb.regression(formula, k)) for k in (table, moved))
    np.testing.assert_allclose(first, second, 1e-5, 1e-3)


def test_a_model_that_does_depend_on_the_origin_is_told_apart():
    table = simulated("gaussian", 120)[0]
    first, second = (tb.regression("y ~ x:z", k) for k in (table, table.assign(x=table["x"] + 9)))
    assert np.abs(fingerprint(first) - fingerprint(second)).max() > 0.1


@pytest.mark.slow
@each_family
def test_defaults_are_weak(name):
    table, options = simulated(name, 2000)
    model = tb.regression("y ~ x * kind + z", table.assign(x=table["x"] + 2015), **options)
    problem, fit = as_problem(model), laplace(model)

    @tf.function(autograph=False)
    def cost(point):
        values = problem.layout.constrain(point)
        total = -tf.reduce_sum(problem.observed.likelihood.log_prob(values, problem.data))
        return total, tf.gradients(total, point)[0]

    best = scipy.optimize.minimize(lambda k: [*map(np.array, cost(k))], problem.start, jac=True)
    gaps = problem.layout.constrain(best.x)["coefficients"] - fit.mean()["coefficients"]
    assert np.all(np.abs(gaps) < 0.25 * np.sqrt(fit.variance()["coefficients"]))
    assert "prior_conflict" not in fit.diagnostics.codes


@pytest.fixture(scope="module")
def trends():
    year, south = np.repeat(np.arange(2010, 2021), 12), np.arange(132) % 2
    y = (0.5 - south) * (year - 2015) + np.random.default_rng(0).normal(size=132)
    return pd.DataFrame({"year": year, "south": south, "both": year * south, "y": y})


@pytest.mark.parametrize(
    "build",
    [
        lambda table: tb.regression("y ~ year * south", table),
        lambda table: tb.regression(
            "y ~ year * south", table, priors={"coefficients[year]": tfd.Normal(0, 5)}
        ),
        lambda table: tb.linear_regression(table[["year", "south", "both"]], table["y"]),
    ],
)
def test_a_difference_in_trends_is_that_of_least_squares(build, trends):
    x = np.c_[np.ones(132), trends[["year", "south", "both"]]]
    fit = laplace(build(trends))
    exact = np.linalg.lstsq(x, trends["y"])[0][1:]
    np.testing.assert_allclose(fit.mean()["coefficients"], exact, rtol=1e-3)
    assert np.sqrt(fit.variance()["coefficients"][2]) == pytest.approx(0.055, rel=0.2)
    assert "prior_conflict" not in fit.diagnostics.codes


@pytest.mark.parametrize("priors", [{}, {"coefficients[year:south]": tfd.Normal(-1, 0.3)}])
def test_the_prior_is_zellners_given_the_users_and_its_draws_are_its_own(priors, trends):
    problem = as_problem(tb.regression("y ~ year * south", trends, priors=priors))
    fixed = problem.structure.main[0].fixed
    draws = fixed.sample_prior(4000, tf.constant([0, 1]), {})
    x, width = trends[["year", "south", "both"]].to_numpy(), 10 * trends["y"].std(ddof=0)
    heights = draws["intercept"].numpy()[:, None] + draws["coefficients"].numpy() @ x.T
    assert heights.var(0).mean() == pytest.approx((4 - len(priors)) * width**2, rel=0.08)

    slopes, precision = draws["coefficients"][0].numpy(), np.cov(x.T, ddof=0) / width**2
    exact = 0.5 * (np.linalg.slogdet(precision / (2 * np.pi))[1] - slopes @ precision @ slopes)
    exact += scipy.stats.norm.logpdf(heights[0].mean(), trends["y"].mean(), width)
    if priors:
        exact -= scipy.stats.norm.logpdf(slopes[2], 0, np.linalg.inv(precision)[2, 2] ** 0.5)
        exact += scipy.stats.norm.logpdf(slopes[2], -1, np.float32(0.3))
    assert float(fixed.log_prior({k: v[0] for k, v in draws.items()})) == pytest.approx(exact, 1e-5)


def test_dependent_columns_predict_as_the_rest_do(trends):
    with pytest.warns(UserWarning, match="sums of the others"):
        model = tb.regression("y ~ year * south + I(1 - south) + c", trends.assign(c=0.1))
    x = np.c_[np.ones(132), trends[["year", "south", "both"]]]
    found = laplace(model).predict(trends.assign(c=0.1)).mean()
    np.testing.assert_allclose(found, x @ np.linalg.lstsq(x, trends["y"])[0], atol=1e-3)


@pytest.mark.slow
def test_more_columns_than_rows_give_the_exact_posterior():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(x := rng.normal(size=(20, 40))).add_prefix("x")
    y = x[:, 0] + rng.normal(size=20)
    result = tb.sample(tb.regression(f"y ~ {' + '.join(table)}", table.assign(y=y)), seed=0)
    assert result.diagnostics.ok
    white, noise = (x - x.mean(0)) / x.std(0), np.linspace(0.005, 12, 1200) * y.std()
    values, axes = np.linalg.eigh(100 * y.var() * (1 + white @ white.T))
    sds = np.sqrt(values + noise[:, None] ** 2)
    log_prob = scipy.stats.norm.logpdf((y - y.mean()) @ axes, 0, sds).sum(1) - noise / y.std()
    exact = scipy.special.softmax(log_prob) @ noise
    assert result.mean()["noise_scale"] == pytest.approx(exact, rel=0.1)


def test_thousands_of_columns_cost_no_more_than_the_rows():
    x = np.random.default_rng(0).normal(size=(30, 5000))
    constants = as_problem(tb.linear_regression(x, x[:, 0])).data["constants"]
    assert sum(np.size(each) for each in constants.values()) < x.size


def test_separation_is_tamed():
    x = np.linspace(-1, 1, 30)
    fit = laplace(tb.regression("y ~ x", {"x": x, "y": x > 0}, family="bernoulli"))
    assert 3 < fit.mean()["coefficients"][0] < 30
    assert "prior_conflict" not in fit.diagnostics.codes
    assert "coefficients[x]" in fit.diagnostics.unchecked[0]


@pytest.mark.parametrize("method", [laplace, pytest.param(tb.sample, marks=pytest.mark.slow)])
def test_a_default_prior_that_pulls_against_the_data_is_named(method):
    # One far row makes sd(x) large, and so the default prior narrow.
    rng = np.random.default_rng(0)
    x = np.r_[rng.normal(size=399), 500]
    table = {"x": x, "y": rng.random(400) < scipy.special.expit(2 * x)}
    with pytest.warns(tb.InferenceWarning, match=r"default prior of coefficients\[x\], Normal"):
        result = method(tb.regression("y ~ x", table, family="bernoulli"))
    assert "prior_conflict" in result.diagnostics.codes
    wide = {"coefficients": tfd.Normal(0, 10), "intercept": tfd.Normal(0, 10)}
    fit = laplace(tb.regression("y ~ x", table, family="bernoulli", priors=wide))
    assert "prior_conflict" not in fit.diagnostics.codes
    assert fit.mean()["coefficients"][0] > result.mean()["coefficients"][0] + 0.3


def test_a_default_prior_that_holds_a_scale_down_is_named():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"g": np.arange(200) % 20})
    effects = 12 * scipy.stats.norm.ppf((table["g"] + 0.5) / 20)
    table["y"] = rng.gamma(5, np.exp(effects) / 5)
    with pytest.warns(tb.InferenceWarning, match=r"default prior of g_scale\[intercept\], Half"):
        laplace(tb.regression("y ~ (1 | g)", table, family="gamma"))


@pytest.mark.parametrize(("groups", "size"), [(400, 2), (40, 40)])
def test_laplace_fails_where_groups_are_too_small_for_it(groups, size):
    rng, g = np.random.default_rng(0), np.arange(groups).repeat(size)
    y = rng.random(len(g)) < scipy.special.expit(rng.normal(0, 2 if size == 2 else 1, groups))[g]
    fit = laplace(tb.regression("y ~ (1 | g)", {"g": g, "y": y}, family="bernoulli"))
    assert fit.diagnostics.codes == ["fit_mismatch"] * (size == 2)


def test_laplace_gives_the_mean_of_skewed_effects_and_not_their_mode():
    rng, g = np.random.default_rng(0), np.arange(300)
    y = rng.poisson(np.exp(1 + rng.normal(0, 0.7, 300)))
    priors = {"g_scale": tfd.LogNormal(np.log(0.7), 0.001)}
    fit = laplace(tb.regression("y ~ (1 | g)", {"g": g, "y": y}, family="poisson", priors=priors))
    grid, (nodes, weights) = np.linspace(0.5, 1.5, 101), scipy.special.roots_hermitenorm(60)
    rates = np.exp(grid[:, None, None] + 0.7 * nodes)
    log_prob = np.log(scipy.stats.poisson.pmf(y[:, None], rates) @ weights).sum(1)
    exact, sd = scipy.special.softmax(log_prob) @ grid, np.sqrt(fit.variance()["intercept"])
    assert abs(fit.mean()["intercept"] - exact) < 0.3 * sd
    assert abs(fit.info["mode"]["intercept"] - exact) > sd
