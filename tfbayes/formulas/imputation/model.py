"""`ImputingModel`: a regression, with a regression for each predictor that has gaps.

A missing number is a parameter. Missing categories are summed out: an incomplete row has a copy for
each combination of them.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp

from tfbayes.annotations import Distribution, Nest, Stored, Values
from tfbayes.data.picking import text_of
from tfbayes.data.rows.nests import Batch, as_arrays, take
from tfbayes.data.rows.rows import Rows
from tfbayes.errors import ModelError
from tfbayes.formulas.imputation import changes
from tfbayes.formulas.imputation.encoder import KNOWN, PLACES, STAND_INS, ImputingEncoder
from tfbayes.formulas.imputation.gappy import Gappy
from tfbayes.formulas.linear_predictor import LinearPredictor
from tfbayes.formulas.model import FormulaModel
from tfbayes.formulas.parameters.component import Positive
from tfbayes.formulas.specification import Specification
from tfbayes.formulas.terms.term import Arrays, Role
from tfbayes.likelihoods.families.family import LINKS, Response
from tfbayes.likelihoods.families.normal import GAUSSIAN
from tfbayes.likelihoods.likelihood import Likelihood

tfd = tfp.distributions

# In a prediction: among the draws, the gaps' values; and in `x`, each row's place in those.
DRAWN = "\ndrawn gaps"
_MOST_COPIES = 512


class Imputed(Positive):
    """A column's missing numbers. The likelihood takes this prior out again, and puts theirs in."""

    def describe(self) -> dict[str, str]:
        return {self.name: "as the column's own regression gives"}


class ColumnModel(NamedTuple):
    """The regression of one gappy column: multinomial logistic, or normal with this `noise`."""

    gappy: Gappy
    predictors: list[LinearPredictor]
    noise: Positive | None = None
    imputed: Imputed | None = None

    @property
    def sources(self) -> list[LinearPredictor | Positive]:
        return [*self.predictors, *filter(None, [self.noise])]

    def log_density(self, channels: Sequence[tf.Tensor], values: Nest) -> tf.Tensor:
        """Of the column's `values`, given its `sources` on their links' scales."""
        if self.gappy.levels:
            logits = tf.stack([tf.zeros_like(channels[0]), *channels], -1)
            return tf.reduce_sum(self.gappy.weights(values) * tf.nn.log_softmax(logits), -1)
        (mean, log_sd), normal = channels, self.gappy.normal(values)
        assert GAUSSIAN.log_density
        log_jacobian = -normal * float(self.gappy.is_log)
        return GAUSSIAN.log_density(normal, mean, tf.exp(log_sd)) + log_jacobian


class ImputingModel(FormulaModel):
    """The joint model of the response and the gappy columns.

    Attributes:
        by_column: The regression of each of the encoder's `gappy` columns.
        copies: For each incomplete row, the places of its copies. Past their end is their count.
        copied: Those copies, as rows. Each has its own categories among the stand-ins.
    """

    feature = 'missing="impute"'
    encoder: ImputingEncoder

    def __init__(self, spec: Specification, table: Rows, learned: Stored = None) -> None:
        super().__init__(spec, table, learned)
        rows = take(as_arrays(self.rows.sample), self.encoder.incomplete)
        is_gap, gappy = rows["x"][PLACES] != KNOWN, self.encoder.gappy
        lacks_number = is_gap[:, [each.levels is None for each in gappy]].any(1)
        weights = self.encoder.training.weights[self.encoder.incomplete]
        if not np.isin(weights[lacks_number], (0, 1)).all():
            raise ModelError(
                "A row that lacks a number has a weight other than 0 or 1, so it is not clear how "
                "many values are missing. Write such rows out, or leave out row_weights."
            )
        choices = [
            combinations(gappy, own, mask)
            for own, mask in zip(rows["x"][STAND_INS], is_gap, strict=True)
        ]
        counts = np.array([*map(len, choices)])
        self.copied = take(rows, np.arange(len(counts)).repeat(counts))
        self.copied["x"][STAND_INS] = np.concatenate(choices)
        along = np.arange(counts.max())
        firsts = (counts.cumsum() - counts)[:, None]
        self.copies = np.where(along < counts[:, None], firsts + along, counts.sum())
        # For each incomplete row, the place of each of its gaps among those of the column.
        self.gap_places = np.maximum(is_gap.cumsum(0) - 1, 0)

    def _encoder(self, table: Rows, encodings: Stored) -> ImputingEncoder:
        return ImputingEncoder(self.spec, table, encodings)

    def _add_parameters(self, x: Arrays, weights: np.ndarray) -> None:
        super()._add_parameters(x, weights)
        self.by_column = [self._column_model(k, x, weights) for k in range(len(self.encoder.gappy))]
        for each in self.by_column:
            self.components += [k for own in each.predictors for k in own.components]
            self.components += filter(None, [each.noise, each.imputed])
            self.sources += each.sources

    def _column_model(self, place: int, x: Arrays, weights: np.ndarray) -> ColumnModel:
        gappy, (key, design) = self.encoder.gappy[place], [*self.encoder.of_gaps.items()][place]
        name, values, is_gap = gappy.name, x[STAND_INS][:, place], x[PLACES][:, place] != KNOWN

        def predictor(prefix: str, level: float, unit: float) -> LinearPredictor:
            role = Role(key, prefix, prefix, level, unit, gappy.levels is None)
            return LinearPredictor(design, role, self.priors, x, weights)

        if gappy.levels:
            counts = np.bincount(values.astype(int), weights) + 0.5
            pairs = zip(gappy.levels[1:], np.log(counts[1:] / counts[0]), strict=True)
            return ColumnModel(gappy, [predictor(f"{name}={text_of(k)}_", v, 1) for k, v in pairs])
        mean, sd = np.array(Response(np.asarray(gappy.normal(values)), weights).moments())
        given = self.priors.given(noise := f"{name}_noise_scale", may_be_fixed=True)
        prior = given or self.priors.default(noise, tfd.Exponential(1 / sd))
        self.links[noise], self.typical[noise] = LINKS["log"], sd
        index = self.encoder.training.frame.index
        labels = [*map(text_of, index[is_gap] if index.is_unique else np.flatnonzero(is_gap))]
        wide = (tfd.LogNormal if gappy.is_log else tfd.Normal)(mean, 3 * sd)
        wide = self.priors.default(imputed := f"{name}_imputed", wide)
        wide = tfp.bijectors.Shift(np.float64(-gappy.shift))(wide) if gappy.shift else wide
        own = Imputed(imputed, wide, False, labels, "identity")
        own.guessed(values[is_gap], sd / 2)
        noise_scale = Positive(noise, prior, not given)
        return ColumnModel(gappy, [predictor(f"{name}_", mean, sd)], noise_scale, own)

    def _of_columns(self, channels: Sequence[tf.Tensor], values: Sequence[Nest]) -> tf.Tensor:
        """Each row's log density of its gappy columns, from the channels of their regressions."""
        rest = iter(channels)
        return sum(
            each.log_density([next(rest) for _ in each.sources], own)
            for each, own in zip(self.by_column, values, strict=True)
        )

    def _column_channels(self, values: Values, x: Arrays) -> list[tf.Tensor]:
        return [
            each(values, x) if isinstance(each, LinearPredictor) else tf.math.log(values[each.name])
            for own in self.by_column
            for each in own.sources
        ]

    def slopes(self, channels: Nest, shared: Nest, rows: Batch) -> tuple[float, np.ndarray]:
        """With the stand-ins taken as true, which will do for the pilot fit."""

        def graph(channels: tf.Tensor, values: tf.Tensor, weights: tf.Tensor) -> tuple:
            terms = self._of_columns(tf.unstack(channels), tf.unstack(values, axis=1))
            total = tf.reduce_sum(terms * weights)
            return total, tf.gradients(total, channels)[0]

        first, rest = np.split(channels, [len(self.main) + len(self.auxiliary)])
        total, slopes = super().slopes(first, shared, rows)
        program = self.cache.program("slopes of gappy columns", graph, "light")
        more, others = program(rest, rows["x"][STAND_INS], self.encoder.training.weights)
        return total + float(more), np.r_[slopes, others]

    def _joint(self, values: Values, rows: Batch, cells: Sequence[Nest]) -> tf.Tensor:
        """Each row's log density of `y` and of the gappy columns, which have the values `cells`."""
        of_y = self._log_prob(rows, *self._arguments_at(values, rows["x"]))
        return of_y + self._of_columns(self._column_channels(values, rows["x"]), cells)

    def by_copy(self, values: Values) -> tf.Tensor:
        """Graph code for the log density of each incomplete row's copies, as [row, copy]."""
        x, cells, stand_in_prior = self.copied["x"], [], np.float64(0)
        own_rows = x[PLACES].max(1)
        for place, each in enumerate(self.by_column):
            cells.append(tf.constant(x[STAND_INS][:, place]))
            if each.imputed:
                is_gap, name = x[PLACES][:, place] != KNOWN, each.imputed.name
                imputed = tf.gather(values[name], self.gap_places[own_rows, place])
                cells[-1] = tf.where(is_gap, imputed, cells[-1])
                stand_in_prior += is_gap * each.imputed.log_density({name: imputed})
        rows = tf.nest.map_structure(tf.constant, self.copied)
        rows["x"] = changes.completed(rows["x"], self.encoder.gappy, cells)
        terms = self._joint(values, rows, cells) - stand_in_prior
        return tf.gather(tf.concat([terms, [np.float64(-1e300)]], 0), self.copies)

    def likelihood(self) -> Likelihood:
        plain, gappy = super().likelihood(), self.encoder.gappy

        def distribution(values: Values, x: Arrays, constants: Nest) -> Distribution:
            if DRAWN in x:
                cells = tf.unstack(tf.gather(values[DRAWN], x[DRAWN]), axis=1)
                x = changes.completed(x, gappy, cells)
            return plain.function(values, x, constants)

        def log_prob(values: Values, rows: Batch) -> tf.Tensor:
            place, copies = tf.reduce_max(rows["x"][PLACES], 1), self.by_copy(values)
            summed = tf.reduce_logsumexp(copies, 1) if self.copies.shape[1] > 1 else copies[:, 0]
            whole = self._joint(values, rows, tf.unstack(rows["x"][STAND_INS], axis=1))
            return tf.where(place == KNOWN, whole, tf.gather(summed, tf.maximum(place, 0)))

        return replace(plain, function=distribution, closed_form=log_prob)


def combinations(gappy: Sequence[Gappy], values: np.ndarray, is_gap: np.ndarray) -> np.ndarray:
    """One row's `values` with its missing categories in every way, as [combination, column]."""
    each = zip(gappy, values, is_gap, strict=True)
    choices = [range(len(k.levels)) if k.levels and lacks else [value] for k, value, lacks in each]
    if (count := math.prod(map(len, choices))) > _MOST_COPIES:
        names = [k.name for k, own in zip(gappy, choices, strict=True) if len(own) > 1]
        raise ModelError(
            f"A row lacks {names}, which have {count:,} combinations, past the limit of "
            f"{_MOST_COPIES}. Leave out the rows that lack so much."
        )
    return np.array([*itertools.product(*choices)], float)
