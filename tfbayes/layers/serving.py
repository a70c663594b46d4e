"""The layer behind `result.to_keras()`. Its arguments are a file format, not a public interface."""

from collections.abc import Callable
from functools import partial
from typing import Any

import keras
import tensorflow as tf

from tfbayes.annotations import Nest, Stored, Values
from tfbayes.layers._quantiles import mixture_quantile
from tfbayes.likelihoods.families import FAMILIES
from tfbayes.likelihoods.families.normal import GAUSSIAN
from tfbayes.ops.networks import gauss_newton, keras_call, mixtures
from tfbayes.ops.networks.joining import Joining
from tfbayes.ops.networks.served import linearised_outputs


@keras.saving.register_keras_serializable(package="tfbayes")
class PosteriorPredictive(keras.layers.Layer):
    """A network's predictive mean and variance, or its class probabilities.

    `network` gives the computation only. Every number comes from this layer's own weights, so
    training the network further does not change the predictions.

    Args:
        arrays: The shape and dtype of each weight, by name. "value_K" stands for the network's K-th
            weight. With `linearised` it is the mean; otherwise those at `places` hold draws.
        places: The positions of the uncertain weights among the network's.
        head: The likelihood's `name`, the `joining` of the network's outputs, and the shapes of one
            row of the `outputs` and of `y`.
        linearised: For a Laplace approximation, `joined` and `sequential` for its Jacobian, and
            any `shortcut` and `quick` root, as in its own predictions.
        extras: Any of a `spread` from validation; the `interval`'s probability and its conformal
            `width` in sds; `entropy`; and `num_draws`, to be made from each "value_K" and "sd_K".
    """

    def __init__(
        self,
        network: keras.Layer,
        arrays: dict[str, Stored],
        places: list[int],
        head: dict[str, Stored],
        linearised: dict[str, Stored] | None,
        extras: dict[str, Stored] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(autocast=False, **{k: v for k, v in kwargs.items() if k != "autocast"})
        family = FAMILIES[head["name"]]
        self.network, self._family = network, family.of_log_y or family
        self._on_log_scale = family.of_log_y is not None
        self._settings: dict[str, Stored] = {
            "arrays": arrays,
            "places": places,
            "head": head,
            "linearised": linearised,
            **({"extras": extras} if extras else {}),
        }
        add_array = partial(self.add_weight, initializer="zeros", trainable=False, autocast=False)
        for name, (shape, dtype) in sorted(arrays.items()):
            add_array(name=name, shape=shape, dtype=dtype)
        self._in_graph = tf.function(self._predict, autograph=False, reduce_retracing=True)
        self.built = True

    @property
    def arrays(self) -> dict[str, keras.Variable]:
        return {variable.name: variable for variable in self._non_trainable_variables}

    def call(self, inputs: Nest) -> Nest:
        # The Jacobian is read from a graph.
        return self._in_graph(inputs) if tf.executing_eagerly() else self._predict(inputs)

    def compute_output_spec(self, inputs: Nest) -> Nest:
        head = self._settings["head"]
        shape = (None, *head["outputs" if self._family.has_output_per_class else "y"])
        if "own_cutpoints" in (arrays := self._settings["arrays"]):
            shape = (*shape, arrays["own_cutpoints"][0][-1] + 1)
        if not self._family.classes:
            count = 4 if "interval" in self._extras else 2
            return [keras.KerasTensor(shape, self.dtype) for _ in range(count)]
        if "entropy" in self._extras:
            return [keras.KerasTensor(k, self.dtype) for k in (shape, (None, *head["y"]))]
        return keras.KerasTensor(shape, self.dtype)

    @property
    def _extras(self) -> dict[str, Stored]:
        return self._settings.get("extras", {})

    def get_config(self) -> dict[str, Stored]:
        network = keras.saving.serialize_keras_object(self.network)
        network.pop("compile_config", None)  # Its loss and metrics may be custom objects.
        return {**super().get_config(), "network": network, **self._settings}

    @classmethod
    def from_config(cls, config: dict[str, Stored]) -> "PosteriorPredictive":
        network = keras.saving.deserialize_keras_object(config["network"])
        return cls(**{**config, "network": network})

    def _predict(self, x: Nest) -> Nest:
        head = self._settings["head"]
        arrays = {name: tf.convert_to_tensor(value) for name, value in self.arrays.items()}
        values = [arrays[f"value_{place}"] for place in range(len(self.network.weights))]
        own = [values[place] for place in self._settings["places"]]

        def network(own: Nest, x: Nest) -> tf.Tensor:
            everything = keras_call.substitute(values, list(self._settings["places"]), own)
            outputs = keras_call.call(self.network, everything, x)
            count = len(tf.nest.flatten(outputs))
            # Keras opens these files, not `load`. The earliest have one flag for all outputs.
            joining = head.get("joining") or (range(count), [head["logits"]] * count)
            outputs = Joining(*joining).join(outputs)
            return tf.reshape(tf.cast(outputs, self.dtype), [-1, *head["outputs"]])

        auxiliary = {k.removeprefix("own_"): v for k, v in arrays.items() if k.startswith("own_")}
        if "noise_variance" in arrays:
            auxiliary["noise_scale"] = tf.sqrt(arrays["noise_variance"])
        if self._settings["linearised"] is None:
            return self._summarise(self._over_draws(network, own, x, arrays), auxiliary)
        mean, covariance = self._linearise(network, own, x, arrays)
        if covariance is None:
            return self._summarise(tf.reshape(mean, [1, -1, *head["outputs"]]), auxiliary)
        if self._family is GAUSSIAN:
            shape, spread = [-1, *head["outputs"]], self._extras.get("spread", 1.0)
            doubt = tf.reshape(tf.linalg.diag_part(covariance), shape)
            sd = tf.sqrt(doubt + tf.square(auxiliary["noise_scale"] * spread))
            return self._of_numbers(tf.reshape(mean, shape)[None], sd[None])
        quick = self._settings["linearised"].get("quick", False)
        outputs = gauss_newton.shifted_outputs(mean, covariance, arrays["z"], quick)
        outputs = tf.reshape(outputs, [-1, *head["outputs"], arrays["z"].shape[0]])
        if self._family.classes and not auxiliary:
            return self._of_classes(outputs)
        return self._summarise(tf.experimental.numpy.moveaxis(outputs, -1, 0), auxiliary)

    def _over_draws(self, network: Callable, own: list, x: Nest, arrays: Values) -> tf.Tensor:
        if "num_draws" not in self._extras:
            return self._in_turn(lambda draw: network(draw, x), own)

        def at_draw(index: tf.Tensor) -> tf.Tensor:
            sign, draw = tf.cast(1 - 2 * (index % 2), self.dtype), []  # In mirrored pairs.
            for place, mean in zip(self._settings["places"], own, strict=True):
                seed = tf.stack([index // 2, place])  # Saved models depend on this generator.
                noise = tf.cast(
                    tf.random.stateless_normal(mean.shape, seed, alg="philox"), self.dtype
                )
                draw.append(mean + sign * noise * arrays[f"sd_{place}"])
            return network(draw, x)

        return self._in_turn(at_draw, tf.range(self._extras["num_draws"]))

    def _in_turn(self, fn: Callable, draws: Nest) -> tf.Tensor:
        # Many networks at once would push one another out of the processor's cache.
        return tf.map_fn(fn, draws, fn_output_signature=self.dtype, parallel_iterations=2)

    def _linearise(self, network: Callable, own: list, x: Nest, arrays: Values) -> tuple:
        width = tf.TensorShape(list(self._settings["head"]["outputs"])).num_elements()
        how = self._settings["linearised"]
        return linearised_outputs(network, own, x, width, arrays, how)

    def _summarise(self, outputs: tf.Tensor, auxiliary: Values) -> Nest:
        """The mixture over the first axis of `outputs`."""
        if "cutpoints" in auxiliary:  # The log probabilities of the classes serve as their logits.
            shares = self._family.distribution(outputs, **auxiliary).categorical_probs()[..., 0, :]
            outputs = tf.math.log(tf.maximum(shares, 1e-30))
        if self._family.classes:
            return self._of_classes(tf.experimental.numpy.moveaxis(outputs, 0, -1))
        each = self._family.widened(outputs, self._extras.get("spread", 1.0), **auxiliary)
        found, prob = self._of_numbers(each.mean(), each.stddev()), self._extras.get("interval")
        for level in (
            ((1 - prob) / 2, (1 + prob) / 2) if prob and not self._family.is_normal else ()
        ):
            found.append(self._like_y(mixture_quantile(each, self._family.support, level)))
        return found

    def _of_classes(self, logits: tf.Tensor) -> Nest:
        is_binary = self._family.classes == "two"
        logits /= self._extras.get("spread", 1.0)
        shares, _, noise_entropy = mixtures.class_moments(logits, is_binary)
        doubt = tf.nn.relu(mixtures.entropy_of(shares, is_binary) - noise_entropy)
        shares = self._like_y(shares) if is_binary else shares
        return [shares, self._like_y(doubt)] if "entropy" in self._extras else shares

    def _of_numbers(self, means: tf.Tensor, sds: tf.Tensor) -> list[tf.Tensor]:
        mean, variance = tf.nn.moments(means, [0])
        variance += tf.reduce_mean(tf.square(sds), 0)
        ends, prob = [], self._extras.get("interval")
        if "width" in self._extras:
            ends = [mean + sign * self._extras["width"] * tf.sqrt(variance) for sign in (-1, 1)]
        elif prob and self._family.is_normal:
            ends = [mixtures.normal_quantile(means, sds, (1 + k * prob) / 2) for k in (-1, 1)]
        if self._on_log_scale:
            mean, ends = tf.exp(mean + variance / 2), [tf.exp(end) for end in ends]
            variance = tf.square(mean) * tf.math.expm1(variance)
        return [self._like_y(each) for each in (mean, variance, *ends)]

    def _like_y(self, values: tf.Tensor) -> tf.Tensor:
        return tf.reshape(values, [-1, *self._settings["head"]["y"]])
