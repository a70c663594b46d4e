"""Judging chains over a network's weights by their predictions."""

import numpy as np
import tensorflow as tf

from tfbayes.annotations import Nest
from tfbayes.data.rows.nests import some_rows
from tfbayes.diagnostics import checks, convergence
from tfbayes.diagnostics.verdict import Doubt
from tfbayes.inference.mcmc.policy import Findings
from tfbayes.networks.network import BayesianNetwork
from tfbayes.runtime.compiled.batching import MappedFunction
from tfbayes.runtime.compiled.program import map_rows

LEAST_DRAWS = 50
_MONITORED = 128
# An ESS of 40 leaves an error in a predictive mean of a sixth of its epistemic sd.
MAX_R_HAT, MIN_ESS = 1.1, 40


class PredictionMonitor:
    """Tracks the outputs at some training rows, on which chains can agree though weights differ."""

    def __init__(self, network: BayesianNetwork) -> None:
        def outputs(values: Nest, x: Nest, constants: Nest) -> tf.Tensor:
            found = network.outputs(values, x, constants)
            found = tf.nn.log_softmax(found) if network.head.num_classes else found
            return some_rows(tf.reshape(found, [-1]), 2 * _MONITORED)

        x = some_rows(network.data["x"], max(_MONITORED // network.head.width, 16))
        self._shared = x, network.constants
        self._program = network.cache.program("monitor", MappedFunction(outputs), False)
        self._size = int(np.clip(2**18 // network.weights.row_cost, 1, 64))

    def __call__(self, values: dict[str, np.ndarray]) -> tuple[np.ndarray, checks.Label]:
        shape = next(iter(values.values())).shape[:2]
        flat = {name: value.reshape(-1, *value.shape[2:]) for name, value in values.items()}
        columns = map_rows(self._program, flat, self._size, *self._shared).reshape(*shape, -1)
        # A row of zeros can give the same output under all weights.
        moving = np.ptp(columns, axis=(0, 1)) > 0
        return columns[..., moving] if moving.any() else columns, "prediction {}".format


def median_convergence(
    found: convergence.Convergence | None, remedy: str = "Raise num_draws and num_warmup"
) -> Findings:
    """Judge convergence by the median prediction, since the worst would take hours."""
    if found is None:
        sentence = f"Under {LEAST_DRAWS} draws a chain are too few to judge. {remedy}."
        return [Doubt("too_few_draws", sentence)], {}
    r_hat, ess = float(np.median(found.r_hat)), float(np.median(found.ess_bulk))
    worst = {"worst_r_hat": found.r_hat.max(), "worst_ess": found.ess_bulk.min()}
    info = {"r_hat": r_hat, "ess": ess, **worst}
    if r_hat <= MAX_R_HAT and ess >= MIN_ESS:
        return [], info
    sentence = (
        f"The chains have not converged: the median prediction has R-hat {r_hat:.3f} (at most "
        f"{MAX_R_HAT} is wanted) and an effective sample size (ESS) of {ess:.0f} (at least "
        f'{MIN_ESS}). {remedy}, or use weights="last_layer" or fit_laplace.'
    )
    return [Doubt("r_hat", sentence)], info
