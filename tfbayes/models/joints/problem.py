"""The `Problem` of a joint with an observed node, and of one with some rows held out."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import tensorflow as tf

from tfbayes import options
from tfbayes.annotations import Distribution, Nest, Values
from tfbayes.data import picking
from tfbayes.data.alignment import check_rows
from tfbayes.data.encoder import TargetReader
from tfbayes.data.reader import count_rows, first_that_runs
from tfbayes.data.rows.rows import Given, Rows
from tfbayes.diagnostics import remedies
from tfbayes.errors import FunctionError, ModelError, PrivateAPIError
from tfbayes.likelihoods.observations import Observations
from tfbayes.likelihoods.support import check_classes, check_support
from tfbayes.models.axis_labels import find_labels
from tfbayes.models.joints import inputs
from tfbayes.models.joints.graph import Graph, Node
from tfbayes.models.joints.inputs import Form
from tfbayes.models.joints.predictor import JointPredictor
from tfbayes.models.joints.prior import Prior
from tfbayes.models.joints.rowwise import Separate
from tfbayes.models.joints.structure import JointRows
from tfbayes.models.parameters.distributions import Joint
from tfbayes.models.parameters.layout import Layout
from tfbayes.models.parameters.start import typical_start
from tfbayes.models.problem import Parameters, Problem, describe, model_problem
from tfbayes.runtime.compiled import rehearsal

_SEED = (0, 0)


def built_rows(build: Callable[[Any], Any], given: Rows, observed: str | None) -> JointRows:
    """Find a form of `x` that `build` takes, and pin `y` to its joint."""
    x, y, *_ = given.sample
    count = count_rows(values := TargetReader.of(y, tf.float64).read(y), "y")
    if x is not None and (x_rows := picking.count_of(x)) != count:
        raise ModelError(f"x has {x_rows:,} rows and y has {count:,}. Their lengths must be equal.")
    check_rows({"x": x, "y": y}, count)

    def attempt(form: Form | None) -> tuple[Form | None, Nest, Graph, str]:
        rows = form and form.read(x)
        try:
            with rehearsal.on_cpu():
                graph = Graph.of(build(form and form.present(rows)))
                return form, rows, graph, _observed(graph, graph.drawn(_SEED), observed)
        except PrivateAPIError:
            raise
        except Exception as error:
            if isinstance(error, ModelError) and "x has no column" not in str(error):
                raise
            rehearsal.refuse_bad_index(error, "build")
            raise FunctionError(
                f"build failed with {type(error).__name__}: {str(error)[:400]}\nIt is given x as "
                "tensors, as a Model's likelihood is, or else as it came."
            ) from error

    form, rows, graph, name = first_that_runs(attempt, [None] if x is None else inputs.forms(x))
    prior = Prior(graph := graph.pinning(name, values), graph.drawn(_SEED))
    layout = prior.layout()
    if form and form.reader and (table := form.reader.table):
        layout = layout.labelled(_labels(build, form, rows, prior, table.levels))
    return replace(_with_y(build, prior, layout, prior, name, given), form=form, rows=rows)


def pinned_rows(joint: Distribution) -> JointRows | None:
    """A pinned joint's rows are those of its one pinned array. None if it has no such rows.

    Unless it has computed nodes, it has the coordinates of any other distribution, as files expect.
    """
    graph = Graph.of(joint)
    if len(tf.nest.flatten(graph.joint.dtype)) > len(graph.names):  # It nests other joints.
        return None
    prior = Prior(graph, nodes := graph.drawn(_SEED))
    sizes = {k: nodes[k].value.shape.num_elements() for k in graph.names if k in graph.pins}
    arrays = [name for name, size in sizes.items() if size > 1] or list(sizes)[-1:]
    if len(arrays) != 1:
        return None
    has_computed = any(node.is_computed for node in nodes.values())
    (name,), source = arrays, prior if has_computed else Joint(joint, "target")
    y, layout = np.atleast_1d(nodes[name].value), source.layout()
    given = Rows(Given(None, pd.Series(y, name=name) if y.ndim == 1 else y))
    try:
        return _with_y(getattr(graph.joint, "model", None), prior, layout, source, name, given)
    except ModelError:  # TFP may still give it a density, as it does a fraction under a Poisson.
        return None


def _observed(graph: Graph, nodes: dict[str, Node], name: Any) -> str:
    free = [k for k in graph.as_written if not nodes[k].is_computed and k not in graph.pins]
    if name is None and free:
        return free[-1]
    if name not in free:
        raise ModelError(
            f"observed must name one of the joint's random nodes, {free}, not {name!r}."
            + options.suggestion(name, free)
        )
    return name


def _labels(build: Callable, form: Form, rows: Nest, prior: Prior, levels: dict) -> Nest:
    reader, graph = form.reader, prior.graph
    assert reader

    def walk(values: Values, x: Nest) -> None:
        again = Graph.of(build(reader.present(x, form.dtype)), graph.names)
        replace(again, pins=graph.pins | again.pins).at(values)

    return find_labels(walk, prior.values(graph.drawn(_SEED)), rows, levels)


def _with_y(
    function: Any, prior: Prior, layout: Layout, source: Any, name: str, given: Rows
) -> JointRows:
    """The start is found among draws from `source`."""
    parameters = Parameters.of_prior(prior, layout, typical_start(source, layout))
    reader = TargetReader.of(y := given.sample.y, layout.dtype)
    model = JointRows(function, prior, parameters, name, reader, reader.read(y), given)
    own = model.example
    distribution = own.distribution if own else model.probe[name].distribution
    for column in reader.levels:
        check_classes(distribution, column, reader.is_ordered)
    if isinstance(own, Separate):
        check_support(distribution, model.y.numpy())
    return model


def joint_problem(
    model: JointRows,
    name: str,
    weights: np.ndarray | None = None,
    predictor: Callable[[Observations, JointRows], JointPredictor] = JointPredictor,
) -> Problem[JointRows]:
    rows = {"x": tf.range(model.count), "y": model.y}
    rows |= {} if weights is None else {"row_weights": tf.constant(weights, model.y.dtype)}
    observations = Observations(model, model.given, Rows(rows), model.likelihood())
    cells = () if model.form is None else (tf.constant(inputs.cells(model.rows)), rows)
    return model_problem(
        model.parameters,
        predictor(observations, model),
        kind="model",
        structure=model,
        description=describe(name, model.parameters.layout),
        log_prob=model.log_prob,
        fingerprint=cells,
        remedies=remedies.JOINT,
    )
