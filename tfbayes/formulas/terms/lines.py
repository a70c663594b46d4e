"""Keeping a formula's fixed columns of full rank, where its smooths bring levels and lines."""

from collections.abc import Sequence

import numpy as np

from tfbayes.formulas.expressions.variable import Training
from tfbayes.formulas.terms.columns import Columns
from tfbayes.formulas.terms.term import BasisTerm, Term

_ROUNDING = 1e-8


def share_lines(terms: Sequence[Term], fixed: Columns, training: Training, response: str) -> None:
    """Make each smooth leave out those of its fixed columns that are sums of the others.

    So `g + s(x, by=g)` fits as `s(x, by=g)` does. A plain `s(x)` always keeps its line.
    """
    smooths = [each for each in terms if isinstance(each, BasisTerm) and each.labels]
    yielding = [each for each in smooths if each.labels != (each.name,)]
    if not yielding:
        return
    frame = training.frame
    lines = {each: each.arrays(frame, "seen")["fixed"] for each in smooths}
    given = np.column_stack([fixed.read(frame), *(lines[k] for k in smooths if k not in yielding)])
    span = np.full((len(frame), int(fixed.has_intercept)), len(frame) ** -0.5)
    span = _extended(span, given)[0]
    for term in yielding:
        # From the last, so that the first level is the baseline.
        span, is_new = _extended(span, lines[term][:, ::-1])
        key = f"lines of {term.name} for {response}"
        term.keep_lines(np.array(training.encodings.setdefault(key, is_new[::-1].copy()), bool))


def _extended(span: np.ndarray, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """An orthonormal basis that spans these columns too, and which of them added to it."""
    is_new = np.zeros(columns.shape[1], bool)
    for place, column in enumerate(columns.T):
        rest = column - span @ (column @ span)
        rest -= span @ (rest @ span)  # Twice, against rounding.
        if (size := np.linalg.norm(rest)) > _ROUNDING * np.linalg.norm(column):
            span, is_new[place] = np.column_stack([span, rest / size]), True
    return span, is_new
