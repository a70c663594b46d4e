"""The numbers behind a `Predictive`, streamed over rows and draws in bounded memory."""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np
import scipy.special
import tensorflow as tf
import tensorflow_probability as tfp

from tfbayes.errors import ModelError
from tfbayes.models.data import count_rows
from tfbayes.models.likelihood import row_log_prob
from tfbayes.models.model import Model
from tfbayes.results import statistics
from tfbayes.runtime import graphs, seeds
from tfbayes.runtime.batching import PointFunction
from tfbayes.runtime.program import to_numpy

tfd = tfp.distributions

_MAX_ROWS = 2048
_CHUNK_COST = 2**24
# Below this, compiling would take longer than the work.
_WORTH_COMPILING = 2**28
_INTERVAL_DRAWS = 4000
_SIMULATIONS = 20_000


class Moments(NamedTuple):
    """By row. For classes, `mean` holds the probabilities and `noise_entropy` is not None."""

    mean: np.ndarray
    epistemic: np.ndarray
    aleatoric: np.ndarray
    noise_entropy: np.ndarray | None


class Forecast(Protocol):
    """The distribution of `y` at some rows. `kind` is "bernoulli", "categorical" or "numeric"."""

    num_rows: int

    @property
    def kind(self) -> str: ...

    def moments(self) -> Moments: ...

    def quantiles(self, levels: np.ndarray) -> np.ndarray:
        """Of shape [level, row, ...]."""

    def log_prob(self, y: Any) -> np.ndarray: ...

    def sample(self, count: int, rng: np.random.Generator) -> np.ndarray: ...


class DrawsForecast:
    """The mixture of a model's likelihood over weighted draws of its parameters."""

    def __init__(
        self, model: Model, draws: dict[str, np.ndarray], weights: np.ndarray | None, inputs: Any
    ) -> None:
        """`inputs` are tensors, as the model reads them."""
        count = len(next(iter(draws.values())))
        self._model, self._draws, self._x = model, draws, to_numpy(inputs)
        self._weights = np.full(count, 1 / count) if weights is None else weights
        self.num_rows = count_rows(inputs, "x")
        self._rows = min(self.num_rows, _MAX_ROWS)

    @cached_property
    def _example(self) -> tuple[Any, int]:
        """The type of the likelihood, and its cost for one draw and one chunk of rows."""
        seen = []

        def look(draw: Any, x: Any, constants: Any) -> tuple:
            seen.append(self._model._distribution(draw, x, constants))
            return ()

        first = {name: value[0] for name, value in self._draws.items()}
        x = tf.nest.map_structure(lambda part: part[: self._rows], self._x)
        cost = graphs.cost(graphs.trace(look, first, x, self._model._data["constants"]))
        return type(_inner(seen[0])), cost + 4 * self._rows * int(np.prod(self._model._row_shape))

    @property
    def kind(self) -> str:
        return {tfd.Bernoulli: "bernoulli", tfd.Categorical: "categorical"}.get(
            self._example[0], "numeric"
        )

    def moments(self) -> Moments:
        kind = self.kind

        def describe(distribution: Any, *_: Any) -> tuple:
            if kind == "categorical":
                mean = tf.nn.softmax(_inner(distribution).logits_parameter())
                mean = tf.broadcast_to(mean, (*distribution.batch_shape, mean.shape[-1]))
                return mean, mean * (1 - mean), distribution.entropy()
            entropy = (distribution.entropy(),) if kind == "bernoulli" else ()
            return *_mean_and_variance(distribution), *entropy

        def reduce(values: tuple, weights: tf.Tensor) -> tuple:
            # About the first draw, so that a spread that is small beside the mean survives.
            offsets = values[0] - values[0][0]
            sums = [_weighted_sum(weights, v) for v in (offsets, tf.square(offsets), *values[1:])]
            return values[0][0], *sums

        def combine(chunks: Iterator[tuple]) -> list[np.ndarray]:
            origin: Any = None
            totals: list[np.ndarray] = []
            for (first, *sums), mass in chunks:
                origin = first.astype(np.float64) if origin is None else origin
                shift = first - origin
                sums[:2] = sums[0] + mass * shift, sums[1] + shift * (2 * sums[0] + mass * shift)
                totals = [a + b for a, b in zip(totals, sums, strict=True)] if totals else sums
            offset, square, *rest = totals
            return [origin + offset, np.maximum(square - offset**2, 0), *rest]

        parts = self._sweep("moments", describe, reduce, combine, np.arange(len(self._weights)))
        shape = (self.num_rows, *self._model._row_shape)
        spread = [
            part.reshape(*shape, -1) if kind == "categorical" else part.reshape(shape)
            for part in parts[:3]
        ]
        return Moments(*spread, parts[3].reshape(shape) if parts[3:] else None)

    def log_prob(self, y: Any) -> np.ndarray:
        y = self._model._read_y(y).numpy()
        if y.shape != (self.num_rows, *self._model._row_shape):
            raise ModelError(
                f"y has shape {y.shape}, but the prediction has {self.num_rows:,} rows of shape "
                f"{self._model._row_shape}. Give one observation for each row."
            )

        def reduce(values: tuple, weights: tf.Tensor) -> tuple:
            log_weights = tf.cast(tf.math.log(weights), values[0].dtype)
            return (tf.reduce_logsumexp(values[0] + log_weights[:, None], 0),)

        def combine(chunks: Iterator[tuple]) -> list[np.ndarray]:
            return [np.logaddexp.reduce([part[0] for part, _ in chunks], dtype=np.float64)]

        everything = np.arange(len(self._weights))
        return self._sweep("log_prob", _log_likelihood, reduce, combine, everything, y)[0]

    def pointwise_log_likelihood(self, y: np.ndarray) -> np.ndarray:
        """Of shape [draw, row]."""
        everything = np.arange(len(self._weights))
        return self._sweep("pointwise", _log_likelihood, None, _stack, everything, y)[0].T

    def sample(self, count: int, rng: np.random.Generator) -> np.ndarray:
        return np.moveaxis(self._simulate(count, rng, lambda values: values), -1, 0)

    def quantiles(self, levels: np.ndarray) -> np.ndarray:
        if self._example[0] is not tfd.Normal:

            def summarise(values: np.ndarray) -> np.ndarray:
                return np.moveaxis(np.quantile(values, levels, -1, method="inverted_cdf"), 0, -1)

            return np.moveaxis(self._simulate(_SIMULATIONS, seeds.generator(0), summarise), -1, 0)

        def combine(chunks: Iterator[tuple]) -> list[np.ndarray]:
            mean, variance = _stack(chunks)
            return [_normal_mixture_quantiles(mean, np.sqrt(variance), levels)]

        chosen = statistics.resample(self._weights, min(len(self._weights), _INTERVAL_DRAWS))
        values = self._sweep("normal", _mean_and_variance, None, combine, chosen)[0]
        return np.moveaxis(values.reshape(self.num_rows, *self._model._row_shape, -1), -1, 0)

    def _simulate(self, count: int, rng: np.random.Generator, summarise: Callable) -> np.ndarray:
        def draw(distribution: Any, y: Any, seed: tf.Tensor) -> tuple:
            return (tf.reshape(distribution.sample(seed=seed), (-1, *self._model._row_shape)),)

        chosen = rng.permutation(statistics.resample(self._weights, count, rng.random()))
        return self._sweep(
            "sample", draw, None, lambda chunks: [summarise(*_stack(chunks))], chosen, rng=rng
        )[0]

    def _sweep(
        self,
        name: str,
        describe: Callable[..., tuple],
        reduce: Callable[[tuple, tf.Tensor], tuple] | None,
        combine: Callable[[Iterator[tuple]], list[np.ndarray]],
        chosen: np.ndarray,
        y: Any = (),
        rng: np.random.Generator | None = None,
    ) -> list[np.ndarray]:
        """Apply `describe` to the likelihood of each chosen draw, for each chunk of rows.

        `reduce` shrinks a chunk of draws in the graph, and `combine` joins those on the host.
        """
        model, cost, rows = self._model, self._example[1], self._rows
        if reduce is None:  # All draws of a row are then held at once.
            rows = max(1, min(rows, 2**22 // len(chosen)))
        size = min(int(np.clip(_CHUNK_COST // cost, 1, 1024)), 1 << (len(chosen) - 1).bit_length())

        def one(point: tuple, x: Any, y: Any, constants: Any) -> tuple:
            return describe(model._distribution(point[0], x, constants), y, point[1])

        def many(points: tuple, weights: tf.Tensor, *shared: Any) -> tuple:
            values = PointFunction(one)(points, *shared)
            return reduce(values, weights) if reduce else values

        large = cost * len(chosen) * self.num_rows / self._rows > _WORTH_COMPILING
        jit_compile = None if large and rng is None else False
        program = model._cache.program(("predict", name, model._row_shape), many, jit_compile)

        def chunks(shared: tuple) -> Iterator[tuple]:
            for start in range(0, len(chosen), size):
                places = start + np.arange(size)
                indices, real = chosen[np.minimum(places, len(chosen) - 1)], places < len(chosen)
                draws = {key: value[indices] for key, value in self._draws.items()}
                weights = self._weights[indices] * real
                pairs = rng.integers(2**31, size=(size, 2), dtype=np.int32) if rng else ()
                values = to_numpy(program((draws, pairs), weights, *shared))
                yield (values, weights.sum()) if reduce else [value[real] for value in values]

        outputs: list[np.ndarray] = []
        for start in range(0, self.num_rows, rows):
            # The last chunk overlaps its neighbour, so that every chunk has the same shape.
            span = slice(min(start, self.num_rows - rows), start + rows)
            x, y_part = tf.nest.map_structure(lambda p, s=span: tf.constant(p[s]), (self._x, y))
            parts = combine(chunks((x, y_part, model._data["constants"])))
            outputs = outputs or [np.empty((self.num_rows, *p.shape[1:]), p.dtype) for p in parts]
            for output, part in zip(outputs, parts, strict=True):
                output[span] = part
        return outputs


def _inner(distribution: Any) -> Any:
    broadcast = isinstance(distribution, tfd.BatchBroadcast)
    return distribution.distribution if broadcast else distribution


def _log_likelihood(distribution: Any, y: tf.Tensor, seed: Any) -> tuple:
    return (row_log_prob(distribution, y),)


def _mean_and_variance(distribution: Any, *_: Any) -> tuple:
    try:
        return distribution.mean(), distribution.variance()
    except NotImplementedError as error:
        raise ModelError(
            f"The likelihood, a {type(distribution).__name__}, has no mean and variance in closed "
            "form. Use the prediction's sample, interval or log_prob."
        ) from error


def _weighted_sum(weights: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
    weights = tf.reshape(tf.cast(weights, values.dtype), [-1] + [1] * (values.shape.rank - 1))
    return tf.cast(tf.reduce_sum(tf.math.multiply_no_nan(values, weights), 0), tf.float64)


def _stack(chunks: Iterator[Any]) -> list[np.ndarray]:
    """Each output over all draws, with the draws as the last axis."""
    return [np.moveaxis(np.concatenate(each), 0, -1) for each in zip(*chunks, strict=True)]


def _normal_mixture_quantiles(mean: np.ndarray, sd: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """Newton's method, kept inside a bracket, on the mixture over the last axis."""
    mean, sd = mean.astype(np.float64), sd.astype(np.float64)
    spread = np.sqrt(mean.var(-1) + np.square(sd).mean(-1))
    found = []
    for level in levels:
        each = mean + sd * scipy.special.ndtri(level)
        low, high = each.min(-1), each.max(-1)
        guess = np.clip(mean.mean(-1) + spread * scipy.special.ndtri(level), low, high)
        for _ in range(60):
            z = (guess[..., None] - mean) / sd
            excess = scipy.special.ndtr(z).mean(-1) - level
            if np.abs(excess).max() < 1e-4 * min(level, 1 - level):
                break
            low, high = np.where(excess < 0, guess, low), np.where(excess < 0, high, guess)
            slope = (np.exp(-0.5 * z * z) / sd).mean(-1) / np.sqrt(2 * np.pi)
            newton = guess - excess / np.maximum(slope, 1e-300)
            guess = np.where((newton >= low) & (newton <= high), newton, (low + high) / 2)
        found.append(guess)
    return np.stack(found, -1)
