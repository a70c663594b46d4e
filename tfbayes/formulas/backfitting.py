"""The pilot fit of one channel: Newton steps for its terms, and updates of their scales."""

import copy
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy.linalg
import scipy.sparse

from tfbayes.annotations import Nest, Values
from tfbayes.data.rows.nests import length
from tfbayes.formulas.linear_predictor import LinearPredictor
from tfbayes.formulas.model import FormulaModel
from tfbayes.formulas.parameters.component import Estimates, Positive
from tfbayes.formulas.parameters.effects import BasisEffects, Effects
from tfbayes.formulas.parameters.process import Process
from tfbayes.formulas.terms.term import Arrays

_HALVINGS = 12
# In units of the predictor: the longest move.
_LONGEST_MOVE = 3.0
# In rough scales: the width of a Student prior that stands in for a scale's own, and the least one.
_PRIOR_WIDTH, _LEAST_SCALE = 3.0, 1e-12


def _jittered(precision: np.ndarray) -> np.ndarray:
    """Keep a precision positive definite, where rounding has lost the prior's part of it."""
    return precision * (1 + 1e-12 * np.eye(precision.shape[-1]))


def _inverse(blocks: np.ndarray) -> np.ndarray:
    return 1 / blocks if blocks.shape[-1] == 1 else np.linalg.inv(_jittered(blocks))


class Ridge:
    """Coefficients of shape [block, entry] under a normal prior. Each row uses one block.

    Attributes:
        information: Of the rows on each block. `covariance` is each block's, given all else.
        log_scale_sd: About the posterior sd of the log of each entry of `scale`.
    """

    information: np.ndarray
    covariance: np.ndarray

    def __init__(self, matrix: Nest, penalty: np.ndarray, scale: Nest, mean: Nest = 0.0) -> None:
        self.matrix, self._transposed = matrix, matrix.T
        self.penalty, self.scale, self.rough_scale, self.mean = penalty, scale, scale, mean
        num_blocks = matrix.shape[1] // len(penalty) if len(penalty) else 1
        self.value = np.zeros((num_blocks, len(penalty))) + mean
        self.log_scale_sd, self._last_move = np.ones_like(scale), np.zeros_like(scale)
        self._own_columns = matrix
        if scipy.sparse.issparse(matrix):
            self._own_columns = matrix @ np.tile(np.eye(len(penalty)), (num_blocks, 1))

    @property
    def precision(self) -> np.ndarray:
        return self.penalty / np.outer(self.scale, self.scale)

    @property
    def cost(self) -> float:
        return self.cost_at(self.value)

    def cost_at(self, value: np.ndarray) -> float:
        return 0.5 * float(np.sum((value - self.mean) @ self.precision * (value - self.mean)))

    def at_rows(self, value: np.ndarray) -> np.ndarray:
        return self.matrix.dot(value.reshape(self.matrix.shape[1], *value.shape[2:]))

    def by_block(self, rows: np.ndarray) -> np.ndarray:
        return (self._transposed @ rows).reshape(*self.value.shape, *rows.shape[1:])

    def weigh(self, weights: np.ndarray) -> None:
        self.information = self.by_block(weights[:, None] * self._own_columns)
        self.covariance = _inverse(self.information + self.precision)

    def _by_scale(self, entries: np.ndarray) -> np.ndarray:
        return entries.reshape(-1, len(self.scale)).sum(0)

    def shrink(self) -> None:
        """Take the scale at which the rows determine about one effect."""
        total = self._by_scale(np.einsum("jkk->jk", self.information) / np.diag(self.penalty))
        self.scale = (total + self.rough_scale**-2.0) ** -0.5

    def update_scale(self, shares: np.ndarray) -> float:
        """Move towards the mode of the log scale, and return about what that gains, in nats.

        `shares`, [block, entry, entry], is the identity less the prior's share of the precision.
        MacKay's update is safe, but slow where effects are weak, so Fisher scoring lengthens it.
        """
        determined = self._by_scale(np.einsum("jkk->jk", shares))
        firmness = 1 + np.abs(self._by_scale(np.einsum("jkl,jlk->jk", shares, shares)))
        squares = self._by_scale(self.value @ self.penalty * self.value) / self.scale**2
        ratio = np.square(self.scale / self.rough_scale / _PRIOR_WIDTH)
        up, down = squares + 1, np.maximum(determined, 1e-3) + 4 * ratio / (3 + ratio)
        safe, bold = np.log(up / down), np.log(np.maximum(1 + (up - down) / firmness, 1e-9))
        extra = (np.abs(bold) - np.abs(safe)).clip(0, 0.7) * (safe * self._last_move > 0)
        self._last_move = move = 0.5 * (safe + np.sign(safe) * extra)
        self.scale = np.maximum(self.scale * np.exp(move), _LEAST_SCALE * self.rough_scale)
        self.log_scale_sd = (2 * firmness) ** -0.5
        return float(firmness @ np.square(move))


class _Elimination(NamedTuple):
    """The coefficients with the effects regressed out, term by term.

    Attributes:
        left: What is left of their design matrix. `lower` is the root of their precision.
        slopes: How each term's pull changes with them. `follows` is how its effects then do.
    """

    left: np.ndarray
    lower: np.ndarray
    slopes: dict[Ridge, np.ndarray]
    follows: dict[Ridge, np.ndarray]


class Channel:
    """The fit of a linear predictor, or of an auxiliary parameter that is a constant.

    It works on orthogonalised columns, so it does not depend on their origins, and stays accurate.

    Attributes:
        covariance: That of the coefficients, with the effects integrated out.
        determined: The effective number of coefficients and effects.
    """

    root: np.ndarray
    covariance: np.ndarray
    determined = 0.0

    def __init__(
        self, source: LinearPredictor | Positive, x: Arrays, model: FormulaModel, known: Values
    ) -> None:
        """Processes are not fitted. They and the auxiliary parameters take any `known` values."""
        self.effects: dict[Effects, Ridge] = {}
        self.offset: Nest
        if isinstance(source, LinearPredictor):
            self.unit, self.offset = source.role.unit, source.offset(x)
            means, self.root = (
                source.fixed.rough_prior if source.fixed else (np.zeros(0), np.eye(0))
            )
            kept = source.fixed.in_pilot(length(x)) if source.fixed else np.arange(0)
            # From the coefficients that are fitted to all of them.
            self._to_all = (kept[:, None] == np.arange(len(means))).astype(float)
            means, self.root = means[kept], self.root[np.ix_(kept, kept)]
            white = np.linalg.solve(self.root.T, source.fixed_matrix(x)[:, kept].T).T
            self.fixed = Ridge(white, np.eye(len(means)), 1.0, self.root @ means)
            for term, each in source.effects.items():
                matrix = term.matrix(source.own(term, x))
                if isinstance(each, Process):
                    flat = [np.ravel(known.get(k, np.zeros(v))) for k, v in each.shapes.items()]
                    self.offset = self.offset + matrix @ np.concatenate(flat)
                    continue
                if each.covariance:
                    levels = scipy.sparse.eye_array(each.shapes[each.name][0])
                    unmixing = np.linalg.inv(each.covariance.mixing)
                    matrix = matrix @ scipy.sparse.kron(levels, unmixing, "csr")
                self.effects[each] = Ridge(matrix, each.penalty, each.rough_scale)
        else:
            self.unit, self.offset = 1.0, 0.0
            level = model.links[source.name].forward((model.typical | known)[source.name])
            self.fixed = Ridge(np.ones((length(x), 1)), np.eye(1), 2.0, level)

    @property
    def ridges(self) -> list[Ridge]:
        return [self.fixed, *self.effects.values()]

    def at_rows(self) -> np.ndarray:
        return self.offset + sum(each.at_rows(each.value) for each in self.ridges)

    def _eliminate(self, weights: np.ndarray) -> _Elimination:
        left, precision, slopes, follows = self.fixed.matrix, self.fixed.precision, {}, {}
        # The effects with the weakest total prior precision go first.
        for ridge in sorted(self.effects.values(), key=lambda k: len(k.value) / k.scale[0] ** 2):
            ridge.weigh(weights)
            slopes[ridge] = -ridge.by_block(weights[:, None] * left)
            own = follows[ridge] = ridge.covariance @ slopes[ridge]
            left = left + ridge.at_rows(own)
            precision = precision + np.tensordot(own, ridge.precision @ own, ([0, 1], [0, 1]))
        lower = np.linalg.cholesky(_jittered(precision + left.T @ (weights[:, None] * left)))
        return _Elimination(left, lower, slopes, follows)

    def improve(
        self, slopes: np.ndarray, weights: np.ndarray, rise: Callable[[np.ndarray], float]
    ) -> float:
        """Take a Newton step, halved until the objective improves, and return the gain in nats.

        Each term's effects move in turn, and then the coefficients with the effects following.
        `rise` gives the log likelihood's change for a move at the rows.
        """
        left, lower, _, follows = self._eliminate(weights)
        self._follows, inverse = follows, np.linalg.inv(lower)
        self.covariance, steps, move = inverse.T @ inverse, {}, np.zeros(len(slopes))
        pull = (self.fixed.mean - self.fixed.value[0]) @ self.fixed.precision
        for ridge, own in follows.items():
            own_pull = ridge.by_block(slopes - weights * move) - ridge.value @ ridge.precision
            steps[ridge] = np.einsum("jkl,jl->jk", ridge.covariance, own_pull)
            move += ridge.at_rows(steps[ridge])
            pull -= np.tensordot((ridge.value + steps[ridge]) @ ridge.precision, own)
        step = inverse.T @ (inverse @ (pull + (slopes - weights * move) @ left))
        steps = {k: steps[k] + own @ step for k, own in follows.items()} | {self.fixed: step}
        move += left.dot(step)

        longest = _LONGEST_MOVE * self.unit / (np.sqrt(move @ move / len(move)) + 1e-300)
        before = sum(ridge.cost for ridge in steps)
        for share in min(1.0, longest) * 0.5 ** np.arange(_HALVINGS):
            moved = {ridge: ridge.value + share * step for ridge, step in steps.items()}
            gain = rise(share * move) + before - sum(k.cost_at(v) for k, v in moved.items())
            if gain >= -1e-6:
                for ridge, value in moved.items():
                    ridge.value = value
                return gain
        rise(np.zeros(len(move)))
        return 0.0

    def shares(self) -> dict[Ridge, np.ndarray]:
        """For each term, the rows' share of its precision at the last step. Sets `determined`."""
        found = {}
        for ridge, own in self._follows.items():
            covariance = ridge.covariance + own @ self.covariance @ own.transpose(0, 2, 1)
            found[ridge] = np.eye(len(ridge.penalty)) - ridge.precision @ covariance
        fixed = len(self.covariance) - np.sum(self.covariance * self.fixed.precision)
        self.determined = fixed + sum(np.einsum("jkk->", each) for each in found.values())
        return found

    def log_volume(self, weights: np.ndarray) -> float:
        """What integrating over the coefficients and effects adds to the log likelihood."""
        total = -np.log(np.diag(self._eliminate(weights).lower)).sum()
        for ridge in self.effects.values():
            total += 0.5 * np.linalg.slogdet(ridge.precision @ ridge.covariance)[1].sum()
        return total - sum(ridge.cost for ridge in self.ridges)

    def estimates(self, name: str, slopes: np.ndarray, weights: np.ndarray) -> Estimates:
        """Each term's quadratic log likelihood and, under `name`, the coefficients' marginal."""
        eliminated = self._eliminate(weights)
        found: Estimates = {}
        for effects, ridge in self.effects.items():
            information, slope = (
                ridge.information,
                eliminated.slopes[ridge] @ self.root @ self._to_all,
            )
            pull = ridge.by_block(slopes + weights * ridge.at_rows(ridge.value))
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
        root = np.linalg.inv(eliminated.lower.T @ self.root)
        mean = np.linalg.solve(self.root, self.fixed.value[0])
        return found | {name: {"mean": mean @ self._to_all, "root": self._to_all.T @ root}}

    def move_to(self, centred: np.ndarray) -> None:
        """Go on from these coefficients."""
        self.fixed.value = (self.root @ self._to_all @ centred)[None]

    def __copy__(self) -> "Channel":
        """A fit that goes on by itself from here. The matrices are shared."""
        twin = object.__new__(Channel)
        vars(twin).update(vars(self))
        twin.fixed = copy.copy(self.fixed)
        twin.effects = {effects: copy.copy(ridge) for effects, ridge in self.effects.items()}
        return twin
