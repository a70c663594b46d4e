"""Running a `Dataflow` by code that holds none of its numbers, which models of one form share."""

import tensorflow as tf

from tfbayes.annotations import Nest
from tfbayes.runtime.compiled.fused_loop import is_cpu_only
from tfbayes.runtime.compiled.program import SHARED_PROGRAMS, ProgramCache, map_rows
from tfbayes.runtime.dataflow.function import Dataflow
from tfbayes.runtime.dataflow.writing import bundle


def hoist(
    flow: Dataflow, data: Nest, cache: ProgramCache, count: int, is_light: bool
) -> list[tf.Tensor]:
    """All that no point changes, as the arguments that the flow's hoisted code takes."""
    ahead = flow.hoisted(count, is_light).ahead

    def work_out(*tensors: tf.Tensor) -> list[tf.Tensor]:
        found = ahead(*tensors)
        return [bundle(found)] if is_light and found else found

    return cache.program(ahead, work_out, "light")(*on_this_device(data))


def on_this_device(data: Nest) -> list[tf.Tensor]:
    """A program that passes an argument on would leave it where it was."""
    return [*map(tf.identity, tf.nest.flatten(data))]


class LightFunction:
    """A flow on given data, from the host, `count` points a call."""

    def __init__(self, flow: Dataflow, data: Nest, cache: ProgramCache, count: int) -> None:
        self._outputs, self._count = flow.outputs, count
        is_light = is_cpu_only()  # That form of the code is tuned to a CPU.
        self._hoisted = hoist(flow, data, cache, count, is_light)
        code = flow.hoisted(count, is_light).code()
        self._program = SHARED_PROGRAMS.program(code.digest, code, "light")

    def __call__(self, points: Nest) -> Nest:
        found = map_rows(self._program, points, self._count, *self._hoisted)
        return tf.nest.pack_sequence_as(self._outputs, found)
