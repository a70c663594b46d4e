"""How `metropolis_hastings` warms up, stops and judges."""

from dataclasses import dataclass

import numpy as np

from tfbayes.diagnostics import checks
from tfbayes.inference.mcmc import drawing
from tfbayes.inference.mcmc.drawing import Draws, Goal
from tfbayes.inference.mcmc.metropolis.chains import MetropolisChains
from tfbayes.inference.mcmc.metropolis.walk import WalkSchedule
from tfbayes.inference.mcmc.policy import ChainOptions, Findings, Ledger, OneWindow, Plan, Policy


@dataclass(frozen=True)
class BurnIn(OneWindow):
    """The warm-up of a fixed proposal: steps that are discarded, with no tuning."""

    default_steps: int = 1000

    def begin(
        self, chains: MetropolisChains, num_warmup: int | None, positions: np.ndarray | None
    ) -> Plan:
        chains.place(chains.first_positions(num_warmup) if positions is None else positions)
        return {"length": self.default_steps if num_warmup is None else num_warmup}


@dataclass(frozen=True)
class OneAttempt:
    # A tuned walk in one dimension takes about four steps for each effective draw.
    first_draws_per_ess: int = 4
    least_first_draws: int = 200
    max_draws: int = 200_000

    def open(self, chains: MetropolisChains, options: ChainOptions) -> Ledger:
        return {}

    def goal(self, chains: MetropolisChains, options: ChainOptions, ledger: Ledger) -> Goal:
        first = self.first_draws_per_ess * options.target_ess // chains.num_chains
        first = max(first, self.least_first_draws)
        return Goal(options.num_draws, options.thin, options.target_ess, first, self.max_draws)

    def should_stop(self, chains: MetropolisChains, *_: object, **__: object) -> bool:
        """Stop once the density has been NaN, since more draws cannot mend that."""
        return chains.total("invalid") > 0

    def retry(self, *_: object, **__: object) -> bool:
        return False


def _judge(chains: MetropolisChains, draws: Draws, goal: Goal) -> Findings:
    rate = chains.total("accepted") / chains.num_transitions
    invalid = int(chains.total("invalid"))
    remedy = "Raise num_draws and num_warmup, or use sample if there is a gradient."
    if not chains.is_tuned:
        remedy = (
            f"The acceptance rate is {rate:.2f}; leave step_size and proposal out to have the "
            "steps tuned, or raise num_draws."
        )
    doubts, info = drawing.judge(chains.run, draws, goal, remedy)
    own_doubts, own_info = chains.findings()
    info |= {"acceptance_rate": rate, "num_steps": chains.num_steps, "num_invalid": invalid}
    doubts = checks.invalid_density(invalid, chains.run.remedies) + doubts + own_doubts
    return doubts, info | own_info


def metropolis_policy(chains: MetropolisChains) -> Policy:
    return Policy(WalkSchedule() if chains.is_tuned else BurnIn(), OneAttempt(), _judge)
