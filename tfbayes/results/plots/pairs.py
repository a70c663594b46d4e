"""The pairs plot: the draws of some values against one another."""

import itertools
from typing import Any

import numpy as np

from tfbayes.errors import ModelError
from tfbayes.prediction.plots.figures import panels
from tfbayes.results.plots.request import Request

_MOST_PAIRED, _MOST_POINTS = 10, 2000


def pairs(
    columns: np.ndarray, labels: list[str], is_divergent: np.ndarray, request: Request
) -> Any:
    """Draw each pair of `columns`, which hold equally weighted draws, against each other."""
    if (count := len(labels)) > _MOST_PAIRED:
        raise ModelError(f"Pairs of {count:,} values cannot be read. Name at most {_MOST_PAIRED}.")
    side = 1.5 + 1.7 * count
    axes = np.reshape(panels(request.ax, count**2, (side, side), count), (count, count))
    labels = [each.replace("[", "\n[", 1) if len(each) > 18 else each for each in labels]
    shown = columns[:: -(-len(columns) // _MOST_POINTS)]
    for row, column in itertools.product(range(count), repeat=2):
        ax = axes[row, column]
        if row < column:
            ax.remove()
            continue
        ax.tick_params(labelbottom=row == count - 1)
        if row == column:
            ax.axvspan(*np.quantile(columns[:, row], request.levels), color="0.92", zorder=0)
            ax.hist(columns[:, row], 30, alpha=0.6)
            ax.set(yticks=[])
        else:
            ax.sharex(axes[column, column])
            ax.plot(shown[:, column], shown[:, row], ".", markersize=2, alpha=0.35)
            ax.plot(*columns[is_divergent][:, [column, row]].T, ".", color="C3", markersize=4)
            ax.tick_params(labelleft=column == 0)
        ax.set(xlabel=labels[column] * (row == count - 1), ylabel=labels[row] * (column == 0 < row))
    title = "Pairs of draws" + ", with divergences in red" * bool(is_divergent.any())
    return request.finish(
        [*axes[np.tril_indices(count)]], title, f"{request.percent} intervals are shaded."
    )
