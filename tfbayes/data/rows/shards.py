"""Surveying a dataset of which each worker reads a part, with the result that one worker gets."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfbayes.data.rows import survey as surveys
from tfbayes.data.rows.files import FileList
from tfbayes.data.rows.streams import Stream, joined, take
from tfbayes.data.rows.survey import Look, Pick, Survey, Tally, Totals, hashes
from tfbayes.errors import ModelError, warn_at_caller
from tfbayes.runtime.replicas import Replicas

_POLICY = tf.data.experimental.AutoShardPolicy
_KEYS_COMPARED, _LEAST_IN_COMMON = 256, 0.7
_DIFFERENT = (
    "The workers' datasets have different {}. Give all the same dataset, with its files in the "
    "same order and no augmentation, and each will take its share. Or give each its own rows, and "
    "set the dataset's auto_shard_policy to OFF."
)


class Shard(NamedTuple):
    """This worker's part of a dataset.

    Attributes:
        counts: The rows of each worker.
        is_private: Whether this worker has no way to read the others' rows.
    """

    stream: Stream
    counts: list[int]
    is_private: bool


class Surveyed(NamedTuple):
    stream: Stream
    found: Survey
    shard: Shard | None


def is_private(stream: Stream) -> bool:
    """As elsewhere in `tf.distribute`, sharding is turned off to give each worker its own data."""
    return _policy(stream) == _POLICY.OFF


def _policy(stream: Stream) -> Any:
    is_dataset = isinstance(stream.given, tf.data.Dataset)
    return stream.given.options().experimental_distribute.auto_shard_policy if is_dataset else None


def own_files(stream: Stream, replicas: Replicas) -> Stream | str:
    """The stream of this worker's files, or else the reason that there is none."""
    files = FileList(stream.given)
    if stream.is_cut_short:
        obstacle = "num_rows cuts it short"
    elif _policy(stream) == _POLICY.DATA:
        obstacle = "its auto_shard_policy is DATA"
    elif files.obstacle or files.count < replicas.num_workers:
        obstacle = files.obstacle or "it has fewer files than there are workers"
    else:
        obstacle = None
    plans = replicas.from_each(lambda: [is_private(stream), obstacle or files.digest])
    if all(private for private, _ in plans):
        return stream.on_shard(stream.given) if not stream.is_cut_short else stream
    if any(each != plans[0] for each in plans):
        raise ModelError(_DIFFERENT.format("files"))
    if not obstacle:  # Local disks can hold other files under the same names.
        sizes = np.ma.masked_less(replicas.share(files.some_sizes()), 0)
        if np.any(sizes.max(0) > sizes.min(0)):
            raise ModelError(_DIFFERENT.format("files under the same names"))
    return obstacle or stream.on_shard(files.on(replicas.own_slice(files.count)))


def survey_among(stream: Stream, replicas: Replicas | None, pick: Pick | None = None) -> Surveyed:
    if replicas is None or replicas.num_workers == 1:
        return Surveyed(stream, surveys.survey(stream, pick=pick), None)
    if isinstance(own := own_files(stream, replicas), str):
        found = replicas.everywhere(lambda: surveys.survey(stream, pick=pick))
        if found.counts is not None:
            warn_at_caller(
                f"Every worker reads the whole dataset, since {own}. To have each read only its "
                "share, start from a list of files, and only map, filter, shuffle and batch it.",
                UserWarning,
            )
        return Surveyed(stream, _first_workers(found, replicas), None)
    found, counts = _survey_shards(own, replicas, pick)
    return Surveyed(stream, found, Shard(own, counts, is_private(stream)))


def _first_workers(own: Survey, replicas: Replicas) -> Survey:
    """For workers that each read everything. A shuffle before drop_remainder leaves out others."""
    facts = [own.fingerprint, own.num_rows]
    prints, sizes = zip(*replicas.from_each(lambda: facts), strict=True)
    if len(set(prints)) == 1:
        return own
    first, *others = replicas.from_each(lambda: np.unique(hashes(own.rows))[:_KEYS_COMPARED])
    if min(np.isin(first, each).mean() for each in others) < _LEAST_IN_COMMON:
        raise ModelError(_DIFFERENT.format("rows"))
    wanted = [own.rows, own.telling][: 2 if own.telling else 1] if replicas.worker == 0 else []
    rows, *telling = gather_rows(replicas, own.rows, lambda: wanted)
    counts = replicas.from_each(lambda: own.counts)[0]
    if counts is not None and len(set(sizes)) > 1:
        raise ModelError(_DIFFERENT.format("numbers of rows"))
    return Survey(
        sizes[0], prints[0], rows, counts, True, next(iter(telling), None), own.num_dropped
    )


def _survey_shards(own: Stream, replicas: Replicas, pick: Pick | None) -> tuple[Survey, list[int]]:
    look = replicas.everywhere(lambda: Look(own, 0, pick))
    facts = [look.totals, look.is_shuffled, look.tally.size, look.tally.keys, look.tally.counts]
    totals, shuffled, sizes, keys, counts = zip(*replicas.from_each(lambda: facts), strict=True)
    by_worker = [Totals(*each) for each in totals]
    _refuse_copies(by_worker)
    total = Totals(*(sum(each[1:], each[0]) for each in zip(*by_worker, strict=True)))
    is_small, tally = total.num_bytes <= surveys.RESIDENT_BYTES, Tally(max(sizes))
    held, telling = None, None
    if not total.num_rows:
        held = []
    elif is_small:
        tally.add(None, np.concatenate(keys), np.concatenate(counts))
        held = gather_rows(replicas, own.structure, lambda: list(own.chunks()))
    else:
        # Only the rows that are among the lowest of all workers' travel.
        last = np.unique(np.concatenate(keys))[: tally.size][-1]
        is_low = [each <= last for each in keys]
        sample = [take(look.tally.rows, is_low[replicas.worker])] if look.totals.num_rows else []
        rows, chosen = (
            joined(gather_rows(replicas, own.structure, lambda: sample)),
            np.concatenate(is_low),
        )
        tally.add(rows, np.concatenate(keys)[chosen], np.concatenate(counts)[chosen])
        if pick:
            each = gather_rows(
                replicas, own.structure, lambda: [look.telling] if look.telling else []
            )
            telling = surveys.most_telling(each, pick)
    # Private shards have no order in common.
    is_shuffled = any(shuffled) or is_private(own)
    found = surveys.conclude(total, tally, held, is_shuffled, telling)
    return found, [each.num_rows for each in by_worker]


def _refuse_copies(by_worker: list[Totals]) -> None:
    marks = [(each.num_rows, each.hash_sum) for each in by_worker if each.num_rows > 1]
    if len(marks) > 1 and len(set(marks)) == 1:
        raise ModelError(
            "Every worker has read the very same rows, so each would count several times. With "
            "auto_shard_policy OFF, give each worker rows of its own. Otherwise list each file "
            "once."
        )


def gather_rows(replicas: Replicas, like: Any, read: Callable[[], list[tuple]]) -> list[tuple]:
    """The chunks that each worker will `read`, in the workers' order, in the structure `like`."""

    def packed(part: np.ndarray) -> Any:
        if part.dtype != object:
            return part
        return {"text": np.frombuffer(tf.io.serialize_tensor(part).numpy(), np.uint8)}

    def unpacked(part: Any) -> np.ndarray:
        if isinstance(part, dict):
            return tf.io.parse_tensor(part["text"].tobytes(), tf.string).numpy()
        return part

    found = replicas.from_each(lambda: [[*map(packed, tf.nest.flatten(k))] for k in read()])
    return [tf.nest.pack_sequence_as(like, [*map(unpacked, k)]) for each in found for k in each]


def rows_by_shard(counts: list[int], wanted: int) -> list[int]:
    """How many of the first `wanted` rows each shard gives, if all are to end a pass together.

    None of the numbers falls as `wanted` grows.
    """
    shares, left = [], sum(counts)
    for count in counts:
        shares.append(wanted * count // left if count else 0)
        wanted, left = wanted - shares[-1], left - count
    return shares
