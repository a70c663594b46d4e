"""Reading `x` as Keras would give it to the network: by name, and in the declared dtypes."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import tensorflow as tf

from tfbayes.annotations import Nest
from tfbayes.data.alignment import in_order, names_of
from tfbayes.data.frames import is_container
from tfbayes.data.reader import Reader, count_rows, named_frame
from tfbayes.data.rows.nests import take
from tfbayes.data.table import Table, tidy_name, tidy_names
from tfbayes.ops.networks.keras_call import plain_call
from tfbayes.ops.networks.keras_internals import all_layers, declared_inputs
from tfbayes.runtime.compiled import rehearsal

# Layers that match their input exactly, so that it must not pass through a float.
_LOOKS_UP_INTEGERS = ("IntegerLookup", "Hashing", "HashedCrossing")
_LOOKS_UP_TEXT = ("StringLookup", "TextVectorization", "Hashing", "HashedCrossing")


def input_dtype(network: Any) -> tf.DType:
    wide = network.dtype == "float64" or any(v.dtype == "float64" for v in network.weights)
    return tf.float64 if wide else tf.float32


def batch_rank(network: Any) -> int:
    """The number of axes in a batch of the first input, as far as the network says."""
    declared = tf.nest.flatten(declared_inputs(network))[0]
    return 2 if declared is None else len(declared.shape)


@dataclass(frozen=True)
class InputReader:
    """Reads any `x` in the form of the training `x`.

    Attributes:
        names: The network's inputs, if `x` gives them by name.
        table: The training columns, if those inputs came from a DataFrame.
        columns: The columns of each DataFrame that holds one input of integers or text.
        keeps_integers: Whether the network fails on integers that are made floats.
    """

    network: Any
    names: list[str]
    table: list[str]
    columns: dict[str, list[str]]
    reader: Reader
    keeps_integers: bool = False

    def read(self, x: Any) -> Nest:
        """The tensors that the network is called with."""
        tensors = self.reader.read(self.arranged(x))
        declared = tf.nest.flatten(declared_inputs(self.network))
        takes_scalars = any(part is not None and len(part.shape) == 1 for part in declared)

        def convert(part: Nest) -> tf.Tensor:
            part = tf.convert_to_tensor(part) if isinstance(part, Table) else part
            return part[:, None] if part.shape.rank == 1 and not takes_scalars else part

        presented = self.reader.present(tensors, input_dtype(self.network))
        inputs = tf.nest.map_structure(convert, presented)
        count_rows(inputs, "x")
        return inputs

    def arranged(self, x: Any) -> Any:
        """`x` in the structure of the network's inputs."""
        if self.table:
            x = tidy_names(named_frame(x, self.table, "x"))
        if self.names and (parts := in_order(x, self.names, "x")):
            is_dict = isinstance(declared_inputs(self.network), Mapping)
            x = dict(zip(self.names, parts, strict=True)) if is_dict else tuple(parts)

        def as_array(name: str, part: Any) -> Any:
            if name not in self.columns:
                return part
            frame = tidy_names(named_frame(part, self.columns[name], name))
            return np.stack(in_order(frame, self.columns[name], name) or [frame], 1)

        return _map_parts(as_array, x) if self.columns else x


def input_readers(network: Any, x: Any) -> Iterator[InputReader]:
    """Readers to try: first with undeclared integers as floats, then kept for use as indices."""
    dtype, names = input_dtype(network), _input_names(network, x)
    table = [tidy_name(key) for key in x] if names and isinstance(x, pd.DataFrame) else []
    plain = InputReader(network, names, table, {}, Reader("x", None))
    parts: dict[str, Any] = {}
    _map_parts(parts.setdefault, plain.arranged(x))
    dtypes = _wanted_dtypes(network, parts)
    frames = {name: parts[name] for name in dtypes if isinstance(parts[name], pd.DataFrame)}
    plain = replace(plain, columns={k: [*map(tidy_name, frame)] for k, frame in frames.items()})
    x = plain.arranged(x)
    for keeps in (False, True):
        yield replace(plain, reader=Reader.of(x, "x", dtype, keeps, dtypes), keeps_integers=keeps)


def check_indices(network: Any, inputs: Nest, rows_a_pass: int) -> None:
    """Refuse an id that is out of range, for which XLA and a GPU would use another entry."""
    for start in range(0, count_rows(inputs, "x"), rows_a_pass):
        rows = take(inputs, slice(start, start + rows_a_pass))
        rehearsal.check_indices(lambda x: plain_call(network, x), (rows,), "The network")


def _input_names(network: Any, x: Any) -> list[str]:
    """The names of the network's inputs, if `x` is to be matched by them."""
    declared = declared_inputs(network)
    given = [tidy_name(key) for key in x] if isinstance(x, pd.DataFrame) else names_of(x)
    if isinstance(declared, Mapping):
        return list(declared) if given else []
    names = [part.name for part in declared] if isinstance(declared, list | tuple) else []
    return names if len(names) > 1 and set(names) & set(given) else []


def _map_parts(fn: Callable[[str, Any], Any], value: Any, name: str = "x") -> Any:
    """Apply `fn(name, part)` to each array or table in Keras's order, named as by `Reader`."""
    if isinstance(value, Mapping):
        found = {k: _map_parts(fn, value[k], f"{name}[{k!r}]") for k in sorted(value, key=str)}
        return {key: found[key] for key in value}
    if is_container(value):
        return tuple(_map_parts(fn, part, f"{name}[{at}]") for at, part in enumerate(value))
    return fn(name, value)


def _wanted_dtypes(network: Any, parts: dict[str, Any]) -> dict[str, tf.DType]:
    """The dtypes of those `parts` that must not become the network's floats."""
    declared = [each for each in tf.nest.flatten(declared_inputs(network)) if each is not None]
    layers = {type(layer).__name__ for layer in all_layers(network)}
    found = {}
    for place, (name, part) in enumerate(parts.items()):
        is_pandas = isinstance(part, pd.DataFrame | pd.Series)
        dtypes = pd.DataFrame(part).dtypes if is_pandas else [np.asarray(part).dtype]
        kinds = {each.kind for each in dtypes}
        if len(declared) == len(parts):
            dtype = tf.as_dtype(declared[place].dtype)
            is_wider = dtype.size > input_dtype(network).size
            if dtype == tf.string or (kinds <= set("biuf") and (is_wider or not dtype.is_floating)):
                found[name] = dtype
        elif kinds <= set("OUST") and layers.intersection(_LOOKS_UP_TEXT):
            found[name] = tf.string
        elif kinds <= set("iu") and layers.intersection(_LOOKS_UP_INTEGERS):
            found[name] = tf.int64
    return found
