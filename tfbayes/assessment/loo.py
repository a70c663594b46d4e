"""Leave-one-out cross-validation by Pareto-smoothed importance sampling, and ranking models by it.

Vehtari, Gelman and Gabry (2017), "Practical Bayesian model evaluation using leave-one-out
cross-validation and WAIC".
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import scipy.special

from tfbayes.diagnostics import statistics
from tfbayes.diagnostics.verdict import Diagnostics, Doubt, announce, extended
from tfbayes.errors import ModelError

NUM_DRAWS = 4000
_MAX_PARETO_K = 0.7
_STACKING_STEPS = 5000


@dataclass(frozen=True, repr=False, eq=False)
class LeaveOneOut:
    """How well a model predicts each row from the others. `loo` makes it; users do not.

    Attributes:
        elpd: The sum of `pointwise`: the expected log predictive density. Higher is better.
        standard_error: The standard error of `elpd`.
        p_loo: The effective number of parameters.
        pointwise: Each row's log density given the other rows, times any weight that it has.
        pareto_k: The Pareto k of each row. Above 0.7, the row's value cannot be trusted.
        diagnostics: The result's verdict, with the check of `pareto_k` added.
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
        scores = f"elpd={self.elpd:,.1f} ± {self.standard_error:,.1f}, p_loo={self.p_loo:,.1f}"
        return f"LeaveOneOut({scores}, {len(self.pointwise):,} rows)\n{self.diagnostics}"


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
        left_out = np.where(removed > 0, removed * terms, 0)
        log_weights, pareto_k = statistics.smoothed_inverse_weights(left_out)
        inside = scipy.special.logsumexp(terms, 1) - np.log(terms.shape[1])
        parts.append([scipy.special.logsumexp(terms + log_weights, 1), inside, pareto_k])
    outside, inside, pareto_k = np.where(weights > 0, np.concatenate(parts, 1), 0)
    pareto_k = pd.Series(pareto_k, index, name="pareto_k")
    doubts = _unreliable(pareto_k)
    announce(extended(Diagnostics(), doubts))
    elpd, p_loo = float(weights @ outside), float(weights @ (inside - outside))
    by_row = pd.Series(weights * outside, index, name="elpd")
    error, verdict = standard_error(outside, weights), extended(verdict, doubts)
    return LeaveOneOut(elpd, error, p_loo, by_row, pareto_k, verdict, (y, weights))


def _unreliable(pareto_k: pd.Series) -> list[Doubt]:
    bad = pareto_k[~(pareto_k <= _MAX_PARETO_K)].sort_values(ascending=False)
    sentence = (
        f"{len(bad):,} of {len(pareto_k):,} rows, such as {bad.index[:3].tolist()}, move the "
        "posterior too much to be left out by reweighting: their Pareto k is above "
        f"{_MAX_PARETO_K}, so elpd is too high. Refit without each, or use a family with "
        'heavier tails, as "student" has.'
    )
    return [Doubt("pareto_k", sentence)] if len(bad) else []


def compare(results: Any) -> pd.DataFrame:
    """Rank results for the same rows and response, given by name, with the best first.

    The columns are `elpd`, from `loo`; `elpd_diff`, which is 0 for the best and negative for the
    rest, and its standard error `diff_se`; the `weight` of each in the mixture that predicts best
    (stacking; Yao et al., 2018); `p_loo`; and `ok`, the verdict of its `loo`.
    """
    is_dict = isinstance(results, Mapping) and len(results) > 1
    if not (is_dict and all(hasattr(each, "loo") for each in results.values())):
        example = '{"small": a, "big": b}'
        raise ModelError(f"results must be a dict of at least two results, as in {example}.")
    found = {name: result.loo() for name, result in results.items()}
    (first, (y, weights)), *others = ((k, v._rows) for k, v in found.items())  # noqa: SLF001
    for name, (other_y, other_weights) in others:
        is_same = other_y.shape == y.shape and np.allclose(other_y, y, 1e-4, 1e-6, equal_nan=True)
        if not (is_same and np.allclose(other_weights, weights)):
            raise ModelError(
                f"{first!r} and {name!r} were fitted to different rows or responses, so their "
                "densities cannot be compared. Drop the same rows from both. For log y, use "
                'family="lognormal", which keeps the units of y.'
            )
    counted = weights > 0
    weights = weights[counted]
    pointwise = np.array([each.pointwise[counted] for each in found.values()]) / weights
    gaps = pointwise - pointwise[np.argmax(pointwise @ weights)]
    columns = {
        "elpd": [each.elpd for each in found.values()],
        "elpd_diff": gaps @ weights,
        "diff_se": [standard_error(gap, weights) for gap in gaps],
        "weight": _stacking(pointwise, weights),
        "p_loo": [each.p_loo for each in found.values()],
        "ok": [each.diagnostics.ok for each in found.values()],
    }
    return pd.DataFrame(columns, list(found)).sort_values("elpd", ascending=False, kind="stable")


def _stacking(pointwise: np.ndarray, row_counts: np.ndarray) -> np.ndarray:
    """The weights of the mixture of models that predicts best, by expectation-maximisation."""
    densities = scipy.special.softmax(pointwise, 0)
    shares = np.full(len(densities), 1 / len(densities))
    for _ in range(_STACKING_STEPS):
        gains = densities @ (row_counts / (shares @ densities)) / row_counts.sum()
        if gains.max() < 1 + 1e-9:
            break
        shares = shares * gains
    return shares
