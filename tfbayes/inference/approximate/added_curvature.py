"""Updating Laplace's approximation with new rows: the last fit is the prior of the next.

That is exact only if the old log density is quadratic. So a few gradients of all rows must confirm
the new mode and curvature, and errors cannot add up over many updates.
"""

from typing import Any

import numpy as np
import tensorflow as tf

from tfbayes.annotations import Nest
from tfbayes.data.rows.nests import Batch
from tfbayes.inference.approximate.laplace import approximation_at
from tfbayes.inference.approximate.mode import Mode, difference_width, find_mode, whitened_gradients
from tfbayes.inference.core.run import Run
from tfbayes.models.parameters.layout import Layout
from tfbayes.models.parameters.schema import LONE_NAME, Schema
from tfbayes.models.problem import Parameters, Problem
from tfbayes.results.approximation import Approximation
from tfbayes.results.surrogates import Gaussian
from tfbayes.runtime.compiled.program import ProgramCache

_PROBES = 6
# How far the mode of all rows may be from the new one, in sds, and the curvature, as a share.
_MOST_SHIFT, _MOST_CURVATURE_ERROR = 0.03, 0.04


def with_added_curvature(run: Run, before: Gaussian, rows: Batch) -> Approximation | None:
    """The fit of `run`'s problem, whose last `rows` `before` lacks. None if it would be off."""
    problem = _given_new_rows(run.problem, before, rows)
    step = find_mode(Run(run.method, problem, 0, False, run.jit_compile, gradient=None))
    if step.fault:
        return None
    loc = before.loc + before.stretch(step.gaussian.loc)
    after = Gaussian(loc, before.scale @ step.gaussian.scale)
    probes, width = run.rng.choice([-1.0, 1.0], (_PROBES, run.dim)), difference_width(run)
    points = np.concatenate([np.zeros((1, run.dim)), width * probes, -width * probes])
    values, gradients = whitened_gradients(run, after, points, width)
    ahead, behind = np.split(gradients[1:], 2)
    error = np.abs((behind - ahead) / (2 * width) - probes).max()
    if not (np.linalg.norm(gradients[0]) < _MOST_SHIFT and error < _MOST_CURVATURE_ERROR):
        return None
    return run.execute(lambda: approximation_at(run, Mode(after, values[0]), "full"))


def _given_new_rows(problem: Problem, before: Gaussian, rows: Batch) -> Problem:
    """A standard normal times the rows' likelihood, in the coordinates that whiten `before`."""
    layout, likelihood, dtype = problem.layout, problem.observed.likelihood, problem.dtype

    def log_prob(white: Any, data: Nest) -> tf.Tensor:
        values = layout.constrain(data["loc"] + tf.linalg.matvec(data["scale"], white))
        total = tf.cast(tf.reduce_sum(likelihood.log_prob(values, data["rows"])), dtype)
        return total - 0.5 * tf.reduce_sum(tf.square(white))

    data = {name: tf.constant(value, dtype) for name, value in before.content().items()}
    data["rows"] = rows | {"constants": likelihood.constants}
    white = Layout(Schema({LONE_NAME: (layout.size,)}, True), {}, dtype)
    return Problem(
        kind="density",
        structure=None,
        description=problem.description,
        parameters=Parameters(white, np.zeros(layout.size, dtype.as_numpy_dtype)),
        log_prob=log_prob,
        data=data,
        probe_data=data,
        seeks_modes=False,
        remedies=problem.remedies,
        cache=problem.cache.get("new rows", ProgramCache),
    )
