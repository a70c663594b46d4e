"""The Gaussian distribution of a linearised network's outputs at each row."""

import itertools
from collections.abc import Callable, Iterator

import numpy as np
import scipy.special
import tensorflow as tf

from tfbayes.annotations import Nest, Values
from tfbayes.data.rows.nests import as_arrays, joined, length, take
from tfbayes.networks.linearised.jacobian import Chunks, Linearisation
from tfbayes.networks.linearised.surrogate import Linearised
from tfbayes.networks.network import BayesianNetwork
from tfbayes.ops.networks import gauss_newton
from tfbayes.ops.networks.gauss_newton import Block

NUM_OUTPUT_DRAWS = 1024
_FEW_PAIRS = 128
_HELD_NUMBERS = 2**23


def standard_draws(count: int, width: int) -> np.ndarray:
    """Fixed quasi-random standard normal points, mirrored so that a linear mean is exact."""
    from scipy.stats import qmc  # Slow to import.

    half = (count + 1) // 2
    uniform = qmc.Sobol(width, seed=0).random_base2((half - 1).bit_length())[:half]
    points = scipy.special.ndtri(np.clip(uniform, 1e-9, 1 - 1e-9))
    if width < half <= _FEW_PAIRS:  # So few would be correlated by chance.
        points = np.linalg.solve(np.linalg.cholesky(points.T @ points / half), points.T).T
    return np.concatenate([points, -points]) / np.sqrt(np.mean(np.square(points), 0))


class GaussianOutputs:
    """The outputs at the rows `x` under `fit`. `chunks` are Jacobians that are already made."""

    def __init__(
        self, network: BayesianNetwork, fit: Linearised, x: Nest, chunks: Chunks | None = None
    ) -> None:
        self.network, self.fit, self.x = network, fit, as_arrays(x)
        self.linearisation = Linearisation(network, fit.loc, fit.joined, fit.tensors, fit.centre)
        self.sites, self.channels = self.linearisation.sites, self.linearisation.channels
        self.is_quick = fit.num_output_draws is not None
        rows = {"x": self.x}  # Not read through `self`, which would make a reference cycle.
        self._chunks = chunks or self.linearisation.chunks(lambda: [rows])
        self._only_batch: list[tuple[np.ndarray, np.ndarray]] = []

    def under(self, fit: Linearised) -> "GaussianOutputs":
        """The outputs under another covariance about the same weights, sharing the Jacobians."""
        return GaussianOutputs(self.network, fit, self.x, self._chunks)

    def draws(self, count: int) -> np.ndarray:
        """Fixed draws of the outputs, of shape [row, output, draw]."""
        return self.reduced("draws", lambda outputs: (outputs,), count)[0]

    def variances(self) -> np.ndarray:
        found = np.concatenate([np.einsum("ncc->nc", each) for _, each in self.batches()])
        return found.reshape(length(self.x), -1)

    def reduced(self, name: str, describe: Callable, count: int, *rest: Nest) -> list[np.ndarray]:
        """Apply `describe(count draws of the outputs, *rest)` in the graph, a chunk at a time."""
        is_quick = self.is_quick  # Programs outlive this object, and must not hold it.

        def of_chunk(mean: Nest, pieces: list, shared: tuple, z: Nest, *rest: Nest) -> tuple:
            covariance = _covariance(pieces, *shared)
            return describe(gauss_newton.shifted_outputs(mean, covariance, z, is_quick), *rest)

        program = self.linearisation.program(f"{name} {is_quick}", of_chunk)
        z = tf.constant(standard_draws(count, self.channels), self.network.dtype)
        arguments = self._blocks_and_inflation(), z, *rest
        return joined(
            [each.numpy()[: chunk.size] for each in program(*chunk[:2], *arguments)]
            for chunk in self._chunks
        )

    def batches(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The outputs' means and covariances, many rows at a time. A lone batch is cached.

        The covariances are [row, width, width], or [row × site, channel, channel].
        """
        if self._only_batch:
            yield from self._only_batch
            return
        program = self.linearisation.program("covariance", _covariance)
        size = max(
            1, _HELD_NUMBERS // (self.sites * self.channels**2 * self.linearisation.many_rows)
        )
        chunks, shared = iter(self._chunks), self._blocks_and_inflation()
        while parts := [
            (outputs.numpy()[:real], program(pieces, *shared).numpy()[: real * self.sites])
            for outputs, pieces, _, real in itertools.islice(chunks, size)
        ]:
            mean, covariance = (np.concatenate(k, dtype=float) for k in zip(*parts, strict=True))
            self._only_batch = [(mean, covariance)] if len(mean) == length(self.x) else []
            yield mean, covariance

    def roots(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """For each row, the outputs' mean, and a root of the covariance among all its sites."""
        program = self.linearisation.program("root", gauss_newton.output_root)
        blocks, inflation = self._blocks_and_inflation()
        for outputs, pieces, _, real in self._chunks:
            for row, mean in enumerate(outputs.numpy()[:real].astype(float)):
                own = take(pieces, slice(row * self.sites, (row + 1) * self.sites))
                yield mean, np.sqrt(inflation, dtype=float) * program(own, blocks).numpy()

    def at_draws(self, draws: Values) -> np.ndarray:
        """The linearised outputs, [row, draw, width], at given draws of the parameters."""
        count, centre = length(draws), self.linearisation.values
        steps = [(draws[k] - centre[k]).reshape(count, -1) for k in self.network.weights.places]
        steps = [np.concatenate(steps, 1)] if self.fit.joined else steps
        by_block = {id(block): each for block, each in zip(self.fit.blocks, steps, strict=True)}

        def given_steps(block: Block, start: int, size: int) -> np.ndarray:
            chosen = by_block[id(block)].take(range(start, start + size), 0, mode="clip")
            return chosen.reshape(size, *block["sd"].shape).astype(block["sd"].dtype)

        return np.concatenate([*self.moved(count, given_steps)], 1)

    def moved(self, count: int, step: Callable[[Block, int, int], Nest]) -> Iterator[np.ndarray]:
        """The outputs, [row, draw, width], as each block moves by `step(block, first, size)`."""
        network, fit = self.network, self.fit
        whole, chunks = self.linearisation, self._chunks
        # A draw moves all the tensors, and a dense layer's factors cost far less than its Jacobian.
        if fit.shortcut or (fit.joined and not network.weights.is_expensive):
            whole = Linearisation(network, fit.loc, False, None, fit.centre)
            chunks = whole.chunks(lambda: [{"x": self.x}])
        largest = max(network.weights.size, whole.many_rows * network.head.width)
        size = int(np.clip(_HELD_NUMBERS // largest, 1, count))
        program = whole.program("shifted", gauss_newton.moved_outputs)
        for first in range(0, count, size):
            flat = np.hstack([step(block, first, size).reshape(size, -1) for block in fit.blocks])
            steps = whole.as_steps(flat)
            found = [program(*k[:2], steps).numpy()[: k.size, : count - first] for k in chunks]
            yield np.concatenate(found)

    def _blocks_and_inflation(self) -> tuple[list[Block], tf.Tensor]:
        fit, dtype = self.fit, self.network.dtype
        blocks = [fit.blocks[at] for at in fit.tensors or range(len(fit.blocks))]
        inflation = tf.constant(fit.shortcut["inflation"] if fit.shortcut else 1.0, dtype)
        return tf.nest.map_structure(tf.constant, blocks), inflation


def _covariance(pieces: list, blocks: list, inflation: tf.Tensor) -> tf.Tensor:
    return inflation * gauss_newton.output_covariance(pieces, blocks)
