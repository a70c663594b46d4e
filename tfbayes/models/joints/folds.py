"""A joint with some rows of `y` held out. All of `x` stays, since later rows may depend on it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import scipy.special
import tensorflow as tf

from tfbayes.annotations import Values
from tfbayes.data import picking
from tfbayes.data.rows.nests import Batch, joined
from tfbayes.data.rows.rows import Given, Rows
from tfbayes.errors import ModelError
from tfbayes.models.angles import with_centred_angles
from tfbayes.models.joints import extension, inputs
from tfbayes.models.joints.extension import Extension
from tfbayes.models.joints.forecasts import in_chunks
from tfbayes.models.joints.predictor import JointPredictor
from tfbayes.models.joints.problem import built_rows, joint_problem
from tfbayes.models.joints.rowwise import Separate
from tfbayes.models.joints.structure import JointRows, log_prob_of
from tfbayes.models.problem import Problem
from tfbayes.prediction.predictor import Fitted
from tfbayes.runtime.compiled.program import ProgramCache


def with_weights(
    model: JointRows, weights: np.ndarray, places: np.ndarray
) -> tuple[Problem, Batch]:
    """The problem without the `y` whose weight is 0, and the rows at `places`, to score."""
    kept = np.flatnonzero(weights)
    if isinstance(model.example, Separate):
        problem = joint_problem(model, "JointModel", weights)
    elif model.example:
        problem = joint_problem(replace(model, kept=kept, cache=ProgramCache()), "JointModel")
    else:
        problem = _on_fewer_rows(model, kept, places[weights[places] == 0])
    return with_centred_angles(problem), {"x": tf.constant(places)}


def _on_fewer_rows(model: JointRows, kept: np.ndarray, held: np.ndarray) -> Problem:
    """A node that does not split has a density only for whole sets of rows."""
    if model.form is None:
        raise ModelError(
            f"'{model.observed}' does not split into rows, so the joint must be built again on "
            "fewer. Describe it with joint_model(build, x, y), and take its sizes from x."
        )
    order = np.r_[kept, held]
    if extension.is_ordered(model) and not np.array_equal(order, np.arange(len(order))):
        raise ModelError(
            f"The rows of '{model.observed}' depend on their order, so only the last ones can be "
            "held out. Sort the rows by time, and pass time=."
        )
    x, y = (picking.at_rows(each, kept) for each in model.given.sample[:2])
    fewer = built_rows(model.function, Rows(Given(x, y)), model.observed)
    whole = fewer.inputs(model.given.sample.x)
    more = extension.extended(fewer, inputs.rearranged([whole], order), held)
    more = replace(more, graph=more.graph.pinning(model.observed, tf.gather(model.y, order)))
    return joint_problem(fewer, "JointModel", None, partial(_BlockPredictor, more=more))


@dataclass(frozen=True, eq=False)
class _BlockPredictor(JointPredictor):
    """Scores the held-out rows together. `more` is the joint with them, at their old places."""

    more: Extension

    def pointwise(self, fitted: Fitted, draws: Values, rows: Batch) -> Iterator[np.ndarray]:
        """Terms that vary as the block's do, and whose mean gives each row an equal share of it."""
        name, more = self.model.observed, self.more

        def whole(values: Values) -> Values:
            return {"y": log_prob_of(more.graph.at(values, name)[name])}

        chunks = in_chunks(more.cache, "whole", whole, self.continued(draws, more))
        terms = joined(part for _, part in chunks)["y"] - self.log_likelihood(fitted, draws)
        total = scipy.special.logsumexp(terms, b=1 / len(terms))
        shares = terms - total + total / max(len(more.places), 1)
        yield np.where(np.isin(rows["x"], more.places), shares[:, None], np.nan)
