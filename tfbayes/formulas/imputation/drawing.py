"""Values for the gaps in some rows, one set for each draw of the parameters."""

from collections.abc import Callable

import numpy as np
import scipy.special
import tensorflow as tf

from tfbayes.annotations import Nest, Values
from tfbayes.data.rows.nests import as_arrays, length, take
from tfbayes.formulas.imputation import changes
from tfbayes.formulas.imputation.encoder import KNOWN, NEW, PLACES, STAND_INS, STREAMS
from tfbayes.formulas.imputation.model import ImputingModel, combinations
from tfbayes.formulas.linear_predictor import LinearPredictor
from tfbayes.formulas.terms.term import Arrays
from tfbayes.runtime.compiled.batching import PointFunction
from tfbayes.runtime.compiled.program import map_rows
from tfbayes.runtime.memory import require_memory

_HELD_NUMBERS, _CANDIDATES = 2**18, 32
_FITTING_ROUNDS, _ROUNDS, _WIDENING = 2, 16, 1.1


def cells(model: ImputingModel, draws: Values, x: Arrays, noise: Nest = None) -> np.ndarray:
    """The gappy columns of rows that all have gaps, as [draw, row, column].

    Any standard normal `noise` has one more column, and takes the place of the rows' own streams.
    """
    count, places = length(draws), x[PLACES]
    what = f"{count:,} draws of the gaps in {len(places):,} rows"
    require_memory(24.0 * count * places.size, what, "Lower num_draws, or take fewer rows.")
    found, size = np.tile(x[STAND_INS], (count, 1, 1)), max(_HELD_NUMBERS // count, 1)
    conditional = _in_closed_form if model.encoder.is_linear else _by_resampling
    if (places >= 0).any():
        _as_in_training(model, draws, places, found)
    for pattern in np.unique(places == NEW, axis=0):
        rows = np.flatnonzero(((places == NEW) == pattern).all(1) & pattern.any())
        for part in (rows[at : at + size] for at in range(0, len(rows), size)):
            own = take(x, part)
            given = _noise_of(own, count) if noise is None else noise[:, part]
            found[:, part] = conditional(model, draws, own, pattern, given)
    for place, each in enumerate(model.encoder.gappy):
        # Behind a log link, a log-normal's far tail would leave the prediction without a mean.
        if each.is_log and noise is None and (is_new := places[:, place] == NEW).any():
            drawn = found[:, is_new, place]
            found[:, is_new, place] = np.minimum(drawn, np.quantile(drawn, 0.95, 0).clip(each.high))
    return found


def _noise_of(x: Arrays, count: int) -> np.ndarray:
    """Each row has the same evenly spread numbers, in an order of its own."""
    even = scipy.special.ndtri((np.arange(count) + 0.5) / count)
    even = np.tile(even[:, None], x[PLACES].shape[1] + 1)
    return np.stack([np.random.default_rng(each).permuted(even, axis=0) for each in x[STREAMS]], 1)


def shares_of_copies(model: ImputingModel, draws: Values) -> np.ndarray:
    """How probable each copy of each incomplete training row is, as [draw, row, copy]."""
    program = model.cache.program("copies", PointFunction(model.by_copy).__call__, "light")
    size = int(np.clip(_HELD_NUMBERS // 4 // model.copies.size, 1, 256))
    own = {name: draws[name] for each in model.components for name in each.shapes if name in draws}
    return scipy.special.softmax(
        map_rows(program, own | {k: draws[k] for k in model.stacks}, size), -1
    )


def _as_in_training(
    model: ImputingModel, draws: Values, places: np.ndarray, found: np.ndarray
) -> None:
    """Set the training rows' gaps to their posterior draws, which know those rows' `y`."""
    stand_ins, chosen = model.copied["x"][STAND_INS], None
    for place, each in enumerate(model.by_column):
        rows = places[is_gap := places[:, place] >= 0, place]
        if each.imputed:  # A stand-in that has been moved, as for a slope, moves the draws.
            drawn = draws[each.imputed.name][:, model.gap_places[rows, place]]
            found[:, is_gap, place] += drawn - stand_ins[model.copies[rows, 0], place]
        elif len(rows):
            if chosen is None:
                sums = shares_of_copies(model, draws).cumsum(-1)
                levels = sums[..., -1:] * np.random.default_rng(0).random((*sums.shape[:2], 1))
                chosen = model.copies[range(len(model.copies)), (sums < levels).sum(-1)]
            found[:, is_gap, place] = stand_ins[chosen[:, rows], place]


def _in_closed_form(
    model: ImputingModel, draws: Values, x: Arrays, is_gap: np.ndarray, noise: np.ndarray
) -> np.ndarray:
    """For rows with the same gaps. Given the categories, the numbers are jointly normal."""
    gappy, count, stand_ins = model.encoder.gappy, length(draws), x[STAND_INS]
    is_number = np.array([each.levels is None for each in gappy])
    numbers, categories = np.flatnonzero(is_gap & is_number), is_gap & ~is_number

    def moved(values: np.ndarray, place: int, by: np.ndarray | float) -> np.ndarray:
        return gappy[place].from_normal(np.asarray(gappy[place].normal(values[..., place])) + by)

    # The standardised residuals are linear in the missing numbers, alike in all rows.
    first, slopes = take(x, slice(1)), np.zeros((count, is_number.sum(), len(numbers)))
    base = _residuals(model, draws, first, stand_ins[:1])[0][:, 0]
    for at, place in enumerate(numbers):
        values, step = stand_ins[:1].copy(), np.ptp(gappy[place].normal(gappy[place].nodes))
        values[:, place] = moved(values, place, step)
        slopes[..., at] = (_residuals(model, draws, first, values)[0][:, 0] - base) / step
    covariance = np.linalg.inv(slopes.mT @ slopes)

    choices, log_shares, moves = combinations(gappy, stand_ins[0], categories), [], []
    for each in choices:
        residuals, log_share = _residuals(model, draws, x, np.where(categories, each, stand_ins))
        moves.append(-residuals @ slopes @ covariance)
        log_shares.append(log_share - 0.5 * np.square(residuals + moves[-1] @ slopes.mT).sum(-1))
    sums = scipy.special.softmax(log_shares, 0).cumsum(0)
    chosen = (sums < sums[-1] * scipy.special.ndtr(noise[..., -1])).sum(0)
    move = np.take_along_axis(np.array(moves), chosen[None, ..., None], 0)[0]
    move += noise[..., numbers] @ np.linalg.cholesky(covariance).mT
    found = np.where(categories, choices[chosen], stand_ins)
    for at, place in enumerate(numbers):
        found[..., place] = moved(found, place, move[..., at])
    return found


def _by_resampling(
    model: ImputingModel, draws: Values, x: Arrays, is_gap: np.ndarray, noise: np.ndarray
) -> np.ndarray:
    """For rows with the same gaps: draw those in order, and choose by the known columns."""
    generators = [np.random.default_rng([each, 1]) for each in x[STREAMS]]
    means = [[_mean_of(model, draws, x, k) for k in each.predictors] for each in model.by_column]
    found, best = np.tile(x[STAND_INS], (len(noise), 1, 1)), np.full(noise.shape[:2], -np.inf)
    first = is_gap.argmax()
    for _ in range(1 if is_gap[first:].all() else _CANDIDATES):
        values, score = found.copy(), np.zeros(best.shape)
        for place, each in [*enumerate(model.by_column)][first:]:
            channels = [mean(values) for mean in means[place]]
            channels += [np.log(draws[each.noise.name])[:, None]] if each.noise else []
            if not is_gap[place]:
                given = [*map(tf.constant, channels)], tf.constant(values[..., place])
                score += each.log_density(*given).numpy()
            elif each.noise:
                normal = channels[0] + np.exp(channels[1]) * noise[..., place]
                values[..., place] = each.gappy.from_normal(normal)
            else:
                sums = scipy.special.softmax([0 * score, *channels], 0).cumsum(0)
                values[..., place] = (sums[:-1] < scipy.special.ndtr(noise[..., place])).sum(0)
        score += np.stack([each.gumbel(size=len(noise)) for each in generators], 1)
        found, best = np.where((score > best)[..., None], values, found), np.fmax(score, best)
        noise = np.stack([each.standard_normal(noise.shape[::2]) for each in generators], 1)
    return found


def _mean_of(model: ImputingModel, draws: Values, x: Arrays, of: LinearPredictor) -> Callable:
    """A predictor as a function of the gappy columns, where each draw has its own values."""
    base, gappy = sum(of.by_term(draws, x).values()), model.encoder.gappy
    own = changes.of_design(x, of.role.key)
    at_nodes = [
        np.dstack([sum(of.by_term(draws, x | {name: x[name] + k}).values()) - base for k in moves])
        for name, change, _ in changes.parts(own, gappy, tf.unstack(x[STAND_INS], axis=1))
        for moves in [change.swapaxes(0, 1)]
    ]

    def mean(values: np.ndarray) -> Nest:
        pairs = zip(at_nodes, changes.parts(own, gappy, tf.unstack(values, axis=2)), strict=True)
        return base + sum(np.vecdot(each, weights.numpy()) for each, (*_, weights) in pairs)

    return mean


def _residuals(
    model: ImputingModel, draws: Values, x: Arrays, values: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The numbers' standardised residuals, [draw, row, column], and the categories' log mass."""
    by_column = [*map(tf.constant, values.T)]
    x = as_arrays(changes.completed(x, model.encoder.gappy, by_column))
    log_share = np.zeros((length(draws), len(values)))
    residuals = np.zeros((*log_share.shape, 0))
    for each, own in zip(model.by_column, by_column, strict=True):
        means = [sum(k.by_term(draws, x).values()) for k in each.predictors]
        if each.noise:
            errors = (each.gappy.normal(own).numpy() - means[0]) / draws[each.noise.name][:, None]
            residuals = np.dstack([residuals, errors])
        else:
            log_share += each.log_density([*map(tf.constant, means)], own).numpy()
    return residuals, log_share


def rows_with_gaps(x: Arrays) -> np.ndarray:
    return np.flatnonzero((x[PLACES] != KNOWN).any(1)) if PLACES in x else np.zeros(0, int)


def averaged(at: Callable[[np.ndarray], np.ndarray], shape: tuple[int, int, int]) -> np.ndarray:
    """The log of the mean of exp(`at`) over standard normal noise of [draw, row, column].

    It is importance sampling, from a normal for each row that the first rounds fit.
    """
    rng, identity, rounds = np.random.default_rng(0), np.eye(shape[2]), []
    mean, root = np.zeros(shape[1:]), np.tile(identity, (shape[1], 1, 1))
    for index in range(_FITTING_ROUNDS + _ROUNDS):
        if index <= _FITTING_ROUNDS or (index - _FITTING_ROUNDS) % 2 == 0:
            white = rng.standard_normal(shape)
        white = -white  # Later rounds come in antithetic pairs.
        noise = mean + np.matvec(root, white)
        log_ratios = 0.5 * np.sum(white**2 - noise**2, -1) + np.linalg.slogdet(root)[1]
        rounds.append(at(noise) + log_ratios)
        if index < _FITTING_ROUNDS:
            shares = scipy.special.softmax(rounds.pop(), 0)
            mean = np.einsum("dr,drc->rc", shares, noise)
            covariance = np.einsum("dr,drc,dre->rce", shares, noise - mean, noise - mean)
            covariance += np.square(shares).sum(0)[:, None, None] * (root @ root.mT)
            root = _WIDENING * np.linalg.cholesky(covariance)
    return scipy.special.logsumexp(rounds, 0) - np.log(_ROUNDS)
