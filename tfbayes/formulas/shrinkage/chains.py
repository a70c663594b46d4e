"""The chains of the horseshoe's Gibbs sampler, and how they warm up, stop and are judged."""

from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from tfbayes.annotations import Nest
from tfbayes.diagnostics import checks
from tfbayes.formulas.model import FormulaModel
from tfbayes.formulas.shrinkage import gibbs, linear_form
from tfbayes.inference.core.run import Run
from tfbayes.inference.mcmc import drawing
from tfbayes.inference.mcmc.chains import Chains, default_num_chains
from tfbayes.inference.mcmc.drawing import Draws, Goal
from tfbayes.inference.mcmc.driver import run_chains
from tfbayes.inference.mcmc.gradient_policy import sample_by_gradients
from tfbayes.inference.mcmc.policy import ChainOptions, Findings, Ledger, OneWindow, Plan, Policy
from tfbayes.ops import random
from tfbayes.results.posterior import Posterior
from tfbayes.runtime.block import Records, State, Stepper, capacity_for
from tfbayes.runtime.callbacks import OF_GIBBS_CHAINS

# Starting a sweep's ops takes as long as this much work, so small problems get many chains.
_OVERHEAD = 2**24
_REMEDY = (
    "Different sets of columns may explain the rows about equally well. Raise target_ess, which "
    "lets the chains run for longer."
)


class GibbsChains(Chains):
    COUNTED = ("sweeps",)

    def __init__(self, run: Run[FormulaModel], sampler: gibbs.Gibbs, count: int) -> None:
        super().__init__(run, count, run.num_replicas(count, _OVERHEAD))
        self.shared["rows"], width = sampler.form.data, count // self.replicas
        self.work = sampler.sweeps * (count * sampler.form.work + self.replicas * _OVERHEAD)
        layout, density, capacity = run.layout, run.density, capacity_for(width * run.dim, 64)

        def noise(seed: tf.Tensor, shared: Nest, _: tf.Tensor) -> tf.Tensor:
            seeds = random.many_seeds(seed, capacity * (sampler.sweeps + 1))
            return tf.reshape(seeds, [capacity, -1, 2])

        def step(state: State, shared: Nest, seeds: tf.Tensor) -> tuple[State, Records]:
            first = sampler.form.state_of(layout.constrain(state["position"]))
            last = sampler.step(first, shared["rows"], seeds)
            points = layout.unconstrain(sampler.form.values_of(last))
            record = {"position": points, "lp": density.values(points, shared["data"])}
            return {"position": points, "counts": state["counts"] + sampler.sweeps}, record

        arguments = noise, step, capacity, self.work / self.replicas / 5, self.replicas
        self.stepper = Stepper(("horseshoe", width), *arguments, is_light=True)

    def place(self, positions: np.ndarray) -> None:
        self.state["position"] = self.run.cast(positions)


@dataclass(frozen=True)
class Settling(OneWindow):
    """There is nothing to tune, so warm-up only lets the chains forget where they began."""

    steps: int = 30

    def begin(self, chains: GibbsChains, num_warmup: int | None, positions: Nest) -> Plan:
        run = chains.run
        spread = run.start + run.rng.uniform(-1, 1, (chains.num_chains, run.dim))
        chains.place(spread if positions is None else positions)
        return {"length": self.steps if num_warmup is None else num_warmup}


@dataclass(frozen=True)
class WorkBudget:
    """Draw to the target ESS. Past the usual work, go on only while the verdict would fail."""

    # For each effective draw wanted.
    usual_work: float = 2e7
    most_work: float = 1.5e8
    least_budgeted_ess: int = 1000
    first_draws: int = 100
    most_draws_per_ess: int = 100
    # Chains whose R-hat is above this had not settled, so their draws count as warm-up.
    unsettled_r_hat: float = 1.25
    max_retries: int = 2

    def open(self, chains: GibbsChains, options: ChainOptions) -> Ledger:
        return {"retries": 0}

    def _steps(self, chains: GibbsChains, options: ChainOptions, work: float) -> int:
        return int(work * max(options.target_ess, self.least_budgeted_ess) / chains.work)

    def goal(self, chains: GibbsChains, options: ChainOptions, ledger: Ledger) -> Goal:
        most = (
            self.most_draws_per_ess
            * max(options.target_ess, self.least_budgeted_ess)
            // chains.num_chains
        )
        most = min(most, self._steps(chains, options, self.most_work) // options.thin)
        wanted = options.num_draws, options.thin, options.target_ess
        return Goal(*wanted, self.first_draws, max(most, 10 * self.first_draws), most_growth=1.5)

    def should_stop(
        self, chains: GibbsChains, options: ChainOptions, ledger: Ledger, need: float, draws: Nest
    ) -> bool:
        if not (draws and draws.found):
            return False
        is_spent = chains.counted_steps * 1.25 > self._steps(chains, options, self.usual_work)
        passes = not checks.chains(draws.found, draws.label, "")
        return (is_spent and passes) or self._is_unsettled(options, ledger, draws)

    def _is_unsettled(self, options: ChainOptions, ledger: Ledger, draws: Draws) -> bool:
        may_retry = ledger["retries"] < self.max_retries and options.num_warmup is None
        return bool(may_retry and draws.found and draws.found.r_hat.max() > self.unsettled_r_hat)

    def retry(
        self, chains: GibbsChains, options: ChainOptions, ledger: Ledger, draws: Draws
    ) -> bool:
        ledger["retries"] += (again := self._is_unsettled(options, ledger, draws))
        return again


def _judge(chains: GibbsChains, draws: Draws, goal: Goal) -> Findings:
    doubts, info = drawing.judge(chains.run, draws, goal, _REMEDY)
    counts = {"num_steps": chains.num_steps, "num_gradients": 0, "num_divergences": 0}
    return doubts, info | {"method": "gibbs", **chains.run.split_facts, **counts}


def sample_shrunk(run: Run[FormulaModel], options: ChainOptions) -> Posterior:
    """By Gibbs sampling where that applies, and otherwise by gradients."""
    is_free = options.method == "auto" and not (options.target_accept or run.jit_compile)
    if not (is_free and run.split != "rows" and linear_form.suits(run.problem.structure)):
        return sample_by_gradients(run, options)
    form = run.problem.memo.get(
        "linear form", lambda: linear_form.LinearForm(run.problem.structure)
    )
    # Each more chain needs more draws in all before R-hat settles.
    wanted = 32 if 64 * form.work < _OVERHEAD else 8 if 4 * form.work < _OVERHEAD else 4
    count = options.num_chains or default_num_chains(run, wanted)
    drawing.require_room(run, count, options.num_draws)
    run.runner.callbacks.watch(OF_GIBBS_CHAINS)
    policy = Policy(Settling(), WorkBudget(), _judge)
    return run_chains(GibbsChains(run, gibbs.Gibbs(form), count), policy, options)
