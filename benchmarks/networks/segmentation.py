"""Three classes at each pixel of simulated images, with an uncertain last layer of 51 weights."""

import keras
import numpy as np

import tfbayes as tb
from benchmarks.harness import print_table, timed
from benchmarks.networks.plain import epoch_seconds, prediction_seconds, quickest

SIDE, BATCH_SIZE, NUM_SEEN = 32, 16, 4000
NUMS_IMAGES = (200, 2000)


def images(count, rng):
    """A bright disc and a dark square in noise, and each pixel's class."""
    grid = np.stack(np.mgrid[:SIDE, :SIDE], -1)
    disc, square = grid - rng.uniform(6, SIDE - 6, (2, count, 1, 1, 2))
    y = np.where(np.square(disc).sum(-1) < 36, 1, 2 * (np.abs(square).max(-1) < 5))
    x = np.array([0, 1, -1])[y] + rng.normal(size=y.shape)
    return x[..., None].astype(np.float32), y


def u_net():
    keras.utils.set_random_seed(0)
    layers, given = keras.layers, keras.Input((SIDE, SIDE, 1))

    def twice(features, units):
        for _ in range(2):
            features = layers.Conv2D(units, 3, padding="same", activation="relu")(features)
        return features

    fine = twice(given, 16)
    coarse = layers.UpSampling2D()(twice(layers.MaxPooling2D()(fine), 32))
    features = twice(layers.Concatenate()([fine, coarse]), 16)
    network = keras.Model(given, layers.Conv2D(3, 1, activation="softmax")(features))
    network.compile("adam", "sparse_categorical_crossentropy", jit_compile=False)
    return network


def main():
    rng, rows = np.random.default_rng(0), []
    for count in NUMS_IMAGES:
        (x, y), (x_new, y_new), network = images(count, rng), images(200, rng), u_net()
        epoch = epoch_seconds(network, x, y, BATCH_SIZE, NUM_SEEN // count).min()
        rows.append([count, epoch, *measure(network, x, y, x_new, y_new, epoch)])
    costs = ["Epoch (s)", "First fit (epochs)", "Later fit (epochs)", "Predict (× plain)"]
    print_table(["Images", *costs, "Pixels right", "Verdict"], rows)


def measure(network, x, y, x_new, y_new, epoch):
    built, model = timed(lambda: tb.neural_network(network, x, y, weights="last_layer"))
    first, fit = timed(tb.fit_laplace, model)
    later = timed(lambda: tb.fit_laplace(model.with_data(x, y)))[0]
    predict = quickest(lambda: fit.predict(x_new).probabilities())
    plain = prediction_seconds(network, x_new, (16, 64))
    right = np.mean(fit.predict(x_new).probabilities().argmax(-1) == y_new)
    costs = (built + first) / epoch, later / epoch, predict / plain
    return *costs, f"{right:.1%}", fit.diagnostics.codes or "ok"
