"""A new row's density, with the effects that no training row has read integrated out.

Those are of later times, new places and gaps. Their draws are often spread far more widely than the
noise, so a mean of the likelihood over the draws would be a row of spikes.
"""

import itertools
from collections.abc import Callable

import numpy as np
import scipy.special

from tfbayes.annotations import Nest, Values
from tfbayes.data.rows.nests import Batch, as_arrays, length, row_weights
from tfbayes.formulas.latent.leaving_out import conditionals, integrated
from tfbayes.formulas.model import FormulaModel
from tfbayes.formulas.parameters.process import Process
from tfbayes.formulas.slopes import is_normal
from tfbayes.formulas.terms.dependent.term import DependentTerm
from tfbayes.formulas.terms.term import Arrays
from tfbayes.likelihoods.families.links import LINKS

# The likelihood's peak is taken to be between this share of the effects' sd wide, and all of it.
_NARROWEST, _STRATA = 1e-4, 3


def moves_and_variances(model: FormulaModel, draws: Values, extended: Values, x: Arrays) -> Nest:
    """From the unseen effects in `extended` to their conditional mean, and their variance there."""
    main, trained = model.main[0], model.rows.sample
    found = np.zeros((2, length(draws), length(x)))
    for term, process in main.effects.items():
        if not (isinstance(term, DependentTerm) and isinstance(process, Process)):
            continue
        own, codes = main.own(term, x), main.own(term, x)["codes"]
        seen = main.own(term, as_arrays(trained["x"]))["codes"][row_weights(trained) > 0]
        if (is_gap := (codes < term.size) & ~np.isin(codes, seen)).any():
            found[..., is_gap] += conditionals(process, draws, codes[is_gap])
        if (is_new := codes >= term.size).any():
            later = {name: value[is_new] for name, value in own.items()}
            means, variances = term.moments_beyond(process, draws, later)
            found[..., is_new] += means - term.at_rows(extended[process.name], later), variances
    return found


def averaged(
    model: FormulaModel,
    at: Callable,
    rows: Batch,
    predictor: np.ndarray,
    moves: Nest,
    variances: Nest,
) -> np.ndarray:
    """For each draw, an unbiased estimate of the likelihood's mean over those effects, as a log.

    `at` takes moves of the `predictor`. A third come from the effects' normal, and the others lie
    at all distances on each side of where the predictor would meet `y`.
    """
    if is_normal(model):
        return integrated(model, at, moves, variances)
    rng, sds, total = np.random.default_rng(0), np.sqrt(variances), -np.inf
    with np.errstate(all="ignore"):
        y = np.log(rows["y"]) if model.family.of_log_y else np.asarray(rows["y"], float)
        y = y / np.asarray(rows["x"].get("trials", 1))
        peaks = np.vectorize(LINKS[model.family.link].forward)(y) - predictor
        peaks = np.where(np.isfinite(peaks), (peaks - moves) / sds, 0)
        span = np.log1p(1 / _NARROWEST)
        for sign, stratum in itertools.product((-1, 0, 1), range(_STRATA)):
            shares = (stratum + rng.random(sds.shape)) / _STRATA
            away = sign * _NARROWEST * np.expm1(span * shares)
            points = np.where(sds > 0, peaks + away if sign else scipy.special.ndtri(shares), 0)
            gaps = np.abs(points - peaks)
            near = np.log((gaps < 1) / (span * (gaps + _NARROWEST)))
            prior = -0.5 * (points**2 + np.log(2 * np.pi))
            ratios = np.where(sds > 0, prior - np.logaddexp(prior, near), -np.log(3))
            total = np.logaddexp(total, at(moves + sds * points) + ratios)
    return total - np.log(_STRATA)
