"""Factoring the Hessian of the latent values.

The largest group's part is block diagonal, so it is eliminated level by level. The Schur complement
that remains is factored as a dense matrix or, if it is large or nested, as a sparse one.
"""

from typing import NamedTuple

import numpy as np
import scipy.linalg
import scipy.sparse
import scipy.sparse.linalg

from tfbayes.annotations import Nest
from tfbayes.formulas.latent.banded import Cholesky, Parts
from tfbayes.formulas.latent.places import Latent

# The remaining levels that are always dense, and that never are.
_FEW, _MANY = 200, 3000
# With more links a level than this, as in crossed groups, a sparse factor would fill in.
_LINKS_THAT_FILL = 10
_MOST_PRODUCTS = 10**7


class Split(NamedTuple):
    """A symmetric matrix: a group's [level, term, term], its rows at the rest, and the rest.

    Column j of any `outer_products` is the upper triangle of row j of `across` times itself.
    """

    blocks: np.ndarray
    across: Nest
    rest: scipy.sparse.sparray
    outer_products: scipy.sparse.sparray | None


class _Dense:
    def __init__(self, matrix: Nest, added: scipy.sparse.sparray) -> None:
        """Factor a sum. Only the upper triangle is read, and `matrix` is overwritten."""
        matrix = matrix.toarray() if scipy.sparse.issparse(matrix) else matrix
        entries = added.tocoo()
        matrix[entries.row, entries.col] += entries.data
        self._lower = scipy.linalg.cholesky(matrix.T, True, overwrite_a=True, check_finite=False)
        self.log_det = 2 * np.log(np.diag(self._lower)).sum()

    def _divide(self, right: np.ndarray, transposed: int) -> np.ndarray:
        return scipy.linalg.solve_triangular(
            self._lower, right, transposed, lower=True, check_finite=False
        )

    def solve(self, right: np.ndarray) -> np.ndarray:
        return self._divide(self._divide(right, 0), 1)

    def draws(self, noise: np.ndarray) -> np.ndarray:
        return self._divide(noise, 1)


class _Sparse:
    def __init__(self, matrix: scipy.sparse.sparray) -> None:
        symmetric = {"diag_pivot_thresh": 0, "options": {"SymmetricMode": True}}
        try:
            self._lu = scipy.sparse.linalg.splu(matrix.tocsc(), "MMD_AT_PLUS_A", **symmetric)
        except RuntimeError as error:
            raise np.linalg.LinAlgError(str(error)) from error
        self._pivots = np.abs(self._lu.U.diagonal())
        self.log_det = np.log(self._pivots).sum()

    def solve(self, right: np.ndarray) -> np.ndarray:
        return self._lu.solve(right)

    def draws(self, noise: np.ndarray) -> np.ndarray:
        """The matrix is P'LDL'P."""
        return self.solve((self._lu.L @ (np.sqrt(self._pivots)[:, None] * noise))[self._lu.perm_r])


class Factors(NamedTuple):
    """A factored matrix. `whitener` inverts the root of the group's part, and gave `across`."""

    own: np.ndarray
    others: np.ndarray
    whitener: scipy.sparse.sparray
    across: Nest
    rest: _Dense | _Sparse
    log_det: float

    def _completed(self, white: np.ndarray, rest: np.ndarray) -> np.ndarray:
        found = np.empty((len(white) + len(rest), *rest.shape[1:]))
        found[self.own], found[self.others] = self.whitener.T @ (white - self.across @ rest), rest
        return found

    def solve(self, right: np.ndarray) -> np.ndarray:
        white = self.whitener @ right[self.own]
        return self._completed(white, self.rest.solve(right[self.others] - self.across.T @ white))

    def draws(self, noise: np.ndarray) -> np.ndarray:
        """From standard normal columns, those whose covariance is the matrix's inverse."""
        return self._completed(noise[self.own], self.rest.draws(noise[self.others]))


class Partition:
    """Divides the latent values into the largest group's effects and the others.

    Args:
        groups: The places of each group's effects, as [level, term].
    """

    def __init__(self, groups: list[np.ndarray], is_shared: np.ndarray) -> None:
        largest = max(groups, key=np.size, default=np.zeros((0, 1), int))
        self._own, (self._levels, self._width) = largest.ravel(), largest.shape
        self._others = np.setdiff1d(np.arange(len(is_shared)), self._own)
        self._other_levels = np.flatnonzero(~is_shared[self._others])
        self._is_dense: bool | None = None

    def _blocks(self, rows: scipy.sparse.sparray) -> np.ndarray:
        entries = rows[:, self._own].tocoo()
        blocks = np.zeros((len(self._own), self._width))
        blocks[entries.row, entries.col % self._width] = entries.data
        return blocks.reshape(self._levels, self._width, self._width)

    def _fills_in(self, across: scipy.sparse.sparray, rest: scipy.sparse.sparray) -> bool:
        if not _FEW < len(levels := self._other_levels) <= _MANY:
            return len(levels) <= _FEW
        links = across[:, levels].T @ across[:, levels] + rest[levels][:, levels]
        return links.nnz > _LINKS_THAT_FILL * len(levels)

    def split(self, matrix: scipy.sparse.csr_array, is_reused: bool = False) -> Split:
        rows, products = matrix[self._own], None
        across, rest = rows[:, self._others], matrix[self._others][:, self._others]
        if self._is_dense is None:
            self._is_dense = self._fills_in(across, rest)
        if self._is_dense and 8 * across.nnz >= np.prod(across.shape):
            across = across.toarray()
        elif self._is_dense and is_reused and self._width == 1:
            products = _outer_products(across)
        return Split(self._blocks(rows), across, rest, products)

    def factor(self, data: Split, weight: float, prior: Nest, constraints: None = None) -> Factors:
        """Factor `weight * data + prior`. The prior does not tie the group to the others."""
        blocks = weight * data.blocks + self._blocks(prior[self._own])
        inverse = blocks**-0.5 if self._width == 1 else np.linalg.inv(np.linalg.cholesky(blocks))
        places, size = np.arange(self._levels + 1), len(self._own)
        whitener = scipy.sparse.bsr_array((inverse, places[:-1], places), (size, size)).tocsr()
        across = (weight * whitener) @ data.across
        rest = weight * data.rest + prior[self._others][:, self._others]
        if data.outer_products is None:
            change = -(across.T @ across)
        else:
            change = (data.outer_products @ (-(weight**2) / blocks.ravel())).reshape(rest.shape)
        solver = _Dense(change, rest) if self._is_dense else _Sparse(change + rest)
        log_det = solver.log_det - 2 * np.log(np.einsum("jkk->jk", inverse)).sum()
        return Factors(self._own, self._others, whitener, across, solver, log_det)


class _BandedFactors(NamedTuple):
    cholesky: Cholesky
    log_det: float

    def solve(self, right: np.ndarray) -> np.ndarray:
        return self.cholesky.draws(right.T[..., None, :], 0.0)[..., 0, :].T

    def draws(self, noise: np.ndarray) -> np.ndarray:
        return self.cholesky.draws(None, noise.T[..., None, :])[..., 0, :].T


class Banded:
    """Takes the place of `Partition` if the latent values hold a process."""

    def __init__(self, latent: Latent) -> None:
        self._ordering = latent.ordering

    def split(self, matrix: scipy.sparse.csr_array, is_reused: bool = False) -> Parts:
        return self._ordering.split(matrix)

    def factor(self, data: Parts, weight: float, prior: Nest, constraints: Nest) -> _BandedFactors:
        band, across, corner = (
            weight * a + b for a, b in zip(data, self.split(prior), strict=True)
        )
        parts = Parts(band[None], across[:, None], corner[None])
        found = Cholesky(self._ordering, parts, None if constraints is None else constraints[None])
        if np.isnan(found.log_det[0]):
            raise np.linalg.LinAlgError("The precision is not positive definite.")
        return _BandedFactors(found, found.log_det[0])


def _outer_products(rows: scipy.sparse.csr_array) -> scipy.sparse.sparray | None:
    """With these, a weighted sum of the rows' outer products is one matrix-vector product."""
    rows, width = rows.sorted_indices(), rows.shape[1]
    sizes = np.diff(rows.indptr).astype(np.int64)
    ends = np.r_[0, np.cumsum(sizes * (sizes + 1) // 2)]
    if ends[-1] > _MOST_PRODUCTS:
        return None
    # Each entry pairs with itself and with the later ones of its row.
    entries = np.arange(rows.nnz)
    counts = np.repeat(rows.indptr[1:], sizes) - entries
    second = np.arange(ends[-1]) - np.repeat(np.cumsum(counts) - counts - entries, counts)
    places = np.repeat(rows.indices.astype(np.int64) * width, counts) + rows.indices[second]
    products = np.repeat(rows.data, counts) * rows.data[second]
    return scipy.sparse.csc_array((products, places, ends), (width**2, len(sizes)))
