"""From a network's outputs to the distribution of `y`."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from tfbayes.annotations import Distribution, Values
from tfbayes.errors import FunctionError, ModelError, PrivateAPIError
from tfbayes.likelihoods.families import FAMILIES
from tfbayes.likelihoods.families.family import Auxiliary, Family
from tfbayes.likelihoods.families.normal import GAUSSIAN
from tfbayes.likelihoods.likelihood import by_row, row_log_prob
from tfbayes.likelihoods.support import check_support
from tfbayes.networks.reading.outputs import Output
from tfbayes.networks.reading.targets import Pairing
from tfbayes.ops.networks.gauss_newton import symmetric_root
from tfbayes.ops.networks.joining import Joining, Manner, Undo
from tfbayes.runtime.compiled import randomness

NOISE = "noise_scale"
# How to join several outputs, by the number of outputs that one value of `y` takes.
_MANNERS: dict[int | None, Manner] = {1: "side_by_side", 2: "means_first", None: "by_class"}


def family_of(likelihood: Any) -> Family | None:
    """Look up a named likelihood's family. The user's own function has None."""
    if callable(likelihood):
        return None
    return FAMILIES[likelihood]


def _check_shape(name: str, shape: tuple[int, ...]) -> None:
    if FAMILIES[name].has_output_per_class and shape[-1] == 1:
        raise ModelError(
            f'likelihood="{name}" needs one output for each class, but a row of outputs has shape '
            f'{shape}. For a single logit, use likelihood="bernoulli".'
        )
    if shape[-1] % (FAMILIES[name].outputs_per_value or 1):
        raise ModelError(
            f'likelihood="{name}" needs means and then as many raw scales, but the network has '
            f"{shape[-1]} outputs. Give its last layer two units a target."
        )


def _undoing(name: str, output: Output) -> Undo:
    """How to get the family's linear predictor from an output, which may be its mean."""
    link, loss = FAMILIES[name].link, output.loss
    if not (loss and loss.likelihood and FAMILIES[loss.likelihood].link == link):
        loss = None
    if link == "log" and (loss.takes_means if loss else output.is_positive):
        return _undoing_a_rate(name, output)
    if link != "logit":
        return False
    activation = "softmax" if FAMILIES[name].has_output_per_class else "sigmoid"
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
    family = FAMILIES[name]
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


@dataclass(frozen=True)
class Head:
    """A likelihood on a network. Its methods take outputs as [row, width], and logits for classes.

    Attributes:
        family: The family on the network's scale: normal for a lognormal. None for a `function`.
        shape: The shape of one row of the network's joined outputs.
        joining: How the outputs are joined.
        outputs: The network's outputs, in that order.
        typical: Rough values of the family's own parameters, for computing a mean.
        shares_noise: Whether those parameters vary only along the last axis, as in earlier files.
    """

    name: str
    family: Family | None
    shape: tuple[int, ...]
    joining: Joining
    outputs: list[Output]
    dtype: tf.DType
    function: Any = None
    typical: Values | None = None
    shares_noise: bool = False

    @classmethod
    def of(cls, likelihood: Any, pairing: Pairing, dtype: tf.DType) -> "Head":
        family, outputs = family_of(likelihood), pairing.outputs
        manner: Manner = "side_by_side"
        if family is not None and pairing.is_split:
            for output in outputs:
                _check_shape(likelihood, output.shape)
            manner = _MANNERS[family.outputs_per_value]
        logits = [family is not None and _undoing(likelihood, each) for each in outputs]
        is_per_class = family is not None and family.has_output_per_class
        if is_per_class and sum(map(bool, logits)) > 1 and not pairing.is_split:
            raise ModelError(
                "Several outputs end in a softmax, so y needs a part for each. Pass a dict by "
                "their names, or a list in their order."
            )
        joining = Joining(pairing.order, logits, manner)
        blanks = {at: tf.zeros((1, *k.shape)) for at, k in zip(pairing.order, outputs, strict=True)}
        shape = tuple(joining.counted(blanks).shape[1:])
        if family is None:
            return cls("custom", None, shape, joining, outputs, dtype, likelihood)
        _check_shape(likelihood, shape)
        return cls(likelihood, family.of_log_y or family, shape, joining, outputs, dtype)

    @property
    def is_masked(self) -> bool:
        return any(each.is_masked for each in self.outputs)

    @property
    def width(self) -> int:
        return math.prod(self.shape)

    @property
    def parameters(self) -> Mapping[str, Auxiliary]:
        return self.family.parameters if self.family else {}

    @property
    def last_axis(self) -> tuple[int, ...]:
        return self.shape[-1:] if self.shape[-1] > 1 else ()

    @property
    def auxiliary_shape(self) -> tuple[int, ...]:
        """The shape of each of the family's own parameters: every output has its own value."""
        return self.last_axis if self.shares_noise or self.width == self.shape[-1] else self.shape

    @property
    def is_gaussian(self) -> bool:
        return self.family is GAUSSIAN

    @property
    def on_log_scale(self) -> bool:
        return self.family is not None and self.family is not FAMILIES[self.name]

    @property
    def is_classifier(self) -> bool:
        return self.family is not None and self.family.classes is not None

    @property
    def num_classes(self) -> int | None:
        """The number of classes if each has an output, and otherwise None."""
        return self.shape[-1] if self.family and self.family.has_output_per_class else None

    def check_shape_of_y(self, row_shape: tuple[int, ...]) -> None:
        size = self.family and self.width // (self.family.outputs_per_value or self.shape[-1])
        if size and math.prod(row_shape) != size:
            raise ModelError(
                f'The network gives {self.width} outputs a row, so with likelihood="{self.name}" y '
                f"needs {size} a row, but it has {math.prod(row_shape)}. Change the last layer's "
                'size, or choose another likelihood, such as "heteroscedastic" or "categorical".'
            )

    def check_y(self, y: np.ndarray) -> None:
        """Refuse values outside the likelihood's support."""
        own = dict.fromkeys(self.parameters, tf.constant(0.5, self.dtype))
        try:
            distribution = self.distribution(tf.ones((1, self.width), self.dtype), own, y.shape[1:])
        except (ModelError, PrivateAPIError):
            raise
        except Exception as error:
            raise FunctionError(
                f"likelihood failed with {type(error).__name__}: {error}\nIt gets the network's "
                f"outputs, with rows of shape {self.shape}, in {self.dtype.name}."
            ) from error
        check_support(distribution, y, self.family.support if self.family else None)

    def refuse_if_random(self, y: tf.Tensor) -> None:
        """Refuse a likelihood function that draws random numbers. `y` holds some rows."""

        def log_prob() -> tf.Tensor:
            outputs = tf.fill((len(y), self.width), tf.constant(0.5, self.dtype))
            return row_log_prob(self.distribution(outputs, {}, y.shape[1:]), y, self.is_masked)

        if self.function:
            randomness.refuse_if_random("likelihood", self.function, log_prob)

    def refuse_classifier(self, y: np.ndarray) -> None:
        """Refuse a Gaussian likelihood on a classifier, which would fit a regression."""
        if not self.is_gaussian or y[0].size != self.width:
            return
        is_flat = len(self.shape) == 1
        ends = np.cumsum([math.prod(k.shape) if is_flat else k.shape[-1] for k in self.outputs])
        parts = np.split(y.reshape(-1, *self.shape), ends[:-1], -1)
        for output, part in zip(self.outputs, parts, strict=True):
            if output.activation and np.isin(part[~np.isnan(part)], (0, 1)).all():
                fitting = "categorical" if output.activation == "softmax" else "bernoulli"
                raise ModelError(
                    f"The network ends in a {output.activation} and y holds only 0 and 1 there, "
                    f'but the likelihood is "{self.name}". For a classifier, pass '
                    f'likelihood="{fitting}". For outputs of several kinds, pass a function.'
                )

    def like_y(self, counted: np.ndarray, row_shape: tuple[int, ...]) -> np.ndarray:
        """Turn a mask on the joined outputs into a mask on the values of `y`."""
        each, rest = divmod(math.prod(row_shape), math.prod(self.shape[:-1]))
        if rest:  # The user's function pools the steps, and is given all of them.
            return np.ones((len(counted), *row_shape), bool)
        return counted[..., np.arange(each) % self.shape[-1]].reshape(-1, *row_shape)

    def distribution(
        self, outputs: tf.Tensor, values: Values, row_shape: tuple, spread: tf.Tensor | None = None
    ) -> Distribution:
        """The distribution of `y`, given the outputs and the family's parameters in `values`."""
        rows, own = outputs.shape[0], {name: values[name] for name in self.parameters}
        outputs = tf.reshape(outputs, (rows, *self.shape))
        if self.family is None:
            return by_row(self.function(outputs), rows, tuple(row_shape))
        if spread is not None:
            return self.family.widened(outputs, spread, **own)
        return self.family.distribution(outputs, **own)

    def mean(self, outputs: np.ndarray) -> np.ndarray:
        """The mean of `y` or, for classes, their probabilities."""
        if self.num_classes:
            return tf.nn.softmax(tf.reshape(outputs, (-1, *self.shape))).numpy()
        flat = tf.cast(tf.reshape(outputs, (-1, self.width)), self.dtype)
        return self.distribution(flat, self.typical or {}, ()).mean().numpy()

    def curvature_root(self, outputs: tf.Tensor, y: tf.Tensor, own: Values) -> tf.Tensor:
        """A square root, [row, width, width], of the log likelihood's curvature in the outputs.

        That is the Fisher information if the family states it, or else the Hessian's positive part.
        """
        if self.family and self.family.information_root:
            roots = self.family.information_root(tf.reshape(outputs, (-1, *self.shape)), **own)
            if not self.is_masked:
                return roots
            seen = tf.reshape(~tf.math.is_nan(y), (y.shape[0], *self.shape[:-1], -1))
            seen = tf.tile(seen, [*[1] * len(self.shape), self.shape[-1] // seen.shape[-1]])
            return roots * tf.cast(tf.reshape(seen, (-1, self.width, 1)), roots.dtype)
        distribution = self.distribution(outputs, own, y.shape[1:])
        log_prob = row_log_prob(distribution, y, self.is_masked)
        slopes = tf.unstack(tf.gradients(log_prob, outputs)[0], axis=1)
        rows = [tf.gradients(-s, outputs, unconnected_gradients="zero")[0] for s in slopes]
        # A kinked density, such as Laplace's, has no curvature. Its squared slope stands in.
        kinked = tf.cast(tf.reduce_all(tf.stack(rows, 1) == 0, 2), outputs.dtype)
        rows = tf.stack(rows, 1) + tf.linalg.diag(kinked * tf.stack(slopes, 1) ** 2)
        return symmetric_root(rows)

    def explained(self, outputs: np.ndarray, y: np.ndarray) -> float:
        """The share of the variance of `y` that the outputs explain, or 1 if it has no meaning."""
        if self.family is None:
            return 1.0
        mean, targets = self.mean(outputs), self.as_means(y)
        spread = np.square(targets - targets.mean(0)).sum()
        if not np.ma.filled(targets.max(0) > targets.min(0), False).any():
            return 1.0
        return float(1 - np.square(targets - mean.reshape(targets.shape)).sum() / spread)

    def as_means(self, y: np.ndarray) -> np.ma.MaskedArray:
        """Put `y` in the units of the likelihood's mean (classes one-hot), and mask its gaps."""
        if self.num_classes is not None and y[0].size != self.width:  # Else they are soft.
            y = (y[..., None] == np.arange(self.num_classes)) + 0 * y[..., None]
        return np.ma.masked_invalid(y)
