"""Tables as people keep them give the clean result, or a message that names the cause."""

import io

import numpy as np
import pandas as pd
import pytest

import tfbayes as tb
from tfbayes.data import columns
from tfbayes.models.target import as_problem

_RNG = np.random.default_rng(0)
TABLE = pd.DataFrame({"shop": ["a", "b", "c"] * 20, "x": _RNG.normal(size=60).round(2)})
TABLE["y"] = (TABLE["x"] + _RNG.normal(size=60)).round(2)
CSV = TABLE.to_csv(index=False)
DAYS = pd.Series(pd.date_range("2020", periods=3, freq="MS").repeat(20))


def column(*labels):
    return pd.Series(np.resize(np.array(labels, object), 60), name="g")


def read(text):
    return pd.read_csv(io.StringIO(text))


def linear(table):
    return tb.linear_regression(table.drop(columns="y"), table["y"])


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("Ann", "ann"),
        ("No", "no"),
        ("New York", "New  York"),
        ("New York", "New-York"),
        ("placebo", "placebo."),
        ("São Paulo", "Sao Paulo"),
        ("Oslo", "<b>Oslo</b>"),
        ("Oslo", "Oslo\u200b"),
    ],
)
def test_two_spellings_are_refused_unless_declared(first, second):
    table = TABLE.assign(g=column(first, second, "other"))
    for build in (linear, lambda k: tb.regression("y ~ (1 | g)", k)):
        with pytest.raises(tb.ModelError, match="second spelling") as caught:
            build(table)
        assert repr(first) in str(caught.value) and repr(second) in str(caught.value)
    assert len(columns.find_levels(table["g"].astype("category"))) == 3


@pytest.mark.parametrize(
    "labels",
    [
        ("0", "1", "2", "3+"),
        (0, 1, 2, "3 or more"),
        ("control", "10", "20"),
        ("A", "A+", "A-"),
        ("C", "C#", "C++"),
        ("+", "-"),
        ("<5", "5-10", ">10"),
        ("v1.1", "v11"),
        ("AA", "Aa", "aa"),
    ],
)
def test_labels_that_differ_are_levels(labels):
    assert columns.find_levels(column(*labels)) == sorted(labels, key=str)


@pytest.mark.parametrize(
    "values",
    [
        column(*["True", "False"] * 29, "?", "True"),
        column(*[True, False] * 29, "?", True),
        column("yes", "no", "?"),
        column("0", "1", "2", "?"),
        column(*["0", "1", "2"] * 19, "0", "1", "two"),
    ],
)
def test_a_slip_is_no_level(values):
    with pytest.raises(tb.ModelError, match=r"'g'.*'(\?|two)'"):
        tb.regression("y ~ g", TABLE.assign(g=values))


@pytest.mark.parametrize("days", [DAYS.dt.date, DAYS.dt.to_period("M"), DAYS.dt.time])
def test_every_kind_of_date_is_refused_as_a_predictor(days):
    for build in (linear, lambda k: tb.regression("y ~ day", k)):
        with pytest.raises(tb.ModelError, match="'day' holds dates"):
            build(TABLE.assign(day=days))


@pytest.mark.parametrize("days", [DAYS.dt.date, DAYS.dt.to_period("M")])
def test_every_kind_of_date_can_be_turned_into_numbers(days):
    problem = as_problem(tb.regression("y ~ 0 + I(day.dt.month)", TABLE.assign(day=days)))
    np.testing.assert_array_equal(problem.data["x"]["fixed"][:, 0], DAYS.dt.month)


@pytest.mark.filterwarnings("error::UserWarning")
def test_empty_rows_are_left_out():
    table = read(CSV.replace("\n", "\n,,\n", 2) + ",,\n")
    formula = tb.regression("y ~ x", table, row_weights=np.ones(63))
    for model in (linear(table), formula):
        np.testing.assert_array_equal(as_problem(model).data["y"], TABLE["y"])
    with pytest.raises(tb.ModelError, match="missing value"):
        tb.regression("y ~ x", read(CSV + "a,,\n"))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (CSV.upper(), "spelt 'Y'"),
        (CSV.replace(",", ";"), "sep=';'"),
        (CSV.replace(",", "\t"), r"sep='\\t'"),
        ("Sales\n" + CSV, "title"),
        ("Sales,,\n,,\n" + CSV, "title"),
        (CSV + f"Total,{TABLE['x'].sum():.2f},{TABLE['y'].sum():.2f}\n", "row of totals"),
        (CSV.replace("\n", "\n,cm,\n", 1), "'x' has text.*'cm'.*units"),
    ],
    ids=["capitals", "semicolons", "tabs", "title", "wide title", "totals", "units"],
)
def test_a_misread_file_is_refused_with_the_cause(text, cause):
    with pytest.raises(tb.ModelError, match=cause):
        tb.regression("y ~ x", read(text))


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        (read(TABLE.to_csv()), "'Unnamed: 0'.*index_col=0"),
        (TABLE.assign(shop=column("a", '"', "b", '"')), "ditto mark"),
        (read(CSV.replace("\n", "\n,cm,kg\n", 1)), "'(cm|kg)'.*units"),
    ],
    ids=["index", "ditto", "units"],
)
def test_what_is_no_data_is_named(table, cause):
    for build in (linear, lambda k: tb.regression("y ~ .", k)):
        with pytest.raises(tb.ModelError, match=cause):
            build(table)
