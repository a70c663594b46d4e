"""A time series' predictions: joint draws of its paths, and exact densities for each step."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import scipy.stats
import tensorflow as tf
import tensorflow_probability as tfp

from tfbayes.annotations import Distribution, Nest, Values
from tfbayes.data.rows.nests import Batch, length
from tfbayes.errors import ModelError
from tfbayes.prediction.forecast import DrawsForecast, IntegratedForecast
from tfbayes.prediction.predictor import Fitted, Predictor
from tfbayes.series.reading import labels_of
from tfbayes.series.series import STEP, Series

tfd = tfp.distributions

# Each draw takes a pass of the smoother.
_USUAL_DRAWS = 4000
# Beside y's own size: the least sd, since a component by itself has no noise.
_LEAST_SD = 1e-9


def distribution(values: Values, x: tf.Tensor, constants: Nest) -> Distribution:
    """A normal for each place `x` in a draw's "mean" and "sd". Without those, it shows the kind."""
    if "mean" not in values:
        return tfd.Normal(tf.zeros(x.shape, tf.float64), 1)
    return tfd.Normal(tf.gather(values["mean"], x), tf.gather(values["sd"], x))


@dataclass(frozen=True, eq=False)
class SeriesPredictor(Predictor):
    series: Series

    def times(self) -> pd.Series:
        rows = self.shown_rows()
        return rows.index.to_series(name=rows.index.name or "time")

    def before_data(self) -> "SeriesPredictor":
        return replace(self, series=replace(self.series, held_out=np.arange(len(self.series.y))))

    def for_population(self) -> "SeriesPredictor":
        return self

    def rows_at(self, steps: np.ndarray) -> pd.DataFrame:
        return pd.DataFrame({STEP: steps}, labels_of(self.series.y.index, steps))

    def later_rows(self, count: int) -> pd.DataFrame:
        return self.rows_at(len(self.series.y) + np.arange(count))

    def shown_rows(self) -> pd.DataFrame:
        return self.rows_at(np.arange(len(self.series.y)))

    def read(self, x: Any) -> Nest:
        return self.series.inputs(self.shown_rows() if x is None else x)

    def stream(self, dataset: Any) -> Any:
        raise ModelError("A time series is predicted all at once. Pass its steps, or use forecast.")

    def forecast(self, fitted: Fitted, inputs: Nest, num_draws: int | None = None) -> DrawsForecast:
        return self.mixture(fitted, *fitted.draws(num_draws or _USUAL_DRAWS), inputs)

    def _normals(self, mean: Nest, variance: Nest, draws: Values) -> Values:
        noise = np.asarray(self.series.space.noise(draws, length(draws)), float)[:, None]
        least = _LEAST_SD * self.series.y.abs().max() or _LEAST_SD
        sd = np.sqrt(np.maximum(variance, 0) + noise**2 + least**2)
        return {"mean": mean, "sd": np.broadcast_to(sd, mean.shape)}

    def mixture(
        self, fitted: Fitted, draws: Values, weights: np.ndarray | None, inputs: Nest
    ) -> DrawsForecast:
        steps = np.asarray(inputs)
        normals = self._normals(
            self.series.paths(draws, steps.max() + 1)[:, steps].sum(2), 0, draws
        )
        arguments = self.observations.likelihood, normals, weights, tf.range(len(steps))
        return IntegratedForecast(
            lambda y: self.pointwise(fitted, draws, {"x": steps, "y": y}), *arguments
        )

    def parts(self, draws: Values, rows: Batch) -> Iterator[tuple[int, Batch]]:
        yield 0, rows  # Any part takes a whole pass.

    def pointwise(self, fitted: Fitted, draws: Values, rows: Batch) -> Iterator[np.ndarray]:
        found = self.series.moments(draws, (steps := np.asarray(rows["x"])).max() + 1)
        own = self._normals(found["mean"][:, steps], found["variance"][:, steps], draws)
        yield scipy.stats.norm.logpdf(rows["y"], own["mean"], own["sd"])

    def left_out(self, fitted: Fitted, draws: Values, rows: Batch) -> Iterator[np.ndarray]:
        yield self.series.moments(draws)["left out"][:, np.asarray(rows["x"])]

    def log_likelihood(self, fitted: Fitted, draws: Values) -> np.ndarray:
        return self.series.total(draws)

    def components(self, fitted: Fitted, draws: Values, inputs: Nest) -> Values:
        paths = self.series.paths(draws, np.max(inputs) + 1)[:, np.asarray(inputs)]
        return dict(zip(self.series.space.names, np.moveaxis(paths, 2, 0), strict=True))
