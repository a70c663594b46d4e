"""A regression as a `Problem`."""

import copy
from typing import Any, Self

import numpy as np
import pandas as pd
import tensorflow as tf

from tfbayes.data import columns
from tfbayes.data.rows.annotations import read_row_weights
from tfbayes.data.rows.given import GivenRows
from tfbayes.data.rows.source import Rows, row_weights
from tfbayes.data.rows.streams import Stream, length, take
from tfbayes.data.targets import TargetReader
from tfbayes.diagnostics import remedies
from tfbayes.errors import ModelError
from tfbayes.formulas import pilot
from tfbayes.formulas.dataset import Opened
from tfbayes.formulas.parameters.fixed import Cutpoints
from tfbayes.formulas.parameters.layout import RegressionLayout
from tfbayes.formulas.parameters.part import Part, Positive
from tfbayes.formulas.parameters.priors import Priors
from tfbayes.formulas.predictors import Predictor, Role
from tfbayes.formulas.table import (
    Specification,
    as_table,
    read_response,
    response_reader,
    usable_rows,
)
from tfbayes.formulas.terms.columns import require_columns
from tfbayes.formulas.terms.design import Design, Groups
from tfbayes.likelihoods.observations import observed_log_prob
from tfbayes.likelihoods.responses import Summary
from tfbayes.models.layout import Values
from tfbayes.models.row_problem import RowProblem
from tfbayes.ops import random


class RegressionProblem(RowProblem):
    """Its channels are its predictors of the response, and then the family's own parameters.

    Attributes:
        predictors: For each channel, its predictor, or None for a parameter without a formula.
    """

    remedies = remedies.REGRESSION
    layout: RegressionLayout

    def __init__(self, spec: Specification, data: Any) -> None:
        self.spec, self._family, (first, others) = spec, spec.response, spec.parsed()
        self._is_of_dataset = isinstance(data, Opened)
        data, stream = data if self._is_of_dataset else (data, None)
        self._frame, self._beside = frame, beside = usable_rows(spec, data)
        self._groups: Groups = "seen"
        self._response_of = response_reader(spec, first.response, frame)
        y = read_response(spec, self._response_of(frame))
        self.y_reader = TargetReader.of(y, tf.float64, declared=True)
        given = GivenRows(frame, y, beside.get("row_weights"), beside.get("censored"), stream)
        weights = row_weights({"y": y} | read_row_weights(given.row_weights, len(y), tf.float64))
        weights = weights * stream.found.counts if stream else weights
        if not weights.any():
            raise ModelError("Every row has a weight of 0. Give some rows a positive one.")
        named = {"": first} | {f"{name} ": each for name, each in others.items()}
        self._designs = {k: Design(each, frame, spec.context, weights) for k, each in named.items()}
        summary, priors = self._summary(y, weights), Priors(spec.priors)
        self._build_parts(summary, weights, priors)
        priors.refuse_unknown()
        layout = RegressionLayout(self._parts, *self._stacks())
        super().__init__("Regression", layout, np.zeros(layout.size))
        self.bind(given)
        if stream:
            self._check_parts(stream.found.rows)
        self._place_coordinates(summary, weights.sum())

    @property
    def has_effects(self) -> bool:
        return any(each.effects for each in self.predictors if each)

    def _check_parts(self, sample: tuple) -> None:
        """A stream is read in parts, so a term must not look at the other rows of its column."""
        half = slice(length(sample) // 2)
        part = self.read_more_rows(GivenRows(*take(sample, half)))
        pairs = zip(*(tf.nest.flatten([k["x"], k["y"]]) for k in (part, self.data)), strict=True)
        if not all(np.allclose(own, whole[half], 1e-9, 1e-12) for own, whole in pairs):
            raise ModelError(
                "A term of the formula depends on other rows, as I(x - x.mean()) does, and this "
                "dataset is read a part at a time. Use center() or scale(), which remember their "
                "numbers, or write those numbers into the formula."
            )

    def _summary(self, y: pd.Series, weights: np.ndarray) -> Summary:
        values = self.read_y(y).numpy()
        if not self._family.has_trials:
            return Summary(values, weights)
        _check_successes(y, trials := self._trials(self._frame))
        return Summary(values / np.maximum(trials, 1), weights * np.maximum(trials, 1e-9))

    def _build_parts(self, summary: Summary, weights: np.ndarray, priors: Priors) -> None:
        family, design, classes = self._family, self._designs[""], self.classes or []
        roles = [
            Role(
                "",
                "",
                "",
                *family.level(summary),
                family.is_in_units_of_y,
                family.classes != "ordered",
            )
        ]
        # Half a row more in each class, so that an empty one has a finite level.
        shares = (
            np.bincount(summary.y.astype(int), weights, len(classes)) + 0.5
            if classes
            else np.ones(1)
        )
        if family.classes == "unordered":
            levels = zip(classes[1:], np.log(shares[1:] / shares[0]), strict=True)
            roles = [Role("", f"{name}_", "", level, 1.0) for name, level in levels]
        self._main = [Predictor(design, role, weights, priors) for role in roles]
        self.predictors: list[Predictor | None] = [*self._main]
        self._parts: list[Part] = [part for each in self._main for part in each.parts]
        self._constants: dict[str, Positive] = {}
        for name, own in family.own.items():
            typical = np.float64(own.typical(summary))
            if f"{name} " in self._designs:
                role = Role(f"{name} ", f"{name}_", f"{name}_", own.link(typical), 0.5)
                self.predictors.append(
                    each := Predictor(self._designs[role.key], role, weights, priors)
                )
                self._parts += each.parts
            else:
                prior = priors.get(name, (), own.prior(typical))
                self._constants[name] = Positive(name, prior, None, own.is_share)
                self.predictors.append(None)
        self._parts += self._constants.values()
        self._cutpoints = None
        if family.classes == "ordered":
            prior = priors.get("cutpoints", (len(classes) - 1,))
            self._cutpoints = Cutpoints(classes, shares / shares.sum(), self._main[0].fixed, prior)
            self._parts.append(self._cutpoints)

    def _stacks(self) -> tuple[dict[str, list[str]], list[str]]:
        fixed = self._main[0].fixed
        if self._family.classes != "unordered" or fixed is None:
            return {}, []
        prefixes = [each.role.prefix for each in self._main]
        names = [name.removeprefix(prefixes[0]) for name in fixed.shapes]
        return {name: [k + name for k in prefixes] for name in names}, [k[:-1] for k in prefixes]

    def _place_coordinates(self, summary: Summary, total_weight: float) -> None:
        own = [*[None] * len(self._main), *self._family.own.items()]
        channels = [
            pilot.Channel(
                each, len(self._frame), named[1].link(named[1].typical(summary)) if named else 0.0
            )
            for each, named in zip(self.predictors, own, strict=True)
        ]
        cutpoints = self._cutpoints.typical if self._cutpoints else np.zeros(0)
        pilot.fit(channels, self.slopes_at(cutpoints, self.data))
        for channel, named in zip(channels, own, strict=True):
            if named and channel.predictor is None and channel.fixed:
                value = named[1].inverse_link(tf.constant(channel.fixed.value[0, 0]))
                self._constants[named[0]].centre_at(
                    value, min(channel.fixed.covariance.item() ** 0.5, 1)
                )
        if self._cutpoints:
            self._cutpoints.centre_at(min(2 / total_weight**0.5, 1.0))

    def slopes_at(self, cutpoints: np.ndarray, rows: Any) -> pilot.Slopes:
        def graph(channels: tf.Tensor, cutpoints: tf.Tensor, data: Any) -> tuple:
            rows = tf.unstack(channels)
            links = zip(self._family.own.items(), rows[len(self._main) :], strict=True)
            own = {name: each.inverse_link(row) for (name, each), row in links}
            distribution = self._distribution(rows[: len(self._main)], own, cutpoints, data["x"])
            total = tf.reduce_sum(
                observed_log_prob(distribution, data, False) * data.get("row_weights", 1)
            )
            return total, tf.gradients(total, channels)[0]

        program = self.cache.program("slopes", graph, False)

        def slopes(channels: np.ndarray) -> tuple[float, np.ndarray]:
            total, slopes = program(channels, cutpoints, rows)
            return float(total), slopes.numpy()

        return slopes

    def channels(self, values: Values, x: Any) -> tuple[tf.Tensor, tf.Tensor]:
        """As [channel, row], and any cutpoints."""
        values = self.layout.unpacked(values)
        rows = [each(values, x) for each in self._main]
        for (name, own), each in zip(
            self._family.own.items(), self.predictors[len(rows) :], strict=True
        ):
            log = None if each else tf.math.log(values[name] / (1 - values[name] * own.is_share))
            rows.append(each(values, x) if each else tf.fill([length(x)], log))
        return tf.stack(rows), values.get("cutpoints", tf.zeros(0, tf.float64))

    def distribution(self, values: Values, x: Any, constants: Any) -> Any:
        values = self.layout.unpacked(values)
        pairs = zip(self._family.own.items(), self.predictors[len(self._main) :], strict=True)
        own = {
            name: k.inverse_link(each(values, x)) if each else values[name]
            for (name, k), each in pairs
        }
        return self._distribution(
            [each(values, x) for each in self._main], own, values.get("cutpoints"), x
        )

    def _distribution(self, main: list, own: Values, cutpoints: Any, x: Any) -> Any:
        own = own | ({"cutpoints": cutpoints} if self._cutpoints else {})
        own |= {"trials": x["trials"]} if self._family.has_trials else {}
        is_stacked = self._family.classes == "unordered"
        return self._family.distribution(tf.stack(main, -1) if is_stacked else main[0], **own)

    def log_prior(self, values: Values, data: Any) -> tf.Tensor:
        values = self.layout.unpacked(values)
        return sum(part.log_prior(values) for part in self._parts)

    def sample_prior(self, count: int, seed: Any, data: Any) -> Values:
        values: Values = {}
        for part, own in zip(self._parts, random.split(seed, len(self._parts)), strict=True):
            values |= part.sample_prior(count, own, values)
        return self.layout.packed(values)

    def read_x(self, x: Any) -> Any:
        frame = x if x is self._frame else as_table(x, "x")
        arrays = {
            key + name: value
            for key, design in self._designs.items()
            for name, value in (
                design.arrays
                if x is self._frame and self._groups == "seen"
                else design.read(frame, self._groups)
            ).items()
        }
        arrays |= {"trials": self._trials(frame)} if self._family.has_trials else {}
        return {name: tf.constant(value) for name, value in arrays.items()}

    def read_new_x(self, x: Any) -> Any:
        if x is None and self._is_of_dataset:
            raise ModelError(
                "x is None, but the model does not keep its dataset's rows as they came. Pass the "
                "dataset."
            )
        return self.read_x(self._frame if x is None else x)

    def stream_of_x(self, x: Any) -> Stream:
        return Stream(x, 1, num_inputs=1)

    def read_more_rows(self, given: GivenRows) -> Rows:
        frame, beside = usable_rows(self.spec, given.x)
        y = read_response(self.spec, self._response_of(frame), self.classes)
        rows = self.read_rows(
            GivenRows(frame, y, beside.get("row_weights"), beside.get("censored"))
        )
        if self._family.has_trials:
            _check_successes(y, rows["x"]["trials"].numpy())
        # So that all parts take one program.
        return {k: tf.zeros(len(y), tf.bool) for k in ("above", "below") if k in self.data} | rows

    def _trials(self, frame: pd.DataFrame) -> np.ndarray:
        given, column = self.spec.beside["trials"], self._beside["trials"]
        if isinstance(given, str) or "trials" in frame.columns and frame is not self._frame:
            require_columns(frame, [name := given if isinstance(given, str) else "trials"])
            column = frame[name]
        elif np.ndim(given) == 0:
            column = pd.Series(given, frame.index, name="trials")
        elif not frame.index.equals(column.index):
            raise ModelError("The model's trials were an array. Give x a column called 'trials'.")
        trials = columns.numbers(column).astype(np.float64)
        is_odd = (trials < 0) | (trials % 1 != 0)
        columns.reject_rows(column, is_odd, "a value that is not a count", "It holds the trials.")
        return trials

    def with_groups(self, groups: Groups) -> Self:
        other = copy.copy(self)
        vars(other)["_groups"] = groups
        return other

    def draws_for(self, draws: Values, inputs: Any) -> Values:
        count, extended = len(next(iter(draws.values()))), dict(draws)
        grouped = [k for each in self.predictors if each for k in each.effects if not k.is_smooth]
        for place, effects in enumerate(grouped):
            new = np.asarray(inputs[f"{effects.key} codes"]) - effects.num_levels
            if new.max() < 0:
                continue
            # A group's noise comes from its label, so it is the same in every part of the rows.
            labels = np.asarray(inputs.get(f"{effects.key} labels", np.zeros(len(new), int)))
            noise = np.zeros((effects.num_terms, count, new.max() + 1))
            for code, row in zip(*np.unique(new, return_index=True), strict=True):
                if code >= 0 and self._groups == "new":
                    rng = np.random.default_rng([place, labels[row]])
                    noise[..., code] = rng.standard_normal(noise.shape[:2])
            values = {name: tf.constant(value) for name, value in draws.items()}
            drawn = effects.from_noise(values, tf.constant(noise))
            extended[effects.name] = np.concatenate([draws[effects.name], drawn], 1)
        return extended

    def predictors_table(self) -> tuple[pd.DataFrame, list[Any]] | None:
        names = dict.fromkeys(k for design in self._designs.values() for k in design.predictors)
        has_array = self._family.has_trials and not isinstance(self.spec.beside["trials"], str)
        return self._frame.assign(
            trials=self._beside["trials"]
        ) if has_array else self._frame, list(names)

    def with_data(self, *data: Any) -> Self:
        return type(self)(self.spec, *data)

    def priors_in_words(self) -> dict[str, str]:
        return {name: text for part in self._parts for name, text in part.describe().items()}


def _check_successes(y: pd.Series, trials: np.ndarray) -> None:
    columns.reject_rows(y, y.to_numpy() > trials, "more successes than trials", "Correct the data.")
