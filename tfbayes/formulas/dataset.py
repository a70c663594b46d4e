"""A regression's table from a dataset: all of it if it is small, or else a telling sample."""

import re
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import tensorflow as tf

from tfbayes.data.rows.categories import first_column, first_of_each, with_telling_rows
from tfbayes.data.rows.given import surveyed_rows
from tfbayes.data.rows.shards import Surveyed, survey_among
from tfbayes.data.rows.streams import Stream, length, take
from tfbayes.data.rows.survey import Survey
from tfbayes.diagnostics import statistics
from tfbayes.errors import ModelError, warn_at_caller
from tfbayes.formulas.table import (
    MISSING_REMEDY,
    Specification,
    as_table,
    columns_needed,
    term_lists,
)
from tfbayes.formulas.terms.columns import columns_used
from tfbayes.runtime.replicas import Replicas

_LEAST_SAMPLED = 2**14


class Opened(NamedTuple):
    """A dataset's rows or, with a `stream`, some that each stand for as many as its survey counts.

    Rows that were sorted are labelled by where they came.
    """

    frame: pd.DataFrame
    stream: Surveyed | None


def open_table(spec: Specification, dataset: Any, replicas: Replicas) -> Opened:
    kinds = _kinds(dataset)
    for name, value in spec.beside.items():
        if not isinstance(value, str) and np.ndim(value):
            raise ModelError(f"With a dataset, {name} must be the name of one of its columns.")
    empty = pd.DataFrame(columns=list(kinds))
    names = columns_needed(spec, empty)  # The response's come first.
    pairs = dataset.map(
        tf.autograph.experimental.do_not_convert(
            lambda k: ({name: k[name] for name in names}, k[names[0]])
        )
    )
    stream = Stream(pairs, 1, keep=partial(_whole_rows, spec.drops_missing))
    text = {name for name in names if kinds[name] in (tf.string, tf.bool)}
    surveyed = survey_among(stream, replicas, partial(_telling, _categories(spec, empty, text)))
    if dropped := (found := surveyed.found).num_dropped:
        message = f"Dropped {dropped:,} of {found.num_rows + dropped:,} rows for missing values."
        warn_at_caller(message, UserWarning)
    if found.counts is None:
        frame = as_table((given := surveyed_rows(surveyed)).x, "data")
        return Opened(frame if given.order is None else frame.set_axis(given.order), None)
    found = with_telling_rows(_with_copies(found))
    return Opened(as_table(found.rows[0], "data"), surveyed._replace(found=found))


def _kinds(dataset: Any) -> dict[str, tf.DType]:
    spec = getattr(dataset, "element_spec", None)
    if not isinstance(spec, dict) or not all(isinstance(k, tf.TensorSpec) for k in spec.values()):
        raise ModelError(
            "A dataset must be a tf.data.Dataset of dicts of columns, the response among them. "
            "With make_csv_dataset, leave out label_name, and pass num_epochs=1."
        )
    return {name: each.dtype for name, each in spec.items()}


def _whole_rows(drops_missing: bool, chunk: tuple) -> np.ndarray:
    is_whole = np.ones(length(chunk), bool)
    for name, values in chunk[0].items():
        column = values.reshape(len(values), -1)
        is_missing = (column == b"" if column.dtype == object else column != column).any(1)
        if is_missing.any() and not drops_missing:
            raise ModelError(
                f"Column '{name}' of the dataset has a missing value. {MISSING_REMEDY}"
            )
        is_whole &= ~is_missing
    return is_whole


def _categories(spec: Specification, empty: pd.DataFrame, text: set[str]) -> list[list[str]]:
    """The sets of columns of which every combination that occurs must be seen."""
    first, others = spec.parsed()
    found = [[*group.factor] for each in (first, *others.values()) for group in each.groups]
    coded = set(re.findall(r"\bC\(\s*`?([^`,()]+?)`?\s*[,)]", " ".join(spec.formulas)))
    for term in (term for terms in term_lists(spec) for term in terms):
        found.append([name for name in columns_used([term], empty) if name in text | coded])
    found += [[spec.beside["censored"]]] if isinstance(spec.beside.get("censored"), str) else []
    if spec.response.classes and (name := first.response.strip("`")) in empty:
        found.append([name])
    return [list(each) for each in dict.fromkeys(map(tuple, found)) if each]


def _telling(categories: list[list[str]], rows: tuple) -> np.ndarray:
    """The first row of every category, and those with each column's least and greatest number."""
    numbers = [first_column(each) for each in rows[0].values() if each.dtype != object]
    ends = [place for each in numbers for place in (each.argmin(), each.argmax())]
    firsts = first_of_each({name: rows[0][name] for name in each} for each in categories)
    return np.union1d(firsts, ends).astype(int)


def _with_copies(found: Survey) -> Survey:
    """A transform such as scale() takes no weights, so rows that come more often are repeated."""
    assert found.counts is not None
    if not np.ptp(found.counts):
        return found
    chosen = statistics.resample(found.counts, max(len(found.counts), _LEAST_SAMPLED))
    return found._replace(rows=take(found.rows, chosen), counts=np.ones(len(chosen)))
