"""Sums over parts of the rows, in one process. `tests/runtime` has real workers."""

import dataclasses

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_probability as tfp

import tfbayes as tb
from tests import shards
from tfbayes.inference.core import splitting
from tfbayes.inference.core.run import Run
from tfbayes.models.densities import summed
from tfbayes.models.target import as_problem
from tfbayes.runtime.replicas import Replicas

tfd = tfp.distributions


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    monkeypatch.setattr(summed, "_PART_COST_ON_CPU", 7000)


@pytest.fixture(scope="module")
def model():
    return shards.logistic(shards.X, shards.CLASS)


@pytest.mark.parametrize("method", ["auto", "nuts"])
def test_the_posterior_is_the_exact_one(model, method):
    result = tb.sample(model, method=method, split="rows", target_ess=1000, seed=0)
    shards.assert_exact_logistic(result)


def test_the_check_would_notice_a_lost_shard():
    (mean, sd), (lost_mean, lost_sd) = shards.exact_logistic(), shards.exact_logistic(slice(2300))
    assert np.max(np.abs(lost_mean - mean) / sd) > 0.3 and np.max(lost_sd / sd) > 1.15


def test_the_sum_is_the_density_for_any_number_of_workers(model):
    problem, points = as_problem(model), np.float32([[0.1, -0.4], [0.6, 0.2]])
    whole = problem.density().values_and_gradients(points, problem.data)

    def work(replicas):
        own = dataclasses.replace(problem, cache=type(problem.cache)())
        density = summed.SummedDensity(own, replicas, False, True)
        return density.evaluate("values_and_gradients", points, 2)

    for found in (work(Replicas()), *shards.on_threads(3, work)):
        for part, expected in zip(found, whole, strict=True):
            np.testing.assert_allclose(part, expected, rtol=1e-5)


def test_float32_is_enough_however_large_the_log_density():
    """Each row counts 1,000 times, so the log density is about -4e6 and rounds to a quarter."""
    y = shards.LEVEL
    model = tb.Model(
        {"mean": tfd.Normal(0.0, 1.0)},
        lambda p, x: tfd.Normal(p["mean"], 1.0),
        None,
        y,
        row_weights=np.full(len(y), 1000),
    )
    result = tb.sample(model, split="rows", target_ess=1000, seed=0).summary().iloc[0]
    precision = 1 + 1000 * len(y)
    assert abs(result["mean"] - 1000 * y.sum(dtype=float) / precision) < 4 * result["mcse_mean"]
    assert result["sd"] == pytest.approx(precision**-0.5, rel=0.1)
    with pytest.warns(tb.InferenceWarning, match="run out of precision"):
        tb.sample(model, num_warmup=50, num_draws=50, seed=0)


def test_the_rows_of_a_gaussian_model_are_pooled_across_parts():
    model = tb.linear_regression(shards.X, shards.LEVEL)
    run = Run("sample", as_problem(model), 0, False, None, gradient=True, split="rows")
    density = run.sums.for_chains(2, run.probe["points"])
    _, (_, [(_, weights)]) = density.data
    assert len(weights) < 100
    points = run.probe["points"]
    values, gradients = density.values_and_gradients(tf.constant(points), density.data)
    expected = run.density.values_and_gradients(points, run.data)
    np.testing.assert_allclose(values, expected[0], rtol=1e-10)
    np.testing.assert_allclose(gradients, expected[1], rtol=1e-8, atol=1e-8)


def closing_over_rows():
    prior = {"b": tfd.Normal(0.0, 1.0)}
    return tb.Model(
        prior, lambda p, x: tfd.Normal(p["b"] * x + shards.X, 1.0), shards.X, shards.LEVEL
    )


def counting_rows():
    def likelihood(p, x):
        return tfd.Normal(p["b"] * tf.range(x.shape[0], dtype=tf.float32) / 3000, 1.0)

    return tb.Model({"b": tfd.Normal(0.0, 1.0)}, likelihood, shards.X, shards.LEVEL)


def test_auto_takes_rows_only_where_they_are_dear_and_can_be_split(model, monkeypatch):
    def choice(target):
        replicas = Replicas()
        replicas.count = 2
        options = {"gradient": True, "replicas": replicas, "split": "auto"}
        return Run("sample", as_problem(target), 0, False, False, **options).split

    assert choice(model) == "chains"
    monkeypatch.setattr(splitting, "_COST_WORTH_SPLITTING", 10_000)
    assert choice(model) == "rows"
    assert choice(closing_over_rows()) == choice(counting_rows()) == "chains"
    assert choice(tb.linear_regression(shards.X, shards.LEVEL)) == "chains"


def test_what_has_no_separate_rows_is_refused(model):
    for make in (closing_over_rows, counting_rows):
        with pytest.raises(tb.ModelError, match="closes over an array .* or uses a row's position"):
            tb.sample(make(), split="rows")
    with pytest.raises(tb.ModelError, match="needs a likelihood by rows"):
        tb.sample(tfd.Normal(0.0, 1.0), split="rows")
    with pytest.raises(tb.ModelError, match="split"):
        tb.sample(model, split="columns")
