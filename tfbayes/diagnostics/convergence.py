"""R-hat and ESS, after Vehtari et al. (2021).

These are ArviZ's definitions, and a test holds them to ArviZ's values. They are computed here for
all parameters at once because ArviZ, going one by one, takes longer than a whole run of `sample`.
"""

from functools import lru_cache, reduce
from typing import NamedTuple

import numpy as np
import scipy.fft
import scipy.special

# Longer runs are thinned to about this many draws, which can only understate their ESS.
MAX_DRAWS = 2**15
MIN_DRAWS = 8
NUM_SUPERCHAINS = 8
# Chains of fewer draws than this are too short for split R-hat to reach 1.01.
_SHORT = 200
# Few enough for the working arrays to stay in the processor's cache.
_CHUNK_NUMBERS = 2**15
_USUAL_COLUMNS = 100


class Convergence(NamedTuple):
    """ESS and R-hat of each column, NaN where it never moved."""

    ess_bulk: np.ndarray
    ess_tail: np.ndarray
    r_hat: np.ndarray
    nested_r_hat: np.ndarray | None
    # How many times as far above 1 the largest R-hat may be, for being the largest of so many.
    leeway: float = 1.0


def leeway_for(num_columns: int, num_chains: int) -> float:
    """Among converged chains, R-hat's excess goes as a chi-squared on the number of half chains.

    This is how much larger its largest is among `num_columns` than among a hundred.
    """
    counts = np.array([max(num_columns, _USUAL_COLUMNS), _USUAL_COLUMNS])
    return float(np.divide(*scipy.special.chdtri(2 * num_chains - 1, 1 / counts)))


def suits_superchains(num_chains: int) -> bool:
    return num_chains >= 64 and num_chains % NUM_SUPERCHAINS == 0


def measure(
    columns: np.ndarray, most_draws: int = MAX_DRAWS, superchains: bool = False
) -> Convergence:
    """ESS and R-hat of [chain, draw, column] draws, with at least `MIN_DRAWS` a chain.

    `superchains` says that chains whose numbers are equal modulo `NUM_SUPERCHAINS` began at one
    point, and the others at other points. Nested R-hat has no meaning otherwise.
    """
    num_chains, num_draws, width = columns.shape
    nested = superchains and num_draws < _SHORT
    columns = columns[:, :: max(1, num_draws // max(most_draws // num_chains, 32))]
    chunk = max(1, _CHUNK_NUMBERS // (num_chains * columns.shape[1]))
    with np.errstate(all="ignore"):
        parts = [_measure(columns[..., at : at + chunk], nested) for at in range(0, width, chunk)]
    bulk, tail, r_hat, nested_r_hat = (np.concatenate(each) for each in zip(*parts, strict=True))
    return Convergence(bulk, tail, r_hat, nested_r_hat if nested else None)


def _measure(columns: np.ndarray, nested: bool) -> tuple[np.ndarray, ...]:
    num_chains, num_draws, width = columns.shape
    half = num_draws // 2
    values = np.moveaxis(columns[:, num_draws % 2 :], -1, 0).reshape(width, -1)
    scores, ordered = _rank_normalise(values)
    folded, _ = _rank_normalise(np.abs(values - ordered[:, values.shape[1] // 2, None]))
    low, high = (ordered[:, int(q * (values.shape[1] - 1)), None] for q in (0.05, 0.95))
    series = np.stack([scores, values <= low, values <= high]).reshape(3, width, -1, half)
    ess = _ess(series)
    r_hat = np.fmax(_r_hat(series[0]), _r_hat(folded.reshape(width, -1, half)))
    nested_r_hat = np.ones(width)
    if nested:
        groups = scores.reshape(width, -1, NUM_SUPERCHAINS, 2 * half)
        within = groups.mean(3).var(1, ddof=1) + groups.var(3, ddof=1).mean(1)
        nested_r_hat = np.sqrt(1 + groups.mean((1, 3)).var(1, ddof=1) / within.mean(1))
    return ess[0], np.minimum(ess[1], ess[2]), r_hat, nested_r_hat


@lru_cache(maxsize=8)
def _score_table(size: int) -> np.ndarray:
    """The normal score of each rank from 1 to `size`, in steps of a half for ties."""
    ranks = 1 + np.arange(2 * size - 1) / 2
    return scipy.special.ndtri((ranks - 0.375) / (size + 0.25)).astype(np.float32)


def _rank_normalise(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    width, size = values.shape
    order = (np.argsort(values, axis=1) + size * np.arange(width)[:, None]).ravel()
    ordered = values.ravel()[order]
    starts_run = np.ones(width * size + 1, bool)
    starts_run[1:-1] = ordered[1:] != ordered[:-1]
    starts_run[::size] = True
    edges = np.flatnonzero(starts_run)
    lengths = np.diff(edges)
    scores = np.empty(width * size, np.float32)
    scores[order] = np.repeat(_score_table(size)[2 * (edges[:-1] % size) + lengths - 1], lengths)
    return scores.reshape(width, size), ordered.reshape(width, size)


def _r_hat(series: np.ndarray) -> np.ndarray:
    length = series.shape[-1]
    within, between = series.var(-1, ddof=1).mean(-1), series.mean(-1).var(-1, ddof=1)
    return np.sqrt((length - 1) / length + between / within)


def _ess(series: np.ndarray) -> np.ndarray:
    """The ESS of [..., chain, draw] series, by Geyer's initial monotone sequence."""
    num_chains, length = series.shape[-2:]
    means = series.mean(-1, keepdims=True)
    size = scipy.fft.next_fast_len(2 * length, real=True)
    spectrum = scipy.fft.rfft(series - means, size)
    power = (np.square(spectrum.real) + np.square(spectrum.imag)).mean(-2)
    covariance = scipy.fft.irfft(power, size)[..., :length] / length
    within = covariance[..., :1] * length / (length - 1)
    correlation = 1 - (within - covariance) / (covariance[..., :1] + means.var(-2, ddof=1))
    correlation[..., 0] = 1
    pairs = correlation[..., : length // 2 * 2].reshape(*within.shape[:-1], -1, 2)
    sums = pairs.sum(-1)
    kept = np.minimum.accumulate(sums, -1)
    last = np.minimum((kept > 0).sum(-1, keepdims=True), kept.shape[-1] - 1)
    beyond = np.take_along_axis(np.where(kept > 0, 0, pairs[..., 0]), last, -1)[..., 0]
    time = -1 + 2 * np.maximum(kept, 0).sum(-1) + np.maximum(beyond, 0)
    total = num_chains * length
    return (total / np.maximum(time, 1 / np.log10(total))).astype(np.float64)


def batch_means_ess(columns: np.ndarray) -> np.ndarray:
    """The ESS of each column's mean, in one pass, for runs too long for `measure` to see whole."""
    num_chains, num_draws, width = columns.shape
    batches = max(1, min(num_draws // 16, 256 // num_chains))
    length = num_draws // batches
    by_draw = np.swapaxes(columns, 0, 1)[: batches * length].reshape(batches, length, -1)
    centre = np.tile(columns[0, -1], num_chains)
    rows = max(1, 4 * _CHUNK_NUMBERS // len(centre))

    def total(batch: np.ndarray) -> np.ndarray:
        # Centred, so that a fast matrix product keeps its precision in float32.
        chunks = (batch[at : at + rows] - centre for at in range(0, length, rows))
        return reduce(np.add, (np.ones(len(chunk), chunk.dtype) @ chunk for chunk in chunks))

    means = np.stack([total(batch) for batch in by_draw])
    variance = columns[:, :: max(1, num_chains * num_draws // MAX_DRAWS)].var((0, 1), np.float64)
    with np.errstate(all="ignore"):
        return num_chains * batches * variance / (means / length).reshape(-1, width).var(0, ddof=1)


def slowest_columns(columns: np.ndarray, most: int) -> np.ndarray:
    """The indices of the `most` columns whose means or spreads mix worst, found in a few passes.

    A rank-based diagnosis of thousands of parameters takes longer than drawing them.
    """
    num_chains, num_draws, width = columns.shape
    batches = max(2, min(num_draws // 8, 256 // num_chains))
    length = num_draws // batches
    centre = columns[:, :: max(1, num_draws // 16)].mean((0, 1))
    means, square = np.empty((2, batches, num_chains, width)), np.zeros(width)
    for index in range(batches):
        offsets = columns[:, index * length : (index + 1) * length] - centre
        square += np.einsum("ctw,ctw->w", offsets, offsets) / (length * batches * num_chains)
        means[:, index] = offsets.mean(1), np.abs(offsets, out=offsets).mean(1)
    with np.errstate(all="ignore"):
        # Chains that disagree count for more than batches that do.
        between = np.maximum(means.var((1, 2)), means.mean(1).var(1) * batches / 4)
        slowness = np.nan_to_num(between / (square - np.square(means.mean((1, 2)))), nan=np.inf)
    return np.unique(np.argsort(-slowness, axis=1)[:, : most // 2])


def mean_ess(columns: np.ndarray) -> np.ndarray:
    """The ESS of each column's mean, for draws of shape [chain, draw, column]."""
    num_chains, num_draws, width = columns.shape
    series = np.moveaxis(columns[:, num_draws % 2 :], -1, 0)
    chunk = max(1, _CHUNK_NUMBERS // (num_chains * num_draws))
    parts = (series[at : at + chunk].astype(np.float64) for at in range(0, width, chunk))
    with np.errstate(all="ignore"):
        return np.concatenate([_ess(part.reshape(len(part), -1, num_draws // 2)) for part in parts])


def summary_columns(columns: np.ndarray, variance: np.ndarray) -> dict[str, np.ndarray]:
    """A summary's MCSE, ESS and R-hat columns, from all draws. A constant has no error."""
    count, moves = columns[..., 0].size, variance != 0
    found = measure(columns, most_draws=count)
    mcse = np.sqrt(variance * count / (count - 1) / mean_ess(columns))
    return {
        "mcse_mean": np.where(moves, mcse, 0),
        "ess_bulk": np.where(moves, found.ess_bulk, count),
        "ess_tail": np.where(moves, found.ess_tail, count),
        "r_hat": found.r_hat.astype(np.float64),
    }
