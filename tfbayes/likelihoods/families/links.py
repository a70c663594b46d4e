"""A family behind another link than its own."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp

from tfbayes.annotations import Distribution
from tfbayes.likelihoods import special
from tfbayes.likelihoods.families.family import LINKS, Family, Response

tfd = tfp.distributions

_LEAST = 1e-100


def _log(mean: tf.Tensor) -> tf.Tensor:
    return tf.math.log(tf.maximum(mean, _LEAST))


def _logit(tails: special.Tails) -> tf.Tensor:
    return tails.below - tails.above


# From a family's own link and another, to its own predictor as a function of the other's. A mean
# that would leave its range stops at the edge.
_CONVERSIONS: dict[tuple[str, str], Callable[[tf.Tensor], tf.Tensor]] = {
    ("identity", "log"): tf.exp,
    ("log", "identity"): _log,
    ("logit", "probit"): lambda eta: _logit(special.normal(eta)),
    ("logit", "cloglog"): lambda eta: _logit(special.of_log_hazard(tf.minimum(eta, 15))),
    ("logit", "log"): lambda eta: tf.minimum(eta, 0) - special.log1mexp(eta),
    ("logit", "identity"): lambda eta: _log(eta) - _log(1 - eta),
}


def links_of(family: Family) -> list[str]:
    """The links that make sense for a family, with its own first."""
    if family.of_log_y or family.has_one_link:
        return [family.link]
    if family.classes == "ordered":
        return ["logit", "probit", "cloglog"]
    return [family.link, *(other for own, other in _CONVERSIONS if own == family.link)]


def with_link(family: Family, link: str) -> Family:
    if link == family.link:
        return family
    convert, short = _CONVERSIONS[family.link, link], family.log_density

    def distribution(eta: tf.Tensor, **own: tf.Tensor) -> Distribution:
        if family.classes == "ordered":  # Each row has the logits of its own cumulative shares.
            logits = convert(own["cutpoints"] - eta[..., None])
            return tfd.OrderedLogistic(logits, tf.zeros_like(eta))
        return family.distribution(convert(eta), **own)

    def level(response: Response) -> tuple[float, float]:
        mean = float(LINKS[family.link].inverse(np.float64(family.level(response)[0])))
        spread = response.moments()[1]
        return LINKS[link].forward(
            mean if mean > 0 else spread
        ), spread if link == "identity" else 1

    return replace(
        family,
        distribution=distribution,
        link=link,
        log_density=short and (lambda y, eta, **own: short(y, convert(eta), **own)),
        rough_level=level,
        information_root=None,
        is_normal=False,
    )
