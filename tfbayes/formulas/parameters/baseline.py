"""The baseline of a Cox model: its knots, and the slopes there."""

import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp

from tfbayes.annotations import Values
from tfbayes.errors import ModelError
from tfbayes.formulas.parameters.component import Positive
from tfbayes.formulas.parameters.priors import Priors
from tfbayes.likelihoods.families.family import Response

tfd = tfp.distributions

_NAME = "baseline"
# For the logs of the slopes: the sd of their common level, and of a step from one knot to the next.
_LEVEL_SD, _STEP_SD = 2.0, 0.5


class Baseline(Positive):
    """The slopes of the log cumulative hazard in log time. By default their logs are a random walk.

    Attributes:
        knots: In log time, at quantiles of the `events`.
        rough: The slopes of a Weibull with the events' spread.
    """

    def __init__(self, events: Response, priors: Priors) -> None:
        self.knots = np.asarray(priors.defaults.setdefault(f"{_NAME} knots", _knots(events)))
        if len(self.knots) < 2:
            raise ModelError(
                'family="cox" needs events at two times or more. Check that censored marks the '
                "rows whose event was not seen."
            )
        places = np.arange(len(self.knots))
        self.rough = np.full(len(places), 1.28 / events.moments(np.log)[1])
        covariance = _LEVEL_SD**2 - _STEP_SD**2 / 2 * np.abs(places - places[:, None])
        usual = tfd.MultivariateNormalTriL(np.log(self.rough), np.linalg.cholesky(covariance))
        given = priors.given(_NAME, places.shape, may_be_fixed=True)
        self._logs = None if given else priors.default(_NAME, usual)
        prior = given or tfd.TransformedDistribution(self._logs, tfp.bijectors.Exp())
        super().__init__(_NAME, prior, False, [f"{each:.6g}" for each in np.exp(self.knots)])
        self.rough = self.rough if self.fixed is None else self.fixed

    def log_prior(self, values: Values) -> tf.Tensor:
        if self._logs is None:
            return super().log_prior(values)
        logs, root = tf.math.log(values[_NAME]), self._logs.parameters["scale_tril"]
        scores = tf.linalg.matvec(np.linalg.inv(root), logs - self._logs.parameters["loc"])
        constant = np.log(np.diag(root) * np.sqrt(2 * np.pi)).sum()
        return -tf.reduce_sum(tf.square(scores) / 2 + logs) - constant

    def describe(self) -> dict[str, str]:
        if self._logs is None:
            return super().describe()
        return {_NAME: f"a random walk of the logs, with steps of sd {_STEP_SD:g}"}


def _knots(events: Response) -> np.ndarray:
    if not (count := events.weights.sum()):
        return np.zeros(0)
    levels = np.linspace(0.02, 0.98, 1 + 2 * int(np.clip(count ** (1 / 3) / 2 + 0.5, 1, 5)))
    times = np.quantile(events.y, levels, weights=events.weights, method="inverted_cdf")
    return np.log(np.unique(times))
