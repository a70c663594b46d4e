"""The numbers behind a `Predictive`."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np
import scipy.special
import tensorflow as tf
import tensorflow_probability as tfp

from tfbayes.annotations import Distribution, Nest
from tfbayes.diagnostics import statistics
from tfbayes.errors import ModelError
from tfbayes.likelihoods.families.family import Outcome
from tfbayes.likelihoods.likelihood import observed_log_prob
from tfbayes.likelihoods.support import check_support, is_probability, outcome_of, unwrapped
from tfbayes.likelihoods.tails import log_tail, truncated_moments
from tfbayes.ops.circle import wrap
from tfbayes.prediction.means import MeansSweep, moments_of
from tfbayes.prediction.reductions import (
    joined_sums,
    moment_sums,
    normal_mixture_quantiles,
    stacked,
    weighted_sum,
)
from tfbayes.runtime import seeds

tfd = tfp.distributions

_INTERVAL_DRAWS = 4000
_SIMULATIONS = 20_000


class Moments(NamedTuple):
    """Predictive moments by row. Classes have probabilities as `mean`, and a `noise_entropy`."""

    mean: np.ndarray
    epistemic: np.ndarray
    aleatoric: np.ndarray
    noise_entropy: np.ndarray | None


def joined_moments(parts: list[Nest]) -> Moments:
    fields = zip(*parts, strict=True)
    return Moments(*(None if f[0] is None else np.concatenate(f) for f in fields))  # type: ignore[arg-type]


class Forecast(Protocol):
    """The distribution of `y` at some rows."""

    num_rows: int

    @property
    def outcome(self) -> Outcome: ...

    def moments(self) -> Moments: ...

    def quantiles(self, levels: np.ndarray) -> np.ndarray:
        """Quantiles of `y`, of shape [level, row, ...]."""

    def mean_quantiles(self, levels: np.ndarray) -> np.ndarray:
        """Quantiles of the mean of `y`, of shape [level, row, ...]."""

    def read_y(self, y: Any) -> np.ndarray:
        """The user's `y` as checked numbers, with NaN for any value that does not count."""

    def log_prob(self, y: Any) -> np.ndarray: ...

    def sample(self, count: int, rng: np.random.Generator, part: int = 0) -> np.ndarray:
        """Draw `y`. Equal generators give the same parameters, and each `part` its own noise."""

    def marginal_draws(self, count: int) -> np.ndarray:
        """Fixed draws of `y` that are right for each row by itself."""

    def mean_draws(
        self, count: int | None, rng: np.random.Generator, of_exp: bool = False
    ) -> np.ndarray:
        """Draws of the mean of `y`, or of exp(y). Equal generators give the same parameters."""

    def log_tail(self, y: np.ndarray, side: str) -> np.ndarray:
        """The log probability strictly "above" or "below" `y`: one number, or one a value."""


class DrawsForecast(MeansSweep):
    """The mixture of a model's likelihood over weighted draws of its parameters."""

    @property
    def outcome(self) -> Outcome:
        return outcome_of(self._example[0])

    def moments(self) -> Moments:
        if isinstance(self._example[0], tfd.VonMises):
            return self._circular_moments()
        outcome = self.outcome

        def describe(distribution: Distribution, *_: Nest) -> tuple:
            if outcome == "categorical":
                mean = _class_probabilities(distribution)
                return mean, mean * (1 - mean), distribution.entropy()
            entropy = (distribution.entropy(),) if outcome == "bernoulli" else ()
            return *_mean_and_variance(distribution), *entropy

        parts = self._sweep("moments", describe, moment_sums, joined_sums)
        shape = (self.num_rows, *self._likelihood.row_shape)
        by_class = (*shape, -1) if outcome == "categorical" else shape
        mean, epistemic, aleatoric = (part.reshape(by_class) for part in parts[:3])
        return Moments(mean, epistemic, aleatoric, parts[3].reshape(shape) if parts[3:] else None)

    def read_y(self, y: Any) -> np.ndarray:
        y = self._likelihood.read_y(y).numpy()
        if y.shape != (self.num_rows, *self._likelihood.row_shape):
            raise ModelError(
                f"y has shape {y.shape}, but the prediction has {self.num_rows:,} rows of shape "
                f"{self._likelihood.row_shape}. Give one observation for each row."
            )
        y = self._likelihood.with_gaps(self._x, y)
        check_support(self._example[0], y)
        return y

    def log_prob(self, y: Any) -> np.ndarray:
        return self.log_prob_of(self.read_y(y))

    def log_prob_of(self, y: np.ndarray) -> np.ndarray:
        def reduce(values: tuple, weights: tf.Tensor) -> tuple:
            log_weights = tf.cast(tf.math.log(weights), values[0].dtype)
            return (tf.reduce_logsumexp(values[0] + log_weights[:, None], 0),)

        def combine(chunks: Iterator[tuple]) -> list[np.ndarray]:
            return [np.logaddexp.reduce([part[0] for part, _ in chunks], dtype=np.float64)]

        return self._sweep("log_prob", self._log_likelihood(), reduce, combine, y={"y": y})[0]

    def is_probability(self, y: np.ndarray) -> np.ndarray:
        """For each value of an encoded `y`, whether it has a probability, and not a density."""
        return is_probability(self._example[0], y)

    def pointwise_log_likelihood(self, observed: dict[str, np.ndarray]) -> np.ndarray:
        """The log likelihood of each row under each draw, [draw, row], without row weights."""
        name = " ".join(["pointwise", *observed])
        return self._sweep(name, self._log_likelihood(), None, stacked, y=observed)[0].T

    def sample(self, count: int, rng: np.random.Generator, part: int = 0) -> np.ndarray:
        return self._draw_y(self._shuffled(count, rng), noise_generator(rng, part))

    def marginal_draws(self, count: int) -> np.ndarray:
        return self.sample(count, seeds.generator(0))

    def mean_draws(
        self, count: int | None, rng: np.random.Generator, of_exp: bool = False
    ) -> np.ndarray:
        is_whole = count is None and not np.ptp(self._weights)
        chosen = None if is_whole else self._shuffled(count or len(self._weights), rng)
        return self.means_at(chosen, of_exp)

    def log_tail(self, y: np.ndarray, side: str) -> np.ndarray:
        y = for_each_value(y, (self.num_rows, *self._likelihood.row_shape))

        def describe(distribution: Distribution, y: tf.Tensor, _: Nest) -> tuple:
            if distribution.event_shape.rank:
                raise NotImplementedError
            own = log_tail(unwrapped(distribution), tf.reshape(y, distribution.batch_shape), side)
            return (tf.reshape(own, [y.shape[0], -1]),)

        def reduce(values: tuple, weights: tf.Tensor) -> tuple:
            return (tf.reduce_logsumexp(values[0] + tf.math.log(weights)[:, None, None], 0),)

        def combine(chunks: Iterator[tuple]) -> list[np.ndarray]:
            return [np.logaddexp.reduce([part[0] for part, _ in chunks])]

        try:
            return self._sweep(f"tail {side}", describe, reduce, combine, y=y)[0].reshape(y.shape)
        except NotImplementedError:  # The distribution has no CDF, so count its draws.
            size, sign = max(2**24 // y.size, 1), 1 if side == "above" else -1
            starts, rng = range(0, _SIMULATIONS, size), seeds.generator(0)
            draws = (self.sample(min(size, _SIMULATIONS - start), rng) for start in starts)
            with np.errstate(divide="ignore"):
                return np.log(sum((sign * (k - y) > 0).sum(0) for k in draws) / _SIMULATIONS)

    def mean_quantiles(self, levels: np.ndarray) -> np.ndarray:
        is_categorical = self.outcome == "categorical"

        def describe(distribution: Distribution, *_: Nest) -> tuple:
            if is_categorical:
                return (_class_probabilities(distribution),)
            return _mean_and_variance(distribution)[:1]

        def combine(chunks: Iterator[tuple]) -> list[np.ndarray]:
            return [np.moveaxis(np.quantile(stacked(chunks)[0], levels, -1), 0, -1)]

        chosen = statistics.resample(self._weights, min(len(self._weights), _INTERVAL_DRAWS))
        values = np.moveaxis(self._sweep("means", describe, None, combine, chosen)[0], -1, 0)
        shape = (len(levels), self.num_rows, *self._likelihood.row_shape)
        return values.reshape(*shape, -1) if is_categorical else values.reshape(shape)

    def quantiles(self, levels: np.ndarray) -> np.ndarray:
        if not (
            type(self._example[0]) is tfd.Normal
            or isinstance(self._example[0], tfd.MultivariateNormalTriL)
        ):

            def summarise(values: np.ndarray) -> np.ndarray:
                if isinstance(self._example[0], tfd.VonMises):  # An arc around the mean direction.
                    centre = np.angle(np.exp(1j * values).mean(-1, keepdims=True))
                    values = wrap(values, centre - np.pi)
                return np.moveaxis(np.quantile(values, levels, -1, method="inverted_cdf"), 0, -1)

            chosen = self._shuffled(_SIMULATIONS, rng := seeds.generator(0))
            return self._draw_y(chosen, noise_generator(rng, 0), summarise)

        def combine(chunks: Iterator[tuple]) -> list[np.ndarray]:
            mean, variance = stacked(chunks)
            return [normal_mixture_quantiles(mean, np.sqrt(variance), weights, levels)]

        chosen, weights = np.arange(len(self._weights)), self._weights
        if len(chosen) > _INTERVAL_DRAWS:
            chosen = statistics.resample(weights, _INTERVAL_DRAWS)
            weights = np.full(len(chosen), 1 / len(chosen))
        values = self._sweep("normal", _mean_and_variance, None, combine, chosen)[0]
        return np.moveaxis(values.reshape(self.num_rows, *self._likelihood.row_shape, -1), -1, 0)

    def _log_likelihood(self) -> Callable[..., tuple]:
        has_gaps = self._likelihood.has_gaps  # Programs outlive this object, and must not hold it.
        return lambda distribution, rows, _: (observed_log_prob(distribution, rows, has_gaps),)

    def _circular_moments(self) -> Moments:
        """The mean direction, and circular variances: 1 minus the length of a mean unit vector."""

        def describe(distribution: Distribution, *_: Nest) -> tuple:
            direction, length = distribution.mean(), 1 - distribution.variance()
            return length * tf.cos(direction), length * tf.sin(direction), length

        def reduce(values: tuple, weights: tf.Tensor) -> tuple:
            return tuple(weighted_sum(weights, value) for value in values)

        def combine(chunks: Iterator[tuple]) -> list[np.ndarray]:
            return list(np.sum([sums for sums, _ in chunks], axis=0))

        parts = self._sweep("circular", describe, reduce, combine)
        cosine, sine, length = (each.reshape(-1, *self._likelihood.row_shape) for each in parts)
        epistemic = np.maximum(length - np.hypot(cosine, sine), 0)
        return Moments(np.arctan2(sine, cosine), epistemic, 1 - length, None)

    def replicates(self, part: int) -> np.ndarray:
        """One draw of `y` for each draw of the parameters, in their order."""
        return self._draw_y(None, noise_generator(seeds.generator(0), part))

    def _shuffled(self, count: int, rng: np.random.Generator) -> np.ndarray:
        return rng.permutation(statistics.resample(self._weights, count, rng.random()))

    def _draw_y(
        self, chosen: np.ndarray | None, rng: np.random.Generator, summarise: Callable = np.asarray
    ) -> np.ndarray:
        """Draw `y` once at each chosen draw. `summarise` gets those draws as the last axis."""
        shape = (-1, *self._likelihood.row_shape)

        def draw(distribution: Distribution, y: Nest, seed: tf.Tensor) -> tuple:
            return (tf.reshape(distribution.sample(seed=seed), shape),)

        def combine(chunks: Iterator[tuple]) -> list[np.ndarray]:
            return [summarise(*stacked(chunks))]

        return np.moveaxis(self._sweep("sample", draw, None, combine, chosen, rng=rng)[0], -1, 0)


class IntegratedForecast(DrawsForecast):
    """Its draws are spread more widely than its noise, so it takes its densities from `pointwise`.

    That maps `y` to each draw's log density, with the spread integrated out, in parts of the rows.
    """

    def __init__(self, pointwise: Callable[[np.ndarray], Iterator[Nest]], *arguments: Any) -> None:
        super().__init__(*arguments)
        self._pointwise = pointwise

    def log_prob_of(self, y: np.ndarray) -> np.ndarray:
        weights = self._weights[:, None]
        return np.concatenate([scipy.special.logsumexp(k, 0, weights) for k in self._pointwise(y)])


def for_each_value(y: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """`y` in the `shape` of a prediction. One number stands for all."""
    if y.ndim and (len(y) != shape[0] or y.size != np.prod(shape)):
        raise ModelError(f"y must be one number, or have the shape {shape}, not {y.shape}.")
    return y.reshape(shape) if y.ndim else np.full(shape, y)


def noise_generator(rng: np.random.Generator, part: int) -> np.random.Generator:
    return np.random.default_rng([int(rng.integers(2**62)), part])


def _class_probabilities(distribution: Distribution) -> tf.Tensor:
    return moments_of(distribution, False, False)[0]


def _mean_and_variance(distribution: Distribution, *_: Nest) -> tuple:
    if type(own := unwrapped(distribution)) is tfd.TruncatedNormal:
        return tuple(tf.broadcast_to(k, distribution.batch_shape) for k in truncated_moments(own))
    try:
        return distribution.mean(), distribution.variance()
    except NotImplementedError as error:
        raise ModelError(
            f"The {type(distribution).__name__} likelihood has no mean and variance in closed "
            "form. Use the prediction's sample, interval or log_prob."
        ) from error
