"""Each term or component along the rows' times, in a panel of its own."""

from typing import Any

import numpy as np
import pandas as pd

from tfbayes import options
from tfbayes.errors import ModelError
from tfbayes.prediction.plots.figures import panels
from tfbayes.prediction.predictor import Fitted, Predictor
from tfbayes.results.answers.components import components as table_of
from tfbayes.results.plots.request import Request

_MOST_PANELS, _FEW_ROWS = 8, 2000


def components(predictor: Predictor, fitted: Fitted, request: Request) -> Any:
    table = table_of(predictor, fitted, None, float(np.ptp(request.levels)))
    known = table.index.unique("component").tolist()
    chosen = known[:_MOST_PANELS] if request.names is None else [*np.ravel(request.names)]
    if unknown := [name for name in chosen if name not in known] or not chosen:
        hint = options.suggestion(np.ravel(unknown)[0], known)
        raise ModelError(f"names must be among the components, {known}.{hint}")
    known_times = predictor.times()
    times = (
        pd.Series(range(len(table) // len(known)), name="row")
        if known_times is None
        else known_times
    )
    order = np.argsort(times.to_numpy(), stable=True)
    along = times.dt.to_timestamp() if isinstance(times.dtype, pd.PeriodDtype) else times
    along, axes = (
        along.to_numpy()[order],
        panels(request.ax, len(chosen), (8, 1 + 1.7 * len(chosen)), 1),
    )
    for ax, name in zip(axes, chosen, strict=True):
        mean, _, low, high = table.loc[name].to_numpy()[order].T
        if times.is_unique and known_times is not None:
            ax.fill_between(along, low, high, alpha=0.3, linewidth=0)
            ax.plot(along, mean, linewidth=1.2 if len(times) < _FEW_ROWS else 0.4)
        else:  # Rows of several series, or of none, are not joined up.
            ax.vlines(along, low, high, alpha=0.15)
            ax.plot(along, mean, ".", markersize=3)
        ax.set_title(name, fontsize="medium", loc="left")
    axes[-1].set_xlabel(str(times.name))
    return request.finish(axes, f"Components, with {request.percent} intervals")
