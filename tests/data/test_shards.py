"""Datasets that workers share: each reads its own files, and all find what one would."""

import itertools

import numpy as np
import pytest
import tensorflow as tf

import tfbayes as tb
from tests import shards
from tfbayes.data.rows import categories
from tfbayes.data.rows.pipelines import FileList
from tfbayes.data.rows.shards import rows_by_shard
from tfbayes.runtime.replicas import Replicas

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
OFF = tf.data.Options()
OFF.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF


@pytest.fixture(scope="module")
def names(tmp_path_factory):
    return shards.write(tmp_path_factory.mktemp("shards"))


def read(dataset, replicas):
    return shards.opened(dataset, x_rank=1, replicas=replicas)


def source_of(given):
    return given.encoded(lambda rows: {"x": rows.x})


def in_order(parts):
    return np.sort(np.concatenate([np.zeros(0), *(part["x"] for part in parts)]))


@pytest.mark.parametrize("count", [2, 3, 4])
@pytest.mark.parametrize("is_large", [False, True])
def test_the_survey_is_the_same_for_any_number_of_workers(names, count, is_large, request):
    if is_large:
        request.getfixturevalue("small_memory")
    opened = [set() for _ in range(count)]
    datasets = [shards.pairs(names, opened=each) for each in opened]
    alone = read(shards.pairs(names), None)
    for given in shards.on_threads(count, lambda each: read(datasets[each.worker], each)):
        np.testing.assert_array_equal(given.sample.x, alone.sample.x)
        np.testing.assert_array_equal(given.sample.y, alone.sample.y)
        assert bool(given.source) == is_large
        if is_large:
            assert given.source[1:3] == alone.source[1:3]
            np.testing.assert_array_equal(given.source.counts, alone.source.counts)
    assert sorted(name for each in opened for name in each) == ["0", "1", "2", "3"]


def test_files_that_are_shuffled_and_interleaved_give_one_model_too(names):
    def mixed():
        lines = tf.data.Dataset.list_files(names).interleave(tf.data.TextLineDataset)
        return (
            lines.map(
                lambda line: (tf.strings.to_hash_bucket_fast(line, 2**40), tf.strings.length(line))
            )
            .shuffle(50)
            .batch(64)
        )

    datasets = [mixed() for _ in range(3)]
    assert FileList(datasets[0]).obstacle is None
    for given in shards.on_threads(3, lambda each: read(datasets[each.worker], each)):
        np.testing.assert_array_equal(given.sample.x, read(mixed(), None).sample.x)


def test_windows_take_their_share_of_every_shard_and_end_a_pass_together(names, small_memory):
    dataset = shards.pairs(names)

    def work(replicas):
        rows = source_of(read(dataset, replicas))
        size = rows.window_size(100)
        windows = [*itertools.islice(rows.windows(size, 0, replicas), 10)]
        return size, [each["x"] for each in (*windows, next(rows.windows(size, 1, replicas)))]

    (size, first), *others = shards.on_threads(3, work)
    assert all(np.array_equal(first, windows) for _, windows in others)
    assert all(abs(np.sum(each >= shards.X[2000]) - size / 3) <= 1 for each in first)
    assert set(np.unique(first[:10], return_counts=True)[1]) == {size * 10 // len(shards.X)}
    np.testing.assert_array_equal(first[-1], first[1])


def test_no_shard_ever_takes_a_row_back():
    rng = np.random.default_rng(0)
    for _ in range(50):
        counts = [*rng.choice([0, 1, 2, 7, 30], rng.integers(5)).tolist(), 3]
        taken = np.array([rows_by_shard(counts, k) for k in range(2 * sum(counts) + 1)])
        assert np.array_equal(
            np.sort(np.diff(taken, axis=0))[:, ::-1].cumsum(1), np.ones_like(taken[1:])
        )
        assert taken[sum(counts)].tolist() == counts


@pytest.mark.parametrize(
    ("change", "count", "reason"),
    [
        (lambda rows: rows.take(25), 2, "Take"),
        (lambda rows: rows.unbatch().batch(7, drop_remainder=True), 2, "drop_remainder"),
        (lambda rows: rows, 5, "fewer files"),
        (
            lambda _: tf.data.Dataset.from_tensor_slices((shards.X, shards.CLASS)).shuffle(3000),
            2,
            "list of files",
        ),
    ],
)
def test_what_cannot_go_by_file_is_read_by_all_and_each_row_kept_by_one(
    names, small_memory, change, count, reason
):
    datasets = [change(shards.pairs(names)) for _ in range(count)]

    def work(replicas):
        return list(source_of(read(datasets[replicas.worker], replicas)).parts(replicas))

    with pytest.warns(UserWarning, match=f"reads the whole dataset, since .*{reason}"):
        parts = shards.on_threads(count, work)
    whole = in_order(source_of(read(datasets[0], None)).parts())
    np.testing.assert_array_equal(in_order(sum(parts, [])), whole)
    assert max(len(in_order(each)) for each in parts) < 1.2 * len(whole) / count


def test_with_sharding_off_each_worker_brings_its_own_files(names, small_memory):
    datasets = [shards.pairs(each).with_options(OFF) for each in (names[2:], names[:2])]
    first, _ = shards.on_threads(2, lambda each: read(datasets[each.worker], each))
    assert first.source[1:3] == read(shards.pairs(names), None).source[1:3]
    with pytest.raises(tb.ModelError, match="each has only its own"):
        next(source_of(first).parts(Replicas()))


def test_workers_that_each_drop_a_few_other_rows_take_the_first_ones():
    rows = tf.data.Dataset.from_tensor_slices((shards.X, shards.CLASS))
    datasets = [rows.shuffle(3000, seed).batch(128, drop_remainder=True) for seed in (1, 2)]
    first, second = shards.on_threads(2, lambda each: read(datasets[each.worker], each))
    assert len(first.sample.x) == 23 * 128
    np.testing.assert_array_equal(first.sample.x, second.sample.x)


def test_other_files_under_the_same_names_are_noticed(tmp_path):
    def dataset(root, days, text="0,0,0,g\n"):
        for day in days:
            (tmp_path / root / day).mkdir(parents=True)
            (tmp_path / root / day / "part.csv").write_text(day + text)
        return shards.pairs([str(tmp_path / root / day / "part.csv") for day in days])

    def on_two(*datasets):
        return shards.on_threads(2, lambda each: read(datasets[each.worker], each))[0]

    first = dataset("a", "12")
    assert on_two(first, dataset("mounted", "12")).sample.x.tolist() == [10, 20]
    assert "different files." in str(on_two(first, dataset("reversed", "21")))
    assert "under the same names" in str(on_two(first, dataset("local", "12", "0.5,0,0,g\n")))


def test_a_column_of_names_is_not_taken_for_a_category(monkeypatch):
    monkeypatch.setattr(categories, "_MOST_LEVELS", 100)
    rows = tf.data.Dataset.from_tensor_slices(({"id": shards.X.astype(str)}, shards.CLASS))
    with pytest.raises(tb.ModelError, match="'id' has over 100 different values"):
        read(rows, None)


def test_every_worker_hears_of_a_fault(names, tmp_path):
    def errors(*datasets):
        return map(str, shards.on_threads(2, lambda each: read(datasets[each.worker], each)))

    own_lists = shards.pairs(names[:2]), shards.pairs(names[2:])
    assert all("have different files" in each for each in errors(*own_lists))
    one_file_each = shards.pairs(names[:1]), shards.pairs(names[3:])
    assert all("have different rows" in each for each in errors(*one_file_each))
    copies = [shards.pairs(names).with_options(OFF)] * 2
    assert all("very same rows" in each for each in errors(*copies))
    assert all("is empty" in each for each in errors(*[shards.pairs([names[1]] * 2)] * 2))
    (tmp_path / "bad.csv").write_text("nan,0,0,g\n")
    first, second = errors(*[shards.pairs([names[0], str(tmp_path / "bad.csv")])] * 2)
    assert first == f"On worker 1: {second}" and "missing or infinite" in second


def test_files_that_change_after_the_model_is_made_are_refused(tmp_path, small_memory):
    rows = source_of(read(shards.pairs(shards.write(tmp_path)), None))
    (tmp_path / "1.csv").write_text("0,0,0,g\n")
    with pytest.raises(tb.ModelError, match="gave 3,000 rows .* gives 3,001"):
        list(rows.parts())
