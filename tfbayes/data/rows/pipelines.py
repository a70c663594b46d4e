"""Looking inside a `tf.data` pipeline: its stages, and its list of files, by which to shard it.

TensorFlow's own automatic sharding knows only some readers, deals files out in turn, which loses
the rows' order, and shards pipelines whose meaning that changes, such as those with `take`.
"""

import contextlib
import functools
import hashlib
import os
import re

import numpy as np
import tensorflow as tf

from tfbayes.errors import moved, private_member

# Stages that give the same rows in all, however their input is divided.
_ROW_BY_ROW = frozenset(
    {"Map", "ParallelMap", "Filter", "ParallelFilter", "FlatMap", "ParseExample", "IgnoreErrors"}
    | {"Interleave", "ParallelInterleave", "LegacyParallelInterleave", "Shuffle", "Prefetch"}
    | {"Options", "Unbatch", "Batch", "ParallelBatch", "PaddedBatch"}
)
_SOURCES = ("TensorSlice", "CSV")
_MOST_MEASURED = 32


class FileList:
    """The list of names that a pipeline starts from, with any labels beside them."""

    def __init__(self, dataset: tf.data.Dataset) -> None:
        self._dataset, self.count = dataset, 0
        # Why the pipeline cannot be sharded by file, or None if it can.
        self.obstacle: str | None = "it does not start from a list of files"
        if not _starts_from_names(dataset):
            return
        try:
            variant = tf.data.experimental.to_variant(dataset)
            text = tf.raw_ops.DatasetToGraphV2(input_dataset=variant, external_state_policy=1)
        except tf.errors.OpError as error:
            self.obstacle = f"TensorFlow cannot copy it ({error.message[:100]})"
            return
        self._graph = tf.compat.v1.GraphDef.FromString(text.numpy())
        self.obstacle = self._read_graph()

    def _read_graph(self) -> str | None:
        nodes = {node.name: node for node in self._graph.node}

        def constant(name: str) -> tf.compat.v1.NodeDef:
            node = nodes[name.partition(":")[0]]
            return constant(node.input[0]) if node.op == "Identity" else node

        self._lists: dict[str, np.ndarray] = {}
        for node in nodes.values():
            if not (found := re.fullmatch(r"(\w+)Dataset(V\d)?", node.op)):
                continue
            if found[1] in _SOURCES:
                inputs = map(constant, node.input[: 1 if found[1] == "CSV" else None])
                self._lists = {k.name: _value(k) for k in inputs}
            elif found[1] not in _ROW_BY_ROW:
                return f"it has a {found[1]} stage"
            elif found[1].endswith("Batch"):
                last = constant(node.input[-1])
                if last.attr["dtype"].type == tf.bool and _value(last):
                    return "it batches with drop_remainder"
        sizes = {len(each) if each.ndim else 1 for each in self._lists.values()}
        self.count = min(sizes, default=0)
        return None if self.count else "it does not start from a list of files"

    @property
    def _names(self) -> list[bytes]:
        return [k for each in self._lists.values() if each.dtype == object for k in each.flat]

    @property
    def digest(self) -> str:
        """A hash of the file names without their common folder, which may differ by machine."""
        folder = os.fsencode(os.path.commonprefix(names := self._names)).rfind(b"/") + 1
        return hashlib.sha256(b"\0".join(name[folder:] for name in names)).hexdigest()

    def some_sizes(self) -> np.ndarray:
        """The sizes of a few of the files, with -1 for any that this worker cannot see."""
        sizes = np.full(len(names := self._names[:: -(-self.count // _MOST_MEASURED)]), -1)
        for place, name in enumerate(names):
            with contextlib.suppress(tf.errors.OpError, ValueError):
                sizes[place] = tf.io.gfile.stat(name).length
        return sizes

    def on(self, files: slice) -> tf.data.Dataset:
        """The same pipeline, reading only these files."""
        graph = tf.compat.v1.GraphDef()
        graph.CopyFrom(self._graph)
        for node in graph.node:
            if node.name in self._lists:
                tensor = node.attr["value"].tensor
                tensor.CopyFrom(tf.make_tensor_proto(self._lists[node.name][files], tensor.dtype))
        variant = tf.raw_ops.DatasetFromGraph(graph_def=graph.SerializeToString())
        shard = tf.data.experimental.from_variant(variant, self._dataset.element_spec)
        return shard.with_options(self._dataset.options())


def _starts_from_names(dataset: tf.data.Dataset) -> bool:
    """Whether the source is a list of names. Copying a pipeline of arrays would copy them all."""
    source = _stages_of(dataset)[-1]
    kinds = [part.dtype for part in tf.nest.flatten(source.element_spec)]
    is_list = kinds[0] == tf.string and kinds.count(tf.string) == 1
    return is_list or "Csv" in type(source).__name__


def _value(constant: tf.compat.v1.NodeDef) -> np.ndarray:
    tensor = constant.attr["value"].tensor
    values = tf.io.parse_tensor(tensor.SerializeToString(), tensor.dtype)
    return np.asarray(values.numpy(), values.dtype.as_numpy_dtype)


def _stages_of(dataset: tf.data.Dataset) -> list[tf.data.Dataset]:
    """The stages from the last back to the source. Only TensorFlow's private API shows them."""
    stages = [dataset]
    for stage in stages:
        stages += private_member(stage, "_inputs")()
        # A reader of several files at once hides its interleaving stage.
        inner = getattr(stage, "_impl", None)
        stages += [inner] if "Interleave" in type(inner).__name__ else []
    return stages


def has_stage(dataset: tf.data.Dataset, *kinds: str) -> bool:
    return any(kind in type(each).__name__ for each in _stages_of(dataset) for kind in kinds)


def is_endless(dataset: tf.data.Dataset) -> bool:
    _require_known_stages()
    if dataset.cardinality() != tf.data.UNKNOWN_CARDINALITY:
        return dataset.cardinality() == tf.data.INFINITE_CARDINALITY
    # A filter hides the length of what it is given, and so does a repeat of an unknown length.
    kind, inputs = type(dataset).__name__, private_member(dataset, "_inputs")()
    if "Repeat" in kind and private_member(dataset, "_count") < 0:
        return True
    return bool(inputs) and "Take" not in kind and all(map(is_endless, inputs))


@functools.cache
def _require_known_stages() -> None:
    """Fail loudly if TensorFlow has renamed a stage, which would otherwise go unrecognised."""
    reader = tf.data.TextLineDataset(["never opened"], num_parallel_reads=2)
    example = reader.flat_map(tf.data.Dataset.from_tensors).shuffle(1).repeat().take(1)
    for kind in ("Interleave", "FlatMap", "Shuffle", "Repeat", "Take"):
        if not has_stage(example, kind):
            raise moved(f"the {kind} dataset", "tensorflow.data")
