"""Joining a network's outputs into the one tensor that a likelihood takes."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Literal, NamedTuple

import numpy as np
import tensorflow as tf

from tfbayes.annotations import Nest
from tfbayes.ops.networks.keras_internals import logits_of, mask_of

# The logit of a class that a head does not have, where other heads have more classes.
_ABSENT = -1e4
# The least rate or probability whose log is taken.
_LEAST = 1e-20

# How an output becomes a linear predictor: as it is, by the logits that Keras keeps, or by a link.
Undo = bool | Literal["log", "logit"]
Manner = Literal["side_by_side", "means_first", "by_class"]


class Joining(NamedTuple):
    """How to join a network's outputs into one tensor. Served `.keras` files store these fields.

    Attributes:
        order: The outputs' places in `tf.nest.flatten`, in the order of the parts of `y`.
        logits: For each of those, how its final activation is undone.
        manner: "side_by_side" joins the last axes. "means_first" splits each output into means and
            raw scales, and puts all the means first. "by_class" gives each output its own rows of
            classes. Outputs that differ in their other axes are flattened first.
    """

    order: Sequence[int]
    logits: Sequence[Undo]
    manner: Manner = "side_by_side"

    def join(self, outputs: Nest) -> tf.Tensor:
        pairs = zip(self._ordered(outputs), self.logits, strict=True)
        return self._join([_undone(part, how) for part, how in pairs], _ABSENT)

    def counted(self, outputs: Nest) -> tf.Tensor:
        """Which entries of the joined outputs no Keras mask leaves out."""

        def spread(part: tf.Tensor) -> tf.Tensor:
            mask, everything = mask_of(part), tf.ones_like(part, tf.bool)
            if mask is None:
                return everything
            return everything & mask[(..., *[None] * (part.shape.rank - mask.shape.rank))]

        return self._join([spread(part) for part in self._ordered(outputs)], False)

    def _ordered(self, outputs: Nest) -> list[tf.Tensor]:
        parts = tf.nest.flatten(outputs)
        return [parts[place] for place in self.order]

    def _join(self, parts: list[tf.Tensor], filler: float) -> tf.Tensor:
        parts = [part[:, None] if part.shape.rank == 1 else part for part in parts]
        if len(parts) == 1:
            return parts[0]
        if self.manner == "by_class":
            most = max(part.shape[-1] for part in parts)
            parts = [tf.reshape(k, [-1, math.prod(k.shape[1:-1]), k.shape[-1]]) for k in parts]
            pad = partial(tf.pad, constant_values=filler)
            return tf.concat([pad(k, [[0, 0], [0, 0], [0, most - k.shape[-1]]]) for k in parts], 1)
        if self.manner == "means_first":
            means, scales = zip(*(tf.split(part, 2, -1) for part in parts), strict=True)
            parts = [*means, *scales]
        if len({tuple(part.shape[1:-1]) for part in parts}) > 1:
            parts = [tf.reshape(part, [-1, math.prod(part.shape[1:])]) for part in parts]
        return tf.concat(parts, -1)


def _undone(output: tf.Tensor, how: Undo) -> tf.Tensor:
    if isinstance(how, bool):
        return logits_of(output) if how else output
    logs = tf.math.log(tf.maximum(output, _LEAST))
    if how == "log":
        return logs
    # A probability that has rounded to 1 is taken for the number next below.
    return logs - tf.math.log(tf.maximum(1 - output, np.finfo(output.dtype.name).epsneg))
