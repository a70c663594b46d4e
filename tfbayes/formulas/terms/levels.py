"""`Levels`: the labels of a grouping factor, and the codes of any rows among them."""

import contextlib
import decimal
from typing import Any

import numpy as np
import pandas as pd

from tfbayes.data import columns


class Levels:
    """The combinations of values in the columns of a table.

    Attributes:
        keys: Those values, in order. `labels` has them as text.
    """

    def __init__(self, table: pd.DataFrame) -> None:
        first = table.iloc[:, 0]
        if table.shape[1] == 1 and isinstance(first.dtype, pd.CategoricalDtype):
            declared = pd.Index(columns.find_levels(first, True), dtype=object)
            self.keys = pd.MultiIndex.from_arrays([declared])
        else:
            keys = pd.MultiIndex.from_arrays([columns.labels(k) for _, k in table.items()]).unique()
            numbers_first = sorted(keys, key=lambda key: [(isinstance(k, str), k) for k in key])
            self.keys = pd.MultiIndex.from_tuples(numbers_first)
        self.labels = _as_text(self.keys)

    def _search(self, table: pd.DataFrame) -> tuple[pd.MultiIndex, np.ndarray]:
        found = (_as_trained(k, self.keys.unique(at)) for at, (_, k) in enumerate(table.items()))
        keys = pd.MultiIndex.from_arrays([*found])
        return keys, self.keys.get_indexer(keys)

    def known(self, table: pd.DataFrame, fault: str, remedy: str) -> np.ndarray:
        """The rows' codes. A new level is refused with these words."""
        keys, codes = self._search(table)
        if (codes < 0).any():
            shown = pd.Series(_as_text(keys), table.index, name=":".join(table.columns))
            columns.reject_rows(shown, codes < 0, fault, remedy)
        return codes.astype(np.int32)

    def find(self, table: pd.DataFrame, allows_new: bool = False) -> tuple[np.ndarray, Any]:
        """The rows' codes, with any new levels past the known ones, and their labels' hashes."""
        if not allows_new:
            remedy = "To draw its effects from the population, pass new_groups=True."
            return self.known(table, "a group that was not in the data", remedy), 0
        keys, codes = self._search(table)
        codes[codes < 0] = len(self.keys) + pd.factorize(keys[codes < 0])[0]
        hashes = pd.util.hash_array(np.array(_as_text(keys), object))
        return codes.astype(np.int32), (hashes >> np.uint64(1)).astype(np.int64)


def _as_trained(column: pd.Series, known: pd.Index) -> pd.Series:
    """The labels, with "1" as the training data's 1, and 1 as its "1".

    A reader of files makes a whole column text if one of its values is.
    """
    labels = columns.labels(column).astype(object)
    others = labels[~labels.isin(known)].drop_duplicates()
    if others.empty:
        return labels
    by_meaning: dict[object, list[Any]] = {}
    for label in known:
        by_meaning.setdefault(_meaning(label), []).append(label)
    found = {}
    for label in others:
        same = by_meaning.get(_meaning(label), [])
        if len(same) == 1 and isinstance(label, str) != isinstance(same[0], str):
            found[label] = same[0]
        elif same and column.dtype != "category":
            remedy = (
                f"The data had {same}. Spell it so or, for a new group, use astype('category')."
            )
            columns.reject_rows(labels, labels == label, "a second spelling of a group", remedy)
    return pd.Series([found.get(label, label) for label in labels], labels.index, object)


def _meaning(label: object) -> object:
    """What the ways of writing a number, a date or a word have in common."""
    text = " ".join(str(label).removesuffix(" 00:00:00").casefold().split())
    with contextlib.suppress(decimal.InvalidOperation):
        if (number := decimal.Decimal(text)).is_finite():
            return number
    return text


def _as_text(keys: pd.MultiIndex) -> list[str]:
    def text(label: object) -> str:
        return str(int(label) if isinstance(label, float) and label.is_integer() else label)

    return [":".join(map(text, each)) for each in keys]
