"""The table of methods that can fit a result's model again. `methods/` fills it in."""

from collections.abc import Callable
from typing import Any

from tfbayes.assessment.cross_validation import Refit
from tfbayes.errors import ModelError
from tfbayes.models.problem import Problem
from tfbayes.results.report import Report

# By the method's name, a function of a problem, the method's options and a seed.
REFITTERS: dict[str, Callable[[Problem, dict[str, Any], Any], Refit]] = {}


def refit_of(report: Report, seed: Any) -> Refit:
    """Fits as the result was fitted, with other row weights."""
    assert report.problem
    if report.method not in REFITTERS:
        raise ModelError(
            f"A result from {report.method} cannot be fitted again. Use loo(), or set rows aside "
            "yourself and check predict(x).score(y)."
        )
    return REFITTERS[report.method](report.problem, report.options, seed)
