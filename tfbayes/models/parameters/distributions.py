"""TFP distributions, and dicts of them, seen as one density over named values."""

import inspect
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp

from tfbayes.annotations import Bijector, Distribution, Nest, Stored, Values
from tfbayes.errors import ModelError, private_member
from tfbayes.likelihoods.likelihood import require_known_shape
from tfbayes.likelihoods.support import is_outside, unless_outside
from tfbayes.models.parameters.fitted import FittedDensity, density_of
from tfbayes.models.parameters.layout import Layout, float_dtype
from tfbayes.models.parameters.schema import LONE_NAME, Schema
from tfbayes.models.parameters.supports import fault, support
from tfbayes.ops import random
from tfbayes.runtime.compiled import randomness
from tfbayes.runtime.compiled.program import ProgramCache

tfb, tfd = tfp.bijectors, tfp.distributions
Pinned = tfp.experimental.distributions.JointDistributionPinned

_EXAMPLE_SEED = (0, 0)
_JOINT_MODULE = "tensorflow_probability.python.distributions.joint_distribution"


def is_distribution(value: Any) -> bool:
    return isinstance(value, tfd.Distribution | Pinned | Mapping)


def as_named(distribution: Any, role: str) -> "Named":
    if fitted := density_of(distribution):
        return fitted
    if not is_distribution(distribution):
        raise ModelError(
            f"The {role} must be a TFP distribution or a dict of them, not "
            f"{type(distribution).__name__}."
        )
    if not isinstance(distribution, Mapping):
        if isinstance(distribution, Pinned) or tf.nest.is_nested(distribution.dtype):
            return Joint(distribution, role)
        return Independent({LONE_NAME: distribution}, lone=True)
    for name, part in distribution.items():
        plain = isinstance(part, tfd.Distribution) and not tf.nest.is_nested(part.dtype)
        if isinstance(part, type) or not (plain or callable(part)):
            raise ModelError(
                f"The {role} for '{name}' must be a TFP distribution of one array, such as "
                f"tfd.Normal(0.0, 1.0), or a function of other parameters that gives one, not "
                f"{part!r}."
            )
    functions = {name: part for name, part in distribution.items() if callable(part)}
    if not functions:
        return Independent(dict(distribution), lone=False)
    for name, function in functions.items():
        for key, argument in inspect.signature(function).parameters.items():
            required = argument.default is argument.empty and "VAR" not in argument.kind.name
            if required and key not in distribution:
                raise ModelError(
                    f"The {role} for '{name}' takes '{key}', which is not a parameter. The "
                    f"parameters are {', '.join(distribution)}."
                )
    return Joint(tfd.JointDistributionNamedAutoBatched(dict(distribution)), role)


class Independent:
    """Independent parts. A part's batch axes count as axes of its value."""

    def __init__(self, parts: dict[str, Distribution], lone: bool) -> None:
        self.parts = parts
        for name, part in parts.items():
            require_known_shape(part, f"'{name}'")
        shapes = {k: (*part.batch_shape, *part.event_shape) for k, part in parts.items()}
        self.schema = Schema(shapes, lone)
        self.dtypes = {name: part.dtype for name, part in parts.items()}

    def log_prob(self, values: Values) -> tf.Tensor:
        """The log density of one point."""
        return sum(tf.reduce_sum(part.log_prob(values[k])) for k, part in self.parts.items())

    def sample(self, count: int | None, seed: Nest) -> Values:
        seeds = random.split(seed, len(self.parts)) if len(self.parts) > 1 else [seed]
        return {
            name: part.sample(() if count is None else count, seed=seed)
            for (name, part), seed in zip(self.parts.items(), seeds, strict=True)
        }

    def distributions(self, values: Values) -> dict[str, Distribution]:
        return self.parts

    def layout(self) -> Layout:
        dtype = common_dtype(self.dtypes)
        return Layout(
            self.schema, {k: required_support(k, part) for k, part in self.parts.items()}, dtype
        )

    def key(self) -> Hashable:
        return self.schema.lone, tuple((k, value_key(part)) for k, part in self.parts.items())


class Joint:
    """A joint distribution, pinned or not. Users see its parts as a dict by name."""

    def __init__(self, joint: Distribution, role: str) -> None:
        self.joint, self._cache = joint, ProgramCache()
        self._pinned = isinstance(joint, Pinned)
        structure = joint.dtype
        if isinstance(structure, Mapping):
            self._names = list(structure)
        elif isinstance(joint, tfd.JointDistribution | Pinned):  # TFP keeps these names private.
            self._names = list(private_member(joint, "_flat_resolve_names")())
        else:
            self._names = [f"var{index}" for index in range(len(structure))]
        example = self.sample(None, _EXAMPLE_SEED)
        self.schema = Schema({name: tuple(part.shape) for name, part in example.items()}, False)
        self.dtypes = {name: part.dtype for name, part in example.items()}
        self._whole = Joint(joint.distribution, "joint distribution") if self._pinned else self
        # TFP does not check that an observation lies in its support.
        self._has_bounded_pins = self._pinned and bool(self._pins_outside(example))
        if tf.executing_eagerly() and (shape := self.log_prob(example).shape) != ():
            raise ModelError(
                f"The {role} gives log densities of shape {shape} for one point: some part has "
                "batch axes. Wrap that part in tfd.Sample or tfd.Independent."
            )
        if tf.executing_eagerly():
            model = getattr(self._whole.joint, "model", None)
            randomness.refuse_if_random(f"The {role}", model, lambda: self.log_prob(example))

    def structured(self, values: Values) -> Nest:
        structure = self.joint.dtype
        if isinstance(structure, Mapping):
            kind: Nest = type(structure)
            return kind((name, values[name]) for name in structure)
        return tf.nest.pack_sequence_as(structure, [values[name] for name in self._names])

    def named(self, structure: Nest) -> Values:
        if isinstance(structure, Mapping):
            return {name: structure[name] for name in self._names}
        return dict(zip(self._names, structure, strict=True))

    def log_prob(self, values: Values) -> tf.Tensor:
        method = self.joint.unnormalized_log_prob if self._pinned else self.joint.log_prob
        log_prob = method(self.structured(values))
        for outside in self._pins_outside(values) if self._has_bounded_pins else ():
            log_prob = unless_outside(tf.reduce_any(outside), log_prob)
        return log_prob

    def _pins_outside(self, values: Values) -> list[tf.Tensor]:
        """For each pinned part with a bounded support, a mask of the values outside it."""
        pins = self.joint.pins
        parts = ((v, pins[k]) for k, v in self.distributions(values).items() if k in pins)
        masks = (is_outside(part, tf.convert_to_tensor(pin, part.dtype)) for part, pin in parts)
        return [mask for mask in masks if mask is not None]

    def sample(self, count: int | None, seed: Nest) -> Values:
        method = self.joint.sample_unpinned if self._pinned else self.joint.sample
        if count is None:
            return self.named(method(seed=tf.convert_to_tensor(seed, tf.int32)))
        if not isinstance(self.joint, tfd.JointDistribution | Pinned):
            return self.named(method(count, seed=seed))
        if tf.executing_eagerly():  # A loop over draws is hundreds of times as fast in a graph.
            graph = self._cache.get("sample", lambda: tf.function(self.sample, autograph=False))
            return graph(tf.constant(count), tf.convert_to_tensor(seed, tf.int32))
        # Point by point, since a joint written for one point can broadcast a batch wrongly.
        seeds = tf.random.split(seed, count, alg="philox")
        return tf.map_fn(lambda one: self.sample(None, one), seeds, fn_output_signature=self.dtypes)

    def layout(self) -> Layout:
        """Fixed constraints where the parts' supports are fixed, else the joint's own."""
        dtype = common_dtype(self.dtypes)
        for name, part in self.distributions(self.sample(None, _EXAMPLE_SEED)).items():
            if name in self.dtypes and fault(part):
                required_support(name, part)
        general = JointLayout(self, dtype)
        trials = [tf.constant(np.sin(np.arange(general.size) + k), dtype) for k in (1, 3)]
        if not (parts := self.distributions(general.constrain(trials[0]))):
            return general
        fixed = Layout(self.schema, {k: required_support(k, parts[k]) for k in self._names}, dtype)
        if fixed.free.shapes != general.free.shapes:
            return general
        ours, theirs = (self.schema.to_columns(k.constrain(trials[1])) for k in (general, fixed))
        return fixed if np.allclose(ours, theirs) else general

    def distributions(self, values: Values) -> dict[str, Distribution]:
        """Each part's distribution given `values`, pinned parts too. Empty if it has no parts."""
        if not _has_parts(self.joint):
            return {}
        whole, values = self._whole, {**values, **(self.joint.pins if self._pinned else {})}
        parts, _ = whole.joint.sample_distributions(
            value=whole.structured(values), seed=tf.constant(_EXAMPLE_SEED)
        )
        return whole.named(parts)

    def key(self) -> Hashable:
        return self.joint


Named = Independent | Joint | FittedDensity


class JointLayout(Layout):
    """Constraints that depend on other parameters, as in b ~ Uniform(0, a)."""

    def __init__(self, joint: Joint, dtype: tf.DType) -> None:
        self._joint = joint
        try:
            if _has_parts(joint.joint):  # TFP has no public way to choose the parts' bijectors.
                make = private_member(_JOINT_MODULE, "_DefaultJointBijector")
                self._bijector = make(joint.joint, bijector_fn=support)
            else:
                self._bijector = joint.joint.experimental_default_event_space_bijector()
            example = joint.structured(joint.sample(None, _EXAMPLE_SEED))
            free = joint.named(self._bijector.inverse(example))
        except (NotImplementedError, AttributeError, TypeError) as error:
            raise ModelError(
                "Every free part of a joint distribution must be continuous. Pin the observed "
                "parts with experimental_pin, and sum discrete parameters out."
            ) from error
        shapes = {name: tuple(part.shape) for name, part in free.items()}
        super().__init__(joint.schema, dict.fromkeys(shapes, self._bijector), dtype, shapes)

    def constrain(self, flat: tf.Tensor) -> Values:
        if flat.shape.rank > 1:
            return tf.vectorized_map(self.constrain, flat, warn=False)
        return self._joint.named(self._bijector.forward(self._joint.structured(self.split(flat))))

    def unconstrain(self, values: Values) -> tf.Tensor:
        name, shape = next(iter(self.schema.shapes.items()))
        if values[name].shape.rank > len(shape):
            return tf.vectorized_map(self.unconstrain, values, warn=False)
        values = {name: tf.identity(value) for name, value in values.items()}
        return self.join(self._joint.named(self._bijector.inverse(self._joint.structured(values))))

    def log_det(self, flat: tf.Tensor) -> tf.Tensor:
        if flat.shape.rank > 1:
            return tf.vectorized_map(self.log_det, flat, warn=False)
        ranks = self._joint.structured({k: len(shape) for k, shape in self.free.shapes.items()})
        free = self._joint.structured(self.split(flat))
        return tf.cast(self._bijector.forward_log_det_jacobian(free, ranks), self.dtype)

    def bijector(self) -> Bijector:
        names = {name: name for name in self.schema.shapes}
        named = tfb.Restructure(names, self._joint.structured(names))
        plain = Layout(self.free, {}, self.dtype).bijector()
        joint, bijector = self._joint.joint, self._bijector
        if _has_parts(joint) and joint.use_vectorized_map:  # Its parts take one point at a time.
            make = private_member(_JOINT_MODULE, "_DefaultJointBijectorAutoBatched")
            bijector = make(joint, bijector_fn=support)
        return tfb.Chain([named, bijector, tfb.Invert(named), plain])

    def stored(self) -> Stored:
        raise LookupError("A joint's constraints are code.")


def _has_parts(joint: Distribution) -> bool:
    inner = joint.distribution if isinstance(joint, Pinned) else joint
    return isinstance(inner, tfd.JointDistribution)


def common_dtype(dtypes: dict[str, tf.DType]) -> tf.DType:
    if not dtypes:
        raise ModelError("The problem has no parameters. Give at least one distribution.")
    if len({float_dtype(dtype, f"'{name}'") for name, dtype in dtypes.items()}) > 1:
        found = ", ".join(f"'{name}' is {dtype.name}" for name, dtype in dtypes.items())
        raise ModelError(
            f"All parameters must have one dtype, but {found}. Python floats make a float32 "
            "distribution, and np.float64 values a float64 one. Write float(...) and tf.zeros(...) "
            "throughout, or np.float64(...) throughout."
        )
    return next(iter(dtypes.values()))


def required_support(name: str, distribution: Distribution) -> Bijector:
    if (bijector := support(distribution)) is None:
        reason = fault(distribution) or (
            "is discrete or does not state its support. Sum a discrete parameter out, or write a "
            "Target with constraints"
        )
        raise ModelError(f"'{name}' has a {kind_of(distribution)} distribution, which {reason}.")
    return bijector


def kind_of(distribution: Distribution) -> str:
    """The class names of a distribution and of those it wraps, as in "Sample of Normal"."""
    name = type(distribution).__name__.strip("_")
    inner = getattr(distribution, "distribution", None)
    return f"{name} of {kind_of(inner)}" if isinstance(inner, tfd.Distribution) else name


def value_key(distribution: Any) -> Hashable:
    """A cache key that distributions of the same class and parameters have in common."""

    def describe(value: Any) -> Any:
        if isinstance(value, tfd.Distribution | tfb.Bijector | tf.linalg.LinearOperator):
            return type(value), describe(dict(value.parameters))
        if isinstance(value, Mapping):
            return tuple((name, describe(part)) for name, part in value.items() if name != "name")
        if isinstance(value, list | tuple):
            return tuple(map(describe, value))
        if isinstance(value, np.ndarray | np.generic | tf.Tensor):
            array = np.asarray(value)
            return array.shape, array.dtype.str, array.tobytes()
        if value is None or isinstance(value, str | int | float | tf.DType):
            return type(value), value
        return distribution  # It holds code, so it is equal only to itself.

    return describe(distribution)
