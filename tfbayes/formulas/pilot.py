"""The pilot fit: penalised likelihood by backfitting, which gives a regression its coordinates.

A rough fit will do, since the reparameterisation is exact whatever it finds. Files store the fit.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
import scipy.linalg
import scipy.sparse

from tfbayes.annotations import Nest, Stored
from tfbayes.data.rows.nests import as_arrays, length
from tfbayes.formulas.linear_predictor import LinearPredictor
from tfbayes.formulas.model import FormulaModel
from tfbayes.formulas.parameters.component import Estimates, Positive
from tfbayes.formulas.parameters.effects import BasisEffects, Effects
from tfbayes.formulas.terms.term import Arrays

# From the values of all channels, [channel, row], to the log likelihood and its gradient in them.
Slopes = Callable[[np.ndarray], tuple[float, np.ndarray]]

_SWEEPS, _HALVINGS = 12, 12
_NOISE = "noise_scale"
# In units of the predictor: the step of a finite difference, the longest move, and the least sd.
_DIFFERENCE, _LONGEST_MOVE, _LEAST_SD = 1e-4, 3.0, 1e-3


def curvature(slopes: Slopes, channels: np.ndarray, place: int, unit: float) -> np.ndarray:
    """Minus the derivative of the slopes in one channel, as [channel, row]."""
    step = _DIFFERENCE * unit * (np.arange(len(channels)) == place)[:, None]
    behind, ahead = slopes(channels - step)[1], slopes(channels + step)[1]
    found = (behind - ahead) / (2 * _DIFFERENCE * unit)
    if np.median(np.abs(found[place])) == 0:  # A kinked density has only Fisher information.
        found[place] = np.square(ahead[place])
    return found


def _jittered(precision: np.ndarray) -> np.ndarray:
    """Keep a precision positive definite, where rounding has lost the prior's part of it."""
    return precision * (1 + 1e-12 * np.eye(precision.shape[-1]))


class _Ridge:
    """Coefficients of shape [block, entry] under a normal prior. Each row uses one block."""

    def __init__(self, matrix: Nest, penalty: np.ndarray, scale: Nest, mean: Nest = 0.0) -> None:
        self.matrix, self.penalty, self.scale, self.mean = matrix, penalty, scale, mean
        num_blocks = matrix.shape[1] // len(penalty) if len(penalty) else 1
        self.value = np.zeros((num_blocks, len(penalty))) + mean
        self._least_scale = _LEAST_SD * scale
        self._own_columns = matrix @ np.tile(np.eye(len(penalty)), (len(self.value), 1))

    @property
    def precision(self) -> np.ndarray:
        return self.penalty / np.outer(self.scale, self.scale)

    def at_rows(self, value: np.ndarray) -> np.ndarray:
        return self.matrix @ value.reshape(self.matrix.shape[1], *value.shape[2:])

    def by_block(self, rows: np.ndarray) -> np.ndarray:
        return (self.matrix.T @ rows).reshape(*self.value.shape, *rows.shape[1:])

    def information(self, weights: np.ndarray) -> np.ndarray:
        return self.by_block(weights[:, None] * self._own_columns)

    def newton_step(self, slopes: np.ndarray, weights: np.ndarray) -> np.ndarray:
        self.covariance = np.linalg.inv(_jittered(self.information(weights) + self.precision))
        pull = self.by_block(slopes) - (self.value - self.mean) @ self.precision
        return np.einsum("jkl,jl->jk", self.covariance, pull)

    def cost(self, value: np.ndarray) -> float:
        return 0.5 * float(np.sum((value - self.mean) @ self.precision * (value - self.mean)))

    def update_scale(self) -> None:
        """MacKay's fixed-point update, damped by one pseudo-effect at the present scale."""
        determined = 1 - np.einsum("kl,jlk->jk", self.precision, self.covariance)
        determined = determined.reshape(-1, len(self.scale)).sum(0)
        squares = (self.value @ self.penalty * self.value).reshape(-1, len(self.scale)).sum(0)
        variance = (squares + self.scale**2) / (determined + 1)
        self.scale = np.maximum(np.sqrt(variance), self._least_scale)


class _Channel:
    """The fit of a linear predictor, or of an auxiliary parameter that is a constant.

    It works on orthogonalised columns, so it does not depend on their origins, and stays accurate.
    """

    def __init__(self, source: LinearPredictor | Positive, x: Arrays, model: FormulaModel) -> None:
        self.effects: dict[Effects, _Ridge] = {}
        self.offset: Nest
        if isinstance(source, LinearPredictor):
            self.unit, self.offset = source.role.unit, source.offset(x)
            means, self.root = (
                source.fixed.rough_prior if source.fixed else (np.zeros(0), np.eye(0))
            )
            white = np.linalg.solve(self.root.T, source.fixed_matrix(x).T).T
            self.fixed = _Ridge(white, np.eye(len(means)), 1.0, self.root @ means)
            for term, each in source.effects.items():
                matrix = term.matrix(source.own(term, x))
                if each.covariance:
                    levels = scipy.sparse.eye_array(each.shapes[each.name][0])
                    unmixing = np.linalg.inv(each.covariance.mixing)
                    matrix = matrix @ scipy.sparse.kron(levels, unmixing, "csr")
                self.effects[each] = _Ridge(matrix, each.penalty, each.rough_scale)
        else:
            self.unit, self.offset = 1.0, 0.0
            level = model.links[source.name].forward(model.typical[source.name])
            self.fixed = _Ridge(np.ones((length(x), 1)), np.eye(1), 2.0, level)
        self.ridges = [self.fixed, *self.effects.values()]

    def at_rows(self) -> np.ndarray:
        return self.offset + sum(each.at_rows(each.value) for each in self.ridges)

    def improve(self, slopes: np.ndarray, weights: np.ndarray, log_likelihood: Callable) -> None:
        """Take a Newton step for each term in turn, and halve them until the objective improves."""
        before, steps, move = self.at_rows(), {}, np.zeros(len(slopes))
        for ridge in self.ridges:
            steps[ridge] = ridge.newton_step(slopes - weights * move, weights)
            move += ridge.at_rows(steps[ridge])

        def objective(share: float) -> float:
            costs = (ridge.cost(ridge.value + share * step) for ridge, step in steps.items())
            return log_likelihood(before + share * move) - sum(costs)

        share = min(1.0, _LONGEST_MOVE * self.unit / (np.sqrt(np.mean(np.square(move))) + 1e-300))
        floor = (start := objective(0.0)) - 1e-6 * (1 + abs(start))
        share = next((k for k in share * 0.5 ** np.arange(_HALVINGS) if objective(k) >= floor), 0.0)
        for ridge, step in steps.items():
            ridge.value = ridge.value + share * step
        for ridge in self.effects.values():
            ridge.update_scale()

    def estimates(self, name: str, slopes: np.ndarray, weights: np.ndarray) -> Estimates:
        """Each term's quadratic log likelihood and, under `name`, the coefficients' marginal."""
        # The design matrix of the coefficients, after the effects so far are regressed out.
        left, precision = self.fixed.matrix, self.fixed.precision
        found: Estimates = {}
        # Eliminate the effects with the weakest total prior precision first.
        order = sorted(self.effects.items(), key=lambda k: len(k[1].value) / k[1].scale[0] ** 2)
        for effects, ridge in order:
            information = ridge.information(weights)
            pull = ridge.by_block(slopes + weights * ridge.at_rows(ridge.value))
            slope = -ridge.by_block(weights[:, None] * left)
            follows = np.linalg.solve(information + ridge.precision, slope)
            left = left + ridge.at_rows(follows)
            prior_pull = ridge.precision @ follows
            precision = precision + np.tensordot(follows, prior_pull, ([0, 1], [0, 1]))
            slope = slope @ self.root
            if effects.covariance:
                mixing = effects.covariance.mixing
                information, pull = mixing.T @ information @ mixing, pull @ mixing
                slope = mixing.T @ slope
            own = found[effects.name] = {"precision": information, "pull": pull, "slope": slope}
            if isinstance(effects, BasisEffects):
                # In the generalised eigenvectors, the prior and the rows both separate.
                values, vectors = scipy.linalg.eigh(information[0], effects.penalty)
                vectors *= np.sign(np.cos(np.arange(len(values))) @ vectors)
                own |= {key: (vectors.T @ own[key][0])[:, None] for key in ("pull", "slope")}
                own |= {"precision": np.maximum(values, 0)[:, None, None], "rotation": vectors}
            unit = min(0.5, len(own["pull"]) ** -0.5)
            found[effects.scale.name] = {"value": ridge.scale, "unit": unit}
        lower = np.linalg.cholesky(_jittered(precision + left.T @ (weights[:, None] * left)))
        root = np.linalg.inv(lower.T @ self.root)
        return found | {
            name: {"mean": np.linalg.solve(self.root, self.fixed.value[0]), "root": root}
        }


def _saturation(matrix: np.ndarray, slopes: np.ndarray, weights: np.ndarray) -> Stored:
    """What the rows say of coefficients with this design `matrix` and a unit covariance."""
    _, values, axes = np.linalg.svd(np.sqrt(weights)[:, None] * matrix, full_matrices=False)
    shares = np.minimum(values**2, 1)
    return {"directions": axes.T, "shares": shares, "pulls": axes @ (slopes @ matrix)}


def fit(model: FormulaModel) -> Estimates:
    rows, cutpoints = model.rows.weighted_sample(), model.typical.get("cutpoints", np.zeros(0))
    x, slopes = as_arrays(rows["x"]), partial(model.slopes, cutpoints=cutpoints, rows=rows)
    sources = [*model.main, *model.auxiliary.values()]
    channels = [_Channel(source, x, model) for source in sources]
    values = np.array([each.at_rows() for each in channels])

    def working(place: int) -> tuple[np.ndarray, np.ndarray]:
        """The slopes and weights of iteratively reweighted least squares."""
        both = slopes(values)[1], curvature(slopes, values, place, channels[place].unit)
        first, second = (np.nan_to_num(each[place], posinf=0, neginf=0) for each in both)
        return first, np.maximum(second, 0)

    def log_likelihood(place: int, own: np.ndarray) -> float:
        return slopes(np.where(np.arange(len(values))[:, None] == place, own, values))[0]

    # Coefficients that can fit every row would drive the noise to 0, so it keeps its first value.
    is_saturated = channels[0].fixed.value.size >= values.shape[1]
    is_held = [is_saturated and isinstance(each, Positive) for each in sources]
    for _ in range(_SWEEPS):
        for place, channel in enumerate(channels):
            if is_held[place]:
                continue
            channel.improve(*working(place), partial(log_likelihood, place))
            values[place] = channel.at_rows()
    found: Estimates = {}
    for place, (source, channel) in enumerate(zip(sources, channels, strict=True)):
        if isinstance(source, LinearPredictor):
            found |= channel.estimates(source.fixed.name if source.fixed else "", *working(place))
        else:
            value = model.links[source.name].inverse(channel.fixed.value[0, 0]).numpy()
            sd = 1 if is_held[place] else channel.fixed.covariance.item() ** 0.5
            found[source.name] = {"value": value, "unit": min(sd, 1)}
    if is_saturated and _NOISE in found and (main := model.main[0]).fixed and not main.effects:
        own, noise = found[main.fixed.name], {"scale": _NOISE, "typical": found[_NOISE]["value"]}
        own["saturated"] = noise | _saturation(main.fixed_matrix(x) @ own["root"], *working(0))
    if len(cutpoints):
        unit = min(2 / model.encoder.training.weights.sum() ** 0.5, 1.0)
        found["cutpoints"] = {"value": cutpoints, "unit": unit}
    return found
