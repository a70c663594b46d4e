"""Looking inside a `tf.data` pipeline: its stages, and its list of files, by which to shard it.

TensorFlow's own automatic sharding knows only some readers, deals files out in turn, which loses
the rows' order, and shards pipelines whose meaning that changes, such as those with `take`.
"""

import contextlib
import functools
import hashlib
import os
import re
from collections.abc import Iterable, Iterator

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
        self._graph = tf.compat.v1.GraphDef()
        self._lists: dict[str, np.ndarray] = {}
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
        constant = functools.partial(_constant, nodes)
        for node in nodes.values():
            if not (found := re.fullmatch(r"(\w+)Dataset(V\d)?", node.op)):
                continue
            if found[1] in _SOURCES:
                inputs = map(constant, node.input[: 1 if found[1] == "CSV" else None])
                self._lists = {k.name: _value(k) for k in inputs if k}
            elif found[1] not in _ROW_BY_ROW:
                return f"it has a {found[1]} stage"
            elif found[1].endswith("Batch"):
                last = constant(node.input[-1])
                if last and last.attr["dtype"].type == tf.bool and _value(last):
                    return "it batches with drop_remainder"
        sizes = {len(each) if each.ndim else 1 for each in self._lists.values()}
        self.count = min(sizes, default=0)
        return None if self.count else "it does not start from a list of files"

    @property
    def names(self) -> list[bytes]:
        return [k for each in self._lists.values() if each.dtype == object for k in each.flat]

    @property
    def digest(self) -> str:
        """A hash of the file names without their common folder, which may differ by machine."""
        folder = os.fsencode(os.path.commonprefix(names := self.names)).rfind(b"/") + 1
        return hashlib.sha256(b"\0".join(name[folder:] for name in names)).hexdigest()

    def some_sizes(self) -> np.ndarray:
        """The sizes of a few of the files, with -1 for any that this worker cannot see."""
        sizes = np.full(len(names := self.names[:: -(-self.count // _MOST_MEASURED)]), -1)
        for place, name in enumerate(names):
            with contextlib.suppress(tf.errors.OpError, ValueError):
                sizes[place] = tf.io.gfile.stat(name).length
        return sizes

    def csv_arguments(self) -> Iterator[list]:
        """The arguments of each CSV reader. Its files are None if an earlier stage gives them."""
        functions = {each.signature.name: each for each in self._graph.library.function}

        def readers(nodes: Iterable, captured: dict) -> Iterator[list]:
            by_name = captured | {node.name: node for node in nodes}
            for node in nodes:
                inputs = [_constant(by_name, name) for name in node.input if name[0] != "^"]
                if node.op.startswith("CSVDataset") and all(inputs[1:]):
                    no_exclusions = [] if node.op.endswith("V2") else [np.zeros(0)]
                    yield [each and _value(each) for each in inputs] + no_exclusions
                elif "f" in node.attr and "Targuments" in node.attr:
                    # A stage hands its function the tensors that it closes over as last arguments.
                    function = functions[node.attr["f"].func.name]
                    names = [each.name for each in function.signature.input_arg]
                    count = len(node.attr["Targuments"].list.type)
                    given = zip(names[len(names) - count :], inputs[1:], strict=False)
                    yield from readers(function.node_def, dict(given))

        return readers(self._graph.node, {})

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
    source = stages_of(dataset)[-1]
    kinds = [part.dtype for part in tf.nest.flatten(source.element_spec)]
    is_list = kinds[0] == tf.string and kinds.count(tf.string) == 1
    return is_list or "Csv" in type(source).__name__


def _constant(nodes: dict, name: str) -> tf.compat.v1.NodeDef | None:
    node = nodes.get(name.partition(":")[0])
    if node and node.op == "Identity":
        return _constant(nodes, node.input[0])
    return node if node and node.op == "Const" else None


def _value(constant: tf.compat.v1.NodeDef) -> np.ndarray:
    tensor = constant.attr["value"].tensor
    values = tf.io.parse_tensor(tensor.SerializeToString(), tensor.dtype)
    return np.asarray(values.numpy(), values.dtype.as_numpy_dtype)


def stages_of(dataset: tf.data.Dataset) -> list[tf.data.Dataset]:
    """The stages from the last back to the source. Only TensorFlow's private API shows them."""
    stages = [dataset]
    for stage in stages:
        stages += private_member(stage, "_inputs")()
        # A reader of several files at once hides its interleaving stage.
        inner = getattr(stage, "_impl", None)
        stages += [inner] if "Interleave" in type(inner).__name__ else []
    return stages


def has_stage(dataset: tf.data.Dataset, *kinds: str) -> bool:
    return any(kind in type(each).__name__ for each in stages_of(dataset) for kind in kinds)


def kind_and_inputs(dataset: tf.data.Dataset) -> tuple[str, list[tf.data.Dataset]]:
    kind = re.sub(r"^_|Dataset(V\d)?$", "", type(dataset).__name__)
    return kind, private_member(dataset, "_inputs")()


def ends_in_batches(dataset: tf.data.Dataset) -> bool:
    """Whether the pipeline batches its rows, and does not unbatch them after that."""
    kinds = (kind_and_inputs(each)[0].lower() for each in stages_of(dataset))
    return next((kind != "unbatch" for kind in kinds if kind.endswith("batch")), False)


def reshuffles(dataset: tf.data.Dataset) -> bool:
    """Whether a stage gives every pass an order of its own."""
    kind, inputs = kind_and_inputs(dataset)
    if kind == "Shuffle" and private_member(dataset, "_buffer_size") != 1:
        is_fixed = private_member(dataset, "_reshuffle_each_iteration") is False
        if not is_fixed and dataset.cardinality() != 1:
            return True
    return kind != "Cache" and any(map(reshuffles, inputs))


def takes_at_random(dataset: tf.data.Dataset) -> bool:
    """Whether the pipeline keeps only some of the rows that it has shuffled."""
    stages = stages_of(dataset)
    return any(kind_and_inputs(k)[0] in ("Take", "Skip", "Shard") and reshuffles(k) for k in stages)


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
    example = example.batch(1).unbatch().cache()
    for kind in ("Interleave", "FlatMap", "Shuffle", "Repeat", "Take", "Batch", "Unbatch", "Cache"):
        if not has_stage(example, kind):
            raise moved(f"the {kind} dataset", "tensorflow.data")
