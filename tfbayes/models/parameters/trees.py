"""Parameters in nested dicts, lists and tuples. A "tree" is such a nest with names as leaves."""

import collections
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from tfbayes.annotations import Nest, Stored, Values
from tfbayes.errors import ModelError


def has_parts(value: Any) -> bool:
    """Whether this is a structure. A list of plain numbers, or of lists of them, is one array."""
    if isinstance(value, Mapping) or hasattr(value, "_fields"):
        return True
    if not isinstance(value, list | tuple):
        return False
    if any(has_parts(k) or (hasattr(k, "shape") and not np.isscalar(k)) for k in value):
        return True
    return len({np.shape(part) for part in value}) > 1


def tree_of(value: Any, guide: Any = None, name: str = "") -> Nest:
    """Name each leaf by its path, as in "levels.0". A list in the `guide` makes one a structure."""
    is_guided = isinstance(guide, list | tuple) and isinstance(value, list | tuple)
    if not (is_guided or has_parts(value)):
        return name
    parts = []
    for key, part in items(value):
        if isinstance(value, Mapping) and not isinstance(key, str):
            raise ModelError(f"The keys of init must be strings, but one is {key!r}.")
        own = f"{name}.{key}" if name else key if isinstance(key, str) else f"var{key}"
        parts.append(tree_of(part, dict(items(guide)).get(key), own))
    return _like(value, parts)


def items(nest: Any) -> list[tuple[Any, Any]]:
    """The parts of a nest by key, field or position. A leaf has none."""
    if isinstance(nest, Mapping):
        return list(nest.items())
    if not isinstance(nest, list | tuple):
        return []
    return list(zip(getattr(nest, "_fields", range(len(nest))), nest, strict=True))


def packed(tree: Nest, values: Values) -> Nest:
    if isinstance(tree, str):
        return values[tree]
    return _like(tree, [packed(part, values) for _, part in items(tree)])


def leaves(tree: Nest, nest: Any) -> Iterator[tuple[str, Any]]:
    """Each name with its value. A named tuple may stand for a plain one, and the reverse."""
    if isinstance(tree, str):
        yield tree, nest
        return
    named = dict(items(nest))
    for place, (key, part) in enumerate(items(tree)):
        yield from leaves(part, named[key] if key in named else nest[place])


def stored(tree: Nest) -> Stored:
    if isinstance(tree, str):
        return tree
    kind = "dict" if isinstance(tree, Mapping) else "list" if isinstance(tree, list) else "tuple"
    own = {"name": type(tree).__name__} if hasattr(tree, "_fields") else {}
    return {"kind": kind, "parts": [[key, stored(part)] for key, part in items(tree)], **own}


def restored(content: Stored) -> Nest:
    if isinstance(content, str):
        return content
    parts = {key: restored(part) for key, part in content["parts"]}
    if "name" in content:  # `namedtuple` takes only identifiers.
        return collections.namedtuple(content["name"], parts)(**parts)  # type: ignore[misc]
    return {"dict": parts, "list": [*parts.values()], "tuple": (*parts.values(),)}[content["kind"]]


def _like(nest: Any, parts: list) -> Nest:
    if isinstance(nest, Mapping):
        kind = collections.OrderedDict if isinstance(nest, collections.OrderedDict) else dict
        return kind(zip(nest, parts, strict=True))
    if hasattr(nest, "_fields"):
        return type(nest)(*parts)
    return parts if isinstance(nest, list) else tuple(parts)
