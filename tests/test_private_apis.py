"""A private API of TensorFlow or Keras that has moved raises. It never slows or changes a run."""

import threading

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras.src.backend.tensorflow import optimizer as tf_optimizer
from keras.src.optimizers import base_optimizer
from tensorflow.compiler.xla import xla_data_pb2
from tensorflow.python.eager.polymorphic_function import atomic_function, attributes
from tensorflow.python.ops.parallel_for import pfor

from tfbayes.errors import PrivateAPIError, private_member
from tfbayes.ops.networks import keras_internals
from tfbayes.ops.vi.optimizer import PureOptimizer
from tfbayes.runtime.collectives import Collectives
from tfbayes.runtime.compiled import batch_last, fused_loop, graphs
from tfbayes.runtime.compiled.batching import MappedFunction, UserFunction
from tfbayes.runtime.compiled.program import ProgramCache

POINTS = np.linspace(1, 2, 80).reshape(4, 20)


def refused(name, library):
    return pytest.raises(PrivateAPIError, match=f"{name}.*{library} has moved.*Upgrade tfbayes")


def gather_and_divide(x):
    return tf.gather(x, [0, 0, 3]), x / x[0]


def scan(x):
    return tf.scan(tf.add, x)


def run(fn):
    return ProgramCache().program("test", MappedFunction(fn), None)(POINTS)


@pytest.mark.parametrize(
    "owner, name, fn",
    [
        (pfor, "_pfor_converter_registry", gather_and_divide),
        (xla_data_pb2, "FrontendAttributes", scan),
    ],
)
def test_a_program_does_not_fall_back(monkeypatch, owner, name, fn):
    monkeypatch.setattr(fused_loop, "is_cpu_only", lambda: True)
    monkeypatch.delattr(owner, name)
    with refused(name, "tensorflow"):
        run(fn)


def test_a_missing_converter_is_named(monkeypatch):
    monkeypatch.delitem(pfor._pfor_converter_registry, "GatherV2")
    with refused("GatherV2", "tensorflow"):
        run(gather_and_divide)


def test_a_converters_argument_that_has_changed_is_named():
    convert = batch_last._converter(batch_last._divide, None)
    changed = type("Changed", (), {"__module__": pfor.__name__})
    with refused("inputs", "tensorflow"):
        convert(changed())


@pytest.mark.parametrize(
    "module, step, owner, name",
    [
        (tf, "switch_case", tf.Operation, "_set_attr"),
        (graphs, "trace", atomic_function.AtomicFunction, "call_flat"),
    ],
)
def test_a_method_that_has_moved_is_named(monkeypatch, module, step, owner, name):
    def then_remove(*args):
        result = original(*args)
        monkeypatch.delattr(owner, name)  # Only now, since TensorFlow uses it until here.
        return result

    original = getattr(module, step)
    monkeypatch.setattr(fused_loop, "is_cpu_only", lambda: True)
    monkeypatch.setattr(module, step, then_remove)
    with refused(name, "tensorflow"):
        run(scan)


def test_a_users_function_does_not_fall_back_to_python():
    def needs_a_graph_member(x):
        return x if tf.executing_eagerly() else private_member(x, "_gone")

    with refused("_gone", "tensorflow"):
        UserFunction(needs_a_graph_member, POINTS[0], name="log_prob")


def test_only_the_tracing_thread_sees_the_faster_converters():
    def ops_of(vectorized_map):
        return graphs.op_types(graphs.trace(lambda x: vectorized_map(gather_and_divide, x), POINTS))

    def trace_on_another_thread(x):
        thread = threading.Thread(target=lambda: seen.append(ops_of(tf.vectorized_map)))
        thread.start()
        thread.join()
        return x

    seen = []
    graphs.trace(lambda x: batch_last.vectorized_map(trace_on_another_thread, x), POINTS)
    assert seen == [ops_of(tf.vectorized_map)] and "Reciprocal" not in seen[0]
    assert {"Reciprocal", "Transpose"} <= ops_of(batch_last.vectorized_map)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: tf.reshape(x, [5, 4]) * tf.ones([4, 1, 1], x.dtype) / x[:4],
        lambda x: np.ones((2, 20)) / x[0],
        lambda x: x / np.full((1, 1, 1), 3.0),
        lambda x: tf.gather(tf.reshape(x, [5, 4]), [[0, 4], [2, 2]]),
        lambda x: tf.gather(tf.reshape(x, [5, 4]), [0, 3], axis=1),
        lambda x: tf.math.unsorted_segment_sum(x, np.arange(20) % 3, 4),
    ],
)
def test_the_faster_converters_give_the_same_values(fn):
    found = tf.function(lambda x: batch_last.vectorized_map(fn, x), autograph=False)(POINTS)
    np.testing.assert_allclose(found, [fn(tf.constant(point)) for point in POINTS])


def test_collectives_are_not_traced_if_they_could_be_inlined(monkeypatch):
    collectives = Collectives(tf.distribute.get_strategy())
    assert collectives._traced(tf.identity, tf.zeros_like).function_def.attr["_noinline"].b
    monkeypatch.delattr(attributes, "NO_INLINE")
    with refused("NO_INLINE", "tensorflow"):
        collectives._traced(tf.identity, tf.zeros_like)


@pytest.mark.parametrize(
    "owner, name, without_attribute, attribute",
    [
        (keras.activations, "sigmoid", tf.identity, "_keras_logits"),
        (keras.activations, "softmax", tf.identity, "_keras_logits"),
        (keras.layers, "Masking", lambda name: tf.identity, "_keras_mask"),
    ],
)
def test_logits_and_masks_that_keras_no_longer_attaches_are_missed(
    monkeypatch, owner, name, without_attribute, attribute
):
    keras_internals._check_tensor_attributes.cache_clear()
    monkeypatch.setattr(owner, name, without_attribute)
    for read in (keras_internals.logits_of, keras_internals.mask_of):
        with refused(attribute, "keras"):
            read(tf.ones(1))


def test_declared_inputs_have_the_structure_that_the_user_gave():
    inputs = {"b": keras.Input((2,), name="b"), "a": keras.Input((2,), name="a")}
    functional = keras.Model(inputs, inputs["a"] + inputs["b"])
    declared = keras_internals.declared_inputs
    assert declared(functional) == inputs
    assert declared(keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])).shape == (None, 3)
    assert declared(keras.Sequential([keras.layers.Dense(1)])) is None
    assert declared(keras.layers.Dense(1)) is None


def test_a_users_subclass_is_not_blamed_for_what_keras_moved(monkeypatch):
    network = type("Mine", (keras.Model,), {})()
    monkeypatch.delattr(keras.Layer, "_flatten_layers")
    with refused("_flatten_layers", "keras"):
        keras_internals.all_layers(network)


@pytest.mark.parametrize(
    "module, name", [(base_optimizer, "BaseOptimizer"), (tf_optimizer, "TFOptimizer")]
)
def test_an_optimizer_class_that_has_moved_is_named(monkeypatch, module, name):
    optimizer = keras.optimizers.SGD()
    monkeypatch.delattr(module, name)
    with refused(name, "keras"):
        PureOptimizer(optimizer, 2, tf.float32)
