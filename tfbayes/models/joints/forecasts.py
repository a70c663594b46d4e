"""Forecasts from a node's distribution at every draw, whether its rows are separate or not."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp

from tfbayes.annotations import Distribution, Values
from tfbayes.data.rows.nests import length, take
from tfbayes.diagnostics import statistics
from tfbayes.errors import ModelError
from tfbayes.likelihoods.families.family import Outcome
from tfbayes.likelihoods.likelihood import Likelihood
from tfbayes.models.joints.correlated import Conditional
from tfbayes.prediction.forecast import DrawsForecast, Moments, noise_generator
from tfbayes.prediction.means import Block, require_room
from tfbayes.runtime import seeds
from tfbayes.runtime.compiled import graphs
from tfbayes.runtime.compiled.batching import PointFunction
from tfbayes.runtime.compiled.program import ProgramCache, map_rows
from tfbayes.runtime.memory import require_memory

tfd = tfp.distributions

_CHUNK_COST, _MOST_A_CHUNK = 2**22, 512
_NOT_FINITE = (
    "The joint is not finite at these rows for some draws. If it factors a covariance matrix, add "
    "jitter to its diagonal or use float64. Otherwise check x for values that it cannot take."
)


def in_chunks(
    cache: ProgramCache,
    key: Any,
    function: Callable[[Values], Values],
    draws: Values,
    may_compile: bool = True,
) -> Iterator[tuple[slice, Values]]:
    """Run graph code for one draw on them all, as many at a time as memory easily holds."""
    traced = cache.get(("trace", key), lambda: graphs.trace(function, take(draws, 0)))
    has_loop = may_compile and bool(graphs.op_types(traced) & graphs.LOOP_OPS)
    size = int(np.clip(_CHUNK_COST // graphs.cost(traced), 1, _MOST_A_CHUNK))
    size = min(size, 1 << (length(draws) - 1).bit_length())
    program = cache.program(key, PointFunction(function).__call__, None if has_loop else False)
    for start in range(0, length(draws), size):
        span = slice(start, start + size)
        yield span, map_rows(program, take(draws, span), size)


@dataclass(frozen=True)
class Outcomes:
    """What a forecast needs besides its distributions: the shape and reader of `y`, and weights."""

    shape: tuple[int, ...]
    read_y: Callable[[Any], tf.Tensor]
    weights: np.ndarray | None = None

    def mixture(
        self, picked: Callable[[Values, tf.Tensor], Distribution], arrays: Values, count: int
    ) -> DrawsForecast:
        """The forecast of `count` draws, from each one's `arrays` at some places among the rows."""

        def distribution(values: Values, places: tf.Tensor, _: tuple) -> Distribution:
            return picked({name: values[name] for name in arrays}, places)

        rows, *row_shape = self.shape
        own = Likelihood(
            distribution, (*row_shape,), (), self.read_y, ProgramCache(), own_rows=rows
        )
        # A distribution of plain numbers has no arrays to count the draws by.
        return DrawsForecast(own, arrays or {"draw": np.zeros(count)}, self.weights, tf.range(rows))


class CorrelatedForecast:
    """A mixture over draws of normals or Student's t distributions, each joint over the rows.

    Args:
        conditionals: Gives the distribution under some draws, in chunks; jointly, or by row.
        is_process: Whether the signal is part of the mean of `y`. Otherwise it is all noise.
    """

    outcome: Outcome = "numeric"
    is_circular = False

    def __init__(
        self,
        conditionals: Callable[[np.ndarray, bool], Iterator[tuple[slice, Conditional]]],
        count: int,
        outcomes: Outcomes,
        is_process: bool,
    ) -> None:
        self._conditionals, self._outcomes, self._is_process = conditionals, outcomes, is_process
        self._weights = np.full(count, 1 / count) if outcomes.weights is None else outcomes.weights
        self.num_rows = outcomes.shape[0]

    @cached_property
    def _by_row(self) -> Conditional:
        require_room(len(self._weights), self.num_rows, 48)
        parts = (each for _, each in self._conditionals(np.arange(len(self._weights)), False))
        loc, signal, noise, df = zip(*parts, strict=True)
        degrees = None if df[0] is None else np.concatenate(df)
        return Conditional(
            np.concatenate(loc), np.concatenate(signal), np.concatenate(noise), degrees
        )

    def _marginal(self, variance: np.ndarray) -> DrawsForecast:
        def picked(arrays: Values, places: tf.Tensor) -> Distribution:
            own = {name: tf.gather(arrays[name], places) for name in ("loc", "scale")}
            return tfd.StudentT(arrays["df"], **own) if "df" in arrays else tfd.Normal(**own)

        loc, _, _, df = self._by_row
        arrays = {"loc": loc, "scale": np.sqrt(np.maximum(variance, 1e-24 * (1 + loc**2)))}
        return self._outcomes.mixture(picked, arrays | ({} if df is None else {"df": df}), len(loc))

    @cached_property
    def _of_y(self) -> DrawsForecast:
        return self._marginal(self._by_row.signal + self._by_row.noise)

    @cached_property
    def _variances(self) -> tuple[np.ndarray, np.ndarray]:
        """By draw and row, the variance of the mean of `y`, and that of the noise."""
        _, signal, noise, df = self._by_row
        factor = 1 if df is None else np.where(df > 2, df / (df - 2), np.inf)
        of_mean = signal * self._is_process
        return of_mean * factor, (signal - of_mean + noise) * factor

    def moments(self) -> Moments:
        weights, loc, (of_mean, noise) = self._weights, self._by_row.loc, self._variances
        mean = weights @ loc
        return Moments(mean, weights @ (np.square(loc - mean) + of_mean), weights @ noise, None)

    def quantiles(self, levels: np.ndarray) -> np.ndarray:
        return self._of_y.quantiles(levels)

    def mean_quantiles(self, levels: np.ndarray) -> np.ndarray:
        if self._is_process:
            return self._marginal(self._by_row.signal).quantiles(levels)
        return self._of_y.mean_quantiles(levels)

    def read_y(self, y: Any) -> np.ndarray:
        return self._of_y.read_y(y)

    def log_prob(self, y: Any) -> np.ndarray:
        return self._of_y.log_prob(y)

    def log_tail(self, y: np.ndarray, side: str) -> np.ndarray:
        return self._of_y.log_tail(y, side)

    def marginal_draws(self, count: int) -> np.ndarray:
        return self._of_y.marginal_draws(count)

    def sample(self, count: int, rng: np.random.Generator, part: int = 0) -> np.ndarray:
        return self._drawn(self._chosen(count, rng), noise_generator(rng, part), True)

    def mean_draws(
        self, count: int | None, rng: np.random.Generator, of_exp: bool = False
    ) -> np.ndarray:
        is_whole = count is None and not np.ptp(self._weights)
        chosen = None if is_whole else self._chosen(count or len(self._weights), rng)
        return self._drawn(chosen, noise_generator(rng, 0), False)

    def replicates(self, part: int) -> np.ndarray:
        """One draw of `y` for each draw of the parameters, in their order."""
        return self._drawn(None, noise_generator(seeds.generator(0), part), True)

    def blocks(self, with_variance: bool = False) -> Iterator[Block]:
        """Fixed draws of the mean of `y`, so that those at two sets of rows share their noise."""
        means = self._drawn(None, seeds.generator(0), False)
        spans = slice(0, len(means)), slice(0, self.num_rows)
        yield Block(*spans, means, self._variances[1] if with_variance else None)

    def _chosen(self, count: int, rng: np.random.Generator) -> np.ndarray:
        return rng.permutation(statistics.resample(self._weights, count, rng.random()))

    def _drawn(
        self, chosen: np.ndarray | None, rng: np.random.Generator, with_noise: bool
    ) -> np.ndarray:
        chosen = np.arange(len(self._weights)) if chosen is None else chosen
        if not (with_noise or self._is_process):
            return self._by_row.loc[chosen]
        require_room(len(chosen), self.num_rows, 16)
        what, remedy = f"A joint draw at {self.num_rows:,} rows", "Use mean and interval, or fewer."
        require_memory(48.0 * self.num_rows**2, what, remedy)
        normals, uniforms = (
            rng.normal(size=(len(chosen), self.num_rows)),
            rng.random((len(chosen), 1)),
        )
        parts = self._conditionals(chosen, True)
        return np.concatenate([k.drawn(normals[at], uniforms[at], with_noise) for at, k in parts])


def require_finite(arrays: Values, is_strict: bool = True) -> Values:
    """Unless `is_strict`, infinities may stand, as a distribution's bounds do."""
    if any((~np.isfinite(k) if is_strict else k != k).any() for k in arrays.values()):
        raise ModelError(_NOT_FINITE)
    return arrays
