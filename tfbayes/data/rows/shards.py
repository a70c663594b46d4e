"""Sharding a dataset among workers, so that together they find what one worker would."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tfbayes.annotations import Nest
from tfbayes.data.rows import first_pass, limits
from tfbayes.data.rows.first_pass import HashSample, Require, SamplingPass, Survey, Totals
from tfbayes.data.rows.nests import hashes, joined, take
from tfbayes.data.rows.pipelines import FileList
from tfbayes.data.rows.streams import Stream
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
    """This worker's part of a dataset."""

    stream: Stream
    counts: list[int]  # Each worker's number of rows.
    is_private: bool  # Whether this worker has no way to read the others' rows.


def own_files(stream: Stream, replicas: Replicas) -> Stream | str:
    """The stream of this worker's files, or else the reason that there is none."""
    files = FileList(stream.source)
    if stream.num_rows:
        obstacle = "num_rows cuts it short"
    elif stream.source.options().experimental_distribute.auto_shard_policy == _POLICY.DATA:
        obstacle = "its auto_shard_policy is DATA"
    elif files.obstacle or files.count < replicas.num_workers:
        obstacle = files.obstacle or "it has fewer files than there are workers"
    else:
        obstacle = None
    plans = replicas.all_gather(lambda: [stream.has_own_files, obstacle or files.digest])
    if all(private for private, _ in plans):
        return stream
    if any(each != plans[0] for each in plans):
        raise ModelError(_DIFFERENT.format("files"))
    if not obstacle:  # Local disks can hold other files under the same names.
        sizes = np.ma.masked_less(replicas.share(files.some_sizes()), 0)
        if np.any(sizes.max(0) > sizes.min(0)):
            raise ModelError(_DIFFERENT.format("files under the same names"))
    return obstacle or replace(stream, source=files.on(replicas.own_slice(files.count)))


def survey_among(
    stream: Stream, replicas: Replicas, require: Require | None
) -> tuple[Survey, Shard | None]:
    """The survey of all rows, and this worker's shard if the dataset could be split by file."""
    if replicas.num_workers == 1:
        return first_pass.survey(stream, limits.RESIDENT_BYTES, require), None
    if not isinstance(own := own_files(stream, replicas), str):
        found, counts = _survey_shards(own, replicas, require)
        return found, Shard(own, counts, stream.has_own_files)
    found = replicas.everywhere(lambda: first_pass.survey(stream, limits.RESIDENT_BYTES, require))
    if found.counts is not None:
        warn_at_caller(
            f"Every worker reads the whole dataset, since {own}. To have each read only its share, "
            "start from a list of files, and only map, filter, shuffle and batch it.",
            UserWarning,
        )
    return _agree_on_survey(found, replicas), None


def _agree_on_survey(own: Survey, replicas: Replicas) -> Survey:
    """Adopt the first worker's survey: shuffling before drop_remainder makes workers differ."""
    facts = [own.fingerprint, own.num_rows]
    prints, sizes = zip(*replicas.all_gather(lambda: facts), strict=True)
    if len(set(prints)) == 1:
        return own
    first, *others = replicas.all_gather(lambda: np.unique(hashes(own.rows))[:_KEYS_COMPARED])
    if min(np.isin(first, each).mean() for each in others) < _LEAST_IN_COMMON:
        raise ModelError(_DIFFERENT.format("rows"))
    wanted = [*filter(None, (own.rows, own.required))] if replicas.worker == 0 else []
    rows, required, *_ = *gather_rows(replicas, own.rows, lambda: wanted), None
    counts = replicas.all_gather(lambda: own.counts)[0]
    if counts is not None and len(set(sizes)) > 1:
        raise ModelError(_DIFFERENT.format("numbers of rows"))
    faults = replicas.all_gather(lambda: [own.num_dropped, float(own.copies), own.is_sorted])[0]
    return Survey(sizes[0], prints[0], rows, counts, True, required, *faults)


def _survey_shards(
    own: Stream, replicas: Replicas, require: Require | None
) -> tuple[Survey, list[int]]:
    """Merge the workers' first passes. Also returns each worker's number of rows."""

    def gather(*parts: tuple | None) -> list[tuple]:
        return gather_rows(replicas, own.structure, lambda: [*filter(None, parts)])

    seen = replicas.everywhere(lambda: SamplingPass(own, 0, require))
    facts = [seen.totals, seen.is_shuffled, seen.sample.size, seen.sample.keys, seen.sample.counts]
    totals, shuffled, sizes, keys, counts = zip(*replicas.all_gather(lambda: facts), strict=True)
    by_worker = [Totals(*each) for each in totals]
    marks = [(each.num_rows, each.hash_sum) for each in by_worker if each.num_rows > 1]
    if len(marks) > 1 and len(set(marks)) == 1:
        raise ModelError(
            "Every worker has read the very same rows, so each would count several times. With "
            "auto_shard_policy OFF, give each worker rows of its own. Otherwise list each file "
            "once."
        )
    total = Totals(*(sum(each[1:], each[0]) for each in zip(*by_worker, strict=True)))
    sample, held, required = HashSample(max(sizes)), None, None
    if not total.num_rows:
        held = []
    elif total.num_bytes <= limits.RESIDENT_BYTES:
        sample.add(None, np.concatenate(keys), np.concatenate(counts))
        held = gather_rows(replicas, own.structure, lambda: list(own.chunks()))
    else:
        # Only the rows whose hashes are among the lowest of all workers' travel.
        last = np.unique(np.concatenate(keys))[: sample.size][-1]
        is_low = [each <= last for each in keys]
        rows = gather(take(seen.sample.rows, is_low[replicas.worker]) if seen.num_rows else None)
        chosen = np.concatenate(is_low)
        sample.add(joined(rows), np.concatenate(keys)[chosen], np.concatenate(counts)[chosen])
        required = first_pass.required_rows(gather(seen.required), require) if require else None
    is_shuffled = any(shuffled) or own.has_own_files  # Private shards have no order.
    found = first_pass.conclude(total, sample, held, is_shuffled, required)
    return found, [each.num_rows for each in by_worker]


def gather_rows(replicas: Replicas, like: Nest, read: Callable[[], list[tuple]]) -> list[tuple]:
    """The chunks that each worker will `read`, in the workers' order, in the structure `like`."""

    def packed(part: np.ndarray) -> Nest:
        if part.dtype != object:
            return part
        return {"text": np.frombuffer(tf.io.serialize_tensor(part).numpy(), np.uint8)}

    def unpacked(part: Nest) -> np.ndarray:
        if isinstance(part, dict):
            return tf.io.parse_tensor(part["text"].tobytes(), tf.string).numpy()
        return part

    found = replicas.all_gather(lambda: [[*map(packed, tf.nest.flatten(k))] for k in read()])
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
