"""The problems that earlier releases built from the same arguments, and what those got wrong.

An old file is recognised by such a "reading". If its result was right it predicts as it did, under
that reading. If it was wrong it is refused, with the reason.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import tensorflow as tf
import tensorflow_probability as tfp

from tfbayes.annotations import Bijector, Nest, Values
from tfbayes.data.alignment import pandas_parts
from tfbayes.data.frames import is_container
from tfbayes.data.rows.first_pass import survey
from tfbayes.data.rows.nests import take
from tfbayes.data.rows.rows import Given, Rows
from tfbayes.data.table import without_unused_levels
from tfbayes.errors import ModelError
from tfbayes.formulas.linear import LinearModel
from tfbayes.formulas.model import FormulaModel
from tfbayes.legacy import regressions
from tfbayes.models.joints.structure import JointRows
from tfbayes.models.parameters.layout import with_bijectors
from tfbayes.models.parameters.supports import Angle, Covariance
from tfbayes.models.problem import Problem
from tfbayes.models.target import density_problem
from tfbayes.models.written_model import WrittenModel, read_for
from tfbayes.networks.network import BayesianNetwork
from tfbayes.networks.problem import bind, read_network
from tfbayes.networks.reading.inputs import input_dtype
from tfbayes.networks.weights import MOST_FOR_ALL
from tfbayes.ops.networks.keras_call import mixed_layers
from tfbayes.runtime.compiled.program import ProgramCache

tfb = tfp.bijectors


class Fault(NamedTuple):
    """A way in which an earlier release read a model differently.

    Attributes:
        text: What that release did, as the end of a sentence.
        spoils: Whether a result with these draws was wrong. Given None, whether any result is.
    """

    text: str
    spoils: Callable[[Values | None], bool] = lambda draws: False


class Reading(NamedTuple):
    problem: Problem
    faults: list[Fault]

    def refuse_if_spoiled(self, draws: Values | None, what: str) -> None:
        if texts := [each.text for each in self.faults if each.spoils(draws)]:
            raise ModelError(
                f"{what} was made by an earlier release of tfbayes, which {' and '.join(texts)}. "
                "Its result is wrong for this model, so run the method again."
            )


def earlier_readings(problem: Problem) -> Iterator[Reading]:
    """The problem as formats 2 and 3 built it, and then any other versions that format 1 had."""
    if isinstance(problem.structure, FormulaModel):
        yield Reading(regressions.formula_problem(problem), [])
    elif isinstance(problem.structure, LinearModel):
        yield Reading(regressions.linear_problem(problem), [])
    elif isinstance(problem.structure, BayesianNetwork):
        yield Reading(problem, [])
        with suppress(ModelError):  # The old defaults refused this network, so made no file of it.
            yield from _network_readings(problem)
    else:
        yield Reading(problem, [])
        if faults := _faults(problem):
            yield Reading(_first_written(problem), faults)


def default_temperature(problem: Problem) -> float:
    """What a `temperature` of None meant in format 3: a large classifier was tempered."""
    network = problem.structure
    if not (isinstance(network, BayesianNetwork) and network.weights.is_expensive):
        return 1.0
    return 0.1 if network.head.is_classifier and not network.is_linear else 1.0


def _network_readings(problem: Problem[BayesianNetwork]) -> Iterator[Reading]:
    network = problem.structure
    if changes := _old_defaults(network):
        choices = network.choices._replace(**dict(changes.values()))
        old = read_network(network.weights.network, network.example, choices)
        problem = bind(old, network.given, network.held_out, network.encoder.values)
        yield Reading(problem, [*changes])
    yield Reading(_with_float_inputs(problem), [*changes])
    if faults := _faults(problem):
        yield Reading(_first_network(problem), [*changes, *faults])


def _old_defaults(network: BayesianNetwork) -> dict[Fault, tuple[str, Any]]:
    """How formats 1 to 3 read a network otherwise, each with the choice that does so today."""
    choices, head, weights = network.choices, network.head, network.weights
    found: dict[Fault, tuple[str, Any]] = {}
    if choices.likelihood == "auto" and not head.is_gaussian:
        # Gaussian noise about a probability is a fair model of proportions.
        is_fair = network.encoder.has_soft_labels and all(k.is_probability for k in head.outputs)
        fault = Fault("took the noise to be Gaussian whatever the loss", lambda draws: not is_fair)
        found[fault] = "likelihood", "gaussian"
    if head.auxiliary_shape != head.last_axis and (found or network.learned_auxiliaries):
        found[Fault("gave all steps of an output one noise scale")] = "shares_noise", True
    size = sum(math.prod(each.shape) for each in weights.network.trainable_weights)
    if choices.weights == "auto" and weights.tables and size > MOST_FOR_ALL:
        found[Fault("left the embeddings certain")] = "weights", "last_layer"
    return found


def hint(problem: Problem) -> str:
    """A sentence for the refusal of a file that matches no reading of `problem`."""
    texts = " and ".join(each.text for each in _faults(problem))
    return texts and f" If an earlier release of tfbayes made it, run the method again: it {texts}."


def _faults(problem: Problem) -> list[Fault]:
    structure, rows = problem.structure, problem.observations
    if isinstance(structure, FormulaModel | LinearModel):
        return []
    x, y = None, None
    if not isinstance(structure, JointRows):
        x, y = structure.example.sample[:2] if rows else (structure.example, None)
    slid = "left out the classes of y that have no rows, so the later ones slid down"
    applies = {Fault("numbered only the categories that have rows"): _has_unused_levels(x)}
    applies[Fault(slid, lambda draws: True)] = _has_unused_levels(y)
    for name, bijector in problem.layout.bijectors.items():
        if isinstance(bijector, Angle):
            applies[Fault(f"cut the circle of '{name}' at the ends of its range")] = True
        if isinstance(bijector, Covariance):
            applies[_wishart_fault(name, bijector.parameters["as_factor"])] = True
    if isinstance(structure, BayesianNetwork):
        weights, joining = structure.weights, structure.head.joining
        last = "took only one output's last layer for the last"
        is_spoiled = weights.choice == "last_layer"
        applies[Fault(last, lambda draws: is_spoiled)] = len(weights.last_layers) > 1
        # The first two can be undone. The others changed the density, and only explain a refusal.
        was_shuffled = structure.given.order is not None
        is_reordered = [*joining.order] != sorted(joining.order)
        has_joint_logits = len(joining.order) > 1 and any(joining.logits)
        texts = {
            "kept a shuffled dataset in the order in which it came": was_shuffled,
            "held every dataset in memory": problem.is_streamed,
            "paired the columns of y with the outputs by position": is_reordered,
            "applied the activations of several outputs twice": has_joint_logits,
            "took probabilities for logits": any(isinstance(k, str) for k in joining.logits),
            "counted masked steps": structure.head.is_masked,
            "rounded the weights under a mixed policy": bool(mixed_layers(weights.network)),
        }
        applies |= {Fault(text): is_so for text, is_so in texts.items()}
    return [fault for fault, is_so in applies.items() if is_so]


def _wishart_fault(name: str, as_factor: bool) -> Fault:
    def spoils(draws: Values | None) -> bool:
        if draws is None or as_factor:
            return as_factor
        diagonals = np.linalg.diagonal(np.linalg.cholesky(draws[name].astype(np.float64)))
        return bool(np.mean(diagonals < 1.05 * math.log(2), axis=(0, 1)).max() > 1e-3)

    return Fault(f"could not reach small values of the Wishart matrix '{name}'", spoils)


def _has_unused_levels(value: Any) -> bool:
    columns = (column for _, k in pandas_parts(value, "") for _, column in pd.DataFrame(k).items())
    return any(k.dtype == "category" and k.nunique() < len(k.cat.categories) for k in columns)


def _used_levels(value: Any) -> Any:
    if isinstance(value, Rows):
        return replace(value, sample=Given(*map(_used_levels, value.sample)))
    if isinstance(value, Mapping):
        return {key: _used_levels(part) for key, part in value.items()}
    return tuple(map(_used_levels, value)) if is_container(value) else without_unused_levels(value)


def _first_written(problem: Problem) -> Problem:
    """A `Target` or `Model` of the first release: no codes for unused levels, TFP's bijectors."""

    def wishart(as_factor: bool) -> Bijector:
        factor = [tfb.TransformDiagonal(tfb.Softplus()), tfb.FillScaleTriL()]
        return tfb.Chain(factor if as_factor else [tfb.CholeskyOuterProduct(), tfb.Chain(factor)])

    own, layout = problem.structure, problem.structure.parameters.layout
    if isinstance(own, WrittenModel):
        model = read_for(own.name, own.function, own.parameters, _used_levels(own.example))[0]
        problem = model.on(problem.observed.given)
    elif not problem.observations and own.reader:
        problem = density_problem(own, _used_levels(own.example)).structure.on(own.data).checked()
    matrices = {k: v for k, v in layout.bijectors.items() if isinstance(v, Covariance)}
    old = {name: wishart(each.parameters["as_factor"]) for name, each in matrices.items()}
    layout = with_bijectors(layout, old) if old else layout
    problem = problem.with_parameters(layout=layout, start=own.parameters.start)
    return replace(problem, cache=ProgramCache())


def _first_network(problem: Problem[BayesianNetwork]) -> Problem:
    """A network as the first release read it: all rows held, unsorted, with one last layer."""

    def as_they_came(rows: Rows) -> Rows:
        if rows.source:
            return Rows(Given(*survey(rows.source.stream, math.inf, None).rows))
        if rows.order is None:
            return rows
        return Rows(Given(*take(rows.sample[:2], np.argsort(rows.order))))

    network = problem.structure
    old = read_network(network.weights.network, _used_levels(network.example), network.choices)
    weights = old.weights
    weights.last = [k for k in weights.last if weights.layers[k] == weights.last_layers[-1]]
    return _with_float_inputs(bind(old, as_they_came(network.given), None, network.encoder.values))


def _with_float_inputs(problem: Problem[BayesianNetwork]) -> Problem:
    """The problem with its old fingerprint: all rows, as floats except for category codes."""
    reader, x = problem.structure.encoder.x_reader, problem.data["x"]
    own = tf.nest.flatten(reader.reader.spec) if tf.nest.is_nested(x) else [reader.reader]

    def as_held(part: tf.Tensor, each: Nest) -> tf.Tensor:
        is_kept = reader.keeps_integers or part.dtype == tf.string or each.table
        return part if is_kept else tf.cast(part, input_dtype(reader.network))

    parts = list(map(as_held, tf.nest.flatten(x), itertools.cycle(own)))
    return replace(problem, fingerprint=problem.data | {"x": tf.nest.pack_sequence_as(x, parts)})
