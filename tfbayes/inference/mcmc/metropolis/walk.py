"""The Gaussian random walk, and the warm-up that learns its covariance."""

import math
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from tfbayes.annotations import Nest, Stored
from tfbayes.inference.core.run import Run
from tfbayes.inference.core.start import axis_scales, spread_starts
from tfbayes.inference.mcmc.metropolis.chains import MetropolisChains
from tfbayes.inference.mcmc.policy import Plan
from tfbayes.ops import random
from tfbayes.runtime.block import State


class RandomWalk(MetropolisChains):
    """Steps of `scale` times normal noise. With `scale=None`, warm-up learns their covariance.

    Attributes:
        factor: The noise's sds, or a Cholesky factor. A tuned walk scales it by a step size.
        ideal_step: The best step size if `factor` matches the target (Roberts et al., 1997).
    """

    def __init__(self, run: Run, num_chains: int, scale: np.ndarray | None) -> None:
        super().__init__(run, num_chains)
        self.is_tuned = tuned = scale is None
        self.ideal_step = 2.38 / np.sqrt(run.dim)
        self.set_tuning({"factor": np.ones(run.dim) if scale is None else scale})
        shape, dtype = [self.capacity, self.width, run.dim], run.dtype
        best_rate = 0.234 + 0.206 / run.dim

        def draw(seed: tf.Tensor, shared: Nest) -> tf.Tensor:
            noise, factor = random.many_normals(shape, seed, dtype), shared["factor"]
            return noise * factor if factor.shape.rank == 1 else tf.tensordot(noise, factor, [2, 1])

        def propose(state: State, shared: Nest, move: tf.Tensor) -> tuple[State, float]:
            move = tf.exp(state["log_step"])[:, None] * move if tuned else move
            return {"position": state["position"] + move}, 0.0

        def tune(state: State, shared: Nest, probability: tf.Tensor) -> State:
            log_step = state["log_step"] + shared["gain"] * (probability - best_rate)
            return {**state, "log_step": tf.clip_by_value(log_step, -30.0, 8.0)}

        self.build(("walk", tuned), draw, propose, tune if tuned else None)

    def first_positions(self, num_warmup: int | None) -> np.ndarray:
        """Scatter the chains two proposal sds around the start, unless there is no warm-up."""
        run, radius = self.run, 2 * self.factor * (num_warmup != 0)
        if run.best_mode:
            radius = np.minimum(radius, 2 * run.best_mode.sd)
        start = super().first_positions(num_warmup)[0]
        return spread_starts(run, start, run.rng, self.num_chains, radius)["position"]

    def tuning(self) -> dict[str, Stored]:
        return {"factor": self.factor}

    def set_tuning(self, tuning: dict[str, Stored]) -> None:
        self.factor = tuning["factor"]
        self.shared |= {"factor": self.run.cast(self.factor), "gain": self.run.cast(0)}


@dataclass(frozen=True)
class WalkSchedule:
    """Windows that each refine the covariance, and then two that settle the step size."""

    # Raise this with any change to the code of warm-up that no field shows.
    revision: int = 1
    # By default. A walk needs about `dim` steps for each independent draw.
    base_steps: int = 1000
    steps_per_dimension: int = 400
    max_steps: int = 40_000
    # A larger covariance cannot be learned in that many steps, so it stays diagonal.
    max_dense: int = 200
    # The share of warm-up that learns the covariance.
    learning_share: float = 0.88
    # The first window is long enough to move in every direction, but leaves room for a dozen.
    first_window: int = 20
    first_window_per_dimension: int = 4
    least_windows: int = 12
    shortest_window: int = 10
    # Windows stay short while the covariance is far off, and then double for precision.
    early_growth: float = 1.05
    late_growth: float = 2.0
    # A window takes all the steps that are left, if they are under this many of its lengths.
    last_window_stretch: float = 2.5
    # The step's gain is this over the root of the window's length, so that its noise averages out.
    gain_scale: float = 3.0
    max_gain: float = 0.5
    settling_gains: tuple[float, float] = (0.1, 0.02)
    # Stuck chains are moved only in this share of warm-up, so that their copies can drift apart.
    regrouping_share: float = 0.7
    # A longer window is thinned, since neighbouring steps are highly correlated.
    max_window_points: int = 2**14
    # A well-tuned walk gives about this many effective draws in `dim` steps.
    efficiency: float = 0.3

    def begin(
        self, chains: RandomWalk, num_warmup: int | None, positions: np.ndarray | None
    ) -> Plan:
        run = chains.run
        scales = axis_scales(run, run.best_start if positions is None else positions[0])
        chains.set_tuning({"factor": scales})
        chains.place(chains.first_positions(num_warmup) if positions is None else positions)
        if 1 < run.dim <= self.max_dense:
            chains.set_tuning({"factor": np.diag(scales)})
        chains.state["log_step"] = run.cast(np.full(chains.num_chains, np.log(chains.ideal_step)))
        default = min(self.base_steps + self.steps_per_dimension * run.dim, self.max_steps)
        steps = default if num_warmup is None else num_warmup
        room = max(int(self.learning_share * steps) / self.least_windows, self.shortest_window)
        first = min(self.first_window + self.first_window_per_dimension * run.dim, room)
        return {"length": steps, "window": float(first), "settled": 0}

    def run_window(self, chains: RandomWalk, plan: Plan) -> Plan | None:
        run, done = chains.run, chains.num_steps
        steps, length = plan["length"], plan["window"]
        learning = int(self.learning_share * steps)
        if done >= learning:
            return self._settle(chains, plan)
        is_last = done + self.last_window_stretch * length >= learning
        window = learning - done if is_last else int(length)
        chains.shared["gain"] = run.cast(min(self.max_gain, self.gain_scale / math.sqrt(window)))
        thin = min(window, max(1, window * chains.num_chains // self.max_window_points))
        records = chains.advance(window, thin)
        regroups = chains.num_steps < self.regrouping_share * steps
        healthy = chains.regroup(records["lp"]) if regroups else slice(None)
        self._update_covariance(chains, records["position"][:, healthy], window)
        growth = self.early_growth if done < learning / 2 else self.late_growth
        return plan | {"window": length * growth}

    def _settle(self, chains: RandomWalk, plan: Plan) -> Plan | None:
        index, gains = plan["settled"], self.settling_gains
        window = (plan["length"] - chains.num_steps) // (len(gains) - index)
        chains.shared["gain"] = chains.run.cast(gains[index])
        chains.advance(window, thin=window + 1)
        chains.state["log_step"][:] = np.median(chains.state["log_step"])
        chains.shared["gain"] = chains.run.cast(0)
        return plan | {"settled": index + 1} if index + 1 < len(gains) else None

    def _update_covariance(self, chains: RandomWalk, positions: np.ndarray, steps: int) -> None:
        """Blend the window's covariance with the present one, by the information in the window."""
        dim, dense = chains.run.dim, chains.factor.ndim == 2
        points = positions.reshape(-1, dim).astype(np.float64)
        centred = points - points.mean(axis=0)
        white = np.linalg.solve(chains.factor, centred.T).T if dense else centred / chains.factor
        implied = np.exp(np.median(chains.state["log_step"])) / chains.ideal_step
        trust = 1 / (1 + (2 + dim * dense) / (self.efficiency * positions.shape[1] * steps / dim))
        with np.errstate(all="ignore"):
            seen = white.T @ white / len(white) if dense else np.square(white).mean(axis=0)
            blend = trust * seen + (1 - trust) * implied**2 * (np.eye(dim) if dense else 1)
            if not (np.isfinite(blend).all() and (not dense or np.linalg.cond(blend) < 1e14)):
                return
            change = np.linalg.cholesky(blend) if dense else np.sqrt(blend)
            factor = chains.factor @ change if dense else chains.factor * change
        if np.abs(factor).max() < 1e15:
            # The step size that keeps the acceptance rate, if the old shape was right.
            growth = np.sqrt(np.mean(np.diag(blend) if dense else blend))
            step_size = chains.ideal_step * np.sqrt(min(implied / growth, 1))
            chains.state["log_step"][:] = np.log(step_size)
            chains.set_tuning({"factor": factor})
