"""Running a user's function once on the CPU, where faults raise errors that XLA would hide.

XLA clamps an index that is out of range, and a GPU returns zero for it.
"""

import re
from collections.abc import Callable
from functools import partial

import tensorflow as tf

from tfbayes.annotations import Nest
from tfbayes.errors import ModelError, PrivateAPIError
from tfbayes.runtime.compiled import graphs
from tfbayes.runtime.memory import fits_in_memory

INDEXING_OPS = frozenset({"GatherV2", "GatherNd", "ResourceGather"})
# TensorFlow has no type for a bad index: it raises InvalidArgumentError for bad shapes too.
_BAD_INDEX = re.compile(
    r"(indices|segment_ids)\[.*?\] = .*?(?:is not in|is out of range|does not index into).*?[\])]"
    r"|slice index .*? out of bounds|label value of .*? valid range of .*?\)"
)
# Eager ops hold their inputs and outputs at once, where XLA may fuse them and hold nothing.
_COPIES = 8

on_cpu = partial(tf.device, "CPU")


def check_indices(
    fn: Callable, arguments: tuple, name: str, traced: graphs.Traced | None = None
) -> None:
    """Call `fn`, whose trace may be given, and refuse an index that is out of range.

    Any other failure is left to the run, which may get past it by starting elsewhere.
    """
    ops = graphs.op_types(traced) if traced else frozenset()
    if traced and not fits_in_memory(8.0 * _COPIES * graphs.largest_tensor(traced)):
        return
    with on_cpu():
        try:
            if "OneHot" in ops:
                check_one_hot(fn, arguments, name)
            # Eagerly, each pass of a loop costs as much as a whole call of a small density.
            (graphs.trace(fn, *arguments) if ops & graphs.LOOP_OPS else fn)(*arguments)
        except (ModelError, PrivateAPIError):
            raise
        except Exception as error:  # Keras and TFP wrap TensorFlow's errors in several kinds.
            refuse_bad_index(error, name)


def refuse_bad_index(error: Exception, name: str) -> None:
    if found := _BAD_INDEX.search(str(error)):
        raise _out_of_range(name, found[0]) from error


def _out_of_range(name: str, detail: str) -> ModelError:
    return ModelError(
        f"{name} uses an index that is out of range: {detail}. Indices count from 0, so subtract 1 "
        "from groups that are numbered from 1, and give the indexed array an entry for each group."
    )


def check_one_hot(fn: Callable, arguments: tuple, name: str) -> None:
    """Refuse an index past the depth of a `tf.one_hot`, which silently gives a row of zeros."""

    def largest_indices(*inner: Nest) -> list:
        fn(*inner)
        ops = tf.compat.v1.get_default_graph().get_operations()
        return [(tf.reduce_max(op.inputs[0]), op.inputs[1]) for op in ops if op.type == "OneHot"]

    with on_cpu():
        found = graphs.trace(largest_indices, *arguments)(*arguments)
    for index, depth in found:
        if int(index) >= int(depth):
            raise _out_of_range(name, f"tf.one_hot of {int(index)} is not in [0, {int(depth)})")
