"""The `x` that `build` is given, and where rows to predict at stand among the training rows."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import tensorflow as tf

from tfbayes.annotations import Nest
from tfbayes.data.alignment import is_unlabelled, pandas_parts
from tfbayes.data.frames import as_pandas, is_container
from tfbayes.data.reader import Reader, named_frame, readers
from tfbayes.data.rows.nests import as_arrays
from tfbayes.data.table import require_columns
from tfbayes.errors import ModelError

# Fewer equal rows than this may be chance, unless the first is like no other.
_TELLING_RUN = 8
_IN_ORDER = "This model's rows depend on their order, so"


@dataclass(frozen=True, eq=False)
class Form:
    """How `build` takes `x`: as a `Model`'s likelihood does or, with no `reader`, as it came."""

    example: Any
    reader: Reader | None = None
    dtype: tf.DType = tf.float64

    def read(self, x: Any) -> Nest:
        """A nest of arrays or pandas objects, which have their own copy of the values."""
        return as_arrays(self.reader.read(x)) if self.reader else _like(self.example, as_pandas(x))

    def present(self, rows: Nest) -> Any:
        if self.reader is None:  # A copy, since `build` may add columns.
            return tf.nest.map_structure(lambda part: part.copy(), rows)
        return self.reader.present(tf.nest.map_structure(tf.constant, rows), self.dtype)


def forms(x: Any) -> Iterator[Form]:
    """The forms to try. Only `build` knows its dtype, and whether it is written in TensorFlow."""
    usable = x.select_dtypes(exclude=["datetime", "datetimetz"]) if hasattr(x, "columns") else x
    is_narrow = all(getattr(part, "dtype", "") == "float32" for part in tf.nest.flatten(x))
    for dtype in (tf.float64, tf.float32)[:: -1 if is_narrow else 1]:
        try:
            found = list(readers(usable, "x", dtype, False))
        except ModelError:
            if not any(pandas_parts(x, "x")) or pd.isna(cells(_like(x, x))).any():
                raise
            break  # It holds what no tensor can, such as names.
        yield from (Form(x, reader, dtype) for reader in found)
    yield Form(x)


def _like(example: Any, x: Any) -> Nest:
    if isinstance(example, pd.DataFrame):
        require_columns(frame := named_frame(x, list(example.columns), "x"), list(example.columns))
        return frame[example.columns].copy()
    if isinstance(example, pd.Series):
        return pd.Series(x, name=example.name, copy=True)
    try:
        if isinstance(example, dict):
            return {key: _like(part, x[key]) for key, part in example.items()}
        if is_container(example):
            return tuple(_like(*pair) for pair in zip(example, x, strict=True))
        return np.array(x).reshape(len(x), *np.shape(example)[1:])
    except (LookupError, TypeError, ValueError) as error:
        raise ModelError(f"x must have the form that it had at first: {error}") from error


def rearranged(parts: list[Nest], places: np.ndarray) -> Nest:
    """Some of the rows of several nests, counted end to end."""

    def of_leaves(*leaves: Any) -> Any:
        if isinstance(leaves[0], np.ndarray):
            return np.concatenate(leaves)[places]
        whole = pd.concat(leaves).iloc[places]
        return whole if whole.index.is_unique else whole.reset_index(drop=True)

    return tf.nest.map_structure(of_leaves, *parts)


def cells(rows: Nest) -> np.ndarray:
    """A number for each value, as [row, column], by which to recognise rows."""

    def numbers(part: Any) -> np.ndarray:
        if isinstance(part, pd.DataFrame):
            return np.column_stack([numbers(column) for _, column in part.items()])
        if (values := np.asarray(part)).dtype.kind not in "biuf":
            hashes = pd.util.hash_array(values.ravel().astype(str).astype(object)) >> np.uint64(11)
            values = np.where(pd.isna(values), np.nan, hashes.reshape(values.shape))
        return values.reshape(len(values), -1).astype(float)

    return np.column_stack([numbers(part) for part in tf.nest.flatten(rows)])


class Labelled(NamedTuple):
    """Some rows' `cells`, and their index."""

    cells: np.ndarray
    index: pd.Index


def located(own: Labelled, new: Labelled, is_ordered: bool, may_change: bool) -> np.ndarray:
    """Each new row's place among the training rows, or -1 if it is not one of them.

    With `may_change`, a training row is recognised although some of its values differ.
    """
    count, size = len(own.cells), len(new.cells)
    has_labels = own.index.is_unique and not is_unlabelled(new.index)
    if has_labels:
        places = own.index.get_indexer(new.index)
    else:
        start = _offset(own.cells, new.cells)
        places = np.arange(size) + (start if start is not None else 0 if size >= count else count)
        places[places >= count] = -1
    known = np.flatnonzero(places >= 0)
    agrees = own.cells[places[known]] == new.cells[known]
    if not agrees.all():
        varies = (own.cells != own.cells[0]).any(0)
        is_lone = varies.sum() == 1 and (has_labels or size == count)
        if not (may_change and (is_lone or (agrees.all(0) & varies).any())):
            if has_labels and is_ordered:
                raise ModelError(
                    f"{_IN_ORDER} rows are found by their labels. x has those of training rows, "
                    f"such as {new.index[known[0]]}, but no column of their values. Give later "
                    "rows later labels, or use reset_index(drop=True)."
                )
            places[known[~agrees.all(1) if has_labels else slice(None)]] = -1
    if has_labels and is_ordered:
        _require_next(own.index, new.index[places < 0])
    return places


def _offset(own: np.ndarray, new: np.ndarray) -> int | None:
    """Where a run of the training rows starts, if the new rows begin with one."""
    if np.array_equal(own, new[: len(own)]):
        return 0
    starts = np.flatnonzero((own == new[0]).all(1))
    found: list[int] = []
    for start in starts:
        run = own[start : start + len(new)]
        least = min(2, len(new)) if len(starts) == 1 else _TELLING_RUN
        if len(run) >= least and np.array_equal(run, new[: len(run)]):
            if found or (len(starts) > 1 and (run == run[0]).all()):
                return None
            found.append(int(start))
    return found[0] if found else None


def _require_next(own: pd.Index, later: pd.Index) -> None:
    """Refuse labels that do not go on from the training rows', if those are times or numbers."""
    kinds = {each.dtype.kind for each in (own, later)}
    is_timed = (kinds <= set("iuf") or kinds == {"M"}) and own.is_monotonic_increasing
    if not (is_timed and len(later) and len(own) > 1):
        return
    both = own.append(later)
    gaps, last = both[1:] - both[:-1], len(own) - 1
    if not both.is_monotonic_increasing or gaps[last:].max() > 1.5 * gaps[:last].max():
        raise ModelError(
            f"{_IN_ORDER} new ones must follow the training rows, which end at {own[-1]}. The new "
            f"labels, from {later[0]} on, skip some or are out of order. Pass all the rows "
            "between, sorted. If the labels are not times, use reset_index(drop=True)."
        )
