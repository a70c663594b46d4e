"""A mean with its standard error and its verdict, from batches, in constant memory."""

from collections.abc import Sequence

import numpy as np
import scipy.stats
import tensorflow as tf

from tfbayes.annotations import Nest
from tfbayes.diagnostics import checks, statistics
from tfbayes.diagnostics.verdict import Diagnostics, Doubt
from tfbayes.results.estimate import Estimate

_TAIL_DRAWS = 2**18
_MIN_EFFECTIVE = 30


class RunningMean:
    """The mean of `count` rows. For quasi-Monte Carlo, each batch has `replicates` equal groups."""

    def __init__(self, count: int, replicates: int) -> None:
        self._count, self._replicates = count, replicates
        self._seen = self._invalid = 0
        self._origin = self._sums = self._squares = np.zeros(())
        self._sizes: list[np.ndarray] = []

    def add(self, values: np.ndarray) -> None:
        values = values[: self._count - self._seen]
        if not np.isfinite(values.sum()):
            finite = np.isfinite(values)
            self._invalid += int((~finite).any(axis=1).sum())
            values = np.where(finite, values, 0.0)
        if not self._seen:  # Sums about a typical value keep a small spread's precision.
            self._origin = np.median(values, axis=0)
        offsets = values - self._origin
        groups = offsets.reshape(self._replicates or 1, -1, values.shape[1])
        self._sums = self._sums + groups.sum(axis=1)
        self._squares = self._squares + np.einsum("ij,ij->j", offsets, offsets)
        if self._seen < _TAIL_DRAWS:
            self._sizes.append(np.abs(offsets).max(axis=1))
        self._seen += len(values)

    def estimate(self, outputs: Nest, doubts: Sequence[Doubt] = ()) -> Estimate:
        """The result, in the structure of the specs in `outputs`. `doubts` join its verdict."""
        count, groups = self._seen, self._replicates
        offset = self._sums.sum(axis=0) / count
        error = np.sqrt(np.maximum(self._squares / count - offset**2, 0) / (count - 1))
        if groups:
            # Widened, so that the normal's 95% interval is the t's.
            widening = scipy.stats.t.ppf(0.975, groups - 1) / 1.96
            error = widening * (self._sums * groups / count).std(axis=0, ddof=1) / np.sqrt(groups)
        shapes = [tuple(spec.shape) for spec in tf.nest.flatten(outputs)]
        edges = np.cumsum([int(np.prod(shape)) for shape in shapes])[:-1]

        def structured(flat: np.ndarray) -> Nest:
            parts = zip(np.split(flat, edges), shapes, strict=True)
            return tf.nest.pack_sequence_as(outputs, [part.reshape(s)[()] for part, s in parts])

        diagnostics = Diagnostics((*doubts, *self._doubts()))
        return Estimate(structured(self._origin + offset), structured(error), diagnostics)

    def _doubts(self) -> list[Doubt]:
        if self._invalid:
            sentence = (
                f"fn was NaN or infinite at {self._invalid:,} points, which were counted as 0. "
                "Narrow the region to where it is defined."
            )
            return [Doubt("invalid_values", sentence)]
        sizes = np.concatenate(self._sizes)
        if sizes.max() <= 1e-5 * np.abs(self._origin).max() > 0:
            return []
        effective = sizes.sum() ** 2 / max(np.square(sizes).sum(), 1e-300) * self._seen / len(sizes)
        if effective < _MIN_EFFECTIVE:
            sentence = (
                f"Only about {effective:.0f} of the points carry the estimate, so its standard "
                "error cannot be trusted. Raise num_draws, or draw more often where fn is large."
            )
            return [Doubt("few_points", sentence)]
        # Few distinct values, as of an indicator or a count, have no tail to fit.
        tail = sizes[sizes > np.quantile(sizes, 1 - min(0.2, 3 / len(sizes) ** 0.5))]
        if len(tail) < 25 or len(np.unique(tail)) < len(tail) / 2:
            return []
        return checks.heavy_tail(statistics.pareto_k(np.log(tail), len(sizes)), 0.0, "values")
