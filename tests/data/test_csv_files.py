"""A dataset of CSV files gives the rows that `pd.read_csv` does, or is refused."""

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

import tfbayes as tb
from tests.shards import opened
from tfbayes.models.target import as_problem

NUMBER, TEXT = tf.constant([np.nan], tf.float64), tf.constant([""])


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    rng, path = np.random.default_rng(0), tmp_path_factory.mktemp("csv") / "rows.csv"
    x = rng.normal(10, 1, 200)
    table = {"shop": rng.choice(["a", "b"], 200), "x": x, "y": rng.poisson(1, 200)}
    table["gappy"] = np.where(np.arange(200) % 20 == 7, np.nan, x)
    table["count"] = pd.array([*range(199), None], "Int64")
    table["seconds"] = 1.7e9 + rng.uniform(0, 600, 200)
    pd.DataFrame(table).to_csv(path, index=False)
    return str(path)


def read(path, **options):
    return tf.data.experimental.make_csv_dataset(path, 64, **{"num_epochs": 1} | options)


def rows_of(formula, data, **options):
    rows = as_problem(tb.regression(formula, data, **options)).data
    return np.c_[rows["x"]["fixed"], rows["y"]]


@pytest.mark.filterwarnings("ignore:Dropped 11 of 200 rows")
def test_the_manuals_recipe_reads_what_pandas_does(path):
    rows = read(path, column_defaults=[TEXT, *[NUMBER] * 5], shuffle=False)
    formula = "y ~ shop + gappy + count + seconds"
    found, expected = (rows_of(formula, k, missing="drop") for k in (rows, pd.read_csv(path)))
    np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "fault"),
    [("gappy", "fills with 0"), ("count", "fills with 0"), ("seconds", "float32")],
)
def test_defaults_that_change_a_number_are_refused(path, name, fault):
    with pytest.raises(tb.ModelError, match=f"'{name}'.*{fault}.*column_defaults"):
        tb.regression(f"y ~ {name}", read(path))


def test_defaults_that_change_nothing_are_taken(path):
    found, expected = (rows_of("y ~ x", k) for k in (read(path, shuffle=False), pd.read_csv(path)))
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_other_models_and_readers_get_the_same_check(path):
    with pytest.raises(tb.ModelError, match="'gappy'.*fills with 0"):
        opened(read(path, select_columns=["gappy", "y"], label_name="y"))
    with pytest.raises(tb.ModelError, match="'gappy'.*fills with 0"):
        opened(tf.data.experimental.CsvDataset(path, [0.0, 0.0], header=True, select_cols=[2, 3]))
    assert opened(read(path, select_columns=["x", "y"], label_name="y")).count == 200


@pytest.mark.parametrize("epochs", [None, 3])
def test_several_epochs_are_refused(path, epochs):
    with pytest.raises(tb.ModelError, match="num_epochs=1"):
        tb.regression("y ~ x", read(path, num_epochs=epochs))
