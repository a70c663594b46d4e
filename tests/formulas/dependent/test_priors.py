"""Each process against its covariance, which is written out here as a dense matrix."""

import numpy as np
import pandas as pd
import pytest
import scipy.linalg
import scipy.stats
import tensorflow as tf
from sklearn.gaussian_process.kernels import Matern
from statsmodels.tsa.arima_process import arma_acovf

import tfbayes as tb
from tfbayes.formulas.terms.dependent import gaussian_process
from tfbayes.models.target import problem_of

COUNT = 12
RNG = np.random.default_rng(0)
TABLE = pd.DataFrame(RNG.normal(size=(COUNT, 3)) * [1, 1, 30], columns=["y", "x", "z"])
TABLE = TABLE.sort_values("x").assign(t=range(COUNT), g=np.repeat(["a", "b"], [5, 7]))
UNIT = TABLE["y"].std(ddof=0)
# A ring with a chord, a path, and an island.
graph = pd.DataFrame([*zip(range(7), [*range(1, 7), 0], strict=True), (1, 4), (4, 1)])
graph = pd.concat([graph, pd.DataFrame([(7, 8), (8, 9), (9, 10), (11, 11)])])
KNOWN = pd.DataFrame(np.cov(RNG.normal(size=(COUNT, 40))))


def walk(sds):
    return np.tril(np.ones((len(sds),) * 2)) * sds


def level(count=COUNT):
    return {"scale": 0.4}, (root := walk([0.4] * count)) @ root.T


def sloped(count=COUNT):
    slope = walk([UNIT, *[0.1] * (count - 1)])
    summed = np.tril(np.ones((count, count)), -1) @ slope
    root = np.block([[walk([0.4] * count), summed], [0 * slope, slope]])
    return {"scale": 0.4, "slope_scale": 0.1}, root @ root.T


def seasonal(count=COUNT):
    root = np.diag([5 * UNIT] * 3 + [0.2] * (count - 3))
    for at in range(3, count):
        root[at] -= root[at - 3 : at].sum(0)
    return {"scale": 0.2}, root @ root.T


def lags(coefficients, *counts):
    by_lag = arma_acovf(np.r_[1, np.negative(coefficients)], [1], max(counts), 0.49)
    blocks = (scipy.linalg.toeplitz(by_lag[:count]) for count in counts)
    return {"scale": 0.7, "coefficients": coefficients}, scipy.linalg.block_diag(*blocks)


def matern(lengths, nu, *names):
    kernel = Matern(lengths, nu=nu)(TABLE[[*names]].to_numpy()) + 1e-8 * np.eye(COUNT)
    return {"scale": 1.3, "length_scale": lengths}, 1.69 * kernel


def bym2():
    links = np.zeros((COUNT, COUNT))
    links[graph[0], graph[1]] = links[graph[1], graph[0]] = 1
    laplacian, parts = np.diag(links.sum(1)) - links, []
    for span in (slice(7), slice(7, 11)):
        own = np.linalg.pinv(laplacian[span, span])
        parts.append(own / scipy.stats.gmean(np.diag(own)) + 0.01 / len(own))
    smooth = 0.81 * 0.3 * scipy.linalg.block_diag(*parts, 1)
    whole = smooth + 0.81 * 0.7 * np.eye(COUNT)
    return {"scale": 0.9, "share": 0.3}, np.block([[whole, smooth], [smooth, smooth]])


def related():
    values = {"scale": [0.5, 2.0], "correlation": [[1, 0.4], [0.4, 1]]}
    return values, np.kron(KNOWN, [[0.25, 0.4], [0.4, 4]])


CASES = {
    "trend(t)": level,
    "trend(t, slope=True)": sloped,
    "season(t, period=4)": seasonal,
    "ar(t)": lambda count=COUNT: lags([-0.6], count),
    "ar(t, order=3)": lambda count=COUNT: lags([0.9, -0.5, 0.3], count),
    "ar(t, order=2, by=g)": lambda: lags([1.1, -0.4], 5, 7),
    "gp(x, nu=0.5)": lambda: matern(0.8, 0.5, "x"),
    "gp(x, z)": lambda: matern([0.8, 20.0], 1.5, "x", "z"),
    "gp(x, z, nu=2.5, isotropic=True)": lambda: matern(9.0, 2.5, "x", "z"),
    "spatial(t, graph)": bym2,
    "(x | t)": related,
}


def built(text):
    known = {"t": KNOWN.iloc[::-1, RNG.permutation(COUNT)]} if "|" in text else None
    model = problem_of(tb.regression(f"y ~ {text}", TABLE, covariances=known)).structure
    process, (parents, covariance) = model.processes[0], CASES[text]()
    values = {f"{process.name}_{key}": np.array(value) for key, value in parents.items()}
    return model, process, values, covariance


def repeated(values, count):
    return {name: np.repeat(value[None], count, 0) for name, value in values.items()}


def as_arrays(process, flat):
    parts = zip(process.shapes.items(), np.split(flat, len(process.shapes), -1), strict=True)
    return {name: part.reshape(*flat.shape[:-1], *shape) for (name, shape), part in parts}


@pytest.mark.parametrize("text", CASES)
def test_the_density_the_precision_and_the_draws_are_of_one_covariance(text):
    _, process, values, covariance = built(text)
    root = process.from_noise(repeated(values, process.size), np.eye(process.size))
    np.testing.assert_allclose(root.T @ root, covariance, 1e-7, 1e-8)

    precision, sums = process.precision(values).toarray(), process.constraints(values)
    precision += 0 if sums is None else sums.T @ sums
    np.testing.assert_allclose(precision @ covariance, np.eye(process.size), atol=1e-6)

    flat = RNG.normal(size=process.size) @ root
    point = tf.nest.map_structure(tf.constant, values | as_arrays(process, flat))
    found, exact = process.log_prior(point), scipy.stats.multivariate_normal(cov=covariance)
    assert float(found) == pytest.approx(exact.logpdf(flat), abs=1e-6)
    assert float(found) != pytest.approx(exact.logpdf(1.01 * flat), abs=1e-6)


def assert_is_the_conditional(draws, past, covariance, known, new):
    weights = np.linalg.solve(covariance[np.ix_(known, known)], covariance[np.ix_(known, new)])
    rest = covariance[np.ix_(new, new)] - covariance[np.ix_(new, known)] @ weights
    white = np.linalg.solve(np.linalg.cholesky(rest), (draws - past @ weights).T)
    assert np.abs(white.mean(1)).max() < 4.5 / len(draws) ** 0.5
    assert np.abs(np.cov(white) - np.eye(len(new))).max() < 0.07


def assert_has_the_moments(model, process, values, past, rows, draws):
    (term,), one = model.main[0].effects, repeated(values | as_arrays(process, past), 1)
    (mean,), (variance,) = term.moments_beyond(process, one, term.arrays(rows, "seen"))
    scores = (draws[:, : len(rows)] - mean) / np.sqrt(variance)
    assert np.abs(scores.mean(0)).max() < 0.035 and np.abs(scores.std(0) - 1).max() < 0.035


def extended(model, process, values, past, rows):
    (term,) = model.main[0].effects
    arrays, draws = term.arrays(rows, "seen"), repeated(values | as_arrays(process, past), 20_000)
    return term.at_rows(term.draws_at(process, draws, arrays, 0), arrays)


@pytest.mark.parametrize("text", [*CASES][:5])
def test_later_times_are_joint_draws_of_the_exact_conditional(text):
    model, process, values, covariance = built(text)
    past, longer = RNG.multivariate_normal(0 * covariance[0], covariance), CASES[text](20)[1]
    known = np.flatnonzero(np.arange(len(longer)) % 20 < COUNT)
    found = extended(model, process, values, past, pd.DataFrame({"t": [19, 12, 15, 3]}))
    assert_is_the_conditional(found[:, :3], past, longer, known, [19, 12, 15])
    assert np.all(found[:, 3] == past[3])
    assert_has_the_moments(model, process, values, past, pd.DataFrame({"t": [19, 12, 15]}), found)
    with pytest.raises(AssertionError):
        assert_is_the_conditional(found[:, :3], past, longer, known, [19, 13, 15])
    alone = extended(model, process, values, past, pd.DataFrame({"t": [15]}))
    np.testing.assert_array_equal(alone[:, 0], found[:, 2])


def test_new_places_are_joint_draws_of_kriging():
    model, process, values, covariance = built("gp(x, z)")
    rows = pd.DataFrame({"x": [0.1, 0.25, 3.0], "z": [5.0, 5.0, -60.0]})
    places = pd.concat([TABLE[["x", "z"]], rows]).to_numpy()
    past, whole = (
        RNG.multivariate_normal(0 * covariance[0], covariance),
        Matern([0.8, 20.0])(places),
    )
    found = extended(model, process, values, past, rows)
    assert_has_the_moments(model, process, values, past, rows, found)
    assert_is_the_conditional(found, past, 1.69 * whole, range(COUNT), range(COUNT, COUNT + 3))
    with pytest.raises(AssertionError):
        assert_is_the_conditional(found, past, 1.3 * whole, range(COUNT), range(COUNT, COUNT + 3))
    np.testing.assert_allclose(extended(model, process, values, past, rows[1:2]), found[:, 1:2])


@pytest.mark.parametrize("text", ["ar(t, order=3)", "spatial(t, graph)", "(x | t)"])
def test_the_refined_coordinates_have_the_jacobian_that_they_state(text):
    known = {"t": KNOWN} if "|" in text else None
    layout = problem_of(tb.regression(f"y ~ {text}", TABLE, covariances=known)).refined().layout
    point, steps = 0.3 * RNG.normal(size=layout.size), 1e-6 * np.eye(layout.size)
    values, log_det = layout.constrain_with_log_det(tf.constant(point))
    np.testing.assert_allclose(layout.unconstrain(values), point, atol=1e-7)

    def columns(points):
        found = {name: each.numpy() for name, each in layout.constrain(points).items()}
        own = (v[:, 0, 1:] if k.endswith("correlation") else v for k, v in found.items())
        return np.column_stack([each.reshape(len(points), -1) for each in own])

    jacobian = (columns(point + steps) - columns(point - steps)) / 2e-6
    assert float(log_det) == pytest.approx(np.linalg.slogdet(jacobian)[1], abs=1e-5)


def test_the_default_lags_are_uniform_over_the_stationary_triangle():
    own = built("ar(t, order=2, by=g)")[1].parents[1]
    first, second = own.sample_prior(20_000, tf.constant([0, 1]), {})[own.name].numpy().T
    assert np.all((np.abs(first) < 1 - second) & (second > -1))
    assert scipy.stats.kstest((1 - second) ** 2 / 4, "uniform").pvalue > 1e-4
    assert float(own.log_prior({})) == pytest.approx(-np.log(4))


@pytest.mark.parametrize("columns", [["x"], ["x", "z"]])
def test_many_places_have_one_sparse_precision_that_is_close_to_the_exact(columns, monkeypatch):
    monkeypatch.setattr(gaussian_process, "_MOST_EXACT", 100)
    table = pd.DataFrame(RNG.uniform(size=(203, 3)) * [1, 1, 30], columns=["y", "x", "z"])
    rows, table = table[200:], table[:200].sort_values("x")
    model = problem_of(tb.regression(f"y ~ gp({', '.join(columns)})", table)).structure
    process, lengths = model.processes[0], np.squeeze([0.2, 9.0][: len(columns)])
    values = {f"{process.name}_scale": np.array(1.0), f"{process.name}_length_scale": lengths}
    root = process.from_noise(repeated(values, 200), np.eye(200))
    precision, flat = process.precision(values), RNG.normal(size=200) @ root
    assert precision.nnz < 200 * 70
    np.testing.assert_allclose(root @ (precision @ root.T), np.eye(200), atol=1e-4)
    exact = -0.5 * (flat @ precision @ flat + 200 * np.log(2 * np.pi)) - np.linalg.slogdet(root)[1]
    point = tf.nest.map_structure(tf.constant, values | {process.name: flat})
    assert float(process.log_prior(point)) == pytest.approx(exact, abs=1e-3)

    # With noise of sd 0.2, the posterior is within a quarter of an sd of the exact kernel's.
    whole = Matern(lengths)(pd.concat([table, rows])[columns].to_numpy())
    truth = RNG.multivariate_normal(np.zeros(203), whole, method="eigh")[:200]
    y = truth + 0.2 * RNG.normal(size=200)
    gain = np.linalg.solve(whole[:200, :200] + 0.04 * np.eye(200), whole[:200, :200])
    own = np.linalg.inv(precision.toarray() + 25 * np.eye(200))
    assert np.std((25 * own @ y - gain @ y) / np.sqrt(np.diag(own))) < 0.25
    np.testing.assert_allclose(np.sqrt(np.diag(own)), 0.2 * np.sqrt(np.diag(gain)), 0.15)

    weights = np.linalg.solve(whole[:200, :200] + 1e-8 * np.eye(200), whole[:200, 200:])
    sds = np.sqrt(np.diag(whole[200:, 200:] - whole[200:, :200] @ weights))
    found = process.kriged(repeated(values | {process.name: truth}, 1000), rows[columns].to_numpy())
    assert np.all(np.abs(found.mean(0) - truth @ weights) < 0.5 * sds + 1e-3)
    np.testing.assert_allclose(found.std(0), sds, 0.2, 1e-3)
