"""Looking into a Keras network: which of its weights are uncertain."""

import math
from collections import Counter
from typing import Any

import numpy as np
import tensorflow as tf

from tfbayes import options
from tfbayes.errors import FunctionError, ModelError, PrivateAPIError
from tfbayes.networks.reading.outputs import dissect
from tfbayes.ops.keras_backend import keras_for
from tfbayes.ops.networks import keras_call, keras_internals
from tfbayes.runtime.compiled import graphs, rehearsal

# With more weights than this outside its embeddings, "auto" takes those and the last layer.
MOST_FOR_ALL = 100_000
_EXPENSIVE_ROW = 2**13

# The numbers that one pass over some rows may compute.
PASS_COST = 2**25
_CHOICES = ("auto", "all", "last_layer", "all_and_state")
_LOOKUP_OPS = frozenset({"LookupTableFindV2", "StringToHashBucketFast", "StringToHashBucketStrong"})
_SEQUENTIAL_OPS = graphs.LOOP_OPS | graphs.BRANCH_OPS | _LOOKUP_OPS


def require_keras(network: Any, caller: str) -> None:
    keras = keras_for(caller)
    if any(kind.__module__.startswith("tf_keras") for kind in type(network).__mro__):
        raise ModelError(
            "The network is a tf_keras (Keras 2) model, and tfbayes needs Keras 3. Build the same "
            "layers with `import keras`, then call new.set_weights(old.get_weights())."
        )
    if not isinstance(network, keras.Layer):
        raise ModelError(f"network must be a Keras 3 model, not {type(network).__name__}.")


class Weights:
    """A network, split into its uncertain weights and the rest.

    Attributes:
        choice: "all", "last_layer", or the names of the layers.
        places: The position of each uncertain tensor in `network.weights`, by name.
        tables: The names of the uncertain embeddings, each of whose entries only some rows use.
        last: The names of the uncertain tensors in the last layer of any output.
        last_layers: The ids of those layers, in the order in which they are called.
        rows_a_pass: How many rows to evaluate at once.
        is_expensive: Whether forward passes are so costly that they dominate every method's time.
        sequential: Whether its graph has ops that cannot be vectorised.
    """

    def __init__(self, network: Any, x: Any, weights: Any) -> None:
        """Inspect the network on `x`, a few rows of inputs."""
        self.network = network
        reads, example = self._watch(x)
        self.anatomy = dissect(network, weight_values(network), x, example)
        self.row_cost = self.anatomy.row_cost
        self.is_expensive = self.row_cost > _EXPENSIVE_ROW
        self.rows_a_pass = int(np.clip(PASS_COST // self.row_cost, 1, 4096))
        self.has_convolutions = any("Conv" in op for op in self.anatomy.ops)
        layers = keras_internals.all_layers(network)
        # Keras compiles a grouped convolution, whose gradient has no kernel once it is vectorised.
        num_groups = [getattr(k, "groups", 1) for k in layers if "Conv" in type(k).__name__]
        self.sequential = bool(self.anatomy.ops & _SEQUENTIAL_OPS) or max(num_groups, default=1) > 1
        owners = {id(v): layer for layer in layers for v in keras_internals.own_variables(layer)}
        trainable = [v for v in network.trainable_weights if id(v) in reads]
        if not trainable:
            raise ModelError("The network has no trainable weights. Unfreeze a layer, or add one.")
        positions = {id(variable): place for place, variable in enumerate(network.weights)}
        heads = [used for output in self.anatomy.outputs for used in output.sources]
        groups = [[v for v in trainable if positions[id(v)] in used] for used in heads]
        groups = [*filter(None, groups)] or [trainable]
        latest = sorted(max(reads.index(id(v)) for v in group) for group in groups)
        last = {id(layer): layer for layer in (owners[reads[at]] for at in latest)}
        embedding = keras_for("A network").layers.Embedding
        tables = {
            id(v): owners[id(v)]
            for v in trainable
            if positions[id(v)] in self.anatomy.tables or isinstance(owners[id(v)], embedding)
        }
        chosen = self._choose(weights, trainable, list(last.values()), tables)
        self.is_whole = len(chosen) == len(trainable)
        if self.choice == "all_and_state":
            is_state = (v for v in network.non_trainable_weights if id(v) in reads)
            chosen += [v for v in is_state if v.dtype == chosen[0].dtype]
        self.places: dict[str, int] = {}
        self.layers: dict[str, int] = {}
        seen: Counter[str] = Counter()
        for variable in chosen:
            name = f"{owners[id(variable)].name}.{variable.name}"  # xarray refuses a slash.
            seen[name] += 1
            name += f"_{seen[name]}" if seen[name] > 1 else ""
            self.places[name], self.layers[name] = positions[id(variable)], id(owners[id(variable)])
        self.tables = [k for k, at in self.places.items() if id(network.weights[at]) in tables]
        self.last = [name for name, layer in self.layers.items() if layer in last]
        self.last_layers = list(last)
        self.shapes = {k: tuple(network.weights[at].shape) for k, at in self.places.items()}
        self.size = sum(map(math.prod, self.shapes.values()))
        self.dtype = tf.as_dtype(chosen[0].dtype)
        if {v.dtype for v in chosen} not in ({"float32"}, {"float64"}):
            raise ModelError(
                f"The weights must be all float32 or all float64, not "
                f"{sorted({v.dtype for v in chosen})}. Give every layer the same dtype."
            )

    def _watch(self, x: Any) -> tuple[list[int], Any]:
        """Run the network, and record the order of its variables, which a subclass hides."""
        network = self.network
        reads: list[int] = []

        class Watcher(keras_for("A network").StatelessScope):  # type: ignore[misc]
            def get_current_value(self, variable: Any) -> Any:
                reads.append(id(variable))
                return super().get_current_value(variable)

        try:
            if not network.built:
                network(keras_call.as_inputs(x), training=False)
            with rehearsal.on_cpu(), Watcher() as watcher:
                example = keras_call.plain_call(network, x)
        except PrivateAPIError:
            raise
        except Exception as error:
            rehearsal.refuse_bad_index(error, "The network")
            shapes = tf.nest.map_structure(lambda part: tuple(part.shape[1:]), x)
            raise FunctionError(
                f"The network failed on rows of x of shape {shapes}, with {type(error).__name__}: "
                f"{error}\nPass x as you would to network.predict. A DataFrame becomes a matrix, "
                "with a column for each declared category, even one without rows."
            ) from error
        if watcher.state_mapping:
            raise ModelError(
                "The network draws random numbers or changes its state even with training=False, "
                "so it is not a function of its weights. Remove training=True from its layers and "
                "stateful=True from its RNNs. For tfbayes.layers, use keras_predictive."
            )
        return reads, example

    def _choose(self, weights: Any, trainable: list, last: list, tables: dict[int, Any]) -> list:
        """The uncertain variables. `tables` has each embedding's layer, by its variable's id."""
        self.choice: str | list[str]
        if isinstance(weights, str) and weights == "auto":
            size = sum(math.prod(v.shape) for v in trainable if id(v) not in tables)
            # A fixed embedding would be as sure of an id that was never seen as of any other.
            few = list({id(layer): layer for layer in (*tables.values(), *last)}.values())
            weights = "all" if size <= MOST_FOR_ALL else few if tables else "last_layer"
        if isinstance(weights, list | tuple):
            layers = [self._layer(each) for each in weights]
            self.choice = [layer.name for layer in layers]
        else:
            self.choice = options.choice("weights", weights, _CHOICES)
            layers = last if self.choice == "last_layer" else [self.network]
        wanted = {id(variable) for layer in layers for variable in layer.weights}
        chosen = [variable for variable in trainable if id(variable) in wanted]
        if not chosen:
            raise ModelError(
                f"The layers in weights, {self.choice}, have nothing trainable. List one that has."
            )
        return chosen

    def _layer(self, wanted: Any) -> Any:
        layers = keras_internals.all_layers(self.network)
        for layer in layers:
            if layer is wanted or (isinstance(wanted, str) and layer.name == wanted):
                return layer
        raise ModelError(
            f"weights lists {getattr(wanted, 'name', wanted)!r}, which is not a layer of this "
            f"network. Those with weights are {[each.name for each in layers if each.weights]}."
        )


def weight_values(network: Any) -> list[np.ndarray]:
    values = [np.array(variable.numpy()) for variable in network.weights]
    for variable, value in zip(network.weights, values, strict=True):
        if not np.isfinite(value).all():
            raise ModelError(
                f"The network's {variable.path} is not finite, so its training has diverged. "
                "Train it again with a lower learning rate, or on scaled data."
            )
    return values
