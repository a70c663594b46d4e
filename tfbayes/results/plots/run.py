"""Plots of how a run went."""

from typing import Any

import numpy as np
import pandas as pd

from tfbayes import options
from tfbayes.models.probe import constrained_log_prob
from tfbayes.models.problem import Problem
from tfbayes.prediction.plots import figures
from tfbayes.prediction.plots.figures import legend_entry
from tfbayes.results.draws import DrawSet
from tfbayes.results.plots.request import Request
from tfbayes.results.report import Report

OTHER_KINDS = ("forest", "pairs", "check", "effects", "components", "studies")
_MAX_POINTS = 4000
_MAX_CHAINS = 8
_SHADE = {"color": "0.92", "zorder": 0}


def run(draws: DrawSet, report: Report, kind: str | None, request: Request) -> Any:
    schema, history, names = draws.schema, report.history, request.names
    acceptance = history.get("acceptance_rate", draws.stats.get("acceptance_rate"))
    applies = {
        "density": True,
        "trace": draws.dependence == "markov",
        "acceptance": acceptance is not None,
        "history": "loss" in history,
    }
    kinds = [name for name, possible in applies.items() if possible]
    kinds = kinds if kind is None else [options.choice("kind", kind, [*kinds, *OTHER_KINDS])]
    panels: list[tuple] = []
    for index in range(min(schema.size, 6)) if names is None else schema.find(names):
        label = schema.label(index)
        panels += [(_density, draws, report.problem, index, request)] * ("density" in kinds)
        panels += [(_trace, draws.columns[..., index], label, request)] * ("trace" in kinds)
    panels += [(_acceptance, acceptance)] * ("acceptance" in kinds)
    traced = ("loss", "loc", "scale") if "history" in kinds else ()
    panels += [(_history, history, name) for name in traced if _curves(history, name)]
    columns = min(len(panels), 2)
    rows = -(-len(panels) // columns)
    axes = figures.panels(request.ax, len(panels), (5 * columns, 0.7 + 2.5 * rows), columns)
    for ax, (draw, *arguments) in zip(axes, panels, strict=True):
        draw(ax, *arguments)
    note = f"{request.percent} intervals are shaded." * bool({"density", "trace"} & {*kinds})
    return request.finish(axes, f"Posterior from {report.method}", note)


def _density(
    ax: Any, draws: DrawSet, problem: Problem | None, index: int, request: Request
) -> None:
    values = draws.schema.to_columns(draws.equally_weighted(50_000))[:, index]
    ax.set(xlabel=draws.schema.label(index), ylabel="density")
    low, high = np.quantile(values, [0.001, 0.999])
    if not low < high:
        ax.axvline(low)
        return
    # A histogram, since a smoothed density shows mass that is not there at the ends.
    bins = int(np.clip(2 * len(values) ** (1 / 3), 5, 60))
    counts, edges = np.histogram(values.astype(np.float64), bins, (float(low), float(high)))
    ax.stairs(counts / len(values) / np.diff(edges), edges, fill=True, alpha=0.5, label="draws")
    ax.axvspan(*np.quantile(values, request.levels), **_SHADE)
    if problem is not None and problem.layout.schema.size == 1:
        # Wider than the draws, so that mass which they missed shows.
        grid = np.linspace(2 * low - high, 2 * high - low, 1024)
        exact = np.exp((log_prob := constrained_log_prob(problem, grid)) - log_prob.max())
        shown = (exact > 1e-3) | ((grid >= low) & (grid <= high))
        ax.plot(grid, exact / np.trapezoid(exact, grid), "k", linewidth=1.2, label="target")
        ax.set_xlim(grid[shown][[0, -1]])
        ax.legend()


def _thinned(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    steps = np.arange(0, values.shape[-1], max(1, values.shape[-1] // _MAX_POINTS))
    return steps, values[..., steps]


def _trace(ax: Any, values: np.ndarray, label: str, request: Request) -> None:
    steps, shown = _thinned(values[:_MAX_CHAINS])
    ax.plot(steps, shown.T, linewidth=0.5, alpha=0.7)
    ax.axhspan(*np.quantile(values, request.levels), **_SHADE)
    ax.set(xlabel="draw", ylabel=label)


def _acceptance(ax: Any, values: np.ndarray) -> None:
    ax.plot(*_thinned(values if values.ndim == 1 else values[0]), ".", markersize=2, alpha=0.5)
    ax.axhline(values.mean(), color="k", linewidth=1, label=f"mean {values.mean():.3f}")
    unit = "candidate" if values.ndim == 1 else "step of the first chain"
    ax.set(xlabel=unit, ylabel="acceptance probability", ylim=(-0.03, 1.03))
    ax.legend(loc="lower right")


def _curves(history: dict[str, np.ndarray], name: str) -> list[str]:
    return [key for key in history if key.split("[")[0] == name][:6]


def _history(ax: Any, history: dict[str, np.ndarray], name: str) -> None:
    curves = _curves(history, name)
    for key in curves:
        ax.plot(*_thinned(history[key]), linewidth=0.8, label=legend_entry(key[len(name) + 1 : -1]))
    if name == "loss":
        smooth = pd.Series(history[name]).rolling(max(1, len(history[name]) // 40), 1, True).mean()
        ax.plot(*_thinned(smooth.to_numpy()), "k", linewidth=1.2)
    ax.set(xlabel="step", ylabel=name if name == "loss" else f"{name} (unconstrained)")
    if len(curves) > 1:
        ax.legend(fontsize="small")
