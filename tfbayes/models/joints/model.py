"""`joint_model`: a `Model` from a function that builds a TFP joint distribution."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self

import numpy as np

from tfbayes.data.rows.opening import open_rows
from tfbayes.data.rows.rows import Given
from tfbayes.data.rows.streams import is_dataset
from tfbayes.errors import ModelError
from tfbayes.models.joints import extension
from tfbayes.models.joints.problem import built_rows, joint_problem
from tfbayes.models.model import Model
from tfbayes.models.problem import Problem
from tfbayes.models.target import checked_density, hold, holding, problem_of
from tfbayes.prediction.predictive import Predictive
from tfbayes.runtime.replicas import Replicas


def joint_model(
    build: Callable[[Any], Any], x: Any, y: Any, *, observed: str | None = None
) -> Model:
    """A model from a TFP joint distribution of any kind, whose rows may depend on one another.

    Its parameters are the joint's other nodes, `Deterministic` ones too. To predict, the joint is
    built on the training rows followed by the new ones. So a Gaussian process is conditioned on the
    training rows, and what carries over from row to row goes on from them.

    Args:
        build: Maps `x` to the joint, and takes every size from `x`. It gets tensors, as a `Model`'s
            likelihood does, or `x` as it came if it fails on those.
        x: An array, a DataFrame, or a dict or tuple of them. None if there are no predictors.
        y: The observations, one a row.
        observed: The name of the node that `y` is. By default it is the last random one.
    """
    if not callable(build):
        raise ModelError(
            "build must be a function from x to a joint distribution, as in lambda x: joint."
        )
    return JointModel(build, x, y, observed)


class JointModel(Model):
    """The `Model` that `joint_model` returns."""

    def __init__(self, build: Callable[[Any], Any], x: Any, y: Any, observed: str | None) -> None:
        if is_dataset(x):
            raise ModelError("A joint is built on all its rows at once. Pass arrays or a table.")

        def problem(_: Replicas) -> Problem:
            model = built_rows(build, open_rows(Given(x, y)), observed)
            extension.require_sorted_dates(model)
            return replace(joint_problem(model, "JointModel"), check=checked_density)

        hold(self, problem)

    def with_data(self, x: Any, y: Any) -> Self:  # type: ignore[override]
        """The same joint, built on other rows."""
        model = problem_of(self).structure
        return type(self)(model.function, x, y, model.observed)

    def prior_predictive(self, x: Any, *, seed: Any = None, num_draws: int = 4000) -> Predictive:
        """The `Predictive` of `y` at `x` before the data are seen."""
        unseen = replace(problem_of(self).structure, kept=np.zeros(0, int))
        model = holding(Model, lambda _: joint_problem(unseen, "JointModel"))
        return model.prior_predictive(x, seed=seed, num_draws=num_draws)
