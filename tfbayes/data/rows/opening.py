"""Making `Rows` of the user's arrays or dataset, to train on or to predict at."""

import contextlib
import hashlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfbayes import options
from tfbayes.annotations import Nest
from tfbayes.data import picking
from tfbayes.data.frames import as_pandas, refuse_other_rows, without_empty_rows
from tfbayes.data.rows import limits
from tfbayes.data.rows.categories import as_labels, every_label
from tfbayes.data.rows.copies import hides_a_repeat, repeats
from tfbayes.data.rows.csv_files import check_csv_files
from tfbayes.data.rows.first_pass import FirstPass, Require, digest
from tfbayes.data.rows.nests import hashes, joined, length, row_bytes, take
from tfbayes.data.rows.pipelines import has_stage, reshuffles
from tfbayes.data.rows.rows import Given, Rows, Source
from tfbayes.data.rows.shards import own_files, survey_among
from tfbayes.data.rows.streams import EMPTY, Stream, is_dataset, stream_of
from tfbayes.diagnostics import statistics
from tfbayes.errors import ModelError, warn_at_caller
from tfbayes.runtime.replicas import Replicas

_LEAST_RESAMPLED = 2**14
_COPIES = (
    "Every copy would count as evidence, and make the posterior too sure. Leave out repeat(), give "
    "make_csv_dataset num_epochs=1, and list each file once. A Model or a network also takes "
    "num_rows, the length of one pass. If the copies are observations, give one a weight instead. "
    "Do not balance classes: a posterior needs them in their own proportions."
)
_REORDERED = (
    "The dataset's rows change or come in another order at each pass, so predictions would not "
    "line up with them. Predict on a dataset without shuffling or augmentation. make_csv_dataset "
    "and list_files need shuffle=False."
)


def open_rows(
    given: Given,
    num_rows: Any = None,
    replicas: Replicas | None = None,
    x_rank: int = 2,
    keeps_text: bool = False,
) -> Rows:
    """The rows of arrays, or of a dataset of `(x, y)` or `(x, y, weight)` in `given.x`.

    Args:
        replicas: The workers that share the reading of a dataset.
        x_rank: The number of axes in a batch of the first input.
        keeps_text: Whether a dataset's text in `x` stays text. Otherwise it is read as categories.
    """
    num_rows = options.optional_count("num_rows", num_rows)
    if not is_dataset(given.x):
        if given.y is None:
            raise ModelError("y is missing. Pass it, or make x a tf.data.Dataset of (x, y) pairs.")
        if num_rows is not None:
            raise ModelError("num_rows is for a dataset that repeats. With arrays, leave it out.")
        given = Given(*without_empty_rows(*map(as_pandas, given)))
        refuse_other_rows(given.x, given.y)
        return Rows(given)
    stream = stream_of(given.x, x_rank, num_rows)
    if any(each is not None for each in given[1:]) or len(stream.structure) not in (2, 3):
        raise ModelError(
            "A dataset must yield (x, y) or (x, y, sample weight), and y, row_weights and censored "
            "must then be left out. Join datasets with tf.data.Dataset.zip."
        )
    labelled = slice(int(keeps_text), 2)
    has_text = any(k.dtype == tf.string for k in tf.nest.flatten(stream.structure[labelled]))
    rows = open_stream(stream, replicas, partial(every_label, labelled) if has_text else None)
    x, y, *others = rows.sample
    x = x if keeps_text else as_labels(x, "x")
    return Rows(Given(x, as_labels(y, "y"), *others), rows.source, rows.order)


def reweighted(given: Rows, weights: np.ndarray, keeps_count: bool = True) -> Rows:
    """Held rows with other weights, and without those whose weight is 0.

    With `keeps_count` a copy of another row takes the place of each, still with no weight.
    """
    kept = np.flatnonzero(weights)
    places = np.where(weights > 0, np.arange(len(weights)), kept[0]) if keeps_count else kept
    x, y, _, censored = (picking.at_rows(part, places) for part in given.sample)
    return Rows(Given(x, y, weights if keeps_count else weights[kept], censored))


def open_stream(
    stream: Stream, replicas: Replicas | None, require: Require | None, has_copies: bool = False
) -> Rows:
    """Hold a small stream whole. Of a large one, hold a sample and the rows that `require` picks.

    With `has_copies`, the sample repeats the rows that occur often, for code that takes no weights.
    """
    replicas = replicas or Replicas()
    replicas.everywhere(lambda: _refuse_repeats(stream))
    _check_files(stream, replicas)
    found, shard = survey_among(stream, replicas, require)
    # Without such stages, equal rows are the data's own, as they would be in an array.
    may_copy = has_stage(stream.source, "Repeat", "Concat", "FlatMap", "Interleave")
    if (found.copies >= 2 and may_copy) or (found.copies > 1 and hides_a_repeat(stream.source)):
        raise ModelError(
            f"The dataset's rows repeat, each about {found.copies:.2g} times. {_COPIES}"
        )
    if dropped := found.num_dropped:
        message = f"Dropped {dropped:,} of {found.num_rows + dropped:,} rows for missing values."
        warn_at_caller(message, UserWarning)
    sample, counts = found.rows, found.counts
    if counts is None:
        # Sorted by hash, a shuffled dataset gives the same model every time.
        order = np.argsort(hashes(sample), kind="stable") if found.is_shuffled else None
        return Rows(Given(*(sample if order is None else take(sample, order))), None, order)
    if has_copies and np.ptp(counts):
        chosen = statistics.resample(counts, max(len(counts), _LEAST_RESAMPLED))
        sample, counts = take(sample, chosen), np.ones(len(chosen))
    if found.required:
        # Add missing category rows with weight 1, and rescale the other weights to the row count.
        extra = take(found.required, ~np.isin(hashes(found.required), hashes(sample)))
        counts = counts * max(found.num_rows - length(extra), 1) / counts.sum()
        sample, counts = joined([sample, extra]), np.r_[counts, np.ones(length(extra))]
    facts = found.num_rows, found.fingerprint, counts, shard, row_bytes(sample), found.is_sorted
    return Rows(Given(*sample), Source(stream, *facts))


def _refuse_repeats(stream: Stream) -> None:
    if has_stage(stream.source, "Repeat", "Concat", "Directed"):
        with contextlib.suppress(tf.errors.OpError):  # The first pass reports it.
            if repeats(stream.source, stream.num_elements):
                raise ModelError(f"The dataset repeats its rows. {_COPIES}")


def _check_files(stream: Stream, replicas: Replicas) -> None:
    own = (Replicas() if stream.has_own_files else replicas).own_slice
    replicas.everywhere(lambda: check_csv_files(stream.source, own, stream.columns))


class OrderedRows(NamedTuple):
    """Rows to predict at, whose answers must line up with them."""

    num_rows: int
    # Gives this worker's `x` in parts, each with the place of its first row among all.
    parts: Callable[[], Iterator[tuple[Nest, int]]]
    example: Nest = None  # A row of `x` if the rows are streamed. Otherwise there is one part.


def open_in_order(stream: Stream, replicas: Replicas) -> OrderedRows:
    """Open a dataset to predict at. Every pass must give the same rows in the same order."""
    if reshuffles(stream.source):
        raise ModelError(_REORDERED)
    _check_files(stream, replicas)
    # Files that are interleaved would come in another order if each worker took its own.
    own = "" if replicas.num_workers == 1 or stream.mixes_rows else own_files(stream, replicas)
    stream = stream if isinstance(own, str) else own
    seen = replicas.everywhere(lambda: _first_pass_in_order(stream))
    if isinstance(own, str):
        require_same_rows(seen.digests, replicas)
        wanted, before, total = replicas.own_slice(seen.num_rows), 0, seen.num_rows
    else:
        counts = replicas.all_gather(lambda: seen.num_rows)
        wanted, before, total = slice(0, seen.num_rows), sum(counts[: replicas.worker]), sum(counts)
    if not total:
        raise ModelError(EMPTY)
    held = seen.held and [joined(seen.held)]

    def parts() -> Iterator[tuple[Nest, int]]:
        start = 0
        for index, chunk in enumerate(stream.chunks() if held is None else held):
            if held is None and [digest(hashes(chunk))] != seen.digests[index : index + 1]:
                raise ModelError(_REORDERED)
            low, high = max(wanted.start, start), min(wanted.stop, start + length(chunk))
            if low < high:
                yield take(chunk[0], slice(low - start, high - start)), before + low
            start += length(chunk)

    example = joined([take(next(stream.chunks())[0], slice(1))]) if held is None else None
    return OrderedRows(total, parts, example)


def _first_pass_in_order(stream: Stream) -> FirstPass:
    """A first pass, and the start of a second, since Python code can shuffle unseen."""
    seen, again = FirstPass(stream, limits.RESIDENT_BYTES), next(stream.chunks(), None)
    if again is not None and [digest(hashes(again))] != seen.digests[:1]:
        raise ModelError(_REORDERED)
    return seen


def require_same_rows(digests: list[bytes], replicas: Replicas) -> None:
    if len(set(replicas.all_gather(hashlib.sha256(b"".join(digests)).hexdigest))) > 1:
        raise ModelError(
            "The workers were given different rows, or the same in another order, so their answers "
            "would not line up. Give all the same x, without shuffling, or leave out strategy."
        )
