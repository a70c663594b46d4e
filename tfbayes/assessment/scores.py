"""Scoring predictions against what was observed. Values of `y` that are NaN do not count."""

import numpy as np

NUM_BINS = 15


def by_class(probabilities: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Probabilities as [case, class], with two classes for a Bernoulli, and each case's class."""
    if probabilities.shape == y.shape:
        probabilities = np.stack([1 - probabilities, probabilities], -1)
    seen = ~np.isnan(y)
    return probabilities[seen], y[seen].astype(int)


def confidence_and_hits(shares: np.ndarray, classes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return shares.max(1), shares.argmax(1) == classes


def binned(confidence: np.ndarray, hits: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The count, mean confidence and accuracy of each non-empty bin of equal width."""
    bins = np.clip(np.ceil(confidence * NUM_BINS).astype(int) - 1, 0, NUM_BINS - 1)
    counts = np.bincount(bins)
    sums = (np.bincount(bins, each)[counts > 0] for each in (confidence, hits))
    return counts[counts > 0], *(each / counts[counts > 0] for each in sums)  # type: ignore[return-value]


def of_classes(probabilities: np.ndarray, y: np.ndarray) -> dict[str, float]:
    shares, classes = by_class(probabilities, y)
    confidence, hits = confidence_and_hits(shares, classes)
    counts, claimed, found = binned(confidence, hits)
    squares = np.square(shares - (classes[:, None] == np.arange(shares.shape[1]))).sum(1)
    return {
        "accuracy": hits.mean(),
        # By convention a Bernoulli's score has one term, and not one for each class.
        "brier": squares.mean() / (2 if probabilities.shape == y.shape else 1),
        "ece": np.average(np.abs(claimed - found), weights=counts),
    }


def crps(draws: np.ndarray, y: np.ndarray) -> float:
    """E|Y - y| - E|Y - Y'| / 2, estimated without bias from draws along the first axis."""
    count, errors = len(draws), np.sort(draws - y.astype(np.float64), 0)
    ranks = (2 * np.arange(count) - count + 1) / (count * (count - 1))
    return float(np.nanmean(np.abs(errors).mean(0) - np.tensordot(ranks, errors, 1)))


def is_covered(interval: tuple[np.ndarray, np.ndarray], y: np.ndarray) -> np.ndarray:
    return ((interval[0] <= y) & (y <= interval[1]))[~np.isnan(y)]


def tenths(values: np.ndarray) -> list[np.ndarray]:
    """The indices of `values` in each decile, from the lowest."""
    return np.array_split(np.argsort(values, kind="stable"), min(10, len(values)))
