"""Fixed effects: an intercept and coefficients, and an ordinal model's cutpoints."""

import itertools
import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp

from tfbayes.annotations import Distribution, Nest, Values
from tfbayes.formulas.coordinates import blocks
from tfbayes.formulas.coordinates.blocks import Block, FixedNames, join_fixed, split_fixed
from tfbayes.formulas.parameters import conflict, priors
from tfbayes.formulas.parameters.component import Component, Estimates
from tfbayes.ops import random

tfd = tfp.distributions


class Coefficients(Component):
    """An intercept and coefficients. The "centred vector" has the intercept at the mean row.

    Args:
        centre: The mean row. Like `default`, it may be tensors.
        default: The means and sds of normals on the centred vector.
        mixing: An upper triangular matrix that takes those normals' standard scores to
            independent ones, or None if they are that already.
        given: The user's priors, each with the places of its entries among the intercept and the
            coefficients. Such a prior is on the intercept itself, not on the centred one. The
            other entries have the default prior, conditional on these.
    """

    def __init__(
        self,
        names: FixedNames,
        labels: list[str],
        centre: Nest,
        default: tuple[Nest, Nest],
        mixing: Nest = None,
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
        self._mixing = mixing
        if mixing is not None and taken:
            # The first rows of this factor give the default entries' scores, given the others.
            order, self._mixing = np.argsort(-self._is_default, stable=True), 0 * mixing
            self._mixing[np.ix_(order, order)] = np.linalg.qr(mixing[:, order], "r")
        constraints = ((places, priors.constraint(prior)) for places, prior in given)
        self.bounds = [(places, each) for places, each in constraints if each is not None]

    @property
    def components(self) -> list[Component]:
        return [self]

    def in_pilot(self, num_rows: int) -> np.ndarray:
        """The places of the entries that the pilot fit learns. It leaves any others at 0."""
        return np.arange(len(self._labels))

    def at_centre(self, values: Values) -> Nest:
        """What the coefficients add to the predictor at the mean row."""
        return blocks.at_centre(self.names, values, self.centre)

    def predictor(self, values: Values, centred_x: tf.Tensor) -> Nest:
        intercept, coefficients = self.names
        height = self.at_centre(values) + (values[intercept] if intercept else 0.0)
        return height + (tf.linalg.matvec(centred_x, values[coefficients]) if coefficients else 0.0)

    def _shifted(self, values: Values, sign: float) -> Values:
        return blocks.shifted(self.names, values, self.centre, sign)

    def centred(self, values: Values) -> np.ndarray:
        return self.uncentring(-1) @ join_fixed(self.names, values).numpy()

    def allows(self, centred: np.ndarray) -> bool:
        """Whether a centred vector is within the bounds of the user's priors."""
        own = self.uncentring() @ centred
        return all(np.isfinite(bijector.inverse(own[at])).all() for at, bijector in self.bounds)

    def _scores(self, values: Values) -> tf.Tensor:
        """Entries that are standard normal under the default prior, where that applies."""
        means, sds = self._default
        scores = (join_fixed(self.names, self._shifted(values, 1)) - means) / sds
        return scores if self._mixing is None else tf.linalg.matvec(self._mixing, scores)

    def log_prior(self, values: Values) -> tf.Tensor:
        sds = self._default[1]
        sds = sds if self._mixing is None else sds / tf.abs(tf.linalg.diag_part(self._mixing))
        terms = 0.5 * tf.square(self._scores(values)) + tf.math.log(sds * math.sqrt(2 * math.pi))
        total = -tf.reduce_sum(terms * self._is_default)
        for places, prior in self._given:
            own = tf.gather(join_fixed(self.names, values), places)
            total += tf.reduce_sum(prior.log_prob(own))
        return total

    def sample_prior(self, count: int, seed: tf.Tensor, earlier: Values) -> Values:
        first, *others = random.split(seed, len(self._given) + 1)
        means, sds = self._default
        noise = random.normal([count, len(self._labels)], first, tf.float64)
        vector = means + sds * noise
        for (places, prior), own in zip(self._given, others, strict=True):
            drawn = priors.draw(prior, count, places.shape, own)
            vector = blocks.with_entries(vector, places, drawn)
        if self._mixing is not None:
            is_default = self._is_default > 0
            matrix = tf.where(is_default[:, None], self._mixing, np.eye(len(is_default)))
            scores = tf.linalg.solve(matrix, tf.transpose((vector - means) / sds))
            vector = tf.where(is_default, means + sds * tf.transpose(scores), vector)
        return self._shifted(split_fixed(self.names, vector), -self._is_default[:1].sum())

    def describe(self) -> dict[str, str]:
        pairs = zip(self._default[0], self._marginal_sds, strict=True)
        texts = [f"Normal(loc={mean:.3g}, scale={sd:.3g})" for mean, sd in pairs]
        texts[0] += " at the predictors' means" if all(self.names) else ""
        for places, prior in self._given:
            texts = [priors.describe(prior) if at in places else k for at, k in enumerate(texts)]
        return dict(zip(self._labels, texts, strict=True))

    @property
    def is_normal(self) -> bool:
        return all(isinstance(prior, tfd.Normal) for _, prior in self._given)

    @property
    def is_mixed(self) -> bool:
        """Whether the default prior ties any coefficients together."""
        return self._mixing is not None and bool(self._is_default[bool(self.names[0]) :].any())

    @cached_property
    def _marginal_sds(self) -> np.ndarray:
        sds, mixing = np.array(self._default[1]), self._mixing
        return sds if mixing is None else sds * np.linalg.norm(np.linalg.inv(mixing), axis=1)

    def pulls(self, draws: Values) -> list[conflict.Pull]:
        if not (is_default := self._is_default > 0).any():
            return []
        scores = self._scores({name: tf.constant(draws[name]) for name in self.shapes}).numpy()
        texts = dict(itertools.compress(self.describe().items(), is_default))
        return conflict.of_normal(scores[:, is_default], texts)

    @cached_property
    def rough_prior(self) -> tuple[np.ndarray, np.ndarray]:
        """A normal on the centred vector: its mean, and R such that R'R is its precision."""
        return self.as_normal(with_intercept=True)

    def as_normal(self, with_intercept: bool) -> tuple[np.ndarray, np.ndarray]:
        """`rough_prior`. The pilot of earlier files left out the user's prior on the intercept."""
        (means, sds), wide = map(np.array, self._default), self._marginal_sds.copy()
        moves, rows = np.zeros(len(means)), np.eye(len(means))
        for places, prior in self._given:
            if isinstance(prior, tfd.Normal) and (
                with_intercept or not (self.names[0] and 0 in places)
            ):
                moves[places], wide[places] = prior.mean() - means[places], prior.stddev()
                rows[places] = self.uncentring()[places]
        mixing = np.eye(len(sds)) if self._mixing is None else self._mixing
        root = np.where(self._is_default[:, None], mixing / sds, rows / wide[:, None])
        return means + (np.linalg.solve(root, moves / wide) if moves.any() else 0), root

    def uncentring(self, sign: float = 1) -> np.ndarray:
        """The matrix from the centred vector to the intercept and coefficients, or back for -1."""
        matrix = np.eye(len(self._labels))
        matrix[0, 1:] = -sign * self.centre if self.names[0] else 0
        return matrix

    def block(self, estimates: Estimates) -> Block:
        own = estimates[self.name]
        # Earlier files hold the covariance, and not its root.
        root = own["root"] if "root" in own else np.linalg.cholesky(own["covariance"])
        root = self.uncentring() @ root
        root = np.diag(np.linalg.norm(root, axis=1)) if self.bounds else root
        origin = self.uncentring() @ own["mean"]
        if "saturated" in own and not self.bounds:
            return blocks.Saturated(self.names, origin, root, [], **own["saturated"])
        for places, bijector in self.bounds:
            origin[places], sds = priors.inside(bijector, origin[places]), root[places, places]
            slopes = np.exp(bijector.forward_log_det_jacobian(origin[places], 1) / len(places))
            root[places, places] = np.minimum(sds / slopes, 1) if own.get("is_narrow") else 1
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

    def pulls(self, draws: Values) -> list[conflict.Pull]:
        if not (self._is_default and isinstance(self._prior, tfd.Normal)):
            return []
        scores = (draws[self.name] - self._shift(draws) - self._prior.loc) / self._prior.scale
        labels = [f"{self.name}[{each}]" for each in self.axes[self.name][0] or ()]
        return conflict.of_normal(scores.numpy(), dict.fromkeys(labels, self.describe()[self.name]))

    def block(self, estimates: Estimates) -> Block:
        value, unit = estimates[self.name]["value"], float(estimates[self.name]["unit"])
        origin, fixed = np.r_[value[:1], np.log(np.diff(value))], self._fixed
        name, centre = (fixed.name, fixed.centre) if fixed else (None, np.zeros(0))
        return blocks.Increasing(self.name, name, centre, origin, unit)
