"""The predictive mean along one column, with its credible band and the interval for a new `y`."""

import itertools
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import scipy.special

from tfbayes import options
from tfbayes.data import picking
from tfbayes.errors import ModelError
from tfbayes.likelihoods.observations import NamesOfY
from tfbayes.prediction.forecast import Moments
from tfbayes.prediction.plots.figures import finish, legend_entry, panels, percent, share_y

_MOST_GROUPS, _MOST_NAMED, _MOST_IN_A_LEGEND, _LEAST_IN_A_SERIES = 60, 10, 6, 8


class Shown(NamedTuple):
    """A prediction at `x`. Only numbers have an `interval`, which has the probability `prob`."""

    x: Any
    moments: Moments
    interval: tuple[np.ndarray, np.ndarray] | None
    prob: float


class _Curves(NamedTuple):
    """Rows in the order of their positions, by the value of the columns that are `named`."""

    rows: dict[str, np.ndarray]
    is_joined: bool
    named: str = ""


def plot(shown: Shown, along: Any, by: Any, names: NamesOfY, given: Any) -> Any:
    mean = shown.moments.mean.reshape(len(shown.moments.mean), -1)
    positions, label = _positions(shown.x, along, mean[:, 0])
    order = np.argsort(positions, kind="stable")

    def curves_of(rows: np.ndarray) -> _Curves:
        return _curves(shown.x, positions, mean[:, 0], rows)

    groups, named = ({"": order}, "") if by is None else _split(shown.x, by, order)
    by_panel = {f"{named} = {k}" * bool(named): curves_of(rows) for k, rows in groups.items()}
    is_simple = mean.shape[1] == 1 and all(len(each.rows) == 1 for each in by_panel.values())
    if named and is_simple and len(groups) <= _MOST_IN_A_LEGEND and np.size(given) == 1:
        by_panel = {"": _Curves(groups, all(each.is_joined for each in by_panel.values()), named)}
    across = int(np.ceil(len(by_panel) ** 0.5))
    size = max(1 + 2.6 * across, 7), max(0.8 + 2 * -(-len(by_panel) // across), 4)
    axes = panels(given, len(by_panel), size, across)
    for ax, (title, curves) in zip(axes, by_panel.items(), strict=True):
        _draw(ax, shown, positions, curves, names)
        ax.set(xlabel=label, ylabel="probability" if shown.interval is None else names.response)
        if title:
            ax.set_title(title, fontsize="medium")
    named = next(iter(by_panel.values())).named
    if len(axes) > 1:
        share_y(axes, across)
    if len(axes) > 1 and given is None:
        axes[0].figure.legend(
            *axes[0].get_legend_handles_labels(),
            title=named or None,
            loc="outside upper center",
            ncols=4,
            frameon=False,
        )
    else:
        axes[0].legend(title=named or None, fontsize="small", title_fontsize="small")
    finish(axes, given is None)
    return axes[0] if len(axes) == 1 else np.array(axes)


def _draw(ax: Any, shown: Shown, positions: np.ndarray, curves: _Curves, names: NamesOfY) -> None:
    _, moments, interval, prob = shown
    mean, count = moments.mean.reshape(len(positions), -1), len(curves.rows)
    band = _mean_band(mean, moments.epistemic.reshape(mean.shape), prob, interval is not None)
    shaded = [(f"{percent(prob)} for the mean", 0.35 if count == 1 else 0.5 / count**0.7, band)]
    if interval is not None and count == 1:
        shaded.insert(0, (f"{percent(prob)} of new {names.response}", 0.15, list(interval)))
    lines = itertools.product(enumerate(curves.rows.items()), range(min(mean.shape[1], 10)))
    for place, ((number, (group, rows)), output) in enumerate(lines):
        at, colour = positions[rows], f"C{place if mean.shape[1] == 1 else output}"
        if at.dtype.kind in "OU" and count > 1:  # Side by side within each category.
            levels = pd.Index(np.unique(positions))
            at = levels.get_indexer(at) + 0.8 * ((number + 0.5) / count - 0.5)
            ax.set_xticks(range(len(levels)), levels)
        for name, alpha, bounds in shaded:
            low, high = (each.reshape(mean.shape)[rows, output] for each in bounds)
            style = {"color": colour, "alpha": alpha, "label": "_" * bool(place) + name}
            if curves.is_joined:
                ax.fill_between(at, low, high, linewidth=0, **style)
            elif at.dtype.kind in "OU":
                ax.bar(at, high - low, 0.2, low, **style)
            else:
                width = min(12, max(1, 150 / len(set(at)) / count))
                ax.vlines(at, low, high, linewidth=width, **style)
        name = legend_entry(group) or "mean"
        is_named = count <= _MOST_NAMED or not place
        if mean.shape[1] > 1:
            name = f"class {names.of_class(output)}" if interval is None else f"output {output}"
            is_named = place < mean.shape[1]
        elif count > _MOST_NAMED:
            name = f"a line for each of {count}"
        marker = "-" if curves.is_joined and len(at) > 1 else "o" if len(at) < 50 else "."
        ax.plot(at, mean[rows, output], marker, color=colour, label="_" * (not is_named) + name)
    ax.use_sticky_edges = False


def _split(x: Any, by: Any, order: np.ndarray) -> tuple[dict[str, np.ndarray], str]:
    column = picking.one_a_row(x, by, len(order), "by").iloc[order]
    found = column.groupby(column, observed=True).indices
    if len(found) > _MOST_GROUPS:
        raise ModelError(f"by has {len(found):,} values, too many to plot. Predict at fewer.")
    named = "group" if column.name is None else str(column.name)
    return {picking.text_of(value): order[rows] for value, rows in found.items()}, named


def _curves(x: Any, positions: np.ndarray, mean: np.ndarray, rows: np.ndarray) -> _Curves:
    """Join sorted rows as a series, or as groups in which the mean is smooth, if possible."""

    def is_curve(rows: np.ndarray) -> bool:
        rises = np.diff(mean[rows])
        is_move = np.abs(rises) > 1e-4 * np.ptp(mean)
        turns = np.sum(np.diff(np.sign(rises[is_move])) != 0)
        is_tied = positions[rows][1:] == positions[rows][:-1]
        return turns <= max(len(rows) / 4, 4) and not is_move[is_tied].any()

    # Categories have nothing between them to join up.
    if (is_category := positions.dtype.kind in "OU") or is_curve(rows):
        return _Curves({"": rows}, not is_category)
    gaps = np.diff(positions[rows]).astype(float)
    may_be_series = len(rows) >= _LEAST_IN_A_SERIES and gaps.min() > 0
    if may_be_series and positions.dtype.kind in "mM":
        return _Curves({"": rows}, True)
    frame = x.iloc[rows] if isinstance(x, pd.DataFrame) else pd.DataFrame()
    counts = {k: v.nunique() for k, v in frame.items() if not np.array_equal(v, positions[rows])}
    most = min(_MOST_GROUPS, len(rows) / 2)
    few = sorted((k for k in counts if 1 < counts[k] <= most), key=counts.__getitem__)
    for names in [*itertools.combinations(few, 1), *itertools.combinations(few[:6], 2)]:
        grouped = frame.groupby([*names], observed=True)
        if grouped.ngroups <= most and all(is_curve(rows[k]) for k in grouped.indices.values()):
            if may_be_series and _is_cycle(grouped.ngroup().to_numpy()):
                return _Curves({"": rows}, True)
            keys = (k if isinstance(k, tuple) else (k,) for k in grouped.indices)
            labels = (", ".join(map(picking.text_of, key)) for key in keys)
            groups = {k: rows[v] for k, v in zip(labels, grouped.indices.values(), strict=True)}
            return _Curves(groups, True, ", ".join(map(str, names)))
    is_regular = may_be_series and np.mean(np.abs(gaps / np.median(gaps) - 1) < 0.15) > 0.8
    return _Curves({"": rows}, bool(is_regular))


def _is_cycle(codes: np.ndarray) -> bool:
    """Whether three or more groups mostly follow one another in a fixed order, as months do."""
    codes = codes[np.r_[True, np.diff(codes) != 0]]
    successions = pd.crosstab(codes[:-1], codes[1:]).to_numpy()
    return codes.max() >= 2 and successions.max(1).sum() > 0.8 * successions.sum()


def _positions(x: Any, along: Any, mean: np.ndarray) -> tuple[np.ndarray, str]:
    names = picking.column_names(x)
    if picking.is_name(along):
        if along not in names:
            hint = options.suggestion(along, names)
            raise ModelError(f"along={along!r} is not a column of x.{hint}")
        return _plottable(picking.column(x, along)), along if isinstance(along, str) else "x"
    if along is not None:
        if np.size(along) != len(mean):
            raise ModelError(f"along must have one value for each of the {len(mean)} rows.")
        return np.ravel(along), "x"
    varying = (name for name in names if picking.column(x, name).nunique() > 1)
    if len(first := list(itertools.islice(varying, 2))) == 1 and picking.is_name(first[0]):
        return _positions(x, first[0], mean)
    return np.argsort(np.argsort(mean)), "rows, in the order of their means"


def _plottable(column: pd.Series) -> np.ndarray:
    if isinstance(column.dtype, pd.DatetimeTZDtype):
        return column.dt.tz_localize(None).to_numpy()
    return np.asarray(column.astype(str) if column.dtype.kind == "b" else column)


def _mean_band(mean: np.ndarray, variance: np.ndarray, prob: float, numeric: bool) -> list:
    """The central interval of the normal with these moments or, for a probability, the beta."""
    levels = np.array([1 - prob, 1 + prob]) / 2
    if numeric:
        return [mean + scipy.special.ndtri(level) * np.sqrt(variance) for level in levels]
    with np.errstate(all="ignore"):
        size = np.clip(mean * (1 - mean) / variance - 1, 1e-3, 1e9)
        bounds = [scipy.special.betaincinv(mean * size, (1 - mean) * size, q) for q in levels]
    return [np.where(np.isnan(bound), mean, bound) for bound in bounds]
