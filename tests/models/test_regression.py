"""`linear_regression`, and the tables that people really give it."""

import io

import numpy as np
import pandas as pd
import pytest
import scipy.stats

import tfbayes as tb
from tests.models.flat import log_density
from tfbayes.models.target import as_problem

CSV = """dose,age,site,treated,response
0.5,30,north,True,1.25
1.5,41,south,False,2.5
2.25,25,north,True,0.75
3.0,38,east,False,4.0
4.5,52,south,True,3.5
5.0,47,east,True,6.25
"""
FRAME = pd.read_csv(io.StringIO(CSV))
X, Y = FRAME.drop(columns="response"), FRAME["response"]
MATRIX = np.array(
    [X.dose, X.age, X.site == "north", X.site == "south", X.treated], dtype=np.float64
).T
LABELS = ["dose", "age", "site=north", "site=south", "treated"]


@pytest.fixture(scope="module")
def model():
    return tb.linear_regression(X, Y)


def assert_clean(model):
    np.testing.assert_array_equal(as_problem(model).data["x"], MATRIX)
    np.testing.assert_array_equal(as_problem(model).data["y"], Y)
    assert as_problem(model).layout.schema.coordinates["coefficients"] == LABELS


def from_csv(text, **options):
    frame = pd.read_csv(io.StringIO(text), **options)
    return tb.linear_regression(frame.iloc[:, :-1], frame.iloc[:, -1])


@pytest.mark.parametrize("intercept", [True, False])
def test_the_density_is_the_stated_one(intercept):
    model = tb.linear_regression(MATRIX, Y, prior_scale=5, noise_scale=0.5, intercept=intercept)
    point = np.sin(np.arange(5 + intercept))
    mean = MATRIX @ point[:5] + point[5:].sum()
    exact = scipy.stats.norm(0, 5).logpdf(point).sum() + scipy.stats.norm(mean, 0.5).logpdf(Y).sum()
    assert log_density(model, point) == pytest.approx(exact)


def test_the_default_prior_follows_the_units_of_the_data():
    points = np.random.default_rng(0).normal(size=(3, 3))
    slope, intercept, log_noise = points.T
    # The same lines, with x' = 100 x + 7 and y' = 1000 y - 3.
    moved = np.stack([10 * slope, 1000 * intercept - 3 - 70 * slope, log_noise + np.log(1000)], 1)
    first = log_density(tb.linear_regression(X.dose, Y), points)
    second = log_density(tb.linear_regression(100 * X.dose + 7, 1000 * Y - 3), moved)
    np.testing.assert_allclose(first - second, np.log(10) + 7 * np.log(1000))


@pytest.mark.parametrize(
    "types",
    [
        {},
        {"dose": "Float64", "age": "Int64", "treated": "boolean", "site": "string"},
        {"dose": "float32", "age": "uint8", "treated": int, "site": "category"},
        dict.fromkeys(X.columns, object),
        {"site": pd.CategoricalDtype(["east", "unused", "north", "south"])},
    ],
)
@pytest.mark.parametrize("y", [Y, Y.to_frame(), Y.to_numpy()[:, None], Y.astype("Float64"), [*Y]])
def test_columns_of_any_type_give_the_clean_matrix(types, y):
    assert_clean(tb.linear_regression(X.astype(types), y))


def test_without_an_intercept_the_first_category_keeps_every_level():
    model = tb.linear_regression(X[["site"]].assign(arm=list("ababab")), Y, intercept=False)
    names = as_problem(model).layout.schema.coordinates["coefficients"]
    assert names == ["site=east", "site=north", "site=south", "arm=b"]


@pytest.mark.parametrize("x", [X.dose, X.dose.to_numpy(), [*X.dose], {"dose": X.dose}, X[["dose"]]])
def test_one_predictor_may_come_in_any_form(x):
    model = tb.linear_regression(x, Y)
    np.testing.assert_array_equal(as_problem(model).data["x"], MATRIX[:, :1])
    np.testing.assert_array_equal(as_problem(model).predictor.read(x), MATRIX[:, :1])
    np.testing.assert_array_equal(as_problem(model).predictor.read([7, 8]), [[7], [8]])


@pytest.mark.parametrize("x", [None, np.zeros((6, 0))])
def test_there_may_be_no_predictors(x):
    model = tb.linear_regression(x, Y, prior_scale=5, noise_scale=1)
    exact = scipy.stats.norm(0, 5).logpdf(2) + scipy.stats.norm(2).logpdf(Y).sum()
    assert log_density(model, [2.0]) == pytest.approx(exact)


def test_constant_columns_and_a_single_row_leave_a_finite_density():
    for x, y in ((X.assign(dose=3.0, age=0), Y * 0), (X[:1], Y[:1])):
        model = tb.linear_regression(x, y)
        assert np.isfinite(log_density(model, as_problem(model).start)).all()


def changed(column, value, frame=X):
    frame = frame.astype({column: object if isinstance(value, str) else frame[column].dtype})
    frame.loc[2, column] = value
    return frame


@pytest.mark.parametrize(
    "x, y, message",
    [
        (changed("dose", np.nan), Y, "'dose'.*missing.*row 2"),
        (changed("dose", np.inf), Y, "'dose'.*infinite.*row 2"),
        (changed("age", pd.NA, X.astype({"age": "Int64"})), Y, "'age'.*row 2"),
        (changed("site", None), Y, "'site'.*row 2"),
        (changed("site", " "), Y, "'site'.*row 2"),
        (changed("dose", "n/a"), Y, "'dose'.*'n/a'.*row 2"),
        (changed("dose", np.nan).set_axis(list("abcdef")), Y.to_numpy(), "'dose'.*row c"),
        (X, Y.where(Y != 0.75), "'response'.*row 2"),
        (X, X.site, "'site'.*text"),
        (X, X[["dose", "age"]], "one number a row"),
        (np.where(MATRIX == 25, np.nan, MATRIX), Y, "row 2, column 1"),
        (np.ma.masked_equal(MATRIX, 25), Y, "row 2, column 1"),
        (X.to_numpy(), Y, "DataFrame"),
        ([[1.0, 2.0], [3.0]], Y[:2], "array of numbers"),
        ({"a": [1.0, 2.0], "b": [1.0]}, Y[:2], "length"),
        (np.zeros((6, 2, 2)), Y, "rows, predictors"),
        (X[[]], Y, "no columns.*sep"),
        (X.assign(extra=np.nan), Y, "'extra'.*leave the column out"),
        (changed("site", "North"), Y, "'site'.*second spelling.*'North'.*row 2"),
        (X[:0], Y[:0], "no rows"),
        (MATRIX[:0], Y[:0], "no rows"),
        (X, Y[:5], "6 rows and y has 5"),
        (X, Y[::-1], "different orders"),
        (X.assign(day=pd.date_range("2020", periods=6)), Y, "'day'.*dates"),
        (X.assign(z=1j), Y, "'z'"),
        (X.assign(z=[[1]] * 6), Y, "'z'"),
        (pd.concat([X, X.dose], axis=1), Y, "several columns named 'dose'"),
    ],
)
def test_bad_data_are_named_by_column_and_row(x, y, message):
    with pytest.raises(tb.ModelError, match=message):
        tb.linear_regression(x, y)


@pytest.mark.parametrize("options", [{"prior_scale": 0}, {"noise_scale": -1}, {"intercept": "no"}])
def test_bad_options_are_named(options):
    with pytest.raises(tb.ModelError, match=next(iter(options))):
        tb.linear_regression(X, Y, **options)


@pytest.mark.parametrize(
    "new", [X[X.columns[::-1]], FRAME, X.to_dict("list"), X.to_numpy(), X.to_dict("records")]
)
def test_new_rows_are_read_by_column_name(model, new):
    np.testing.assert_array_equal(as_problem(model).predictor.read(new), MATRIX)


@pytest.mark.parametrize("row", [X.iloc[[1]], X.iloc[1], X.iloc[1].to_dict()])
def test_one_new_row_keeps_the_training_categories(model, row):
    np.testing.assert_array_equal(as_problem(model).predictor.read(row), MATRIX[1:2])


@pytest.mark.parametrize(
    "new, message",
    [
        (changed("site", "west"), "'site'.*unseen category.*'west'.*row 2"),
        (changed("dose", np.nan), "'dose'.*row 2"),
        (X.drop(columns="age"), "'age' is missing"),
        (X.drop(columns="age").to_dict("list"), "'age' is missing"),
        (X.rename(columns={"age": "years"}).to_dict("list"), "'age' is missing"),
        (X.drop(columns="age").iloc[0].to_dict(), "'age' is missing"),
        (X[:0], "no rows"),
        (MATRIX, "4 columns"),
        (3.0, "4 columns"),
        (None, "is None"),
    ],
)
def test_bad_new_rows_are_named(model, new, message):
    with pytest.raises(tb.ModelError, match=message):
        as_problem(model).predictor.read(new)


def test_a_series_of_another_name_is_not_taken_for_the_predictor():
    with pytest.raises(tb.ModelError, match="'dose' is missing"):
        as_problem(tb.linear_regression(X[["dose"]], Y)).predictor.read(X.age)


@pytest.mark.parametrize(
    "text, options",
    [
        ("\ufeff" + CSV, {}),
        (CSV.replace("\n", "\r\n\r\n"), {}),
        (CSV + ",,,,\n", {}),
        (CSV.replace(",", ";").replace(".", ","), {"sep": ";", "decimal": ","}),
        (CSV.replace("north", " north ", 1).replace("age", " age "), {}),
        (CSV.replace(",", " , "), {}),
    ],
)
def test_harmless_differences_in_a_file_give_the_clean_result(text, options):
    if " , " in text:  # pandas then leaves True and False as text, which makes a category.
        np.testing.assert_array_equal(as_problem(from_csv(text)).data["x"], MATRIX)
    else:
        assert_clean(from_csv(text, **options))


@pytest.mark.parametrize(
    "text, options, message",
    [
        (CSV.replace(",", ";").replace(".", ","), {"sep": ";"}, "'dose'.*decimal"),
        (CSV, {"dtype": str}, "'dose'.*pd.to_numeric"),
        (CSV.replace("2.25", "?"), {}, r"'dose'.*'\?'.*row 2"),
        (CSV.replace(",3", ",$3").replace(",4", ",$4"), {}, "'age'"),
        (CSV + CSV, {}, "row 6.*repeat the header"),
    ],
)
def test_a_misread_file_is_refused_by_column(text, options, message):
    with pytest.raises(tb.ModelError, match=message):
        from_csv(text, **options)


@pytest.mark.parametrize("spelling", ["{}", "{},5", "{} kg", "({})", "1 {:03d}", "id{}", "<{}"])
def test_numbers_as_text_never_become_hundreds_of_categories(spelling):
    values = np.arange(3000) % 300
    x = pd.DataFrame({"weight": [spelling.format(value) for value in values]})
    with pytest.raises(tb.ModelError, match="'weight'"):
        tb.linear_regression(x, values)


def test_one_label_in_two_unicode_forms_is_one_category():
    x = pd.DataFrame({"site": ["caf\u00e9", "cafe\u0301", "bar"] * 2})
    np.testing.assert_array_equal(
        as_problem(tb.linear_regression(x, Y)).data["x"][:, 0], [1, 1, 0] * 2
    )


def test_many_categories_are_taken_when_declared():
    x = pd.DataFrame({"store": pd.Categorical((np.arange(600) % 300).astype(str))})
    assert as_problem(tb.linear_regression(x, np.arange(600))).data["x"].shape == (600, 299)
