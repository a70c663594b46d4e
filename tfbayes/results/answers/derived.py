"""Functions of the parameters: finding entries by label, and keeping labels in what comes out."""

import contextlib
import functools
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from tfbayes.annotations import Nest, Values
from tfbayes.errors import InferenceError
from tfbayes.models.parameters.schema import AxisLabels, Schema
from tfbayes.runtime.compiled.reach import TFFunction

_PAIRS, _FAR = 8, 1e6


def with_entries(fn: Callable[[Any], Any], schema: Schema) -> Callable[[Any], Any]:
    """`fn`, given parameters in which "coefficients[x]" finds an entry."""
    if schema.lone or schema.tree is not None or not callable(fn):
        return fn
    fn = fn.python_function if isinstance(fn, TFFunction) else fn  # It would make a plain dict.
    locate = functools.cache(lambda label: schema.locate(schema.find([label])[0]))

    class Parameters(dict):
        def __missing__(self, label: Any) -> Any:
            name, place = locate(label)
            return self[name][place]

    def of_parameters(params: Any) -> Any:
        return fn(Parameters(params))

    return of_parameters


def followed_labels(
    evaluate: Callable[[Values], Values], schema: Schema, draws: Values, shapes: dict[str, tuple]
) -> AxisLabels:
    """Labels for the outputs of `evaluate`, which have these `shapes`, where it works elementwise.

    An output's axis takes the labels of a parameter's if changing some of the parameter's entries
    along it changes those entries of the output, and no others.
    """
    found: dict[tuple[str, int], list[tuple[bool, list[str]]]] = {}
    for name, shape in schema.shapes.items():
        for axis, labels in enumerate(schema.labels_of(name)):
            alike = [
                (k, at) for k, v in shapes.items() for at, n in enumerate(v) if n == shape[axis]
            ]
            if labels and alike:
                for output, at in _following(evaluate, draws, name, axis, alike):
                    found.setdefault((output, at), []).append((shapes[output] == shape, labels))

    def agreed(candidates: list[tuple[bool, list[str]]]) -> list[str] | None:
        best = [k for is_whole, k in candidates if is_whole] or [k for _, k in candidates]
        return best[0] if best and all(each == best[0] for each in best) else None

    axes = {k: [agreed(found.get((k, at), [])) for at in range(len(v))] for k, v in shapes.items()}
    return {name: each for name, each in axes.items() if any(each)}


def _following(
    evaluate: Callable, draws: Values, name: str, axis: int, candidates: list[tuple[str, int]]
) -> list[tuple[str, int]]:
    """The candidates, each an output and its axis, that follow this axis of a parameter."""
    count, size = len(draws[name]), draws[name].shape[axis + 1]
    # Any two entries differ in some bit of their positions.
    bits = (np.arange(size) >> np.arange(max((size - 1).bit_length(), 1))[:, None]) % 2 == 1
    masks = np.concatenate([bits, ~bits]).repeat(_PAIRS, 0)
    first, second = np.random.default_rng(0).integers(count, size=(2, len(masks)))
    base = {key: value[first] for key, value in draws.items()}
    spread = np.expand_dims(masks, [k for k in range(1, base[name].ndim) if k != axis + 1])
    signs = np.resize([_FAR, -_FAR], len(masks)).astype(base[name].dtype)
    following: list[tuple[str, int]] = []
    before = evaluate(base)
    # An indicator may be the same in every draw, and then needs far values to change it.
    for others in (draws[name][second], (base[name].T * signs).T):
        with contextlib.suppress(InferenceError):  # Such values may not be valid.
            after = evaluate(base | {name: np.where(spread, others, base[name])})
            changes = [_changed(before[k], after[k], at) for k, at in candidates]
            follows = [each.any() and not each[~masks].any() for each in changes]
            following += itertools.compress(candidates, follows)
            candidates = [k for k, each in zip(candidates, changes, strict=True) if not each.any()]
        if not candidates:
            break
    return following


def _changed(before: Nest, after: Nest, axis: int) -> np.ndarray:
    differs = (before != after) & ((before == before) | (after == after))
    return differs.any(tuple(k for k in range(1, differs.ndim) if k != axis + 1))
