"""`(terms | factor)`: effects that vary by the levels of a grouping factor."""

from typing import NamedTuple

import numpy as np
import pandas as pd
import scipy.sparse
import tensorflow as tf

from tfbayes.annotations import Nest
from tfbayes.data.table import require_columns
from tfbayes.errors import ModelError
from tfbayes.formulas.coordinates import small
from tfbayes.formulas.expressions.limits import MOST_GROUP_TERMS, refuse_continuous
from tfbayes.formulas.expressions.variable import Training
from tfbayes.formulas.parameters import defaults
from tfbayes.formulas.parameters.component import CorrelationMatrix, OrthogonalCovariance, Positive
from tfbayes.formulas.parameters.effects import Effects, GroupEffects
from tfbayes.formulas.parameters.priors import Priors
from tfbayes.formulas.terms.columns import Columns, Terms
from tfbayes.formulas.terms.dependent.related import Related, Relatedness
from tfbayes.formulas.terms.levels import Levels
from tfbayes.formulas.terms.term import Arrays, EffectsTerm, Role
from tfbayes.prediction.predictor import Groups

_INTERCEPT, _LEFT_OUT = "intercept", "(a new group)"


class GroupSyntax(NamedTuple):
    """One `(terms | factor)` as parsed, where the factor is one or more columns."""

    terms: Terms
    factor: tuple[str, ...]
    is_correlated: bool


class Group(EffectsTerm):
    """All the terms that vary by one factor.

    The arrays are the levels' "codes", and the "terms" unless there is only an intercept. A new
    group has a code past those of the training data, and a hash of its label in "labels".
    """

    def __init__(self, parts: list[GroupSyntax], training: Training) -> None:
        self.factors, self.name = parts[0].factor, ":".join(parts[0].factor)
        self.is_shared = self.name in training.covariances
        self._columns = [Columns(part.terms, training) for part in parts]
        labels = [[_INTERCEPT] * each.has_intercept + each.labels for each in self._columns]
        self._terms = [label for each in labels for label in each]
        if len(set(self._terms)) < len(self._terms) or not all(labels):
            raise ModelError(
                f"The terms that vary by '{self.name}' are {labels}, but each must come once. "
                "Write (0 + x | g) for a slope without an intercept."
            )
        if len(self._terms) > MOST_GROUP_TERMS:
            raise ModelError(
                f"{len(self._terms):,} terms vary by '{self.name}', past the limit of "
                f"{MOST_GROUP_TERMS}. For the levels of a category a, write (1 | {self.name}:a)."
            )
        # The sizes of the runs of terms that are correlated with one another.
        pairs = zip(parts, map(len, labels), strict=True)
        self._runs = [k for part, n in pairs for k in ([n] if part.is_correlated else [1] * n)]
        self._related = None
        if self.is_shared:
            self._related = Relatedness(self.name, training.covariances[self.name])
        table = training.frame[[*self.factors]]
        self._levels = self._related.levels if self._related else Levels(table)
        self._size = len(self._levels.labels)
        if self._size < 2:
            fault = f"'{self.name}' has one level, so nothing can vary by it."
            raise ModelError(f"{fault} Leave it out.")
        for place, name in enumerate(self.factors):
            if training.frame[name].dtype != "category":
                levels = self._levels.keys.unique(place).tolist()
                refuse_continuous(f"The group '{name}'", levels, len(training.frame), True)
        self._known_columns = {*training.frame.columns, *training.unused, "trials", "known_sd"}

    def arrays(self, frame: pd.DataFrame, groups: Groups) -> Arrays:
        ones = np.ones((len(frame), 1))
        parts = [np.c_[ones[:, : int(k.has_intercept)], k.read(frame)] for k in self._columns]
        arrays = {} if self._terms == [_INTERCEPT] else {"terms": np.concatenate(parts, 1)}
        if groups == "none":
            return arrays | {"codes": np.full(len(frame), self._size, np.int32)}
        frame = self._with_every_factor(frame) if groups == "new" else frame
        require_columns(frame, self.factors)
        if self._related:
            fault = "a level that its covariance does not have"
            remedy = "Spell it as the covariance does, or give it a row and a column there."
            return arrays | {"codes": self._levels.known(frame[[*self.factors]], fault, remedy)}
        arrays["codes"], labels = self._levels.find(frame[[*self.factors]], groups == "new")
        return arrays | ({"labels": labels} if groups == "new" else {})

    def _with_every_factor(self, frame: pd.DataFrame) -> pd.DataFrame:
        """A column that is left out is one new group, unless it may be there by another name."""
        absent = [name for name in self.factors if name not in frame]
        others = [name for name in frame if name not in self._known_columns]
        others += [name for name in frame.index.names if name in absent]
        if absent and others:
            raise ModelError(
                f"Column '{absent[0]}' is missing, and x has {others}, which were not columns of "
                f"the data. Give it a column '{absent[0]}', with a new label for each new group."
            )
        return frame.assign(**dict.fromkeys(absent, _LEFT_OUT))

    def effects(self, role: Role, priors: Priors, arrays: Arrays, weights: np.ndarray) -> Effects:
        if self._related:  # The scale multiplies a covariance that may be in any units.
            role = role._replace(unit=role.unit / self._related.variance**0.5)
        name, asked = role.prefix + self.name, role.prior_prefix + self.name
        count, terms = len(self._terms), _terms_of(arrays)
        given = priors.given(f"{asked}_scale", (count,), may_be_fixed=True)
        is_correlated, scale_name = max(self._runs) > 1, f"{name}_scale"
        lkj = priors.given(f"{asked}_correlation", (count, count)) if is_correlated else None
        # The user's prior on either is on the terms as they are, so the other's must be too.
        mixing, correlation = None, None
        if is_correlated and not (given or lkj):
            mixing = priors.mixing(
                scale_name, lambda: defaults.group_mixing(terms, weights, self._runs)
            )
        is_mixed = (np.repeat(self._runs, self._runs) > 1) & (mixing is not None)
        usual = defaults.group_scale(role.unit, terms, weights, is_mixed)
        prior = given or priors.default(scale_name, usual)
        scale = Positive(scale_name, prior, not given, self._terms)
        if is_correlated:
            prior = lkj or priors.default(f"{name}_correlation", defaults.correlation(count))
            correlation = CorrelationMatrix(f"{name}_correlation", self._terms, self._runs, prior)
        effects = GroupEffects(name, self._levels.labels, scale, correlation)
        if correlation and mixing is not None:
            effects.covariance = OrthogonalCovariance(scale, correlation, mixing)
        squares = np.square(terms).mean(0)
        effects.rough_scale = role.unit / np.sqrt(np.where((squares > 0) & ~is_mixed, squares, 1))
        return Related(effects, self._related) if self._related else effects

    def value(self, effects: tf.Tensor, arrays: Arrays) -> tf.Tensor:
        own = [tf.gather(each, arrays["codes"]) for each in tf.unstack(effects, axis=-1)]
        if "terms" not in arrays:
            return own[0]
        return small.times([own], tf.unstack(arrays["terms"], axis=1))[0]

    def matrix(self, arrays: Arrays) -> scipy.sparse.sparray:
        count, width = (terms := _terms_of(arrays)).shape
        places = width * arrays["codes"][:, None] + np.arange(width)
        entries = terms.ravel(), (np.arange(count).repeat(width), places.ravel())
        return scipy.sparse.csr_array(entries, (count, self._size * width))

    def at_rows(self, effects: np.ndarray, arrays: Arrays) -> np.ndarray:
        return np.vecdot(effects[:, arrays["codes"]], _terms_of(arrays))

    def draws_at(self, effects: Effects, draws: Arrays, arrays: Arrays, stream: int | None) -> Nest:
        known, new = draws[effects.name], arrays["codes"] - self._size
        if new.max() < 0:
            return known
        if not isinstance(effects, GroupEffects):  # Related levels are all known, or all 0.
            return np.pad(known, [(0, 0), (0, 1), (0, 0)])
        # A group's noise comes from its label, so it is the same in every part of the rows.
        labels = arrays.get("labels", np.zeros(len(new), int))
        noise = np.zeros((len(self._terms), len(known), new.max() + 1))
        for code, row in zip(*np.unique(new, return_index=True), strict=True):
            if code >= 0 and stream is not None:
                rng = np.random.default_rng([stream, labels[row]])
                noise[..., code] = rng.standard_normal(noise.shape[:2])
        drawn = effects.from_noise(tf.nest.map_structure(tf.constant, draws), tf.constant(noise))
        return np.concatenate([known, drawn], 1)


def _terms_of(arrays: Arrays) -> np.ndarray:
    return arrays.get("terms", np.ones((len(arrays["codes"]), 1)))
