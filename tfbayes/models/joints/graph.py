"""`Graph`: a TFP joint distribution of any kind, walked one node at a time for one point."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import tensorflow as tf
import tensorflow_probability as tfp

from tfbayes.annotations import Distribution, Values
from tfbayes.errors import ModelError, private_member
from tfbayes.likelihoods.likelihood import require_known_shape
from tfbayes.models.parameters.distributions import Pinned

tfd = tfp.distributions

_OTHER_NODES = (
    "The joint has other nodes on other rows. Give the rows one node between them, with "
    "tfd.Sample or tfd.Independent, and not a node each."
)


class Node(NamedTuple):
    """A node's distribution given the earlier ones, and its value. Computed is deterministic."""

    distribution: Distribution
    value: tf.Tensor
    is_computed: bool = False


@dataclass(frozen=True, eq=False)
class Graph:
    """A joint, the names of its nodes with parents first, and the values of the pinned ones."""

    joint: Distribution
    names: tuple[str, ...]
    pins: Values

    @classmethod
    def of(cls, joint: Any, names: tuple[str, ...] | None = None) -> "Graph":
        """TFP takes a trace to find the `names`, so pass them if they are known."""
        pins = dict(joint.pins) if isinstance(joint, Pinned) else {}
        joint = joint.distribution if isinstance(joint, Pinned) else joint
        if not isinstance(joint, tfd.JointDistribution):
            raise ModelError(
                "build(x) must return a TFP joint distribution, such as "
                f"tfd.JointDistributionCoroutineAutoBatched(model), not {type(joint).__name__}."
            )
        return cls(joint, names or tuple(private_member(joint, "_flat_resolve_names")()), pins)

    def pinning(self, name: str, value: Any) -> "Graph":
        return replace(self, pins=self.pins | {name: value})

    @property
    def as_written(self) -> list[str]:
        """The names in the user's order. A dict can have any, so its parents are put first."""
        model = getattr(self.joint, "model", None)
        if not (isinstance(model, Mapping) and set(model) == set(self.names)):
            return list(self.names)
        parents = {each for _, own in self.joint.resolve_graph() for each in own}
        return sorted(model, key=lambda name: name not in parents)

    def walk(
        self, value_of: Callable[[str, Distribution], tf.Tensor], last: str | None = None
    ) -> dict[str, Node]:
        """The nodes up to the `last`. `value_of` gives those that are not pinned or computed."""
        steps, value = private_member(self.joint, "_model_coroutine")(), None
        nodes: dict[str, Node] = {}
        for name in self.names:
            if (part := _next(steps, value)) is None:
                raise ModelError(_OTHER_NODES)
            part = part.distribution if isinstance(part, tfd.JointDistribution.Root) else part
            if tf.nest.is_nested(part.dtype):
                raise ModelError(f"'{name}' is itself a joint. Put its nodes in the outer one.")
            require_known_shape(part, f"'{name}'")
            computed = _computed(part)
            if name in self.pins:
                value = _shaped(self.pins[name], part)
            else:
                value = value_of(name, part) if computed is None else computed
            nodes[name] = Node(part, value, computed is not None)
            if name == last:
                return nodes
        if _next(steps, value) is not None:
            raise ModelError(_OTHER_NODES)
        return nodes

    def at(self, values: Values, last: str | None = None) -> dict[str, Node]:
        return self.walk(lambda name, _: tf.convert_to_tensor(values[name]), last)

    def drawn(self, seed: Any, last: str | None = None) -> dict[str, Node]:
        """Draw each node that is not pinned, given the earlier ones."""
        seeds = tf.random.split(tf.convert_to_tensor(seed, tf.int32), len(self.names), "philox")
        return self.walk(lambda name, part: part.sample(seed=seeds[self.names.index(name)]), last)


def shape_of(distribution: Distribution) -> tuple[int, ...]:
    return (*distribution.batch_shape, *distribution.event_shape)


def _next(steps: Any, value: tf.Tensor | None) -> Any:
    try:
        return steps.send(value)
    except StopIteration:
        return None


def _computed(distribution: Distribution) -> tf.Tensor | None:
    inner = distribution
    while isinstance(inner, tfd.Independent):
        inner = inner.distribution
    is_point = isinstance(inner, tfd.Deterministic | tfd.VectorDeterministic)
    return tf.convert_to_tensor(inner.loc) if is_point else None


def _shaped(pin: Any, distribution: Distribution) -> tf.Tensor:
    value, shape = tf.convert_to_tensor(pin, dtype_hint=distribution.dtype), shape_of(distribution)
    value = tf.cast(value, distribution.dtype)
    is_column = shape[:1] == value.shape[:1] and math.prod(shape) == value.shape.num_elements()
    return tf.reshape(value, shape) if is_column and value.shape != shape else value
