"""The numbers of a process's `Spectral` or `Convolved` block, from the marginal peak."""

from typing import NamedTuple

import numpy as np
import scipy.linalg
import scipy.sparse

from tfbayes.annotations import Nest, Stored, Values
from tfbayes.formulas.parameters.process import Process

# A larger process has no waves, since they are a dense matrix.
_MOST_WAVES = 1000


class Neighbourhood(NamedTuple):
    """The parameters at the peak, and after a `nudge` of each free coordinate t of the parents.

    Attributes:
        centre: t at the peak.
        mode: Of the flattened effects. `follows` is its derivative in t and in the coefficients.
        gain_slope: The derivative in t of the log of the rows' information.
    """

    values: Values
    nudged: list[Values]
    nudge: float
    centre: np.ndarray
    mode: np.ndarray
    follows: np.ndarray
    gain_slope: np.ndarray

    def slope_of(self, function: Nest) -> np.ndarray:
        here = function(self.values)
        return np.stack([function(each) - here for each in self.nudged], -1) / self.nudge

    def line(self, value: Nest, slope: Nest, change: Nest) -> tuple[np.ndarray, np.ndarray]:
        """The intercept and slope of a line through `value`, with `change` added to those in t."""
        slope = slope + np.pad(change, [(0, 0), (0, slope.shape[1] - len(self.centre))])
        return value - slope[:, : len(self.centre)] @ self.centre, slope


def spectrum(process: Process, information: scipy.sparse.sparray, near: Neighbourhood) -> Stored:
    """Lines that give the conditional mode and its derivatives at the peak."""
    typical, found = process.own_variance(near.values), {}
    own = slice(process.size // 2 * bool(typical), None)
    if typical:
        rows = information.diagonal()[: own.start]
        found = _given_the_smooth(rows, near, typical, near.slope_of(process.own_variance))
        information = scipy.sparse.diags_array(rows / (1 + typical * rows))

    def prior(values: Values) -> tuple[scipy.sparse.sparray, np.ndarray]:
        """The precision, with any independent noise integrated out, and the constraints."""
        precision, sums = process.precision(values)[own, own], process.constraints(values)
        if typical:
            precision -= scipy.sparse.eye_array(own.start) / process.own_variance(values)
        return precision, np.zeros((0, precision.shape[0])) if sums is None else sums[:, own]

    is_large = information.shape[0] > _MOST_WAVES and not process.is_dense
    waves = None if is_large else _waves(information, *prior(near.values))
    inverse = None if waves is None else np.linalg.inv(waves)

    def by_wave(matrix: scipy.sparse.sparray) -> np.ndarray:
        return matrix.diagonal() if waves is None else np.sum(waves * (matrix @ waves), 0)

    def log_prior(values: Values) -> np.ndarray:
        precision, sums = prior(values)
        total = by_wave(precision) + np.square(sums if waves is None else sums @ waves).sum(0)
        return np.log(np.maximum(total, 1e-300))

    level, prior_slope = log_prior(near.values), near.slope_of(log_prior)
    known, gain_slope = np.maximum(by_wave(information), 0), near.gain_slope
    if typical:
        saturation = known / by_wave(scipy.sparse.eye_array(own.start))
        gain_slope = np.outer(1 - typical * saturation, gain_slope)
        gain_slope -= np.outer(saturation, near.slope_of(process.own_variance))
        found |= {"typical": typical, "saturation": saturation}
    mean, follows = (
        k[own] if inverse is None else inverse @ k[own] for k in (near.mode, near.follows)
    )
    precision, growth = np.exp(level) + known, np.exp(level)[:, None] * (prior_slope - gain_slope)
    pull, slope = near.line(precision * mean, precision[:, None] * follows, mean[:, None] * growth)
    return found | {
        "waves": waves,
        "inverse": inverse,
        "log_det": 0.0 if waves is None else np.linalg.slogdet(waves)[1],
        "log_prior": level - prior_slope @ near.centre,
        "prior_slope": prior_slope,
        "information": known,
        "gain_slope": near.gain_slope,
        "pull": pull,
        "slope": slope,
    }


def _given_the_smooth(
    rows: np.ndarray, near: Neighbourhood, variance: float, slope: Nest
) -> Stored:
    """The rows' pull on the noisy effects, which balances the prior's at the mode."""
    (noisy, smooth), (follows, others) = np.split(near.mode, 2), np.split(near.follows, 2)
    strain = (noisy - smooth) / variance
    by_both = rows[:, None] * follows + (follows - others) / variance
    change = -np.outer(strain, slope / variance + near.gain_slope)
    pull, by_both = near.line(rows * noisy + strain, by_both, change)
    return {"own_information": rows, "own_pull": pull, "own_slope": by_both}


def _waves(information: Nest, precision: Nest, sums: np.ndarray) -> np.ndarray | None:
    """The basis in which both the prior and the rows separate."""
    whole = (information + precision).toarray() + sums.T @ sums
    try:
        return scipy.linalg.eigh(information.toarray(), whole)[1]
    except np.linalg.LinAlgError:
        return None
