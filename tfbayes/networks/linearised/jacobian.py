"""Streaming a network's Jacobians over rows, in bounded memory."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tfbayes.annotations import Nest
from tfbayes.data.rows.nests import Batch, length, take
from tfbayes.networks.network import BayesianNetwork
from tfbayes.ops.networks import keras_call
from tfbayes.ops.networks.gauss_newton import Piece
from tfbayes.ops.networks.jacobians import jacobian
from tfbayes.runtime.compiled import graphs
from tfbayes.runtime.memory import require_memory
from tfbayes.runtime.replicas import Replicas

_CHUNK_NUMBERS = 2**23
_MOST_ROWS, _MOST_EXPENSIVE_ROWS = 256, 512
_HELD_NUMBERS = 2**26


class Chunk(NamedTuple):
    """Some rows, of which the first `size` are real, with the outputs and Jacobians at them.

    A short chunk is padded, so that one program serves all.
    """

    outputs: tf.Tensor
    pieces: list[Piece]
    rows: Batch
    size: int


class Linearisation:
    """A network linearised at the flat point `loc`.

    Args:
        joined: Treats all its weights as one block.
        tensors: The places of the weight tensors to differentiate in. By default all.
    """

    def __init__(
        self, network: BayesianNetwork, loc: np.ndarray, joined: bool, tensors: list | None = None
    ) -> None:
        self.network, self.loc, self.joined = network, loc, joined
        self.values = network.layout.free.from_columns(loc)
        self._own = [tf.constant(self.values[k], network.dtype) for k in network.weights.places]
        self._fixed = {"fixed": network.constants["fixed"]}
        places = tuple(range(len(self._own)) if tensors is None else tensors)
        self._key = "jacobian", joined, places
        self.rows, self.is_factored = network.cache.get((self._key, "size"), self._measure)

    def chunks(
        self, parts: Callable[[], Iterable[Batch]], replicas: Replicas | None = None
    ) -> "Chunks":
        """Linearise at the rows of `parts()`. With `replicas`, chunks take the devices in turn."""
        program = self.program("pieces", _linearised(self.network, *self._key[1:]))

        def linearise(padded: tuple[Batch, int]) -> Chunk:
            rows, real = padded
            outputs, pieces = program(self._own, self._fixed, rows.pop("x"))
            return Chunk(outputs, pieces, rows, real)

        each = replicas.on_devices if replicas else map
        return Chunks(lambda: each(linearise, (k for part in parts() for k in self._cut(part))))

    def program(self, name: str, fn: Callable[..., Nest]) -> Callable[..., Nest]:
        """Trace `fn` without XLA, whose compile would cost more than a few runs save."""
        return self.network.cache.program((self._key, name, self.network.row_shape), fn, False)

    def _cut(self, part: Batch) -> Iterator[tuple[Batch, int]]:
        part, count = tf.nest.map_structure(np.asarray, part), length(part)
        for start in range(0, count, self.rows):
            real = min(self.rows, count - start)
            padded = np.minimum(start + np.arange(self.rows), count - 1)
            yield take(part, slice(start, start + real) if real == self.rows else padded), real

    def _measure(self) -> tuple[int, list[bool]]:
        """How many rows a chunk can have, and which pieces are the factors of a dense layer."""
        network, width = self.network, self.network.head.width
        row = take(network.data["x"], slice(1))
        traced = graphs.trace(_linearised(network, *self._key[1:]), self._own, self._fixed, row)
        pieces = traced.structured_outputs[1]
        numbers = sum(math.prod(part.shape) for part in tf.nest.flatten(pieces)) + width * width
        what = f"One row's Jacobian, for {width:,} outputs,"
        require_memory(32.0 * numbers, what, 'Use weights="last_layer", or fit_vi.', on_device=True)
        most = _MOST_EXPENSIVE_ROWS if network.weights.is_expensive else _MOST_ROWS
        if any(len(piece) != 2 and piece[-1].shape[2] > 1 for piece in pieces):
            # Each output has its own backward pass.
            most = min(most, network.weights.rows_a_pass // width)
        rows = min(_CHUNK_NUMBERS // numbers, network.weights.rows_a_pass, most)
        return max(rows, 1), [len(piece) == 2 for piece in pieces]


@dataclass
class Chunks:
    """A repeatable sequence of Jacobian chunks, which are cached if they are small enough."""

    make: Callable[[], Iterator[Chunk]]
    _held: list[Chunk] | None = None

    def __iter__(self) -> Iterator[Chunk]:
        if self._held is not None:
            yield from self._held
            return
        held: list[Chunk] = []
        size = 0
        for chunk in self.make():
            size += sum(math.prod(part.shape) for part in tf.nest.flatten(chunk[:3]))
            held = [*held, chunk] if size <= _HELD_NUMBERS else []
            yield chunk
        self._held = held or None


def _linearised(network: BayesianNetwork, joined: bool, tensors: tuple[int, ...]) -> Callable:
    def of_rows(own: list, fixed: Nest, x: Nest) -> tuple:
        def outputs(some: list, x: Nest) -> tf.Tensor:
            weights = keras_call.substitute(own, tensors, some)
            values = dict(zip(network.weights.places, weights, strict=True))
            return network.outputs(values, x, fixed)

        some, sequential = [own[at] for at in tensors], network.weights.sequential
        return jacobian(outputs, some, x, network.head.width, joined=joined, sequential=sequential)

    return of_rows
