"""Rows in files of very different sizes, their exact posteriors, and workers that are threads."""

import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import keras
import numpy as np
import scipy.special
import tensorflow as tf
import tensorflow_probability as tfp

import tfbayes as tb
from tfbayes.data.rows import limits
from tfbayes.data.rows.opening import open_rows
from tfbayes.data.rows.rows import Given
from tfbayes.runtime.replicas import OnWorkers, Replicas

tfd = tfp.distributions

# Three workers get 2,000 rows, none and 1,000. The rows are sorted, so no shard is like the whole.
SIZES = (2000, 0, 300, 700)
_RNG = np.random.Generator(np.random.PCG64(0))
X = np.sort(_RNG.normal(size=sum(SIZES))).astype(np.float32)
CLASS = (_RNG.logistic(size=len(X)) < 0.5 + 0.6 * X).astype(np.float32)
GROUP = np.minimum(_RNG.integers(0, 12, len(X)) + (X > 2) * 12, 12)
GROUP[-1] = 13  # Only the last file has these two, and the very last row is alone in its group.
LEVEL = (0.1 * X + _RNG.normal(size=14)[GROUP] * 0.3 + _RNG.normal(size=len(X))).astype(np.float32)
TABLE = {"x": X, "class": CLASS, "level": LEVEL, "group": np.char.add("g", GROUP.astype(str))}


def shrink_memory(set_attribute=setattr):
    """Datasets of a few thousand rows are then streamed, in several chunks and windows."""
    set_attribute(limits, "CHUNK_BYTES", 2**12)
    set_attribute(limits, "RESIDENT_BYTES", 2**13)
    set_attribute(limits, "MOST_SAMPLED", 512)
    set_attribute(limits, "WINDOW_BYTES", 2**14)


def opened(*given, **options):
    return open_rows(Given(*given), **options)


def write(folder):
    lines = [",".join(map(str, row)) for row in zip(*TABLE.values(), strict=True)]
    for index, rows in enumerate(np.split(np.array(lines), np.cumsum(SIZES)[:-1])):
        Path(folder, f"{index}.csv").write_text("".join(f"{row}\n" for row in rows))
    return files(folder)


def files(folder):
    return [f"{folder}/{index}.csv" for index in range(len(SIZES))]


def table(names, opened=None):
    """Batches of dicts. The name of each file that is read is added to the set `opened`."""

    def lines(name):
        if opened is not None:
            name = tf.ensure_shape(tf.numpy_function(note, [name], tf.string), [])
        return tf.data.TextLineDataset(name)

    def note(name):
        opened.add(Path(name.decode()).stem)
        return name

    def parse(text):
        return dict(zip(TABLE, tf.io.decode_csv(text, [0.0, 0.0, 0.0, ""]), strict=True))

    return tf.data.Dataset.from_tensor_slices(names).flat_map(lines).batch(100).map(parse)


def pairs(names, y="class", opened=None):
    return table(names, opened).map(lambda row: (row["x"], row[y]))


def logistic(*data):
    return tb.Model(
        {"a": tfd.Normal(0.0, 0.1), "b": tfd.LogNormal(0.0, 1.0)},
        lambda p, x: tfd.Bernoulli(p["a"] + p["b"] * x, dtype=tf.float32),
        *data,
    )


def classifier(*data, **options):
    layers = [keras.layers.Dense(2, "tanh", name="hidden"), keras.layers.Dense(1, name="last")]
    network = keras.Sequential([keras.Input((1,)), *layers], name="tiny")
    network.set_weights([np.array(k) for k in ([[0.3, 0.5]], [0, 0.25], [[1], [0.6]], [0.35])])
    return tb.neural_network(network, *data, likelihood="bernoulli", **options)


def exact_logistic(rows=slice(None)):
    """The means and sds, on a grid. The prior is tight enough that counting it twice would show."""
    a, b = np.meshgrid(np.linspace(-0.4, 1.0, 71), np.linspace(0.1, 1.3, 61))
    log_prob = -0.5 * (a / 0.1) ** 2 - np.log(b) - 0.5 * np.log(b) ** 2
    logits = (a[..., None] + b[..., None] * X[rows]) * (2 * CLASS[rows] - 1)
    weights = scipy.special.softmax(log_prob + scipy.special.log_expit(logits).sum(-1))
    mean = np.array([np.sum(weights * each) for each in (a, b)])
    return mean, np.sqrt(np.array([np.sum(weights * each**2) for each in (a, b)]) - mean**2)


def assert_exact_logistic(result):
    found, (mean, sd) = result.summary(), exact_logistic()
    assert result.diagnostics.ok, result.diagnostics
    if isinstance(result, tb.Posterior):
        assert found["ess_bulk"].min() > 400
        assert np.all(np.abs(found["mean"] - mean) < 4 * found["mcse_mean"])
    else:
        assert np.all(np.abs(found["mean"] - mean) < 0.15 * sd)
    np.testing.assert_allclose(found["sd"], sd, rtol=0.1)


class _Meeting:
    """What `Collectives` does, between threads."""

    def __init__(self, worker, slots, barrier):
        self._worker, self._slots, self._barrier = worker, slots, barrier

    def gather(self, message):
        self._slots[self._worker] = message
        self._barrier.wait()
        messages = list(self._slots)
        self._barrier.wait()
        return messages

    def sum(self, vector):
        return np.sum(self.gather(vector), 0)


def on_threads(count, work):
    """What `work(replicas)` returns or raises on each of so many workers."""
    slots, barrier = [None] * count, threading.Barrier(count, timeout=120)

    def run(worker):
        replicas = OnWorkers.__new__(OnWorkers)
        Replicas.__init__(replicas)
        replicas.worker, replicas.num_workers, replicas.count = worker, count, count
        replicas._collectives = _Meeting(worker, slots, barrier)
        try:
            return work(replicas)
        except (tb.ModelError, tb.InferenceError) as error:
            return error
        except threading.BrokenBarrierError:  # Let the worker that failed first say why.
            return None
        except BaseException:
            barrier.abort()
            raise

    with ThreadPoolExecutor(count) as pool:
        results = list(pool.map(run, range(count)))
    assert not barrier.broken, "A worker did not meet the others in time."
    return results
