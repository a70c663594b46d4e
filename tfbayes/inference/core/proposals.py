"""Proposals of every kind, as distributions over the flat, unconstrained vector."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import scipy.special
import tensorflow as tf

from tfbayes.annotations import Nest, Values
from tfbayes.errors import ModelError
from tfbayes.models.parameters.distributions import Named, as_named, is_distribution, value_key
from tfbayes.models.parameters.layout import Layout
from tfbayes.models.problem import Problem
from tfbayes.models.target import as_problem
from tfbayes.ops import random
from tfbayes.results.base import Result
from tfbayes.results.distribution import flat_fit
from tfbayes.results.surrogates import Gaussian
from tfbayes.runtime.compiled.batching import PointFunction


@dataclass(frozen=True)
class Proposal:
    """A proposal as graph code. It takes `params` last, so that refitting compiles nothing.

    Attributes:
        key: Equal for proposals that can share programs.
        sample: `(count, seed, params)` to points. One outside the constraints is not finite.
        log_prob_one: `(point, params)` to the normalised log density.
        is_bounded: Whether the proposal's support may leave out some of the target's.
        witnesses: Markov chain draws from the target, for a proposal that was fitted to them.
    """

    key: Hashable
    sample: Callable[[int, tf.Tensor, Nest], tf.Tensor]
    log_prob_one: Callable[[tf.Tensor, Nest], tf.Tensor]
    params: Nest = ()
    is_bounded: bool = False
    witnesses: np.ndarray | None = None

    @cached_property
    def log_prob(self) -> Callable[[tf.Tensor, Nest], tf.Tensor]:
        return PointFunction(self.log_prob_one)


def problem_and_proposal(target: Any, proposal: Any) -> tuple[Problem, Proposal | None]:
    """The user's target and proposal, converted. A bare callable takes the proposal's shape."""
    if proposal is None:
        return as_problem(target), None
    if isinstance(proposal, Result):
        problem = as_problem(target, lambda: _example(as_named(proposal, "proposal")))
        layout, surrogate = flat_fit(proposal)
        if same_coordinates(layout, problem.layout):
            flat = surrogate.distribution(problem.dtype)
            return problem, Proposal(
                value_key(flat),
                lambda count, seed, _: flat.sample(count, seed=seed),
                lambda point, _: flat.log_prob(point),
            )
    elif not is_distribution(proposal):
        raise ModelError(
            "proposal must be a TFP distribution, a dict of them, a result or None, not "
            f"{type(proposal).__name__}."
        )
    named = as_named(proposal, "proposal")
    problem = as_problem(target, lambda: _example(named))
    key = ("proposal", named.key())
    return problem, problem.cache.get(key, lambda: _from_named(key, named, problem.layout))


def _example(named: Named) -> Any:
    """Some draws from the proposal, each of which could start a bare callable."""
    draws = named.sample(64, tf.constant([0, 0]))
    return named.schema.pack({name: value.numpy() for name, value in draws.items()})


def same_coordinates(first: Layout, second: Layout) -> bool:
    if list(first.free.shapes.items()) != list(second.free.shapes.items()):
        return False
    point = np.sin(1.0 + np.arange(first.size))
    values = [each.constrain(tf.constant(point, each.dtype)) for each in (first, second)]
    one, other = first.schema.to_columns(values[0]), second.schema.to_columns(values[1])
    return one.shape == other.shape and np.allclose(one, other)


def match_shapes(named: Named, layout: Layout) -> dict[str, str]:
    """For each of the target's parameters, the name of the proposal's part for it."""
    wanted, given = layout.schema.shapes, named.schema.shapes
    names = {name: name for name in wanted}
    if len(wanted) == len(given) == 1:
        names = dict(zip(wanted, given, strict=True))
    if given != {names[name]: shape for name, shape in wanted.items()}:
        raise ModelError(
            f"The proposal draws the shapes {given}, but the target's parameters are {wanted}. "
            "Give it the same names and shapes; tfd.Sample repeats a distribution."
        )
    return names


def _from_named(key: Hashable, named: Named, layout: Layout) -> Proposal:
    names = match_shapes(named, layout)
    try:
        support = named.layout()
    except ModelError:  # It is discrete, or does not state its support.
        support = None
    is_bounded = support is not None and support.is_constrained()

    def sample(count: int, seed: tf.Tensor, _: Nest) -> tf.Tensor:
        draws = named.sample(count, seed)
        return layout.unconstrain({k: tf.cast(draws[v], layout.dtype) for k, v in names.items()})

    def log_prob(point: tf.Tensor, _: Nest) -> tf.Tensor:
        ours = layout.constrain(point)
        values: Values = {v: tf.cast(ours[k], named.dtypes[v]) for k, v in names.items()}
        result = tf.cast(named.log_prob(values), layout.dtype) + layout.log_det(point)
        if support is None or not is_bounded:
            return result
        # Many log densities are finite outside their support.
        outside = tf.reduce_any(tf.math.is_nan(support.unconstrain(values)))
        return tf.where(outside, tf.constant(-np.inf, layout.dtype), result)

    return Proposal(key, sample, log_prob, is_bounded=is_bounded)


def from_prior(problem: Problem) -> Proposal:
    layout, log_prior = problem.layout, problem.parameters.log_prior
    sample_prior = problem.parameters.sample_prior
    assert log_prior and sample_prior

    def sample(count: int, seed: tf.Tensor, constants: Nest) -> tf.Tensor:
        return layout.unconstrain(sample_prior(count, seed, constants))

    def log_prob(point: tf.Tensor, constants: Nest) -> tf.Tensor:
        return log_prior(layout.constrain(point), constants) + layout.log_det(point)

    return Proposal("prior", sample, log_prob, problem.data["constants"])


def student_t(shape: Gaussian, degrees: float, dtype: tf.DType) -> Proposal:
    """A multivariate t with the location and the triangular scale of `shape`."""
    dim = len(shape.loc)
    gammas = scipy.special.gammaln((degrees + dim) / 2) - scipy.special.gammaln(degrees / 2)
    log_norm = gammas - 0.5 * dim * np.log(degrees * np.pi) - np.log(np.diag(shape.scale)).sum()
    numbers = (shape.loc, shape.scale, np.linalg.inv(shape.scale), degrees, log_norm)
    params = tuple(np.asarray(part, dtype.as_numpy_dtype) for part in numbers)
    return Proposal("student_t", _sample_t, _log_prob_t, params)


def _sample_t(count: int, seed: tf.Tensor, params: Nest) -> tf.Tensor:
    loc, factor, _, degrees, _ = params
    first, second = random.split(seed)
    precision = tf.random.stateless_gamma([count, 1], second, degrees / 2, degrees / 2, loc.dtype)
    noise = random.normal([count, loc.shape[0]], first, loc.dtype) * tf.math.rsqrt(precision)
    return loc + tf.matmul(noise, factor, transpose_b=True)


def _log_prob_t(point: tf.Tensor, params: Nest) -> tf.Tensor:
    loc, _, inverse, degrees, log_norm = params
    distance = tf.reduce_sum(tf.square(tf.linalg.matvec(inverse, point - loc)))
    return log_norm - 0.5 * (degrees + loc.shape[0]) * tf.math.log1p(distance / degrees)
