"""The forest plot: an interval for each value, in panels of like ones."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from tfbayes.errors import ModelError
from tfbayes.models.parameters.schema import LONE_NAME, Schema
from tfbayes.prediction.plots.figures import panels, percent, wrapped
from tfbayes.results.plots.request import Request

_MOST_ROWS, _MOST_TOGETHER = 200, 9
# An interval that is this many times narrower than its panel cannot be read there.
_MOST_NARROWING = 40
_LINE = 48


def forest(
    schema: Schema,
    chosen: list[int],
    quantiles: Callable[[np.ndarray], np.ndarray],
    centres: dict[int, float],
    request: Request,
    sort: bool,
) -> Any:
    """`quantiles` gives [level, chosen column]. `centres` are population levels that were added."""
    if len(chosen) > _MOST_ROWS:
        raise ModelError(f"A forest of {len(chosen):,} rows cannot be read. Pass fewer names.")
    inner = 0.5 if request.prob > 0.5 else request.prob / 2
    found = quantiles((1 + np.array([-request.prob, -inner, 0, inner, request.prob])) / 2)
    names = ["low", "inner_low", "middle", "inner_high", "high"]
    table = pd.DataFrame(found.T, chosen, names)
    parts = _panels(schema, table[~table.index.duplicated()])
    # An answer's long name goes under the axis, and not on every row.
    (name, shape), *_ = schema.shapes.items()
    common = name if schema.lone and shape and name != LONE_NAME else ""
    entry = slice(len(name) + 1, -1) if common else slice(None)
    labels = [[wrapped(schema.label(k)[entry], _LINE) for k in rows.index] for rows in parts]
    lines = [max(label.count("\n") for label in each) + 1 for each in labels]
    heights = [0.1 + (0.06 + 0.16 * n) * len(rows) for rows, n in zip(parts, lines, strict=True)]
    longest = min(max(len(label) for each in labels for label in each), _LINE)
    size = max(7, 4.5 + longest / 12), 0.7 + sum(heights) + 0.35 * len(parts)
    axes = panels(request.ax, len(parts), size, heights=heights)
    for ax, rows, own in zip(axes, parts, labels, strict=True):
        order = np.argsort(-rows["middle"].to_numpy(), kind="stable") if sort else slice(None)
        places, (low, inner_low, middle, inner_high, high) = (
            np.arange(len(own)),
            rows.to_numpy()[order].T,
        )
        ax.hlines(places, low, high, linewidth=1.2)
        ax.hlines(places, inner_low, inner_high, linewidth=4)
        ax.plot(middle, places, "o", markersize=5, markerfacecolor="white")
        ax.set(yticks=places, yticklabels=np.array(own)[order], ylim=(len(rows) - 0.4, -0.6))
        ax.set_xlabel(common)
        if low.min() < 0 < high.max():
            ax.axvline(0, color="0.6", linewidth=0.8, zorder=0)
        for centre in {centres[index] for index in rows.index if index in centres}:
            ax.axvline(centre, color="0.3", linestyle="--", linewidth=0.8, zorder=0)
    note = "Each group's effect includes the population's level, which is dashed." * bool(centres)
    title = f"Medians, with {percent(inner)} and {request.percent} intervals"
    return request.finish(axes, title, note)


def _panels(schema: Schema, table: pd.DataFrame) -> list[pd.DataFrame]:
    """A panel a parameter, or one for each column of a long matrix, such as a group's effects."""
    located = [schema.locate(index) for index in table.index]
    counts = pd.Series([name for name, _ in located]).value_counts()
    keys = [
        f"{name} {place[-1]}" if len(place) > 1 and counts[name] > _MOST_TOGETHER else name
        for name, place in located
    ]
    parts = []
    for _, rows in table.groupby(np.array(keys), sort=False):
        # A vector of coefficients is in many units. A group's effects, or an answer, are in one.
        name, place = schema.locate(rows.index[0])
        is_mixed = len(place) == 1 and not schema.lone
        parts += _by_scale(rows) if is_mixed else [rows]
    return parts


def _by_scale(rows: pd.DataFrame) -> list[pd.DataFrame]:
    """Split at the widest gap in size, until no small value's interval vanishes."""
    span, size = rows["high"].max() - rows["low"].min(), rows[["low", "high"]].abs().max(axis=1)
    is_lost = (_MOST_NARROWING * (rows["high"] - rows["low"]) < span) & (10 * size < size.max())
    if not is_lost.any():
        return [rows]
    rising = np.sort(size.to_numpy())
    is_small = size <= rising[np.argmin(rising[:-1] / rising[1:].clip(1e-300) + (rising[1:] == 0))]
    return [*_by_scale(rows[~is_small]), *_by_scale(rows[is_small])]
