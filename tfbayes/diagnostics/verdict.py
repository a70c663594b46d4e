"""A result's verdict, and the doubts that it is made of."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from tfbayes.errors import InferenceWarning, warn_at_caller

# Programs and saved files hold these names. Add to them, and never change what one means.
Code = Literal[
    "broadcast",
    "calibration",
    "class_weights",
    "collapsed",
    "constraint",
    "coverage",
    "divergences",
    "energy",
    "ess_target",
    "few_points",
    "fit_mismatch",
    "fit_outside_support",
    "gradient_noise",
    "interrupted",
    "invalid_density",
    "invalid_loss",
    "invalid_values",
    "linearisation",
    "low_ess",
    "max_trajectory",
    "missed_mass",
    "modes",
    "not_converged",
    "not_normalized",
    "pareto_k",
    "particles_disagree",
    "precision",
    "prior_conflict",
    "r_hat",
    "stuck",
    "too_few_draws",
    "uncovered_support",
    "unknown",
    "untrained",
]


class Doubt(NamedTuple):
    """One failed check. The `sentence` names its cause and a remedy."""

    code: Code
    sentence: str


@dataclass(frozen=True)
class Diagnostics:
    """A result's verdict."""

    _doubts: tuple[Doubt, ...] = ()
    _unchecked: tuple[str, ...] = ()

    @property
    def ok(self) -> bool:
        """Whether every check passed."""
        return not self._doubts

    @property
    def problems(self) -> list[str]:
        """One sentence for each failed check, with its cause and a remedy."""
        return [doubt.sentence for doubt in self._doubts]

    @property
    def codes(self) -> list[str]:
        """A short, stable name for each sentence of `problems`, in the same order."""
        return [doubt.code for doubt in self._doubts]

    @property
    def unchecked(self) -> list[str]:
        """What this method's checks cannot know, where that is more than for other methods."""
        return list(self._unchecked)

    def __repr__(self) -> str:
        verdict = "\n- ".join(["Verdict: ok" if self.ok else "Verdict: failed", *self.problems])
        return "\nNot checked: ".join([verdict, *self._unchecked])


def announce(diagnostics: Diagnostics) -> None:
    """Issue one warning for a failed verdict."""
    if not diagnostics.ok:
        warn_at_caller("\n".join(diagnostics.problems), InferenceWarning)


def combined(first: Diagnostics, second: Diagnostics) -> Diagnostics:
    doubts = map(Doubt, first.codes + second.codes, first.problems + second.problems)  # type: ignore[arg-type]
    return Diagnostics(tuple(doubts), (*dict.fromkeys(first.unchecked + second.unchecked),))


def extended(diagnostics: Diagnostics, doubts: list[Doubt]) -> Diagnostics:
    return combined(diagnostics, Diagnostics(tuple(doubts)))
