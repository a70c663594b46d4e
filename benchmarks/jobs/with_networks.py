"""One method on a trained LeNet-5, on whatever device TensorFlow takes."""

import numpy as np

import tfbayes as tb
from benchmarks.harness import first_and_warm, timed
from benchmarks.networks import fashion, images


def method(name, folder):
    data, network, (fit, weights) = fashion.load(), fashion.lenet(0), images.METHODS[name]
    network.load_weights(f"{folder}/lenet.weights.h5")
    options = {"likelihood": "categorical", "weights": weights, "validation": data.validation}
    seconds, result = timed(
        lambda: fit(tb.neural_network(network, *data.train, **options), seed=0, progress=False)
    )
    x, y = data.test
    times, shares = first_and_warm(lambda _: result.predict(x).probabilities(), 1)
    nll = -np.log(shares[np.arange(len(y)), y] + 1e-30).mean()
    yield {"fit": seconds, "predict": times["warm"], "nll": nll, "ok": result.diagnostics.ok}
