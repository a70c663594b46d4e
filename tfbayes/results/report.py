"""`Report`: a result's metadata, such as its method and verdict, and how a file stores them."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tfbayes.annotations import Stored
from tfbayes.diagnostics import checks
from tfbayes.diagnostics.verdict import Diagnostics, Doubt, extended
from tfbayes.models.parameters.schema import Schema
from tfbayes.models.probe import Probe, signature
from tfbayes.models.problem import Problem
from tfbayes.prediction.adjusted import Calibration
from tfbayes.results.estimate import Estimate

# The method of a result that joins the fits of several tables.
POOL = "pool"


@dataclass(frozen=True)
class Report:
    """Everything in a result except its draws or its fitted distribution.

    Attributes:
        problem: None for a result that was loaded without its model.
        probe: Densities that identify the model. A loaded result has a `signature` instead.
        calibration: What was tuned on a network's validation rows, if it has any.
        options: Those of the method's options that a refit repeats.
        tuning: The "metric" and the "bends" of gradient chains, as a checkpoint holds them.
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
    options: dict[str, Any] = field(default_factory=dict)
    tuning: Stored = None

    def doubting(self, doubts: list[Doubt]) -> "Report":
        """This report, with a verdict that also fails for `doubts` or for a NaN log evidence."""
        evidence, known = self.log_evidence, self.diagnostics.problems
        if evidence is not None and np.isnan(evidence.value):
            doubts = doubts + checks.finite({"The log evidence": evidence.value})
        if not (new := [each for each in doubts if each.sentence not in known]):
            return self
        verdict = extended(self.diagnostics, new)
        evidence = evidence and replace(evidence, diagnostics=verdict)
        return replace(self, diagnostics=verdict, log_evidence=evidence)

    def stored(self) -> Stored:
        evidence, problem = self.log_evidence, self.problem
        model = self.signature or (problem and self.probe and signature(problem, self.probe))
        return {
            "method": self.method,
            "schema": self.schema.stored(),
            "model": model or None,
            "info": self.info,
            "problems": self.diagnostics.problems,
            "codes": self.diagnostics.codes,
            "unchecked": self.diagnostics.unchecked,
            "log_evidence": evidence and [evidence.value, evidence.standard_error],
            "history": self.history,
            "calibration": self.calibration and vars(self.calibration),
            "options": self.options,
            "tuning": self.tuning,
        }

    @classmethod
    def restored(cls, stored: Stored) -> "Report":
        schema, info = Schema.restored(stored["schema"]), dict(stored["info"])
        if schema.tree is not None and "mode" in info:  # A file holds tuples as lists.
            info["mode"] = schema.pack(schema.unpack(info["mode"]))
        doubts = (Doubt(*each) for each in zip(stored["codes"], stored["problems"], strict=True))
        verdict = Diagnostics(tuple(doubts), tuple(stored["unchecked"]))
        evidence = stored["log_evidence"]
        return cls(
            stored["method"],
            schema,
            None,
            None,
            info,
            verdict,
            evidence and Estimate(np.float64(evidence[0]), np.float64(evidence[1]), verdict),
            stored["history"],
            stored["calibration"] and Calibration(**stored["calibration"]),
            stored["model"],
            dict(stored.get("options", {})),
            stored.get("tuning"),
        )
