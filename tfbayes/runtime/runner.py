"""The runner, which executes every method's steps in compiled blocks.

A method is ordinary Python that asks for stages: so many steps of a stepper from a state. It tunes
and checks between stages. The runner cuts each stage into blocks, and between blocks shows
progress, lets Ctrl-C through, synchronises workers and writes the checkpoint.

Blocks are sized to take about half a second. Their size does not change the draws.
"""

import itertools
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import tensorflow as tf

from tfbayes.annotations import Nest, Stored
from tfbayes.runtime import seeds
from tfbayes.runtime.block import Records, State, Stepper, block_program, join_records
from tfbayes.runtime.callbacks import Callbacks
from tfbayes.runtime.checkpoints.folder import Checkpoint
from tfbayes.runtime.checkpoints.snapshot import StageProgress
from tfbayes.runtime.compiled.program import ProgramCache
from tfbayes.runtime.progress import Progress
from tfbayes.runtime.replicas import Replicas

_BLOCK_SECONDS = 0.5
# Workers with chains of their own synchronise only this often, since the faster must then wait.
_BLOCKS_PER_SYNC = 4
_GUESSED_SECONDS_PER_NUMBER = 1e-9
_WORTH_A_THREAD_BYTES = 2**20


class RecordStore:
    """Preallocated [step, batch, ...] arrays, filled block by block with the replicas' records.

    The first write to new memory can take as long as a cheap block, so a large block is copied
    while the next one runs. Only one copy is pending at a time, which bounds the memory.
    """

    def __init__(self, length: int) -> None:
        self._length, self._count = length, 0
        self._arrays: Records = {}
        self._thread = ThreadPoolExecutor(1)
        self._copying: Future | None = None

    def add(self, records: dict[str, list[np.ndarray]]) -> None:
        self._wait()
        if sum(pieces[0].nbytes for pieces in records.values()) < _WORTH_A_THREAD_BYTES:
            self._copy(records)
        else:
            self._copying = self._thread.submit(self._copy, records)

    def finish(self) -> Records:
        """Wait for the last copy, and return the rows that have been filled."""
        self._thread.shutdown()
        self._wait()
        return {name: array[: self._count] for name, array in self._arrays.items()}

    def _wait(self) -> None:
        if self._copying:
            self._copying.result()

    def _copy(self, records: dict[str, list[np.ndarray]]) -> None:
        added = 0
        for name, pieces in records.items():
            added, width, *shape = pieces[0].shape
            if name not in self._arrays:
                size = (self._length, width * len(pieces), *shape)
                self._arrays[name] = np.empty(size, pieces[0].dtype)
            rows = self._arrays[name][self._count : self._count + added]
            np.concatenate(pieces, axis=1, out=rows)
        self._count += added


@dataclass(eq=False)
class Runner:
    cache: ProgramCache
    seed: list[int]
    progress: Progress
    jit_compile: bool | None
    replicas: Replicas
    checkpoint: Checkpoint | None = None
    callbacks: Callbacks = field(default_factory=Callbacks)
    finished_records: Records = field(default_factory=dict)
    num_stages: int = 0
    _step_seconds: dict[tuple, float] = field(default_factory=dict)

    def run(
        self,
        stepper: Stepper,
        state: State,
        shared: Nest,
        steps: int,
        thin: int = 1,
        omit: tuple[str, ...] = (),
        kept: bool = False,
    ) -> tuple[State, Records]:
        """Run a stage. Returns the last state and every `thin`-th record, as [step, batch, ...].

        Records named in `omit` are dropped. `kept` says that the others will be part of the
        result, so a checkpoint keeps them for good. If the stage is interrupted,
        `finished_records` holds what it had.
        """
        stage = self._next_stage(stepper, steps, kept)
        store, latest = RecordStore(steps // thin), [state]
        try:
            for parts, records, count in self._blocks(stepper, stage, state, shared, thin, omit):
                latest = parts
                store.add(records)
                self.callbacks.after_block(records, count, kept)
                self.progress.advance(count)  # Last, so that Ctrl-C loses no step that is shown.
        finally:
            self.finished_records = store.finish()
        return _join(latest), self.finished_records

    def stream(self, stepper: Stepper, shared: Nest, steps: int) -> Iterator[Records]:
        """Run a stage that has no state, yielding each replica's records block by block."""
        stage = self._next_stage(stepper, steps, kept=False)
        for _, records, _ in self._blocks(stepper, stage, {}, shared, thin=1, omit=()):
            for replica in range(stepper.replicas):
                yield {name: pieces[replica] for name, pieces in records.items()}

    def _next_stage(self, stepper: Stepper, steps: int, kept: bool) -> dict[str, Stored]:
        self.num_stages += 1
        return {"index": self.num_stages, "stepper": stepper.key[0], "steps": steps, "kept": kept}

    def _blocks(
        self, stepper: Stepper, stage: Stored, state: State, shared: Nest, thin: int, omit: tuple
    ) -> Iterator[tuple[list[State], dict[str, list[np.ndarray]], int]]:
        """Yield the replicas' states and records after each block, and the steps that it took."""
        steps, done = stage["steps"], 0
        if saved := self.checkpoint and self.checkpoint.progress_in(stage):
            done, state = saved.done, saved.state
            yield [state], {k: [value] for k, value in join_records(saved.records).items()}, done
        program = block_program(stepper, self.cache, self.jit_compile)
        parts = _split(state, stepper.replicas)
        own = slice(None) if stepper.is_collective else self.replicas.own_slice(stepper.replicas)
        shared = tf.nest.map_structure(tf.convert_to_tensor, shared)
        own_chains = self.replicas.num_workers > 1 and not stepper.is_collective

        def run_block(done: int, count: int) -> list[Records]:
            """Advance this worker's replicas, and return each one's thinned records."""
            block, start = divmod(done, stepper.capacity)
            controls = np.empty((stepper.replicas, 5), np.int32)
            controls[:, :2] = seeds.derive(self.seed, self.num_stages, block, count=len(parts))
            controls[:, 2:] = block, start, start + count
            outputs = self.replicas.run(program, parts[own], shared, controls[own])
            parts[own] = [part for part, _ in outputs]
            rows = slice(start + (-done - 1) % thin, start + count, thin)
            return [{k: v[rows] for k, v in each.items() if k not in omit} for _, each in outputs]

        while done < steps:
            counts = self._next_blocks(stepper, done, steps, own_chains)
            began = time.perf_counter()
            starts = itertools.accumulate(counts, initial=done)
            blocks = [run_block(*pair) for pair in zip(starts, counts, strict=False)]
            by_part = [join_records(list(each)) for each in zip(*blocks, strict=True)]
            seconds = time.perf_counter() - began
            done += sum(counts)
            # Workers must cut their blocks alike, so all go by the slowest one's clock.
            if own_chains:
                states = parts[own] if done == steps or self.checkpoint is not None else []
                seconds, by_part, states = self._all_gather(seconds, by_part, states)
                parts[:] = states or parts
            else:
                seconds = max(self.replicas.all_gather(partial(float, seconds)))
            self._step_seconds[stepper.key] = seconds / sum(counts)
            records = {name: [each[name] for each in by_part] for name in by_part[0]}
            if self.checkpoint:
                joined = {name: np.concatenate(each, axis=1) for name, each in records.items()}
                self.checkpoint.add(StageProgress(stage, done, _join(parts), [joined]), seconds)
            yield list(parts), records, sum(counts)

    def _next_blocks(self, stepper: Stepper, done: int, steps: int, own_chains: bool) -> list[int]:
        """The steps in each of the blocks that run before the workers next synchronise."""
        affordable = self._affordable_steps(stepper)
        stop = min(steps, done + _BLOCKS_PER_SYNC * affordable)
        counts: list[int] = []
        while done < stop and (own_chains or not counts):
            counts.append(min(stop - done, stepper.capacity - done % stepper.capacity, affordable))
            done += counts[-1]
        return counts

    def _affordable_steps(self, stepper: Stepper) -> int:
        guess = stepper.cost * _GUESSED_SECONDS_PER_NUMBER
        return max(1, int(_BLOCK_SECONDS / self._step_seconds.get(stepper.key, guess)))

    def _all_gather(
        self, seconds: float, records: list[Records], states: list[State]
    ) -> tuple[float, list[Records], list[State]]:
        """The longest of the workers' times, and the records and states of all replicas."""
        own = [seconds, records, tf.nest.map_structure(np.asarray, states)]
        times, *lists = zip(*self.replicas.all_gather(lambda: own), strict=True)
        return max(times), sum(lists[0], []), sum(lists[1], [])


def _split(state: State, count: int) -> list[State]:
    return [
        {name: value.reshape(count, -1, *value.shape[1:])[index] for name, value in state.items()}
        for index in range(count)
    ]


def _join(parts: list[State]) -> State:
    return {name: np.concatenate([np.asarray(part[name]) for part in parts]) for name in parts[0]}
