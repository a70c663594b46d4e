"""Predictions of a linearised network, whose outputs at each row are Gaussian."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any, Self

import numpy as np
import scipy.special
import tensorflow as tf

from tfbayes.annotations import Distribution, Nest, Values
from tfbayes.data.rows.nests import as_arrays, length
from tfbayes.errors import ModelError
from tfbayes.likelihoods.families.family import Outcome
from tfbayes.likelihoods.likelihood import Likelihood
from tfbayes.networks.heads import NOISE
from tfbayes.networks.linearised.jacobian import Chunks, Linearisation
from tfbayes.networks.linearised.surrogate import Linearised, draw_steps
from tfbayes.networks.network import BayesianNetwork
from tfbayes.ops.networks import gauss_newton, mixtures
from tfbayes.ops.networks.gauss_newton import Block
from tfbayes.prediction.forecast import DrawsForecast, Moments, joined_moments, noise_generator
from tfbayes.runtime import seeds
from tfbayes.runtime.compiled.program import ProgramCache

NUM_OUTPUT_DRAWS = 1024
_FEW_PAIRS = 128
_HELD_NUMBERS = 2**23


def standard_draws(count: int, width: int) -> np.ndarray:
    """Fixed normal points. They are evenly spread, and mirrored so that a linear mean is exact."""
    from scipy.stats import qmc  # Slow to import.

    half = (count + 1) // 2
    uniform = qmc.Sobol(width, seed=0).random_base2((half - 1).bit_length())[:half]
    points = scipy.special.ndtri(np.clip(uniform, 1e-9, 1 - 1e-9))
    if width < half <= _FEW_PAIRS:  # So few would be correlated by chance.
        points = np.linalg.solve(np.linalg.cholesky(points.T @ points / half), points.T).T
    return np.concatenate([points, -points]) / np.sqrt(np.mean(np.square(points), 0))


def linearised_forecast(
    network: BayesianNetwork,
    fit: Linearised,
    x: Nest,
    num_draws: int | None = None,
    spread: float = 1,
) -> "LinearisedForecast":
    """`num_draws` is of the outputs. `spread` is a temperature, or a factor on the noise."""
    kind = _GaussianForecast if network.head.is_gaussian else LinearisedForecast
    return kind(network, fit, as_arrays(x), num_draws, tf.constant(spread, network.dtype))


class LinearisedForecast:
    """The likelihood, averaged over the outputs. `chunks` are Jacobians that are already made."""

    def __init__(
        self,
        network: BayesianNetwork,
        fit: Linearised,
        x: Nest,
        num_draws: int | None,
        spread: tf.Tensor,
        chunks: Chunks | None = None,
    ) -> None:
        self._network, self._fit, self._x, self._spread = network, fit, x, spread
        self._linearisation = Linearisation(network, fit.loc, fit.joined, fit.tensors)
        self._chunks = chunks or self._linearisation.chunks(lambda: [{"x": x}])
        self.num_rows = length(x)
        self._shape = (self.num_rows, *network.row_shape)
        self._num_draws = num_draws or fit.num_output_draws or NUM_OUTPUT_DRAWS
        self._own = network.auxiliaries(self._linearisation.values)
        self._only_batch: list[tuple[np.ndarray, np.ndarray]] = []

    def under(self, fit: Linearised) -> Self:
        """With another covariance about the same weights. The Jacobians are shared."""
        return type(self)(self._network, fit, self._x, None, self._spread, self._chunks)

    def output_draws(self, count: int) -> np.ndarray:
        """Of shape [row, output, draw]."""
        return self._over_chunks("draws", lambda outputs, _: (outputs,), count)[0]

    def output_variances(self) -> np.ndarray:
        return np.concatenate([np.einsum("ncc->nc", spread) for _, spread in self._batches()])

    @property
    def outcome(self) -> Outcome:
        head = self._network.head
        if head.family is not None:
            return head.family.outcome
        outputs = np.zeros((1, head.width), self._network.dtype.as_numpy_dtype)
        return self._mixture(outputs, np.eye(head.width)[None]).outcome

    def moments(self) -> Moments:
        if self._network.head.is_classifier:
            return self._class_moments()
        return joined_moments([each.moments() for each in self._mixtures()])

    def quantiles(self, levels: np.ndarray) -> np.ndarray:
        return np.concatenate([each.quantiles(levels) for each in self._mixtures()], 1)

    def mean_quantiles(self, levels: np.ndarray) -> np.ndarray:
        return np.concatenate([each.mean_quantiles(levels) for each in self._mixtures()], 1)

    def marginal_draws(self, count: int) -> np.ndarray:
        return np.concatenate([each.marginal_draws(count) for each in self._mixtures()], 1)

    def read_y(self, y: Any) -> np.ndarray:
        likelihood = self._network.observations.likelihood
        if (y := likelihood.read_y(y).numpy()).shape != self._shape:
            raise ModelError(
                f"y must have the shape of the prediction, {self._shape}, not {y.shape}."
            )
        self._network.head.check_y(y := likelihood.with_gaps(self._x, y))
        return y

    def log_prob(self, y: Any) -> np.ndarray:
        return self.log_prob_of(self.read_y(y))

    def log_prob_of(self, y: np.ndarray) -> np.ndarray:
        """The log predictive density of a `y` that is already encoded."""
        found, start = [], 0
        for mean, covariance in self._batches():
            found.append(self._log_prob(mean, covariance, y[start : start + len(mean)]))
            start += len(mean)
        return np.concatenate(found)

    def _log_prob(self, mean: np.ndarray, covariance: np.ndarray, y: np.ndarray) -> np.ndarray:
        return self._mixture(mean, covariance).log_prob_of(y.astype(self._network.dtype.name))

    def sample(self, count: int, rng: np.random.Generator, part: int = 0) -> np.ndarray:
        """Each draw moves all rows by the same weights, so it is a whole function plus noise."""
        head, noise_rng, found = self._network.head, noise_generator(rng, part), []
        for outputs in self._moved(count, lambda block, _, size: draw_steps(block, size, rng)):
            flat = tf.reshape(outputs.swapaxes(0, 1), [-1, head.width])
            distribution = head.distribution(flat, self._own, self._shape[1:], self._spread)
            drawn = distribution.sample(seed=seeds.next_seed(noise_rng))
            found.append(np.reshape(drawn, (-1, *self._shape)))
        return np.concatenate(found)[:count]

    def at_draws(self, draws: Values) -> DrawsForecast:
        """The likelihood at the linearised outputs of some given draws of the parameters."""
        network, count = self._network, length(draws)
        steps = [
            (draws[k] - self._linearisation.values[k]).reshape(count, -1)
            for k in network.weights.places
        ]
        steps = [np.concatenate(steps, 1)] if self._fit.joined else steps
        by_block = {id(block): each for block, each in zip(self._fit.blocks, steps, strict=True)}

        def given_steps(block: Block, start: int, size: int) -> np.ndarray:
            chosen = by_block[id(block)].take(range(start, start + size), 0, mode="clip")
            return chosen.reshape(size, *block["sd"].shape).astype(block["sd"].dtype)

        outputs = np.concatenate([*self._moved(count, given_steps)], 1)
        # As in every other prediction, the family's own parameters stay at their estimates.
        return self._over("given draws", _one_draw, {"draw": np.arange(count)}, outputs)

    def _moved(self, count: int, step: Callable[[Block, int, int], Nest]) -> Iterator[np.ndarray]:
        """The outputs, [row, draw, width], as each block moves by `step(block, first, size)`."""
        network, fit = self._network, self._fit
        whole = Linearisation(network, fit.loc, fit.joined)  # It takes no shortcut.
        chunks = whole.chunks(lambda: [{"x": self._x}]) if fit.shortcut else self._chunks
        largest = max(
            sum(block["sd"].size for block in fit.blocks), whole.rows * network.head.width
        )
        size, program = (
            int(np.clip(_HELD_NUMBERS // largest, 1, count)),
            whole.program("shifted", _shifted),
        )
        for first in range(0, count, size):
            steps = [tf.constant(step(block, first, size)) for block in fit.blocks]
            yield np.concatenate([program(*k[:2], steps).numpy()[: k.size] for k in chunks])

    def _class_moments(self) -> Moments:
        head = self._network.head

        def describe(outputs: tf.Tensor, temperature: tf.Tensor) -> tuple:
            logits = tf.reshape(outputs / temperature, [-1, *head.shape, outputs.shape[-1]])
            return mixtures.class_moments(logits, head.num_classes is None)

        shape = (*self._shape, -1) if head.num_classes else self._shape
        *parts, entropy = self._over_chunks("classes", describe, self._num_draws)
        mean, epistemic = (each.reshape(shape).astype(np.float64) for each in parts)
        aleatoric = np.maximum(mean * (1 - mean) - epistemic, 0)
        return Moments(mean, epistemic, aleatoric, entropy.reshape(self._shape).astype(np.float64))

    def _over_chunks(self, name: str, describe: Callable, count: int) -> list[np.ndarray]:
        """`describe(draws of the outputs, spread)` for all rows."""
        is_quick = self._fit.num_output_draws is not None

        def of_chunk(
            mean: Nest, pieces: list, blocks: list, by: Nest, z: Nest, spread: Nest
        ) -> tuple:
            covariance = _covariance(pieces, blocks, by)
            return describe(gauss_newton.shifted_outputs(mean, covariance, z, is_quick), spread)

        program, shared = (
            self._linearisation.program(f"{name} {is_quick}", of_chunk),
            self._shared(),
        )
        z = tf.constant(standard_draws(count, self._network.head.width), self._network.dtype)
        parts = [
            [each.numpy()[: chunk.size] for each in program(*chunk[:2], *shared, z, self._spread)]
            for chunk in self._chunks
        ]
        return [np.concatenate(each) for each in zip(*parts, strict=True)]

    def _shared(self) -> tuple[list[Block], tf.Tensor]:
        fit = self._fit
        blocks = [fit.blocks[at] for at in fit.tensors or range(len(fit.blocks))]
        inflation = fit.shortcut["inflation"] if fit.shortcut else 1.0
        return tf.nest.map_structure(tf.constant, blocks), tf.constant(
            inflation, self._network.dtype
        )

    def _batches(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The outputs' means and covariances, many rows at a time. A lone batch is kept."""
        if self._only_batch:
            yield from self._only_batch
            return
        program, shared = self._linearisation.program("covariance", _covariance), self._shared()
        size = max(1, _HELD_NUMBERS // self._network.head.width**2 // self._linearisation.rows)
        chunks = iter(self._chunks)
        while parts := [
            (
                each.outputs.numpy()[: each.size],
                program(each.pieces, *shared).numpy()[: each.size],
            )
            for each in itertools.islice(chunks, size)
        ]:
            mean, spread = (np.concatenate(each, dtype=float) for each in zip(*parts, strict=True))
            self._only_batch = [(mean, spread)] if len(mean) == self.num_rows else []
            yield mean, spread

    def _mixtures(self) -> Iterator[DrawsForecast]:
        return itertools.starmap(self._mixture, self._batches())

    def _mixture(self, mean: np.ndarray, covariance: np.ndarray) -> DrawsForecast:
        """The likelihood at fixed normal draws of the outputs."""
        dtype, is_quick = self._network.dtype, self._fit.num_output_draws is not None
        root = gauss_newton.triangular_root if is_quick else gauss_newton.symmetric_root
        draws = {"z": standard_draws(self._num_draws, mean.shape[1]).astype(dtype.as_numpy_dtype)}
        inputs = tf.cast(mean, dtype), tf.cast(root(tf.constant(covariance)), dtype)
        return self._over("normal draws", _stretched, draws, inputs)

    def _over(self, name: str, outputs: Callable, draws: Values, inputs: Nest) -> DrawsForecast:
        """A forecast in which `outputs(draw, inputs)` stands for the network."""
        head, shape = self._network.head, self._network.row_shape

        def distribution(draw: Values, x: Nest, constants: Nest) -> Distribution:
            return head.distribution(outputs(draw, x), constants[0], shape, constants[1])

        # The gaps are in `y` by now.
        is_observed = (lambda x: np.ones((length(x), *shape), bool)) if head.is_masked else None
        cache, constants = self._network.cache.get(name, ProgramCache), (self._own, self._spread)
        likelihood = Likelihood(distribution, shape, constants, tf.constant, cache, is_observed)
        return DrawsForecast(likelihood, draws, None, tf.nest.map_structure(tf.constant, inputs))


class _GaussianForecast(LinearisedForecast):
    """With Gaussian noise the prediction is normal too."""

    @property
    def _noise_variance(self) -> np.ndarray:
        return np.square(self._own[NOISE] * self._spread, dtype=float)

    def moments(self) -> Moments:
        pairs = [(mean, np.einsum("ncc->nc", each).copy()) for mean, each in self._batches()]
        mean, variance = (np.concatenate(p).reshape(self._shape) for p in zip(*pairs, strict=True))
        return Moments(mean, variance, np.zeros(self._shape) + self._noise_variance, None)

    def quantiles(self, levels: np.ndarray) -> np.ndarray:
        mean, epistemic, aleatoric, _ = self.moments()
        return mean + np.multiply.outer(scipy.special.ndtri(levels), np.sqrt(epistemic + aleatoric))

    def mean_quantiles(self, levels: np.ndarray) -> np.ndarray:
        mean, epistemic, *_ = self.moments()
        return mean + np.multiply.outer(scipy.special.ndtri(levels), np.sqrt(epistemic))

    def marginal_draws(self, count: int) -> np.ndarray:
        mean, epistemic, aleatoric, _ = self.moments()
        noise = seeds.generator(0).standard_normal((count, *self._shape))
        return mean + np.sqrt(epistemic + aleatoric) * noise

    def _log_prob(self, mean: np.ndarray, covariance: np.ndarray, y: np.ndarray) -> np.ndarray:
        seen = ~np.isnan(y := y.reshape(mean.shape))
        # Rounding can leave a negative eigenvalue that is larger than a small noise variance.
        root = gauss_newton.symmetric_root(covariance).numpy()
        covariance = (root @ root) * (seen[:, None] & seen[..., None])
        root = np.linalg.cholesky(
            covariance + np.diag(np.resize(self._noise_variance, len(mean.T)))
        )
        z = np.linalg.solve(root, np.nan_to_num(y - mean)[..., None])[..., 0]
        terms = 0.5 * (np.square(z) + np.log(2 * np.pi)) + np.log(np.einsum("ncc->nc", root))
        return -(terms * seen).sum(1)


def _stretched(draw: Values, x: Nest) -> tf.Tensor:
    return x[0] + tf.linalg.matvec(x[1], draw["z"])


def _one_draw(draw: Values, outputs: tf.Tensor) -> tf.Tensor:
    return tf.gather(outputs, draw["draw"], axis=1)


def _covariance(pieces: list, blocks: list, inflation: tf.Tensor) -> tf.Tensor:
    return inflation * gauss_newton.output_covariance(pieces, blocks)


def _shifted(outputs: tf.Tensor, pieces: list, steps: list) -> tf.Tensor:
    return outputs[:, None] + gauss_newton.output_shifts(pieces, steps)
