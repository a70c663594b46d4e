"""Power-scaling sensitivity (Kallioinen, Paananen, Bürkner and Vehtari, 2023).

Raising the prior or the likelihood to a power reweights the draws. The measure is the cumulative
Jensen-Shannon distance that a marginal moves by, per doubling of the power. It is taken in the
limit of a power of 1, where it has a closed form and the weights cannot degenerate.
"""

import numpy as np
import pandas as pd
import tensorflow as tf

from tfbayes.annotations import Nest, Values
from tfbayes.data.rows.nests import length
from tfbayes.errors import ModelError
from tfbayes.models.problem import Problem
from tfbayes.results.answers.averages import Subject
from tfbayes.results.draws import DrawSet
from tfbayes.runtime.compiled.batching import MappedFunction, PointFunction
from tfbayes.runtime.compiled.program import map_rows

_THRESHOLD, _HELD_NUMBERS = 0.05, 2**20
# Chance alone gives about 0.3 sd(log density) / sqrt(draws). A finding must be three times that.
_BY_CHANCE = 0.9


def log_priors(problem: Problem, draws: Values) -> dict[str, np.ndarray]:
    """Each draw's log prior, with that of any random "effects" given their scales set apart."""
    log_prior, predictor = problem.parameters.log_prior, problem.predictor
    assert log_prior and predictor
    of_effects = predictor.log_prior_of_effects

    def one(values: Values, constants: Nest) -> dict[str, tf.Tensor]:
        total, effects = log_prior(values, constants), of_effects(values)
        return (
            {"prior": total} if effects is None else {"prior": total - effects, "effects": effects}
        )

    size = int(np.clip(_HELD_NUMBERS // problem.layout.schema.size, 1, length(draws)))
    over_draws = (MappedFunction if problem.kind == "network" else PointFunction)(one)
    program = problem.memo.program("log prior", over_draws.__call__, False)
    return map_rows(program, draws, size, problem.data["constants"])


def sensitivity(
    problem: Problem, subject: Subject, sample: DrawSet, chosen: list[int]
) -> pd.DataFrame:
    """The table for the `chosen` columns of `sample`, whose draws pair with the subject's."""
    of_rows = subject.predictor.log_likelihood(subject.fitted, subject.draws)
    logs = np.array([log_priors(problem, subject.draws)["prior"], of_rows], float)
    weights = np.ones(logs.shape[1]) if sample.weights is None else sample.weights.ravel()
    kept = np.flatnonzero((weights > 0) & np.isfinite(logs).all(0))
    if len(kept) < 2:
        raise ModelError("The draws have no finite density to raise to a power. Fit with sample.")
    weights = weights[kept] / weights[kept].sum()
    logs = logs[:, kept] - (logs[:, kept] @ weights)[:, None]
    columns, size = sample.unwrapped.reshape(-1, sample.schema.size), _HELD_NUMBERS // len(kept) + 1
    parts = (
        columns[np.ix_(kept, np.array(chosen[k : k + size]))].T for k in range(0, len(chosen), size)
    )
    prior, likelihood = np.concatenate([_distances(part, weights, logs) for part in parts], 1)
    chance = _BY_CHANCE * np.sqrt(np.square(logs[0]) @ weights * np.square(weights).sum())
    diagnosis = np.select(
        [prior < _THRESHOLD, prior < chance, likelihood < _THRESHOLD],
        ["-", "too few draws to tell", "strong prior, weak likelihood"],
        "prior-data conflict",
    )
    table = {"prior": prior, "likelihood": likelihood, "diagnosis": diagnosis}
    return pd.DataFrame(table, [sample.schema.label(index) for index in chosen])


def _distances(values: np.ndarray, weights: np.ndarray, logs: np.ndarray) -> np.ndarray:
    """The sensitivity of each row of `values` to each centred row of `logs`."""
    order = np.argsort(values, 1)
    widths = np.diff(np.take_along_axis(values, order, 1).astype(np.float64), axis=1)
    found = np.zeros((len(logs), len(values)))
    for places, gaps in ((order, widths), (order[:, ::-1], widths[:, ::-1])):  # The larger counts.
        cdf = weights[places].cumsum(1)[:, :-1]
        slopes = (weights * logs)[:, places].cumsum(2)[..., :-1]
        # Weighted draws may reach far past where as many effective ones would.
        gaps = gaps * (np.minimum(cdf, 1 - cdf) > np.square(weights).sum() / 2)
        moved, bound = (np.square(slopes) / cdf * gaps).sum(2), (cdf * gaps).sum(1)
        found = np.maximum(found, np.sqrt(np.log(2) / 8 * moved / np.where(bound > 0, bound, 1)))
    # What is constant but for rounding, as a correlation's diagonal is, does not move.
    return found * (widths.sum(1) > 16 * np.finfo(values.dtype).eps * np.abs(values[:, 0]))
