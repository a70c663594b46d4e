"""Embeddings, outputs by pixel or by step, and frozen backbones, against naive dense algebra."""

import keras
import numpy as np
import pytest
import scipy.linalg
import scipy.special
import scipy.stats
import tensorflow as tf

import tfbayes as tb
from tests.networks import dense
from tests.networks.dense import update
from tfbayes.models.target import as_problem
from tfbayes.networks.linearised.jacobian import Linearisation
from tfbayes.ops.networks.jacobians import jacobian
from tfbayes.runtime.compiled import graphs

layers = keras.layers
pytestmark = pytest.mark.filterwarnings("ignore::tfbayes.InferenceWarning")  # None is trained.

NOISE, PRIOR = 0.3, 0.8
FIXED = {"prior_scale": PRIOR, "noise_scale": NOISE}


def linearisation(model):
    problem = as_problem(model)
    return Linearisation(problem.structure, problem.start, False)


def at_mean(fit, network, outputs, slopes):
    """The outputs at the fit's mean, which for a linear network is not at its own weights."""
    weights = np.concatenate(network.trainable_weights, None)
    return outputs + slopes @ (dense.flat(fit.mean()) - weights)


def test_each_entry_of_an_embedding_has_its_own_covariance():
    rng, given = np.random.default_rng(0), keras.Input((2,), dtype="int32")
    table = layers.Embedding(300, 3, embeddings_initializer="normal")
    fixed = layers.Embedding(300, 3, embeddings_initializer=keras.initializers.RandomNormal(0, 1))
    network = keras.Model(given, layers.Dot(1)([table(given[:, 0]), fixed(given[:, 1])]))
    fixed.trainable = False
    x = np.column_stack([rng.choice([0, 7, 150, 299], 50), rng.integers(300, size=50)])
    x[:30, 0] %= 299  # The last entry is first seen by the update.
    (outputs, slopes), y = dense.jacobian(network, x), rng.normal(size=50)
    first = tb.fit_laplace(
        tb.neural_network(network, x[:30], y[:30], **FIXED),
        curvature="kronecker",
        jit_compile=False,
    )
    fit = update(first, x[30:], y[30:])
    for result, count in ((first, 30), (fit, 50)):
        covariance = dense.covariance(slopes[:count], NOISE, PRIOR)
        wanted, found = dense.variances(slopes, covariance)[:, 0], result.predict(x)
        np.testing.assert_allclose(found.epistemic_variance(), wanted, 1e-3)
        np.testing.assert_allclose(dense.flat(result.variance()), np.diag(covariance), 1e-3)
    assert not np.allclose(dense.variances(slopes, np.diag(np.diag(covariance)))[:, 0], wanted, 0.2)
    outputs = at_mean(first, network, outputs, slopes)
    step = covariance @ slopes[30:, 0].T @ (y - outputs[:, 0])[30:] / NOISE**2
    np.testing.assert_allclose(found.mean(), (outputs + slopes @ step)[:, 0], atol=1e-3)
    np.testing.assert_allclose(found.mean_draws(2000, seed=0).var(0), wanted, 5 * (2 / 2000) ** 0.5)
    np.testing.assert_allclose(fit.to_keras()(x), [found.mean(), found.variance()], 1e-3, 1e-4)
    point = fit.distribution.sample(seed=(0, 0))
    exact = scipy.stats.multivariate_normal(dense.flat(fit.mean()), covariance)
    np.testing.assert_allclose(
        fit.distribution.log_prob(point), exact.logpdf(dense.flat(point)), 1e-4
    )


class Product(layers.Layer):
    def build(self, shape):
        self.kernel = self.add_weight((shape[-1], 2), name="kernel")

    def call(self, inputs):
        return tf.matmul(inputs, self.kernel)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("shape", "ends", "sites"),
    [
        ((5, 4, 1), lambda: [layers.Conv2D(2, 3, padding="same")], 20),
        slow((17, 2), lambda: [layers.Dense(2, "tanh"), layers.Dense(2)], 17),
        slow((17, 2), lambda: [layers.TimeDistributed(layers.Dense(2))], 17),
        slow((17, 2), lambda: [Product()], 17),
        # The next two mix the steps after an uncertain layer, so that each needs its own pass.
        slow((17, 2), lambda: [Product(), layers.Conv1D(2, 2, padding="causal")], 1),
        slow((17, 2), lambda: [layers.Dense(2), layers.Lambda(lambda k: k[:, ::-1])], 1),
    ],
)
def test_numbers_by_pixel_or_step_match_dense_algebra(shape, ends, sites):
    rng, network = np.random.default_rng(0), keras.Sequential([keras.Input(shape), *ends()])
    x = rng.normal(size=(5, *shape)).astype("f")
    (outputs, slopes), noise = dense.jacobian(network, x), rng.uniform(0.5, 2, (*shape[:-1], 2))
    y = outputs.reshape(5, *noise.shape) + noise * rng.normal(size=(5, *noise.shape))
    model = tb.neural_network(network, x[:3], y[:3], prior_scale=PRIOR, noise_scale=noise)
    assert linearisation(model).sites == sites
    first = tb.fit_laplace(model, jit_compile=False)
    fit, outputs = update(first, x[3:4], y[3:4]), at_mean(first, network, outputs, slopes)
    covariance, found = dense.covariance(slopes[:4], noise, PRIOR), fit.predict(x)
    errors = (y[3].ravel() - outputs[3]) / noise.ravel() ** 2
    mean = outputs + slopes @ covariance @ slopes[3].T @ errors
    variances = dense.variances(slopes, covariance)
    np.testing.assert_allclose(found.mean().reshape(5, -1), mean, atol=1e-4)
    np.testing.assert_allclose(found.epistemic_variance().reshape(5, -1), variances, 1e-3, 1e-7)
    joint = slopes[4] @ covariance @ slopes[4].T
    wanted, apart = (
        scipy.stats.multivariate_normal(mean[4], k + np.diag(noise.ravel() ** 2)).logpdf(
            y[4].ravel()
        )
        for k in (joint, np.diag(variances[4]))
    )
    assert found.log_prob(y)[4] == pytest.approx(wanted, abs=1e-3)
    assert abs(apart - wanted) > 3e-3
    totals = found.mean_draws(2000, seed=0)[:, 4].reshape(2000, -1).sum(1)
    assert totals.var() == pytest.approx(joint.sum(), rel=4.5 * (2 / 2000) ** 0.5)


@pytest.mark.slow
@pytest.mark.parametrize("curvature", ["full", "diagonal"])
def test_classes_by_pixel_match_dense_algebra(curvature):
    rng, last = np.random.default_rng(0), layers.Conv2D(3, 1)
    body = layers.Conv2D(4, 3, padding="same", activation="tanh")
    network = keras.Sequential([keras.Input((4, 4, 1)), body, last])
    x, y = rng.normal(size=(6, 4, 4, 1)).astype("f"), rng.integers(3, size=(6, 4, 4))
    options = {"likelihood": "categorical", "weights": "last_layer", "prior_scale": PRIOR}
    fit = tb.fit_laplace(tb.neural_network(network, x, y, **options), curvature=curvature)
    logits, slopes = (k.reshape(96, 3, -1) for k in dense.jacobian(network, x, last.weights))
    p = scipy.special.softmax(logits, 1)
    bends = p * np.eye(3) - p * p.swapaxes(1, 2)
    precision = np.einsum("ncp,nck,nkq->pq", slopes, bends, slopes) + np.eye(15) / PRIOR**2
    covariance = np.linalg.inv(precision if curvature == "full" else np.diag(np.diag(precision)))
    np.testing.assert_allclose(dense.flat(fit.variance()), np.diag(covariance), 1e-3)
    steps = rng.multivariate_normal(np.zeros(15), covariance, 20_000)
    draws = scipy.special.softmax(logits + slopes @ np.concatenate([steps, -steps]).T, 1)
    found = fit.predict(x)
    np.testing.assert_allclose(found.probabilities().reshape(96, 3), draws.mean(-1), atol=2e-3)
    np.testing.assert_allclose(found.epistemic_variance().reshape(96, 3), draws.var(-1), 0.08)
    np.testing.assert_allclose(fit.to_keras()(x), found.probabilities(), atol=1e-4)
    own = draws[np.arange(96), y.ravel()].reshape(6, 16, -1).prod(1)
    error = own.std(1) / own.mean(1) / 128**0.5
    assert np.all(np.abs(found.log_prob(y) - np.log(own.mean(1))) < 4 * error)
    low, high = found.mean_interval(0.8)
    np.testing.assert_allclose(low.reshape(96, 3), np.quantile(draws, 0.1, -1), atol=0.02)


@pytest.mark.slow
def test_masked_steps_and_a_family_with_parameters_share_a_pass():
    rng, last = np.random.default_rng(0), layers.Dense(1)
    network = keras.Sequential([keras.Input((40, 2)), layers.Masking(), last])
    x = rng.normal(size=(8, 40, 2)) * (np.arange(40) < rng.integers(20, 41, (8, 1)))[..., None]
    y = rng.poisson(np.exp(network(x).numpy()))
    model = tb.neural_network(network, x, y, likelihood="poisson", prior_scale=PRIOR)
    assert linearisation(model).sites == 40
    fit = tb.fit_laplace(model, jit_compile=False)
    design = np.concatenate([x, np.ones((8, 40, 1))], -1)[x.any(-1)]
    precision = design.T * np.exp(design @ dense.flat(fit.mean())) @ design + np.eye(3) / PRIOR**2
    np.testing.assert_allclose(dense.flat(fit.variance()), np.diag(np.linalg.inv(precision)), 1e-3)


@pytest.mark.parametrize("backbone", ["convolution", "recurrent"])
def test_a_frozen_backbone_is_run_once_for_all_rows_and_outputs(backbone):
    body = layers.Conv1D(3, 2) if backbone == "convolution" else layers.LSTM(3, use_cudnn=False)
    last = [layers.Conv1D(40, 3)] if backbone == "convolution" else [layers.Dense(40)]
    network = keras.Sequential([keras.Input((4, 2)), body, *last])
    values = [tf.constant(each) for each in network.get_weights()]

    def call(own, x):
        return network.stateless_call([*values[:-2], *own], network.non_trainable_variables, x)[0]

    def ops_that_run(fn):
        traced = graphs.trace(fn, values[-2:], np.zeros((5, 4, 2), "f"))
        ops = {op for each in traced.outputs for op in graphs.upstream(each)}
        return sorted(op.type for op in ops if "While" in op.type or "Conv" in op.type)

    def linearised(own, x):
        return jacobian(call, own, x, 40, joined=False, sequential=backbone == "recurrent")

    assert ops_that_run(linearised) == ops_that_run(call) != []


@pytest.mark.slow
def test_a_backward_pass_for_each_pixel_is_not_taken_unasked():
    body = [layers.Conv2D(32, 3, padding="same") for _ in range(2)]
    network = keras.Sequential([keras.Input((32, 32, 1)), *body, layers.Conv2D(1, 1)])
    x = np.random.default_rng(0).normal(size=(4, 32, 32, 1))
    with pytest.raises(tb.ModelError, match='1,024 outputs.*weights="last_layer"'):
        tb.fit_laplace(tb.neural_network(network, x, x))
    assert linearisation(tb.neural_network(network, x, x, weights="last_layer")).sites == 1024
