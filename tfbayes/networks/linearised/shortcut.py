"""Predicting without the Jacobians of a convolutional network's early layers.

Early layers take a backward pass for each output, and dense layers almost nothing. The whole
predictive variance is often a steady multiple of the dense layers' part, so that part is scaled up.
"""

import itertools
from dataclasses import replace

import numpy as np

from tfbayes.data.rows.nests import some_rows
from tfbayes.networks.linearised.forecast import Trials
from tfbayes.networks.linearised.jacobian import Linearisation
from tfbayes.networks.linearised.surrogate import Linearised
from tfbayes.runtime.replicas import Replicas

_CHECKED_ROWS = 256
# The most by which the predictive sd of the outputs may typically be off, as a share of it.
_MAX_ERROR = 0.15


class Shortcut:
    """Measures the ratio of the whole variance to the dense layers' on some training rows."""

    def __init__(self, linearisation: Linearisation, replicas: Replicas) -> None:
        network = linearisation.network
        layers = list(network.weights.layers.values())
        dense = set(itertools.compress(layers, (k == 2 for k in linearisation.num_factors)))
        self._tensors = [at for at, layer in enumerate(layers) if layer in dense]
        self._trials = Trials(network, some_rows(network.data["x"], _CHECKED_ROWS), replicas)
        is_costly = network.weights.is_expensive and network.weights.has_convolutions
        self.applies = is_costly and network.head.width > 2 and 0 < len(self._tensors) < len(layers)

    def added_to(self, fit: Linearised) -> Linearised:
        """Add the shortcut to `fit`, if the ratio is steady enough over the rows."""
        if not self.applies:
            return fit
        shortcut = {"tensors": self._tensors, "inflation": 1.0}
        whole, part = (
            self._trials.ask(each, lambda forecast, _: forecast.outputs.variances().sum(1))
            for each in (fit, replace(fit, shortcut=shortcut))
        )
        with np.errstate(all="ignore"):
            log_ratios = np.log(whole / part)
        error = float(log_ratios.std() / 2)
        if not error <= _MAX_ERROR:
            return fit
        inflation = float(np.exp(log_ratios.mean()))
        return replace(fit, shortcut=shortcut | {"inflation": inflation, "error": error})
