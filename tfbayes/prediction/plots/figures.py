"""Making the panels of a plot, and keeping their labels readable."""

import itertools
import textwrap
from typing import Any

import numpy as np

from tfbayes.errors import ModelError

_LINE = 34  # Characters in a line of a tick's or a legend's label.
_CHARACTERS_AN_INCH = 12


def panels(
    ax: Any, count: int, size: tuple[float, float], across: int = 1, heights: Any = None
) -> list[Any]:
    """`count` axes: in a new figure of this size, from the user's list, or in the place of `ax`."""
    import matplotlib.pyplot as plt

    shape = -(-count // across), min(across, count)
    if ax is None:
        figure = plt.figure(figsize=size, layout="constrained")
        grid = figure.add_gridspec(*shape, height_ratios=heights)
        return [figure.add_subplot(grid[place]) for place in range(count)]
    given = list(np.ravel(ax))
    if not (given and all(isinstance(each, plt.Axes) for each in given)):
        raise ModelError(f"ax must be matplotlib axes, or a list of them, not {type(ax).__name__}.")
    if len(given) >= count:
        return given[:count]
    if len(given) > 1 or given[0].get_subplotspec() is None:
        raise ModelError(f"This plot has {count} panels. Pass as many axes, or ask for fewer.")
    first = given[0]
    is_laid_out = first.get_figure(root=True).get_layout_engine() is not None
    gaps = {} if is_laid_out else {"hspace": 0.6, "wspace": 0.35}
    grid = first.get_subplotspec().subgridspec(*shape, height_ratios=heights, **gaps)
    first.set_subplotspec(grid[0])
    return [first, *(first.figure.add_subplot(grid[place]) for place in range(1, count))]


def share_y(axes: list[Any], across: int) -> None:
    limits = [each.get_ylim() for each in axes]
    for place, ax in enumerate(axes):
        ax.set_ylim(np.min(limits), np.max(limits))
        if place % across:
            ax.set_ylabel("")
            ax.tick_params(labelleft=False)


def wrapped(label: Any, width: int = _LINE) -> str:
    return "\n".join(textwrap.fill(line, width) for line in str(label).split("\n"))


def legend_entry(label: str) -> str:
    """A legend leaves out a label that starts with an underscore."""
    return " " * label.startswith("_") + wrapped(label)


def percent(prob: float) -> str:
    return f"{round(100 * prob, 6):g}%"


def finish(axes: list[Any], is_own: bool, title: str = "", note: str = "") -> Any:
    """Add a title and a note, mend labels that overprint, and return the figure.

    Without `is_own` the figure is the user's, so only the axes are written on.
    """
    figure = axes[0].get_figure(root=True)
    inches = figure.get_figwidth() * (1 if is_own else axes[0].get_position().width)
    width = max(int(_CHARACTERS_AN_INCH * inches), 20)
    if is_own and title:
        figure.suptitle(wrapped(title, width * 5 // 6), parse_math=False)
    if is_own and note:
        figure.supxlabel(wrapped(note, width), fontsize="small", color="0.3", parse_math=False)
    if not is_own and (title or note):
        lines = filter(None, (title, note, axes[0].get_title()))
        axes[0].set_title(wrapped("\n".join(lines), width), fontsize="small")
    for ax in axes:
        ax.spines[["top", "right"]].set_visible(False)
        _as_plain_text(ax)
    if is_own:
        figure.get_layout_engine().execute(figure)
    for ax in axes:
        _fit_labels(ax)
    return figure


def _as_plain_text(ax: Any) -> None:
    """Stop matplotlib from typesetting the text between two $."""
    legend = [*ax.get_legend().get_texts(), ax.get_legend().get_title()] if ax.get_legend() else []
    ticks = [*ax.get_xticklabels(), *ax.get_yticklabels()]
    for text in (ax.xaxis.label, ax.yaxis.label, ax.title, *ticks, *legend):
        if "$" in text.get_text() and "\\mathdefault" not in text.get_text():  # A log axis's.
            text.set_parse_math(False)


def _fit_labels(ax: Any) -> None:
    from matplotlib import dates, ticker

    box, dpi = ax.get_window_extent(), ax.figure.dpi
    for text, room in (
        (ax.xaxis.label, box.width),
        (ax.yaxis.label, box.height),
        (ax.title, box.width),
    ):
        text.set_text(wrapped(text.get_text(), max(int(_CHARACTERS_AN_INCH * room / dpi), 16)))
    locator = ax.xaxis.get_major_locator()
    if isinstance(locator, dates.AutoDateLocator):
        ax.xaxis.set_major_formatter(dates.ConciseDateFormatter(locator))
    if isinstance(locator, ticker.MaxNLocator) and _is_crowded(ax):
        ax.locator_params(axis="x", nbins=3)
    if _is_crowded(ax):
        labels = ax.get_xticklabels()
        each = box.width / len(labels) / dpi * 72 / labels[0].get_fontsize()
        for text in labels:
            slant = {"rotation": 40, "ha": "right", "rotation_mode": "anchor"}
            text.set(**slant if each > 2.2 else {"rotation": 90})
            text.set_fontsize(text.get_fontsize() * min(each / 1.25, 1))


def _is_crowded(ax: Any) -> bool:
    boxes = [each.get_window_extent() for each in ax.get_xticklabels() if each.get_text()]
    return any(one.x1 + 4 > other.x0 for one, other in itertools.pairwise(boxes))
