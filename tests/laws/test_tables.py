"""Storage is no meaning, and names are no meaning, for every kind of model."""

import decimal
import io
import warnings

import keras
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
import tensorflow_probability as tfp
import xarray
from matplotlib.text import Text

import tfbayes as tb
from tfbayes.formulas import pilot
from tfbayes.models.target import as_problem

tfd = tfp.distributions

# In sorted order, so that renaming keeps the baseline.
AWKWARD = sorted(
    ["$5-$10", "$10_$20", "a/b", "<i>x", "[T.b]", "_under", "a, b", "a:b", "50%off", "東京", "a\\b"]
)


def generated(seed):
    rng = np.random.default_rng(seed)
    count = int(rng.integers(40, 80))
    table = {
        "size": rng.integers(0, 100, count),
        "dose": rng.integers(-40, 40, count) / 8,
        "flag": rng.random(count) < 0.5,
        "arm": np.resize(["b", "c", "a"], count),
    }
    return pd.DataFrame(table | {"y": rng.poisson(5, count)})


def written(x, y):
    prior = {"b": tfd.Normal(tf.zeros(6), 1.0)}
    return tb.Model(prior, lambda p, x: tfd.Normal(x @ p["b"], 9.0), x, y)


def network(x, y):
    line = keras.Sequential([keras.Input((6,)), keras.layers.Dense(1, kernel_initializer="ones")])
    return tb.neural_network(line, x, y)


def apart(build):
    return lambda table, names: build(
        table.select(names[:-1]) if hasattr(table, "select") else table[names[:-1]],
        table[names[-1]],
    )


def formula(table, names):
    size, dose, flag, arm, y = (f"`{name}`" for name in names)
    return tb.regression(f"{y} ~ {size} + {dose} * {arm} + {flag}", table)


@pytest.fixture
def one_pilot(monkeypatch):
    """Only encodings are compared, so tables of one shape can share the first one's pilot fit."""
    found, fit = {}, pilot.fit
    monkeypatch.setattr(pilot, "fit", lambda k: found.get(0) or found.setdefault(0, fit(k)))


MODELS = {
    "regression": formula,
    "linear_regression": apart(tb.linear_regression),
    "Model": apart(written),
    "neural_network": apart(network),
}


def through_csv(table):
    return pd.read_csv(io.StringIO(table.to_csv(index=False)))


def arrow_types(table):
    pa = pytest.importorskip("pyarrow")
    table = table.convert_dtypes(dtype_backend="pyarrow")
    return table.astype(
        {
            "dose": pd.ArrowDtype(pa.decimal128(9, 3)),
            "arm": pd.ArrowDtype(pa.dictionary(pa.int32(), pa.string())),
        }
    )


def polars(table):
    pl = pytest.importorskip("polars")
    return pl.from_pandas(table).with_columns(pl.col("arm").cast(pl.Categorical))


STORAGE = {
    "floats": lambda k: k.astype({"size": float, "flag": float, "y": float}),
    "narrow": lambda k: k.astype({"size": "uint8", "dose": "float32", "flag": "int8", "y": "int8"}),
    "nullable": lambda k: k.convert_dtypes(),
    "objects": lambda k: k.astype(object),
    "decimals": lambda k: k.assign(dose=k["dose"].map(decimal.Decimal)),
    "categories": lambda k: k.astype({"arm": "category"}),
    "csv": through_csv,
    "arrow types": arrow_types,
    "arrow": lambda k: pytest.importorskip("pyarrow").table(k),
    "polars": polars,
}


def encoded(model, x=None):
    """All that the density sees of the rows, or that a prediction sees of `x`, as a matrix."""
    problem = as_problem(model)
    rows = [problem.data["x"], problem.data["y"]] if x is None else problem.predictor.read(x)
    return np.column_stack(tf.nest.flatten(rows))


@pytest.mark.parametrize("kind", MODELS)
def test_storage_is_no_meaning(kind, one_pilot):
    table = generated(0)
    clean = MODELS[kind](table, [*table])
    for name, store in STORAGE.items():
        stored = store(table)
        found = encoded(MODELS[kind](stored, [*table]))
        np.testing.assert_array_equal(found, encoded(clean), name)
        np.testing.assert_array_equal(encoded(clean, stored), encoded(clean, table), name)
    assert not np.array_equal(encoded(clean, table.assign(flag=True)), encoded(clean, table))


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize("seed", range(2))
def test_names_and_the_order_of_rows_are_no_meaning(kind, seed):
    table, rng = generated(seed), np.random.default_rng(seed)
    levels = sorted(rng.choice(AWKWARD, 3, replace=False).tolist())
    names, order = rng.choice(AWKWARD, 5, replace=False).tolist(), rng.permutation(len(table))
    renamed = table.assign(arm=table["arm"].map(dict(zip("abc", levels, strict=True))))
    model = MODELS[kind](renamed.set_axis(names, axis=1).iloc[order], names)
    clean = encoded(MODELS[kind](table, [*table]))[order]
    # A dict's columns are flattened in the order of their names.
    found, expected = (k[:, np.lexsort(k.round(6))] for k in (encoded(model), clean))
    np.testing.assert_allclose(found, expected, atol=1e-9)
    if kind.endswith("regression"):
        labels = as_problem(model).layout.schema.coordinates["coefficients"]
        assert {f"{names[3]}={level}" for level in levels[1:]} <= set(labels)


@pytest.fixture(scope="module")
def awkward():
    """An ordinal fit whose every label would trouble a typesetter or a file."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"$a_$b": np.resize(["$5-$10", "$10_$20"], 60)})
    table["city/town"] = np.resize(["$a^$b", "<b>x", "_c"], 60)
    table["$y_$"] = pd.Categorical(rng.choice(["$_$", "$$_$$", "_top"], 60), ordered=True)
    table.index = pd.MultiIndex.from_product([["p", "q"], range(30)])
    model = tb.regression("`$y_$` ~ `$a_$b` + (1 | `city/town`)", table, family="ordinal")
    with warnings.catch_warnings(action="ignore", category=tb.InferenceWarning):
        return table, tb.fit_laplace(model, seed=0).sample(100, seed=0)


@pytest.mark.slow
def test_labels_are_plain_text_in_plots_and_html(awkward):
    table, fit = awkward
    names = ["coefficients", "city/town"]
    figures = [fit.plot(kind, names=names) for kind in ("density", "forest", "pairs")]
    figures += [fit.plot("check"), fit.plot("effects"), fit.predict(table).plot("$a_$b").figure]
    for figure in figures:
        figure.canvas.draw()  # Typesetting any of these labels would raise.
        assert any("$" in text.get_text() for text in figure.findobj(Text))
    assert len(figures[4].axes[0].get_legend().get_texts()) == 3
    plt.close("all")
    for shown in (fit._repr_html_(), fit.predict(table)._repr_html_()):
        assert "mathjax_ignore" in shown and "<b>x" not in shown


@pytest.mark.slow
def test_labels_survive_files_and_exports(awkward, tmp_path):
    table, fit = awkward
    fit.save(tmp_path / "fit")
    assert list(tb.load(tmp_path / "fit").summary().index) == list(fit.summary().index)
    fit.to_arviz().to_netcdf(tmp_path / "fit.nc")
    with xarray.open_datatree(tmp_path / "fit.nc") as tree:
        assert set(tree["posterior"]["city_town_dim_0"].values) == set(table["city/town"])
        assert list(tree["observed_data"]["y"].values) == list(table["$y_$"])
        assert set(tree["posterior_predictive"]["y"].values.flat) == set(table["$y_$"])


@pytest.mark.parametrize("labels", [[1, 2, 3, 4, 5], ["no", "yes"]])
def test_draws_of_y_come_in_its_own_labels(labels):
    table = pd.DataFrame({"y": labels * 8})
    model = tb.regression("y ~ 1", table, family="ordinal" if len(labels) > 2 else "bernoulli")
    prediction = model.prior_predictive(table[:1], seed=0, num_draws=200)
    draws = prediction.sample(4000, seed=0)
    shares = np.array([np.mean(draws == label) for label in labels])
    assert shares.sum() == pytest.approx(1)
    expected = prediction.probabilities().ravel()
    np.testing.assert_allclose(shares[-len(expected) :], expected, atol=4 * 0.5 / 4000**0.5)
