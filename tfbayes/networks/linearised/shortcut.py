"""Predicting without the Jacobians of a convolutional network's early layers.

Those take a whole backward pass for each output, and the dense layers' next to nothing. Both parts
of the variance grow with the same slopes, so one is often a steady multiple of the other.
"""

from dataclasses import replace

import numpy as np

from tfbayes.data.rows.nests import (
    some_rows,
)
from tfbayes.networks.linearised.jacobian import Linearisation
from tfbayes.networks.linearised.surrogate import Linearised
from tfbayes.networks.linearised.trials import Trials
from tfbayes.runtime.replicas import Replicas

_CHECKED_ROWS = 256
# The most by which the predictive sd of the outputs may typically be off, as a share of it.
_MAX_ERROR = 0.15


class Shortcut:
    """Measures that multiple on some training rows, for fits about the weights of `network`."""

    def __init__(self, linearisation: Linearisation, replicas: Replicas) -> None:
        network, layers = linearisation.network, list(linearisation.network.weights.layers.values())
        dense = {
            k
            for k, is_factored in zip(layers, linearisation.is_factored, strict=False)
            if is_factored
        }
        self._tensors = [at for at, layer in enumerate(layers) if layer in dense]
        self._trials = Trials(network, some_rows(network.data["x"], _CHECKED_ROWS), replicas)
        self.applies = (
            network.weights.is_expensive
            and network.weights.has_convolutions
            and network.head.width > 2
            and 0 < len(self._tensors) < len(layers)
        )

    def added_to(self, fit: Linearised) -> Linearised:
        """`fit` with the shortcut, if it holds on those rows."""
        if not self.applies:
            return fit
        fits = fit, replace(fit, shortcut={"tensors": self._tensors, "inflation": 1.0})
        whole, part = (
            self._trials.ask(each, lambda found, _: found.output_variances().sum(1))
            for each in fits
        )
        with np.errstate(all="ignore"):
            log_ratios = np.log(whole / part)
        error = float(log_ratios.std() / 2)
        if not error <= _MAX_ERROR:
            return fit
        inflation = float(np.exp(log_ratios.mean()))
        return replace(
            fit, shortcut={"tensors": self._tensors, "inflation": inflation, "error": error}
        )
