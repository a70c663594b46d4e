"""`update` matches a fit of all rows, and a result serves as a prior or a start."""

import pickle

import keras
import numpy as np
import pandas as pd
import pytest
import scipy.stats
import tensorflow as tf
import tensorflow_probability as tfp

import tfbayes as tb

tfd = tfp.distributions

RNG = np.random.default_rng(0)
ROWS, NOISE, PRIOR = 600, 0.5, 2.0
X = RNG.multivariate_normal([0.5, 0], [[1, 0.7], [0.7, 1]], ROWS)
Y = X @ [1.0, -0.5] + NOISE * RNG.normal(size=ROWS)
TABLE = pd.DataFrame({"a": X[:, 0], "g": np.arange(ROWS) // 60, "kind": ["u", "v"] * (ROWS // 2)})
TABLE["y"] = TABLE["a"] + RNG.normal(size=10)[TABLE["g"]] + NOISE * RNG.normal(size=ROWS)
TABLE["count"] = RNG.poisson(np.exp(0.3 * TABLE["a"] + (TABLE["kind"] == "v")))
QUICK = {"seed": 0, "jit_compile": False}


def line(params, x):
    return tfd.Normal(tf.linalg.matvec(x, params["b"]), np.float64(NOISE))


def written(count, **given):
    return tb.Model({"b": tfd.Normal(np.zeros(2), PRIOR)}, line, X[:count], Y[:count], **given)


def exact(count, weights=1.0):
    x, y = X[:count], Y[:count]
    covariance = np.linalg.inv((x.T * weights) @ x / NOISE**2 + np.eye(2) / PRIOR**2)
    return covariance @ (x.T * weights) @ y / NOISE**2, np.sqrt(np.diag(covariance))


def assert_matches(result, mean, sd, tolerance=None, name="b"):
    tolerance = tolerance or 5 / np.sqrt(result.info["ess"])
    assert result.diagnostics.ok and result.info["ess"] > 1000
    assert np.abs((result.mean()[name] - mean) / sd).max() < tolerance
    np.testing.assert_allclose(np.sqrt(result.variance()[name]), sd, tolerance)


def assert_alike(result, wanted, tolerance):
    found, wanted = result.summary(), wanted.summary()
    assert list(found.index) == list(wanted.index)
    assert np.abs((found["mean"] - wanted["mean"]) / wanted["sd"]).max() < tolerance
    np.testing.assert_allclose(found["sd"], wanted["sd"], tolerance)


def test_curvature_is_added_exactly_and_the_result_goes_on_working(tmp_path):
    first = tb.fit_laplace(written(50), **QUICK)
    fit = first.update(X[50:100], Y[50:100])
    assert fit.info["update"] == "curvature added"
    assert_matches(fit, *exact(100), 1e-3)
    covariance = PRIOR**2 * X[:100] @ X[:100].T + NOISE**2 * np.eye(100)
    evidence = scipy.stats.multivariate_normal.logpdf(Y[:100], cov=covariance)
    assert fit.log_evidence.value == pytest.approx(evidence, abs=1e-3)
    with pytest.raises(AssertionError):
        assert_matches(first, *exact(100), 0.1)

    fit.save(tmp_path / "fit")
    with pytest.raises(tb.ModelError, match="all its rows"):
        tb.load(tmp_path / "fit", written(50))
    loaded = pickle.loads(pickle.dumps(tb.load(tmp_path / "fit", written(100))))
    np.testing.assert_allclose(loaded.predict(X).mean(), X @ exact(100)[0], atol=1e-4)
    weights = np.r_[np.ones(100), 3]
    again = loaded.update(X[100:101], Y[100:101], row_weights=[3])
    assert again.info["num_updates"] == 2 and len(again.loo().pointwise) == 101
    assert_matches(again, *exact(101, weights), 1e-3)


@pytest.mark.slow
def test_laplace_does_not_drift_where_the_density_is_not_quadratic():
    def model(count):
        prior = {"b": tfd.Normal(np.float64(0), PRIOR)}
        counts = lambda params, x: tfd.Poisson(log_rate=params["b"] * x)  # noqa: E731
        return tb.Model(prior, counts, X[:count, 0], TABLE["count"].to_numpy()[:count])

    fit, routes = tb.fit_laplace(model(20), **QUICK), set()
    for start, stop in zip(ends := [20, 100, 300, 302, 304, 306, 600], ends[1:], strict=False):
        fit = fit.update(X[start:stop, 0], TABLE["count"].to_numpy()[start:stop])
        routes.add(fit.info["update"])
        assert fit.diagnostics.ok
    assert_alike(fit, tb.fit_laplace(model(ROWS), **QUICK), 0.04)
    assert routes == {"curvature added", "refitted"}


def test_draws_are_reweighted_and_then_moved():
    posterior = tb.sample(written(200), seed=0).update(X[200:202], Y[200:202], seed=1)
    assert posterior.info["update"] == "reweighted" and posterior.log_weights is None
    assert_matches(posterior, *exact(202))
    moved = posterior.update(X[202:], Y[202:], seed=2)
    assert moved.info["update"] == "moved"
    assert_matches(moved, *exact(ROWS))
    assert len(np.unique(moved.draws["b"][..., 0])) > 0.9 * moved.draws["b"][..., 0].size


@pytest.mark.slow
def test_many_updates_of_draws_do_not_degenerate(tmp_path):
    posterior, routes = tb.importance_sample(written(3), **QUICK), []
    for start, stop in zip(ends := [3, *range(200, 420, 20)], ends[1:], strict=False):
        posterior = posterior.update(X[start:stop], Y[start:stop], seed=start)
        routes.append(posterior.info["update"])
        assert_matches(posterior, *exact(stop))
    assert {"reweighted", "moved"} <= set(routes)
    covariance = PRIOR**2 * X[:400] @ X[:400].T + NOISE**2 * np.eye(400)
    evidence = scipy.stats.multivariate_normal.logpdf(Y[:400], cov=covariance)
    assert posterior.log_evidence.value == pytest.approx(evidence, abs=0.15)
    posterior.save(tmp_path / "draws")
    loaded = tb.load(tmp_path / "draws", written(400))
    assert_matches(loaded.update(X[400:], Y[400:], seed=0), *exact(ROWS))
    assert loaded.to_arviz()["log_likelihood"]["y"].shape[-1] == 400 and loaded.plot()


@pytest.mark.slow
def test_rows_that_favour_a_mode_which_the_draws_never_saw_are_refitted():
    def likelihood(params, x):
        return tfd.Normal(x[:, 0] * params["b"] ** 2 + x[:, 1] * params["b"], np.float64(1))

    # The old rows say that b is 2, or 18 nats less likely -2. The new ones say -2 by 36 nats.
    x = np.array([[1.0, 0.0]] * 400 + [[0.0, 1.5], [0.0, 2.12]])
    y, prior = np.r_[np.full(400, 4.0), 3, -4.24], {"b": tfd.Normal(np.float64(0), 3)}
    before = tb.smc_sample(tb.Model(prior, likelihood, x[:-1], y[:-1]), num_draws=2000, **QUICK)
    after = before.update(x[-1:], y[-1:], seed=0)
    assert before.mean()["b"] > 1.9 and after.mean()["b"] < -1.9
    assert after.diagnostics.ok and after.info["update"] == "refitted"


def test_a_formula_keeps_its_encodings_and_priors(tmp_path):
    formula, family = "count ~ scale(a) + kind", "poisson"
    first = tb.fit_laplace(tb.regression(formula, TABLE[:200], family=family), **QUICK)
    fit = first.update(TABLE[200:])
    own = TABLE.assign(z=(TABLE["a"] - TABLE["a"][:200].mean()) / TABLE["a"][:200].std())
    wanted = tb.fit_laplace(tb.regression("count ~ z + kind", own, family=family), **QUICK)
    np.testing.assert_allclose(
        fit.summary()[["mean", "sd"]], wanted.summary()[["mean", "sd"]], 0.01, 1e-3
    )
    fit.save(tmp_path / "fit")
    loaded = tb.load(tmp_path / "fit", tb.regression(formula, TABLE, family=family))
    np.testing.assert_allclose(loaded.predict(TABLE).mean(), wanted.predict(own).mean(), 0.005)
    assert fit.average(by="g").summary().shape[0] == 10
    with pytest.raises(tb.ModelError, match="unseen category.*again with all rows"):
        first.update(TABLE[200:].assign(kind="w"))
    with pytest.raises(tb.ModelError, match="Leave y out"):
        first.update(TABLE[200:], TABLE["count"][200:])


@pytest.mark.slow
def test_new_groups_get_effects_and_ids_match_as_text(tmp_path):
    model, new = tb.regression("y ~ a + (1 | g)", TABLE[:390]), TABLE[390:].astype({"g": str})
    posterior = tb.sample(model, seed=0).update(new.replace({"g": {"9": "z"}}), seed=0)
    renamed = TABLE.assign(g=TABLE["g"].astype(object).replace(9, "z"))
    wanted = tb.sample(tb.regression("y ~ a + (1 | g)", renamed.astype({"g": str})), seed=1)
    assert posterior.diagnostics.ok and posterior.info["update"] == "refitted"
    assert_alike(posterior, wanted, 0.15)


@pytest.mark.slow
def test_a_network_is_updated(tmp_path):
    def model(count):
        network = keras.Sequential(
            [keras.Input((2,)), keras.layers.Dense(1, use_bias=False, name="b")]
        )
        return tb.neural_network(
            network, X[:count], Y[:count], prior_scale=PRIOR, noise_scale=NOISE
        )

    posterior = tb.sample(model(50), seed=0).update(X[50:200], Y[50:200], seed=0)
    mean, sd = exact(200)
    assert_matches(posterior, mean[:, None], sd[:, None], name="b.kernel")
    posterior.save(tmp_path / "draws")
    loaded = tb.load(tmp_path / "draws", model(200))
    np.testing.assert_allclose(loaded.predict(X[:5]).mean(), X[:5] @ mean, atol=0.02)


def test_rows_that_cannot_be_added_are_refused():
    fit = tb.fit_laplace(written(50, censored=np.arange(50) == 0), **QUICK)
    dataset = tf.data.Dataset.from_tensor_slices((X, Y))
    for result, rows, given, message in [
        (fit, (X[:5], Y[:5]), {}, "Pass censored"),
        (fit, (X[:5],), {"censored": np.zeros(5)}, "y is missing"),
        (fit, (X[:5, :1], Y[:5]), {"censored": np.zeros(5)}, "shape"),
        (fit, (dataset,), {}, "concatenate"),
        (fit.sample(10, seed=0), (X[:5], Y[:5]), {}, "Update the fit"),
        (tb.fit_laplace(tfd.Normal(0.0, 1.0), **QUICK), (X, Y), {}, "needs a likelihood"),
    ]:
        with pytest.raises(tb.ModelError, match=message):
            result.update(*rows, **given)


def test_rows_that_were_overwritten_are_not_taken_for_the_old_ones():
    y = Y[:50].astype(np.float32)
    fit = tb.fit_laplace(tb.linear_regression(X[:50], y, noise_scale=NOISE), **QUICK)
    y[:] = Y[50:100]
    with pytest.raises(tb.ModelError, match="changed in place"):
        fit.update(X[50:100], y)


def test_a_fit_and_its_distribution_are_priors():
    fit = tb.fit_laplace(written(100), **QUICK)
    for prior in (fit, fit.distribution):
        later = tb.fit_laplace(tb.Model(prior, line, X[100:], Y[100:]), **QUICK)
        assert_matches(later, *exact(ROWS), 1e-3)
    with pytest.warns(tb.InferenceWarning, match="far out in the tail"):
        tb.fit_laplace(tb.Model(fit, line, X[100:], -Y[100:]), **QUICK)


def spread(params, x):
    return tfd.Normal(params["loc"], params["scale"])


@pytest.mark.slow
def test_a_skewed_posterior_is_a_prior_and_a_start():
    prior = {"loc": tfd.Normal(np.float64(0), 5), "scale": tfd.LogNormal(np.float64(0), 1)}
    before, whole = (tb.Model(prior, spread, None, Y[:count]) for count in (8, 30))
    posterior, wanted = (tb.importance_sample(each, **QUICK) for each in (before, whole))
    later = tb.sample(tb.Model(posterior, spread, None, Y[8:30]), seed=0)
    started = tb.smc_sample(whole, posterior, num_draws=4000, **QUICK)
    for found in (later, started):
        assert found.diagnostics.ok
        assert_alike(found, wanted, 0.12)
    assert started.log_evidence.value == pytest.approx(wanted.log_evidence.value, abs=0.1)
    assert posterior.distribution and pickle.loads(pickle.dumps(posterior)).distribution
    assert pickle.loads(pickle.dumps(later)).predict(None).mean().shape == (22,)


@pytest.mark.slow
def test_a_regression_is_the_prior_of_a_model():
    def likelihood(params, x):
        return tfd.Normal(
            params["intercept"] + params["coefficients"][0] * x, params["noise_scale"]
        )

    table = TABLE.assign(y=Y)
    fit = tb.fit_laplace(tb.regression("y ~ a", table[:300]), **QUICK)
    later = tb.fit_laplace(tb.Model(fit.distribution, likelihood, X[300:, 0], Y[300:]), **QUICK)
    assert later.diagnostics.ok
    assert_alike(later, tb.fit_laplace(tb.regression("y ~ a", table), **QUICK), 0.15)


@pytest.mark.slow
def test_draws_that_no_mixture_fits_fail_the_later_verdict():
    def ring(point):
        return -50 * tf.square(tf.norm(point["b"]) - 3)

    posterior = tb.sample(tb.Target(ring, {"b": np.array([3.0, 0])}), seed=0)
    with pytest.warns(tb.InferenceWarning, match="No mixture of normals"):
        assert posterior.distribution.sample(3, seed=(0, 0))["b"].shape == (3, 2)
    with pytest.warns(tb.InferenceWarning, match="the prior: No mixture of normals"):
        tb.importance_sample(tb.Model(posterior, line, X[:1], Y[:1]), **QUICK)


def test_a_prior_keeps_the_codes_of_its_categories():
    def by_kind(params, x):
        return tfd.Normal(tf.gather(params["m"], x["kind"]), np.float64(1))

    def fitted(prior, rows):
        return tb.fit_laplace(tb.Model(prior, by_kind, rows[["kind"]], rows["a"]), **QUICK)

    first, later = TABLE[:40], TABLE[40:100].query("kind == 'v'")
    found = fitted(fitted({"m": tfd.Normal(np.zeros(2), 1)}, first), later)
    by_level = pd.concat([first, later]).groupby("kind")["a"]
    np.testing.assert_allclose(found.mean()["m"], by_level.sum() / (by_level.size() + 1), atol=1e-3)
    assert list(found.summary().index) == ["m[u]", "m[v]"]
