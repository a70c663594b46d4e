"""The plot of a prediction. matplotlib is imported when it is first drawn."""

import itertools
from typing import Any

import numpy as np
import pandas as pd
import scipy.special

from tfbayes.errors import ModelError
from tfbayes.likelihoods.observations import NamesOfY
from tfbayes.prediction.forecast import Moments

_MOST_GROUPS, _MOST_NAMED = 60, 10


def bands(
    x: Any, moments: Moments, interval: Any, along: Any, prob: float, names: NamesOfY, ax: Any
) -> Any:
    """The mean, with a band for it and the `interval` of a new `y`, which classes lack."""
    import matplotlib.pyplot as plt

    ax = ax or plt.subplots(figsize=(7, 4), layout="constrained")[1]
    mean = moments.mean.reshape(len(moments.mean), -1)
    positions, label = _positions(x, along, mean[:, 0])
    numeric, spread = interval is not None, moments.epistemic.reshape(mean.shape)
    shaded = [(f"{prob:.0%} of new {names.response}", 0.15, interval)] if numeric else []
    shaded.append((f"{prob:.0%} for the mean", 0.35, _mean_band(mean, spread, prob, numeric)))
    # Categories have nothing between them to join up.
    groups = None if positions.dtype.kind in "OU" else _smooth_groups(x, positions, mean[:, 0])
    order = np.argsort(positions, kind="stable")
    curves = groups or {"": order}
    shaded = (
        shaded if len(curves) == 1 else [(*shaded[-1][:1], 0.5 / len(curves) ** 0.7, shaded[-1][2])]
    )
    for place, ((group, rows), output) in enumerate(
        itertools.product(curves.items(), range(min(mean.shape[1], 10)))
    ):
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
        name = group or "mean"
        if mean.shape[1] > 1:
            name = f"output {output}" if numeric else f"class {names.of_class(output)}"
        is_named = place < mean.shape[1] if mean.shape[1] > 1 else len(curves) <= _MOST_NAMED
        marker = "-" if groups and len(at) > 1 else "o" if len(at) < 50 else "."
        ax.plot(at, mean[rows, output], marker, color=colour, label="_" * (not is_named) + name)
    ax.use_sticky_edges = False
    ax.set(xlabel=label, ylabel=names.response if numeric else "probability")
    ax.legend()
    return ax


def _smooth_groups(x: Any, positions: np.ndarray, mean: np.ndarray) -> dict[str, np.ndarray] | None:
    """Sets of rows, by name and in order, in each of which the mean is a curve and not a saw."""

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
    few = sorted(
        (k for k in counts if 1 < counts[k] <= min(_MOST_GROUPS, len(mean) / 2)),
        key=counts.__getitem__,
    )
    for names in [*itertools.combinations(few, 1), *itertools.combinations(few[:6], 2)]:
        found = frame.groupby([*names], observed=True).indices
        groups = {
            f"{', '.join(map(str, names))} = {', '.join(map(str, np.ravel(k)))}": order[v]
            for k, v in found.items()
        }
        if len(groups) <= min(_MOST_GROUPS, len(mean) / 2) and all(map(is_curve, groups.values())):
            return groups
    return None


def _mean_band(mean: np.ndarray, variance: np.ndarray, prob: float, numeric: bool) -> list:
    """From the normal with these moments or, for a probability, the beta."""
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
    import matplotlib.pyplot as plt

    ax = ax or plt.subplots(figsize=(5, 5), layout="constrained")[1]
    ax.plot([0, 1], [0, 1], color="0.6", linestyle="--", linewidth=1, label="calibrated")
    ax.set(xlabel=xlabel, ylabel=ylabel, xlim=(0, 1.02), ylim=(0, 1.02))
    return ax
