"""A network sees what Keras would give it, and its outputs are read as Keras reads them."""

import keras
import numpy as np
import pandas as pd
import pytest
import scipy.special
import tensorflow as tf

import tfbayes as tb
from tests.networks.architectures import NUM_ROWS, generate
from tfbayes.models.target import as_problem

layers = keras.layers

pytestmark = pytest.mark.filterwarnings("ignore:The network (fits its training rows no|tells the)")

X = np.random.default_rng(0).normal(size=(200, 2))
NOISE = np.random.default_rng(1).normal(size=(200, 2))


def at_trained_weights(model):
    """The log likelihood of each row, and the mean of y."""
    problem = as_problem(model)
    values = problem.layout.constrain(tf.constant(problem.start))
    outputs = problem.structure.outputs(values, problem.data["x"], problem.data["constants"])
    mean = problem.structure.head.mean(outputs)
    return problem.observed.likelihood.log_prob(values, problem.data).numpy(), mean


def by_keras(case):
    x = tf.nest.map_structure(tf.constant, case.keras_x)
    outputs = case.network(x)
    outputs = outputs if isinstance(outputs, list | dict) else [outputs]
    total, means = 0, []
    for at, (name, y, loss, counted) in enumerate(case.heads):
        output = outputs[name if isinstance(outputs, dict) else at]
        each = loss.call(tf.cast(y, tf.float32), output).numpy()
        each = each * (1 if case.likelihood == "categorical" else output.shape[-1])
        if case.likelihood == "gaussian":
            each = 0.5 * (each + output.shape[-1] * np.log(2 * np.pi))
        total -= (each * counted).reshape(NUM_ROWS, -1).sum(1)
        squash = {"bernoulli": scipy.special.expit, "categorical": tf.nn.softmax}
        from_logits = loss.get_config().get("from_logits")
        means.append(np.array(squash[case.likelihood](output.numpy()) if from_logits else output))
    return total, means


@pytest.mark.parametrize("index", range(24))
def test_the_mean_is_the_networks_and_the_log_likelihood_is_its_loss(index):
    case = generate(index)
    noise = {"noise_scale": 1} if case.likelihood == "gaussian" else {}
    model = tb.neural_network(case.network, case.x, case.y, likelihood=case.likelihood, **noise)
    (log_likelihood, mean), (expected, means) = at_trained_weights(model), by_keras(case)
    np.testing.assert_allclose(log_likelihood, expected, 1e-4, 1e-5)
    mean = mean[mean != 0] if case.likelihood == "categorical" else mean  # Absent classes.
    flat = np.concatenate([each.reshape(NUM_ROWS, -1) for each in means], 1)
    np.testing.assert_allclose(mean.reshape(flat.shape), flat, 1e-4, 1e-5)
    assert not np.allclose(log_likelihood, expected[::-1], 1e-4, 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("index", range(1, 7))
def test_generated_networks_fit_predict_and_serve(index, tmp_path):
    case = generate(index)
    noise = {"noise_scale": 1} if case.likelihood == "gaussian" else {}
    model = tb.neural_network(
        case.network, case.x, case.y, likelihood=case.likelihood, prior_scale=1e-3, **noise
    )
    fit = tb.fit_laplace(model)
    prediction = fit.predict(case.x)
    np.testing.assert_allclose(prediction.log_prob(case.y), by_keras(case)[0], atol=2e-3)
    fit.to_keras().save(tmp_path / "served.keras")
    x = tf.nest.map_structure(tf.constant, case.keras_x)
    served = keras.saving.load_model(tmp_path / "served.keras")(x)
    np.testing.assert_allclose(tf.nest.flatten(served)[0], prediction.mean(), atol=1e-4)


def two_heads(pack, activation=None):
    """Its outputs are the first and the second column of x."""
    given = keras.Input((2,))
    hidden = layers.Dense(2, kernel_initializer="identity", name="trunk")(given)
    heads = [layers.Dense(1, activation, name=name) for name in ("wind", "gust")]
    network = keras.Model(given, pack(*(head(hidden) for head in heads)))
    for head, kernel in zip(heads, np.eye(2), strict=True):
        head.kernel.assign(kernel[:, None])
    return network


def named(wind, gust):
    return {"wind": wind, "gust": gust}


WEATHER = pd.DataFrame(X + 0.05 * NOISE, columns=["wind", "gust"])


@pytest.mark.parametrize("pack", [named, lambda *heads: list(heads)])
@pytest.mark.slow
def test_outputs_are_paired_with_y_by_name(pack):
    for y in (WEATHER, WEATHER[["gust", "wind"]], dict(WEATHER.items())):
        fit = tb.fit_laplace(tb.neural_network(two_heads(pack), X, y))
        np.testing.assert_allclose(fit.info["noise_scale"], 0.05, rtol=0.2)
    prediction = fit.predict(X)
    np.testing.assert_allclose(prediction.mean(), X, atol=1e-5)
    np.testing.assert_allclose(
        prediction.log_prob(WEATHER[["gust", "wind"]]), prediction.log_prob(y)
    )


def test_a_list_of_y_can_mix_labels_and_one_hot_rows():
    given = keras.Input((2,))
    network = keras.Model(given, [layers.Dense(3)(given), layers.Dense(2)(given)])
    labels = np.arange(len(X))
    mixed, plain = (
        tb.neural_network(network, X, [labels % 3, second], likelihood="categorical")
        for second in (np.eye(2)[labels % 2], labels % 2)
    )
    np.testing.assert_array_equal(as_problem(mixed).data["y"], as_problem(plain).data["y"])


def test_a_y_that_does_not_use_the_outputs_names_is_refused():
    with pytest.raises(tb.ModelError, match=r"would pair it with them in the order"):
        tb.neural_network(two_heads(named), X, WEATHER.to_numpy())
    for y in (WEATHER.rename(columns={"gust": "gusts"}), {"wind": X[:, 0], "rain": X[:, 1]}):
        with pytest.raises(tb.ModelError, match="the network's outputs are"):
            tb.neural_network(two_heads(named), X, y)


@pytest.mark.parametrize("pack", [named, lambda *heads: layers.Concatenate()(list(heads))])
def test_every_head_has_a_last_layer(pack):
    fit = tb.fit_laplace(tb.neural_network(two_heads(pack), X, WEATHER, weights="last_layer"))
    assert {name.split(".")[0] for name in fit.mean()} == {"wind", "gust", "noise_scale"}
    assert (fit.predict(X).epistemic_variance() > 1e-6).all()


@pytest.mark.parametrize("merge", [layers.Concatenate, layers.Average])
def test_probabilities_behind_a_merge_are_not_taken_for_logits(merge):
    network = two_heads(lambda *heads: merge()(list(heads)), "sigmoid")
    y = X[:, : network.output_shape[1]] > 0
    model = tb.neural_network(network, X, y, likelihood="bernoulli")
    np.testing.assert_allclose(at_trained_weights(model)[1], network(X), 1e-5)


def test_probabilities_joined_with_logits_are_refused():
    network = two_heads(lambda a, b: layers.Concatenate()([keras.ops.sigmoid(a), b]))
    with pytest.raises(tb.ModelError, match="ends in a sigmoid"):
        tb.neural_network(network, X, X > 0, likelihood="bernoulli")


@pytest.mark.parametrize(
    "method", [tb.fit_laplace, pytest.param(tb.fit_vi, marks=pytest.mark.slow)]
)
def test_padded_steps_do_not_count(method):
    real = np.arange(2) < 1 + np.arange(200)[:, None] % 2
    x, y = (X * real)[..., None], np.where(real, 2 * X + 1 + 0.1 * NOISE, 0)[..., None]
    network = keras.Sequential([keras.Input((2, 1)), layers.Masking(), layers.Dense(1)])
    fit = method(tb.neural_network(network, x, y), seed=0)
    prediction = fit.predict(x)
    assert prediction.aleatoric_variance().mean() ** 0.5 == pytest.approx(0.1, rel=0.15)
    np.testing.assert_allclose(
        prediction.log_prob(y), prediction.log_prob(y + 9 * ~real[..., None])
    )


def test_a_mixed_policy_is_named_and_its_rounding_is_no_noise():
    network = keras.Sequential([keras.Input((2,)), layers.Dense(1, dtype="mixed_bfloat16")])
    with pytest.warns(UserWarning, match="mixed_bfloat16"):
        model = tb.neural_network(network, X, 100 + X[:, 0] + 0.1 * NOISE[:, 0])
    assert tb.fit_laplace(model).info["noise_scale"] == pytest.approx(0.1, rel=0.15)
    assert network(X).dtype == tf.bfloat16


def test_ids_out_of_range_are_refused_in_any_row():
    network = keras.Sequential(
        [
            keras.Input((1,), dtype="int32"),
            layers.Embedding(5, 2),
            layers.Flatten(),
            layers.Dense(1),
        ]
    )
    ids = np.arange(200) % 5
    model, many = tb.neural_network(network, ids, X[:, 0]), np.r_[np.zeros(9001, int), 5, 0]
    with pytest.raises(tb.ModelError, match="out of range"):
        model.prior_predictive(many)
    with pytest.raises(tb.ModelError, match="out of range"):
        tb.neural_network(network, many, many)


def test_a_network_that_mixes_its_rows_is_refused():
    centring = layers.Lambda(lambda x: x - tf.reduce_mean(x, 0), (2,))
    network = keras.Sequential([keras.Input((2,)), centring, layers.Dense(1)])
    with pytest.raises(tb.ModelError, match="must not depend on other rows"):
        tb.neural_network(network, X, X[:, 0])


def shuffling_generator():
    rng = np.random.default_rng(3)
    spec = tf.TensorSpec([2], tf.float64), tf.TensorSpec([], tf.float64)
    rows = lambda: ((X[at], X[at, 0]) for at in rng.permutation(200))  # noqa: E731
    return tf.data.Dataset.from_generator(rows, output_signature=spec).batch(32)


@pytest.mark.parametrize(
    "dataset",
    [
        lambda: tf.data.Dataset.from_tensor_slices((X, X[:, 0])).shuffle(200).batch(32),
        shuffling_generator,
    ],
)
@pytest.mark.slow
def test_a_shuffled_dataset_is_the_same_model_each_time(dataset, tmp_path):
    network, rows = keras.Sequential([layers.Dense(3, "tanh"), layers.Dense(1)]), dataset()
    fit = tb.fit_laplace(tb.neural_network(network, rows))
    fit.save(tmp_path / "fit.npz")
    loaded = tb.load(tmp_path / "fit.npz", tb.neural_network(network, rows))
    np.testing.assert_allclose(loaded.predict(X).variance(), fit.predict(X).variance())


@pytest.mark.slow
def test_class_weights_are_named_as_the_cause():
    rng = np.random.default_rng(4)
    x = rng.normal(size=(2000, 1))
    y = rng.random(2000) < scipy.special.expit(2 * x[:, 0] - 4)
    network = keras.Sequential([keras.Input((1,)), layers.Dense(1, "leaky_relu"), layers.Dense(1)])

    def verdict(bias):
        network.set_weights(
            [np.ones((1, 1)), np.full(1, 9), np.full((1, 1), 2), np.full(1, bias - 18)]
        )
        return tb.fit_laplace(tb.neural_network(network, x, y, likelihood="bernoulli")).diagnostics

    assert verdict(-4).ok
    with pytest.warns(tb.InferenceWarning, match="class_weight"):
        balanced = verdict(-4 - scipy.special.logit(y.mean()))
    assert balanced.codes == ["class_weights"] and "Train it first" not in balanced.problems[0]


@pytest.mark.parametrize("kind", [layers.LSTM, pytest.param(layers.GRU, marks=pytest.mark.slow)])
def test_a_recurrent_network_never_takes_the_cudnn_path(kind, monkeypatch):
    network = keras.Sequential([keras.Input((2, 1)), kind(2), layers.Dense(1)])
    x = X[:20, :, None]
    expected, attempts = network(x).numpy()[:, 0], []

    def cudnn(*args, **kwargs):
        attempts.append(1)
        raise NotImplementedError

    monkeypatch.setattr(f"keras.src.backend.rnn.{kind.__name__.lower()}", cudnn)
    fit = tb.fit_laplace(tb.neural_network(network, x, X[:20, 0], weights="last_layer"))
    np.testing.assert_allclose(fit.to_keras()(x)[0], expected, atol=1e-5)
    assert not attempts
    network(x)
    assert attempts
