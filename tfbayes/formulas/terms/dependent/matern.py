"""The Matérn process at some places: exactly, or with each given only its nearest neighbours."""

import math
from abc import abstractmethod
from collections.abc import Callable

import numpy as np
import scipy.linalg
import scipy.sparse
import scipy.spatial
import tensorflow as tf

from tfbayes.annotations import Nest, Values
from tfbayes.formulas.parameters.component import Positive
from tfbayes.formulas.parameters.process import Process, white_noise
from tfbayes.formulas.terms.dependent.term import generator

# By smoothness: the polynomial in the scaled distance r that multiplies exp(-r).
POLYNOMIALS = {0.5: (1.0,), 1.5: (1.0, 1.0), 2.5: (1 / 3, 1.0, 1.0)}
# Added to the correlation's diagonal, so that places close together can be factored.
_JITTER = 1e-8
_FREQUENCIES, _DRAWS_A_SET, _NUMBERS_AT_ONCE = 256, 100, 2**18
# The neighbours of a place: along a line, and in more dimensions.
_NEIGHBOURS_IN_A_LINE, _NEIGHBOURS = 6, 12


class Matern(Process):
    def __init__(
        self, name: str, places: np.ndarray, nu: float, scale: Positive, length: Positive
    ) -> None:
        self.name, self.scale, self.parents, self._length = name, scale, [scale, length], length
        labels = [":".join(f"{each:.15g}" for each in place) for place in places]
        self.shapes, self.axes = {name: (len(places),)}, {name: [labels]}
        self._centre, self._nu = places.mean(0), nu
        self._places = places - self._centre
        self._num_lengths = math.prod(length.shapes[length.name])
        self._link()

    def describe(self) -> dict[str, str]:
        return {self.name: f"Matern(nu={self._nu}, {self.scale.name}, {self._length.name})"}

    @abstractmethod
    def _link(self) -> None:
        """Set the `pattern`, and the distances that do not change."""

    @abstractmethod
    def _kriging(self, values: Values, known: np.ndarray, places: np.ndarray) -> np.ndarray:
        """The mean at new places, and the share of the variance that is left, as [draw, 2, place].

        The values at the training places are `known`.
        """

    def _squares(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """Squared distances between places, with a first axis for the length scales."""
        found = np.moveaxis(np.square(first - second), -1, 0)
        return found.sum(0, keepdims=True) if self._num_lengths == 1 else found

    def _correlation(self, values: Values, squares: np.ndarray) -> np.ndarray:
        batch = np.shape(values[self.scale.name])
        rates = 2 * self._nu / np.reshape(values[self._length.name], (*batch, -1)) ** 2
        distances = np.sqrt(np.tensordot(rates, squares, 1))
        return np.polyval(POLYNOMIALS[self._nu], distances) * np.exp(-distances)

    def _in_graph(self, values: Values, squares: np.ndarray, same: np.ndarray) -> tf.Tensor:
        """Graph code for the correlations. `same` is 1 between a place and itself."""
        pairs = zip(tf.unstack(tf.reshape(values[self._length.name], [-1])), squares, strict=True)
        # The root has no slope at 0, so the diagonal goes round it.
        distances = tf.sqrt(sum((2 * self._nu / (k * k) * own for k, own in pairs), same))
        found = tf.math.polyval([*np.array(POLYNOMIALS[self._nu])], distances) * tf.exp(-distances)
        return found * (1 - same) + (1 + _JITTER) * same

    def _parts(self, values: Values, size: int) -> list[tuple[slice, Values]]:
        spans = (slice(at, at + size) for at in range(0, len(values[self.scale.name]), size))
        return [(at, {k.name: values[k.name][at] for k in self.parents}) for at in spans]

    def _by_parts(self, values: Values, numbers: int, function: Callable) -> np.ndarray:
        parts = self._parts(values, max(_NUMBERS_AT_ONCE // numbers, 1))
        return np.concatenate([function(*each) for each in parts])

    def kriged(self, values: Values, places: np.ndarray) -> np.ndarray:
        """Joint draws at new places, as [draw, place], by Matheron's rule (Wilson et al., 2020).

        A draw of the prior is corrected by kriging to pass through the training places' effects.
        So each draw is one function, whichever places are asked for.
        """
        places = places - self._centre
        prior = self._prior_functions(values, np.concatenate([self._places, places]))
        known = values[self.name] - prior[:, : self.size]
        return prior[:, self.size :] + self._kriging(values, known, places)[:, 0]

    def moments(self, values: Values, places: np.ndarray) -> np.ndarray:
        """The mean and the variance at new places, as [2, draw, place]."""
        found = self._kriging(values, values[self.name], places - self._centre)
        variances = np.maximum(found[:, 1], 0) * values[self.scale.name][:, None] ** 2
        return np.array([found[:, 0], variances])

    def _prior_functions(self, values: Values, places: np.ndarray) -> np.ndarray:
        """Sums of random waves. Each set of draws has its own, so the covariance is unbiased.

        Frequencies come from a Cauchy, and are weighted by the spectral density, a Student's. Its
        heavier tails give every draw some of the fast waves that are left after kriging.
        """
        dim, found = places.shape[1], np.empty((len(values[self.scale.name]), len(places)))
        for at, own in self._parts(values, _DRAWS_A_SET):
            rng, scales = generator(self.name, at.start), own[self.scale.name][:, None]
            lengths = own[self._length.name].reshape(len(scales), -1) * np.ones(dim)
            usual = np.exp(np.log(lengths).mean(0))
            drawn = rng.standard_normal((_FREQUENCIES, dim + 1))
            frequencies = drawn[:, 1:] / drawn[:, :1] / usual
            log_weights = _log_student(frequencies, lengths, 2 * self._nu)
            log_weights -= _log_student(frequencies, usual[None], 1.0)
            sds = scales * np.sqrt(np.exp(log_weights) / _FREQUENCIES)
            noise, angles = rng.standard_normal((2, *sds.shape)), frequencies @ places.T
            found[at] = (sds * noise[0]) @ np.cos(angles) + (sds * noise[1]) @ np.sin(angles)
        return found


class Exact(Matern):
    def _link(self) -> None:
        self.is_dense, self.pattern = True, np.tril_indices(self.size)
        self._own = self._squares(self._places[:, None], self._places)
        self.seconds = 1e-7 * self.size**2

    def _own_correlation(self, values: Values) -> np.ndarray:
        return self._correlation(values, self._own) + _JITTER * np.eye(self.size)

    def entries(self, values: Values) -> np.ndarray:
        matrices = np.nan_to_num(self._own_correlation(values), nan=1.0)
        for matrix in matrices.reshape(-1, self.size, self.size):  # Each becomes its inverse.
            scipy.linalg.lapack.dpotrf(matrix.T, clean=False, overwrite_a=True)
            scipy.linalg.lapack.dpotri(matrix.T, overwrite_c=True)
        return matrices[..., *self.pattern] / np.asarray(values[self.scale.name])[..., None] ** 2

    def log_prior(self, values: Values) -> tf.Tensor:
        lower = tf.linalg.cholesky(self._in_graph(values, self._own, np.eye(self.size)))
        white = tf.linalg.triangular_solve(lower, values[self.name][:, None])
        log_det = tf.reduce_sum(tf.math.log(tf.linalg.diag_part(lower)))
        return white_noise(white, values[self.scale.name]) - log_det

    def from_noise(self, values: Values, noise: np.ndarray) -> np.ndarray:
        def coloured(at: slice, own: Values) -> np.ndarray:
            return np.matvec(np.linalg.cholesky(self._own_correlation(own)), noise[at])

        return values[self.scale.name][:, None] * self._by_parts(values, self.size**2, coloured)

    def _kriging(self, values: Values, known: np.ndarray, places: np.ndarray) -> np.ndarray:
        squares = self._squares(self._places[:, None], places)

        def means(at: slice, own: Values) -> np.ndarray:
            across = self._correlation(own, squares)
            weights = np.linalg.inv(self._own_correlation(own)) @ across
            return np.stack([np.vecmat(known[at], weights), 1 - np.sum(weights * across, 1)], 1)

        return self._by_parts(values, self.size * (self.size + len(places)), means)


class NearestNeighbours(Matern):
    """Each place is normal given the nearest ones before it (Vecchia, 1988; Datta et al., 2016).

    The precision is then sparse, and the work grows as the places do.
    """

    def _link(self) -> None:
        dim, widths = self._places.shape[1], np.ptp(self._places, axis=0)
        count = self._count = _NEIGHBOURS_IN_A_LINE if dim == 1 else _NEIGHBOURS
        self._units = widths if self._num_lengths > 1 else np.full(dim, widths.max())
        # The first places have too few before them, and take some that are too far off to matter.
        far = 1e9 * np.arange(1, count + 1)[:, None] * self._units
        every = np.concatenate([far, self._places])
        self._order = np.arange(self.size) if dim == 1 else _far_apart(self._places / self._units)
        self._sets = np.empty((self.size, count + 1), int)
        order = np.r_[:count, count + self._order]
        for at, place in enumerate(scaled := every[order] / self._units):
            if at >= count:
                squares = np.square(scaled[:at] - place).sum(1)
                nearest = np.argpartition(squares, count - 1)[:count]
                self._sets[order[at] - count] = order[[*nearest, at]]
        self._own = self._squares(every[self._sets][:, :, None], every[self._sets][:, None])
        self._pairs = np.tril_indices(count + 1)
        low, high = np.sort([self._sets[:, each].ravel() - count for each in self._pairs], 0)
        entries, places = np.unique((high * self.size + low)[low >= 0], return_inverse=True)
        ones = np.ones(len(places)), (np.flatnonzero(low >= 0), places)
        self._sums = scipy.sparse.csr_array(ones, (len(low), len(entries)))
        self.pattern, self.steps = np.divmod(entries, self.size), np.arange(self.size)
        self.seconds, self.is_dense = 6e-8 * self.size * count**2, dim > 1

    def _regressions(self, values: Values, squares: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The weights of each set's last place on the others, and the variance that is left."""
        whole = np.nan_to_num(self._correlation(values, squares), copy=False)
        whole += _JITTER * np.eye(whole.shape[-1])
        weights = np.linalg.solve(whole[..., :-1, :-1], whole[..., :-1, -1:])[..., 0]
        return weights, whole[..., -1, -1] - np.vecdot(weights, whole[..., -1, :-1])

    def entries(self, values: Values) -> np.ndarray:
        weights, variances = self._regressions(values, self._own)
        rows = np.concatenate([-weights, np.ones_like(weights[..., :1])], -1)
        rows /= (np.sqrt(variances) * np.asarray(values[self.scale.name])[..., None])[..., None]
        products = rows[..., self._pairs[0]] * rows[..., self._pairs[1]]
        return products.reshape(*rows.shape[:-2], -1) @ self._sums

    def log_prior(self, values: Values) -> tf.Tensor:
        squares, same = np.moveaxis(self._own, 1, -1), np.eye(self._count + 1)[..., None]
        matrix = self._in_graph(values, squares, same)
        errors = tf.gather(tf.concat([np.zeros(self._count), values[self.name]], 0), self._sets.T)
        for _ in range(self._count):  # Condition on one neighbour after another.
            weights = matrix[1:, 0] / matrix[0, 0]
            errors = errors[1:] - weights * errors[0]
            matrix = matrix[1:, 1:] - weights[:, None] * matrix[0, 1:]
        white = errors[0] * tf.math.rsqrt(matrix[0, 0])
        log_det = 0.5 * tf.reduce_sum(tf.math.log(matrix[0, 0]))
        return white_noise(white, values[self.scale.name]) - log_det

    def from_noise(self, values: Values, noise: np.ndarray) -> np.ndarray:
        def coloured(span: slice, own: Values) -> np.ndarray:
            weights, variances = self._regressions(own, self._own)
            found = np.pad(noise[span] * np.sqrt(variances), [(0, 0), (self._count, 0)])
            for at, (*others, last) in zip(self._order, self._sets[self._order], strict=True):
                found[:, last] += np.vecdot(weights[:, at], found[:, others])
            return found[:, self._count :]

        numbers = self._own[0].size // 32  # Its loop needs many draws at a time.
        return values[self.scale.name][:, None] * self._by_parts(values, numbers, coloured)

    def _kriging(self, values: Values, known: np.ndarray, places: np.ndarray) -> np.ndarray:
        tree = scipy.spatial.KDTree(self._places / self._units)
        nearest: Nest = tree.query(places / self._units, 2 * self._count)[1]
        sets = np.concatenate([self._places[nearest], places[:, None]], 1)
        squares = self._squares(sets[:, :, None], sets[:, None])

        def means(at: slice, own: Values) -> np.ndarray:
            weights, shares = self._regressions(own, squares)
            return np.stack([np.vecdot(weights, known[at][:, nearest]), shares], 1)

        return self._by_parts(values, squares[0].size, means)


def _far_apart(places: np.ndarray) -> np.ndarray:
    """An order in which each place is the furthest from those before it (Guinness, 2018)."""
    order, gaps = [np.square(places).sum(1).argmin()], np.full(len(places), np.inf)
    while len(order) < len(places):
        gaps = np.minimum(gaps, np.square(places - places[order[-1]]).sum(1))
        gaps[order[-1]] = -1
        order.append(gaps.argmax())
    return np.array(order)


def _log_student(frequencies: np.ndarray, lengths: np.ndarray, df: float) -> np.ndarray:
    """The density of a Student whose scales are 1 over the `lengths`, as [draw, frequency]."""
    dim, squares = lengths.shape[1], lengths**2 @ frequencies.T**2
    constant = math.lgamma((df + dim) / 2) - math.lgamma(df / 2) - dim / 2 * math.log(df * math.pi)
    return constant + np.log(lengths).sum(1)[:, None] - (df + dim) / 2 * np.log1p(squares / df)
