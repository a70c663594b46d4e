"""`JointPredictor`: predictions and pointwise likelihoods from a joint's draws."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
import tensorflow as tf
import tensorflow_probability as tfp

from tfbayes.annotations import Nest, Values
from tfbayes.data.frames import as_pandas
from tfbayes.data.rows.nests import Batch, joined, length, take
from tfbayes.data.rows.streams import is_dataset
from tfbayes.errors import ModelError
from tfbayes.models.joints import correlated, extension
from tfbayes.models.joints.correlated import Conditional, Correlated
from tfbayes.models.joints.extension import Extension
from tfbayes.models.joints.forecasts import CorrelatedForecast, Outcomes, in_chunks, require_finite
from tfbayes.models.joints.rowwise import Separate
from tfbayes.models.joints.structure import JointRows
from tfbayes.models.parameters.distributions import kind_of
from tfbayes.prediction.forecast import DrawsForecast, Forecast
from tfbayes.prediction.means import require_room
from tfbayes.prediction.predictor import Fitted, Predictor
from tfbayes.runtime.replicas import Replicas

tfd = tfp.distributions

# Each draw takes a walk of the whole joint, and perhaps a matrix's factor.
_USUAL_DRAWS = 4000


@dataclass(frozen=True, eq=False)
class JointPredictor(Predictor):
    """Its encoded rows are an `Extension`, or else places among the training rows."""

    model: JointRows
    has_seen_y: bool = field(default=True, kw_only=True)

    def before_data(self) -> "JointPredictor":
        return replace(self, has_seen_y=False)

    @property
    def has_pointwise(self) -> bool:
        return self.model.example is not None

    def read(self, x: Any) -> Extension:
        return self._extension(x, True)

    def predict(
        self, fitted: Fitted, x: Any, num_draws: int | None = None, replicas: Replicas | None = None
    ) -> Forecast:
        return self.forecast(fitted, self._extension(x, False), num_draws)

    def forecast(self, fitted: Fitted, inputs: Nest, num_draws: int | None = None) -> Forecast:
        return super().forecast(fitted, inputs, num_draws or _USUAL_DRAWS)

    def _extension(self, x: Any, is_compared: bool) -> Extension:
        model = self.model
        self._require_rows("predict", "For a tfp.sts model, use time_series and forecast.")
        if is_dataset(x):
            raise ModelError("A joint is built on all its rows at once. Pass arrays or a table.")
        if (x is None) != (model.form is None):
            raise ModelError(
                "x is None. Pass the rows to predict at."
                if x is None
                else "This joint has no x, so predict(None) gives its own rows. For other rows, "
                "describe it with joint_model(build, x, y)."
            )
        if x is None:
            return extension.at_training_rows(model, np.arange(model.count))
        return extension.at_rows(model, as_pandas(x), is_compared)

    def _require_rows(self, action: str, remedy: str) -> None:
        if not self.has_pointwise:
            name = self.model.observed
            raise ModelError(
                f"To {action}, the observed node must split into independent rows, or be a "
                f"multivariate normal or Student's t. '{name}' is a "
                f"{kind_of(self.model.probe[name].distribution)}. {remedy}"
            )

    def require_free_column(self, column: Any) -> None:
        extension.require_free_column(self.model, column)

    def example(self) -> tuple[pd.DataFrame, list[Any]]:
        if extension.is_ordered(self.model):
            raise ModelError(
                "This model's rows depend on their order, so no row has an effect by itself. Use "
                "contrast, or plot predict(x) for whole scenarios."
            )
        return super().example()

    def mixture(
        self, fitted: Fitted, draws: Values, weights: np.ndarray | None, inputs: Nest
    ) -> DrawsForecast:
        model = self.model
        if not isinstance(inputs, Extension):
            inputs = extension.at_training_rows(model, np.asarray(inputs))
        outcomes = Outcomes((len(inputs.places), *model.y.shape[1:]), model.targets, weights)
        if not self.has_pointwise:
            return self._replicated(draws, inputs, outcomes)
        draws, kept = self.continued(draws, inputs), self._kept[: None if self.has_seen_y else 0]
        seen = np.broadcast_to(
            model.y.numpy()[kept], (length(draws), len(kept), *outcomes.shape[1:])
        )
        return self._of_node(model.observed, draws, inputs, (kept, seen), inputs.places, outcomes)

    @property
    def _kept(self) -> np.ndarray:
        return np.arange(self.model.count) if self.model.kept is None else self.model.kept

    def continued(self, draws: Values, rows: Extension) -> Values:
        """The latent nodes' draws, with new entries drawn for those that have grown."""
        draws = {name: draws[name] for name in self.model.prior.latent}
        for stream, (name, count) in enumerate(rows.grown.items(), 1):
            total, *others = shape = rows.probe[name].value.shape
            outcomes, seen = Outcomes((total - count, *others), tf.constant), draws[name]
            # Nodes from this one on are not walked, or serve only to give it a shape.
            filled = draws | {name: np.zeros((len(seen), *shape), seen.dtype)}
            given, later = (np.arange(count), seen), np.arange(count, total)
            drawn = self._of_node(name, filled, rows, given, later, outcomes).replicates(stream)
            draws[name] = np.concatenate([seen, drawn.astype(seen.dtype)], 1)
        return draws

    def _of_node(
        self,
        name: str,
        draws: Values,
        rows: Extension,
        given: tuple[np.ndarray, np.ndarray],
        wanted: np.ndarray,
        outcomes: Outcomes,
    ) -> Any:
        """A node's forecast at the `wanted` places, `given` others and their values by draw."""
        model, count, (places, seen) = self.model, length(draws), given
        if isinstance(own := model.split(rows.probe, name), Correlated):

            def conditionals(
                chosen: np.ndarray, is_joint: bool
            ) -> Iterator[tuple[slice, Conditional]]:
                for span, blocks in self._blocks(
                    name, take(draws, chosen), rows, places, wanted, is_joint
                ):
                    yield span, correlated.conditioned(blocks, seen[chosen[span]])

            return CorrelatedForecast(conditionals, count, outcomes, own.is_process)
        assert isinstance(own, Separate)

        def arrays(values: Values) -> Values:
            found = model.split(rows.graph.at(values, name), name)
            assert isinstance(found, Separate)
            return found.arrays(wanted)

        if not (example := own.arrays(wanted)):
            return outcomes.mixture(own.picker(), {}, count)
        require_room(
            count, len(wanted), 2 * sum(k.numpy().nbytes for k in example.values()) // len(wanted)
        )
        found = joined(part for _, part in in_chunks(rows.cache, name, arrays, draws))
        return outcomes.mixture(own.picker(), require_finite(found, False), count)

    def _blocks(
        self,
        name: str,
        draws: Values,
        rows: Extension,
        given: np.ndarray,
        wanted: np.ndarray,
        is_joint: bool,
    ) -> Iterator[tuple[slice, Values]]:
        def blocks(values: Values) -> Values:
            own = self.model.split(rows.graph.at(values, name), name)
            assert isinstance(own, Correlated)
            return own.blocks(given, wanted, is_joint)

        key = name, given.tobytes(), wanted.tobytes(), is_joint
        for span, found in in_chunks(rows.cache, key, blocks, draws):
            yield span, require_finite({k: v.astype(np.float64) for k, v in found.items()})

    def _replicated(self, draws: Values, rows: Extension, outcomes: Outcomes) -> DrawsForecast:
        """A node that does not split can only be drawn whole, as it was before `y` was seen."""
        model, count = self.model, length(draws)

        def drawn(values: Values) -> Values:
            node = model.graph.at(values, model.observed)[model.observed]
            y = tf.reshape(node.distribution.sample(seed=values["(seed)"]), model.y.shape)
            return {"y": tf.gather(tf.cast(y, model.y.dtype), rows.places)}

        seeds = {
            "(seed)": np.random.default_rng(0).integers(2**31, size=(count, 2), dtype=np.int32)
        }
        found = joined(
            part for _, part in in_chunks(rows.cache, "drawn", drawn, draws | seeds, False)
        )
        return outcomes.mixture(
            lambda k, at: tfd.Deterministic(tf.gather(k["y"], at)), found, count
        )

    def replicates(self, fitted: Fitted, draws: Values, rows: Batch) -> np.ndarray:
        return self.mixture(fitted, draws, None, rows["x"]).replicates(0)

    def log_likelihoods(self, draws: Values) -> np.ndarray:
        """The whole log likelihood at each draw, as [draw, row], in shares for dependent rows."""
        model = self.model

        def terms(values: Values) -> Values:
            return {"y": model.log_likelihoods(model.graph.at(values, model.observed))}

        require_room(length(draws), model.count, 16)
        return joined(part for _, part in in_chunks(model.cache, "terms", terms, draws))["y"]

    def log_likelihood(self, fitted: Fitted, draws: Values) -> np.ndarray:
        return self.log_likelihoods(draws).sum(1, np.float64)

    def pointwise(self, fitted: Fitted, draws: Values, rows: Batch) -> Iterator[np.ndarray]:
        """Each row's log density given the parameters, and given the other rows that count."""
        self._require_rows("leave one row out", "Use cross_validate, with time= for a series.")
        model, places, kept = self.model, np.asarray(rows["x"]), self._kept
        if isinstance(model.example, Separate):
            yield self.log_likelihoods(draws)[:, places]
            return
        y, found = model.y.numpy().astype(np.float64), np.zeros((length(draws), model.count))
        # With no row held out, any one serves to give the blocks a shape.
        others = np.setdiff1d(places, kept) if len(kept) < model.count else kept[:1]
        own = extension.at_training_rows(model, others)
        for span, blocks in self._blocks(model.observed, draws, own, kept, others, False):
            found[span, others] = correlated.conditioned(blocks, y[kept]).log_prob(y[others])
            found[span, kept] = correlated.each_left_out(blocks, y[kept]).log_prob(y[kept])
        yield found[:, places]
