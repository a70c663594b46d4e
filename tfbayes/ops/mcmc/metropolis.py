"""The Metropolis-Hastings decision, and a TFP transition kernel made from it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf
import tensorflow_probability as tfp

from tfbayes.annotations import Distribution, Nest
from tfbayes.errors import ModelError
from tfbayes.ops import random
from tfbayes.ops.batch import invalid_to_minus_inf, is_invalid, select, sum_trailing


class Decision(NamedTuple):
    is_accepted: tf.Tensor
    log_accept_ratio: tf.Tensor
    is_invalid: tf.Tensor

    @property
    def probability(self) -> tf.Tensor:
        return tf.exp(tf.minimum(self.log_accept_ratio, 0))


def hastings_correction(log_forward: tf.Tensor, log_backward: tf.Tensor) -> tf.Tensor:
    """log q(x | x') - log q(x' | x), where the move goes forward from x to x'."""
    return log_backward - log_forward


def step(
    current: tuple[Nest, tf.Tensor],
    proposed: tuple[Nest, tf.Tensor],
    log_correction: tf.Tensor | float,
    log_uniform: tf.Tensor,
) -> tuple[tuple[Nest, tf.Tensor], Decision]:
    """Accept or reject a proposed (state, log density) pair, for each chain by itself."""
    log_ratio = invalid_to_minus_inf(proposed[1] - current[1] + log_correction)
    accepted = log_uniform <= log_ratio
    decision = Decision(accepted, log_ratio, is_invalid(proposed[1]))
    return select(accepted, proposed, current), decision


class MetropolisResults(NamedTuple):
    target_log_prob: tf.Tensor
    is_accepted: tf.Tensor
    log_accept_ratio: tf.Tensor
    num_invalid: tf.Tensor


class MetropolisHastings(tfp.mcmc.TransitionKernel):
    """A Metropolis-Hastings kernel for `tfp.mcmc.sample_chain`.

    The state is a tensor or a list of tensors, whose leading axes are the chains. The kernel's
    results hold `target_log_prob`, `is_accepted`, `log_accept_ratio` and `num_invalid`, a running
    count for each chain of the log densities that were NaN or +inf.

    Args:
        target_log_prob_fn: Maps the parts of the state to one log density for each chain.
        proposal: None for a Gaussian random walk; a distribution over one chain's state, for an
            independence sampler; or a callable from the parts of the state, all chains at once,
            to a distribution. With several parts, a list with a distribution for each.
        step_size: The random walk's standard deviation: one value, or a list with one a part.
    """

    def __init__(
        self,
        target_log_prob_fn: Callable[..., tf.Tensor],
        proposal: Any = None,
        step_size: Any = 1.0,
        name: str | None = None,
    ) -> None:
        self._parameters: dict[str, Any] = {"target_log_prob_fn": target_log_prob_fn}
        self._parameters |= {"proposal": proposal, "step_size": step_size, "name": name}

    @property
    def parameters(self) -> dict[str, Any]:
        return self._parameters

    @property
    def is_calibrated(self) -> bool:
        return True

    def bootstrap_results(self, init_state: Any) -> MetropolisResults:
        log_prob = self._log_prob(_parts(init_state))
        is_accepted, log_accept_ratio = tf.ones_like(log_prob, tf.bool), tf.zeros_like(log_prob)
        num_invalid = tf.cast(~tf.math.is_finite(log_prob), tf.int32)
        return MetropolisResults(log_prob, is_accepted, log_accept_ratio, num_invalid)

    def one_step(
        self, current_state: Any, previous_kernel_results: MetropolisResults, seed: Any = None
    ) -> tuple[Any, MetropolisResults]:
        parts = _parts(current_state)
        log_prob = previous_kernel_results.target_log_prob
        seed = tfp.random.sanitize_seed(None) if seed is None else seed
        test_seed, *seeds = random.split(seed, len(parts) + 1)
        proposed, correction = self._propose(parts, log_prob, seeds)
        old, new = (parts, log_prob), (proposed, self._log_prob(proposed))
        log_uniform = random.log_uniform(tf.shape(log_prob), test_seed, log_prob.dtype)
        (parts, log_prob), decision = step(old, new, correction, log_uniform)
        count = previous_kernel_results.num_invalid + tf.cast(decision.is_invalid, tf.int32)
        is_accepted, log_accept_ratio, _ = decision
        results = MetropolisResults(log_prob, is_accepted, log_accept_ratio, count)
        return tf.nest.pack_sequence_as(current_state, parts), results

    def _log_prob(self, parts: list[tf.Tensor]) -> tf.Tensor:
        return tf.convert_to_tensor(self._parameters["target_log_prob_fn"](*parts))

    def _propose(
        self, parts: list[tf.Tensor], log_prob: tf.Tensor, seeds: list[tf.Tensor]
    ) -> tuple[list[tf.Tensor], tf.Tensor | float]:
        proposal, step_size = self._parameters["proposal"], self._parameters["step_size"]
        if proposal is None:
            several = len(parts) > 1 and isinstance(step_size, list | tuple)
            sizes = step_size if several else [step_size] * len(parts)
            each = zip(parts, sizes, seeds, strict=True)
            return [x + sd * random.normal(tf.shape(x), seed, x.dtype) for x, sd, seed in each], 0.0

        def given(state: list[tf.Tensor]) -> list[Distribution]:
            distributions = proposal(*state) if callable(proposal) else proposal
            several = isinstance(distributions, list | tuple)
            return list(distributions) if several else [distributions]

        def density(distributions: list[Distribution], state: list[tf.Tensor]) -> tf.Tensor:
            return sum(
                sum_trailing(distribution.log_prob(tf.identity(part)), log_prob.shape.rank)
                for distribution, part in zip(distributions, state, strict=True)
            )

        forward = given(parts)
        proposed = [_draw_like(*part) for part in zip(forward, parts, seeds, strict=True)]
        there, back = density(forward, proposed), density(given(proposed), parts)
        return proposed, hastings_correction(there, back)


def _parts(state: Any) -> list[tf.Tensor]:
    return [tf.convert_to_tensor(part) for part in tf.nest.flatten(state)]


def _draw_like(distribution: Distribution, part: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
    """One independent draw for each chain, whether or not the distribution has the chains' axes."""
    missing = part.shape.rank - distribution.batch_shape.rank - distribution.event_shape.rank
    draw = distribution.sample(tf.shape(part)[: max(missing, 0)], seed=seed)
    if not draw.shape.is_compatible_with(part.shape):
        raise ModelError(
            f"The proposal draws shape {draw.shape} for a state of shape {part.shape}. Give it "
            "the shape of one chain's state, or of all chains'."
        )
    return tf.ensure_shape(draw, part.shape)
