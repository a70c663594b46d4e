"""Datasets: how their rows are counted, recognised and cut into windows, and what is warned of."""

import itertools
import warnings

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
import tensorflow_probability as tfp

import tfbayes as tb
from tests import shards
from tfbayes.data.rows.given import given_rows
from tfbayes.data.rows.source import Streamed
from tfbayes.runtime.replicas import Replicas

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

X = np.random.default_rng(0).normal(size=(3000, 2))
Y = X[:, 0] + np.random.default_rng(1).normal(size=3000)
ROWS = tf.data.Dataset.from_tensor_slices((X, Y))


class Batches(keras.utils.PyDataset):
    """Shuffles itself between epochs."""

    def __init__(self):
        super().__init__()
        self.order, self.rng = np.arange(len(Y)), np.random.default_rng(0)

    def __len__(self):
        return len(Y) // 100

    def __getitem__(self, index):
        rows = self.order[100 * index : 100 * (index + 1)]
        return X[rows], Y[rows]

    def on_epoch_end(self):
        self.rng.shuffle(self.order)


def generated(rows):
    return tf.data.Dataset.from_generator(rows, output_signature=ROWS.batch(1).element_spec)


SAME_ROWS = {
    "batched": lambda: given_rows(ROWS.batch(7)),
    "shuffled": lambda: given_rows(ROWS.shuffle(3000).batch(64)),
    "endless": lambda: given_rows(ROWS.shuffle(3000).repeat().batch(64), num_rows=3000),
    "repeated": lambda: given_rows(ROWS.repeat(10), num_rows=3000),
    "keras": lambda: given_rows(Batches()),
}


@pytest.mark.parametrize("name", SAME_ROWS)
def test_the_same_rows_in_any_order_have_one_fingerprint_and_one_sample(name, small_memory):
    plain, found = given_rows(ROWS).stream[1], SAME_ROWS[name]().stream[1]
    assert (found.num_rows, found.fingerprint) == (3000, plain.fingerprint)
    assert len(found.rows[1]) == 512
    np.testing.assert_array_equal(found.rows[0], plain.rows[0])
    other = given_rows(tf.data.Dataset.from_tensor_slices((X, np.append(Y[:-1], 0)))).stream[1]
    assert other.fingerprint != plain.fingerprint


def test_a_small_shuffled_dataset_is_held_in_one_order():
    first, again = SAME_ROWS["shuffled"](), SAME_ROWS["keras"]()
    assert first.stream is None
    np.testing.assert_array_equal(first.x, again.x)
    np.testing.assert_array_equal(again.as_they_came().y, Y)


@pytest.mark.parametrize(
    ("dataset", "message"),
    [
        (ROWS.repeat(10), "each about 10 times.*3.2 times too small.*num_rows"),
        (ROWS.repeat().take(7500), "each about 2.5 times"),
        (ROWS.concatenate(ROWS.take(500)).repeat(3), "each about 3 times"),
        (ROWS.map(lambda x, y: (x + tf.random.normal([2], dtype=x.dtype), y)), "augmentation"),
    ],
)
def test_rows_that_repeat_or_change_are_warned_of(dataset, message):
    with pytest.warns(UserWarning, match=message):
        given_rows(dataset)


def test_rows_that_are_equal_by_chance_or_dropped_by_a_shuffle_are_not(small_memory):
    coarse = given_rows(tf.data.Dataset.from_tensor_slices((X.round(), Y > 0)))
    assert coarse.stream[1].counts.sum() == 3000
    assert given_rows(ROWS.shuffle(3000).batch(64, drop_remainder=True)).stream[1].num_rows == 2944


def test_a_stream_in_the_order_of_y_is_warned_of(small_memory):
    order = np.argsort(Y)
    with pytest.warns(UserWarning, match="in the order of y"):
        given_rows(tf.data.Dataset.from_tensor_slices((X[order], Y[order])).batch(50))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: given_rows(ROWS.repeat().filter(lambda x, y: y > 0).batch(9)), "for ever"),
        (lambda: given_rows(ROWS.filter(lambda x, y: y > 0).repeat()), "for ever"),
        (lambda: given_rows(ROWS, num_rows=4000), "ends after 3,000"),
        (lambda: given_rows(X, Y, num_rows=10), "With arrays"),
        (lambda: given_rows(ROWS.map(lambda x, y: x)), "must yield"),
        (
            lambda: given_rows(ROWS.map(lambda x, y: (x, tf.math.log(y - Y[:5].min() + 1e-9)))),
            "missing or infinite value in row",
        ),
    ],
)
def test_bad_datasets_are_refused(make, message):
    with pytest.raises(tb.ModelError, match=message):
        make()


def test_a_generator_that_never_ends_is_cut_off(monkeypatch):
    monkeypatch.setattr("tfbayes.data.rows.streams._MOST_GENERATED_BATCHES", 50)
    with pytest.raises(tb.ModelError, match="has not ended after 50 batches. Pass num_rows"):
        given_rows(generated(lambda: itertools.repeat((X[:1], Y[:1]))))


def test_windows_go_round_the_rows_and_can_start_anywhere(small_memory):
    source = Streamed(given_rows(ROWS.batch(33)).stream, lambda given: {"y": given.y}, {"y": Y})
    np.testing.assert_array_equal(np.concatenate([part["y"] for part in source.parts()]), Y)
    windows = source.windows(100, Replicas())
    assert windows.size == 700
    seen = np.concatenate([windows.at(index)["y"] for index in range(10)])
    np.testing.assert_array_equal(seen, np.resize(Y, 7000))
    np.testing.assert_array_equal(source.windows(100, Replicas()).at(8)["y"], seen[5600:6300])


@pytest.mark.parametrize("is_large", [False, True])
def test_text_in_a_dataset_is_read_as_it_is_in_a_table(is_large, request):
    if is_large:
        request.getfixturevalue("small_memory")
    x = {"x": shards.X, "group": shards.TABLE["group"]}
    y = np.where(shards.CLASS, "yes", "no")
    rows = tf.data.Dataset.from_tensor_slices((x, y))
    tfd = tfp.distributions
    ours, theirs = (
        tb.Model(
            {"level": tfd.Sample(tfd.Normal(0.0, 1.0), 14)},
            lambda p, x: tfd.Bernoulli(tf.gather(p["level"], x["group"]) + 0.6 * x["x"]),
            *data,
        )
        for data in ([rows], [pd.DataFrame(x), pd.Series(y)])
    )
    with warnings.catch_warnings(action="ignore", category=tb.InferenceWarning):
        found, expected = (tb.fit_laplace(each, seed=0) for each in (ours, theirs))
    assert "level[g13]" in found.summary().index  # Only the last row has it.
    pd.testing.assert_frame_equal(found.summary(), expected.summary(), atol=5e-3)
    prediction = found.predict(rows.take(4))
    assert list(prediction.classes) == ["no", "yes"]
    np.testing.assert_allclose(prediction.mean(), found.predict(pd.DataFrame(x)[:4]).mean())


def test_a_network_takes_classes_as_text(small_memory):
    fits = [
        tb.fit_laplace(
            shards.classifier(tf.data.Dataset.from_tensor_slices((shards.X[:, None], y)))
        )
        for y in (np.where(shards.CLASS, "yes", "no"), shards.CLASS)
    ]
    found, expected = (each.predict(shards.X[:3, None]) for each in fits)
    assert list(found.classes) == ["no", "yes"]
    np.testing.assert_allclose(found.mean(), expected.mean(), atol=0.01)
