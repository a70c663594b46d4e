"""A formula means what it means in R, or is refused."""

import io
import math
import sys
import tracemalloc
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import tfbayes as tb
from tfbayes.formulas import pilot
from tfbayes.formulas.dataset import open_table
from tfbayes.formulas.encoder import TableEncoder
from tfbayes.formulas.specification import Specification
from tfbayes.models.target import as_problem
from tfbayes.runtime.replicas import Replicas

RNG, N = np.random.default_rng(0), 48
TABLE = pd.DataFrame(
    {
        "y": RNG.normal(size=N),
        "x": RNG.uniform(1, 3, N),
        "z": RNG.normal(size=N),
        "age": RNG.integers(18, 80, N),
        "income": RNG.integers(3_000_000, 9_000_000, N),
        "k": np.tile([1, 2, 3, 10], 12),
        "a": np.tile([True, False], 24),
        "b": np.tile([True, True, False], 16),
        "won": RNG.integers(0, 2, N),
        "g": np.tile(["u", "v", "w"], 16),
        "h": np.repeat(["p", "q"], 24),
        "grade": pd.Categorical(np.tile(["c", "b", "a"], 16), ["d", "c", "b", "a"], True),
        "date": pd.date_range("2020-01-01", periods=N),
        "Sepal.Length": RNG.uniform(4, 8, N),
        "dose_µg": RNG.uniform(1, 9, N),
        "yield": RNG.uniform(1, 9, N),
    },
    index=np.arange(N) + 100,
)
x, z, age, k, a, b = (TABLE[name].to_numpy(float) for name in ("x", "z", "age", "k", "a", "b"))


def encoder(formula, table=TABLE, family="gaussian", **scope):
    spec, table = Specification([formula], family, None, {}, "refuse", scope).for_data(table)
    return TableEncoder(spec, open_table(spec, table, Replicas()))


def matrix(encoder, rows=TABLE):
    return encoder.inputs(rows)["fixed"].numpy() + encoder.designs[""].centre


@pytest.fixture
def no_pilot(monkeypatch):
    monkeypatch.setattr(pilot, "_SWEEPS", 1)


@pytest.mark.parametrize(
    ("term", "expected"),
    [
        ("I(age^2)", age**2),
        ("I((age + 1)^2 * 2)", 2 * (age + 1) ** 2),
        ("I(-x^2 + 2^-x)", -(x**2) + 2**-x),
        ("I(income**3)", TABLE["income"].astype(float) ** 3),
        ("I(date.dt.year^3 + age)", 2020.0**3 + age),
        ("I(a + b)", a + b),
        ("I(-a - (x > 2))", -a - (x > 2)),
        ("I(x > 2 & z < 0 | !a)", ((x > 2) & (z < 0)) | (a == 0)),
        ("I((x > 2) & ~a)", (x > 2) & (a == 0)),
        ("I((a | b) == (x > 2))", (a + b > 0) == (x > 2)),
        ("I(g %in% c('u', 'w'))", TABLE["g"] != "v"),
        ("I(2 * (age %% 7) + age %/% 10)", 2 * (age % 7) + age // 10),
        ("I(a == TRUE)", a),
        ("I(g == 'u^|' | g == 'v')", TABLE["g"] == "v"),
        ("I(grade >= 'b')", TABLE["grade"] != "c"),
        ("as.numeric(grade)", np.tile([2, 3, 4], 16)),
        ("as.numeric(factor(k))", np.tile([1, 2, 3, 4], 12)),
        ("I(g.map({'u': 1, 'v': 2, 'w': 5}))", np.tile([1, 2, 5], 16)),
        ("ifelse(g == 'u', x, 0)", x * (TABLE["g"] == "u")),
        ("pmax(x - 2, 0)", np.maximum(x - 2, 0)),
        ("exp10(x)", 10**x),
        ("log(x, 2)", np.log2(x)),
        ("log (x, base = 10)", np.log10(x)),
        ("sin(2 * pi * x)", np.sin(2 * np.pi * x)),
        ("log(Sepal.Length)", np.log(TABLE["Sepal.Length"])),
        ("sqrt(yield)", np.sqrt(TABLE["yield"])),
        ("log(Q('yield'))", np.log(TABLE["yield"])),
        ("center(`dose_µg`)", TABLE["dose_µg"] - TABLE["dose_µg"].mean()),
        ("poly(age, 2, raw = TRUE)", np.c_[age, age**2]),
        ("cut(x, c(0, 2, Inf))", x > 2),
        ("I(scale(x) * scale(x))", ((x - x.mean()) / x.std(ddof=1)) ** 2),
        ("I(x - x.mean())", x - x.mean()),
        ("I(x - x.iloc[1] - x[0])", x - x[1] - x[0]),
        ("I(x - mean(x[g == 'u']))", x - x[::3].mean()),
        ("I(date > '2020-01-24')", np.arange(N) >= 24),
        ("I((x - mean(x)) / sd(x))", (x - x.mean()) / x.std(ddof=1)),
        ("I(x > median(x))", x > np.median(x)),
        ("I((date - date.min()).dt.days)", np.arange(N)),
        ("0 + a", np.c_[1 - a, a]),
        ("x:a", np.c_[x * (1 - a), x * a]),
        ("x %in% h", x[:, None] * pd.get_dummies(TABLE["h"])),
    ],
)
def test_a_term_has_the_value_that_it_has_in_r_at_any_rows(term, expected):
    found, expected = encoder(f"y ~ {term}"), np.asarray(expected, float).reshape(N, -1)
    np.testing.assert_allclose(matrix(found), expected, 1e-12, 1e-12)
    np.testing.assert_allclose(matrix(found, TABLE.iloc[[9, 4]]), expected[[9, 4]], 1e-12, 1e-12)


def test_a_natural_spline_is_that_of_r():
    found = encoder("y ~ ns(x, df = 3)", pd.DataFrame({"x": np.arange(1.0, 11) ** 2, "y": z[:10]}))
    expected = [[0.0479817, 0.5846034, -0.3564206], [-0.6249193, 0.4777276, 1.1471917]]
    np.testing.assert_allclose(matrix(found, {"x": [30.0, 120.0]}), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("terms", "expected"),
    [
        ("(x + z + age)^2", "1 x z age x:z x:age z:age"),
        ("h / x", "1 h=q h=p:x h=q:x"),
        ("x * h - x", "1 h=q x:h=p x:h=q"),
        ("x * a", "1 x a x:a"),
        ("0 + a + g", "a=False a=True g=v g=w"),
        ("g * h", "1 g=v g=w h=q g=v:h=q g=w:h=q"),
        ("x + (0 + z)", "x z"),
        ("-1 + x + 1", "1 x"),
        ("x + -z - 1", "x"),
        ("x * (1 + h)", "1 x h=q x:h=q"),
        ("x + (0 + z | g)", "1 x"),
        ("factor(k)", "1 factor(k)=2 factor(k)=3 factor(k)=10"),
        ("C(k//3)", "1 C(k//3)=1 C(k//3)=3"),
        ("relevel(h, ref='q')", "1 relevel(h,ref='q')=p"),
        ("C(g, contr.sum)", "1 C(g,contr.sum)=S.u C(g,contr.sum)=S.v"),
    ],
)
def test_terms_expand_as_in_r(terms, expected):
    design = encoder(f"y ~ {terms}").designs[""]
    labels = ["1"] * design.has_intercept + [each.replace(" ", "") for each in design.labels]
    assert labels == expected.split()


def test_a_dot_stands_for_the_other_columns():
    table = TABLE[["x", "Sepal.Length", "h", "k", "yield"]]
    labels = encoder("log(yield) ~ . - k + (1 | k)", table).designs[""].labels
    assert labels == ["x", "Sepal.Length", "h=q"]


def test_levels_may_have_any_text():
    table = TABLE.assign(g=TABLE["g"].map({"u": "T.a", "v": "__b", "w": "c]:[d"}))
    assert encoder("y ~ g", table).designs[""].labels == ["g=__b", "g=c]:[d"]


def test_booleans_are_known_as_0_and_1():
    for term in ("a", "C(a)", "factor(a)"):
        assert matrix(encoder(f"y ~ {term}"), {"a": [0, 1]}).ravel().tolist() == [0, 1]
        with pytest.raises(tb.ModelError, match="unseen category"):
            matrix(encoder(f"y ~ {term}"), {"a": [2]})


@pytest.mark.parametrize(
    "response", ["C(won)", "factor(won)", "won > 0", "factor(won + 1)", "relevel(C_, 'no')"]
)
def test_a_response_of_two_classes_keeps_its_sense(response):
    table = TABLE.assign(C_=np.where(TABLE["won"], "aye", "no"))
    found = encoder(f"{response} ~ x", table, "bernoulli")
    np.testing.assert_array_equal(found.targets(found.y), TABLE["won"])


def test_the_callers_variables_do_not_hide_functions():
    scope = {"C": 3, "scale": 2.0, "offset": 1, "s": "text", "log": math.log}
    found = encoder("y ~ C(h) + scale(x) + log(k + offset) + offset(z * scale)", **scope)
    expected = np.c_[TABLE["h"] == "q", (x - x.mean()) / x.std(ddof=1), np.log(k + 1)]
    np.testing.assert_allclose(matrix(found), expected, atol=1e-12)
    np.testing.assert_allclose(found.inputs(TABLE)["offset"], 2 * z)
    own = encoder("y ~ center(x)", center=lambda values: values - 2)
    np.testing.assert_allclose(matrix(own)[:, 0], x - 2)


def test_the_callers_series_is_paired_by_label_and_is_unknown_at_other_rows():
    table = TABLE.sort_values("x")
    found = encoder("y ~ I(x * w) + log(v)", table, w=TABLE["z"], v=table["age"].to_numpy())
    for rows in (table, table.drop(columns="y"), table[5:9], TABLE):
        expected = np.c_[rows["x"] * rows["z"], np.log(rows["age"])]
        np.testing.assert_allclose(matrix(found, rows), expected)
    with pytest.raises(tb.ModelError, match="'w' is missing"):
        matrix(found, table.assign(x=table["x"] + 1))
    np.testing.assert_allclose(matrix(found, {"x": 2, "w": 3, "v": 1}), [[6, 0]], atol=1e-12)
    look_up = encoder("y ~ I(k.map(w))", w=pd.Series(np.arange(200.0) ** 2))
    np.testing.assert_allclose(matrix(look_up, {"k": [7]}), [[49]])


def test_another_table_does_not_get_the_old_arrays(no_pilot):
    v, other = age, TABLE.assign(x=z)
    model = tb.regression("y ~ x", TABLE, row_weights=v, censored=a)
    assert set(as_problem(model.with_data(other)).data) == {"constants", "x", "y"}
    with pytest.raises(tb.ModelError, match="'v' is unknown"):
        tb.regression("y ~ log(v)", TABLE).with_data(other)
    model = tb.regression("won ~ x", TABLE, family="binomial", trials=k)
    with pytest.raises(tb.ModelError, match="Pass trials"):
        model.with_data(other)
    with pytest.raises(tb.ModelError, match="a column called 'trials'"):
        as_problem(model).predictor.read(other)
    np.testing.assert_array_equal(as_problem(model).predictor.read(TABLE)["trials"], k)


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        ("age + age**2", r"use I\(\)"),
        ("log(x)^2", r"use I\(\)"),
        ("x + x * x", r"use I\(\)"),
        ("x / 10", r"use I\(\)"),
        ("x > 2", r"use I\(\)"),
        ("x - (1 | g)", "cannot be subtracted"),
        ("x - offset(z)", "cannot be subtracted"),
        (". - Age", "takes away 'Age'"),
        ("x + y", "on both sides"),
        ("te(x, z)", r"no function te\(\).*s\(x\).*poly"),
        ("(s(age) | g)", "cannot vary by group"),
        ("I(2 * s(x))", r"no function s\(\)"),
        ("s(x, bs='cc')", "cannot be worked out"),
        ("offset(g)", "needs a column of numbers"),
        ("I(2 * age %% 7)", "put brackets"),
        ("I(3)", "a value for each"),
        ("s(x, z, age)", "takes one column, or two"),
        ("I(x - x[1])", "counts positions from 1"),
        ("I(x - log(x)[g == 'u'][2])", "counts positions from 1"),
        ("I(x - mean(x[1:5]))", "counts positions from 1"),
        ("I(c(5, 6, 7)[won + 1])", "counts positions from 1"),
        ("I(k == '1')", "Text is compared"),
        ("I(factor(k) != '1')", "Text is compared"),
        ("I(k %in% c('1', '2'))", "Text is compared"),
        ("I(k.isin(['1', '2']))", "Text is compared"),
        ("I(b == 'TRUE')", "Text is compared"),
        ("I(g == 1)", "Text is compared"),
        ("I(log(z) > 0)", "not a number"),
        ("np.log(x, z)", "too many arguments"),
        ("I(date - date.min())", "holds dates"),
        ("relevel(factor(k), ref=2)", "as a position"),
        ("poly(k, 4)", "degree must be less"),
        ("I(x.rank())", "depends on other rows"),
        ("np.cumsum(x)", "depends on other rows"),
        ("cut(x, 3)", "depends on other rows"),
        ("I(x.groupby(g).transform('mean'))", "depends on other rows"),
        ("centred(x)", "depends on other rows"),
        ("capped(x)", "depends on other rows"),
        ("I(x * frame.z.values)", "depends on other rows"),
        ("C(x)", "48 different numbers"),
        ("C(income)", "48 different numbers"),
        ("(1 | x)", "48 different numbers"),
        ("(1 | income)", "cannot be told from the noise"),
        ("(g * h * a * b * C(k) + x:g:h:a | won)", "limit of 100"),
        ("s(x, k=100000)", "limit of 500"),
        ("bs(x, df=100000)", "limit of 500"),
    ],
)
def test_what_would_mean_something_else_is_refused(terms, message):
    scope = {"centred": lambda v: v - v.mean(), "capped": lambda v: v.clip(0, v.quantile(0.99))}
    with pytest.raises(tb.ModelError, match=message):
        encoder(f"y ~ {terms}", frame=TABLE, **scope)


def test_a_design_past_the_limit_is_refused_before_it_is_built():
    table = pd.DataFrame(RNG.integers(0, 20, (2000, 30))).add_prefix("v").astype("category")
    tracemalloc.start()
    try:
        for terms in ("v0 * v1 * v2 * v3", ".^2", ".^30"):
            with pytest.raises(tb.ModelError, match="limit is 5,000 columns"):
                encoder(f"y ~ {terms}", table.assign(y=RNG.normal(size=2000)))
        assert tracemalloc.get_traced_memory()[1] < 30e6
    finally:
        tracemalloc.stop()


def test_counts_may_have_an_effect_for_each_row():
    assert encoder("k ~ (1 | income)", family="poisson").inputs(TABLE)["income codes"].shape == [N]


def test_groups_are_known_however_a_file_was_read():
    rows = pd.read_csv(io.StringIO("k\n2\n1.0\nnew\n010"))
    assert encoder("y ~ (1 | k)").inputs(rows, "new")["k codes"].numpy().tolist() == [1, 0, 4, 3]
    text = encoder("y ~ (1 | k)", TABLE.assign(k=np.tile(["01", "2", "x"], 16)))
    assert text.inputs({"k": [2, 1, 7]}, "new")["k codes"].numpy().tolist() == [1, 0, 3]
    with pytest.raises(tb.ModelError, match="second spelling"):
        text.inputs({"k": ["X"]}, "new")


def test_a_groups_column_may_be_left_out_but_not_misspelt():
    found = encoder("y ~ x + (1 | h/g)")
    codes = found.inputs(TABLE.drop(columns="g")[23:25], "new")["h:g codes"]
    assert codes.numpy().tolist() == [6, 7]
    for rows in (TABLE.rename(columns={"g": "G"}), TABLE.set_index("g")):
        with pytest.raises(tb.ModelError, match="'g' is missing"):
            found.inputs(rows, "new")


def test_threads_leave_the_warning_filters_as_they_were(no_pilot):
    model = tb.regression("y ~ scale(x) * g + C(k) + (1 | h)", TABLE)
    predictor, interval = as_problem(model).predictor, sys.getswitchinterval()
    before, expected = list(warnings.filters), predictor.read(TABLE)["fixed"]
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            found = list(pool.map(predictor.read, [TABLE] * 24))
    finally:
        sys.setswitchinterval(interval)
    assert warnings.filters == before
    assert all(np.array_equal(each["fixed"], expected) for each in found)
    sources = Path(tb.__file__).parent.rglob("*.py")
    assert [k.name for k in sources if "catch_warnings" in k.read_text("utf-8")] == ["__main__.py"]


def test_the_pandas_that_could_not_read_groups_is_excluded():
    assert "pandas>=3" in (Path(__file__).parents[2] / "setup.cfg").read_text()
