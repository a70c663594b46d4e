"""Running a plain graph of small ops with the least overhead."""

import contextlib
import copy
import functools
from collections.abc import Iterator

import tensorflow as tf

from tfbayes.errors import private_member
from tfbayes.runtime.compiled import graphs

# On one thread these wait for TensorFlow's pool, which may be full of threads that also wait.
_WAITING_OPS = graphs.BRANCH_OPS | graphs.CALL_OPS | graphs.PYTHON_OPS


def suits_one_thread(traced: graphs.Traced) -> bool:
    """XLA runs a function that it compiled on the caller's thread, whatever that holds."""
    definition = traced.graph.as_graph_def()
    functions = {each.signature.name: each.node_def for each in definition.library.function}
    waiting = list(definition.node)
    while waiting:
        node = waiting.pop()
        if node.op in graphs.LOOP_OPS:
            for part in ("cond", "body"):
                waiting += functions[node.attr[part].func.name]
        elif node.op in _WAITING_OPS and not node.attr[graphs.XLA_MARK].b:
            return False
    return True


@contextlib.contextmanager
def lightly(on_one_thread: bool = True) -> Iterator[None]:
    """Trace or run without TensorFlow's graph optimiser, which has little left to do."""
    context = private_member("tensorflow.python.eager.context", "context")()
    usual = private_member(context, "function_call_options")
    light = copy.copy(usual)
    light.config_proto_serialized = _without_optimiser(usual.config_proto_serialized)
    # This executor takes half as long over a small op, but cannot pass tensors between devices.
    is_possible = on_one_thread and _has_one_device()
    light.executor_type = "SINGLE_THREADED_EXECUTOR" if is_possible else None
    context.function_call_options = light
    try:
        yield
    finally:
        context.function_call_options = usual


@functools.cache
def _without_optimiser(config: bytes) -> tf.compat.v1.ConfigProto:
    changed = tf.compat.v1.ConfigProto.FromString(config)
    changed.graph_options.rewrite_options.disable_meta_optimizer = True
    return changed


@functools.cache
def _has_one_device() -> bool:
    return len(tf.config.list_logical_devices()) == 1
