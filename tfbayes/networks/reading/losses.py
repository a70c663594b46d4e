"""What the loss that a network was compiled with says of its likelihood and its outputs."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfbayes.errors import ModelError
from tfbayes.ops.keras_backend import keras_for

# Keras's loss functions, which its loss classes wrap, and the losses of `tfbayes.layers`.
_LIKELIHOODS = {
    "mean_squared_error": "gaussian",
    "mean_squared_logarithmic_error": "gaussian",
    "binary_crossentropy": "bernoulli",
    "categorical_crossentropy": "categorical",
    "sparse_categorical_crossentropy": "categorical",
    "kl_divergence": "categorical",
    "poisson": "poisson",
    "GaussianNLL": "gaussian",
    "HeteroscedasticNLL": "heteroscedastic",
    "BernoulliNLL": "bernoulli",
    "CategoricalNLL": "categorical",
}
_PROBE_ROWS, _MOST_CLASSES = 8, 256


class Loss(NamedTuple):
    """One output's loss.

    Attributes:
        likelihood: The name of the family that it fits, or None if there is none.
        takes_means: Whether it takes probabilities or rates, and not their logits or logs.
        ignored: The class whose rows it leaves out, if any.
    """

    name: str
    likelihood: str | None
    takes_means: bool = False
    ignored: int | None = None


def compiled_losses(network: Any, names: list, shapes: list[tuple[int, ...]]) -> list[Loss | None]:
    """The loss of each output, in the order of `tf.nest.flatten`. None if it has no loss."""
    given = getattr(network, "loss", None)
    if isinstance(given, Mapping) and set(given) <= set(names):
        losses = [given.get(name) for name in names]
    else:
        losses = keras_for("A network").tree.flatten(given)
        losses = losses * len(names) if len(losses) == 1 else losses
    if len(losses) != len(names):
        return [Loss(str(given), None)] * len(names)
    return [None if k is None else _read(k, shape) for k, shape in zip(losses, shapes, strict=True)]


def likelihood_of(losses: list[Loss | None]) -> str:
    """The likelihood that a network was trained for. It is Gaussian if the network has no loss."""
    found = {each.likelihood: each.name for each in losses if each}
    if None in found:
        raise ModelError(
            f"The network was compiled with the loss {found[None]}, which matches no likelihood. "
            'Pass the one that describes y, such as likelihood="gaussian", "bernoulli" or '
            '"categorical", or a function from the outputs to a TFP distribution.'
        )
    if len(found) > 1:
        raise ModelError(
            f"The network's outputs have losses of different kinds, {list(found.values())}. Pass "
            "as likelihood a function from the joined outputs to a TFP distribution, or make a "
            "keras.Model of each output and fit those."
        )
    return next(iter(found), None) or "gaussian"


def _read(loss: Any, shape: tuple[int, ...]) -> Loss:
    keras = keras_for("A network")
    if isinstance(loss, str) and loss.lower() in ("crossentropy", "ce"):
        loss = "binary_crossentropy" if shape[-1] == 1 else "categorical_crossentropy"
    with suppress(ValueError, TypeError):  # Keras itself checks a loss only when it first trains.
        loss = keras.losses.get(loss)
    is_keras_class = type(loss).__module__.startswith("keras.")
    own = getattr(loss, "fn", loss) if is_keras_class else loss
    name = getattr(own, "__name__", type(own).__name__)
    package = str(getattr(own, "__module__", "")).partition(".")[0]
    config = getattr(loss, "keywords", {})
    if package == "tfbayes" and name == "FamilyNLL":
        found = Loss(name, loss.family)
    elif package in ("keras", "tfbayes") and name in _LIKELIHOODS:
        config = loss.get_config() if is_keras_class else {}
        found = Loss(name, _LIKELIHOODS[name], package == "keras" and not config.get("from_logits"))
    else:
        found = next(_by_values(name, loss, shape), Loss(name, None))
    return found._replace(ignored=config.get("ignore_class"))


def _by_values(name: str, loss: Any, shape: tuple[int, ...]) -> Iterator[Loss]:
    """Recognise any other loss by its slopes in the outputs, at some made-up rows."""
    losses, rng = keras_for("A network").losses, np.random.default_rng(0)
    # Every class has a row, so that a loss which leaves one out or weights it is told apart.
    rows = max(_PROBE_ROWS, math.ceil(min(shape[-1], _MOST_CLASSES) / math.prod(shape[:-1])))
    means = rng.uniform(0.1, 0.9, (rows, *shape))
    counts, labels = rng.poisson(2, means.shape), np.resize(range(shape[-1]), means.shape[:-1])
    # Absolute error, Huber's and the like aim at the centre of y, as squared error does.
    above, below = (_slopes(loss, counts + 2, counts + 2 + sign * means) for sign in (1, -1))
    if above.min() >= 0 < above.max() and np.allclose(above, -below, 1e-3, 1e-6 * above.max()):
        yield Loss(name, "gaussian")
    shares, one_hot = means / means.sum(-1, keepdims=True), labels[..., None] == range(shape[-1])
    classes = [
        ("bernoulli", losses.binary_crossentropy, counts % 2, means),
        ("categorical", losses.categorical_crossentropy, one_hot, shares),
        ("categorical", losses.sparse_categorical_crossentropy, labels, shares),
    ]
    known: list[tuple] = [
        (Loss(name, likelihood, not from_logits), partial(fn, from_logits=from_logits), y, outputs)
        for likelihood, fn, y, outputs in classes[: 3 if shape[-1] > 1 else 1]
        for from_logits in (False, True)
    ]
    known += [(Loss(name, "poisson", True), losses.poisson, counts, means)]
    known += [(Loss(name, "poisson"), tf.nn.log_poisson_loss, counts, means)]
    known += [(Loss(name, "gamma", True), lambda y, k: y / k + tf.math.log(k), counts + 1, means)]
    known += [(Loss(name, "gamma"), lambda y, k: y * tf.exp(-k) + k, counts + 1, means)]
    for reading, fn, y, outputs in known:
        found, expected = _slopes(loss, y, outputs), _slopes(fn, y, outputs)
        if reading.likelihood == "categorical":  # Probabilities cannot all move the same way.
            found, expected = (k - k.mean(-1, keepdims=True) for k in (found, expected))
        if _are_proportional(found, expected):
            yield reading


def _slopes(loss: Callable, y: np.ndarray, outputs: np.ndarray) -> np.ndarray:
    """The gradient of the loss in the outputs, or NaN if it cannot take these rows."""
    for dtype in (tf.float32, tf.float64):
        with suppress(Exception):  # It is the user's code, and may need other shapes or values.
            with tf.GradientTape() as tape:
                tape.watch(watched := tf.cast(outputs, dtype))
                total = tf.reduce_sum(loss(tf.cast(y, dtype), watched))
            return np.asarray(tf.convert_to_tensor(tape.gradient(total, watched)), float)
    return np.full(outputs.shape, np.nan)


def _are_proportional(one: np.ndarray, other: np.ndarray) -> bool:
    sizes = np.linalg.norm(one) * np.linalg.norm(other)
    return bool(np.vdot(one, other) > (1 - 1e-6) * sizes)
