"""The mean of `y` under each draw of the parameters, a block of draws and rows at a time."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp

from tfbayes.annotations import Distribution, Nest
from tfbayes.errors import ModelError
from tfbayes.likelihoods.support import outcome_of, unwrapped
from tfbayes.likelihoods.tails import truncated_moments
from tfbayes.prediction.sweep import Sweep, length_of
from tfbayes.runtime.memory import require_memory

tfd = tfp.distributions


class Block(NamedTuple):
    """The moments of `y` at some draws and rows, as [draw, row, ...]. Classes are the last axis."""

    draws: slice
    rows: slice
    mean: np.ndarray
    variance: np.ndarray | None = None


class MeansSweep(Sweep):
    @property
    def is_circular(self) -> bool:
        return isinstance(self._example[0], tfd.VonMises)

    def blocks(
        self, with_variance: bool = False, of_exp: bool = False, chosen: np.ndarray | None = None
    ) -> Iterator[Block]:
        """Cover the `chosen` draws and all rows. `of_exp` takes exp(y), of a normal `y`."""
        is_categorical = outcome_of(self._example[0]) == "categorical"
        shape = (self._rows, *self._likelihood.row_shape, *[-1] * is_categorical)

        def describe(distribution: Distribution, *_: Nest) -> tuple:
            return (
                *(tf.reshape(k, shape) for k in moments_of(distribution, with_variance, of_exp)),
            )

        def rows_first(values: tuple, _: tf.Tensor) -> tuple:
            """Which is how they are computed and how they are summed."""
            return (*(tf.transpose(each, [1, 0, *range(2, len(shape) + 1)]) for each in values),)

        name = "blocks", shape, with_variance, of_exp
        for span, chunks in self._chunks(name, describe, rows_first, self._rows, chosen):
            for draws, values, _ in chunks:
                real = (each[: length_of(span), : length_of(draws)] for each in values)
                yield Block(draws, span, *(each.swapaxes(0, 1) for each in real))

    def means_at(self, chosen: np.ndarray | None, of_exp: bool) -> np.ndarray:
        """The means of the `chosen` draws, by default all, as [draw, row, ...]."""
        count, found = len(self._weights if chosen is None else chosen), np.empty(0)
        for draws, rows, mean, _ in self.blocks(False, of_exp, chosen):
            if not found.size:
                require_room(count, self.num_rows, mean[0, 0].nbytes)
                found = np.empty((count, self.num_rows, *mean.shape[2:]), mean.dtype)
            found[draws, rows] = mean
        return found


def require_room(num_draws: int, num_rows: int, bytes_each: int) -> None:
    what, remedy = f"{num_draws:,} draws at {num_rows:,} rows", "Lower num_draws, or use average."
    require_memory(float(num_draws) * num_rows * bytes_each, what, remedy)


def moments_of(distribution: Distribution, with_variance: bool, of_exp: bool) -> list[tf.Tensor]:
    """The mean and perhaps the variance of `y`, or of each class's indicator."""
    own, shape = unwrapped(distribution), distribution.batch_shape
    if outcome_of(own) == "categorical":
        is_ordinal = isinstance(own, tfd.OrderedLogistic)
        shares = own.categorical_probs() if is_ordinal else tf.nn.softmax(own.logits_parameter())
        shares = tf.broadcast_to(shares, (*shape, shares.shape[-1]))
        return [shares, shares * (1 - shares)][: 1 + with_variance]
    if type(own) is tfd.TruncatedNormal:
        return [tf.broadcast_to(k, shape) for k in truncated_moments(own)][: 1 + with_variance]
    if of_exp:
        distribution = tfd.LogNormal(distribution.mean(), distribution.stddev())
    try:
        # A Student's centre stands for its mean, which it lacks at one degree of freedom or less.
        has_centre = isinstance(own, tfd.StudentT | tfd.Cauchy)
        mean = tf.broadcast_to(own.loc, shape) if has_centre else distribution.mean()
        return [mean, distribution.variance()] if with_variance else [mean]
    except NotImplementedError as error:
        raise ModelError(
            f"The {type(own).__name__} likelihood has no moments in closed form. Average the "
            "draws of predict(x).sample(n) instead."
        ) from error
