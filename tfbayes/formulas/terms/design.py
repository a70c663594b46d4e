"""`Design`: the right-hand side of one formula, and the arrays that it makes of a table."""

from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
import pandas as pd

from tfbayes.data import columns
from tfbayes.errors import ModelError, warn_at_caller
from tfbayes.formulas.terms.columns import Columns, one_term, require_columns
from tfbayes.formulas.terms.parsing import GroupTerm, Parsed

# What a row's group stands for: a group of the training data; that or else a new one; or none.
Groups = Literal["seen", "new", "none"]
INTERCEPT = "intercept"


class Grouping:
    """All the terms that vary by one factor.

    Attributes:
        terms: Their labels.
        blocks: The sizes of the runs of terms that are correlated with one another.
    """

    def __init__(self, parts: list[GroupTerm], frame: pd.DataFrame, context: Mapping) -> None:
        self.factor, self.name = parts[0].factor, ":".join(parts[0].factor)
        self.columns = [Columns(part.terms, frame, context) for part in parts]
        labels = [[INTERCEPT] * each.has_intercept + each.labels for each in self.columns]
        self.terms = [label for each in labels for label in each]
        if len(set(self.terms)) < len(self.terms) or not all(labels):
            raise ModelError(
                f"The terms that vary by '{self.name}' are {labels}, but each must come once. "
                "Write (0 + x | g) for a slope without an intercept."
            )
        pairs = zip(parts, map(len, labels), strict=True)
        self.blocks = [k for part, n in pairs for k in ([n] if part.is_correlated else [1] * n)]
        require_columns(frame, self.factor)
        self._levels = _levels_of(frame, self.factor)
        self.levels = [":".join(map(_as_text, each)) for each in self._levels]
        if len(self.levels) < 2:
            raise ModelError(
                f"'{self.name}' has one level, so nothing can vary by it. Leave it out."
            )

    def read(self, frame: pd.DataFrame, groups: Groups) -> dict[str, np.ndarray]:
        """A group that is not in the training data gets a code past theirs, and hashed "labels"."""
        parts = [
            np.c_[np.ones((len(frame), k.has_intercept + 0)), k.read(frame)] for k in self.columns
        ]
        terms = {} if self.terms == [INTERCEPT] else {"terms": np.concatenate(parts, 1)}
        if groups == "none" or (groups == "new" and not set(self.factor) <= set(frame.columns)):
            return {"codes": np.full(len(frame), len(self.levels), np.int32), **terms}
        require_columns(frame, self.factor)
        keys = _keys(frame, self.factor)
        codes = self._levels.get_indexer(keys)
        if groups == "seen" and (codes < 0).any():
            shown = pd.Series(
                [":".join(map(_as_text, k)) for k in keys], frame.index, name=self.name
            )
            remedy = "To draw its effects from the population, pass new_groups=True."
            columns.reject_rows(shown, codes < 0, "a group that was not in the data", remedy)
        if groups == "new":
            text = np.array([":".join(map(_as_text, each)) for each in keys], object)
            terms["labels"] = (pd.util.hash_array(text) >> np.uint64(1)).astype(np.int64)
        codes[codes < 0] = len(self.levels) + pd.factorize(keys[codes < 0])[0]
        return {"codes": codes.astype(np.int32), **terms}


def _keys(frame: pd.DataFrame, names: tuple[str, ...]) -> pd.MultiIndex:
    return pd.MultiIndex.from_arrays([columns.labels(frame[name]) for name in names])


def _levels_of(frame: pd.DataFrame, names: tuple[str, ...]) -> pd.MultiIndex:
    keys, first = _keys(frame, names).unique(), frame[names[0]]
    if len(names) == 1 and isinstance(first.dtype, pd.CategoricalDtype):
        return pd.MultiIndex.from_arrays([pd.Index(columns.find_levels(first, True), dtype=object)])
    return pd.MultiIndex.from_tuples(
        sorted(keys, key=lambda k: [(isinstance(v, str), v) for v in k])
    )


def _as_text(label: Any) -> str:
    return str(int(label) if isinstance(label, float) and label.is_integer() else label)


class Design:
    """Its arrays are "fixed", centred if there is an intercept; "offset"; and those of its effects.

    Attributes:
        labels: Those of the fixed columns. A smooth's line is among them.
        centre: What was taken from each.
        smooths: Their columns, by the name of their effects.
    """

    def __init__(
        self, parsed: Parsed, frame: pd.DataFrame, context: Mapping, weights: np.ndarray
    ) -> None:
        self._fixed = Columns(parsed.fixed, frame, context)
        self._offsets = [Columns(one_term(code), frame, context) for code in parsed.offsets]
        self.smooths = {code: Columns(one_term(code), frame, context) for code in parsed.smooths}
        self.groupings = [
            Grouping([each for each in parsed.groups if each.factor == factor], frame, context)
            for factor in dict.fromkeys(each.factor for each in parsed.groups)
        ]
        self.has_intercept, self.labels = (
            self._fixed.has_intercept,
            [*self._fixed.labels, *self.smooths],
        )
        self.centre: Any = 0.0
        self.arrays = self.read(frame, "seen")
        self.centre = (
            np.average(self.arrays["fixed"], 0, weights) * self.has_intercept
            if self.labels
            else np.zeros(0)
        )
        self.arrays["fixed"] -= self.centre
        self._warn_if_collinear()

    @property
    def predictors(self) -> list[str]:
        """The table's columns that have effects of their own."""
        return [name for each in (self._fixed, *self.smooths.values()) for name in each.names]

    def read(self, frame: pd.DataFrame, groups: Groups) -> dict[str, np.ndarray]:
        smooths = {name: each.read(frame) for name, each in self.smooths.items()}
        fixed = np.concatenate([self._fixed.read(frame), *(k[:, :1] for k in smooths.values())], 1)
        arrays = {"fixed": fixed - self.centre}
        arrays |= {f"{name} basis": matrix[:, 1:] for name, matrix in smooths.items()}
        if self._offsets:
            arrays["offset"] = sum(each.read(frame).sum(1) for each in self._offsets)
        for each in self.groupings:
            arrays |= {f"{each.name} {k}": v for k, v in each.read(frame, groups).items()}
        return arrays

    def _warn_if_collinear(self) -> None:
        fixed = self.arrays["fixed"]
        size = np.abs(fixed + self.centre).max(0, initial=0) * np.sqrt(len(fixed))
        if not 0 < len(self.labels) < len(fixed):
            return
        own = np.abs(np.diag(np.linalg.qr(fixed, "r")))
        if spare := [
            k for k, is_spare in zip(self.labels, own <= 1e-11 * size, strict=True) if is_spare
        ]:
            warn_at_caller(
                f"The columns {spare} are constant, or sums of the others, so only the prior tells "
                "their coefficients apart. Leave those terms out of the formula.",
                UserWarning,
            )
