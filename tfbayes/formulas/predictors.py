"""`Predictor`: one linear predictor of a regression, with its parameters and default priors."""

from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp

from tfbayes.formulas.parameters.correlation import Correlation
from tfbayes.formulas.parameters.effects import Effects
from tfbayes.formulas.parameters.fixed import Fixed
from tfbayes.formulas.parameters.part import Part, Positive
from tfbayes.formulas.parameters.priors import Priors
from tfbayes.formulas.terms.design import Design, Grouping
from tfbayes.models.layout import Values

tfd = tfp.distributions

# Default priors, in units of a large change in the predictor for one sd of a column: for the
# coefficients of a response in its own units, and behind a link; for a group's sd; and for a
# smooth's, whose columns are mostly their slowest waves.
_WEAK, _WEAK_BEHIND_A_LINK, _GROUP_SD, _SMOOTH_SD = 10.0, 5.0, 2.5, 10.0


class Role(NamedTuple):
    """What a predictor is for.

    Attributes:
        key: Starts the names of its arrays in `x`.
        prefix: Starts the names of its parameters, and `prior_prefix` those of their priors.
        level: Its typical value, and `unit` the size of a large change in it.
    """

    key: str
    prefix: str
    prior_prefix: str
    level: float
    unit: float
    is_in_units_of_y: bool = False
    has_intercept: bool = True


class Predictor:
    """Its `parts` are in the order in which they depend on one another."""

    def __init__(self, design: Design, role: Role, weights: np.ndarray, priors: Priors) -> None:
        self.design, self.role, self._weights, self._priors = design, role, weights, priors
        self.has_intercept = design.has_intercept and role.has_intercept
        self.fixed = self._fixed() if self.has_intercept or design.labels else None
        self.parts: list[Part] = [self.fixed] if self.fixed else []
        self.effects = [
            *map(self._of_group, design.groupings),
            *map(self._of_smooth, design.smooths),
        ]

    def __call__(self, values: Values, x: dict[str, tf.Tensor]) -> tf.Tensor:
        key = self.role.key
        terms = [each.predictor(values, x) for each in self.effects]
        terms += [self.fixed.predictor(values, x[f"{key}fixed"])] if self.fixed else []
        terms += [x[f"{key}offset"]] if f"{key}offset" in x else []
        return tf.broadcast_to(sum(terms, np.float64(0)), x[f"{key}fixed"].shape[:1])

    def fixed_matrix(self, x: Any = None) -> np.ndarray:
        """The columns for the fixed vector, at the rows `x` or else at the table's."""
        columns = self.design.arrays["fixed"] if x is None else x[f"{self.role.key}fixed"]
        return np.c_[np.ones((len(columns), int(self.has_intercept))), columns]

    def array_of(self, effects: Effects, kind: str, x: Any = None) -> Any:
        """The same rows' "codes", "terms" or "basis". Terms of 1 are written out."""
        if x is not None:
            return x.get(f"{effects.key} {kind}", np.ones((len(x[f"{self.role.key}fixed"]), 1)))
        ones = np.ones((len(self._weights), 1))
        return self.design.arrays.get(f"{effects.key.removeprefix(self.role.key)} {kind}", ones)

    def _size(self, columns: np.ndarray, centred: bool) -> np.ndarray:
        """Each column's sd or, if it is constant or not `centred`, its root mean square."""
        mean, square = (
            self._weights @ each / self._weights.sum() for each in (columns, columns**2)
        )
        variance = self._weights @ (columns - mean * centred) ** 2 / self._weights.sum()
        return np.sqrt(
            np.where(variance > 1e-20 * square, variance, np.where(square > 0, square, 1))
        )

    def _fixed(self) -> Fixed:
        role, design, first = self.role, self.design, int(self.has_intercept)
        offset = np.average(design.arrays.get("offset", 0 * self._weights), weights=self._weights)
        level = role.level - offset
        # Without an intercept, the coefficients must reach the level too.
        unit = role.unit if design.has_intercept else np.hypot(role.unit, level)
        width = unit * (_WEAK if role.is_in_units_of_y else _WEAK_BEHIND_A_LINK)
        sds = width / np.r_[[1.0] * first, self._size(design.arrays["fixed"], False)]
        means = np.r_[[level] * first, np.zeros(len(design.labels))]
        name, given = f"{role.prior_prefix}coefficients", []
        if first and (prior := self._priors.get(f"{role.prior_prefix}intercept")):
            given.append((np.array([0]), prior))
        rest = []
        for place, label in enumerate(design.labels, first):
            if prior := self._priors.get(f"{name}[{label}]"):
                given.append((np.array([place]), prior))
            else:
                rest.append(place)
        if rest and (prior := self._priors.get(name, (len(rest),))):
            given.append((np.array(rest), prior))
        names = (f"{role.prefix}intercept" if first else None, f"{role.prefix}coefficients")
        return Fixed(names, design.labels, design.centre, (means, sds), given)

    def _of_group(self, grouping: Grouping) -> Effects:
        role, terms, name = self.role, grouping.terms, self.role.prefix + grouping.name
        columns = self.design.arrays.get(f"{grouping.name} terms", np.ones((len(self._weights), 1)))
        # An intercept far from the data varies with the slopes.
        size = self._size(columns, True)
        reach = np.where(
            np.ptp(columns, 0) == 0, np.linalg.norm(self._size(columns, False) / size), 1
        )
        default = tfd.HalfNormal(_GROUP_SD * role.unit * reach / size)
        asked = role.prior_prefix + grouping.name
        scale = Positive(
            f"{name}_scale", self._priors.get(f"{asked}_scale", (len(terms),), default), terms
        )
        correlation = None
        if max(grouping.blocks) > 1:
            prior = self._priors.get(f"{asked}_correlation", (len(terms),) * 2)
            correlation = Correlation(f"{name}_correlation", terms, grouping.blocks, prior)
        axes = [grouping.levels, terms]
        return self._added(
            Effects(name, role.key + grouping.name, axes, scale, correlation, self.fixed),
            correlation,
        )

    def _of_smooth(self, code: str) -> Effects:
        role, size = self.role, self.design.arrays[f"{code} basis"].shape[1]
        default = tfd.HalfStudentT(np.float64(3), 0, _SMOOTH_SD * role.unit)
        prior = self._priors.get(f"{role.prior_prefix}{code}_scale", (), default)
        scale = Positive(f"{role.prefix}{code}_scale", prior)
        return self._added(
            Effects(role.prefix + code, role.key + code, size, scale, None, self.fixed), None
        )

    def _added(self, effects: Effects, correlation: Correlation | None) -> Effects:
        self.parts += [each for each in (effects.scale, correlation, effects) if each]
        return effects
