"""Predictions of a linearised network, whose outputs at each row are Gaussian."""

import copy
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import scipy.special
import tensorflow as tf

from tfbayes.data.reader import count_rows
from tfbayes.errors import ModelError
from tfbayes.likelihoods.families import Outcome
from tfbayes.likelihoods.likelihood import Likelihood
from tfbayes.networks.linearised.jacobian import Linearisation
from tfbayes.networks.problem import NOISE, SPREAD, NetworkProblem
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


def draw_steps(block: Block, count: int, rng: np.random.Generator) -> np.ndarray:
    """Draws of a block about zero, of shape [count, in, out]."""
    steps = rng.standard_normal((count, *block["sd"].shape), block["sd"].dtype)
    steps *= block["sd"]
    steps = block["left"] @ steps if "left" in block else steps
    return np.tensordot(steps, block["right"].T, 1) if "right" in block else steps


class LinearisedForecast:
    """In closed form for Gaussian noise. Otherwise the likelihood is averaged over the outputs.

    Args:
        fit: A `Linearised` surrogate.
        num_draws: Of the outputs, in place of the fit's own number.
    """

    def __init__(
        self, problem: NetworkProblem, fit: Any, inputs: Any, num_draws: int | None = None
    ) -> None:
        self._problem, self._fit = problem, fit
        self._x = x = tf.nest.map_structure(np.asarray, inputs)
        self._network = Linearisation(problem, fit.loc, fit.joined, fit.tensors)
        self._chunks = self._network.chunks(lambda: [{"x": x}])
        self.num_rows = count_rows(inputs, "x")
        self._shape = (self.num_rows, *problem.row_shape)
        self._gaussian = problem.head.has_noise_scale
        self._num_draws = num_draws or fit.num_output_draws or NUM_OUTPUT_DRAWS
        self._spread = problem.data["constants"].get(SPREAD, tf.ones((), problem.dtype))
        noise = self._network.values.get(NOISE)
        noise = problem.noise_scale if noise is None else np.exp(noise, dtype=float)
        self._noise: Any = None if noise is None else noise * float(self._spread)
        self._only_batch: list[tuple[np.ndarray, np.ndarray]] = []

    def under(self, fit: Any) -> "LinearisedForecast":
        """With another covariance about the same weights. The Jacobians are shared."""
        other = copy.copy(self)
        vars(other).update(_fit=fit, _only_batch=[])
        return other

    def output_draws(self, count: int) -> np.ndarray:
        """Of shape [row, output, draw]."""
        return self._over_chunks("draws", lambda outputs, _: (outputs,), count)[0]

    def output_variances(self) -> np.ndarray:
        return np.concatenate([np.einsum("ncc->nc", spread) for _, spread in self._batches()])

    @property
    def outcome(self) -> Outcome:
        head = self._problem.head
        if head.family is not None:
            return head.family.outcome
        outputs = np.zeros((1, head.width), self._problem.dtype.as_numpy_dtype)
        return self._mixture(outputs, np.eye(head.width)[None]).outcome

    def moments(self) -> Moments:
        if self._problem.head.is_classifier:
            return self._class_moments()
        if not self._gaussian:
            return joined_moments([self._mixture(*batch).moments() for batch in self._batches()])
        pairs = [(mean, np.einsum("ncc->nc", spread).copy()) for mean, spread in self._batches()]
        mean, variance = (np.concatenate(p).reshape(self._shape) for p in zip(*pairs, strict=True))
        return Moments(mean, variance, np.zeros(self._shape) + np.square(self._noise), None)

    def quantiles(self, levels: np.ndarray) -> np.ndarray:
        if not self._gaussian:
            return np.concatenate([self._mixture(*b).quantiles(levels) for b in self._batches()], 1)
        mean, epistemic, aleatoric, _ = self.moments()
        return mean + np.multiply.outer(scipy.special.ndtri(levels), np.sqrt(epistemic + aleatoric))

    def mean_quantiles(self, levels: np.ndarray) -> np.ndarray:
        if not self._gaussian:
            parts = [self._mixture(*batch).mean_quantiles(levels) for batch in self._batches()]
            return np.concatenate(parts, 1)
        mean, epistemic, *_ = self.moments()
        return mean + np.multiply.outer(scipy.special.ndtri(levels), np.sqrt(epistemic))

    def marginal_draws(self, count: int) -> np.ndarray:
        if not self._gaussian:
            return np.concatenate(
                [self._mixture(*b).marginal_draws(count) for b in self._batches()], 1
            )
        mean, epistemic, aleatoric, _ = self.moments()
        noise = seeds.generator(0).standard_normal((count, *self._shape))
        return mean + np.sqrt(epistemic + aleatoric) * noise

    def read_y(self, y: Any) -> np.ndarray:
        y = self._problem.read_y(y).numpy()
        if y.shape != self._shape:
            raise ModelError(
                f"y must have the shape of the prediction, {self._shape}, not {y.shape}."
            )
        y = self._problem.likelihood.with_gaps(self._x, y)
        self._problem.check_y(y)
        return y

    def log_prob(self, y: Any) -> np.ndarray:
        return self.log_prob_of(self.read_y(y))

    def log_prob_of(self, y: np.ndarray) -> np.ndarray:
        """For a `y` that the model has already read."""
        found, start = [], 0
        for mean, spread in self._batches():
            rows, start = y[start : start + len(mean)], start + len(mean)
            if not self._gaussian:
                found.append(
                    self._mixture(mean, spread).log_prob_of(rows.astype(self._problem.dtype.name))
                )
                continue
            noise = np.resize(np.square(self._noise), mean.shape[1])
            seen = ~np.isnan(rows.reshape(mean.shape))
            spread = _positive(spread) * (seen[:, None] & seen[..., None])
            root = np.linalg.cholesky(spread + np.diag(noise))
            residuals = np.nan_to_num(rows.reshape(mean.shape) - mean)
            z = np.linalg.solve(root, residuals[..., None])[..., 0]
            terms = 0.5 * (np.square(z) + np.log(2 * np.pi)) + np.log(np.einsum("ncc->nc", root))
            found.append(-(terms * seen).sum(1))
        return np.concatenate(found)

    def sample(self, count: int, rng: np.random.Generator, part: int = 0) -> np.ndarray:
        """Each draw moves all rows by the same weights, so it is a whole function plus noise."""
        problem, fit, x = self._problem, self._fit, self._x
        network = Linearisation(problem, fit.loc, fit.joined)
        chunks = network.chunks(lambda: [{"x": x}]) if fit.shortcut else self._chunks
        program, noise_rng = network.program("shifted", _shifted), noise_generator(rng, part)
        largest = max(sum(b["sd"].size for b in fit.blocks), network.rows * problem.head.width)
        size, found = int(np.clip(_HELD_NUMBERS // largest, 1, count)), []
        noise = None if self._noise is None else tf.constant(self._noise, problem.dtype)
        spread = None if self._gaussian else self._spread
        for _ in range(0, count, size):
            steps = [tf.constant(draw_steps(block, size, rng)) for block in fit.blocks]
            parts = [program(*chunk[:2], steps).numpy()[: chunk.size] for chunk in chunks]
            flat = tf.reshape(np.concatenate(parts).swapaxes(0, 1), [-1, problem.head.width])
            distribution = problem.head.distribution(flat, noise, problem.row_shape, spread)
            drawn = distribution.sample(seed=seeds.next_seed(noise_rng))
            found.append(np.reshape(drawn, (-1, *self._shape)))
        return np.concatenate(found)[:count]

    def _class_moments(self) -> Moments:
        head = self._problem.head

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

        def of_chunk(mean: Any, pieces: list, blocks: list, by: Any, z: Any, spread: Any) -> tuple:
            covariance = _covariance(pieces, blocks, by)
            return describe(gauss_newton.shifted_outputs(mean, covariance, z, is_quick), spread)

        program, shared = self._network.program(f"{name} {is_quick}", of_chunk), self._shared()
        z = tf.constant(standard_draws(count, self._problem.head.width), self._problem.dtype)
        parts = [
            [each.numpy()[: chunk.size] for each in program(*chunk[:2], *shared, z, self._spread)]
            for chunk in self._chunks
        ]
        return [np.concatenate(each) for each in zip(*parts, strict=True)]

    def _shared(self) -> tuple[list[Block], tf.Tensor]:
        fit = self._fit
        blocks = [fit.blocks[at] for at in fit.tensors] if fit.shortcut else fit.blocks
        inflation = fit.shortcut["inflation"] if fit.shortcut else 1.0
        return tf.nest.map_structure(tf.constant, blocks), tf.constant(
            inflation, self._problem.dtype
        )

    def _batches(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The outputs' means and covariances, many rows at a time. A lone batch is kept."""
        if self._only_batch:
            yield from self._only_batch
            return
        program, shared = self._network.program("covariance", _covariance), self._shared()
        size = max(1, _HELD_NUMBERS // self._problem.head.width**2 // self._network.rows)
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

    def _mixture(self, mean: np.ndarray, spread: np.ndarray) -> DrawsForecast:
        """Its inputs are the outputs' means and covariance roots, and its draws standard normal."""
        problem = self._problem
        head, dtype = problem.head, problem.dtype

        def distribution(values: Any, x: Any, spread: Any) -> Any:
            outputs = x[0] + tf.linalg.matvec(x[1], values["z"])
            return head.distribution(outputs, None, problem.row_shape, spread)

        cache = problem.cache.get("over outputs", ProgramCache)
        # The gaps are in `y` by now.
        everything = (
            (lambda x: np.ones((len(x[0]), *problem.row_shape), bool)) if head.is_masked else None
        )
        over_outputs = Likelihood(
            distribution,
            problem.row_shape,
            self._spread,
            lambda y: tf.constant(y, dtype),
            cache,
            everything,
        )
        draws = {"z": standard_draws(self._num_draws, head.width).astype(dtype.as_numpy_dtype)}
        is_quick = self._fit.num_output_draws is not None
        root = gauss_newton.triangular_root if is_quick else gauss_newton.symmetric_root
        inputs = tf.cast(mean, dtype), tf.cast(root(tf.constant(spread)), dtype)
        return DrawsForecast(over_outputs, draws, None, inputs)


def _positive(covariances: np.ndarray) -> np.ndarray:
    """Rounding can leave a negative eigenvalue that is larger than a small noise variance."""
    root = gauss_newton.symmetric_root(covariances).numpy()
    return root @ root


def _covariance(pieces: list, blocks: list, inflation: tf.Tensor) -> tf.Tensor:
    return inflation * gauss_newton.output_covariance(pieces, blocks)


def _shifted(outputs: tf.Tensor, pieces: list, steps: list) -> tf.Tensor:
    return outputs[:, None] + gauss_newton.output_shifts(pieces, steps)
