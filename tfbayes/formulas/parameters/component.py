"""`Component`: some parameters of a regression that share a prior."""

from abc import ABC, abstractmethod
from functools import cached_property
from typing import Self

import numpy as np
import scipy.special
import tensorflow as tf
import tensorflow_probability as tfp

from tfbayes.annotations import Distribution, Nest, Stored, Values
from tfbayes.errors import ModelError
from tfbayes.formulas.coordinates import blocks, small
from tfbayes.formulas.coordinates.blocks import Block, Elementwise, PartialCorrelations
from tfbayes.formulas.coordinates.constant import Constant
from tfbayes.formulas.parameters import conflict, priors
from tfbayes.ops import random

tfd = tfp.distributions

_RANGES = {"identity": (-np.inf, np.inf), "log": (0, np.inf), "logit": (0, 1)}

# What the pilot fit found: by the name of a component, its arrays by name.
Estimates = dict[str, Stored]


class Component(ABC):
    """Parameters with one prior. Values may have batch axes, but `log_prior` takes one point.

    Attributes:
        shapes: The shapes of the parameters, by name.
        axes: For each parameter that has labels, the labels along each axis.
        guess: Its estimate, if the pilot fit makes none.
    """

    guess: Stored = None
    name: str
    shapes: dict[str, tuple[int, ...]]
    axes: dict[str, list[list[str] | None]]

    @cached_property
    def free_shapes(self) -> dict[str, tuple[int, ...]]:
        """The shapes of the unconstrained coordinates."""
        return self.shapes

    @abstractmethod
    def log_prior(self, values: Values) -> tf.Tensor: ...

    @abstractmethod
    def sample_prior(self, count: int, seed: tf.Tensor, earlier: Values) -> Values: ...

    @abstractmethod
    def describe(self) -> dict[str, str]:
        """The priors as text, by parameter."""

    @abstractmethod
    def block(self, estimates: Estimates) -> Block:
        """The reparameterisation under which the pilot fit is about standard normal."""

    def natural_block(self, estimates: Estimates) -> Block:
        """The coordinates for Laplace's method, in which the predictors are linear."""
        return self.block(estimates)

    def estimate(self, values: Values) -> np.ndarray:
        """The "value" of an estimate under which its `block` is 0 at these `values`."""
        return values[self.name]

    def pulls(self, draws: Values) -> list[conflict.Pull]:
        """How far any default prior moves these parameters, from draws with one leading axis."""
        return []


class Positive(Component):
    """A scale, a shape or a probability, with one entry for each of any `labels`.

    Attributes:
        fixed: Its value, if the user gave a number for its prior.
    """

    fixed: np.ndarray | None = None

    def __init__(
        self,
        name: str,
        prior: Distribution,
        is_default: bool,
        labels: list[str] | None = None,
        link: str = "log",
    ) -> None:
        self.name, self._prior, self._is_default = name, prior, is_default
        self.shapes = {name: () if labels is None else (len(labels),)}
        self.axes = {} if labels is None else {name: [labels]}
        if isinstance(prior, tfd.Deterministic):
            self.fixed, self.free_shapes = prior.loc.numpy() + np.zeros(self.shapes[name]), {}
            low, high = _RANGES[link]
            if not np.all((low < self.fixed) & (self.fixed < high)):
                raise ModelError(
                    f"priors fixes '{name}' at {self.fixed}, but it must lie strictly between "
                    f"{low} and {high}. To have none of a term, leave it out."
                )
        elif link == "identity":
            self._bijector = priors.constraint(prior) or tfp.bijectors.Identity()
        else:
            self._bijector = priors.positive_constraint(name, prior, link == "logit")

    @property
    def is_default(self) -> bool:
        return self._is_default

    def log_prior(self, values: Values) -> tf.Tensor:
        if self.fixed is not None:
            return tf.zeros((), tf.float64)
        return tf.reduce_sum(self.log_density(values))

    def log_density(self, values: Values) -> tf.Tensor:
        """Of each entry."""
        return self._prior.log_prob(values[self.name])

    def guessed(self, value: Nest, unit: float = 1.0) -> Self:
        self.guess = {"value": np.asarray(value, np.float64), "unit": unit}
        return self

    def sample_prior(self, count: int, seed: tf.Tensor, earlier: Values) -> Values:
        return {self.name: priors.draw(self._prior, count, self.shapes[self.name], seed)}

    def describe(self) -> dict[str, str]:
        text = priors.describe(self._prior) if self.fixed is None else f"fixed at {self.fixed}"
        return {self.name: text}

    def pulls(self, draws: Values) -> list[conflict.Pull]:
        if not self._is_default:
            return []
        labels = [f"{self.name}[{k}]" for each in self.axes.get(self.name, ()) for k in each or ()]
        text = self.describe()[self.name]
        return conflict.of_positive(draws[self.name], self._prior, labels or [self.name], text)

    def block(self, estimates: Estimates) -> Elementwise | Constant:
        if self.fixed is not None:
            return Constant(self.name, np.asarray(self.fixed))
        shape, own = self.shapes[self.name], estimates[self.name]
        origin = priors.inside(self._bijector, np.reshape(own["value"], shape))
        return Elementwise(self.name, self._bijector, origin, np.full(shape, own["unit"]))


class CorrelationMatrix(Component):
    """A matrix over `terms`, with an LKJ prior within each block of the given `sizes`, else 0.

    Under that prior the partial correlations are independent betas (Lewandowski, Kurowicka and Joe,
    2009), which gives its density without a determinant.
    """

    def __init__(self, name: str, terms: list[str], sizes: list[int], prior: Distribution) -> None:
        if not isinstance(prior, tfd.LKJ):
            kind = type(prior).__name__
            raise ModelError(f"The prior of '{name}' must be a tfd.LKJ, not a {kind}.")
        self.name, self._concentration = name, float(prior.concentration)
        self.shapes, self.axes = {name: (len(terms),) * 2}, {name: [terms, terms]}
        self.sizes, self._block = sizes, PartialCorrelations(name, sizes)
        self._betas = self._concentration + np.array([*self._block.powers.values()])
        self.free_shapes = {name: self._betas.shape}

    def log_prior(self, values: Values) -> tf.Tensor:
        betas, lower = self._betas, small.cholesky_of(values[self.name])
        constant = np.sum((2 * betas - 1) * np.log(2) + scipy.special.betaln(betas, betas))
        return 2 * (self._concentration - 1) * small.log_det(lower) - constant

    def sample_prior(self, count: int, seed: tf.Tensor, earlier: Values) -> Values:
        shares = tfd.Beta(self._betas, self._betas).sample(count, seed=seed)
        return {self.name: self._block.matrix(2 * shares - 1)}

    def describe(self) -> dict[str, str]:
        return {self.name: f"LKJ(concentration={self._concentration:g})"}

    def block(self, estimates: Estimates) -> Block:
        return self._block


class OrthogonalCovariance(Component):
    """A group's scales and correlations, whose priors are on those of its orthogonalised terms.

    `mixing` takes a level's effects to those of such terms.
    """

    def __init__(self, scale: Positive, correlation: CorrelationMatrix, mixing: np.ndarray) -> None:
        self.name, self.mixing, self._parts = scale.name, mixing, (scale, correlation)
        self._names = scale.name, correlation.name
        self.shapes, self.axes = scale.shapes | correlation.shapes, scale.axes | correlation.axes
        self.free_shapes = scale.free_shapes | correlation.free_shapes

    def _mixed(self, values: Values, matrix: np.ndarray) -> tuple[Values, tf.Tensor]:
        return blocks.mixed_covariance(values, self._names, self._parts[1].sizes, matrix)

    def log_prior(self, values: Values) -> tf.Tensor:
        own, log_det = self._mixed(values, self.mixing)
        return sum(each.log_prior(own) for each in self._parts) + log_det

    def sample_prior(self, count: int, seed: tf.Tensor, earlier: Values) -> Values:
        pairs = zip(self._parts, random.split(seed), strict=True)
        scale, correlation = (each.sample_prior(count, own, earlier) for each, own in pairs)
        return self._mixed(scale | correlation, np.linalg.inv(self.mixing))[0]

    def describe(self) -> dict[str, str]:
        texts = (pair for each in self._parts for pair in each.describe().items())
        return {name: f"{text} on the orthogonalised terms" for name, text in texts}

    def estimate(self, values: Values) -> np.ndarray:
        own = self._mixed({k: tf.constant(values[k]) for k in self._names}, self.mixing)[0]
        return own[self.name].numpy()

    def pulls(self, draws: Values) -> list[conflict.Pull]:
        return self._parts[0].pulls({self.name: self.estimate(draws)})

    def block(self, estimates: Estimates) -> Block:
        own, sizes = self._parts[0].block(estimates), self._parts[1].sizes
        assert isinstance(own, Elementwise)
        return blocks.MixedCovariance(self._names, sizes, self.mixing, own.origin, own.unit)
