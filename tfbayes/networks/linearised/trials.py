"""Forecasts at the same rows under several fits, which share their Jacobians and the replicas."""

from collections.abc import Callable

import numpy as np

from tfbayes.annotations import Nest
from tfbayes.networks.linearised.forecast import LinearisedForecast, linearised_forecast
from tfbayes.networks.linearised.surrogate import Linearised
from tfbayes.networks.network import BayesianNetwork
from tfbayes.prediction.joined import JoinedForecast, shared_among
from tfbayes.runtime.replicas import Replicas


class Trials:
    """The fits are about the same weights. Every worker must make the same calls."""

    def __init__(self, network: BayesianNetwork, x: Nest, replicas: Replicas) -> None:
        self._network, self._x, self._replicas = network, x, replicas
        self._first: dict[bool, JoinedForecast] = {}

    def ask(
        self, fit: Linearised, question: Callable[[LinearisedForecast, slice], np.ndarray]
    ) -> np.ndarray:
        """`question` gets the forecast of some rows and their places, and answers for each row."""
        if (kind := bool(fit.shortcut)) not in self._first:
            self._first[kind] = shared_among(
                self._x, lambda x: linearised_forecast(self._network, fit, x), self._replicas
            )
        answers = self._first[kind].ask(lambda each, rows: question(each.under(fit), rows))
        return np.concatenate(answers)
