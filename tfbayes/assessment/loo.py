"""Leave-one-out cross-validation by Pareto-smoothed importance sampling, and ranking models by it.

Vehtari, Gelman and Gabry (2017), "Practical Bayesian model evaluation using leave-one-out
cross-validation and WAIC".
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import scipy.special

from tfbayes.assessment import psis
from tfbayes.diagnostics import checks
from tfbayes.diagnostics.verdict import Diagnostics, Doubt, announce, combined, extended
from tfbayes.errors import ModelError

NUM_DRAWS = 4000
_MAX_PARETO_K = 0.7
_STACKING_STEPS = 5000


class Scored(NamedTuple):
    """What a model's pointwise scores are of. Models can be ranked only if all of it agrees."""

    y: np.ndarray  # In the user's units.
    weights: np.ndarray
    sides: np.ndarray  # 1 or -1 for a censored row, and otherwise 0.
    is_probability: np.ndarray  # For each value of `y`, or else it has a density.
    soft_labels: np.ndarray
    units: np.ndarray | None = None  # Each row's group, if whole groups were held out.
    spans: np.ndarray | None = None  # Each row's span of time, if only earlier ones predicted it.
    is_by_folds: bool = False  # Whether a weighted row was held out whole, and not one copy of it.
    is_by_blocks: bool = False  # Whether a fold's rows were scored together, and share the score.


class Assessable(ABC):
    """What `compare` takes. `_scored` is quick, so that a mismatch is found before `loo` runs."""

    @abstractmethod
    def loo(self) -> "LeaveOneOut": ...

    @abstractmethod
    def _scored(self) -> Scored: ...


@dataclass(frozen=True, repr=False, eq=False)
class LeaveOneOut(Assessable):
    """How well a model predicts each row from the others. `loo` and `cross_validate` make it.

    Attributes:
        elpd: The sum of `pointwise`: the expected log predictive density. Higher is better.
        standard_error: The standard error of `elpd`.
        p_loo: The effective number of parameters.
        pointwise: Each row's log density given the other rows, times any weight that it has.
        pareto_k: The Pareto k of each row. Above 0.7, the row's value cannot be trusted. It is 0
            for a row that was held out of a refit.
        diagnostics: The result's verdict, with the check of `pareto_k` added.
    """

    elpd: float
    standard_error: float
    p_loo: float
    pointwise: pd.Series
    pareto_k: pd.Series
    diagnostics: Diagnostics
    _rows: Scored

    def loo(self) -> "LeaveOneOut":
        return self

    def _scored(self) -> Scored:
        return self._rows

    def __repr__(self) -> str:
        scores = f"elpd={self.elpd:,.1f} ± {self.standard_error:,.1f}, p_loo={self.p_loo:,.1f}"
        return f"LeaveOneOut({scores}, {len(self.pointwise):,} rows)\n{self.diagnostics}"


def standard_error(values: np.ndarray, weights: np.ndarray, units: np.ndarray | None) -> float:
    """The standard error of the sum of `weights` copies of each value, clustered by any `units`."""
    offsets = values - np.average(values, weights=weights)
    if units is None:
        return float(np.sqrt(weights @ np.square(offsets)))
    count = len(np.unique(units[weights > 0]))
    return float(
        np.linalg.norm(np.bincount(units, weights * offsets)) * (count / (count - 1)) ** 0.5
    )


def flagged(pareto_k: np.ndarray) -> np.ndarray:
    return ~(pareto_k <= _MAX_PARETO_K)


def reweighted(pointwise: Iterable[np.ndarray], weights: np.ndarray) -> np.ndarray:
    """The values of `psis.left_out`, from parts [draw, row] of the log likelihood of one copy."""
    parts, done = [], 0
    for part in pointwise:
        terms, done = part.T, done + part.shape[1]
        # A row that stands for several loses one copy.
        parts.append(psis.left_out(terms, np.minimum(weights[done - len(terms) : done], 1)))
    return np.where(weights > 0, np.concatenate(parts, 1), 0)


def assembled(
    values: np.ndarray, rows: Scored, index: pd.Index, verdict: Diagnostics, of_refits: Diagnostics
) -> LeaveOneOut:
    """`values` are as `psis.left_out` gives them. The first `verdict` has been announced."""
    (outside, inside, pareto_k), weights = values, rows.weights
    pareto_k = pd.Series(pareto_k, index, name="pareto_k")
    own = extended(of_refits, _unreliable(pareto_k) + checks.finite({"A row's elpd": outside}))
    announce(own)
    elpd, p_loo = float(weights @ outside), float(weights @ (inside - outside))
    by_row = pd.Series(weights * outside, index, name="elpd")
    error = standard_error(outside, weights, rows.units)
    return LeaveOneOut(elpd, error, p_loo, by_row, pareto_k, combined(verdict, own), rows)


def _unreliable(pareto_k: pd.Series) -> list[Doubt]:
    bad = pareto_k[flagged(pareto_k.to_numpy())].sort_values(ascending=False)
    sentence = (
        f"{len(bad):,} of {len(pareto_k):,} rows, such as {bad.index[:3].tolist()}, move the "
        "posterior too much to be left out by reweighting: their Pareto k is above "
        f"{_MAX_PARETO_K}, so elpd is too high. Refit without each, by loo(refit=True); if they "
        'are many, use cross_validate. Or use a family with heavier tails, as "student" has.'
    )
    return [Doubt("pareto_k", sentence)] if len(bad) else []


def compare(results: Any) -> pd.DataFrame:
    """Rank results for the same rows and response, given by name, with the best first.

    In place of a result it takes what `loo` or `cross_validate` gave.

    The columns are `elpd`, from `loo`; `elpd_diff`, which is 0 for the best and negative for the
    rest, and its standard error `diff_se`; the `weight` of each in the mixture that predicts best
    (stacking; Yao et al., 2018); `p_loo`; and `ok`, the verdict of its `loo`.

    A probability cannot be ranked against a density, so a model of counts or classes is compared
    only with others of the kind, and all models must censor the same rows.
    """
    is_dict = isinstance(results, Mapping) and len(results) > 1
    if not (is_dict and all(isinstance(each, Assessable) for each in results.values())):
        example = '{"small": a, "big": b}'
        raise ModelError(f"results must be a dict of at least two results, as in {example}.")
    (first, rows), *others = ((name, each._scored()) for name, each in results.items())  # noqa: SLF001
    for name, other in others:
        if fault := _difference(rows, other):
            raise ModelError(f"{first!r} and {name!r} cannot be compared: {fault}")
    found = {name: result.loo() for name, result in results.items()}
    for name, each in found.items():
        if not np.isfinite(each.elpd):
            raise ModelError(
                f"The elpd of {name!r} is {each.elpd}, so it cannot be ranked. Leave it out, or "
                "see which rows of its loo().pointwise are not finite."
            )
    weights = rows.weights
    counted = weights > 0
    weights, units = weights[counted], None if rows.units is None else rows.units[counted]
    pointwise = np.array([each.pointwise[counted] for each in found.values()]) / weights
    gaps = pointwise - pointwise[np.argmax(pointwise @ weights)]
    columns = {
        "elpd": [each.elpd for each in found.values()],
        "elpd_diff": gaps @ weights,
        "diff_se": [standard_error(gap, weights, units) for gap in gaps],
        "weight": _stacking(pointwise, weights),
        "p_loo": [each.p_loo for each in found.values()],
        "ok": [each.diagnostics.ok for each in found.values()],
    }
    return pd.DataFrame(columns, list(found)).sort_values("elpd", ascending=False, kind="stable")


def _difference(one: Scored, other: Scored) -> str | None:
    """Why two models' scores are not on one footing, and a remedy. None if they are."""

    def agree(a: np.ndarray, b: np.ndarray) -> bool:
        if a.shape != b.shape:
            return False
        # Rounding, as to float32, is allowed for. A shift that is small beside the mean is not.
        return np.allclose(a, b, 2e-6, 1e-4 * np.nanstd(a) if a.size else 0, equal_nan=True)

    if not (np.array_equal(one.units, other.units) and np.array_equal(one.spans, other.spans)):  # type: ignore[arg-type]
        return (
            "they hold rows out in different ways. Give cross_validate the same groups, or the "
            "same time and folds, for both."
        )
    if not all(agree(getattr(one, k), getattr(other, k)) for k in ("y", "weights", "soft_labels")):
        return (
            "they were fitted to different rows or responses. Drop the same rows from both. For "
            'log y, use family="lognormal", which keeps the units of y.'
        )
    if one.is_by_blocks != other.is_by_blocks:
        return (
            "one scores each row, and the other only whole folds, as its observed node does not "
            "split into rows. Write that node as a multivariate normal, or as independent rows."
        )
    if one.is_by_folds != other.is_by_folds and one.weights.max() > 1:
        return (
            "loo leaves out one copy of a weighted row, and cross_validate the whole row. Use the "
            "same for both."
        )
    counted = one.weights > 0
    if (one.sides != other.sides)[counted].any():
        return (
            "they do not censor the same rows, and a censored row has a probability where an "
            "observed one has a density. Give both the same censored."
        )
    if (one.is_probability != other.is_probability)[counted & (one.sides == 0)].any():
        return (
            "one gives y a probability and the other a density, which depends on the unit of y. "
            "Compare models of counts with one another, or round a continuous likelihood with "
            "tfd.QuantizedDistribution."
        )
    return None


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
