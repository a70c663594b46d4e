"""Six steps ahead: whether 90% intervals cover each step of a forecast, and the total."""

import keras
import numpy as np
import scipy.signal

import tfbayes as tb

WINDOW, STEPS = 24, 6


def six_steps_ahead(likelihood="multivariate_gaussian", seed=0):
    """The coverage of each step and of the total, and the verdict, for a seasonal AR(1) series."""
    rng, times = np.random.default_rng(seed), np.arange(100 + WINDOW + STEPS)
    level = scipy.signal.lfilter([0.3], [1, -0.9], rng.normal(size=(8000, len(times))))
    series = level + np.sin(2 * np.pi * (times / 12 + rng.random((len(level), 1))))
    x, y = series[:, -WINDOW - STEPS : -STEPS], series[:, -STEPS:]
    train, validation, test = zip(*(np.split(k, [3000, 4000]) for k in (x, y)), strict=True)

    keras.utils.set_random_seed(seed)
    layers = [keras.Input((WINDOW,)), keras.layers.Dense(32, "relu"), keras.layers.Dense(STEPS)]
    network = keras.Sequential(layers)
    rate = keras.optimizers.schedules.CosineDecay(0.01, 30 * 47)
    network.compile(keras.optimizers.Adam(rate), "mse", steps_per_execution=47)
    network.fit(*train, 64, 30, verbose=0)

    model = tb.neural_network(network, *train, likelihood=likelihood, validation=validation)
    prediction, y = tb.fit_laplace(model, progress=False).predict(test[0]), test[1]
    low, high = prediction.interval(0.9)
    least, most = np.quantile(prediction.sample(400, seed=seed).sum(-1), [0.05, 0.95], axis=0)
    total = np.mean((least <= y.sum(-1)) & (y.sum(-1) <= most))
    return np.mean((low <= y) & (y <= high), 0), total, prediction.diagnostics
