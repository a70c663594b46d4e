"""Two laws: a result has one predictor, and a linear model has one posterior in any form."""

import functools

import keras
import numpy as np
import pandas as pd
import pytest
import scipy.special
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


def exact_posterior(prior):
    covariance = np.linalg.inv(DESIGN.T @ DESIGN / NOISE**2 + np.eye(3) / prior**2)
    return covariance @ DESIGN.T @ Y / NOISE**2, np.sqrt(np.diag(covariance))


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


def grouped():
    return tb.regression("z ~ a + b + (1 | g)", TABLE), TABLE, TABLE["z"].to_numpy()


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


LINEAR_MODELS = [formula, linear, written, target, line]
MODELS = [formula, linear, written, line, grouped, curved, classifier]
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
            (linear, "metropolis_hastings"),
            (written, "rejection_sample"),
            (written, "smc_sample"),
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
