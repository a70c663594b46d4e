"""`BayesianNetwork`: a Keras network with a prior on its weights, a likelihood and its rows."""

import math
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfbayes.annotations import Distribution, Nest, Stored, Values
from tfbayes.data.rows.nests import Batch, as_arrays, batch_of, length, some_rows, unweighted
from tfbayes.data.rows.rows import Rows
from tfbayes.likelihoods.likelihood import Likelihood
from tfbayes.likelihoods.observations import Observations
from tfbayes.models.parameters.layout import Layout
from tfbayes.networks import auxiliary
from tfbayes.networks import prior as network_prior
from tfbayes.networks.heads import NOISE, Head
from tfbayes.networks.linearised import as_prior
from tfbayes.networks.linearised.surrogate import Linearised
from tfbayes.networks.reading.encoder import NetworkEncoder
from tfbayes.networks.weights import Weights
from tfbayes.ops import random
from tfbayes.ops.networks import keras_call
from tfbayes.runtime.compiled.program import ProgramCache, map_rows, to_numpy

# Among the constants of a prediction: the temperature, or the factor on the noise.
SPREAD = "spread"
PROBE_ROWS = 64
_NUMBERS_A_PREDICTION, _LEAST_DRAWS = 2**19, 16


class NetworkChoices(NamedTuple):
    """The options of `neural_network`. `shares_noise` is that of `Head`."""

    likelihood: Any
    weights: Any
    prior_scale: Any
    noise_scale: Any
    shares_noise: bool = False
    prior: Any = None


@dataclass(frozen=True, eq=False)
class BayesianNetwork:
    """The `structure` of a network's problem.

    Attributes:
        choices: The options as the user gave them.
        noise_scale: The user's fixed noise sd, or None if the noise is a parameter.
        example: The rows that the encoder was learned from.
        given: The training rows as the user passed them, and `rows` the same once encoded.
        constants: The values of the "fixed" weights, the priors' "scales", and the like.
        held_out: The validation rows as the user passed them.
        validation: Their `x` and `y`, encoded and resampled to equal weights.
        prior: The earlier fit that is the prior, if the user gave one, and `origin` its source.
    """

    choices: NetworkChoices
    weights: Weights
    head: Head
    layout: Layout
    prior_scale: float | None
    noise_scale: np.ndarray | None
    encoder: NetworkEncoder
    cache: ProgramCache
    example: Rows
    given: Rows
    rows: Rows
    constants: Nest = None
    held_out: Rows | None = None
    validation: Batch | None = None
    prior: Linearised | None = None
    origin: as_prior.Origin = as_prior.Origin()

    @cached_property
    def observations(self) -> Observations:
        mask_of = partial(self.encoder.is_observed, self.row_shape)
        is_observed = mask_of if self.head.is_masked else None
        parts = self.distribution, self.row_shape, self.constants, self.encoder.targets, self.cache
        likelihood = Likelihood(*parts, is_observed, self.weights.rows_a_pass, is_of_network=True)
        return Observations(self.encoder, self.given, self.rows, likelihood)

    @property
    def data(self) -> Nest:
        return self.observations.data

    @property
    def dtype(self) -> tf.DType:
        return self.layout.dtype

    @property
    def row_shape(self) -> tuple[int, ...]:
        return tuple(self.rows.sample["y"].shape[1:])

    @property
    def learned_auxiliaries(self) -> list[str]:
        return [name for name in self.head.parameters if name in self.layout.schema.shapes]

    @property
    def learns_noise(self) -> bool:
        return self.head.is_gaussian and self.noise_scale is None

    @property
    def affordable_draws(self) -> int | None:
        """How many draws to predict with, if each is too expensive for the usual number."""
        most = max(_NUMBERS_A_PREDICTION // self.weights.row_cost, _LEAST_DRAWS)
        return most if self.weights.is_expensive else None

    @property
    def facts(self) -> dict[str, Stored]:
        """The entries that every method adds to `info`."""
        size = self.weights.size
        return {"likelihood": self.head.name, "weights": self.weights.choice, "num_weights": size}

    @cached_property
    def is_linear(self) -> bool:
        """Whether all trainable weights are uncertain, and the outputs are linear in them."""
        if not self.weights.is_whole or len(set(self.weights.layers.values())) > 1:
            return False
        x = some_rows(self.data["x"], PROBE_ROWS)
        step = self.flat_scales() * np.random.default_rng(0).normal(size=self.layout.size)
        low, middle, high = (
            self.all_outputs(self.layout.free.from_columns(size * step), x) for size in (-3, 1, 5)
        )
        return bool(np.abs(low + high - 2 * middle).max() < 1e-4 * np.abs(high - low).max())

    def unweighted_rows(self, count: int) -> Batch:
        """Up to `count` training rows, resampled to equal weights."""
        return some_rows(unweighted(batch_of(self.data)), count)

    def flat_scales(self) -> np.ndarray:
        """A typical size for each flat coordinate."""
        scales, shapes = self.constants["scales"], self.layout.free.shapes
        sizes = [math.prod(shape) for shape in shapes.values()]
        return np.repeat([float(scales.get(name, 1)) for name in shapes], sizes)

    def learned_scales(self, mean_squares: np.ndarray) -> dict[str, float]:
        """Each tensor's prior sd, given the posterior's mean square of each flat coordinate."""
        squares = self.layout.free.from_columns(mean_squares)
        return {
            name: self.prior_scale
            or float(network_prior.learned_scale(squares[name].sum(), squares[name].size, scale))
            for name, scale in to_numpy(self.constants["scales"]).items()
            if self.prior is None
        }

    def auxiliaries(self, free: Values) -> Values:
        """The family's own parameters as tensors, from unconstrained values or from the user."""
        own = {} if self.noise_scale is None else {NOISE: tf.constant(self.noise_scale, self.dtype)}
        for name in self.learned_auxiliaries:
            own[name] = self.layout.bijectors.get(name, tf.identity)(
                tf.constant(free[name], self.dtype)
            )
        return own

    def outputs(self, values: Values, x: Nest, constants: Nest) -> tf.Tensor:
        """Run the network. Its outputs are [row, width], before any final softmax or sigmoid."""
        places = self.weights.places
        own = [values[name] for name in places]
        everything = keras_call.substitute(constants["fixed"], list(places.values()), own)
        outputs = self.head.joining.join(keras_call.call(self.weights.network, everything, x))
        # After a text layer, a graph no longer knows the number of rows.
        return tf.reshape(tf.cast(outputs, self.dtype), [length(x) or -1, self.head.width])

    def all_outputs(self, values: Values, x: Nest) -> np.ndarray:
        """Run the network on any number of rows, a batch at a time."""
        program = self.cache.program("outputs", lambda x, v, c: self.outputs(v, x, c), False)
        size = min(self.weights.rows_a_pass, length(x))
        own = {name: tf.cast(values[name], self.dtype) for name in self.weights.places}
        return map_rows(program, as_arrays(x), size, own, {"fixed": self.constants["fixed"]})

    def distribution(self, values: Values, x: Nest, constants: Nest) -> Distribution:
        outputs = self.outputs(values, x, constants)
        spread = constants.get(SPREAD)
        return self.head.distribution(outputs, constants | values, self.row_shape, spread)

    def log_prior(self, values: Values, constants: Nest) -> tf.Tensor:
        if self.prior is not None:
            flat = self.layout.unconstrain(values)
            return as_prior.log_prob(flat, constants["prior"]) - self.layout.log_det(flat)
        scales, is_learned = constants["scales"], self.prior_scale is None
        terms = [network_prior.log_prob(values[name], scales[name], is_learned) for name in scales]
        for name in self.learned_auxiliaries:
            prior = auxiliary.prior(self.head, name, constants)
            terms.append(tf.reduce_sum(prior.log_prob(values[name])))
        return tf.add_n(terms)

    def sample_prior(self, count: int, seed: tf.Tensor, constants: Nest) -> Values:
        if self.prior is not None:
            return self.layout.constrain(as_prior.sample(count, seed, constants["prior"]))
        shapes, scales = self.layout.schema.shapes, constants["scales"]
        is_learned = self.prior_scale is None
        return {
            name: network_prior.sample((count, *shapes[name]), scales[name], is_learned, own)
            if name in scales
            else auxiliary.sample_prior(self.head, name, constants, count, own)
            for name, own in zip(shapes, random.split(seed, len(shapes)), strict=True)
        }
