"""The error of taking groups' effects to be normal, by quadrature over each level's own.

Each is integrated with all else held at the mode, so this is a first-order correction.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import scipy.integrate
import scipy.sparse
import scipy.special

from tfbayes.annotations import Nest
from tfbayes.data.rows.nests import as_arrays
from tfbayes.formulas.laplace.marginal import ConditionalMode, Marginal
from tfbayes.formulas.linear_predictor import LinearPredictor
from tfbayes.formulas.slopes import Slopes, curvature
from tfbayes.runtime.compiled.program import to_numpy

# In sds of Laplace's normal.
_NODES, _NUDGE = np.linspace(-5, 5, 21), 1e-3


class _Rows(NamedTuple):
    """A part of the rows at a mode. `matrix` takes one term's effects to the channel at `place`."""

    slopes: Slopes
    channels: np.ndarray
    place: int
    matrix: scipy.sparse.sparray

    def slopes_at(self, move: np.ndarray) -> np.ndarray:
        moved = self.channels.copy()
        moved[self.place] += self.matrix @ move.ravel()
        return np.nan_to_num(self.slopes(moved)[1]).clip(-1e100, 1e100)


class _Line(NamedTuple):
    """Each level's log density at the nodes, [node, level], along its own `direction`."""

    parts: list[_Rows]
    direction: np.ndarray
    log_prob: np.ndarray


def log_correction(marginal: Marginal, mode: ConditionalMode) -> float:
    """What quadrature adds to the log marginal density of the scales."""
    normal = scipy.special.logsumexp(-0.5 * _NODES**2)
    logs = (scipy.special.logsumexp(each.log_prob, 0) for each in _lines(marginal, mode))
    return float(sum(np.sum(each - normal) for each in logs))


def mean_shift(marginal: Marginal, mode: ConditionalMode) -> np.ndarray:
    """How far the latent values' mean lies from their mode, since the effects are skewed."""
    model, lines = marginal.model, [*_lines(marginal, mode)]
    sources = [*model.main, *model.auxiliary.values()]
    is_predicted = [isinstance(each, LinearPredictor) for each in sources]

    def own_pull() -> np.ndarray:
        """The mean of the part of the log likelihood's gradient that is not linear."""
        total = np.zeros(marginal.size)
        for parts, direction, log_prob in lines:
            shares = scipy.special.softmax(log_prob, 0)
            for rows, (_, matrix) in zip(parts, marginal.parts, strict=True):
                own = scipy.sparse.coo_array(rows.matrix)
                levels = np.zeros(own.shape[0], int)
                levels[own.row] = own.col // direction.shape[1]
                at_mode = rows.slopes_at(0 * direction)
                slope = (rows.slopes_at(_NUDGE * direction) - at_mode) / _NUDGE
                rest = sum(
                    share[levels] * (rows.slopes_at(node * direction) - at_mode - node * slope)
                    for node, share in zip(_NODES, shares, strict=True)
                )
                total += matrix.T @ np.asarray(rest)[is_predicted].ravel()
        return total

    return mode.factors.solve(marginal.sum(own_pull))


def _lines(marginal: Marginal, mode: ConditionalMode) -> Iterator[_Line]:
    model, values = marginal.model, marginal.constrain(mode.point)
    at_mode = [
        (marginal.slopes(values, rows), model.channels(values, rows["x"]), as_arrays(rows["x"]))
        for rows, _ in marginal.parts
    ]
    for place, each in enumerate([*model.main, *model.auxiliary.values()]):
        if not isinstance(each, LinearPredictor):
            continue
        for term, effects in each.effects.items():
            if not term.is_shared:
                parts = [
                    _Rows(slopes, channels, place, term.matrix(each.own(term, x)))
                    for slopes, channels, x in at_mode
                ]
                shape = effects.shapes[effects.name]
                prior = scipy.sparse.csr_array(effects.precision(to_numpy(values)))
                prior = prior[: shape[1], : shape[1]].toarray()
                yield from _lines_of(marginal, parts, shape, prior, each.role.unit)


def _lines_of(
    marginal: Marginal, parts: list[_Rows], shape: tuple[int, ...], prior: Nest, unit: float
) -> Iterator[_Line]:
    """A line for each of a group's terms, along which its levels are about standard normal."""

    def own_information() -> np.ndarray:
        total = np.zeros((*shape, shape[1]))
        for rows in parts:
            weights = curvature(rows.slopes, rows.channels, rows.place, unit)[rows.place]
            terms = rows.matrix @ np.tile(np.eye(shape[1]), (shape[0], 1))
            weighted = np.maximum(np.nan_to_num(weights), 0)[:, None] * terms
            total += (rows.matrix.T @ weighted).reshape(total.shape)
        return total

    for direction in np.linalg.inv(
        np.linalg.cholesky(marginal.sum(own_information) + prior)
    ).transpose(1, 0, 2):

        def own_slopes(direction: np.ndarray = direction) -> np.ndarray:
            total = np.zeros((len(_NODES), shape[0]))
            for rows in parts:
                for at, node in enumerate(_NODES):
                    gradient = rows.matrix.T @ rows.slopes_at(node * direction)[rows.place]
                    total[at] += np.sum(gradient.reshape(shape) * direction, 1)
            return total

        slopes, middle = marginal.sum(own_slopes), len(_NODES) // 2
        slopes = (
            slopes - slopes[middle] - np.outer(_NODES, np.sum(direction @ prior * direction, 1))
        )
        # Outwards from the mode, so that a steep end does not swamp the rest in rounding.
        below, above = (
            scipy.integrate.cumulative_trapezoid(slopes[side], _NODES[side], axis=0, initial=0)
            for side in (slice(middle, None, -1), slice(middle, None))
        )
        yield _Line(parts, direction, np.r_[below[:0:-1], above])
