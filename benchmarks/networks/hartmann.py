"""Bayesian optimisation of the six-dimensional Hartmann function, by Thompson sampling."""

import time
import warnings

import keras
import numpy as np

import tfbayes as tb
from benchmarks.harness import peak_megabytes, print_table, timed

NUM_FIRST, NUM_ROUNDS, NUM_CANDIDATES, NUM_SEEDS, EPOCHS = 30, 100, 5000, 10, 300
UNITS, NEARNESS, NUM_BLIND = 50, 0.2, 200
HEIGHTS = np.array([1.0, 1.2, 3.0, 3.2])
SHARPNESS = np.array(
    [
        [10, 3, 17, 3.5, 1.7, 8],
        [0.05, 10, 17, 0.1, 8, 14],
        [3, 3.5, 1.7, 10, 17, 8],
        [17, 8, 0.05, 10, 0.1, 14],
    ]
)
CENTRES = 1e-4 * np.array(
    [
        [1312, 1696, 5569, 124, 8283, 5886],
        [2329, 4135, 8307, 3736, 1004, 9991],
        [2348, 1451, 3522, 2883, 3047, 6650],
        [4047, 8828, 8732, 5743, 1091, 381],
    ]
)
MAXIMUM = 3.32237


def hartmann(x):
    """The function's negative, on inputs from -1 to 1."""
    return np.exp(-np.sum(SHARPNESS * ((x[:, None] + 1) / 2 - CENTRES) ** 2, -1)) @ HEIGHTS


def untrained(seed):
    keras.utils.set_random_seed(seed)
    hidden = keras.layers.Dense(UNITS, "relu")
    network = keras.Sequential([keras.Input((6,)), hidden, keras.layers.Dense(1)])
    network.compile(keras.optimizers.Adam(0.01), "mse", steps_per_execution=EPOCHS)
    return network


def train(network, x, y):
    """Full-batch steps, all in one call of Keras's compiled loop."""
    rows = np.tile(np.arange(len(y)), EPOCHS)
    network.fit(x[rows], y[rows], len(y), shuffle=False, verbose=0)


def candidates_near(point, rng):
    """Half lie anywhere, and half near the best point so far."""
    near = point + NEARNESS * rng.normal(size=(NUM_CANDIDATES // 2, 6))
    return np.concatenate([rng.uniform(-1, 1, near.shape), near.clip(-1, 1)])


def search(x, choose, rng):
    """The regret after the rounds. `choose` picks the place of one of the candidates."""
    for _ in range(NUM_ROUNDS):
        candidates = candidates_near(x[hartmann(x).argmax()], rng)
        x = np.concatenate([x, candidates[[choose(candidates)]]])
    return MAXIMUM - hartmann(x).max()


def optimise(seed):
    """The regrets of Thompson sampling and of two searches without a model, and a round's costs."""
    rng, network = np.random.default_rng(seed), untrained(seed)
    x = rng.uniform(-1, 1, (NUM_FIRST, 6))
    train(network, x, y := hartmann(x))
    fit, seconds, peaks = tb.fit_laplace(tb.neural_network(network, x, y), progress=False), [], []

    def by_thompson(candidates):
        nonlocal fit
        start = time.perf_counter()
        best = fit.predict(candidates).mean_draws(1, seed=rng.integers(2**31))[0].argmax()
        fit = fit.update(candidates[[best]], hartmann(candidates[[best]]))
        seconds.append(time.perf_counter() - start)
        peaks.append(peak_megabytes())
        return best

    regret, blind = search(x, by_thompson, rng), rng.uniform(-1, 1, (NUM_BLIND, NUM_ROUNDS, 6))
    at_random = MAXIMUM - np.maximum([hartmann(each).max() for each in blind], y.max())
    nearby = [search(x, lambda k: rng.integers(len(k)), rng) for _ in range(5)]
    regrets = regret, np.median(at_random), np.mean(regret < at_random), np.median(nearby)
    again = timed(train, network, x, y)[0]
    costs = np.median(seconds), np.median(seconds) / again, peaks[-1] - peaks[NUM_ROUNDS // 10]
    return *regrets, *costs, fit.diagnostics.codes or "ok"


def main():
    with warnings.catch_warnings(action="ignore", category=tb.InferenceWarning):
        rows = [[seed, *optimise(seed)] for seed in range(NUM_SEEDS)]
    regrets = ["Regret", "Median of random searches", "Share beaten", "Of random candidates"]
    costs = ["Seconds a round", "× training again", "Memory gained after round 10 (MB)"]
    print_table(["Seed", *regrets, *costs, "Verdict"], rows)
    wins = sum(row[1] < row[2] for row in rows)
    print(f"Regret is below random search's median on {wins} seeds of {NUM_SEEDS}.")
    print(f"Against single random searches it wins {np.mean([row[3] for row in rows]):.0%}.")
