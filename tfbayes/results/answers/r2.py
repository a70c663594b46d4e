"""Bayesian R² (Gelman, Goodrich, Gabry and Vehtari, 2019), from the residuals of each draw."""

import numpy as np

from tfbayes.annotations import Nest
from tfbayes.data.rows.nests import batch_of, row_weights
from tfbayes.results.answers.averages import Answer, Subject, axes_of_y


def r2(subject: Subject) -> Answer:
    """A censored row has no residual, so a model that has any uses its own noise variance."""
    predictor, fitted, draws = subject
    observed, count = predictor.observations, len(next(iter(draws.values())))
    is_censored = bool({"above", "below"} & batch_of(observed.data).keys())
    origin: Nest = None
    sums: Nest = None
    for rows in observed.rows.parts():
        y, weights = predictor.observed(np.asarray(rows["y"], np.float64)), row_weights(rows)
        for block in predictor.means(fitted, draws, rows["x"], is_censored):
            own = y[block.rows]
            shares = (weights[block.rows] * ~np.isnan(own.T)).T
            if block.mean.ndim > own.ndim + 1:  # Each class has its indicator.
                own, shares = own[..., None] == np.arange(block.mean.shape[-1]), shares[..., None]
            if sums is None:
                # About one mean, so that a spread that is small beside it survives.
                origin = np.nan_to_num(block.mean[0, 0].astype(np.float64))
                sums = np.zeros((5, count, *origin.shape))
            fit, errors = block.mean - origin, np.nan_to_num(own.astype(float)) - block.mean
            noise = (0 * fit, block.variance) if is_censored else (errors, np.square(errors))
            sums[0, block.draws] += shares.sum(0)
            for total, each in zip(sums[1:], (fit, np.square(fit), *noise), strict=True):
                total[block.draws] += np.einsum("dr...,r...->d...", each, shares)
    with np.errstate(all="ignore"):
        mean, square, error, square_error = sums[1:] / sums[0]
        explained = np.maximum(square - mean**2, 0)
        values = explained / (explained + square_error - error**2)
    return Answer("r2", values, axes_of_y(predictor, values.shape[1:]))
