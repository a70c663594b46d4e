"""The stages of a `tf.data` pipeline, which TensorFlow shows only by its private classes."""

import functools

import tensorflow as tf

from tfbayes.errors import moved, private_member


def stages_of(dataset: tf.data.Dataset) -> list[tf.data.Dataset]:
    """From the last stage back to the source."""
    stages = [dataset]
    for stage in stages:
        stages += private_member(stage, "_inputs")()
        # A reader of several files at once hides its interleaving stage.
        inner = getattr(stage, "_impl", None)
        stages += [inner] if "Interleave" in type(inner).__name__ else []
    return stages


def has_stage(dataset: tf.data.Dataset, *kinds: str) -> bool:
    return any(kind in type(each).__name__ for each in stages_of(dataset) for kind in kinds)


def is_endless(dataset: tf.data.Dataset) -> bool:
    _require_known_stages()
    if dataset.cardinality() != tf.data.UNKNOWN_CARDINALITY:
        return dataset.cardinality() == tf.data.INFINITE_CARDINALITY
    # A filter hides the length of what it is given, and so does a repeat of an unknown length.
    kind, inputs = type(dataset).__name__, private_member(dataset, "_inputs")()
    if "Repeat" in kind and private_member(dataset, "_count") < 0:
        return True
    return bool(inputs) and "Take" not in kind and all(map(is_endless, inputs))


@functools.cache
def _require_known_stages() -> None:
    """Fail loudly if TensorFlow has renamed a stage, which would otherwise go unrecognised."""
    reader = tf.data.TextLineDataset(["never opened"], num_parallel_reads=2)
    example = reader.flat_map(tf.data.Dataset.from_tensors).shuffle(1).repeat().take(1)
    for kind in ("Interleave", "FlatMap", "Shuffle", "Repeat", "Take"):
        if not has_stage(example, kind):
            raise moved(f"the {kind} dataset", "tensorflow.data")
