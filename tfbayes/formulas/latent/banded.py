"""Factoring a batch of precisions that are a band with a dense border (Rue and Held, 2005).

The batch's bands are laid end to end as one long band, so LAPACK is called once for them all.
"""

from typing import NamedTuple

import numpy as np
import scipy.linalg
import scipy.sparse
import scipy.sparse.csgraph

from tfbayes.annotations import Nest
from tfbayes.formulas.latent import lapack

# In seconds: for each column of a band, for each in a triangular solve, and for a multiplication.
_A_COLUMN, _A_SOLVE, _A_PRODUCT = 4e-8, 1.2e-8, 1.5e-10
# LAPACK factors a wider band by blocks, which is about four times as fast.
_BLOCK = 48


class Parts(NamedTuple):
    """A matrix: its `band` [..., column, lag], `across` [border, ..., column], and `corner`."""

    band: np.ndarray
    across: np.ndarray
    corner: np.ndarray


class Ordering(NamedTuple):
    """The places that form the `band`, in its order, and those of the `border`."""

    band: np.ndarray
    border: np.ndarray
    width: int

    @property
    def seconds(self) -> float:
        """About how long it takes to factor one matrix, and to draw from it."""
        width, border = self.width, len(self.border)
        products = width * min(width, _BLOCK + width / 4) + 2 * width * border + border**2 / 2
        by_column = _A_COLUMN + _A_SOLVE * (width + border + 2) + _A_PRODUCT * products
        return len(self.band) * by_column + _A_PRODUCT * border**3

    @property
    def num_numbers(self) -> int:
        return len(self.band) * (self.width + len(self.border) + 1) + len(self.border) ** 2

    def _ranks(self) -> np.ndarray:
        return np.argsort(np.r_[self.band, self.border])

    def locate(self, rows: np.ndarray, columns: np.ndarray) -> tuple[str, np.ndarray]:
        """The part that holds these entries, which are all in one, and their flat places in it."""
        low, high = np.sort(self._ranks()[[rows, columns]], 0)
        if (low < (size := len(self.band))).all():
            return "band", low * (self.width + 1) + high - low
        return "corner", (high - size) * len(self.border) + low - size

    def split(self, matrix: scipy.sparse.sparray) -> Parts:
        entries, ranks, size = matrix.tocoo(), self._ranks(), len(self.band)
        rows, columns, values = ranks[entries.row], ranks[entries.col], entries.data
        band, rest = np.zeros((size, self.width + 1)), np.zeros((len(self.border), len(ranks)))
        inside, below = (columns <= rows) & (rows < size) & (values != 0), rows >= size
        band[columns[inside], (rows - columns)[inside]] = values[inside]
        rest[rows[below] - size, columns[below]] = values[below]
        return Parts(band, rest[:, :size], rest[:, size:])


def cheapest_ordering(
    links: scipy.sparse.sparray, terms: list[np.ndarray], steps: Nest
) -> Ordering:
    """Put the smallest `terms` in the border, with all places outside them, while that pays.

    Args:
        links: Nonzero where two places of the terms are linked.
        steps: The time of each place, or NaN.
    """
    terms, found = sorted(terms, key=len), []
    for first in range(len(terms)):
        places = np.concatenate(terms[first:])
        own = scipy.sparse.csr_array(links[places][:, places])
        border, (rows, columns) = np.setdiff1d(np.arange(len(steps)), places), own.nonzero()
        orders = [scipy.sparse.csgraph.reverse_cuthill_mckee(own, True)]
        for order in (*orders, np.argsort(steps[places], stable=True)):
            ranks = np.argsort(order)
            width = np.abs(ranks[rows] - ranks[columns]).max(initial=0)
            found.append(Ordering(places[order], border, int(width)))
    return min(found, key=lambda each: each.seconds)


class Cholesky:
    """The factors L of a batch, from `parts` that it may overwrite. Vectors are [..., batch, size].

    With `constraints` C, the matrices are LL' + C'C.

    Attributes:
        log_det: Of each matrix, or NaN if it could not be factored.
    """

    def __init__(self, ordering: Ordering, parts: Parts, constraints: Nest = None) -> None:
        self._ordering, (band, across, corner) = ordering, parts
        self._band, failed = _factored_bands(band)
        self._across = np.moveaxis(self._divide(across), 0, 1)
        lower, fails = _factored(corner - self._across @ self._across.mT)
        self._inverse = np.linalg.inv(lower)
        roots = self._band[..., 0], np.einsum("bkk->bk", lower)
        self.log_det = 2 * np.log(np.concatenate(roots, 1)).sum(1)
        self._axes = self._shrinkage = None
        if constraints is not None:
            white = np.nan_to_num(np.moveaxis(self._whiten(np.moveaxis(constraints, -2, 0)), 0, 1))
            _, sizes, self._axes = np.linalg.svd(white, full_matrices=False)
            self._shrinkage = (1 + sizes**2) ** -0.5 - 1
            self.log_det += np.log1p(sizes**2).sum(-1)
        self.log_det[failed | fails] = np.nan

    def _divide(self, right: np.ndarray, is_transposed: bool = False) -> np.ndarray:
        """It may overwrite `right`."""
        band, right = self._band.reshape(-1, self._band.shape[-1]), np.ascontiguousarray(right)
        lapack.divide(band, right.reshape(-1, len(band)), is_transposed)
        return right

    def _whiten(self, right: np.ndarray) -> np.ndarray:
        own = self._divide(right.take(self._ordering.band, -1))
        rest = right[..., self._ordering.border] - np.matvec(self._across, own)
        return np.concatenate([own, np.matvec(self._inverse, rest)], -1)

    def _constrained(self, white: np.ndarray) -> np.ndarray:
        if self._axes is None:
            return white
        return white + np.vecmat(self._shrinkage * np.matvec(self._axes, white), self._axes)

    def draws(self, pull: np.ndarray | None, noise: Nest) -> np.ndarray:
        """The matrix's inverse times `pull`, plus standard normal `noise` given that covariance."""
        white = noise if pull is None else noise + self._constrained(self._whiten(pull))
        own, rest = np.split(self._constrained(white), [len(self._ordering.band)], -1)
        found, rest = np.empty(white.shape), np.vecmat(rest, self._inverse)
        found[..., self._ordering.band] = self._divide(own - np.vecmat(rest, self._across), True)
        found[..., self._ordering.border] = rest
        return found


def _factored_bands(bands: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The factors, and which failed. Those become the identity, or they would spoil the rest."""
    failed, (_, size, height) = ~np.isfinite(bands.sum((1, 2))), bands.shape
    bands[failed], done = np.eye(1, height), 0
    while done < len(bands) and (fault := lapack.factor(bands[done:].reshape(-1, height))):
        done += (fault - 1) // size + 1
        bands[done - 1], failed[done - 1] = np.eye(1, height), True
    return bands, failed


def _factored(matrices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    failed = ~np.isfinite(matrices).all((1, 2))
    matrices[failed] = identity = np.eye(matrices.shape[-1])
    try:
        return np.linalg.cholesky(matrices), failed
    except np.linalg.LinAlgError:
        found, faults = zip(*(scipy.linalg.lapack.dpotrf(k, True) for k in matrices), strict=True)
        failed |= np.array(faults) != 0
        return np.where(failed[:, None, None], identity, found), failed
