"""Fixed effects: an intercept and coefficients, and an ordinal model's cutpoints."""

import math
from collections.abc import Sequence

import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp

from tfbayes.annotations import Distribution, Nest, Values
from tfbayes.formulas.coordinates import blocks
from tfbayes.formulas.coordinates.blocks import Block, FixedNames, join_fixed, split_fixed
from tfbayes.formulas.parameters import priors
from tfbayes.formulas.parameters.component import Component, Estimates
from tfbayes.ops import random

tfd = tfp.distributions


class Coefficients(Component):
    """An intercept and coefficients. The "centred vector" has the intercept at the mean row.

    Args:
        centre: The mean row. Like `default`, it may be tensors.
        default: The means and sds of independent normals on the centred vector.
        given: The user's priors, each with the places of its entries among the intercept and the
            coefficients. Such a prior is on the intercept itself, not on the centred one.
    """

    def __init__(
        self,
        names: FixedNames,
        labels: list[str],
        centre: Nest,
        default: tuple[Nest, Nest],
        given: Sequence[tuple[np.ndarray, Distribution]] = (),
    ) -> None:
        self.names, self.centre, self._default, self._given = names, centre, default, given
        intercept, coefficients = names
        self.name = coefficients or intercept or ""
        self.shapes = {k: v for k, v in zip(names, [(), (len(labels),)], strict=True) if k}
        self.axes = {coefficients: [labels]} if coefficients else {}
        self._labels = [*filter(None, [intercept]), *(f"{coefficients}[{k}]" for k in labels)]
        taken = [place for places, _ in given for place in places]
        self._is_default = 1.0 - np.isin(np.arange(len(self._labels)), taken)
        constraints = ((places, priors.constraint(prior)) for places, prior in given)
        self.bounds = [(places, each) for places, each in constraints if each is not None]

    def at_centre(self, values: Values) -> Nest:
        """What the coefficients add to the predictor at the mean row."""
        return tf.reduce_sum(values[self.names[1]] * self.centre, -1) if self.names[1] else 0.0

    def predictor(self, values: Values, centred_x: tf.Tensor) -> Nest:
        intercept, coefficients = self.names
        height = self.at_centre(values) + (values[intercept] if intercept else 0.0)
        return height + (tf.linalg.matvec(centred_x, values[coefficients]) if coefficients else 0.0)

    def _shifted(self, values: Values, sign: float) -> Values:
        name = self.names[0]
        return values | {name: values[name] + sign * self.at_centre(values)} if name else values

    def log_prior(self, values: Values) -> tf.Tensor:
        means, sds = self._default
        scores = (join_fixed(self.names, self._shifted(values, 1)) - means) / sds
        terms = 0.5 * tf.square(scores) + tf.math.log(sds * math.sqrt(2 * math.pi))
        total = -tf.reduce_sum(terms * self._is_default)
        for places, prior in self._given:
            own = tf.gather(join_fixed(self.names, values), places)
            total += tf.reduce_sum(prior.log_prob(own))
        return total

    def sample_prior(self, count: int, seed: tf.Tensor, earlier: Values) -> Values:
        first, *others = random.split(seed, len(self._given) + 1)
        means, sds = self._default
        vector = means + sds * random.normal([count, len(self._labels)], first, tf.float64)
        for (places, prior), own in zip(self._given, others, strict=True):
            drawn = priors.draw(prior, count, places.shape, own)
            vector = blocks.with_entries(vector, places, drawn)
        return self._shifted(split_fixed(self.names, vector), -self._is_default[:1].sum())

    def describe(self) -> dict[str, str]:
        pairs = zip(*self._default, strict=True)
        texts = [f"Normal(loc={mean:.3g}, scale={sd:.3g})" for mean, sd in pairs]
        texts[0] += " at the predictors' means" if all(self.names) else ""
        for places, prior in self._given:
            texts = [priors.describe(prior) if at in places else k for at, k in enumerate(texts)]
        return dict(zip(self._labels, texts, strict=True))

    def rough_prior(self) -> tuple[np.ndarray, np.ndarray]:
        """The means and precisions of independent normals on the centred vector."""
        means, sds = map(np.array, self._default)
        for places, prior in self._given:
            if isinstance(prior, tfd.Normal) and not (self.names[0] and 0 in places):
                means[places], sds[places] = prior.mean(), prior.stddev()
        return means, sds**-2.0

    def uncentring(self, sign: float = 1) -> np.ndarray:
        """The matrix from the centred vector to the intercept and coefficients, or back for -1."""
        matrix = np.eye(len(self._labels))
        matrix[0, 1:] = -sign * self.centre if self.names[0] else 0
        return matrix

    def block(self, estimates: Estimates) -> Block:
        # Factored while it is centred, where it is far better conditioned.
        root = self.uncentring() @ np.linalg.cholesky(estimates[self.name]["covariance"])
        root = np.diag(np.linalg.norm(root, axis=1)) if self.bounds else root
        origin = self.uncentring() @ estimates[self.name]["mean"]
        for places, bijector in self.bounds:
            root[places, places], origin[places] = 1, priors.inside(bijector, origin[places])
        return blocks.Affine(self.names, origin, root, self.bounds)

    def natural_block(self, estimates: Estimates) -> Block:
        return blocks.Affine(self.names, np.zeros(len(self._labels)), self.uncentring(), [])


class Cutpoints(Component):
    """Ordered cutpoints. The default prior is relative to the predictor at the mean row."""

    name = "cutpoints"

    def __init__(
        self, classes: list, fixed: Coefficients | None, prior: Distribution, is_default: bool
    ) -> None:
        self._fixed, self._prior, self._is_default = fixed, prior, is_default
        self.shapes = {self.name: (len(classes) - 1,)}
        self.axes = {self.name: [[f"{a}|{b}" for a, b in zip(classes, classes[1:], strict=False)]]}

    def _shift(self, values: Values) -> Nest:
        return self._fixed.at_centre(values)[..., None] if self._fixed and self._is_default else 0.0

    def log_prior(self, values: Values) -> tf.Tensor:
        orders = math.lgamma(self.shapes[self.name][0] + 1)
        return tf.reduce_sum(self._prior.log_prob(values[self.name] - self._shift(values))) + orders

    def sample_prior(self, count: int, seed: tf.Tensor, earlier: Values) -> Values:
        own = tf.sort(priors.draw(self._prior, count, self.shapes[self.name], seed), -1)
        return {self.name: own + self._shift(earlier)}

    def describe(self) -> dict[str, str]:
        where = " at the predictors' means" if self._is_default else ""
        return {self.name: f"{priors.describe(self._prior)}{where}, in order"}

    def block(self, estimates: Estimates) -> Block:
        value, unit = estimates[self.name]["value"], float(estimates[self.name]["unit"])
        origin, fixed = np.r_[value[:1], np.log(np.diff(value))], self._fixed
        name, centre = (fixed.name, fixed.centre) if fixed else (None, np.zeros(0))
        return blocks.Increasing(self.name, name, centre, origin, unit)
