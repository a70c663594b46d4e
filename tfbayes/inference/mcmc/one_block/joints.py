"""A joint whose observed node is a Gaussian process, which has integrated its latent values out."""

import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp

from tfbayes.inference.core.evaluation import Evaluator
from tfbayes.inference.core.start import axis_scales, check_start
from tfbayes.inference.mcmc.one_block.collapsed import MOST_OUTER, Collapsed
from tfbayes.models.joints.correlated import Correlated
from tfbayes.models.joints.structure import JointRows
from tfbayes.models.problem import Problem

# In seconds, for one point: each entry of the covariance, and each product in factoring it.
_AN_ENTRY, _A_PRODUCT = 3e-8, 5e-11


def collapsed(problem: Problem) -> Collapsed | None:
    """A gradient of such a density costs several values, and a trajectory takes many of them."""
    model = problem.structure
    if not (isinstance(model, JointRows) and isinstance(model.example, Correlated)):
        return None
    if problem.layout.size > MOST_OUTER:
        return None
    evaluator = Evaluator(problem, problem.data, None, False)
    start = check_start(evaluator, None)[0].astype(float)
    free, bijectors = problem.layout.free, problem.layout.bijectors
    kinds = {k: isinstance(bijectors.get(k), tfp.bijectors.Softplus) for k in free.shapes}
    # A positive parameter is proposed by its log, in which its tails are lighter.
    is_log = free.to_columns({k: np.full(shape, kinds[k]) for k, shape in free.shapes.items()})
    origin = np.where(is_log, np.log(np.logaddexp(0, start.clip(-30))), start)
    units = np.where(is_log, 1, np.maximum(2 * axis_scales(evaluator, start), 1))

    def complete(outer: tf.Tensor, *_: tf.Tensor) -> list:
        points = origin + units * outer
        logs = tf.where(is_log, points, np.float64(0))
        shortfall = tf.math.log(-tf.math.expm1(-tf.exp(logs)))
        log_det = tf.reduce_sum(is_log * 1.0 * (logs - shortfall), 1)
        return [tf.where(is_log, tf.exp(logs) + shortfall, points), -log_det]

    seconds = _AN_ENTRY * model.count**2 + _A_PRODUCT * model.count**3
    return Collapsed(problem, np.zeros((1, len(start))), seconds, complete)
