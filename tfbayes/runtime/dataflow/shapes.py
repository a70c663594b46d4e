"""Nodes that only move numbers about. Chains of such moves are joined into one."""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from tfbayes.runtime.dataflow.node import Node, Shape, Unsupported, constant, make

# Moves are worked out on an array of indices, which must not take much memory.
_MOST_MOVED = 2**22


def reshape(x: Node, shape: Sequence[int]) -> Node:
    shape = tuple(shape)
    x = x.inputs[0] if x.op == "Reshape" else x
    if x.shape == shape:
        return x
    if x.value is not None:
        return constant(x.value.reshape(shape), x.dtype)
    if x.op == "Broadcast" and x.inputs[0].size == 1:
        return broadcast(reshape(x.inputs[0], ()), shape)
    if x.op == "Broadcast" and _long_axes(x.shape) == _long_axes(shape):
        pairs = zip(aligned(x.inputs[0], len(x.shape)), x.shape, strict=True)
        own = iter([size for size, whole in pairs if whole != 1])
        return broadcast(reshape(x.inputs[0], [1 if k == 1 else next(own) for k in shape]), shape)
    return make("Reshape", [x], shape, x.dtype)


def _long_axes(shape: Shape) -> list[int]:
    return [size for size in shape if size != 1]


def aligned(x: Node, rank: int) -> Shape:
    """The shape of `x` as it broadcasts against a tensor of this rank."""
    return (1,) * (rank - len(x.shape)) + x.shape


def broadcast(x: Node, shape: Sequence[int]) -> Node:
    x = unbroadcast(x)
    if aligned(x, len(shape)) == tuple(shape):
        return reshape(x, shape)
    return make("Broadcast", [x], shape, x.dtype)


def unbroadcast(x: Node) -> Node:
    return x.inputs[0] if x.op == "Broadcast" else x


def gather(x: Node, indices: Node) -> Node:
    return make("Gather", [x, indices], indices.shape + x.shape[1:], x.dtype)


def places_in(parts: Sequence[Node]) -> list[np.ndarray]:
    """The place of each entry of the parts, once they are flattened and joined."""
    ends = np.cumsum([0, *(each.size for each in parts)])
    if ends[-1] > _MOST_MOVED:
        raise Unsupported("a rearrangement of a very large tensor")
    spans = zip(ends, ends[1:], parts, strict=False)
    return [np.arange(*span, dtype=np.int32).reshape(each.shape) for *span, each in spans]


def rearrange(parts: Sequence[Node], places: np.ndarray) -> Node:
    """The tensor whose entries are those at `places` in the flattened and joined `parts`."""
    if not places.size:
        return constant(np.zeros(places.shape), parts[0].dtype)
    starts: dict[Node, int] = {}
    origins = np.concatenate([_origins(each, starts) for each in parts])[places.ravel()]
    sources, firsts = [*starts], np.array([*starts.values()])
    owners = np.searchsorted(firsts, origins, "right") - 1
    # In the order of their first use, so that a mere joining needs no gather.
    used = owners[np.sort(np.unique(owners, return_index=True)[1])]
    new_firsts = np.zeros_like(firsts)
    new_firsts[used] = np.cumsum([0, *(sources[at].size for at in used)])[:-1]
    flat = [reshape(sources[at], [sources[at].size]) for at in used]
    return reshape(_taken(_joined(flat), origins + (new_firsts - firsts)[owners]), places.shape)


def transposed(x: Node, order: Sequence[int]) -> Node:
    long_axes = [at for at in order if x.shape[at] != 1]
    if long_axes == sorted(long_axes):
        return reshape(x, [x.shape[at] for at in order])
    return rearrange([x], places_in([x])[0].transpose(order))


def _origins(x: Node, starts: dict[Node, int]) -> np.ndarray:
    """Where each entry of `x` was computed, among sources that are added to `starts`."""
    if x.op == "Concat":
        return np.concatenate([_origins(each, starts) for each in x.inputs])
    if x.op == "Reshape":
        return _origins(x.inputs[0], starts)
    if x.op == "Broadcast":
        inner = _origins(x.inputs[0], starts).reshape(x.inputs[0].shape)
        return np.broadcast_to(inner, x.shape).ravel()
    if (places := fixed_places(x)) is not None:
        return _origins(x.inputs[0], starts)[places]
    if x.size and x not in starts:
        starts[x] = sum(each.size for each in starts)
    return starts.get(x, 0) + places_in([x])[0].ravel()


def fixed_places(x: Node) -> np.ndarray | None:
    """The entries that a slice or a fixed gather takes from a vector. None for other nodes."""
    if x.op == "Slice":
        return np.arange(x.detail, x.detail + x.size)
    return x.inputs[1].value if x.op == "Take" else None


def _joined(vectors: list[Node]) -> Node:
    if len(vectors) == 1:
        return vectors[0]
    if all(each.value is not None for each in vectors):
        return constant(np.concatenate([each.value for each in vectors]), vectors[0].dtype)
    return make("Concat", vectors, [sum(each.size for each in vectors)], vectors[0].dtype)


def _taken(x: Node, places: np.ndarray) -> Node:
    if x.value is not None:
        return constant(x.value[places], x.dtype)
    if x.size == 1:
        return broadcast(x, places.shape)
    if np.any(np.diff(places) != 1):
        return make("Take", [x, constant(places, tf.int32)], places.shape, x.dtype)
    return x if len(places) == x.size else make("Slice", [x], places.shape, x.dtype, int(places[0]))
