"""`DependentTerm`: a call whose rows each read one effect of a `Process`."""

import ast
import inspect
import zlib
from abc import abstractmethod
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse
import tensorflow as tf
import tensorflow_probability as tfp

from tfbayes.annotations import Distribution, Nest, Values
from tfbayes.data.table import require_columns
from tfbayes.errors import ModelError
from tfbayes.formulas.expressions.expression import Expression
from tfbayes.formulas.expressions.syntax import Code, name_of, names_in, tree_of
from tfbayes.formulas.expressions.variable import Training
from tfbayes.formulas.parameters.component import Positive
from tfbayes.formulas.parameters.priors import Priors
from tfbayes.formulas.parameters.process import Process
from tfbayes.formulas.terms.columns import learn_variables
from tfbayes.formulas.terms.term import Arrays, EffectsTerm, Role
from tfbayes.prediction.predictor import Groups

tfd = tfp.distributions


class Column:
    """An argument that has a value for each row. A bare name may hold dates, or any labels."""

    def __init__(self, node: ast.expr, training: Training) -> None:
        self.text, self._variable = name_of(ast.unparse(node)), None
        if not isinstance(node, ast.Name):
            code = Code(ast.unparse(node))
            self._variable = learn_variables([(code,)], training)[code]
            self._variable.require_rows_stand_alone(training.frame)
        self.names = self._variable.names if self._variable else [self.text]

    def read(self, frame: pd.DataFrame) -> pd.Series:
        require_columns(frame, self.names)
        if not self._variable:
            return frame[self.text]
        values, levels = self._variable.read(frame), self._variable.levels
        if values.size != len(frame):
            raise ModelError(f"{self.text} gives several columns. Pass each by itself.")
        return pd.Series(np.take(levels, values) if levels else values.ravel(), frame.index).rename(
            self.text
        )


class DependentTerm(EffectsTerm):
    """The arrays are each row's "codes". One past the `size` is of a new time, place or series.

    Attributes:
        usage: A call that shows the arguments, for errors.
    """

    usage: str
    size: int

    def __init__(self, code: str, training: Training) -> None:
        if training.is_sample:
            raise ModelError(
                f"{code} ties the rows together, so it needs them all at once, and this dataset "
                "is streamed. Pass a table."
            )
        self.name, call = code, tree_of(code, training.frame.columns)
        if not (isinstance(call, ast.Call) and isinstance(call.func, ast.Name)):
            raise ModelError(f"{code} must be one call by itself, as in {self.usage}.")
        arguments = [self._argument(each, training) for each in call.args]
        keywords = {str(each.arg): self._argument(each.value, training) for each in call.keywords}
        try:
            inspect.signature(self.learn).bind(training.frame, *arguments, **keywords)
        except TypeError as error:
            raise ModelError(f"In {code}: {error}. Write it as in {self.usage}.") from error
        try:
            self.learn(training.frame, *arguments, **keywords)
        except ModelError as error:
            raise ModelError(f"In {code}: {error}") from error

    def _argument(self, node: ast.expr, training: Training) -> Any:
        if any(name in training.frame for name in names_in(node)):
            return Column(node, training)
        try:
            return Expression(node, training.scope, {}, None)(pd.DataFrame())
        except Exception as error:
            reason = f"{type(error).__name__}: {str(error).rstrip('.')}"
            raise ModelError(f"The term {self.name} cannot be worked out. {reason}.") from error

    @abstractmethod
    def learn(self, frame: pd.DataFrame, /, *arguments: Any, **keywords: Any) -> None:
        """Take the call's arguments, and find the effects that the training rows need."""

    @abstractmethod
    def locate(self, frame: pd.DataFrame, groups: Groups) -> Arrays:
        """The arrays at any rows."""

    def column(self, given: Any, what: str) -> Column:
        if not isinstance(given, Column):
            raise ModelError(f"{what} must be a column, without quotes, as in {self.usage}.")
        return given

    def arrays(self, frame: pd.DataFrame, groups: Groups) -> Arrays:
        try:
            return self.locate(frame, groups)
        except ModelError as error:
            raise ModelError(f"In {self.name}: {error}") from error

    def parameter(
        self, role: Role, priors: Priors, suffix: str, usual: Distribution, **others: Any
    ) -> Positive:
        name, labels = f"{role.prefix}{self.name}_{suffix}", others.get("labels")
        shape = (len(labels),) if labels else ()
        given = priors.given(f"{role.prior_prefix}{self.name}_{suffix}", shape, may_be_fixed=True)
        return Positive(name, given or priors.default(name, usual), not given, **others)

    def first_sd(self, role: Role, priors: Priors, suffix: str, usual: float) -> float:
        """The sd of the effects that a series starts from, which files store as a default prior."""
        name = f"{role.prefix}{self.name}{suffix} at the start"
        return float(priors.default(name, tfd.Normal(np.float64(0), usual)).scale)

    def moments_beyond(self, effects: Process, draws: Values, arrays: Arrays) -> np.ndarray:
        """The mean and the variance of new effects, given each draw, as [2, draw, row]."""
        return np.zeros((2, len(draws[effects.name]), len(arrays["codes"])))

    def value(self, effects: tf.Tensor, arrays: Arrays) -> tf.Tensor:
        return tf.gather(effects, arrays["codes"])

    def matrix(self, arrays: Arrays) -> scipy.sparse.sparray:
        count = len(codes := arrays["codes"])
        entries = np.ones(count), codes, np.arange(count + 1)
        return scipy.sparse.csr_array(entries, (count, self.size))

    def at_rows(self, effects: np.ndarray, arrays: Arrays) -> np.ndarray:
        return effects[:, arrays["codes"]]


def generator(name: str, *keys: Nest) -> np.random.Generator:
    """Noise for new effects, which is the same in every call and every part of the rows."""
    return np.random.default_rng([zlib.crc32(name.encode()), *keys])
