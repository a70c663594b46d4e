"""A regression's `Rows`, from a table or from a dataset of dicts of columns."""

import contextlib
import re
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import tensorflow as tf

from tfbayes.annotations import Nest
from tfbayes.data import columns
from tfbayes.data.rows.categories import first_column, first_of_each
from tfbayes.data.rows.nests import hashes, joined, length, take
from tfbayes.data.rows.opening import open_stream
from tfbayes.data.rows.rows import Given, Rows
from tfbayes.data.rows.streams import Stream, is_dataset, stream_of
from tfbayes.errors import ModelError
from tfbayes.formulas.specification import MISSING_REMEDY, Specification, terms_of, usable_rows
from tfbayes.formulas.terms.columns import columns_used
from tfbayes.runtime.replicas import Replicas


def open_table(spec: Specification, data: Any, replicas: Replicas) -> Rows:
    """The rows, with a table as `sample.x`. A large dataset's sample keeps every category."""
    rows = _open_dataset(spec, data, replicas) if is_dataset(data) else Rows(Given(data))
    frame = usable_rows(spec, rows.sample.x)
    for group in (group for each in spec.parsed() for group in each.groups):
        for name in group.factor:
            columns.check_spelling(frame[name])
    return replace(rows, sample=Given(frame))


def _open_dataset(spec: Specification, data: Any, replicas: Replicas) -> Rows:
    if spec.missing == "impute":
        raise ModelError('missing="impute" needs all rows at once. Pass a table, not a dataset.')
    whole = stream_of(data, 1)
    element: Nest = whole.source.element_spec
    parts = element.values() if isinstance(element, dict) else [None]
    if not all(isinstance(each, tf.TensorSpec) for each in parts):
        raise ModelError(
            "A dataset must yield dicts of columns, the response among them. "
            "With make_csv_dataset, leave out label_name."
        )
    for name, value in spec.extra_columns.items():
        if not isinstance(value, str) and np.ndim(value):
            raise ModelError(f"With a dataset, {name} must be the name of one of its columns.")
    empty = pd.DataFrame(columns=list(element))
    names = spec.columns_needed(empty)

    @tf.autograph.experimental.do_not_convert
    def as_pair(row: dict[str, tf.Tensor]) -> tuple:
        return {name: row[name] for name in names}, row[names[0]]

    keep = partial(_whole_rows, spec.missing == "drop", names)
    stream = Stream(whole.source.map(as_pair), 1, filters=(keep,), columns=tuple(names))
    text = {name for name in names if element[name].dtype in (tf.string, tf.bool)}
    rows = open_stream(stream, replicas, partial(_required, _categories(spec, empty, text)), True)
    if rows.order is None or replicas.num_workers > 1:
        return rows
    with contextlib.suppress(ModelError):  # An unused column may be ragged.
        return _in_common_order(rows, whole.where(keep), names)
    return rows


def _in_common_order(rows: Rows, whole: Stream, names: list[str]) -> Rows:
    """Give held rows an order that does not depend on the formula, so that fits can be compared.

    That is the dataset's own or, if it shuffles, the order of a hash of all its columns.
    """
    assert rows.order is not None
    ours, own, of_all = hashes(rows.sample.x), [], []
    for (chunk,) in whole.chunks():
        own.append(hashes({name: chunk[name] for name in names}))
        of_all.append(hashes(chunk))
    again, places = joined(own), np.argsort(rows.order)
    if not np.array_equal(np.sort(again), np.sort(ours)):  # It drops a remainder at random.
        return rows
    if not np.array_equal(again, ours[places]):
        wanted = again[np.argsort(joined(of_all))]
        places[np.argsort(wanted, kind="stable")] = np.argsort(ours, kind="stable")
    sample = Given(take(rows.sample.x, places))
    return Rows(sample, None, rows.order[places], hash_order=np.argsort(places))


def _whole_rows(drops_missing: bool, names: list[str], chunk: tuple) -> np.ndarray:
    is_whole = np.ones(length(chunk), bool)
    for name in names:
        column = chunk[0][name].reshape(len(is_whole), -1)
        is_missing = (column == b"" if column.dtype == object else column != column).any(1)
        if is_missing.any() and not drops_missing:
            fault = f"Column '{name}' of the dataset has a missing value."
            raise ModelError(f"{fault} {MISSING_REMEDY}")
        is_whole &= ~is_missing
    return is_whole


def _categories(spec: Specification, empty: pd.DataFrame, text: set[str]) -> list[list[str]]:
    """The sets of categorical columns whose every combination must be in the sample."""
    parsed = spec.parsed()
    found = [[*group.factor] for each in parsed for group in each.groups]
    terms = [term for each in parsed for formula in terms_of(each) for term in formula]
    coded = set(
        re.findall(
            r"\b(?:C|factor|ordered|relevel)\(\s*`?([^`,()]+?)`?\s*[,)]", " ".join(spec.formulas)
        )
    )
    found += [[k for k in columns_used([term], empty) if k in text | coded] for term in terms]
    if isinstance(censored := spec.extra_columns.get("censored"), str):
        found.append([censored])
    if spec.family.classes and (name := parsed[0].response.strip("`")) in empty:
        found.append([name])
    found += [[name] for name in sorted(coded) if name in empty]
    return [list(each) for each in dict.fromkeys(map(tuple, found)) if each]


def _required(categories: list[list[str]], rows: tuple) -> np.ndarray:
    """The first row of every category, and the rows with each column's minimum and maximum."""
    numbers = [first_column(each) for each in rows[0].values() if each.dtype != object]
    ends = [place for each in numbers for place in (each.argmin(), each.argmax())]
    firsts = first_of_each({name: rows[0][name] for name in each} for each in categories)
    return np.union1d(firsts, ends).astype(int)
