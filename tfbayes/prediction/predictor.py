"""`Predictor`: the one way from a result to predictions, pointwise likelihoods and replicates."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, NamedTuple, Self

import numpy as np
import pandas as pd
import tensorflow as tf

from tfbayes.annotations import Nest, Values
from tfbayes.data import picking
from tfbayes.data.frames import as_pandas
from tfbayes.data.reader import count_rows, named_frame
from tfbayes.data.rows.nests import Batch, as_arrays, censored_sides, length, row_weights, take
from tfbayes.data.rows.rows import Given
from tfbayes.data.rows.streams import Stream, is_dataset, stream_of
from tfbayes.errors import ModelError
from tfbayes.likelihoods.observations import Observations
from tfbayes.prediction.adjusted import Calibration
from tfbayes.prediction.forecast import DrawsForecast, Forecast
from tfbayes.prediction.joined import over_replicas, over_stream
from tfbayes.prediction.means import Block
from tfbayes.runtime.replicas import Replicas

# Which groups rows may have: only those of the training data, new ones too, or no group effects.
Groups = Literal["seen", "new", "none"]

_HELD_NUMBERS, _EXAMPLE_ROWS = 2**23, 2000


class Fitted(NamedTuple):
    """What a result knows of the parameters.

    Attributes:
        draws: Maps a limit, or None for the default, to draws and any weights.
        equal_draws: Maps a limit to draws of equal weight.
        surrogate: The fitted distribution behind the draws, which a predictor may use directly.
        calibration: What was tuned on a network's validation rows.
    """

    draws: Callable[[int | None], tuple[Values, np.ndarray | None]]
    equal_draws: Callable[[int], Values]
    surrogate: object = None
    calibration: Calibration | None = None


class Serving(NamedTuple):
    """The options of `to_keras`."""

    num_draws: int
    interval: float | None
    entropy: bool
    sample: Any = None


@dataclass(frozen=True, eq=False)
class Predictor:
    """Averages the likelihood over draws. Each kind of model overrides what it does differently."""

    observations: Observations
    # How many draws to predict with, if each is too expensive for the usual number.
    affordable_draws: int | None = field(default=None, kw_only=True)
    # How many numbers `mixture` holds for one row under one draw.
    values_a_row: int = field(default=1, kw_only=True)

    def for_groups(self, groups: Groups) -> Self:
        if groups == "new":
            raise ModelError(
                "new_groups needs to know the population of the groups, which only a model from "
                "regression does. For this one, declare the new level in a Categorical when "
                "fitting."
            )
        return self

    def for_population(self) -> Self:
        """The predictor with every group's effects at 0, if it can tell which those are."""
        if any(part.dtype.is_integer for part in tf.nest.flatten(self.observations.data["x"])):
            raise ModelError(
                "groups=False needs to know which parameters are the effects of groups, which only "
                "a model from regression does. This one looks values up by a column, so average "
                "over that column's values instead."
            )
        return self

    def before_data(self) -> Self:
        """The predictor for draws of the prior. It must not condition on the training rows' `y`."""
        return self

    def own_rows(self) -> Any:
        """The training `x` as the user gave it, or the sample of it if it is streamed."""
        return self.observations.given.sample.x

    @property
    def columns(self) -> list[Any]:
        """The names of the columns that predictions may depend on."""
        return picking.column_names(self.own_rows())

    @property
    def outputs(self) -> list[Any]:
        """The names of the values in a row of `y`, if they came with some."""
        y = self.observations.given.sample.y
        return list(y.columns) if isinstance(y, pd.DataFrame) else []

    def as_given(self, x: Any) -> Any:
        """`x` as a table, if the training rows were one."""
        x, own = as_pandas(x), self.observations.given.sample.x
        return named_frame(x, self.columns, "x") if isinstance(own, pd.DataFrame) else x

    def training_parts(self) -> Iterator[tuple[Any, Batch]]:
        """One pass over the training rows: `x` as the user gave it, and the encoded rows."""
        rows = self.observations.rows
        if rows.source is None:
            yield self.own_rows(), rows.sample
            return
        for chunk in rows.source.stream.chunks():
            yield self.as_given(chunk[0]), rows.encode(Given(*chunk))

    def censoring(self, x: Any, y: np.ndarray) -> np.ndarray | None:
        """The side on which each row is censored, or None if the rows do not tell."""
        rows = self.observations.rows.sample
        if not (sides := censored_sides(rows)).any():
            return np.zeros(len(y), int)
        is_own = len(y) == len(sides) and np.allclose(
            y, self.observed(np.asarray(rows["y"])), 1e-6, 0
        )
        return sides if is_own else None

    @property
    def has_pointwise(self) -> bool:
        """Whether each row has a likelihood of its own, given the others."""
        return True

    def require_free_column(self, column: Any) -> None:
        """Refuse a column if the means at two of its values cannot be compared draw by draw."""

    def to_change(self, x: Any, column: Any, is_shift: bool) -> Any:
        """The rows, ready for one column to be set to other values, or shifted by some."""
        return x

    def require_known(self, x: Any, column: Any) -> None:
        """Refuse a column whose values at these rows only stand in for missing ones."""

    def imputed(self, draws: Values, column: Any, levels: np.ndarray) -> pd.DataFrame:
        """What the draws say of a column's missing values, with quantiles at these levels."""
        raise ModelError(
            'Nothing was imputed. That needs a regression with missing="impute", and a predictor '
            "that has gaps."
        )

    def log_prior_of_effects(self, values: Values) -> tf.Tensor | None:
        """The part of the log prior that is of random effects given their scales, if known."""
        return None

    def read(self, x: Any) -> Nest:
        """Encode rows to predict at. For a model without predictors, None stands for its own."""
        if x is not None:
            count_rows(inputs := self.observations.encoder.inputs(as_pandas(x)), "x")
            return inputs
        own = self.observations.data["x"]
        if any(part.shape.num_elements() for part in tf.nest.flatten(own)):
            raise ModelError("x is None. Pass the rows to predict at.")
        return own

    def stream(self, dataset: Any) -> Stream:
        """Open a dataset to predict at, dropping any `y` that it has."""
        return stream_of(dataset, 2, None, len(tf.nest.flatten(self.observations.data["x"])))

    def predict(
        self, fitted: Fitted, x: Any, num_draws: int | None = None, replicas: Replicas | None = None
    ) -> Forecast:
        """The forecast at the user's `x`. A large dataset is predicted a part at a time."""
        at, replicas = partial(self.forecast, fitted, num_draws=num_draws), replicas or Replicas()
        if is_dataset(x):
            return over_stream(self.stream(x), lambda part: at(self.read(part)), replicas)
        return over_replicas(self.read(x), at, replicas)

    def forecast(self, fitted: Fitted, inputs: Nest, num_draws: int | None = None) -> Forecast:
        """The forecast at rows that are already encoded."""
        return self.mixture(fitted, *fitted.draws(num_draws), inputs)

    def mixture(
        self, fitted: Fitted, draws: Values, weights: np.ndarray | None, inputs: Nest
    ) -> DrawsForecast:
        """The likelihood at each of some draws of the result."""
        return DrawsForecast(self.observations.likelihood, draws, weights, inputs)

    def observed(self, y: np.ndarray) -> np.ndarray:
        """Convert encoded values of `y` to the user's units."""
        return y

    def pointwise(self, fitted: Fitted, draws: Values, rows: Batch) -> Iterator[np.ndarray]:
        """The log likelihood of one copy of each row, as [draw, row], some rows at a time."""
        for _, part in self.parts(draws, rows):
            observed = {k: value for k, value in part.items() if k not in ("x", "row_weights")}
            mixture = self.mixture(fitted, draws, None, part["x"])
            yield mixture.pointwise_log_likelihood(as_arrays(observed))

    def left_out(self, fitted: Fitted, draws: Values, rows: Batch) -> Iterator[np.ndarray]:
        """`pointwise` at the training rows, in the form that leave-one-out reweights best."""
        return self.pointwise(fitted, draws, rows)

    def components(self, fitted: Fitted, draws: Values, inputs: Nest) -> Values:
        """What each term adds to the linear predictor, by name, as [draw, row]."""
        raise ModelError(
            "components needs a sum of terms, from regression or time_series. For other models, "
            "work the parts out with derive."
        )

    def shown_rows(self) -> Any:
        """The rows whose components are shown by default."""
        return self.own_rows()

    def times(self) -> pd.Series | None:
        """Those of the `shown_rows`, if the model knows them."""
        return None

    def later_rows(self, count: int) -> Any:
        """The `x` of the next steps of a series."""
        raise ModelError(
            "forecast needs a model from time_series. For any other, predict at rows that have the "
            "later times."
        )

    def log_likelihood(self, fitted: Fitted, draws: Values) -> np.ndarray:
        """The log likelihood of all the training rows, at each draw."""
        total = np.zeros(length(draws))
        for rows in self.observations.rows.parts():
            weights = row_weights(rows)
            for part in self.pointwise(fitted, draws, rows):
                own, weights = np.split(weights, [part.shape[1]])
                total += part @ own if own.all() else part[:, own > 0] @ own[own > 0]
        return total

    def means(
        self, fitted: Fitted, draws: Values, inputs: Nest, with_variance: bool = False
    ) -> Iterator[Block]:
        """The mean of `y` at every draw and row, in the user's units, a block at a time."""
        mixture = self.mixture(fitted, draws, None, inputs)
        if mixture.is_circular:
            raise ModelError(
                "y is an angle, which has no plain average. Take the sines and cosines of "
                "predict(x).mean_draws() instead."
            )
        return mixture.blocks(with_variance)

    def replicates(self, fitted: Fitted, draws: Values, rows: Batch) -> np.ndarray:
        """One draw of `y` at the rows for each of the `draws`, in the user's units."""
        parts = [
            self.mixture(fitted, draws, None, part["x"]).replicates(start)
            for start, part in self.parts(draws, rows)
        ]
        return self.observed(np.concatenate(parts, 1))

    def serve(self, fitted: Fitted, request: Serving) -> Any:
        """A Keras model that predicts as `forecast` does."""
        raise ModelError("to_keras needs a model from neural_network. For others, use predict.")

    def example(self) -> tuple[pd.DataFrame, list[Any]]:
        """Some rows of `x` as the user would pass them, and the columns whose effects to plot."""
        x = self.observations.given.sample.x
        if isinstance(x, dict) and all(np.shape(part)[1:] in ((), (1,)) for part in x.values()):
            x = pd.DataFrame({name: picking.column(x, name).array for name in self.columns})
        is_plain = isinstance(x, np.ndarray) and x.ndim in (1, 2) and x.size
        if not (is_plain or isinstance(x, pd.DataFrame | pd.Series)):
            return pd.DataFrame(), []
        table = pd.DataFrame(x).iloc[:: math.ceil(len(x) / _EXAMPLE_ROWS)]
        return table, list(table.columns)

    @property
    def factors(self) -> list[Any]:
        """The columns that are known to name groups."""
        return []

    def population_levels(self) -> dict[str, list[str | None]]:
        """By the name of a group's effects, the label of the coefficient that each term adds to."""
        return {}

    def interactions(self) -> list[tuple[Any, ...]]:
        """The sets of columns that the model is known to multiply."""
        return []

    def parts(self, draws: Values, rows: Batch) -> Iterator[tuple[int, Batch]]:
        """Few enough rows at a time to hold at all `draws`, with the place of the first."""
        # A power of two, as a sweep's chunks are, so that none is mostly padding.
        size = 1 << max(_HELD_NUMBERS // (length(draws) * self.values_a_row), 1).bit_length() - 1

        for start in range(0, length(rows), size):
            yield start, take(rows, slice(start, start + size))
