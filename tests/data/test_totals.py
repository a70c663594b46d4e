"""Rows that sum up others are refused wherever they stand, and rows that only seem to are taken."""

import numpy as np
import pandas as pd
import pytest

import tfbayes as tb
from tfbayes.data.totals import refuse_totals

RNG = np.random.default_rng(0)
TABLE = pd.DataFrame({"shop": np.repeat(["a", "b", "c"], 20), "x": RNG.uniform(1, 5, 60).round(2)})
TABLE["y"] = (10 * TABLE["x"] + RNG.normal(size=60)).round(2)
NUMBERS = TABLE[["x", "y"]]
TOTAL, MEAN = {"shop": "Total", **NUMBERS.sum()}, {"shop": "Mean", **NUMBERS.mean().round(2)}


def joined(*parts):
    return pd.concat(
        [pd.DataFrame([k]) if isinstance(k, dict) else k for k in parts], ignore_index=True
    )


def with_subtotals(label):
    shops = TABLE.groupby("shop")
    return joined(
        *(k for name, own in shops for k in (own, label(name) | {**own[["x", "y"]].sum()}))
    )


SUBTOTALS = with_subtotals(lambda name: {"shop": "Subtotal"})
SUMMED_UP = {
    "footnote": joined(TABLE, TOTAL, {"shop": "Source: a survey"}),
    "first": joined(TOTAL, TABLE),
    "shuffled": joined(TABLE, TOTAL).sample(frac=1, random_state=0),
    "no label": joined(TABLE[:9], {**TOTAL, "shop": "a"}, TABLE[9:]),
    "whole": joined(TABLE, {"shop": "TOTAL:", **NUMBERS.sum().round()}),
    "whole, no label": joined(TABLE, {"shop": "c", **NUMBERS.sum().round()}),
    "total and mean": joined(TABLE, TOTAL, MEAN),
    "mean": joined(TABLE, MEAN),
    "mean in the index": joined(TABLE, {**MEAN, "shop": "a"}).rename({60: "Average"}),
    "subtotals": SUBTOTALS,
    "grand total": joined(SUBTOTALS, {**TOTAL, "shop": "Grand Total"}),
    "sorted subtotals": with_subtotals(lambda name: {"shop": f"{name} Total"}).sort_values("x"),
    "by a key": with_subtotals(lambda name: {"shop": name, "item": "All"})
    .fillna({"item": "one"})
    .sort_values("x"),
}


@pytest.mark.parametrize("name", SUMMED_UP)
def test_a_summary_is_refused(name):
    table, whole = SUMMED_UP[name], SUMMED_UP[name].dropna()
    with pytest.raises(tb.ModelError, match="row of (total|mean)s"):
        tb.regression("y ~ x", table, missing="drop")
    with pytest.raises(tb.ModelError, match="row of (total|mean)s"):
        tb.linear_regression(whole.drop(columns="y"), whole["y"])


def test_a_summary_that_is_dropped_does_no_harm():
    refuse_totals(joined(TABLE, TOTAL), np.arange(61) < 60)


def test_rows_that_only_seem_to_be_summaries_are_taken():
    refuse_totals(joined(TABLE, {**MEAN, "shop": "a"}))  # Filled in, or the centre of a design.
    refuse_totals(joined(TABLE, {"shop": "Total", "x": 2.0, "y": 1e4}))
    refuse_totals(joined(TABLE, {**MEAN, "shop": "Total Whole Grain", "y": 12.0}))
    refuse_totals(TABLE.assign(sex="Total"))
    refuse_totals(pd.DataFrame({"y": [0, 1, 1, 0, 5, 1, 0, 1, 1, 0]}))
    for count in (8, 15, 40, 200) * 10:
        rating = RNG.permutation(np.resize(["Poor", "Average", "Good"], count))
        scores = pd.DataFrame(RNG.integers(1, 6, (count, 3)))
        refuse_totals(scores.assign(rating=rating, size=RNG.lognormal(0, 3, count)))
