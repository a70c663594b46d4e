"""`Observations`: a model's rows, how they are encoded, and their likelihood."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import tensorflow as tf

from tfbayes.annotations import Nest
from tfbayes.data.alignment import row_index
from tfbayes.data.encoder import Encoder
from tfbayes.data.rows.nests import Batch, length
from tfbayes.data.rows.rows import Rows
from tfbayes.likelihoods.likelihood import Likelihood


class NamesOfY(NamedTuple):
    """What to call the response and its classes, in tables and plots."""

    response: str = "y"
    classes: list[Any] | None = None

    def of_class(self, place: int) -> Any:
        return self.classes[place] if self.classes and place < len(self.classes) else place

    def labelled(self, y: np.ndarray) -> np.ndarray:
        """Class numbers as their labels, if `y` came with some."""
        if not self.classes:
            return y
        labels = [*self.classes, *range(len(self.classes), int(y.max(initial=0)) + 1)]
        return pd.Series(labels).to_numpy()[y.astype(int)]


@dataclass(frozen=True, eq=False)
class Observations:
    """A `Model`'s training rows, with their encoder and their likelihood."""

    encoder: Encoder
    given: Rows  # As the user passed them.
    rows: Rows  # The same rows, encoded.
    likelihood: Likelihood

    def __post_init__(self) -> None:
        _ = self.index  # Taken now, since the user may yet sort the table in place.

    @cached_property
    def data(self) -> dict[str, Nest]:
        """The log density's data: the rows in memory, and the `constants`.

        If those rows are a sample of a stream, their log likelihood is multiplied by `weight`.
        """
        data = {**self.rows.weighted_sample(), "constants": self.likelihood.constants}
        if source := self.rows.source:
            data["weight"] = tf.constant(source.num_rows / source.counts.sum(), data["y"].dtype)
        return data

    def standing_for_all(self, rows: Batch) -> dict[str, Nest]:
        """The log density's data for a mini-batch, weighted up to the number of all rows."""
        weight = tf.constant(self.rows.count / length(rows), rows["y"].dtype)
        return {**rows, "constants": self.likelihood.constants, "weight": weight}

    @cached_property
    def index(self) -> pd.Index:
        """The labels of the rows in `data`."""
        if self.rows.order is not None:
            return pd.Index(self.rows.order)
        given = () if self.given.source else (self.given.sample.y, self.given.sample.x)
        return row_index(dict(enumerate(given)), length(self.rows.sample))

    @property
    def names(self) -> NamesOfY:
        y = self.given.sample.y
        names = list(y.columns) if isinstance(y, pd.DataFrame) else [getattr(y, "name", None)]
        is_named = len(names) == 1 and isinstance(names[0], str)
        return NamesOfY(str(names[0]) if is_named else "y", self.encoder.classes)
