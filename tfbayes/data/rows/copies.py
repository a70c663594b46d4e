"""Whether a pipeline's stages give some rows twice, which would count their evidence twice."""

import contextlib
import math
from collections.abc import Iterator
from fractions import Fraction
from typing import TypeAlias

import numpy as np
import tensorflow as tf

from tfbayes.data.rows.nests import hashes
from tfbayes.data.rows.pipelines import ends_in_batches, is_endless, kind_and_inputs, stages_of
from tfbayes.errors import private_member

Dataset: TypeAlias = tf.data.Dataset
Count = float | Fraction

_JOINS = ("Concatenate", "DirectedInterleave")
# Stages that choose and arrange rows, and leave their values as they are.
_CHOOSERS = frozenset(
    {"Take", "Skip", "Shard", "Filter", "Shuffle", "Cache", "Prefetch", "Options", "Batch"}
)
# How many elements these take from their input is not known.
_UNCOUNTED = ("batch", "FlatMap", "Interleave")
_MOST_HASHED, _ROWS_A_BATCH = 2**24, 1024
# A shuffle after repeat() mixes in the next pass. That matters if its buffer is this share of one.
_LEAST_MIXED = 0.05


def repeats(dataset: Dataset, wanted: Count = math.inf) -> bool:
    """Whether the stages show that the first `wanted` elements go over some rows twice."""
    kind, inputs = kind_and_inputs(dataset)
    if kind == "Zip":  # One part may be a constant, such as a weight.
        return all(repeats(each, wanted) for each in inputs)
    if kind in _JOINS:
        shares = zip(_branches(dataset), _shares(dataset, wanted), strict=True)
        return any(repeats(*each) for each in shares) or _overlaps(dataset, wanted)
    if kind == "Take" and (count := int(private_member(dataset, "_count"))) >= 0:
        wanted = min(wanted, count)
    elif kind.endswith("Batch"):
        wanted *= int(private_member(dataset, "_batch_size"))
    elif kind == "Shuffle":
        ahead = int(private_member(dataset, "_buffer_size")) - 1
        wanted += ahead * (ahead > _LEAST_MIXED * wanted)
    elif _is_repeat(dataset):
        if wanted == math.inf or _count(inputs[0], wanted) < wanted:
            return True
    elif kind.endswith(_UNCOUNTED) and wanted < math.inf:
        return False
    return any(repeats(each, wanted) for each in inputs)


def hides_a_repeat(dataset: Dataset) -> bool:
    """Whether it repeats files or batches, so that only the rows can show how far it has gone."""
    kinds = ((kind_and_inputs(each)[0], each) for each in stages_of(dataset))
    hiding = (each for kind, each in kinds if kind.endswith(_UNCOUNTED) and kind not in _JOINS)
    return any(_is_repeat(earlier) for each in hiding for earlier in stages_of(each))


def _is_repeat(dataset: Dataset) -> bool:
    return kind_and_inputs(dataset)[0] == "Repeat" and private_member(dataset, "_count") != 1


def _count(dataset: Dataset, most: Count) -> int:
    known = int((first := dataset.take(math.ceil(most))).cardinality())
    add_one = tf.autograph.experimental.do_not_convert(lambda total, _: total + 1)
    return known if known >= 0 else int(first.reduce(np.int64(0), add_one))


def _branches(join: Dataset) -> list[Dataset]:
    kind, inputs = kind_and_inputs(join)
    return inputs if kind == "Concatenate" else inputs[1:]  # The first chooses among the others.


def _shares(join: Dataset, wanted: Count) -> list[Count]:
    """How many of the first `wanted` elements each branch gives."""
    kind, (first, *others) = kind_and_inputs(join)
    if wanted == math.inf:
        return [wanted] * len(_branches(join))
    if kind == "Concatenate":
        return [wanted, max(wanted - _count(first, wanted), 0)]
    choices = first.take(int(wanted)).batch(2**16).as_numpy_iterator()
    counts = (np.bincount(each, minlength=len(others)) for each in choices)
    return sum(counts, np.zeros(len(others), int)).tolist()


def _overlaps(join: Dataset, wanted: Count) -> bool:
    """Whether branches that choose from one dataset give a row more often than it has it."""
    paths = [list(_chosen_from(each)) for each in _leaves(join)]
    for source in {id(path[-1]): path[-1] for path in paths}.values():
        own = [path for path in paths if path[-1] is source]
        if len(own) < 2:
            continue
        if wanted == math.inf and own[0][0] is own[1][0]:
            return True
        if wanted < math.inf and len(own) < len(paths):
            continue
        parts = [path[0] for path in own] if wanted == math.inf else [join.take(int(wanted))]
        shared = next(k for k in own[0] if all(any(k is j for j in path) for path in own))
        # Rows of several shapes cannot be hashed in batches. The first pass reports any real fault.
        with contextlib.suppress(tf.errors.OpError, ValueError, TypeError):
            if not is_endless(shared) and _exceeds(parts, shared):
                return True
    return False


def _leaves(dataset: Dataset) -> list[Dataset]:
    if kind_and_inputs(dataset)[0] not in _JOINS:
        return [dataset]
    return [leaf for each in _branches(dataset) for leaf in _leaves(each)]


def _chosen_from(dataset: Dataset) -> Iterator[Dataset]:
    """The dataset, and the earlier stages that hold its rows as they are."""
    yield dataset
    kind, inputs = kind_and_inputs(dataset)
    if kind in _CHOOSERS:
        yield from _chosen_from(inputs[0])


def _exceeds(parts: list[Dataset], source: Dataset) -> bool:
    given = np.concatenate([_hashes_of(each, _MOST_HASHED) for each in parts])
    most = 4 * len(given) + 10_000  # A generator may have no end.
    if len(held := _hashes_of(source, most)) == most:
        return False
    (ours, counts), (theirs, allowed) = (np.unique(k, return_counts=True) for k in (given, held))
    _, here, there = np.intersect1d(ours, theirs, True, True)
    return bool(np.any(counts[here] > allowed[there]))


def _hashes_of(dataset: Dataset, most: int) -> np.ndarray:
    rows = dataset.unbatch() if ends_in_batches(dataset) else dataset
    batches = rows.take(most).batch(_ROWS_A_BATCH).as_numpy_iterator()
    return np.concatenate([np.zeros(0, np.uint64), *map(hashes, batches)])
