"""Plots of a prediction, and the figures of all plots. matplotlib is imported on first use."""

import itertools
from typing import Any

import numpy as np
import pandas as pd
import scipy.special

from tfbayes.errors import ModelError
from tfbayes.likelihoods.observations import NamesOfY
from tfbayes.prediction.forecast import Moments

_MOST_GROUPS, _MOST_NAMED = 60, 10


def subplots(size: tuple[float, float], down: int = 1, across: int = 1, **options: Any) -> Any:
    """A new figure, and its axes as a matrix."""
    import matplotlib.pyplot as plt

    return plt.subplots(down, across, figsize=size, squeeze=False, layout="constrained", **options)


def with_plain_labels(drawn: Any) -> Any:
    """Stop matplotlib from typesetting the text between two $, in axes or in a whole figure."""
    axes = drawn.axes if isinstance(drawn.axes, list) else [drawn]
    for ax in axes:
        legend = ax.get_legend().get_texts() if ax.get_legend() else []
        ticks = [*ax.get_xticklabels(), *ax.get_yticklabels()]
        for text in (ax.xaxis.label, ax.yaxis.label, *ticks, *legend):
            if "$" in text.get_text() and "\\mathdefault" not in text.get_text():  # A log axis's.
                text.set_parse_math(False)
    return drawn


def legend_entry(label: str) -> str:
    """A legend leaves out a label that starts with an underscore."""
    return " " * label.startswith("_") + label


def bands(
    x: Any, moments: Moments, interval: Any, along: Any, prob: float, names: NamesOfY, ax: Any
) -> Any:
    """Draw the mean, its credible band and, for numbers, the predictive `interval` of `y`."""
    ax = ax or subplots((7, 4))[1].item()
    mean = moments.mean.reshape(len(moments.mean), -1)
    positions, label = _positions(x, along, mean[:, 0])
    numeric, spread = interval is not None, moments.epistemic.reshape(mean.shape)
    # Categories have nothing between them to join up.
    groups = None if positions.dtype.kind in "OU" else _smooth_groups(x, positions, mean[:, 0])
    curves = groups or {"": np.argsort(positions, kind="stable")}
    opacity = 0.35 if len(curves) == 1 else 0.5 / len(curves) ** 0.7
    shaded = [(f"{prob:.0%} for the mean", opacity, _mean_band(mean, spread, prob, numeric))]
    if numeric and len(curves) == 1:
        shaded.insert(0, (f"{prob:.0%} of new {names.response}", 0.15, interval))
    lines = itertools.product(curves.items(), range(min(mean.shape[1], 10)))
    for place, ((group, rows), output) in enumerate(lines):
        at, colour = positions[rows], f"C{place if mean.shape[1] == 1 else output}"
        for name, alpha, bounds in shaded:
            low, high = (each.reshape(mean.shape)[rows, output] for each in bounds)
            style = {"color": colour, "alpha": alpha, "label": "_" * bool(place) + name}
            if groups:
                ax.fill_between(at, low, high, linewidth=0, **style)
            elif at.dtype.kind in "OU":
                ax.bar(at, high - low, 0.2, low, **style)
            else:
                ax.vlines(at, low, high, linewidth=min(12, max(1, 150 / len(set(at)))), **style)
        name = legend_entry(group) or "mean"
        if mean.shape[1] > 1:
            name = f"output {output}" if numeric else f"class {names.of_class(output)}"
        is_named = place < mean.shape[1] if mean.shape[1] > 1 else len(curves) <= _MOST_NAMED
        marker = "-" if groups and len(at) > 1 else "o" if len(at) < 50 else "."
        ax.plot(at, mean[rows, output], marker, color=colour, label="_" * (not is_named) + name)
    ax.use_sticky_edges = False
    ax.set(xlabel=label, ylabel=names.response if numeric else "probability")
    ax.legend()
    return with_plain_labels(ax)


def _smooth_groups(x: Any, positions: np.ndarray, mean: np.ndarray) -> dict[str, np.ndarray] | None:
    """Split the rows into named, sorted groups in which the mean is smooth, if possible."""

    def is_curve(rows: np.ndarray) -> bool:
        rises = np.diff(mean[rows])
        is_move = np.abs(rises) > 1e-4 * np.ptp(mean)
        turns = np.sum(np.diff(np.sign(rises[is_move])) != 0)
        return turns <= max(len(rows) / 4, 4) and not is_move[np.diff(positions[rows]) == 0].any()

    order = np.argsort(positions, kind="stable")
    if positions.dtype.kind not in "iuf" or is_curve(order):
        return {"": order}
    frame = x.iloc[order] if isinstance(x, pd.DataFrame) else pd.DataFrame()
    counts = {k: v.nunique() for k, v in frame.items() if not np.array_equal(v, positions[order])}
    most = min(_MOST_GROUPS, len(mean) / 2)
    few = sorted((k for k in counts if 1 < counts[k] <= most), key=counts.__getitem__)
    for names in [*itertools.combinations(few, 1), *itertools.combinations(few[:6], 2)]:
        found = frame.groupby([*names], observed=True).indices
        groups = {
            f"{', '.join(map(str, names))} = {', '.join(map(str, np.ravel(k)))}": order[v]
            for k, v in found.items()
        }
        if len(groups) <= most and all(map(is_curve, groups.values())):
            return groups
    return None


def _mean_band(mean: np.ndarray, variance: np.ndarray, prob: float, numeric: bool) -> list:
    """The central interval of the normal with these moments or, for a probability, the beta."""
    levels = np.array([1 - prob, 1 + prob]) / 2
    if numeric:
        return [mean + scipy.special.ndtri(level) * np.sqrt(variance) for level in levels]
    with np.errstate(all="ignore"):
        size = np.clip(mean * (1 - mean) / variance - 1, 1e-3, 1e9)
        bounds = [scipy.special.betaincinv(mean * size, (1 - mean) * size, q) for q in levels]
    return [np.where(np.isnan(bound), mean, bound) for bound in bounds]


def _positions(x: Any, along: Any, mean: np.ndarray) -> tuple[np.ndarray, str]:
    if isinstance(along, str):
        if not isinstance(x, pd.DataFrame | dict) or along not in x:
            raise ModelError(f"along={along!r} is not a column of x.")
        return np.asarray(x[along]), along
    if along is not None:
        if np.size(along) != len(mean):
            raise ModelError(f"along must have one value for each of the {len(mean)} rows.")
        return np.ravel(along), "x"
    if isinstance(x, pd.DataFrame | pd.Series) or (hasattr(x, "shape") and len(x.shape) <= 2):
        frame = pd.DataFrame(x if isinstance(x, pd.DataFrame | pd.Series) else np.asarray(x))
        varying = frame.columns[frame.nunique() > 1]
        if len(varying) == 1:
            return frame[varying[0]].to_numpy(), varying[0] if isinstance(varying[0], str) else "x"
    return np.argsort(np.argsort(mean)), "rows, in the order of their means"


def reliability(counts: np.ndarray, claimed: np.ndarray, found: np.ndarray, ax: Any) -> Any:
    ax = _with_diagonal(ax, "confidence in the likeliest class", "share that is right")
    error = 2 * np.sqrt(claimed * (1 - claimed) / counts)
    ax.errorbar(claimed, found, error, fmt="o-", capsize=2, label="bins, ± 2 sd of chance")
    ax.legend(loc="upper left")
    return ax


def coverage(levels: np.ndarray, covered: dict[str, list[float]], ax: Any) -> Any:
    ax = _with_diagonal(ax, "probability of the interval", "share of y inside it")
    for place, (name, shares) in enumerate(covered.items()):
        ax.plot(levels, shares, "o-", linewidth=1 if place else 2.5, markersize=3, label=name)
    ax.legend(loc="upper left")
    return ax


def _with_diagonal(ax: Any, xlabel: str, ylabel: str) -> Any:
    ax = ax or subplots((5, 5))[1].item()
    ax.plot([0, 1], [0, 1], color="0.6", linestyle="--", linewidth=1, label="calibrated")
    ax.set(xlabel=xlabel, ylabel=ylabel, xlim=(0, 1.02), ylim=(0, 1.02))
    return ax
