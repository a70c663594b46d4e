"""`Variable`: one column or expression of a formula, read alike at the training rows and others."""

import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from formulaic.transforms.contrasts import Contrasts, CustomContrasts, TreatmentContrasts

from tfbayes.annotations import Stored
from tfbayes.data import columns
from tfbayes.data.table import require_columns
from tfbayes.errors import ModelError
from tfbayes.formulas.expressions.expression import Expression
from tfbayes.formulas.expressions.functions import Categories, levels_of
from tfbayes.formulas.expressions.syntax import Code, names_in, tree_of

_ROWS_CHECKED, _ROWS_KEPT = 1000, 200


class Training(NamedTuple):
    """What terms are learned from.

    Attributes:
        scope: The caller's variables and functions that the formulas name.
        encodings: What transforms have learned, by their text. Any that are here at first, from a
            file, are used as they are. The others are added.
        is_sample: Whether `frame` is only a sample of a streamed dataset.
        unused: The other columns that the user's table had.
        covariances: The known covariances among the levels of groups, by name.
    """

    frame: pd.DataFrame
    weights: np.ndarray
    scope: Mapping[str, Any]
    encodings: dict[str, Stored]
    is_sample: bool = False
    unused: Collection[str] = ()
    covariances: Mapping[str, Any] = {}


def columns_of(code: Code, available: Collection[str]) -> list[str]:
    if code.is_name:
        return [code.text]
    return [name for name in names_in(tree_of(code.text, available)) if name in available]


class Variable:
    """Numbers, in one column or several, or categories. As in R, booleans are categories.

    Attributes:
        names: The table's columns that it reads.
        levels: The categories, or None for numbers.
        labels: For numbers, the name of each column.
        is_logical: Whether the categories are those of booleans.
        spans_intercept: Whether its columns sum to 1, so that one is left out beside an intercept.
    """

    def __init__(
        self, code: Code, training: Training, state: Stored, term: Callable | None = None
    ) -> None:
        frame, self.text = training.frame, code.text
        self.names = columns_of(code, frame.columns)
        require_columns(frame, self.names)
        self._expression = None
        self._kept: tuple[pd.DataFrame, np.ndarray] | None = None
        if code.is_name:
            self.levels = columns.find_levels(frame[code.text])
            value = frame[code.text] if self.levels else columns.numbers(frame[code.text])
        else:
            tree = tree_of(code.text, frame.columns)
            self._expression = Expression(tree, training.scope, state, term)
            self._kinds = {name: _kind_of(frame[name]) for name in self.names}
            # A sample's sum or maximum is not the dataset's.
            value, self.levels = self._evaluate(frame, not training.is_sample), None
        chosen = value if isinstance(value, Categories) else Categories(value)
        found, self.contrasts = self._as_table(chosen.values, frame), _contrasts(chosen.contrasts)
        first, self.labels = found.iloc[:, 0], list(found.columns)
        self.is_logical = first.dtype == bool and found.shape[1] == 1 and chosen is not value
        self.is_ordered = bool(getattr(first.dtype, "ordered", False))
        if self.is_logical:
            self.levels = [False, True]
        elif not self.levels and (chosen is value or first.dtype.kind in "OUS"):
            self.levels = chosen.levels or levels_of(first)
            if all(frame[name].dtype.kind != "f" for name in self.names):
                self.levels = [*map(_without_point, self.levels)]
        elif first.dtype.kind in "mMc" and not self.levels:
            raise ModelError(
                f"{self.text} holds dates, times or complex numbers. Turn them into real numbers, "
                "as in I((date - date.min()).dt.days)."
            )
        if self.levels and found.shape[1] > 1:
            raise ModelError(f"{self.text} gives several columns of categories. Give each a term.")
        own = getattr(value, "__formulaic_metadata__", None)
        self.spans_intercept = bool(self.levels or (own and own.spans_intercept))

    def read(self, frame: pd.DataFrame) -> np.ndarray:
        """The categories' codes, or else the numbers as [row, column]."""
        if self._kept is None:
            return self._read(frame)
        if not self._gives(*self._kept):
            raise ModelError(
                f"{self.text} no longer gives what it gave at the training rows, so a variable or "
                "a function that it uses has changed. Put that back, or make the model again."
            )
        values = self._read(frame)
        if len(frame) > 1:
            self._refuse_dependence(frame, values)
        return values

    def _read(self, frame: pd.DataFrame) -> np.ndarray:
        if self._expression:
            value = self._evaluate(frame)
            value = value.values if isinstance(value, Categories) else value
        elif self.is_logical:
            value = _booleans(frame[self.text])
        elif self.levels:
            return columns.codes(frame[self.text], self.levels)
        else:
            return columns.numbers(frame[self.text]).astype(float)[:, None]
        return self._encoded(self._as_table(value, frame))

    def require_rows_stand_alone(self, frame: pd.DataFrame) -> None:
        """Check the training rows, and from now on check opaque code whenever it is read."""
        if not self._expression:
            return
        self._refuse_dependence(frame, values := self._read(frame))
        if self._expression.is_opaque:
            order = np.argsort(values.reshape(len(frame), -1)[:, 0], kind="stable")
            spread = order[np.linspace(0, len(frame) - 1, _ROWS_KEPT).astype(int)]
            places = np.union1d(spread, self._extremes(frame, values))
            self._kept = frame[self.names].iloc[places].copy(), values[places]

    def _refuse_dependence(self, frame: pd.DataFrame, values: np.ndarray) -> None:
        """Read some of the rows in another order, and the extreme ones alone."""
        some = np.random.default_rng(0).permutation(len(frame))[: 2 * _ROWS_CHECKED : 2]
        size = np.abs(np.nan_to_num(values.reshape(len(frame), -1))).mean(0)
        for places in (some, *self._extremes(frame, values)[:, None]):
            if not self._gives(frame.iloc[places], values[places], size):
                raise ModelError(
                    f"The value of {self.text} at one row depends on other rows, or on the row's "
                    "position, so it would mean something else at new rows. Work it out as a "
                    "column of the table, or use center() or scale(), which remember their numbers."
                )

    def _extremes(self, frame: pd.DataFrame, values: np.ndarray) -> np.ndarray:
        """The rows with the least and greatest value and, for opaque code, of each input too."""
        found = [np.nan_to_num(values.reshape(len(frame), -1)[:, 0])]
        if self._expression and self._expression.is_opaque:
            found += [frame[name] for name in self.names if frame[name].dtype.kind in "iufM"]
        return np.unique([place for each in found for place in (each.argmin(), each.argmax())])

    def _gives(self, frame: pd.DataFrame, expected: np.ndarray, size: Any = None) -> bool:
        size = np.abs(np.nan_to_num(expected)).mean(0) if size is None else size
        try:
            found = self._read(frame)
        except ModelError:
            return False
        is_alike = found.shape == expected.shape
        return is_alike and np.allclose(found, expected, 1e-5, 1e-5 * size, equal_nan=True)

    def _encoded(self, found: pd.DataFrame) -> np.ndarray:
        if self.is_logical:
            return found.iloc[:, 0].to_numpy(np.int32)
        return (
            columns.codes(found.iloc[:, 0], self.levels) if self.levels else found.to_numpy(float)
        )

    def _evaluate(self, frame: pd.DataFrame, keep_summaries: bool = False) -> Any:
        assert self._expression
        checked = {name: _as_kind(frame[name], kind) for name, kind in self._kinds.items()}
        try:
            return self._expression(
                pd.DataFrame(checked, pd.RangeIndex(len(frame))), keep_summaries
            )
        except ModelError as error:
            raise ModelError(f"In {self.text}: {error}") from error
        except Exception as error:
            reason = f"{type(error).__name__}: {str(error).rstrip('.')}"
            raise ModelError(f"The term {self.text} cannot be worked out. {reason}.") from error

    def _as_table(self, value: Any, frame: pd.DataFrame) -> pd.DataFrame:
        """A value's columns under their labels."""
        own = getattr(getattr(value, "__formulaic_metadata__", None), "column_names", None)
        value = getattr(value, "__wrapped__", value)
        value = pd.DataFrame(value) if isinstance(value, dict) else value
        if np.ndim(value) not in (1, 2) or len(value) != len(frame) or not np.size(value):
            raise ModelError(
                f"{self.text} must have a value for each of the {len(frame):,} rows, but it has "
                f"shape {np.shape(value)}. Make what it reads a column of the table."
            )
        found = pd.DataFrame(value)
        parts = [f"{self.text}[{k}]" for k in own or found.columns]
        labels = parts if np.ndim(value) == 2 else [self.text]
        return found.infer_objects().set_axis(frame.index).set_axis(labels, axis=1)


def _without_point(level: Any) -> Any:
    """Arithmetic on integers is in floats, but its levels are labelled as integers."""
    return int(level) if isinstance(level, float) and level.is_integer() else level


def _contrasts(given: Any) -> Contrasts:
    given = TreatmentContrasts if given is None else given
    if inspect.isclass(given) and issubclass(given, Contrasts):
        return given()
    if not (isinstance(given, Contrasts | dict) or np.ndim(given) == 2):
        raise ModelError(
            f"C() takes contrasts such as Sum, Helmert, Treatment('b') or a matrix, not {given!r}."
        )
    return given if isinstance(given, Contrasts) else CustomContrasts(given)


def _kind_of(column: pd.Series) -> pd.Series:
    """A column's levels, or else none of its rows, with the dtype that expressions get."""
    if column.dtype.kind in "mM":
        return column.iloc[:0]
    if (levels := columns.find_levels(column, declared=True)) is None:
        return pd.Series(columns.numbers(column)[:0])
    if isinstance(column.dtype, pd.CategoricalDtype):
        return pd.Series(pd.Categorical(levels, levels, column.cat.ordered))
    return pd.Series(levels)


def _as_kind(column: pd.Series, kind: pd.Series) -> Any:
    if len(kind):
        return kind.array.take(columns.codes(column, kind.tolist()))
    if kind.dtype.kind in "mM":
        is_other = column.isna() | (column.dtype.kind != kind.dtype.kind)
        columns.reject_rows(column, is_other, "no date or time", "Convert it, with pd.to_datetime.")
        return column.array
    if kind.dtype == bool:
        return _booleans(column)
    values = columns.numbers(column)
    return values.astype(np.int64) if values.dtype == bool else values


def _booleans(column: pd.Series) -> np.ndarray:
    values = columns.numbers(column)
    remedy = "The training data had True and False."
    columns.reject_rows(column, ~np.isin(values, (0, 1)), "an unseen category", remedy)
    return values.astype(bool)
