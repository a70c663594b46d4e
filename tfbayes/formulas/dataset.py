"""A regression's `Rows`, from a table or from a dataset of dicts of columns."""

import re
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import tensorflow as tf

from tfbayes.annotations import Nest
from tfbayes.data.rows.categories import first_column, first_of_each
from tfbayes.data.rows.nests import length
from tfbayes.data.rows.opening import open_stream
from tfbayes.data.rows.rows import Given, Rows
from tfbayes.data.rows.streams import is_dataset, stream_of
from tfbayes.errors import ModelError
from tfbayes.formulas.specification import MISSING_REMEDY, Specification, terms_of, usable_rows
from tfbayes.formulas.terms.columns import columns_used
from tfbayes.runtime.replicas import Replicas


def open_table(spec: Specification, data: Any, replicas: Replicas) -> Rows:
    """The rows, with a table as `sample.x`. A large dataset's sample keeps every category."""
    if not is_dataset(data):
        return Rows(Given(usable_rows(spec, data)))
    element: Nest = getattr(data, "element_spec", None)
    parts = element.values() if isinstance(element, dict) else [None]
    if not all(isinstance(each, tf.TensorSpec) for each in parts):
        raise ModelError(
            "A dataset must be a tf.data.Dataset of dicts of columns, the response among them. "
            "With make_csv_dataset, leave out label_name, and pass num_epochs=1."
        )
    for name, value in spec.extra_columns.items():
        if not isinstance(value, str) and np.ndim(value):
            raise ModelError(f"With a dataset, {name} must be the name of one of its columns.")
    empty = pd.DataFrame(columns=list(element))
    names = spec.columns_needed(empty)

    @tf.autograph.experimental.do_not_convert
    def as_pair(row: dict[str, tf.Tensor]) -> tuple:
        return {name: row[name] for name in names}, row[names[0]]

    stream = stream_of(data.map(as_pair), 1).where(partial(_whole_rows, spec.drops_missing))
    text = {name for name in names if element[name].dtype in (tf.string, tf.bool)}
    rows = open_stream(stream, replicas, partial(_required, _categories(spec, empty, text)), True)
    return replace(rows, sample=Given(usable_rows(spec, rows.sample.x)))


def _whole_rows(drops_missing: bool, chunk: tuple) -> np.ndarray:
    is_whole = np.ones(length(chunk), bool)
    for name, values in chunk[0].items():
        column = values.reshape(len(values), -1)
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
