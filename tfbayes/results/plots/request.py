"""`Request`: the options that every plot of a result takes."""

from typing import Any, NamedTuple

import numpy as np

from tfbayes.prediction.plots import figures


class Request(NamedTuple):
    names: Any
    prob: float
    ax: Any
    is_trusted: bool

    @property
    def levels(self) -> np.ndarray:
        return np.array([1 - self.prob, 1 + self.prob]) / 2

    @property
    def percent(self) -> str:
        return figures.percent(self.prob)

    def finish(self, axes: list[Any], title: str, note: str = "") -> Any:
        title += "" if self.is_trusted else " (failed verdict)"
        return figures.finish(axes, self.ax is None, title, note)
