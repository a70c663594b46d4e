"""A recommender of two towers, on simulated ratings of items that differ in popularity."""

import keras
import numpy as np

import tfbayes as tb
from benchmarks.harness import print_table, timed
from benchmarks.networks.plain import epoch_seconds
from tfbayes.assessment import scores

NUM_USERS, NUM_ITEMS, NUM_ROWS, NUM_HELD, UNITS = 5000, 2000, 60_000, 5000, 16
BATCH_SIZE, EPOCHS = 64, 8
COUNTS = (0, 3, 10, 30)


def ratings(rng):
    """Training, validation and test rows."""
    count, popularity = NUM_ROWS + 2 * NUM_HELD, 1 / np.arange(10, NUM_ITEMS + 10) ** 1.3
    users = rng.integers(NUM_USERS, size=count)
    items = rng.choice(NUM_ITEMS, count, p=popularity / popularity.sum())
    tastes, traits = rng.normal(0.5, 0.6, (NUM_USERS, 3)), rng.normal(0, 0.7, (NUM_ITEMS, 3))
    y = np.sum(tastes[users] * traits[items], 1) + 0.5 * rng.normal(size=count)
    parts = np.split(np.arange(count), [NUM_ROWS, NUM_ROWS + NUM_HELD])
    return [([users[rows, None], items[rows, None]], y[rows]) for rows in parts]


def two_towers():
    keras.utils.set_random_seed(0)
    layers, ids = keras.layers, [keras.Input((1,), dtype="int32") for _ in range(2)]
    towers = [
        layers.Dense(UNITS)(layers.Flatten()(layers.Embedding(size, UNITS)(each)))
        for size, each in zip((NUM_USERS, NUM_ITEMS), ids, strict=True)
    ]
    network = keras.Model(ids, layers.Dot(1)(towers))
    network.compile("adam", "mse", steps_per_execution=16)
    return network


def main():
    (train, validation, (x, y)), network = ratings(np.random.default_rng(0)), two_towers()
    epoch = epoch_seconds(network, *train, BATCH_SIZE, EPOCHS).min()
    seconds, fit = timed(
        lambda: tb.fit_laplace(tb.neural_network(network, *train, validation=validation))
    )
    prediction = fit.predict(x)
    covered = scores.is_covered(prediction.interval(0.9), y).mean()
    bins = np.digitize(np.bincount(train[0][1][:, 0], minlength=NUM_ITEMS)[x[1][:, 0]], COUNTS) - 1
    sds = np.bincount(bins, np.sqrt(prediction.epistemic_variance())) / np.bincount(bins)
    by_count = " ".join(f"{least}+: {sd:.3f}" for least, sd in zip(COUNTS, sds, strict=True))
    header = ["Epoch (s)", "Fit (epochs)", "90% intervals cover", "Epistemic sd by item's count"]
    row = [epoch, seconds / epoch, f"{covered:.1%}", by_count, fit.diagnostics.codes or "ok"]
    print_table([*header, "Verdict"], [row])
