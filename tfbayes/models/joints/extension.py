"""Building a joint again on the training rows and some more, and checking that it only grew.

New rows are put after the training rows, and the joint is built on them all. If that leaves the
distribution of the training rows as it was, the posterior still holds, and the new rows' nodes
follow from it by conditioning. That covers Gaussian processes, effects by row and carry-over alike.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
import tensorflow as tf

from tfbayes.annotations import Distribution, Nest, Values
from tfbayes.data import picking
from tfbayes.data.alignment import is_unlabelled, row_index
from tfbayes.errors import ModelError, PrivateAPIError
from tfbayes.models.joints import inputs
from tfbayes.models.joints.correlated import Correlated
from tfbayes.models.joints.graph import Graph, Node, shape_of
from tfbayes.models.joints.inputs import Labelled
from tfbayes.models.joints.rowwise import Separate, is_near, is_same
from tfbayes.models.joints.structure import JointRows, log_prob_of
from tfbayes.models.parameters.distributions import kind_of
from tfbayes.runtime.compiled import rehearsal
from tfbayes.runtime.compiled.program import ProgramCache


@dataclass(frozen=True, eq=False)
class Extension:
    """The joint on the training rows and any later ones, with its nodes at one point.

    Attributes:
        places: Those of the rows that were asked for.
        grown: For each latent node that has gained entries, how many it had.
    """

    graph: Graph
    probe: dict[str, Node]
    places: np.ndarray
    grown: dict[str, int] = field(default_factory=dict)
    cache: ProgramCache = field(default_factory=ProgramCache)


def at_training_rows(model: JointRows, places: np.ndarray) -> Extension:
    cache = model.cache.get(("own rows", places.tobytes()), ProgramCache)
    return Extension(model.graph, model.probe, places, cache=cache)


def at_rows(model: JointRows, x: Any, is_compared: bool) -> Extension:
    """With `is_compared`, these rows will be set against a changed copy, as in a contrast."""
    rows, count, ordered = model.inputs(x), model.count, is_ordered(model)
    own = Labelled(inputs.cells(model.rows), row_index(model.given.sample.x, count))
    new = Labelled(found := inputs.cells(rows), row_index(x, len(found)))
    is_separate = isinstance(model.example, Separate)
    places = inputs.located(own, new, ordered, ordered or (is_compared and is_separate))
    is_part = is_unlabelled(new.index) and 0 < np.sum(places >= 0) < count
    if is_compared and is_part and ordered:
        raise ModelError(
            "This model's rows depend on their order, and x has only some training rows, without "
            "labels. Pass a DataFrame with their own index, or all rows with weights."
        )
    has_no_noise = isinstance(model.example, Correlated) and not model.example.is_process
    if not ordered and (has_no_noise or (is_compared and is_part)):
        places[:] = -1
    known, later = np.flatnonzero(places >= 0), np.flatnonzero(places < 0)
    changed = known[(own.cells[places[known]] != new.cells[known]).any(1)]
    order = np.r_[:count, count + later]
    order[places[changed]] = count + changed
    if len(changed):
        if len(np.unique(places[known])) < len(known):
            raise ModelError("x has a training row's label twice. Predict one scenario at a time.")
        require_free(model, scenario := inputs.rearranged([model.rows, rows], order[:count]), "x")
        _require_same_summaries(model, scenario)
    if not (len(changed) or len(later)):
        return at_training_rows(model, places)
    places[later] = count + np.arange(len(later))
    return extended(model, inputs.rearranged([model.rows, rows], order), places, not len(changed))


def extended(model: JointRows, rows: Nest, places: np.ndarray, keeps_y: bool = True) -> Extension:
    """The joint on `rows`, which start with the training rows. Unless `keeps_y`, some differ."""
    graph, nodes = _built(model, rows, _values(model))
    grown = {}
    for name, before in _random(model).items():
        after = nodes[name]
        if (is_y := name == model.observed) and not keeps_y:
            continue
        if not is_y and after.value.shape != before.value.shape:
            grown[name] = _count_before(model, name, nodes)
        if not _agrees(model, name, nodes):
            raise _changed_by_others(name)
    for name in (*grown, model.observed):
        _require_pickable(model, name, nodes)
    return Extension(graph, nodes, places, grown)


def _require_same_summaries(model: JointRows, scenario: Nest) -> None:
    """Refuse a joint that works out means or scales from `x`, which other values would move."""
    name, first, values = model.observed, np.arange(model.count), _values(model)
    for pair in ([model.rows, scenario], [scenario, model.rows]):
        rows = pair[0], inputs.rearranged(pair, np.arange(2 * model.count))
        alone, followed = (model.split(_built(model, each, values)[1], name) for each in rows)
        if not is_same(alone, first, followed, first):
            raise _changed_by_others(name)


def _changed_by_others(name: str) -> ModelError:
    return ModelError(
        f"New rows change the distribution of '{name}' at the training rows, so the fit does not "
        "apply to them. A row may depend on earlier rows, but not on later ones: work out means, "
        "scales and levels beforehand, and use them as constants."
    )


def is_ordered(model: JointRows) -> bool:
    """Whether the joint changes when its rows are shuffled, with all that has an entry a row."""

    def shuffling_matters() -> bool:
        order = np.random.default_rng(0).permutation(model.count)
        moved = [*_by_row(model), model.observed]
        values = {k: tf.gather(v, order) if k in moved else v for k, v in _values(model).items()}
        nodes = _built(model, inputs.rearranged([model.rows], order), values)[1]
        return not all(
            _agrees(model, k, nodes, order if k in moved else None) for k in _random(model)
        )

    return model.form is not None and model.cache.get("is ordered", shuffling_matters)


def require_sorted_dates(model: JointRows) -> None:
    """Refuse rows that are labelled by dates out of order, if the joint goes by their order."""
    index = row_index(model.given.sample[:2], model.count)
    is_dated = isinstance(index, pd.DatetimeIndex | pd.PeriodIndex) and index.is_unique
    if is_dated and not index.is_monotonic_increasing and is_ordered(model):
        raise ModelError(
            "This model's rows depend on their order, and their dates do not rise. Sort them with "
            "sort_index(). If the order is meant, use reset_index(drop=True)."
        )


def require_free(model: JointRows, rows: Nest, what: str) -> None:
    """Refuse other values at the training rows, unless the latent nodes' draws still hold there."""
    nodes, name = _built(model, rows, _values(model))[1], model.observed
    faults = [k for k in _random(model) if k != name and not _agrees(model, k, nodes)]
    before, after = model.example, model.split(nodes, name)
    if is_ordered(model):  # What such a node's entries mean may lie in later code.
        faults += [k for k in _by_row(model) if not isinstance(model.split(nodes, k), Correlated)]
        faults += [name] * (not isinstance(before, Separate))
    elif isinstance(before, Correlated) and isinstance(after, Correlated):
        faults += [name] * (not is_near(*(k.matrix(np.arange(k.count)) for k in (before, after))))
    if faults:
        raise ModelError(
            f"With other values of {what} at the training rows, the draws of '{faults[0]}' may not "
            "hold. Predict the changed and the unchanged rows together as new ones, with new "
            "labels, and compare their mean_draws()."
        )


def require_free_column(model: JointRows, column: Any) -> None:
    x = model.given.sample.x
    values = picking.column(x, column)
    moved = pd.Series(values.array[np.random.default_rng(0).permutation(len(values))])
    require_free(model, model.inputs(picking.with_column(x, column, moved)), repr(column))


def _values(model: JointRows) -> Values:
    return {name: node.value for name, node in model.probe.items()}


def _random(model: JointRows) -> dict[str, Node]:
    return {name: node for name, node in model.probe.items() if not node.is_computed}


def _by_row(model: JointRows) -> list[str]:
    """The nodes other than `y` that have an entry for each row."""
    nodes = _random(model).items()
    return [k for k, v in nodes if k != model.observed and v.value.shape[:1] == (model.count,)]


def _built(model: JointRows, rows: Nest, values: Values) -> tuple[Graph, dict[str, Node]]:
    """The joint on other rows, and its nodes at `values`, which are repeated to fill them."""
    assert model.form

    def filled(name: str, distribution: Distribution) -> tf.Tensor:
        value, shape = values[name], shape_of(distribution)
        if value.shape == shape:
            return value
        if not shape or value.shape[1:] != shape[1:] or len(value) > shape[0]:
            raise ModelError(
                f"'{name}' has the shape {value.shape} on the training rows, and {shape} with the "
                "new ones. Only a first axis may grow, so put the rows there."
            )
        return tf.gather(value, np.arange(shape[0]) % len(value))

    try:
        with rehearsal.on_cpu():
            graph = Graph.of(model.function(model.form.present(rows)), model.graph.names)
            places = np.arange(len(inputs.cells(rows))) % model.count
            graph = graph.pinning(model.observed, tf.gather(values[model.observed], places))
            return graph, graph.walk(filled)
    except (ModelError, PrivateAPIError):
        raise
    except Exception as error:
        rehearsal.refuse_bad_index(error, "build")
        raise ModelError(
            f"build failed on the training rows and the new ones with {type(error).__name__}: "
            f"{str(error)[:400]}\nIt must take every size, and all that has a value a row, from x."
        ) from error


def _agrees(
    model: JointRows, name: str, nodes: dict[str, Node], order: np.ndarray | None = None
) -> bool:
    """Whether a node's first entries are distributed as the training rows' are, in this order."""
    before, after = model.probe[name], nodes[name]
    if before.value.shape.rank and (split := model.split(model.probe, name)):
        first = np.arange(split.count)
        return is_same(split, first if order is None else order, model.split(nodes, name), first)
    if before.value.shape != after.value.shape:
        return True
    one, other = (log_prob_of(each).numpy() for each in (before, after))
    return bool(np.isclose(one, other, np.finfo(one.dtype).eps ** 0.5, equal_nan=True))


def _count_before(model: JointRows, name: str, nodes: dict[str, Node]) -> int:
    if name not in model.prior.latent:
        raise ModelError(
            f"The pinned node '{name}' has an entry for each row, and new rows cannot be "
            "conditioned on it. Make it a column of x that the other nodes use."
        )
    if model.split(nodes, name) is None:
        raise ModelError(
            f"'{name}' grows with the rows, but its {kind_of(nodes[name].distribution)} "
            "distribution cannot be continued from its draws. Write it as a Gaussian process, a "
            "multivariate normal, or a function of independent steps, such as their tf.cumsum."
        )
    return len(model.probe[name].value)


def _require_pickable(model: JointRows, name: str, nodes: dict[str, Node]) -> None:
    """Check that the arrays which seem to have an entry a row are all that do."""
    if not isinstance(own := model.split(nodes, name), Separate):
        return
    places = np.arange(own.count)[:0:-1]
    value = tf.reshape(nodes[name].value, shape_of(own.distribution))
    expected = tf.gather(own.distribution.log_prob(value), places)
    try:
        fewer = own.picker()(own.arrays(np.arange(own.count)), tf.constant(places))
        is_right = is_near(expected, fewer.log_prob(tf.gather(value, places)))
    except (TypeError, ValueError, tf.errors.OpError):
        is_right = False
    if not is_right:
        raise ModelError(
            f"The {kind_of(own.distribution)} distribution of '{name}' cannot be cut into its "
            "rows. Give each of its arrays the rows as a first axis."
        )
