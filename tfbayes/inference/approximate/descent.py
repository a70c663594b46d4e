"""`Descent`: stochastic gradient descent on the negative ELBO, one stage of steps at a time."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from tfbayes.annotations import Stored
from tfbayes.diagnostics.remedies import sentence
from tfbayes.errors import InferenceError
from tfbayes.inference.approximate.vi_step import vi_stepper
from tfbayes.inference.core.batches import Windows
from tfbayes.inference.core.run import Run
from tfbayes.ops.keras_backend import keras_for
from tfbayes.ops.vi.families import Flow, FullRank, MeanField, Mixture, VariationalFamily
from tfbayes.results.surrogates import FlowSurrogate, Gaussian, GaussianMixture, Surrogate
from tfbayes.runtime.block import Records, State, join_records, num_rows
from tfbayes.runtime.checkpoints.snapshot import Snapshot, StageProgress

VARIATIONAL_FAMILIES: dict[str, Callable[[int], VariationalFamily]] = {
    "mean_field": MeanField,
    "full_rank": FullRank,
    "mixture": Mixture,
    "flow": Flow,
}
FITTING = "fitting"
# Replicas step independently, and their parameters are averaged after this many steps.
_STEPS_BETWEEN_AVERAGES = 50
_LEAST_BATCHES = 400


@dataclass(frozen=True)
class VIOptions:
    """The arguments of `fit_vi`, checked, with a definite `family`."""

    family: str
    optimizer: Any
    num_steps: int | None
    num_draws: int | None
    init_scale: float | None
    batch_size: int | None
    temperature: float | None = None


class Descent:
    """A variational family with its optimiser. `begin` or `restore` gives it its parameters.

    Attributes:
        frame: The whitening. The family is fitted to z, where x = frame.loc + frame.scale z.
        start: The mean that the fit began with.
        average: The parameters, averaged over the last stage.
        losses: An array for each stage. A step that was skipped has NaN.
        stage_steps: The length of a stage that is long enough to measure the loss.
    """

    frame: Gaussian
    start: np.ndarray
    average: np.ndarray

    def __init__(self, run: Run, options: VIOptions, path_only: bool) -> None:
        self.run, self._options = run, options
        self.family = VARIATIONAL_FAMILIES[options.family](run.dim)
        self._is_gaussian = gaussian = isinstance(self.family, MeanField | FullRank)
        # A user's learning rate is meant for fixed coordinates.
        self.rewhitens = gaussian and options.optimizer is None
        rate = 0.05 if gaussian else 0.03
        optimizer = options.optimizer or keras_for("fit_vi").optimizers.Adam(rate, 0.9, 0.99)
        replicas = run.num_parts
        draws, batch = options.num_draws or 16, options.batch_size
        if batch is None:
            draws = -(-draws // replicas)
        else:
            batch = -(-batch // replicas)
        self.gradients_per_step = draws * replicas * getattr(self.family, "num_components", 1)
        size = len(self.family.initial(np.random.default_rng(0)))
        self._stepper, pure = vi_stepper(run, self.family, optimizer, size, draws, batch, path_only)
        self._first_slots = {f"slot{i:03d}": slot for i, slot in enumerate(pure.initial_state())}
        self._batch, self._shared = batch, {"data": run.data}
        if options.temperature not in (None, 1):
            self._shared["temperature"] = run.cast(options.temperature)
        self.stage_steps = 200 if gaussian else 500
        if batch is not None:
            # From the run's seed alone, so that a snapshot need not hold it.
            rng = np.random.default_rng(run.runner.seed)
            self._windows = Windows(run.problem, batch * replicas, run.readers)
            self._shared["order"] = tf.constant(rng.permutation(self._windows.size))
            self.stage_steps = int(np.clip(2 * run.problem.num_rows // batch, _LEAST_BATCHES, 2000))
        # On a stream, a batch's noise would swamp the posterior's width without a control variate.
        self._is_anchored, self._anchor_log_prob = path_only and run.problem.is_streamed, 0.0
        self.stage_steps = _LEAST_BATCHES if self._is_anchored else self.stage_steps
        self.losses: list[np.ndarray] = []
        self._kept: Records = {}
        # For each stage, its steps and what its losses leave out: the frame's log determinant, and
        # the log density at any anchor.
        self._stages: list[list[Stored]] = []

    def begin(self, start: Gaussian) -> None:
        """Start the fit at a Gaussian, whose scale may be diagonal or triangular."""
        run, options = self.run, self._options
        diagonal = isinstance(self.family, MeanField)
        self.start, self.frame = start.loc, _as_frame(start, diagonal)
        self.average = self.family.initial(run.rng)
        if self._is_gaussian and options.optimizer and options.init_scale:
            self.average[run.dim : 2 * run.dim] = np.log(self.frame.sd)
            self.frame = _as_frame(Gaussian(start.loc, np.ones(run.dim)), diagonal)
        state = {**self._first_slots, "parameters": run.cast(self.average)}
        replicas = self._stepper.replicas
        self._state = {name: np.stack([value] * replicas) for name, value in state.items()}
        if self._batch is not None:
            self._state["cursor"] = np.arange(replicas, dtype=np.int64) * self._batch

    def restore(self, snapshot: Snapshot) -> None:
        content, self._kept = snapshot.content, snapshot.kept
        self.start, self.frame = content["start"], Gaussian(**content["frame"])
        self.average, self._state = content["average"], content["state"]
        self._stages = content["stages"]
        for steps, log_det in self._stages:
            self._add_losses(steps, log_det)

    def take_over(self, stages: list[StageProgress], frames: list[Gaussian] | None = None) -> None:
        """Go on from the end of stages that another schedule ran, in `frames` or else in ours."""
        for stage, frame in zip(stages, frames or [self.frame] * len(stages), strict=True):
            self.frame, self._state = frame, _averaged_over_replicas(stage.state)
            self.average = self._state["parameters"][0].astype(np.float64)
            self._add_stage(stage.records)

    @property
    def num_steps(self) -> int:
        return num_rows(self._kept)

    def stage(self, steps: int, damping: float, schedule: str, plan: dict[str, Stored]) -> None:
        """Checkpoint `schedule` and `plan`, then step at `damping` times the learning rate."""
        run, shared = self.run, self._shared
        if self.rewhitens and self._stages:
            self.frame = self._gaussian(self._state["parameters"][0])
            self._state["parameters"] = np.zeros_like(self._state["parameters"])
            self.average = np.zeros_like(self.average)
        if self._is_anchored and "anchor" not in shared:
            (self._anchor_log_prob,), (slope,) = run.evaluate_with_gradients(self.start[None])
            shared |= {"anchor": run.cast(self.start), "slope": slope}
        numbers = {"loc": self.frame.loc, "scale": self.frame.scale, "damping": damping}
        shared |= {name: run.cast(value) for name, value in numbers.items()}
        self._state["total"] = np.zeros(self._state["parameters"].shape)
        content = {"start": self.start, "frame": self.frame.content(), "average": self.average}
        content |= {"state": self._state, "stages": self._stages, "plan": plan}
        run.mark(FITTING, schedule, content, self._kept)
        blocks, done = [], 0
        most = steps if self._stepper.replicas == 1 else _STEPS_BETWEEN_AVERAGES
        while done < steps:
            count = self._load_rows(self.num_steps + done, min(most, steps - done))
            state, block = run.runner.run(self._stepper, self._state, shared, count, kept=True)
            done += count
            self._state = _averaged_over_replicas(state)
            blocks.append(block)
        self.average = self._state["total"][0] / steps
        self._add_stage(blocks)
        all_skipped = steps >= 50 and np.isnan(self.losses[-1]).mean() > 0.9
        if all_skipped or not np.abs(self.average).max() < 1e30:
            raise InferenceError(
                "The loss or its gradient is NaN or infinite at nearly every step. "
                f"{sentence(run.remedies.support)}, give every parameter a proper prior, or lower "
                "the learning rate."
            )

    def _load_rows(self, step: int, wanted: int) -> int:
        """Fetch the rows for this step, and say how many of the `wanted` steps they serve."""
        if not self.run.problem.is_streamed:
            return wanted
        assert self._batch is not None
        steps_a_window = self._windows.size // (self._batch * self._stepper.replicas)
        index, used = divmod(step, steps_a_window)
        self._shared["data"] = self._windows.at(index)
        return min(wanted, steps_a_window - used)

    def _add_stage(self, blocks: list[Records]) -> None:
        scale = self.frame.scale
        log_det = float(np.log(scale if scale.ndim == 1 else np.diag(scale)).sum())
        self._stages.append([sum(map(num_rows, blocks)), log_det + float(self._anchor_log_prob)])
        self._kept = join_records([self._kept, *blocks])
        self._add_losses(*self._stages[-1])

    def _add_losses(self, steps: int, log_det: float) -> None:
        rows = self._kept["row"][sum(map(len, self.losses)) :][:steps]
        self.losses.append(rows[..., 0].mean(axis=1) - np.float64(log_det))

    def restart_from_average(self) -> None:
        self._state["parameters"][:] = self.average

    def _gaussian(self, parameters: np.ndarray) -> Gaussian:
        """Undo the whitening of a Gaussian family's parameters, or of one mixture component's."""
        family = (MeanField if isinstance(self.family, MeanField) else FullRank)(self.run.dim)
        parts = family.loc_and_scale(tf.constant(parameters, tf.float64))
        loc, scale = (part.numpy() for part in parts)
        outer = self.frame.scale
        scale = outer * scale if outer.ndim == 1 else outer @ scale
        return Gaussian(self.frame.loc + self.frame.stretch(loc), scale)

    def surrogate(self) -> Surrogate:
        family, frame = self.family, self.frame
        if isinstance(family, Flow):
            size = family.num_layers, family.width
            return FlowSurrogate(frame.loc, frame.scale, self.average, *size)
        if not isinstance(family, Mixture):
            return self._gaussian(self.average)
        rows, log_shares = family.components(tf.constant(self.average))
        parts = [self._gaussian(row) for row in rows.numpy()]
        locs, factors = np.stack([p.loc for p in parts]), np.stack([p.scale for p in parts])
        return GaussianMixture(np.exp(log_shares.numpy()), locs, factors)

    def history(self) -> dict[str, np.ndarray]:
        tracked = self._kept["row"][:, 0, 1:]
        if not self._is_gaussian:
            return {f"parameter[{i}]": column for i, column in enumerate(tracked.T)}
        tracked = tracked.reshape(len(tracked), 2, -1)
        return {
            f"{kind}[{self.run.layout.free.label(index)}]": tracked[:, row, index]
            for row, kind in enumerate(("loc", "scale"))
            for index in range(tracked.shape[2])
        }


def _as_frame(start: Gaussian, diagonal: bool) -> Gaussian:
    if start.scale.ndim == 1:
        return start if diagonal else Gaussian(start.loc, np.diag(start.scale))
    if not diagonal:
        return start
    # The best independent Gaussian has the conditional sds, not the marginal ones.
    return Gaussian(start.loc, 1 / np.linalg.norm(np.linalg.inv(start.scale), axis=0))


def _averaged_over_replicas(state: State) -> State:
    for values in state.values():
        if len(values) > 1 and values.dtype.kind == "f":
            values[:] = values.mean(axis=0)
    return state
