"""`time_series`: a `Model` from a structure of `tfp.sts` and a series."""

from dataclasses import replace
from typing import Any, Self

import numpy as np
import pandas as pd
import tensorflow as tf
import tensorflow_probability as tfp

from tfbayes.annotations import Bijector, Nest, Values
from tfbayes.data.alignment import is_unlabelled
from tfbayes.data.rows.nests import Batch, take
from tfbayes.data.rows.rows import Given, Rows
from tfbayes.diagnostics import remedies
from tfbayes.errors import ModelError
from tfbayes.inference.mcmc.one_block.collapsed import Collapsed
from tfbayes.likelihoods.likelihood import Likelihood
from tfbayes.likelihoods.observations import Observations
from tfbayes.models.model import Model
from tfbayes.models.parameters.layout import Layout
from tfbayes.models.parameters.schema import Schema
from tfbayes.models.problem import Parameters, Problem, describe, model_problem
from tfbayes.models.target import hold
from tfbayes.ops import random
from tfbayes.runtime.compiled.program import ProgramCache
from tfbayes.series.predictor import SeriesPredictor, distribution
from tfbayes.series.reading import as_series, labels_of, read_series
from tfbayes.series.series import STEP, Series
from tfbayes.series.state_space import StateSpace

tfb = tfp.bijectors

_PRIOR_DRAWS, _CANDIDATES_A_DRAW, _OTHER_STARTS = 200, 16, 2
# In seconds, for one point: a step of the filter, and each entry of its covariance.
_A_STEP, _AN_ENTRY = 1e-7, 7e-9


def time_series(structure: Any, y: Any) -> Model:
    """A model of `tfp.sts`, with its own priors and its parameters' own names.

    Its density is TFP's, with the states integrated out by a quicker Kalman filter. A result gives
    `forecast(num_steps)` and `components()`. `predict` takes steps, counted from 0.

    Args:
        structure: A `tfp.sts.Sum` of levels, trends, seasons, autoregressions and regressions, or
            one of those. A design matrix needs rows for the steps to forecast too.
        y: One series of evenly spaced steps. NaN is a missing value. The dates of a Series label
            the predictions.
    """
    return TimeSeries(structure, y)


class TimeSeries(Model):
    """The `Model` that `time_series` returns."""

    def __init__(self, structure: Any, y: Any) -> None:
        self._structure, space, y = structure, StateSpace(structure), read_series(y)
        space.require_steps(len(y))
        hold(self, lambda _: _problem(Series(space, _parameters(structure, space, y), y)))

    def with_data(self, y: Any) -> Self:  # type: ignore[override]
        """The same structure, with the same priors, on another series."""
        return type(self)(self._structure, y)


def _parameters(structure: Any, space: StateSpace, y: pd.Series) -> Parameters:
    priors = {each.name: each.prior for each in structure.parameters}
    if not priors:
        raise ModelError("The structure has no parameters. Put it in a tfp.sts.Sum.")
    shapes = {name: (*each.batch_shape, *each.event_shape) for name, each in priors.items()}
    bijectors = {each.name: each.bijector for each in structure.parameters}
    dtype, seed = next(iter(priors.values())).dtype, tf.constant([0, 0])

    def log_prior(values: Values, constants: Nest) -> tf.Tensor:
        """Of one point, or of a batch."""

        def term(name: str) -> tf.Tensor:
            found = priors[name].log_prob(values[name])
            return tf.reduce_sum(found, [*range(-priors[name].batch_shape.rank, 0)])

        return sum(map(term, priors))

    def sample_prior(count: int, seed: tf.Tensor, constants: Nest) -> Values:
        """A prior may reach past its bijector, as an autoregression's does, and is cut there."""
        found = {}
        for (name, prior), own in zip(priors.items(), random.split(seed, len(priors)), strict=True):
            drawn = prior.sample(_CANDIDATES_A_DRAW * count, seed=own)
            free = tf.reshape(bijectors[name].inverse(tf.identity(drawn)), [drawn.shape[0], -1])
            is_outside = ~tf.reduce_all(tf.math.is_finite(free), 1)
            order = tf.argsort(tf.cast(is_outside, tf.int32), stable=True)
            found[name] = tf.gather(drawn, order[:count])
        return found

    draws = sample_prior(_PRIOR_DRAWS, seed, ())
    # A parameter that has no constraint is put in units in which 1 is a large change.
    limits = {f"{prefix}weights": k[: len(y)] for prefix, k in space.designs().items()}
    for name, drawn in draws.items():
        if np.array_equal(bijectors[name].inverse(tf.identity(drawn)), drawn):
            unit = np.subtract(*np.quantile(drawn, [0.75, 0.25], 0))
            if name in limits:
                sizes = np.sqrt(np.square(limits[name]).mean(0))
                unit = np.minimum(unit, (y.std() or 1) / np.where(sizes > 0, sizes, 1e-300))
            bijectors[name] = tfb.Scale(tf.cast(unit, dtype))
        elif _is_softplus(bijectors[name], drawn[0]):  # A scale's tails are lighter in its log.
            bijectors[name] = tfb.Exp()
    layout = Layout(Schema(shapes, False), bijectors, dtype)
    start = np.median(layout.unconstrain(draws), 0).astype(float)
    return Parameters(layout, start, log_prior, sample_prior, is_fixed=False)


def _is_softplus(bijector: Bijector, like: tf.Tensor) -> bool:
    low, middle, high = (bijector.forward(k + 0 * like).numpy() for k in (-100.0, 50.0, 100.0))
    return bool(np.all((low >= 0) & (low < 1e-6 * high)) and np.allclose(high, 2 * middle))


def _problem(series: Series) -> Problem[Series]:
    steps, parameters = np.flatnonzero(series.y.notna()), series.parameters
    x = pd.DataFrame({STEP: steps}, labels_of(series.y.index, steps))
    given = Rows(Given(x, series.y.iloc[steps].set_axis(x.index)))

    def log_prob(values: Values, data: Nest) -> tf.Tensor:
        prior = tf.cast(parameters.log_prior(values, ()), tf.float64)  # type: ignore[misc]
        total = tf.reshape(series.log_likelihood(values, data["constants"]), prior.shape)
        return tf.cast(prior + total, parameters.layout.dtype)

    def shares(values: Values, data: Nest) -> tf.Tensor:
        total = series.log_likelihood(values, data["constants"])
        return tf.broadcast_to(total / len(steps), data["x"].shape)

    arguments = distribution, (), series.data(), series.targets, series.cache
    likelihood = Likelihood(*arguments, closed_form=shares)
    observations = Observations(series, given, given.encoded(series.encode), likelihood)
    return model_problem(
        parameters,
        SeriesPredictor(observations, series),
        log_prob=log_prob,
        is_batched=True,
        kind="time series",
        structure=series,
        description=describe("TimeSeries", parameters.layout),
        remedies=remedies.TIME_SERIES,
    )


def with_weights(series: Series, weights: np.ndarray, places: np.ndarray) -> tuple[Problem, Batch]:
    """The problem with the rows of no weight missing, and the rows at `places`, to score."""
    problem = _problem(replace(series, held_out=np.flatnonzero(series.y.notna())[weights == 0]))
    return problem, take(problem.observed.rows.sample, places)


def with_later(series: Series, y: Any) -> Problem:
    """The problem with the next values too. Any labels must be those of the next steps."""
    later, count = as_series(y), len(series.y)
    index = labels_of(series.y.index, np.arange(count + len(later)))
    if not (
        is_unlabelled(later.index) or later.index.astype(str).equals(index[count:].astype(str))
    ):
        raise ModelError(
            f"The next step is {index[count]}, but the new values are for {later.index[0]} to "
            f"{later.index[-1]}. Give every step from that one on, with NaN for a missing one."
        )
    series.space.require_steps(len(index))
    whole = pd.Series(np.r_[series.y, later], index, name=series.y.name)
    return _problem(Series(series.space, series.parameters, whole))


def collapsed(problem: Problem[Series]) -> Collapsed:
    """The filter has integrated the states out. Its wide batches gain nothing from XLA."""
    series, cache = problem.structure, problem.cache.get("plain", ProgramCache)
    cache.prefers_plain = True
    seconds = len(series.y) * (_A_STEP + _AN_ENTRY * series.space.size**2)
    plain = replace(problem, cache=cache, seeks_modes=False)
    drawn = problem.layout.unconstrain(problem.sample_prior(_OTHER_STARTS, tf.constant([0, 1])))
    return Collapsed(plain, np.r_[[problem.start], drawn], seconds, least_batch=64)
