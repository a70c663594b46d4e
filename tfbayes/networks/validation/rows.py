"""Reading validation rows."""

from typing import TYPE_CHECKING, Any

import numpy as np
import tensorflow as tf

from tfbayes.data.rows.given import GivenRows
from tfbayes.data.rows.source import Rows, row_weights
from tfbayes.data.rows.streams import length, take
from tfbayes.data.rows.survey import hashes
from tfbayes.errors import ModelError, warn_at_caller
from tfbayes.models.row_problem import some_rows, unweighted

if TYPE_CHECKING:
    from tfbayes.networks.problem import NetworkProblem

# The fewest that give a conformal 95% interval, and enough to measure coverage in each tenth to 1%.
_LEAST_ROWS, _MOST_ROWS = 19, 20_000


def read_validation(problem: "NetworkProblem", given: GivenRows) -> Rows:
    """`x` and `y`, of rows that count equally."""
    if problem.head.family is None:
        raise ModelError(
            "validation tunes a temperature or a noise, and a likelihood given as a function has "
            "none that tfbayes knows. Leave it out, and check predict(x).score(y) yourself."
        )
    try:
        rows = problem.read_more_rows(given)
    except ModelError as error:
        raise ModelError(f"In validation: {error}") from error
    if given.stream:
        rows["row_weights"] = row_weights(rows) * given.stream.found.counts
    if length(rows) < _LEAST_ROWS or not row_weights(rows).any():
        raise ModelError(
            f"validation has {np.count_nonzero(row_weights(rows))} rows, which are too few to tune "
            f"on. Pass at least {_LEAST_ROWS}, and better several hundred."
        )
    _warn_if_trained_on(rows["x"], problem.data["x"])
    rows = unweighted(rows)
    if length(rows) > _MOST_ROWS:
        rows = take(rows, np.random.default_rng(0).permutation(length(rows))[:_MOST_ROWS])
    return {"x": rows["x"], "y": rows["y"]}


def _warn_if_trained_on(x: Any, training: Any) -> None:
    def keys(rows: Any) -> np.ndarray:
        return hashes(tf.nest.map_structure(np.asarray, rows))

    own = keys(some_rows(x, 2000))
    # Where x takes few values, other rows are bound to repeat it.
    if len(np.unique(own)) > 0.95 * len(own) and np.isin(own, keys(training)).mean() > 0.5:
        warn_at_caller(
            "Most validation rows are also training rows, so what is tuned on them will be too "
            "sure. Set aside rows that the network was not trained on.",
            UserWarning,
        )
