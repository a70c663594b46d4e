"""`GivenRows`: the data as the user passed them, with a dataset read as far as memory allows."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tfbayes import options
from tfbayes.data.rows.categories import as_labels, every_label, has_text, with_telling_rows
from tfbayes.data.rows.shards import Surveyed, survey_among
from tfbayes.data.rows.streams import Stream, is_stream, take
from tfbayes.data.rows.survey import hashes, survey
from tfbayes.errors import ModelError
from tfbayes.runtime.replicas import Replicas


class GivenRows(NamedTuple):
    """All the rows or, with a `stream`, the sample in its survey.

    Attributes:
        order: Where each row came, if they were sorted because their own order can change.
    """

    x: Any
    y: Any
    row_weights: Any = None
    censored: Any = None
    stream: Surveyed | None = None
    order: np.ndarray | None = None

    def as_they_came(self) -> "GivenRows":
        """All the rows, in memory, and in their own order."""
        if self.stream:
            return GivenRows(*survey(self.stream.stream, whole=True).rows)
        return self if self.order is None else GivenRows(*take(self[:2], np.argsort(self.order)))


def given_rows(
    x: Any,
    y: Any = None,
    row_weights: Any = None,
    censored: Any = None,
    num_rows: Any = None,
    x_rank: int = 2,
    replicas: Replicas | None = None,
    keeps_text: bool = False,
) -> GivenRows:
    """A dataset's text is read as categories.

    Args:
        x_rank: The number of axes in a batch of the first input.
        replicas: They share the reading.
        keeps_text: Whether text in `x` stays as it is.
    """
    num_rows = options.optional_count("num_rows", num_rows)
    if not is_stream(x):
        if y is None:
            raise ModelError("y is missing. Pass it, or make x a tf.data.Dataset of (x, y) pairs.")
        if num_rows is not None:
            raise ModelError("num_rows is for a dataset that repeats. With arrays, leave it out.")
        return GivenRows(x, y, row_weights, censored)
    misfit = ModelError(
        "A dataset must yield (x, y) or (x, y, sample weight), and y, row_weights and censored "
        "must then be left out. Join datasets with tf.data.Dataset.zip."
    )
    if not (y is None and row_weights is None and censored is None):
        raise misfit
    labelled = slice(int(keeps_text), 2)
    pick = partial(every_label, labelled) if has_text(x, labelled) else None
    surveyed = survey_among(Stream(x, x_rank, num_rows), replicas, pick)
    if len(surveyed.found.rows) not in (2, 3):
        raise misfit
    if pick is None:
        return surveyed_rows(surveyed)
    if surveyed.found.counts is not None:
        surveyed = surveyed._replace(found=with_telling_rows(surveyed.found))
    given = surveyed_rows(surveyed)
    return given._replace(
        x=given.x if keeps_text else as_labels(given.x, "x"), y=as_labels(given.y, "y")
    )


def surveyed_rows(surveyed: Surveyed) -> GivenRows:
    found = surveyed.found
    if found.counts is not None:
        return GivenRows(*found.rows)._replace(stream=surveyed)
    if not found.is_shuffled:
        return GivenRows(*found.rows)
    # Sorted, a shuffled dataset is the same model every time.
    order = np.argsort(hashes(found.rows), kind="stable")
    return GivenRows(*take(found.rows, order))._replace(order=order)
