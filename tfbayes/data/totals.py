"""Noticing rows that sum up other rows, and so are no observations."""

import math
import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pandas as pd
import scipy.special

from tfbayes.errors import ModelError

_WORDS = re.compile(
    r"(?:\b(?:grand|sub)\W?|(?<![^\W_]))"
    r"(totals?|totale|totaal|gesamt|summe|sum|mean|average|avg|median|overall|all)(?![^\W_])",
    re.I,
)
_STATISTICS: dict[str, Callable] = {"sum": np.sum, "mean": np.mean, "median": np.median}
_MEANINGS = {"median": ["median"]} | {word: ["mean"] for word in ("mean", "average", "avg")}
_LONGEST_LABEL, _ROWS_TRIED, _COLUMNS_TRIED = 60, 8, 30
# Without a label, a total must be this many times the largest of the rows that it adds up.
_TOTAL_OVER_LARGEST = 4
# Numbers show a summary if ordinary rows would come as close with less than this chance.
_MOST_CHANCE = 0.02
# A longer label, such as "Total Whole Grain", needs this much more evidence.
_PHRASE_ODDS = 100


def refuse_totals(table: pd.DataFrame, is_used: np.ndarray | None = None) -> None:
    """Refuse a row of totals, subtotals or means among those that are used, by default all."""
    numbers = [each for _, each in table.items() if each.dtype.kind in "iuf"]
    if len(table) < 4 or not numbers:
        return
    is_used = np.ones(len(table), bool) if is_used is None else is_used
    _refuse_labelled(table, numbers[-_COLUMNS_TRIED:], is_used)
    _refuse_unlabelled(numbers, is_used)


def _refusal(column: pd.Series, row: int, statistic: str, label: str = "") -> ModelError:
    named = f", {label!r}," if label and label != column.index[row] else ""
    return ModelError(
        f"Row {column.index[row]}{named} is a row of {statistic.replace('sum', 'total')}s: in "
        f"column '{column.name}' it holds {column.iloc[row]:g}, the {statistic} of other rows. It "
        "is no observation, so leave out all such rows, as with frame.drop(index=...)."
    )


def _refuse_unlabelled(numbers: list[pd.Series], is_used: np.ndarray) -> None:
    """Only a sum tells by itself. A mean may be a design's centre, or fill in for missing data."""
    for column in numbers:
        sizes = np.abs(values := np.nan_to_num(_floats(column)))
        row = int(sizes.argmax())
        total, sizes[row] = values[row], 0
        if not is_used[row] or abs(total) <= _TOTAL_OVER_LARGEST * sizes.max():
            continue
        others = np.arange(len(values)) != row
        if _chance(_floats(column), row, others, "sum") >= 1:
            continue
        is_exact_end = row == len(values) - 1 and np.isclose(2 * total, values.sum(), 1e-9, 0)
        chances = [_chance(_floats(each), row, others, "sum") for each in numbers]
        if is_exact_end or _together(chances) < _MOST_CHANCE / 4:
            raise _refusal(column, row, "sum")


def _refuse_labelled(table: pd.DataFrame, numbers: list[pd.Series], is_used: np.ndarray) -> None:
    """A word such as "Average" may be a category, so most of its rows must bear it out."""
    levels = (table.index.get_level_values(k) for k in range(table.index.nlevels))
    texts = [each for each in (*levels, *(k for _, k in table.items())) if each.dtype.kind == "O"]
    labelled = [(each, found) for each in texts if (found := _rows_by_word(each))]
    if not labelled:
        return
    is_plain, values = np.ones(len(table), bool), [*map(_floats, numbers)]
    is_plain[np.concatenate([k for _, found in labelled for k in found.values()])] = False
    keys = [pd.factorize(each)[0] for each in texts[:_COLUMNS_TRIED]]

    def best_reading(labels: Any, row: int, word: str) -> tuple[float, int, str]:
        groups = {k.tobytes(): k for k in _groups(row, is_plain, keys, labels) if k.sum() > 1}
        readings, count = [(1.0, 0, "sum")], sum(np.isfinite(each[row]) for each in values)
        is_phrase = len(re.findall(r"\w+", str(labels.array[row]))) > 2
        for group in groups.values():
            for name in _MEANINGS.get(word, ["sum", "mean"]):
                chances = [_chance(each, row, group, name) for each in values]
                # Some columns have no sum, such as rates. But a row of means has little else.
                if name == "sum" or np.sum(np.isfinite(chances)) > count / 2:
                    chance = len(groups) * _together(chances) * (_PHRASE_ODDS if is_phrase else 1)
                    readings.append((chance, int(np.argmin(chances)), name))
        return min(readings)

    for labels, found in labelled:
        for word, rows in found.items():
            if not len(rows := rows[is_used[rows]]):
                continue
            rows = rows[:: math.ceil(len(rows) / _ROWS_TRIED)]
            readings = [best_reading(labels, row, word) for row in rows]
            chances = np.maximum([each[0] for each in readings], 1e-300)
            fisher = scipy.special.gammaincc(len(rows), -np.log(chances).sum())
            if np.mean(chances < 0.5) > 0.5 and fisher < _MOST_CHANCE:
                row, (_, place, name) = rows[chances.argmin()], readings[chances.argmin()]
                raise _refusal(numbers[place], row, name, labels.array[row])


def _rows_by_word(labels: pd.Series | pd.Index) -> dict[str, np.ndarray]:
    """The rows whose label has each of the words. A word that most rows have marks none."""
    codes, distinct = pd.factorize(labels)
    found: dict[str, list[int]] = {}
    texts = pd.Series(distinct).astype(str).str.lower()
    for code, text in texts[texts.str.contains("tota|gesamt|sum|mean|av[eg]|median|all")].items():
        if len(text) <= _LONGEST_LABEL and (match := _WORDS.search(text)):
            found.setdefault(match[1], []).append(code)
    rows = {word: np.flatnonzero(np.isin(codes, own)) for word, own in found.items()}
    return {word: each for word, each in rows.items() if len(each) <= len(codes) / 2}


def _groups(row: int, is_plain: np.ndarray, keys: list, labels: Any) -> Iterator[np.ndarray]:
    """The rows that a summary may be of: all, the run above or below it, or those of its group."""
    yield is_plain
    runs = np.cumsum(~is_plain)
    for side in (runs[:row][is_plain[:row]][-1:], runs[row:][is_plain[row:]][:1]):
        yield is_plain & np.isin(runs, side)
    shared = [same for each in keys if (same := is_plain & (each == each[row])).any()]
    yield from shared
    yield np.logical_and.reduce([is_plain, *shared])
    if name := _WORDS.sub("", str(labels.array[row])).strip(" :-_()"):  # As in "North Total".
        yield is_plain & np.asarray(labels == name)


def _chance(values: np.ndarray, row: int, group: np.ndarray, statistic: str) -> float:
    """The chance that an ordinary row comes this close, or inf if the gap is past rounding."""
    value, others = values[row], values[group & np.isfinite(values)]
    if not np.isfinite(value) or len(others) < 2:
        return math.inf
    if not (value or others.any()):
        return 1.0
    expected = _STATISTICS[statistic](others)
    own, theirs = _last_digit(values[[row]]), _last_digit(others[:100])
    gap, noise = abs(value - expected), 1e-7 * abs(expected) + 1e-12 * np.abs(others).max()
    # Fractions may have been rounded after they were added up. Counts have not.
    slack = theirs * (theirs < 1) * len(others) ** (0.5 if statistic == "sum" else -0.5)
    if gap > own / 2 + slack + noise:
        return math.inf
    reach = max(gap, min(own, theirs) / 2) + noise
    width = max(2.5 * others.std(), abs(value - others.mean()), 2 * reach)
    return float(max(2 * reach / width, np.mean(np.abs(others - expected) <= reach) - 0.02))


def _together(chances: list[float]) -> float:
    """The chance that as many of the columns come as close."""
    ordered = np.sort(np.minimum(chances, 1))[:_COLUMNS_TRIED]
    ways = scipy.special.comb(len(chances), np.arange(len(ordered)) + 1)
    return float(np.min(np.cumprod(ordered) * ways))


def _last_digit(values: np.ndarray) -> float:
    """The unit that numbers were rounded to, from 1 down. It is 0 if they were not."""
    units = (10.0**-digits for digits in range(7))
    return next((k for k in units if np.allclose(values / k, np.round(values / k), 0, 1e-4)), 0.0)


def _floats(column: pd.Series) -> np.ndarray:
    values = column.to_numpy(float, na_value=np.nan)
    return np.where(np.isfinite(values), values, np.nan)
