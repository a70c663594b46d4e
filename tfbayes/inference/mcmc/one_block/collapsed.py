"""`Collapsed`: a problem as the one-block sampler sees it."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tfbayes.annotations import Nest
from tfbayes.models.problem import Problem

MOST_OUTER = 14
_SECONDS_A_BATCH, _MOST_BATCH = 0.02, 256


class Collapsed(NamedTuple):
    """A problem whose latent values can be drawn given a few "outer" coordinates.

    Attributes:
        starts: Guesses at those coordinates, with the best first. In each, 1 is a large change.
        seconds: About what a point costs. It is counted from the work, and not timed.
        complete: Graph code from outer points, a seed and a spread of 0 or 1 to whole flat points
            and the log density of their latent part. None if there is no such part.
        least_batch: Fewer points than this would cost almost as much.
    """

    problem: Problem
    starts: np.ndarray
    seconds: float
    complete: Callable[[tf.Tensor, tf.Tensor, tf.Tensor], list[tf.Tensor]] | None = None
    least_batch: int = 8

    @property
    def batch_size(self) -> int:
        size = 1 << max(int(_SECONDS_A_BATCH / self.seconds), 1).bit_length() - 1
        return int(np.clip(size, self.least_batch, _MOST_BATCH))

    def weigh(self, outer: tf.Tensor, seed: Nest, spread: Nest, data: Nest) -> list[tf.Tensor]:
        """Whole points, their log density, and an estimate of that of their outer part."""
        points, of_latent = self.complete(outer, seed, spread) if self.complete else (outer, 0.0)
        points = tf.cast(points, self.problem.dtype)
        log_prob = self.problem.density().values(points, data)
        return [points, log_prob, tf.cast(log_prob, tf.float64) - of_latent]

    def log_marginal(self, outer: np.ndarray, rng: np.random.Generator | None = None) -> np.ndarray:
        """With no `rng`, the latent values are at their mode, so that it is a smooth function."""
        problem, spread = self.problem, np.float64(rng is not None)
        program = problem.cache.program("log marginal", lambda *k: self.weigh(*k)[2], "light")

        if not (count := len(outer)):
            return np.empty(0)
        size, _ = self.batch_size, problem.density()  # Its checks run eagerly, so before a trace.
        batches = outer[np.arange(-(-count // size) * size).clip(max=count - 1)]
        seeds = (rng or np.random.default_rng(0)).integers(2**31, size=(count, 2), dtype=np.int32)

        def one(at: int) -> np.ndarray:
            return program(batches[at : at + size], seeds[at], spread, problem.data).numpy()

        # The first call traces the program, on the thread that gets Ctrl-C.
        done = [] if program.traces else [one(0)]
        with ThreadPoolExecutor(2) as pool:
            found = np.concatenate([*done, *pool.map(one, range(size * len(done), count, size))])
        return np.where(np.isfinite(found), found, -np.inf)[:count]
