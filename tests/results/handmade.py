"""Results with known contents, made without running a method."""

import numpy as np
import pandas as pd

import tfbayes as tb
from tfbayes.diagnostics.verdict import Diagnostics, Doubt
from tfbayes.models.probe import log_prob_at
from tfbayes.models.target import as_problem
from tfbayes.ops.vi.families import Flow
from tfbayes.results.report import Report
from tfbayes.results.surrogates import FlowSurrogate, Gaussian, GaussianMixture


def report(target, problems=(), **fields):
    points = np.stack([as_problem(target).start, as_problem(target).start + 0.1])
    probe = {"points": points, "log_prob": log_prob_at(as_problem(target), points)}
    diagnostics = Diagnostics(tuple(Doubt("unknown", each) for each in problems))
    return Report(
        "by hand",
        as_problem(target).layout.schema,
        as_problem(target),
        probe,
        diagnostics=diagnostics,
        **fields,
    )


def posterior(target, columns, log_weights=None, dependence="independent", stats=None, **fields):
    values = as_problem(target).layout.schema.from_columns(
        columns.astype(target.dtype.as_numpy_dtype)
    )
    return tb.Posterior(report(target, **fields), values, log_weights, stats or {}, dependence)


def surrogate(family, dim):
    rng = np.random.default_rng(dim)
    loc = 0.3 * rng.normal(size=(2, dim))
    factors = 0.5 * np.eye(dim) + 0.2 * np.tril(rng.normal(size=(2, dim, dim)), -1)
    if family == "mixture":
        return GaussianMixture(np.array([0.3, 0.7]), loc, factors)
    if family == "flow":
        flow = Flow(dim)
        parameters = flow.initial(rng)
        parameters = parameters + 0.03 * rng.normal(size=parameters.shape)
        return FlowSurrogate(loc[0], factors[0], parameters, flow.num_layers, flow.width)
    return Gaussian(loc[0], factors[0] if family == "full_rank" else np.diag(factors[0]))


def approximation(target, family, **fields):
    layout = as_problem(target).layout
    return tb.Approximation(report(target, **fields), surrogate(family, layout.size), layout)


class LinReg:
    """A regression with known noise, whose posterior and predictive are normal."""

    noise = 0.5

    def __init__(self):
        rng = np.random.default_rng(0)
        x = rng.multivariate_normal([0, 0], [[1, 0.9], [0.9, 1]], 100)
        self.x = pd.DataFrame(x, columns=["age", "dose"])
        self.y = x @ [1.0, -2.0] + 0.5 + self.noise * rng.normal(size=100)
        self.model = tb.linear_regression(self.x, self.y, prior_scale=5, noise_scale=self.noise)
        design = self.design(self.x)
        self.covariance = np.linalg.inv(design.T @ design / self.noise**2 + np.eye(3) / 25)
        self.mean = self.covariance @ design.T @ self.y / self.noise**2

    @staticmethod
    def design(x):
        return np.column_stack([x, np.ones(len(x))])

    def predictive(self, x):
        """The mean, and its variance."""
        design = self.design(x)
        return design @ self.mean, np.einsum("ij,jk,ik->i", design, self.covariance, design)

    def draws(self, count):
        """Draws whose mean and covariance are exactly the posterior's."""
        noise = np.random.default_rng(1).normal(size=(count // 2, 3))
        noise = np.concatenate([noise, -noise])
        noise = noise @ np.linalg.inv(np.linalg.cholesky(noise.T @ noise / count)).T
        return self.mean + noise @ np.linalg.cholesky(self.covariance).T
