"""Keras's constraints on weights, which only its optimisers apply."""

from collections.abc import Iterable

import numpy as np
import tensorflow as tf

from tfbayes.annotations import Values
from tfbayes.diagnostics.verdict import Doubt
from tfbayes.networks.weights import Weights

_REMEDY = (
    "To keep it, list only other layers in weights, or use ensemble. If it only served training, "
    "set that variable's constraint to None."
)


def constrained(weights: Weights) -> list[str]:
    """The names of the uncertain tensors that have a constraint."""
    variables = weights.network.weights
    return [name for name, at in weights.places.items() if variables[at].constraint is not None]


def refusal(weights: Weights, start: Values) -> str | None:
    """Why no method may move the weights, if a constraint binds within their own size."""
    for name in constrained(weights):
        value = start[name]
        size = np.sqrt(np.mean(np.square(value))) or 1.0
        step = size * np.random.default_rng(0).choice([-1, 1], value.shape)
        if _breaks(weights, name, (-value, value + step, value - step)):
            return f"{_described(weights, name)}, which its posterior would not keep. {_REMEDY}"
    return None


def doubts(weights: Weights, draws: Values) -> list[Doubt]:
    """Check that draws keep the constraints that were too far away to refuse."""
    broken = [name for name in constrained(weights) if _breaks(weights, name, draws[name])]
    sentences = (f"{_described(weights, k)}, which its draws break. {_REMEDY}" for k in broken)
    return [Doubt("constraint", sentence) for sentence in sentences]


def _breaks(weights: Weights, name: str, values: Iterable[np.ndarray]) -> bool:
    project = weights.network.weights[weights.places[name]].constraint
    tensors = (tf.cast(value, weights.dtype) for value in values)
    return not all(np.allclose(project(each), each, 1e-3, 1e-6) for each in tensors)


def _described(weights: Weights, name: str) -> str:
    constraint = weights.network.weights[weights.places[name]].constraint
    return (
        f"'{name}' has the constraint {getattr(constraint, '__name__', type(constraint).__name__)}"
    )
