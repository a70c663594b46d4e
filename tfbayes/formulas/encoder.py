"""`TableEncoder`: a regression's table as the arrays of its designs, and its response."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import tensorflow as tf

from tfbayes.annotations import Stored
from tfbayes.data import columns
from tfbayes.data.encoder import Encoder, TargetReader, read_weights, rows_stand_alone
from tfbayes.data.rows.nests import Batch, require_some_weight
from tfbayes.data.rows.rows import Given, Rows
from tfbayes.data.table import require_columns
from tfbayes.errors import ModelError
from tfbayes.formulas.specification import Specification, as_table, response_terms, usable_rows
from tfbayes.formulas.terms.columns import Columns, Training
from tfbayes.formulas.terms.design import Design
from tfbayes.formulas.terms.term import Arrays
from tfbayes.prediction.predictor import Groups


class TableEncoder(Encoder):
    """Encodes tables as it learned to from `rows`, whose `sample.x` is a table's `usable_rows`.

    Attributes:
        training: The table, its weights, and the numbers that its transforms learned.
        y: The response at those rows.
        designs: Each formula's, by the prefix of its arrays' names, which is "" for the response.
    """

    def __init__(self, spec: Specification, rows: Rows, encodings: Stored = None) -> None:
        self._spec, frame, (first, *others) = spec, rows.sample.x, spec.parsed()
        weights = read_weights(self._extra("row_weights", frame), len(frame))
        require_some_weight(weights := weights * rows.source.counts if rows.source else weights)
        self.training = Training(frame, weights, spec.scope, dict(encodings or {}))
        self._response_of = _response_reader(first.response, self.training)
        self.y = _read_response(spec, self._response_of(frame))
        self._y_reader = TargetReader.of(self.y, tf.float64)
        named = {"": first} | {f"{each.response} ": each for each in others}
        self.designs = {key: Design(each, self.training) for key, each in named.items()}
        if rows.source:
            self._require_separate_rows(frame)

    @property
    def classes(self) -> list[Any] | None:
        return self._y_reader.classes

    def inputs(self, x: Any, groups: Groups = "seen") -> Arrays:
        frame = as_table(x, "x")
        arrays = {"trials": self._trials(frame)} if self._spec.family.needs == "trials" else {}
        for key, design in self.designs.items():
            arrays |= {key + name: value for name, value in design.arrays(frame, groups).items()}
        return {name: tf.constant(value) for name, value in arrays.items()}

    def targets(self, y: Any) -> tf.Tensor:
        return self._y_reader.read(y)

    def encode(self, given: Given) -> Batch:
        """Encode the table in `given.x`, which holds the response and the extra columns too."""
        frame = given.x if isinstance(given.x, pd.DataFrame) else usable_rows(self._spec, given.x)
        y = self._response_of(frame)
        y = _as_classes(y, self.classes) if self.classes else _read_response(self._spec, y)
        extra = (self._extra(name, frame) for name in ("row_weights", "censored"))
        rows = super().encode(Given(frame, y, *extra))
        if "trials" in rows["x"]:
            is_over = (rows["y"] > rows["x"]["trials"]).numpy()
            columns.reject_rows(y, is_over, "more successes than trials", "Correct the data.")
        # Every part of a stream has the masks that its sample has, so that all take one program.
        sides = self._extra("censored", self.training.frame)
        signs = () if sides is None else (("above", 1), ("below", -1))
        return {k: tf.zeros(len(y), tf.bool) for k, sign in signs if np.any(sides == sign)} | rows

    def _extra(self, name: str, frame: pd.DataFrame) -> pd.Series | None:
        given = self._spec.extra_columns.get(name)
        return None if given is None else frame[given if isinstance(given, str) else f"({name})"]

    def _trials(self, frame: pd.DataFrame) -> np.ndarray:
        given, trained = self._spec.extra_columns["trials"], self.training.frame
        usual = [name for name in ("(trials)", "trials") if name in frame]
        if names := [given] if isinstance(given, str) else usual:
            require_columns(frame, names[:1])
            column = frame[names[0]]
        elif np.ndim(given) == 0:
            column = pd.Series(given, frame.index, name="trials")
        elif frame.index.equals(trained.index):
            column = trained["(trials)"]
        else:
            raise ModelError("The model's trials were an array. Give x a column called 'trials'.")
        trials = columns.numbers(column).astype(np.float64)
        is_odd = (trials < 0) | (trials % 1 != 0)
        columns.reject_rows(column, is_odd, "a value that is not a count", "It holds the trials.")
        return trials

    def _require_separate_rows(self, frame: pd.DataFrame) -> None:
        def encoded(places: np.ndarray) -> np.ndarray:
            rows = self.encode(Given(frame.iloc[places]))
            return np.column_stack(tf.nest.flatten([rows["x"], rows["y"]]))

        if not rows_stand_alone(encoded, len(frame), True):
            raise ModelError(
                "A term of the formula depends on other rows, as I(x - x.mean()) does, and this "
                "dataset is read a part at a time. Use center() or scale(), which remember their "
                "numbers, or write those numbers into the formula."
            )


def _response_reader(code: str, training: Training) -> Callable[[pd.DataFrame], pd.Series]:
    if (name := code.strip("`")) in training.frame.columns:
        return operator.itemgetter(name)
    terms = Columns(response_terms(code, training.frame), training)
    return lambda table: pd.Series(terms.read(table)[:, 0], table.index, name=code)


def _read_response(spec: Specification, y: pd.Series) -> pd.Series:
    """The checked response, as numbers or, for a family of classes, as a categorical column."""
    family, name, option = spec.family, y.name, f'family="{spec.family_name}"'
    levels = columns.find_levels(y, declared=True)
    if family.classes is None or (family.classes == "two" and levels is None):
        if levels is not None:
            raise ModelError(
                f"Column '{name}' holds labels, but {option} needs numbers. Use "
                '"bernoulli", "ordinal" or "categorical".'
            )
        y = pd.Series(columns.numbers(y).astype(np.float64), y.index, name=name)
        remedy = f"With {option} it must be {family.support.words}."
        is_outside = ~family.support.contains(y.to_numpy())
        columns.reject_rows(y, is_outside, "a value out of range", remedy)
        return y
    if levels is None:
        whole = columns.numbers(y) % 1 == 0
        columns.reject_rows(y, ~whole, "a fraction", f"{option} needs classes.")
        levels = np.unique(columns.numbers(y).astype(np.int64)).tolist()
    elif family.classes == "ordered" and not columns.has_order(y):
        raise ModelError(
            f"Column '{name}' holds text, which has no order. Give its levels from lowest to "
            "highest, as in astype(pd.CategoricalDtype(['low', 'high'], ordered=True))."
        )
    if len(levels) < 2 or (family.classes == "two" and len(levels) > 2):
        needed = f"{option} needs {'two' if family.classes == 'two' else 'at least two'}"
        raise ModelError(f"Column '{name}' has the classes {levels[:8]}, but {needed}.")
    return _as_classes(y, levels)


def _as_classes(y: pd.Series, levels: list[Any]) -> pd.Series:
    classes = pd.Categorical.from_codes(columns.codes(y, levels), levels, ordered=True)
    return pd.Series(classes, y.index, name=y.name)
