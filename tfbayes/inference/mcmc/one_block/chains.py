"""The chains of the one-block sampler, and how they warm up, stop and are judged."""

import math
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from tfbayes.annotations import Nest, Stored
from tfbayes.diagnostics import checks
from tfbayes.inference.core.run import Run
from tfbayes.inference.mcmc import drawing
from tfbayes.inference.mcmc.chains import Chains, count_events, default_num_chains
from tfbayes.inference.mcmc.drawing import Draws, Goal
from tfbayes.inference.mcmc.driver import run_chains
from tfbayes.inference.mcmc.one_block.collapsed import Collapsed
from tfbayes.inference.mcmc.one_block.proposal import Proposal, mended, thinly_covered
from tfbayes.inference.mcmc.policy import ChainOptions, Findings, Ledger, OneWindow, Plan, Policy
from tfbayes.ops import random
from tfbayes.ops.batch import select
from tfbayes.ops.mcmc import metropolis
from tfbayes.results.posterior import Posterior
from tfbayes.runtime.block import Records, State, Stepper

_CHAINS = 8
# In seconds a point: above this, the chains run on two threads.
_WORTH_TWO_THREADS = 5e-5
_REMEDY = 'Raise num_draws, or follow gradients instead, with method="chees".'


class OneBlockChains(Chains):
    COUNTED = ("accepted",)

    def __init__(self, run: Run, collapsed: Collapsed, proposal: Proposal, count: int) -> None:
        cost = 2**30 * (collapsed.seconds > _WORTH_TWO_THREADS)
        super().__init__(run, count, run.num_replicas(count, cost))
        self.collapsed, (self.shared["mixture"], self.efficiency) = collapsed, proposal
        width = count // self.replicas
        capacity = max(collapsed.batch_size // width, 1)

        def noise(seed: tf.Tensor, shared: Nest, _: tf.Tensor) -> list[tf.Tensor]:
            """No proposal depends on the state, so a block's are all made and weighed at once."""
            first, second, third = random.split(seed, 3)
            outer, of_outer = shared["mixture"].draw(capacity * width, first)
            *found, log_marginal = collapsed.weigh(outer, second, np.float64(1), shared["data"])
            uniform = random.log_uniform(of_outer.shape, third, tf.float64)
            found += [log_marginal - of_outer, uniform, outer]
            return [tf.reshape(each, [capacity, width, *each.shape[1:]]) for each in found]

        def step(state: State, shared: Nest, noise: list[tf.Tensor]) -> tuple[State, Records]:
            old = [state["position"], state["log_prob"]], state["log_weight"]
            (point, weight), decision = metropolis.step(old, (noise[:2], noise[2]), 0.0, noise[3])
            counts = count_events(state["counts"], decision.is_accepted)
            record = {"position": point[0], "lp": point[1], "acceptance_rate": decision.probability}
            record["diverging"] = tf.zeros_like(decision.is_accepted)
            heaviest = [state["heaviest"], state["top_weight"]]
            heaviest = select(noise[2] > heaviest[1], [noise[4], noise[2]], heaviest)
            state = {"position": point[0], "log_prob": point[1], "log_weight": weight}
            state |= {"heaviest": heaviest[0], "top_weight": heaviest[1]}
            return state | {"counts": counts}, record

        cost = width * collapsed.seconds * 1e9
        key = "one block", width
        self.stepper = Stepper(key, noise, step, capacity, cost, self.replicas, is_light=True)

    def place(self, positions: np.ndarray) -> None:
        """Their weight is so low that the first proposal replaces them."""
        log_prob = self.run.cast(np.full(len(positions), -np.inf))
        self.state |= {"position": self.run.cast(positions), "log_prob": log_prob}
        self.state["log_weight"] = np.full(len(positions), -1e300)
        self.state["top_weight"] = self.state["log_weight"]
        self.state["heaviest"] = np.tile(self.collapsed.starts[0], (len(positions), 1))

    def sticking_points(self) -> np.ndarray:
        """Among the outer points of each chain's largest weight."""
        proposal = Proposal(self.shared["mixture"], self.efficiency)
        return thinly_covered(self.collapsed, proposal, self.state["heaviest"])

    def mend(self) -> None:
        own = self.collapsed, Proposal(self.shared["mixture"], self.efficiency)
        self.shared["mixture"], self.efficiency = mended(*own, self.sticking_points(), self.run.rng)

    def tuning(self) -> dict[str, Stored]:
        return {"mixture": tf.nest.flatten(self.shared["mixture"]), "efficiency": self.efficiency}

    def set_tuning(self, tuning: dict[str, Stored]) -> None:
        self.shared["mixture"] = tf.nest.pack_sequence_as(self.shared["mixture"], tuning["mixture"])
        self.efficiency = float(tuning["efficiency"])


@dataclass(frozen=True)
class Forgetting(OneWindow):
    """The chains begin as draws of the proposal, which a few steps forget."""

    effective_draws: int = 8

    def begin(self, chains: OneBlockChains, num_warmup: int | None, positions: Nest) -> Plan:
        chains.place(np.tile(chains.run.start, (chains.num_chains, 1)))
        usual = math.ceil(self.effective_draws / chains.efficiency)
        return {"length": usual if num_warmup is None else num_warmup}


@dataclass(frozen=True)
class ToTheTarget:
    least_first_draws: int = 100
    max_draws_per_ess: int = 100
    # If chains stick, and need this many times their draws, the proposal is fitted again.
    shortfall: float = 2.0
    max_retries: int = 2

    def open(self, chains: OneBlockChains, options: ChainOptions) -> Ledger:
        return {"retries": 0}

    def goal(self, chains: OneBlockChains, options: ChainOptions, ledger: Ledger) -> Goal:
        ess = max(options.target_ess, checks.MIN_ESS) / chains.num_chains
        first = max(int(ess / min(chains.efficiency * options.thin, 1)), self.least_first_draws)
        most = max(int(self.max_draws_per_ess * ess), 2 * first)
        return Goal(options.num_draws, options.thin, options.target_ess, first, most)

    def should_stop(
        self,
        chains: OneBlockChains,
        options: ChainOptions,
        ledger: Ledger,
        need: float,
        draws: Nest,
    ) -> bool:
        may_retry = need > self.shortfall and ledger["retries"] < self.max_retries
        ledger["sticks"] = may_retry and bool(len(chains.sticking_points()))
        return ledger["sticks"]

    def retry(
        self, chains: OneBlockChains, options: ChainOptions, ledger: Ledger, draws: Draws
    ) -> bool:
        if sticks := ledger.pop("sticks", False):
            ledger["retries"] += 1
            chains.mend()
            schedule = Forgetting()
            schedule.run_window(chains, schedule.begin(chains, options.num_warmup, None))
        return sticks


def _judge(chains: OneBlockChains, draws: Draws, goal: Goal) -> Findings:
    doubts, info = drawing.judge(chains.run, draws, goal, _REMEDY)
    return doubts, info | {
        "method": "one block",
        **chains.run.split_facts,
        "acceptance_rate": chains.total("accepted") / chains.num_transitions,
        "num_steps": chains.num_steps,
        "num_gradients": 0,
        "num_divergences": 0,
    }


def sample_in_one_block(
    run: Run, collapsed: Collapsed, proposal: Proposal, options: ChainOptions
) -> Posterior:
    count = options.num_chains or default_num_chains(run, _CHAINS)
    drawing.require_room(run, count, options.num_draws)
    chains = OneBlockChains(run, collapsed, proposal, count)
    return run_chains(chains, Policy(Forgetting(), ToTheTarget(), _judge), options)
