"""Metropolis-Hastings chains: the step that all proposals share."""

from collections.abc import Callable

import numpy as np
import tensorflow as tf

from tfbayes.annotations import Nest
from tfbayes.inference.core.run import Run
from tfbayes.inference.core.start import state_at
from tfbayes.inference.mcmc.chains import Chains, count_events
from tfbayes.inference.mcmc.policy import Findings
from tfbayes.ops import random
from tfbayes.ops.mcmc import metropolis
from tfbayes.runtime.block import Records, State, Stepper, capacity_for

# From `(seed, shared)` to the noise of a block of proposals.
Draw = Callable[[tf.Tensor, Nest], Nest]
# From `(state, shared, noise)` to the proposed part of the state and the Hastings correction.
Propose = Callable[[State, Nest, Nest], tuple[State, tf.Tensor | float]]
# From `(state, shared, acceptance probability)` to the state with a new step size.
Tune = Callable[[State, Nest, tf.Tensor], State]


class MetropolisChains(Chains):
    COUNTED = ("accepted", "invalid")
    # Whether warm-up learns the proposal.
    is_tuned = False

    def __init__(self, run: Run, num_chains: int) -> None:
        # Most of a cheap step is drawing its noise.
        replicas = run.num_replicas(num_chains, run.density.cost + 32 * run.dim)
        super().__init__(run, num_chains, replicas)
        self.width = num_chains // self.replicas
        self.capacity = capacity_for(self.width * run.dim, 2**16)

    def build(self, key: tuple, draw: Draw, propose: Propose, tune: Tune | None = None) -> None:
        """Make the stepper from the proposal's noise, the proposal, and any step size tuning."""
        density, dtype = self.run.density, self.run.dtype
        shape = [self.capacity, self.width]

        def noise(seed: tf.Tensor, shared: Nest, _: tf.Tensor) -> tuple:
            first, second = random.split(seed)
            return draw(first, shared), random.log_uniform(shape, second, dtype)

        def step(state: State, shared: Nest, noise: tuple) -> tuple[State, Records]:
            proposed, correction = propose(state, shared, noise[0])
            log_prob = density.values(proposed["position"], shared["data"])
            if "inside" in proposed:
                log_prob = tf.where(proposed.pop("inside"), log_prob, tf.constant(-np.inf, dtype))
            old = {name: state[name] for name in proposed}, state["log_prob"]
            new = proposed, log_prob
            (chosen, log_prob), decision = metropolis.step(old, new, correction, noise[1])
            counts = count_events(state["counts"], decision.is_accepted, decision.is_invalid)
            state = {**state, **chosen, "log_prob": log_prob, "counts": counts}
            rate = decision.probability
            record = {"position": chosen["position"], "lp": log_prob, "acceptance_rate": rate}
            return tune(state, shared, rate) if tune else state, record

        cost = self.width * density.cost + 100
        self.stepper = Stepper((*key, self.width), noise, step, self.capacity, cost, self.replicas)

    def place(self, positions: np.ndarray) -> None:
        found = state_at(self.run, positions)
        self.state |= {name: found[name] for name in ("position", "log_prob")}

    def first_positions(self, num_warmup: int | None) -> np.ndarray:
        """Without a warm-up, the user has chosen the start."""
        start = self.run.start if num_warmup == 0 else self.run.best_start
        return np.tile(start, (self.num_chains, 1))

    def findings(self) -> Findings:
        """The doubts and `info` entries that only this kind of proposal has."""
        return [], {}
