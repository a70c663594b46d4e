"""`NetworkPredictor`: linearised after Laplace, calibrated by validation rows, and servable."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import tensorflow as tf

from tfbayes.annotations import Nest, Values
from tfbayes.data.rows.nests import Batch, censored_sides, length, take
from tfbayes.data.rows.streams import Stream, stream_of
from tfbayes.diagnostics import statistics
from tfbayes.errors import ModelError
from tfbayes.networks.linearised.forecast import linearised_forecast
from tfbayes.networks.linearised.outputs import GaussianOutputs
from tfbayes.networks.linearised.surrogate import Linearised
from tfbayes.networks.network import SPREAD, BayesianNetwork
from tfbayes.networks.reading.inputs import batch_rank
from tfbayes.networks.serving import predictive_model
from tfbayes.ops.keras_backend import keras_for
from tfbayes.prediction.adjusted import Conformal, Exponentiated
from tfbayes.prediction.forecast import DrawsForecast, Forecast
from tfbayes.prediction.means import Block
from tfbayes.prediction.predictor import Fitted, Predictor, Serving
from tfbayes.runtime import seeds


@dataclass(frozen=True, eq=False)
class NetworkPredictor(Predictor):
    network: BayesianNetwork

    @classmethod
    def of(cls, network: BayesianNetwork) -> Self:
        draws, width = network.affordable_draws, network.head.width
        return cls(network.observations, network, affordable_draws=draws, values_a_row=width)

    def stream(self, dataset: Any) -> Stream:
        count = len(tf.nest.flatten(self.network.encoder.x_reader.reader.spec))
        return stream_of(dataset, batch_rank(self.network.weights.network), None, count)

    def forecast(self, fitted: Fitted, inputs: Nest, num_draws: int | None = None) -> Forecast:
        head, found = self.network.head, self.on_own_scale(fitted, inputs, num_draws)
        if fitted.calibration and not head.is_classifier:
            found = Conformal(found, fitted.calibration)
        return Exponentiated(found) if head.on_log_scale else found

    def on_own_scale(self, fitted: Fitted, inputs: Nest, num_draws: int | None = None) -> Forecast:
        """The forecast of `y`, or of log y for a lognormal, without conformal intervals."""
        if isinstance(fit := fitted.surrogate, Linearised):
            outputs = GaussianOutputs(self.network, fit, inputs)
            return linearised_forecast(outputs, num_draws, _spread(fitted))
        return super().forecast(fitted, inputs, num_draws)

    def mixture(
        self, fitted: Fitted, draws: Values, weights: np.ndarray | None, inputs: Nest
    ) -> DrawsForecast:
        likelihood = self.observations.likelihood
        if isinstance(fit := fitted.surrogate, Linearised):
            outputs = GaussianOutputs(self.network, fit, inputs)
            return linearised_forecast(outputs, None, _spread(fitted)).at_draws(draws)
        if fitted.calibration:
            spread = {SPREAD: tf.constant(_spread(fitted), self.network.dtype)}
            likelihood = replace(likelihood, constants=likelihood.constants | spread)
        return DrawsForecast(likelihood, draws, weights, inputs)

    def observed(self, y: np.ndarray) -> np.ndarray:
        return np.exp(y) if self.network.head.on_log_scale else y

    def pointwise(self, fitted: Fitted, draws: Values, rows: Batch) -> Iterator[np.ndarray]:
        y, done = np.reshape(rows["y"], (len(rows["y"]), -1)), 0
        log_jacobians = (
            -np.nansum(y, 1) * self.network.head.on_log_scale * (censored_sides(rows) == 0)
        )
        for part in super().pointwise(fitted, draws, rows):
            yield part + log_jacobians[done : (done := done + part.shape[1])]

    def means(
        self, fitted: Fitted, draws: Values, inputs: Nest, with_variance: bool = False
    ) -> Iterator[Block]:
        # A linearised mixture holds the outputs of all its rows at all draws.
        is_held, rows = isinstance(fitted.surrogate, Linearised), {"x": inputs}
        for start, part in self.parts(draws, rows) if is_held else [(0, rows)]:
            mixture = self.mixture(fitted, draws, None, part["x"])
            for block in mixture.blocks(with_variance, self.network.head.on_log_scale):
                yield block._replace(rows=slice(start + block.rows.start, start + block.rows.stop))

    def serve(self, fitted: Fitted, request: Serving) -> Any:
        if request.sample is None:
            return predictive_model(self.network, fitted, request)
        served = predictive_model(
            self.network, _one_draw(self.network, fitted, request.sample), request
        )
        name = f"{self.network.weights.network.name}_drawn"
        return keras_for("to_keras").Model(served.input, served.outputs[0], name=name)


def _one_draw(network: BayesianNetwork, fitted: Fitted, seed: Any) -> Fitted:
    """The fit with all its mass at the draw that `mean_draws` takes for this seed."""
    try:
        rng = seeds.generator(seed)
    except ModelError:
        raise ModelError(f"sample must be a seed, such as 0, not {seed!r}.") from None
    if isinstance(fit := fitted.surrogate, Linearised):
        return fitted._replace(surrogate=fit.drawn(rng, bool(network.head.num_levels)))
    draws, weights = fitted.draws(None)
    weights = np.full(length(draws), 1 / length(draws)) if weights is None else weights
    draw = take(draws, statistics.resample(weights, 1, rng.random()))
    return fitted._replace(equal_draws=lambda _: draw, surrogate=None)


def _spread(fitted: Fitted) -> Nest:
    return fitted.calibration.spread if fitted.calibration else 1.0
