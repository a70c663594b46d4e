"""Mini-batches of a problem's rows."""

from collections.abc import Callable, Iterator

import tensorflow as tf

from tfbayes.annotations import Nest
from tfbayes.data.rows.nests import Batch, batch_of, length, take
from tfbayes.models.problem import Problem
from tfbayes.runtime.replicas import Replicas


class Windows:
    """The rows, repeated without end and cut into windows of `size`, to take mini-batches from.

    If the rows are held, every window has them all.
    """

    def __init__(self, problem: Problem, batch_size: int, replicas: Replicas) -> None:
        self._observed, self._replicas = problem.observed, replicas
        self.size = self._observed.rows.window_size(batch_size)
        self._index = -2
        self._data: Nest = None
        self._following: Iterator[Batch] = iter(())

    def at(self, index: int) -> Nest:
        """One window, weighted to stand for all rows. Any but the next is found by rereading."""
        observed = self._observed
        if observed.rows.source is None:
            return observed.data
        if index not in (self._index, self._index + 1):
            self._following = observed.rows.windows(self.size, index, self._replicas)
        if index != self._index:
            self._data = None  # So that two are not held at once.
            self._index, self._data = index, observed.standing_for_all(next(self._following))
        return self._data


def mini_batch(data: Nest, order: tf.Tensor, cursor: tf.Tensor, size: int) -> Nest:
    """Graph code for the next rows in `order`, which is repeated without end.

    An epoch's ragged last batch is filled from the next epoch, so every row counts equally and
    one weight is right for every batch.
    """
    rows = batch_of(data)
    chosen = tf.gather(order, (cursor + tf.range(size, dtype=tf.int64)) % order.shape[0])
    weight = data.get("weight", 1) * tf.constant(length(rows) / size, data["y"].dtype)
    return {**data, **take(rows, chosen), "weight": weight}


def anchored(
    evaluate: Callable, anchor: tf.Tensor, slope: tf.Tensor, points: tf.Tensor, batch: Nest
) -> tuple[tf.Tensor, tf.Tensor]:
    """Graph code for a batch's values and gradients, with control variates at the `anchor`.

    `slope` is the exact gradient there, and values are relative to the anchor's (Baker, Fearnhead,
    Fox and Nemeth, 2019, "Control variates for stochastic gradient MCMC").
    """
    values, slopes = evaluate(tf.concat([points, anchor[None]], 0), batch)
    error = slopes[-1] - slope
    return values[:-1] - values[-1] - tf.linalg.matvec(points - anchor, error), slopes[:-1] - error
