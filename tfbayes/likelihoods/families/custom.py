"""The public `Family`: a likelihood of the user's own."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp

from tfbayes import options
from tfbayes.annotations import Distribution
from tfbayes.errors import FunctionError, ModelError
from tfbayes.likelihoods.families import family

tfd = tfp.distributions

_TAKEN = ("intercept", "coefficients", "cutpoints")


class Family:
    """A likelihood of your own, for `regression`'s `family` and `neural_network`'s `likelihood`.

    Args:
        distribution: Gives the TFP distribution of `y`, elementwise. It takes the inverse link of
            the predictor, such as a mean, and then the `parameters` by keyword.
        link: "identity", "log", "logit", "probit" or "cloglog".
        parameters: The prior of each other parameter, by name. A later formula may predict one:
            through a logit if its prior lies between 0 and 1, a log if it is positive, or as it is.
    """

    def __init__(
        self,
        distribution: Callable[..., Distribution],
        *,
        link: str = "identity",
        parameters: Mapping[str, Distribution] | None = None,
    ) -> None:
        if not callable(distribution) or not isinstance(parameters, Mapping | None):
            raise ModelError(
                "Family takes a function, and a dict of priors, as in Family(lambda mean, scale: "
                'tfd.Laplace(mean, scale), parameters={"scale": tfd.HalfNormal(1)}).'
            )
        self.distribution, self.parameters = distribution, dict(parameters or {})
        self.link = options.choice("link", link, family.LINKS)
        self._try_once()

    def _try_once(self) -> None:
        row, none = table_row(self), family.Response(np.zeros(0), np.zeros(0))
        own = {k: tf.constant(v.typical(none), tf.float64) for k, v in row.parameters.items()}
        try:
            found = row.distribution(tf.constant([0.5, 0.5], tf.float64), **own)
        except Exception as error:
            raise FunctionError(
                f"distribution failed with {type(error).__name__}: {error}\nIt gets a float64 "
                f"vector, and by keyword the parameters {list(own)}."
            ) from error
        if not isinstance(found, tfd.Distribution) or found.batch_shape != (2,):
            raise ModelError(
                "distribution must return a TFP distribution of one number for each entry of its "
                f"first argument, but for two entries it gave {found}."
            )

    def __repr__(self) -> str:
        return f"Family(link={self.link!r}, parameters={list(self.parameters)})"


def table_row(own: Family) -> family.Family:
    """The user's family in the form that the named ones have."""
    inverse = family.LINKS[own.link].inverse

    def distribution(eta: tf.Tensor, **others: tf.Tensor) -> Distribution:
        return own.distribution(inverse(eta), **others)

    parameters = {name: _auxiliary(name, prior) for name, prior in own.parameters.items()}
    return family.Family(distribution, own.link, parameters, has_one_link=True)


def _auxiliary(name: Any, given: Any) -> family.Auxiliary:
    if not (isinstance(name, str) and name.isidentifier()) or name in _TAKEN:
        raise ModelError(f"A family's parameter cannot be called {name!r}. Choose another word.")
    wide = in_dtype(name, given, tf.float64)
    if wide.batch_shape != () or wide.event_shape != ():
        raise ModelError(f"The prior of '{name}' must be a distribution of one number.")
    low, high = wide.experimental_default_event_space_bijector()(np.array([-1e6, 1e6])).numpy()
    link = "identity" if min(low, high) < 0 else "logit" if max(low, high) <= 1 else "log"
    median = float(np.median(wide.sample(101, seed=(0, 0))))

    def prior(like: tf.Tensor) -> Distribution:
        with tf.init_scope():
            found = in_dtype(name, given, like.dtype)
        return tfd.BatchBroadcast(found, like.shape) if like.shape.rank else found

    return family.Auxiliary(lambda response: median, prior, link, is_default=False)


def in_dtype(name: str, prior: Any, dtype: tf.DType) -> Distribution:
    """A user's prior, with its numbers in `dtype`."""

    def cast(value: Any) -> Any:
        if isinstance(value, tfd.Distribution):
            counts = ("dimension", "reinterpreted_batch_ndims", "sample_shape", "name")
            given = {k: v for k, v in value.parameters.items() if k not in counts}
            return value.copy(**{key: cast(each) for key, each in given.items()})
        is_number = isinstance(value, int | float | list | np.ndarray | np.number | tf.Tensor)
        return np.asarray(value, dtype.name) if is_number and not isinstance(value, bool) else value

    if not isinstance(prior, tfd.Distribution):
        raise ModelError(f"The prior of '{name}' must be a TFP distribution, not {prior!r}.")
    try:
        found = cast(prior)
    except (TypeError, ValueError):
        found = prior
    if found.dtype != dtype:
        raise ModelError(f"The prior of '{name}' must be continuous, with np.{dtype.name} numbers.")
    return found
