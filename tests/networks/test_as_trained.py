"""A network is read as it was trained: its loss, its probabilities, its noise and its weights."""

import functools

import keras
import numpy as np
import pytest
import scipy.stats
import tensorflow as tf

import tfbayes as tb
from tfbayes.models.target import as_problem
from tfbayes.networks import weights
from tfbayes.networks.reading.losses import compiled_losses
from tfbayes.ops.networks import gauss_newton
from tfbayes.ops.networks.jacobians import jacobian

layers, losses, ops = keras.layers, keras.losses, keras.ops

pytestmark = pytest.mark.filterwarnings("ignore:The network (fits its training rows no|tells the)")

X = np.random.default_rng(0).normal(size=(60, 2)).astype("f")
LABELS = np.arange(60) % 3


def network_of(*body, loss=None, shape=(2,)):
    network = keras.Sequential([keras.Input(shape), *body])
    network.compile(loss=loss)
    return network


def log_likelihoods(model):
    problem = as_problem(model)
    values = problem.layout.constrain(tf.constant(problem.start))
    return problem.observed.likelihood.log_prob(values, problem.data).numpy()


class Doubled(losses.Loss):
    def call(self, y, outputs):
        return 2 * losses.sparse_categorical_crossentropy(y, outputs)


@pytest.mark.parametrize(
    ("loss", "likelihood", "takes_means"),
    [
        ("mse", "gaussian", None),
        ("mae", "gaussian", None),
        (losses.Huber(0.3), "gaussian", None),
        (lambda y, outputs: ops.sqrt(ops.mean((y - outputs) ** 2)), "gaussian", None),
        ("bce", "bernoulli", True),
        ("crossentropy", "categorical", True),
        (losses.BinaryCrossentropy(from_logits=True), "bernoulli", False),
        (tf.nn.sigmoid_cross_entropy_with_logits, "bernoulli", False),
        (losses.CategoricalCrossentropy(label_smoothing=0.1), "categorical", True),
        (losses.KLDivergence, "categorical", True),
        (
            functools.partial(losses.categorical_crossentropy, from_logits=True),
            "categorical",
            False,
        ),
        (Doubled(), "categorical", True),
        (losses.poisson, "poisson", True),
        (lambda y, outputs: ops.exp(outputs) - y * outputs, "poisson", False),
        (tb.layers.CategoricalNLL(), "categorical", False),
        (tb.layers.HeteroscedasticNLL(), "heteroscedastic", False),
        ("hinge", None, None),
        ("binary_focal_crossentropy", None, None),
        ("cosine_similarity", None, None),
        (lambda y, outputs: ops.maximum(0.9 * (y - outputs), 0.1 * (outputs - y)), None, None),
    ],
)
def test_a_loss_is_known_by_its_name_its_class_or_its_values(loss, likelihood, takes_means):
    network = layers.Identity()
    network.loss = loss
    (found,) = compiled_losses(network, [None], [(4,)])
    assert found.likelihood == likelihood
    assert takes_means in (None, found.takes_means)


@pytest.mark.parametrize("activation", ["exponential", "softplus", lambda z: ops.elu(z) + 1])
def test_a_poisson_loss_makes_the_outputs_rates(activation):
    network = network_of(layers.Dense(1, activation), loss="poisson")
    expected = scipy.stats.poisson.logpmf(LABELS, network(X).numpy()[:, 0])
    np.testing.assert_allclose(
        log_likelihoods(tb.neural_network(network, X, LABELS)), expected, 1e-4
    )


def test_each_output_has_its_loss():
    given = keras.Input((2,))
    heads = {"b": layers.Dense(1, "sigmoid")(given), "a": layers.Dense(1)(given)}
    network, y = keras.Model(given, heads), {"a": LABELS == 0, "b": LABELS == 1}
    network.compile(loss={"b": "bce", "a": losses.BinaryCrossentropy(from_logits=True)})
    found = -log_likelihoods(tb.neural_network(network, X, y)).mean()
    labels = {name: tf.constant(each[:, None], tf.float32) for name, each in y.items()}
    assert found == pytest.approx(float(network.compute_loss(X, labels, network(X))), 1e-5)
    network.compile(loss={"b": "bce", "a": "mse"})
    with pytest.raises(tb.ModelError, match="losses of different kinds"):
        tb.neural_network(network, X, y)


@pytest.mark.parametrize(
    ("units", "activation", "loss", "message"),
    [
        (1, None, "hinge", "hinge, which matches no likelihood"),
        (1, None, "bce", "takes probabilities, but its outputs are logits"),
        (1, "hard_sigmoid", losses.BinaryCrossentropy(from_logits=True), "takes logits"),
        (1, None, "poisson", "needs to be positive"),
        (3, "hard_sigmoid", "sparse_categorical_crossentropy", "cannot undo"),
    ],
)
def test_a_loss_that_gives_no_likelihood_of_the_outputs_is_refused(
    units, activation, loss, message
):
    with pytest.raises(tb.ModelError, match=message):
        tb.neural_network(network_of(layers.Dense(units, activation), loss=loss), X, LABELS % 2)


@pytest.mark.parametrize(
    "softmax",
    [
        lambda z: ops.clip(ops.softmax(z), 1e-7, 1 - 1e-7),
        lambda z: ops.exp(z) / ops.sum(ops.exp(z), -1, keepdims=True),
        lambda z: (ops.softmax(z) + ops.softmax(2 * z)) / 2,
        tf.nn.softmax,
    ],
)
def test_probabilities_are_known_by_their_values(softmax):
    network = network_of(layers.Dense(3, softmax))
    found = log_likelihoods(tb.neural_network(network, X, LABELS, likelihood="categorical"))
    np.testing.assert_allclose(found, np.log(network(X).numpy()[np.arange(60), LABELS]), 1e-4)


def test_logits_that_happen_to_lie_between_0_and_1_are_logits():
    network = network_of(layers.Dense(1))
    network.set_weights([np.full((2, 1), 0.01), np.full(1, 0.5)])
    found = log_likelihoods(tb.neural_network(network, X, np.ones(60), likelihood="bernoulli"))
    np.testing.assert_allclose(found, tf.math.log_sigmoid(network(X))[:, 0], 1e-5)


def test_a_softmax_along_another_axis_is_refused():
    network = network_of(layers.Dense(6), layers.Reshape((2, 3)), layers.Softmax(1))
    with pytest.raises(tb.ModelError, match="last axis"):
        tb.neural_network(network, X, np.zeros((60, 2)), likelihood="categorical")


def sigmoid_at_each_step():
    last = layers.TimeDistributed(layers.Dense(1, "sigmoid"))
    network, x = network_of(last, loss="bce", shape=(2, 1)), X[..., None]
    return network, x, tb.neural_network(network, x, x > 0, prior_scale=1)


def test_a_sigmoid_at_each_step_has_the_probabilities_that_keras_gives():
    network, x, model = sigmoid_at_each_step()
    expected = np.log(np.where(x > 0, network(x), 1 - network(x))).sum((1, 2))
    np.testing.assert_allclose(log_likelihoods(model), expected, 1e-4, 1e-5)


@pytest.mark.slow
def test_probabilities_without_logits_are_served_as_they_are_predicted(tmp_path):
    _, x, model = sigmoid_at_each_step()
    fit = tb.fit_laplace(model)
    fit.to_keras().save(tmp_path / "served.keras")
    served = keras.saving.load_model(tmp_path / "served.keras")
    np.testing.assert_allclose(served(x), fit.predict(x).mean(), atol=1e-5)


def test_each_step_has_its_own_noise():
    rng, noise = np.random.default_rng(0), np.array([0.1, 0.3, 1, 2])
    x = rng.normal(size=(4000, 4, 1))
    y = 2 * x[..., 0] + noise * rng.normal(size=(4000, 4))
    network = network_of(layers.Dense(1), shape=(4, 1))
    fit = tb.fit_laplace(tb.neural_network(network, x[:2000], y[:2000]))
    np.testing.assert_allclose(fit.info["noise_scale"][:, 0], noise, rtol=0.07)
    low, high = fit.predict(x[2000:]).interval(0.9)
    np.testing.assert_allclose(np.mean((low < y[2000:]) & (y[2000:] < high), 0), 0.9, atol=0.035)
    served = fit.to_keras()(x[:3])[1]
    np.testing.assert_allclose(served, fit.predict(x[:3]).variance(), 1e-4)


def test_a_step_that_no_row_reaches_takes_the_noise_of_the_others():
    x = np.random.default_rng(0).normal(size=(300, 3, 1)) * [[1], [1], [0]]
    network = network_of(layers.Masking(), layers.Dense(1), shape=(3, 1))
    y = network(x).numpy() + 0.5 * np.random.default_rng(1).normal(size=x.shape)
    start = as_problem(tb.neural_network(network, x, y)).start
    np.testing.assert_allclose(np.exp(start[-3:]), 0.5, rtol=0.15)


def two_towers(size=3500):
    def tower(ids):
        return layers.Dense(16)(layers.Flatten()(layers.Embedding(size, 16)(ids)))

    ids = [keras.Input((1,), dtype="int32") for _ in range(2)]
    return keras.Model(ids, layers.Dot(1)(list(map(tower, ids))))


def test_an_item_that_was_never_seen_is_the_least_sure():
    network, rng = two_towers(), np.random.default_rng(0)
    assert network.count_params() == 112_544
    x = [rng.integers(50, size=(5000, 1)), rng.integers(50, size=(5000, 1))]
    y = network(x).numpy()[:, 0]
    fit = tb.fit_laplace(tb.neural_network(network, x, y + 0.3 * y.std() * rng.normal(size=5000)))
    assert fit.info["num_weights"] == 112_544
    variance = fit.predict([np.zeros((60, 1), int), np.arange(60)[:, None]]).epistemic_variance()
    assert variance[50:].min() > 2 * variance[:50].max()


def test_a_large_network_keeps_its_embeddings_uncertain(monkeypatch):
    monkeypatch.setattr(weights, "MOST_FOR_ALL", 5)
    body = layers.Embedding(3, 2, name="table"), layers.Flatten(), layers.Dense(4)
    network = network_of(*body, layers.Dense(1, name="last"), shape=(1,))
    problem = as_problem(tb.neural_network(network, LABELS, X[:, 0]))
    assert problem.structure.facts["weights"] == ["table", "last"]


@pytest.mark.parametrize("sequential", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_sparse_jacobian_of_an_embedding_is_the_dense_one(sequential):
    given, table = keras.Input((4,), dtype="int32"), layers.Embedding(300, 3)
    pool = layers.LSTM(2, use_cudnn=False) if sequential else layers.Flatten()
    features = layers.Concatenate()([pool(table(given)), table(given[:, 0])])
    network, rng = keras.Model(given, layers.Dense(2, "tanh")(features)), np.random.default_rng(0)
    x, own = rng.choice([0, 7, 299], (5, 4)), [tf.constant(k) for k in network.get_weights()]

    def call(values, x):
        return network.stateless_call(values + own[1:], network.non_trainable_variables, x)[0]

    def of_rows(values, x):
        return jacobian(call, values, x, 2, joined=False, sequential=sequential)[1][0]

    sparse = tf.function(of_rows)(own[:1], x)
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(own[0])
        outputs = tf.unstack(tf.reshape(call(own[:1], x), [-1]))
    slopes = [tf.convert_to_tensor(tape.gradient(each, own[0])) for each in outputs]
    dense = (tf.reshape(slopes, [5, 2, 300, 3]),)
    block = {"sd": rng.random((300, 3), "f"), "right": rng.random((3, 3), "f")}
    left, steps = {"left": rng.random((300, 300), "f")}, rng.random((4, 300, 3), "f")
    assert len(sparse) == 3
    for fn in (
        gauss_newton.whole,
        lambda piece: gauss_newton.diagonal(gauss_newton.weigh(piece, tf.ones((5, 2, 2)))),
        lambda piece: gauss_newton.partial_trace(piece, "right"),
        lambda piece: gauss_newton.output_covariance([piece], [block]),
        lambda piece: gauss_newton.output_covariance([piece], [block | left]),
        lambda piece: gauss_newton.output_shifts([piece], [tf.constant(steps)]),
    ):
        np.testing.assert_allclose(fn(sparse), fn(dense), 1e-3, 1e-5)


@pytest.mark.parametrize("constraint", ["non_neg", "unit_norm", lambda w: w * [[0], [1]]])
def test_a_constraint_that_binds_is_refused_by_every_method(constraint):
    first = layers.Dense(1, name="first", kernel_constraint=constraint)
    network = network_of(first, layers.Dense(1, name="last"))
    model = tb.neural_network(network, X, -X[:, 0])
    for method in (tb.fit_laplace, tb.fit_vi, tb.sample, tb.metropolis_hastings, tb.smc_sample):
        with pytest.raises(tb.ModelError, match=r"'first\.kernel' has the constraint"):
            method(model)
    assert not as_problem(tb.neural_network(network, X, -X[:, 0], weights=["last"])).refusal


@pytest.mark.slow
def test_a_distant_constraint_is_checked_in_the_draws():
    network = network_of(layers.Dense(1, kernel_constraint=keras.constraints.MaxNorm(5)))
    model = tb.neural_network(network, X, X[:, 0], noise_scale=0.1)
    assert tb.fit_laplace(model).diagnostics.ok
    with pytest.warns(tb.InferenceWarning, match="MaxNorm"):
        assert tb.fit_laplace(model.with_data(X, 9 * X[:, 0])).diagnostics.codes == ["constraint"]


@pytest.mark.slow
def test_an_ensemble_keeps_its_constraints_and_its_loss():
    members = [
        network_of(layers.Dense(1, "sigmoid", kernel_constraint="non_neg"), loss="bce")
        for _ in "ab"
    ]
    for size, member in enumerate(members, 2):
        member.set_weights([np.array([[size], [0]]), np.zeros(1)])
    expected = np.mean([member(X)[:, 0] for member in members], 0)
    result = tb.ensemble(members, X, X[:, 0] > 0)
    assert result.info["likelihood"] == "bernoulli"
    np.testing.assert_allclose(result.predict(X).mean(), expected, 1e-5)


@pytest.mark.parametrize(
    "loss",
    [
        losses.SparseCategoricalCrossentropy(ignore_class=0),
        functools.partial(losses.sparse_categorical_crossentropy, ignore_class=0),
    ],
)
def test_a_class_that_the_loss_ignores_is_refused(loss):
    network = network_of(layers.Dense(3, "softmax"), loss=loss)
    with pytest.raises(tb.ModelError, match="ignore_class=0"):
        tb.neural_network(network, X, LABELS, likelihood="categorical")
    tb.neural_network(network, X[LABELS != 0], LABELS[LABELS != 0], likelihood="categorical")
