"""Running mini-batch chains through their rows, window by window, with a checkpoint."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tfbayes.annotations import Nest, Stored
from tfbayes.inference.core.batches import Windows
from tfbayes.inference.core.run import Run
from tfbayes.inference.mcmc.driver import SAMPLING
from tfbayes.runtime import seeds
from tfbayes.runtime.block import Records, State, Stepper, join_records, num_rows

BATCH_SIZE = 128
_VERSION = "mini-batch chains"
# Resident rows are shuffled this many at a time, which is several epochs of a small data set.
_SHUFFLED_AT_ONCE = 2**19
_SHUFFLING_STREAM = 2**30


@dataclass(frozen=True)
class BatchOptions:
    """The arguments of `sample` that are for mini-batch chains, checked."""

    num_epochs: float | None
    batch_size: int | None
    temperature: float | None


class BatchPhase(NamedTuple):
    """A phase of a mini-batch run, which keeps the position after every `cycle`-th of its `steps`.

    Attributes:
        numbers: The stepper's tuning. A checkpoint holds all of it, so any release can resume.
        state: The chains at the start. "step" counts their steps, and "lane" is each one's replica.
    """

    name: str
    steps: int
    cycle: int
    numbers: dict[str, Stored]
    state: State


class BatchSchedule:
    """Feeds shuffled mini-batches to a stepper. Each replica takes its own batch in each step."""

    def __init__(self, run: Run, stepper: Stepper, batch_size: int) -> None:
        self._run, self._stepper = run, stepper
        self._windows = Windows(run.problem, batch_size, run.readers)
        size = self._windows.size
        self._epochs = 1 if run.problem.is_streamed else max(_SHUFFLED_AT_ONCE // size, 1)
        self._window_steps = max(self._epochs * size // batch_size, 1)
        self._batch_size = batch_size
        # Replicas start this far apart in the order, so that their batches differ.
        self._lane_rows = self._epochs * size // stepper.replicas + batch_size // 2
        self.kept: Records = {}

    def resumed_phase(self) -> BatchPhase | None:
        """The phase that a checkpoint stopped in, if the run is resumed."""
        content = self._run.resumed.content if self._run.resumed else {}
        return BatchPhase(**content["leg"]) if "leg" in content else None

    def follow(self, phase: BatchPhase) -> tuple[State, np.ndarray]:
        """Run a phase. Returns the last state, and the kept positions as [draw, chain, dim]."""
        run, state = self._run, phase.state
        self.kept, done = {}, 0
        if (resumed := self.resumed_phase()) and resumed.name == phase.name:
            assert run.resumed
            run.resume_from(run.resumed)
            self.kept, done = run.resumed.kept, run.resumed.content["done"]
            run.resumed = None
            run.progress.advance(done)
        shared: dict[str, Nest] = {name: run.cast(value) for name, value in phase.numbers.items()}
        shared["cycle"], loaded = np.int64(phase.cycle), None
        while done < phase.steps:
            index, used = divmod(done, self._window_steps)
            if index != loaded:
                shared |= {"data": self._windows.at(index)}
                shared["order"], loaded = self._order(index), index
            steps, thin = _next_stage(done, phase, self._window_steps - used)
            state = state | {"cursor": state["lane"] * self._lane_rows + used * self._batch_size}
            content = {"leg": phase._replace(state=state)._asdict(), "done": done}
            run.mark(SAMPLING, _VERSION, content, self.kept)
            state, records = run.runner.run(self._stepper, state, shared, steps, thin, kept=True)
            self.kept, done = join_records([self.kept, records]), done + steps
            run.runner.finished_records = {}
        return state, self.kept["position"]

    def so_far(self) -> Records | None:
        records = join_records([self.kept, self._run.runner.finished_records])
        return records if num_rows(records) else None

    def _order(self, index: int) -> np.ndarray:
        words = seeds.derive(self._run.runner.seed, _SHUFFLING_STREAM, index).view(np.uint32)
        rows = np.tile(np.arange(self._windows.size, dtype=np.int32), (self._epochs, 1))
        return np.random.default_rng(words[0]).permuted(rows, axis=1).ravel()


def _next_stage(done: int, phase: BatchPhase, room: int) -> tuple[int, int]:
    """The steps of the next stage, within the `room` of its window, and how they are thinned."""
    room, to_next_draw = min(room, phase.steps - done), phase.cycle - done % phase.cycle
    if to_next_draw == phase.cycle <= room:
        return room - room % phase.cycle, phase.cycle
    return (to_next_draw, to_next_draw) if to_next_draw <= room else (room, room + 1)


def first_state(run: Run, positions: np.ndarray, replicas: int) -> State:
    count = len(positions)
    return {
        "position": run.cast(positions),
        "momentum": run.cast(run.rng.standard_normal(positions.shape)),
        "step": np.zeros(count, np.int64),
        "lane": np.arange(count) * replicas // count,
        "invalid": run.cast(np.zeros(count)),
    }
