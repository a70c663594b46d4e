"""Curvature, evidence and predictions against dense algebra, and a classifier of real images."""

import subprocess
import sys

import keras
import numpy as np
import pytest
import scipy.linalg
import scipy.special
import scipy.stats
import tensorflow as tf
import tensorflow_probability as tfp
from sklearn.datasets import load_digits

import tfbayes as tb

pytestmark = pytest.mark.filterwarnings("ignore:The network fits its training rows no better")

RNG = np.random.default_rng(0)
X, X_NEW = RNG.normal(size=(300, 3)), RNG.normal(size=(5, 3))
PRIOR = 0.7


def tiny(outputs, activation=None):
    keras.utils.set_random_seed(0)
    shared = {"dtype": "float64", "bias_initializer": "random_normal"}
    hidden = keras.layers.Dense(4, "tanh", **shared)
    last = keras.layers.Dense(outputs, activation, **shared)
    return keras.Sequential([keras.Input((3,), dtype="float64"), hidden, last])


def dense_jacobian(network, x):
    """Outputs and [row, output, weight] slopes, written out for the tiny network."""
    first, shift, second, offset = network.get_weights()
    hidden, eye = np.tanh(x @ first + shift), np.eye(len(offset))
    back = np.einsum("nh,hc->nch", 1 - hidden**2, second)
    parts = [
        np.einsum("ni,nch->ncih", x, back),
        back,
        np.einsum("nh,ck->nchk", hidden, eye),
        np.broadcast_to(eye, (len(x), *eye.shape)),
    ]
    slopes = np.concatenate([part.reshape(len(x), len(eye), -1) for part in parts], -1)
    return hidden @ second + offset, slopes


def restricted(curvature, kind, shapes):
    """What `kind` keeps of the full matrix."""
    if kind != "kronecker":
        return curvature if kind == "full" else np.diag(np.diag(curvature))
    blocks, start = [], 0
    for shape in shapes:
        span = slice(start, start := start + np.prod(shape))
        block = curvature[span, span]
        four = block.reshape(2 * [*(1, *shape)[-2:]])
        basis = np.kron(*(np.linalg.eigh(np.einsum(t, four))[1] for t in ("iaja", "aiaj")))
        blocks.append(basis @ np.diag(np.diag(basis.T @ block @ basis)) @ basis.T)
    return scipy.linalg.block_diag(*blocks)


@pytest.mark.parametrize("kind", ["full", "kronecker", "diagonal"])
def test_gaussian_matches_dense_algebra(kind):
    network, noise, y = tiny(2), np.array([0.3, 0.6]), np.sin(X[:, :2])
    model = tb.neural_network(network, X, y, prior_scale=PRIOR, noise_scale=noise)
    fit = tb.fit_laplace(model, curvature=kind)

    outputs, slopes = dense_jacobian(network, X)
    whole = np.einsum("ncp,c,ncq->pq", slopes, noise**-2, slopes)
    shapes, weights = [w.shape for w in network.weights], network.get_weights()
    precision = restricted(whole, kind, shapes) + np.eye(len(whole)) / PRIOR**2
    covariance = np.linalg.inv(precision)
    evidence = (
        scipy.stats.norm.logpdf(y, outputs, noise).sum()
        - sum(np.square(w).sum() for w in weights) / (2 * PRIOR**2)
        - np.linalg.slogdet(precision * PRIOR**2)[1] / 2
    )
    np.testing.assert_allclose(fit.log_evidence.value, evidence, rtol=1e-9)
    variance = np.concatenate([part.ravel() for part in fit.variance().values()])
    np.testing.assert_allclose(variance, np.diag(covariance), rtol=1e-7)
    other = restricted(whole, "diagonal" if kind == "full" else "full", shapes)
    assert not np.allclose(variance, np.diag(np.linalg.inv(other + np.eye(26) / PRIOR**2)), 0.1)
    peak = np.linalg.slogdet(precision / (2 * np.pi))[1] / 2
    np.testing.assert_allclose(fit.distribution.log_prob(fit.mean()), peak, rtol=1e-7)

    mean, slopes = dense_jacobian(network, X_NEW)
    spread = slopes @ covariance @ slopes.swapaxes(1, 2)
    prediction = fit.predict(X_NEW)
    np.testing.assert_allclose(prediction.mean(), mean, rtol=1e-9)
    np.testing.assert_allclose(prediction.epistemic_variance(), np.einsum("ncc->nc", spread), 1e-7)
    normals = map(scipy.stats.multivariate_normal, mean, spread + np.diag(noise**2))
    expected = [normal.logpdf(row) for normal, row in zip(normals, X_NEW[:, :2], strict=True)]
    np.testing.assert_allclose(prediction.log_prob(X_NEW[:, :2]), expected, rtol=1e-7)


def test_draws_of_a_prediction_are_whole_functions():
    network = tiny(1)
    fit = tb.fit_laplace(
        tb.neural_network(network, X[:5], X[:5, 0], prior_scale=PRIOR, noise_scale=0.1)
    )
    seen, new = (dense_jacobian(network, x)[1][:, 0] for x in (X[:5], X_NEW))
    exact = new @ np.linalg.solve(seen.T @ seen / 0.01 + np.eye(21) / PRIOR**2, new.T)
    exact += 0.01 * np.eye(5)
    found = np.cov(fit.predict(X_NEW).sample(20_000, seed=0).T)
    error = np.sqrt((np.outer(np.diag(exact), np.diag(exact)) + exact**2) / 20_000)
    assert (np.abs(found - exact) < 4.5 * error).all()
    assert (np.abs(found - np.diag(np.diag(exact))) > 10 * error).any()


def softmax_curvature(outputs):
    p = scipy.special.softmax(outputs, -1)
    return p[:, :, None] * np.eye(3) - p[:, :, None] * p[:, None]


def scale_curvature(outputs):
    sd = np.logaddexp(0, outputs[:, 1]) + 1e-6
    both = np.stack([1 / sd**2, 2 * (scipy.special.expit(outputs[:, 1]) / sd) ** 2], 1)
    return both[:, :, None] * np.eye(2)


def poisson(outputs):
    return tfp.distributions.Poisson(log_rate=outputs)


@pytest.mark.parametrize(
    ("likelihood", "width", "activation", "curvature"),
    [
        ("categorical", 3, "softmax", softmax_curvature),
        ("bernoulli", 1, "sigmoid", lambda f: scipy.stats.logistic.pdf(f)[..., None]),
        ("heteroscedastic", 2, None, scale_curvature),
        (poisson, 1, None, lambda f: np.exp(f)[..., None]),
    ],
)
@pytest.mark.filterwarnings("ignore:The network tells the classes apart")  # It is untrained.
def test_other_likelihoods_match_dense_algebra(likelihood, width, activation, curvature):
    network, y = tiny(width, activation), (X[:, 0] > 0).astype(int)
    fit = tb.fit_laplace(tb.neural_network(network, X, y, likelihood=likelihood, prior_scale=PRIOR))
    outputs, slopes = dense_jacobian(network, X)  # Logits: the activation must not act twice.
    precision = np.einsum("ncp,nck,nkq->pq", slopes, curvature(outputs), slopes)
    covariance = np.linalg.inv(precision + np.eye(len(precision)) / PRIOR**2)
    variance = np.concatenate([part.ravel() for part in fit.variance().values()])
    np.testing.assert_allclose(variance, np.diag(covariance), rtol=1e-7)

    mean, slopes = dense_jacobian(network, X_NEW)
    steps = np.random.default_rng(0).multivariate_normal(0 * variance, covariance, 100_000)
    # Antithetic pairs keep the reference's own Monte Carlo error far below the tolerance.
    draws = mean + np.einsum("ncp,sp->snc", slopes, np.concatenate([steps, -steps]))
    expected = {
        "categorical": scipy.special.softmax(draws, -1),
        "bernoulli": scipy.special.expit(draws[..., 0]),
        "heteroscedastic": draws[..., 0],
        poisson: np.exp(draws[..., 0]),
    }[likelihood]
    prediction = fit.predict(X_NEW)
    np.testing.assert_allclose(prediction.mean(), expected.mean(0), atol=2e-3)
    np.testing.assert_allclose(prediction.epistemic_variance(), expected.var(0), rtol=0.05)


@pytest.mark.slow
def test_the_learned_noise_maximises_the_evidence(sine):
    def evidence(noise_scale):
        model = tb.neural_network(
            sine.network, sine.x, sine.y, prior_scale=1.0, noise_scale=noise_scale
        )
        fit = tb.fit_laplace(model)
        return fit.log_evidence.value, fit.info["noise_scale"]

    best, noise = evidence(None)
    assert best > max(evidence(0.99 * noise)[0], evidence(1.01 * noise)[0])


@pytest.mark.parametrize("layer", ["Conv1D", "LSTM"])
def test_shared_weights_match_a_jacobian_taken_row_by_row(layer):
    middle = keras.layers.LSTM(2) if layer == "LSTM" else keras.layers.Conv1D(2, 2)
    layers = [keras.layers.Embedding(5, 2), middle, keras.layers.Flatten(), keras.layers.Dense(1)]
    network = keras.Sequential([keras.Input((3,), dtype="int32"), *layers])
    x = np.random.default_rng(0).integers(5, size=(6, 3))
    model = tb.neural_network(network, x, x[:, 0], prior_scale=1.0, noise_scale=0.1)
    fit = tb.fit_laplace(model, curvature="diagonal")
    rows = []
    for row in x:
        with tf.GradientTape() as tape:
            output = network(row[None])
        slopes = tape.gradient(output, network.trainable_weights)
        rows.append(np.concatenate([np.ravel(tf.convert_to_tensor(part)) for part in slopes]))
    expected = np.square(rows) @ (1 / (1 + np.square(rows).sum(0) / 0.01))
    np.testing.assert_allclose(fit.predict(x).epistemic_variance(), expected, rtol=1e-4)


@pytest.mark.filterwarnings("error::tfbayes.errors.InferenceWarning")
@pytest.mark.slow
def test_a_convolutional_classifier_of_digits(train):
    images, labels = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(labels))
    images, labels = images[order].reshape(-1, 8, 8, 1) / 16, labels[order]
    unseen, x, y = images[labels == 9], images[labels < 9], labels[labels < 9]
    network = keras.Sequential(
        [
            keras.Input((8, 8, 1)),
            keras.layers.Conv2D(8, 3, activation="relu"),
            keras.layers.Flatten(),
            keras.layers.Dense(24, "relu"),
            keras.layers.Dense(9, "softmax"),
        ]
    )
    train(network, x[:800], y[:800], "sparse_categorical_crossentropy", steps=800)
    fit = tb.fit_laplace(tb.neural_network(network, x[:800], y[:800], likelihood="categorical"))
    assert fit.diagnostics.ok
    assert (fit.info["weights"], fit.info["curvature"]) == ("all", "kronecker")

    x, y = x[800:], y[800:]
    plain, prediction, novel = network(x).numpy(), fit.predict(x), fit.predict(unseen)
    accuracy = np.mean(prediction.probabilities().argmax(1) == y)
    assert accuracy > max(0.95, np.mean(plain.argmax(1) == y) - 0.005)
    assert prediction.log_prob(y).mean() >= np.log(plain[np.arange(len(y)), y]).mean()
    assert novel.entropy().mean() > 3 * prediction.entropy().mean()
    assert novel.epistemic_entropy().mean() > 3 * prediction.epistemic_entropy().mean()


LARGE = """
import keras, numpy as np, tfbayes as tb
network = keras.Sequential(
    [keras.Input((900,)), keras.layers.Dense(1000, "tanh"), keras.layers.Dense(100)]
)
x = np.random.default_rng(0).normal(size=(60, 900))
y = network(x).numpy() + 0.1 * x[:, :100]
assert "last_layer" in repr(tb.neural_network(network, x, y))
model = tb.neural_network(network, x, y, weights="all")
try:
    tb.fit_laplace(model, curvature="full")
except tb.ModelError as error:
    print(error)
fit = tb.fit_laplace(model)
assert (fit.predict(x).epistemic_variance() > 0).all() and repr(fit)
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads its peak memory from /proc")
@pytest.mark.slow
def test_a_million_weights_and_a_hundred_outputs_fit_in_two_gigabytes():
    done = subprocess.run([sys.executable, "-c", LARGE], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    refusal, kilobytes = done.stdout.splitlines()
    assert "1,001,100 x 1,001,100 (8,017.6 GB)" in refusal
    assert int(kilobytes) < 2e6
