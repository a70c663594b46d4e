"""`Estimate`: a number with its Monte Carlo error."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from tfbayes.data.views import read_only
from tfbayes.diagnostics.verdict import Diagnostics


@dataclass(frozen=True)
class Estimate:
    """A Monte Carlo estimate.

    Attributes:
        value: A number, an array, or a dict of them.
        standard_error: The Monte Carlo standard error, shaped like `value`. About 95% of the time,
            the truth is within two standard errors.
        diagnostics: The verdict of the run that made the estimate.
    """

    value: Any
    standard_error: Any
    diagnostics: Diagnostics = Diagnostics()

    def __post_init__(self) -> None:
        object.__setattr__(self, "value", read_only(self.value))
        object.__setattr__(self, "standard_error", read_only(self.standard_error))

    def __float__(self) -> float:
        return float(self.value)

    def __repr__(self) -> str:
        if isinstance(self.value, float | np.floating):
            text = f"Estimate({self.value:.6g} ± {self.standard_error:.2g})"
        else:
            text = f"Estimate({self.value} ± {self.standard_error})"
        return text if self.diagnostics.ok else f"{text}\n{self.diagnostics}"
