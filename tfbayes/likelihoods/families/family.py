"""`Family`: how a linear predictor, or a network's output, becomes the distribution of `y`."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np
import scipy.special
import tensorflow as tf
import tensorflow_probability as tfp

from tfbayes.annotations import Distribution

tfd = tfp.distributions

# What `y` is: a measurement or a count, a yes or no, or one class of several.
Outcome = Literal["numeric", "bernoulli", "categorical"]


class Response(NamedTuple):
    """The observed `y` with its rows' weights, from which default priors take their scale."""

    y: np.ndarray
    weights: np.ndarray

    def moments(self, fn: Callable[[np.ndarray], np.ndarray] = np.asarray) -> tuple[float, float]:
        """The mean and sd of `fn(y)`. A constant has its own size in place of an sd of 0."""
        values = fn(self.y)
        mean = np.average(values, weights=self.weights)
        sd = np.sqrt(np.average(np.square(values - mean), weights=self.weights))
        return float(mean), float(sd if sd > 1e-12 * abs(mean) else abs(mean) or 1.0)


class Link(NamedTuple):
    """A link function. `level` gives a typical predictor, and the size of a large change in it."""

    forward: Callable[[float], float]
    inverse: Callable[[tf.Tensor], tf.Tensor]
    level: Callable[[Response], tuple[float, float]]


def _log_level(response: Response) -> tuple[float, float]:
    half_a_count = 0.5 / response.weights.sum() * (response.y.min() <= 0)
    return math.log(max(response.moments()[0], half_a_count)), 1.0


def _of_shares(forward: Callable[[float], float], inverse: Callable) -> Link:
    def level(response: Response) -> tuple[float, float]:
        return float(forward(np.clip(response.moments()[0], 1e-3, 1 - 1e-3))), 1.0

    return Link(forward, inverse, level)


LINKS = {
    "identity": Link(np.float64, tf.identity, Response.moments),
    "log": Link(np.log, tf.exp, _log_level),
    "logit": _of_shares(scipy.special.logit, tf.sigmoid),
    "probit": _of_shares(scipy.special.ndtri, lambda eta: tf.math.erfc(-eta * 0.5**0.5) / 2),
    "cloglog": _of_shares(
        lambda share: np.log(-np.log1p(-share)), lambda eta: -tf.math.expm1(-tf.exp(eta))
    ),
}


class Auxiliary(NamedTuple):
    """A family's own parameter beside the predictor, such as a noise scale or a shape."""

    typical: Callable[[Response], float]  # A rough estimate from the response.
    prior: Callable[[tf.Tensor], Distribution]  # The default, from that estimate and in its dtype.
    # "log" for a positive parameter, "logit" for a probability, or "identity". Only networks take
    # the arrays "correlation", a matrix over the outputs, and "increasing", a vector of cutpoints.
    link: str = "log"
    is_default: bool = True  # False if the prior is the user's.


def shape_parameter(typical: Callable[[Response], float]) -> dict[str, Auxiliary]:
    """A positive `shape`, with a wide log-normal prior around a rough estimate."""

    def bounded(response: Response) -> float:
        return float(np.clip(typical(response), 0.1, 1e6))

    return {"shape": Auxiliary(bounded, lambda value: tfd.LogNormal(tf.math.log(value), 2.0))}


class Support(NamedTuple):
    """The values that `y` may take: a test, and the same in words."""

    contains: Callable[[np.ndarray], np.ndarray]
    words: str


REAL = Support(np.isfinite, "a number")
POSITIVE = Support(lambda y: y > 0, "positive")
COUNT = Support(lambda y: (y >= 0) & (y == np.round(y)), "a count")


@dataclass(frozen=True)
class Family:
    """A likelihood by name, for formulas, networks and layers alike.

    Attributes:
        distribution: Gives the distribution of `y` from the predictor on the link's scale and, by
            keyword, the `parameters` and whatever the family `needs`.
        link: A key of `LINKS`.
        classes: How labels are read, if `y` may hold them. With "unordered", the predictor has a
            last axis with a logit for each class.
        needs: "cutpoints", or another argument, which only a regression supplies.
        information_root: With the arguments of `distribution`, R of shape [row, width, width],
            where RR' is the Fisher information in a row of a network's flattened outputs. Without
            it, Laplace's approximation takes the positive part of the Hessian.
        outputs_per_value: A network's outputs for each value of `y`. None is one for each class.
        is_normal: Whether each value is normal, so that mixtures have closed forms.
        is_joint: Whether the values on the last axis are one event, as only a network's can be.
        of_log_y: The family of log y, if that is simpler. A network then works on that scale.
        log_density: Of `y`, and then the arguments of `distribution`: the same log density in a
            few ops, whose slope is as short. Regressions use it, in float64.
        rough_level: Gives `level`, if the link's own rule does not suit.
        has_one_link: Whether no other link makes sense.
    """

    distribution: Callable[..., Distribution]
    link: str = "identity"
    parameters: Mapping[str, Auxiliary] = field(default_factory=dict)
    support: Support = REAL
    classes: Literal["two", "ordered", "unordered"] | None = None
    needs: Literal["trials", "cutpoints", "known_sd", "scale", "baseline"] | None = None
    information_root: Callable[..., tf.Tensor] | None = None
    outputs_per_value: int | None = 1
    is_normal: bool = False
    is_joint: bool = False
    of_log_y: "Family | None" = None
    log_density: Callable[..., tf.Tensor] | None = None
    rough_level: Callable[[Response], tuple[float, float]] | None = None
    has_one_link: bool = False

    @property
    def outcome(self) -> Outcome:
        if self.classes == "two":
            return "bernoulli"
        return "categorical" if self.classes else "numeric"

    @property
    def has_output_per_class(self) -> bool:
        return self.outputs_per_value is None

    @property
    def suits_formulas(self) -> bool:
        """A formula has one `y` a row, and gives any second output a formula of its own."""
        return self.outputs_per_value in (1, None) and not self.is_joint

    def level(self, response: Response) -> tuple[float, float]:
        """A typical value of the predictor, and the size of a large change in it."""
        if self.outcome == "categorical":
            return 0.0, 1.0
        if self.rough_level:
            return self.rough_level(response)
        return response.moments(np.log) if self.of_log_y else LINKS[self.link].level(response)

    def widened(self, outputs: tf.Tensor, spread: tf.Tensor, **own: tf.Tensor) -> Distribution:
        """The distribution with its logits divided by `spread`, or its noise multiplied by it."""
        if not self.is_normal:
            return self.distribution(outputs / spread if self.classes else outputs, **own)
        if "noise_scale" in own:
            return self.distribution(outputs, **own | {"noise_scale": own["noise_scale"] * spread})
        normal = self.distribution(outputs, **own)
        return tfd.Normal(normal.loc, normal.scale * spread)


def diagonal_root(roots: tf.Tensor) -> tf.Tensor:
    """An `information_root` for a diagonal Fisher information, from its entries' square roots."""
    return tf.linalg.diag(tf.reshape(roots, [-1, math.prod(roots.shape[1:])]))
