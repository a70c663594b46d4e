"""`compare`: ranking models of the same rows by leave-one-out cross-validation."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import scipy.special

from tfbayes.assessment.loo import scored_rows, standard_error
from tfbayes.errors import ModelError

_STACKING_STEPS = 5000


def compare(results: Any) -> pd.DataFrame:
    """Results for the same rows and response, by name, with the best first.

    The columns are `elpd`, from `loo`; `elpd_diff`, which is 0 for the best and negative for the
    rest, and its standard error `diff_se`; the `weight` of each in the mixture that predicts best
    (stacking; Yao et al., 2018); `p_loo`; and `ok`, the verdict of its `loo`.
    """
    is_dict = isinstance(results, Mapping) and len(results) > 1
    if not (is_dict and all(hasattr(each, "loo") for each in results.values())):
        raise ModelError(
            'results must be a dict of at least two results, as in {"small": a, "big": b}.'
        )
    found = {name: result.loo() for name, result in results.items()}
    (first, (y, weights)), *others = ((name, scored_rows(each)) for name, each in found.items())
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
