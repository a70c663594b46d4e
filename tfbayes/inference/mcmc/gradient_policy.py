"""How `sample` treats a general problem: its chains, its budget, its retries and its verdict."""

import math
from dataclasses import dataclass, replace

import numpy as np

from tfbayes.diagnostics import checks, convergence
from tfbayes.inference.core.run import Run
from tfbayes.inference.mcmc import drawing
from tfbayes.inference.mcmc.chains import default_num_chains
from tfbayes.inference.mcmc.drawing import Draws, Goal
from tfbayes.inference.mcmc.driver import run_chains
from tfbayes.inference.mcmc.geometry.metric_fit import DenseOrLowRank
from tfbayes.inference.mcmc.gradient_chains import GradientChains
from tfbayes.inference.mcmc.policy import ChainOptions, Findings, Ledger, Policy
from tfbayes.inference.mcmc.schedule import WindowedSchedule
from tfbayes.models.densities.for_chains import ChainDensity, usual_width
from tfbayes.results.posterior import Posterior

_REMEDY = "Raise num_draws and num_warmup, or reparameterise the model."


@dataclass(frozen=True)
class RetryBudget:
    """Draw to the target ESS. On divergences or a low E-BFMI, drop the draws and tune again."""

    # Past these, for each effective draw wanted, the model needs changing, not more time.
    max_draws_per_ess: int = 100
    max_gradients_per_ess: int = 2500
    # A small target_ess does not make a hard posterior any cheaper to tell from a hopeless one.
    least_budgeted_ess: int = 1000
    # The fewest draws a chain in the first round, so that R-hat is reliable. Many chains need less.
    first_draws: int = 60
    first_draws_of_many: int = 20
    many_chains: int = 64
    # The cap on draws is at least this many first rounds.
    least_rounds: int = 20
    # Four retries make the step about a tenth as long.
    max_retries: int = 4
    step_shrinkage: float = 0.55
    # Trajectories of more steps than this are too expensive to retry with smaller ones.
    max_steps_to_retry: int = 200
    # A median E-BFMI below this suggests a funnel that warm-up missed. It is above the verdict's
    # limit, since chains that only just pass that still miss the neck.
    low_bfmi: float = 0.3
    # The move of the last retry under method="auto". It adapts each trajectory's length.
    last_resort: str = "nuts"
    # If memory holds fewer draws a chain than `roomy_draws`, slow chains restart with thinning of
    # up to `max_thinning`, so as to reach `ample_ess`, at which R-hat passes.
    roomy_draws: int = 20_000
    max_thinning: int = 8
    ample_ess: int = 1500

    def open(self, chains: GradientChains, options: ChainOptions) -> Ledger:
        return {"retries": 0}

    def goal(self, chains: GradientChains, options: ChainOptions, ledger: Ledger) -> Goal:
        ess, count = max(options.target_ess, checks.MIN_ESS), chains.num_chains
        least = self.first_draws_of_many if count >= self.many_chains else self.first_draws
        first = max(least, -(-ess // count))
        most = max(self.least_rounds * first, self.max_draws_per_ess * ess // count)
        thin = options.thin * ledger.get("thin", 1)
        grouped = convergence.suits_superchains(count)  # Warm-up starts them in such groups.
        goal = Goal(options.num_draws, thin, options.target_ess, first, most, None, grouped)
        # A posterior that needs reparameterising has long tails, of which bulk ESS says little.
        return replace(goal, tail_ess=ess) if chains.reparameterisation else goal

    def should_stop(
        self,
        chains: GradientChains,
        options: ChainOptions,
        ledger: Ledger,
        need: float,
        draws: Draws | None,
    ) -> bool:
        gradients = self.max_gradients_per_ess * max(options.target_ess, self.least_budgeted_ess)
        return (
            _diverges(chains)
            or chains.total("gradients") * min(need, 2) > gradients
            or self._needs_warm_up(chains, options, ledger, draws)
            or self._thinning(chains, options, ledger, draws) > 1
        )

    def retry(
        self, chains: GradientChains, options: ChainOptions, ledger: Ledger, draws: Draws
    ) -> bool:
        if (thin := self._thinning(chains, options, ledger, draws)) > 1:
            ledger["thin"] = thin
            return True
        if self._needs_warm_up(chains, options, ledger, draws):
            if _diverges(chains):
                chains.use_delayed_rejection()
            chains.extra_warm_ups += 1
            ledger["warm_up"] = WindowedSchedule().again(chains)
            return True
        if not (_diverges(chains) and self._may_retune(chains, options, ledger)):
            return False
        if chains.use_delayed_rejection():
            return True
        ledger["retries"] += 1
        chains.set_step_size(self.step_shrinkage * chains.step_size)
        if options.method == "auto" and ledger["retries"] == self.max_retries:
            chains.use(self.last_resort)
        return True

    def _may_retune(self, chains: GradientChains, options: ChainOptions, ledger: Ledger) -> bool:
        return (
            options.target_accept is None
            and not ledger.get("keeps_draws")
            and ledger["retries"] < self.max_retries
            and chains.length / chains.step_size <= self.max_steps_to_retry
        )

    def _needs_warm_up(
        self, chains: GradientChains, options: ChainOptions, ledger: Ledger, draws: Draws | None
    ) -> bool:
        """Whether the draws show signs of a funnel, and the one extra warm-up is still allowed."""
        has_retried = chains.extra_warm_ups or ledger["retries"]
        if draws is None or has_retried or options.num_warmup is not None:
            return False
        energy = draws.records["energy"].T
        is_slow = draws.count >= self.first_draws_of_many and (
            bool(checks.energy(energy)) or np.median(checks.e_bfmi(energy)) < self.low_bfmi
        )
        return (is_slow or _diverges(chains)) and self._may_retune(chains, options, ledger)

    def _thinning(
        self, chains: GradientChains, options: ChainOptions, ledger: Ledger, draws: Draws | None
    ) -> int:
        """The thinning to restart with: above 1 if memory would fill before the ESS is ample."""
        is_fixed = options.num_draws or "thin" in ledger or ledger.get("keeps_draws")
        room = drawing.room_for_draws(chains)
        if is_fixed or draws is None or draws.found is None or room > self.roomy_draws:
            return 1
        wanted = draws.count * min(self.ample_ess, options.target_ess) / draws.found.ess_bulk.min()
        return math.ceil(min(wanted / max(room, 1), self.max_thinning)) if wanted > room else 1


def _diverges(chains: GradientChains) -> bool:
    return checks.diverges(chains.total("divergences"), chains.num_transitions)


def _judge(chains: GradientChains, draws: Draws, goal: Goal) -> Findings:
    of_draws, info = drawing.judge(chains.run, draws, goal, _REMEDY)
    remedies, count = chains.run.remedies, chains.num_transitions
    doubts = checks.invalid_density(chains.total("invalid"), remedies)
    if _diverges(chains):
        where = checks.where_divergent(draws.columns, draws.records["diverging"].T, draws.label)
        doubts += checks.divergences(chains.total("divergences"), count, remedies, where)
    doubts += of_draws + checks.longest_trajectories(chains.total("cut_off") / count)
    doubts += checks.energy(draws.records["energy"].T)
    return doubts, info | chains.facts(draws.records)


METRIC = DenseOrLowRank()
POLICY = Policy(WindowedSchedule(), RetryBudget(), _judge, METRIC)


def sample_by_gradients(run: Run, options: ChainOptions) -> Posterior:
    density = None if run.split == "rows" else ChainDensity.cheapest(run.problem, run.probe)
    cost = density.cost if density else run.problem.cost
    flow = density.flow if density and run.replicas.on_cpu and not run.jit_compile else None
    width = usual_width(flow, run.dim)
    count = options.num_chains or default_num_chains(run, width or _affordable_chains(run, cost))
    drawing.require_room(run, count, options.num_draws)
    replicas = run.num_replicas(count, 0) if width else None
    steps = options.thin * (options.num_draws or options.target_ess // count)
    accept = options.target_accept
    chains = GradientChains(run, options.method, count, METRIC, accept, replicas, density, steps)
    return run_chains(chains, POLICY, options)


def _affordable_chains(run: Run, cost: int) -> int:
    """The default number of chains. Each needs a warm-up, so many pay only if they are cheap."""
    if not run.replicas.on_cpu:
        return 256 if cost < 2**16 else 64 if cost < 2**20 else 8
    # Split by rows, all chains are one batch, and eight fill a CPU's vector registers.
    return 16 if cost < 2**11 else 8 if cost < 2**21 or run.split == "rows" else 4
