"""Calibration plots: what a prediction claims, against how often that is so."""

from typing import Any

import numpy as np
import scipy.special

from tfbayes.prediction.plots.figures import finish, panels, percent


def reliability(
    counts: np.ndarray, claimed: np.ndarray, found: np.ndarray, prob: float, given: Any
) -> Any:
    ax = _with_diagonal(given, "confidence in the likeliest class", "share that is right")
    label = f"bins, ± {percent(prob)} of chance"
    ax.errorbar(claimed, found, _by_chance(claimed, counts, prob), fmt="o-", capsize=2, label=label)
    ax.legend(loc="upper left")
    finish([ax], given is None)
    return ax


def coverage(
    levels: np.ndarray, covered: dict[str, np.ndarray], count: int, prob: float, given: Any
) -> Any:
    ax = _with_diagonal(given, "probability of the interval", "share of y inside it")
    for place, (name, shares) in enumerate(covered.items()):
        ax.plot(levels, shares, "o-", linewidth=1 if place else 2.5, markersize=3, label=name)
    grid = np.linspace(0, 1, 101)
    error, label = _by_chance(grid, count, prob), f"{percent(prob)} of chance, for all rows"
    ax.fill_between(grid, grid - error, grid + error, color="0.9", zorder=0, label=label)
    ax.legend(loc="upper left")
    finish([ax], given is None)
    return ax


def _by_chance(shares: np.ndarray, counts: Any, prob: float) -> np.ndarray:
    return scipy.special.ndtri((1 + prob) / 2) * np.sqrt(shares * (1 - shares) / counts)


def _with_diagonal(given: Any, xlabel: str, ylabel: str) -> Any:
    (ax,) = panels(given, 1, (5, 5))
    ax.plot([0, 1], [0, 1], color="0.6", linestyle="--", linewidth=1, label="calibrated")
    ax.set(xlabel=xlabel, ylabel=ylabel, xlim=(0, 1.02), ylim=(0, 1.02))
    return ax
