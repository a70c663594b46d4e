"""The numbers behind a `Predictive`."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp

from tfbayes.annotations import Distribution, Nest
from tfbayes.diagnostics import statistics
from tfbayes.errors import ModelError
from tfbayes.likelihoods.families.family import Outcome
from tfbayes.likelihoods.likelihood import observed_log_prob
from tfbayes.likelihoods.support import check_support, outcome_of, unwrapped
from tfbayes.ops.circle import wrap
from tfbayes.prediction import normal_mixture
from tfbayes.prediction.sweep import Sweep
from tfbayes.runtime import seeds

tfd = tfp.distributions

_INTERVAL_DRAWS = 4000
_SIMULATIONS = 20_000


class Moments(NamedTuple):
    """By row. For classes, `mean` holds the probabilities and `noise_entropy` is not None."""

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
        """Of shape [level, row, ...]."""

    def mean_quantiles(self, levels: np.ndarray) -> np.ndarray:
        """The same, for the mean of `y`."""

    def read_y(self, y: Any) -> np.ndarray:
        """The user's `y` as checked numbers, with NaN for any value that does not count."""

    def log_prob(self, y: Any) -> np.ndarray: ...

    def sample(self, count: int, rng: np.random.Generator, part: int = 0) -> np.ndarray:
        """Equal generators choose the same parameters. Each `part` of the rows has other noise."""

    def marginal_draws(self, count: int) -> np.ndarray:
        """Fixed draws of `y` that are right for each row by itself."""


class DrawsForecast(Sweep):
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

        def reduce(values: tuple, weights: tf.Tensor) -> tuple:
            # About the first draw, so that a spread that is small beside the mean survives.
            offsets = values[0] - values[0][0]
            sums = [_weighted_sum(weights, v) for v in (offsets, tf.square(offsets), *values[1:])]
            return values[0][0], *sums

        def combine(chunks: Iterator[tuple]) -> list[np.ndarray]:
            origin: Nest = None
            totals: list[np.ndarray] = []
            for (first, *sums), mass in chunks:
                origin = first.astype(np.float64) if origin is None else origin
                shift = first - origin
                sums[:2] = sums[0] + mass * shift, sums[1] + shift * (2 * sums[0] + mass * shift)
                totals = [a + b for a, b in zip(totals, sums, strict=True)] if totals else sums
            offset, square, *rest = totals
            return [origin + offset, np.maximum(square - offset**2, 0), *rest]

        parts = self._sweep("moments", describe, reduce, combine, np.arange(len(self._weights)))
        shape = (self.num_rows, *self._likelihood.row_shape)
        mean, epistemic, aleatoric = [
            part.reshape(*shape, -1) if outcome == "categorical" else part.reshape(shape)
            for part in parts[:3]
        ]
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

        everything = np.arange(len(self._weights))
        return self._sweep(
            "log_prob", self._log_likelihood(), reduce, combine, everything, {"y": y}
        )[0]

    def pointwise_log_likelihood(self, observed: dict[str, np.ndarray]) -> np.ndarray:
        """Of shape [draw, row], for what the rows say of `y`. Their weights are not applied."""
        everything = np.arange(len(self._weights))
        name = " ".join(["pointwise", *observed])
        return self._sweep(name, self._log_likelihood(), None, _stack, everything, observed)[0].T

    def sample(self, count: int, rng: np.random.Generator, part: int = 0) -> np.ndarray:
        return np.moveaxis(self._simulate(count, rng, lambda values: values, part), -1, 0)

    def marginal_draws(self, count: int) -> np.ndarray:
        return self.sample(count, seeds.generator(0))

    def mean_quantiles(self, levels: np.ndarray) -> np.ndarray:
        is_categorical = self.outcome == "categorical"

        def describe(distribution: Distribution, *_: Nest) -> tuple:
            if is_categorical:
                return (_class_probabilities(distribution),)
            return _mean_and_variance(distribution)[:1]

        def combine(chunks: Iterator[tuple]) -> list[np.ndarray]:
            return [np.moveaxis(np.quantile(_stack(chunks)[0], levels, -1), 0, -1)]

        chosen = statistics.resample(self._weights, min(len(self._weights), _INTERVAL_DRAWS))
        values = np.moveaxis(self._sweep("means", describe, None, combine, chosen)[0], -1, 0)
        shape = (len(levels), self.num_rows, *self._likelihood.row_shape)
        return values.reshape(*shape, -1) if is_categorical else values.reshape(shape)

    def quantiles(self, levels: np.ndarray) -> np.ndarray:
        if type(self._example[0]) is not tfd.Normal:

            def summarise(values: np.ndarray) -> np.ndarray:
                if isinstance(self._example[0], tfd.VonMises):  # An arc around the mean direction.
                    centre = np.angle(np.exp(1j * values).mean(-1, keepdims=True))
                    values = wrap(values, centre - np.pi)
                return np.moveaxis(np.quantile(values, levels, -1, method="inverted_cdf"), 0, -1)

            return np.moveaxis(self._simulate(_SIMULATIONS, seeds.generator(0), summarise), -1, 0)

        def combine(chunks: Iterator[tuple]) -> list[np.ndarray]:
            mean, variance = _stack(chunks)
            return [normal_mixture.quantiles(mean, np.sqrt(variance), weights, levels)]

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
            return tuple(_weighted_sum(weights, value) for value in values)

        def combine(chunks: Iterator[tuple]) -> list[np.ndarray]:
            return list(np.sum([sums for sums, _ in chunks], axis=0))

        parts = self._sweep("circular", describe, reduce, combine, np.arange(len(self._weights)))
        cosine, sine, length = (each.reshape(-1, *self._likelihood.row_shape) for each in parts)
        epistemic = np.maximum(length - np.hypot(cosine, sine), 0)
        return Moments(np.arctan2(sine, cosine), epistemic, 1 - length, None)

    def replicates(self, part: int) -> np.ndarray:
        """One draw of `y` for each draw of the parameters, in their order."""
        everything, rng = np.arange(len(self._weights)), noise_generator(seeds.generator(0), part)
        return np.moveaxis(self._draw_y(everything, rng, lambda values: values), -1, 0)

    def _simulate(
        self, count: int, rng: np.random.Generator, summarise: Callable, part: int = 0
    ) -> np.ndarray:
        chosen = rng.permutation(statistics.resample(self._weights, count, rng.random()))
        return self._draw_y(chosen, noise_generator(rng, part), summarise)

    def _draw_y(
        self, chosen: np.ndarray, rng: np.random.Generator, summarise: Callable
    ) -> np.ndarray:
        shape = (-1, *self._likelihood.row_shape)

        def draw(distribution: Distribution, y: Nest, seed: tf.Tensor) -> tuple:
            return (tf.reshape(distribution.sample(seed=seed), shape),)

        return self._sweep(
            "sample", draw, None, lambda chunks: [summarise(*_stack(chunks))], chosen, rng=rng
        )[0]


def noise_generator(rng: np.random.Generator, part: int) -> np.random.Generator:
    return np.random.default_rng([int(rng.integers(2**62)), part])


def _class_probabilities(distribution: Distribution) -> tf.Tensor:
    own = unwrapped(distribution)
    is_ordinal = isinstance(own, tfd.OrderedLogistic)
    shares = own.categorical_probs() if is_ordinal else tf.nn.softmax(own.logits_parameter())
    return tf.broadcast_to(shares, (*distribution.batch_shape, shares.shape[-1]))


def _mean_and_variance(distribution: Distribution, *_: Nest) -> tuple:
    try:
        return distribution.mean(), distribution.variance()
    except NotImplementedError as error:
        raise ModelError(
            f"The {type(distribution).__name__} likelihood has no mean and variance in closed "
            "form. Use the prediction's sample, interval or log_prob."
        ) from error


def _weighted_sum(weights: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
    """A matrix product, since XLA reduces a leading axis slowly on a CPU."""
    # Padding has no weight, and must not turn an infinite variance into NaN.
    weights = tf.maximum(tf.cast(weights, values.dtype), 1e-30)
    return tf.cast(tf.tensordot(weights, values, 1), tf.float64)


def _stack(chunks: Iterator[Nest]) -> list[np.ndarray]:
    """Each output over all draws, with the draws as the last axis."""
    return [np.moveaxis(np.concatenate(each), 0, -1) for each in zip(*chunks, strict=True)]
