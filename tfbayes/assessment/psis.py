"""Pareto-smoothed importance sampling (PSIS) for leaving out many rows at once.

Vehtari, Simpson, Gelman, Yao and Gabry (2024), "Pareto smoothed importance sampling". The tail is
fitted as by Zhang and Stephens (2009), with the constants of arviz-stats.
"""

import numpy as np
import scipy.special

# Rows are taken in blocks that stay in the processor's cache.
_BLOCK_NUMBERS = 2**17
_LEAST_TAIL, _LEAST_ESS_WITHOUT_TAIL = 5, 100
_PRIOR_DRAWS, _PRIOR_K = 10, 0.5
# Within this range of log likelihoods, the reciprocal of a weight does not overflow.
_MOST_NATS = 600


def left_out(terms: np.ndarray, removed: np.ndarray) -> np.ndarray:
    """Three values for each row: its log predictive density when out, when in, and the Pareto k.

    Args:
        terms: The log likelihoods, [row, draw].
        removed: The share of each row that is left out, from 0 to 1.
    """
    size = max(_BLOCK_NUMBERS // terms.shape[1], 1)
    spans = (slice(start, start + size) for start in range(0, len(terms), size))
    with np.errstate(all="ignore"):
        return np.concatenate([_of_block(terms[at], removed[at, None]) for at in spans], 1)


def _of_block(terms: np.ndarray, removed: np.ndarray) -> np.ndarray:
    count = terms.shape[1]
    size = int(3 * count**0.5) if count > 225 else count // 5
    # A draw's weight falls as its likelihood rises, so the tail is the lowest terms.
    terms = np.partition(terms, size, 1).astype(np.float64, copy=False)
    terms[:, :size].sort(1)
    lowest, highest = terms[:, :1].copy(), terms[:, size:].max(1, keepdims=True)
    is_finite = np.isfinite(lowest + highest)[:, 0]
    ranges = (highest - lowest)[:, 0]
    is_plain = (removed[:, 0] == 1) & (ranges < _MOST_NATS)
    inside = np.empty(len(terms))
    if not is_plain.all():
        inside[~is_plain] = scipy.special.logsumexp(terms[~is_plain], 1) - np.log(count)

    terms -= lowest
    rises = terms[:, :size][:, ::-1]
    weights = terms * -removed
    np.exp(weights, out=weights)
    inside[is_plain] = (lowest[:, 0] + np.log(np.reciprocal(weights).mean(1)))[is_plain]
    raw = weights[:, :size][:, ::-1]
    tail, pareto_k = raw, np.zeros(len(terms))
    has_tail = (size >= _LEAST_TAIL) & (terms[:, max(size - 1, 0)] > 0)
    if has_tail.any():
        smooth, pareto_k = _smoothed(raw, weights[:, size : size + 1])
        is_fitted = np.isfinite(smooth.sum(1) + pareto_k)  # Otherwise the weights underflowed.
        tail = np.where((is_fitted & has_tail)[:, None], smooth, raw)
        pareto_k[~is_fitted] = np.inf
    tied = weights[~has_tail]
    ess = np.square(tied.sum(1)) / np.square(tied).sum(1)
    pareto_k[~has_tail] = np.where(ess > _LEAST_ESS_WITHOUT_TAIL, 0, np.inf)

    # Outside the tail, the weight of a whole row cancels its likelihood.
    rest, partly = np.full(len(terms), np.log(count - size)), np.flatnonzero(removed < 1)
    if partly.size:
        rest[partly] = scipy.special.logsumexp((1 - removed[partly]) * terms[partly, size:], 1)
    products = np.where(tail == raw, (1 - removed) * rises, np.log(tail) + rises)
    products = np.column_stack([products, rest])
    largest = products.max(1, keepdims=True)
    ratio = np.exp(products - largest).sum(1) / (tail.sum(1) + weights[:, size:].sum(1))
    outside = (lowest + largest)[:, 0] + np.log(ratio)

    is_removed = removed[:, 0] > 0
    varies = is_finite & (removed[:, 0] * ranges > 1e-9)
    pareto_k = np.where(varies, pareto_k, np.where(is_finite | ~is_removed, 0, np.inf))
    return np.array([np.where(varies, outside, inside), inside, pareto_k])


def _smoothed(tail: np.ndarray, cutoff: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each row's rising weights as quantiles of a generalised Pareto, and its shape k."""
    excess, size = tail - cutoff, tail.shape[1]
    count = 30 + int(size**0.5)
    grid = 1 - np.sqrt(count / (np.arange(count) + 0.5))
    rates = grid / (3 * excess[:, [int(size / 4 + 0.5) - 1]]) + 1 / excess[:, -1:]
    shapes = _mean_logs(rates, excess)
    profile = size * (np.log(-rates / shapes) - shapes - 1)
    rate = (scipy.special.softmax(profile, 1) * rates).sum(1, keepdims=True)
    shape = np.log1p(-rate * excess).mean(1, keepdims=True)
    k = (size * shape + _PRIOR_DRAWS * _PRIOR_K) / (size + _PRIOR_DRAWS)
    scores = -np.log1p(-(np.arange(size) + 0.5) / size)
    return np.minimum(cutoff - shape / rate * np.expm1(k * scores) / k, 1), k[:, 0]


def _mean_logs(rates: np.ndarray, excess: np.ndarray) -> np.ndarray:
    """The mean of log(1 - rate * excess) over each row's tail, for each of its rates."""
    # Logs are slow, so take one for each product of eight factors, unless that could overflow.
    count = 8 if np.all(np.abs(rates) * excess[:, -1:] < 1e30) else 1
    padded = np.pad(excess, [(0, 0), (0, -excess.shape[1] % count)])
    products = np.ones((*rates.shape, padded.shape[1] // count))
    for part in np.split(padded, count, 1):
        factors = np.einsum("ij,ik->ijk", rates, part)
        products *= np.subtract(1, factors, out=factors)
    return np.log(products, out=products).sum(-1) / excess.shape[1]
