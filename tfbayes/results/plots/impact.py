"""The three panels of an impact: observed against predicted, their difference, and its sum."""

from typing import Any

import numpy as np

from tfbayes.errors import ModelError
from tfbayes.prediction.plots.figures import panels
from tfbayes.results.plots.request import Request
from tfbayes.results.report import Report

_MOST_TICKS = 12


def impact(effects: np.ndarray, report: Report, request: Request) -> Any:
    """`effects` are draws of the pointwise effect, as [draw, row]."""
    history = report.history
    if effects.ndim > 2:
        raise ModelError('This plot needs a y of one number a row. Use plot("forest").')
    times = history.get("times", np.arange(effects.shape[1]))
    times = history["microseconds"].astype("M8[us]") if "microseconds" in history else times
    order = np.argsort(times, stable=True)
    times, observed, effects = times[order], history["observed"][order], effects[:, order]
    shown = {
        "observed and predicted": observed - effects,
        "pointwise effect": effects,
        "cumulative effect": effects.cumsum(1),
    }
    axes, marker = panels(request.ax, 3, (8, 7.5)), "o" if len(times) == 1 else ""
    for ax, (name, draws) in zip(axes, shown.items(), strict=True):
        ax.fill_between(times, *np.quantile(draws, request.levels, 0), alpha=0.25, linewidth=0)
        ax.plot(times, draws.mean(0), "--", marker=marker, color="C0", label="predicted")
        ax.set(ylabel=name)
        ax.tick_params(labelbottom=ax is axes[-1])
        if history.keys() == {"observed"}:
            step, labels = -(-len(times) // _MOST_TICKS), report.schema.coordinates["pointwise"]
            ax.set_xticks(times[::step], labels[::step])
    axes[0].plot(times, observed, marker=marker, color="k", label="observed")
    axes[0].legend(frameon=False)
    for ax in axes[1:]:
        ax.axhline(0, color="0.5", linewidth=0.8)
    return request.finish(axes, f"Impact, with {request.percent} intervals")
