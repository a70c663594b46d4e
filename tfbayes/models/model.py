"""`Model`: a target that knows its prior and its likelihood."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np

from tfbayes import options
from tfbayes.data.rows.nests import censored_sides, row_weights
from tfbayes.data.rows.opening import open_rows
from tfbayes.data.rows.rows import Given
from tfbayes.errors import ModelError
from tfbayes.models.problem import Problem
from tfbayes.models.target import Target, hold, holding, problem_of
from tfbayes.models.written_model import written_problem
from tfbayes.prediction.predictive import Predictive
from tfbayes.prediction.predictor import Fitted
from tfbayes.runtime import seeds
from tfbayes.runtime.replicas import Replicas


class Model(Target):
    """A prior and a likelihood, with data. Its posterior can predict.

    Args:
        prior: A dict of TFP distributions, a joint distribution, or an earlier result or its
            `distribution`. Constraints come from their supports, and the dtype from theirs.
        likelihood: Maps `(params, x)` to the distribution of `y`, with one batch member a row.
            `params` is a dict by name. It must treat each row of `x` by itself.
        x: An array, a dict or tuple of arrays, or a DataFrame, in which case `x["name"]` is a
            column (the integer codes, for text and categories) and `x` itself acts as the matrix
            of all columns. None if there are no predictors. Or a `tf.data.Dataset` or a
            `keras.utils.PyDataset` of `(x, y)` or `(x, y, weight)`, which is streamed if large.
            A strategy's workers each read their share of its files.
        y: The observations, one a row.
        init: Starting values for some or all of the parameters, by name. By default a start is
            found: the middle of the prior or, if that has no density, one of the prior's draws.
        row_weights: Factors on the rows' log likelihoods. A weight of 3 is the row three times.
        censored: For each row, 0 or False if `y` was observed, 1 or True if the truth lies above
            `y`, and -1 if below. Predictions are of the uncensored value.
        num_rows: The length of one pass, for a dataset that repeats.
    """

    def __init__(
        self,
        prior: Any,
        likelihood: Callable[[Any, Any], Any],
        x: Any,
        y: Any = None,
        *,
        init: Any = None,
        row_weights: Any = None,
        censored: Any = None,
        num_rows: int | None = None,
    ) -> None:
        if not callable(likelihood):
            raise ModelError("likelihood must be a function from (params, x) to a distribution.")

        def build(replicas: Replicas) -> Problem:
            rows = open_rows(Given(x, y, row_weights, censored), num_rows, replicas)
            return written_problem(type(self).__name__, prior, likelihood, rows, init)

        hold(self, build, x)

    def with_data(  # type: ignore[override]
        self,
        x: Any,
        y: Any = None,
        *,
        row_weights: Any = None,
        censored: Any = None,
        num_rows: int | None = None,
    ) -> Self:
        """The same model on other data. Data of the same shapes reuse the compiled programs."""

        def build(replicas: Replicas) -> Problem:
            rows = open_rows(Given(x, y, row_weights, censored), num_rows, replicas)
            return problem_of(self, replicas).structure.on(rows)

        return holding(type(self), build, x)

    def prior_predictive(self, x: Any, *, seed: Any = None, num_draws: int = 4000) -> Predictive:
        """The `Predictive` of `y` at `x` before the data are seen."""
        count, problem = options.count("num_draws", num_draws), problem_of(self)
        assert problem.predictor
        drawn = problem.sample_prior(count, seeds.next_seed(seeds.generator(seed)))
        draws = {name: np.asarray(value) for name, value in drawn.items()}
        fitted = Fitted(lambda _: (draws, None), lambda _: draws)
        forecast = problem.predictor.before_data().predict(fitted, x)
        return Predictive(forecast, x, predictor=problem.predictor)

    def __repr__(self) -> str:
        problem = problem_of(self)
        return "\n  ".join([f"{problem!r}, {problem.num_rows:,} rows", *row_facts(problem)])


def row_facts(problem: Problem) -> list[str]:
    """Lines on the censored and the weighted rows. A stream's counts are from its sample."""
    rows = problem.observed.rows
    copies = rows.source.counts if rows.source else np.ones(rows.count)
    copies, about = copies * rows.count / copies.sum(), "about " * bool(rows.source)
    sides, weights, lines = censored_sides(rows.sample), row_weights(rows.sample), []
    counts = {"above": copies @ (sides == 1), "below": copies @ (sides == -1)}
    if found := [
        f"{about}{n:,.0f} row{'s' * bool(n > 1.5)} {side}" for side, n in counts.items() if n
    ]:
        lines.append(f"Censored: {' and '.join(found)}")
    if count := copies @ (weights != 1):
        total = f"{copies @ weights:,.1f}".removesuffix(".0")
        lines.append(f"Weighted: {about}{count:,.0f} rows, so that all count as {total}")
    return lines
