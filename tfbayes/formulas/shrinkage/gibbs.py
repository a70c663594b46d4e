"""A sweep of the Gibbs sampler for a horseshoe, with a normal or a logistic likelihood."""

from collections.abc import Callable, Collection
from functools import partial

import numpy as np
import tensorflow as tf

from tfbayes.annotations import Nest, Values
from tfbayes.data.rows.nests import as_arrays, row_weights
from tfbayes.formulas.coordinates.blocks import join_fixed, split_fixed
from tfbayes.formulas.model import FormulaModel
from tfbayes.formulas.shrinkage.coefficients import ShrunkCoefficients
from tfbayes.formulas.slopes import is_normal
from tfbayes.ops import wide_regression as wide
from tfbayes.ops.batch import select
from tfbayes.ops.mcmc import horseshoe
from tfbayes.ops.random import Noise

# Of rows or of columns, whichever are fewer. A sweep's work grows as the square of that.
_MOST = 600
_RENEWALS, _GLOBAL_STEPS, _SCALE_STEPS = 1, 3, 2
# In standard errors: the range of the limit below which scales are drawn anew.
_LOWEST_LIMIT, _LIMIT_RANGE = 0.5, 4.0
_LONGEST_STEP = 2.0

# By chain: the "local" scales, "global", "slab" and "noise", and the whitened coefficients, which
# are "shrunk" and "others".
State = dict[str, tf.Tensor]


def suits(model: FormulaModel) -> bool:
    """Whether the model is a normal linear one, at least given a precision for each row."""
    main, rows = model.main[0], model.rows.sample
    is_logistic = model.spec.family_name in ("bernoulli", "binomial")
    is_logistic &= model.family.link == "logit" and not {"above", "below"} & rows.keys()
    return (
        type(model) is FormulaModel
        and len(model.predictors) == 1
        and isinstance(main.fixed, ShrunkCoefficients)
        and main.fixed.is_otherwise_normal
        and not main.effects
        and (is_normal(model) or is_logistic)
        and min(rows["x"]["fixed"].shape) <= _MOST
    )


def _variances(state: State, local: Nest = None) -> tf.Tensor:
    return horseshoe.variances(
        state["local"] if local is None else local, state["global"], state["slab"]
    )


class Gibbs:
    """Coefficients are held in units of their prior's `sds`, as moves from its `means`.

    Attributes:
        data: The arrays that a sweep takes.
        work: About how many numbers a sweep of one chain computes.
    """

    def __init__(self, model: FormulaModel) -> None:
        (main,), rows = model.main, as_arrays(model.rows.sample)
        assert isinstance(main.fixed, ShrunkCoefficients)
        self._fixed, self._is_normal, x = main.fixed, is_normal(model), rows["x"]
        self._centre, self._means, self._sds = main.fixed.independent_normals()
        keys = "local", "global", "slab"
        self._scales: dict[str, Nest] = dict(zip(keys, main.fixed.scales, strict=True))
        if model.auxiliary:
            self._scales["noise"] = model.auxiliary["noise_scale"]
        others = np.setdiff1d(np.arange(len(self._sds)), main.fixed.places)
        self._order, self._size = np.r_[main.fixed.places, others], len(main.fixed.places)
        matrix = main.fixed_matrix({"fixed": x["fixed"] + main.fixed.centre - self._centre})
        y, weights = np.log(rows["y"]) if model.family.of_log_y else rows["y"], row_weights(rows)
        offset, matrix = main.offset(x) + matrix @ self._means, (matrix * self._sds)[:, self._order]
        counts, (count, width) = weights * x.get("trials", 1), matrix.shape
        kept, fewer = counts > 0, min(count, width)
        # Whether each sweep reduces the rows, under their new weights, to as many as the columns.
        self._is_compressed = not self._is_normal and kept.sum() > width
        self._has_utilities = not (
            self._is_normal or self._is_compressed or np.any(counts[kept] != 1)
        )
        # With utilities, the global scale is far the slowest, so most sweeps serve only that.
        self.sweeps, self._flip_every = (6, 6) if self._has_utilities else (3, 1)
        self.work = fewer * width * (fewer + 30)
        if self._is_normal:
            roots = np.sqrt(weights) / x.get("known_sd", 1)
            both = (roots[:, None] * np.c_[matrix, y - offset])[kept]
            both = np.linalg.qr(both, "r") if len(both) > width + 1 else both
            self.data = {"matrix": both[:, :-1], "response": both[:, -1]}
            self.data["spare rows"] = np.float64(weights.sum() - len(both))
        else:
            self.data = {"matrix": matrix, "offset": offset}
            self.data |= {} if np.all(counts[kept] == 1) else {"counts": counts}
            self.data["excess"] = weights * y - counts / 2
            self.data = {name: value[kept] for name, value in self.data.items()}
            self.work += count * width * (width + 200) // 2 * self._is_compressed
        shrunk = x["fixed"][:, main.fixed.places - main.has_intercept]
        shrunk = np.linalg.qr(shrunk, "r") if count > self._size else shrunk
        directions = shrunk / (np.linalg.norm(shrunk, axis=0) + 1e-300)
        self.data |= {"directions": directions, "totals": horseshoe.likeness_totals(directions)}
        self._shortest_step = 1 / np.sqrt(weights.sum() + width)

    def state_of(self, values: Values) -> State:
        vector = join_fixed(self._fixed.names, self._with_intercept_at(values, 1))
        white = tf.gather((vector - self._means) / self._sds, self._order, axis=1)
        state = {key: values[each.name] for key, each in self._scales.items()}
        return state | {"shrunk": white[:, : self._size], "others": white[:, self._size :]}

    def values_of(self, state: State) -> Values:
        white = tf.concat([state["shrunk"], state["others"]], 1)
        vector = self._means + self._sds * tf.gather(white, np.argsort(self._order), axis=1)
        values = self._with_intercept_at(split_fixed(self._fixed.names, vector), -1)
        return values | {each.name: state[key] for key, each in self._scales.items()}

    def _with_intercept_at(self, values: Values, sign: int) -> Values:
        shift = sign * tf.linalg.matvec(values[self._fixed.name], self._centre)
        name = self._fixed.names[0]
        return values | {name: values[name] + shift} if name else values

    def step(self, state: State, data: Nest, seeds: tf.Tensor) -> State:
        """Take so many `sweeps`, and then moves given the coefficients. Each has one of `seeds`."""

        def sweep(index: tf.Tensor, state: State) -> tuple:
            flips = index % self._flip_every == 0
            return index + 1, self._sweep(dict(state), data, flips, Noise(seeds[index]))

        if not self._is_compressed:  # Sweeps keep this up to date, which saves them much work.
            shrunk = data["matrix"][:, : self._size]
            state = state | {"signal": wide.signal(shrunk, _variances(state))}
        state = tf.while_loop(lambda index, _: index < self.sweeps, sweep, (0, state))[1]
        return self._stirred(state, Noise(seeds[-1]))

    def _sweep(self, state: State, data: Nest, flips: tf.Tensor, noise: Noise) -> State:
        """Move the scales with the coefficients integrated out, and then draw those."""
        rows = self._rows(state, data, noise)
        of_others = tf.matmul(rows.others, rows.others, transpose_b=True)

        def of_noise(own: State) -> tf.Tensor:
            return rows.noise * tf.square(own["noise"])[:, None] if "noise" in own else rows.noise

        def covariance_of(own: State, signal: tf.Tensor) -> tf.Tensor:
            return signal + of_others + tf.linalg.diag(of_noise(own))

        def at(own: State, signal: tf.Tensor) -> list[tf.Tensor]:
            """The log likelihood, the `signal`, and the response and its covariance."""
            lower = wide.factor(covariance := covariance_of(own, signal))
            if self._has_utilities:  # They grow with their sd, which keeps their signs.
                response = rows.response * wide.typical_sd(lower) - data["offset"]
                return [wide.log_kernel(lower, response), signal, response, covariance]
            found = wide.log_density(lower, rows.response)
            spare = data["spare rows"] * tf.math.log(own["noise"]) if "noise" in own else 0.0
            return [found - spare, signal, rows.response, covariance]

        def anew(own: State) -> list[tf.Tensor]:
            return at(own, wide.signal(rows.shrunk, _variances(own)))

        def scaled(own: State) -> list[tf.Tensor]:
            return at(own, here[1] * (own["slab"] / state["slab"])[:, None, None])

        if self._has_utilities:
            sd = wide.typical_sd(wide.factor(covariance_of(state, state["signal"])))
            rows = rows._replace(response=rows.response / sd)
        here = anew(state) if self._is_compressed else at(state, state["signal"])
        squares = tf.reduce_mean(tf.square(rows.shrunk), -1)
        for _ in range(_RENEWALS):
            error = tf.math.rsqrt(tf.reduce_sum(squares / of_noise(state), 1))
            here = self._renewed(state, error, anew, here, noise)
        if not self._is_normal:
            here = self._walk(state, {"global": 1}, anew, here, noise, 0.8)
        for _ in range(_SCALE_STEPS):  # With the slab, all variances keep their ratios.
            here = self._walk(state, {"global": 1, "slab": 2}, scaled, here, noise, 0.1)
            if "noise" in state:
                here = self._walk(state, {"noise": 1}, scaled, here, noise)
        rows, covariance = rows._replace(response=here[2], noise=of_noise(state)), here[3]

        def flipped() -> Nest:
            local, own = state["local"], covariance
            if self._size > 1:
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
        limit = (
            error
            * _LOWEST_LIMIT
            * _LIMIT_RANGE ** ((1 + self._has_utilities) * noise.uniform(count))
        )
        products = state["local"] * state["global"][:, None]
        is_large = products > limit[:, None]
        large = tf.cast(is_large, tf.float64)
        num_large = tf.reduce_sum(large, 1)

        def of_large(own: State) -> list[tf.Tensor]:
            terms = large * horseshoe.log_half_cauchy(products / own["global"][:, None])
            of_small = (self._size - num_large) * tf.math.log(tf.atan(limit / own["global"]))
            return [tf.reduce_sum(terms, 1) - num_large * tf.math.log(own["global"]) + of_small]

        there = of_large(offer)
        for _ in range(_GLOBAL_STEPS):
            there = self._walk(
                offer, {"global": 1}, of_large, there, noise, (num_large + 1) ** -0.5
            )
        angles = tf.atan(limit / offer["global"])[:, None] * noise.uniform(count, self._size)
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
        if any(self._scales[key].fixed is not None for key in powers):
            return here
        count, shortest = (
            state["global"].shape[0],
            self._shortest_step if shortest is None else shortest,
        )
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
        values = {each.name: state[key] for key, each in self._scales.items()}
        scales = (self._scales[key] for key in sorted({*keys, *["global"] * ("noise" in keys)}))
        return sum(each.log_density(values) for each in scales if each.fixed is None)

    def _rows(self, state: State, data: Nest, noise: Noise) -> wide.Rows:
        matrix, ones = data["matrix"], tf.ones_like(state["global"])[:, None]
        if self._is_normal:
            response = ones * data["response"]
            variances = tf.ones_like(response)
        else:
            white = tf.concat([state["shrunk"], state["others"]], 1)
            logits = wide.times(matrix, white) + data["offset"]
            if self._has_utilities:
                response, variances = wide.utilities(2 * data["excess"], logits, noise)
                return wide.Rows(*tf.split(matrix, [self._size, -1], 1), response, variances)
            weights = wide.polya_gamma(data.get("counts", 1), logits, noise) + 1e-100
            response, variances = data["excess"] / weights - data["offset"], 1 / weights
            if self._is_compressed:
                matrix, response = wide.as_few_rows(matrix, response, weights)
                variances = tf.ones_like(response)
        return wide.Rows(matrix[..., : self._size], matrix[..., self._size :], response, variances)
