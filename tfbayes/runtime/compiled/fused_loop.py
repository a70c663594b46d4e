"""Fusing a loop of small ops into one piece of machine code, on a CPU.

XLA dispatches each op of a loop by itself, and in a scan over time steps that costs several times
what the arithmetic does. It fuses only the very smallest loops by itself.
"""

from collections.abc import Callable

import tensorflow as tf

from tfbayes.annotations import Nest
from tfbayes.errors import private_member
from tfbayes.runtime.compiled import graphs

# How XLA marks its own fused loops. A test checks that it still honours them.
_ATTRIBUTES = {"xla_cpu_small_call": "true", "inlineable": "false"}
# From this size XLA hands sums and products to a library, which a fused loop cannot call.
_TOO_LARGE = 4096
_SMALL_STEP = 256
# Steps with loops of their own gain nothing, and XLA hands the rest to a library.
_NOT_IN_A_BLOCK = (
    graphs.PYTHON_OPS
    | graphs.LOOP_OPS
    | graphs.BRANCH_OPS
    | {"Cholesky", "MatrixInverse", "MatrixSolve", "MatrixTriangularSolve", "Qr", "Svd"}
    | {"SelfAdjointEigV2", "LogMatrixDeterminant", "TopKV2", "Conv2D", "FFT", "RFFT"}
    | {"UnsortedSegmentSum", "ScatterNd", "TensorScatterAdd", "TensorScatterUpdate"}
)


def is_worthwhile(concrete: graphs.Traced) -> bool:
    """Whether a traced function holds a loop that is small enough to fuse."""
    has_loop = bool(graphs.op_types(concrete) & graphs.LOOP_OPS)
    return has_loop and graphs.largest_tensor(concrete) < _TOO_LARGE and is_cpu_only()


def suits_a_block(step: graphs.Traced) -> bool:
    """Whether a traced step is so small that a block of them is faster as one piece of code."""
    if graphs.op_types(step) & _NOT_IN_A_BLOCK or not is_cpu_only():
        return False
    return graphs.largest_anywhere(step) <= _SMALL_STEP


def is_cpu_only() -> bool:
    return all(device.device_type == "CPU" for device in tf.config.list_logical_devices())


def fuse(fn: Callable[[], Nest]) -> Nest:
    """Call `fn` as one fused kernel. XLA refuses if an op cannot be fused, such as a sort."""
    # A switch with one branch becomes a call that keeps attributes, unlike a nested function.
    results = tf.switch_case(tf.constant(0), [fn])
    switch = tf.nest.flatten(results)[0].op.inputs[0].op
    proto = private_member("tensorflow.compiler.xla.xla_data_pb2", "FrontendAttributes")
    value = tf.compat.v1.AttrValue(s=proto(map=_ATTRIBUTES).SerializeToString())
    private_member(switch, "_set_attr")("_XlaFrontendAttributes", value)
    return results
