"""Forest and pairs plots."""

import itertools
from typing import Any

import numpy as np
import pandas as pd

from tfbayes.errors import ModelError
from tfbayes.prediction.plots import subplots, with_plain_labels

_MOST_PAIRED, _MOST_POINTS, _MOST_IN_A_FOREST, _MOST_TOGETHER = 10, 2000, 200, 9


def forest(table: pd.DataFrame, title: str) -> Any:
    """Draw intervals from the five quantiles in each row of `table`, a panel a parameter."""
    if len(table) > _MOST_IN_A_FOREST:
        raise ModelError(f"A forest of {len(table):,} rows cannot be read. Pass fewer names.")
    names = table.index.str.partition("[").get_level_values(0)
    # A long matrix, such as a group's effects, gets a panel for each of its columns.
    is_split = names.map(names.value_counts()) > _MOST_TOGETHER
    last_index = table.index.str.extract(r"(, [^,]*\])$")[0].fillna("")
    keys = names + last_index.where(is_split, "").to_numpy()
    panels = [rows for _, rows in table.groupby(keys, sort=False)]
    heights = [0.1 + 0.22 * len(rows) for rows in panels]
    size = 7, 0.6 + sum(heights) + 0.35 * len(panels)
    figure, axes = subplots(size, len(panels), height_ratios=heights)
    for ax, rows in zip(axes.flat, panels, strict=True):
        places, (low, inner_low, middle, inner_high, high) = np.arange(len(rows)), rows.to_numpy().T
        ax.hlines(places, low, high, linewidth=1.2)
        ax.hlines(places, inner_low, inner_high, linewidth=4)
        ax.plot(middle, places, "o", markersize=5, markerfacecolor="white")
        ax.set(yticks=places, yticklabels=rows.index, ylim=(len(rows) - 0.4, -0.6))
        if low.min() < 0 < high.max():
            ax.axvline(0, color="0.6", linewidth=0.8, zorder=0)
    figure.suptitle(f"{title}: medians, with 50% and 90% intervals")
    return with_plain_labels(figure)


def pairs(columns: np.ndarray, labels: list[str], is_divergent: np.ndarray, title: str) -> Any:
    """Draw each pair of `columns`, which hold equally weighted draws, against each other."""
    if (count := len(labels)) > _MOST_PAIRED:
        raise ModelError(f"Pairs of {count:,} values cannot be read. Name at most {_MOST_PAIRED}.")
    side = 1.5 + 1.7 * count
    figure, axes = subplots((side, side), count, count, sharex="col")
    labels = [each.replace("[", "\n[", 1) if len(each) > 18 else each for each in labels]
    shown = columns[:: -(-len(columns) // _MOST_POINTS)]
    for row, column in itertools.product(range(count), repeat=2):
        ax = axes[row, column]
        if row < column:
            ax.remove()
        elif row == column:
            ax.hist(columns[:, row], 30, alpha=0.6)
            ax.set(yticks=[])
        else:
            ax.plot(shown[:, column], shown[:, row], ".", markersize=2, alpha=0.35)
            ax.plot(*columns[is_divergent][:, [column, row]].T, ".", color="C3", markersize=4)
            ax.tick_params(labelleft=column == 0)
        ax.set(xlabel=labels[column] * (row == count - 1), ylabel=labels[row] * (column == 0 < row))
    figure.suptitle(title + ", with divergences in red" * bool(is_divergent.any()))
    return with_plain_labels(figure)
