"""`s(x)`: a penalised spline (Eilers and Marx, 1996), as lines and independent normal effects.

`s(x, z)` is a surface, `s(x, period=24)` a cycle, and `by=g` gives each level of g its own.
"""

import math
from typing import Any

import numpy as np
import pandas as pd
import scipy.interpolate

from tfbayes import options
from tfbayes.annotations import Stored
from tfbayes.data import columns
from tfbayes.data.picking import text_of
from tfbayes.errors import ModelError
from tfbayes.formulas.expressions import limits
from tfbayes.formulas.expressions.functions import Categories, levels_of
from tfbayes.formulas.terms.term import BasisTerm

_USUAL_SIZE, _USUAL_SURFACE, _LEAST_SIZE, _DEGREE = 20, 100, 4, 3


class Smooth(BasisTerm):
    def evaluate(  # type: ignore[override]
        self,
        state: dict[str, Stored],
        x: Any,
        *others: Any,
        k: Any = None,
        by: Any = None,
        period: Any = None,
    ) -> np.ndarray:
        """The columns that are not penalised, and then those whose effects are the curvature."""
        if others and k is None and pd.api.types.is_scalar(others[-1]):
            others, k = others[:-1], others[-1]
        if len(others) > (period is None) or not all(map(np.ndim, others)) or np.ndim(k):
            raise ModelError(
                "s() takes one column, or two without a period, and then k, as in s(x, z, k=50). "
                "Give any other its own s(), or use gp()."
            )
        points = np.column_stack([_numbers(each) for each in (x, *others)])
        by = None if by is None else _labels(by, len(points))
        if not state:
            _learn(state, points, k, by, period)
            if period is not None and getattr(x, "dtype", points.dtype).kind in "mM":
                _refuse_period_in_steps(points[:, 0], period)
        basis, unpenalised = _basis(state, points)
        if "linear_part" not in state:
            # Project out the line, and scale the rest so that the effects' sd is the curve's.
            state["linear_part"] = np.linalg.lstsq(unpenalised, basis)[0]
            rest = basis - unpenalised @ state["linear_part"]
            state["sd"] = np.linalg.norm(rest) / np.sqrt(len(points))
        basis = (basis - unpenalised @ state["linear_part"]) / state["sd"]
        lines = points[:, : 0 if "period" in state else None] - state.get("centre", 0)
        if by is None:
            return np.column_stack([lines, basis])
        is_own = np.eye(len(state["levels"]))[columns.codes(by, state["levels"])][:, :, None]
        parts = np.ones((len(points), 1)), *np.hsplit(lines, [1]), basis
        return np.column_stack([(is_own * each[:, None]).reshape(len(by), -1) for each in parts])

    def unpenalised(self, state: dict[str, Stored]) -> tuple[str, ...]:
        lines = [] if "period" in state else [":line"]
        lines = [":line 1", ":line 2"] if "plate" in state else lines
        if "levels" in state:
            levels = [f"{self.name}={text_of(each)}" for each in state["levels"]]
            return tuple(level + line for line in ("", *lines) for level in levels)
        return (self.name,) if len(lines) == 1 else tuple(self.name + line for line in lines)


def _numbers(column: Any) -> np.ndarray:
    """A column as floats. Dates and spans of time are in days."""
    kind = getattr(getattr(column, "dtype", None), "kind", "O")
    if kind in "mM":
        times = pd.Series(column)
        spans = (
            times if kind == "m" else pd.to_datetime(times, utc=True) - pd.Timestamp(0, tz="UTC")
        )
        return (spans / pd.Timedelta(days=1)).to_numpy(float)
    if isinstance(column, Categories) or np.asarray(column).dtype.kind not in "iuf":
        raise ModelError(
            "s() needs a column of numbers or dates. For categories, use (1 | group), or "
            "s(x, by=group) for a curve in each."
        )
    if np.ndim(column) != 1:
        raise ModelError("s() needs one number a row in each of its columns.")
    return np.asarray(column, float)


def _refuse_period_in_steps(days: np.ndarray, period: float) -> None:
    """A period is in days, so 12 for monthly dates, or 24 for hourly ones, is a slip."""
    step = np.median(np.diff(np.unique(days)))
    for cycle in (1, 7, 365.25):
        if abs(step * period / cycle - 1) < 0.03 and abs(step - 1) > 0.03:
            raise ModelError(
                f"The period of dates is in days, but {period:g} steps of these make {cycle} days. "
                f"Write period={cycle}. If you mean {period:g} days, pass a column of numbers."
            )


def _labels(by: Any, count: int) -> pd.Series:
    by = by.values if isinstance(by, Categories) else by
    if np.shape(by) != (count,) or getattr(by, "dtype", np.dtype(object)).kind in "mM":
        raise ModelError("by must be a column of labels, without quotes, as in s(x, by=group).")
    return pd.Series(by, name=getattr(by, "name", None) or "by")


def _learn(
    state: dict[str, Stored], points: np.ndarray, k: Any, by: pd.Series | None, period: Any
) -> None:
    """The range or period, the size of the basis, and any levels."""
    if period is not None:
        period = options.positive_number("period", period)
    seen = points if period is None else np.round(points / period % 1, 9) % 1
    if (distinct := min(len(np.unique(each)) for each in seen.T)) < _LEAST_SIZE:
        where = "" if period is None else " within the period"
        raise ModelError(f"s() got only {distinct} different values{where}. Use C(), or a line.")
    is_surface, curves = points.shape[1] > 1, 1
    if by is not None:
        state["levels"] = _levels(by, points, period is None)
        curves = len(state["levels"])
    usual = min(_USUAL_SURFACE if is_surface else _USUAL_SIZE, len(np.unique(seen, axis=0)))
    usual = max(min(usual, limits.MOST_BASIS_COLUMNS // curves), _LEAST_SIZE)
    size = options.optional_count("k", k, _LEAST_SIZE) or usual
    if is_surface:  # The splines along each side.
        size = max(math.isqrt(size) + (k is not None and math.isqrt(size) ** 2 < size), _LEAST_SIZE)
    limits.require_small_basis(curves * size ** points.shape[1])
    if period is not None:
        state.update(period=period, size=size)
    elif is_surface:
        state.update(low=points.min(0), width=np.ptp(points, 0), size=size, plate=_plate(size))
    else:
        state.update(low=points.min(), width=np.ptp(points), size=size)
    if period is None and (is_surface or by is not None):
        state["centre"] = points.mean(0)


def _levels(by: pd.Series, points: np.ndarray, has_lines: bool) -> list[Any]:
    levels = levels_of(by)
    if by.dtype != "category":
        limits.refuse_continuous("by", levels, len(by), False)
    codes = columns.codes(by, levels)
    for code, level in enumerate(levels if has_lines else ()):
        if not np.ptp(points[codes == code], 0).all():
            raise ModelError(
                f"The rows of level {level!r} do not vary, so it can have no curve of its own. "
                "Drop them, or pool the levels' lines with s(x) + (x | group)."
            )
    return levels


def _basis(state: dict[str, Stored], points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Columns whose effects are independent under the penalty, and those that it leaves free."""
    ones, size = np.ones(len(points)), state["size"]
    if "period" in state:
        # A penalty on the second derivative shrinks each harmonic by its frequency squared.
        harmonics = np.arange(1, size // 2 + 1)
        angles = 2 * np.pi * (points / state["period"] % 1) * harmonics
        return np.c_[np.sin(angles), np.cos(angles)] / np.tile(harmonics**2, 2), ones[:, None]
    position = (points - state["low"]) / state["width"]
    if "plate" in state:
        first, second = (_splines(each, np.eye(size)) for each in position.T)
        basis = (first[:, :, None] * second[:, None]).reshape(len(points), -1) @ state["plate"]
    else:
        basis = _splines(position[:, 0], np.linalg.pinv(np.diff(np.eye(size), 2, axis=0)))
    return basis, np.column_stack([ones, position])


def _splines(position: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """B-splines on [0, 1], times a matrix of weights. Outside, they go on straight."""
    knots = np.arange(-_DEGREE, len(weights) + 1) / (len(weights) - _DEGREE)
    spline = scipy.interpolate.BSpline(knots, weights, _DEGREE)
    inside = position.clip(0, 1)
    return spline(inside) + (position - inside)[:, None] * spline(inside, 1)


def _plate(side: int) -> np.ndarray:
    """From independent effects to the weights of a grid of splines, under a thin-plate penalty.

    The penalty is zero only for planes. Files store this, since its axes are not unique.
    """
    same, first, second = (np.diff(np.eye(side), order, axis=0) for order in range(3))
    root = np.r_[np.kron(second, same), 2**0.5 * np.kron(first, first), np.kron(same, second)]
    values, axes = np.linalg.eigh(root.T @ root)
    return axes[:, 3:] / np.sqrt(values[3:])
