"""`sample`'s policy for a network: the mass matrix, warm-up, gradient budget and verdict."""

import math
from collections import ChainMap
from dataclasses import dataclass

import numpy as np

from tfbayes.diagnostics import checks
from tfbayes.inference.core.run import Run
from tfbayes.inference.mcmc.chains import default_num_chains
from tfbayes.inference.mcmc.drawing import Draws, Goal, require_room
from tfbayes.inference.mcmc.driver import run_chains
from tfbayes.inference.mcmc.gradient_chains import GradientChains
from tfbayes.inference.mcmc.moves import MOVES, persistent
from tfbayes.inference.mcmc.moves.move import MAX_STEPS
from tfbayes.inference.mcmc.policy import ChainOptions, Findings, Ledger, Plan, Policy
from tfbayes.inference.mcmc.schedule import QUARTER_ORBIT, centred
from tfbayes.networks.fits.metric import StiffDirections, TensorScales
from tfbayes.networks.fits.monitor import LEAST_DRAWS, PredictionMonitor, median_convergence
from tfbayes.networks.fits.start import trained_start
from tfbayes.networks.network import BayesianNetwork
from tfbayes.networks.validation.calibrate import calibrated
from tfbayes.results.posterior import Posterior

_PERSISTENT = "persistent"


class NetworkChains(GradientChains):
    """Gradient chains that can also carry their momentum from one draw to the next."""

    moves = ChainMap(MOVES, {_PERSISTENT: persistent.MOVE})

    def place(self, positions: np.ndarray) -> None:
        super().place(positions)
        if self.move == _PERSISTENT:
            memory = persistent.first_memory(self.run.rng, *positions.shape)
            self.state["memory"] = self.run.cast(memory)


@dataclass(frozen=True)
class NetworkSchedule:
    """Tunes a scale for each tensor and a step for each chain, in a fixed number of steps."""

    # The mean number of steps a trajectory that the budget of gradients can pay for.
    affordable_steps: float
    # Raise this with any change to the code of warm-up that no field shows.
    revision: int = 2
    # A network's chains never settle for good, so a longer warm-up gains little.
    default_steps: int = 100
    # The windows' proportions. The early ones are short, since their mass matrix is far off.
    window_parts: tuple[int, ...] = (1, 1, 2, 3, 4, 4)
    # How fast the step adapts in each: quickly while it is far off, and slowly at the end.
    step_rates: tuple[float, ...] = (0.8, 0.8, 0.4, 0.4, 0.4, 0.15)
    # The first scales, as a share of each tensor's size, and the first step and trajectory length.
    # They are small, so that the first trajectories do not undo the training.
    first_scale: float = 0.01
    first_step: float = 0.1
    first_length: float = 1.0
    # The step under the first fitted mass matrix, in units of dim ** -0.5, which is stable even if
    # all weights are correlated.
    second_step: float = 0.5
    # Jitter makes the longest trajectory this much longer than the mean.
    longest_over_mean: float = 1.5
    # A short window understates the widest direction, so all but the last aim this much further.
    exploration: float = 3.0
    # One step a trajectory would be a random walk.
    least_steps: float = 2.0
    # The first part of a window, in which the step is still moving, is left out.
    unsettled_parts: int = 3

    @property
    def longest_trajectory(self) -> float:
        return self.affordable_steps

    def begin(
        self, chains: GradientChains, num_warmup: int | None, positions: np.ndarray | None
    ) -> Plan:
        run = chains.run
        if positions is None:  # Random initial momenta separate the chains.
            positions = np.tile(trained_start(run), (chains.num_chains, 1))
        chains.place(positions)
        chains.shared["centre"] = run.cast(positions[0])
        chains.scale = self.first_scale * run.problem.structure.flat_scales()
        chains.set_metric(chains.fitter.diagonal(chains.scale))
        chains.set_step_size(self.first_step)
        chains.set_length(self.first_length)
        chains.max_steps = math.ceil(self.longest_over_mean * self.affordable_steps)
        chains.set_adaptation()
        steps = self.default_steps if num_warmup is None else num_warmup
        ends = np.round(np.cumsum([0, *self.window_parts]) * steps / sum(self.window_parts))
        return {"length": steps, "index": 0, "windows": [int(n) for n in np.diff(ends) if n]}

    def run_window(self, chains: GradientChains, plan: Plan) -> Plan | None:
        index, windows = plan["index"], plan["windows"]
        if not windows:
            return None
        is_last = index == len(windows) - 1
        chains.set_adaptation(step_rate=self.step_rates[-1 if is_last else index], pooled=0.0)
        records = chains.advance(windows[index])
        later = {k: v[len(v) // self.unsettled_parts :] for k, v in records.items()}
        chains.state["log_step"] = later["log_step"].mean(0)
        draws, gradients = centred(later, slice(None), by_chain=False)
        fit = chains.fitter.fit(draws, gradients, chains.scale, False)
        if not is_last and fit.scale is not chains.scale:
            chains.scale = fit.scale
            chains.set_metric(fit.metric)
            if index == 0:
                chains.set_step_size(self.second_step * chains.run.dim**-0.5)
        steps = QUARTER_ORBIT * fit.spread / chains.step_size * (1 if is_last else self.exploration)
        steps = np.clip(steps, self.least_steps, self.longest_trajectory)
        chains.set_length(chains.step_size * steps)
        chains.set_adaptation()
        return None if is_last else plan | {"index": index + 1}


@dataclass(frozen=True)
class PersistentSchedule(NetworkSchedule):
    """For a move that cuts a trajectory into draws of `affordable_steps` each.

    The weights have far to go in the directions that the data leave free, and a chain gets there
    sooner the longer it keeps its course.
    """

    # A high target for the acceptance rate lets the step grow only slowly, so it starts higher.
    second_step: float = 1.5
    step_rates: tuple[float, ...] = (0.8, 0.8, 0.4, 0.4, 0.3, 0.2)
    draws_a_trajectory: int = 18

    @property
    def longest_trajectory(self) -> float:
        return self.draws_a_trajectory * self.affordable_steps


@dataclass(frozen=True)
class GradientBudget:
    """Spend the usual budget, unless `target_ess` comes first, and more only on a failed verdict.

    A chain can wander to where its step is too long. The draws so far then count as warm-up.
    """

    num_chains: int = 4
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
    # The most by which a round multiplies the draws.
    growth: float = 4.0

    def affordable_steps(self, run: Run) -> float:
        gradients = min(self.usual_gradients, self.usual_numbers / run.problem.cost)
        steps = gradients / self.num_chains / (NetworkSchedule.default_steps + self.usual_draws)
        most = MAX_STEPS / NetworkSchedule.longest_over_mean
        return float(np.clip(steps, self.least_affordable_steps, most))

    def open(self, chains: GradientChains, options: ChainOptions) -> Ledger:
        """Start a ledger, in draws a chain: the `usual` number, and those `left` to the limit."""
        affordable = self.affordable_steps(chains.run)
        steps = min(chains.length / chains.step_size, affordable)
        steps = max(steps, self.least_counted_steps) * options.thin
        usual = max(round(self.usual_draws * affordable / steps), LEAST_DRAWS)
        limit = self.max_numbers / (chains.run.problem.cost + self.overhead) / self.num_chains
        limit -= NetworkSchedule.default_steps * affordable
        return {"usual": usual, "left": max(usual, int(limit / steps))}

    def goal(self, chains: GradientChains, options: ChainOptions, ledger: Ledger) -> Goal:
        first, left = min(ledger["usual"], self.max_first_draws), ledger["left"]
        monitor = PredictionMonitor(chains.run.problem.structure)
        wanted = options.num_draws, options.thin, options.target_ess
        return Goal(*wanted, first, left, monitor, most_growth=self.growth)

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
        can_help = affordable and stuck.any() and not options.num_draws
        if not (can_help and median_convergence(draws.found)[0]):
            return False
        chains.state["log_step"] = chains.run.cast(chains.state["log_step"] - math.log(2) * stuck)
        chains.max_steps = math.ceil(self.affordable_steps(chains.run))
        chains.set_adaptation()
        return True

    def _stuck(self, chains: GradientChains) -> np.ndarray:
        return chains.counts("acceptance") / chains.counted_steps < self.stuck_rate


# Chains that still disagree by this limit are in different modes, and going on does not help.
_PERSISTENT_BUDGET = GradientBudget(
    num_chains=6, usual_gradients=150_000, usual_numbers=4e10, max_numbers=8e10, growth=1.5
)
# Each rejection turns a persistent chain back.
_PERSISTENT_ACCEPT = 0.88


def _persists(run: Run, options: ChainOptions) -> bool:
    """It is the default, but a checkpoint goes on with the move that began it."""
    if run.resumed:
        return run.resumed.schedule.startswith(PersistentSchedule.__name__)
    return options.method == "auto"


def network_sample(run: Run[BayesianNetwork], options: ChainOptions) -> Posterior:
    move, accept = options.method, options.target_accept
    budget, schedule, fitter = GradientBudget(), NetworkSchedule, TensorScales
    if _persists(run, options):
        move, accept = _PERSISTENT, accept or _PERSISTENT_ACCEPT
        budget, schedule, fitter = _PERSISTENT_BUDGET, PersistentSchedule, StiffDirections
    count = options.num_chains or default_num_chains(run, budget.num_chains)
    require_room(run, count, options.num_draws or budget.usual_draws)
    metric = fitter(tuple(map(math.prod, run.layout.free.shapes.values())))
    policy = Policy(schedule(budget.affordable_steps(run)), budget, _judge, metric)
    # XLA's batched matrix products are slow on a CPU, so give each of a few chains a thread.
    threaded = run.num_replicas(count, 4 * run.problem.cost) > run.num_parts and count <= 8
    replicas = count if threaded else None
    chains = NetworkChains(run, move, count, metric, accept, replicas)
    return calibrated(run_chains(chains, policy, options), run.problem.structure)


def _judge(chains: GradientChains, draws: Draws, goal: Goal) -> Findings:
    network = chains.run.problem.structure
    problems, info = median_convergence(draws.found if draws.count >= LEAST_DRAWS else None)
    squares = np.mean(np.square(draws.records["position"]), (0, 1))
    info |= network.facts | chains.facts(draws.records)
    info["prior_scale"] = network.learned_scales(squares)
    return problems + checks.invalid_density(chains.total("invalid"), chains.run.remedies), info
