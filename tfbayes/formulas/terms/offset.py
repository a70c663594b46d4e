"""`offset(x)`: a column that is added to the linear predictor with a coefficient of 1."""

from typing import Any

import numpy as np
import pandas as pd

from tfbayes.annotations import Stored
from tfbayes.errors import ModelError
from tfbayes.formulas.terms.term import Arrays, CallTerm
from tfbayes.prediction.predictor import Groups


class Offset(CallTerm):
    def evaluate(self, state: dict[str, Stored], x: Any) -> Any:  # type: ignore[override]
        if np.asarray(x).dtype.kind not in "biuf" or getattr(x, "dtype", "") == "category":
            raise ModelError("offset() needs a column of numbers.")
        return np.asarray(x, float)

    def arrays(self, frame: pd.DataFrame, groups: Groups) -> Arrays:
        return {"offset": self.columns.read(frame).sum(1)}
