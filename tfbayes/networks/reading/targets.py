"""Reading `y` in any form that Keras's `fit` takes, and pairing its parts with the outputs."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
import tensorflow as tf

from tfbayes.annotations import Nest
from tfbayes.data.alignment import in_order, names_of
from tfbayes.data.encoder import TargetReader
from tfbayes.data.frames import is_container
from tfbayes.data.reader import count_rows
from tfbayes.errors import ModelError
from tfbayes.likelihoods.families.family import Family
from tfbayes.networks.reading.outputs import Anatomy, Output


@dataclass(frozen=True)
class Pairing:
    """Which part of `y` goes with which output.

    Attributes:
        order: The outputs' places, in the order of the parts of `y`.
        outputs: The outputs, in that order.
        is_split: Whether each output has a part of its own. Otherwise one array serves them all.
    """

    order: list[int]
    outputs: list[Output]
    is_split: bool

    @classmethod
    def of(cls, y: Any, anatomy: Anatomy, family: Family | None) -> Self:
        outputs, given = anatomy.outputs, names_of(y)
        names, order = [each.name for each in outputs], list(range(len(outputs)))
        is_split = len(outputs) > 1 and _has_parts(y, len(outputs))
        if len(outputs) > 1 and given and set(given) == set(names):
            order, is_split = [names.index(name) for name in given], True
        elif isinstance(y, Mapping) and (len(outputs) > 1 or len(y) > 1):
            raise ModelError(
                f"y has the parts {given}, but the network's outputs are {names}. Give y one part "
                "for each output, under that output's name, or pass a list in their order."
            )
        elif len(outputs) > 1:
            # Pairing by position must not contradict the labels of `y`.
            if any(name in names and names.index(name) != at for at, name in enumerate(given)):
                raise ModelError(
                    f"y has the columns {given}, but the network's outputs are {names}. Name "
                    "each column after its output, or pass a dict by the outputs' names."
                )
            if (keys := anatomy.keys) and keys != names:
                raise ModelError(
                    f"y does not use the names of the network's outputs, {keys}, and Keras would "
                    f"pair it with them in the order {names}. Pass y as a dict by their names."
                )
            # Then an array or a table can only have one column for each output.
            per_class = family is not None and family.has_output_per_class
            is_split = is_split or (per_class and np.shape(y)[1:] == (len(outputs),))
        return cls(order, [outputs[place] for place in order], is_split)

    def parts(self, y: Any) -> list[Any]:
        if not self.is_split:
            if isinstance(y, Mapping) and len(y) == 1:
                return list(y.values())
            return list(y) if _has_parts(y, 1) and len(y[0]) > 1 else [y]
        if named := in_order(y, [each.name for each in self.outputs], "y"):
            return named
        if _has_parts(y, len(self.outputs)) and not isinstance(y, Mapping):
            return list(y)
        table = y.to_numpy() if isinstance(y, pd.DataFrame) else np.asarray(y)
        if table.ndim == 2 and table.shape[1] == len(self.outputs):
            return [part for _, part in y.items()] if isinstance(y, pd.DataFrame) else list(table.T)
        raise ModelError(
            f"y must have a part for each of the outputs {[each.name for each in self.outputs]}. "
            "Pass a dict by their names, or a list in that order."
        )


def _has_parts(y: Any, count: int) -> bool:
    return (isinstance(y, Mapping) or is_container(y)) and len(y) == count


@dataclass(frozen=True)
class NetworkTargets:
    """Reads any `y` in the form of the training `y` into one tensor, like the joined outputs."""

    pairing: Pairing
    readers: list[TargetReader]
    classes: list[int | None]
    family: Family | None

    @classmethod
    def of(cls, y: Any, pairing: Pairing, family: Family | None, dtype: tf.DType) -> Self:
        sizes = [each.shape[-1] for each in pairing.outputs]
        sizes = sizes if pairing.is_split else [sum(sizes)]
        per_class = family is not None and family.has_output_per_class
        readers = [TargetReader.of(part, dtype) for part in pairing.parts(y)]
        has_limit = family and family.classes != "ordered"
        for reader, size in zip(readers, sizes if has_limit else (), strict=False):
            most = size if per_class else 2 * bool(family and family.classes)
            if len(reader.classes or ()) > most:
                raise ModelError(
                    f"y has the classes {(reader.classes or [])[:8]}, but the network and its "
                    f"likelihood have room for {most}. Change those or, if some classes have no "
                    "rows, call cat.remove_unused_categories()."
                )
        return cls(pairing, readers, [size if per_class else None for size in sizes], family)

    def num_levels(self, y: Any) -> int:
        """The number of classes of an ordinal `y`, and 0 for any other family."""
        if not (self.family and self.family.classes == "ordered"):
            return 0
        (reader,) = self.readers
        if reader.classes and not reader.is_ordered:
            raise ModelError(
                "y holds text, which has no order. Give its levels from lowest to highest, as in "
                "astype(pd.CategoricalDtype(['low', 'high'], ordered=True))."
            )
        found = np.unique(self.read(y))
        if not reader.classes and not np.array_equal(found, np.arange(max(len(found), 2))):
            raise ModelError(
                f"An ordinal y needs rows of each class 0, 1, and so on, but it has {found[:8]}. "
                "Count from 0, or pass a Series of an ordered CategoricalDtype."
            )
        return len(reader.classes or found)

    def read(self, y: Any) -> tf.Tensor:
        values = self._joined(y)
        if not (self.family and self.family.of_log_y):
            return values
        if (faults := np.argwhere(values.numpy() <= 0)).size:
            raise ModelError(
                f"y is {values.numpy()[tuple(faults[0])]:g} in row {faults[0, 0]}, but the "
                "likelihood needs it to be positive. Pass y in its own units, not its log."
            )
        return tf.math.log(values)

    def soft_labels(self, y: Any, even_if_hard: bool) -> tf.Tensor | None:
        """Read `y` as class probabilities, or give None. All 0 and 1 counts if `even_if_hard`."""
        if self.family is None or self.family.classes in (None, "ordered") or len(self.readers) > 1:
            return None
        labels = self.readers[0].read(self.pairing.parts(y)[0])
        values = labels.numpy()
        if classes := self.classes[0]:
            if values.shape[1:] != (*self.pairing.outputs[0].shape[:-1], classes):
                return None
            sums = values.sum(-1)
            if not np.all((abs(sums - 1) < 1e-3) | ((sums == 0) & (values.ndim > 2))):
                return None
        is_soft = even_if_hard or not np.isin(values, (0, 1)).all()
        return labels if is_soft and np.all((values >= 0) & (values <= 1)) else None

    def _joined(self, y: Any) -> tf.Tensor:
        triples = zip(self.pairing.parts(y), self.readers, self.classes, strict=True)
        shapes = [each.shape for each in self.pairing.outputs]
        parts = [
            class_numbers(reader.read(part), classes and (*shape[:-1], classes))
            for (part, reader, classes), shape in zip(triples, shapes, strict=False)
        ]
        if len(parts) == 1:
            return parts[0]
        rows = count_rows(parts, "y")
        for part, classes, output in zip(parts, self.classes, self.pairing.outputs, strict=True):
            if classes and (largest := float(tf.reduce_max(part))) >= classes:
                raise ModelError(
                    f"y has the class {largest:g} for the output {output.name!r}, which has only "
                    f"{classes}, counted from 0. Correct the data, or widen that output."
                )
        steps = {shape[:-1] for shape in shapes}
        lead = steps.pop() if len(steps) == 1 and not any(self.classes) else ()
        if any(math.prod(part.shape[1:]) % math.prod(lead) for part in parts):
            raise ModelError(f"Each part of y must have the steps of its output, {lead}, in a row.")
        return tf.concat([tf.reshape(part, (rows, *lead, -1)) for part in parts], -1)


def class_numbers(y: tf.Tensor, logits_shape: Nest) -> tf.Tensor:
    """`y`, with one-hot rows of `logits_shape` replaced by the numbers of their classes."""
    if not logits_shape or tuple(y.shape[1:]) != tuple(logits_shape):
        return y
    values = y.numpy()
    ones = values.sum(-1)
    is_padding = (ones == 0) & (values.ndim > 2)  # It gets -1, which only a mask makes valid.
    if not (np.isin(values, (0, 1)).all() and ((ones == 1) | is_padding).all()):
        raise ModelError(
            "y has a column for each class, but its rows are not one-hot. Give each row a single "
            "1, or pass the classes as integers. To fit one output, soft labels that add up to 1 "
            "will also do."
        )
    return tf.cast(values.argmax(-1) - is_padding, y.dtype)
