"""A Keras network as a `Problem`: its weights are the parameters."""

import copy
import math
from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp

from tfbayes.data.reader import count_rows
from tfbayes.data.readings import first_that_works
from tfbayes.data.rows.given import GivenRows
from tfbayes.data.rows.source import Rows, rows_of
from tfbayes.data.rows.streams import Stream, length
from tfbayes.diagnostics import remedies
from tfbayes.errors import ModelError, warn_at_caller
from tfbayes.likelihoods.independence import check_rows_are_separate
from tfbayes.likelihoods.likelihood import Likelihood
from tfbayes.likelihoods.support import check_support
from tfbayes.models.layout import Layout, Schema, Values
from tfbayes.models.row_problem import MakeForecast, RowProblem, Serving, some_rows
from tfbayes.networks import corrections, noise
from tfbayes.networks import prior as network_prior
from tfbayes.networks.heads import Head, family_of
from tfbayes.networks.inputs import InputReader, batch_rank, check_indices, input_readers
from tfbayes.networks.serving import predictive_model
from tfbayes.networks.targets import NetworkTargets, Pairing
from tfbayes.networks.validation.rows import read_validation
from tfbayes.networks.weights import Weights, snapshot
from tfbayes.ops import random
from tfbayes.ops.networks import keras_call
from tfbayes.options import positive_number
from tfbayes.prediction.adjusted import Calibration, Conformal, Exponentiated
from tfbayes.prediction.forecast import Forecast
from tfbayes.runtime.compiled import rehearsal
from tfbayes.runtime.compiled.program import map_rows, to_numpy
from tfbayes.runtime.replicas import Replicas

tfb = tfp.bijectors

NOISE, SPREAD = "noise_scale", "spread"
_PROBE_ROWS = 64
_CHUNK_COST = 2**25
_NUMBERS_A_PREDICTION, _LEAST_DRAWS = 2**19, 16


class NetworkChoices(NamedTuple):
    """The options of `neural_network`."""

    likelihood: Any
    weights: Any
    prior: Any
    noise: Any


class NetworkProblem(RowProblem):
    remedies = remedies.NETWORK

    def __init__(
        self,
        network: Any,
        given: GivenRows,
        validation: GivenRows | None,
        choices: NetworkChoices,
        as_before: bool = False,
        values: list[np.ndarray] | None = None,
    ) -> None:
        """`as_before` reads the arguments as release 0.1.0 did. `values` are the weights' own."""
        self.network, self._choices, self._as_before = network, choices, as_before
        self.prior_scale = positive_number("prior_scale", choices.prior)
        family = family_of(choices.likelihood)

        def inspect(reader: InputReader) -> tuple[InputReader, Weights]:
            x = given.x  # Reading a large array twice would take as long as all the rest.
            x = some_rows(x, _PROBE_ROWS) if isinstance(x, np.ndarray) and _is_plain(x) else x
            few = some_rows(reader.read(x), _PROBE_ROWS)
            return reader, Weights(network, few, choices.weights, as_before)

        readers = input_readers(network, given.x, not as_before)
        self._inputs, self.weights = first_that_works(inspect, readers)
        dtype, shapes = self.weights.dtype, dict(self.weights.shapes)
        pairing = Pairing.of(given.y, self.weights.anatomy, family)
        self.head = Head.of(choices.likelihood, pairing)
        self._targets = NetworkTargets.of(given.y, pairing, family, dtype, not as_before)
        noise_shape = self.head.shape[-1:] if self.head.shape[-1] > 1 else ()
        self.noise_scale = noise.given_scale(choices.noise, noise_shape, self.head)
        self.learns_noise = self.head.has_noise_scale and choices.noise is None
        shapes |= {NOISE: noise_shape} if self.learns_noise else {}
        positive = {NOISE: tfb.Exp()} if self.learns_noise else {}
        layout = Layout(Schema(shapes, False), positive, dtype)
        super().__init__("NetworkModel", layout, np.zeros(layout.size))
        # On a CPU, XLA's convolutions are several times slower than oneDNN's.
        self.cache.prefers_plain = (
            self.weights.has_convolutions and self.weights.is_dear and Replicas().on_cpu
        )
        self._bind_rows(given, validation, values)
        few, constants = some_rows(self.data["x"], _PROBE_ROWS), self.data["constants"]
        start = layout.free.from_columns(self.start)
        check_rows_are_separate(lambda x: self.outputs(start, x, constants), few, "the network")
        if mixed := keras_call.mixed_layers(network):
            warn_at_caller(
                f"The network has the {mixed[0].dtype_policy.name} policy, whose rounding would "
                "hide the weights' uncertainty, so tfbayes computes it in float32. Its outputs "
                "will differ a little from the network's own.",
                UserWarning,
            )

    def with_data(self, *data: Any) -> Self:
        other = self.copy_for_new_data()
        other._bind_rows(*data)  # noqa: SLF001
        return other

    def _bind_rows(self, given: GivenRows, validation: GivenRows | None, values: Any) -> None:
        # A network that was not built then has more weights now.
        is_whole = values is not None and len(values) == len(self.network.weights)
        self._values = values if is_whole else snapshot(self.network)
        self._has_soft_labels = False
        self.bind(given)
        self._has_soft_labels = "soft_labels" in self.data
        self.validation = validation and read_validation(self, validation)
        undone = [*corrections.of_reading(self.weights, self._inputs, self._targets)]
        undone += [corrections.SHUFFLED] * (given.order is not None)
        undone += [corrections.STREAMED] * self.is_streamed
        self.corrections = [*undone, *corrections.of_density(self.weights, self.head)]
        network, choices = self.network, self._choices

        def read_as_before() -> NetworkProblem:
            return NetworkProblem(network, given.as_they_came(), None, choices, True)

        self.read_as_before = read_as_before if undone else None

    def fingerprinted(self, as_before: bool) -> Any:
        if as_before:
            return {**self.data, "x": self._inputs.as_floats(self.data["x"])}
        rows = rows_of(self.data)
        own = (
            (rows.pop("x"), rows.pop("y"), rows)
            if self.stream_fingerprint is None
            else self.stream_fingerprint
        )
        # The other constants are computed, and a GPU rounds them otherwise in each process.
        return own, self.data["constants"]["fixed"], self.validation or ()

    @property
    def likelihood(self) -> Likelihood:
        is_observed = self._is_observed if self.head.is_masked else None
        return replace(super().likelihood, is_observed=is_observed, most_rows=self.rows_a_pass)

    @property
    def affordable_draws(self) -> int | None:
        cost = self.weights.row_cost
        return max(_NUMBERS_A_PREDICTION // cost, _LEAST_DRAWS) if self.weights.is_dear else None

    @property
    def classes(self) -> list[Any] | None:
        first, *others = self._targets.readers
        levels = None if others else next(iter(first.levels.values()), None)
        return levels if levels and len(levels) == (self.head.num_classes or 2) else None

    def stream_of_x(self, x: Any) -> Stream:
        count = len(tf.nest.flatten(self._inputs.reader.spec))
        return Stream(x, batch_rank(self.network), num_inputs=count)

    def with_spread(self, spread: float) -> Self:
        """At that temperature, or with that factor on its noise. It is only for predicting."""
        other = copy.copy(self)
        constants = self.data["constants"] | {SPREAD: tf.constant(spread, self.dtype)}
        other.data = self.data | {"constants": constants}
        return other

    def forecast(
        self, make: MakeForecast, inputs: Any, calibration: Calibration | None
    ) -> Forecast:
        found = make(self.with_spread(calibration.spread) if calibration else self, inputs)
        if calibration and not self.head.is_classifier:
            found = Conformal(found, calibration)
        return Exponentiated(found) if self.head.on_log_scale else found

    def in_users_units(self, y: np.ndarray) -> np.ndarray:
        return np.exp(y) if self.head.on_log_scale else y

    def log_jacobian(self) -> Any:
        y = self.data["y"].numpy()
        return -np.nansum(y.reshape(len(y), -1), 1) if self.head.on_log_scale else 0.0

    def __repr__(self) -> str:
        facts = ", ".join(f"{name}={value!r}" for name, value in self.facts.items())
        return f"{self.name}({self.network.name}: {facts}; {self.dtype.name})"

    @property
    def facts(self) -> dict[str, Any]:
        """What every method reports of the model."""
        size = sum(map(math.prod, self.weights.shapes.values()))
        return {"likelihood": self.head.name, "weights": self.weights.choice, "num_weights": size}

    @property
    def probe_data(self) -> Any:
        """What the density is checked on. All rows at once may not fit in memory."""
        count, data = max(_CHUNK_COST // self.weights.row_cost, 1), super().probe_data
        if count >= (total := length(rows_of(data))):
            return data
        rows = some_rows(rows_of(data), count)
        weight = data.get("weight", 1) * tf.constant(total / length(rows), self.dtype)
        return {**data, **rows, "weight": weight}

    def flat_scales(self) -> np.ndarray:
        """A typical size for each flat coordinate."""
        scales, shapes = self.data["constants"]["scales"], self.layout.free.shapes
        return np.concatenate(
            [np.full(math.prod(v), float(scales.get(k, 1))) for k, v in shapes.items()]
        )

    def learned_scales(self, mean_squares: np.ndarray) -> dict[str, float]:
        """Each tensor's prior sd, given the posterior's mean square of each flat coordinate."""
        squares = self.layout.free.from_columns(mean_squares)
        return {
            name: self.prior_scale
            or float(network_prior.learned_scale(squares[name].sum(), squares[name].size, scale))
            for name, scale in to_numpy(self.data["constants"]["scales"]).items()
        }

    def is_linear(self) -> bool:
        """Whether all trainable weights are uncertain, and the outputs are linear in them."""
        if not self.weights.is_whole or len(set(self.weights.layers.values())) > 1:
            return False
        x, constants = some_rows(self.data["x"], _PROBE_ROWS), self.data["constants"]
        step = self.flat_scales() * np.random.default_rng(0).normal(size=self.layout.size)
        low, middle, high = (
            self.all_outputs(self.layout.free.from_columns(size * step), x, constants)
            for size in (-3, 1, 5)
        )
        return bool(np.abs(low + high - 2 * middle).max() < 1e-4 * np.abs(high - low).max())

    def read_x(self, x: Any) -> Any:
        inputs = self._inputs.read(x)
        if self.weights.anatomy.ops & rehearsal.INDEXING_OPS:
            check_indices(self.network, inputs, self.rows_a_pass)
        return inputs

    def read_y(self, y: Any) -> tf.Tensor:
        return self._targets.read(y)

    def read_targets(self, y: Any) -> Rows:
        labels = self._targets.soft_labels(y, self._has_soft_labels)
        if labels is None:
            return {"y": self.read_y(y)}
        return {"y": self._targets.likeliest(labels), "soft_labels": labels}

    def read_more_rows(self, given: GivenRows) -> Rows:
        rows = self.read_rows(given)
        self.check_y(rows["y"].numpy())
        return rows

    def check_y(self, y: np.ndarray) -> None:
        self._check_support(tf.ones((1, self.head.width), self.dtype), y)

    def with_gaps(self, x: Any, y: tf.Tensor) -> tf.Tensor:
        self.head.check_targets(self.row_shape)
        if not self.head.is_masked:
            return y
        return tf.where(self._is_observed(x), y, math.nan)

    def _is_observed(self, x: Any) -> np.ndarray:
        def counted(x: Any, values: Any) -> tf.Tensor:
            return self.head.joining.counted(keras_call.call(self.network, values, x))

        program, size = self.cache.program("masks", counted, False), self.rows_a_pass
        x = tf.nest.map_structure(np.asarray, x)
        values = [tf.constant(value) for value in self._values]
        found = map_rows(program, x, min(size, len(tf.nest.flatten(x)[0])), values)
        return self.head.like_y(found, self.row_shape)

    @property
    def rows_a_pass(self) -> int:
        return int(np.clip(_CHUNK_COST // self.weights.row_cost, 1, 4096))

    def constants(self, x: Any, y: tf.Tensor) -> dict[str, Any]:
        """The network's other values and the prior's numbers. Also sets the starting point."""
        weights, values, targets = self.weights, self._values, y.numpy().astype(float)
        self.head.refuse_classifier(targets)
        start = {name: values[place] for name, place in weights.places.items()}
        unused = [np.zeros(0, np.float32)] * len(start)
        fixed = keras_call.substitute(values, list(weights.places.values()), unused)
        constants: dict[str, Any] = {"fixed": tuple(map(tf.constant, fixed))}
        few = some_rows(x, _PROBE_ROWS)
        scales = network_prior.reference_scales(weights, start)
        if self.prior_scale is not None:
            scales = dict.fromkeys(scales, self.prior_scale)
        elif self.head.in_units_of_y and weights.last:
            scales |= network_prior.output_scales(
                lambda own: self.outputs(own, few, constants), start, weights.last, targets
            )
        numbers: dict[str, Any] = {"scales": scales}
        self._check_support(self.outputs(start, few, constants)[:1], targets)
        if self.noise_scale is not None:
            numbers[NOISE] = self.noise_scale
        if self.learns_noise:
            outputs, shape = self.all_outputs(start, x, constants), self.layout.schema.shapes[NOISE]
            numbers["y_scale"], start[NOISE] = noise.scale_and_start(targets, outputs, shape)
        self.start = self.layout.free.to_columns(start).astype(self.dtype.as_numpy_dtype)
        return constants | tf.nest.map_structure(lambda v: tf.constant(v, self.dtype), numbers)

    def _check_support(self, outputs: tf.Tensor, y: np.ndarray) -> None:
        try:
            distribution = self.head.distribution(outputs, 1.0, self.row_shape)
        except ModelError:
            raise
        except Exception as error:
            raise ModelError(
                f"likelihood failed with {type(error).__name__}: {error}\nIt gets the network's "
                f"outputs, with rows of shape {self.head.shape}, in {self.dtype.name}."
            ) from error
        check_support(distribution, y)

    def outputs(self, values: Values, x: Any, constants: Any) -> tf.Tensor:
        """Of shape [row, width], before any final softmax or sigmoid."""
        places = self.weights.places
        own = [values[name] for name in places]
        everything = keras_call.substitute(constants["fixed"], list(places.values()), own)
        outputs = self.head.joining.join(keras_call.call(self.network, everything, x))
        return tf.reshape(tf.cast(outputs, self.dtype), [-1, self.head.width])

    def all_outputs(self, values: Values, x: Any, constants: Any) -> np.ndarray:
        """`outputs` for any number of rows, a batch at a time."""
        program = self.cache.program("outputs", lambda x, v, c: self.outputs(v, x, c), False)
        size = min(self.rows_a_pass, count_rows(x, "x"))
        own = {name: tf.cast(values[name], self.dtype) for name in self.weights.places}
        return map_rows(program, to_numpy(x), size, own, {"fixed": constants["fixed"]})

    def distribution(self, values: Values, x: Any, constants: Any) -> Any:
        noise_scale = values.get(NOISE, constants.get(NOISE))
        outputs = self.outputs(values, x, constants)
        return self.head.distribution(outputs, noise_scale, self.row_shape, constants.get(SPREAD))

    def serve(
        self,
        request: Serving,
        draws: Values,
        sds: Values | None = None,
        arrays: dict[str, np.ndarray] | None = None,
        linearised: dict[str, Any] | None = None,
    ) -> Any:
        """With `sds`, or with a Laplace approximation's covariance in `arrays`, `draws` is a mean.

        That mean has the log of the noise scale.
        """
        arrays = dict(arrays or {})
        if sds is not None:
            arrays |= {f"sd_{place}": sds[name] for name, place in self.weights.places.items()}
        if self.noise_scale is not None:
            arrays["noise_variance"] = np.square(self.noise_scale)
        elif self.learns_noise and (sds or linearised):
            arrays["noise_variance"] = np.exp(
                2 * draws[NOISE] + (2 * sds[NOISE] ** 2 if sds else 0)
            )
        elif self.learns_noise:
            by_draw = len(draws[NOISE]), *[1] * len(self.head.shape), -1
            arrays["noise_variance"] = np.square(draws[NOISE]).reshape(by_draw)
        return predictive_model(
            self.weights, self.head, self.data, draws, arrays, linearised, request, sds is not None
        )

    def log_prior(self, values: Values, data: Any) -> tf.Tensor:
        constants, learned = data["constants"], self.prior_scale is None
        terms = [
            network_prior.log_prob(values[name], scale, learned)
            for name, scale in constants["scales"].items()
        ]
        if self.learns_noise:
            terms.append(tf.reduce_sum(noise.prior(constants).log_prob(values[NOISE])))
        return tf.add_n(terms)

    def sample_prior(self, count: int, seed: Any, data: Any) -> Values:
        constants, shapes = data["constants"], self.weights.shapes
        last, *others = random.split(seed, len(shapes) + 1)
        learned = self.prior_scale is None
        draws = {
            name: network_prior.sample((count, *shape), constants["scales"][name], learned, each)
            for (name, shape), each in zip(shapes.items(), others, strict=True)
        }
        if self.learns_noise:
            draws[NOISE] = noise.prior(constants).sample(count, seed=last)
        return draws


def _is_plain(x: np.ndarray) -> bool:
    return x.ndim > 1 and x.size > 0 and x.dtype.kind == "f" and bool(np.isfinite(x.sum()))
