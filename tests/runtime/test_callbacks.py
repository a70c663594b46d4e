"""Keras callbacks watch a run, and change nothing in it."""

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
import tensorflow_probability as tfp

import tfbayes as tb

TARGET = tb.Target(lambda x: -0.5 * tf.reduce_sum(x**2), np.zeros(3))
Lambda = keras.callbacks.LambdaCallback


def watched(method, tmp_path, target=TARGET, **options):
    events = []
    hooks = {f"on_train_{k}": lambda logs, k=k: events.append(k) for k in ("begin", "end")}
    callbacks = [
        keras.callbacks.CSVLogger(tmp_path / "log.csv"),
        keras.callbacks.TensorBoard(tmp_path / "board"),
        Lambda(on_epoch_end=lambda epoch, logs: events.append(epoch), **hooks),
    ]
    result = method(target, seed=0, callbacks=callbacks, **options)
    log = pd.read_csv(tmp_path / "log.csv")
    assert events == ["begin", *log["epoch"], "end"] and len(log) > 0
    assert result.summary().equals(method(target, seed=0, **options).summary())
    return result, log


@pytest.mark.parametrize(
    "method", [tb.sample, pytest.param(tb.metropolis_hastings, marks=pytest.mark.slow)]
)
def test_the_logs_of_chains_are_those_of_the_draws(method, tmp_path):
    result, log = watched(method, tmp_path, num_draws=2000)
    kept, total = log["warm_up"] == 0, result.info["num_steps"]
    steps = np.diff(log["step"][kept], prepend=total - 2000)
    assert log["step"].iloc[-1] == total and steps.min() > 0 and not kept.all()
    for name, wanted in (
        ("loss", -result.sample_stats["lp"]),
        ("acceptance_rate", result.sample_stats["acceptance_rate"]),
    ):
        assert np.average(log[name][kept], weights=steps) == pytest.approx(wanted.mean())
    (file,) = (tmp_path / "board" / "train").iterdir()
    events = [tf.compat.v1.Event.FromString(k.numpy()) for k in tf.data.TFRecordDataset(str(file))]
    tags = [value.tag for event in events for value in event.summary.value]
    assert tags.count("epoch_loss") == len(log)


@pytest.mark.slow
def test_the_loss_of_vi_is_its_history(tmp_path):
    fit, log = watched(tb.fit_vi, tmp_path, num_steps=600)
    found = np.average(log["loss"], weights=np.diff(log["step"], prepend=0))
    assert log["step"].iloc[-1] == 600 and found == pytest.approx(fit.history["loss"].mean())


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::tfbayes.InferenceWarning")
def test_mini_batch_chains_are_watched(tmp_path):
    normal, y = tfp.distributions.Normal, np.random.default_rng(0).normal(size=1000)
    model = tb.Model({"m": normal(0.0, 1.0)}, lambda p, x: normal(p["m"], 1.0), None, y)
    assert (watched(tb.sample, tmp_path, model, num_epochs=20)[1]["position_rms"] > 0).all()


class Stops(keras.callbacks.Callback):
    def on_epoch_end(self, epoch, logs=None):
        self.model.stop_training = True


@pytest.mark.parametrize(
    ("callback", "message"),
    [
        (keras.callbacks.EarlyStopping(), "EarlyStopping does not apply"),
        (keras.callbacks.TensorBoard("unused", histogram_freq=1), "histogram_freq"),
        (print, "LambdaCallback"),
        (Stops(), "sets model.stop_training"),
    ],
)
def test_a_callback_that_cannot_apply_is_refused(callback, message):
    with pytest.raises(tb.ModelError, match=message):
        tb.sample(TARGET, callbacks=[callback])
