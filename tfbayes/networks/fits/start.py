"""How VI and MCMC set out on a network: from trained weights.

An untrained network is trained first. Otherwise both methods explain all of `y` as noise, and
seldom recover: VI prunes the units, and a chain drifts to weights so large that they saturate.
"""

from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from tfbayes.inference.approximate.vi_step import vi_stepper
from tfbayes.inference.core.run import Run
from tfbayes.networks.network import BayesianNetwork
from tfbayes.ops.keras_backend import keras_for

BATCH_SIZE = 128
# The share of the variance of `y` that a trained network explains, at least.
TRAINED = 0.2
_STEPS_A_STAGE = 1000
_JUDGED_ROWS = 1000


def explained(network: BayesianNetwork, points: np.ndarray) -> float:
    """The share of the variance of `y` that the mean outputs of flat `points` explain."""
    rows = network.unweighted_rows(_JUDGED_ROWS)
    y = rows["soft_labels" if "soft_labels" in rows else "y"]
    values = map(network.layout.free.from_columns, points)
    outputs = np.mean([network.all_outputs(each, rows["x"]) for each in values], 0)
    return network.head.explained(outputs, y.numpy())


@dataclass(frozen=True)
class _Point:
    """A point-mass variational family, whose loss is minus the log density."""

    dim: int

    def initial(self, rng: np.random.Generator) -> np.ndarray:
        return np.zeros(self.dim)

    def draw(self, parameters: tf.Tensor, noise: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        return parameters[None], tf.ones(1, parameters.dtype)

    def log_prob(self, parameters: tf.Tensor, points: tf.Tensor) -> tf.Tensor:
        return tf.zeros(1, parameters.dtype)


def trained_start(run: Run[BayesianNetwork]) -> np.ndarray:
    """Start at the network's weights if they fit the data, or else train them with Adam."""
    network = run.problem.structure
    before = explained(network, run.start[None])
    if before > TRAINED or network.is_linear:
        return run.start
    point = trained(run)
    # With little signal, the prior pulls all weights to zero, where no gradient leads away.
    return point if explained(network, point[None]) > max(before, 0.01) else run.start


def trained(run: Run[BayesianNetwork]) -> np.ndarray:
    """The flat point that Adam reaches from the start, on the log posterior."""
    network = run.problem.structure
    optimizer = keras_for("Training").optimizers.Adam(0.05, 0.9, 0.99)
    batch = min(BATCH_SIZE, num_rows := run.data["y"].shape[0])
    stepper, pure = vi_stepper(run, _Point(run.dim), optimizer, run.dim, 1, batch, False)
    one = {f"slot{i:03d}": value for i, value in enumerate(pure.initial_state())}
    one["parameters"] = run.cast(np.zeros(run.dim))
    one |= {"total": np.zeros(run.dim), "cursor": np.zeros((), int)}
    state = {name: np.stack([value] * stepper.replicas) for name, value in one.items()}
    scale, order = run.cast(network.flat_scales()), run.rng.permutation(num_rows)
    shared = {"data": run.data, "order": order, "loc": run.start, "scale": scale}
    run.progress.begin("training", 3 * _STEPS_A_STAGE)
    for damping in (1.0, 0.3, 0.05):
        shared |= {"damping": run.cast(damping)}
        state, _ = run.runner.run(stepper, state, shared, _STEPS_A_STAGE, omit=("row",))
    run.num_gradients += 3 * _STEPS_A_STAGE
    return run.start + scale * state["parameters"][0]


def notes_on(temperature: float) -> tuple[str, ...]:
    """The verdict's note that a tempered result is not the posterior."""
    note = (
        f"At a temperature of {temperature:g} each row counts for {1 / temperature:g}, so this is "
        "not the posterior itself. Pass temperature=1 for that."
    )
    return () if temperature == 1 else (note,)
