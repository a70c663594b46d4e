"""A step of the Gibbs sampler for a horseshoe."""

from collections.abc import Callable, Collection
from functools import partial

import numpy as np
import tensorflow as tf

from tfbayes.annotations import Nest
from tfbayes.formulas.shrinkage.linear_form import LinearForm, State
from tfbayes.ops import wide_regression as wide
from tfbayes.ops.batch import select
from tfbayes.ops.mcmc import horseshoe
from tfbayes.ops.random import Noise

_GLOBAL_STEPS, _SCALE_STEPS, _LONGEST_STEP = 3, 2, 2.0
# In standard errors: the limit below which scales are drawn anew is up to so many times the lowest.
_LOWEST_LIMIT, _LIMIT_RANGE, _RANGE_WITH_UTILITIES = 0.5, 4.0, 16.0


def _variances(state: State, local: Nest = None) -> tf.Tensor:
    local = state["local"] if local is None else local
    return horseshoe.variances(local, state["global"], state["slab"])


class Gibbs:
    def __init__(self, form: LinearForm) -> None:
        self.form, self._shortest_step = form, 1 / np.sqrt(form.total_weight + form.size)
        # With utilities, the global scale is far the slowest, so most sweeps serve only that.
        self.sweeps, self._flip_every = (6, 6) if form.has_utilities else (3, 1)

    def step(self, state: State, data: Nest, seeds: tf.Tensor) -> State:
        """Take so many `sweeps`, and then moves given the coefficients. Each has one of `seeds`."""

        def sweep(index: tf.Tensor, state: State) -> tuple:
            flips = index % self._flip_every == 0
            return index + 1, self._sweep(dict(state), data, flips, Noise(seeds[index]))

        if not self.form.is_compressed:  # Sweeps keep this up to date, which saves them much work.
            shrunk = data["matrix"][:, : self.form.size]
            state = state | {"signal": wide.signal(shrunk, _variances(state))}
        state = tf.while_loop(lambda index, _: index < self.sweeps, sweep, (0, state))[1]
        return self._stirred(state, Noise(seeds[-1]))

    def _sweep(self, state: State, data: Nest, flips: tf.Tensor, noise: Noise) -> State:
        """Move the scales with the coefficients integrated out, and then draw those."""
        rows = self.form.rows(state, data, noise)
        of_others = tf.matmul(rows.others, rows.others, transpose_b=True)

        def of_noise(own: State) -> tf.Tensor:
            return rows.noise * tf.square(own["noise"])[:, None] if "noise" in own else rows.noise

        def covariance_of(own: State, signal: tf.Tensor) -> tf.Tensor:
            return signal + of_others + tf.linalg.diag(of_noise(own))

        def at(own: State, signal: tf.Tensor) -> list[tf.Tensor]:
            """The log likelihood, the `signal`, and the response and its covariance."""
            lower = wide.factor(covariance := covariance_of(own, signal))
            if self.form.has_utilities:  # They grow with their sd, which keeps their signs.
                response = rows.response * wide.typical_sd(lower) - data["offset"]
                return [wide.log_kernel(lower, response), signal, response, covariance]
            found = wide.log_density(lower, rows.response)
            spare = data["spare rows"] * tf.math.log(own["noise"]) if "noise" in own else 0.0
            return [found - spare, signal, rows.response, covariance]

        def anew(own: State) -> list[tf.Tensor]:
            return at(own, wide.signal(rows.shrunk, _variances(own)))

        def scaled(own: State) -> list[tf.Tensor]:
            return at(own, here[1] * (own["slab"] / state["slab"])[:, None, None])

        if self.form.has_utilities:
            sd = wide.typical_sd(wide.factor(covariance_of(state, state["signal"])))
            rows = rows._replace(response=rows.response / sd)
        here = anew(state) if self.form.is_compressed else at(state, state["signal"])
        squares = tf.reduce_mean(tf.square(rows.shrunk), -1)
        error = tf.math.rsqrt(tf.reduce_sum(squares / of_noise(state), 1))
        here = self._renewed(state, error, anew, here, noise)
        if not self.form.is_normal:
            here = self._walk(state, {"global": 1}, anew, here, noise, 0.8)
        for _ in range(_SCALE_STEPS):  # With the slab, all variances keep their ratios.
            here = self._walk(state, {"global": 1, "slab": 2}, scaled, here, noise, 0.1)
            if "noise" in state:
                here = self._walk(state, {"noise": 1}, scaled, here, noise)
        rows, covariance = rows._replace(response=here[2], noise=of_noise(state)), here[3]

        def flipped() -> Nest:
            local, own = state["local"], covariance
            if self.form.size > 1:
                given = local, _variances(state), own, data["directions"], data["totals"]
                local, own = horseshoe.swap(rows, *given, noise)
            return horseshoe.flip(rows, own, local, partial(_variances, state), noise)

        state["local"], covariance, inverse = tf.cond(
            flips, flipped, lambda: (state["local"], covariance, wide.inverse_of(covariance))
        )
        if "signal" in state:
            state["signal"] = covariance - of_others - tf.linalg.diag(rows.noise)
        state["shrunk"], state["others"] = wide.coefficients(
            rows, _variances(state), inverse, noise
        )
        return state

    def _renewed(
        self, state: State, error: tf.Tensor, at: Callable, here: list, noise: Noise
    ) -> list[tf.Tensor]:
        """Move the global scale given only the large products, and draw the small ones anew.

        A product of a local and the global scale is small beside a coefficient's standard `error`.
        """
        count, offer = error.shape[0], dict(state)
        widest = _RANGE_WITH_UTILITIES if self.form.has_utilities else _LIMIT_RANGE
        limit = error * _LOWEST_LIMIT * widest ** noise.uniform(count)
        products = state["local"] * state["global"][:, None]
        is_large = products > limit[:, None]
        large = tf.cast(is_large, tf.float64)
        num_large = tf.reduce_sum(large, 1)

        def of_large(own: State) -> list[tf.Tensor]:
            terms = large * horseshoe.log_half_cauchy(products / own["global"][:, None])
            of_small = (self.form.size - num_large) * tf.math.log(tf.atan(limit / own["global"]))
            return [tf.reduce_sum(terms, 1) - num_large * tf.math.log(own["global"]) + of_small]

        there = of_large(offer)
        for _ in range(_GLOBAL_STEPS):
            there = self._walk(
                offer, {"global": 1}, of_large, there, noise, (num_large + 1) ** -0.5
            )
        angles = tf.atan(limit / offer["global"])[:, None] * noise.uniform(count, self.form.size)
        offer["local"] = select(is_large, products / offer["global"][:, None], tf.tan(angles))
        there, keys = at(offer), ("local", "global")
        is_accepted = tf.math.log(noise.uniform(count)) < there[0] - here[0]
        new, old = ({key: each[key] for key in keys} for each in (offer, state))
        chosen, *found = select(is_accepted, [new, *there], [old, *here])
        state |= chosen
        return found

    def _stirred(self, state: State, noise: Noise) -> State:
        """Move the large local scales and the slab, which only their coefficients hold back."""
        shrunk, variance_of = state["shrunk"], partial(_variances, state)
        state["local"] = horseshoe.given_coefficients(shrunk, state["local"], variance_of, noise)

        def at(own: State) -> list[tf.Tensor]:
            return [tf.reduce_sum(horseshoe.log_normal(shrunk, _variances(own)), 1)]

        self._walk(state, {"slab": 1}, at, at(state), noise, 0.7)
        return state

    def _walk(
        self,
        state: State,
        powers: dict,
        at: Callable,
        here: list,
        noise: Noise,
        shortest: Nest = None,
    ) -> list[tf.Tensor]:
        """A Metropolis step that multiplies some scales in `state` by `powers` of one factor.

        `at` maps a state to a list that starts with its log likelihood. `here` is that list now.
        The step's size is drawn from a wide range, so nothing needs tuning.
        """
        if any(self.form.scales[key].fixed is not None for key in powers):
            return here
        count = state["global"].shape[0]
        shortest = self._shortest_step if shortest is None else shortest
        steps = shortest * (_LONGEST_STEP / shortest) ** noise.uniform(count) * noise.normal(count)
        old = {key: state[key] for key in powers}
        new = {key: state[key] * tf.exp(power * steps) for key, power in powers.items()}
        there = at(state | new)
        gain = there[0] - here[0] + sum(powers.values()) * steps
        gain += self._log_prior(state | new, powers) - self._log_prior(state, powers)
        is_accepted = tf.math.log(noise.uniform(count)) < gain
        chosen, *found = select(is_accepted, [new, *there], [old, *here])
        state |= chosen
        return found

    def _log_prior(self, state: State, keys: Collection[str]) -> tf.Tensor:
        """The part that depends on these scales. The global scale's may depend on the noise."""
        values = {each.name: state[key] for key, each in self.form.scales.items()}
        scales = (self.form.scales[key] for key in sorted({*keys, *["global"] * ("noise" in keys)}))
        return sum(each.log_density(values) for each in scales if each.fixed is None)
