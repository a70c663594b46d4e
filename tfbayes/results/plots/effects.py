"""The mean of `y` along each predictor and interaction, with the other predictors held typical."""

import itertools
from typing import Any

import numpy as np
import pandas as pd

from tfbayes import options
from tfbayes.data import picking
from tfbayes.errors import ModelError
from tfbayes.prediction.forecast import Forecast
from tfbayes.prediction.plots.figures import legend_entry, panels, share_y
from tfbayes.prediction.predictor import Fitted, Predictor
from tfbayes.results.plots.request import Request

_MOST_PANELS, _MOST_POINTS_APART, _MOST_LINES, _MOST_DATA = 12, 8, 12, 2000


def effects(predictor: Predictor, fitted: Fitted, request: Request, with_data: bool) -> Any:
    table, known = predictor.example()
    if not known or len(predictor.observations.likelihood.row_shape) > 0:
        raise ModelError(
            'plot("effects") needs a table of predictors and a y of one value a row. Use '
            "predict(x).plot() on rows of your own."
        )
    chosen = _chosen(request.names, known, predictor, table)
    typical = pd.DataFrame({name: _typical(column) for name, column in table.items()})
    population, of_y = predictor.for_groups("none"), predictor.observations.names
    curves = [_curves(population, fitted, typical, table, names) for names in chosen]
    across = min(len(chosen), 2 if len(chosen) == 4 else 3)
    size = 2.2 + 3.6 * across, 1 + 3.4 * -(-len(chosen) // across)
    axes = panels(request.ax, len(chosen), size, across)
    for ax, (name, *others), (grid, labels, forecast) in zip(axes, chosen, curves, strict=True):
        _draw(ax, grid, labels, forecast, of_y.classes, request.levels)
        if with_data:
            _scatter(
                ax, predictor, grid, (name, *others), labels, forecast.outcome == "categorical"
            )
        what = "mean" if forecast.outcome == "numeric" else "probability"
        is_second = forecast.outcome == "bernoulli" and of_y.classes
        response = f"{of_y.response} = {of_y.of_class(1)}" if is_second else of_y.response
        ax.set(xlabel=_shown(name), ylabel=f"{what} of {response}")
        if ax.get_legend_handles_labels()[0] and (others or ax is axes[0]):
            title = ", ".join(map(_shown, others)) or None
            ax.legend(title=title, fontsize="small", title_fontsize="small", **_place(ax, request))
    share_y(axes, across)
    used = [k for k in table if k in known or k in predictor.columns and k not in predictor.factors]
    held = [name for name in used if not all(name in names for names in chosen)]
    values = ", ".join(f"{_shown(name)} = {_text(typical[name][0])}" for name in held[:30])
    notes = [f"Others are held at {values}{', ...' * (len(held) > 30)}."] * bool(held)
    notes += ["Group effects are 0."] * bool(predictor.factors)
    return request.finish(axes, f"Effects, with {request.percent} intervals", " ".join(notes))


def _place(ax: Any, request: Request) -> dict[str, Any]:
    """A legend goes above its panel, where it hides nothing, unless the title is there."""
    labels = ax.get_legend_handles_labels()[1]
    columns = int(np.clip(48 // (max(map(len, labels)) + 7), 1, len(labels)))
    above = {"loc": "lower center", "bbox_to_anchor": (0.5, 1), "ncols": columns, "frameon": False}
    return above if request.ax is None else {}


def _chosen(names: Any, known: list[Any], predictor: Predictor, table: pd.DataFrame) -> list[tuple]:
    """Each panel's columns. The first is along its axis, and each value of the rest has a line."""
    if names is None:
        ordered = (
            sorted(k, key=lambda n: not _is_line(table[n])) for k in predictor.interactions()
        )
        products = [tuple(each) for each in ordered if _num_lines(table, each) <= 4 * _MOST_LINES]
        products = products[: _MOST_PANELS // 2]
        return [(name,) for name in known[: _MOST_PANELS - len(products)]] + products
    names = [names] if np.isscalar(names) else list(names)
    found = [(k,) if k in known else tuple(map(str.strip, str(k).split(":"))) for k in names]
    if not found:
        raise ModelError("names must hold at least one predictor.")
    if unknown := [name for each in found for name in each if name not in known]:
        hint = options.suggestion(unknown[0], known)
        raise ModelError(f"names has {unknown}, but the predictors are {known}.{hint}")
    return found


def _curves(
    predictor: Predictor, fitted: Fitted, typical: pd.DataFrame, table: pd.DataFrame, names: tuple
) -> tuple[pd.Series, pd.DataFrame, Forecast]:
    """The grid, each line's values of the other columns, and the forecast at [line, grid]."""
    grid = _grid(table[names[0]])
    settings = list(itertools.product(*(_settings(table[name]) for name in names[1:])))
    lines = pd.DataFrame(settings, range(len(settings)), list(names[1:]))
    rows = typical.loc[[0] * (len(grid) * len(lines))].reset_index(drop=True)
    rows[names[0]] = pd.concat([grid] * len(lines), ignore_index=True)
    for name, values in lines.items():
        rows[name] = values.repeat(len(grid)).array
    return grid, lines, predictor.predict(fitted, rows)


def _draw(
    ax: Any, grid: pd.Series, lines: pd.DataFrame, forecast: Forecast, classes: Any, levels: Any
) -> None:
    mean = forecast.moments().mean.reshape(len(lines), len(grid), -1)
    low, high = forecast.mean_quantiles(levels).reshape(2, *mean.shape)
    count, width = len(lines) * mean.shape[2], mean.shape[2]
    for place, (line, output) in enumerate(np.ndindex(len(lines), width)):
        parts = [_text(values.iloc[line]) for _, values in lines.items()]
        parts += [str((classes or range(width))[output])] if width > 1 else []
        colour = _colour(output if width > 1 else line, width if width > 1 else count)
        style = {"color": colour, "label": legend_entry(", ".join(parts)) or None}
        middle, *bounds = (each[line, :, output] for each in (mean, low, high))
        if _is_line(grid):
            dashes = ["-", "--", ":", "-."][line % 4 if width > 1 else 0]
            ax.plot(grid, middle, dashes, **style)
            ax.fill_between(grid, *bounds, color=colour, alpha=0.25 / count**0.4, linewidth=0)
        else:
            at = np.arange(len(grid)) + min(0.15, 0.7 / count) * (place - (count - 1) / 2)
            ax.plot(at, middle, "os^D"[line % 4 if width > 1 else 0], mec="k", mew=0.6, **style)
            ax.vlines(at, *bounds, color=colour)
    if not _is_line(grid):
        ticks = [*map(picking.text_of, grid)]
        ax.set(xticks=range(len(grid)), xticklabels=ticks, xlim=(-0.5, len(grid) - 0.5))


def _scatter(
    ax: Any, predictor: Predictor, grid: pd.Series, names: tuple, lines: pd.DataFrame, is_rug: bool
) -> None:
    """The training rows, in their line's colour. Several classes have a rug in each one's."""
    x, y = predictor.own_rows(), predictor.observed(np.asarray(predictor.observations.data["y"]))
    rng = np.random.default_rng(0)
    kept = rng.permutation(len(y))[:_MOST_DATA]
    at, *others = (picking.column(x, name).iloc[kept] for name in names)
    if not _is_line(grid):
        places = pd.Index(grid).get_indexer(at)
        at = np.where(places < 0, np.nan, places) + rng.uniform(-0.25, 0.25, len(at))
    if is_rug:
        colours = [_colour(int(each), int(y.max()) + 1) for each in y[kept]]
        ax.scatter(at, -0.02 - 0.025 * y[kept], 12, colours, "|", linewidths=0.6)
        return
    colours = ["0.4"] * len(kept)
    if others and not any(map(_is_line, others)):
        own = pd.MultiIndex.from_frame(lines).get_indexer(pd.MultiIndex.from_arrays(others))
        colours = ["0.4" if each < 0 else _colour(each, len(lines)) for each in own]
    ax.scatter(
        at, y[kept], 8, colours, alpha=min(0.4, 8 / len(kept) ** 0.5), linewidths=0, zorder=0
    )


def _colour(place: int, count: int) -> Any:
    import matplotlib

    if count <= 10:
        return f"C{place}"
    return matplotlib.colors.to_hex(matplotlib.colormaps["turbo"]((place + 0.5) / count))


def _shown(name: Any) -> str:
    return name if isinstance(name, str) else f"x[{name!s}]"


def _text(value: Any) -> str:
    is_fraction = isinstance(value, float | np.floating) and value % 1 != 0
    return picking.text_of(_rounded(value, 4) if is_fraction else value)


def _rounded(value: float, digits: int) -> float:
    return float(f"{value:.{max(digits, len(str(int(abs(value)))))}g}")


def _is_continuous(column: pd.Series) -> bool:
    """Whether a column has fractions. Whole numbers may be codes, and are not interpolated."""
    return column.dtype.kind == "f" and bool((column % 1 != 0).any())


def _is_line(column: pd.Series) -> bool:
    return column.dtype.kind in "iufmM" and column.nunique() > _MOST_POINTS_APART


def _typical(column: pd.Series) -> pd.Series:
    """The mean of fractions, the median of many whole numbers, or else the commonest value."""
    if _is_line(column) and _is_continuous(column):
        return pd.Series([column.mean()])
    found = column.sort_values().iloc[[len(column) // 2]] if _is_line(column) else column.mode()[:1]
    return found.reset_index(drop=True)


def _grid(column: pd.Series) -> pd.Series:
    if _is_continuous(column) and _is_line(column):
        return pd.Series(np.linspace(column.min(), column.max(), 80))
    values = column.drop_duplicates().sort_values()
    return values.iloc[:: -(-len(values) // 200)].reset_index(drop=True)


def _settings(column: pd.Series) -> list[Any]:
    """The values that get a line each: a number's 10%, 50% and 90% points, or the commonest."""
    if _is_line(column):
        return column.quantile([0.1, 0.5, 0.9], "nearest").drop_duplicates().tolist()
    commonest = column.value_counts().index[:_MOST_LINES]
    return column[column.isin(commonest)].drop_duplicates().sort_values().tolist()


def _num_lines(table: pd.DataFrame, names: list[Any]) -> int:
    return int(np.prod([len(_settings(table[name])) for name in names[1:]]))
