"""The Jacobians of a network's outputs in its weights, as the pieces of `gauss_newton`.

Where a weight's only use is a dense product, a convolution, a bias or lookups, its Jacobian is made
from that op's input and the gradient at its output. One batched backward pass for each output
serves all such weights, and no layer need be patched. Any other is differentiated row by row.

If each pixel or step of the outputs depends on those ops only at that same site, as after a last
layer, one backward pass for each channel serves all the sites.
"""

import logging
from collections.abc import Callable, Sequence

import tensorflow as tf

from tfbayes.annotations import Nest
from tfbayes.ops.networks.gauss_newton import Piece, matrix_shape, pulled_back, whole

Network = Callable[[list[tf.Tensor], Nest], tf.Tensor]
_Weights = Sequence[tf.Tensor]
# A number of rows that no other axis is likely to have.
_PROBE_ROWS = 13
# A shorter embedding has its Jacobian in full, so that its entries can be correlated.
_LONG_TABLE = 256
# The most outputs whose backward passes are written out one by one.
_MOST_UNROLLED = 32
# Ops that hold a graph of their own, whose gradient cannot be vectorised.
_NESTING = ("While", "If", "Case", "PartitionedCall")


def jacobian(
    fn: Network,
    weights: _Weights,
    x: Nest,
    width: int,
    *,
    joined: bool,
    sequential: bool,
    sites: int = 1,
) -> tuple[tf.Tensor, list[Piece]]:
    """The outputs of `fn(weights, x)` as [row, width], and each weight's Jacobian. Needs a graph.

    Args:
        joined: Return one piece, in which all weights make a matrix of one row.
        sequential: Loop over rows and outputs. Recurrent layers cannot be vectorised.
        sites: The pixels or steps of a row, if `site_error` shows that they can share a pass.
    """

    def is_for_users(record: logging.LogRecord) -> bool:
        """TensorFlow logs a note to its own developers for each op that it maps by a loop."""
        return "uses a while_loop" not in record.getMessage()

    tf.get_logger().addFilter(is_for_users)
    try:
        own = [tf.identity(weight) for weight in weights]
        outputs = tf.reshape(fn(own, x), [-1, width])
        if sites > 1:
            pieces = _by_site(outputs, own, sites)
        else:
            # Row by row, a long table's gradient would be as large as the table for every row.
            unrolled = sequential and width <= _MOST_UNROLLED and any(map(_lookups, own))
            places = _used_once(fn, weights, x)
            if sequential and not unrolled:
                places = [at for at in places if not _feeds_a_nested_graph(own[at])]
            pieces = _from_uses(outputs, own, places, unrolled)
        if rest := [at for at in range(len(own)) if at not in pieces]:
            found = _row_by_row(fn, weights, rest, x, width, sequential)
            pieces |= dict(zip(rest, found, strict=True))
    finally:
        tf.get_logger().removeFilter(is_for_users)
    ordered = [pieces[at] for at in range(len(own))]
    return outputs, [(tf.concat(list(map(_as_one_row, ordered)), -1),)] if joined else ordered


def site_error(fn: Network, weights: _Weights, x: Nest, width: int, sites: int) -> tf.Tensor | None:
    """The relative error of each weight's Jacobian by site, or None if the ops do not allow one.

    They are set against the true gradient of a random sum of the outputs at `x`. Needs a graph.
    """
    own = [tf.identity(weight) for weight in weights]
    outputs = tf.reshape(fn(own, x), [-1, width])
    for weight in own:
        sizes = [op.outputs[0].shape[:-1].num_elements() for op in _plain_ops(weight)]
        is_by_site = len(set(sizes)) == 1 and sum(sizes) == outputs.shape[0] * sites
        if not is_by_site or _feeds_a_nested_graph(weight):
            return None
    pieces, errors = _by_site(outputs, own, sites), []
    direction = tf.random.stateless_normal(outputs.shape, (0, 0), dtype=outputs.dtype)
    exact = tf.gradients(outputs, own, direction, unconnected_gradients="zero")
    for at, gradient in enumerate(exact):
        gap = tf.reshape(pulled_back(pieces[at], direction), gradient.shape) - gradient
        errors.append(tf.norm(gap) / tf.norm(gradient))
    return tf.stack(errors)


def _feeds_a_nested_graph(weight: tf.Tensor) -> bool:
    seen, waiting = set(), weight.consumers()
    while waiting:
        if (op := waiting.pop()) not in seen:
            seen.add(op)
            waiting += [user for output in op.outputs for user in output.consumers()]
    return any(op.type.endswith(_NESTING) for op in seen)


def _as_one_row(piece: Piece) -> tf.Tensor:
    full = whole(piece)
    return tf.reshape(full, [-1, full.shape[1], 1, full.shape[2] * full.shape[3]])


def _used_once(fn: Network, weights: _Weights, x: Nest) -> list[int]:
    """The indices of weights whose only use has rows as its first axis. These ops never run."""
    own = [tf.identity(weight) for weight in weights]
    fn(own, tf.nest.map_structure(lambda part: tf.gather(part, [0] * _PROBE_ROWS), x))
    uses = enumerate(map(_uses, own))
    return [at for at, ops in uses if {op.outputs[0].shape[0] for op in ops} == {_PROBE_ROWS}]


def _uses(weight: tf.Tensor) -> list[tf.Operation]:
    """The ops from which the weight's Jacobian can be made, if there are such."""
    return [op] if (op := _only_op(weight)) else _lookups(weight)


def _lookups(weight: tf.Tensor) -> list[tf.Operation]:
    """The ops of a long table, if they all gather whole entries of it."""

    def is_lookup(op: tf.Operation) -> bool:
        if op.type != "GatherV2" or op.get_attr("batch_dims") or not op.inputs[1].shape.rank:
            return False
        return tf.get_static_value(op.inputs[2]) == 0 and op.inputs[1].shape[1:].is_fully_defined()

    uses = [op for op in weight.consumers() if op.type != "Shape"]
    is_table = weight.shape.rank == 2 and weight.shape[0] > _LONG_TABLE
    return uses if is_table and all(map(is_lookup, uses)) else []


def _only_op(weight: tf.Tensor) -> tf.Operation | None:
    ops = _plain_ops(weight)
    return ops[0] if len(ops) == 1 else None


def _plain_ops(weight: tf.Tensor) -> list[tf.Operation]:
    """The weight's ops in order, if each is a dense product, a convolution or a bias's addition."""
    ops, waiting = [], [weight]
    while waiting:
        for op in (given := waiting.pop()).consumers():
            if op.type in ("Reshape", "ExpandDims", "Squeeze"):
                waiting.append(op.outputs[0])
            elif _is_plain(op, given, matrix_shape(weight.shape)):
                ops.append(op)
            else:
                return []
    return sorted(ops, key=weight.graph.get_operations().index) if len(ops) > 1 else ops


def _is_plain(op: tf.Operation, given: tf.Tensor, shape: tuple[int, int]) -> bool:
    if op.type not in ("MatMul", "BatchMatMulV2", "Conv2D", "BiasAdd", "AddV2"):
        return False
    if op.inputs[1] is not given or not given.shape.is_fully_defined():
        return False
    if matrix_shape(given.shape) != shape or op.outputs[0].shape[1:].num_elements() is None:
        return False
    if op.type == "MatMul":
        return not (op.get_attr("transpose_a") or op.get_attr("transpose_b"))
    if op.type == "BatchMatMulV2":
        return given.shape.rank == 2 and not (op.get_attr("adj_x") or op.get_attr("adj_y"))
    if op.type != "AddV2" and op.get_attr("data_format") != b"NHWC":
        return False
    if op.type == "Conv2D":
        return op.inputs[0].shape[-1] == given.shape[2] and op.get_attr("padding") != b"EXPLICIT"
    return shape == (1, op.outputs[0].shape[-1]) and op.outputs[0].shape.rank > 1


def _from_uses(
    outputs: tf.Tensor, own: list[tf.Tensor], places: list[int], unrolled: bool
) -> dict[int, Piece]:
    uses = {at: ops for at in places if (ops := _uses(own[at]))}
    by_op = _slopes(outputs, uses, 1, unrolled) if uses else {}
    return {
        at: _table_piece(ops, by_op) if ops[0].type == "GatherV2" else _piece(ops[0], by_op[ops[0]])
        for at, ops in uses.items()
    }


def _by_site(outputs: tf.Tensor, own: list[tf.Tensor], sites: int) -> dict[int, Piece]:
    """Pieces with a row for each site. `TimeDistributed` gives a weight an op for each step."""
    uses, channels = dict(enumerate(map(_plain_ops, own))), outputs.shape[1] // sites
    by_op = _slopes(outputs, uses, sites, False)
    pieces: dict[int, Piece] = {}
    for at, ops in uses.items():
        slopes = tf.stack([by_op[op] for op in ops], 2)
        slopes = tf.transpose(tf.reshape(slopes, [channels, -1, slopes.shape[-1]]), [1, 0, 2])
        if "Add" in ops[0].type:
            pieces[at] = (slopes[:, :, None],)
        else:
            inputs = tf.stack([_multiplied(op) for op in ops], 1)
            pieces[at] = tf.reshape(inputs, [-1, inputs.shape[-1]]), slopes
    return pieces


def _slopes(
    outputs: tf.Tensor, uses: dict[int, list[tf.Operation]], sites: int, unrolled: bool
) -> dict[tf.Operation, tf.Tensor]:
    """At each op's output, the gradient of each channel's sum over the sites, channels first."""
    sources = [op.outputs[0] for ops in uses.values() for op in ops]

    def slopes_of(unit: tf.Tensor) -> list[tf.Tensor]:
        direction = tf.broadcast_to(unit, tf.shape(outputs))
        slopes = tf.gradients(outputs, sources, direction, unconnected_gradients="zero")
        return [tf.convert_to_tensor(each) for each in slopes]

    channels = outputs.shape[1] // sites
    units = tf.tile(tf.eye(channels, dtype=outputs.dtype), [1, sites])
    if unrolled or channels == 1:
        slopes = [tf.stack(each) for each in zip(*map(slopes_of, tf.unstack(units)), strict=True)]
    else:
        slopes = tf.vectorized_map(slopes_of, units, warn=False)
    pairs = zip(slopes, sources, strict=True)
    return {y.op: tf.ensure_shape(each, [channels, *y.shape]) for each, y in pairs}


def _table_piece(ops: list[tf.Operation], by_op: dict[tf.Operation, tf.Tensor]) -> Piece:
    """An embedding's Jacobian, from the gradients at its lookups, [output, row, ..., unit]."""
    (length, units), width = ops[0].inputs[0].shape, by_op[ops[0]].shape[0]
    counts = {op: op.inputs[1].shape[1:].num_elements() for op in ops}
    ids = [tf.reshape(tf.cast(op.inputs[1], tf.int32), [-1, k]) for op, k in counts.items()]
    slopes = [tf.reshape(by_op[op], [width, -1, k, units]) for op, k in counts.items()]
    ids, slopes = tf.concat(ids, 1), tf.transpose(tf.concat(slopes, 2), [1, 2, 0, 3])
    # The slopes of an id that a row repeats are added up at its first place in sorted order.
    ordered, count = tf.sort(ids, 1), sum(counts.values())
    first = tf.searchsorted(ordered, ids) + count * tf.range(tf.shape(ids)[0])[:, None]
    merged = tf.math.unsorted_segment_sum(slopes, first, tf.size(ids))
    merged = tf.transpose(tf.reshape(merged, [-1, count, width, units]), [0, 2, 1, 3])
    return tf.zeros([length, 0], merged.dtype), ordered, merged


def _piece(op: tf.Operation, slopes: tf.Tensor) -> Piece:
    """A weight's Jacobian, from the gradients at its op's output, [output, row, ..., unit]."""
    width, units = slopes.shape[0], slopes.shape[-1]
    if op.type == "MatMul":
        return op.inputs[0], tf.transpose(slopes, [1, 0, 2])
    places = slopes.shape[2:-1].num_elements()
    slopes = tf.reshape(slopes, [width, -1, places, units])
    if "Add" in op.type:
        return (tf.transpose(tf.reduce_sum(slopes, 2, keepdims=True), [1, 0, 2, 3]),)
    inputs = _multiplied(op)
    return (
        tf.einsum("npi,cnpo->ncio", tf.reshape(inputs, [-1, places, inputs.shape[-1]]), slopes),
    )


def _multiplied(op: tf.Operation) -> tf.Tensor:
    """What a kernel, as a matrix, is multiplied by: for a convolution, the input's patches."""
    if op.type != "Conv2D":
        return op.inputs[0]
    size, strides = [1, *op.inputs[1].shape[:2], 1], op.get_attr("strides")
    if max(*size, *strides) == 1:
        return op.inputs[0]
    geometry = strides, op.get_attr("dilations"), op.get_attr("padding")
    return tf.image.extract_patches(op.inputs[0], size, *geometry)


def _row_by_row(
    fn: Network, weights: _Weights, places: list[int], x: Nest, width: int, looped: bool
) -> list[Piece]:
    def of_output(row: Nest, direction: tf.Tensor) -> list[Piece]:
        every = [tf.identity(weight) for weight in weights]
        outputs = fn(every, tf.nest.map_structure(lambda part: part[None], row))
        own = [every[at] for at in places]
        uses = [op if op and op.type == "MatMul" else None for op in map(_only_op, own)]
        products = [op if op and op.inputs[0].shape[0] == 1 else None for op in uses]
        sources = [op.outputs[0] if op else w for op, w in zip(products, own, strict=True)]
        outputs = tf.reshape(outputs, [width])
        slopes = tf.gradients(outputs, sources, direction, unconnected_gradients="zero")
        return [
            (op.inputs[0][0], slope[0]) if op else (tf.reshape(slope, matrix_shape(weight.shape)),)
            for op, slope, weight in zip(products, slopes, own, strict=True)
        ]

    def of_row(row: Nest) -> list[Piece]:
        units = tf.eye(width, dtype=weights[0].dtype)
        pieces = _map(lambda unit: of_output(row, unit), units, looped)
        return [piece if len(piece) == 1 else (piece[0][0], piece[1]) for piece in pieces]

    return _map(of_row, x, looped)


def _map(fn: Callable[[Nest], Nest], rows: Nest, sequential: bool) -> Nest:
    if not sequential:
        return tf.vectorized_map(fn, rows, warn=False)
    spec = tf.nest.map_structure(lambda part: tf.TensorSpec(part.shape[1:], part.dtype), rows)
    one = tf.function(fn, autograph=False).get_concrete_function(spec)
    outputs = tf.nest.map_structure(tf.TensorSpec.from_tensor, one.structured_outputs)
    return tf.map_fn(one, rows, fn_output_signature=outputs)
