"""Negative log likelihoods as Keras losses: summed within a row, averaged over rows."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from tensorflow_probability import distributions as tfd

from tfbayes import options
from tfbayes.errors import ModelError
from tfbayes.layers import _checks
from tfbayes.likelihoods.families import FAMILIES
from tfbayes.likelihoods.families.classes import BERNOULLI, CATEGORICAL
from tfbayes.likelihoods.families.normal import GAUSSIAN, HETEROSCEDASTIC


class _Likelihood(keras.losses.Loss):
    """There is no `reduction`: the layers' KL weight is right only beside a mean over rows."""

    _takes_logits = False

    def __init__(self, *, name: str | None = None, dtype: Any = None) -> None:
        super().__init__(name=name, dtype=dtype)

    def distribution(self, outputs: Any) -> tfd.Distribution:
        """The distribution of `y`, with one batch member for each vector on the last axis."""
        outputs = tf.convert_to_tensor(outputs)
        if outputs.dtype != tf.float64:
            outputs = tf.cast(outputs, tf.float32)
        return self._distribution(outputs)

    def __call__(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> tf.Tensor:
        # Keras marks its tensors with attributes, which its own cast would drop before `call`.
        if self._takes_logits and hasattr(y_pred, "_keras_logits"):
            raise ModelError(
                f"{type(self).__name__} takes logits, but the model ends in a softmax or sigmoid, "
                "which would be applied twice. Remove the last activation."
            )
        mask = getattr(y_pred, "_keras_mask", None)
        if any(each is not None and _varies_within_rows(each) for each in (mask, sample_weight)):
            raise ModelError(
                f"{type(self).__name__} gives one value a row, so it cannot mask or weigh steps "
                "within a row. Use one weight a row and outputs without a mask."
            )
        return super().__call__(y_true, y_pred, sample_weight)

    def call(self, y_true: tf.Tensor, y_pred: tf.Tensor) -> tf.Tensor:
        if y_pred.shape.rank < 2:
            raise ModelError(
                f"{type(self).__name__} needs outputs of shape (rows, ..., size), but got "
                f"{y_pred.shape}. Keep the last axis, even where its size is 1."
            )
        log_prob = self._log_prob(y_true, y_pred)
        return -tf.reduce_sum(log_prob, axis=list(range(1, log_prob.shape.rank)))

    def get_config(self) -> dict[str, Any]:
        config = super().get_config()
        del config["reduction"]
        return config

    def _distribution(self, outputs: tf.Tensor) -> tfd.Distribution:
        raise NotImplementedError

    def _log_prob(self, y: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
        distribution = self._distribution(outputs)
        return distribution.log_prob(self._align(y, distribution.mean(), outputs))

    def _align(self, y: tf.Tensor, like: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
        """`y` in the shape of `like`, adding a last axis of size 1 but never broadcasting."""
        shapes = [like.shape, like.shape[:-1]] if like.shape[-1] == 1 else [like.shape]
        if not any(y.shape.is_compatible_with(shape) for shape in shapes):
            raise ModelError(
                f"{type(self).__name__} expects `y` of shape {like.shape} for outputs of shape "
                f"{outputs.shape}, but got {y.shape}. Change the last layer's size or reshape `y`."
            )
        return tf.reshape(y, tf.shape(like))


@keras.saving.register_keras_serializable(package="tfbayes")
class GaussianNLL(_Likelihood):
    """Gaussian noise of a known size around the outputs.

    Args:
        noise_scale: The noise's sd: one number, or one for each output.
    """

    def __init__(
        self, noise_scale: float | Sequence[float], *, name: str | None = None, dtype: Any = None
    ) -> None:
        super().__init__(name=name, dtype=dtype)
        values = np.asarray(noise_scale).tolist()
        check = partial(_checks.positive_float, "noise_scale")
        self.noise_scale = list(map(check, values)) if isinstance(values, list) else check(values)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "noise_scale": self.noise_scale}

    def _distribution(self, outputs: tf.Tensor) -> tfd.Distribution:
        scale = tf.constant(self.noise_scale, outputs.dtype)
        if scale.shape.rank and not scale.shape.is_compatible_with(outputs.shape[-1:]):
            raise ModelError(
                f"`noise_scale` has {scale.shape[0]} values, but there are {outputs.shape[-1]} "
                "outputs. Give one number, or one for each output."
            )
        return tfd.Independent(GAUSSIAN.distribution(outputs, scale), 1)


@keras.saving.register_keras_serializable(package="tfbayes")
class HeteroscedasticNLL(_Likelihood):
    """Gaussian noise whose size the model gives.

    The first half of the outputs' last axis holds the means. The second half holds raw scales:
    the sd is `softplus(raw) + 1e-6`. End the model with `LearnedNoise` for a constant sd.
    """

    def _distribution(self, outputs: tf.Tensor) -> tfd.Distribution:
        if (outputs.shape[-1] or 0) % 2:
            raise ModelError(
                "HeteroscedasticNLL needs a mean and a scale for each target, but the number of "
                f"outputs, {outputs.shape[-1]}, is odd. Give the last layer two units a target, "
                "or end the model with `LearnedNoise()`."
            )
        return tfd.Independent(HETEROSCEDASTIC.distribution(outputs), 1)


@keras.saving.register_keras_serializable(package="tfbayes")
class BernoulliNLL(_Likelihood):
    """Independent labels of 0 or 1, with one logit for each."""

    _takes_logits = True

    def _distribution(self, outputs: tf.Tensor) -> tfd.Distribution:
        return tfd.Independent(BERNOULLI.distribution(outputs), 1)

    def _log_prob(self, y: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
        y = self._align(y, outputs, outputs)
        valid = tf.reduce_all((y >= 0) & (y <= 1), axis=-1)
        log_prob = self._distribution(outputs).log_prob(y)
        return _require(valid, log_prob, "BernoulliNLL needs labels between 0 and 1")


@keras.saving.register_keras_serializable(package="tfbayes")
class CategoricalNLL(_Likelihood):
    """One class out of several, with one logit for each.

    The loss takes integer or one-hot labels. `distribution` is over integer labels.
    """

    _takes_logits = True

    def _distribution(self, outputs: tf.Tensor) -> tfd.Distribution:
        if outputs.shape[-1] == 1:
            raise ModelError(
                "CategoricalNLL needs one logit for each class, but there is one output. Give the "
                "last layer a unit for each class, or use BernoulliNLL."
            )
        return CATEGORICAL.distribution(outputs)

    def _log_prob(self, y: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
        log_probs = tf.nn.log_softmax(self._distribution(outputs).logits_parameter())
        if y.shape.rank == outputs.shape.rank and y.shape[-1] != 1:
            one_hot = self._align(y, outputs, outputs)
        else:
            labels = self._align(y, outputs[..., :1], outputs)
            classes = tf.cast(tf.range(tf.shape(outputs)[-1]), y.dtype)
            one_hot = tf.cast(tf.equal(labels, classes), y.dtype)
        # An integer label that is fractional or out of range has become a row of zeros.
        valid = tf.abs(tf.reduce_sum(one_hot, axis=-1) - 1) < 1e-3
        valid &= tf.reduce_all(one_hot >= 0, axis=-1)
        log_prob = tf.reduce_sum(tf.math.multiply_no_nan(log_probs, one_hot), axis=-1)
        need = "CategoricalNLL needs one-hot labels, or integers from 0 to the last output's index"
        return _require(valid, log_prob, need)


@keras.saving.register_keras_serializable(package="tfbayes")
class FamilyNLL(_Likelihood):
    """Any family of `regression`, whose linear predictor is each output.

    `neural_network` reads the family from this loss, and learns its parameters afresh.

    Args:
        family: Such as "negative_binomial", "student", "gamma", "weibull" or "ordinal".
        parameters: Rough values of the family's own to train with, as in `shape=2`. "ordinal" needs
            `cutpoints`, one fewer than its classes, which are counted from 0.
    """

    _takes_logits = True

    def __init__(
        self, family: str, *, name: str | None = None, dtype: Any = None, **parameters: Any
    ) -> None:
        super().__init__(name=name, dtype=dtype)
        names = [
            k
            for k, v in FAMILIES.items()
            if v.suits_formulas and v.outputs_per_value and v.needs in (None, "cutpoints")
        ]
        self.family, self._family = family, FAMILIES[options.choice("family", family, names)]
        wanted = [*self._family.parameters, *filter(None, [self._family.needs])]
        if set(parameters) != set(wanted):
            raise ModelError(
                f'FamilyNLL("{family}") needs the values {wanted}, not {[*parameters]}.'
            )
        self._own: dict[str, Any] = {
            key: _increasing(value) if key == "cutpoints" else _checks.positive_float(key, value)
            for key, value in parameters.items()
        }

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "family": self.family, **self._own}

    def _distribution(self, outputs: tf.Tensor) -> tfd.Distribution:
        own = {key: tf.constant(value, outputs.dtype) for key, value in self._own.items()}
        return tfd.Independent(self._family.distribution(outputs, **own), 1)

    def _log_prob(self, y: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
        y = self._align(y, outputs, outputs)
        if "cutpoints" not in self._own:
            return self._distribution(outputs).log_prob(y)
        # As two Bernoulli terms and a constant, whose gradients are finite however far out.
        ends = tf.constant([-math.inf, *self._own["cutpoints"], math.inf], outputs.dtype)
        is_class = (y >= 0) & (y <= len(self._own["cutpoints"])) & (y == tf.round(y))
        places = tf.cast(tf.where(is_class, y, tf.zeros_like(y)), tf.int32)
        low, high = tf.gather(ends, places), tf.gather(ends, places + 1)
        terms = tf.math.log_sigmoid(outputs - low) + tf.math.log_sigmoid(high - outputs)
        log_prob = tf.reduce_sum(terms + tf.math.log(-tf.math.expm1(low - high)), -1)
        need = "FamilyNLL needs classes from 0 to the number of cutpoints"
        return _require(tf.reduce_all(is_class, -1), log_prob, need)


def _increasing(cutpoints: Any) -> list[float]:
    values = np.atleast_1d(np.asarray(cutpoints, float))
    if values.ndim > 1 or not (np.isfinite(values).all() and np.all(np.diff(values) > 0)):
        raise ModelError(f"`cutpoints` must be numbers that increase, but are {cutpoints!r}.")
    return values.tolist()


def _varies_within_rows(weights: Any) -> bool:
    return any(size != 1 for size in tuple(tf.convert_to_tensor(weights).shape)[1:])


def _require(valid: tf.Tensor, log_prob: tf.Tensor, need: str) -> tf.Tensor:
    """Raises on a bad label where it can. XLA drops assertions, so a graph reports NaN instead."""
    if tf.executing_eagerly() and not tf.reduce_all(valid):
        row = int(tf.where(~valid)[0, 0])
        raise ModelError(f"{need}, but row {row} of the batch has another. Recode the labels.")
    return tf.where(valid, log_prob, tf.constant(math.nan, log_prob.dtype))
