"""`Term`: a part of a formula that is more than fixed columns."""

import itertools
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import scipy.sparse
import tensorflow as tf
from formulaic.utils.stateful_transforms import stateful_transform

from tfbayes.annotations import Nest, Stored
from tfbayes.formulas.expressions.variable import Training
from tfbayes.formulas.parameters import defaults
from tfbayes.formulas.parameters.component import Positive
from tfbayes.formulas.parameters.effects import BasisEffects, Effects
from tfbayes.formulas.parameters.priors import Priors
from tfbayes.formulas.terms.columns import Columns, one_term
from tfbayes.prediction.predictor import Groups

# A term's arrays by one-word names, each with an entry for each row.
Arrays = dict[str, Nest]


class Role(NamedTuple):
    """What a linear predictor predicts, which sets its terms' names and default priors.

    Attributes:
        key: The prefix of the names of its arrays in `x`.
        prefix: The prefix of its parameters' names, as `prior_prefix` is of their priors' names.
        level: The predictor's typical value. `unit` is the size of a large change in it.
        noise: About how far one row leaves the predictor in doubt, in such units, or the name
            of the parameter that says so.
    """

    key: str
    prefix: str
    prior_prefix: str
    level: float
    unit: float
    is_in_units_of_y: bool = False
    has_intercept: bool = True
    noise: float | str = 1.0


class Term(ABC):
    """A formula's term, learned from the training rows. It may serve several linear predictors.

    Attributes:
        name: The name of the term's effects.
        predictors: The table's columns along which to plot the term.
        labels: The names of the columns that the term adds to the fixed ones.
        is_shared: Whether the effects are one whole, as a smooth's are and a group's are not.
        factors: The table's columns that name its groups.
        holds_level: Whether it is shown together with the intercept, as a trend is.
    """

    name: str
    predictors: tuple[str, ...] = ()
    labels: tuple[str, ...] = ()
    is_shared = True
    factors: tuple[str, ...] = ()
    holds_level = False

    @abstractmethod
    def arrays(self, frame: pd.DataFrame, groups: Groups) -> Arrays:
        """The term's arrays at any rows. "fixed" joins the fixed columns, "offset" the offset."""


class EffectsTerm(Term):
    """A term that has random effects."""

    @abstractmethod
    def effects(self, role: Role, priors: Priors, arrays: Arrays, weights: np.ndarray) -> Effects:
        """The term's parameters with their priors, given its arrays at the training rows."""

    @abstractmethod
    def value(self, effects: tf.Tensor, arrays: Arrays) -> tf.Tensor:
        """Graph code for the term's part of the linear predictor."""

    @abstractmethod
    def matrix(self, arrays: Arrays) -> np.ndarray | scipy.sparse.sparray:
        """The term's design matrix: `value` is this matrix times the flattened effects."""

    @abstractmethod
    def at_rows(self, effects: np.ndarray, arrays: Arrays) -> np.ndarray:
        """`value` for some draws, as [draw, row]."""

    def draws_at(self, effects: Effects, draws: Arrays, arrays: Arrays, stream: int | None) -> Nest:
        """The posterior draws of the effects, extended to any new levels in these rows.

        New effects are drawn from the population with the random `stream`, or are 0 if it is None.
        """
        return draws[effects.name]


class CallTerm(Term):
    """A term that is written as a call, such as `s(x, k=8)`. Its class is a row of `TERMS`."""

    def __init__(self, code: str, training: Training) -> None:
        @stateful_transform
        def function(*arguments: Any, _state: Stored = None, **keywords: Any) -> np.ndarray:
            self.state = _state
            return self.evaluate(_state, *arguments, **keywords)

        self.name, self.columns = code, Columns(one_term(code), training, function)

    @abstractmethod
    def evaluate(self, state: dict[str, Stored], *arguments: Any, **keywords: Any) -> np.ndarray:
        """The term's columns, for the call's arguments at some rows.

        `state` is empty at the training rows. Numbers and arrays put there are kept for all others.
        """


class BasisTerm(CallTerm, EffectsTerm):
    """A weighted sum of the columns that `evaluate` gives, with a normal prior on the weights."""

    def __init__(self, code: str, training: Training) -> None:
        super().__init__(code, training)
        self.predictors, self.labels = tuple(self.columns.names), self.unpenalised(self.state)
        self._is_kept = np.ones(len(self.labels), bool)

    def unpenalised(self, state: dict[str, Stored]) -> tuple[str, ...]:
        """The labels of any first columns that are not penalised, and join the fixed ones."""
        return ()

    def keep_lines(self, is_kept: np.ndarray) -> None:
        """Leave out the unpenalised columns that the rest of the formula has already."""
        self._is_kept, self.labels = is_kept, tuple(itertools.compress(self.labels, is_kept))

    def penalty(self, size: int) -> scipy.sparse.sparray:
        """The weights' prior precision at a scale of 1. It must be positive definite."""
        return scipy.sparse.eye_array(size)

    def arrays(self, frame: pd.DataFrame, groups: Groups) -> Arrays:
        lines, basis = np.split(self.columns.read(frame), [len(self._is_kept)], 1)
        return {"fixed": lines[:, self._is_kept], "basis": basis}

    def effects(self, role: Role, priors: Priors, arrays: Arrays, weights: np.ndarray) -> Effects:
        name = f"{role.prefix}{self.name}_scale"
        prior = priors.given(f"{role.prior_prefix}{self.name}_scale", may_be_fixed=True)
        usual = defaults.basis_scale(role.unit)
        scale = Positive(name, prior or priors.default(name, usual), not prior)
        penalty = self.penalty(arrays["basis"].shape[1])
        effects = BasisEffects(role.prefix + self.name, penalty, scale)
        effects.rough_scale = np.array([10**0.5 * role.unit])
        return effects

    def value(self, effects: tf.Tensor, arrays: Arrays) -> tf.Tensor:
        return tf.linalg.matvec(arrays["basis"], effects)

    def matrix(self, arrays: Arrays) -> np.ndarray:
        return arrays["basis"]

    def at_rows(self, effects: np.ndarray, arrays: Arrays) -> np.ndarray:
        return effects @ arrays["basis"].T
