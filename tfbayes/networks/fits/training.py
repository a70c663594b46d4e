"""Whether a network's weights are those that training on this likelihood would give."""

import math

import numpy as np
import tensorflow as tf

from tfbayes.annotations import Values
from tfbayes.data.rows.nests import (
    Batch,
    batch_of,
    censored_sides,
    joined,
    length,
    row_weights,
    take,
    unweighted,
)
from tfbayes.diagnostics.verdict import Doubt
from tfbayes.likelihoods.likelihood import observed_log_prob
from tfbayes.networks import auxiliary
from tfbayes.networks.heads import NOISE, Head
from tfbayes.networks.linearised.jacobian import Chunk
from tfbayes.networks.network import BayesianNetwork
from tfbayes.runtime.replicas import Replicas

_SHIFT_STEPS = 30
_JUDGED_ROWS = 4096
# Rows of many pixels or steps are judged by about so many outputs, in at least so many rows.
_JUDGED_OUTPUTS, _LEAST_JUDGED = 2**17, 32
# Shifting the logits must cut the squared error by this share of the variance, and by more than
# this many rows' worth, which chance does not. It must leave this share explained.
_LEAST_GAIN, _LEAST_ROWS_GAINED, _LEAST_EXPLAINED = 0.05, 10, 0.05
_NO_BETTER = "The network fits its training rows no better than a constant"


def estimate_auxiliaries(network: BayesianNetwork, values: Values) -> tuple[Values, Values]:
    """Given these weights, the modes and sds of the family's own parameters, unconstrained."""
    rows = network.unweighted_rows(_JUDGED_ROWS)
    outputs, names = network.all_outputs(values, rows["x"]), network.learned_auxiliaries
    total = row_weights(batch_of(network.data)).sum() * float(network.data.get("weight", 1))
    y, copies = np.asarray(network.head.observed(rows), float), total / length(rows)
    return auxiliary.estimate(network.head, names, outputs, y, network.constants, copies)


class Misfit:
    """How the outputs at the flat `values` fit about `num_rows` weighted rows, chunk by chunk.

    Attributes:
        count: The observed values of `y`, by weight.
        squares: Their squared errors, in units of any noise scale in `values`.
    """

    def __init__(self, network: BayesianNetwork, values: Values, num_rows: int) -> None:
        judged, width = _JUDGED_ROWS, network.head.width
        if width > network.head.shape[-1]:
            judged = min(max(_JUDGED_OUTPUTS // width, _LEAST_JUDGED), judged)
        self._network, self._every = network, math.ceil(num_rows / judged)
        self._own = network.auxiliaries(values)
        self.count = self.squares = self._log_likelihood = 0.0
        self._kept: list[Batch] = []

    def add(self, chunk: Chunk) -> None:
        network, head = self._network, self._network.head
        rows = take(chunk.rows | {"outputs": chunk.outputs.numpy()}, slice(chunk.size))
        weights, y = rows["row_weights"], rows["y"].reshape(chunk.size, -1)
        row_shape = network.row_shape

        def of_rows(outputs: tf.Tensor, rows: Batch, own: Values) -> tf.Tensor:
            distribution = head.distribution(outputs, own, row_shape)
            return observed_log_prob(distribution, rows, head.is_masked)

        program = network.cache.program(("misfit", row_shape, *sorted(rows)), of_rows, False)
        log_prob = program(chunk.outputs, chunk.rows, self._own).numpy()[: chunk.size]
        log_jacobians = head.on_log_scale * np.nansum(y, 1) * (censored_sides(rows) == 0)
        self._log_likelihood += weights @ (log_prob - log_jacobians)
        self.count += weights @ np.sum(~np.isnan(y), 1)
        if network.learns_noise:
            errors = (y - rows["outputs"]) / np.resize(self._own[NOISE], y.shape[1])
            self.squares += weights @ np.nansum(np.square(errors, dtype=float), 1)
        self._kept.append(joined([take(rows, slice(None, None, self._every))]))

    def pool(self, replicas: Replicas) -> None:
        """Add up the sums of all workers, and gather their kept rows."""
        own = [self.count, self.squares, self._log_likelihood], joined(self._kept)
        sums, self._kept = map(list, zip(*replicas.all_gather(lambda: own), strict=True))
        self.count, self.squares, self._log_likelihood = np.sum(sums, 0)

    def log_likelihood(self, noise_factor: float) -> float:
        change = 0.5 * self.squares * (1 - noise_factor**-2) - self.count * math.log(noise_factor)
        return self._log_likelihood + change

    def doubts(self) -> list[Doubt]:
        rows = joined(self._kept)
        rows = unweighted(rows | {"row_weights": rows["row_weights"] / rows["row_weights"].mean()})
        head, outputs = self._network.head, rows["outputs"]
        y = rows["soft_labels" if "soft_labels" in rows else "y"]
        explained = head.explained(outputs, y)
        if head.is_classifier:
            shifted = head.explained(_matching_shares(head, outputs, y), y)
            least_gain = max(_LEAST_GAIN, _LEAST_ROWS_GAINED / len(y))
            if shifted > max(_LEAST_EXPLAINED, explained + least_gain):
                start = "The network" if explained > 0 else f"{_NO_BETTER}, although it"
                sentence = (
                    f"{start} tells the classes apart, but its probabilities are far from their "
                    "shares in y, as after training with class_weight or on resampled rows. "
                    "Laplace's approximation keeps that bias. Train a few more epochs on these "
                    "rows without weights, or use sample or fit_vi."
                )
                return [Doubt("class_weights", sentence)]
        sentence = (
            f"{_NO_BETTER}, and Laplace's approximation stays at the given weights. Train it "
            f"first, on this x and {'log(y)' if head.on_log_scale else 'y'}, or use sample or "
            "fit_vi."
        )
        return [] if explained > 0 else [Doubt("untrained", sentence)]


def _matching_shares(head: Head, outputs: np.ndarray, y: np.ndarray) -> np.ndarray:
    """The logits, shifted until the mean probability of each class is its share in `y`."""
    logits = outputs.reshape(-1, *head.shape).astype(np.float64)
    targets = head.as_means(y).reshape(logits.shape)
    for _ in range(_SHIFT_STEPS):
        means = np.ma.masked_array(head.mean(logits).reshape(logits.shape), targets.mask)
        wanted, found = (np.clip(np.ma.filled(k.mean(0), 0), 1e-6, 1) for k in (targets, means))
        logits += np.log(wanted / found)
    return logits
