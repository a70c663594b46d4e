"""`Correlated`: a normal or Student's t node over rows, and its conditionals given some of them.

Leaving a row out follows Bürkner, Gabry and Vehtari (2021), "Efficient leave-one-out
cross-validation for Bayesian non-factorized normal and Student-t models".
"""

import math
from typing import NamedTuple

import numpy as np
import scipy.special
import tensorflow as tf
import tensorflow_probability as tfp

from tfbayes.annotations import Distribution, Values
from tfbayes.errors import ModelError

tfd = tfp.distributions

_PROCESSES = tfd.GaussianProcess | tfd.StudentTProcess
_STUDENTS = tfd.StudentTProcess | tfd.MultivariateStudentTLinearOperator


class Correlated:
    """Graph code for parts of a node's mean and scale matrix. For a normal that is the covariance.

    A process's matrix is its kernel's, which is the signal, plus noise on the diagonal. Any other
    node's is all taken as signal.
    """

    def __init__(self, distribution: Distribution) -> None:
        self.distribution, self.dtype = distribution, distribution.dtype
        self.is_process = isinstance(distribution, _PROCESSES)
        self.count = distribution.event_shape[0]
        self._df = None
        if isinstance(distribution, _STUDENTS):
            self._df = tf.convert_to_tensor(distribution.df, self.dtype)
        own = distribution.parameters
        self._has_jitter = self.is_process and not (
            own.get("marginal_fn") or own.get("cholesky_fn")
        )

    @staticmethod
    def suits(distribution: Distribution) -> bool:
        kinds = _PROCESSES | _STUDENTS | tfd.MultivariateNormalLinearOperator
        return isinstance(distribution, kinds) and distribution.batch_shape == ()

    def loc(self) -> tf.Tensor:
        own = self.distribution
        loc = own.mean_fn(own.index_points) if self.is_process else own.loc
        return tf.broadcast_to(tf.cast(0 if loc is None else loc, self.dtype), [self.count])

    def signal(self, rows: np.ndarray, columns: np.ndarray | None = None) -> tf.Tensor:
        """A block of the matrix without noise or, without `columns`, its diagonal at `rows`."""
        own = self.distribution
        if not self.is_process:
            first = tf.gather(factor := own.scale.to_dense(), rows)
            if columns is None:
                return tf.reduce_sum(tf.square(first), 1)
            return tf.matmul(first, tf.gather(factor, columns), transpose_b=True)

        def points(places: np.ndarray) -> tf.Tensor:
            if np.array_equal(places, np.arange(self.count)):
                return own.index_points
            return tf.nest.map_structure(lambda each: tf.gather(each, places), own.index_points)

        if columns is None:
            return self._scaled(own.kernel.apply(*[points(rows)] * 2, example_ndims=1))
        return self._scaled(own.kernel.matrix(points(rows), points(columns)))

    def _scaled(self, covariance: tf.Tensor) -> tf.Tensor:
        return covariance if self._df is None else covariance * (self._df - 2) / self._df

    def noise(self) -> tf.Tensor:
        if not self.is_process:
            return tf.zeros((), self.dtype)
        own = self.distribution
        noise = self._scaled(tf.convert_to_tensor(own.observation_noise_variance, self.dtype))
        jitter = own.parameters.get("jitter", 1e-6) if self._has_jitter else 0
        return noise + tf.convert_to_tensor(jitter, self.dtype)

    def matrix(self, rows: np.ndarray) -> tf.Tensor:
        return self.signal(rows, rows) + self.noise() * np.eye(len(rows), dtype=self.dtype.name)

    def factor(self) -> tf.Tensor:
        """The lower Cholesky factor of a process's whole matrix, as the process finds it."""
        if self._has_jitter:
            return tf.linalg.cholesky(self.matrix(np.arange(self.count)))
        return self.distribution.get_marginal_distribution().scale.to_dense()

    def log_prob(self, value: tf.Tensor, kept: np.ndarray | None = None) -> tf.Tensor:
        """The log density of all entries, or the marginal one of those `kept`."""
        if kept is None and not self._has_jitter:
            return self.distribution.log_prob(value)
        errors = value - self.loc() if kept is None else tf.gather(value - self.loc(), kept)
        lower = self.factor() if kept is None else tf.linalg.cholesky(self.matrix(kept))
        squares = tf.reduce_sum(tf.square(tf.linalg.triangular_solve(lower, errors[:, None])))
        log_det, half = tf.reduce_sum(tf.math.log(tf.linalg.diag_part(lower))), errors.shape[0] / 2
        if (df := self._df) is None:
            return -0.5 * squares - log_det - half * math.log(2 * math.pi)
        gammas = tf.math.lgamma(df / 2 + half) - tf.math.lgamma(df / 2)
        constant = gammas - half * tf.math.log(df * math.pi) - log_det
        return constant - (df / 2 + half) * tf.math.log1p(squares / df)

    def blocks(self, given: np.ndarray, wanted: np.ndarray, is_joint: bool) -> Values:
        """What `conditioned` needs. Unless `is_joint`, it has only the `wanted` rows' variances."""
        loc, found = self.loc(), {} if self._df is None else {"df": self._df}
        own = self.signal(wanted, wanted if is_joint else None)
        found |= {"loc": tf.gather(loc, wanted), "signal": own, "noise": self.noise()}
        if not len(given):
            return found
        cross = self.signal(wanted, given)
        if not self.is_process:  # No noise can be drawn again, so a given row is drawn afresh.
            is_new = ~np.isin(wanted, given)
            cross *= is_new[:, None].astype(self.dtype.name)
            if is_joint:
                found["signal"] *= (is_new[:, None] == is_new).astype(self.dtype.name)
        return found | {
            "given_loc": tf.gather(loc, given),
            "given": self.matrix(given),
            "cross": cross,
        }


class Conditional(NamedTuple):
    """Some rows given others, by draw. `signal` is [draw, row] or [draw, row, row]."""

    loc: np.ndarray
    signal: np.ndarray
    noise: np.ndarray  # Of shape [draw, 1], as is `df`, which is None for a normal.
    df: np.ndarray | None

    def log_prob(self, y: np.ndarray) -> np.ndarray:
        """Of each row by itself."""
        square, df = self.signal + self.noise, self.df
        scores = np.square(y - self.loc) / square
        if df is None:
            return -0.5 * (scores + np.log(2 * np.pi * square))
        constant = scipy.special.betaln(df / 2, 0.5) + 0.5 * np.log(df * square)
        return -(df + 1) / 2 * np.log1p(scores / df) - constant

    def drawn(self, normals: np.ndarray, uniforms: np.ndarray, with_noise: bool) -> np.ndarray:
        """Joint draws, from standard noise of shapes [draw, row] and [draw, 1]."""
        matrix, eye = self.signal, np.eye(self.loc.shape[1])
        floor = 1e-10 * matrix.max((1, 2))[:, None] + 1e-300
        try:
            root = np.linalg.cholesky(matrix + (floor + with_noise * self.noise)[..., None] * eye)
        except np.linalg.LinAlgError:  # Rounding has left an eigenvalue below 0.
            values, axes = np.linalg.eigh(matrix)
            sds = np.sqrt(np.maximum(values, 0) + with_noise * self.noise)
            root = axes * sds[:, None] @ axes.mT
        spread = 1 if self.df is None else self.df / scipy.special.chdtri(self.df, uniforms)
        return self.loc + np.sqrt(spread) * np.matvec(root, normals)


def conditioned(blocks: Values, observed: np.ndarray) -> Conditional:
    """From `Correlated.blocks` with a leading axis of draws, and the given rows' values."""
    if "given" not in blocks:
        df = blocks["df"][:, None] if "df" in blocks else None
        return Conditional(blocks["loc"], blocks["signal"], blocks["noise"][:, None], df)
    errors, cross = observed - blocks["given_loc"], blocks["cross"]
    solved = _solved(blocks["given"], np.concatenate([errors[..., None], cross.mT], -1))
    weights, gains, signal = solved[..., 0], solved[..., 1:], blocks["signal"]
    if signal.ndim == 3:
        signal = signal - cross @ gains
    else:
        signal = np.maximum(signal - np.vecdot(cross, gains.mT), 0)
    loc, noise = blocks["loc"] + np.matvec(cross, weights), blocks["noise"][:, None]
    if "df" not in blocks:
        return Conditional(loc, signal, noise, None)
    df = blocks["df"] + errors.shape[1]
    factor = (blocks["df"] + np.vecdot(errors, weights)) / df
    return Conditional(loc, (signal.T * factor).T, noise * factor[:, None], df[:, None])


def each_left_out(blocks: Values, observed: np.ndarray) -> Conditional:
    """Each given row, given the other ones."""
    errors, count = observed - blocks["given_loc"], observed.shape[-1]
    precision = _solved(blocks["given"], np.eye(count))
    weights, variance = np.matvec(precision, errors), 1 / np.linalg.diagonal(precision)
    loc, zeros = observed - weights * variance, np.zeros((len(errors), 1))
    if "df" not in blocks:
        return Conditional(loc, variance, zeros, None)
    squares = np.vecdot(errors, weights)[:, None] - np.square(weights) * variance
    df = blocks["df"][:, None]
    return Conditional(loc, variance * (df + squares) / (df + count - 1), zeros, df + count - 1)


def _solved(matrix: np.ndarray, right: np.ndarray) -> np.ndarray:
    try:
        return np.linalg.solve(matrix, right)
    except np.linalg.LinAlgError as error:
        raise ModelError(
            "The covariance of the training rows is singular at some draws. Add noise or jitter to "
            "its diagonal, or use float64."
        ) from error
