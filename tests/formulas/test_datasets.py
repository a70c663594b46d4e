"""A regression on a dataset is the regression on its table."""

import warnings

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

import tfbayes as tb
from tests import shards
from tfbayes.data.rows.nests import hashes
from tfbayes.formulas.dataset import open_table
from tfbayes.legacy.readings import earlier_readings
from tfbayes.models.target import as_problem

FRAME = pd.DataFrame(shards.TABLE)
ROWS = tf.data.Dataset.from_tensor_slices(shards.TABLE)


@pytest.fixture(scope="module")
def names(tmp_path_factory):
    return shards.write(tmp_path_factory.mktemp("table"))


def test_a_small_dataset_gives_the_very_model_of_its_table(names):
    ours, theirs = (tb.regression("level ~ x + group", k) for k in (shards.table(names), FRAME))
    assert repr(ours) == repr(theirs)
    for pair in zip(*(tf.nest.flatten(as_problem(k).data) for k in (ours, theirs)), strict=True):
        np.testing.assert_array_equal(*pair)


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("level ~ x + group", {}),
        ("level ~ x + (1 | group)", {}),
        ("class ~ x", {"family": "binomial", "trials": 1}),
        ("level ~ x", {"censored": "class"}),
    ],
)
# With many coefficients, the mode of the noise lies a little below its mean.
@pytest.mark.filterwarnings("ignore:The fit does not match")
@pytest.mark.slow
def test_a_streamed_one_has_every_level_and_the_same_posterior(small_memory, formula, options):
    model = tb.regression(formula.replace("class", "`class`"), ROWS, **options)
    assert as_problem(model).is_streamed
    fits = [tb.fit_laplace(each, seed=0) for each in (model, model.with_data(FRAME))]
    found, expected = (each.summary() for each in fits)
    assert list(found.index) == list(expected.index)
    assert np.all(np.abs(found["mean"] - expected["mean"]) < 0.1 * expected["sd"])
    np.testing.assert_allclose(found["sd"], expected["sd"], rtol=0.05)
    np.testing.assert_allclose(
        fits[0].predict(ROWS.take(5)).mean(), fits[0].predict(FRAME[:5]).mean(), rtol=1e-6
    )


def test_levels_ranges_and_default_priors_do_not_depend_on_the_workers(names, small_memory):
    dataset = shards.table(names)
    spec = as_problem(tb.regression("level ~ s(x) + (1 | group)", FRAME[::9])).structure.spec
    alone, *shared = (
        each
        for count in (1, 3)
        for each in shards.on_threads(count, lambda k: open_table(spec, dataset, k))
    )
    assert len(alone.sample.x) < 600 and set(alone.sample.x["group"]) == set(FRAME["group"])
    assert alone.sample.x["x"].agg(["min", "max"]).tolist() == [shards.X.min(), shards.X.max()]
    assert alone.source.counts.sum() == pytest.approx(len(FRAME))
    for each in shared:
        pd.testing.assert_frame_equal(each.sample.x, alone.sample.x)
        np.testing.assert_array_equal(each.source.counts, alone.source.counts)


def test_a_transform_counts_each_copy_of_a_row(small_memory):
    table = {"x": np.repeat([0.0, 1.0], [2700, 300]), "y": np.tile([0.0, 1.0, 3.0], 1000)}
    rows = tf.data.Dataset.from_tensor_slices(table)
    problem = as_problem(tb.regression("y ~ 0 + center(x)", rows))
    assert float(problem.predictor.read({"x": [0.0]})["fixed"][0, 0]) == pytest.approx(
        -0.1, abs=1e-3
    )


@pytest.mark.parametrize("is_large", [False, True])
def test_missing_values_are_refused_or_dropped_and_unused_columns_ignored(is_large, request):
    if is_large:
        request.getfixturevalue("small_memory")
    gaps = {
        "x": np.where(np.arange(3000) == 2500, np.nan, shards.X),
        "notes": np.full(3000, np.nan),
    }
    gaps["group"] = np.where(np.arange(3000) < 2, "", shards.TABLE["group"])
    rows = tf.data.Dataset.from_tensor_slices(shards.TABLE | gaps)
    with pytest.raises(tb.ModelError, match="Column 'x' .* missing=.drop."):
        tb.regression("level ~ x", rows)
    with pytest.warns(UserWarning, match="Dropped 3 of 3,000 rows"):
        model = tb.regression("level ~ x + group", rows, missing="drop")
    assert "2,997 rows" in repr(model)


def test_a_term_means_the_same_in_every_part_or_is_refused(small_memory):
    problem = as_problem(tb.regression("center(x) ~ 1", ROWS))
    shifts = np.concatenate([part["y"] for part in problem.observed.rows.parts()]) - shards.X
    assert np.ptp(shifts) < 1e-5
    with pytest.raises(tb.ModelError, match="depends on other rows"):
        tb.regression("level ~ I(x - x.mean())", ROWS)


def test_a_new_group_has_one_effect_in_every_part_and_two_have_their_own(small_memory):
    table = FRAME.assign(level=FRAME["level"] + 5 * np.cos(shards.GROUP))[::10]
    with warnings.catch_warnings(action="ignore", category=tb.InferenceWarning):
        fit = tb.fit_laplace(tb.regression("level ~ 1 + (1 | group)", table), seed=0)
    new = tf.data.Dataset.from_tensor_slices({"group": np.repeat(["u", "v", "u"], 600)}).batch(600)
    draws = fit.predict(new, new_groups=True, num_draws=200).sample(200, seed=0)
    correlations = np.corrcoef(draws[:, [0, 900, -1]].T)[0]
    assert abs(correlations[1]) < 0.4 and correlations[2] > 0.8


def test_rows_that_were_sorted_keep_their_places_as_labels():
    problem = as_problem(tb.regression("level ~ x", ROWS.shuffle(1)))
    np.testing.assert_array_equal(problem.data["y"], shards.LEVEL[problem.observed.index])
    with pytest.raises(tb.ModelError, match="Pass the dataset"):
        problem.predictor.read(None)


def test_formulas_on_one_shuffled_dataset_have_its_rows_in_one_order():
    table = shards.TABLE | {"coarse": shards.X.round()}
    rows = tf.data.Dataset.from_tensor_slices(table).shuffle(3000).batch(64)
    small, big = (
        as_problem(tb.regression(f"`class` ~ {k}", rows)) for k in ("coarse", "coarse + x")
    )
    np.testing.assert_array_equal(small.data["y"], big.data["y"])
    np.testing.assert_allclose(small.data["x"]["fixed"][:, 0], big.data["x"]["fixed"][:, 0])
    # Checkpoints of earlier releases hold a digest of the rows in the order of their own hashes.
    old = next(earlier_readings(big)).problem.fingerprint["y"]
    used = {name: table[name] for name in ("class", "coarse", "x")}
    np.testing.assert_array_equal(old, shards.CLASS[np.argsort(hashes((used, shards.CLASS)))])


def test_other_datasets_are_refused_with_the_remedy():
    with pytest.raises(tb.ModelError, match="leave out label_name"):
        tb.regression("level ~ x", ROWS.map(lambda row: (row, row["level"])))
    with pytest.raises(tb.ModelError, match="'z' is missing"):
        tb.regression("level ~ z", ROWS)
    with pytest.raises(tb.ModelError, match="name of one of its columns"):
        tb.regression("level ~ x", ROWS, row_weights=np.ones(3000))
