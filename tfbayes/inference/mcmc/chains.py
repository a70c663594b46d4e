"""`Chains`: a batch of Markov chains, with their state and tuning."""

from abc import ABC, abstractmethod

import numpy as np
import tensorflow as tf

from tfbayes.annotations import Nest, Stored
from tfbayes.errors import ModelError
from tfbayes.inference.core.run import Run
from tfbayes.runtime.block import Records, State, Stepper


def count_events(counts: tf.Tensor, *events: tf.Tensor) -> tf.Tensor:
    """Add one step's events to running sums, which see the steps that thinning drops."""
    return counts + tf.stack([tf.cast(event, tf.float64) for event in events], -1)


class Chains(ABC):
    """A batch of chains and the stepper that moves them. `place` gives them their first state.

    Attributes:
        state: Arrays by chain. `state["counts"]` sums the events named in `COUNTED`.
        shared: The data and the tuning, which all chains use.
        counted_steps: The steps that the counts cover.
    """

    COUNTED: tuple[str, ...]
    # Records that only warm-up needs.
    TUNING_RECORDS: tuple[str, ...] = ()
    stepper: Stepper

    def __init__(self, run: Run, num_chains: int, replicas: int) -> None:
        self.run, self.num_chains = run, num_chains
        self.replicas = _stored_chains(run).get("replicas", replicas)
        self.num_steps = self.counted_steps = 0
        self.state: State = {"counts": np.zeros((num_chains, len(self.COUNTED)))}
        self.shared: dict[str, Nest] = {"data": run.data}
        require_even_split(num_chains, self.replicas)

    @abstractmethod
    def place(self, positions: np.ndarray) -> None:
        """Put the chains at flat points, one for each, and leave their tuning as it is."""

    def tuning(self) -> dict[str, Stored]:
        """What warm-up has learned, apart from the state, as JSON values and arrays."""
        return {}

    def set_tuning(self, tuning: dict[str, Stored]) -> None:  # noqa: B027 (some have none)
        """Restore what `tuning` returned."""

    def content(self) -> dict[str, Stored]:
        counters = {k: getattr(self, k) for k in ("num_steps", "counted_steps", "replicas")}
        return {"state": self.state, "tuning": self.tuning(), **counters}

    def restore(self, stored: dict[str, Stored]) -> None:
        self.state = stored["state"]
        self.num_steps, self.counted_steps = stored["num_steps"], stored["counted_steps"]
        self.set_tuning(stored["tuning"])

    def advance(
        self, steps: int, thin: int = 1, omit: tuple[str, ...] = (), kept: bool = False
    ) -> Records:
        runner, shared = self.run.runner, self.shared
        self.state, records = runner.run(self.stepper, self.state, shared, steps, thin, omit, kept)
        self.num_steps += steps
        self.counted_steps += steps
        return records

    def counts(self, event: str) -> np.ndarray:
        """Each chain's sum of an event in `COUNTED`, since the last reset."""
        return self.state["counts"][:, self.COUNTED.index(event)]

    def total(self, event: str) -> float:
        return float(self.counts(event).sum())

    @property
    def num_transitions(self) -> int:
        """The transitions of all chains since the counts were last reset."""
        return self.counted_steps * self.num_chains

    def reset_counts(self) -> None:
        self.state["counts"], self.counted_steps = np.zeros_like(self.state["counts"]), 0

    def regroup(self, log_prob: np.ndarray) -> np.ndarray:
        """Replace chains stuck at a far lower density by copies of others. Returns which were kept.

        A mode that is lower by this gap has negligible mass, however wide it is.
        """
        level = log_prob[len(log_prob) // 2 :].mean(axis=0, dtype=np.float64)
        healthy = level >= level.max() - 25 - 2 * self.run.dim
        if healthy.any() and not healthy.all():
            source = np.arange(self.num_chains)
            source[~healthy] = self.run.rng.choice(source[healthy], np.sum(~healthy))
            for name in ("position", "log_prob", "gradient", "log_step"):
                if name in self.state:
                    self.state[name] = self.state[name][source]
        return healthy


def require_even_split(num_chains: int, replicas: int) -> None:
    if num_chains % replicas:
        raise ModelError(
            f"num_chains = {num_chains} cannot be split evenly over the strategy's {replicas} "
            f"replicas. Use a multiple of {replicas}."
        )


def default_num_chains(run: Run, wanted: int) -> int:
    """`wanted`, rounded up to suit the strategy. A resumed run keeps the number that it had."""
    if (positions := stored_positions(run)) is not None:
        return len(positions)
    return -(-wanted // run.num_parts) * run.num_parts


def stored_positions(run: Run) -> np.ndarray | None:
    """Where the chains of a resumed run had got to."""
    if run.resumed is None:
        return None
    for state in (run.resumed.latest_state, _stored_chains(run).get("state", {})):
        if "position" in state:
            return state["position"]
    return run.resumed.content.get("positions")


def _stored_chains(run: Run) -> dict[str, Stored]:
    return run.resumed.content.get("chains", {}) if run.resumed else {}
