"""The terms of a formula, and the table of those that are written as calls."""

from collections.abc import Callable

from tfbayes.formulas.expressions.variable import Training
from tfbayes.formulas.terms.dependent.autoregression import Autoregression
from tfbayes.formulas.terms.dependent.gaussian_process import GaussianProcess
from tfbayes.formulas.terms.dependent.season import Season
from tfbayes.formulas.terms.dependent.spatial import Spatial
from tfbayes.formulas.terms.dependent.trend import Trend
from tfbayes.formulas.terms.offset import Offset
from tfbayes.formulas.terms.smooth import Smooth
from tfbayes.formulas.terms.term import Term

TERMS: dict[str, Callable[[str, Training], Term]] = {
    "offset": Offset,
    "s": Smooth,
    "trend": Trend,
    "season": Season,
    "ar": Autoregression,
    "gp": GaussianProcess,
    "spatial": Spatial,
}
