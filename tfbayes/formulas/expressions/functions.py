"""The functions and constants that every formula knows. Those that R has mean what they do in R."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import scipy.interpolate
import scipy.special
from formulaic.transforms import TRANSFORMS, stateful_transform

from tfbayes.annotations import Stored
from tfbayes.data import columns
from tfbayes.errors import ModelError
from tfbayes.formulas.expressions.limits import require_small_basis


class Categories(NamedTuple):
    """What `C` gives: a column to read as categories, with any chosen contrasts and levels."""

    values: Any
    contrasts: Any = None
    levels: list[Any] | None = None


def levels_of(column: pd.Series) -> list[Any]:
    """The values that occur, in their declared order or else sorted."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        return columns.find_levels(column) or []
    found = columns.labels(column.drop_duplicates()).drop_duplicates().tolist()
    return sorted(found, key=lambda level: (isinstance(level, str), level))


def _categories(x: Any, contrasts: Any = None, *, levels: Any = None) -> Categories:
    return Categories(x, contrasts, None if levels is None else pd.Index(levels).tolist())


def _relevel(x: Any, ref: Any) -> Categories:
    column = pd.Series(x)
    if not isinstance(ref, str):
        raise ModelError(
            f"R takes ref={ref} as a position. Give the level as text, or write "
            f"C({column.name or 'g'}, Treatment({ref})) for the level of that value."
        )
    named = [level for level in levels_of(column) if str(level) in (ref, f"{ref}.0")]
    return Categories(column, TRANSFORMS["Treatment"](*named[:1] or [ref]))


@stateful_transform
def _factor(
    x: Any, levels: Any = None, labels: Any = None, ordered: bool = False, _state: Stored = None
) -> pd.Series:
    column = pd.Series(x)
    if not _state:
        _state["levels"] = levels_of(column) if levels is None else pd.Index(levels).tolist()
    names = _state["levels"] if labels is None else list(labels)
    ordered = ordered or bool(getattr(column.dtype, "ordered", False))
    codes = columns.codes(column, _state["levels"])
    return pd.Series(pd.Categorical.from_codes(codes, names, ordered), name=column.name)


def _as_numeric(x: Any) -> pd.Series:
    column = pd.Series(x)
    if column.dtype.kind in "mM":
        raise ModelError("Dates need a unit, as in I((date - date.min()).dt.days).")
    return column.cat.codes + 1.0 if column.dtype == "category" else column.astype(float)


def _cut(x: Any, breaks: Any, labels: Any = None, *, right: bool = True) -> pd.Series:
    return pd.cut(pd.Series(x), breaks, right, None if labels is None else list(labels))


@stateful_transform
def _natural_spline(x: Any, df: int = 1, knots: Any = None, _state: Stored = None) -> pd.DataFrame:
    """R's `ns`: cubic B-splines with no curvature at the ends, past which they go on straight."""
    x = np.asarray(x, float)
    if not _state:
        inner = np.quantile(x, np.arange(1, df) / df) if knots is None else np.sort(np.ravel(knots))
        _state["knots"] = np.r_[[x.min()] * 4, inner, [x.max()] * 4]
    ends, size = _state["knots"][[0, -1]], len(_state["knots"]) - 4
    spline = scipy.interpolate.BSpline(_state["knots"], np.eye(size)[:, 1:], 3)
    straight, inside = np.linalg.qr(spline(ends, 2).T, "complete")[0][:, 2:], x.clip(*ends)
    basis = spline(inside) + (x - inside)[:, None] * spline(inside, 1)
    return pd.DataFrame(basis @ straight, columns=range(1, size - 2))


def _curve(transform: Callable, size_name: str) -> Callable:
    """A transform whose number of columns is checked first."""

    @stateful_transform
    def checked(x: Any, *arguments: Any, _state: Stored = None, **keywords: Any) -> Any:
        size: Any = arguments[0] if arguments else keywords.get(size_name)
        if np.asarray(x).dtype.kind != "f" or np.ndim(size):
            raise ModelError("A curve needs one column of numbers, and then its size.")
        require_small_basis(size or 0)
        is_orthogonal = size_name == "degree" and not keywords.get("raw")
        if is_orthogonal and not _state and (size or 1) >= len(np.unique(x)):
            raise ModelError("The degree must be less than the number of different values.")
        return transform(x, *arguments, _state=_state, **keywords)

    return checked


_FROM_NUMPY = "abs sqrt exp exp2 expm1 log2 log10 log1p sign floor trunc round mean median quantile"
_ANGLES = "sin cos tan asin acos atan atan2 sinh cosh tanh asinh acosh atanh"

# These get each column as it is, and not as floats.
ON_LABELS: dict[str, Callable] = {
    "I": TRANSFORMS["I"],
    "C": _categories,
    "factor": _factor,
    "as.factor": _factor,
    "ordered": stateful_transform(functools.partial(_factor, ordered=True, _state=None)),
    "relevel": _relevel,
}
FUNCTIONS: dict[str, Callable] = {
    **ON_LABELS,
    **{name: getattr(np, name) for name in f"{_FROM_NUMPY} {_ANGLES}".split()},
    **{name: TRANSFORMS[name] for name in ("scale", "center", "standardize")},
    **{name: _curve(TRANSFORMS[name], "df") for name in ("bs", "cr", "cs", "cc")},
    "ns": _curve(_natural_spline, "df"),
    "poly": _curve(TRANSFORMS["poly"], "degree"),
    "log": lambda x, base=np.e: np.log(x) / np.log(base),
    "exp10": scipy.special.exp10,
    "ceiling": np.ceil,
    "plogis": scipy.special.expit,
    "qlogis": scipy.special.logit,
    "pmin": lambda *values: functools.reduce(np.minimum, values),
    "pmax": lambda *values: functools.reduce(np.maximum, values),
    "ifelse": lambda test, yes, no: np.where(test, yes, no),
    "sd": lambda x: np.std(x, ddof=1),
    "var": lambda x: np.var(x, ddof=1),
    "c": lambda *values: np.hstack(values),
    "cut": _cut,
    "as.numeric": _as_numeric,
    "as.integer": lambda x: np.trunc(_as_numeric(x)),
}
CONSTANTS: dict[str, Any] = {
    **{k: TRANSFORMS[k] for k in ("np", "contr", "Treatment", "Sum", "Helmert", "Diff", "Poly")},
    **{"TRUE": True, "T": True, "FALSE": False, "F": False, "pi": np.pi, "Inf": np.inf},
}
