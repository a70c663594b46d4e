"""The parameters of a joint: its latent nodes, and the `Deterministic` ones that they give."""

import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp

from tfbayes.annotations import Bijector, Distribution, Nest, Values
from tfbayes.errors import ModelError
from tfbayes.models.joints.correlated import Correlated
from tfbayes.models.joints.graph import Graph, Node
from tfbayes.models.parameters.coupled import CoupledLayout
from tfbayes.models.parameters.distributions import Joint, common_dtype, required_support
from tfbayes.models.parameters.layout import Layout
from tfbayes.models.parameters.schema import Schema
from tfbayes.runtime.compiled import graphs
from tfbayes.runtime.compiled.program import ProgramCache

tfb = tfp.bijectors


class Prior:
    """The nodes of a graph that are not pinned, given an `example` of them all.

    Attributes:
        latent: The names of the nodes that methods move.
        schema: Those, and the computed nodes that hold floats.
    """

    def __init__(self, graph: Graph, example: dict[str, Node]) -> None:
        free = {name: node for name, node in example.items() if name not in graph.pins}
        self.graph, self._example, self._cache = graph, example, ProgramCache()
        self.latent = [name for name, node in free.items() if not node.is_computed]
        self.dtype = common_dtype({name: free[name].value.dtype for name in self.latent})
        kept = {k: node for k, node in free.items() if node.value.dtype.is_floating}
        self.schema = Schema({name: tuple(node.value.shape) for name, node in kept.items()}, False)
        self.has_process = any(_process(free[name].distribution) for name in self.latent)
        self.last = list(kept)[-1]

    def values(self, nodes: dict[str, Node]) -> Values:
        return {name: tf.cast(nodes[name].value, self.dtype) for name in self.schema.shapes}

    def distributions(self, values: Values) -> dict[str, Distribution]:
        return {name: node.distribution for name, node in self.graph.at(values).items()}

    def log_prob(self, values: Values) -> tf.Tensor:
        return self.log_prob_of(self.graph.at(values, self.latent[-1]))

    def log_prob_of(self, nodes: dict[str, Node]) -> tf.Tensor:
        def term(node: Node) -> tf.Tensor:
            own = _process(node.distribution) or node.distribution
            return tf.reduce_sum(own.log_prob(node.value))

        return sum(term(nodes[name]) for name in self.latent)

    def sample(self, count: Nest, seed: Nest) -> Values:
        if tf.executing_eagerly():  # A loop over draws is hundreds of times as fast in a graph.
            given = tf.constant(count), tf.convert_to_tensor(seed, tf.int32)
            return self._cache.get("sample", lambda: graphs.trace(self.sample, *given))(*given)
        specs = {k: tf.TensorSpec(shape, self.dtype) for k, shape in self.schema.shapes.items()}

        def one(own: tf.Tensor) -> Values:
            return self.values(self.graph.drawn(own, self.last))

        return tf.map_fn(one, tf.random.split(seed, count, "philox"), fn_output_signature=specs)

    def layout(self) -> Layout:
        """One bijector a node if those are fixed, and else a layout that walks the graph."""
        bijectors = {name: _onto(name, self._example[name].distribution) for name in self.latent}
        free = {
            k: tuple(v.inverse(tf.identity(self._example[k].value)).shape)
            for k, v in bijectors.items()
        }
        walking = _WalkingLayout(self, free)
        if self.has_process or len(free) < len(self.schema.shapes):
            return walking
        fixed = Layout(self.schema, bijectors, self.dtype, free)
        trial = tf.constant(np.sin(np.arange(fixed.size) + 1), self.dtype)
        ours, theirs = (self.schema.to_columns(each.constrain(trial)) for each in (walking, fixed))
        return fixed if np.allclose(ours, theirs) else walking


class _WalkingLayout(CoupledLayout):
    """Each node's bijector is found given the earlier nodes. Computed ones have no coordinates."""

    def __init__(self, prior: Prior, free_shapes: dict[str, tuple[int, ...]]) -> None:
        super().__init__(prior.schema, {}, prior.dtype, free_shapes)
        self._prior = prior

    def forward(self, flat: tf.Tensor) -> tuple[Values, tf.Tensor]:
        free, terms, prior = self.split(flat), [], self._prior

        def value_of(name: str, distribution: Distribution) -> tf.Tensor:
            bijector, point = _onto(name, distribution), free[name]
            log_det = bijector.forward_log_det_jacobian(point, point.shape.rank)
            terms.append(tf.cast(log_det, self.dtype))
            return tf.identity(bijector.forward(point))

        return prior.values(prior.graph.walk(value_of, prior.last)), sum(terms)

    def inverse(self, values: Values) -> tf.Tensor:
        latent = self._prior.latent
        nodes = self._prior.graph.at(values, latent[-1])
        return self.join({k: _onto(k, nodes[k].distribution).inverse(values[k]) for k in latent})

    def bijector(self) -> Bijector:
        """TFP's own bijector for the joint, which has these coordinates unless it has a process."""
        prior = self._prior
        if prior.has_process:
            raise ModelError(
                "A fit with a latent Gaussian process is no TFP distribution. Draw with sample()."
            )
        pinned = prior.graph.joint.experimental_pin(**prior.graph.pins)
        return Joint(pinned, "joint").layout().bijector()


def _process(distribution: Distribution) -> Correlated | None:
    own = Correlated(distribution) if Correlated.suits(distribution) else None
    return own if own and own.is_process else None


def _onto(name: str, distribution: Distribution) -> Bijector:
    """The bijector onto a node's support. A Gaussian process is non-centred."""
    if process := _process(distribution):
        return tfb.Chain([tfb.Shift(process.loc()), tfb.ScaleMatvecTriL(process.factor())])
    return required_support(name, distribution)
