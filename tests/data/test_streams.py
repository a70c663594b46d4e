"""Datasets: how their rows are counted, recognised and cut into windows, and what is refused."""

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
from tests.shards import opened
from tfbayes.data.rows import pipelines
from tfbayes.data.rows.opening import open_in_order
from tfbayes.data.rows.streams import stream_of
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
    "batched": lambda: opened(ROWS.batch(7)),
    "shuffled": lambda: opened(ROWS.shuffle(3000).batch(64)),
    "endless": lambda: opened(ROWS.shuffle(3000).repeat().batch(64), num_rows=3000),
    "repeated": lambda: opened(ROWS.repeat(10), num_rows=3000),
    "keras": lambda: opened(Batches()),
}


@pytest.mark.parametrize("name", SAME_ROWS)
def test_the_same_rows_in_any_order_have_one_fingerprint_and_one_sample(name, small_memory):
    plain, found = opened(ROWS), SAME_ROWS[name]()
    assert (found.count, found.source.fingerprint) == (3000, plain.source.fingerprint)
    assert len(found.sample.y) == 512
    np.testing.assert_array_equal(found.sample.x, plain.sample.x)
    other = opened(tf.data.Dataset.from_tensor_slices((X, np.append(Y[:-1], 0))))
    assert other.source.fingerprint != plain.source.fingerprint


def test_a_small_shuffled_dataset_is_held_in_one_order():
    first, again = SAME_ROWS["shuffled"](), SAME_ROWS["keras"]()
    assert first.source is None
    np.testing.assert_array_equal(first.sample.x, again.sample.x)
    np.testing.assert_array_equal(again.sample.y[np.argsort(again.order)], Y)


COINS = ROWS.map(lambda x, y: (x[:1] > 0, y > 0))
RARE, COMMON = COINS.filter(lambda x, y: y & ~x[0]), COINS.filter(lambda x, y: ~y | x[0])
BALANCED = tf.data.Dataset.sample_from_datasets([RARE.repeat(), COMMON.repeat()], seed=1)
TURNS = tf.data.Dataset.range(2).repeat(1500)


@pytest.mark.parametrize(
    ("dataset", "message"),
    [
        (ROWS.repeat(10), "repeats its rows.*num_rows"),
        (COINS.repeat(10).batch(50), "repeats its rows"),
        (COINS.concatenate(COINS), "repeats its rows"),
        (COINS.concatenate(COINS.take(1500)).batch(50), "repeats its rows"),
        (COINS.batch(7).concatenate(RARE.batch(7)).take(450), "repeats its rows"),
        (ROWS.take(2000).concatenate(ROWS.skip(1990)), "repeats its rows"),
        (tf.data.Dataset.sample_from_datasets([COINS, RARE], seed=1), "repeats its rows"),
        (BALANCED.take(3000).batch(100), "Do not balance classes"),
        (COINS.filter(lambda x, y: True).repeat().batch(100).take(31), "repeats its rows"),
        (tf.data.Dataset.range(3).flat_map(lambda _: ROWS), "each about 3 times"),
        (ROWS.batch(9).repeat().unbatch().take(7500), "each about 2.5 times"),
        (ROWS.shuffle(3000).take(2900), "reshuffle_each_iteration=False"),
        (COINS.shuffle(3000).skip(500), "reshuffle_each_iteration=False"),
        (
            ROWS.map(lambda x, y: (x + tf.random.normal([2], dtype=x.dtype), y)),
            "augmentation, train the network on the augmented dataset",
        ),
    ],
)
def test_rows_that_repeat_or_change_are_refused(dataset, message):
    with pytest.raises(tb.ModelError, match=message):
        opened(dataset)


@pytest.mark.parametrize(
    ("dataset", "count"),
    [
        (ROWS.repeat(1), 3000),
        (RARE.concatenate(COMMON), 3000),
        (COINS.skip(900).concatenate(COINS.take(900)), 3000),
        (BALANCED.take(100), 100),
        (tf.data.Dataset.choose_from_datasets([COINS.shard(2, 0), COINS.shard(2, 1)], TURNS), 3000),
        (ROWS.repeat().batch(100).take(30), 3000),
        (ROWS.shuffle(3000, 0, reshuffle_each_iteration=False).take(2000), 2000),
        (tf.data.Dataset.from_tensor_slices((np.tile(X[:50], (2, 1)), np.tile(Y[:50], 2))), 100),
        (
            tf.data.Dataset.zip(ROWS, tf.data.Dataset.from_tensors(2.0).repeat()).map(
                lambda row, weight: (*row, weight)
            ),
            3000,
        ),
    ],
)
def test_rows_that_only_seem_to_are_taken(dataset, count):
    assert opened(dataset).count == count


@pytest.mark.parametrize(
    "endless",
    [
        COINS.repeat(),
        COINS.repeat().batch(64),
        COINS.batch(64).repeat(),
        tf.data.Dataset.range(1).repeat().flat_map(lambda _: ROWS.batch(500)),
    ],
)
def test_num_rows_may_not_go_past_one_pass(endless):
    assert opened(endless, num_rows=3000).count == 3000
    with pytest.raises(tb.ModelError, match="repeat"):
        opened(endless, num_rows=4500)


@pytest.mark.parametrize("endless", [BALANCED.batch(100), COINS.repeat().shuffle(3000, 0, False)])
def test_num_rows_is_no_cure_for_passes_that_are_mixed(endless):
    with pytest.raises(tb.ModelError, match="repeats its rows"):
        opened(endless, num_rows=3000)


@pytest.mark.parametrize("columns", [lambda x: {"a": x[0], "b": x[1]}, lambda x: x[0]])
def test_whole_batches_of_columns_are_not_taken_for_rows(columns):
    rows = ROWS.take(400).map(lambda x, y: (columns(x), y))
    np.testing.assert_array_equal(opened(rows.batch(50, drop_remainder=True)).sample.y, Y[:400])
    vectors = tf.data.Dataset.from_tensor_slices((X, X))
    assert opened(vectors.batch(2).unbatch()).sample.y.shape == X.shape


class Lists(Batches):
    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return [[x[:, 0], x[:, 1]], y]


def test_a_keras_dataset_may_give_lists():
    rows = opened(Lists())
    np.testing.assert_array_equal(np.transpose(rows.sample.x)[np.argsort(rows.order)], X)


@pytest.mark.parametrize("is_large", [False, True])
def test_rows_to_predict_at_must_keep_their_order(is_large, request):
    if is_large:
        request.getfixturevalue("small_memory")

    def in_order(dataset):
        parts = open_in_order(stream_of(dataset, 2, None, 1), Replicas()).parts()
        return np.concatenate([x for x, _ in parts])

    for dataset in (ROWS.shuffle(3000, seed=0).batch(64), ROWS.take(2).shuffle(2), Batches()):
        with pytest.raises(tb.ModelError, match="would not line up"):
            in_order(dataset)
    fixed = ROWS.shuffle(3000, 0, reshuffle_each_iteration=False).batch(3000)
    np.testing.assert_array_equal(in_order(fixed), next(iter(fixed))[0])


def test_rows_that_are_equal_by_chance_or_dropped_by_a_shuffle_are_taken(small_memory):
    coarse = opened(tf.data.Dataset.from_tensor_slices((X.round(), Y > 0)))
    assert coarse.source.counts.sum() == 3000
    assert opened(ROWS.shuffle(3000).batch(64, drop_remainder=True)).count == 2944


@pytest.mark.parametrize("y", [np.sort(Y), np.where(np.sort(Y) > 0, "yes", "no")])
def test_a_stream_in_the_order_of_y_gives_no_mini_batches(small_memory, y):
    rows = opened(tf.data.Dataset.from_tensor_slices((X, y)).batch(50))
    assert rows.count == 3000  # Whole passes are right in any order.
    with pytest.raises(tb.ModelError, match="in the order of y.*fit_laplace"):
        rows.window_size(100)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: opened(ROWS.repeat().filter(lambda x, y: y > 0).batch(9)), "for ever"),
        (lambda: opened(ROWS.filter(lambda x, y: y > 0).repeat()), "for ever"),
        (lambda: opened(ROWS, num_rows=4000), "ends after 3,000"),
        (lambda: opened(X, Y, num_rows=10), "With arrays"),
        (lambda: opened(ROWS.map(lambda x, y: x)), "must yield"),
        (
            lambda: opened(ROWS.map(lambda x, y: (x, tf.math.log(y - Y[:5].min() + 1e-9)))),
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
        opened(generated(lambda: itertools.repeat((X[:1], Y[:1]))))


def test_windows_go_round_the_rows_and_can_start_anywhere(small_memory):
    rows = opened(ROWS.batch(33)).encoded(lambda given: {"y": given.y})
    np.testing.assert_array_equal(np.concatenate([part["y"] for part in rows.parts()]), Y)
    assert rows.window_size(100) == 700
    windows = itertools.islice(rows.windows(700, 0, Replicas()), 10)
    seen = np.concatenate([each["y"] for each in windows])
    np.testing.assert_array_equal(seen, np.resize(Y, 7000))
    np.testing.assert_array_equal(next(rows.windows(700, 8, Replicas()))["y"], seen[5600:6300])


@pytest.mark.parametrize("shapes", [[(2, 3), (2, 4)], [(2, 2, 3), (2, 3, 2)]])
def test_rows_of_several_shapes_are_refused(shapes):
    spec = tf.TensorSpec([None] * len(shapes[0])), tf.TensorSpec([None])
    batches = [(np.ones(shape), np.ones(2)) for shape in shapes]
    with pytest.raises(tb.ModelError, match="pad them to one shape"):
        opened(tf.data.Dataset.from_generator(lambda: batches, output_signature=spec))


def test_a_stage_that_tensorflow_has_renamed_fails_loudly(monkeypatch):
    monkeypatch.setattr(tf.data.Dataset, "shuffle", lambda dataset, size: dataset.skip(0))
    pipelines._require_known_stages.cache_clear()
    with pytest.raises(ImportError, match="Shuffle dataset.*moved"):
        opened(ROWS)


@pytest.mark.parametrize("is_large", [False, True])
@pytest.mark.slow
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


@pytest.mark.slow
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
