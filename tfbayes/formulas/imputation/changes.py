"""How a row's arrays change as its gaps take other values than those that stand in for them.

The change is a sum over the sets of gappy columns that a term multiplies. For each set and array,
`x` holds that set's own part of the change at every combination of the columns' nodes.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import pandas as pd
import tensorflow as tf

from tfbayes.annotations import Nest
from tfbayes.formulas.imputation.gappy import Gappy
from tfbayes.formulas.terms.term import Arrays
from tfbayes.runtime.memory import require_memory

_MARK = "\nchange "
# Works out the arrays of numbers at some rows.
Reader = Callable[[pd.DataFrame], Arrays]


def tabulated(
    read: Reader, frame: pd.DataFrame, rows: np.ndarray, gappy: Sequence[Gappy], together: tuple
) -> Arrays:
    """The changes as [row, node, ...], for the `rows` that lack all the columns at `together`."""
    own = [gappy[place] for place in together]
    shape = [len(each.nodes) + 1 for each in own]  # The row's own value comes last.
    width = sum(np.size(each) for each in read(frame.iloc[:1]).values())
    what = f"Following the terms in {[each.name for each in own]} through their gaps"
    remedy = 'Use simpler terms in those columns, or missing="drop".'
    require_memory(32.0 * len(frame) * math.prod(shape) * width, what, remedy)
    table = frame.iloc[rows.repeat(math.prod(shape))].reset_index(drop=True)
    for each, nodes in zip(own, np.indices(shape), strict=True):
        nodes, values = np.tile(nodes.ravel(), len(rows)), table[each.name].to_numpy(object, True)
        is_node = nodes < len(each.nodes)
        values[is_node] = each.nodes[nodes[is_node]]
        table[each.name] = values.astype(float if each.nodes.dtype.kind in "biuf" else object)
    found = {}
    for name, values in read(table).items():
        change = values.reshape(len(rows), *shape, *values.shape[1:])
        for axis, size in enumerate(shape, 1):
            change = np.subtract(*np.split(change, [size - 1], axis))
        if change.any():
            whole = np.zeros((len(frame), math.prod(np.subtract(shape, 1)), *values.shape[1:]))
            whole[rows] = change.reshape(len(rows), *whole.shape[1:])
            found[f"{_MARK}{','.join(map(str, together))} {name}"] = whole
    return found


def parts(x: Arrays, gappy: Sequence[Gappy], values: Sequence[Nest]) -> Iterator[tuple]:
    """For each change in `x`: its array's name, itself, and the nodes' weights at these values."""
    weights = functools.cache(lambda place: gappy[place].weights(values[place]))
    for key in sorted(key for key in x if key.startswith(_MARK)):
        together, name = key.removeprefix(_MARK).split(" ", 1)
        yield name, x[key], functools.reduce(_product, map(weights, map(int, together.split(","))))


def of_design(x: Arrays, key: str) -> Arrays:
    """Only the changes of the arrays whose names start with `key`."""
    return {
        k: v for k, v in x.items() if k.startswith(_MARK) and k.split(" ", 2)[2].startswith(key)
    }


def _product(one: tf.Tensor, other: tf.Tensor) -> tf.Tensor:
    return tf.reshape(one[..., None] * other[..., None, :], [*one.shape[:-1], -1])


def completed(x: Arrays, gappy: Sequence[Gappy], values: Sequence[Nest]) -> Arrays:
    """Graph code for the arrays where each column's gaps have its `values`, one for each row."""
    found = {name: value for name, value in x.items() if not name.startswith(_MARK)}
    for name, change, weights in parts(x, gappy, values):
        weights = weights[..., None] if len(change.shape) == 3 else weights
        found[name] = found[name] + tf.reduce_sum(weights * change, 1)
    return found
