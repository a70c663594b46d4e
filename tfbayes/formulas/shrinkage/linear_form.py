"""`LinearForm`: a regression with a horseshoe, as a normal linear model.

A logistic regression is one too, given a latent precision or utility for each row.
"""

import numpy as np
import tensorflow as tf

from tfbayes.annotations import Nest, Values
from tfbayes.data.rows.nests import as_arrays, row_weights
from tfbayes.formulas.coordinates.blocks import join_fixed, split_fixed
from tfbayes.formulas.model import FormulaModel
from tfbayes.formulas.shrinkage.coefficients import ShrunkCoefficients
from tfbayes.formulas.slopes import is_normal
from tfbayes.ops import wide_regression as wide
from tfbayes.ops.mcmc import horseshoe
from tfbayes.ops.random import Noise

# Of rows or of columns, whichever are fewer. A sweep's work grows as the square of that.
_MOST, _MOST_LOGIT = 600, 5.0

# By chain: the "local" scales, "global", "slab" and "noise", and the whitened coefficients, which
# are "shrunk" and "others".
State = dict[str, tf.Tensor]


def suits(model: FormulaModel) -> bool:
    """Whether the model is a normal linear one, at least given a precision for each row."""
    main, rows = model.main[0], model.rows.sample
    is_logistic = model.spec.family_name in ("bernoulli", "binomial")
    is_logistic &= model.family.link == "logit" and not {"above", "below"} & rows.keys()
    # Polya-Gamma precisions overstate what rare events tell, and the chains then creep.
    is_logistic &= abs(main.role.level) < _MOST_LOGIT
    return (
        type(model) is FormulaModel
        and len(model.predictors) == 1
        and isinstance(main.fixed, ShrunkCoefficients)
        and main.fixed.is_otherwise_normal
        and not main.effects
        and (is_normal(model) or is_logistic)
        and min(rows["x"]["fixed"].shape) <= _MOST
    )


class LinearForm:
    """Coefficients are held in units of their prior's sds, as moves from its means.

    Attributes:
        scales: The components behind the "local", "global", "slab" and any "noise" of a `State`.
        size: The number of shrunk columns, which come first.
        is_compressed: Whether each sweep reduces the rows, newly weighted, to as few as columns.
        has_utilities: Whether the rows are single trials, and no more than the columns.
        data: The arrays that a sweep takes.
        work: About how many numbers a sweep of one chain computes.
    """

    def __init__(self, model: FormulaModel) -> None:
        (main,), rows = model.main, as_arrays(model.rows.sample)
        assert isinstance(main.fixed, ShrunkCoefficients)
        self._fixed, self.is_normal, x = main.fixed, is_normal(model), rows["x"]
        self._centre, self._means, self._sds = main.fixed.independent_normals()
        keys = "local", "global", "slab"
        self.scales: dict[str, Nest] = dict(zip(keys, main.fixed.scales, strict=True))
        if model.auxiliary:
            self.scales["noise"] = model.auxiliary["noise_scale"]
        others = np.setdiff1d(np.arange(len(self._sds)), main.fixed.places)
        self._order, self.size = np.r_[main.fixed.places, others], len(main.fixed.places)
        matrix = main.fixed_matrix({"fixed": x["fixed"] + main.fixed.centre - self._centre})
        y, weights = np.log(rows["y"]) if model.family.of_log_y else rows["y"], row_weights(rows)
        offset, matrix = main.offset(x) + matrix @ self._means, (matrix * self._sds)[:, self._order]
        counts, (count, width) = weights * x.get("trials", 1), matrix.shape
        kept, fewer = counts > 0, min(count, width)
        self.is_compressed = not self.is_normal and kept.sum() > width
        are_single = np.all((counts[kept] == 1) & (weights[kept] == 1))
        self.has_utilities = are_single and not (self.is_normal or self.is_compressed)
        self.work = fewer * width * (fewer + 30)
        if self.is_normal:
            roots = np.sqrt(weights) / x.get("known_sd", 1)
            both: Nest = (roots[:, None] * np.c_[matrix, y - offset])[kept]
            both = np.linalg.qr(both, "r") if len(both) > width + 1 else both
            self.data = {"matrix": both[:, :-1], "response": both[:, -1]}
            self.data["spare rows"] = np.float64(weights.sum() - len(both))
        else:
            self.data = {"matrix": matrix, "offset": offset}
            self.data |= {} if np.all(counts[kept] == 1) else {"counts": counts}
            self.data["excess"] = weights * y - counts / 2
            self.data = {name: value[kept] for name, value in self.data.items()}
            self.work += count * width * (width + 200) // 2 * self.is_compressed
        shrunk = x["fixed"][:, main.fixed.places - main.has_intercept]
        shrunk = np.linalg.qr(shrunk, "r") if count > self.size else shrunk
        directions = shrunk / (np.linalg.norm(shrunk, axis=0) + 1e-300)
        self.data |= {"directions": directions, "totals": horseshoe.likeness_totals(directions)}
        self.total_weight = weights.sum()

    def state_of(self, values: Values) -> State:
        vector = join_fixed(self._fixed.names, self._with_intercept_at(values, 1))
        white = tf.gather((vector - self._means) / self._sds, self._order, axis=1)
        state = {key: values[each.name] for key, each in self.scales.items()}
        return state | {"shrunk": white[:, : self.size], "others": white[:, self.size :]}

    def values_of(self, state: State) -> Values:
        white = tf.concat([state["shrunk"], state["others"]], 1)
        vector = self._means + self._sds * tf.gather(white, np.argsort(self._order), axis=1)
        values = self._with_intercept_at(split_fixed(self._fixed.names, vector), -1)
        return values | {each.name: state[key] for key, each in self.scales.items()}

    def _with_intercept_at(self, values: Values, sign: int) -> Values:
        shift = sign * tf.linalg.matvec(values[self._fixed.name], self._centre)
        name = self._fixed.names[0]
        return values | {name: values[name] + shift} if name else values

    def rows(self, state: State, data: Nest, noise: Noise) -> wide.Rows:
        """The rows as normal ones, with any latent values drawn given the coefficients."""
        matrix, ones = data["matrix"], tf.ones_like(state["global"])[:, None]
        if self.is_normal:
            response = ones * data["response"]
            variances = tf.ones_like(response)
        else:
            white = tf.concat([state["shrunk"], state["others"]], 1)
            logits = wide.times(matrix, white) + data["offset"]
            if self.has_utilities:
                response, variances = wide.utilities(2 * data["excess"], logits, noise)
                shrunk, others = tf.split(matrix, [self.size, -1], 1)
                return wide.Rows(shrunk, others, response, variances)
            weights = wide.polya_gamma(data.get("counts", 1), logits, noise) + 1e-100
            response, variances = data["excess"] / weights - data["offset"], 1 / weights
            if self.is_compressed:
                matrix, response = wide.as_few_rows(matrix, response, weights)
                variances = tf.ones_like(response)
        return wide.Rows(matrix[..., : self.size], matrix[..., self.size :], response, variances)
