"""Metropolis-Hastings with a user's proposal: independent of the current point, or a function."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from tfbayes.annotations import Nest
from tfbayes.diagnostics import checks, statistics
from tfbayes.errors import ModelError
from tfbayes.inference.core.candidates import draw_weighed, log_densities, uncovered_support
from tfbayes.inference.core.proposals import Proposal, match_shapes
from tfbayes.inference.core.run import Run
from tfbayes.inference.mcmc.metropolis.chains import MetropolisChains
from tfbayes.inference.mcmc.policy import Findings
from tfbayes.models.parameters.distributions import Named, as_named
from tfbayes.ops.mcmc import metropolis
from tfbayes.runtime.block import State
from tfbayes.runtime.compiled import graphs, randomness
from tfbayes.runtime.compiled.batching import PointFunction
from tfbayes.runtime.compiled.rehearsal import check_indices

_TRIAL_DRAWS = 16_384
_PROPOSE = "Return the distribution to draw from, such as a tfd.MixtureSameFamily of steps."


def _proposed_state(points: tf.Tensor, current: tf.Tensor) -> State:
    """The proposed state. Points outside the constraints are marked, to be plainly rejected."""
    inside = tf.reduce_all(tf.math.is_finite(points), -1)
    return {"position": tf.where(inside[:, None], points, current), "inside": inside}


class Independence(MetropolisChains):
    def __init__(self, run: Run, num_chains: int, proposal: Proposal) -> None:
        super().__init__(run, num_chains)
        self._proposal, self._trial = proposal, draw_weighed(run, proposal, _TRIAL_DRAWS)
        self._usable = self._trial.points[np.isfinite(self._trial.log_weights)]
        if not len(self._usable):
            raise ModelError(
                "The proposal's draws all lie outside the target's support. Move or widen it."
            )
        self.shared["proposal"] = proposal.params
        shape = [self.capacity, self.width, run.dim]

        def draw(seed: tf.Tensor, shared: Nest) -> tf.Tensor:
            return tf.reshape(proposal.sample(shape[0] * shape[1], seed, shared["proposal"]), shape)

        def propose(state: State, shared: Nest, points: tf.Tensor) -> tuple[State, tf.Tensor]:
            moved = _proposed_state(points, state["position"])
            forward = proposal.log_prob(moved["position"], shared["proposal"])
            correction = metropolis.hastings_correction(forward, state["log_proposal"])
            return {**moved, "log_proposal": forward}, correction

        self.build(("independence", proposal.key), draw, propose)

    def first_positions(self, num_warmup: int | None) -> np.ndarray:
        """Start at draws of the proposal, since a chain is stuck where it has no density."""
        return self._usable[np.arange(self.num_chains) % len(self._usable)]

    def place(self, positions: np.ndarray) -> None:
        super().place(positions)
        log_proposal = log_densities(self.run, self._proposal, self.state["position"])[1]
        self.state["log_proposal"] = self.run.cast(log_proposal)

    def findings(self) -> Findings:
        """Check the proposal's tails. If too light, chains look healthy but miss the target's."""
        log_weights = self._trial.log_weights
        pareto_k = statistics.pareto_k(log_weights)
        efficiency = statistics.weights_ess(log_weights) / len(log_weights)
        doubts = checks.heavy_tail(pareto_k, efficiency, "proposal's draws")
        doubts += uncovered_support(self.run, self._proposal, self._trial)
        return doubts, {"pareto_k": pareto_k}


class ConditionalProposalChains(MetropolisChains):
    """Chains whose `proposal` maps a constrained point to the distribution of the next."""

    def __init__(self, run: Run, num_chains: int, proposal: Callable[[Any], Any]) -> None:
        super().__init__(run, num_chains)
        layout, shape = run.layout, [self.capacity, self.width, 2]

        def log_prob(named: Named, point: tf.Tensor) -> tf.Tensor:
            values, names = layout.constrain(point), match_shapes(named, layout)
            theirs = {v: tf.cast(values[k], named.dtypes[v]) for k, v in names.items()}
            return tf.cast(named.log_prob(theirs), layout.dtype) + layout.log_det(point)

        def proposal_at(point: tf.Tensor) -> Named:
            value = proposal(layout.schema.pack(layout.constrain(point)))
            return as_named(value, "proposal's value")

        def draw_one(inputs: tuple) -> tf.Tensor:
            point, seed = inputs
            named = proposal_at(point)
            draws, names = named.sample(None, seed), match_shapes(named, layout)
            values = {k: tf.cast(draws[v], layout.dtype) for k, v in names.items()}
            return layout.unconstrain(values)

        def correct_one(points: tuple) -> tf.Tensor:
            old, new = points
            forward, backward = log_prob(proposal_at(old), new), log_prob(proposal_at(new), old)
            return metropolis.hastings_correction(forward, backward)

        def both(point: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
            return correct_one((point, draw_one((point, seed))))

        try:
            traced = graphs.trace(both, run.start, np.zeros(2, np.int32))
        except (TypeError, ValueError) as error:
            raise ModelError(
                f"The proposal function failed: {error}\nIt must map one point to a TFP "
                "distribution, or a dict of them, using TensorFlow ops."
            ) from error
        example = tf.constant(run.start), tf.constant([0, 0])
        check_indices(both, example, "The proposal function", traced)
        if randomness.draws_in_graph(traced):
            raise randomness.refusal("The proposal function", _PROPOSE)
        at_start = partial(log_prob, point=example[0])
        randomness.refuse_if_random(
            "The proposal function", proposal, lambda: at_start(proposal_at(example[0])), _PROPOSE
        )
        draw_all, correct_all = PointFunction(draw_one), PointFunction(correct_one)

        def draw(seed: tf.Tensor, _: Nest) -> tf.Tensor:
            return tf.random.stateless_uniform(shape, seed, None, None, tf.int32)

        def propose(state: State, _: Nest, seeds: tf.Tensor) -> tuple[State, tf.Tensor]:
            moved = _proposed_state(draw_all((state["position"], seeds)), state["position"])
            return moved, correct_all((state["position"], moved["position"]))

        self.fingerprint = draw_one(example).numpy()
        # Key the compiled program by the function's graph, not by the function object.
        self.build(("conditional", graphs.digest(traced)), draw, propose)
