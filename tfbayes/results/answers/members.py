"""The members by which every result answers questions about its model."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from tfbayes import options
from tfbayes.errors import ModelError
from tfbayes.models.parameters.schema import Schema
from tfbayes.models.problem import Problem
from tfbayes.prediction.predictive import Predictive
from tfbayes.prediction.predictor import Fitted, Predictor
from tfbayes.results.answers import averages
from tfbayes.results.answers.averages import Answer, Subject
from tfbayes.results.answers.cells import Cells
from tfbayes.results.answers.components import components
from tfbayes.results.answers.r2 import r2
from tfbayes.results.answers.sensitivity import sensitivity
from tfbayes.results.draws import DrawSet

_IMPUTED_DRAWS = 4000


class Answering(NamedTuple):
    """The draws that a result answers with, and how values at them become a `Posterior`."""

    sample: DrawSet
    posterior: Callable[[Schema, dict[str, np.ndarray]], Any]


class Answers:
    def average(
        self,
        x: Any = None,
        *,
        by: Any = None,
        weights: Any = None,
        groups: bool = True,
        new_groups: bool = False,
    ) -> Any:
        """A `Posterior` of the mean of `y`, or of each class's probability, averaged over rows.

        Args:
            x: Rows as for `predict`, and by default the training rows.
            by: A column's name, or a list of them, for an answer at each of their values. The
                columns of an array are named by position.
            weights: A column's name, or one number a row. The training rows otherwise count by
                their `row_weights`.
            groups: As for `predict`, and so is `new_groups`.
        """
        ask = averages.average
        return self._answer(
            lambda k: ask(k, Cells(k.predictor, x, by, weights)), groups, new_groups
        )

    def contrast(
        self,
        column: Any,
        values: Any = None,
        *,
        x: Any = None,
        by: Any = None,
        weights: Any = None,
        kind: str = "difference",
        groups: bool = True,
        new_groups: bool = False,
    ) -> Any:
        """A `Posterior` of the `average` with `column` set to each value, against the first.

        Args:
            values: By default a category's levels, or 0 and 1 for a column that has only those. Any
                other number is compared with one unit more, at each row's own value.
            kind: "difference" or "ratio", of the averages. The rest is as for `average`.
        """

        def ask(subject: Subject) -> Answer:
            cells = Cells(subject.predictor, x, by, weights)
            return averages.contrast(subject, cells, column, values, kind)

        return self._answer(ask, groups, new_groups)

    def slope(
        self,
        column: Any,
        *,
        x: Any = None,
        by: Any = None,
        weights: Any = None,
        groups: bool = True,
        new_groups: bool = False,
    ) -> Any:
        """A `Posterior` of the derivative of the mean of `y` in `column`, as `average` takes it."""

        def ask(subject: Subject) -> Answer:
            return averages.slope(subject, Cells(subject.predictor, x, by, weights), column)

        return self._answer(ask, groups, new_groups)

    def components(self, x: Any = None, *, prob: float = 0.9) -> pd.DataFrame:
        """What each term of a regression, or component of a time series, adds to the predictor.

        The table has the mean, sd and interval by component and row, on the link's scale. A trend
        holds the intercept, and the means add up to the predictor's. In a formula with an
        intercept, a column that never comes to 0 counts from its mean.

        Args:
            x: Rows as for `predict`, and by default the training rows.
        """
        predictor = self._model("find its components")[1]
        return components(predictor, self._fitted, x, options.probability("prob", prob))

    def imputed(self, column: str, *, prob: float = 0.9) -> pd.DataFrame:
        """What a regression with missing="impute" has learned of a column's gaps, by row.

        A number has its mean, sd and interval, and a category the probability of each level.
        """
        predictor, prob = self._model("read its gaps")[1], options.probability("prob", prob)
        draws = self._fitted.equal_draws(_IMPUTED_DRAWS)
        return predictor.imputed(draws, column, np.array([1 - prob, 1 + prob]) / 2)

    def forecast(self, num_steps: int, *, num_draws: int | None = None) -> Predictive:
        """The `Predictive` of the next steps of a `time_series`, jointly."""
        rows = self._model("forecast")[1].later_rows(options.count("num_steps", num_steps))
        return self.predict(rows, num_draws=num_draws)

    def r2(self) -> Any:
        """A `Posterior` of Bayesian R², for each output or class.

        It is the variance of the fitted means, over that plus the variance of the residuals. If any
        row is censored, the model's own noise variance stands for the latter.
        """
        return self._answer(r2)

    def sensitivity(self, names: Any = None) -> pd.DataFrame:
        """How far each parameter moves as the `prior` or the `likelihood` is raised to a power.

        Above 0.05 is notable, and the `diagnosis` says what that suggests. A regression's group
        effects and smooths keep their prior given their scales. Nothing is fitted again.

        Args:
            names: Parameters, or labels of rows. By default all.
        """
        problem, predictor = self._model("find its sensitivity")
        schema = problem.layout.schema
        chosen = [*range(schema.size)] if names is None else schema.find(names)
        sample = self._answering().sample
        return sensitivity(problem, Subject(predictor, self._fitted, sample.flat()), sample, chosen)

    def _answer(
        self, ask: Callable[[Subject], Answer], groups: bool = True, new_groups: bool = False
    ) -> Any:
        predictor = self._predictor("average its predictions", groups, new_groups)
        sample, posterior = self._answering()
        name, values, axes = ask(Subject(predictor, self._fitted, sample.flat()))
        schema = Schema({name: values.shape[1:]}, True).labelled({name: axes} if any(axes) else {})
        return posterior(schema, {name: values.reshape(*sample.shape, *values.shape[1:])})

    def _predictor(self, action: str, groups: bool, new_groups: bool) -> Predictor:
        predictor = self._model(action)[1]
        is_new = options.flag("new_groups", new_groups)
        if options.flag("groups", groups) is not False:
            return predictor.for_groups("new") if is_new else predictor
        if is_new:
            raise ModelError("groups=False sets all effects to 0, so leave out new_groups=True.")
        return predictor.for_population()

    @abstractmethod
    def predict(self, x: Any, *, num_draws: int | None = None) -> Predictive: ...

    @abstractmethod
    def _model(self, action: str) -> tuple[Problem, Predictor]: ...

    @abstractmethod
    def _answering(self) -> Answering: ...

    @property
    @abstractmethod
    def _fitted(self) -> Fitted:
        """What the model's predictor is given."""
