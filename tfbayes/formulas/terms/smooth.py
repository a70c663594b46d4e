"""`s(x)`: a penalised spline (Eilers and Marx, 1996), as a line and independent normal effects."""

from typing import Any

import numpy as np
import scipy.interpolate

from tfbayes import options
from tfbayes.annotations import Stored
from tfbayes.errors import ModelError
from tfbayes.formulas.expressions.limits import require_small_basis
from tfbayes.formulas.terms.term import BasisTerm

_USUAL_SIZE, _LEAST_SIZE, _DEGREE = 20, 4, 3


class Smooth(BasisTerm):
    has_line = True

    def evaluate(  # type: ignore[override]
        self, state: dict[str, Stored], x: Any, k: Any = None
    ) -> np.ndarray:
        """`x` itself, then `k - 2` columns whose effects are the spline's second differences."""
        if np.asarray(x).dtype.kind not in "iuf":
            raise ModelError("s() needs a column of numbers. For categories, use (1 | group).")
        if np.ndim(k):
            raise ModelError(
                "s() takes one column, and then k. Give each its own, as in s(x) + s(z)."
            )
        x = np.asarray(x, float)
        if not state:
            if (distinct := len(np.unique(x))) < _LEAST_SIZE:
                raise ModelError(f"s() got only {distinct} different values. Use C(), or a line.")
            size = options.optional_count("k", k, _LEAST_SIZE) or min(_USUAL_SIZE, distinct)
            require_small_basis(size)
            state.update(low=x.min(), width=np.ptp(x), size=size)
        position = (x - state["low"]) / state["width"]
        basis, line = _basis(position, state["size"]), np.column_stack([np.ones(len(x)), position])
        if "linear_part" not in state:
            # Project out the line, and scale the rest so that the effects' sd is the curve's.
            state["linear_part"] = np.linalg.lstsq(line, basis)[0]
            state["sd"] = np.linalg.norm(basis - line @ state["linear_part"]) / np.sqrt(len(x))
        return np.column_stack([x, (basis - line @ state["linear_part"]) / state["sd"]])


def _basis(position: np.ndarray, size: int) -> np.ndarray:
    """B-splines on [0, 1], mapped to their second differences. Outside, they go on straight."""
    knots = np.arange(-_DEGREE, size + 1) / (size - _DEGREE)
    from_differences = np.linalg.pinv(np.diff(np.eye(size), 2, axis=0))
    spline = scipy.interpolate.BSpline(knots, from_differences, _DEGREE)
    inside = position.clip(0, 1)
    return spline(inside) + (position - inside)[:, None] * spline(inside, 1)
