"""What plain Keras takes, to set other times against."""

import time

import keras
import numpy as np

from benchmarks.harness import timed

PREDICTION_BATCHES = (256, 512, 1024)


def quickest(call, repeats=3):
    """The least seconds of some warm calls."""
    call()
    return min(timed(call)[0] for _ in range(repeats))


def epoch_seconds(network, x, y, batch_size, epochs):
    """Train the network, and return the seconds of each epoch."""
    ends = [time.perf_counter()]
    note = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: ends.append(time.perf_counter()))
    network.fit(x, y, batch_size, epochs, 0, [note])
    return np.diff(ends)


def prediction_seconds(model, x, batches=PREDICTION_BATCHES, repeats=3):
    """At the best of some batch sizes."""
    return min(quickest(lambda k=k: model.predict(x, k, verbose=0), repeats) for k in batches)
