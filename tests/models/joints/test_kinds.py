"""Every kind of TFP joint is a model, by `joint_model` or pinned."""

import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.stats
import tensorflow as tf
import tensorflow_probability as tfp

import tfbayes as tb
from tfbayes.models.target import as_problem

tfd = tfp.distributions
Root = tfd.JointDistribution.Root

RNG, N, ZERO = np.random.default_rng(0), 30, np.float64(0)
X = RNG.normal(size=N)
Y = 1.5 * X + RNG.normal(size=N)
NEW = np.array([-2.0, 0.5, 3.0])
VARIANCE = 1 / (X @ X + 1 / 4)
MEAN = VARIANCE * X @ Y


def laplace(model):
    return tb.fit_laplace(model, jit_compile=False, seed=0)


def named(x):
    return tfd.JointDistributionNamed(
        {
            "y": lambda line: tfd.Independent(tfd.Normal(line, 1), 1),
            "line": lambda slope: tfd.Independent(tfd.Deterministic(slope * x), 1),
            "slope": tfd.Normal(ZERO, 2),
        }
    )


def named_in_float32(x):
    parts = {"slope": tfd.Normal(0.0, 2), "y": lambda slope: tfd.Normal(slope * x, 1)}
    return tfd.JointDistributionNamedAutoBatched(parts)


def sequential(x):
    return tfd.JointDistributionSequential(
        [tfd.Normal(ZERO, 2), lambda slope: tfd.MultivariateNormalDiag(slope * x, name="y")]
    )


def sequential_batched(x):
    return tfd.JointDistributionSequentialAutoBatched(
        [tfd.Normal(ZERO, 2), lambda slope: tfd.Normal(slope * x, 1, name="y")]
    )


def coroutine(x):
    def model():
        slope = yield Root(tfd.Normal(ZERO, 2, name="slope"))
        noise = tfd.Sample(tfd.Normal(ZERO, 1), len(x))
        yield tfd.TransformedDistribution(noise, tfp.bijectors.Shift(slope * x), name="y")

    return tfd.JointDistributionCoroutine(model)


def coroutine_batched(x):
    @tfd.JointDistributionCoroutineAutoBatched
    def model():
        slope = yield tfd.Normal(ZERO, 2, name="slope")
        line = yield tfd.Deterministic(slope * x, name="line")
        yield tfd.Normal(line, 1, name="y")
        yield tfd.Deterministic(2 * slope, name="twice")

    return model


BUILDS = [named, named_in_float32, sequential, sequential_batched, coroutine, coroutine_batched]


@pytest.mark.parametrize("build", BUILDS)
def test_it_has_the_exact_posterior_and_prediction(build):
    fit = laplace(tb.joint_model(build, X, Y))
    mean, error = fit.mean(), 4 * np.sqrt(VARIANCE / 4000)
    assert fit.diagnostics.ok and mean["slope"] == pytest.approx(MEAN, abs=1e-3)
    np.testing.assert_allclose(mean.get("line", MEAN * X), MEAN * X, atol=1e-3)
    assert ("twice" in mean) == (build is coroutine_batched) and "y" not in mean
    prediction = fit.predict(NEW)
    np.testing.assert_allclose(prediction.mean() / NEW, MEAN, atol=error)
    np.testing.assert_allclose(prediction.epistemic_variance(), VARIANCE * NEW**2, 0.1)
    np.testing.assert_allclose(prediction.aleatoric_variance(), 1, 1e-5)


@pytest.mark.slow
def test_a_fit_with_computed_nodes_is_a_tfp_distribution():
    drawn = laplace(tb.joint_model(coroutine_batched, X, Y)).distribution.sample(500, seed=(0, 1))
    np.testing.assert_allclose(drawn["twice"], 2 * drawn["slope"])
    assert np.mean(drawn["slope"]) == pytest.approx(MEAN, abs=5 * np.sqrt(VARIANCE / 500))


def exact_loo():
    variance = 1 / (1 / VARIANCE - X**2)
    return scipy.stats.norm.logpdf(Y, X * variance * (X @ Y - X * Y), np.sqrt(1 + variance * X**2))


@pytest.mark.parametrize(
    "build", [sequential_batched, pytest.param(coroutine_batched, marks=pytest.mark.slow)]
)
def test_a_pinned_joint_is_checked_and_exported(build, tmp_path):
    pinned = build(X).experimental_pin(y=Y)
    laplace(pinned).save(tmp_path / "fit")
    fit = tb.load(tmp_path / "fit", pinned)
    np.testing.assert_allclose(fit.loo().pointwise, exact_loo(), atol=0.02)
    assert np.abs(fit.predict(None).log_prob(Y) - exact_loo()).max() > 0.05
    exported = fit.to_arviz()
    replicates = exported["posterior_predictive"]["y"].values[0]
    np.testing.assert_allclose(replicates.mean(0), MEAN * X, atol=0.1)
    assert exported["log_likelihood"]["y"].shape == (1, 4000, N)
    assert exported["log_prior"]["prior"].shape == (1, 4000)
    np.testing.assert_array_equal(exported["observed_data"]["y"], Y)
    assert fit.plot("check").axes[0].get_xlabel() == "y"
    with pytest.raises(tb.ModelError, match="joint_model"):
        fit.predict(NEW)


def by_group(x):
    @tfd.JointDistributionCoroutineAutoBatched
    def model():
        level = yield tfd.Normal(tf.zeros(3), 1, name="level")
        yield tfd.Bernoulli(tf.gather(level, x["g"]) + x["x"], name="won")

    return model


def in_pandas(x):
    return sequential_batched((x["day"] - pd.Timestamp("2020-01-01")).dt.days.to_numpy() / 10)


@pytest.mark.slow
def test_a_table_comes_as_tensors_or_as_it_is():
    table = pd.DataFrame({"x": X, "g": np.resize(["u", "v", "w"], N)})
    table["day"] = pd.date_range("2020-01-01", periods=N)
    fit = laplace(tb.joint_model(by_group, table, pd.Series(np.where(Y > 0, "yes", "no"))))
    assert list(fit.summary().index) == ["level[u]", "level[v]", "level[w]"]
    assert set(fit.predict(table[::7]).sample(20, seed=0).ravel()) == {"no", "yes"}
    fit = pickle.loads(pickle.dumps(laplace(tb.joint_model(in_pandas, table, Y))))
    later = table[:1].assign(day=pd.Timestamp("2020-04-10"))
    assert fit.predict(later).mean() == pytest.approx(10 * fit.mean()["slope"], abs=0.1)


def test_a_support_that_depends_on_another_node_has_its_jacobian():
    def build(_):
        parts = {"a": tfd.Uniform(ZERO + 1, 3), "b": lambda a: tfd.Uniform(ZERO, a)}
        return tfd.JointDistributionNamed(parts | {"y": lambda b: tfd.Normal(0 * b, 1)})

    points = RNG.normal(size=(5, 2))
    problem = as_problem(tb.joint_model(build, None, Y))
    exact = scipy.stats.logistic.logpdf(points).sum(1) + scipy.stats.norm.logpdf(Y).sum()
    np.testing.assert_allclose(problem.density().values(tf.constant(points), problem.data), exact)


@pytest.mark.parametrize(
    ("build", "options", "message"),
    [
        (sequential(X), {}, "must be a function"),
        (lambda x: tfd.Normal(x, 1), {}, "must return a TFP joint"),
        (lambda x: sequential(x[:5]), {}, r"has the shape \(5,\), where \(30,\)"),
        (lambda x: sequential_batched(x[:, None] + x), {}, r"has the shape \(30, 30\)"),
        (lambda x: 1 / 0, {}, "build failed with ZeroDivisionError"),
        (named, {"observed": "line"}, "one of the joint's random nodes"),
        (sequential, {"x": X[1:]}, "29 rows and y has 30"),
    ],
)
def test_bad_input_is_refused(build, options, message):
    with pytest.raises(tb.ModelError, match=message):
        tb.joint_model(build, **{"x": X, "y": Y} | options)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda x: sequential(x - tf.reduce_mean(x)), "New rows change the distribution of 'y'"),
        (lambda x: sequential(x * np.ones(N)), "must take every size"),
        (lambda x: sequential(X), "Take all sizes from x"),
    ],
)
def test_a_joint_that_new_rows_would_change_does_not_predict(build, message):
    with pytest.raises(tb.ModelError, match=message):
        tb.joint_model(build, X, Y).prior_predictive(NEW, num_draws=4)


@pytest.mark.parametrize(
    "likelihood",
    [
        lambda p, x: tfd.Normal(p["a"] + tf.cumsum(x), 1),
        lambda p, x: tfd.MultivariateNormalTriL(p["a"] * x, np.eye(N)),
    ],
)
def test_a_model_of_dependent_rows_is_sent_here(likelihood):
    with pytest.raises(tb.ModelError, match="joint_model"):
        tb.Model({"a": tfd.Normal(ZERO, 1)}, likelihood, X, Y)
