"""Averages of the mean of `y` over rows, and how they change with one column."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import scipy.sparse

from tfbayes import options
from tfbayes.annotations import Nest, Values
from tfbayes.data import columns, picking
from tfbayes.data.picking import text_of
from tfbayes.errors import ModelError
from tfbayes.prediction.predictor import Fitted, Predictor
from tfbayes.results.answers import differences
from tfbayes.results.answers.cells import Cells
from tfbayes.runtime.memory import require_memory

# These are enough to choose the steps of a finite difference.
_FEW_DRAWS = 4
# Maps some rows to a changed copy, and a factor for each row's mean.
Setting = Callable[[Any], tuple[Any, Nest]]


class Subject(NamedTuple):
    """What a question is put to: a predictor, and some draws with one leading axis."""

    predictor: Predictor
    fitted: Fitted
    draws: Values


class Answer(NamedTuple):
    """Values of shape [draw, ...], with the labels along each later axis that has some."""

    name: str
    values: np.ndarray
    axes: list[list[str] | None]


def average(subject: Subject, cells: Cells) -> Answer:
    (values,) = _averages(subject, cells, [lambda x: (x, 1.0)])
    return _by_cell("average", subject, cells, values[:, None], None)


def contrast(subject: Subject, cells: Cells, column: Any, values: Any, kind: str) -> Answer:
    is_ratio = options.choice("kind", kind, ("difference", "ratio")) == "ratio"
    trained = _trained(subject.predictor, column)
    values = _usual_values(subject.predictor, trained) if values is None else _checked(values)

    def setting(change: Callable[[pd.Series], pd.Series]) -> Setting:
        def changed(x: Any) -> tuple[Any, float]:
            x = subject.predictor.to_change(x, column, values is None)
            return picking.with_column(x, column, change(picking.column(x, column))), 1.0

        return changed

    if values is None:
        settings = [setting(lambda k: k), setting(_one_more)]
        labels = [
            f"({_name(column)} + 1) / {_name(column)}" if is_ratio else f"{_name(column)} + 1"
        ]
        name = f"contrast({labels[0]})"
    else:
        settings = [setting(lambda k, v=v: pd.Series([v]).repeat(len(k))) for v in values]  # type: ignore[misc]
        labels = [
            f"{text_of(k)} {'/' if is_ratio else '-'} {text_of(values[0])}" for k in values[1:]
        ]
        name = f"contrast({_name(column)}{f': {labels[0]}' * (len(labels) == 1)})"
    first, *others = _averages(subject, cells, settings)
    with np.errstate(all="ignore"):
        found = np.stack([each / first if is_ratio else each - first for each in others], 1)
    return _by_cell(name, subject, cells, found, labels if len(labels) > 1 else None)


def slope(subject: Subject, cells: Cells, column: Any) -> Answer:
    trained = _trained(subject.predictor, column)
    refusal = f"slope needs a column of numbers, and {column!r} is not read as one. Use contrast."
    if trained.dtype.kind not in "iuf":
        raise ModelError(refusal)
    if _refuses(subject.predictor, trained, _between):
        raise ModelError(refusal)
    predictor, fitted, draws = subject
    few = {name: value[:: -(-len(value) // _FEW_DRAWS)] for name, value in draws.items()}
    example = next(iter(few.values()))
    latest: dict[str, np.ndarray] = {}

    def ends_of(x: Any) -> np.ndarray:
        def means(values: np.ndarray) -> np.ndarray:
            changed = picking.with_column(x, column, pd.Series(values))
            found = np.zeros(0)
            for block in predictor.means(fitted, few, predictor.read(changed)):
                shape = len(values), len(example), *block.mean.shape[2:]
                found = found if found.size else np.zeros(shape)
                found[block.rows, block.draws] = block.mean.swapaxes(0, 1)
            return found.reshape(len(values), -1)

        at, known = (columns.numbers(k).astype(float) for k in (picking.column(x, column), trained))
        return differences.ends(means, at, known, example.dtype)

    def setting(side: int) -> Setting:
        def moved(x: Any) -> tuple[Any, np.ndarray]:
            x = predictor.to_change(x, column, True)
            ends = latest["ends"] = latest["ends"] if side else ends_of(x)
            return picking.with_column(x, column, pd.Series(ends[side])), 1 / (ends[1] - ends[0])

        return moved

    below, above = _averages(subject, cells, [setting(0), setting(1)])
    return _by_cell(f"slope({_name(column)})", subject, cells, (above - below)[:, None], None)


def axes_of_y(predictor: Predictor, shape: tuple[int, ...]) -> list[list[str] | None]:
    """The labels of one row's mean: any named outputs, and then any classes."""
    observed = predictor.observations
    axes: list[list[str] | None] = [None] * len(shape)
    if len(shape) > len(observed.likelihood.row_shape):
        axes[-1] = [text_of(observed.names.of_class(place)) for place in range(shape[-1])]
    if observed.likelihood.row_shape and len(predictor.outputs) == shape[0]:
        axes[0] = [*map(str, predictor.outputs)]
    return axes


def _averages(subject: Subject, cells: Cells, settings: list[Setting]) -> list[np.ndarray]:
    """For each setting, the weighted mean in each cell, as [draw, cell, ...]."""
    predictor, fitted, draws = subject
    count, totals = len(next(iter(draws.values()))), np.zeros(0)
    for part in cells:
        for place, setting in enumerate(settings):
            x, factor = setting(part.x)
            weights, span = part.weights * factor, None
            for block in predictor.means(fitted, draws, predictor.read(x)):
                shape = (len(settings), len(cells.mass), count, *block.mean.shape[2:])
                totals = totals if totals.shape == shape else _grown(totals, shape)
                if block.rows != span:
                    span = block.rows
                    present, matrix = _summing(part.cells[span], weights[span])
                by_row = np.moveaxis(block.mean, 1, 0).reshape(matrix.shape[1], -1)
                sums = (matrix @ by_row).reshape(len(present), -1, *shape[3:])
                totals[place, present, block.draws] += sums
    order = cells.order
    return list(np.moveaxis(totals[:, order], 1, -1) / cells.mass[order])


def _summing(cells: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, scipy.sparse.sparray]:
    """The cells that these rows have, and the matrix that sums the rows in each."""
    present, own = np.unique(cells, return_inverse=True)
    rows = np.flatnonzero(weights)
    entries = weights[rows], (own[rows], rows)
    return present, scipy.sparse.csr_array(entries, (len(present), len(cells)))


def _grown(totals: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    require_memory(32.0 * np.prod(shape), f"{shape[1]:,} cells", "Give by fewer values.")
    grown = np.zeros(shape)
    if totals.size:
        grown[:, : totals.shape[1]] = totals
    return grown


def _by_cell(
    name: str, subject: Subject, cells: Cells, values: np.ndarray, labels: list[str] | None
) -> Answer:
    """From [draw, comparison, ..., cell], drop the axes that nobody asked for."""
    values = np.moveaxis(values, -1, 2)
    own = axes_of_y(subject.predictor, values.shape[3:])
    asked = [each for each in (labels, cells.labels) if each]
    shape = len(values), *map(len, asked), *values.shape[3:]
    return Answer(name, values.reshape(shape), [*asked, *own])


def _name(column: Any) -> str:
    return column if isinstance(column, str) else f"x{column}"


def _trained(predictor: Predictor, column: Any) -> pd.Series:
    picking.require_column(column, predictor.columns, "The model")
    predictor.require_free_column(column)
    return picking.column(predictor.own_rows(), column)


def _one_more(values: pd.Series) -> pd.Series:
    numbers = columns.numbers(values)
    return pd.Series(numbers.astype(np.result_type(numbers, np.int64)) + 1)


def _checked(values: Any) -> list[Any]:
    found = list(values) if pd.api.types.is_list_like(values, allow_sets=False) else []
    is_plain = all(map(pd.api.types.is_scalar, found)) and not isinstance(values, dict)
    if not is_plain or len(found) < 2 or len(set(found)) < len(found):
        raise ModelError(
            f"values must list at least two different values, the baseline first, not {values!r}."
        )
    return found


def _usual_values(predictor: Predictor, trained: pd.Series) -> list[Any] | None:
    """The levels of a category or of a 0 or 1 indicator. None stands for one unit more."""
    if trained.dtype.kind in "mM":
        raise ModelError(f"{trained.name!r} holds dates or times. Pass the values to compare.")
    is_number = trained.dtype.kind in "iuf"
    if trained.dtype.kind == "b" or (is_number and set(trained.unique()) == {0, 1}):
        return [False, True] if trained.dtype.kind == "b" else [0, 1]
    if is_number and not _refuses(predictor, trained, _one_more):
        return None
    if is_number and not _refuses(predictor, trained, _between):
        raise ModelError(
            f"The model cannot take one unit more of {trained.name!r} in every row, as when a "
            "spline ends with the data or the numbers are codes. Pass the values to compare."
        )
    is_text = not is_number and trained.dtype != "category"
    found = columns.labels(trained) if is_text else trained
    levels = found.drop_duplicates().sort_values(key=(lambda k: k.map(str)) if is_text else None)
    if len(levels) < 2:
        raise ModelError(f"{trained.name!r} has one value in the data. Pass the values to compare.")
    return levels.tolist()


def _between(values: pd.Series) -> pd.Series:
    """Numbers within the column's range, which no code of a category is likely to equal."""
    return values + (values.mean() - values) / np.pi


def _refuses(predictor: Predictor, trained: pd.Series, change: Callable) -> bool:
    """Whether the model refuses a changed column, as it does if the numbers are labels."""
    changed = picking.with_column(predictor.own_rows(), trained.name, change(trained))
    try:
        predictor.for_groups("seen").read(changed)
    except ModelError:
        return True
    return False
