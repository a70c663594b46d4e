"""`Columns`: the matrix of some terms, made alike for the training rows and for new ones."""

import contextlib
import re
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from formulaic import Formula, ModelMatrix, ModelSpec, SimpleFormula
from formulaic.errors import DataMismatchWarning, FormulaicError
from formulaic.transforms import TRANSFORMS
from formulaic.utils.variables import get_required_variables

from tfbayes.annotations import Nest, Stored
from tfbayes.data import columns
from tfbayes.data.table import require_columns
from tfbayes.errors import ModelError


class Training(NamedTuple):
    """What terms are learned from.

    Attributes:
        scope: The caller's variables and functions that the formulas name.
        encodings: What transforms have learned, by their text. Any that are here at first, from a
            file, are used as they are. The others are added.
    """

    frame: pd.DataFrame
    weights: np.ndarray
    scope: Mapping[str, Any]
    encodings: dict[str, Stored]


def columns_used(formula: SimpleFormula, frame: pd.DataFrame) -> list[str]:
    """The columns that terms read: every bare name, and any name in a call that is a column."""
    names = []
    for factor in (factor for term in formula for factor in term.factors):
        if factor.eval_method.name == "LOOKUP":
            names.append(factor.expr)
        elif factor.eval_method.name == "PYTHON":
            # `Factor.required_variables` misses the arguments of transforms such as bs(x, df=5).
            found = get_required_variables(factor.expr, {"Q": TRANSFORMS["Q"]})
            roots = {name for each in found if "value" in each.roles for name in (each, each.root)}
            names += sorted(roots.intersection(frame.columns), key=factor.expr.find)
    return [str(name) for name in dict.fromkeys(names)]


def one_term(code: str) -> SimpleFormula:
    return Formula(f"0 + {code}")


class Columns:
    """The model matrix of some terms. Transforms and categories remember the training rows.

    Attributes:
        names: The table's columns that the terms read.
        labels: The names of the matrix's columns, without any intercept.
    """

    def __init__(self, formula: SimpleFormula, training: Training) -> None:
        frame, self._scope = training.frame, {**training.scope, "sqrt": np.sqrt}
        self._text = " + ".join(map(str, formula))
        self.names = columns_used(formula, frame)
        require_columns(frame, self.names)
        in_calls = [name for name in self.names if name not in map(str, formula)]
        self._dates = [name for name in in_calls if frame[name].dtype.kind in "mM"]
        others = [name for name in self.names if name not in self._dates]
        self._levels = {name: columns.find_levels(frame[name]) for name in others}
        self.has_intercept = any(str(term) == "1" for term in formula)
        state = _from_stored(training.encodings.get(self._text, {"items": []}))
        self._spec = ModelSpec(formula, na_action="ignore", output="numpy", transform_state=state)
        self._spec = self._evaluate(frame).model_spec
        with contextlib.suppress(TypeError):  # The user's own transform is learned again instead.
            training.encodings[self._text] = _as_stored(self._spec.transform_state)
        self.labels = [self._label(name) for name in self._spec.column_names[self.has_intercept :]]

    def read(self, frame: pd.DataFrame) -> np.ndarray:
        require_columns(frame, self.names)
        matrix = np.asarray(self._evaluate(frame), np.float64)[:, int(self.has_intercept) :]
        for place in np.flatnonzero(~np.isfinite(matrix).all(0)):
            column = pd.Series(matrix[:, place], frame.index, name=self.labels[place])
            remedy = "Drop such rows, or change the transform."
            columns.reject_rows(column, ~np.isfinite(column), "no finite value", remedy)
        return matrix

    def _evaluate(self, frame: pd.DataFrame) -> ModelMatrix:
        checked = {name: frame[name].array for name in self._dates}
        for name, levels in self._levels.items():
            if levels is None:
                values = columns.numbers(frame[name])
                checked[name] = values.astype(np.int64) if values.dtype.kind in "iu" else values
            else:
                codes = columns.codes(frame[name], levels)
                checked[name] = pd.Categorical.from_codes(codes, levels)
        try:
            with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
                warnings.simplefilter("error", DataMismatchWarning)
                table = pd.DataFrame(checked, pd.RangeIndex(len(frame)))
                return self._spec.get_model_matrix(table, context=self._scope)
        except DataMismatchWarning as error:
            unseen = re.search(r"\{.*\}", str(error))
            raise ModelError(
                f"In {self._text}, the training data had no category {unseen and unseen[0]}. Leave "
                "out such rows, or model the column as a group, with (1 | column)."
            ) from error
        except (FormulaicError, ValueError, TypeError) as error:
            if isinstance(error.__cause__, ModelError):
                raise ModelError(f"In {self._text}: {error.__cause__}") from error
            raise ModelError(
                f"The terms {self._text} cannot be worked out: {error} Each name must be a column "
                "of the table, or be defined where regression is called."
            ) from error

    def _label(self, name: str) -> str:
        """A column's label, with categories as `linear_regression` has them: "g=b" for "g[T.b]"."""
        categories = [re.escape(name) for name, levels in self._levels.items() if levels]
        factors = "|".join([*categories, "C[(][^:]*[)]"])
        whole = rf"(?:^|(?<=:))({factors})\[(?:T\.)?(.*?)\](?=:|$)"
        return re.sub(whole, r"\1=\2", name)


def _as_stored(state: Nest) -> Stored:
    """A dict is stored as its items, since JSON would turn its keys into text."""
    if isinstance(state, dict):
        return {"items": [[_as_stored(key), _as_stored(part)] for key, part in state.items()]}
    if isinstance(state, list):
        return [*map(_as_stored, state)]
    is_numbers = isinstance(state, np.ndarray | np.generic) and state.dtype.kind in "biuf"
    if not (is_numbers or isinstance(state, str | int | float | None)):
        raise TypeError(f"A file cannot hold a {type(state).__name__}.")
    return state


def _from_stored(stored: Stored) -> Nest:
    if isinstance(stored, dict):
        return {key: _from_stored(part) for key, part in stored["items"]}
    return [*map(_from_stored, stored)] if isinstance(stored, list) else stored
