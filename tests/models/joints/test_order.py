"""Rows that depend on earlier ones, latent entries by row, and nodes that do not split."""

import numpy as np
import pandas as pd
import pytest
import scipy.signal
import scipy.stats
import tensorflow as tf
import tensorflow_probability as tfp

import tfbayes as tb
from tests.models.joints.test_kinds import laplace

tfd = tfp.distributions

RNG, N, LATER, ZERO = np.random.default_rng(0), 104, 16, np.float64(0)
WEEKS = pd.date_range("2022-01-03", periods=N + LATER, freq="7D")
SPEND = pd.DataFrame(RNG.exponential(1, (N + LATER, 2)), WEEKS, ["tv", "search"])
SPEND.iloc[N - 1, 0] = 6  # Much of it carries over into the weeks that are held out.


def carried(spend, decay):
    return scipy.signal.lfilter([1], [1, -decay], spend)


def mean_sales(spend):
    return 10 + carried(spend["tv"], 0.7) + 2 * carried(spend["search"], 0.2)


SALES = pd.Series(mean_sales(SPEND) + RNG.normal(0, 0.3, N + LATER), WEEKS)


def marketing_mix(x):
    @tfd.JointDistributionCoroutineAutoBatched
    def model():
        base = yield tfd.Normal(ZERO, 20, name="base")
        gain = yield tfd.HalfNormal(np.full(2, 5.0), name="gain")
        decay = yield tfd.Beta(np.ones(2), 1, name="decay")
        noise = yield tfd.HalfNormal(ZERO + 2, name="noise")
        stock = tf.scan(lambda left, spent: decay * left + spent, x[["tv", "search"]][:])
        yield tfd.Normal(base + tf.linalg.matvec(stock, gain), noise, name="sales")

    return model


@pytest.mark.slow
def test_learned_carry_over_predicts_weeks_that_were_held_out():
    posterior = tb.sample(tb.joint_model(marketing_mix, SPEND[:N], SALES[:N]), seed=0)
    decay = posterior.summary("decay")
    assert posterior.diagnostics.ok and np.all(abs(decay["mean"] - [0.7, 0.2]) < 4 * decay["sd"])
    prediction = posterior.predict(SPEND[N:])
    assert np.abs(prediction.mean() - mean_sales(SPEND)[N:]).max() < 0.3
    assert np.abs(mean_sales(SPEND[N:]) - mean_sales(SPEND)[N:]).max() > 4
    assert prediction.score(SALES[N:])["coverage"] > 0.7 and posterior.loo().diagnostics.ok


def known_decay(x):
    """Carry-over by a convolution, with a gain whose posterior is normal."""
    lags = np.subtract.outer(*[np.arange(len(x["tv"]))] * 2)
    stock = tf.linalg.matvec(np.tril(0.7 ** np.abs(lags)), x["tv"]) + x["search"]
    parts = {"gain": tfd.Normal(ZERO, 100), "y": lambda gain: tfd.Normal(gain * stock, 1)}
    return tfd.JointDistributionNamedAutoBatched(parts)


def stock_of(spend):
    return carried(spend["tv"], 0.7) + spend["search"].to_numpy()


@pytest.fixture(scope="module")
def fit():
    return laplace(tb.joint_model(known_decay, SPEND[:N], 3 * stock_of(SPEND)[:N]))


def unlabelled(rows):
    return rows.reset_index(drop=True)


def test_rows_are_placed_by_their_labels_or_values(fit):
    cut = SPEND.assign(tv=SPEND["tv"].mask(WEEKS[N - 5] <= WEEKS, 0))
    for rows, whole, places in [
        (SPEND[N:], SPEND, slice(N, None)),
        (unlabelled(SPEND[N:]), SPEND, slice(N, None)),
        (unlabelled(SPEND), SPEND, slice(None)),
        (unlabelled(SPEND[N - 4 :]), SPEND, slice(N - 4, None)),
        (SPEND[50:40:-3], SPEND, slice(50, 40, -3)),
        (cut[N - 5 :], cut, slice(N - 5, None)),
        (unlabelled(cut), cut, slice(None)),
    ]:
        found = fit.predict(rows, num_draws=16).mean()
        np.testing.assert_allclose(found, 3 * stock_of(whole)[places], 0.005)


def test_dates_that_fall_are_refused():
    with pytest.raises(tb.ModelError, match="dates do not rise"):
        tb.joint_model(known_decay, SPEND[:N][::-1], SALES[:N][::-1])


@pytest.mark.slow
def test_an_update_keeps_what_carries_over(fit):
    later = fit.update(SPEND[N:], 3 * stock_of(SPEND)[N:])
    assert later.mean()["gain"] == pytest.approx(3, abs=1e-3)
    assert later.variance()["gain"] == pytest.approx(1 / np.sum(stock_of(SPEND) ** 2), rel=0.02)


def test_a_contrast_counts_what_carries_over(fit):
    exact = 3 * carried(np.ones(N), 0.7).mean()
    assert fit.contrast("tv").mean() == pytest.approx(exact, rel=1e-3)
    with pytest.raises(tb.ModelError, match="no row has an effect by itself"):
        fit.plot("effects")


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (SPEND[N + 2 :], "skip some or are out of order"),
        (SPEND[N:][::-1], "skip some or are out of order"),
        (SPEND[N:].set_axis(WEEKS[:LATER]), "but no column of their values"),
    ],
)
def test_rows_with_no_place_are_refused(fit, rows, message):
    with pytest.raises(tb.ModelError, match=message):
        fit.predict(rows)


@pytest.mark.parametrize("factor", [0.5, 2])
def test_a_scenario_may_not_move_a_scale_that_is_taken_from_x(factor):
    def build(x):
        return known_decay({"tv": x["tv"] / tf.reduce_max(x["tv"]), "search": x["search"]})

    model = tb.joint_model(build, SPEND[:9], SALES[:9])
    with pytest.raises(tb.ModelError, match="work out means, scales"):
        model.prior_predictive(SPEND[:9].assign(tv=factor * SPEND["tv"]), num_draws=2)


@pytest.mark.slow
def test_folds_keep_the_spending_of_the_rows_that_they_hold_out(fit):
    found = tb.cross_validate(fit, folds=2, seed=0)
    np.testing.assert_allclose(found.pointwise, scipy.stats.norm.logpdf(0), atol=0.1)


STEPS = 12
TIMES, WALK = np.arange(STEPS + 3.0), RNG.normal(size=STEPS + 3).cumsum()
WALK_COVARIANCE = np.minimum.outer(TIMES, TIMES) + 1 + 0.25 * np.eye(len(TIMES))


def walk_by_steps(x):
    steps = tfd.Sample(tfd.Normal(ZERO, 1), len(x))
    parts = {"steps": steps, "y": lambda steps: tfd.Normal(tf.cumsum(steps), 0.5)}
    return tfd.JointDistributionNamedAutoBatched(parts)


@pytest.mark.slow
def test_a_random_walk_goes_on_from_its_last_value():
    fit = laplace(tb.joint_model(walk_by_steps, TIMES[:STEPS], WALK[:STEPS]))
    (known, cross), (_, own) = (np.hsplit(k, [STEPS]) for k in np.vsplit(WALK_COVARIANCE, [STEPS]))
    gains = np.linalg.solve(known, cross).T
    draws = fit.predict(TIMES[STEPS:]).sample(4000, seed=0)
    np.testing.assert_allclose(draws.mean(0), gains @ WALK[:STEPS], atol=0.15)
    np.testing.assert_allclose(np.cov(draws.T), own - gains @ cross, 0.15)


def test_a_new_row_has_an_effect_of_its_own():
    def schools(x):
        parts = {"effect": tfd.Sample(tfd.Normal(ZERO, 2), len(x))}
        parts["y"] = lambda effect: tfd.Normal(effect, x)
        return tfd.JointDistributionNamedAutoBatched(parts)

    errors, y = np.array([1.0, 1.5, 2.0]), np.array([3.0, -2.0, 4.0])
    fit = laplace(tb.joint_model(schools, errors, y))
    np.testing.assert_allclose(fit.predict(errors).mean(), y * 4 / (4 + errors**2), atol=0.1)
    others = fit.predict(errors + 0.1)
    np.testing.assert_allclose(others.mean(), 0, atol=0.15)
    np.testing.assert_allclose(others.epistemic_variance(), 4, 0.1)


def chain(count, drift):
    start = tfd.Normal(drift, 1)
    return tfd.MarkovChain(start, lambda _, last: tfd.Normal(last + drift, 1), count)


def observed_chain(x):
    parts = {"drift": tfd.Normal(ZERO, 1), "y": lambda drift: chain(len(x), drift)}
    return tfd.JointDistributionNamed(parts)


def test_a_latent_node_that_cannot_be_continued_is_refused():
    def build(x):
        parts = {"walk": chain(len(x), ZERO), "y": lambda walk: tfd.Normal(walk, 1)}
        return tfd.JointDistributionNamedAutoBatched(parts)

    with pytest.raises(tb.ModelError, match="cannot be continued.*tf.cumsum"):
        tb.joint_model(build, TIMES, WALK).prior_predictive(TIMES[:3] + 15, num_draws=2)


@pytest.mark.slow
def test_a_node_that_does_not_split_is_cross_validated_by_blocks():
    fit = laplace(tb.joint_model(observed_chain, TIMES, WALK))
    with pytest.raises(tb.ModelError, match="MarkovChain. Use cross_validate"):
        fit.loo()
    with pytest.raises(tb.ModelError, match="To predict.*MarkovChain"):
        fit.predict(TIMES)
    with pytest.raises(tb.ModelError, match="pass time="):
        tb.cross_validate(fit, folds=2)
    assert "log_likelihood" not in (exported := fit.to_arviz())
    assert exported["posterior_predictive"]["y"].shape == (1, 4000, len(WALK))
    assert fit.plot("check")

    def evidence(count):
        steps = np.diff(WALK, prepend=0)[:count]
        return scipy.stats.multivariate_normal.logpdf(steps, cov=1 + np.eye(count))

    found = tb.cross_validate(fit, folds=2, time=TIMES, seed=0)
    assert found.elpd == pytest.approx(evidence(15) - evidence(5), abs=0.05)
    by_rows = laplace(tb.joint_model(walk_by_steps, TIMES, WALK))
    with pytest.raises(tb.ModelError, match="only whole folds"):
        tb.compare({"a": found, "b": tb.cross_validate(by_rows, folds=2, time=TIMES, seed=0)})


def test_a_prior_prediction_does_not_condition_on_the_training_rows():
    def walk(x):
        covariance = np.minimum.outer(*[np.asarray(x)] * 2) + 1 + np.eye(len(x))
        parts = {"level": tfd.Normal(ZERO, 2)}
        root = np.linalg.cholesky(covariance)
        parts["y"] = lambda level: tfd.MultivariateNormalTriL(level + 0 * x, root)
        return tfd.JointDistributionNamedAutoBatched(parts)

    found = tb.joint_model(walk, TIMES, WALK + 50).prior_predictive(TIMES, seed=0)
    assert np.abs(found.mean()).max() < 0.2
    np.testing.assert_allclose(found.variance(), TIMES + 6, 0.08)
