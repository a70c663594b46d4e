"""A linearised network's outputs, from the arrays and settings that a served model stores."""

import tensorflow as tf

from tfbayes.annotations import Nest, Stored, Values
from tfbayes.ops.networks import gauss_newton, keras_call
from tfbayes.ops.networks.jacobians import Network, jacobian

_BLOCK_KEYS = ("sd", "left", "right", "entries", "scales", "directions", "kept")


def linearised_outputs(
    network: Network, own: list, x: Nest, width: int, arrays: Values, how: dict[str, Stored]
) -> tuple[tf.Tensor, tf.Tensor | None]:
    """The outputs' mean, [row, width], and their covariance, which one drawn function lacks.

    The network is linear about the weights `own`. Any "step_K" leads from there to a block's mean.
    """
    shortcut = how.get("shortcut") or {"tensors": range(len(own)), "inflation": 1.0}
    tensors = list(shortcut["tensors"])

    def of_tensors(some: list, x: Nest) -> tf.Tensor:
        return network(keras_call.substitute(own, tensors, some), x)

    manner = {name: how[name] for name in ("joined", "sequential", "sites") if name in how}
    mean, pieces = jacobian(of_tensors, [own[at] for at in tensors], x, width, **manner)
    places = tensors[: len(pieces)]
    if "step_0" in arrays:
        steps = [arrays[f"step_{at}"] for at in places]
        mean = gauss_newton.moved_outputs(mean, pieces, steps)[:, 0]
    blocks = [
        {key: arrays[f"{key}_{at}"] for key in _BLOCK_KEYS if f"{key}_{at}" in arrays}
        for at in places
    ]
    if not all(blocks):
        return mean, None
    return mean, shortcut["inflation"] * gauss_newton.output_covariance(pieces, blocks)
