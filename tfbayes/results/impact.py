"""The effect of an intervention, as what was observed less what was predicted without it.

Brodersen, Gallusser, Koehler, Remy and Scott (2015), "Inferring causal impact using Bayesian
structural time-series models".
"""

import numpy as np
import pandas as pd

from tfbayes.data.picking import text_of
from tfbayes.diagnostics.verdict import Diagnostics, announce
from tfbayes.models.parameters.schema import Schema
from tfbayes.prediction.predictive import RESULT_MAKERS
from tfbayes.results.posterior import Posterior
from tfbayes.results.report import Report


def impact(
    observed: np.ndarray, draws: np.ndarray, index: pd.Index, verdict: Diagnostics
) -> Posterior:
    """`draws` are joint over the rows. Entries that are NaN in `observed` do not count."""
    counts = ~np.isnan(observed)
    effects, predicted = np.where(counts, observed - draws, 0), np.where(counts, draws, 0).sum(1)
    total = effects.sum(1)
    values = {"average": total / np.maximum(counts.sum(0), 1), "total": total}
    if predicted.all():  # Rare counts can sum to 0, and then have no relative change.
        values["relative"] = total / predicted
    values["pointwise"] = effects
    labels = [[*map(text_of, index)], *[None] * (observed.ndim - 1)]
    schema = Schema({name: each.shape[1:] for name, each in values.items()}, False)
    history = {"observed": observed, **_times(index)}
    report = Report(
        "impact", schema.labelled({"pointwise": labels}), None, None, {}, verdict, None, history
    )
    found = Posterior(report, {name: each[None] for name, each in values.items()})
    if found.diagnostics != verdict:
        announce(found.diagnostics)
    return found


def _times(index: pd.Index) -> dict[str, np.ndarray]:
    """The rows' labels as numbers for the plot, if they are dates or numbers."""
    index = index.to_timestamp() if isinstance(index, pd.PeriodIndex) else index
    if isinstance(index, pd.DatetimeIndex):
        return {"microseconds": index.tz_localize(None).as_unit("us").asi8}
    return {"times": index.to_numpy(float)} if index.dtype.kind in "iuf" else {}


RESULT_MAKERS["impact"] = impact
