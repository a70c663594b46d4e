"""Hamiltonian Monte Carlo as a TFP transition kernel, which can take a finished run's tuning."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp

from tfbayes import options
from tfbayes.annotations import Nest
from tfbayes.errors import ModelError
from tfbayes.ops import random
from tfbayes.ops.batch import select
from tfbayes.ops.mcmc import chees
from tfbayes.ops.mcmc.hamiltonian import Point
from tfbayes.ops.mcmc.metric import LowRankMetric, Metric
from tfbayes.ops.mcmc.reparameterisation import Reparameterisation

_USUAL_STEP_SIZE, _USUAL_STEPS = 0.1, 10


class Tuning(NamedTuple):
    """What `sample` learned in its warm-up. `layout` maps its flat vector to the parameters."""

    step_size: float
    num_leapfrog_steps: float
    metric: Metric
    reparameterisation: Reparameterisation | None
    layout: Any


class HamiltonianResults(NamedTuple):
    target_log_prob: tf.Tensor
    is_accepted: tf.Tensor
    log_accept_ratio: tf.Tensor
    has_divergence: tf.Tensor
    num_invalid: tf.Tensor
    step_size: tf.Tensor
    gradient: tf.Tensor


class HamiltonianMonteCarlo(tfp.mcmc.TransitionKernel):
    """An HMC kernel for `tfp.mcmc.sample_chain`, with a jittered number of leapfrog steps.

    The state is a tensor, or a list or dict of them, whose leading axes are the chains. The
    kernel's results hold `target_log_prob`, `is_accepted`, `log_accept_ratio`, `has_divergence`,
    `num_invalid` as in `MetropolisHastings`, and the `step_size`, which TFP's adaptations can tune.

    Args:
        target_log_prob_fn: Maps the parts of the state, or its dict, to a log density a chain.
        step_size: One number. By default the tuning's, or 0.1.
        num_leapfrog_steps: Their mean. By default the tuning's, or 10.
        tuning: A `Posterior` from `sample`, or its `tuning`, for a like density. The kernel then
            has that run's mass matrix, constraints and reparameterisation. The state holds
            constrained values as its `draws` do, or as a list in their order, and no Jacobian is
            to be added.
    """

    def __init__(
        self,
        target_log_prob_fn: Callable[..., tf.Tensor],
        step_size: Any = None,
        num_leapfrog_steps: Any = None,
        *,
        tuning: Any = None,
        name: str | None = None,
    ) -> None:
        self._parameters: dict[str, Any] = {"target_log_prob_fn": target_log_prob_fn}
        self._parameters |= {"step_size": step_size, "num_leapfrog_steps": num_leapfrog_steps}
        self._parameters |= {"tuning": tuning, "name": name}
        self._tuning = found = getattr(tuning, "tuning", tuning)
        if not isinstance(found, Tuning | None):
            wanted = "a Posterior from sample, or its tuning"
            raise ModelError(f"tuning must be {wanted}, not {type(tuning).__name__}.")
        given = {"step_size": step_size, "num_leapfrog_steps": num_leapfrog_steps}
        for key, value in given.items():
            if not tf.is_tensor(value):
                options.positive_number(key, value)
        usual = found[:2] if found else (_USUAL_STEP_SIZE, _USUAL_STEPS)
        chosen = (own if k is None else k for k, own in zip(given.values(), usual, strict=True))
        self._step_size, self._num_steps = chosen

    @property
    def parameters(self) -> dict[str, Any]:
        return self._parameters

    @property
    def is_calibrated(self) -> bool:
        return True

    def bootstrap_results(self, init_state: Any) -> HamiltonianResults:
        state = tf.nest.map_structure(tf.convert_to_tensor, init_state)
        log_prob = self._log_prob(state)
        space = _Coordinates(state, log_prob.shape, self._tuning)
        gradient = self._density(space)(space.flat(state))[1]
        is_accepted, nothing = tf.ones_like(log_prob, tf.bool), tf.zeros_like(log_prob)
        num_invalid = tf.cast(~tf.math.is_finite(log_prob), tf.int32)
        step_size = tf.cast(
            tf.convert_to_tensor(self._step_size, None, log_prob.dtype), log_prob.dtype
        )
        gradient = tf.reshape(gradient, [*log_prob.shape, -1])
        parts = log_prob, is_accepted, nothing, ~is_accepted, num_invalid, step_size, gradient
        return HamiltonianResults(*parts)

    def one_step(
        self, current_state: Any, previous_kernel_results: HamiltonianResults, seed: Any = None
    ) -> tuple[Any, HamiltonianResults]:
        state, last = (
            tf.nest.map_structure(tf.convert_to_tensor, current_state),
            previous_kernel_results,
        )
        chains, dtype = last.target_log_prob.shape, last.target_log_prob.dtype
        space = _Coordinates(state, chains, self._tuning)
        position, density, change = space.flat(state), self._density(space), space.change
        log_prob = tf.reshape(last.target_log_prob, [-1]) + space.log_det(position)
        start = Point(position, log_prob, tf.reshape(last.gradient, position.shape))
        if change:
            start, density = change.straighten(start), change.straightened(density)
        seeds = random.split(tfp.random.sanitize_seed(None) if seed is None else seed, 3)
        # A fixed length could be a whole orbit in some direction, which would then never move.
        steps = tf.cast(self._num_steps, dtype) * (0.5 + random.uniform([], seeds[0], dtype))
        point, report, _ = chees.step(
            density,
            space.metric,
            start,
            tf.reshape(tf.broadcast_to(last.step_size, chains), [-1]),
            tf.cast(tf.maximum(tf.round(steps), 1), tf.int32),
            random.normal(position.shape, seeds[1], dtype),
            random.log_uniform(log_prob.shape, seeds[2], dtype),
        )
        has_moved = tf.reduce_any(point.position != start.position, -1)
        point = change.bend(point) if change else point
        by_chain = (
            point.log_prob - space.log_det(point.position),
            has_moved,
            tf.math.log(report.acceptance_rate),
            report.diverging,
            tf.cast(report.is_invalid, tf.int32),
        )
        log_prob, is_accepted, log_ratio, diverging, invalid = (
            tf.reshape(k, chains) for k in by_chain
        )
        # A chain that stays must not drift by rounding.
        moved = (
            space.state(point.position),
            log_prob,
            tf.reshape(point.gradient, last.gradient.shape),
        )
        state, log_prob, gradient = select(
            is_accepted, moved, (state, last.target_log_prob, last.gradient)
        )
        count = last.num_invalid + invalid
        parts = log_prob, is_accepted, log_ratio, diverging, count, last.step_size, gradient
        return state, HamiltonianResults(*parts)

    def _log_prob(self, state: Nest) -> tf.Tensor:
        parts = [state] if isinstance(state, Mapping) else tf.nest.flatten(state)
        return tf.convert_to_tensor(self._parameters["target_log_prob_fn"](*parts))

    def _density(self, space: "_Coordinates") -> Callable[[tf.Tensor], tuple[tf.Tensor, tf.Tensor]]:
        def evaluate(flat: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            with tf.GradientTape() as tape:
                tape.watch(flat)
                own = tf.reshape(self._log_prob(space.state(flat)), [-1])
                log_prob = own + space.log_det(flat)
            if (gradient := tape.gradient(log_prob, flat)) is None:
                raise ModelError("target_log_prob_fn has no gradient. Use MetropolisHastings.")
            return log_prob, tf.convert_to_tensor(gradient)

        return evaluate


class _Coordinates:
    """Maps a state, whose leading axes are `chains`, to unconstrained [chain, dim] and back."""

    def __init__(self, example: Nest, chains: tf.TensorShape, tuning: Tuning | None) -> None:
        self._example, self._layout = example, tuning and tuning.layout
        parts = tf.nest.flatten(example)
        if not all(k.shape.is_fully_defined() and k.shape[: chains.rank] == chains for k in parts):
            raise ModelError(
                f"target_log_prob_fn gives shape {chains} for a state of "
                f"{[k.shape for k in parts]}. It must give a value for each chain, and the state "
                "must have known shapes that lead with the chains."
            )
        self._count, self._shapes = chains.num_elements(), [k.shape[chains.rank :] for k in parts]
        dim = sum(shape.num_elements() for shape in self._shapes)
        if self._layout:
            wanted = self._layout.schema.shapes
            self._names = sorted(example) if isinstance(example, Mapping) else list(wanted)
            given = dict(zip(self._names, map(tuple, self._shapes), strict=False))
            if given != wanted or len(parts) != len(wanted) or parts[0].dtype != self._layout.dtype:
                raise ModelError(
                    f"The tuning is for the parameters {wanted} in {self._layout.dtype.name}, but "
                    f"a chain's state has {given} in {parts[0].dtype.name}. Start from its draws."
                )
        identity = LowRankMetric(np.ones(dim), np.zeros((dim, 0)), np.ones(0))
        learned = (tuning.metric, tuning.reparameterisation) if tuning else (identity, None)

        def as_tensor(array: Nest) -> Nest:
            is_float = array is not None and np.asarray(array).dtype.kind == "f"
            return tf.constant(array, parts[0].dtype) if is_float else array

        self.metric, self.change = tf.nest.map_structure(as_tensor, learned)

    def flat(self, state: Nest) -> tf.Tensor:
        pairs = zip(tf.nest.flatten(state), self._shapes, strict=True)
        parts = [tf.reshape(part, [self._count, *shape]) for part, shape in pairs]
        if self._layout:
            return tf.identity(self._layout.unconstrain(dict(zip(self._names, parts, strict=True))))
        return tf.concat([tf.reshape(part, [self._count, -1]) for part in parts], 1)

    def state(self, flat: tf.Tensor) -> Nest:
        if self._layout:
            values = self._layout.constrain(flat)
            parts = [values[name] for name in self._names]
        else:
            parts = tf.split(flat, [shape.num_elements() for shape in self._shapes], 1)
        pairs = zip(parts, tf.nest.flatten(self._example), strict=True)
        return tf.nest.pack_sequence_as(
            self._example, [tf.reshape(k, like.shape) for k, like in pairs]
        )

    def log_det(self, flat: tf.Tensor) -> tf.Tensor:
        return self._layout.log_det(flat) if self._layout else tf.zeros(self._count, flat.dtype)
