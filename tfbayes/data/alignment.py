"""Pairing labelled things by their labels: rows, columns, and a network's inputs and outputs."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pandas as pd

from tfbayes.errors import ModelError

_LABELS_SHOWN = 5


def pandas_parts(value: Any, name: str) -> Iterator[tuple[str, pd.DataFrame | pd.Series]]:
    """Every pandas object in a nest of dicts, tuples and lists, with a name for each."""
    if isinstance(value, pd.DataFrame | pd.Series):
        yield name, value
    elif isinstance(value, Mapping):
        for key, part in value.items():
            yield from pandas_parts(part, f"{name}[{key!r}]")
    elif isinstance(value, tuple | list) and any(hasattr(part, "shape") for part in value[:64]):
        for index, part in enumerate(value):
            yield from pandas_parts(part, f"{name}[{index}]")


def check_rows(values: dict[str, Any], num_rows: int | None = None) -> None:
    """Refuse pandas objects of one length, anywhere in the named `values`, whose labels differ.

    With `num_rows`, only those of that length count, and they are known to describe the same rows.
    Without it they may be unrelated tables, and are taken for that if they share no label.
    """
    first: dict[int, tuple[str, pd.Index]] = {}
    for name, value in values.items():
        for part, labelled in pandas_parts(value, name):
            if num_rows in (None, len(labelled)):
                other = first.setdefault(len(labelled), (part, labelled.index))
                _compare(other, (part, labelled.index), same_rows=num_rows is not None)
                if is_unlabelled(other[1]):
                    first[len(labelled)] = part, labelled.index


def _compare(one: tuple[str, pd.Index], other: tuple[str, pd.Index], same_rows: bool) -> None:
    (name, labels), (other_name, other_labels) = one, other
    if labels.equals(other_labels):
        return
    own, others = (each.to_flat_index() for each in (labels, other_labels))
    only_own, only_others = own[~own.isin(others)], others[~others.isin(own)]
    by_position = f"or pass {other_name}.to_numpy() to pair them by position."
    if only_own.empty and only_others.empty:
        raise ModelError(
            f"{name} and {other_name} have the same row labels in different orders. Pass "
            f"{other_name}.loc[{name}.index] to pair rows by label, {by_position}"
        )
    # A default index beside one with which it shares nothing, such as dates, contradicts nothing.
    has_default_index = is_unlabelled(own) or is_unlabelled(others)
    if len(only_own) == len(own) and (has_default_index or not same_rows):
        if not (same_rows and (_is_shuffled(own) or _is_shuffled(others))):
            return
        raise ModelError(
            f"Of {name} and {other_name}, one has been shuffled or sorted, and the other has a "
            f"default index, so their rows may not match. Take both from one frame, {by_position}"
        )
    raise ModelError(
        f"{name} and {other_name} have different row labels: only the first has "
        f"{_some(only_own)}, and only the second has {_some(only_others)}. Take both from one "
        f"frame after dropping its rows, as in frame.dropna(), {by_position}"
    )


def is_unlabelled(labels: pd.Index) -> bool:
    return labels.name is None and labels.equals(pd.RangeIndex(len(labels)))


def _is_shuffled(labels: pd.Index) -> bool:
    """Whether these are row numbers or dates that have lost their order."""
    had_order = labels.dtype.kind == "M" or (labels.dtype.kind in "iu" and labels.name is None)
    has_order = labels.is_monotonic_increasing or labels.is_monotonic_decreasing
    return had_order and labels.is_unique and not has_order


def _some(labels: pd.Index) -> str:
    more = len(labels) - _LABELS_SHOWN
    return str(labels[:_LABELS_SHOWN].tolist()) + (f" and {more:,} more" if more > 0 else "")


def row_index(value: Any, count: int) -> pd.Index:
    """The labels of the rows: those of a pandas object in `value`, else their positions."""
    labels = [part.index for _, part in pandas_parts(value, "") if len(part) == count]
    return min(labels, key=is_unlabelled, default=pd.RangeIndex(count))


def names_of(value: Any) -> list[Any]:
    """The names of a table's columns or of a dict's parts. Empty for anything else."""
    return list(value.keys()) if isinstance(value, pd.DataFrame | Mapping) else []


def in_order(value: Any, wanted: Sequence[Any], name: str) -> list[Any] | None:
    """The parts of `value` that have the `wanted` names, or None if it uses none of those names."""
    given = names_of(value)
    missing = [each for each in wanted if each not in given]
    if len(missing) == len(wanted):
        return None
    if missing:
        raise ModelError(
            f"{name} has {given}, but needs {list(wanted)}. Add or rename {missing}, or pass an "
            "array to pair them by position."
        )
    return [value[each] for each in wanted]
