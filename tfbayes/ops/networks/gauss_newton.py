"""Gauss-Newton curvature and predictive covariance, from the Jacobians of a network's outputs.

Each weight tensor is seen as a matrix, [in, out], with `out` its last axis. Its Jacobian is a
`Piece`: either `(whole,)`, of shape [row, output, in, out], or, for the kernel of a dense layer,
the factors `(inputs, slopes)` of its outer product, of shapes [row, in] and [row, output, out].
The factors are what lets a million weights and a hundred outputs fit in memory.

A long embedding's piece is `(table, ids, slopes)`: an empty tensor of shape [in, 0], the entries
that each row looks up, as [row, lookup], and their slopes, as [row, output, lookup, out]. An id
that a row repeats has all its slope at one lookup.

Where the outputs come by pixel or by step, a piece may have a row for each such *site* of each row,
and the site's channels as its outputs.

The Kronecker form is EKFAC, of George et al. (2018), "Fast approximate natural gradient descent in
a Kronecker-factored eigenbasis": the curvature's exact diagonal, in a basis that is a product.
"""

from collections.abc import Sequence

import tensorflow as tf

from tfbayes.annotations import Nest

Piece = tuple[tf.Tensor, ...]
# One weight tensor's covariance: `sd`, [in, out], and the bases `left` and `right`, each left out
# if it is the identity. A draw is left @ (sd * noise) @ right'. In place of those bases:
# - an embedding may have `entries`, [in, out, out], a right basis for each of its entries;
# - one block of all the weights may have the prior's `scales`, [1, out], of which only the shares
#   `kept` are left along a few orthonormal `directions`, [out, rank].
Block = dict[str, Nest]


def matrix_shape(shape: Sequence[int]) -> tuple[int, int]:
    dims = tf.TensorShape(shape)
    return (dims[:-1].num_elements(), dims[-1]) if dims.rank else (1, 1)


def whole(piece: Piece) -> tf.Tensor:
    """The Jacobian in full, as [row, output, in, out]."""
    if len(piece) == 3:
        table, ids, slopes = piece
        chosen = tf.one_hot(ids, table.shape[0], dtype=slopes.dtype)
        return tf.einsum("nki,ncko->ncio", chosen, slopes)
    return piece[0] if len(piece) == 1 else piece[0][:, None, :, None] * piece[1][:, :, None]


def weigh(piece: Piece, roots: tf.Tensor) -> Piece:
    """R'J, where RR', [row, output, output], is the likelihood's curvature in the outputs."""
    if roots.shape[1] == 1:
        return *piece[:-1], tf.reshape(roots, [-1, *[1] * (piece[-1].shape.rank - 1)]) * piece[-1]
    if len(piece) == 2:
        return piece[0], tf.matmul(roots, piece[1], transpose_a=True)
    return *piece[:-1], tf.einsum("nck,ncio->nkio", roots, piece[-1])


def rotate(piece: Piece, block: Block) -> Piece:
    """The Jacobian in the block's basis."""
    *inputs, slopes = (whole(piece),) if len(piece) == 3 and "left" in block else piece
    if "directions" in block:
        slopes = slopes * block["scales"]
        along = tf.tensordot(slopes, block["directions"], 1) * (1 - block["kept"])
        slopes -= tf.tensordot(along, tf.transpose(block["directions"]), 1)
    if "entries" in block and inputs:
        slopes = tf.einsum("ncko,nkop->nckp", slopes, tf.gather(block["entries"], inputs[1]))
    elif "entries" in block:
        slopes = tf.einsum("ncio,iop->ncip", slopes, block["entries"])
    if "right" in block:
        slopes = tf.tensordot(slopes, block["right"], 1)
    if "left" in block and inputs:
        inputs = [tf.matmul(inputs[0], block["left"])]
    elif "left" in block:
        slopes = tf.einsum("ncio,ij->ncjo", slopes, block["left"])
    return *inputs, slopes


def diagonal(piece: Piece) -> tf.Tensor:
    """The diagonal of J'J, as [in, out]."""
    squares = tf.reduce_sum(tf.square(piece[-1]), 1)
    if len(piece) == 2:
        return tf.matmul(tf.square(piece[0]), squares, transpose_a=True)
    if len(piece) == 3:
        return _by_entry(squares, piece)
    return tf.reduce_sum(squares, 0)


def entry_blocks(piece: Piece) -> tf.Tensor:
    """For each entry of an embedding, its block of J'J, as [in, out, out]."""
    slopes = tf.transpose(piece[2], [0, 2, 1, 3])
    if slopes.shape[2] == 1:  # Many tiny matrix products are slower than this.
        return _by_entry(tf.linalg.matrix_transpose(slopes) * slopes, piece)
    return _by_entry(tf.matmul(slopes, slopes, transpose_a=True), piece)


def used_entries(piece: Piece) -> tuple[tf.Tensor, Piece]:
    """The entries of an embedding that are looked up, and its piece as a table of those alone."""
    ids, places = tf.unique(tf.reshape(piece[1], [-1]))
    table = tf.zeros([tf.size(ids), 0], piece[2].dtype)
    return ids, (table, tf.reshape(places, tf.shape(piece[1])), piece[2])


def _by_entry(values: tf.Tensor, piece: Piece) -> tf.Tensor:
    return tf.math.unsorted_segment_sum(values, piece[1], tf.shape(piece[0])[0])


def pulled_back(piece: Piece, slopes: tf.Tensor) -> tf.Tensor:
    """J'v summed over the rows, as [in, out], for a gradient v in the outputs."""
    slopes = tf.reshape(slopes, [-1, piece[-1].shape[1], *[1] * (piece[-1].shape.rank - 2)])
    summed = tf.reduce_sum(slopes * piece[-1], 1)
    if len(piece) == 2:
        return tf.matmul(piece[0], summed, transpose_a=True)
    return _by_entry(summed, piece) if len(piece) == 3 else tf.reduce_sum(summed, 0)


def partial_trace(piece: Piece, side: str) -> tf.Tensor:
    """J'J traced over the other side. Its eigenvectors are the "left" or the "right" basis."""
    if len(piece) != 2:
        rows = tf.linalg.matrix_transpose(whole(piece)) if side == "left" else piece[-1]
    elif side == "left":
        rows = piece[0] * tf.sqrt(tf.reduce_sum(tf.square(piece[1]), [1, 2]))[:, None]
    else:
        rows = piece[1] * tf.norm(piece[0], axis=1)[:, None, None]
    rows = tf.reshape(rows, [-1, rows.shape[-1]])
    return tf.matmul(rows, rows, transpose_a=True)


def output_covariance(pieces: Sequence[Piece], blocks: Sequence[Block]) -> tf.Tensor:
    """J Σ J' for each row, of shape [row, output, output]."""
    terms = []
    for piece, block in zip(pieces, blocks, strict=True):
        *inputs, slopes = rotate(piece, block)
        if len(inputs) == 1:
            variance = tf.matmul(tf.square(inputs[0]), tf.square(block["sd"]))
            root = slopes * tf.sqrt(variance)[:, None]
        else:
            sd = tf.gather(block["sd"], inputs[1])[:, None] if inputs else block["sd"]
            root = tf.reshape(slopes * sd, [-1, slopes.shape[1], slopes.shape[2:].num_elements()])
        terms.append(tf.matmul(root, root, transpose_b=True))
    return tf.add_n(terms)


def output_shifts(pieces: Sequence[Piece], steps: Sequence[tf.Tensor]) -> tf.Tensor:
    """J δ, of shape [row, draw, output], for steps δ of shapes [draw, in, out]."""
    return tf.add_n([_shift(piece, step) for piece, step in zip(pieces, steps, strict=True)])


def moved_outputs(
    outputs: tf.Tensor, pieces: Sequence[Piece], steps: Sequence[tf.Tensor]
) -> tf.Tensor:
    """The linearised outputs, [row, draw, width], after steps of shapes [draw, in, out]."""
    shifts, width = output_shifts(pieces, steps), outputs.shape[-1]
    count, channels = steps[0].shape[0], pieces[0][-1].shape[1]
    shifts = tf.transpose(
        tf.reshape(shifts, [-1, width // channels, count, channels]), [0, 2, 1, 3]
    )
    return outputs[:, None] + tf.reshape(shifts, [-1, count, width])


def output_root(pieces: Sequence[Piece], blocks: Sequence[Block]) -> tf.Tensor:
    """Z, [output, weight], where ZZ' is the covariance of the outputs of all the pieces' rows."""
    roots = [whole(rotate(k, block)) * block["sd"] for k, block in zip(pieces, blocks, strict=True)]
    return tf.concat([tf.reshape(k, [-1, k.shape[2:].num_elements()]) for k in roots], 1)


def _shift(piece: Piece, step: tf.Tensor) -> tf.Tensor:
    if len(piece) == 1:
        return tf.einsum("ncio,sio->nsc", piece[0], step)
    if len(piece) == 2:
        return tf.einsum("nso,nco->nsc", tf.einsum("ni,sio->nso", piece[0], step), piece[1])
    _, ids, slopes = piece  # A draw at a time, since long rows look up more than the table holds.
    shifts = tf.map_fn(lambda each: tf.einsum("ncko,nko->nc", slopes, tf.gather(each, ids)), step)
    return tf.transpose(shifts, [1, 0, 2])


def symmetric_root(matrices: tf.Tensor) -> tf.Tensor:
    """The symmetric square root, ignoring negative eigenvalues. It has no arbitrary signs."""
    values, vectors = tf.linalg.eigh(tf.cast(matrices, tf.float64))
    scaled = vectors * tf.sqrt(tf.nn.relu(values))[..., None, :]
    return tf.cast(tf.matmul(scaled, vectors, transpose_b=True), matrices.dtype)


def shifted_outputs(mean: tf.Tensor, covariance: tf.Tensor, z: tf.Tensor, quick: bool) -> tf.Tensor:
    """Gaussian outputs, [row, output, draw], from standard normal `z` of shape [draw, channel].

    If the covariance is by site, the draws are right for each site, and not for several jointly.
    """
    root = triangular_root(covariance) if quick else symmetric_root(covariance)
    shifts = tf.matmul(tf.reshape(root, [-1, z.shape[1]]), z, transpose_b=True)
    return mean[..., None] + tf.reshape(shifts, [-1, mean.shape[1], z.shape[0]])


def triangular_root(matrices: tf.Tensor) -> tf.Tensor:
    """A Cholesky factor, with jitter against rounding. It is much faster than `symmetric_root`."""
    size = tf.linalg.trace(matrices)[..., None, None]
    unit = tf.eye(matrices.shape[-1], dtype=matrices.dtype)
    return tf.linalg.cholesky(tf.math.divide_no_nan(matrices, size) + 1e-5 * unit) * tf.sqrt(size)
