"""Predictions of a linearised network, whose outputs at each row are Gaussian."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import scipy.special
import tensorflow as tf

from tfbayes.annotations import Distribution, Nest, Values
from tfbayes.data.rows.nests import length, take
from tfbayes.errors import ModelError
from tfbayes.likelihoods.families.family import Outcome
from tfbayes.likelihoods.likelihood import Likelihood, by_row
from tfbayes.networks.heads import NOISE
from tfbayes.networks.linearised.blocks import draw_steps
from tfbayes.networks.linearised.outputs import NUM_OUTPUT_DRAWS, GaussianOutputs, standard_draws
from tfbayes.networks.linearised.surrogate import Linearised
from tfbayes.networks.network import BayesianNetwork
from tfbayes.ops.networks import gauss_newton, mixtures
from tfbayes.prediction.forecast import (
    DrawsForecast,
    Moments,
    for_each_value,
    joined_moments,
    noise_generator,
)
from tfbayes.prediction.joined import JoinedForecast, shared_among
from tfbayes.prediction.means import moments_of, require_room
from tfbayes.runtime import seeds
from tfbayes.runtime.compiled.program import ProgramCache
from tfbayes.runtime.replicas import Replicas

_JOINT_PAIRS, _CUTPOINTS = 128, "cutpoints"


def linearised_forecast(
    outputs: GaussianOutputs, num_draws: int | None = None, spread: float = 1
) -> "LinearisedForecast":
    """Predict from `num_draws` output draws. `spread` is a temperature, or a noise factor."""
    kind = _GaussianForecast if outputs.network.head.is_gaussian else LinearisedForecast
    return kind(outputs, num_draws, spread)


class LinearisedForecast:
    """The posterior predictive: the likelihood, averaged over the Gaussian outputs."""

    def __init__(self, outputs: GaussianOutputs, num_draws: int | None, spread: float) -> None:
        self.outputs, self.num_rows = outputs, length(outputs.x)
        self._network = network = outputs.network
        self._spread = tf.constant(spread, network.dtype)
        self._shape = (self.num_rows, *network.row_shape)
        self._num_draws = num_draws or outputs.fit.num_output_draws or NUM_OUTPUT_DRAWS
        self._own = network.auxiliaries(outputs.linearisation.values)

    @property
    def outcome(self) -> Outcome:
        head = self._network.head
        if head.family is not None:
            return head.family.outcome
        outputs = np.zeros((1, head.width), self._network.dtype.as_numpy_dtype)
        return self._mixture(outputs, np.eye(head.width)[None]).outcome

    def moments(self) -> Moments:
        if self._network.head.is_classifier:
            return self._class_moments()
        return joined_moments([each.moments() for each in self._mixtures()])

    def quantiles(self, levels: np.ndarray) -> np.ndarray:
        return np.concatenate([each.quantiles(levels) for each in self._mixtures()], 1)

    def mean_quantiles(self, levels: np.ndarray) -> np.ndarray:
        return np.concatenate([each.mean_quantiles(levels) for each in self._mixtures()], 1)

    def marginal_draws(self, count: int) -> np.ndarray:
        return np.concatenate([each.marginal_draws(count) for each in self._mixtures()], 1)

    def read_y(self, y: Any) -> np.ndarray:
        likelihood = self._network.observations.likelihood
        if (y := likelihood.read_y(y).numpy()).shape != (shape := self._shape):
            raise ModelError(f"y must have the shape of the prediction, {shape}, not {y.shape}.")
        self._network.head.check_y(y := likelihood.with_gaps(self.outputs.x, y))
        return y

    def log_prob(self, y: Any) -> np.ndarray:
        return self.log_prob_of(self.read_y(y))

    def log_prob_of(self, y: np.ndarray) -> np.ndarray:
        """The log predictive density of a `y` that is already encoded."""
        if self.outputs.sites > 1:
            return self._joint_log_prob(y)
        found, start = [], 0
        for mean, covariance in self.outputs.batches():
            found.append(self._log_prob(mean, covariance, y[start : start + len(mean)]))
            start += len(mean)
        return np.concatenate(found)

    def _log_prob(self, mean: np.ndarray, covariance: np.ndarray, y: np.ndarray) -> np.ndarray:
        return self._mixture(mean, covariance).log_prob_of(y.astype(self._network.dtype.name))

    def _joint_log_prob(self, y: np.ndarray) -> np.ndarray:
        """Average over fixed draws of the weights, which all the sites of a row share."""
        network, outputs, size = self._network, self.outputs, self.outputs.linearisation.rows

        def of_rows(rows: slice) -> np.ndarray:
            own = GaussianOutputs(network, outputs.fit, take(outputs.x, rows))
            mean, rng = own.draws(2).mean(-1)[:, None], seeds.generator(0)
            moved = own.moved(_JOINT_PAIRS, lambda block, _, n: draw_steps(block, n, rng))
            half = np.concatenate([*moved], 1)
            mixture = self._at_outputs(np.concatenate([half, 2 * mean - half], 1))
            return mixture.log_prob_of(y[rows].astype(network.dtype.name))

        return np.concatenate([of_rows(slice(at, at + size)) for at in range(0, len(y), size)])

    def sample(self, count: int, rng: np.random.Generator, part: int = 0) -> np.ndarray:
        """Draw `y`. All rows share a draw's weights, so each draw is a function plus noise."""
        head, noise_rng, found = self._network.head, noise_generator(rng, part), []
        for outputs in self.outputs.moved(count, lambda block, _, n: draw_steps(block, n, rng)):
            flat = tf.reshape(outputs.swapaxes(0, 1), [-1, head.width])
            distribution = self._at_flat(flat, rng)
            drawn = distribution.sample(seed=seeds.next_seed(noise_rng))
            found.append(np.reshape(drawn, (-1, *self._shape)))
        return np.concatenate(found)[:count]

    def mean_draws(
        self, count: int | None, rng: np.random.Generator, of_exp: bool = False
    ) -> np.ndarray:
        head, count, found = self._network.head, count or self._num_draws, []
        require_room(count, self.num_rows, 16 * head.width)
        shape = (*self._shape, *[-1] * (self.outcome == "categorical"))
        for outputs in self.outputs.moved(count, lambda block, _, n: draw_steps(block, n, rng)):
            flat = tf.reshape(outputs.swapaxes(0, 1), [-1, head.width])
            distribution = self._at_flat(flat, rng)
            mean = moments_of(by_row(distribution, len(flat), self._shape[1:]), False, of_exp)[0]
            found.append(np.reshape(mean, (outputs.shape[1], *shape)))
        return np.concatenate(found)[:count]

    def _at_flat(self, outputs: tf.Tensor, rng: np.random.Generator) -> Distribution:
        """The likelihood at outputs of [draw × row, width]."""
        head, own = self._network.head, dict(self._own)
        for name, each in self._cutpoints(len(outputs) // self.num_rows, rng).items():
            each = each.repeat(self.num_rows, 0)
            own[name] = tf.constant(each.reshape(len(outputs), *[1] * len(head.shape), -1))
        return head.distribution(outputs, own, self._shape[1:], self._spread)

    def _cutpoints(self, count: int, rng: np.random.Generator) -> Values:
        """Draws of any. They move the mean, so unlike a noise they cannot stay at an estimate."""
        if not self._network.head.num_levels:
            return {}
        fit = self.outputs.fit
        free = fit.loc[-fit.noise_sd.size :] + fit.own_steps(count, rng)
        return {_CUTPOINTS: self._network.auxiliaries({_CUTPOINTS: free})[_CUTPOINTS].numpy()}

    def log_tail(self, y: np.ndarray, side: str) -> np.ndarray:
        y, found = for_each_value(y, self._shape), []
        for each in self._mixtures():
            own, y = np.split(y, [each.num_rows])
            found.append(each.log_tail(own, side))
        return np.concatenate(found)

    def at_draws(self, draws: Values) -> DrawsForecast:
        """The likelihood at the linearised outputs of some given draws of the parameters."""
        return self._at_outputs(self.outputs.at_draws(draws))

    def _at_outputs(self, outputs: np.ndarray) -> DrawsForecast:
        places = {"draw": np.arange(outputs.shape[1])}
        return self._over("given", lambda at, x: tf.gather(x, at["draw"], axis=1), places, outputs)

    def _class_moments(self) -> Moments:
        head = self._network.head

        def describe(outputs: tf.Tensor, temperature: tf.Tensor) -> tuple:
            logits = tf.reshape(outputs / temperature, [-1, *head.shape, outputs.shape[-1]])
            return mixtures.class_moments(logits, head.num_classes is None)

        shape = (*self._shape, -1) if head.num_classes else self._shape
        *parts, entropy = self.outputs.reduced("classes", describe, self._num_draws, self._spread)
        mean, epistemic = (each.reshape(shape).astype(np.float64) for each in parts)
        aleatoric = np.maximum(mean * (1 - mean) - epistemic, 0)
        return Moments(mean, epistemic, aleatoric, entropy.reshape(self._shape).astype(np.float64))

    def _mixtures(self) -> Iterator[DrawsForecast]:
        return itertools.starmap(self._mixture, self.outputs.batches())

    def _mixture(self, mean: np.ndarray, covariance: np.ndarray) -> DrawsForecast:
        """The likelihood at fixed normal draws of the outputs."""
        dtype, is_quick = self._network.dtype, self.outputs.is_quick
        root = gauss_newton.triangular_root if is_quick else gauss_newton.symmetric_root
        channels = covariance.shape[-1]
        draws = {"z": standard_draws(self._num_draws, channels).astype(dtype.as_numpy_dtype)}
        roots = tf.reshape(root(tf.constant(covariance)), (*mean.shape, channels))
        inputs = tf.cast(mean, dtype), tf.cast(roots, dtype)
        return self._over("z", lambda at, x: x[0] + tf.linalg.matvec(x[1], at["z"]), draws, inputs)

    def _over(self, name: str, outputs: Callable, draws: Values, inputs: Nest) -> DrawsForecast:
        """A forecast in which `outputs(draw, inputs)` stands for the network."""
        head, shape = self._network.head, self._network.row_shape

        def distribution(draw: Values, x: Nest, constants: Nest) -> Distribution:
            own = constants[0] | {name: draw[name] for name in draw if name == _CUTPOINTS}
            return head.distribution(outputs(draw, x), own, shape, constants[1])

        # Masked steps are already NaN in `y`, so nothing more is masked.
        is_observed = (lambda x: np.ones((length(x), *shape), bool)) if head.is_masked else None
        cache, constants = self._network.cache.get(name, ProgramCache), (self._own, self._spread)
        likelihood = Likelihood(
            distribution, shape, constants, tf.constant, cache, is_observed, is_of_network=True
        )
        draws = draws | self._cutpoints(length(draws), seeds.generator(0))
        return DrawsForecast(likelihood, draws, None, tf.nest.map_structure(tf.constant, inputs))


class _GaussianForecast(LinearisedForecast):
    """The closed form for Gaussian noise, under which the posterior predictive is normal."""

    @property
    def _noise_variance(self) -> np.ndarray:
        return np.square(self._own[NOISE] * self._spread, dtype=float)

    def moments(self) -> Moments:
        pairs = [(mean, np.einsum("ncc->nc", each).copy()) for mean, each in self.outputs.batches()]
        mean, variance = (np.concatenate(p).reshape(self._shape) for p in zip(*pairs, strict=True))
        noise = np.resize(self._noise_variance, self._shape[1:])
        return Moments(mean, variance, np.zeros(self._shape) + noise, None)

    def quantiles(self, levels: np.ndarray) -> np.ndarray:
        mean, epistemic, aleatoric, _ = self.moments()
        return mean + np.multiply.outer(scipy.special.ndtri(levels), np.sqrt(epistemic + aleatoric))

    def mean_quantiles(self, levels: np.ndarray) -> np.ndarray:
        mean, epistemic, *_ = self.moments()
        return mean + np.multiply.outer(scipy.special.ndtri(levels), np.sqrt(epistemic))

    def marginal_draws(self, count: int) -> np.ndarray:
        mean, epistemic, aleatoric, _ = self.moments()
        noise = seeds.generator(0).standard_normal((count, *self._shape))
        return mean + np.sqrt(epistemic + aleatoric) * noise

    def log_tail(self, y: np.ndarray, side: str) -> np.ndarray:
        mean, epistemic, aleatoric, _ = self.moments()
        z = (for_each_value(y, self._shape) - mean) / np.sqrt(epistemic + aleatoric)
        return scipy.special.log_ndtr(-z if side == "above" else z)

    def _log_prob(self, mean: np.ndarray, covariance: np.ndarray, y: np.ndarray) -> np.ndarray:
        seen = ~np.isnan(y := y.reshape(mean.shape))
        # Rounding can leave a negative eigenvalue that is larger than a small noise variance.
        root = gauss_newton.symmetric_root(covariance).numpy()
        covariance = (root @ root) * (seen[:, None] & seen[..., None])
        noise = np.diag(np.resize(self._noise_variance, mean.shape[1]))
        root = np.linalg.cholesky(covariance + noise)
        z = np.linalg.solve(root, np.nan_to_num(y - mean)[..., None])[..., 0]
        terms = 0.5 * (np.square(z) + np.log(2 * np.pi)) + np.log(np.einsum("ncc->nc", root))
        return -(terms * seen).sum(1)

    def _joint_log_prob(self, y: np.ndarray) -> np.ndarray:
        noise = np.resize(self._noise_variance, self._network.head.width) ** 0.5

        def of_row(y: np.ndarray, outputs: tuple[np.ndarray, np.ndarray]) -> float:
            seen = ~np.isnan(y)
            errors, root = ((y - outputs[0]) / noise)[seen], (outputs[1] / noise[:, None])[seen]
            if root.shape[1] > len(root):
                root = np.linalg.qr(root.T)[1].T
            # Woodbury's identity, which needs no matrix over all pairs of outputs.
            lower = np.linalg.cholesky(np.eye(root.shape[1]) + root.T @ root)
            explained = np.square(np.linalg.solve(lower, root.T @ errors)).sum()
            log_det = np.log(np.diag(lower)).sum() + np.log(noise[seen] * np.sqrt(2 * np.pi)).sum()
            return 0.5 * (explained - errors @ errors) - log_det

        return np.array([*map(of_row, y.reshape(len(y), -1), self.outputs.roots())])


class Trials:
    """Forecasts at the same rows under several covariances, which share their Jacobians.

    The fits must have the same mean. Every worker must make the same calls.
    """

    def __init__(self, network: BayesianNetwork, x: Nest, replicas: Replicas) -> None:
        self._network, self._x, self._replicas = network, x, replicas
        self._first: dict[bool, JoinedForecast] = {}

    def ask(self, fit: Linearised, question: Callable[[LinearisedForecast, slice], Nest]) -> Nest:
        """Join `question(forecast, rows)`, an array by row, over the parts of the rows."""

        def make(x: Nest) -> LinearisedForecast:
            return linearised_forecast(GaussianOutputs(self._network, fit, x))

        def answer(first: LinearisedForecast, rows: slice) -> np.ndarray:
            return question(linearised_forecast(first.outputs.under(fit)), rows)

        if (kind := bool(fit.shortcut)) not in self._first:
            self._first[kind] = shared_among(self._x, make, self._replicas)
        return np.concatenate(self._first[kind].ask(answer))
