"""`gp(x, z, ...)`: a Matérn Gaussian process, with an effect for each distinct place."""

import math
from typing import Any

import numpy as np
import pandas as pd
import scipy.linalg
import scipy.spatial
import tensorflow as tf

from tfbayes import options
from tfbayes.annotations import Nest, Values
from tfbayes.data import columns
from tfbayes.errors import ModelError
from tfbayes.formulas.parameters import defaults
from tfbayes.formulas.parameters.component import Positive
from tfbayes.formulas.parameters.effects import Effects
from tfbayes.formulas.parameters.priors import Priors
from tfbayes.formulas.parameters.process import Process, white_noise
from tfbayes.formulas.terms.dependent.term import DependentTerm, generator
from tfbayes.formulas.terms.term import Arrays, Role
from tfbayes.prediction.predictor import Groups
from tfbayes.runtime.memory import require_memory

MOST_PLACES = 500
# Added to the correlation's diagonal, so that places close together can be factored.
_JITTER = 1e-8
# By smoothness: the polynomial in the scaled distance r that multiplies exp(-r).
_POLYNOMIALS = {0.5: (1.0,), 1.5: (1.0, 1.0), 2.5: (1 / 3, 1.0, 1.0)}
_FREQUENCIES, _DRAWS_A_SET, _NUMBERS_AT_ONCE = 256, 100, 2**18


class GaussianProcess(DependentTerm):
    """The arrays also have each row's "places"."""

    usage = "gp(x), or gp(x, z, nu=2.5, isotropic=True)"

    def learn(  # type: ignore[override]
        self, frame: pd.DataFrame, /, x: Any, *others: Any, nu: Any = 1.5, isotropic: Any = False
    ) -> None:
        self._columns = [self.column(each, "Each coordinate") for each in (x, *others)]
        if not (np.isscalar(nu) and nu in _POLYNOMIALS):
            raise ModelError(f"nu, the smoothness, must be 0.5, 1.5 or 2.5, not {nu!r}.")
        self._nu, self._is_isotropic = float(nu), options.flag("isotropic", isotropic)  # type: ignore[arg-type]
        self._is_date = [each.read(frame).dtype.kind == "M" for each in self._columns]
        self.predictors = tuple(name for each in self._columns for name in each.names)
        self._places = np.unique(self._read(frame), axis=0)
        self.size = len(self._places)
        for each, width in zip(self._columns, np.ptp(self._places, axis=0), strict=True):
            if not width:
                raise ModelError(f"'{each.text}' is the same in every row. Leave it out.")
        if self.size > MOST_PLACES:
            raise ModelError(
                f"There are {self.size:,} different places, past the limit of {MOST_PLACES}. Round "
                "the coordinates, or use a smooth, as in s(x) or s(x, z). In time, ar() and "
                "trend() take long series."
            )

    def _read(self, frame: pd.DataFrame) -> np.ndarray:
        found = []
        for each, is_date in zip(self._columns, self._is_date, strict=True):
            column = each.read(frame)
            if is_date != (column.dtype.kind == "M"):
                kind = "dates" if is_date else "numbers"
                raise ModelError(f"'{each.text}' held {kind} in the training data. Convert it.")
            if is_date:
                column = (column - pd.Timestamp(0, tz=column.dt.tz)) / pd.Timedelta(days=1)
            found.append(columns.numbers(column))
        return np.column_stack(found) + 0.0

    def locate(self, frame: pd.DataFrame, groups: Groups) -> Arrays:
        places = self._read(frame)
        every = pd.DataFrame(np.concatenate([self._places, places]))
        codes = every.groupby([*every], sort=False).ngroup().to_numpy(np.int32)
        return {"codes": codes[self.size :], "places": places}

    def effects(self, role: Role, priors: Priors, arrays: Arrays, weights: np.ndarray) -> Process:
        widths, labels = np.ptp(self._places, axis=0), [each.text for each in self._columns]
        is_one = self._is_isotropic or len(labels) == 1
        width = np.sqrt(np.mean(widths**2)) if is_one else widths
        scale = self.parameter(role, priors, "scale", defaults.process_scale(role.unit))
        usual, others = defaults.length_scale(width), {"labels": None if is_one else labels}
        length = self.parameter(role, priors, "length_scale", usual, **others)
        found = Matern(role.prefix + self.name, self._places, self._nu, scale, length)
        found.guesses = {scale.name: role.unit, length.name: 0.25 * width}
        return found

    def draws_at(self, effects: Effects, draws: Arrays, arrays: Arrays, stream: int | None) -> Nest:
        assert isinstance(effects, Matern)
        known, (codes, rows) = draws[effects.name], np.unique(arrays["codes"], return_index=True)
        if codes[-1] < self.size:
            return known
        what = f"{len(known):,} draws at {codes[-1] + 1:,} places"
        require_memory(24.0 * len(known) * (codes[-1] + 1), what, "Lower num_draws.")
        found, is_new = np.zeros((len(known), codes[-1] + 1)), codes >= self.size
        found[:, : self.size] = known
        found[:, codes[is_new]] = effects.kriged(draws, arrays["places"][rows[is_new]])
        return found


class Matern(Process):
    is_dense = True

    def __init__(
        self, name: str, places: np.ndarray, nu: float, scale: Positive, length: Positive
    ) -> None:
        self.name, self.scale, self.parents, self._length = name, scale, [scale, length], length
        labels = [":".join(f"{each:.15g}" for each in place) for place in places]
        self.shapes, self.axes = {name: (len(places),)}, {name: [labels]}
        self._centre, self._nu = places.mean(0), nu
        self._places, self.pattern = places - self._centre, np.tril_indices(len(places))
        self._squares = self._squared_gaps(self._places)

    def _squared_gaps(self, places: np.ndarray) -> np.ndarray:
        """From the training places, as [length scale, training place, place]."""
        count = math.prod(self._length.shapes[self._length.name])
        pairs = zip(np.split(self._places, count, 1), np.split(places, count, 1), strict=True)
        return np.array([scipy.spatial.distance.cdist(*pair, "sqeuclidean") for pair in pairs])

    def _correlation(self, values: Values, squares: np.ndarray) -> np.ndarray:
        batch = np.shape(values[self.scale.name])
        rates = 2 * self._nu / np.reshape(values[self._length.name], (*batch, -1)) ** 2
        distances = np.sqrt(np.tensordot(rates, squares, 1))
        return np.polyval(_POLYNOMIALS[self._nu], distances) * np.exp(-distances)

    def _own_correlation(self, values: Values) -> np.ndarray:
        return self._correlation(values, self._squares) + _JITTER * np.eye(self.size)

    def entries(self, values: Values) -> np.ndarray:
        matrices = np.nan_to_num(self._own_correlation(values), nan=1.0)
        for matrix in matrices.reshape(-1, self.size, self.size):  # Each becomes its inverse.
            scipy.linalg.lapack.dpotrf(matrix.T, clean=False, overwrite_a=True)
            scipy.linalg.lapack.dpotri(matrix.T, overwrite_c=True)
        return matrices[..., *self.pattern] / np.asarray(values[self.scale.name])[..., None] ** 2

    def log_prior(self, values: Values) -> tf.Tensor:
        lengths, same = tf.unstack(tf.reshape(values[self._length.name], [-1])), np.eye(self.size)
        pairs = zip(lengths, self._squares, strict=True)
        # The root has no slope at 0, so the diagonal goes round it.
        distances = tf.sqrt(sum((2 * self._nu / (k * k) * own for k, own in pairs), same))
        correlation = tf.math.polyval([*np.array(_POLYNOMIALS[self._nu])], distances)
        correlation = correlation * tf.exp(-distances) * (1 - same) + (1 + _JITTER) * same
        lower = tf.linalg.cholesky(correlation)
        white = tf.linalg.triangular_solve(lower, values[self.name][:, None])
        log_det = tf.reduce_sum(tf.math.log(tf.linalg.diag_part(lower)))
        return white_noise(white, values[self.scale.name]) - log_det

    def _parts(self, values: Values, size: int) -> list[tuple[slice, Values]]:
        spans = (slice(at, at + size) for at in range(0, len(values[self.scale.name]), size))
        return [(at, {k.name: values[k.name][at] for k in self.parents}) for at in spans]

    def from_noise(self, values: Values, noise: np.ndarray) -> np.ndarray:
        parts = self._parts(values, max(_NUMBERS_AT_ONCE // self.size**2, 1))
        found = [
            np.matvec(np.linalg.cholesky(self._own_correlation(k)), noise[at]) for at, k in parts
        ]
        return values[self.scale.name][:, None] * np.concatenate(found)

    def kriged(self, values: Values, places: np.ndarray) -> np.ndarray:
        """Joint draws at new places, as [draw, place], by Matheron's rule (Wilson et al., 2020).

        A draw of the prior is corrected by kriging to pass through the training places' effects.
        So each draw is one function, whichever places are asked for.
        """
        places = places - self._centre
        prior = self._prior_functions(values, np.concatenate([self._places, places]))
        weights, found = values[self.name] - prior[:, : self.size], prior[:, self.size :]
        for at, own in self._parts(values, max(_NUMBERS_AT_ONCE // self.size**2, 1)):
            weights[at] = np.linalg.solve(self._own_correlation(own), weights[at, :, None])[..., 0]
        width = max(_NUMBERS_AT_ONCE // self.size // 8, 1)
        for span in (slice(at, at + width) for at in range(0, len(places), width)):
            squares = self._squared_gaps(places[span])
            for at, own in self._parts(values, max(_NUMBERS_AT_ONCE // squares[0].size // 4, 1)):
                found[at, span] += np.vecmat(weights[at], self._correlation(own, squares))
        return found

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


def _log_student(frequencies: np.ndarray, lengths: np.ndarray, df: float) -> np.ndarray:
    """The density of a Student whose scales are 1 over the `lengths`, as [draw, frequency]."""
    dim, squares = lengths.shape[1], lengths**2 @ frequencies.T**2
    constant = math.lgamma((df + dim) / 2) - math.lgamma(df / 2) - dim / 2 * math.log(df * math.pi)
    return constant + np.log(lengths).sum(1)[:, None] - (df + dim) / 2 * np.log1p(squares / df)
