"""A row's likelihood with its own effects integrated out (Vehtari et al., 2016).

An effect that only one row reads follows that row closely, so reweighting its draws cannot leave
the row out. Integrated over their prior given all other effects, the same terms give the same
leave-one-out densities, with far lighter tails.
"""

from collections.abc import Callable

import numpy as np
import scipy.sparse
import scipy.special

from tfbayes.annotations import Nest, Values
from tfbayes.data.rows.nests import as_arrays, length, row_weights
from tfbayes.formulas.model import FormulaModel
from tfbayes.formulas.parameters.process import Process
from tfbayes.formulas.slopes import is_normal

_NODES, _NUMBERS_AT_ONCE = 9, 2**21
# In sds of the effects' prior: the step of the differences that place the nodes.
_NUDGE = 0.05


class OwnEffects:
    """The effects of processes that each training row alone reads."""

    def __init__(self, model: FormulaModel) -> None:
        rows, main = model.rows.sample, model.main[0]
        x, weights = as_arrays(rows["x"]), row_weights(rows)
        self._codes: dict[Process, np.ndarray] = {}
        for term, process in main.effects.items():
            if isinstance(process, Process):
                matrix = scipy.sparse.csr_array(term.matrix(main.own(term, x)))
                first = matrix.indptr[:-1].clip(max=matrix.nnz - 1)
                codes, uses = matrix.indices[first], weights @ (matrix != 0)
                is_plain = (np.diff(matrix.indptr) == 1) & (matrix.data[first] == 1)
                is_alone = is_plain & (weights == 1) & (uses[codes] == 1)
                self._codes[process] = np.where(is_alone, codes, -1)

    def at(self, draws: Values, rows: slice) -> np.ndarray:
        """The move of their sum to its conditional mean, and its variance, each as [draw, row]."""
        found = np.zeros((2, length(draws), rows.stop - rows.start))
        for process, codes in self._codes.items():
            if (is_alone := codes[rows] >= 0).any():
                found[..., is_alone] += conditionals(process, draws, codes[rows][is_alone])
        return found


def conditionals(process: Process, draws: Values, codes: np.ndarray) -> np.ndarray:
    """The moves and variances of some effects, each given all the others."""
    rows, columns = process.pattern
    diagonal = np.flatnonzero(rows == columns)
    diagonal = diagonal[np.argsort(rows[diagonal])][codes]
    is_below, everything = rows != columns, np.arange(len(rows))
    down, up = (
        scipy.sparse.csr_array((values, (places, everything)), (process.size, len(rows)))[codes]
        for values, places in ((np.ones(len(rows)), rows), (1.0 * is_below, columns))
    )
    count, size = len(draws[process.name]), max(_NUMBERS_AT_ONCE // len(rows), 1)
    names, found = [k for each in process.components for k in each.shapes], []
    for start in range(0, count, size):
        own = {name: draws[name][start : start + size] for name in names}
        effects, entries = process.flattened(own).T, process.entries(own).T
        pulls = down @ (entries * effects[columns]) + up @ (entries * effects[rows])
        found.append(np.array([-pulls.T, np.ones(pulls.T.shape)]) / entries[diagonal].T)
    return np.concatenate(found, 1)


def integrated(
    model: FormulaModel, at: Callable[[Nest], np.ndarray], moves: np.ndarray, variances: np.ndarray
) -> np.ndarray:
    """The log of the mean likelihood over normal moves of the predictor, which `at` takes.

    Gauss-Hermite nodes are placed by a Newton step from the draw. For a normal, that is exact.
    """
    sds, here = np.sqrt(variances), at(0 * moves)
    step = 1.0 if is_normal(model) else _NUDGE
    ahead, behind = at(step * sds), at(-step * sds)
    with np.errstate(all="ignore"):
        # From here on, moves are in sds.
        centre = np.where(sds > 0, moves / sds, 0)
        slope, bend = (ahead - behind) / (2 * step), (2 * here - ahead - behind) / step**2
        precision = 1 + np.maximum(np.nan_to_num(bend, posinf=0), 0)
        mode = np.nan_to_num(centre + slope, posinf=0, neginf=0) / precision
    if is_normal(model):
        return here + 0.5 * (precision * mode**2 - centre**2 - np.log(precision))
    total = np.full(here.shape, -np.inf)
    for node, weight in zip(*scipy.special.roots_hermitenorm(_NODES), strict=True):
        point = mode + node / np.sqrt(precision)
        ratio = 0.5 * (node**2 - (point - centre) ** 2 - np.log(2 * np.pi * precision))
        total = np.logaddexp(total, at(point * sds) + ratio + np.log(weight))
    return total
