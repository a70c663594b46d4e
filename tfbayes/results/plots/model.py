"""Plots of what a fitted model says of its data: a predictive check, and predictors' effects."""

from typing import Any

import numpy as np
import pandas as pd

from tfbayes.data.rows.nests import Batch, batch_of, some_rows, unweighted
from tfbayes.errors import ModelError
from tfbayes.prediction.forecast import Forecast
from tfbayes.prediction.plots import legend_entry, subplots, with_plain_labels
from tfbayes.prediction.predictor import Fitted, Predictor

_CHECKED_ROWS, _REPLICATES, _LINES = 20_000, 200, 40
_MOST_BARS, _MOST_PANELS, _MOST_POINTS_APART = 30, 12, 8
_REPLICATE_LINE = {"color": "C0", "alpha": 0.2}
_DATA_LINE = {"color": "k", "linewidth": 2, "label": "data"}
_LEVELS = np.array([0.05, 0.95])


def check(predictor: Predictor, fitted: Fitted, title: str) -> Any:
    rows = some_rows(unweighted(batch_of(predictor.observations.data)), _CHECKED_ROWS)
    y = predictor.observed(rows["y"].numpy())
    replicates = predictor.forecast(fitted, rows["x"]).sample(_REPLICATES, np.random.default_rng(0))
    y, replicates = y[~np.isnan(y)], replicates.reshape(-1, *y.shape)[:, ~np.isnan(y)]
    figure, [[ax]] = subplots((7, 4))
    names = predictor.observations.names
    is_whole = np.all(y % 1 == 0) and np.all(replicates % 1 == 0)
    if "above" in rows or "below" in rows:
        _survival(ax, y, replicates, rows)
    elif is_whole and np.ptp(y) < _MOST_BARS:
        _shares(ax, y.astype(int), replicates, names.classes)
    else:
        _histograms(ax, y, replicates, bool(is_whole))
    ax.set(xlabel=names.response, title=f"{title}: the data against replicates")
    ax.legend()
    return with_plain_labels(figure)


def _shares(ax: Any, y: np.ndarray, replicates: np.ndarray, classes: list[Any] | None) -> None:
    values = np.arange(len(classes)) if classes else np.arange(y.min(), y.max() + 1)
    shares = np.array([(replicates == value).mean(1) for value in values])
    low, middle, high = np.quantile(shares, [0.05, 0.5, 0.95], 1)
    ax.bar(values, [(y == value).mean() for value in values], color="0.8", label="data")
    ax.errorbar(values, middle, [middle - low, high - middle], fmt="o", label="replicates, 90%")
    ax.set(ylabel="share of rows", xticks=values, xticklabels=classes or values)


def _histograms(ax: Any, y: np.ndarray, replicates: np.ndarray, is_whole: bool) -> None:
    low, high = np.quantile(replicates, [0.002, 0.998])
    low, high = min(low, y.min()), max(high, y.max())
    width = (high - low) / np.clip(1.5 * len(y) ** 0.5, 8, 40) or 1.0
    edges = np.arange(low - 0.5 * is_whole, high + width, np.ceil(width) if is_whole else width)
    middles = (edges[1:] + edges[:-1]) / 2

    def density(values: np.ndarray) -> np.ndarray:
        return np.histogram(values, edges)[0] / len(values) / np.diff(edges)

    for place, each in enumerate(replicates[:_LINES]):
        ax.plot(middles, density(each), label="_" * bool(place) + "replicates", **_REPLICATE_LINE)
    ax.plot(middles, density(y), **_DATA_LINE)
    ax.set(ylabel="density")


def _survival(ax: Any, y: np.ndarray, replicates: np.ndarray, rows: Batch) -> None:
    """Compare the replicates, which are not censored, with the data's Kaplan-Meier curve."""
    import scipy.stats  # Slow to import.

    if "above" in rows and "below" in rows:
        raise ModelError('plot("check") takes rows that are censored on one side only. Use loo.')
    sign = 1 if "above" in rows else -1
    data = scipy.stats.CensoredData.right_censored(sign * y, rows["above" if sign > 0 else "below"])

    def step(values: Any, **style: Any) -> None:
        curve = scipy.stats.ecdf(values).sf
        ax.step(sign * curve.quantiles, curve.probabilities, where="post", **style)

    for place, each in enumerate(replicates[:_LINES]):
        step(sign * each, label="_" * bool(place) + "replicates", **_REPLICATE_LINE)
    step(data, **_DATA_LINE)
    ax.set(ylabel=f"share {'above' if sign > 0 else 'below'}", xlim=(y.min(), y.max()))


def effects(predictor: Predictor, fitted: Fitted, names: Any, title: str) -> Any:
    table, known = predictor.example()
    if not known or len(predictor.observations.likelihood.row_shape) > 0:
        raise ModelError(
            'plot("effects") needs a table of predictors and a y of one value a row. Use '
            "predict(x).plot() on rows of your own."
        )
    chosen = known[:_MOST_PANELS] if names is None else [names] if np.isscalar(names) else names
    if unknown := [name for name in chosen if name not in known]:
        raise ModelError(f"names has {unknown}, but the predictors are {known}.")
    population, across = predictor.for_groups("none"), min(len(chosen), 3)
    down = -(-len(chosen) // across)
    figure, axes = subplots((2 + 3.5 * across, 0.6 + 3.2 * down), down, across, sharey=True)
    typical, of_y = table.iloc[[0]].reset_index(drop=True), predictor.observations.names
    for name, column in table.items():
        value = column.mean() if _is_continuous(column) else column.mode().iloc[0]
        typical[name] = pd.Series([value], dtype=None if _is_continuous(column) else column.dtype)
    for ax, name in zip(axes.flat, chosen, strict=False):
        grid = _grid(table[name])
        rows = typical.loc[[0] * len(grid)].reset_index(drop=True)
        rows[name] = grid
        forecast = population.predict(fitted, rows)
        _effect(ax, grid, forecast, of_y.classes)
        ax.set(xlabel=name if isinstance(name, str) else f"x[{name!s}]")
    for ax in axes.flat[len(chosen) :]:
        ax.remove()
    is_numeric = forecast.outcome == "numeric"
    for ax in axes[:, 0]:
        ax.set(ylabel=f"{'mean' if is_numeric else 'probability'} of {of_y.response}")
    if axes[0, 0].get_legend_handles_labels()[0]:
        axes[0, 0].legend()
    figure.suptitle(f"{title}: 90% intervals, with all else typical")
    return with_plain_labels(figure)


def _is_continuous(column: pd.Series) -> bool:
    """Whether a column has fractions. Whole numbers may be codes, and are not interpolated."""
    return column.dtype.kind == "f" and bool((column % 1 != 0).any())


def _grid(column: pd.Series) -> pd.Series:
    if _is_continuous(column) and column.nunique() > _MOST_POINTS_APART:
        return pd.Series(np.linspace(column.min(), column.max(), 80))
    values = column.drop_duplicates().sort_values()
    return values.iloc[:: -(-len(values) // 200)].reset_index(drop=True)


def _effect(ax: Any, grid: pd.Series, forecast: Forecast, classes: list[Any] | None) -> None:
    mean = forecast.moments().mean.reshape(len(grid), -1)
    low, high = forecast.mean_quantiles(_LEVELS).reshape(2, *mean.shape)
    is_line = grid.dtype.kind in "iufmM" and len(grid) > _MOST_POINTS_APART
    labels = (classes or range(mean.shape[1]))[-mean.shape[1] :]
    for place, label in enumerate(labels):
        colour, name = f"C{place}", legend_entry(str(label)) if classes or len(labels) > 1 else None
        bounds = low[:, place], high[:, place]
        if is_line:
            ax.plot(grid, mean[:, place], color=colour, label=name)
            ax.fill_between(grid, *bounds, color=colour, alpha=0.25, linewidth=0)
        else:
            at = np.arange(count := len(grid)) + 0.1 * (place - (len(labels) - 1) / 2)
            ax.plot(at, mean[:, place], "o", color=colour, label=name)
            ax.vlines(at, *bounds, color=colour)
            ax.set(xticks=range(count), xticklabels=grid.astype(str), xlim=(-0.5, count - 0.5))
