"""Calling a user's NumPy or SciPy code from a graph."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from tfbayes.annotations import Nest
from tfbayes.errors import FunctionError, ModelError
from tfbayes.runtime.compiled import rehearsal
from tfbayes.runtime.memory import is_out_of_memory, out_of_memory


def called_from_graph(
    fn: Callable[..., Nest], example: Nest, shared: tuple, name: str, batched: bool
) -> Callable[..., Nest]:
    """A batched graph op that calls `fn` on NumPy arrays or, if it needs them, eager tensors."""
    failure = None
    for convert in (lambda value: np.asarray(value)[()], tf.convert_to_tensor):
        try:
            result = fn(*tf.nest.map_structure(convert, (example, *shared)))
            first = _as_arrays(result)
            # TensorFlow code that runs only on NumPy input has a fault, such as a wrong dtype.
            if convert is tf.convert_to_tensor or not any(
                map(tf.is_tensor, tf.nest.flatten(result))
            ):
                break
        except Exception as error:
            rehearsal.refuse_bad_index(error, name)
            if is_out_of_memory(error):
                raise ModelError(out_of_memory(name, error)) from error
            failure = error
    else:
        raise FunctionError(
            f"{name} failed at the starting point with {type(failure).__name__}: {failure}\n"
            "Check that it takes the structure and shapes that it is given, and that its "
            f"constants have their dtype, {tf.nest.flatten(example)[0].dtype.name}."
        ) from failure
    shapes = [part.shape[1:] if batched else part.shape for part in tf.nest.flatten(first)]
    num_parts = len(tf.nest.flatten(example))

    def on_host(*flat: np.ndarray) -> list[np.ndarray]:
        parts, rest = flat[:num_parts], tf.nest.pack_sequence_as(shared, flat[num_parts:])
        rest = tf.nest.map_structure(convert, rest)

        def call(values: Nest) -> list[np.ndarray]:
            if not tf.nest.is_nested(example):
                result = fn(convert(values[0]), *rest)
            else:
                result = fn(tf.nest.pack_sequence_as(example, [convert(v) for v in values]), *rest)
            found = _as_arrays(result)
            return tf.nest.flatten(found) if isinstance(found, dict) else [found]

        with np.errstate(all="ignore"):  # Values that are not finite are counted by the caller.
            if batched:
                return call(parts)
            rows = map(call, zip(*parts, strict=True))
            return [np.array(each) for each in zip(*rows, strict=True)]

    def in_graph(points: Nest, *inner: Nest) -> Nest:
        flat = tf.nest.flatten((points, inner))
        values = tf.nest.flatten(tf.numpy_function(on_host, flat, [tf.float64] * len(shapes)))
        pairs = zip(values, shapes, strict=True)
        shaped = [tf.ensure_shape(value, [flat[0].shape[0], *shape]) for value, shape in pairs]
        return tf.nest.pack_sequence_as(first, shaped)

    return in_graph


def _as_arrays(result: Any) -> Nest:
    """A float64 array, or a dict of them. Each is a copy, since the function may reuse its own."""
    if result is None:
        raise TypeError("it returned None.")
    if isinstance(result, dict):
        return {key: _as_arrays(part) for key, part in result.items()}
    return np.asarray(result, np.float64).copy()
