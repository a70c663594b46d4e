"""`JointRows`: a joint distribution with its observed node, and the log density that it gives."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp

from tfbayes.annotations import Distribution, Nest, Values
from tfbayes.data.encoder import Encoder, TargetReader
from tfbayes.data.rows.rows import Rows
from tfbayes.likelihoods.likelihood import Likelihood, row_log_prob
from tfbayes.likelihoods.support import is_outside, unless_outside
from tfbayes.models.joints.correlated import Correlated
from tfbayes.models.joints.graph import Graph, Node
from tfbayes.models.joints.inputs import Form
from tfbayes.models.joints.prior import Prior
from tfbayes.models.joints.rowwise import Separate, Split, split
from tfbayes.models.problem import Parameters
from tfbayes.runtime.compiled.program import ProgramCache

tfd = tfp.distributions


@dataclass(frozen=True, eq=False)
class JointRows(Encoder):
    """A joint that is built on all its rows. So an encoded row's `x` is only its place among them.

    Attributes:
        function: The user's code: `build` or, for a pinned joint, the joint's model.
        observed: The name of the node that `y` is pinned to.
        form: How `build` takes `x`, which `rows` holds. Both are None if there is no `x`.
        given: The rows as the user passed them.
        kept: The places of the rows that count, or None for all.
    """

    function: Any
    prior: Prior
    parameters: Parameters
    observed: str
    y_reader: TargetReader
    y: tf.Tensor
    given: Rows
    form: Form | None = None
    rows: Nest = None
    kept: np.ndarray | None = None
    cache: ProgramCache = field(default_factory=ProgramCache)

    @property
    def graph(self) -> Graph:
        return self.prior.graph

    @property
    def count(self) -> int:
        return len(self.y)

    @property
    def classes(self) -> list[Any] | None:
        return self.y_reader.classes

    def inputs(self, x: Any) -> Nest:
        assert self.form
        return self.form.read(x)

    def targets(self, y: Any) -> tf.Tensor:
        return self.y_reader.read(y)

    @cached_property
    def probe(self) -> dict[str, Node]:
        """The nodes at a point near the start, at which to see how they depend on the rows."""
        return self.graph.at(self.parameters.near_start(0.3))

    @cached_property
    def example(self) -> Split:
        return self.split(self.probe, self.observed)

    def split(self, nodes: dict[str, Node], name: str) -> Split:
        distribution, value, _ = nodes[name]
        shape = (*value.shape[:1], *self.y.shape[1:]) if name == self.observed else (*value.shape,)
        return split(name, distribution, shape if value.shape.rank else (1,), self.prior.dtype)

    def log_likelihoods(self, nodes: dict[str, Node]) -> tf.Tensor:
        """Each row's term or, if the rows depend on one another, an equal share of their sum."""
        own, node = self.split(nodes, self.observed), nodes[self.observed]
        if isinstance(own, Separate):
            return tf.cast(row_log_prob(own.distribution, self.y), self.prior.dtype)
        total = own.log_prob(node.value, self.kept) if own else log_prob_of(node)
        return tf.fill([self.count], tf.cast(total, self.prior.dtype) / self.count)

    def log_prob_of_other_pins(self, nodes: dict[str, Node]) -> Nest:
        others = (nodes[name] for name in self.graph.pins if name != self.observed)
        return sum(tf.cast(log_prob_of(node), self.prior.dtype) for node in others)

    def log_prob(self, values: Values, data: Nest) -> tf.Tensor:
        terms = self.log_likelihoods(nodes := self.graph.at(values))
        terms = data["weight"] * tf.gather(terms, data["x"]) if "weight" in data else terms
        total = tf.reduce_sum(terms * data["row_weights"] if "row_weights" in data else terms)
        return self.prior.log_prob_of(nodes) + self.log_prob_of_other_pins(nodes) + total

    def likelihood(self) -> Likelihood:
        def terms(values: Values, data: Nest) -> tf.Tensor:
            nodes = self.graph.at(values)
            others = self.log_prob_of_other_pins(nodes) / self.count
            return tf.gather(self.log_likelihoods(nodes) + others, data["x"])

        shape = tuple(self.y.shape[1:])
        return Likelihood(
            self._kind_of_row(), shape, (), self.targets, self.cache, closed_form=terms
        )

    def _kind_of_row(self) -> Callable[[Values, tf.Tensor, Nest], Distribution]:
        """A distribution that only tells whether rows have probabilities or densities."""
        own, dtype = self.example, self.y.dtype
        if isinstance(own, Separate):
            arrays, picked = own.arrays(np.arange(self.count)), own.picker()
            return lambda _, places, __: picked(arrays, places)
        is_whole = not isinstance(own, Correlated) and not np.any(self.y.numpy() % 1)
        kind = tfd.Poisson if is_whole else tfd.Exponential
        return lambda _, places, __: kind(tf.ones((places.shape[0], *self.y.shape[1:]), dtype))


def log_prob_of(node: Node) -> tf.Tensor:
    """A pinned node's log density. TFP does not check that its value lies in the support."""
    distribution, value, _ = node
    outside = is_outside(distribution, value)
    return tf.reduce_sum(unless_outside(outside, distribution.log_prob(value)))
