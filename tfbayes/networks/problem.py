"""Building a network's `Problem`: reading the network, and then binding it to rows."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp

from tfbayes.annotations import Nest, Values
from tfbayes.data.encoder import require_rows_stand_alone
from tfbayes.data.reader import first_that_runs
from tfbayes.data.rows.nests import batch_of, length, some_rows, unweighted
from tfbayes.data.rows.rows import Rows
from tfbayes.diagnostics import remedies
from tfbayes.errors import warn_at_caller
from tfbayes.models.parameters.layout import Layout
from tfbayes.models.parameters.schema import Schema
from tfbayes.models.problem import Parameters, Problem, model_problem
from tfbayes.networks import auxiliary
from tfbayes.networks import prior as network_prior
from tfbayes.networks.encoder import NetworkEncoder
from tfbayes.networks.heads import NOISE, Head, family_of
from tfbayes.networks.inputs import InputReader, input_readers
from tfbayes.networks.network import PROBE_ROWS, BayesianNetwork
from tfbayes.networks.predictor import NetworkPredictor
from tfbayes.networks.targets import NetworkTargets, Pairing
from tfbayes.networks.validation.rows import read_validation
from tfbayes.networks.weights import PASS_COST, Weights, weight_values
from tfbayes.ops.networks import keras_call
from tfbayes.options import positive_number
from tfbayes.runtime.compiled.program import ProgramCache
from tfbayes.runtime.replicas import Replicas

_BIJECTORS = {"log": tfp.bijectors.Exp, "logit": tfp.bijectors.Sigmoid}


class NetworkChoices(NamedTuple):
    """The options of `neural_network`."""

    likelihood: Any
    weights: Any
    prior_scale: Any
    noise_scale: Any


def read_network(keras_model: Any, given: Rows, choices: NetworkChoices) -> BayesianNetwork:
    """Find its uncertain weights, its likelihood and how it takes `x`. It is not yet bound."""
    x, y, *_ = given.sample
    prior_scale, family = (
        positive_number("prior_scale", choices.prior_scale),
        family_of(choices.likelihood),
    )

    def inspect(reader: InputReader) -> tuple[InputReader, Weights]:
        # Reading a large array twice would take as long as all the rest.
        few = some_rows(reader.read(some_rows(x, PROBE_ROWS) if _is_plain(x) else x), PROBE_ROWS)
        return reader, Weights(keras_model, few, choices.weights)

    x_reader, weights = first_that_runs(inspect, input_readers(keras_model, x))
    pairing = Pairing.of(y, weights.anatomy, family)
    head = Head.of(choices.likelihood, pairing, weights.dtype)
    noise_scale = auxiliary.given_noise(choices.noise_scale, head)
    own = {k: v for k, v in head.parameters.items() if k != NOISE or noise_scale is None}
    schema = Schema(weights.shapes | dict.fromkeys(own, head.auxiliary_shape), False)
    layout = Layout(schema, {k: _BIJECTORS[v.link]() for k, v in own.items()}, weights.dtype)
    cache = ProgramCache()
    # On a CPU, XLA's convolutions are several times slower than oneDNN's.
    cache.prefers_plain = weights.has_convolutions and weights.is_expensive and Replicas().on_cpu
    y_reader = NetworkTargets.of(y, pairing, family, weights.dtype)
    encoder = NetworkEncoder(weights, head, x_reader, y_reader, cache, [])
    scales = prior_scale, noise_scale
    return BayesianNetwork(weights, head, layout, *scales, encoder, cache, given, given, given)


def network_problem(
    keras_model: Any, given: Rows, validation: Rows | None, choices: NetworkChoices, values: Nest
) -> Problem[BayesianNetwork]:
    problem = bind(read_network(keras_model, given, choices), given, validation, values)
    network, start = problem.structure, problem.layout.free.from_columns(problem.start)
    few = some_rows(problem.data["x"], PROBE_ROWS)
    require_rows_stand_alone(
        lambda x: network.outputs(start, x, network.constants), few, "the network"
    )
    if mixed := keras_call.mixed_layers(keras_model):
        warn_at_caller(
            f"The network has the {mixed[0].dtype_policy.name} policy, whose rounding would hide "
            "the weights' uncertainty, so tfbayes computes it in float32. Its outputs will differ "
            "a little from the network's own.",
            UserWarning,
        )
    return problem


def bind(
    network: BayesianNetwork, given: Rows, validation: Rows | None, values: list[np.ndarray]
) -> Problem[BayesianNetwork]:
    """The network's problem on these rows, with its weights at `values`."""
    keras_model = network.weights.network
    if len(values) != len(keras_model.weights):  # It was not built when they were taken.
        values = weight_values(keras_model)
    encoder = replace(network.encoder, values=values, has_soft_labels=False)
    rows = given.encoded(encoder.encode)
    encoder = replace(encoder, has_soft_labels="soft_labels" in rows.sample)
    network = replace(
        network, encoder=encoder, given=given, rows=replace(rows, encode=encoder.encode)
    )
    network, start = _with_constants(network, values)
    network = replace(
        network, validation=read_validation(network, validation) if validation else None
    )

    data, layout = network.data, network.layout
    own = batch_of(data)
    hashed = (
        tf.constant(rows.source.fingerprint) if rows.source else (own.pop("x"), own.pop("y"), own)
    )
    facts = ", ".join(f"{name}={value!r}" for name, value in network.facts.items())
    flat = layout.free.to_columns(start).astype(layout.dtype.as_numpy_dtype)
    return model_problem(
        Parameters(layout, flat, network.log_prior, network.sample_prior),
        NetworkPredictor(network.observations, network),
        kind="network",
        structure=network,
        description=f"NetworkModel({keras_model.name}: {facts}; {layout.dtype.name})",
        probe_data=_affordable_part(data, max(PASS_COST // network.weights.row_cost, 1)),
        # The other constants are computed, and a GPU rounds them otherwise in each process.
        fingerprint=(hashed, network.constants["fixed"], network.validation or ()),
        remedies=remedies.NETWORK,
    )


def _with_constants(network: BayesianNetwork, values: Nest) -> tuple[BayesianNetwork, Values]:
    """Add the fixed weights and the priors' numbers. Also returns the unconstrained start."""
    weights, head, rows = network.weights, network.head, unweighted(network.rows.weighted_sample())
    y, few = rows["y"].numpy().astype(float), some_rows(rows["x"], PROBE_ROWS)
    head.refuse_classifier(y)
    start = {name: values[place] for name, place in weights.places.items()}
    unused = [np.zeros(0, np.float32)] * len(start)
    fixed = keras_call.substitute(values, list(weights.places.values()), unused)
    constants: Nest = {"fixed": tuple(map(tf.constant, fixed))}

    scales = network_prior.reference_scales(weights, start)
    if network.prior_scale is not None:
        scales = dict.fromkeys(scales, network.prior_scale)
    elif head.is_in_units_of_y and weights.last:
        scales |= network_prior.output_scales(
            lambda own: network.outputs(own, few, constants), start, weights.last, y
        )
    names = network.learned_auxiliaries
    numbers = {
        auxiliary.constant_of(name): auxiliary.typical_value(head, name, y) for name in names
    }
    numbers |= {} if network.noise_scale is None else {NOISE: network.noise_scale}
    as_tensors = tf.nest.map_structure(
        lambda k: tf.constant(k, network.dtype), numbers | {"scales": scales}
    )
    network = replace(network, constants=constants | as_tensors)
    if names:
        start |= auxiliary.estimate(head, names, network.all_outputs(start, rows["x"]), y, numbers)[
            0
        ]
    return replace(network, head=replace(head, typical=network.auxiliaries(start))), start


def _affordable_part(data: Nest, count: int) -> Nest:
    """Up to `count` rows that stand for all, since all at once may not fit in memory."""
    if count >= (total := length(batch_of(data))):
        return data
    rows = some_rows(batch_of(data), count)
    weight = data.get("weight", 1) * tf.constant(total / length(rows), rows["y"].dtype)
    return {**data, **rows, "weight": weight}


def _is_plain(x: Any) -> bool:
    is_matrix = isinstance(x, np.ndarray) and x.ndim > 1 and x.size > 0 and x.dtype.kind == "f"
    return is_matrix and bool(np.isfinite(x.sum()))
