"""Running mini-batch chains through their rows, window by window, with a checkpoint."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tfbayes.inference.core.batches import window_data
from tfbayes.inference.core.run import Run
from tfbayes.runtime import seeds
from tfbayes.runtime.block import Records, State, Stepper, join_records, num_rows

BATCH_SIZE = 128
_PHASE, _VERSION = "sampling", "mini-batch chains"
# Resident rows are shuffled this many at a time, which is several epochs of a small data set.
_SHUFFLED_AT_ONCE = 2**19
_SHUFFLING_STREAM = 2**30


@dataclass(frozen=True)
class BatchOptions:
    """The arguments of `sample` that are for mini-batch chains, checked."""

    num_epochs: float | None
    batch_size: int | None
    temperature: float | None


class Leg(NamedTuple):
    """A stretch of a run, which keeps the position after every `cycle`-th of its `steps`.

    Attributes:
        numbers: The stepper's tuning. A snapshot holds it all, so any release can go on.
        state: The chains at the start. It has a "step" count and each chain's "lane" in the rows.
    """

    name: str
    steps: int
    cycle: int
    numbers: dict[str, Any]
    state: State


class Course:
    """Each of the stepper's replicas takes a batch of its own in each step."""

    def __init__(self, run: Run, stepper: Stepper, batch_size: int) -> None:
        self._run, self._stepper = run, stepper
        self._windows = run.problem.rows.windows(batch_size, run.readers)
        size = self._windows.size
        self._epochs = 1 if run.problem.is_streamed else max(_SHUFFLED_AT_ONCE // size, 1)
        self._window_steps = max(self._epochs * size // batch_size, 1)
        self._batch_size = batch_size
        self.kept: Records = {}

    def resumed_leg(self) -> Leg | None:
        """The leg that a checkpoint stopped in."""
        snapshot = self._run.resumed
        return Leg(**snapshot.content["leg"]) if snapshot and "leg" in snapshot.content else None

    def follow(self, leg: Leg) -> tuple[State, np.ndarray]:
        """The last state, and the kept positions as [draw, chain, dim]."""
        run, state, done = self._run, leg.state, 0
        self.kept = {}
        if (resumed := self.resumed_leg()) and resumed.name == leg.name:
            assert run.resumed
            run.go_on_from(run.resumed)
            done, self.kept, run.resumed = run.resumed.content["done"], run.resumed.kept, None
            run.progress.advance(done)
        shared: dict[str, Any] = {name: run.cast(value) for name, value in leg.numbers.items()}
        shared["cycle"], loaded = np.int64(leg.cycle), None
        while done < leg.steps:
            index, used = divmod(done, self._window_steps)
            if index != loaded:
                shared |= {"data": window_data(run.problem, self._windows, index)}
                shared["order"], loaded = self._order(index), index
            steps, thin = _next_stage(done, leg, self._window_steps - used)
            state = state | {"cursor": state["lane"] * self._lane_rows + used * self._batch_size}
            content = {"leg": leg._replace(state=state)._asdict(), "done": done}
            run.mark(_PHASE, _VERSION, content, self.kept)
            state, records = run.runner.run(self._stepper, state, shared, steps, thin, kept=True)
            self.kept, done = join_records([self.kept, records]), done + steps
            run.runner.finished_records = {}
        return state, self.kept["position"]

    def so_far(self) -> Records | None:
        records = join_records([self.kept, self._run.runner.finished_records])
        return records if num_rows(records) else None

    @property
    def _lane_rows(self) -> int:
        """Replicas start this far apart in the order, so that their batches differ."""
        return self._epochs * self._windows.size // self._stepper.replicas + self._batch_size // 2

    def _order(self, index: int) -> np.ndarray:
        words = seeds.derive(self._run.runner.seed, _SHUFFLING_STREAM, index).view(np.uint32)
        rows = np.tile(np.arange(self._windows.size, dtype=np.int32), (self._epochs, 1))
        return np.random.default_rng(words[0]).permuted(rows, axis=1).ravel()


def _next_stage(done: int, leg: Leg, room: int) -> tuple[int, int]:
    """The steps of the next stage, within the `room` of its window, and how they are thinned."""
    room, to_next_draw = min(room, leg.steps - done), leg.cycle - done % leg.cycle
    if to_next_draw == leg.cycle <= room:
        return room - room % leg.cycle, leg.cycle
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
