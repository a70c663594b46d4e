"""The jobs that workers or GPUs share: by rows from files, by chains, and a network's curvature."""

import gc

import numpy as np
import tensorflow as tf

import tfbayes as tb
from benchmarks import problems
from benchmarks.harness import first_and_warm, peak_megabytes, timed
from benchmarks.jobs.scaling import logistic_model
from benchmarks.networks import fashion
from tfbayes.runtime.replicas import replicas_of

_NUM_FILES = 8


def _over_devices():
    """All GPUs or, to try the job where there are fewer than two, two halves of the CPU."""
    if len(tf.config.list_physical_devices("GPU")) > 1:
        return tf.distribute.MirroredStrategy()
    halves = [tf.config.LogicalDeviceConfiguration()] * 2
    tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], halves)
    return tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])


STRATEGIES = {
    None: lambda: None,
    "workers": tf.distribute.MultiWorkerMirroredStrategy,
    "devices": _over_devices,
}


def _write(folder, name, x, y):
    """A record is a row's float32 numbers, with y last."""
    rows = np.c_[x.reshape(len(x), -1), y].astype(np.float32)
    for index, part in enumerate(np.array_split(rows, _NUM_FILES)):
        with tf.io.TFRecordWriter(f"{folder}/{name}-{index}.tfrecord") as writer:
            for row in part:
                writer.write(row.tobytes())


def _read(folder, name, shape):
    def parse(records):
        rows = tf.io.decode_raw(records, tf.float32)
        return tf.reshape(rows[:, :-1], [-1, *shape]), rows[:, -1]

    files = [f"{folder}/{name}-{index}.tfrecord" for index in range(_NUM_FILES)]
    return tf.data.TFRecordDataset(files).batch(1024).map(parse)


def write_rows(folder, rows, parameters):
    _write(folder, "rows", *problems.logistic_data(rows, parameters))
    yield {}


def write_images(folder):
    data, network = fashion.load(), fashion.lenet(0)
    _write(folder, "images", *data.train)
    network.fit(*data.train, fashion.BATCH_SIZE, fashion.EPOCHS, verbose=0)
    network.save_weights(f"{folder}/lenet.weights.h5")
    yield {}


def _sample(model, strategy, repeats, **options):
    times, posterior = first_and_warm(
        lambda seed: tb.sample(model, seed=seed, strategy=strategy, progress=False, **options),
        repeats,
    )
    table = posterior.summary()
    return times | {
        "gradients": posterior.info["num_gradients"],
        "verdict": posterior.diagnostics.codes,
        **{name: table[name].tolist() for name in ("mean", "sd", "mcse_mean")},
    }


def by_chains(strategy, rows, parameters, **options):
    strategy = STRATEGIES[strategy]()  # It has to exist before any other TensorFlow op runs.
    model = logistic_model(parameters, *problems.logistic_data(rows, parameters))
    yield _sample(model, strategy, split="chains", **options)


def by_rows(strategy, folder, parameters, **options):
    strategy = STRATEGIES[strategy]()
    seconds, model = timed(logistic_model, parameters, _read(folder, "rows", [parameters]))
    record = _sample(model, strategy, split="rows", **options)
    record |= {"first": seconds + record["first"], "peak": peak_megabytes()}
    yield record | {"held": _row_megabytes()}


def _row_megabytes():
    """Those of all live tensors that are long enough to hold rows."""
    tensors = (k for k in gc.get_objects() if isinstance(k, tf.Tensor) and hasattr(k, "numpy"))
    return sum(k.numpy().nbytes for k in tensors if k.shape[:1].num_elements() > 1000) / 1e6


def laplace(strategy, folder, repeats, curvature_rows):
    strategy, data, network = STRATEGIES[strategy](), fashion.load(), fashion.lenet(0)
    network.load_weights(f"{folder}/lenet.weights.h5")
    options = {"likelihood": "categorical", "weights": "all", "validation": data.validation}
    images = _read(folder, "images", [28, 28, 1])
    seconds, model = timed(lambda: tb.neural_network(network, images, **options))
    times, fit = first_and_warm(
        lambda _: tb.fit_laplace(
            model, curvature_rows=curvature_rows, strategy=strategy, seed=0, progress=False
        ),
        repeats,
    )
    probabilities = fit.predict(data.test[0][:1000], strategy=strategy).probabilities()
    yield times | {"first": seconds + times["first"], "predictions": probabilities.tolist()}


def reduction(sizes):
    """The seconds of a sum over the workers, inside a graph's loop, for each number of values."""
    replicas, count = replicas_of(STRATEGIES["workers"]()), 200

    @tf.function(autograph=False)
    def repeat(values):
        def advance(index, each):
            return index + 1, replicas.sum_in_graph(each, tf.zeros([1, 1])) / 2

        return tf.while_loop(lambda index, _: index < count, advance, (0, values))[1]

    for size in sizes:
        times, _ = first_and_warm(lambda _, n=size: repeat(tf.ones([1, n], tf.float64)), 3)
        yield {"size": size, "seconds": times["warm"] / count}
