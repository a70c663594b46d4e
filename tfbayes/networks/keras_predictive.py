"""Predictions of a Keras model that draws its own weights, as those of `tfbayes.layers` do."""

from typing import Any

import numpy as np
import tensorflow as tf

from tfbayes import options
from tfbayes.annotations import Distribution, Nest, Values
from tfbayes.data.encoder import TargetReader
from tfbayes.data.frames import as_pandas
from tfbayes.data.reader import first_that_runs
from tfbayes.data.rows.streams import is_dataset, stream_of
from tfbayes.errors import FunctionError, ModelError
from tfbayes.likelihoods.likelihood import Likelihood
from tfbayes.networks.reading import inputs as network_inputs
from tfbayes.networks.reading.inputs import InputReader, batch_rank, input_dtype, input_readers
from tfbayes.networks.reading.targets import class_numbers
from tfbayes.networks.weights import require_keras
from tfbayes.ops.keras_backend import keras_for
from tfbayes.ops.networks import keras_call
from tfbayes.ops.networks.keras_internals import all_layers
from tfbayes.prediction.forecast import DrawsForecast
from tfbayes.prediction.joined import over_stream
from tfbayes.prediction.predictive import Predictive
from tfbayes.runtime import seeds
from tfbayes.runtime.compiled.program import ProgramCache
from tfbayes.runtime.replicas import Replicas

_ROWS_A_PASS = 1024


def keras_predictive(model: Any, x: Any, *, num_draws: int = 500, seed: Any = None) -> Predictive:
    """The `Predictive` of a model made of `tfbayes.layers`, as it is now. The model is not changed.

    Args:
        model: A Keras model, compiled with one of the likelihood losses of `tfbayes.layers`.
        x: The rows to predict at, in any form that `neural_network` takes.
        num_draws: How many networks to average over.
        seed: An int, a stateless pair, or None.
    """
    count = options.count("num_draws", num_draws, 2)
    require_keras(model, "keras_predictive")
    if not hasattr(getattr(model, "loss", None), "distribution"):
        raise ModelError(
            "keras_predictive takes the likelihood from the model's loss. Compile the model with "
            "GaussianNLL, HeteroscedasticNLL, BernoulliNLL or CategoricalNLL from tfbayes.layers."
        )
    states = [variable for variable in model.variables if variable.name == "seed_generator_state"]
    draws = {"seeds": seeds.generator(seed).integers(2**31, size=(count, len(states), 2))}

    def at(rows: Any) -> DrawsForecast:
        def forecast(reader: InputReader) -> DrawsForecast:
            inputs = reader.read(rows)
            return DrawsForecast(_likelihood(model, states, inputs), draws, None, inputs)

        return first_that_runs(forecast, input_readers(model, rows))

    if not is_dataset(x):
        return Predictive(at(as_pandas(x)), x)
    stream = stream_of(x, batch_rank(model), None, len(getattr(model, "inputs", None) or [x]))
    return Predictive(over_stream(stream, at, Replicas()), x)


def _likelihood(network: Any, states: list[Any], inputs: Nest) -> Likelihood:
    """The model's likelihood, whose parameters are the `states` of its seed generators."""
    loss, dtype = network.loss, input_dtype(network)
    keras = keras_for("keras_predictive")
    weights = [tf.constant(variable.numpy()) for variable in network.weights]

    def distribution(values: Values, x: Nest, weights: Nest) -> Distribution:
        drawn = [tf.cast(values["seeds"][at], state.dtype) for at, state in enumerate(states)]
        variables = [*network.weights, *states]
        with keras.StatelessScope(list(zip(variables, [*weights, *drawn], strict=True))):
            outputs = keras_call.plain_call(network, x)
        return loss.distribution(outputs)

    row = tf.nest.map_structure(lambda part: part[:1], inputs)
    try:
        example = distribution({"seeds": np.zeros((len(states), 2), np.int64)}, row, weights)
    except (ValueError, TypeError, tf.errors.OpError) as error:
        raise FunctionError(
            f"The model failed on x: {error}\nTrain it first, and pass x as to model.predict."
        ) from error
    if any(isinstance(layer, keras.layers.Embedding) for layer in all_layers(network)):
        with keras.StatelessScope():  # The layers would otherwise advance their seeds.
            network_inputs.check_indices(network, inputs, _ROWS_A_PASS)
    shape = (*example.batch_shape[1:], *example.event_shape)
    classes = None if tuple(example.event_shape) else example.logits.shape[-1]

    def read_y(y: Any) -> tf.Tensor:
        return class_numbers(TargetReader(dtype).read(y), classes and (classes,))

    return Likelihood(
        distribution,
        () if shape == (1,) else shape,
        weights,
        read_y,
        ProgramCache(),
        is_of_network=True,
    )
