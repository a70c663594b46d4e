"""Forecasts at the same rows under several fits, which share their Jacobians and the replicas."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tfbayes.networks.linearised.forecast import LinearisedForecast
from tfbayes.networks.linearised.surrogate import Linearised
from tfbayes.networks.problem import NetworkProblem
from tfbayes.prediction.joined import JoinedForecast, shared_among
from tfbayes.runtime.replicas import Replicas


class Trials:
    """The fits are about the same weights. Every worker must make the same calls."""

    def __init__(self, problem: NetworkProblem, x: Any, replicas: Replicas) -> None:
        self._problem, self._x, self._replicas = problem, x, replicas
        self._first: dict[bool, JoinedForecast] = {}

    def ask(
        self, fit: Linearised, question: Callable[[LinearisedForecast, slice], np.ndarray]
    ) -> np.ndarray:
        """`question` gets the forecast of some rows and their places, and answers for each row."""
        if (kind := bool(fit.shortcut)) not in self._first:
            self._first[kind] = shared_among(
                self._x, lambda x: LinearisedForecast(self._problem, fit, x), self._replicas
            )
        answers = self._first[kind].ask(lambda each, rows: question(each.under(fit), rows))
        return np.concatenate(answers)
