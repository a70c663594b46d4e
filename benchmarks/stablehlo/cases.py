"""The public calls whose blocks are exported."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
import tensorflow as tf
import tensorflow_probability as tfp

import tfbayes as tb
from benchmarks import problems
from benchmarks.jobs.scaling import logistic_model
from benchmarks.posteriors import two_normals

tfd = tfp.distributions
CHAINS = (8, 64, 256, 1024)


class Case(NamedTuple):
    """`call` is tuned once. Its block is exported for each number of chains, or else as it is."""

    call: Callable
    chains: tuple = ()
    exact: tuple | None = None
    with_tf32: bool = False


def _logistic(rows, parameters):
    return logistic_model(parameters, *problems.logistic_data(rows, parameters))


def _sweep(model, **options):
    return Case(partial(tb.sample, model, num_chains=8, num_draws=400), CHAINS, **options)


def _groups(rows=5000, groups=100):
    rng = np.random.default_rng(0)
    x, group = rng.standard_normal(rows), rng.integers(groups, size=rows)
    base, slope = rng.normal([[0.5], [0.3]], [[0.5], [0.2]], (2, groups))[:, group]
    frame = pd.DataFrame({"y": rng.poisson(np.exp(base + slope * x)), "x": x, "g": group})
    return _sweep(tb.regression("y ~ x + (1 + x | g)", frame, family="poisson"))


def _linear(rows=10_000, parameters=16):
    """float32 weights that are up to thousands of sds from zero, with an exact posterior."""
    rng = np.random.default_rng(0)
    x = rng.standard_normal((rows, parameters), np.float32)
    y = np.float32(x @ np.geomspace(0.1, 70, parameters) + rng.standard_normal(rows))
    model = tb.Model(
        {"weights": tfd.Sample(tfd.Normal(0.0, 100.0), parameters)},
        lambda p, x: tfd.Normal(tf.linalg.matvec(x, p["weights"]), 1.0),
        x,
        y,
    )
    covariance = np.linalg.inv(np.float64(x).T @ x + np.eye(parameters) / 100**2)
    exact = covariance @ x.T @ y, np.sqrt(np.diag(covariance))
    return _sweep(model, exact=exact, with_tf32=True)._replace(chains=(64,))


def _metropolis():
    call = partial(tb.metropolis_hastings, tb.Target(two_normals, 0.0), num_chains=64)
    return Case(call, (8, 1024, 16384), ([problems.MEAN], [problems.VARIANCE**0.5]))


CASES = {
    "logistic-100x5": lambda: _sweep(_logistic(100, 5)),
    "logistic-10000x100": lambda: _sweep(_logistic(10_000, 100), with_tf32=True),
    "logistic-100000x20": lambda: _sweep(_logistic(100_000, 20)),
    "groups": _groups,
    "linear": _linear,
    "metropolis": _metropolis,
    "vi-100x5": lambda: Case(partial(tb.fit_vi, _logistic(100, 5), "mean_field")),
    # Its verdict rightly fails, as mean field misses the correlations. Only its steps matter here.
    "vi-10000x100": lambda: Case(partial(tb.fit_vi, _logistic(10_000, 100), "mean_field")),
}
