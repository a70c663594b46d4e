"""`linear_regression`: a Gaussian regression on a plain matrix, with the formulas' priors."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
import tensorflow as tf
import tensorflow_probability as tfp

from tfbayes.annotations import Distribution, Nest, Stored, Values
from tfbayes.data.encoder import Encoder, TargetReader
from tfbayes.data.frames import as_pandas, refuse_units_row, without_empty_rows
from tfbayes.data.reader import Reader, as_frame, count_rows, to_array
from tfbayes.data.rows.nests import as_arrays, unweighted
from tfbayes.data.rows.opening import open_rows
from tfbayes.data.rows.rows import Given, Rows
from tfbayes.data.table import refuse_unnamed, without_unused_levels
from tfbayes.diagnostics import remedies
from tfbayes.diagnostics.verdict import Diagnostics
from tfbayes.errors import ModelError
from tfbayes.formulas.parameters import conflict, defaults
from tfbayes.formulas.parameters.component import Positive
from tfbayes.formulas.parameters.fixed import Coefficients
from tfbayes.likelihoods.families.family import Response
from tfbayes.likelihoods.families.normal import GAUSSIAN
from tfbayes.likelihoods.likelihood import Likelihood
from tfbayes.likelihoods.observations import Observations
from tfbayes.models.model import Model
from tfbayes.models.parameters.layout import Layout
from tfbayes.models.parameters.schema import Schema
from tfbayes.models.problem import Parameters, Problem, describe, model_problem
from tfbayes.models.target import holding
from tfbayes.ops import random
from tfbayes.options import flag, positive_number
from tfbayes.prediction.predictor import Predictor
from tfbayes.runtime.compiled.program import ProgramCache

_NOISE = "noise_scale"


def linear_regression(
    x: Any,
    y: Any,
    *,
    prior_scale: float | None = None,
    noise_scale: float | None = None,
    intercept: bool = True,
) -> Model:
    """The model y ~ Normal(x @ coefficients + intercept, noise_scale), in float64.

    Args:
        x: An array or a DataFrame. Text and category columns become indicators, with the first
            category as the baseline.
        y: One number a row.
        prior_scale: The sd of a zero-mean normal on every coefficient and on the intercept, in the
            data's units. By default the prior is weak and scales with the data: once the columns
            are made uncorrelated, each coefficient has sd 10 sd(y) / sd(x), and the line's height
            at the mean of x has mean(y) ± 10 sd(y).
        noise_scale: The noise's sd. By default it is learned, with an exponential prior of mean
            sd(y).
        intercept: Whether there is an intercept. Without one, the default prior uses root mean
            squares in place of sds.
    """
    scales = positive_number("prior_scale", prior_scale), positive_number(_NOISE, noise_scale)
    x, y = without_empty_rows(as_pandas(x), as_pandas(y))
    x = x.to_frame(x.name or "x") if isinstance(x, pd.Series) else x
    x = as_frame(x, "x") if isinstance(x, dict) else x
    if isinstance(x, pd.DataFrame):
        refuse_unnamed(x.columns)
        refuse_units_row(x)
    x = to_array(x, "x") if isinstance(x, list | tuple) else x
    x = np.zeros((len(np.atleast_1d(y)), 0)) if x is None else x
    # Coefficients are found by their labels, so a category without rows needs none.
    reader = Reader.of(without_unused_levels(x), "x", tf.float64, keep_integers=False)
    model = LinearModel(reader, *scales, bool(flag("intercept", intercept)))
    return holding(Model, lambda _: model.on(open_rows(Given(x, y))))


@dataclass(frozen=True, eq=False)
class LinearModel(Encoder):
    """A linear model whose prior's numbers travel with the data, so new data need no compile."""

    reader: Reader
    prior_scale: float | None
    noise_scale: float | None
    has_intercept: bool
    cache: ProgramCache = field(default_factory=ProgramCache)

    @property
    def _num_baselines(self) -> int:
        """Without an intercept, the first categorical column keeps all its levels instead."""
        table = self.reader.table
        return max(table.num_categorical - (not self.has_intercept), 0) if table else 0

    def inputs(self, x: Any) -> tf.Tensor:
        count_rows(inputs := self.reader.read(x), "x")
        if self.reader.table is not None:
            return self.reader.table.matrix(inputs, tf.float64, self._num_baselines)
        if inputs.shape.rank > 2:
            raise ModelError(f"x must have shape (rows, predictors), not {inputs.shape}.")
        return inputs[:, None] if inputs.shape.rank == 1 else inputs

    def targets(self, y: Any) -> tf.Tensor:
        if (values := TargetReader(tf.float64).read(y)).shape.rank != 1:
            raise ModelError(f"y must hold one number a row, but it has shape {values.shape}.")
        return values

    def on(self, given: Rows, learned: Stored = None) -> Problem["LinearModel"]:
        """`learned` holds a file's numbers for the default prior, to use in place of today's."""
        rows, table = given.encoded(self.encode), self.reader.table
        learned = learned or self._default_prior(as_arrays(unweighted(rows.weighted_sample())))
        shapes: dict[str, tuple[int, ...]] = {"coefficients": (rows.sample["x"].shape[1],)}
        shapes |= {"intercept": ()} if self.has_intercept else {}
        shapes |= {} if self.noise_scale else {_NOISE: ()}
        labels = {"coefficients": table.matrix_names(self._num_baselines)} if table else {}
        positive = {} if self.noise_scale else {_NOISE: tfp.bijectors.Exp()}
        layout = Layout(Schema(shapes, False, labels), positive, tf.float64)
        height = 0.0 if self.prior_scale else learned["means"][:1].sum()
        start = {"coefficients": np.zeros(shapes["coefficients"]), "intercept": height}
        start[_NOISE] = np.log(learned["y_scale"])
        prior, sds = dict(learned), learned["sds"]
        if self.prior_scale:
            prior.update(means=0 * sds, sds=0 * sds + self.prior_scale, centre=0 * prior["centre"])
        constants = {name: tf.constant(value, tf.float64) for name, value in prior.items()}
        likelihood = Likelihood(self._distribution, (), constants, self.targets, self.cache)
        return model_problem(
            Parameters(layout, layout.free.to_columns(start), self._log_prior, self._sample_prior),
            Predictor(Observations(self, given, rows, likelihood)),
            kind="model",
            structure=self,
            description=describe("LinearRegression", layout),
            learned=learned,
            restore=lambda learned: self.on(given, learned),
            seeks_modes=False,
            check_priors=lambda draws: self._check_priors(draws, constants, labels),
            remedies=remedies.LINEAR_REGRESSION,
        )

    def _default_prior(self, rows: dict[str, np.ndarray]) -> Stored:
        x, weights = rows["x"], np.ones(len(rows["y"]))
        level, unit = Response(rows["y"], weights).moments()
        unit = max(unit if self.has_intercept else np.hypot(unit, level), self.noise_scale or 0.0)
        design = x, weights, self.has_intercept, self.has_intercept
        prior = defaults.coefficients(level, defaults.WEAK * unit, *design)
        means, sds, centre = prior.loc.numpy(), prior.scale.numpy(), x.mean(0) * self.has_intercept
        numbers = {"means": means, "sds": sds, "centre": centre, "y_scale": np.asarray(unit)}
        mixing = None if self.prior_scale else defaults.mixing(*design)
        return numbers if mixing is None else numbers | {"mixing": mixing}

    def _coefficients(self, constants: Nest, labels: list[str] | None = None) -> Coefficients:
        names = "intercept" if self.has_intercept else None, "coefficients"
        centre, default = constants["centre"], (constants["means"], constants["sds"])
        labels = labels or [*map(str, range(centre.shape[0]))]
        return Coefficients(names, labels, centre, default, constants.get("mixing"))

    def _check_priors(self, draws: Values, constants: Nest, labels: Stored) -> Diagnostics:
        coefficients = self._coefficients(constants, labels.get("coefficients"))
        pulls = [] if self.prior_scale else coefficients.pulls(draws)
        if not self.noise_scale:
            noise = GAUSSIAN.parameters[_NOISE].prior(constants["y_scale"])
            pulls += Positive(_NOISE, noise, True).pulls(draws)
        return conflict.verdict(pulls, "pass prior_scale and noise_scale")

    def _log_prior(self, values: Values, constants: Nest) -> tf.Tensor:
        noise = GAUSSIAN.parameters[_NOISE].prior(constants["y_scale"])
        total = self._coefficients(constants).log_prior(values)
        return total if self.noise_scale else total + noise.log_prob(values[_NOISE])

    def _sample_prior(self, count: int, seed: tf.Tensor, constants: Nest) -> Values:
        first, second = random.split(seed)
        noise = GAUSSIAN.parameters[_NOISE].prior(constants["y_scale"])
        values = self._coefficients(constants).sample_prior(count, first, {})
        return values if self.noise_scale else values | {_NOISE: noise.sample(count, seed=second)}

    def _distribution(self, values: Values, x: tf.Tensor, constants: Nest) -> Distribution:
        mean = tf.linalg.matvec(x, values["coefficients"]) + values.get("intercept", 0.0)
        return GAUSSIAN.distribution(mean, values.get(_NOISE, self.noise_scale))
