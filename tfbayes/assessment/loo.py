"""Leave-one-out cross-validation by Pareto-smoothed importance sampling.

Vehtari, Gelman and Gabry (2017), "Practical Bayesian model evaluation using leave-one-out
cross-validation and WAIC".
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pandas as pd
import scipy.special

from tfbayes.diagnostics import statistics
from tfbayes.diagnostics.verdict import Diagnostics, Doubt, announce, extended

NUM_DRAWS = 4000
_MAX_PARETO_K = 0.7


@dataclass(frozen=True, repr=False, eq=False)
class LeaveOneOut:
    """How well a model predicts each row from the others. `loo` makes it; users do not.

    Attributes:
        elpd: The sum of `pointwise`: the expected log predictive density. Higher is better.
        standard_error: That of `elpd`.
        p_loo: The effective number of parameters.
        pointwise: Each row's log density given the other rows, times any weight that it has.
        pareto_k: For each row. Above 0.7, its value cannot be trusted.
        diagnostics: The result's verdict, and that on `pareto_k`.
    """

    elpd: float
    standard_error: float
    p_loo: float
    pointwise: pd.Series
    pareto_k: pd.Series
    diagnostics: Diagnostics
    # The observed values in the user's units, and the rows' weights.
    _rows: tuple[np.ndarray, np.ndarray]

    def __repr__(self) -> str:
        return (
            f"LeaveOneOut(elpd={self.elpd:,.1f} ± {self.standard_error:,.1f}, "
            f"p_loo={self.p_loo:,.1f}, {len(self.pointwise):,} rows)\n{self.diagnostics}"
        )


def scored_rows(loo: LeaveOneOut) -> tuple[np.ndarray, np.ndarray]:
    return loo._rows  # noqa: SLF001 (its own module)


def standard_error(values: np.ndarray, weights: np.ndarray) -> float:
    """The standard error of the sum of `weights` copies of each value."""
    return float(np.sqrt(weights @ np.square(values - np.average(values, weights=weights))))


def leave_one_out(
    pointwise: Iterable[np.ndarray],
    y: np.ndarray,
    weights: np.ndarray,
    index: pd.Index,
    verdict: Diagnostics,
) -> LeaveOneOut:
    """`pointwise` gives the log likelihood of one copy of each row, as [draw, row], in parts."""
    parts, done = [], 0
    for part in pointwise:
        terms, done = part.T, done + part.shape[1]
        # A row that stands for several loses one copy.
        removed = np.minimum(weights[done - len(terms) : done], 1)[:, None]
        log_weights, pareto_k = statistics.smoothed_inverse_weights(
            np.where(removed > 0, removed * terms, 0)
        )
        inside = scipy.special.logsumexp(terms, 1) - np.log(terms.shape[1])
        parts.append([scipy.special.logsumexp(terms + log_weights, 1), inside, pareto_k])
    outside, inside, pareto_k = np.where(weights > 0, np.concatenate(parts, 1), 0)
    doubts = _unreliable(pd.Series(pareto_k, index))
    announce(extended(Diagnostics(), doubts))
    return LeaveOneOut(
        float(weights @ outside),
        standard_error(outside, weights),
        float(weights @ (inside - outside)),
        pd.Series(weights * outside, index, name="elpd"),
        pd.Series(pareto_k, index, name="pareto_k"),
        extended(verdict, doubts),
        (y, weights),
    )


def _unreliable(pareto_k: pd.Series) -> list[Doubt]:
    bad = pareto_k[~(pareto_k <= _MAX_PARETO_K)].sort_values(ascending=False)
    sentence = (
        f"{len(bad):,} of {len(pareto_k):,} rows, such as {bad.index[:3].tolist()}, move the "
        "posterior too much to be left out by reweighting: their Pareto k is above "
        f"{_MAX_PARETO_K}, so elpd is too high. Refit without each, or use a family with "
        'heavier tails, as "student" has.'
    )
    return [Doubt("pareto_k", sentence)] if len(bad) else []
