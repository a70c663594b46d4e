"""Callbacks, `.keras` files and export."""

import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

from tfbayes import layers

# Saved by tfbayes 0.1.0 and never to be saved again: it stands for users' files. It has one output
# for each loss; every mean is 0.5, every scale 0.25, and the learned noise 0.75.
FIXTURE = Path(__file__).with_name("saved_by_0_1_0.keras")

LOAD_AND_DRAW = """
import sys
import keras, numpy as np
import tfbayes.layers

model = keras.saving.load_model(sys.argv[1])
assert isinstance(model.loss, tfbayes.layers.CategoricalNLL)
x = np.ones((1, 4, 4, 1))
assert np.all(model.predict(x, verbose=0) != model.predict(x, verbose=0))
np.savez(sys.argv[2], *model.get_weights())
"""


@pytest.mark.slow
def test_a_classifier_trains_with_callbacks_and_loads_in_a_new_process(tmp_path):
    rng = np.random.default_rng(0)
    y = rng.integers(2, size=300)
    x = rng.normal(size=(300, 4, 4, 1)) + (2 * y - 1)[:, None, None, None]
    keras.utils.set_random_seed(0)
    model = keras.Sequential(
        [
            keras.Input((4, 4, 1)),
            layers.Conv2D(4, 3, activation="relu", num_rows=200, seed=1),
            keras.layers.Flatten(),
            layers.Dense(2, num_rows=200),
        ]
    )
    model.compile(
        keras.optimizers.Adam(0.02), layers.CategoricalNLL(), metrics=["accuracy"], jit_compile=True
    )
    path = tmp_path / "best.keras"
    # Taking the highest loss for the best forces an early stop and a real restore.
    stopping = keras.callbacks.EarlyStopping(mode="max", patience=5, restore_best_weights=True)
    checkpoint = keras.callbacks.ModelCheckpoint(path, mode="max", save_best_only=True)
    history = model.fit(
        x[:200],
        y[:200],
        validation_data=(x[200:], y[200:]),
        batch_size=50,
        epochs=30,
        callbacks=[stopping, checkpoint],
        verbose=0,
    ).history
    assert model.jit_compile
    assert len(history["loss"]) < 30
    assert history["val_accuracy"][-1] > 0.95
    assert np.all(model.predict(x[:1], verbose=0) != model.predict(x[:1], verbose=0))

    loaded = tmp_path / "loaded.npz"
    subprocess.run([sys.executable, "-c", LOAD_AND_DRAW, path, loaded], check=True)
    with np.load(loaded) as weights:
        for theirs, ours in zip(weights.values(), model.get_weights(), strict=True):
            np.testing.assert_array_equal(theirs, ours)


def test_a_file_from_the_first_release_opens():
    model = keras.saving.load_model(FIXTURE)
    for name in ("conv", "dense"):
        layer = model.get_layer(name)
        assert (layer.num_rows, layer.prior_scale) == (100, 2.0)
        for weights in layer.posterior().values():
            np.testing.assert_allclose(weights.mean(), 0.5)
            np.testing.assert_allclose(weights.stddev(), 0.25, rtol=1e-6)

    x = np.ones((1, 2, 2, 1))
    outputs = model(x)
    assert np.all(outputs[0].numpy() != model(x)[0].numpy())
    known, learned, bernoulli, categorical = model.loss
    np.testing.assert_allclose(known.distribution(outputs[0]).stddev(), 0.5)
    np.testing.assert_allclose(learned.distribution(outputs[1]).stddev(), 0.75, rtol=1e-5)
    assert isinstance(bernoulli, layers.BernoulliNLL)
    assert isinstance(categorical, layers.CategoricalNLL)


def test_an_exported_model_still_draws(tmp_path):
    model = keras.Sequential(
        [keras.Input((2,)), layers.Dense(1, num_rows=5), layers.LearnedNoise()]
    )
    model.export(tmp_path / "export", verbose=False)
    loaded = tf.saved_model.load(tmp_path / "export")
    first, second = (loaded.serve(tf.ones((1, 2))).numpy()[0] for _ in range(2))
    assert first[0] != second[0]
    assert np.logaddexp(0, first[1]) == pytest.approx(1.0)
