"""The collective ops that join a strategy's workers: an all-reduce sum and an all-gather."""

import functools
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from tfbayes.errors import InferenceError, private_member

# How a collective op fails when a worker is lost. A problem's own code raises other types.
_LOST = (
    tf.errors.InternalError,
    tf.errors.UnavailableError,
    tf.errors.AbortedError,
    tf.errors.CancelledError,
    tf.errors.DeadlineExceededError,
)
_STOPPED = (
    "Another worker has stopped or cannot be reached. Start all workers again with the same "
    "call; with a checkpoint they go on from where they were."
)
_OUT_OF_STEP = (
    "The workers have moved the same chains to different points, as machines that round "
    "differently can. Use machines of one kind, with the same libraries. With a checkpoint, the "
    "same call goes on from where they last agreed."
)
# A relative difference between two workers' points that is more than rounding.
_MAX_DISAGREEMENT = 1e-5
_FUNCTION_ATTRIBUTES = "tensorflow.python.eager.polymorphic_function.attributes"


def is_in_cluster() -> bool:
    """Whether this process is one of several workers. It then sees the others' devices."""
    devices = map(tf.DeviceSpec.from_string, (k.name for k in tf.config.list_logical_devices()))
    return len({(each.job, each.task) for each in devices}) > 1


def fault_of_workers(error: tf.errors.OpError) -> InferenceError | None:
    """The error to raise in place of `error`, if an all-reduce in a graph caused it."""
    if _OUT_OF_STEP in error.message:  # The text of the assert in `sum_in_graph`.
        return InferenceError(_OUT_OF_STEP)
    return InferenceError(_STOPPED) if isinstance(error, _LOST) and is_in_cluster() else None


class Collectives:
    """All-reduce and all-gather. Every worker must make the same calls, in the same order.

    A strategy numbers its collectives as it traces them. So each is traced once, for any length,
    and a worker that traces one of its programs again stays in step with the rest.
    """

    def __init__(self, strategy: tf.distribute.Strategy) -> None:
        self._distribute = strategy.experimental_distribute_values_from_function
        ids = self._distribute(lambda context: context.replica_id_in_sync_group)
        self._first, *others = (int(each) for each in strategy.experimental_local_results(ids))
        self.worker = self._first // (1 + len(others))
        self.num_workers = strategy.num_replicas_in_sync // (1 + len(others))
        if self.num_workers > 1:
            self._sum = self._traced(lambda k: strategy.reduce("sum", k, None), tf.zeros_like)
            # An empty tensor crashes TensorFlow's gather.
            self._gather = self._traced(lambda k: strategy.gather(k, 0), lambda k: 0 * k[:1])

    def _traced(self, collective: Callable, for_other_devices: Callable) -> Callable:
        def of_vector(vector: tf.Tensor) -> tf.Tensor:
            def on_replica(context: tf.distribute.experimental.ValueContext) -> tf.Tensor:
                is_first = context.replica_id_in_sync_group == self._first
                return vector if is_first else for_other_devices(vector)

            return collective(self._distribute(on_replica))

        # Inlined in a loop, a collective is known by the loop's name, which differs between workers
        # whose shards differ. They would then wait for one another for ever.
        no_inline = {private_member(_FUNCTION_ATTRIBUTES, "NO_INLINE"): True}
        function = tf.function(of_vector, autograph=False, experimental_attributes=no_inline)
        return function.get_concrete_function(tf.TensorSpec([None], tf.float64))

    def sum_in_graph(self, values: tf.Tensor, points: tf.Tensor) -> tf.Tensor:
        """All-reduce float64 `values`, which have one row for each of the `points`.

        A checksum asserts that all workers hold the same points. XLA cannot compile this on a CPU.
        """
        terms = tf.cast(points, tf.float64) * np.cos(np.arange(points.shape[1]))
        checksum = tf.reduce_sum(terms, 1)
        own = tf.concat([values, checksum[:, None]], 1)
        total = tf.reshape(self._sum(tf.reshape(own, [-1])), own.shape)
        gap = tf.abs(total[:, -1] / self.num_workers - checksum)
        differs = tf.reduce_any(gap > _MAX_DISAGREEMENT * tf.reduce_sum(tf.abs(terms), 1))
        with tf.control_dependencies([tf.raw_ops.Assert(condition=~differs, data=[_OUT_OF_STEP])]):
            return total[:, :-1]

    def sum(self, vector: np.ndarray) -> np.ndarray:
        return self._call(self._sum, vector)

    def gather(self, message: bytes) -> list[bytes]:
        """Every worker's message, in order. The bytes travel as float64, which any device takes."""
        words = np.frombuffer(message + bytes(-len(message) % 8), np.float64)
        rest, messages = self._call(self._gather, np.r_[len(message), words]), []
        while len(rest):
            size = int(rest[0])
            words, rest = np.split(rest[1:], [-(-size // 8)])
            messages.append(words.tobytes()[:size])
        return list(filter(None, messages))

    def _call(self, collective: Callable, vector: np.ndarray) -> np.ndarray:
        try:
            return collective(tf.constant(vector, tf.float64)).numpy()
        except tf.errors.OpError as error:
            raise InferenceError(_STOPPED) from error


collectives_of = functools.cache(Collectives)
