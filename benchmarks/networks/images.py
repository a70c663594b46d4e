"""LeNet-5 on Fashion-MNIST: each method's cost as a ratio to plain Keras, and its quality."""

import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import scipy.optimize
import scipy.special
import tensorflow as tf

import tfbayes as tb
from benchmarks.harness import print_table, timed
from benchmarks.networks import fashion
from benchmarks.networks.ivon import ivon_draws
from benchmarks.networks.plain import (
    PREDICTION_BATCHES,
    epoch_seconds,
    prediction_seconds,
    quickest,
)
from tfbayes.assessment import scores

NUM_MEMBERS, NUM_DRAWS, DROPOUT = 5, 20, 0.2
# Chosen on the validation rows.
IVON = {"rate": 0.05, "temperature": 0.1, "prior_sd": 0.2}
# A cold posterior predicts better here (Wenzel et al., 2020).
TEMPERATURE = 0.1
METHODS = {
    "Laplace, last layer": (tb.fit_laplace, "last_layer"),
    "Laplace, all weights": (tb.fit_laplace, "all"),
    "`fit_vi`": (partial(tb.fit_vi, temperature=TEMPERATURE), "all"),
    "`sample`": (partial(tb.sample, temperature=TEMPERATURE), "all"),
}


class Trial:
    def __init__(self, data):
        self.data, self.rows = data, []
        self.network, seconds = self.train(0)
        self.epoch = min(seconds)
        self.network_bytes = 4 * self.network.count_params()

    def train(self, seed, dropout=0.0):
        """A network, and the seconds of each epoch."""
        network = fashion.lenet(seed, dropout)
        return network, epoch_seconds(network, *self.data.train, fashion.BATCH_SIZE, fashion.EPOCHS)

    def keras_seconds(self, model, repeats=3):
        batches = PREDICTION_BATCHES[: None if repeats > 1 else 1]
        return prediction_seconds(model, self.data.test[0], batches, repeats)

    def add(self, name, probabilities, fit=None, predict=None, serve=None, *rest):
        """`probabilities` maps images to their class probabilities."""
        plain = self.keras_seconds(
            self.network
        )  # Anew each time, since the machine's speed drifts.
        found = [(probabilities(x), y) for x, y in (self.data.test, self.data.rotated)]
        nll, turned = (-np.log(p[np.arange(len(y)), y] + 1e-30).mean() for p, y in found)
        quality = scores.of_classes(found[0][0], found[0][1].astype(float))
        ratios = [fit and fit / self.epoch, *(each and each / plain for each in (predict, serve))]
        figures = [
            f"{nll:.4f}",
            f"{quality['ece']:.3f}",
            f"{quality['accuracy']:.1%}",
            f"{turned:.2f}",
        ]
        self.rows.append([name, *ratios, *figures, *rest])
        print(self.rows[-1], flush=True)

    def softmax(self, network, x, temperature=1.0):
        return scipy.special.softmax(network.predict(x, 512, verbose=0) / temperature, 1)

    def plain(self):
        def loss(temperature):
            return -scipy.special.log_softmax(logits / temperature, 1)[np.arange(len(y)), y].mean()

        self.add("The network", lambda x: self.softmax(self.network, x))
        start, (x, y) = time.perf_counter(), self.data.validation
        logits = self.network.predict(x, 512, verbose=0)
        best = scipy.optimize.minimize_scalar(loss, bounds=(0.2, 5)).x
        seconds = time.perf_counter() - start
        self.add("Temperature scaling", lambda x: self.softmax(self.network, x, best), seconds)

    def ours(self, name):
        method, weights = METHODS[name]
        options = {
            "likelihood": "categorical",
            "weights": weights,
            "validation": self.data.validation,
        }
        start = time.perf_counter()
        result = method(tb.neural_network(self.network, *self.data.train, **options), seed=0)
        self.report(name, result, time.perf_counter() - start)
        return result

    def report(self, name, result, seconds):
        def probabilities(x):
            return result.predict(x).probabilities()

        repeats = 3 if name.startswith("Laplace") else 1
        predict, served = (
            quickest(lambda: probabilities(self.data.test[0]), repeats),
            result.to_keras(),
        )
        with tempfile.TemporaryDirectory() as folder:
            served.save(path := Path(folder, "served.keras"))
            size = path.stat().st_size / self.network_bytes
        serve = self.keras_seconds(served, repeats)
        self.add(
            name, probabilities, seconds, predict, serve, size, result.diagnostics.codes or "ok"
        )

    def ensemble(self):
        trained = [self.train(seed) for seed in range(1, NUM_MEMBERS)]
        members = [self.network, *(network for network, _ in trained)]
        options = {"likelihood": "categorical", "validation": self.data.validation}
        seconds, result = timed(lambda: tb.ensemble(members, *self.data.train, **options))
        self.report(
            f"`ensemble` of {NUM_MEMBERS}", result, seconds + sum(k.sum() for _, k in trained)
        )

    def dropout(self):
        def probabilities(x):
            batches = np.array_split(x, len(x) // 500)
            passes = (np.concatenate([draw(k) for k in batches]) for _ in range(NUM_DRAWS))
            return np.mean([scipy.special.softmax(each, 1) for each in passes], 0)

        network, seconds = self.train(0, DROPOUT)
        draw = tf.function(lambda x: network(x, training=True))
        predict = timed(probabilities, self.data.test[0])[0]
        self.add("MC dropout, trained anew", probabilities, seconds.sum(), predict)

    def ivon(self, epochs):
        seconds, draws = timed(
            lambda: ivon_draws(
                self.network, *self.data.train, epochs=epochs, count=NUM_DRAWS, **IVON
            )
        )
        members = [fashion.lenet(0) for _ in draws]
        for member, weights in zip(members, draws, strict=True):
            member.set_weights(weights)
        options = {"likelihood": "categorical", "validation": self.data.validation}
        result = tb.ensemble(members, *self.data.train, **options)
        self.add("IVON, on as many gradients", lambda x: result.predict(x).probabilities(), seconds)


def main(folder, only=None):
    trial = Trial(fashion.load(folder))
    trial.plain()
    for name in only or METHODS:
        result = trial.ours(name)
    if not only:
        trial.ivon(result.info["num_gradients"] * fashion.BATCH_SIZE / len(trial.data.train[1]))
        trial.ensemble()
        trial.dropout()
    print(
        f"\nAn epoch takes {trial.epoch:.1f} s, and plain prediction "
        f"{trial.keras_seconds(trial.network):.2f} s."
    )
    costs = ["Fit (epochs)", "Predict (× plain)", "Serve (× plain)"]
    quality = ["NLL", "ECE", "Accuracy", "NLL, rotated", "Export (× network)", "Verdict"]
    print_table(["Method", *costs, *quality], trial.rows)
