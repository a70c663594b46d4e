"""Funnels and bent ridges, with defaults: right, passed, and cheap."""

import numpy as np
import pytest
import scipy.special
import scipy.stats
import tensorflow as tf
import tensorflow_probability as tfp

import tfbayes as tb
from tests import problems
from tfbayes.inference.mcmc import drawing, gradient_policy
from tfbayes.inference.mcmc.geometry.curve_fit import CurveFitter
from tfbayes.inference.mcmc.geometry.points import straighten
from tfbayes.models.densities.density import with_gradient
from tfbayes.ops.mcmc.hamiltonian import Point

tfb, tfd = tfp.bijectors, tfp.distributions

FUNNEL = tb.Target(problems.funnel, np.zeros(10, np.float32))
SCHOOLS = np.array([28.0, 8, -3, 7, -1, 1, 18, 12]), np.array([15.0, 10, 16, 11, 9, 11, 10, 18])


def is_cheap(result):
    return result.diagnostics.ok and result.info["num_gradients"] / result.info["ess"] < 100


def test_neals_funnel():
    for seed in range(5):
        result = tb.sample(FUNNEL, seed=seed)
        neck = result.draws[..., 0]
        assert is_cheap(result) and abs(neck.std() / 3 - 1) < 0.05
        assert np.mean(neck < -5) == pytest.approx(0.048, abs=0.012)


def exact_log_tau(y, sd):
    """With theta and mu integrated out, the posterior of log tau is a matter of quadrature."""
    grid = np.linspace(-14, 6, 2000)
    precisions = 1 / (sd**2 + np.exp(2 * grid)[:, None])
    total = precisions.sum(1) + 1 / 25
    logs = (
        np.log(precisions).sum(1)
        - np.log(total)
        - precisions @ y**2
        + (precisions @ y) ** 2 / total
    )
    weights = scipy.special.softmax(logs / 2 + grid - np.log1p(np.exp(2 * grid) / 25))
    return weights @ grid, (weights @ grid**2 - (weights @ grid) ** 2) ** 0.5


def centred(y, sd, positive):
    def log_prob(p):
        groups = tfd.Normal(p["mu"], p["tau"]).log_prob(p["theta"])
        groups += tfd.Normal(p["theta"], sd).log_prob(y)
        return tf.reduce_sum(groups) - p["mu"] ** 2 / 50 - tf.math.log1p((p["tau"] / 5) ** 2)

    return tb.Target(log_prob, {"mu": 0, "tau": 1, "theta": 0 * y}, constraints={"tau": positive})


def many_groups():
    rng = np.random.default_rng(0)
    sd = rng.uniform(5, 15, 300)
    return rng.normal(4, np.hypot(1, sd)), sd


@pytest.mark.parametrize(
    "data, positive",
    [
        (SCHOOLS, tfb.Exp()),
        pytest.param(SCHOOLS, tfb.Softplus(), marks=pytest.mark.slow),
        pytest.param(many_groups(), tfb.Exp(), marks=pytest.mark.slow),
    ],
)
def test_a_centred_hierarchy_has_its_whole_tail(data, positive):
    (y, sd), target = data, centred(*data, positive)
    results = [tb.sample(target, seed=seed) for seed in range(3)]
    log_tau = np.log(np.concatenate([each.draws["tau"].ravel() for each in results]))
    mean, spread = exact_log_tau(y, sd)
    assert all(map(is_cheap, results))
    assert log_tau.mean() == pytest.approx(mean, abs=0.06)
    assert log_tau.std() == pytest.approx(spread, rel=0.05)


def fitted(log_prob, draws):
    def evaluate(points):
        return Point(
            points, *(each.numpy() for each in with_gradient(log_prob)(tf.constant(points)))
        )

    return CurveFitter().fit(evaluate(draws), evaluate, np.random.default_rng(0)), evaluate


def test_draws_from_a_funnels_mouth_straighten_its_neck_and_find_no_needless_parent():
    def log_prob(x):
        z = (x[:, 2:] - x[:, 1:2]) * tf.exp(-x[:, :1])
        return -0.5 * tf.reduce_sum(tf.concat([x[:, :2], z], 1) ** 2, 1) - 6 * x[:, 0]

    def bent(z):
        return np.concatenate([z[:, :2], z[:, 1:2] + np.exp(z[:, :1]) * z[:, 2:]], 1)

    z = np.random.default_rng(0).normal(size=(300, 8))
    (bends,), evaluate = fitted(log_prob, bent(z))
    assert bends.curve.pick.any(1).tolist() == [True] * 2 + [False] * 6
    deep = straighten(bends, evaluate(bent(z - [7, *[0] * 7]))).position[:, 2:]
    np.testing.assert_allclose(
        deep, straighten(bends, evaluate(bent(z))).position[:, 2:], atol=0.02
    )


def test_a_gaussian_gets_no_curve():
    draws = np.random.default_rng(0).normal(size=(300, 40))
    assert fitted(lambda x: -0.5 * tf.reduce_sum(x**2, 1), draws)[0] == []


def test_an_intercept_takes_up_the_mean_of_scaled_effects():
    def log_prob(x):
        level = x[:, 1] + tf.exp(x[:, 0]) * tf.reduce_mean(x[:, 2:], 1)
        return -0.5 * ((level / 0.02) ** 2 + (x[:, 0] / 0.7) ** 2 + tf.reduce_sum(x[:, 2:] ** 2, 1))

    x = np.random.default_rng(0).normal(size=(500, 6)) * [0.7, 0.02, 1, 1, 1, 1]
    level = x[:, 1].copy()
    x[:, 1] -= np.exp(x[:, 0]) * x[:, 2:].mean(1)
    found, evaluate = fitted(log_prob, x)
    np.testing.assert_allclose(straighten(found[-1], evaluate(x)).position[:, 1], level, atol=1e-6)


@pytest.mark.parametrize("counts_divergences", [True, False])
def test_a_funnel_that_the_warm_up_missed_is_straightened(counts_divergences, monkeypatch):
    """In about two runs of five too few transitions diverge, and only the E-BFMI shows it."""
    honest = CurveFitter.fit

    def only_after_sampling(self, points, *others):
        return honest(self, points, *others) if seen_sampling else []

    seen_sampling, draw = [], drawing.draw
    monkeypatch.setattr(CurveFitter, "fit", only_after_sampling)
    monkeypatch.setattr(drawing, "draw", lambda *args: seen_sampling.append(1) or draw(*args))
    if not counts_divergences:
        diverges = gradient_policy._diverges
        monkeypatch.setattr(
            gradient_policy, "_diverges", lambda k: k.extra_warm_ups and diverges(k)
        )
    result = tb.sample(centred(*SCHOOLS, tfb.Exp()), seed=0)
    assert len(seen_sampling) > 1 and result.diagnostics.ok and result.info["ess"] >= 4000
    assert np.log(result.draws["tau"]).std() == pytest.approx(exact_log_tau(*SCHOOLS)[1], rel=0.1)
