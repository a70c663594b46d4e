"""`Design`: the right-hand side of one formula, and the arrays that it makes of a table."""

import numpy as np
import pandas as pd

from tfbayes.annotations import Nest
from tfbayes.errors import warn_at_caller
from tfbayes.formulas.expressions.variable import Training
from tfbayes.formulas.terms import TERMS
from tfbayes.formulas.terms.columns import Columns
from tfbayes.formulas.terms.group import Group
from tfbayes.formulas.terms.lines import share_lines
from tfbayes.formulas.terms.parsing import Parsed
from tfbayes.formulas.terms.term import Arrays, Term
from tfbayes.prediction.predictor import Groups


class Design:
    """Turns a table into arrays: "fixed", any "offset", and each term's own under its name.

    Attributes:
        labels: The names of the fixed columns. A smooth's straight line is among them.
        owners: The term of each of those.
        centre: The mean that is taken from each fixed column, if there is an intercept.
        origins: Where each column's component counts from: its `centre`, unless it reaches 0.
        predictors: The table's columns along which to plot predictions.
    """

    def __init__(self, parsed: Parsed, training: Training) -> None:
        self._fixed = Columns(parsed.fixed, training)
        calls = [TERMS[code.partition("(")[0]](code, training) for code in parsed.calls]
        factors = dict.fromkeys(each.factor for each in parsed.groups)
        groups = [Group([k for k in parsed.groups if k.factor == f], training) for f in factors]
        self.terms: list[Term] = [*groups, *calls]
        self.has_intercept = self._fixed.has_intercept
        share_lines(calls, self._fixed, training, parsed.response)
        self.labels = [*self._fixed.labels, *(k for term in calls for k in term.labels)]
        self.owners = [*self._fixed.owners, *(term.name for term in calls for _ in term.labels)]
        self.predictors = [*self._fixed.names, *(k for term in calls for k in term.predictors)]
        lines = [term.arrays(training.frame, "seen")["fixed"] for term in calls if term.labels]
        fixed = np.concatenate([self._fixed.read(training.frame), *lines], 1)
        mean = np.average(fixed, 0, training.weights) if self.labels else np.zeros(0)
        key = f"centre of {parsed.response}"
        self.centre: Nest = training.encodings.setdefault(key, mean * self.has_intercept)
        self.origins: np.ndarray = self.centre * ((fixed > 0).all(0) | (fixed < 0).all(0))

    def arrays(self, frame: pd.DataFrame, groups: Groups) -> Arrays:
        fixed, offsets = [self._fixed.read(frame)], []
        arrays: Arrays = {}
        for term in self.terms:
            own = term.arrays(frame, groups)
            fixed += [own.pop("fixed")] if "fixed" in own else []
            offsets += [own.pop("offset")] if "offset" in own else []
            arrays |= {f"{term.name} {key}": value for key, value in own.items()}
        arrays["fixed"] = np.concatenate(fixed, 1) - self.centre
        return arrays | ({"offset": sum(offsets)} if offsets else {})

    def warn_if_collinear(self, fixed: np.ndarray) -> None:
        size = np.abs(fixed + self.centre).max(0, initial=0) * np.sqrt(len(fixed))
        if not 0 < len(self.labels) < len(fixed):
            return
        own = np.abs(np.diag(np.linalg.qr(fixed, "r")))
        if spare := [self.labels[place] for place in np.flatnonzero(own <= 1e-11 * size)]:
            warn_at_caller(
                f"The columns {spare} are constant, or sums of the others, so only the prior tells "
                "their coefficients apart. Leave those terms out of the formula.",
                UserWarning,
            )
