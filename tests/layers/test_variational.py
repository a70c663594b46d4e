"""The variational layers against closed forms."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tensorflow_probability as tfp

from tfbayes import layers
from tfbayes.errors import ModelError

tfd = tfp.distributions
ESTIMATORS = ["flipout", "reparameterization"]


def randomize(layer, shape):
    layer.build(shape)
    rng = np.random.default_rng(0)
    for weight in layer.weights:
        weight.assign(rng.normal(-0.5, 0.4, weight.shape))
    return layer


def exact_kl(layer, prior_scale):
    prior = tfd.Normal(np.float64(0), prior_scale)
    return sum(np.sum(tfd.kl_divergence(q, prior)) for q in layer.posterior().values())


@pytest.fixture
def float64_losses():
    keras.config.dtype_policy()  # Its first use copies floatx, and would outlast this fixture.
    keras.config.set_floatx("float64")
    yield
    keras.config.set_floatx("float32")


def test_losses_hold_the_kl_per_row(float64_losses):
    options = {"num_rows": 50, "prior_scale": 0.3, "dtype": "float64"}
    for layer in (layers.Dense(3, **options), layers.Conv2D(3, 2, use_bias=False, **options)):
        randomize(layer, (None, 4, 4, 2))
        kl = 50 * float(sum(layer.losses))
        assert kl == pytest.approx(exact_kl(layer, 0.3), rel=1e-12)
        assert kl != pytest.approx(exact_kl(layer, 0.31), rel=1e-3)


def test_a_shared_layer_counts_its_kl_once():
    layer = layers.Dense(2, num_rows=10, dtype="float64")
    inputs = keras.Input((2,), dtype="float64")
    model = keras.Model(inputs, layer(layer(inputs)))
    model(np.ones((3, 2)))
    assert 10 * float(sum(model.losses)) == pytest.approx(exact_kl(layer, 1.0))


@pytest.mark.parametrize("estimator", ESTIMATORS)
@pytest.mark.parametrize("kind", ["Dense", "Conv2D"])
def test_outputs_have_the_exact_mean_and_covariance(kind, estimator):
    sizes, shape = ((2,), (2, 3, 2)) if kind == "Dense" else ((2, 2), (2, 3, 2, 2))
    layer = getattr(layers, kind)(*sizes, num_rows=1, estimator=estimator, seed=0)
    randomize(layer, shape)
    x = np.random.default_rng(1).normal(size=shape).astype("float32")

    # The outputs are linear in the weights, so a plain layer's Jacobian gives their moments.
    plain = getattr(keras.layers, kind)(*sizes)
    plain.build(shape)
    posterior = list(layer.posterior().values())
    units = np.eye(plain.count_params(), dtype="float32")
    jacobian = []
    for unit in units:
        plain.set_weights([unit[:-2].reshape(plain.kernel.shape), unit[-2:]])
        jacobian.append(np.ravel(plain(x)))
    jacobian = np.transpose(jacobian)
    mean = jacobian @ np.concatenate([np.ravel(q.mean()) for q in posterior])
    variances = np.concatenate([np.ravel(q.variance()) for q in posterior])
    shared = (jacobian * variances) @ jacobian.T
    row = np.repeat([0, 1], len(mean) // 2)
    by_row = shared * (row[:, None] == row)

    num_draws = 20_000

    def z_score(draws, covariance):
        residuals = draws - mean
        products = residuals[:, :, None] * residuals[:, None, :] - covariance
        errors = np.concatenate([residuals, products.reshape(num_draws, -1)], axis=1)
        return np.max(np.abs(errors.mean(0)) / errors.std(0)) * np.sqrt(num_draws)

    @tf.function(jit_compile=True)
    def draw():
        return tf.map_fn(
            lambda _: tf.stack([layer(x, training=True), layer(x)]), tf.zeros(num_draws)
        )

    training, inference = draw().numpy().reshape(num_draws, 2, -1).swapaxes(0, 1)
    right, wrong = (by_row, shared) if estimator == "flipout" else (shared, by_row)
    assert z_score(training, right) < 5
    assert z_score(training, wrong) > 10
    assert z_score(inference, shared) < 5
    assert z_score(inference, 1.2 * shared) > 10


@pytest.mark.parametrize(
    "options",
    [
        {"strides": (2, 1), "padding": "same"},
        {"strides": 2},
        {"dilation_rate": 2, "activation": "relu"},
        {"groups": 2},
        {"data_format": "channels_first"},
    ],
)
def test_conv_without_noise_is_the_keras_one(options):
    x = np.random.default_rng(0).normal(size=(2, 6, 7, 4)).astype("float32")
    layer = layers.Conv2D(4, (3, 2), num_rows=1, **options)
    layer = randomize(layers.Conv2D.from_config(layer.get_config()), x.shape)
    for log_scale in (layer.kernel_log_scale, layer.bias_log_scale):
        log_scale.assign(np.full(log_scale.shape, -30.0))
    plain = keras.layers.Conv2D(4, (3, 2), **options)
    plain.build(x.shape)
    plain.set_weights([layer.kernel_mean.numpy(), layer.bias_mean.numpy()])
    assert layer.compute_output_shape(x.shape) == plain(x).shape
    for training in (True, False):
        np.testing.assert_allclose(layer(x, training=training), plain(x), atol=1e-5)


@pytest.mark.parametrize(
    "estimator, batch_size, num_rows",
    [("flipout", 7, 40), ("reparameterization", 40, 40), ("flipout", 10, 10)],
)
@pytest.mark.slow
def test_fit_reaches_the_mean_field_posterior(estimator, batch_size, num_rows):
    rng = np.random.default_rng(0)
    x = rng.multivariate_normal([0, 0], [[1, 0.6], [0.6, 1]], 40)
    y = x @ [1.0, -1.0] + 0.5 * rng.normal(size=40)
    precision = x.T @ x / 0.5**2 + np.eye(2) / 0.2**2
    mean = np.linalg.solve(precision, x.T @ y / 0.5**2)
    sd = np.diag(precision) ** -0.5

    keras.utils.set_random_seed(0)
    layer = layers.Dense(
        1, num_rows=num_rows, prior_scale=0.2, use_bias=False, estimator=estimator, dtype="float64"
    )
    model = keras.Sequential([keras.Input((2,), dtype="float64"), layer])
    steps = 20_000
    model.compile(
        keras.optimizers.Adam(keras.optimizers.schedules.ExponentialDecay(0.03, steps, 0.003)),
        layers.GaussianNLL(0.5, dtype="float64"),
        jit_compile=True,
        steps_per_execution=1000,
    )
    rows = tf.data.Dataset.from_tensor_slices((x, y)).shuffle(40).batch(batch_size)
    batches = rows.repeat(200).cache().repeat()
    model.fit(batches, steps_per_epoch=steps, shuffle=False, verbose=0)

    q = layer.posterior()["kernel"]
    mean_error = np.max(np.abs(np.ravel(q.mean()) - mean) / sd)
    sd_error = np.max(np.abs(np.ravel(q.stddev()) / sd - 1))
    if num_rows == len(x):
        assert mean_error < 0.1
        assert sd_error < 0.05
    else:  # The negative control: the batch size taken for the number of rows.
        assert mean_error > 1
        assert sd_error > 0.2


def test_seeds_fix_a_sequence_of_varied_draws():
    def draws(seed):
        layer = layers.Dense(2, num_rows=1, kernel_initializer="ones", seed=seed)
        return np.array([layer(np.ones((1, 2))) for _ in range(3)])

    np.testing.assert_array_equal(draws(0), draws(0))
    assert len(np.unique([draws(0), draws(1)])) == 12
    assert not np.array_equal(draws(None), draws(None))


@pytest.mark.parametrize("jit_compile", [False, True])
@pytest.mark.slow
def test_stateless_draws_follow_the_seed_variables(jit_compile):
    model = keras.Sequential(
        [
            keras.Input((2,)),
            layers.Dense(4, num_rows=9),
            keras.layers.BatchNormalization(),
            keras.Sequential([layers.Dense(1, num_rows=9)]),
        ]
    )
    model.compile(loss=layers.GaussianNLL(1.0))
    before = [v.numpy() for v in model.variables]
    assert sum(v.name == "seed_generator_state" for v in model.non_trainable_variables) == 2

    def draw(seed, x):
        state = [
            tf.cast(tf.random.fold_in(seed, i), v.dtype)
            if v.name == "seed_generator_state"
            else v.value
            for i, v in enumerate(model.non_trainable_variables)
        ]
        weights = [v.value for v in model.trainable_variables]
        return model.stateless_call(weights, state, x, training=False)[0]

    @tf.function(jit_compile=jit_compile)
    def draws(seeds, x):
        return tf.map_fn(lambda seed: draw(seed, x), seeds, fn_output_signature=tf.float32)

    x = tf.constant([[1.0, 2.0], [3.0, -1.0]])
    seeds = tf.constant([[0, 0], [0, 1], [0, 0]])
    first, second, again = outputs = draws(seeds, x).numpy()
    np.testing.assert_array_equal(first, again)
    assert np.all(first != second)
    np.testing.assert_allclose(draws(seeds, x[1:]), outputs[:, 1:], atol=1e-5)
    for variable, value in zip(model.variables, before, strict=True):
        np.testing.assert_array_equal(variable.numpy(), value)


def test_mixed_precision_keeps_the_kl_in_float32():
    layer = layers.Dense(2, num_rows=5, dtype="mixed_float16")
    for training in (True, False):
        assert layer(np.ones((3, 2)), training=training).dtype == tf.float16
    assert sum(layer.losses).dtype == tf.float32


@pytest.mark.parametrize(
    "make, message",
    [
        (lambda: layers.Dense(1), "not the batch size"),
        (lambda: layers.Conv2D(1, 1), "not the batch size"),
        (lambda: layers.Dense(1, num_rows=1 / 100), "num_rows"),
        (lambda: layers.Dense(0, num_rows=1), "units"),
        (lambda: layers.Dense(1, num_rows=1, prior_scale=0), "prior_scale"),
        (lambda: layers.Dense(1, num_rows=1, estimator="local"), "flipout"),
        (lambda: layers.Dense(1, num_rows=1, seed=0.5), "seed"),
        (lambda: layers.Dense(1, num_rows=1, kernel_regularizer="l2"), "prior_scale"),
        (lambda: layers.Dense(1, num_rows=1).posterior(), "no weights"),
        (lambda: layers.Dense(1, num_rows=1).build((None, None)), "size of axis"),
        (lambda: layers.Conv2D(1, (1, 1, 1), num_rows=1), "pair"),
        (lambda: layers.Conv2D(1, 2, 2, dilation_rate=2, num_rows=1), "both exceed"),
        (lambda: layers.Conv2D(2, 1, groups=2, num_rows=1).build((1, 2, 2, 3)), "groups"),
        (lambda: layers.Conv2D(1, 3, num_rows=1).build((1, 2, 2, 1)), "larger than"),
    ],
)
def test_bad_arguments_are_named(make, message):
    with pytest.raises(ModelError, match=message):
        make()
