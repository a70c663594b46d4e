"""The posterior predictive check: the data beside replicates of them."""

from typing import Any

import numpy as np

from tfbayes.data.rows.nests import Batch, batch_of, some_rows, unweighted
from tfbayes.errors import ModelError
from tfbayes.prediction.plots.figures import panels
from tfbayes.prediction.predictor import Fitted, Predictor
from tfbayes.results.plots.request import Request

_CHECKED_ROWS, _REPLICATES, _LINES = 20_000, 200, 40
_MOST_BARS = 30
_REPLICATE_LINE = {"color": "C0", "alpha": 0.15, "linewidth": 0.8}
_DATA_LINE = {"color": "k", "linewidth": 2, "label": "data"}


def check(predictor: Predictor, fitted: Fitted, request: Request) -> Any:
    rows = some_rows(unweighted(batch_of(predictor.observations.data)), _CHECKED_ROWS)
    y = predictor.observed(rows["y"].numpy())
    replicates = predictor.forecast(fitted, rows["x"]).sample(_REPLICATES, np.random.default_rng(0))
    y, replicates = y[~np.isnan(y)], replicates.reshape(-1, *y.shape)[:, ~np.isnan(y)]
    (ax,) = panels(request.ax, 1, (7, 4))
    names = predictor.observations.names
    is_whole = np.all(y % 1 == 0) and np.all(replicates % 1 == 0)
    if "above" in rows or "below" in rows:
        _survival(ax, y, replicates, rows, request)
    elif is_whole and np.ptp(y) < _MOST_BARS:
        _shares(ax, y.astype(int), replicates, names.classes, request)
    else:
        _histograms(ax, y, replicates, bool(is_whole), request)
    ax.set(xlabel=names.response)
    ax.legend()
    return request.finish([ax], "The data against replicates")


def _shares(ax: Any, y: np.ndarray, replicates: np.ndarray, classes: Any, request: Request) -> None:
    values = np.arange(len(classes)) if classes else np.arange(y.min(), y.max() + 1)
    shares = np.array([(replicates == value).mean(1) for value in values])
    low, middle, high = np.quantile(shares, np.insert(request.levels, 1, 0.5), 1)
    ax.bar(values, [(y == value).mean() for value in values], color="0.8", label="data")
    ax.errorbar(
        values,
        middle,
        [middle - low, high - middle],
        fmt="o",
        label=f"replicates, {request.percent}",
    )
    ax.set(ylabel="share of rows", xticks=values, xticklabels=classes or values)


def _histograms(
    ax: Any, y: np.ndarray, replicates: np.ndarray, is_whole: bool, request: Request
) -> None:
    low, high = np.quantile(replicates, [0.002, 0.998])
    low, high = min(low, y.min()), max(high, y.max())
    width = (high - low) / np.clip(1.5 * len(y) ** 0.5, 8, 40) or 1.0
    edges = np.arange(low - 0.5 * is_whole, high + width, np.ceil(width) if is_whole else width)
    middles = (edges[1:] + edges[:-1]) / 2

    def density(values: np.ndarray) -> np.ndarray:
        return np.histogram(values, edges)[0] / len(values) / np.diff(edges)

    for place, each in enumerate(replicates[:_LINES]):
        ax.plot(middles, density(each), label="_" * bool(place) + "replicates", **_REPLICATE_LINE)
    _band(ax, middles, [*map(density, replicates)], request)
    ax.plot(middles, density(y), **_DATA_LINE)
    ax.set(ylabel="density")


def _survival(
    ax: Any, y: np.ndarray, replicates: np.ndarray, rows: Batch, request: Request
) -> None:
    """Compare the replicates, which are not censored, with the data's Kaplan-Meier curve."""
    import scipy.stats  # Slow to import.

    if "upper" in rows or "entry" in rows:
        raise ModelError('plot("check") takes no intervals and no late entry. Use loo.')
    if "above" in rows and "below" in rows:
        raise ModelError('plot("check") takes rows that are censored on one side only. Use loo.')
    sign = 1 if "above" in rows else -1
    data = scipy.stats.CensoredData.right_censored(sign * y, rows["above" if sign > 0 else "below"])

    def step(values: Any, **style: Any) -> None:
        curve = scipy.stats.ecdf(values).sf
        ax.step(sign * curve.quantiles, curve.probabilities, where="post", **style)

    for place, each in enumerate(replicates[:_LINES]):
        step(sign * each, label="_" * bool(place) + "replicates", **_REPLICATE_LINE)
    grid = np.linspace(y.min(), y.max(), 100)
    _band(
        ax, grid, [scipy.stats.ecdf(sign * k).sf.evaluate(sign * grid) for k in replicates], request
    )
    step(data, **_DATA_LINE)
    ax.set(ylabel=f"share {'above' if sign > 0 else 'below'}", xlim=(y.min(), y.max()))


def _band(ax: Any, at: np.ndarray, curves: list[np.ndarray], request: Request) -> None:
    ends, label = np.quantile(curves, request.levels, 0), f"{request.percent} of replicates"
    ax.fill_between(at, *ends, color="C0", alpha=0.15, linewidth=0, label=label)
