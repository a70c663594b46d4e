"""Start many chains from exact draws and take a few steps: the draws must still be exact."""

import numpy as np
import pytest
import scipy.stats
import tensorflow as tf
import tensorflow_probability as tfp

from tfbayes import ops
from tfbayes.models.densities.density import with_gradient
from tfbayes.ops import random
from tfbayes.ops.mcmc import chees, delayed, metropolis, nuts, persistent
from tfbayes.ops.mcmc.hamiltonian import PhasePoint, Point
from tfbayes.ops.mcmc.metric import DenseMetric, LowRankMetric, PairedMetric
from tfbayes.ops.mcmc.reparameterisation import Curve, Reparameterisation, Shear

tfd = tfp.distributions
CHAINS, STEPS, FALSE_FAILURE_RATE = 100_000, 3, 1e-6
SHAPES = np.array([3.0, 1.5])
# Dvoretzky-Kiefer-Wolfowitz, for two coordinates.
BOUND = np.sqrt(np.log(4 / FALSE_FAILURE_RATE) / (2 * CHAINS))

FACTOR = np.array([[0.7, 0.0], [0.4, 0.9]])
DENSE = DenseMetric(tf.constant(FACTOR), tf.constant(np.linalg.inv(FACTOR)))
LOW_RANK = LowRankMetric(*(tf.constant(v, tf.float64) for v in ([0.6, 1], [[0.6], [0.8]], [1.5])))
PAIRED = PairedMetric(*LOW_RANK, tf.constant([1, 0]), np.array([0.9, 0.7]), np.full(2, 0.2))
# The first coordinate drives the second.
CURVE = Curve(
    *(
        tf.constant(v, tf.float64)
        for v in ([[1], [0]], [1], [[0]], [2], [0, 0.3], [[0, 0.2]], [[0, 0.3], [0, -0.5]])
    )
)


def log_prob(x):
    """The logs of two Gamma variables: skewed, so that an error cannot cancel."""
    return tf.reduce_sum(SHAPES * x - tf.exp(x), -1)


def metropolis_move(**options):
    kernel = ops.MetropolisHastings(log_prob, **options)
    return lambda x, seed: kernel.one_step(x, kernel.bootstrap_results(x), seed)[0]


def gradient_move(step, metric, step_size=0.9, curve=None, skips_values=False):
    plain = with_gradient(log_prob)
    density = curve.straightened(plain) if curve else plain
    options = {"gradient_only": density} if skips_values else {}

    def move(x, seed):
        first, second = random.split(seed)
        choice = second if step is nuts.step else random.log_uniform([CHAINS], second, x.dtype)
        size, momentum = (
            tf.fill([CHAINS], np.float64(step_size)),
            random.normal(x.shape, first, x.dtype),
        )
        point = curve.straighten(Point(x, *plain(x))) if curve else Point(x, *plain(x))
        point = step(density, metric, point, size, tf.constant(4), momentum, choice, **options)[0]
        return (curve.bend(point) if curve else point).position

    return move


MOVES = {
    "walk": lambda: metropolis_move(step_size=0.8),
    "independence": lambda: metropolis_move(proposal=tfd.Normal(np.zeros(2), 1.5)),
    "drifting": lambda: metropolis_move(proposal=lambda x: tfd.Normal(x + 0.4, 0.7)),
    "chees": lambda: gradient_move(chees.step, DENSE),
    "chees_low_rank": lambda: gradient_move(chees.step, LOW_RANK),
    "chees_paired": lambda: gradient_move(chees.step, PAIRED),
    "chees_without_values": lambda: gradient_move(chees.step, DENSE, skips_values=True),
    "chees_curved": lambda: gradient_move(chees.step, DENSE, curve=CURVE),
    # So long a step that about half of the trajectories are taken again.
    "delayed": lambda: gradient_move(delayed.step, DENSE, 1.3),
    "nuts": lambda: gradient_move(nuts.step, DENSE),
}


def cdf_error_and_share_moved(name):
    start = np.log(np.random.default_rng(0).gamma(SHAPES, size=(CHAINS, 2)))
    move, x = tf.function(MOVES[name](), autograph=False), tf.constant(start)
    for index in range(STEPS):
        x = move(x, tf.constant([1, index]))
    levels = scipy.stats.gamma.cdf(np.exp(x), SHAPES)
    return scipy.stats.kstest(levels, "uniform").statistic.max(), np.mean(x.numpy() != start)


@pytest.mark.parametrize("name", MOVES)
def test_kernel_leaves_the_target_invariant(name):
    error, moved = cdf_error_and_share_moved(name)
    assert error < BOUND
    assert moved > 0.5


@pytest.mark.parametrize("name", ["independence", "drifting"])
@pytest.mark.parametrize("sign", [0, -1], ids=["dropped", "swapped"])
def test_a_wrong_hastings_ratio_is_caught(name, sign, monkeypatch):
    monkeypatch.setattr(metropolis, "hastings_correction", lambda f, b: sign * (b - f))
    assert cdf_error_and_share_moved(name)[0] > BOUND


def test_a_walk_that_accepts_too_much_is_caught(monkeypatch):
    honest = random.log_uniform
    monkeypatch.setattr(random, "log_uniform", lambda *args: 2 * honest(*args))
    assert cdf_error_and_share_moved("walk")[0] > BOUND


@pytest.mark.parametrize("name", ["chees", "chees_without_values", "nuts"])
def test_an_energy_without_momentum_is_caught(name, monkeypatch):
    monkeypatch.setattr(PhasePoint, "energy", property(lambda phase: -phase.point.log_prob))
    assert cdf_error_and_share_moved(name)[0] > BOUND


def test_a_delayed_move_that_does_not_check_the_way_back_is_caught(monkeypatch):
    honest = metropolis.step
    monkeypatch.setattr(metropolis, "step", lambda old, new, _, coin: honest(old, new, 0.0, coin))
    assert cdf_error_and_share_moved("delayed")[0] > BOUND


@pytest.mark.parametrize("fault", [None, "keeps its course", "keeps its level"])
def test_a_persistent_move_is_exact_only_with_all_of_its_memory(fault):
    rng, density = np.random.default_rng(0), with_gradient(log_prob)
    x = tf.constant(np.log(rng.gamma(SHAPES, size=(CHAINS, 2))))
    point, size = Point(x, *density(x)), tf.fill([CHAINS], np.float64(1.0))
    memory = persistent.Memory(rng.normal(size=x.shape), rng.uniform(-1, 1, CHAINS))
    for _ in range(10):
        noise = rng.normal(size=x.shape), tf.constant(rng.uniform(size=CHAINS))
        old = persistent.refreshed(memory, np.float64(0.05), *noise)
        point, _, memory = persistent.step(density, DENSE, point, old, size, tf.constant(1))
        if fault == "keeps its course":
            momentum = tf.where(memory.momentum == -old.momentum, old.momentum, memory.momentum)
            memory = memory._replace(momentum=momentum)
        elif fault:
            memory = memory._replace(level=old.level)
    levels = scipy.stats.gamma.cdf(np.exp(point.position), SHAPES)
    assert (scipy.stats.kstest(levels, "uniform").statistic.max() < BOUND) == (fault is None)
    assert np.mean(point.position != x) > 0.5


def test_a_curve_without_its_jacobian_is_caught(monkeypatch):
    honest = Curve._frame
    monkeypatch.setattr(Curve, "_frame", lambda *args: honest(*args)._replace(log_det=0.0))
    assert cdf_error_and_share_moved("chees_curved")[0] > BOUND


@pytest.mark.parametrize("is_soft", [0, 1])
def test_bends_have_the_density_and_gradient_that_calculus_gives(is_soft):
    rng, axes = np.random.default_rng(0), np.eye(4)
    slopes, shift = rng.normal(size=(2, 4)) * [0, 1, 1, 1], rng.normal(size=(1, 4)) * [0, 1, 1, 1]
    curve = axes[:, :1], [0.5], [[0.2]], [2], [0, 1, 2, 3], shift, slopes
    shear = axes[:, :1], [is_soft], [[0, 1, 0.5, 0]], [[0], [0.7], [-2], [0]], axes[:, 3:]
    bends = Reparameterisation(
        *(
            kind(*(tf.constant(v, tf.float64) for v in parts))
            for kind, parts in ((Curve, curve), (Shear, shear))
        )
    )
    density, w = (
        with_gradient(lambda x: tf.reduce_sum(tf.sin(x), -1)),
        tf.constant(rng.normal(size=(5, 4))),
    )
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(w)
        straight = Point(w, *bends.straightened(density)(w))
        bent = bends.bend(straight)
    log_det = np.linalg.slogdet(tape.batch_jacobian(bent.position, w))[1]
    np.testing.assert_allclose(straight.log_prob, density(bent.position)[0] + log_det)
    np.testing.assert_allclose(straight.gradient, tape.gradient(straight.log_prob, w))
    for found, expected in zip(
        (*bent[1:], *bends.straighten(bent)), (*density(bent.position), *straight), strict=True
    ):
        np.testing.assert_allclose(found, expected, atol=1e-10)


@pytest.mark.parametrize("metric", [DENSE, LOW_RANK, PAIRED])
def test_a_metric_is_one_change_of_coordinates(metric):
    identity = tf.eye(2, dtype=tf.float64)
    np.testing.assert_allclose(metric.whiten(metric.push(identity)), identity, atol=1e-12)
    np.testing.assert_allclose(metric.pull(identity), metric.push(identity).numpy().T)
    np.testing.assert_allclose(metric.accelerate(identity), metric.push(metric.pull(identity)))
