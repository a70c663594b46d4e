"""How `sample` treats a network: a budget of gradients, and a verdict on its predictions."""

import math
from dataclasses import dataclass

import numpy as np

from tfbayes.diagnostics import checks
from tfbayes.inference.core.run import Run
from tfbayes.inference.mcmc.chains import default_num_chains
from tfbayes.inference.mcmc.drawing import Draws, Goal, require_room
from tfbayes.inference.mcmc.driver import run_chains
from tfbayes.inference.mcmc.gradient_chains import GradientChains
from tfbayes.inference.mcmc.moves.move import MAX_STEPS
from tfbayes.inference.mcmc.policy import ChainOptions, Findings, Ledger, Policy
from tfbayes.networks.fits.monitor import LEAST_DRAWS, PredictionMonitor, median_convergence
from tfbayes.networks.fits.warm_up import NetworkSchedule, TensorScales
from tfbayes.networks.network import BayesianNetwork
from tfbayes.networks.validation.calibrate import calibrated
from tfbayes.results.posterior import Posterior

_NUM_CHAINS = 4


@dataclass(frozen=True)
class GradientBudget:
    """Spend the usual budget, unless `target_ess` comes first, and more only on a failed verdict.

    A chain can wander to where its step is too long. The draws so far then count as warm-up.
    """

    # The usual budget of all chains: this many gradients, or numbers computed if that comes first.
    usual_gradients: int = 400_000
    usual_numbers: float = 1.1e11
    # The limit, about a minute of one core, counts each gradient's fixed cost as so many numbers.
    max_numbers: float = 2e11
    overhead: int = 40_000
    # Trajectories are made short enough for the usual budget to give this many draws a chain.
    usual_draws: int = 200
    least_affordable_steps: int = 4
    # Shorter trajectories are counted as this long, for the fixed cost of a draw.
    least_counted_steps: int = 10
    # The first round, after which the verdict is tried, has at most this many draws.
    max_first_draws: int = 800
    # A chain whose acceptance rate is under this is stuck, and has its step halved.
    stuck_rate: float = 0.5

    def affordable_steps(self, run: Run) -> float:
        gradients = min(self.usual_gradients, self.usual_numbers / run.problem.cost) / _NUM_CHAINS
        steps = gradients / (NetworkSchedule.default_steps + self.usual_draws)
        most = MAX_STEPS / NetworkSchedule.longest_over_mean
        return float(np.clip(steps, self.least_affordable_steps, most))

    def open(self, chains: GradientChains, options: ChainOptions) -> Ledger:
        """In draws a chain: the `usual` number, and what is `left` before the limit."""
        affordable = self.affordable_steps(chains.run)
        steps = max(chains.length / chains.step_size, self.least_counted_steps) * options.thin
        usual = max(round(self.usual_draws * affordable / steps), LEAST_DRAWS)
        limit = self.max_numbers / (chains.run.problem.cost + self.overhead) / _NUM_CHAINS
        limit -= NetworkSchedule.default_steps * affordable
        return {"usual": usual, "left": max(usual, int(limit / steps))}

    def goal(self, chains: GradientChains, options: ChainOptions, ledger: Ledger) -> Goal:
        first, monitor = (
            min(ledger["usual"], self.max_first_draws),
            PredictionMonitor(chains.run.problem.structure),
        )
        return Goal(
            options.num_draws, options.thin, options.target_ess, first, ledger["left"], monitor
        )

    def should_stop(
        self,
        chains: GradientChains,
        options: ChainOptions,
        ledger: Ledger,
        need: float,
        draws: Draws | None,
    ) -> bool:
        assert draws is not None
        if not median_convergence(draws.found)[0]:
            return draws.count >= ledger["usual"]
        return any(self._stuck(chains)) and ledger["left"] - draws.count >= ledger["usual"]

    def retry(
        self, chains: GradientChains, options: ChainOptions, ledger: Ledger, draws: Draws
    ) -> bool:
        ledger["left"] -= draws.count
        stuck, affordable = self._stuck(chains), ledger["left"] >= ledger["usual"]
        if options.num_draws or not (
            affordable and stuck.any() and median_convergence(draws.found)[0]
        ):
            return False
        chains.state["log_step"] = chains.run.cast(chains.state["log_step"] - math.log(2) * stuck)
        chains.max_steps = math.ceil(self.affordable_steps(chains.run))
        chains.set_adaptation()
        return True

    def _stuck(self, chains: GradientChains) -> np.ndarray:
        return chains.counts("acceptance") / chains.counted_steps < self.stuck_rate


def network_sample(run: Run[BayesianNetwork], options: ChainOptions) -> Posterior:
    budget, count = GradientBudget(), options.num_chains or default_num_chains(run, _NUM_CHAINS)
    require_room(run, count, options.num_draws or budget.usual_draws)
    metric = TensorScales(tuple(map(math.prod, run.layout.free.shapes.values())))
    policy = Policy(NetworkSchedule(budget.affordable_steps(run)), budget, _judge, metric)
    # XLA's batched matrix products are slow on a CPU, so give each of a few chains a thread.
    threaded = run.num_replicas(count, 4 * run.problem.cost) > run.num_parts and count <= 8
    replicas = count if threaded else None
    chains = GradientChains(run, options.method, count, metric, options.target_accept, replicas)
    return calibrated(run_chains(chains, policy, options), run.problem.structure)


def _judge(chains: GradientChains, draws: Draws, goal: Goal) -> Findings:
    network = chains.run.problem.structure
    problems, info = median_convergence(draws.found if draws.count >= LEAST_DRAWS else None)
    squares = np.mean(np.square(draws.records["position"]), (0, 1))
    info |= (
        network.facts
        | chains.facts(draws.records)
        | {"prior_scale": network.learned_scales(squares)}
    )
    return problems + checks.invalid_density(chains.total("invalid"), chains.run.remedies), info
