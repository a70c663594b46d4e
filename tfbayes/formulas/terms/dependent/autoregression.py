"""`ar(t, order=1, by=None)`: a stationary autoregression, within each level of `by`."""

from typing import Any

import numpy as np
import pandas as pd
import scipy.special
import tensorflow as tf
import tensorflow_probability as tfp

from tfbayes import options
from tfbayes.annotations import Distribution, Nest, Values
from tfbayes.errors import ModelError
from tfbayes.formulas.coordinates.blocks import Block
from tfbayes.formulas.coordinates.processes import Stationary, coefficients_of, lower_orders
from tfbayes.formulas.parameters import defaults
from tfbayes.formulas.parameters import priors as user_priors
from tfbayes.formulas.parameters.component import Component, Estimates, Positive
from tfbayes.formulas.parameters.priors import Priors
from tfbayes.formulas.parameters.process import white_noise
from tfbayes.formulas.terms.dependent.in_time import Markov, TimeTerm
from tfbayes.formulas.terms.term import Arrays, Role

tfd = tfp.distributions

_HIGHEST_ORDER, _CANDIDATES_A_DRAW = 12, 64


class Autoregression(TimeTerm):
    usage = "ar(t) or ar(t, order=2, by=subject)"

    def learn(self, frame: pd.DataFrame, /, t: Any, order: Any = 1, by: Any = None) -> None:  # type: ignore[override]
        self._order = options.count("order", order)
        self.learn_times(frame, t, by)
        if self._order > min(_HIGHEST_ORDER, longest := np.diff(self.starts).max() - 1):
            raise ModelError(
                f"order must be at most {_HIGHEST_ORDER}, and at most the {longest} steps from the "
                "first time of a series to its last."
            )

    def effects(self, role: Role, priors: Priors, arrays: Arrays, weights: np.ndarray) -> Markov:
        scale = self.parameter(role, priors, "scale", defaults.process_scale(role.unit))
        given = priors.given(f"{role.prior_prefix}{self.name}_coefficients", (self._order,))
        lags = LagCoefficients(f"{role.prefix}{self.name}_coefficients", self._order, given)
        found = Autoregressive(role.prefix + self.name, self.step_labels, self.starts, scale, lags)
        found.steps, found.guesses[scale.name] = self.steps, 0.5 * role.unit
        return found


class LagCoefficients(Component):
    """Uniform over the stationary ones, or with the user's prior cut down to those."""

    def __init__(self, name: str, order: int, prior: Distribution | None) -> None:
        self.name, self.order, self._prior, lags = name, order, prior, np.arange(1, order + 1)
        self.shapes, self.axes = {name: (order,)}, {name: [[f"lag {k}" for k in lags]]}
        # Uniform coefficients have partial autocorrelations that are such betas on (-1, 1).
        self._betas = (lags + 1) // 2 * 1.0, lags // 2 + 1.0
        if prior is not None and user_priors.constraint(prior) is not None:
            raise ModelError(
                f"The prior of '{name}' must allow every value, as a tfd.Normal does. It is then "
                "cut down to the stationary coefficients."
            )

    def log_prior(self, values: Values) -> tf.Tensor:
        if self._prior is not None:
            return tf.reduce_sum(self._prior.log_prob(values[self.name]))
        log_volume = (sum(self._betas) - 1) * np.log(2) + scipy.special.betaln(*self._betas)
        return tf.constant(-log_volume.sum())

    def sample_prior(self, count: int, seed: tf.Tensor, earlier: Values) -> Values:
        if self._prior is None:
            partial = 2 * tfd.Beta(*self._betas).sample(count, seed=seed) - 1
            return {self.name: tf.stack(coefficients_of(tf.unstack(partial, axis=-1)), -1)}
        drawn = user_priors.draw(self._prior, _CANDIDATES_A_DRAW * count, (self.order,), seed)
        orders = lower_orders(tf.unstack(drawn, axis=-1))
        kept = drawn[tf.reduce_all([tf.abs(each[-1]) < 1 for each in orders], 0)]
        places = tf.range(count) % tf.shape(kept)[0]
        return {self.name: tf.ensure_shape(tf.gather(kept, places), (count, self.order))}

    def describe(self) -> dict[str, str]:
        text = "Uniform" if self._prior is None else user_priors.describe(self._prior)
        return {self.name: f"{text}, where stationary"}

    def block(self, estimates: Estimates) -> Block:
        own = estimates[self.name]
        partial = [each[-1] for each in lower_orders([*own["value"]])]
        return Stationary(self.name, 2 * np.arctanh(partial), np.full(self.order, own["unit"]))


class Autoregressive(Markov):
    """`scale` is the sd of an innovation. Each series begins in the stationary distribution."""

    def __init__(
        self, name: str, labels: list[str], starts: np.ndarray, scale: Positive, lags: Nest
    ) -> None:
        self.name, self.scale, self.parents, self._lags = name, scale, [scale, lags], lags
        self.shapes, self.axes = {name: (count := len(labels),)}, {name: [labels]}
        self.guesses, self._starts = {lags.name: 0.5 * np.eye(lags.order)[0]}, starts
        # How many earlier effects predict each one.
        self._orders = np.minimum(
            np.arange(count) - np.repeat(starts[:-1], np.diff(starts)), lags.order
        )
        rows, gaps = np.nonzero(np.arange(lags.order + 1) <= self._orders[:, None])
        self._kept, self.pattern = rows * (lags.order + 1) + gaps, (rows, rows - gaps)

    def _filters(self, coefficients: list[Nest]) -> list[list[Nest]]:
        """For each number of earlier effects, the weights by lag that give an innovation."""
        found: list[list[Nest]] = []
        gain = coefficients[0] * 0 + 1
        for own in [*lower_orders(coefficients)[::-1], []]:
            spare = [0 * gain] * (len(coefficients) - len(own))
            found.insert(0, [gain, *(-gain * each for each in own), *spare])
            gain = gain * (1 - own[-1] * own[-1]) ** 0.5 if own else gain
        return found

    def _table(self, values: Values) -> np.ndarray:
        """The `_filters` over the innovations' sd, as [..., order, lag]."""
        found: np.ndarray = np.array(self._filters([*np.moveaxis(values[self._lags.name], -1, 0)]))
        return np.moveaxis(found / values[self.scale.name], (0, 1), (-2, -1))

    def entries(self, values: Values) -> np.ndarray:
        weights = self._table(values)[..., self._orders, :]
        band, count = weights[..., :1] * weights, len(self._orders)
        for later in range(1, self._lags.order + 1):
            own = weights[..., later:, later:]
            band[..., : count - later, :-later] += own[..., :1] * own
        return band.reshape(*band.shape[:-2], -1)[..., self._kept]

    def log_prior(self, values: Values) -> tf.Tensor:
        effects, total = values[self.name], 0.0
        for order, weights in enumerate(self._filters(tf.unstack(values[self._lags.name]))):
            places = np.flatnonzero(self._orders == order)
            parts = (weights[k] * tf.gather(effects, places - k) for k in range(order + 1))
            total += white_noise(sum(parts), values[self.scale.name])
            total += len(places) * tf.math.log(weights[0])
        return total

    def from_noise(self, values: Values, noise: np.ndarray) -> np.ndarray:
        parts = np.split(noise.T[:, None], self._starts[1:-1])
        return np.concatenate([self._after(values, noise[:, :0], each) for each in parts], 1)

    def continued(self, values: Values, past: slice, noise: np.ndarray) -> np.ndarray:
        return self._after(values, values[self.name][:, past][:, -self._lags.order :], noise)

    def _after(self, values: Values, last: np.ndarray, noise: np.ndarray) -> np.ndarray:
        table, series = self._table(values).transpose(1, 2, 0), [*last.T]
        for own in noise[:, 0]:
            weights = table[order := min(len(series), self._lags.order)]
            known = sum(weights[lag] * series[-lag] for lag in range(1, order + 1))
            series.append((own - known) / weights[0])
        return np.array(series[last.shape[1] :]).T
