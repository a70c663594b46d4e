"""Building a network's `Problem`: reading the network, and then binding it to rows."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from tfbayes.annotations import Nest, Stored, Values
from tfbayes.data import picking
from tfbayes.data.appending import appended
from tfbayes.data.encoder import require_rows_stand_alone
from tfbayes.data.reader import first_that_runs
from tfbayes.data.rows import limits, nests
from tfbayes.data.rows.nests import Batch, batch_of, length, row_weights, some_rows, unweighted
from tfbayes.data.rows.rows import Given, Rows
from tfbayes.diagnostics import remedies
from tfbayes.errors import ModelError, warn_at_caller
from tfbayes.likelihoods.families import FAMILIES, custom
from tfbayes.models.parameters.layout import Layout
from tfbayes.models.parameters.schema import Schema
from tfbayes.models.problem import Parameters, Problem, model_problem
from tfbayes.networks import auxiliary, constraints
from tfbayes.networks import prior as network_prior
from tfbayes.networks.heads import NOISE, Head, family_of
from tfbayes.networks.linearised import as_prior
from tfbayes.networks.network import PROBE_ROWS, BayesianNetwork, NetworkChoices
from tfbayes.networks.predictor import NetworkPredictor
from tfbayes.networks.reading.encoder import NetworkEncoder
from tfbayes.networks.reading.inputs import InputReader, input_readers
from tfbayes.networks.reading.losses import likelihood_of
from tfbayes.networks.reading.targets import NetworkTargets, Pairing
from tfbayes.networks.weights import PASS_COST, Weights, weight_values
from tfbayes.ops.networks import keras_call
from tfbayes.options import choice, positive_number
from tfbayes.runtime.compiled.program import ProgramCache
from tfbayes.runtime.replicas import Replicas

# Validation rows: the fewest for a conformal 95% interval, and enough to measure coverage to 1%.
_LEAST_ROWS, _MOST_ROWS = 19, 20_000


def read_network(keras_model: Any, given: Rows, choices: NetworkChoices) -> BayesianNetwork:
    """Find a network's uncertain weights, likelihood and input form. `bind` adds the rows."""
    x, y, *_ = given.sample
    prior_scale = positive_number("prior_scale", choices.prior_scale)
    if prior_scale is not None and choices.prior is not None:
        raise ModelError("prior takes the place of prior_scale. Leave one of them out.")
    if not (callable(likelihood := choices.likelihood) or isinstance(likelihood, custom.Family)):
        choice(
            "likelihood",
            likelihood,
            ["auto", *(k for k, v in FAMILIES.items() if v.needs in (None, "cutpoints"))],
        )
    # Reading a large array twice would take as long as all the rest, so probe a clean one's rows.
    is_floats = isinstance(x, np.ndarray) and x.ndim > 1 and x.size > 0 and x.dtype.kind == "f"
    probed = some_rows(x, PROBE_ROWS) if is_floats and np.isfinite(x.sum()) else x

    def inspect(reader: InputReader) -> tuple[InputReader, Weights]:
        few = some_rows(reader.read(probed), PROBE_ROWS)
        return reader, Weights(keras_model, few, choices.weights)

    origin = as_prior.Origin.of(choices.prior)
    x_reader, weights = first_that_runs(inspect, map(origin.for_x, input_readers(keras_model, x)))
    if likelihood == "auto":
        likelihood = likelihood_of([each.loss for each in weights.anatomy.outputs])
    pairing = Pairing.of(y, weights.anatomy, family := family_of(likelihood))
    pairing = origin.for_pairing(pairing, y)
    head = replace(Head.of(likelihood, pairing, weights.dtype), shares_noise=choices.shares_noise)
    y_reader = origin.for_y(NetworkTargets.of(y, pairing, family, weights.dtype))
    head = replace(
        head, num_levels=y_reader.num_levels(y), is_censored=given.sample.censored is not None
    )
    noise_scale = auxiliary.given_noise(choices.noise_scale, head)
    own = {k: v for k, v in head.parameters.items() if k != NOISE or noise_scale is None}
    schema = Schema(weights.shapes | {k: head.shape_of(k) for k in own}, False)
    layout = Layout(schema, {k: auxiliary.bijector(head, k) for k in own}, weights.dtype)
    cache = ProgramCache()
    # On a CPU, XLA's convolutions are several times slower than oneDNN's.
    cache.prefers_plain = weights.has_convolutions and weights.is_expensive and Replicas().on_cpu
    # Nor does XLA compile the ops of text.
    cache.prefers_plain |= any(k.dtype == tf.string for k in tf.nest.flatten(x_reader.read(probed)))
    encoder = NetworkEncoder(weights, head, x_reader, y_reader, cache, [])
    prior = None
    if choices.prior is not None:  # The result is not kept, since it may hold a chain of others.
        prior = as_prior.read_prior(choices.prior, weights, layout)
        choices = choices._replace(prior=None)
    parts = choices, weights, head, layout, prior_scale, noise_scale, encoder, cache
    return BayesianNetwork(*parts, given, given, given, prior=prior, origin=origin)


def network_problem(
    keras_model: Any, given: Rows, validation: Rows | None, choices: NetworkChoices, values: Nest
) -> Problem[BayesianNetwork]:
    problem = bind(read_network(keras_model, given, choices), given, validation, values)
    network, start = problem.structure, problem.layout.free.from_columns(problem.start)
    few = some_rows(problem.data["x"], PROBE_ROWS)
    outputs = partial(network.outputs, start, constants=network.constants)
    require_rows_stand_alone(outputs, few, "the network")
    network.head.refuse_if_random(problem.data["y"][:PROBE_ROWS])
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
    rows = replace(rows, encode=encoder.encode)
    network = replace(network, encoder=encoder, given=given, rows=rows, validation=None)
    network = replace(network, held_out=validation)
    network, start = _with_constants(network, values)
    if validation:
        network = replace(network, validation=_read_validation(network, validation))

    data, layout = network.data, network.layout
    own = batch_of(data)
    source = rows.source
    hashed = tf.constant(source.fingerprint) if source else (own.pop("x"), own.pop("y"), own)
    facts = ", ".join(f"{name}={value!r}" for name, value in network.facts.items())
    flat = layout.free.to_columns(start).astype(layout.dtype.as_numpy_dtype)
    problem: Problem[BayesianNetwork] = model_problem(
        Parameters(layout, flat, network.log_prior, network.sample_prior),
        NetworkPredictor.of(network),
        kind="network",
        structure=network,
        description=f"NetworkModel({keras_model.name}: {facts}; {layout.dtype.name})",
        probe_data=_affordable_part(data, max(PASS_COST // network.weights.row_cost, 1)),
        # The other constants are computed, and a GPU rounds them differently in each process.
        fingerprint=(hashed, network.constants["fixed"], network.validation or ()),
        seeks_modes=False,  # It has countless ones, and is judged by its predictions.
        remedies=remedies.NETWORK,
        refusal=constraints.refusal(network.weights, start),
        doubts=network.origin.doubts,
    )
    return replace(problem, restore=partial(_as_updated, problem))


def with_rows_added(
    problem: Problem[BayesianNetwork], given: Rows, rows: Rows
) -> Problem[BayesianNetwork]:
    """The problem with more rows, given and encoded, and with its priors and its probe as before.

    It is left as it is if the rows are too many to hold, or do not join the earlier ones.
    """
    network, parts = problem.structure, [problem.structure.rows.sample, rows.sample]
    size = sum(nests.row_bytes(each) * length(each) for each in parts)
    if network.rows.source or rows.source or size > limits.RESIDENT_BYTES:
        return problem
    old, new = network.given.sample, given.sample
    weights = None
    if any("row_weights" in each for each in parts):
        weights = np.concatenate([*map(row_weights, parts)])
        parts = [k | {"row_weights": tf.constant(row_weights(k), k["y"].dtype)} for k in parts]
    try:
        sample = tf.nest.map_structure(lambda *each: tf.concat(each, 0), *parts)
        both = Given(
            appended(old.x, new.x, rows.count), appended(old.y, new.y, rows.count), weights
        )
    except (ValueError, TypeError, LookupError):
        return problem
    network = replace(network, given=Rows(both), rows=Rows(sample, encode=network.rows.encode))
    return replace(
        problem,
        structure=network,
        observations=network.observations,
        predictor=NetworkPredictor.of(network),
        data=network.data,
        learned=problem.learned or {"first_rows": problem.num_rows},
    )


def _as_updated(problem: Problem[BayesianNetwork], learned: Stored) -> Problem[BayesianNetwork]:
    """The problem as updates made it from its first rows, which set its priors and its probe."""
    network, first = problem.structure, learned["first_rows"]
    if network.rows.source or network.rows.count <= first:
        return problem
    old, new = (
        Rows(Given(*(picking.at_rows(part, places) for part in network.given.sample)))
        for places in np.split(np.arange(network.rows.count), [first])
    )
    start = bind(network, old, network.held_out, network.encoder.values)
    return with_rows_added(start, new, new.encoded(start.structure.encoder.encode))


def _with_constants(network: BayesianNetwork, values: Nest) -> tuple[BayesianNetwork, Values]:
    """Add the fixed weights and the priors' constants. Also returns the unconstrained start."""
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
    elif head.family and head.family.link == "identity" and weights.last:
        at_few = partial(network.outputs, x=few, constants=constants)
        scales |= network_prior.output_scales(at_few, start, weights.last, y)
    names = network.learned_auxiliaries
    numbers = {auxiliary.constant_of(k): auxiliary.typical_value(head, k, y) for k in names}
    numbers |= {} if network.noise_scale is None else {NOISE: network.noise_scale}
    as_tensor = partial(tf.constant, dtype=network.dtype)
    constants |= tf.nest.map_structure(as_tensor, numbers | {"scales": scales})
    if network.prior is not None:
        network.origin.require_same_fixed(constants["fixed"])
        constants["prior"] = as_prior.constants_of(network.prior, network.dtype)
    network = replace(network, constants=constants)
    if names:
        outputs = network.all_outputs(start, rows["x"])
        observed = np.asarray(head.observed(rows), float)
        start |= auxiliary.estimate(head, names, outputs, observed, numbers)[0]
    return replace(network, head=replace(head, typical=network.auxiliaries(start))), start


def _affordable_part(data: Nest, count: int) -> Nest:
    """Up to `count` rows, weighted up to the full data, which may not fit in memory at once."""
    if count >= (total := length(batch_of(data))):
        return data
    rows = some_rows(batch_of(data), count)
    weight = data.get("weight", 1) * tf.constant(total / length(rows), rows["y"].dtype)
    return {**data, **rows, "weight": weight}


def _read_validation(network: BayesianNetwork, given: Rows) -> Batch:
    """Encode and check the validation `x` and `y`, and resample them to equal weights."""
    family = network.head.family
    if network.head.is_censored:
        raise ModelError(
            "validation cannot say which of its rows are censored. Leave it out, and check "
            "predict(x).score(y, censored=...) yourself."
        )
    if not (family and (family.is_normal or network.head.is_classifier)):
        raise ModelError(
            "validation tunes a temperature or a Gaussian noise, and this likelihood has neither "
            "that tfbayes knows. Leave it out, and check predict(x).score(y) yourself."
        )
    try:
        rows = given.encoded(network.encoder.encode).weighted_sample()
    except ModelError as error:
        raise ModelError(f"In validation: {error}") from error
    if length(rows) < _LEAST_ROWS or not row_weights(rows).any():
        raise ModelError(
            f"validation has {np.count_nonzero(row_weights(rows))} rows, which are too few to tune "
            f"on. Pass at least {_LEAST_ROWS}, and better several hundred."
        )
    training, own = network.data["x"], nests.hashes(some_rows(rows["x"], 2000))
    # Where x takes few values, other rows are bound to repeat it.
    if len(np.unique(own)) > 0.95 * len(own) and np.isin(own, nests.hashes(training)).mean() > 0.5:
        warn_at_caller(
            "Most validation rows are also training rows, so what is tuned on them will be too "
            "sure. Set aside rows that the network was not trained on.",
            UserWarning,
        )
    if length(rows := unweighted(rows)) > _MOST_ROWS:
        rows = nests.take(rows, np.random.default_rng(0).permutation(length(rows))[:_MOST_ROWS])
    return {"x": rows["x"], "y": rows["y"]}
