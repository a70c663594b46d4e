"""`Report`: what a result knows besides its draws or its fit, and how a file holds that."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tfbayes.annotations import Stored
from tfbayes.diagnostics.verdict import Diagnostics, Doubt
from tfbayes.models.parameters.schema import Schema
from tfbayes.models.probe import Probe, signature
from tfbayes.models.problem import Problem
from tfbayes.prediction.adjusted import Calibration
from tfbayes.results.estimate import Estimate


@dataclass(frozen=True)
class Report:
    """What a run says of itself.

    Attributes:
        problem: None for a result that was loaded without its model.
        probe: By which the model is recognised. A loaded result has its file's `signature` instead.
        calibration: What a network's validation rows taught, if it has any.
    """

    method: str
    schema: Schema
    problem: Problem | None
    probe: Probe | None
    info: dict[str, Any] = field(default_factory=dict)
    diagnostics: Diagnostics = Diagnostics()
    log_evidence: Estimate | None = None
    history: dict[str, np.ndarray] = field(default_factory=dict)
    calibration: Calibration | None = None
    signature: Stored = None

    def stored(self) -> Stored:
        evidence, problem = self.log_evidence, self.problem
        return {
            "method": self.method,
            "schema": vars(self.schema),
            "model": self.signature
            or (signature(problem, self.probe) if problem and self.probe else None),
            "info": self.info,
            "problems": self.diagnostics.problems,
            "codes": self.diagnostics.codes,
            "unchecked": self.diagnostics.unchecked,
            "log_evidence": evidence and [evidence.value, evidence.standard_error],
            "history": self.history,
            "calibration": self.calibration and vars(self.calibration),
        }

    @classmethod
    def restored(cls, stored: Stored) -> "Report":
        shapes = {name: tuple(shape) for name, shape in stored["schema"]["shapes"].items()}
        doubts = (Doubt(*each) for each in zip(stored["codes"], stored["problems"], strict=True))
        verdict, evidence = (
            Diagnostics(tuple(doubts), tuple(stored["unchecked"])),
            stored["log_evidence"],
        )
        return cls(
            stored["method"],
            Schema(**stored["schema"] | {"shapes": shapes}),
            None,
            None,
            dict(stored["info"]),
            verdict,
            evidence and Estimate(np.float64(evidence[0]), np.float64(evidence[1]), verdict),
            stored["history"],
            stored["calibration"] and Calibration(**stored["calibration"]),
            stored["model"],
        )
