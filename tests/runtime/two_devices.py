"""A fresh process, since logical devices can be made only before TensorFlow starts."""

import importlib
import logging
import os
import random
import signal
import sys
import warnings

import keras
import numpy as np
import tensorflow as tf


def global_state():
    return {
        "environment": dict(os.environ),
        "warning filters": list(warnings.filters),
        "random": random.getstate(),
        "numpy random": repr(np.random.get_state()),
        "numpy options": (np.geterr(), np.get_printoptions()),
        "logging": (logging.root.level, list(logging.root.handlers), tf.get_logger().level),
        "signals": signal.getsignal(signal.SIGINT),
        "keras": (keras.config.floatx(), keras.config.dtype_policy().name),
        "tensorflow": (tf.config.optimizer.get_jit(), tf.config.functions_run_eagerly()),
        "pyplot": "matplotlib.pyplot" in sys.modules,
    }


def changed_by_importing():
    for name in ("pandas", "scipy.special", "scipy.linalg", "scipy.optimize", "scipy.fft"):
        importlib.import_module(name)
    importlib.import_module("tensorflow_probability").distributions.Normal  # noqa: B018 (it is lazy)
    before = global_state()
    importlib.import_module("tfbayes")
    return [name for name, value in global_state().items() if value != before[name]]


def split_rows(folder, strategy):
    import tfbayes as tb
    from tests import shards
    from tfbayes.models.target import as_problem

    model, options = shards.logistic(shards.X, shards.CLASS), {"seed": 0, "strategy": strategy}
    result = tb.sample(model, split="rows", target_ess=1000, checkpoint=f"{folder}/rows", **options)
    tb.fit_laplace(model, **options).save(f"{folder}/laplace.npz")
    parts = next(each for key, each in as_problem(model).memo.entries.items() if key[0] == "parts")
    means = [result.predict(shards.X[:5], strategy=each).mean() for each in (strategy, None)]
    network = shards.classifier(shards.X[:, None], shards.CLASS)
    fits = [tb.fit_laplace(network, strategy=each) for each in (strategy, None)]
    doubts = [each.predict(shards.X[:5, None]).epistemic_variance() for each in fits]
    return {
        "parts on": sorted({part["y"].backing_device[-5:] for part in parts}),
        "predictions differ by": np.ptp(means, axis=0).max().item(),
        "networks differ by": np.abs(doubts[0] / doubts[1] - 1).max().item(),
    }


def main(folder):
    changed = changed_by_importing()
    # This raises if the import has run any op.
    tf.config.set_logical_device_configuration(
        tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
    )
    import tfbayes as tb
    from tests.runtime import jobs
    from tfbayes.runtime.compiled.program import Trace

    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    facts = {"changed": changed}
    for method in jobs.CALLS:
        result = jobs.call(method, strategy=strategy, checkpoint=f"{folder}/{method}")
        with strategy.scope():
            facts[f"{method} repeats"] = jobs.digest(result) == jobs.digest(
                jobs.call(method, strategy=strategy)
            )
    jobs.call("fit_vi", strategy=strategy, batch_size=10, checkpoint=f"{folder}/batches")
    try:
        jobs.call("sample", strategy=strategy, num_chains=3)
    except tb.ModelError as error:
        facts["uneven"] = str(error)

    facts |= split_rows(folder, strategy)
    call = Trace.__call__

    def watched(self, flat):
        outputs = call(self, flat)
        # TensorFlow keeps int32 tensors on the host.
        placed = [part for part in tf.nest.flatten(outputs) if part.dtype != tf.int32]
        devices.update(part.backing_device[-5:] for part in placed)
        return outputs

    Trace.__call__ = watched
    for method in jobs.CALLS:
        devices = set()
        with tf.device("CPU:1"):
            jobs.call(method)
        facts[f"{method} on CPU:1"] = sorted(devices)
    jobs.tell(**facts)


if __name__ == "__main__":
    main(sys.argv[1])
