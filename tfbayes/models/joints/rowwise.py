"""How a node splits into rows, and a distribution of separate rows at only some of them."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import tensorflow as tf
import tensorflow_probability as tfp

from tfbayes.annotations import Distribution, Values
from tfbayes.errors import ModelError
from tfbayes.likelihoods.likelihood import by_row
from tfbayes.likelihoods.support import unwrapped
from tfbayes.models.joints.correlated import Correlated
from tfbayes.models.joints.graph import shape_of

tfb, tfd = tfp.bijectors, tfp.distributions

_COMPOSITE = tfd.Distribution | tfb.Bijector | tf.linalg.LinearOperator


@dataclass(frozen=True, eq=False)
class Separate:
    """A distribution with one batch member for each row. Floats in it are of `dtype`."""

    distribution: Distribution
    dtype: tf.DType

    @property
    def count(self) -> int:
        return self.distribution.batch_shape[0]

    def arrays(self, places: Any) -> Values:
        """Its parameters by their paths, with only these places of those that vary by row."""
        found = {k: tf.convert_to_tensor(v, dtype_hint=self.dtype) for k, v in self._leaves()}
        return {k: tf.gather(v, places) if self._has_rows(v) else v for k, v in found.items()}

    def picker(self) -> Callable[[Values, tf.Tensor], Distribution]:
        """Graph code for the distribution at some places among the rows that `arrays` gave."""
        varying = {path for path, value in self._leaves() if self._has_rows(value)}
        own = self.distribution

        def picked(arrays: Values, places: tf.Tensor) -> Distribution:
            arrays = {k: tf.gather(v, places) if k in varying else v for k, v in arrays.items()}
            made, shape = _rebuilt(own, "", arrays), (places.shape[0], *own.batch_shape[1:])
            return made if made.batch_shape == shape else tfd.BatchBroadcast(made, to_shape=shape)

        return picked

    def _has_rows(self, value: Any) -> bool:
        return tuple(value.shape[:1]) == (self.count,)

    def _leaves(self) -> Iterator[tuple[str, Any]]:
        for path, value in _arrays_in(self.distribution, ""):
            if self._has_rows(value) or tf.as_dtype(value.dtype).is_floating:
                yield path, value


# None stands for a node that does not split into rows.
Split = Separate | Correlated | None


def split(name: str, distribution: Distribution, shape: tuple[int, ...], dtype: tf.DType) -> Split:
    """How the distribution of a value of this `shape` splits along its first axis."""
    own = _unbundled(distribution)
    if Correlated.suits(own) and shape == shape_of(own):
        return Correlated(own)
    try:
        return Separate(by_row(own, shape[0], shape[1:]), dtype)
    except ModelError as error:
        if shape_of(own)[:1] == shape[:1] and math.prod(shape_of(own)) == math.prod(shape):
            return None
        raise ModelError(
            f"The node '{name}' has the shape {shape_of(own)}, where {shape} is needed. Take all "
            "sizes from x, and look for a column of shape (n, 1) added to a vector of shape (n,)."
        ) from error


def _unbundled(distribution: Distribution) -> Distribution:
    """The same distribution, with as many of its independent axes as possible as batch axes."""
    kind = type(distribution).__name__.strip("_")
    if isinstance(distribution, tfd.Independent):
        return _unbundled(distribution.distribution)
    if isinstance(distribution, tfd.Sample) and distribution.batch_shape == ():
        inner, shape = _unbundled(distribution.distribution), shape_of(distribution)
        return tfd.BatchBroadcast(
            unwrapped(inner), to_shape=shape[: len(shape) - inner.event_shape.rank]
        )
    if isinstance(distribution, tfd.MultivariateNormalDiag):
        return tfd.Normal(distribution.mean(), distribution.stddev())
    if kind == "TransformedDistribution" and distribution.bijector.forward_min_event_ndims == 0:
        inner = _unbundled(distribution.distribution)
        return tfd.TransformedDistribution(inner, distribution.bijector)
    return distribution


def _parts(value: Any) -> dict[Any, Any]:
    if isinstance(value, _COMPOSITE):
        return {key: part for key, part in value.parameters.items() if key != "parameters"}
    return dict(enumerate(value)) if isinstance(value, list | tuple) else {}


def _arrays_in(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    is_array = tf.is_tensor(value) or isinstance(value, np.ndarray | pd.Series)
    if is_array and not isinstance(value, _COMPOSITE):
        yield path, value
    for key, part in _parts(unwrapped(value)).items():
        yield from _arrays_in(part, f"{path}/{key}")


def _rebuilt(value: Any, path: str, arrays: Values) -> Any:
    """`value` with other arrays, and without any `BatchBroadcast`, which holds the old shape."""
    if path in arrays:
        return arrays[path]
    parts = _parts(value := unwrapped(value))
    new = {key: _rebuilt(part, f"{path}/{key}", arrays) for key, part in parts.items()}
    if all(new[key] is part for key, part in parts.items()):
        return value
    return type(value)(**new) if isinstance(value, _COMPOSITE) else list(new.values())


def is_same(one: Split, places: np.ndarray, other: Split, other_places: np.ndarray) -> bool:
    """Whether two distributions, in eager mode, agree at these of their rows."""

    def numbers(own: Split, rows: np.ndarray) -> Values:
        if isinstance(own, Correlated):
            return {"loc": tf.gather(own.loc(), rows), "matrix": own.matrix(rows)}
        return own.arrays(rows) if own else {}

    first, second = numbers(one, places), numbers(other, other_places)
    return first.keys() == second.keys() and all(is_near(first[k], second[k]) for k in first)


def is_near(one: Any, other: Any) -> bool:
    """Equal but for rounding, and for what is small beside the entries' spread."""
    eps = np.finfo(np.result_type(np.asarray(one), np.float32)).eps
    one, other = np.asarray(one, float), np.asarray(other, float)
    spread = np.ptp(np.nan_to_num(one, posinf=0, neginf=0)) if one.size else 0
    is_alike = one.shape == other.shape
    return is_alike and np.allclose(one, other, 200 * eps, eps**0.5 * spread, equal_nan=True)
