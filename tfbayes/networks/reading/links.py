"""Whether a network's outputs suit a family, and how they give its linear predictor."""

import numpy as np
import tensorflow as tf

from tfbayes.errors import ModelError
from tfbayes.likelihoods.families import FAMILIES, look_up
from tfbayes.networks.reading.outputs import Output
from tfbayes.ops.networks.joining import Undo

_MOST_CORRELATED = 128


def check_shape(name: str, shape: tuple[int, ...]) -> None:
    if look_up(name).has_output_per_class and shape[-1] == 1:
        raise ModelError(
            f'likelihood="{name}" needs one output for each class, but a row of outputs has shape '
            f'{shape}. For a single logit, use likelihood="bernoulli".'
        )
    if look_up(name).classes == "ordered" and shape != (1,):
        raise ModelError(
            f'likelihood="{name}" needs one output a row, which the cutpoints divide into classes, '
            f"but a row of outputs has shape {shape}. End the network in Dense(1)."
        )
    if shape[-1] % (look_up(name).outputs_per_value or 1):
        raise ModelError(
            f'likelihood="{name}" needs means and then as many raw scales, but the network has '
            f"{shape[-1]} outputs. Give its last layer two units a target."
        )


def check_joint(name: str, outputs: list[Output], width: int) -> None:
    if not 1 < width <= _MOST_CORRELATED or any(each.is_masked for each in outputs):
        raise ModelError(
            f'likelihood="{name}" correlates 2 to {_MOST_CORRELATED} outputs, none of them masked, '
            f'and the network has {width:,} a row. Use likelihood="gaussian".'
        )


def undoing(name: str, output: Output) -> Undo:
    """How to get the family's linear predictor from an output, which may be its mean."""
    link, loss = look_up(name).link, output.loss
    if not (loss and loss.likelihood and FAMILIES[loss.likelihood].link == link):
        loss = None
    if link == "log" and (loss.takes_means if loss else output.is_positive):
        return _undoing_a_rate(name, output)
    if link != "logit" or look_up(name).classes == "ordered":
        return False
    activation = "softmax" if look_up(name).has_output_per_class else "sigmoid"
    if output.has_logits and output.activation == activation:
        return True
    if loss and loss.takes_means != output.is_probability and not output.has_logits:
        taken, given = ("probabilities", "logits")[:: 1 if loss.takes_means else -1]
        raise ModelError(
            f"The network's loss, {loss.name}, takes {taken}, but its outputs are {given}. Train "
            f'it with activation="{activation}" on each output layer, or with no activation and '
            "from_logits=True."
        )
    if output.activation is None:
        return False
    if output.is_probability and not output.has_logits:
        if activation == "sigmoid":
            return "logit"
        if output.activation == "softmax":
            return "log"
    raise ModelError(
        f'The network ends in a {output.activation}, which likelihood="{name}" cannot undo. End it '
        f"with logits, or with a {activation} on the last axis of each output."
    )


def _undoing_a_rate(name: str, output: Output) -> Undo:
    family = look_up(name)
    at_zero = family.distribution(
        tf.zeros(()), **dict.fromkeys(family.parameters, tf.constant(0.5))
    )
    if not np.isclose(at_zero.mean(), 1):
        raise ModelError(
            f'The network gives the mean of y, but likelihood="{name}" takes another linear '
            "predictor. Train it on that likelihood, and end it without an activation."
        )
    if not output.least > 0:
        raise ModelError(
            f'The network gives the mean of y, which likelihood="{name}" needs to be positive, but '
            f'it is {output.least:g} in a row. Train it with an "exponential" or "softplus" end.'
        )
    return "log"
