"""`TableEncoder`: a regression's table as the arrays of its designs, and its response."""

import operator
import threading
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pandas as pd
import tensorflow as tf

from tfbayes.annotations import Stored
from tfbayes.data import columns
from tfbayes.data.encoder import Encoder, TargetReader, read_weights
from tfbayes.data.rows.nests import Batch, require_some_weight
from tfbayes.data.rows.rows import Given, Rows
from tfbayes.data.table import require_columns
from tfbayes.errors import ModelError
from tfbayes.formulas.bounds import with_bounds
from tfbayes.formulas.expressions.variable import Training
from tfbayes.formulas.nonlinear.design import CurveDesign
from tfbayes.formulas.specification import Specification, as_table, response_code, usable_rows
from tfbayes.formulas.terms.columns import learn_variables
from tfbayes.formulas.terms.design import Design
from tfbayes.formulas.terms.term import Arrays
from tfbayes.prediction.predictor import Groups

# pandas swaps the process's warning filters as it converts columns, which two threads would garble.
READING = threading.RLock()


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
        known = dict(encodings or {}), bool(rows.source), spec.table_columns, spec.covariances
        self.training = Training(frame, weights, spec.scope, *known)
        self._response_of = _response_reader(first.response, self.training)
        self.y = _read_response(spec, self._response_of(frame))
        self._y_reader = TargetReader.of(self.y, tf.float64)
        self.designs = {
            "": CurveDesign(spec.curve(), first.response, self.training)
            if spec.nonlinear
            else Design(first, self.training)
        }
        self.designs |= {f"{each.response} ": Design(each, self.training) for each in others}
        if not rows.source and np.all(weights == 1):
            _refuse_groups_of_one(spec, frame)

    @property
    def classes(self) -> list[Any] | None:
        return self._y_reader.classes

    def inputs(self, x: Any, groups: Groups = "seen") -> Arrays:
        with READING:
            frame = self._with_borrowed(as_table(x, "x"))
            arrays = {"trials": self._trials(frame)} if "trials" in self._spec.extra_columns else {}
            if "known_sd" in self._spec.extra_columns:
                arrays["known_sd"] = self._known_sd(frame, groups)
            for key, design in self.designs.items():
                arrays |= {key + k: value for k, value in design.arrays(frame, groups).items()}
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
        rows = {k: tf.zeros(len(y), tf.bool) for k, sign in signs if np.any(sides == sign)} | rows
        return with_bounds(rows, self._extra("upper", frame), self._extra("entry", frame))

    def _extra(self, name: str, frame: pd.DataFrame) -> pd.Series | None:
        given = self._spec.extra_columns.get(name)
        return None if given is None else frame[given if isinstance(given, str) else f"({name})"]

    def _at_rows(self, name: str, frame: pd.DataFrame) -> pd.Series:
        """An option that predictions need too, at any rows."""
        given = self._spec.extra_columns[name]
        usual = [each for each in (f"({name})", name) if each in frame]
        if names := [given] if isinstance(given, str) else usual:
            require_columns(frame, names[:1])
            return frame[names[0]]
        if np.ndim(given) == 0:
            return pd.Series(given, frame.index, name=name)
        if (places := self._training_places(frame)) is None:
            raise ModelError(f"The model's {name} were an array. Give x a column called '{name}'.")
        return self.training.frame[f"({name})"].iloc[places]

    def _known_sd(self, frame: pd.DataFrame, groups: Groups) -> np.ndarray:
        """A new study that has no sd stands for its true effect."""
        try:
            column = self._at_rows("known_sd", frame)
        except ModelError:
            if groups == "seen":
                raise
            return np.full(len(frame), 1e-8 * self._known_sd(self.training.frame, "seen").min())
        sds = columns.numbers(column).astype(np.float64)
        columns.reject_rows(column, sds <= 0, "a value that is not positive", "It holds known_sd.")
        return sds

    def _trials(self, frame: pd.DataFrame) -> np.ndarray:
        column = self._at_rows("trials", frame)
        trials = columns.numbers(column).astype(np.float64)
        is_odd = (trials < 0) | (trials % 1 != 0)
        columns.reject_rows(column, is_odd, "a value that is not a count", "It holds the trials.")
        return trials

    def _with_borrowed(self, frame: pd.DataFrame) -> pd.DataFrame:
        """The table with the caller's arrays, which are known only at the training rows."""
        absent = [name for name in self._spec.borrowed if name not in frame]
        if not absent or (places := self._training_places(frame)) is None:
            return frame
        return frame.assign(**{name: self.training.frame[name].array[places] for name in absent})

    def _training_places(self, frame: pd.DataFrame) -> np.ndarray | None:
        """Where these rows are in the training table, or None unless they are surely its own."""
        trained = self.training.frame
        own = [name for name in self._spec.table_columns if name in trained]
        shared = [name for name in own if name in frame]
        if frame.index.equals(trained.index):
            places = np.arange(len(frame))
        elif trained.index.is_unique and (shared == own or len(frame) == len(trained)):
            places = trained.index.get_indexer(frame.index)
        else:
            return None
        ours, theirs = (k[shared].to_numpy(object) for k in (trained.iloc[places], frame))
        is_known = shared and places.min() >= 0 and not pd.isna(theirs).any()
        return places if is_known and np.array_equal(ours, theirs) else None


def _refuse_groups_of_one(spec: Specification, frame: pd.DataFrame) -> None:
    """An effect for each row is a second noise, unless a formula or a prior pins the first."""
    first, *others = spec.parsed()
    has_prior = isinstance(spec.priors, Mapping) and "noise_scale" in spec.priors
    if others or has_prior or "noise_scale" not in spec.family.parameters:
        return
    for factor in (list(each.factor) for each in first.groups):
        if not (frame.duplicated(factor).any() or ":".join(factor) in spec.covariances):
            raise ModelError(
                f"Each row has a level of '{':'.join(factor)}' to itself, so its effects cannot be "
                "told from the noise. Leave the group out, or give a prior for noise_scale."
            )


def _response_reader(text: str, training: Training) -> Callable[[pd.DataFrame], pd.Series]:
    if (code := response_code(text, training.frame.columns)).is_name:
        return operator.itemgetter(code.text)
    variable = learn_variables([(code,)], training)[code]
    if len(variable.labels) > 1:
        raise ModelError(f"The response {text} has several columns. Fit a model to each.")
    if training.is_sample:  # Other responses are worked out once, from all the rows.
        variable.require_rows_stand_alone(training.frame)

    def read(table: pd.DataFrame) -> pd.Series:
        values = variable.read(table).ravel()
        if levels := variable.levels:
            base = getattr(variable.contrasts, "base", None)
            order = sorted(levels, key=lambda level: level != base)
            values = pd.Categorical.from_codes(values, levels, variable.is_ordered)
            values = values.astype(float) if order == [0, 1] else values.reorder_categories(order)
        return pd.Series(values, table.index, name=text)

    return read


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
