"""Cross-validation by fitting again: which rows each fold holds out, and their scores."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
import pandas as pd

from tfbayes.assessment.loo import LeaveOneOut, Scored, assembled, flagged
from tfbayes.diagnostics.verdict import Diagnostics, Doubt
from tfbayes.errors import ModelError
from tfbayes.runtime.progress import Progress

# Row weights to fit with, and the places of the rows to score.
Task = tuple[np.ndarray, np.ndarray]
# Gives for each task the log predictive density of one copy of each row, and the fit's verdict.
Refit = Callable[[Iterable[Task], Progress], list[tuple[np.ndarray, Diagnostics]]]


class Folds(NamedTuple):
    """Each row's fold, or -1 for a row without weight.

    Attributes:
        units: The number of each row's group, if whole groups are held out.
        is_forwards: Whether a fold is predicted only from earlier ones, and so the first never is.
    """

    numbers: np.ndarray
    units: np.ndarray | None = None
    is_forwards: bool = False


def at_random(counted: np.ndarray, count: int, rng: np.random.Generator) -> Folds:
    if count > counted.sum():
        raise ModelError(f"folds is {count:,}, but there are {counted.sum():,} rows. Lower it.")
    numbers = np.full(len(counted), -1)
    numbers[counted] = rng.permutation(counted.sum()) % count
    return Folds(numbers)


def by_group(groups: pd.Series, counted: np.ndarray, count: int, rng: np.random.Generator) -> Folds:
    """With no more groups than `count`, each is a fold."""
    units = pd.factorize(groups)[0]
    if len(present := np.unique(units[counted])) < 2:
        raise ModelError("groups has one value, so nothing is left to fit. Name another column.")
    of_unit = np.zeros(units.max() + 1, int)
    of_unit[present] = rng.permutation(len(present)) % count
    return Folds(np.where(counted, of_unit[units], -1), units)


def forwards(time: pd.Series, counted: np.ndarray, count: int) -> Folds:
    """`count` + 1 spans, each with as many distinct times. Rows of one time stay together."""
    if time.dtype.kind not in "iufmM" and not getattr(time.dtype, "ordered", False):
        raise ModelError(
            f"time must hold numbers, dates or ordered categories, not {time.dtype}. Convert it, "
            "as with pd.to_datetime."
        )
    ranks, distinct = pd.factorize(time[counted], sort=True)
    if len(distinct) < 2:
        raise ModelError("time has one value, so nothing comes before it. Name another column.")
    numbers = np.full(len(time), -1)
    numbers[counted] = ranks * min(count + 1, len(distinct)) // len(distinct)
    return Folds(numbers, None, True)


def by_folds(
    refit: Refit, folds: Folds, rows: Scored, index: pd.Index, progress: Progress
) -> LeaveOneOut:
    """Each fit also scores the fold before its own, which it saw, for the number of parameters."""
    numbers, count, first = folds.numbers, folds.numbers.max() + 1, int(folds.is_forwards)
    folded = [np.flatnonzero(numbers == fold) for fold in range(count + 1)]
    turns = range(first, first + count)

    def task(fold: int) -> Task:
        is_out = numbers >= fold if folds.is_forwards else numbers == fold
        return np.where(is_out, 0, rows.weights), np.r_[folded[fold], folded[(fold - 1) % count]]

    progress.begin("fitting", count, "fit")
    fits, (outside, inside) = refit(map(task, turns), progress), np.zeros((2, len(numbers)))
    for fold, (found, _) in zip(turns, fits, strict=True):
        held, seen = folded[fold], folded[(fold - 1) % count]
        outside[held], inside[seen] = np.split(found, [len(held)])
    kept = np.flatnonzero(numbers != 0) if folds.is_forwards else np.arange(len(numbers))
    scored = Scored(*(each[kept] if len(each) else each for each in rows[:5]))  # type: ignore
    scored = scored._replace(is_by_folds=True, is_by_blocks=rows.is_by_blocks)
    if folds.is_forwards:
        scored = scored._replace(spans=numbers[kept])
    elif folds.units is not None:
        scored = scored._replace(units=folds.units)
    values = np.array([outside, inside, 0 * numbers])[:, kept]
    return assembled(values, scored, index[kept], Diagnostics(), _of_refits(fits))


def with_refits(refit: Refit, values: np.ndarray, weights: np.ndarray, progress: Progress) -> tuple:
    """The values of `psis.left_out`, made exact for each flagged row, and those fits' verdict."""
    values, places = values.copy(), np.flatnonzero(flagged(values[2]))

    def task(place: int) -> Task:
        is_own = np.arange(len(weights)) == place
        return np.maximum(weights - is_own, 0), np.array([place])

    progress.begin("fitting", len(places), "fit")
    fits = refit(map(task, places), progress)
    values[0, places], values[2, places] = [found[0] for found, _ in fits], 0
    return values, _of_refits(fits)


def _of_refits(fits: list[tuple[np.ndarray, Diagnostics]]) -> Diagnostics:
    """One sentence for each kind of fault, with how many of the fits had it."""
    verdicts = [verdict for _, verdict in fits]
    sentences: dict[str, str] = {}
    for each in verdicts:
        sentences = dict(zip(each.codes, each.problems, strict=True)) | sentences
    counts = {code: sum(code in each.codes for each in verdicts) for code in sentences}
    doubts = [
        Doubt(code, f"In {counts[code]} of {len(verdicts)} refits: {sentence}")  # type: ignore[arg-type]
        for code, sentence in sentences.items()
    ]
    unchecked = dict.fromkeys(note for each in verdicts for note in each.unchecked)
    return Diagnostics(tuple(doubts), tuple(unchecked))
