"""`RowProblem`: a problem made of a prior, and of a likelihood for each row of data."""

import math
from abc import abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any, Literal, NamedTuple, Self

import numpy as np
import pandas as pd
import tensorflow as tf

from tfbayes.data.alignment import check_rows, row_index
from tfbayes.data.reader import Reader, count_rows
from tfbayes.data.rows.annotations import read_censored, read_row_weights
from tfbayes.data.rows.given import GivenRows
from tfbayes.data.rows.source import (
    Resident,
    Rows,
    RowSource,
    Streamed,
    row_bytes,
    row_weights,
    rows_of,
)
from tfbayes.data.rows.streams import Stream, is_stream, length, take
from tfbayes.data.targets import TargetReader
from tfbayes.diagnostics import statistics
from tfbayes.errors import ModelError
from tfbayes.likelihoods.likelihood import Likelihood
from tfbayes.models.layout import Values
from tfbayes.models.problem import Problem
from tfbayes.prediction.adjusted import Calibration
from tfbayes.prediction.forecast import Forecast
from tfbayes.prediction.joined import over_replicas, over_stream, require_same_rows
from tfbayes.prediction.plots import NamesOfY
from tfbayes.runtime.memory import require_memory
from tfbayes.runtime.replicas import Replicas

MakeForecast = Callable[["RowProblem", Any], Forecast]
_MOST_COPIES, _EXAMPLE_ROWS = 2**14, 2000


class Serving(NamedTuple):
    """The options of `to_keras`, and the result's calibration."""

    num_draws: int
    interval: float | None
    entropy: bool
    calibration: Calibration | None


class RowProblem(Problem):
    """Its `data` hold rows and `constants`. Where the rows stand in for more, also their `weight`.

    Attributes:
        rows: All the rows.
        stream_fingerprint: None unless they came as a stream that was too large to hold.
        row_shape: The shape of one row of `y`.
        index: The labels of the rows in `data`.
    """

    rows: RowSource
    stream_fingerprint: tf.Tensor | None
    x_reader: Reader
    y_reader: TargetReader

    @abstractmethod
    def log_prior(self, values: Values, data: Any) -> tf.Tensor:
        """The prior's log density at one point."""

    @abstractmethod
    def sample_prior(self, count: int, seed: Any, data: Any) -> Values:
        """Constrained values, each with a leading axis of `count`."""

    @abstractmethod
    def distribution(self, values: Values, x: Any, constants: Any) -> Any:
        """The distribution of `y` at one point, before it is lined up with the rows."""

    def constants(self, x: Any, y: tf.Tensor) -> Any:
        """Tensors that the prior or the likelihood take from the data as a whole."""
        return ()

    def with_gaps(self, x: Any, y: tf.Tensor) -> tf.Tensor:
        """`y`, with NaN for any value that does not count."""
        return y

    def serve(self, request: Serving, draws: Values, sds: Values | None = None) -> Any:
        """A Keras model that predicts from equally weighted `draws`, or from means and `sds`."""
        raise ModelError("to_keras needs a model from neural_network. For others, use predict.")

    @property
    def likelihood(self) -> Likelihood:
        constants = self.data["constants"]
        return Likelihood(self.distribution, self.row_shape, constants, self.read_y, self.cache)

    @property
    def num_rows(self) -> int:
        return self.rows.num_rows

    @property
    def is_streamed(self) -> bool:
        return isinstance(self.rows, Streamed)

    @property
    def probe_data(self) -> Any:
        return self._sampled_data or self.data

    def fingerprinted(self, as_before: bool) -> Any:
        return self.data if self.stream_fingerprint is None else self.stream_fingerprint

    def standing_for_all(self, rows: Rows) -> dict[str, Any]:
        """Data in which a fair part of the rows is weighted to stand for all."""
        weight = tf.constant(self.num_rows / length(rows), self.dtype)
        return {**rows, "constants": self.data["constants"], "weight": weight}

    @property
    def cost(self) -> int:
        return self.density().cost * self.num_rows // length(rows_of(self.data))

    def with_all_rows(self) -> Self:
        if not self.is_streamed:
            return self
        if "all rows" not in self.found:
            require_memory(
                3.0 * row_bytes(rows_of(self.data)) * self.num_rows,
                "This method needs all rows at once, and holding the dataset",
                'Use fit_laplace, fit_vi with a batch_size, or sample with method="stochastic".',
            )
            rows = tf.nest.map_structure(lambda *parts: tf.concat(parts, 0), *self.rows.parts())
            other = self.found["all rows"] = self.copy_for_new_data()
            other.rows, other.index = Resident(rows), pd.RangeIndex(self.num_rows)
            other.data = {**rows, "constants": self.data["constants"]}
            other.layout, other.start, other.cache = self.layout, self.start, self.cache
        return self.found["all rows"]

    def log_prob(self, params: Any, data: Any) -> tf.Tensor:
        values = self.layout.schema.unpack(params)
        log_likelihood = tf.cast(tf.reduce_sum(self.likelihood.log_prob(values, data)), self.dtype)
        return self.log_prior(values, data) + data.get("weight", 1) * log_likelihood

    def read_x(self, x: Any) -> Any:
        return self.x_reader.read(x)

    def read_y(self, y: Any) -> tf.Tensor:
        return self.y_reader.read(y)

    def read_new_x(self, x: Any) -> Any:
        """Rows to predict at. For a model without predictors, None stands for its own rows."""
        if x is None:
            if any(part.shape.num_elements() for part in tf.nest.flatten(self.data["x"])):
                raise ModelError("x is None. Pass the rows to predict at.")
            return self.data["x"]
        inputs = self.read_x(x)
        count_rows(inputs, "x")
        return inputs

    def forecast_at(
        self,
        x: Any,
        make: MakeForecast,
        calibration: Calibration | None = None,
        replicas: Replicas | None = None,
    ) -> Forecast:
        """For the user's rows `x`. A large dataset is predicted a part at a time."""
        at, replicas = partial(self.forecast, make, calibration=calibration), replicas or Replicas()
        if is_stream(x):
            return over_stream(self.stream_of_x(x), lambda k: at(self.read_new_x(k)), replicas)
        inputs = self.read_new_x(x)
        if replicas.num_workers > 1:
            require_same_rows(tf.nest.map_structure(np.asarray, inputs), replicas)
        return over_replicas(inputs, at, replicas)

    def forecast(
        self, make: MakeForecast, inputs: Any, calibration: Calibration | None
    ) -> Forecast:
        """For rows that are already read."""
        return make(self, inputs)

    @property
    def affordable_draws(self) -> int | None:
        """How many draws to predict with, if each is so dear that the usual number is too many."""
        return None

    @property
    def classes(self) -> list[Any] | None:
        """The labels of the classes, if `y` came with some."""
        return next(iter(self.y_reader.levels.values()), None)

    @property
    def names_of_y(self) -> NamesOfY:
        return NamesOfY(self.response_name, self.classes)

    def with_groups(self, groups: Literal["seen", "new", "none"]) -> Self:
        """For predicting: with unseen groups drawn from the population, or with all at 0."""
        if groups == "new":
            raise ModelError(
                "new_groups needs to know the population of the groups, which only a model from "
                "regression does. For this one, declare the new level in a Categorical when "
                "fitting."
            )
        return self

    def draws_for(self, draws: Values, inputs: Any) -> Values:
        """`draws`, with any effects that only these rows need."""
        return draws

    def predictors_table(self) -> tuple[pd.DataFrame, list[Any]] | None:
        """Some rows of `x` as the user would pass them, and the columns whose effects to plot."""
        return None if self._example_x is None else (self._example_x, list(self._example_x.columns))

    def in_users_units(self, y: np.ndarray) -> np.ndarray:
        return y

    def log_jacobian(self) -> Any:
        """What each row's log likelihood lacks, if `y` is held on another scale than the user's."""
        return 0.0

    def stream_of_x(self, x: Any) -> Stream:
        return Stream(x, 2, num_inputs=len(tf.nest.flatten(self.data["x"])))

    def read_rows(self, given: GivenRows) -> Rows:
        """The user's values as checked tensors."""
        targets = self.read_targets(given.y)
        count = count_rows(targets, "y")
        inputs = self.read_x(or_no_columns(given.x, targets["y"]))
        if (x_rows := count_rows(inputs, "x")) != count:
            raise ModelError(
                f"x has {x_rows:,} rows and y has {count:,}. Their lengths must be equal."
            )
        named = dict(zip(("x", "y", "row_weights", "censored"), given, strict=False))
        check_rows(named, count)
        self.row_shape = tuple(targets["y"].shape[1:])
        return {
            "x": inputs,
            **targets,
            "y": self.with_gaps(inputs, targets["y"]),
            **read_row_weights(given.row_weights, count, self.dtype),
            **read_censored(given.censored, count),
        }

    def read_targets(self, y: Any) -> Rows:
        return {"y": self.read_y(y)}

    def read_more_rows(self, given: GivenRows) -> Rows:
        """As `read_rows`, with any check that needs the problem to be bound."""
        return self.read_rows(given)

    def bind(self, given: GivenRows) -> None:
        """Read and check the data, and make them this problem's."""
        rows, weight = self.read_rows(given), {}
        self.index = row_index({"y": given.y, "x": given.x}, length(rows))
        self.index = self.index if given.order is None else pd.Index(given.order)
        self.response_name, self._example_x = _name_of(given.y), _as_table(given.x)
        self.rows, self.stream_fingerprint = Resident(rows), None
        if given.stream:
            self.rows = streamed = Streamed(given.stream, self.read_more_rows, rows)
            self.stream_fingerprint, counts = streamed.fingerprint, given.stream.found.counts
            assert counts is not None
            rows |= {"row_weights": tf.constant(row_weights(rows) * counts, self.dtype)}
            weight = {"weight": tf.constant(self.num_rows / counts.sum(), self.dtype)}
        if not row_weights(rows).any():
            raise ModelError("Every row has a weight of 0. Give some rows a positive one.")
        typical = unweighted(rows)
        self.data = {**rows, **weight, "constants": self.constants(typical["x"], typical["y"])}
        self._sampled_data = self.data if given.stream else None

    def with_data(self, *data: Any) -> Self:
        other = self.copy_for_new_data()
        other.bind(*data)
        other.follow_with(*data)
        return other


def _name_of(y: Any) -> str:
    names = list(y.columns) if isinstance(y, pd.DataFrame) else [getattr(y, "name", None)]
    return names[0] if len(names) == 1 and isinstance(names[0], str) else "y"


def _as_table(x: Any) -> pd.DataFrame | None:
    is_plain = isinstance(x, np.ndarray) and x.ndim in (1, 2) and x.size
    if not (is_plain or isinstance(x, pd.DataFrame | pd.Series)):
        return None
    return pd.DataFrame(x).iloc[:: math.ceil(len(x) / _EXAMPLE_ROWS)].copy()


def unweighted(rows: Rows) -> Rows:
    """Rows of equal weight that are distributed as these are: with whole weights, their copies."""
    if "row_weights" not in rows:
        return rows
    weights = row_weights(rows)
    count = int(np.clip(round(weights.sum()), len(weights), max(len(weights), _MOST_COPIES)))
    rest = {key: value for key, value in rows.items() if key != "row_weights"}
    return take(rest, statistics.resample(weights, count))


def or_no_columns(x: Any, y: tf.Tensor) -> Any:
    return np.zeros((count_rows(y, "y"), 0)) if x is None else x


def some_rows(x: Any, count: int) -> Any:
    """Up to `count` rows, spread evenly."""
    total = tf.nest.flatten(x)[0].shape[0]
    return tf.nest.map_structure(lambda part: part[:: math.ceil(total / count)], x)
