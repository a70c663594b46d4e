"""Faults are told apart by their type, whatever their message says."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from tfbayes.runtime import collectives
from tfbayes.runtime.memory import is_out_of_memory


def allocate_too_much(x):
    return np.empty((10**8, 10**8))


@pytest.mark.parametrize(
    "call",
    [
        allocate_too_much,
        lambda x: keras.layers.Lambda(allocate_too_much, output_shape=(1,))(x),
        tf.function(lambda x: tf.numpy_function(allocate_too_much, [x], x.dtype), autograph=False),
    ],
    ids=["numpy", "wrapped by keras", "called from a graph"],
)
def test_running_out_of_memory_is_recognised(call):
    with pytest.raises((MemoryError, RuntimeError, tf.errors.OpError)) as caught:
        call(tf.ones(1))
    assert is_out_of_memory(caught.value)


def test_a_message_alone_is_not_taken_for_a_fault(monkeypatch):
    monkeypatch.setattr(collectives, "is_in_cluster", lambda: True)
    own = tf.errors.InvalidArgumentError(None, None, "Out of memory in my collective model")
    assert not is_out_of_memory(own) and collectives.fault_of_workers(own) is None
    for kind in (tf.errors.UnavailableError, tf.errors.InternalError):
        assert "Another worker" in str(collectives.fault_of_workers(kind(None, None, "")))
