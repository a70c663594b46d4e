"""`Policy`: every choice that the driver of Markov chains leaves open."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

import numpy as np

from tfbayes.annotations import Stored
from tfbayes.diagnostics.verdict import Doubt
from tfbayes.inference.mcmc.chains import Chains
from tfbayes.inference.mcmc.drawing import Draws, Goal
from tfbayes.inference.mcmc.geometry.metric_fit import MetricFitter

# Where a warm-up schedule has got to, and what a budget has used. Checkpoints store both.
Plan = dict[str, Stored]
Ledger = dict[str, Stored]
# A verdict's doubts, and entries for a result's `info`.
Findings = tuple[list[Doubt], dict[str, Stored]]
C = TypeVar("C", contravariant=True)  # The kind of chains.


@dataclass(frozen=True)
class ChainOptions:
    """The arguments of `sample`, checked. Their names are part of a checkpoint's identity."""

    method: str
    target_ess: int
    num_draws: int | None
    num_warmup: int | None
    num_chains: int | None
    thin: int
    target_accept: float | None


class Schedule(Protocol[C]):
    """A warm-up, as a series of windows. It is a frozen dataclass, and its `repr` its version.

    All that it learns goes into the chains or the plan, so that a run can stop between windows.
    """

    def begin(self, chains: C, num_warmup: int | None, positions: np.ndarray | None) -> Plan:
        """Place the chains, at `positions` if given, and give them a first tuning."""

    def run_window(self, chains: C, plan: Plan) -> Plan | None:
        """Run and learn from the next window. None says that warm-up is over."""


class OneWindow:
    """The base of a schedule that tunes nothing, and only discards `plan["length"]` steps."""

    def run_window(self, chains: Chains, plan: Plan) -> None:
        chains.advance(plan["length"], thin=plan["length"] + 1)


class Budget(Protocol[C]):
    """How long to draw, and whether to drop the draws and try again."""

    def open(self, chains: C, options: ChainOptions) -> Ledger:
        """Start a ledger for newly tuned chains."""

    def goal(self, chains: C, options: ChainOptions, ledger: Ledger) -> Goal: ...

    def should_stop(
        self, chains: C, options: ChainOptions, ledger: Ledger, need: float, draws: Draws | None
    ) -> bool:
        """Whether to end this attempt early. The goal needs `need` times its present draws."""

    def retry(self, chains: C, options: ChainOptions, ledger: Ledger, draws: Draws) -> bool:
        """Whether to try again. If so, this has changed the chains' tuning and the ledger.

        A plan left in `ledger["warm_up"]` is run first, and a new ledger is opened after it.
        """


@dataclass(frozen=True)
class Policy(Generic[C]):
    """How one kind of problem is sampled.

    Attributes:
        judge: Gives the verdict on `(chains, draws, goal)`, and the facts for `info`.
        metric: Fits the mass matrix of gradient chains. Other chains have none.
    """

    schedule: Schedule[C]
    budget: Budget[C]
    judge: Callable[[C, Draws, Goal], Findings]
    metric: MetricFitter | None = None

    @property
    def version(self) -> str:
        """The warm-up's name in a checkpoint: every field of the schedule and the metric."""
        return f"{self.schedule!r}; {self.metric!r}"
