"""From a network's outputs to the distribution of `y`."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.special
import tensorflow as tf

from tfbayes.annotations import Distribution, Nest, Values
from tfbayes.data.rows.nests import Batch, censored_sides
from tfbayes.errors import FunctionError, ModelError, PrivateAPIError
from tfbayes.likelihoods.families import FAMILIES, look_up
from tfbayes.likelihoods.families.classes import CUTPOINTS
from tfbayes.likelihoods.families.family import Auxiliary, Family
from tfbayes.likelihoods.families.normal import GAUSSIAN
from tfbayes.likelihoods.likelihood import by_row, observed_log_prob, row_log_prob
from tfbayes.likelihoods.support import check_support
from tfbayes.networks.reading.links import check_joint, check_shape, undoing
from tfbayes.networks.reading.outputs import Output
from tfbayes.networks.reading.targets import Pairing
from tfbayes.ops.networks.gauss_newton import symmetric_root
from tfbayes.ops.networks.joining import Joining, Manner
from tfbayes.runtime.compiled import randomness

NOISE = "noise_scale"
# How to join several outputs, by the number of outputs that one value of `y` takes.
_MANNERS: dict[int | None, Manner] = {1: "side_by_side", 2: "means_first", None: "by_class"}


def family_of(likelihood: Any) -> Family | None:
    """Look up a named likelihood's family. The user's own function has None."""
    if callable(likelihood):
        return None
    return look_up(likelihood)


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
        num_levels: The number of classes of an ordinal `y`, and otherwise 0.
        is_censored: Whether some rows may be censored.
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
    num_levels: int = 0
    is_censored: bool = False

    @classmethod
    def of(cls, likelihood: Any, pairing: Pairing, dtype: tf.DType) -> "Head":
        family, outputs = family_of(likelihood), pairing.outputs
        manner: Manner = "side_by_side"
        if family is not None and pairing.is_split:
            for output in outputs:
                check_shape(likelihood, output.shape)
            manner = _MANNERS[family.outputs_per_value]
        logits = [family is not None and undoing(likelihood, each) for each in outputs]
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
        check_shape(likelihood, shape)
        if family.is_joint:  # All the outputs of a row are correlated, whatever their axes.
            check_joint(likelihood, outputs, math.prod(shape))
            shape = (math.prod(shape),)
        return cls(str(likelihood), family.of_log_y or family, shape, joining, outputs, dtype)

    @property
    def is_masked(self) -> bool:
        return any(each.is_masked for each in self.outputs)

    @property
    def width(self) -> int:
        return math.prod(self.shape)

    @property
    def parameters(self) -> Mapping[str, Auxiliary]:
        if self.num_levels:
            return {"cutpoints": CUTPOINTS}
        return self.family.parameters if self.family else {}

    def shape_of(self, name: str) -> tuple[int, ...]:
        """The shape of one of the family's own parameters."""
        arrays = {"increasing": (self.num_levels - 1,), "correlation": (self.width, self.width)}
        return arrays.get(self.parameters[name].link, self.auxiliary_shape)

    @property
    def last_axis(self) -> tuple[int, ...]:
        return self.shape[-1:] if self.shape[-1] > 1 else ()

    @property
    def auxiliary_shape(self) -> tuple[int, ...]:
        """The shape of a noise scale or the like, of which every output has its own value."""
        return self.last_axis if self.shares_noise or self.width == self.shape[-1] else self.shape

    @property
    def is_gaussian(self) -> bool:
        """Whether the noise and the curvature have the closed forms of least squares."""
        return self.family is GAUSSIAN and not self.is_censored

    @property
    def on_log_scale(self) -> bool:
        return self.name in FAMILIES and FAMILIES[self.name].of_log_y is not None

    @property
    def is_classifier(self) -> bool:
        """Whether the outputs are logits of classes, which an ordinal one is not."""
        return self.family is not None and self.family.classes in ("two", "unordered")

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
        arrays = {"increasing": np.arange(self.num_levels - 1.0)}
        arrays |= (
            {"correlation": np.eye(self.width)} if self.family and self.family.is_joint else {}
        )
        usual = {
            k: arrays.get(v.link, np.full(self.shape_of(k), 0.5))
            for k, v in self.parameters.items()
        }
        own = {name: tf.constant(value, self.dtype) for name, value in usual.items()}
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
        """The mean of `y` or, for classes without an order, their probabilities."""
        if self.num_levels:
            assert self.typical
            above = np.reshape(outputs, (-1, 1)) - np.asarray(self.typical["cutpoints"])
            return scipy.special.expit(above).sum(1)
        if self.num_classes:
            return tf.nn.softmax(tf.reshape(outputs, (-1, *self.shape))).numpy()
        flat = tf.cast(tf.reshape(outputs, (-1, self.width)), self.dtype)
        return self.distribution(flat, self.typical or {}, ()).mean().numpy()

    def observed(self, rows: Batch) -> Nest:
        """`y` for `log_prob`. If rows may be censored, a second column holds their sides."""
        if not self.is_censored:
            return rows["y"]
        y = np.asarray(rows["y"])
        return np.stack([y, censored_sides(rows).astype(y.dtype)], 1)

    def log_prob(self, outputs: tf.Tensor, own: Values, y: tf.Tensor) -> tf.Tensor:
        """Each row's log likelihood, for a `y` from `observed`."""
        rows = {"y": y}
        if self.is_censored:
            rows = {"y": y[:, 0], "above": y[:, 1] > 0, "below": y[:, 1] < 0}
        distribution = self.distribution(outputs, own, rows["y"].shape[1:])
        return observed_log_prob(distribution, rows, self.is_masked)

    def curvature_root(self, outputs: tf.Tensor, y: tf.Tensor, own: Values) -> tf.Tensor:
        """A square root, [row, width, width], of the log likelihood's curvature in the outputs.

        That is the Fisher information if the family states it, or else the Hessian's positive part.
        `y` comes from `observed`.
        """
        if self.family and self.family.information_root and not self.is_censored:
            roots = self.family.information_root(tf.reshape(outputs, (-1, *self.shape)), **own)
            if not self.is_masked:
                return roots
            seen = tf.reshape(~tf.math.is_nan(y), (y.shape[0], *self.shape[:-1], -1))
            seen = tf.tile(seen, [*[1] * len(self.shape), self.shape[-1] // seen.shape[-1]])
            return roots * tf.cast(tf.reshape(seen, (-1, self.width, 1)), roots.dtype)
        log_prob = self.log_prob(outputs, own, y)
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
        if self.is_censored:  # A bound is no target for the mean, but it still rises with it.
            ranks = [
                np.argsort(np.argsort(np.reshape(k, (len(y), -1))[:, 0])) for k in (outputs, y)
            ]
            return max(float(np.corrcoef(ranks)[0, 1]), 0.0) ** 2 if np.ptp(outputs) else 0.0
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
