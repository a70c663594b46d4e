"""Catching the blocks that a public call runs, and lowering one to StableHLO."""

import contextlib
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import tensorflow as tf

from benchmarks.stablehlo.bundle import CHECKED_STEPS
from tfbayes.runtime.replicas import Replicas


class Block(NamedTuple):
    program: Any
    state: dict
    shared: dict
    tf32: bool
    records: dict


class _Enough(Exception):
    pass


def blocks_of(call, first_only=False):
    """Run `call` with the choices that it makes on a GPU: one batch, and the default chains."""
    blocks, run = [], Replicas.run

    def watched(replicas, program, states, shared, controls):
        tf32 = tf.config.experimental.tensor_float_32_execution_enabled()
        if first_only:
            blocks.append(Block(program, states[0], shared, tf32, {}))
            raise _Enough
        [(state, records)] = outputs = run(replicas, program, states, shared, controls)
        if state:
            filled = {name: rows[slice(*controls[0, 3:])].copy() for name, rows in records.items()}
            blocks.append(Block(program, state, shared, tf32, filled))
        return outputs

    with mock.patch.multiple(Replicas, run=watched, on_cpu=False), contextlib.suppress(_Enough):
        call()
    return blocks


def widened(tuned, program, chains):
    """A tuned block's chains, repeated to fill the program for more of them."""
    count = len(tuned.state["position"])
    rows = np.arange(chains) % count
    state = {k: np.asarray(v)[rows] if len(v) == count else v for k, v in tuned.state.items()}
    return tuned._replace(program=program, state=state)


def lower(block):
    """The module, its inputs, and TensorFlow's records of the first steps.

    The module takes the state, what is shared, the control of `block_program` and its own captures.
    It gives the state and then the records. Unlike tfbayes, it has XLA draw the noise.
    """
    control = np.int32([0, 0, 0, 0, CHECKED_STEPS])
    inputs = [tf.constant(part) for part in tf.nest.flatten((block.state, block.shared, control))]
    trace = block.program.trace_for(block.state, block.shared, control)
    whole = tf.function(lambda *parts: trace.concrete(*parts), jit_compile=True, autograph=False)
    captures = whole.get_concrete_function(*inputs).captured_inputs
    # XLA reads the setting as it lowers a matrix product, so repeat what the method had.
    was_on = tf.config.experimental.tensor_float_32_execution_enabled()
    tf.config.experimental.enable_tensor_float_32_execution(block.tf32)
    try:
        module = whole.experimental_get_compiler_ir(*inputs)(stage="stablehlo")
        _, records = whole(*inputs)
    finally:
        tf.config.experimental.enable_tensor_float_32_execution(was_on)
    return module, inputs + captures, {name: records[name].numpy() for name in sorted(records)}
