"""Mini-batches of a problem's rows."""

from typing import Any

import tensorflow as tf

from tfbayes.data.rows.source import rows_of
from tfbayes.data.rows.streams import length, take
from tfbayes.data.rows.windows import Windows
from tfbayes.models.row_problem import RowProblem


def mini_batch(data: Any, order: tf.Tensor, cursor: tf.Tensor, size: int) -> Any:
    """Graph code for the next rows in `order`, which is repeated without end.

    An epoch's ragged last batch is filled from the next epoch, so every row counts equally and
    one weight is right for every batch.
    """
    rows = rows_of(data)
    chosen = tf.gather(order, (cursor + tf.range(size, dtype=tf.int64)) % order.shape[0])
    weight = data.get("weight", 1) * tf.constant(length(rows) / size, data["y"].dtype)
    return {**data, **take(rows, chosen), "weight": weight}


def window_data(problem: RowProblem, windows: Windows, index: int) -> Any:
    """The data to take mini-batches from. If the rows are resident, every window has them all."""
    return problem.standing_for_all(windows.at(index)) if problem.is_streamed else problem.data


def anchored(
    values_and_gradients: Any, anchor: tf.Tensor, slope: tf.Tensor, points: tf.Tensor, batch: Any
) -> tuple[tf.Tensor, tf.Tensor]:
    """Graph code for a batch's estimates, less its errors at a point where `slope` is the truth.

    Little noise is left near that point, however many rows there are (Baker, Fearnhead, Fox and
    Nemeth, 2019, "Control variates for stochastic gradient MCMC"). Values are measured from it.
    """
    values, slopes = values_and_gradients(tf.concat([points, anchor[None]], 0), batch)
    error = slopes[-1] - slope
    return values[:-1] - values[-1] - tf.linalg.matvec(points - anchor, error), slopes[:-1] - error
