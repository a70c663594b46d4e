"""`Stepper`, and the loop that compiles a block of its steps into one program."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from tfbayes.annotations import Nest
from tfbayes.runtime.compiled import fused_loop
from tfbayes.runtime.compiled.batching import one_at_a_time
from tfbayes.runtime.compiled.program import SHARED_PROGRAMS, Mode, Program, ProgramCache

State = dict[str, Nest]
# The outputs of steps, such as draws and their statistics, by name.
Records = dict[str, Nest]

# Enough numbers to hide the cost of a call, and few enough to stay in the processor's cache.
_BLOCK_NUMBERS = 2**18


@dataclass(frozen=True)
class Stepper:
    """One step of a method, in the form that the runner repeats.

    The leading axis of every array in the state, and in a step's record, is split over replicas.
    Everything else that a step needs, such as data and tuning, comes in `shared`.

    Attributes:
        key: The program's cache key: a name, then everything that the functions close over.
        noise: Maps `(seed, shared, block_index)` to a nest of random numbers with `capacity` rows.
        step: A pure map from `(state, shared, noise_row)` to `(state, record)`.
        capacity: The most steps in a block.
        cost: About how many numbers a step computes on one replica.
        replicas: The number of slices of the state that run in parallel.
        is_collective: Whether the step holds an all-reduce, so that all workers take it together.
            Its loop is then a plain graph around what the step itself compiles.
        is_light: Whether to run it as a plain graph of small ops, and spare the compiling.
        is_shared: Whether the key says all there is to it, so that other problems can reuse it.
    """

    key: tuple
    noise: Callable[[tf.Tensor, Nest, tf.Tensor], Nest]
    step: Callable[[State, Nest, Nest], tuple[State, Records]]
    capacity: int
    cost: float
    replicas: int = 1
    is_collective: bool = False
    is_light: bool = False
    is_shared: bool = False


def num_rows(records: Records) -> int:
    return len(next(iter(records.values()), ()))


def join_records(blocks: list[Records]) -> Records:
    """Concatenate blocks of [step, ...] records. The first that has rows gives the names."""
    blocks = [block for block in blocks if num_rows(block)] or blocks[:1] or [{}]
    if len(blocks) == 1:
        return blocks[0]
    return {name: np.concatenate([block[name] for block in blocks]) for name in blocks[0]}


def capacity_for(numbers_per_step: int, most: int) -> int:
    return max(1, min(most, _BLOCK_NUMBERS // numbers_per_step))


def block_program(stepper: Stepper, cache: ProgramCache, jit_compile: bool | None) -> Program:
    """Compile a block. Its `control` argument holds the seed pair, block index, start and stop.

    A block's noise depends on its seed alone, so running it in several parts changes no draw.
    """
    mode: Mode = "light" if stepper.is_light else False if stepper.is_collective else jit_compile
    cache = SHARED_PROGRAMS if stepper.is_shared else cache

    def draw_noise(state: State, shared: Nest, control: tf.Tensor) -> tuple:
        return state, shared, stepper.noise(control[:2], shared, control[2]), control[3:]

    def loop(state: State, shared: Nest, noise: Nest, span: tf.Tensor) -> tuple[State, Records]:
        def row(index: int | tf.Tensor) -> Nest:
            return tf.nest.map_structure(lambda part: part[index], noise)

        if stepper.capacity == 1:
            state, record = stepper.step(state, shared, row(0))
            return state, {name: value[None] for name, value in record.items()}
        if mode == "light":
            return _light_loop(stepper, state, shared, noise, span)
        step = tf.function(stepper.step, autograph=False)
        concrete = step.get_concrete_function(state, shared, row(0))

        def advance(index: tf.Tensor, state: State, arrays: Records) -> tuple:
            state, record = step(state, shared, row(index))
            return index + 1, state, {k: arrays[k].write(index, v) for k, v in record.items()}

        def repeat() -> tuple[State, Records]:
            arrays = {
                name: tf.TensorArray(value.dtype, stepper.capacity, element_shape=value.shape)
                for name, value in concrete.structured_outputs[1].items()
            }
            stop, first = span[1], (span[0], state, arrays)
            _, last, filled = tf.while_loop(lambda index, *_: index < stop, advance, first)
            return last, {name: array.stack() for name, array in filled.items()}

        is_plain = mode is False or (mode is None and cache.prefers_plain)
        can_fuse = not is_plain and not one_at_a_time.get() and fused_loop.suits_a_block(concrete)
        return fused_loop.fuse(repeat) if can_fuse else repeat()

    return cache.program((stepper.key, stepper.capacity), loop, mode, draw_noise)


def _light_loop(
    stepper: Stepper, state: State, shared: Nest, noise: Nest, span: tf.Tensor
) -> tuple[State, Records]:
    """The step is traced in the loop itself, so its records are packed into one array."""
    specs: dict[str, tf.TensorSpec] = {}

    def advance(index: tf.Tensor, state: State, rows: tf.TensorArray) -> tuple:
        own = tf.nest.map_structure(
            lambda part: tf.raw_ops.GatherV2(params=part, indices=index, axis=0), noise
        )
        state, record = stepper.step(state, shared, own)
        specs.update({name: tf.TensorSpec.from_tensor(value) for name, value in record.items()})
        parts = (tf.cast(value, tf.float64) for value in record.values())
        flat = [each if each.shape.rank == 1 else tf.reshape(each, [-1]) for each in parts]
        return index + 1, state, rows.write(index, tf.concat(flat, 0))

    start, stop = tf.unstack(span)
    first = start, state, tf.TensorArray(tf.float64, stepper.capacity, infer_shape=False)
    _, last, rows = tf.while_loop(lambda index, *_: index < stop, advance, first)
    sizes = [each.shape.num_elements() for each in specs.values()]
    columns = zip(specs.items(), tf.split(rows.stack(), sizes, 1), strict=True)
    return last, {
        k: tf.cast(tf.reshape(part, [-1, *spec.shape]), spec.dtype) for (k, spec), part in columns
    }
