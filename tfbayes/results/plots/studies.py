"""The forest plot of a meta-analysis: each study, their mean, and a new study."""

from typing import Any

import numpy as np
import scipy.special

from tfbayes.errors import ModelError
from tfbayes.prediction.plots.figures import panels, wrapped
from tfbayes.prediction.predictor import Fitted, Predictor
from tfbayes.results.plots.request import Request

_MOST_STUDIES = 200


def studies(predictor: Predictor, fitted: Fitted, request: Request) -> Any:
    rows = predictor.observations.data
    is_known = isinstance(rows["x"], dict) and "known_sd" in rows["x"]
    if not is_known or len(rows["y"]) > _MOST_STUDIES or request.names is not None:
        raise ModelError(
            f'plot("studies") takes no names, and a regression with known_sd and up to '
            f'{_MOST_STUDIES} rows. Use plot("forest").'
        )
    table, factors, y = predictor.own_rows(), predictor.factors, rows["y"].numpy()
    levels, places = np.insert(request.levels, 1, 0.5), np.arange(len(y))
    labels = table[factors].astype(str).agg(", ".join, axis=1) if factors else table.index
    (ax,) = panels(request.ax, 1, (7, 2.2 + 0.3 * len(y)))

    def means(own: Predictor, x: Any) -> np.ndarray:
        return own.forecast(fitted, own.read(x)).mean_quantiles(levels)

    sds = rows["x"]["known_sd"].numpy()
    reach = scipy.special.ndtri(levels[-1]) * sds
    ax.hlines(places - 0.15, y - reach, y + reach, color="k", linewidth=1)
    ax.scatter(y, places - 0.15, 10 + 60 * (sds.min() / sds) ** 2, "k", "s", label="reported")
    low, middle, high = means(predictor, table)
    ax.hlines(places + 0.15, low, high, color="C0")
    ax.plot(middle, places + 0.15, "o", color="C0", markersize=4, label="given all studies")
    summaries, at = [], len(y) + 0.5
    if set(predictor.columns) <= set(factors):  # With moderators there is no one mean.
        low, middle, high = means(predictor.for_population(), table[:1])[:, 0]
        ax.fill([low, middle, high, middle], at + np.array([0, 0.3, 0, -0.3]), color="C0")
        ax.axvline(middle, color="0.3", linestyle="--", linewidth=0.8, zorder=0)
        summaries.append("Mean")
        if factors:
            new = table[:1].assign(**dict.fromkeys(factors, "\nnew"))
            low, _, high = means(predictor.for_groups("new"), new)[:, 0]
            ax.hlines(at + 1, low, high, color="C3", linewidth=3)
            summaries.append("A new study")
    ticks = np.r_[places, at + np.arange(len(summaries))]
    ax.set(yticks=ticks, yticklabels=[*map(wrapped, labels), *summaries])
    ax.set(ylim=(ticks[-1] + 0.8, -0.8), xlabel=predictor.observations.names.response)
    ax.legend()
    return request.finish([ax], f"The studies, with {request.percent} intervals")
