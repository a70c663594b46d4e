"""Two laws: a result has one predictor, and a linear model has one posterior in any form."""

import functools

import keras
import numpy as np
import pandas as pd
import pytest
import scipy.special
import scipy.stats
import tensorflow as tf
import tensorflow_probability as tfp

import tfbayes as tb

tfd = tfp.distributions

ROWS, NOISE, PRIOR = 80, 0.5, 0.3
RNG = np.random.default_rng(0)
X = RNG.multivariate_normal([0.5, 0], [[1, 0.7], [0.7, 1]], ROWS)
Y = 0.3 + X @ [1.0, -0.5] + NOISE * RNG.normal(size=ROWS)
TABLE = pd.DataFrame({"a": X[:, 0], "b": X[:, 1], "g": np.arange(ROWS) % 8, "y": Y})
TABLE["z"] = Y + RNG.normal(size=8)[TABLE["g"]]
DESIGN = np.column_stack([X, np.ones(ROWS)])


def exact_normal(prior=PRIOR, rows=slice(None)):
    covariance = np.linalg.inv(DESIGN[rows].T @ DESIGN[rows] / NOISE**2 + np.eye(3) / prior**2)
    return covariance @ DESIGN[rows].T @ Y[rows] / NOISE**2, covariance


def exact_posterior(prior):
    mean, covariance = exact_normal(prior)
    return mean, np.sqrt(np.diag(covariance))


def normal(sd, *shape):
    return tfd.Normal(np.zeros(shape), np.float64(sd))


def formula():
    pinned = tfd.LogNormal(np.log(NOISE), 1e-3)
    priors = {"coefficients": normal(PRIOR), "intercept": normal(PRIOR), "noise_scale": pinned}
    return tb.regression("y ~ a + b", TABLE, priors=priors), TABLE, Y


def linear():
    return tb.linear_regression(X, Y, prior_scale=PRIOR, noise_scale=NOISE), X, Y


def written():
    def likelihood(p, x):
        return tfd.Normal(tf.linalg.matvec(x, p["coefficients"]) + p["intercept"], NOISE)

    return (
        tb.Model({"coefficients": normal(PRIOR, 2), "intercept": normal(PRIOR)}, likelihood, X, Y),
        X,
        Y,
    )


def joint():
    def build(x):
        def y(coefficients, intercept):
            return tfd.Normal(tf.linalg.matvec(x, coefficients) + intercept, NOISE)

        prior = {"coefficients": normal(PRIOR, 2), "intercept": normal(PRIOR)}
        return tfd.JointDistributionNamedAutoBatched(prior | {"y": y})

    return tb.joint_model(build, X, Y), X, Y


def target():
    def log_prob(p):
        errors = Y - tf.linalg.matvec(X, p["coefficients"]) - p["intercept"]
        squares = tf.reduce_sum(p["coefficients"] ** 2) + p["intercept"] ** 2
        return -0.5 * (tf.reduce_sum(errors**2) / NOISE**2 + squares / PRIOR**2)

    return tb.Target(log_prob, {"coefficients": np.zeros(2), "intercept": np.float64(0)}), None, Y


def line():
    keras.utils.set_random_seed(0)
    network = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1, name="line")])
    return tb.neural_network(network, X, Y, prior_scale=PRIOR, noise_scale=NOISE), X, Y


def continued():
    """The same line, with its fit of the first rows as the prior."""
    network = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1, name="line")])
    first = tb.neural_network(network, X[:30], Y[:30], prior_scale=PRIOR, noise_scale=NOISE)
    prior = tb.fit_laplace(first, jit_compile=False)
    return tb.neural_network(network, X[30:], Y[30:], prior=prior, noise_scale=NOISE), X, Y


def grouped():
    return tb.regression("z ~ a + b + (1 | g)", TABLE), TABLE, TABLE["z"].to_numpy()


def in_time():
    table = TABLE.assign(t=np.arange(ROWS) // 4)
    table["z"] = Y + 2 * np.sin(table["t"] / 2)
    return tb.regression("z ~ a + b + trend(t)", table), table, table["z"].to_numpy()


def nonlinear():
    formulas = ["z ~ height + gain * tanh(a / 4) + slope * b", "height ~ 1 + (1 | g)"]
    priors = {f"{name}_intercept": normal(10) for name in ("height", "gain", "slope")}
    model = tb.regression([*formulas, "gain + slope ~ 1"], TABLE, nonlinear=True, priors=priors)
    return model, TABLE, TABLE["z"].to_numpy()


def shrunk():
    return tb.regression("y ~ a + b + g", TABLE, priors={"coefficients": tb.horseshoe(1)}), TABLE, Y


def curved(activation=None, loss="mse", y=Y):
    """A hidden layer whose weights are near those that training would give."""
    body = [keras.layers.Dense(1, "tanh"), keras.layers.Dense(1, activation)]
    network = keras.Sequential([keras.Input((2,)), *body])
    network.set_weights([np.array(k) for k in ([[0.4], [-0.2]], [0.0], [[3.0]], [0.3])])
    network.compile(loss=loss)
    return tb.neural_network(network, X, y, prior_scale=2), X, y


def classifier():
    labels = np.random.default_rng(1).random(ROWS) < scipy.special.expit(0.3 + X @ [1.2, -0.6])
    return curved(lambda z: 1 / (1 + keras.ops.exp(-z)), "binary_crossentropy", 1.0 * labels)


LINEAR_MODELS = [formula, linear, written, joint, target, line, continued]
MODELS = [formula, linear, written, joint, line, grouped, curved, classifier]
METHODS = {
    "fit_laplace": {"jit_compile": False},
    "fit_vi": {"num_steps": 800},
    "sample": {"num_draws": 500, "num_chains": 4},
    "metropolis_hastings": {"num_draws": 500, "num_chains": 8, "thin": 8},
    "importance_sample": {"num_draws": 4000, "jit_compile": False},
    "rejection_sample": {"num_draws": 2000, "jit_compile": False},
    "smc_sample": {"num_draws": 2000},
}
# Every kind of model takes the quickest method. Each other method takes one kind.
PAIRS = [
    *((build, "fit_laplace") for build in MODELS),
    (written, "importance_sample"),
    *(
        pytest.param(*pair, marks=pytest.mark.slow)
        for pair in [
            (line, "fit_vi"),
            (curved, "sample"),
            (in_time, "sample"),
            (nonlinear, "sample"),
            (shrunk, "sample"),
            (in_time, "fit_laplace"),
            (linear, "metropolis_hastings"),
            (written, "rejection_sample"),
            (written, "smc_sample"),
            (joint, "smc_sample"),
        ]
    ),
]


@functools.cache
def fitted(build, method):
    model, x, y = build()
    return getattr(tb, method)(model, seed=0, **METHODS[method]), model, x, y


def in_order(values):
    """The two coefficients and the intercept."""
    names = ("coefficients", "intercept") if "intercept" in values else ("line.kernel", "line.bias")
    return np.concatenate([values[name] for name in names], None)


@pytest.mark.parametrize("build", LINEAR_MODELS)
def test_a_linear_model_has_one_posterior(build):
    result, (mean, sd) = fitted(build, "fit_laplace")[0], exact_posterior(PRIOR)
    assert result.diagnostics.ok
    assert np.abs((in_order(result.mean()) - mean) / sd).max() < 0.02
    np.testing.assert_allclose(np.sqrt(in_order(result.variance())), sd, rtol=0.01)
    assert np.abs((exact_posterior(2 * PRIOR)[0] - mean) / sd).max() > 0.5  # The prior matters.


def assert_agrees(mean, variance, wanted, num_draws):
    """Within five Monte Carlo errors of a mean of `num_draws` independent draws."""
    error = np.sqrt(wanted.epistemic_variance() / num_draws)
    assert np.all(np.abs(np.ravel(mean) - wanted.mean()) <= 5 * error + 1e-4)
    np.testing.assert_allclose(np.ravel(variance), wanted.variance(), 0.1)


def assert_answers_agree(result, x, y, wanted):
    """The answers are averages of the same prediction, with the result's verdict."""
    rows = result.average(by=pd.Series(np.arange(ROWS)))
    assert rows.diagnostics == result.diagnostics
    means = wanted.mean_draws(2000, seed=0)
    for mean, variance in ((rows.mean(), rows.variance()), (means.mean(0), means.var(0))):
        assert_agrees(mean, variance + wanted.aleatoric_variance(), wanted, 1000)
        np.testing.assert_allclose(variance, wanted.epistemic_variance(), 0.2)
    column, moved = ("a", x.assign(a=x["a"] + 1)) if hasattr(x, "assign") else (0, x + [1, 0])
    change = result.contrast(column)
    gain = result.predict(moved).mean().mean() - wanted.mean().mean()
    assert abs(change.mean() - gain) < 5 * np.sqrt(change.variance() / 1000) < gain / 10
    below = (wanted.sample(2000, seed=0) <= y).mean(0)
    np.testing.assert_allclose(wanted.cdf(y), below, atol=5 * np.sqrt(0.25 / 2000))
    explained = means.var(1) / (means.var(1) + (y - means).var(1))
    assert result.r2().mean() == pytest.approx(explained.mean(), abs=0.15 * explained.std())


def quick_or_slow(build, method):
    return pytest.param(build, method, marks=[pytest.mark.slow] * (method != "fit_laplace"))


@pytest.mark.parametrize(
    ("build", "method"),
    [
        quick_or_slow(build, method)
        for build in (formula, written, joint, line)
        for method in ("fit_laplace", "sample", "importance_sample")
    ],
)
def test_a_linear_models_answers_have_closed_forms(build, method):
    (result, model, x, _), (mean, covariance) = fitted(build, "fit_laplace"), exact_normal()
    result = result if method == "fit_laplace" else getattr(tb, method)(model, seed=0)
    ess = min(result.info.get("ess", 4000), 4000)
    assert result.diagnostics.ok and ess > 500

    def assert_linear(found_mean, found_variance, matrix):
        sd = np.sqrt(np.einsum("...i,ij,...j", matrix, covariance, matrix))
        assert np.all(np.abs(found_mean - matrix @ mean) < 5 * sd / ess**0.5)
        np.testing.assert_allclose(np.sqrt(found_variance), sd, 5 / ess**0.5)

    column, weights, half = "a" if x is TABLE else 0, np.exp(X[:, 0]), X[:, 1] > 0
    halves = [np.average(DESIGN[k], 0, weights[k]) for k in (~half, half)]
    for answer, matrix in [
        (result.average(), DESIGN.mean(0)),
        (result.average(x, by=half, weights=weights), np.array(halves)),
        (result.contrast(column), np.eye(3)[0]),
        (result.contrast(column, [1, 3, -0.5]), np.outer([2, -1.5], np.eye(3)[0])),
        (result.slope(column), np.eye(3)[0]),
    ]:
        assert_linear(answer.mean(), answer.variance(), matrix)
    with pytest.raises(AssertionError):
        assert_linear(result.average().mean(), result.average().variance(), halves[0])
    prediction = result.predict(x)
    totals = prediction.mean_draws(4000, seed=0).sum(1)  # Right only if the rows are drawn jointly.
    assert_linear(totals.mean(), totals.var(), DESIGN.sum(0))
    sd = np.sqrt(np.einsum("ni,ij,nj->n", DESIGN, covariance, DESIGN) + NOISE**2)
    for y in (Y, 0.5):
        exact = scipy.stats.norm.cdf(y, DESIGN @ mean, sd)
        np.testing.assert_allclose(prediction.cdf(y), exact, atol=0.5 / ess**0.5)


@pytest.mark.parametrize(
    "build",
    [
        pytest.param(formula, marks=pytest.mark.slow),
        linear,
        written,
        pytest.param(joint, marks=pytest.mark.slow),
        pytest.param(line, marks=pytest.mark.slow),
    ],
)
def test_a_linear_models_folds_have_closed_forms(build):
    folds, (exact, seen) = np.arange(ROWS) % 2, np.zeros((2, ROWS))
    for held in (folds == 0, folds == 1):
        mean, covariance = exact_normal(rows=~held)
        sd = np.sqrt(np.einsum("ni,ij,nj->n", DESIGN, covariance, DESIGN) + NOISE**2)
        densities = scipy.stats.norm.logpdf(Y, DESIGN @ mean, sd)
        exact[held], seen[~held] = densities[held], densities[~held]
    result = fitted(build, "fit_laplace")[0]
    found = tb.cross_validate(result, groups=folds, seed=0)
    assert found.diagnostics.ok
    assert found.p_loo == pytest.approx(np.sum(seen - exact), abs=0.3)
    np.testing.assert_allclose(found.pointwise, exact, 0.02, 0.02)
    assert np.abs(result.loo().pointwise - exact).max() > 0.2


@pytest.mark.filterwarnings("ignore::tfbayes.InferenceWarning")
@pytest.mark.parametrize(("build", "method"), PAIRS)
def test_a_result_has_one_predictor(build, method, tmp_path):
    result, model, x, y = fitted(build, method)
    wanted = result.predict(x)

    result.save(tmp_path / "result")
    loaded = tb.load(tmp_path / "result", model).predict(x)
    np.testing.assert_allclose(loaded.mean(), wanted.mean(), 1e-5, 1e-6)
    np.testing.assert_allclose(loaded.variance(), wanted.variance(), 1e-5)

    if isinstance(result, tb.Approximation):
        drawn = result.sample(4000, seed=1).predict(x)
        assert_agrees(drawn.mean(), drawn.variance(), wanted, 2000)
        np.testing.assert_allclose(drawn.epistemic_variance(), wanted.epistemic_variance(), 0.2)

    assert_answers_agree(result, x, y, wanted)

    exported = result.to_arviz()
    replicates = exported["posterior_predictive"]["y"].values.reshape(-1, ROWS)
    z = (replicates.mean(0) - wanted.mean()) / np.sqrt(wanted.variance() / len(replicates))
    assert np.abs(z).max() < 5
    assert np.mean(replicates.var(0) / wanted.variance()) == pytest.approx(1, abs=0.05)
    pointwise = exported["log_likelihood"]["y"].values.reshape(-1, ROWS)
    in_sample = scipy.special.logsumexp(pointwise, 0, 1 / len(pointwise))
    np.testing.assert_allclose(in_sample, wanted.log_prob(y), 0.05, 0.03)
    left_out = -scipy.special.logsumexp(-pointwise, 0, 1 / len(pointwise))
    assert result.loo().elpd == pytest.approx(left_out.sum(), abs=1)
    assert in_sample.sum() - left_out.sum() > 2  # So the tolerance tells the two apart.

    if "num_weights" in result.info:
        served = result.to_keras(num_draws=2000)(x)
        mean, variance = served if isinstance(served, list) else (served, served * (1 - served))
        assert_agrees(mean, variance, wanted, 500)
        drawn = result.to_keras(sample=1)(x)
        np.testing.assert_allclose(drawn, wanted.mean_draws(1, seed=1)[0], 1e-4, 1e-5)
