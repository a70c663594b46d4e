"""The rows that an answer averages over, split into the cells of `by`."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from tfbayes.annotations import Nest
from tfbayes.data import picking
from tfbayes.data.reader import to_array
from tfbayes.data.rows.nests import length, row_weights
from tfbayes.data.rows.opening import open_in_order
from tfbayes.data.rows.streams import is_dataset
from tfbayes.errors import ModelError
from tfbayes.prediction.predictor import Predictor
from tfbayes.runtime.replicas import Replicas


class Part(NamedTuple):
    """Some rows as the user gave them, with the number of each one's cell and its weight."""

    x: Any
    cells: np.ndarray
    weights: np.ndarray


class Cells:
    """One pass over `x`, or over the training rows. `order` and `labels` are known after it.

    Attributes:
        mass: The sum of the weights in each cell so far. Cells are numbered as they are met.
    """

    def __init__(self, predictor: Predictor, x: Any, by: Any, weights: Any) -> None:
        self._predictor, self._x, self._weights = predictor, x, weights
        is_list = isinstance(by, list | tuple)  # Of names. Values come as an array or a Series.
        self._by = [] if by is None else list(by) if is_list else [by]
        self._numbers: dict[tuple, int] = {}
        self._ranks: dict[tuple[int, Any], int] = {}
        self.mass = np.zeros(0)

    def __iter__(self) -> Iterator[Part]:
        for x, count, usual in self._parts():
            for each in (*self._by, self._weights):
                self._predictor.require_known(x, each)
            weights = usual if self._weights is None else self._read_weights(x, count)
            cells = self._cells(x, count)
            earlier = np.pad(self.mass, (0, len(self._numbers) - len(self.mass)))
            self.mass = earlier + np.bincount(cells, weights, len(earlier))
            yield Part(x, cells, weights)
        if not self.mass.any():
            raise ModelError("Every row has a weight of 0. Give some rows a positive one.")

    @property
    def order(self) -> list[int]:
        """The numbers of the cells that have any weight, sorted by their values."""

        def rank(key: tuple) -> list:
            own = (self._ranks.get((place, k), k) for place, k in enumerate(key))
            return [(isinstance(each, str), each) for each in own]

        numbers = (self._numbers[key] for key in sorted(self._numbers, key=rank))
        return [number for number in numbers if self.mass[number] > 0]

    @property
    def labels(self) -> list[str] | None:
        keys = list(self._numbers)
        return [":".join(map(picking.text_of, keys[k])) for k in self.order] if self._by else None

    def _parts(self) -> Iterator[tuple[Any, int, np.ndarray]]:
        predictor, given = self._predictor, self._x
        if given is None:
            yield from ((x, length(k), row_weights(k)) for x, k in predictor.training_parts())
            return
        parts: Nest = [(given, 0)]
        if is_dataset(given):
            parts = open_in_order(predictor.stream(given), Replicas()).parts()
        for x, _ in parts:
            count = picking.count_of(x := predictor.as_given(x))
            yield x, count, np.ones(count)

    def _read_weights(self, x: Any, count: int) -> np.ndarray:
        weights = to_array(picking.one_a_row(x, self._weights, count, "weights"), "weights")
        if weights.min() < 0:
            raise ModelError(f"weights must be 0 or more, but one is {weights.min():g}.")
        return weights.astype(np.float64)

    def _cells(self, x: Any, count: int) -> np.ndarray:
        if not self._by:
            return np.full(count, self._numbers.setdefault((), 0))
        columns = [picking.one_a_row(x, each, count, "by") for each in self._by]
        for place, column in enumerate(columns):
            levels = column.cat.categories if column.dtype == "category" else ()
            self._ranks |= {(place, level): rank for rank, level in enumerate(levels)}
        codes, keys = pd.MultiIndex.from_arrays(columns).factorize()
        return np.array([self._numbers.setdefault(key, len(self._numbers)) for key in keys])[codes]
