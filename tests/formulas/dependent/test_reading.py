"""Times, maps and covariances as people keep them."""

import datetime

import numpy as np
import pandas as pd
import pytest

import tfbayes as tb
from tests.formulas.test_meaning import encoder

STEPS = np.array([3, 0, 1, 2, 5, 6, 7, 8, 11, 12, 13, 14, 15])
MONTHS = pd.date_range("2019-06-01", periods=16, freq="MS")[STEPS]
DAYS = pd.date_range("2021-03-20", periods=16, tz="Europe/Paris")[STEPS]
TIMES = {
    "whole numbers": 1990 + STEPS,
    "floats": 1990.0 + STEPS,
    "nullable": pd.array(STEPS, "Int64"),
    "decimal years": np.round(1949 + STEPS / 12, 3),
    "first days": MONTHS,
    "last days": MONTHS + pd.offsets.MonthEnd(),
    "quarters": pd.period_range("2019Q3", periods=16, freq="Q")[STEPS],
    "text": MONTHS.strftime("%Y-%m"),
    "dates": [datetime.date(2020, 1, 6) + datetime.timedelta(weeks=int(k)) for k in STEPS],
    "Arrow dates": pd.array(MONTHS.date, "date32[pyarrow]"),
    "days across summer time": DAYS,
    "hours across summer time": pd.date_range(DAYS[7], periods=16, freq="h")[STEPS],
}
TABLE = pd.DataFrame({"y": np.cos(STEPS), "t": STEPS, "g": [*"abcabcabcabca"]})
graph = pd.DataFrame({"from": ["a", "b", "c"], "to": ["b", "c", "d"]})
KNOWN = pd.DataFrame(0.5 + 0.5 * np.eye(4), [*"abcd"], [*"abcd"])


@pytest.mark.parametrize("kind", TIMES)
def test_every_kind_of_time_counts_the_same_steps(kind):
    table = TABLE.assign(t=TIMES[kind])
    found = encoder("y ~ trend(t) + season(t, period=12)", table[:-2]).inputs(table)
    assert found["trend(t) codes"].numpy().tolist() == STEPS.tolist()


WEEKDAYS = pd.bdate_range("2020-01-01", periods=len(STEPS))
FIRST_MONDAYS = pd.date_range("2020-01-01", periods=len(STEPS), freq="WOM-1MON")
REFUSED = [
    ("trend(t)", np.sqrt(STEPS), "between steps|past the limit|limit is"),
    ("trend(t)", STEPS**6, "limit is 100,000"),
    ("trend(t)", MONTHS.strftime("%Y%m").astype(int), "written as digits"),
    ("trend(t)", 2014 + STEPS // 4 + (STEPS % 4 + 1) / 10, "written as digits"),
    ("ar(t)", STEPS // 4 * 100 + STEPS % 4 * 15, "written as digits"),
    ("s(t, period=12)", MONTHS, "period=365.25"),
    ("trend(t)", MONTHS.strftime("%d/%m/%Y"), "no ISO date"),
    ("trend(t)", STEPS % 2, "only 2 different times"),
    ("trend('t') + t", STEPS, "without quotes"),
    ("trend(t, True)", STEPS, r"trend\(t, slope=True\)"),
    ("season(t)", STEPS, "missing a required argument"),
    ("season(t, period=365.25)", STEPS, "cyclic smooth"),
    ("season(t, period=24)", STEPS, "over a period"),
    ("season(t, period=12)", 3 * STEPS, "may not be those that you mean"),
    ("season(t, period=12)", FIRST_MONDAYS, "may not be those that you mean"),
    ("season(t, period=5)", WEEKDAYS, "period=7"),
    ("ar(t, order=0)", STEPS, "order"),
    ("ar(t, by=y)", STEPS, "order must be at most"),
    ("gp(t, nu=2)", STEPS, "0.5, 1.5 or 2.5"),
    ("gp(g)", STEPS, "text where numbers"),
    ("spatial(t, graph)", STEPS, "not in graph"),
    ("spatial(g, KNOWN)", STEPS, "two columns"),
    ("spatial(g, absent)", STEPS, "'absent' is unknown"),
    ("trend(t):g", STEPS, "interaction"),
]


@pytest.mark.parametrize(("term", "times", "message"), REFUSED)
def test_what_is_ambiguous_is_refused(term, times, message):
    with pytest.raises(tb.ModelError, match=message):
        tb.regression(f"y ~ {term}", TABLE.assign(t=times))


@pytest.mark.parametrize(
    ("times", "message"),
    [
        (["2019-05-01"], "only forwards"),
        (["2021-05-02"], "between steps"),
        ([7], "holds numbers, but the training data had dates"),
        ([None], "no time"),
    ],
)
def test_new_times_must_be_later_steps(times, message):
    with pytest.raises(tb.ModelError, match=message):
        encoder("y ~ trend(t)", TABLE.assign(t=MONTHS)).inputs(pd.DataFrame({"t": times}))


@pytest.mark.parametrize(
    ("known", "message"),
    [
        ({"h": KNOWN}, "covariances names"),
        ({"g": KNOWN.to_numpy()}, "square DataFrame"),
        ({"g": KNOWN.iloc[1:, 1:]}, "its covariance does not have"),
        ({"g": KNOWN.set_axis([*"abce"], axis=1)}, "same labels"),
        ({"g": KNOWN * np.tri(4)}, "symmetric"),
        ({"g": 1 - KNOWN}, "no covariance"),
    ],
)
def test_a_covariance_is_checked(known, message):
    with pytest.raises(tb.ModelError, match=message):
        tb.regression("y ~ (1 | g)", TABLE, covariances=known)


def test_a_covariances_units_change_no_prior_prediction():
    models = (
        tb.regression("y ~ 0 + (1 | g)", TABLE, covariances={"g": k * KNOWN}) for k in (1, 1e-6)
    )
    first, second = (k.prior_predictive(TABLE, seed=0, num_draws=8).mean() for k in models)
    np.testing.assert_allclose(first, second, 1e-6)


def test_levels_without_rows_have_effects():
    rows = pd.DataFrame({"g": ["d"]})
    for model in (
        tb.regression("y ~ spatial(g, graph)", TABLE),
        tb.regression("y ~ (1 | g)", TABLE, covariances={"g": KNOWN}),
    ):
        assert model.prior_predictive(rows, seed=0, num_draws=8).variance()[0] > 0
