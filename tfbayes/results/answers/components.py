"""What each term of a regression, or each component of a time series, adds to the predictor."""

from typing import Any

import numpy as np
import pandas as pd

from tfbayes.data.alignment import row_index
from tfbayes.data.rows.nests import length
from tfbayes.data.rows.streams import is_dataset
from tfbayes.errors import ModelError
from tfbayes.prediction.predictor import Fitted, Predictor

_DRAWS = 2000


def components(predictor: Predictor, fitted: Fitted, x: Any, prob: float) -> pd.DataFrame:
    if is_dataset(x):
        raise ModelError("components needs its rows at once. Pass a table.")
    x, draws = predictor.shown_rows() if x is None else x, fitted.equal_draws(_DRAWS)
    inputs, levels = predictor.read(x), np.array([1 - prob, 1 + prob]) / 2
    parts: dict[str, list[np.ndarray]] = {}
    for _, part in predictor.parts(draws, {"x": inputs}):
        for name, values in predictor.components(fitted, draws, part["x"]).items():
            found = np.c_[values.mean(0), values.std(0), np.quantile(values, levels, 0).T]
            parts.setdefault(name, []).append(found)
    names = ["mean", "sd", *(f"{round(100 * level, 6):g}%" for level in levels)]
    index = row_index(x, length(inputs))
    tables = {name: pd.DataFrame(np.concatenate(k), index, names) for name, k in parts.items()}
    return pd.concat(tables, names=["component"])
