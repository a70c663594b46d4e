from types import SimpleNamespace

import keras
import numpy as np
import pytest


@pytest.fixture(autouse=True)
def fixed_initial_weights():
    keras.utils.set_random_seed(0)


@pytest.fixture(scope="session")
def train():
    def fit(network, x, y, loss="mse", steps=1500, rate=0.02, batch_size=64):
        optimizer = keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(rate, steps))
        network.compile(optimizer, loss, steps_per_execution=100)
        rows = np.random.default_rng(0).integers(len(y), size=steps * batch_size)
        network.fit(x[rows], y[rows], batch_size=batch_size, shuffle=False, verbose=0)
        return network

    return fit


@pytest.fixture(scope="session")
def linreg():
    """Two correlated predictors, noise 0.5 and prior sd 5, with the exact posterior."""
    rng = np.random.default_rng(1)
    x = rng.multivariate_normal([0, 0], [[1, 0.9], [0.9, 1]], 100)
    y = x @ [1.0, -2.0] + 0.5 * rng.normal(size=100)
    covariance = np.linalg.inv(x.T @ x / 0.25 + np.eye(2) / 25)
    return SimpleNamespace(x=x, y=y, mean=covariance @ x.T @ y / 0.25, covariance=covariance)


@pytest.fixture(scope="session")
def sine(train):
    """sin 2x with noise 0.1, and a network with Dropout and BatchNormalization trained on it."""
    keras.utils.set_random_seed(0)
    rng = np.random.default_rng(2)
    x = rng.uniform(-2, 2, (2300, 1))
    y = np.sin(2 * x[:, 0]) + 0.1 * rng.normal(size=len(x))
    network = keras.Sequential(
        [
            keras.Input((1,)),
            keras.layers.Dense(16, "tanh", name="hidden"),
            keras.layers.BatchNormalization(name="norm"),
            keras.layers.Dropout(0.02),
            keras.layers.Dense(1, name="last"),
        ]
    )
    train(network, x[:300], y[:300], steps=2000, rate=0.05, batch_size=256)
    return SimpleNamespace(network=network, x=x[:300], y=y[:300], x_new=x[300:], y_new=y[300:])
