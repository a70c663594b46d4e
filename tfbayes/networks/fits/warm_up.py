"""The warm-up of gradient chains over a network's weights."""

import math
from dataclasses import dataclass

import numpy as np

from tfbayes.inference.mcmc.geometry.metric_fit import MetricFit
from tfbayes.inference.mcmc.gradient_chains import GradientChains
from tfbayes.inference.mcmc.policy import Plan
from tfbayes.inference.mcmc.schedule import QUARTER_ORBIT, centred
from tfbayes.networks.fits.start import trained_start
from tfbayes.ops.mcmc.metric import LowRankMetric, Metric


@dataclass(frozen=True)
class TensorScales:
    """A metric with one scale for each tensor, whose `sizes` are given: its conditional sd.

    Units swap roles as a chain moves, so a metric fitted weight by weight soon goes stale.
    """

    sizes: tuple[int, ...]

    def needs_many_draws(self, dim: int) -> bool:
        return False

    def diagonal(self, scale: np.ndarray) -> Metric:
        return LowRankMetric(scale, np.zeros((len(scale), 0)), np.ones(0))

    def fit(
        self, draws: np.ndarray, gradients: np.ndarray, previous: np.ndarray, correlated: bool
    ) -> MetricFit:
        def by_tensor(rows: np.ndarray) -> np.ndarray:
            starts = np.cumsum([0, *self.sizes[:-1]])
            return np.add.reduceat(np.square(rows).mean(0), starts) / self.sizes

        with np.errstate(all="ignore"):
            scales = by_tensor(gradients) ** -0.5
            spread = np.nan_to_num(np.max(np.sqrt(by_tensor(draws)) / scales), nan=1.0)
        scale = np.repeat(scales, self.sizes) if np.isfinite(scales).all() else previous
        return MetricFit(self.diagonal(scale), scale, float(spread))


@dataclass(frozen=True)
class NetworkSchedule:
    """Tunes a scale for each tensor and a step for each chain, in a fixed number of steps."""

    # The mean number of steps a trajectory that the budget of gradients can pay for.
    affordable_steps: float
    # Raise this with any change to the code of warm-up that no field shows.
    revision: int = 2
    # A network's chains never settle for good, so a longer warm-up gains little.
    default_steps: int = 100
    # The windows' proportions. The early ones are short, since their metric is far off.
    window_parts: tuple[int, ...] = (1, 1, 2, 3, 4, 4)
    # How fast the step adapts in each: quickly while it is far off, and slowly at the end.
    step_rates: tuple[float, ...] = (0.8, 0.8, 0.4, 0.4, 0.4, 0.15)
    # The first metric, as a share of each tensor's size, and the first step and length in it.
    # They are small, so that the first trajectories do not undo the training.
    first_scale: float = 0.01
    first_step: float = 0.1
    first_length: float = 1.0
    # The step under the first fitted metric, in units of dim ** -0.5, which is stable even if all
    # weights are correlated.
    second_step: float = 0.5
    # Jitter makes the longest trajectory this much longer than the mean.
    longest_over_mean: float = 1.5
    # A short window understates the widest direction, so all but the last aim this much further.
    exploration: float = 3.0
    # One step a trajectory would be a random walk.
    least_steps: float = 2.0
    # The first part of a window, in which the step is still moving, is left out.
    unsettled_parts: int = 3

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
        chains.set_length(
            chains.step_size * np.clip(steps, self.least_steps, self.affordable_steps)
        )
        chains.set_adaptation()
        return None if is_last else plan | {"index": index + 1}
