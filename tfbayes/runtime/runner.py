"""The runner, which executes every method's steps in compiled blocks.

A method is ordinary Python that asks for stages: so many steps of a stepper from a state. It tunes
and checks between stages. The runner cuts each stage into blocks, and between blocks shows
progress, lets Ctrl-C through, synchronises workers and writes the checkpoint.

Blocks are sized to take about half a second. Their size does not change the draws.
"""

import itertools
import time
from collections.abc import Iterator
from functools import partial

import numpy as np
import tensorflow as tf

from tfbayes.annotations import Nest
from tfbayes.runtime import seeds
from tfbayes.runtime.block import Records, State, Stepper, block_program, join_records
from tfbayes.runtime.checkpoints.folder import Checkpoint
from tfbayes.runtime.checkpoints.snapshot import StageProgress
from tfbayes.runtime.compiled.program import ProgramCache
from tfbayes.runtime.progress import Progress
from tfbayes.runtime.record_store import RecordStore
from tfbayes.runtime.replicas import Replicas

_BLOCK_SECONDS = 0.5
# Workers with chains of their own synchronise only this often, since the faster must then wait.
_BLOCKS_PER_SYNC = 4
_GUESSED_SECONDS_PER_NUMBER = 1e-9


class Runner:
    def __init__(
        self,
        cache: ProgramCache,
        seed: list[int],
        progress: Progress,
        jit_compile: bool | None,
        replicas: Replicas,
        checkpoint: Checkpoint | None = None,
    ) -> None:
        self.cache, self.seed, self.progress = cache, seed, progress
        self.jit_compile, self.replicas, self.checkpoint = jit_compile, replicas, checkpoint
        self.finished_records: Records = {}
        self.num_stages = 0
        self._step_seconds: dict[tuple, float] = {}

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
        store = RecordStore(steps // thin)
        latest = [state]
        try:
            for parts, records in self._blocks(stepper, state, shared, steps, thin, omit, kept):
                latest = parts
                store.add(records)
        finally:
            self.finished_records = store.finish()
        return _join(latest), self.finished_records

    def stream(self, stepper: Stepper, shared: Nest, steps: int) -> Iterator[Records]:
        """Run a stage that has no state, yielding each replica's records block by block."""
        for _, records in self._blocks(stepper, {}, shared, steps, 1, count_steps=False):
            for replica in range(stepper.replicas):
                yield {name: pieces[replica] for name, pieces in records.items()}

    def _blocks(
        self,
        stepper: Stepper,
        state: State,
        shared: Nest,
        steps: int,
        thin: int,
        omit: tuple[str, ...] = (),
        kept: bool = False,
        count_steps: bool = True,
    ) -> Iterator[tuple[list[State], dict[str, list[np.ndarray]]]]:
        self.num_stages += 1
        stage = {"index": self.num_stages, "stepper": stepper.key[0], "steps": steps, "kept": kept}
        done = 0
        if saved := self.checkpoint and self.checkpoint.progress_in(stage):
            done, state = saved.done, saved.state
            yield [state], {name: [value] for name, value in join_records(saved.records).items()}
            self.progress.advance(done)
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
            yield list(parts), records
            # Last, so that Ctrl-C loses no step that the bar has shown.
            self.progress.advance(sum(counts) if count_steps else 0)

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
