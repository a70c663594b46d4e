"""`LinearPredictor`: a design with its parameters, for the response or an auxiliary parameter."""

import numpy as np
import tensorflow as tf

from tfbayes.annotations import Nest, Values
from tfbayes.formulas.parameters import defaults
from tfbayes.formulas.parameters.component import Component
from tfbayes.formulas.parameters.effects import Effects
from tfbayes.formulas.parameters.fixed import Coefficients
from tfbayes.formulas.parameters.priors import Priors
from tfbayes.formulas.shrinkage.coefficients import ShrunkCoefficients, horseshoe_scales
from tfbayes.formulas.terms.design import Design
from tfbayes.formulas.terms.term import Arrays, EffectsTerm, Role, Term


class LinearPredictor:
    """A formula's terms with their parameters. Methods take `x`, the arrays of all the designs.

    Attributes:
        effects: The random effects of each term that has any.
        components: The parameters, in the order in which they depend on one another.
    """

    def __init__(
        self, design: Design, role: Role, priors: Priors, x: Arrays, weights: np.ndarray
    ) -> None:
        self.design, self.role = design, role
        self.has_intercept = design.has_intercept and role.has_intercept
        has_fixed = self.has_intercept or design.labels
        self.fixed = self._coefficients(priors, x, weights) if has_fixed else None
        self.components: list[Component] = self.fixed.components if self.fixed else []
        self.effects: dict[EffectsTerm, Effects] = {}
        for term in design.terms:
            if isinstance(term, EffectsTerm):
                own_role = role._replace(has_intercept=design.has_intercept)
                effects = term.effects(own_role, priors, self.own(term, x), weights)
                effects.fixed = self.fixed
                self.effects[term] = effects
                self.components += effects.components

    def own(self, term: Term, x: Arrays) -> Arrays:
        """One term's arrays, without the prefix that `x` gives their names."""
        prefix = self.role.key + term.name
        parts = ((key.rpartition(" "), value) for key, value in x.items())
        return {name: value for (owner, _, name), value in parts if owner == prefix}

    def offset(self, x: Arrays) -> Nest:
        return x.get(f"{self.role.key}offset", np.float64(0))

    def fixed_matrix(self, x: Arrays) -> np.ndarray:
        """The design matrix of the centred vector of coefficients."""
        columns = x[f"{self.role.key}fixed"]
        return np.c_[np.ones((len(columns), int(self.has_intercept))), columns]

    def __call__(self, values: Values, x: Arrays) -> tf.Tensor:
        columns = x[f"{self.role.key}fixed"]
        parts = [k.value(values[each.name], self.own(k, x)) for k, each in self.effects.items()]
        parts += [self.fixed.predictor(values, columns)] if self.fixed else []
        return tf.broadcast_to(sum(parts, self.offset(x)), columns.shape[:1])

    def by_term(self, draws: Values, x: Arrays) -> Values:
        """What each term adds, as [draw, row]. A trend has the intercept, a smooth its line."""
        design, columns = self.design, x[f"{self.role.key}fixed"]
        found: Values = {}
        zero = np.zeros((len(next(iter(draws.values()))), len(columns)))
        intercept, name = self.fixed.names if self.fixed else (None, None)
        level = next((each.name for each in design.terms if each.holds_level), "intercept")
        parts = [(level, draws[intercept][:, None])] if intercept else []
        for owner in dict.fromkeys(design.owners):
            own = np.equal(design.owners, owner)
            coefficients, origins = draws[name or ""][:, own], design.origins[own]
            parts.append((level, coefficients @ origins[:, None]))
            parts.append((owner, coefficients @ (columns[:, own] + design.centre[own] - origins).T))
        for term, each in self.effects.items():
            parts.append((term.name, term.at_rows(draws[each.name], self.own(term, x))))
        for owner, part in parts + [("offset", self.offset(x))] * (f"{self.role.key}offset" in x):
            found[self.role.prefix + owner] = found.get(self.role.prefix + owner, zero) + part
        return found

    def _coefficients(self, priors: Priors, x: Arrays, weights: np.ndarray) -> Coefficients:
        role, labels, first = self.role, self.design.labels, int(self.has_intercept)
        given, rest, asked = [], [], f"{role.prior_prefix}coefficients"
        if first and (prior := priors.given(f"{role.prior_prefix}intercept")):
            given.append((np.array([0]), prior))
        for place, label in enumerate(labels, first):
            if prior := priors.given(f"{asked}[{label}]"):
                given.append((np.array([place]), prior))
            else:
                rest.append(place)
        horseshoe = priors.horseshoe(asked) if rest else None
        if rest and not horseshoe and (prior := priors.given(asked, (len(rest),))):
            given.append((np.array(rest), prior))

        level = role.level - np.average(self.offset(x) + 0 * weights, weights=weights)
        # Without an intercept, the coefficients must reach the level too.
        unit = role.unit if self.design.has_intercept else np.hypot(role.unit, level)
        width = unit * (defaults.WEAK if role.is_in_units_of_y else defaults.WEAK_BEHIND_A_LINK)
        name, columns = f"{role.prefix}coefficients", x[f"{role.key}fixed"]
        # An ordinal model's columns are centred too, since its cutpoints act as the intercept.
        columns, is_centred = columns + self.design.centre, self.design.has_intercept
        design = columns, weights, bool(first), is_centred
        mixing = None if horseshoe else priors.mixing(name, lambda: defaults.mixing(*design))
        usual = priors.default(name, defaults.coefficients(level, width, *design))
        names = f"{role.prefix}intercept" if first else None, name if labels else None
        numbers = usual.loc.numpy(), usual.scale.numpy()
        arguments = names, labels, self.design.centre, numbers, mixing, given
        if not horseshoe:
            return Coefficients(*arguments)
        places, shrunk = np.array(rest), [labels[place - first] for place in rest]
        scales = horseshoe_scales(horseshoe, role, shrunk, weights.sum(), priors)
        sizes = numbers[1][places] * unit / width
        return ShrunkCoefficients(*arguments, places=places, sizes=sizes, scales=scales)
