"""The warm-up of gradient chains: find the typical set, fit a mass matrix, tune the step size.

Each window's mass matrix (metric) comes from that window alone, so early draws are forgotten.
Trajectory lengths and step sizes are in whitened coordinates, where a quarter of an orbit, pi / 2,
gives an independent draw. The "spread" is the posterior's largest sd there: 1 for a perfect fit.
"""

import math
from dataclasses import dataclass

import numpy as np

from tfbayes.diagnostics import convergence
from tfbayes.inference.core.start import spread_starts
from tfbayes.inference.mcmc.gradient_chains import GradientChains
from tfbayes.inference.mcmc.policy import Plan
from tfbayes.inference.mcmc.shape import Shaping
from tfbayes.ops.mcmc.hamiltonian import Point
from tfbayes.runtime.block import Records

QUARTER_ORBIT = math.pi / 2


@dataclass(frozen=True)
class Search:
    """Short windows with a step size for each chain, until the log density stops rising."""

    # Enough to climb from a start that is millions of sds away.
    max_windows: int = 40
    # The first window's steps. Each later one has one more, as the chains near the typical set.
    first_steps: int = 4
    # The fewest draws in a window, over all chains, that can estimate a diagonal mass matrix.
    least_draws: int = 32
    # Fast, since the first step size can be wrong by orders of magnitude.
    step_rate: float = 0.8
    # Trajectories have under 2 ** depth steps. Long ones are wasted while the metric is poor.
    first_depth: int = 2
    last_depth: int = 6
    windows_per_depth: int = 3
    # Chains climb at different speeds at first, and the slow ones may be right.
    windows_before_regrouping: int = 2
    # After a new metric the step is kept in this range, in units of dim ** -0.25.
    step_range: tuple[float, float] = (0.3, 1.0)
    # The climb is over once the mean log density moves by under 1 + this * sqrt(dim), which is
    # about its sd in the typical set,
    steady_level: float = 0.5
    # and no log scale moves by more than this, a factor of two.
    steady_scale: float = 0.7


@dataclass(frozen=True)
class Refinement:
    """Windows that tune all chains together, each twice as long as the last."""

    # The first window's least steps, and least draws over all chains.
    first_steps: int = 16
    first_draws: int = 128
    # The first window's draws in a repeated warm-up: enough to show a slight funnel.
    draws_again: int = 1024
    # A posterior that four windows do not whiten will not gain from more.
    max_windows: int = 4
    # Slower than in the search, so that the tuning's noise averages out within a window.
    step_rate: float = 0.3
    length_rate: float = 0.08
    # Bounds the cost of a window in which the length runs away.
    max_steps: int = 255
    # An easy posterior takes about this many steps a trajectory, and leaves about this spread.
    easy_steps: float = 3.0
    easy_spread: float = 1.2
    # The draws that an easy posterior needs in a window. They grow with difficulty squared.
    easy_draws: int = 96
    # A covariance needs several draws a dimension, but a low-rank one does not gain past a size.
    draws_per_dimension: int = 4
    max_counted_dimensions: int = 250
    # A longer window is thinned, to bound its memory.
    max_numbers: int = 2**23
    # The next length is at most this many times the widest direction's sd,
    longest_over_spread: float = 4.0
    # and at least a quarter orbit of that direction, up to this sd.
    max_trusted_spread: float = 3.0


@dataclass(frozen=True)
class Settling:
    """A last window that tunes the step size and trajectory length under the final metric."""

    # Its least steps, and how many times shorter it is than the last refinement.
    least_steps: int = 16
    shorter_by: int = 3
    # Slower still, since these values are kept.
    step_rate: float = 0.25
    length_rate: float = 0.05
    # Lengthen trajectories by 20%: negative autocorrelation raises the ESS.
    lengthening: float = 1.2


@dataclass(frozen=True)
class WindowedSchedule:
    # Raise this with any change to the code of warm-up that no field shows.
    revision: int = 3
    # Chains start this far apart in each flat coordinate, as Stan's do, so that R-hat can see them.
    start_radius: float = 2.0
    # The first step, in units of dim ** -0.25, the rate at which HMC's best step shrinks.
    first_step: float = 0.5
    # Correlations are fitted only from this many draws a dimension, which a dense metric needs.
    draws_for_correlations: int = 2
    # The first part of a window, in which the tuning is still moving, is left out of its average.
    unsettled_parts: int = 3
    # A given num_warmup is shared out: up to this much for the search, and the rest up to this
    # share for refinements in these proportions. Windows under the least steps fit nothing.
    search_share: float = 0.5
    tuned_share: float = 0.85
    refinement_parts: tuple[int, ...] = (1, 2, 4)
    least_steps: int = 4
    search: Search = Search()
    refinement: Refinement = Refinement()
    settling: Settling = Settling()
    shaping: Shaping = Shaping()

    def begin(
        self, chains: GradientChains, num_warmup: int | None, positions: np.ndarray | None
    ) -> Plan:
        run, count = chains.run, chains.num_chains
        if positions is None:
            # Nested R-hat compares groups of chains that began together.
            many = convergence.suits_superchains(count)
            groups = convergence.NUM_SUPERCHAINS if many else count
            radius = self.start_radius * np.minimum(run.best_mode.sd if run.best_mode else 1, 1)
            starts = spread_starts(run, run.best_start, run.rng, groups, radius)
            chains.state |= {k: part[np.arange(count) % groups] for k, part in starts.items()}
        else:
            chains.place(positions)
        gradient = np.median(np.abs(chains.state["gradient"].astype(np.float64)), axis=0)
        chains.scale = 1 / np.sqrt(np.where(gradient > 0, np.clip(gradient, 1e-20, 1e20), 1.0))
        chains.set_metric(chains.fitter.diagonal(chains.scale))
        chains.set_step_size(self.first_step * run.dim**-0.25)
        chains.set_length(QUARTER_ORBIT)
        return {"length": num_warmup, "phase": "search", "index": 0, "level": -math.inf}

    def run_window(self, chains: GradientChains, plan: Plan) -> Plan | None:
        phases = {"search": self._search, "refine": self._refine, "settle": self._settle}
        following = phases[plan["phase"]](chains, plan)
        chains.set_adaptation()
        return following and {"length": plan["length"], **following}

    def again(self, chains: GradientChains) -> Plan:
        """Plan more refinement windows, for when sampling shows a funnel that warm-up missed."""
        steps = max(self.refinement.first_steps, self.refinement.draws_again // chains.num_chains)
        index = self.refinement.max_windows - 2
        return {"length": None, "phase": "refine", "index": index, "windows": [steps]}

    def _search(self, chains: GradientChains, plan: Plan) -> Plan:
        search, dim = self.search, chains.run.dim
        index, total = plan["index"], plan["length"]
        steps = max(search.first_steps + index, search.least_draws // chains.num_chains)
        budget = math.inf if total is None else int(self.search_share * total)
        if index == search.max_windows or chains.num_steps + steps > budget:
            return self._first_refinement(chains, total)
        depth = min(search.first_depth + index // search.windows_per_depth, search.last_depth)
        chains.set_adaptation(step_rate=search.step_rate, pooled=0.0, max_steps=2**depth - 1)
        records = chains.advance(steps)
        is_late = index >= search.windows_before_regrouping
        healthy = chains.regroup(records["lp"]) if is_late else slice(None)
        draws, gradients = centred(records, healthy, by_chain=True)
        correlated = index > 0 and len(draws) >= self.draws_for_correlations * dim
        before = chains.scale
        if np.any(draws):
            centre = records["position"][:, healthy].mean(axis=(0, 1))
            chains.adopt(chains.fitter.fit(draws, gradients, before, correlated), centre)
            limits = np.array(search.step_range) * dim**-0.25
            chains.set_step_size(np.clip(chains.step_size, *limits))
        level = float(records["lp"][:, healthy].mean(dtype=np.float64))
        steady = abs(level - plan["level"]) < 1 + search.steady_level * np.sqrt(dim)
        if is_late and steady and np.abs(np.log(chains.scale / before)).max() < search.steady_scale:
            return self._first_refinement(chains, total)
        return {"phase": "search", "index": index + 1, "level": level}

    def _first_refinement(self, chains: GradientChains, total: int | None) -> Plan:
        if total is None:
            refinement = self.refinement
            steps = max(refinement.first_steps, refinement.first_draws // chains.num_chains)
            return {"phase": "refine", "index": 0, "windows": [steps]}
        parts = self.refinement_parts
        left = int(self.tuned_share * total) - chains.num_steps
        windows = [part * left // sum(parts) for part in parts[:-1]]
        windows = [each for each in (*windows, left - sum(windows)) if each >= self.least_steps]
        return self._next_fixed_window(chains, total, windows)

    def _next_fixed_window(self, chains: GradientChains, total: int, windows: list[int]) -> Plan:
        if windows:
            return {"phase": "refine", "windows": windows}
        return {"phase": "settle", "steps": total - chains.num_steps}

    def _refine(self, chains: GradientChains, plan: Plan) -> Plan:
        steps, *later = plan["windows"]
        refinement, divergences = self.refinement, chains.total("divergences")
        was_plain = chains.reparameterisation is None
        spread = self._fit_window(chains, steps)
        is_reparameterised = chains.reparameterisation is not None
        if is_new := was_plain and is_reparameterised:
            # The step size and the length were tuned to the funnel's neck, which is now gone.
            chains.set_step_size(max(chains.step_size, self.first_step * chains.run.dim**-0.25))
            chains.set_length(QUARTER_ORBIT * spread)
            chains.use_delayed_rejection()
        if plan["length"] is not None:
            return self._next_fixed_window(chains, plan["length"], later)
        # A posterior that one mass matrix whitens needs no more windows. A hard one gets more.
        steps_each = chains.length / chains.step_size
        difficulty = max(steps_each / refinement.easy_steps, spread / refinement.easy_spread)
        counted = min(chains.run.dim, refinement.max_counted_dimensions)
        for_covariance = refinement.draws_per_dimension * counted
        wanted = max(refinement.easy_draws * difficulty**2, for_covariance)
        # A new reparameterisation lets the chains reach places from which to fit a better one.
        diverged = chains.total("divergences") > divergences + 1
        is_unsettled = is_new or (is_reparameterised and diverged)
        needs_more = is_unsettled or steps * chains.num_chains < wanted
        if needs_more and plan["index"] + 1 < refinement.max_windows + is_new:
            return {"phase": "refine", "index": plan["index"] + 1, "windows": [2 * steps]}
        settling = self.settling
        return {"phase": "settle", "steps": max(settling.least_steps, steps // settling.shorter_by)}

    def _fit_window(self, chains: GradientChains, steps: int) -> float:
        """Run a window, fit new coordinates to its draws, and return the spread that is left."""
        refinement, dim = self.refinement, chains.run.dim
        rates = {"step_rate": refinement.step_rate, "length_rate": refinement.length_rate}
        chains.set_adaptation(**rates, max_steps=refinement.max_steps)
        chains.set_step_size(chains.step_size)
        thin = steps * chains.num_chains * dim // refinement.max_numbers
        records = chains.advance(steps, thin=int(np.clip(thin, 1, steps // 2)))
        healthy = chains.regroup(records["lp"])
        parts = (records[name][:, healthy] for name in ("position", "lp", "gradient"))
        points = Point(*(part.reshape(-1, *part.shape[2:]).astype(np.float64) for part in parts))
        enough = len(points.position) >= self.draws_for_correlations * dim
        correlated = enough or not chains.fitter.needs_many_draws(dim)
        spread = self.shaping.adopt(chains, points, correlated)
        self._average_tuning(chains, records)
        shortest = QUARTER_ORBIT * min(spread, refinement.max_trusted_spread)
        longest = refinement.longest_over_spread * spread
        chains.set_length(max(min(chains.length, longest), shortest))
        return spread

    def _settle(self, chains: GradientChains, plan: Plan) -> None:
        settling = self.settling
        if plan["steps"]:
            chains.set_adaptation(step_rate=settling.step_rate, length_rate=settling.length_rate)
            chains.set_step_size(chains.step_size)
            records = chains.advance(plan["steps"], omit=("position", "gradient"))
            self._average_tuning(chains, records)
            chains.set_length(settling.lengthening * max(chains.length, QUARTER_ORBIT))

    def _average_tuning(self, chains: GradientChains, records: Records) -> None:
        """Set the step size and length to their geometric means over the window's later part."""
        later = slice(len(records["lp"]) // self.unsettled_parts, None)
        chains.set_step_size(float(np.exp(records["log_step"][later].mean())))
        chains.set_length(float(np.exp(records["log_length"][later].mean())))


def centred(records: Records, chosen: np.ndarray | slice, by_chain: bool) -> list[np.ndarray]:
    """The positions and the gradients of the `chosen` chains, as rows with a mean of zero."""
    parts = [records[name][:, chosen].astype(np.float64) for name in ("position", "gradient")]
    if by_chain:  # Measured from the first step, so that a chain that never moved is exactly 0.
        parts = [part - part[0] for part in parts]
    axes = (0,) if by_chain else (0, 1)
    return [(part - part.mean(axes)).reshape(-1, part.shape[-1]) for part in parts]
