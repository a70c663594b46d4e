"""Operations on nests of arrays or tensors whose first axis counts the rows."""

import math
from collections.abc import Iterable

import numpy as np
import tensorflow as tf

from tfbayes.annotations import Nest
from tfbayes.diagnostics import statistics
from tfbayes.errors import ModelError

# Encoded rows, by name: "x", "y", and whichever of the other `ROW_KEYS` apply.
Batch = dict[str, Nest]
ROW_KEYS = ("x", "y", "row_weights", "soft_labels", "above", "below", "upper", "entry")
_MOST_COPIES = 2**14


def batch_of(data: dict[str, Nest]) -> Batch:
    """The rows in a model's data, without its constants."""
    return {key: data[key] for key in ROW_KEYS if key in data}


def length(rows: Nest) -> int:
    return tf.nest.flatten(rows)[0].shape[0]


def as_arrays(rows: Nest) -> Nest:
    return tf.nest.map_structure(np.asarray, rows)


def num_bytes(rows: Nest) -> int:
    return sum(part.nbytes for part in tf.nest.flatten(rows))


def row_bytes(rows: Nest) -> int:
    return num_bytes(as_arrays(take(rows, slice(1))))


def row_weights(rows: Batch) -> np.ndarray:
    return np.asarray(rows.get("row_weights", np.ones(length(rows))), np.float64)


def censored_sides(rows: Batch) -> np.ndarray:
    """1 for a row whose truth lies above `y`, -1 for one below, and otherwise 0."""
    above, below = (
        np.asarray(rows.get(k, np.zeros(length(rows))), int) for k in ("above", "below")
    )
    return above - below


def take(rows: Nest, which: int | slice | np.ndarray | tf.Tensor) -> Nest:
    def of_part(part: Nest) -> Nest:
        is_gather = isinstance(part, tf.Tensor) and not isinstance(which, slice)
        return tf.gather(part, which) if is_gather else part[which]

    return tf.nest.map_structure(of_part, rows)


def some_rows(rows: Nest, count: int) -> Nest:
    """Up to `count` rows, at even intervals."""
    return take(rows, slice(None, None, math.ceil(length(rows) / count)))


def require_some_weight(weights: np.ndarray) -> None:
    if not weights.any():
        raise ModelError("Every row has a weight of 0. Give some rows a positive one.")


def unweighted(rows: Batch) -> Batch:
    """Resample weighted rows to equal weights. A whole weight gives that many copies."""
    if "row_weights" not in rows:
        return rows
    require_some_weight(weights := row_weights(rows))
    count = int(np.clip(round(weights.sum()), len(weights), max(len(weights), _MOST_COPIES)))
    rest = {key: value for key, value in rows.items() if key != "row_weights"}
    return take(rest, statistics.resample(weights, count))


def joined(parts: Iterable[Nest]) -> Nest:
    return tf.nest.map_structure(lambda *each: np.concatenate(each), *parts)


def hashes(rows: Nest) -> np.ndarray:
    """A 64-bit hash of each row's contents."""
    total = np.zeros(length(rows), np.uint64)
    with tf.device("CPU"):
        for part in tf.nest.flatten(as_arrays(rows)):
            if part.size:
                own = tf.fingerprint(part).numpy().view(np.uint64)[:, 0]
                total = total * np.uint64(0x9E3779B97F4A7C15) + own
    return total
