"""Groups whose levels are related by a known covariance, such as a phylogeny's or a pedigree's."""

from typing import Any

import numpy as np
import pandas as pd
import scipy.linalg
import tensorflow as tf

from tfbayes.annotations import Values
from tfbayes.errors import ModelError
from tfbayes.formulas.coordinates import small
from tfbayes.formulas.parameters.effects import GroupEffects
from tfbayes.formulas.parameters.process import Process, white_noise
from tfbayes.formulas.terms.levels import Levels

MOST_LEVELS = 3_000
# As shares of the mean variance: the rounding that a table may have, and what clones need added.
_ROUNDING, _JITTER = 1e-3, 1e-8


class Relatedness:
    """A checked covariance, in the order of its `levels`."""

    def __init__(self, name: str, given: Any) -> None:
        what = f"The covariance of '{name}'"
        if not isinstance(given, pd.DataFrame) or given.shape[0] != given.shape[1]:
            raise ModelError(
                f"{what} must be a square DataFrame, with the levels' labels as its index and its "
                "columns. Read a file with index_col=0."
            )
        if len(given) > MOST_LEVELS:
            raise ModelError(
                f"{what} has {len(given):,} levels, past the limit of {MOST_LEVELS:,}."
            )
        sides = [pd.Series(each, name=name).to_frame() for each in (given.index, given.columns)]
        self.levels = Levels(sides[0])
        rows, across = (self.levels.find(each, True)[0] for each in sides)
        if not np.array_equal(np.sort(across), np.arange(len(self.levels.labels))):
            raise ModelError(f"{what} must have the same labels, each once, down and across.")
        matrix = given.apply(pd.to_numeric, errors="coerce").to_numpy(float, na_value=np.nan)
        matrix = matrix[np.ix_(np.argsort(rows), np.argsort(across))]
        self.variance = float(np.diag(matrix).mean())
        if not np.abs(matrix - matrix.T).max() <= _ROUNDING * abs(self.variance):
            raise ModelError(f"{what} must be symmetric, with a number in every cell. Fill it in.")
        values, vectors = np.linalg.eigh((matrix + matrix.T) / 2)
        if values[0] <= -_ROUNDING * self.variance or self.variance <= 0:
            raise ModelError(
                f"{what} has a negative eigenvalue, {values[0]:.3g}, so it is no covariance. If it "
                "holds distances, turn them into one first."
            )
        floored = np.maximum(values, _JITTER * self.variance)
        self.root = np.linalg.cholesky((vectors * floored) @ vectors.T)
        self.whitener = scipy.linalg.solve_triangular(self.root, np.eye(len(given)), lower=True)


class Related(Process):
    """Effects [level, term], whose covariance is the known one times that of one level's terms."""

    is_dense = True

    def __init__(self, alone: GroupEffects, known: Relatedness) -> None:
        self.name, self.shapes, self.axes = alone.name, alone.shapes, alone.axes
        self.parents, self._alone, self._known = alone.components[:-1], alone, known
        self.guesses = {alone.scale.name: 0.5 * alone.rough_scale}
        self.pattern, width = np.tril_indices(self.size), self.shapes[self.name][1]
        self.seconds = 2e-8 * self.size**2
        levels, self._terms = np.divmod(self.pattern, width)
        self._by_level = (known.whitener.T @ known.whitener)[*levels]

    def entries(self, values: Values) -> np.ndarray:
        return self._alone.level_precision(values)[..., *self._terms] * self._by_level

    def log_prior(self, values: Values) -> tf.Tensor:
        lower, (levels, width) = self._alone.factor(values), self.shapes[self.name]
        white = tf.unstack(tf.matmul(self._known.whitener, values[self.name]), axis=-1)
        log_det = levels * small.log_det(lower)[0] + width * np.log(np.diag(self._known.root)).sum()
        return sum(white_noise(each, 1.0) for each in small.solve(lower, white)) - log_det

    def from_noise(self, values: Values, noise: np.ndarray) -> np.ndarray:
        related = noise.reshape(len(noise), -1, len(self._known.root)) @ self._known.root.T
        roots = np.linalg.cholesky(np.linalg.inv(self._alone.level_precision(values)))
        return (roots @ related).swapaxes(1, 2).reshape(noise.shape)
