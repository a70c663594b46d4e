"""Constraints under which one parameter's range, or its coordinates, depend on the others."""

import math
from abc import abstractmethod
from collections.abc import Callable

import tensorflow as tf
import tensorflow_probability as tfp

from tfbayes.annotations import Bijector, Nest, Stored, Values
from tfbayes.errors import ModelError
from tfbayes.models.parameters.layout import Layout
from tfbayes.models.parameters.schema import Schema
from tfbayes.runtime.compiled import graphs
from tfbayes.runtime.compiled.batching import MappedFunction

tfb = tfp.bijectors


class CoupledLayout(Layout):
    """A layout that maps all the parameters together, one point at a time."""

    is_elementwise = False

    @abstractmethod
    def forward(self, flat: tf.Tensor) -> tuple[Values, tf.Tensor]:
        """The values at one flat point, and the log Jacobian determinant."""

    @abstractmethod
    def inverse(self, values: Values) -> tf.Tensor: ...

    def is_constrained(self, name: str | None = None) -> bool:
        return True

    def constrain_with_log_det(self, flat: tf.Tensor) -> tuple[Values, tf.Tensor]:
        values, log_det = self._mapped("forward", self.forward, flat, flat.shape.rank - 1)
        return {name: values[name] for name in self.schema.shapes}, log_det

    def constrain(self, flat: tf.Tensor) -> Values:
        return self.constrain_with_log_det(flat)[0]

    def log_det(self, flat: tf.Tensor) -> tf.Tensor:
        return self.constrain_with_log_det(flat)[1]

    def unconstrain(self, values: Values) -> tf.Tensor:
        values = {name: tf.identity(values[name]) for name in self.schema.shapes}
        name, shape = next(iter(self.schema.shapes.items()))
        return self._mapped("inverse", self.inverse, values, values[name].shape.rank - len(shape))

    def _mapped(self, key: str, function: Callable, points: Nest, batch_rank: int) -> Nest:
        if not batch_rank:
            return function(points)

        def of_one(point: Nest) -> Nest:
            return self._mapped(key, function, point, batch_rank - 1)

        mapped = self._traces.get((key, batch_rank), lambda: MappedFunction(of_one))
        if tf.executing_eagerly():  # TensorFlow warns of each new shape that it traces by itself.
            own = key, graphs.structure(points)
            return self._traces.get(own, lambda: graphs.trace(mapped, points))(points)
        return mapped(points)

    def stored(self) -> Stored:
        raise LookupError("These constraints are code.")


class JointBijectorLayout(CoupledLayout):
    """One TFP bijector of several parts, onto the user's whole structure."""

    def __init__(self, schema: Schema, bijector: Bijector, dtype: tf.DType, init: Values) -> None:
        self._bijector = bijector
        try:
            free = bijector.inverse(schema.pack({k: tf.constant(v) for k, v in init.items()}))
        except (TypeError, ValueError, LookupError, NotImplementedError) as error:
            raise ModelError(
                "The joint bijector in constraints does not take the structure, shapes and dtype "
                f"({dtype.name}) of init: {error}"
            ) from error
        self._specs = tf.nest.map_structure(tf.TensorSpec.from_tensor, free)
        shapes = [tuple(each.shape) for each in tf.nest.flatten(free)]
        names = tf.nest.flatten(schema.pack({name: name for name in schema.shapes}))
        self._part_sizes = [*map(math.prod, shapes)]
        if len(shapes) != len(names):  # As for a bijector that splits one vector.
            names, shapes = names[:1], [(sum(self._part_sizes),)]
        super().__init__(schema, {}, dtype, dict(zip(names, shapes, strict=True)))

    def forward(self, flat: tf.Tensor) -> tuple[Values, tf.Tensor]:
        pairs = zip(tf.split(flat, self._part_sizes), tf.nest.flatten(self._specs), strict=True)
        free = tf.nest.pack_sequence_as(self._specs, [tf.reshape(k, v.shape) for k, v in pairs])
        ranks = tf.nest.map_structure(lambda each: each.shape.rank, self._specs)
        log_det = self._bijector.forward_log_det_jacobian(free, ranks)
        return self.schema.unpack(self._bijector.forward(free)), tf.cast(log_det, self.dtype)

    def inverse(self, values: Values) -> tf.Tensor:
        free = tf.nest.flatten(self._bijector.inverse(self.schema.pack(values)))
        return tf.concat([tf.reshape(part, [-1]) for part in free], 0)

    def bijector(self) -> Bijector:
        specs = tf.nest.flatten(self._specs)
        shaped = tfb.JointMap([tfb.Reshape(k.shape, [k.shape.num_elements()]) for k in specs])
        order = tf.nest.pack_sequence_as(self._specs, range(len(specs)))
        parts = [tfb.Restructure(order), shaped, tfb.Split(self._part_sizes)]
        return tfb.Chain([self._bijector, *parts])
