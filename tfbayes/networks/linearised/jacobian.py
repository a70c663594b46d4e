"""Streaming a network's Jacobians over rows, in bounded memory."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tfbayes.annotations import Nest
from tfbayes.data.rows.nests import Batch, length, take
from tfbayes.networks.linearised.blocks import has_entry_blocks, in_blocks
from tfbayes.networks.network import BayesianNetwork
from tfbayes.ops.networks import keras_call
from tfbayes.ops.networks.gauss_newton import Piece, matrix_shape, moved_outputs
from tfbayes.ops.networks.jacobians import jacobian, site_error
from tfbayes.runtime.compiled import graphs
from tfbayes.runtime.memory import require_memory
from tfbayes.runtime.precision import without_tf32
from tfbayes.runtime.replicas import Replicas

_CHUNK_NUMBERS = 2**23
_MOST_ROWS, _MOST_EXPENSIVE_ROWS = 256, 512
# From so many rows on, larger chunks repay the tracing of a second program.
_MANY_ROWS, _MOST_OF_MANY_ROWS = 4096, 1024
_HELD_NUMBERS = 2**26
# Up to this many outputs a row, each has its own backward pass, and their covariance is whole.
_FEW_OUTPUTS = 32
_SITE_ROWS, _SITE_TOLERANCE = 3, 1e-3


class Chunk(NamedTuple):
    """Some rows, of which the first `size` are real, with the outputs and Jacobians at them.

    A short chunk is padded, so that one program serves all.
    """

    outputs: tf.Tensor
    pieces: list[Piece]
    rows: Batch
    size: int


class _Plan(NamedTuple):
    sites: int
    rows: int
    many_rows: int
    num_factors: list[int]


class Linearisation:
    """A linearised network, with its weights at the flat point `loc`.

    Args:
        joined: Treats all its weights as one block.
        tensors: The places of the weight tensors to differentiate in. By default all.
        centre: The flat point about which it is linear. By default `loc`.

    Attributes:
        sites: The pixels or steps of a row that share a backward pass, or 1.
        channels: The outputs at each of them.
        step: From `centre` to `loc`, by block, if they differ.
        rows: The rows in a chunk, or `many_rows` if there are thousands.
        num_factors: The number of tensors in each piece, which tells its form.
        shapes: The shape of each block of weights, as a matrix.
    """

    def __init__(
        self,
        network: BayesianNetwork,
        loc: np.ndarray,
        joined: bool,
        tensors: list | None = None,
        centre: np.ndarray | None = None,
    ) -> None:
        self.network, self.loc, self.joined = network, loc, joined
        self.values = network.layout.free.from_columns(loc)
        about = self.values if centre is None else network.layout.free.from_columns(centre)
        self._own = [tf.constant(about[k], network.dtype) for k in network.weights.places]
        self._fixed = {"fixed": network.constants["fixed"]}
        shapes = [matrix_shape(shape) for shape in network.weights.shapes.values()]
        self.shapes = [(1, network.weights.size)] if joined else shapes
        self.step = None if centre is None else self.as_steps(loc - centre)
        places = tuple(range(len(self._own)) if tensors is None else tensors)
        self._key = "jacobian", joined, places
        plan = network.cache.get((self._key, "plan"), self._plan)
        self.sites, self.rows, self.many_rows, self.num_factors = plan
        self.channels = network.head.width // self.sites

    def chunks(
        self, parts: Callable[[], Iterable[Batch]], replicas: Replicas | None = None
    ) -> "Chunks":
        """Linearise at the rows of `parts()`. With `replicas`, chunks take the devices in turn."""
        program = self.program("pieces", self._linearised(self.sites))

        def linearise(padded: tuple[Batch, int]) -> Chunk:
            rows, real = padded
            outputs, pieces = program(self._own, self._fixed, rows.pop("x"))
            chunk = Chunk(outputs, pieces, rows, real)
            return chunk if self.step is None else self.moved(chunk, self.step)

        each = replicas.on_devices if replicas else map
        return Chunks(lambda: each(linearise, (k for part in parts() for k in self._cut(part))))

    def as_steps(self, flat: np.ndarray) -> list[tf.Tensor]:
        """One or more flat changes in the weights, as each block's steps, [draw, in, out]."""
        steps = in_blocks(np.atleast_2d(flat).astype(self.network.dtype.name), self.shapes)
        return [tf.constant(each) for each in steps]

    def moved(self, chunk: Chunk, steps: list[tf.Tensor]) -> Chunk:
        """The chunk with the outputs that one step of the weights leads to."""
        program = self.program("moved", lambda *parts: moved_outputs(*parts)[:, 0])
        return chunk._replace(outputs=program(chunk.outputs, chunk.pieces, steps))

    def program(self, name: str, fn: Callable[..., Nest]) -> Callable[..., Nest]:
        """Trace `fn` without XLA, whose compile would cost more than a few runs save."""
        return self.network.cache.program((self._key, name, self.network.row_shape), fn, False)

    def _cut(self, part: Batch) -> Iterator[tuple[Batch, int]]:
        part, count = tf.nest.map_structure(np.asarray, part), length(part)
        size = self.many_rows if count >= _MANY_ROWS else self.rows
        for start in range(0, count, size):
            real = min(size, count - start)
            padded = np.minimum(start + np.arange(size), count - 1)
            yield take(part, slice(start, start + real) if real == size else padded), real

    def _plan(self) -> _Plan:
        network, width, sites = self.network, self.network.head.width, self._num_sites()
        row = take(network.data["x"], slice(1))
        traced = graphs.trace(self._linearised(sites), self._own, self._fixed, row)
        pieces = traced.structured_outputs[1]
        numbers = sum(math.prod(part.shape) for part in tf.nest.flatten(pieces))
        numbers += width * width // sites + sum(map(_block_numbers, pieces))
        what = f"One row's Jacobian, for {width:,} outputs,"
        require_memory(32.0 * numbers, what, 'Use weights="last_layer", or fit_vi.', on_device=True)
        most = min(_CHUNK_NUMBERS // numbers, network.weights.rows_a_pass)
        if sites == 1 and any(len(piece) != 2 and piece[-1].shape[2] > 1 for piece in pieces):
            # Each output has its own backward pass.
            most = min(most, network.weights.rows_a_pass // width)
        usual = _MOST_EXPENSIVE_ROWS if network.weights.is_expensive else _MOST_ROWS
        rows, many = (max(min(most, limit), 1) for limit in (usual, _MOST_OF_MANY_ROWS))
        return _Plan(sites, rows, many if many >= 2 * rows else rows, [*map(len, pieces)])

    def _num_sites(self) -> int:
        network, head = self.network, self.network.head
        sites, shapes = head.width // head.shape[-1], network.layout.schema.shapes
        # Any other likelihood may tie the sites together.
        stand_alone = all(shapes[k] == head.auxiliary_shape for k in network.learned_auxiliaries)
        if sites == 1 or head.width <= _FEW_OUTPUTS or head.family is None or not stand_alone:
            return 1

        def errors(own: list, fixed: Nest, x: Nest) -> Nest:
            return site_error(*_of_tensors(network, self._key[2], own, fixed), x, head.width, sites)

        x = take(network.data["x"], np.arange(_SITE_ROWS) % length(network.data["x"]))
        traced = graphs.trace(errors, self._own, self._fixed, x)
        if traced.structured_outputs is None:
            return 1
        found = without_tf32(traced)(self._own, self._fixed, x)
        return sites if np.all(found < _SITE_TOLERANCE) else 1

    def _linearised(self, sites: int) -> Callable:
        network, (_, joined, tensors) = self.network, self._key
        how: Nest = {"joined": joined, "sequential": network.weights.sequential, "sites": sites}

        def of_rows(own: list, fixed: Nest, x: Nest) -> tuple:
            return jacobian(
                *_of_tensors(network, tensors, own, fixed), x, network.head.width, **how
            )

        return of_rows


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


def _of_tensors(
    network: BayesianNetwork, tensors: tuple[int, ...], own: list, fixed: Nest
) -> tuple[Callable, list]:
    """The network as a function of some weight tensors and `x`, and those tensors."""

    def outputs(some: list, x: Nest) -> tf.Tensor:
        weights = keras_call.substitute(own, tensors, some)
        return network.outputs(dict(zip(network.weights.places, weights, strict=True)), x, fixed)

    return outputs, [own[at] for at in tensors]


def _block_numbers(piece: Piece) -> int:
    """The size of the blocks of the entries that a row looks up in an embedding."""
    if len(piece) != 3 or not has_entry_blocks(piece[0].shape[0], piece[2].shape[-1]):
        return 0
    return math.prod(piece[1].shape) * piece[2].shape[-1] ** 2
