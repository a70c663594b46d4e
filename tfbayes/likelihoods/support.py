"""Checking observations against the values that their distribution allows."""

import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp

from tfbayes.annotations import Distribution
from tfbayes.errors import ModelError
from tfbayes.likelihoods.bounds import POSITIVE, UNIT_INTERVAL
from tfbayes.likelihoods.by_row import unwrapped
from tfbayes.likelihoods.families.family import REAL, Outcome, Support

tfd = tfp.distributions

# How far from 1 the sum or the length of a vector may be, if it was rounded to two decimals.
_ROUNDED = 0.03


def outcome_of(distribution: Distribution) -> Outcome:
    if type(distribution) in (tfd.Categorical, tfd.OrderedLogistic):
        return "categorical"
    return "bernoulli" if type(distribution) is tfd.Bernoulli else "numeric"


def check_support(distribution: Distribution, y: np.ndarray, stated: Support | None = None) -> None:
    """Many log densities are finite outside their support, so test `y` against it here.

    A family's `stated` support is used where it says more than that `y` is a number.
    """
    distribution = unwrapped(distribution)
    whole, positive = (y == np.round(y)) & (y >= 0), y >= 0
    if stated and stated is not REAL:
        valid, expected = stated.contains(y), stated.words
    elif isinstance(distribution, tfd.Bernoulli):
        valid, expected = (y == 0) | (y == 1), "0 or 1"
    elif isinstance(distribution, tfd.Categorical):
        classes = (
            distribution.probs if distribution.logits is None else distribution.logits
        ).shape[-1]
        valid, expected = whole & (y < classes), f"a class from 0 to {classes - 1}"
    elif isinstance(distribution, tfd.OrderedLogistic):
        last = distribution.cutpoints.shape[-1]
        valid, expected = whole & (y <= last), f"a class from 0 to {last}"
    elif isinstance(distribution, tfd.Binomial):
        most = distribution.total_count
        most = np.inf if tf.is_symbolic_tensor(most) else np.squeeze(most)
        valid, expected = whole & (y <= most), "a count no larger than total_count"
    elif isinstance(distribution, tfd.Poisson | tfd.NegativeBinomial | tfd.Geometric):
        valid, expected = whole, "a count"
    elif isinstance(distribution, POSITIVE):
        valid, expected = positive, "positive"
    elif isinstance(distribution, UNIT_INTERVAL):
        valid, expected = positive & (y <= 1), "between 0 and 1"
    elif isinstance(distribution, tfd.Dirichlet | tfd.FlatDirichlet | tfd.RelaxedOneHotCategorical):
        valid = positive & (np.abs(y.sum(-1, keepdims=True) - 1) < _ROUNDED)
        expected = "one of shares that add up to 1"
    elif isinstance(distribution, tfd.ExpRelaxedOneHotCategorical):
        valid = np.abs(np.exp(y).sum(-1, keepdims=True) + 0 * y - 1) < _ROUNDED
        expected = "the log of one of shares that add up to 1"
    elif isinstance(distribution, tfd.VonMisesFisher | tfd.PowerSpherical | tfd.SphericalUniform):
        valid = np.abs(np.linalg.norm(y, axis=-1, keepdims=True) + 0 * y - 1) < _ROUNDED
        expected = "part of a vector of length 1"
    else:
        return
    valid |= np.isnan(y)  # A step that a network masks.
    if not valid.all():
        place = tuple(np.argwhere(~valid)[0])
        raise ModelError(
            f"y is {y[place]:g} in row {place[0]}, but under the {type(distribution).__name__} "
            f"likelihood it must be {expected}. Correct the data or change the likelihood."
        )


def check_classes(distribution: Distribution, name: str, is_ordered: bool) -> None:
    """Labels become the codes 0, 1, ..., which must not pass for measurements, counts or ranks."""
    distribution = unwrapped(distribution)
    while isinstance(distribution, tfd.Masked):
        distribution = distribution.distribution
    kind = type(distribution).__name__
    if not (isinstance(distribution, tfd.Bernoulli) or distribution.dtype.is_integer):
        raise ModelError(
            f"Column '{name}' holds labels, but the likelihood is a {kind}. Use a Bernoulli or a "
            "Categorical, or convert the column to numbers."
        )
    if isinstance(distribution, tfd.OrderedLogistic | tfd.StoppingRatioLogistic) and not is_ordered:
        raise ModelError(
            f"Column '{name}' holds text, which has no order, but the {kind} likelihood needs one. "
            "Give its levels from lowest to highest, as in astype(pd.CategoricalDtype(['low', "
            "'medium', 'high'], ordered=True))."
        )
