"""A regression with some rows held out, whose transforms and default priors are learned again."""

import contextlib

import numpy as np
import pandas as pd

from tfbayes.data.rows.nests import Batch, take
from tfbayes.data.rows.rows import Given, Rows
from tfbayes.errors import ModelError
from tfbayes.formulas import tables
from tfbayes.formulas.kinds import formula_model
from tfbayes.formulas.model import FormulaModel
from tfbayes.formulas.regression import _problem
from tfbayes.formulas.specification import UserTable
from tfbayes.models.problem import Problem


def with_weights(
    model: FormulaModel, weights: np.ndarray, places: np.ndarray
) -> tuple[Problem, Batch]:
    """The problem without the rows whose weight is 0, and the rows at `places` as it encodes them.

    The rest may not say how to read those rows, as when a fold has all of a category. The held-out
    rows then stay in the table with no weight, so that only their predictors are seen.
    """
    frame, y = model.given.sample.x, model.rows.sample["y"].numpy()

    def on(kept: np.ndarray) -> tuple[Problem, Batch]:
        fewer = _on_table(model, frame[kept], weights[kept])
        same_y = np.array_equal(fewer.rows.sample["y"], y[kept])
        if not (same_y and fewer.encoder.classes == model.encoder.classes):
            raise ModelError("The response is read otherwise without the held-out rows.")
        inputs = fewer.encoder.inputs(frame.iloc[places], "new")
        return _problem(fewer, False), take(model.rows.sample, places) | {"x": inputs}

    with contextlib.suppress(ModelError):
        return on(weights > 0)
    return on(np.ones(len(frame), bool))


def _on_table(model: FormulaModel, frame: pd.DataFrame, weights: np.ndarray) -> FormulaModel:
    spec = model.spec._replace(table=UserTable())
    given = spec.extra_columns.get("row_weights")
    if given is not None or np.any(weights != 1):
        # A column that held the weights must not become one of those that a dot stands for.
        is_spent = isinstance(given, str) and given not in tables.predictor_columns(model)
        available = tuple(k for k in spec.table_columns if not (is_spent and k == given))
        extra = spec.extra_columns | {"row_weights": weights}
        spec = spec._replace(extra_columns=extra, table_columns=available)
        frame = frame.assign(**{"(row_weights)": weights})
    return formula_model(spec, Rows(Given(frame)))
