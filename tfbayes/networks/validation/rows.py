"""Reading validation rows."""

import numpy as np

from tfbayes.annotations import Nest
from tfbayes.data.rows.nests import (
    Batch,
    hashes,
    length,
    row_weights,
    some_rows,
    take,
    unweighted,
)
from tfbayes.data.rows.rows import Rows
from tfbayes.errors import ModelError, warn_at_caller
from tfbayes.networks.network import BayesianNetwork

# The fewest that give a conformal 95% interval, and enough to measure coverage in each tenth to 1%.
_LEAST_ROWS, _MOST_ROWS = 19, 20_000


def read_validation(network: BayesianNetwork, given: Rows) -> Batch:
    """`x` and `y`, of rows that count equally."""
    family = network.head.family
    if not (family and (family.is_normal or family.classes)):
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
    _warn_if_trained_on(rows["x"], network.data["x"])
    rows = unweighted(rows)
    if length(rows) > _MOST_ROWS:
        rows = take(rows, np.random.default_rng(0).permutation(length(rows))[:_MOST_ROWS])
    return {"x": rows["x"], "y": rows["y"]}


def _warn_if_trained_on(x: Nest, training: Nest) -> None:
    own = hashes(some_rows(x, 2000))
    # Where x takes few values, other rows are bound to repeat it.
    if len(np.unique(own)) > 0.95 * len(own) and np.isin(own, hashes(training)).mean() > 0.5:
        warn_at_caller(
            "Most validation rows are also training rows, so what is tuned on them will be too "
            "sure. Set aside rows that the network was not trained on.",
            UserWarning,
        )
