"""`CurveDesign`: the columns that a curve reads."""

from typing import NoReturn

import numpy as np
import pandas as pd
import tensorflow as tf

from tfbayes.annotations import Nest
from tfbayes.data import columns
from tfbayes.data.table import require_columns
from tfbayes.errors import ModelError
from tfbayes.formulas.expressions.expression import Expression
from tfbayes.formulas.expressions.functions import CONSTANTS
from tfbayes.formulas.expressions.syntax import Code, names_in, tree_of
from tfbayes.formulas.expressions.variable import Training, columns_of
from tfbayes.formulas.nonlinear.curve import Curve
from tfbayes.formulas.terms.columns import learn_variables
from tfbayes.formulas.terms.design import Design
from tfbayes.formulas.terms.parsing import Parsed
from tfbayes.formulas.terms.term import Arrays
from tfbayes.prediction.predictor import Groups


class CurveDesign(Design):
    """It has no coefficients. Its "parts" hold a column for each part that varies by row."""

    def __init__(self, curve: Curve, response: str, training: Training) -> None:
        super().__init__(Parsed(response, [], [], []), training)
        known = {*training.frame.columns, *training.scope, *CONSTANTS}
        for name in (k for code in curve.parts for k in names_in(tree_of(code.text, known))):
            if name not in known:
                _refuse(name, training)
        by_row = [code for code in curve.parts if columns_of(code, training.frame.columns)]
        self.curve = curve
        self._variables = learn_variables([(code,) for code in by_row], training)
        self._numbers = {k: _number(k, training) for k in curve.parts if k not in by_row}
        for each in self._variables.values():
            if (each.levels and not each.is_logical) or len(each.labels) > 1:
                raise ModelError(
                    f"{each.text} is not one column of numbers, so the curve cannot use it. Put it "
                    f'in the formula of a parameter, as in "{curve.names[0]} ~ {each.text}".'
                )
            each.require_rows_stand_alone(training.frame)
        self.predictors = [name for each in self._variables.values() for name in each.names]

    def arrays(self, frame: pd.DataFrame, groups: Groups) -> Arrays:
        require_columns(frame, self.predictors)
        parts = np.zeros((len(frame), len(self._variables)))
        for place, each in enumerate(self._variables.values()):
            parts[:, place] = each.read(frame).ravel()
            column = pd.Series(parts[:, place], frame.index, name=each.text)
            remedy = "For a dose of 0, write a power such as (dose / half)^slope, and not a log."
            columns.reject_rows(column, ~np.isfinite(column), "no finite value", remedy)
        return super().arrays(frame, groups) | {"parts": parts}

    def value(self, parameters: list[Nest], x: Arrays) -> tf.Tensor:
        """The curve, from each parameter's value at each row."""
        known = dict(zip(self._variables, tf.unstack(x["parts"], axis=1), strict=True))
        known |= self._numbers
        return self.curve(parameters, [known[code] for code in self.curve.parts])


def _number(code: Code, training: Training) -> np.float64:
    try:
        value = Expression(tree_of(code.text, ()), training.scope, {}, None)(pd.DataFrame())
        return np.float64(float(value))
    except (TypeError, ValueError, ArithmeticError):
        _refuse(code.text, training)


def _refuse(text: str, training: Training) -> NoReturn:
    raise ModelError(
        f"In the curve, {text} is no column, number or parameter. The columns are "
        f'{[*training.unused][:20]}. A parameter needs a formula, such as "rate ~ 1".'
    )
