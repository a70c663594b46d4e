"""Where work runs: on threads of one device, or on the devices and workers of a strategy."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf

from tfbayes.annotations import Nest, Stored
from tfbayes.errors import InferenceError, ModelError
from tfbayes.runtime import archive
from tfbayes.runtime.collectives import collectives_of
from tfbayes.runtime.compiled.program import Program

Value = TypeVar("Value")


class Replicas:
    """The devices of a single worker, for which the methods that join workers do nothing.

    A compiled loop on a small model uses one core, so the replicas run on separate threads.

    Attributes:
        devices: The names of this worker's devices.
        count: The number of devices of all workers.
    """

    worker, num_workers = 0, 1

    def __init__(self, strategy: tf.distribute.Strategy | None = None) -> None:
        self.strategy = strategy
        self.count = strategy.num_replicas_in_sync if strategy else 1
        # Placement by an op, not a constant, which would stay on the host.
        self.devices = [tf.identity(tf.constant(0.0)).device]
        with contextlib.suppress(RuntimeError):  # The default strategy has no devices of its own.
            self.devices = list(strategy.extended.worker_devices) if strategy else self.devices
        self._threads: ThreadPoolExecutor | None = None

    @property
    def on_cpu(self) -> bool:
        return "CPU" in self.devices[0]

    def run(self, program: Program, states: list, shared: Nest, controls: np.ndarray) -> list:
        def run_one(index: int) -> tuple:
            state, records = program(states[index], shared, controls[index])
            return state, {name: np.asarray(memoryview(value)) for name, value in records.items()}

        return self.side_by_side(run_one, range(len(states)), in_turn=not program.traces)

    def side_by_side(self, fn: Callable, items: Sequence, in_turn: bool = False) -> list:
        """Map `fn` over the items, each on its own thread, cycling through the devices."""

        def placed(index: int) -> object:
            with tf.device(self.devices[index % len(self.devices)]):  # A thread-local scope.
                return fn(items[index])

        if len(items) < 2 or in_turn:
            return [placed(index) for index in range(len(items))]
        self._threads = self._threads or ThreadPoolExecutor()
        others = [self._threads.submit(copy_context().run, placed, k) for k in range(1, len(items))]
        return [placed(0), *(other.result() for other in others)]

    def on_devices(self, fn: Callable, items: Iterable) -> Iterator:
        """Map `fn` lazily over any number of items, with one on each device at a time."""
        items, is_first = iter(items), True
        while some := list(itertools.islice(items, len(self.devices))):
            yield from self.side_by_side(fn, some, in_turn=is_first)  # The first call traces.
            is_first = False

    def own_slice(self, count: int) -> slice:
        """This worker's contiguous share of `count` items."""
        return slice(*(count * (self.worker + k) // self.num_workers for k in (0, 1)))

    def all_gather(self, make: Callable[[], Stored]) -> list:
        """All-gather the JSON values and arrays that `make` gives. If one worker raises, all do."""
        return [make()]

    def everywhere(self, make: Callable[[], Value]) -> Value:
        """Return this worker's `make()`, once the call has succeeded on every worker."""
        made: list[Value] = []
        self.all_gather(lambda: made.append(make()))
        return made[0]

    def share(self, values: np.ndarray) -> np.ndarray:
        """All-gather an array, stacked along a new first axis."""
        return np.stack(self.all_gather(lambda: values))

    def map_over_workers(self, fn: Callable, items: Sequence) -> list:
        """Map `fn` over the items, dividing them among the workers. All get every result."""
        count = self.num_workers
        found = self.all_gather(lambda: [fn(item) for item in items[self.worker :: count]])
        return [found[index % count][index // count] for index in range(len(items))]

    def sum(self, nest: Nest) -> Nest:
        """All-reduce a nest of float64 arrays: their sum over the workers."""
        return nest

    def sum_in_graph(self, values: tf.Tensor, points: tf.Tensor) -> tf.Tensor:
        return values

    def close(self) -> None:
        if self._threads:
            self._threads.shutdown()
        self._threads = None


class OnWorkers(Replicas):
    """A strategy of several processes, which must all make the same calls in the same order."""

    def __init__(self, strategy: tf.distribute.Strategy) -> None:
        super().__init__(strategy)
        self._collectives = collectives_of(strategy)
        self.worker, self.num_workers = self._collectives.worker, self._collectives.num_workers

    def all_gather(self, make: Callable[[], Stored]) -> list:
        try:
            own = archive.to_bytes({"value": make()})
        except Exception as error:  # Or the others would wait for this worker.
            fault = {"error": str(error), "is_model": isinstance(error, ModelError)}
            with contextlib.suppress(InferenceError):
                self._collectives.gather(archive.to_bytes(fault))
            raise
        messages = [archive.from_bytes(each) for each in self._collectives.gather(own)]
        for worker, each in enumerate(messages):
            if "error" in each:
                kind = ModelError if each["is_model"] else InferenceError
                raise kind(f"On worker {worker}: {each['error']}")
        return [each["value"] for each in messages]

    def sum(self, nest: Nest) -> Nest:
        parts = tf.nest.flatten(nest)
        if not sum(map(np.size, parts)):
            return nest
        total = self._collectives.sum(np.concatenate([np.ravel(part) for part in parts]))
        pieces = np.split(total, np.cumsum([np.size(part) for part in parts])[:-1])
        shaped = [k.reshape(np.shape(part)) for k, part in zip(pieces, parts, strict=True)]
        return tf.nest.pack_sequence_as(nest, shaped)

    def sum_in_graph(self, values: tf.Tensor, points: tf.Tensor) -> tf.Tensor:
        return self._collectives.sum_in_graph(values, points)


def replicas_of(strategy: Any) -> Replicas:
    if strategy is None:
        return Replicas()
    if not isinstance(strategy, tf.distribute.Strategy):
        kind = type(strategy).__name__
        raise ModelError(f"strategy must be a tf.distribute.Strategy, not {kind}.")
    is_alone = strategy.num_replicas_in_sync == 1 or collectives_of(strategy).num_workers == 1
    return Replicas(strategy) if is_alone else OnWorkers(strategy)
