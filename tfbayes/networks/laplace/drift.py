"""Whether an updated Laplace fit still stands for a fit of all its rows."""

from typing import NamedTuple

import numpy as np
import scipy.special
import tensorflow as tf

from tfbayes.annotations import Values
from tfbayes.data.rows.nests import as_arrays, batch_of, length, row_weights, take
from tfbayes.diagnostics.verdict import Doubt
from tfbayes.networks.heads import NOISE
from tfbayes.networks.laplace.newton import RowsLikelihood
from tfbayes.networks.linearised.jacobian import Linearisation
from tfbayes.networks.linearised.surrogate import Linearised
from tfbayes.networks.network import BayesianNetwork

_CHECKED_ROWS = 256
# A step counts as misjudged if its length is off by this share. All those may add up to one sd.
_LEAST_SHARE, _MAX_ERROR = 0.2, 1.0
# The noise's variance may grow by this factor, or by this share of the variance of y.
_MAX_GROWTH, _MAX_UNEXPLAINED = 2.0, 0.1
# How far one output's noise variance may be from its share of all, as a factor.
_MAX_IMBALANCE = 1.3
# The share of the first rows whose errors count as large, and the fewest rows that can show it.
_TAIL, _LEAST_ROWS = 0.1, 6
_CHANCE, _CHANCE_SDS = 1e-4, 3.0
_AGAIN = "Train the network on all the rows, and call fit_laplace again."


class Move(NamedTuple):
    """The step of the weights from the linearisation `around`, and the family's parameters then.

    Attributes:
        believed: The old rows' curvature along the step, as the fit had it.
        whole: The same for the whole posterior.
        is_found: Whether the step reached the mode.
    """

    around: Linearisation
    step: np.ndarray
    own: Values
    believed: float
    whole: float
    is_found: bool


def error_of(move: Move, holds_all: bool) -> float:
    """How far the step was from that of a fit of all rows, in posterior sds, by some old rows."""
    network = move.around.network
    if network.head.is_gaussian and move.around.joined:
        return 0.0
    rows = batch_of(network.data)
    total, count = length(rows), min(length(rows), _CHECKED_ROWS)
    few = as_arrays(take(rows, np.random.default_rng(0).choice(total, count, replace=False)))
    few["row_weights"] = row_weights(few) * float(network.data.get("weight", 1)) * total / count
    found = RowsLikelihood(move.around, lambda: [few]).secant_curvatures(move.step, move.own)
    chance = _CHANCE_SDS * found.std() * np.sqrt(count * (1 - count / network.rows.count))
    gap = found.sum() - move.believed
    # Too little curvature shows nothing if rows are missing, or if few rows use each weight.
    if gap < 0 and (not holds_all or (network.weights.tables and count < total)):
        return 0.0
    gap = np.sign(gap) * max(abs(gap) - chance, 0)
    true = max(move.whole + gap, 1e-12)
    return float(abs(gap) / true**0.5) if abs(gap) > _LEAST_SHARE * true else 0.0


def doubts(network: BayesianNetwork, fit: Linearised, move: Move, error: float) -> list[Doubt]:
    """`error` is that of all the steps so far."""
    found = []
    if not move.is_found:
        sentence = f"The search for the mode with the new rows did not settle. {_AGAIN}"
        found.append(Doubt("not_converged", sentence))
    if error > _MAX_ERROR:
        other = "" if fit.joined else ' Updates are closer with curvature="full" on the last layer.'
        sentence = (
            f"The new rows have moved the weights further than the old rows' curvature holds, so "
            f"the mean is about {error:.2g} sds from that of a fit of all rows. {_AGAIN}{other}"
        )
        found.append(Doubt("linearisation", sentence))
    return found + (_of_noise(network, fit) if fit.errors else [])


def _of_noise(network: BayesianNetwork, fit: Linearised) -> list[Doubt]:
    assert fit.errors
    counts, squares = fit.errors["counts_by_output"], fit.errors["squares_by_output"]
    if network.learns_noise and fit.noise_sd.size > 1:
        ratios = squares / np.maximum(counts, 1) / max(squares.sum() / counts.sum(), 1e-12)
        below = scipy.special.chdtr(counts, ratios * counts)
        is_real = np.minimum(below, 1 - below) < _CHANCE / len(counts)
        if np.any(is_real & (np.maximum(ratios, 1 / (ratios + 1e-12)) > _MAX_IMBALANCE)):
            sentence = (
                "The noise has changed more for some outputs than for others, and an update can "
                f"only scale it for all alike. {_AGAIN}"
            )
            return [Doubt("linearisation", sentence)]
    if fit.centre is None:
        return []
    first = network.auxiliaries(network.layout.free.from_columns(fit.centre))[NOISE].numpy()
    now = network.auxiliaries(network.layout.free.from_columns(fit.loc))[NOISE].numpy()
    spare = max(fit.errors["count"] - fit.errors["determined"], 1)
    growth = fit.errors["squares"] / spare * np.mean(np.square(now / first))
    is_real = scipy.special.chdtrc(spare, growth * spare) < _CHANCE
    if not (growth > _MAX_GROWTH and is_real):
        return []
    spread = np.nanvar(network.data["y"].numpy(), 0).mean()
    if (growth - 1) * np.mean(np.square(first)) < _MAX_UNEXPLAINED * spread:
        return []
    sentence = (
        f"The errors have grown to {growth**0.5:.2g} times the first fit's noise: the network, "
        f"which stays linear about its trained weights, cannot follow the new rows. {_AGAIN}"
    )
    return [Doubt("linearisation", sentence)]


def of_errors(network: BayesianNetwork, fit: Linearised, num_first: int) -> list[Doubt]:
    """Whether the rows after the first `num_first` lie further out than those, for their family.

    A family such as the Poisson has no noise scale whose growth would show that. If an earlier fit
    is the prior, its rows are not at hand, and all rows are held to the family's own spread.
    """
    head, count = network.head, network.rows.count
    num_first = num_first if network.prior is None else 0
    is_numeric = head.family and not (head.is_gaussian or head.is_classifier)
    if not is_numeric or fit.centre is None or count <= num_first or network.rows.source:
        return []
    before = _pearson_squares(network, fit.centre, fit, np.arange(num_first))
    now = _pearson_squares(network, fit.loc, fit, np.arange(num_first, count))
    if len(now) < _LEAST_ROWS or (num_first and len(before) < _LEAST_ROWS):
        return []
    # The squares have a long tail, so compare how often they are large. By Chebyshev's inequality,
    # under a fifth of the family's own rows pass even the lowest limit.
    usual = np.quantile(before, 1 - _TAIL) if num_first else 0
    limit = _MAX_GROWTH * max(usual, 1 / _TAIL**0.5)
    num_large = np.sum(now > limit)
    if scipy.special.bdtrc(num_large - 1, len(now), 2 * _TAIL) > _CHANCE:
        return []
    than = "the first rows had:" if num_first else "the likelihood allows. It is too narrow, or"
    sentence = (
        f"{num_large / len(now):.0%} of the added rows have errors far larger than {than} the "
        f"network, which stays linear about its trained weights, cannot follow them. {_AGAIN}"
    )
    return [Doubt("linearisation", sentence)]


def _pearson_squares(
    network: BayesianNetwork, loc: np.ndarray, fit: Linearised, places: np.ndarray
) -> np.ndarray:
    """For some of these rows, the mean squared error over the variance, at the flat point `loc`."""
    rows = network.rows.sample
    places = np.random.default_rng(0).permutation(places[row_weights(rows)[places] > 0])
    if not len(places):
        return np.zeros(0)
    few, found = as_arrays(take(rows, places[:_CHECKED_ROWS])), []
    around = Linearisation(network, loc, fit.joined, centre=fit.centre)
    own = network.auxiliaries(network.layout.free.from_columns(loc))
    for chunk in around.chunks(lambda: [few]):
        family = network.head.distribution(chunk.outputs, own, network.row_shape)
        y = tf.reshape(chunk.rows["y"], (mean := family.mean()).shape)
        squares = np.reshape(tf.square(y - mean) / family.variance(), (len(y), -1))[: chunk.size]
        found.append(np.ma.masked_invalid(squares).mean(1).compressed())
    return np.concatenate(found)


def notes(num_held: int, num_rows: int) -> list[str]:
    note = (
        "The model does not hold all the rows that were added, so loo, and answers without x, "
        "leave some out."
    )
    return [note] * (num_held < num_rows)
