"""The cost of predicting with an uncertain last layer, on LeNet-5 and on a cheap network."""

import keras
import numpy as np

import tfbayes as tb
from benchmarks.harness import print_table
from benchmarks.networks import fashion
from benchmarks.networks.plain import prediction_seconds, quickest

NUM_TRAINING, NUM_TEST, EPOCHS = 5000, 10_000, 3


def images(count, rng):
    """Ten faint patterns in noise."""
    patterns = np.random.default_rng(0).normal(size=(10, 7, 7, 1)).repeat(4, 1).repeat(4, 2)
    y = rng.integers(10, size=count)
    return (0.15 * patterns[y] + rng.normal(size=(count, 28, 28, 1))).astype(np.float32), y


def cheap(seed):
    """41,000 multiplications an image, where LeNet-5 has 417,000."""
    keras.utils.set_random_seed(seed)
    layers = keras.layers
    body = [layers.Conv2D(8, 5, 2, activation="relu"), layers.MaxPooling2D(), layers.Flatten()]
    head = [layers.Dense(40, "relu"), layers.Dense(10)]
    network = keras.Sequential([keras.Input((28, 28, 1)), *body, *head])
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    network.compile("adam", loss, jit_compile=False, steps_per_execution=16)
    return network


def measure(network, train, x):
    network.fit(*train, fashion.BATCH_SIZE, EPOCHS, verbose=0)
    fit = tb.fit_laplace(tb.neural_network(network, *train, weights="last_layer"))
    predict = quickest(lambda: fit.predict(x).probabilities(), 5)
    plain, serve = (prediction_seconds(each, x) for each in (network, fit.to_keras()))
    return plain, predict / plain, serve / plain, fit.info["curvature"]


def main():
    rng = np.random.default_rng(1)
    train, (x, _) = images(NUM_TRAINING, rng), images(NUM_TEST, rng)
    networks = {"LeNet-5": fashion.lenet, "A tenth as costly": cheap}
    rows = [[name, *measure(build(0), train, x)] for name, build in networks.items()]
    print_table(["Network", "Plain (s)", "Predict (× plain)", "Serve (× plain)", "Curvature"], rows)
