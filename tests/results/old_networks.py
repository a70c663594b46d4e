"""Networks whose defaults have changed since format 3.

The last release of that format wrote `format_3/networks` by running this file. Never write those
files again.
"""

import contextlib
import json
import sys
from pathlib import Path
from unittest import mock

import keras
import numpy as np

import tfbayes as tb

layers = keras.layers


def waves(*shape, rate=1.0):
    """Numbers that no generator's version can change."""
    return np.sin(rate * np.arange(np.prod(shape)) ** 2.0).reshape(shape)


def fixed(shape, *body, loss=None):
    network = keras.Sequential([keras.Input(shape), *body], name="network")
    network.set_weights([waves(*value.shape, rate=0.7) for value in network.get_weights()])
    network.compile(loss=loss)
    return network


def steps():
    network, x = fixed((3, 2), layers.Dense(1, name="last")), waves(80, 3, 2)
    y = network(x).numpy() + 0.1 * waves(80, 3, 1, rate=2.0)
    return tb.neural_network(network, x[:40], y[:40], validation=(x[40:], y[40:])), x[:3]


def embedding():
    body = layers.Embedding(60_000, 2, name="table"), layers.Flatten(), layers.Dense(1, name="last")
    network, x = fixed((1,), *body), np.arange(40)[:, None]
    return tb.neural_network(network, x, network(x)[:, 0] + 0.1 * waves(40)), x[:3]


def constrained():
    last = layers.Dense(1, name="last", kernel_constraint=keras.constraints.NonNeg())
    x = waves(40, 1)
    return tb.neural_network(fixed((1,), last), x, 2 * x[:, 0] + 0.1 * waves(40, rate=2.0)), x[:3]


def proportions():
    network = fixed((2,), layers.Dense(1, "sigmoid", name="last"), loss="binary_crossentropy")
    x = waves(40, 2)
    return tb.neural_network(network, x, network(x)[:, 0] + 0.02 * waves(40, rate=2.0)), x[:3]


def logits():
    loss = keras.losses.BinaryCrossentropy(from_logits=True)
    network, x = fixed((2,), layers.Dense(1, name="last"), loss=loss), waves(40, 2)
    return tb.neural_network(network, x, 1.0 * (x[:, 1] > 0)), x[:3]


def large_classifier():
    spread = layers.RepeatVector(5000), layers.GlobalAveragePooling1D()
    body = layers.Dense(2, "tanh", name="first"), *spread, layers.Dense(1, name="last")
    network, x = fixed((2,), *body), waves(16, 2)
    network.layers[-1].kernel.assign(9 * network.layers[-1].kernel)
    return tb.neural_network(network, x, network(x).numpy() > 0, likelihood="bernoulli")


STILL_RIGHT = [steps, embedding, constrained, proportions]
TEMPERED = {
    "fit_vi": {"num_steps": 16},
    "sample": {"method": "stochastic", "num_epochs": 100, "num_draws": 10},
}


def tempered(method, folder):
    options = {"seed": 0, "jit_compile": False, "checkpoint": folder, **TEMPERED[method]}
    return getattr(tb, method)(large_classifier(), **options)


def reading(result, x):
    prediction = result.predict(x)
    return np.concatenate([np.ravel(prediction.mean()), np.ravel(prediction.variance())]).tolist()


def _write(folder):
    from tfbayes.runtime import runner

    found = {}
    for build in (*STILL_RIGHT, logits):
        model, x = build()
        (result := tb.fit_laplace(model)).save(folder / f"{build.__name__}.npz")
        found[build.__name__] = reading(result, x)
    whole_stage = runner.Runner.run

    def one_stage(*args, **kwargs):
        whole_stage(*args, **kwargs)
        raise KeyboardInterrupt

    for method in TEMPERED:
        found[method] = np.concatenate([*tempered(method, None).mean().values()], None).tolist()
        cut_off = mock.patch.object(runner.Runner, "run", one_stage)
        with cut_off, contextlib.suppress(KeyboardInterrupt):
            tempered(method, folder / method)
    (folder / "readings.json").write_text(json.dumps(found, indent=1) + "\n")


if __name__ == "__main__":
    _write(Path(sys.argv[1]))
