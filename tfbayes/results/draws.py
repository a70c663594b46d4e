"""`DrawSet`: named draws, perhaps weighted, and the statistics that are read off them."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from tfbayes.annotations import Nest, Values
from tfbayes.diagnostics import statistics
from tfbayes.models.parameters.schema import Schema

_PREDICTION_DRAWS = 20_000


@dataclass(frozen=True, eq=False)
class DrawSet:
    """Draws of the parameters. Every array has the leading axes [chain, draw].

    Attributes:
        values: Constrained values by name.
        stats: Statistics of each draw, under ArviZ's names.
        dependence: "markov" for chains, "particles" for correlated draws in no order, else
            "independent".
    """

    schema: Schema
    values: Values
    log_weights: np.ndarray | None = None
    stats: dict[str, np.ndarray] = field(default_factory=dict)
    dependence: str = "independent"

    @property
    def shape(self) -> tuple[int, ...]:
        return next(iter(self.values.values())).shape[:2]

    @property
    def columns(self) -> np.ndarray:
        return self.schema.to_columns(self.values)

    @property
    def unwrapped(self) -> np.ndarray:
        """The columns, with each angle within half a turn of its mean."""
        return self.schema.unwrapped(self.columns, self.weights)

    @cached_property
    def weights(self) -> np.ndarray | None:
        return None if self.log_weights is None else statistics.normalise(self.log_weights)

    @cached_property
    def moments(self) -> tuple[np.ndarray, np.ndarray]:
        mean, variance = statistics.moments(self.unwrapped, self.weights)
        return self.schema.wrapped(mean), variance

    def quantile(self, levels: Nest, chosen: slice | list[int] = slice(None)) -> np.ndarray:
        return statistics.quantile(self.unwrapped[..., chosen], self.weights, levels)

    def flat(self, indices: np.ndarray | None = None) -> Values:
        """The draws, or some of them, with one leading axis."""
        if indices is None:
            return {name: v.reshape(-1, *v.shape[2:]) for name, v in self.values.items()}
        places = np.unravel_index(indices, self.shape)
        return {name: value[places] for name, value in self.values.items()}

    def equally_weighted(self, count: int) -> Values:
        """At most `count` draws that count equally, spread evenly over the run."""
        is_whole = self.weights is None and count >= np.prod(self.shape)
        return self.flat(None if is_whole else self.evenly(count))

    def evenly(self, count: int) -> np.ndarray:
        """Flat indices of at most `count` equally weighted draws, spread evenly over the run."""
        weights = np.ones(self.shape) if self.weights is None else self.weights
        return statistics.resample(weights.ravel(), min(count, weights.size))

    def thinned(self) -> "DrawSet":
        """Every few draws of each chain, so as to leave about as many as predictions take."""
        step = np.prod(self.shape) // _PREDICTION_DRAWS
        if step < 2 or self.log_weights is not None:
            return self
        values, stats = ({k: v[:, ::step] for k, v in d.items()} for d in (self.values, self.stats))
        return replace(self, values=values, stats=stats)

    def for_prediction(self, most: int | None = None) -> tuple[Values, np.ndarray | None]:
        """Up to `most` draws to predict with, and their weights unless they were resampled."""
        most = most or _PREDICTION_DRAWS
        if self.weights is None or self.weights.size > most:
            return self.equally_weighted(most), None
        kept = np.flatnonzero(self.weights)
        return self.flat(kept), self.weights.ravel()[kept]
