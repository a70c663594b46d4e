"""The Gaussian of a linearised network with more rows, from that of the rows before them."""

import math
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tfbayes.annotations import Stored, Values
from tfbayes.data.rows.rows import Rows
from tfbayes.networks.laplace import forms, newton
from tfbayes.networks.laplace.curvature import Curvature, Solution
from tfbayes.networks.laplace.drift import Move
from tfbayes.networks.laplace.hyperparameters import TOLERANCE, Balance, maximise_evidence
from tfbayes.networks.laplace.low_rank import LowRank
from tfbayes.networks.laplace.sampling import all_weighted
from tfbayes.networks.linearised.jacobian import Linearisation
from tfbayes.networks.linearised.surrogate import Linearised
from tfbayes.networks.network import BayesianNetwork
from tfbayes.ops.networks.gauss_newton import Block

# A nonlinear network's prior and noise are left as they are while they are this near their best,
# and within this share of the noise's posterior sd. Most rounds then need one factorisation.
_LOOSE_TOLERANCE, _SHARE_OF_SD = 0.03, 0.1


class Advance(NamedTuple):
    """A fit with more rows, and its prior's sds. `gain` is the rise in the log evidence."""

    fit: Linearised
    scales: np.ndarray
    determined: float
    gain: float
    move: Move


class _Trial(NamedTuple):
    """The Gaussian under some prior sds and a factor on the noise.

    Attributes:
        step: From the old mean to its own.
        log_likelihood: At its mean and the old noise: the new rows', and the change in the old's.
    """

    scales: np.ndarray
    factor: float
    solution: Solution
    step: np.ndarray
    log_likelihood: float
    balance: Balance


def advance(
    network: BayesianNetwork, fit: Linearised, scales: np.ndarray, learns_scales: bool, rows: Rows
) -> Advance:
    """Add the `rows` to a fit whose prior has these sds."""
    if fit.is_low_rank:
        fit, scales = _with_room(network, fit, rows.count)
    both = _AllRows(network, fit, scales, rows)
    trials: list[_Trial] = []

    def balance_at(scales: np.ndarray, factor: float) -> Balance:
        trials[:] = [both.trial(scales, factor)]
        return trials[0].balance

    tolerance = max(np.min(_SHARE_OF_SD * fit.noise_sd, initial=_LOOSE_TOLERANCE), TOLERANCE)
    tolerance = TOLERANCE if fit.centre is None else tolerance
    maximise_evidence(network, balance_at, scales, learns_scales, tolerance)
    return both.result(trials[0])


class _AllRows:
    """The log likelihood of the old and the new rows, as a quadratic about their mode.

    The old rows' part is that which makes the old mean the mode, under a prior about the point of
    linearisation. For a linear network that prior is the true one, about zero.
    """

    def __init__(
        self, network: BayesianNetwork, fit: Linearised, scales: np.ndarray, rows: Rows
    ) -> None:
        self._network, self._fit, size = network, fit, network.weights.size
        self._sizes = [math.prod(shape) for shape in network.weights.shapes.values()]
        around = Linearisation(network, fit.loc, fit.joined, centre=fit.centre)
        self._new = newton.RowsLikelihood(around, partial(all_weighted, rows))
        self._old = (LowRank if fit.is_low_rank else Curvature).behind(fit, scales, self._sizes)
        self._before = Solution.of(fit, scales, self._sizes)
        self._errors = _errors_before(network, fit, self._before.determined.sum())

        self._step, self._own, self._own_sd, self._is_found = self._mode(scales)
        own, step = self._auxiliaries(self._own), self._step
        self._terms = self._new.terms(step, own)
        self._total = self._old.plus(around, own, partial(self._new.chunks, step))

        self._mean = fit.loc[:size]
        self._offset = self._mean if fit.centre is None else self._mean - fit.centre[:size]
        self._offset = self._offset * (network.prior is None)
        self._old_slope, bent = self._precisions(scales) * self._offset, self._old.times(step)
        self._old_change = step @ (self._old_slope - bent / 2)
        self._slope = self._old_slope - bent + self._terms.gradient

    def trial(self, scales: np.ndarray, factor: float) -> _Trial:
        solution = self._total.solve(scales, factor**-2)
        step, change, terms = self._step, self._old_change, self._terms
        if self._fit.joined:  # Blocks would misjudge this step, so under them the mean stays.
            gradient = self._slope / factor**2 - self._precisions(scales) * (self._offset + step)
            further = newton.covariance_times(solution.blocks, gradient)
            change += further @ (self._slope - self._total.times(further) / 2)
            step = step + further
        sizes = np.add.reduceat(np.square(self._mean + step), np.cumsum([0, *self._sizes[:-1]]))
        squares = max(self._errors["squares"] + terms.squares.sum() - 2 * change, 0)
        count = self._errors["count"] + terms.counts.sum()
        balance = Balance(solution.determined, sizes, float(squares), float(count))
        return _Trial(scales, factor, solution, step, terms.log_likelihood + change, balance)

    def result(self, trial: _Trial) -> Advance:
        network, fit = self._network, self._fit
        (scales, factor, solution, step, gain, balance), own, own_sd = (
            trial,
            self._own,
            self._own_sd,
        )
        precisions = self._precisions(scales)
        penalties = self._offset @ self._old_slope, precisions @ (self._offset + step) ** 2
        gain += (penalties[0] + self._before.log_det - penalties[1] - solution.log_det) / 2
        if network.learns_noise:
            gain += balance.squares * (1 - factor**-2) / 2 - balance.num_values * math.log(factor)
            own = own + math.log(factor)
            own_sd = np.full(len(own), (2 * balance.spare / len(own)) ** -0.5)
        else:
            scores = (own - fit.loc[len(step) :]) / fit.noise_sd
            gain += np.sum(np.log(own_sd / fit.noise_sd) - scores**2 / 2)
        loc, blocks = np.r_[self._mean + step, own], _in_dtype(network, solution.blocks)
        errors = self._errors_after(trial) if network.head.is_gaussian else None
        fit = replace(fit, loc=loc, blocks=blocks, noise_sd=own_sd, shortcut=None, errors=errors)
        believed, whole = (step @ k.times(step) / factor**2 for k in (self._old, self._total))
        bends = believed, whole + precisions @ step**2
        move = Move(self._new.around, step, self._auxiliaries(own), *bends, self._is_found)
        return Advance(fit, scales, float(balance.determined.sum()), gain, move)

    def _mode(self, scales: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, bool]:
        """The weights' step, the family's flat parameters, their sds, and whether it settled."""
        fit, head, step = self._fit, self._network.head, np.zeros(sum(self._sizes))
        own, own_sd = fit.loc[len(step) :], fit.noise_sd
        if head.is_gaussian and fit.joined:  # Each trial takes a quadratic's one step.
            return step, own, own_sd, True
        find_step = partial(newton.find_step, self._new, self._old, scales)
        step, is_found = find_step(self._auxiliaries(own), step)
        if own.size and not head.is_gaussian:
            own, own_sd = newton.find_auxiliaries(
                lambda own: self._new.terms(step, self._auxiliaries(own)).log_likelihood,
                own,
                own_sd,
            )
            step, is_found = find_step(self._auxiliaries(own), step)
        return step, own, own_sd, is_found

    def _errors_after(self, trial: _Trial) -> Stored:
        added, before = self._new.terms(trial.step, self._auxiliaries(self._own)), self._errors
        return {
            "count": trial.balance.num_values,
            "squares": trial.balance.squares / trial.factor**2,
            "determined": float(trial.balance.determined.sum()),
            "counts_by_output": before["counts_by_output"] + added.counts,
            "squares_by_output": (before["squares_by_output"] + added.squares) / trial.factor**2,
        }

    def _auxiliaries(self, own: np.ndarray) -> Values:
        flat = np.r_[self._fit.loc[: sum(self._sizes)], own]
        return self._network.auxiliaries(self._network.layout.free.from_columns(flat))

    def _precisions(self, scales: np.ndarray) -> np.ndarray:
        return np.repeat(scales, self._sizes) ** -2.0


def _with_room(
    network: BayesianNetwork, fit: Linearised, count: int
) -> tuple[Linearised, np.ndarray]:
    """A low rank fit and its prior's sds, in Kronecker form if it cannot take `count` more rows."""
    block, shapes = fit.blocks[0], list(network.weights.shapes.values())
    sizes = [*map(math.prod, shapes)]
    scales = block["scales"][0, np.cumsum(sizes) - 1].astype(float)
    if forms.can_grow_to(len(block["kept"]) + count * network.head.width, network.weights.size):
        return fit, scales
    factored = LowRank.behind(fit, scales, sizes).in_kronecker_form(shapes)
    blocks = _in_dtype(network, factored.solve(scales, 1.0).blocks)
    return replace(fit, blocks=blocks, joined=False), scales


def _in_dtype(network: BayesianNetwork, blocks: list[Block]) -> list[Block]:
    return tf.nest.map_structure(partial(np.ascontiguousarray, dtype=network.dtype.name), blocks)


def _errors_before(network: BayesianNetwork, fit: Linearised, determined: float) -> Stored:
    """The count of the old values of `y`, and their squared errors in units of the noise."""
    width = network.head.width
    # At the evidence's best noise, the squares add up to the spare degrees of freedom.
    spare = fit.noise_sd.size / (2 * fit.noise_sd[0] ** 2) if network.learns_noise else 0.0
    if fit.errors:
        return fit.errors | {"count": fit.errors["count"] + determined - fit.errors["determined"]}
    return {
        "count": spare + determined,
        "squares": spare,
        "counts_by_output": np.full(width, spare / width),
        "squares_by_output": np.full(width, spare / width),
    }
