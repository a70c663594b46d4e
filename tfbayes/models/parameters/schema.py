"""`Schema`: the names, shapes and labels of parameters, and their places as columns."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tfbayes import options
from tfbayes.annotations import Nest, Stored, Values
from tfbayes.errors import ModelError
from tfbayes.models.parameters import trees
from tfbayes.ops.circle import wrap

LONE_NAME = "x"
_MOST_SUGGESTED = 2000  # The entries of a parameter that a misspelt name is compared with.
# By parameter, the labels along each axis, or None for an axis that has none.
AxisLabels = dict[str, list[list[str] | None]]


@dataclass(frozen=True)
class Schema:
    """The names and shapes of a problem's parameters."""

    shapes: dict[str, tuple[int, ...]]
    lone: bool  # Whether users see one array, not a dict.
    coordinates: dict[str, list[str]] = field(default_factory=dict)  # The labels of vectors.
    angles: dict[str, float] = field(default_factory=dict)  # The low end of each angle's range.
    axes: AxisLabels = field(default_factory=dict)  # The labels of arrays with several axes.
    tree: Nest = None  # The names in the user's structure, unless that is an array or a flat dict.

    def pack(self, values: Values) -> Any:
        if self.tree is not None:
            return trees.packed(self.tree, values)
        return values[self._first] if self.lone else {name: values[name] for name in self.shapes}

    def unpack(self, structure: Any) -> Values:
        if self.tree is not None:
            return dict(trees.leaves(self.tree, structure))
        return {self._first: structure} if self.lone else dict(structure)

    def stored(self) -> Stored:
        fields = {name: value for name, value in vars(self).items() if name != "tree"}
        return fields if self.tree is None else fields | {"tree": trees.stored(self.tree)}

    @classmethod
    def restored(cls, stored: Stored) -> "Schema":
        shapes = {name: tuple(shape) for name, shape in stored["shapes"].items()}
        tree = trees.restored(stored["tree"]) if "tree" in stored else None
        return cls(**stored | {"shapes": shapes, "tree": tree})

    @property
    def _first(self) -> str:
        return next(iter(self.shapes))

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes.values()))

    def labelled(self, axes: AxisLabels) -> "Schema":
        vectors = {name: each[0] for name, each in axes.items() if len(each) == 1 and each[0]}
        arrays = {name: each for name, each in axes.items() if len(each) > 1}
        return replace(self, coordinates=vectors, axes=arrays)

    def labels_of(self, name: str) -> list[list[str] | None]:
        """The labels along each axis of a parameter, or None for an axis that has none."""
        if name in self.coordinates:
            return [self.coordinates[name]]
        return self.axes.get(name) or [None] * len(self.shapes[name])

    def locate(self, index: int) -> tuple[str, tuple[int, ...]]:
        """The parameter that has one column of `to_columns`, and the column's place in it."""
        for name, shape in self.shapes.items():
            if index < math.prod(shape):
                return name, tuple(map(int, np.unravel_index(index, shape)))
            index -= math.prod(shape)
        raise IndexError(index)

    def label(self, index: int, by_position: bool = False) -> str:
        """The name of one column of `to_columns`."""
        name, place = self.locate(index)
        places = zip(self.labels_of(name), place, strict=True)
        entry = ", ".join(str(k[at] if k and not by_position else at) for k, at in places)
        return f"{name}[{entry}]" if place else name

    def labels(self) -> list[str]:
        return [self.label(index) for index in range(self.size)]

    def find(self, names: Any) -> list[int]:
        """The columns of some parameters, or of some entries by their labels or positions."""
        places = self.from_columns(np.arange(self.size))
        chosen: list[int] = []
        for name in [names] if isinstance(names, str) else names:
            whole = next((k for k in places if str(name).startswith(f"{k}[")), "")
            found = list(np.ravel(places[name] if name in places else places.get(whole, [])))
            if name not in places:
                by_label = [k for k in found if self.label(k) == name]
                found = by_label or [k for k in found if self.label(k, True) == name]
            if not found:
                labelled = [places[k].ravel() for k in places if any(self.labels_of(k))]
                entries = [self.label(k) for each in labelled for k in each[:_MOST_SUGGESTED]]
                hint = options.suggestion(name, [*self.shapes, *entries])
                listed = f"There are {list(self.shapes)}."
                raise ModelError(f"There is no parameter {name!r}.{hint} {listed}")
            chosen += map(int, found)
        if not chosen:
            raise ModelError("names must hold at least one parameter.")
        return chosen

    def to_columns(self, values: Values) -> np.ndarray:
        """All parameters side by side along a last axis."""
        parts = []
        for name, shape in self.shapes.items():
            value = np.asarray(values[name])
            parts.append(value.reshape(*value.shape[: value.ndim - len(shape)], math.prod(shape)))
        return parts[0] if len(parts) == 1 else np.concatenate(parts, -1)

    def from_columns(self, columns: np.ndarray) -> Values:
        values, start = {}, 0
        for name, shape in self.shapes.items():
            part = columns[..., start : start + math.prod(shape)]
            values[name] = part.reshape((*columns.shape[:-1], *shape))
            start += math.prod(shape)
        return values

    def unwrapped(self, columns: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
        """Shift angles in [chain, draw, column] to within half a turn of their mean direction."""
        if not self.angles:
            return columns
        values = self.from_columns(columns)
        shares = np.ones(columns.shape[:2]) if weights is None else weights
        for name, low in self.angles.items():
            resultant = np.tensordot(shares / shares.sum(), np.exp(1j * values[name]), 2)
            ends = wrap(np.angle(resultant), low) - math.pi
            # Draws that are spread all round the circle have no mean direction.
            values[name] = wrap(values[name], np.where(np.abs(resultant) > 0.1, ends, low))
        return self.to_columns(values)

    def wrapped(self, row: np.ndarray) -> np.ndarray:
        """One value for each column, with the angles back in their ranges."""
        values = self.from_columns(row)
        return self.to_columns(values | {k: wrap(values[k], low) for k, low in self.angles.items()})
