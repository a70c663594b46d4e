"""The problem behind a `Model`: the user's prior and likelihood, tried out on the CPU."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from tfbayes.annotations import Distribution, Nest, Values
from tfbayes.data.encoder import Encoder, TargetReader, require_rows_stand_alone
from tfbayes.data.reader import Reader, count_rows, first_that_runs, readers
from tfbayes.data.rows.nests import Batch, length, some_rows, take
from tfbayes.data.rows.rows import Given, Rows
from tfbayes.diagnostics import remedies
from tfbayes.errors import FunctionError, ModelError, PrivateAPIError
from tfbayes.likelihoods.likelihood import Likelihood, by_row, observed_log_prob, row_log_prob
from tfbayes.likelihoods.observations import Observations
from tfbayes.likelihoods.support import check_classes, check_support, has_point_mass, unwrapped
from tfbayes.models.angles import with_centred_angles
from tfbayes.models.axis_labels import find_labels, try_trace
from tfbayes.models.parameters.distributions import as_named
from tfbayes.models.parameters.start import start_with, typical_start
from tfbayes.models.problem import Parameters, Problem, describe, model_problem
from tfbayes.prediction.predictor import Predictor
from tfbayes.runtime.compiled import randomness, rehearsal
from tfbayes.runtime.compiled.program import ProgramCache
from tfbayes.runtime.memory import is_out_of_memory, out_of_memory

# Enough rows to show that they depend on one another, and few enough to cost nothing.
_FEW_ROWS = 256
_ROWS_A_PASS = 2**16


@dataclass(frozen=True, eq=False)
class WrittenModel(Encoder):
    """The user's likelihood function, with the readers of its `x` and `y`."""

    name: str
    function: Callable[[Any, Any], Any]
    parameters: Parameters
    example: Rows  # The rows that the readers were learned from.
    x_reader: Reader
    y_reader: TargetReader
    cache: ProgramCache = field(default_factory=ProgramCache)

    @property
    def classes(self) -> list[Any] | None:
        return self.y_reader.classes

    def inputs(self, x: Any) -> Nest:
        return self.x_reader.read(x)

    def targets(self, y: Any) -> tf.Tensor:
        return self.y_reader.read(y)

    def encode(self, given: Given) -> Batch:
        rows = super().encode(given)
        distribution, _ = self.try_out(self.parameters.near_start(), rows["x"], rows["y"])
        for name in self.y_reader.levels:
            check_classes(distribution, name, self.y_reader.is_ordered)
        self.check_one_hot(rows["x"])
        if {"above", "below"} & set(rows):
            observed_log_prob(distribution, rows, False)  # Refuses a likelihood with no CDF.
        return rows

    def on(self, given: Rows, rows: Rows | None = None) -> Problem["WrittenModel"]:
        """This model's problem on `given`. Pass `rows` too if they are already encoded."""
        rows = rows or given.encoded(self.encode)
        row_shape = tuple(rows.sample["y"].shape[1:])
        likelihood = Likelihood(
            self.distribution, row_shape, (), self.targets, self.cache, own_rows=rows.count
        )
        observations = Observations(self, given, rows, likelihood)
        problem: Problem = model_problem(
            replace(self.parameters, explain_start=partial(self._explain_start, observations)),
            _WrittenPredictor(observations, self),
            kind="model",
            structure=self,
            description=describe(self.name, self.parameters.layout),
            remedies=remedies.MODEL,
        )
        return with_centred_angles(problem)

    def distribution(self, values: Values, x: Nest, constants: Nest = ()) -> Distribution:
        layout = self.parameters.layout
        return self.function(layout.schema.pack(values), self.x_reader.present(x, layout.dtype))

    def try_out(
        self, values: Values, x: Nest, y: tf.Tensor | None, row_shape: tuple[int, ...] = ()
    ) -> tuple[Distribution, np.ndarray]:
        """Evaluate the distribution and any log likelihoods on the CPU, which checks indices."""
        try:
            with rehearsal.on_cpu():
                shape = row_shape if y is None else tuple(y.shape[1:])
                distribution = by_row(self.distribution(values, x), length(x), shape)
                if y is None:
                    return distribution, np.zeros(0)
                check_support(distribution, y.numpy())
                return distribution, row_log_prob(distribution, y).numpy()
        except (ModelError, PrivateAPIError):
            raise
        except Exception as error:
            rehearsal.refuse_bad_index(error, "likelihood")
            if is_out_of_memory(error):
                raise ModelError(out_of_memory("likelihood", error)) from error
            raise FunctionError(self._explain(error)) from error

    def check_one_hot(self, x: Nest) -> None:
        def function(values: Values, x: Nest) -> tuple:
            self.distribution(values, x)
            return ()

        arguments = self.parameters.near_start(), x
        if "OneHot" in self.cache.get("op types", lambda: try_trace(function, *arguments)):
            rehearsal.check_one_hot(function, arguments, "likelihood")

    def _explain_start(self, observations: Observations, values: Values) -> str | None:
        data = observations.data
        distribution, log_prob = self.try_out(values, data["x"], data["y"])
        if has_point_mass(unwrapped(distribution)):
            return (
                "The likelihood mixes a point mass with a density, and tfd.Mixture evaluates both "
                "at every row. Use tfd.Inflated, which is made for that."
            )
        if not (rows := np.flatnonzero(~np.isfinite(log_prob))).size:
            return None
        more = f" and of {rows.size - 1:,} more" if rows.size > 1 else ""
        return (
            f"The likelihood is {log_prob[rows[0]]} for the y of row {observations.index[rows[0]]}"
            f"{more}. Check that they lie in its support, or {remedies.MODEL.start}."
        )

    def _explain(self, error: Exception) -> str:
        text, layout = str(error), self.parameters.layout
        text = text if len(text) <= 400 else f"{text[:400]} ..."
        lines = [
            f"likelihood failed at the starting point with {type(error).__name__}: {text}",
            f"It gets the parameters {layout.schema.shapes} of one point, in {layout.dtype.name}.",
        ]
        if table := self.x_reader.table:
            names = table.matrix_names()
            shown = ", ".join(names[:12]) + ", ..." * (len(names) > 12)
            lines.append(f"As a matrix, x has {len(names)} columns: {shown}.")
            if table.num_categorical:
                lines.append(
                    'For a category, x["name"] holds the codes 0, 1, ... in that order. A declared '
                    "level without rows has one too, until you call cat.remove_unused_categories()."
                )
        if "bool" in text:
            lines.append("To use a column as a mask, pass tf.cast(column, tf.bool).")
        if "indices" in text:
            lines.append("To pick entries by a column, use tf.gather(values, column).")
        return "\n".join(lines)


@dataclass(frozen=True, eq=False)
class _WrittenPredictor(Predictor):
    model: WrittenModel

    def read(self, x: Any) -> Nest:
        inputs, model = super().read(x), self.model
        # The function may close over arrays with a value for each row that it was fitted to.
        count = length(inputs)
        size = count if count == self.observations.rows.count else _ROWS_A_PASS
        values, row_shape = model.parameters.near_start(), self.observations.likelihood.row_shape
        for start in range(0, count, size):
            model.try_out(values, take(inputs, slice(start, start + size)), None, row_shape)
        model.check_one_hot(inputs)
        return inputs


def written_problem(
    name: str, prior: Any, function: Callable[[Any, Any], Any], given: Rows, init: Any
) -> Problem[WrittenModel]:
    named = as_named(prior, "prior")
    layout = named.layout()
    parameters = Parameters.of_prior(named, layout, typical_start(named, layout))
    model, rows = read_for(name, function, parameters, given)
    if earlier := getattr(named, "encodings", None):
        rows = given.encoded((model := earlier.applied(model)).encode)
    _require_separate_rows(model, rows.sample)
    if table := model.x_reader.table:
        values = parameters.near_start()
        labels = find_labels(model.distribution, values, rows.sample["x"], table.levels)
        parameters = replace(parameters, layout=layout.labelled(labels))
    if init is not None:
        start, is_fixed = start_with(parameters.layout, parameters.start, init)
        parameters = replace(parameters, start=start, is_fixed=is_fixed)
    return replace(model, parameters=parameters).on(given, rows)


def read_for(
    name: str, function: Callable[[Any, Any], Any], parameters: Parameters, given: Rows
) -> tuple[WrittenModel, Rows]:
    """Learn how to read `x` and `y` from the given rows, and encode those rows."""
    x, y, *_ = given.sample
    y_reader = TargetReader.of(y, parameters.layout.dtype)
    x = np.zeros((count_rows(y_reader.read(y), "y"), 0)) if x is None else x

    def attempt(x_reader: Reader) -> tuple[WrittenModel, Rows]:
        model = WrittenModel(name, function, parameters, given, x_reader, y_reader)
        return model, given.encoded(model.encode)

    return first_that_runs(attempt, readers(x, "x", parameters.layout.dtype, False))


def _require_separate_rows(model: WrittenModel, rows: Batch) -> None:
    values = model.parameters.near_start(0.3)

    def log_likelihoods(y: tf.Tensor, x: Nest) -> np.ndarray:
        return model.try_out(values, x, y)[1]

    for each in (some_rows(rows, _FEW_ROWS), rows):
        try:
            log_likelihoods(each["y"], each["x"])
        except ModelError:  # The likelihood closes over arrays with a value for every row.
            continue
        again = partial(log_likelihoods, each["y"], each["x"])
        randomness.refuse_if_random("likelihood", model.function, again)
        require_rows_stand_alone(partial(log_likelihoods, each["y"]), each["x"], "likelihood")
        return
