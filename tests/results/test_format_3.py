"""Files from the code that introduced format 3. Every later release must read them as it did.

`python -m tests.results.test_format_3` wrote them. Never write them again.
"""

import json
from pathlib import Path

import keras
import numpy as np
import pandas as pd
import pytest

import tfbayes as tb
from tfbayes.networks import weights
from tfbayes.networks.laplace import forms
from tfbayes.networks.linearised import shortcut

FOLDER = Path(__file__).parent / "format_3"


def waves(*shape, rate=1.0):
    """Numbers that no generator's version can change."""
    return np.sin(rate * np.arange(np.prod(shape)) ** 2.0).reshape(shape)


def with_fixed_weights(*layers):
    network = keras.Sequential(layers, name="network")
    network.set_weights([waves(*value.shape, rate=0.7) for value in network.get_weights()])
    return network


def images():
    convolution = keras.layers.Conv2D(2, 2, activation="tanh", name="first")
    network = with_fixed_weights(
        keras.Input((3, 3, 1)),
        convolution,
        keras.layers.Flatten(),
        keras.layers.Dense(3, name="last"),
    )
    x = waves(200, 3, 3, 1)
    y = np.argmax(network(x) + waves(200, 3, rate=2.0), 1)
    options = {"likelihood": "categorical", "validation": (x[100:], y[100:])}
    return tb.neural_network(network, x[:100], y[:100], **options), x[:3]


def prices():
    hidden = keras.layers.Dense(2, "tanh", name="first")
    network, x = (
        with_fixed_weights(keras.Input((2,)), hidden, keras.layers.Dense(1, name="last")),
        waves(200, 2),
    )
    y = np.exp(network(x)[:, 0] + 0.1 * waves(200, rate=2.0))
    options = {"likelihood": "lognormal", "validation": (x[100:], y[100:])}
    return tb.neural_network(network, x[:100], y[:100], **options), x[:3]


def groups():
    table = pd.DataFrame({"x": waves(96), "t": waves(96, rate=3.0), "g": np.arange(96) % 12})
    own = waves(12, 2, rate=0.3)[table["g"]]
    table["y"] = (
        own[:, 0] + own[:, 1] * table["x"] + np.sin(3 * table["t"]) + 0.3 * waves(96, rate=2.0)
    )
    return tb.regression("y ~ x + s(t, k=6) + (x | g)", table), table[:3]


def readings(result, x):
    prediction = result.predict(x)
    ends = prediction.class_set(0.9) if prediction.mean().ndim > 1 else prediction.interval(0.9)
    return np.concatenate([np.ravel(k) for k in (prediction.mean(), prediction.variance(), ends)])


def served(name, x):
    return np.concatenate(
        [np.ravel(k) for k in keras.saving.load_model(FOLDER / f"{name}.keras")(x)]
    )


# A regression's approximation predicts from draws, which the stored readings took with seed 0.
@pytest.mark.parametrize(
    "build", [images, prices, pytest.param(groups, marks=pytest.mark.stored_seeds)]
)
def test_a_stored_result_predicts_and_serves_as_it_did(build):
    (model, x), name = build(), build.__name__
    expected = json.loads((FOLDER / "readings.json").read_text())
    result = tb.load(FOLDER / f"{name}.npz", model)
    np.testing.assert_allclose(readings(result, x), expected[name], rtol=2e-3, atol=1e-5)
    assert len(tb.load(FOLDER / f"{name}.npz").summary()) == len(result.summary())
    if build is not groups:
        np.testing.assert_allclose(
            served(name, x), expected[f"{name} served"], rtol=1e-3, atol=1e-5
        )


def _write():
    FOLDER.mkdir()
    found = {}
    # So that a tiny network is stored as a large one is.
    weights._EXPENSIVE_ROW, forms.MOST_FOR_FULL, shortcut._MAX_ERROR = 0, 0, 1
    for name, (model, x) in {"images": images(), "groups": groups()}.items():
        (result := tb.fit_laplace(model)).save(FOLDER / f"{name}.npz")
        found[name] = readings(result, x).tolist()
        if name == "images":
            assert "shortcut_error" in result.info
            result.to_keras(entropy=True).save(FOLDER / "images.keras")
            found["images served"] = served(name, x).tolist()
    weights._EXPENSIVE_ROW = 2**13
    model, x = prices()
    (result := tb.fit_vi(model, "mean_field", seed=0, num_steps=400)).save(FOLDER / "prices.npz")
    result.to_keras(interval=0.9).save(FOLDER / "prices.keras")
    found |= {"prices": readings(result, x).tolist(), "prices served": served("prices", x).tolist()}
    (FOLDER / "readings.json").write_text(json.dumps(found, indent=1) + "\n")


if __name__ == "__main__":
    _write()
