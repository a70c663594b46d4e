"""The largest designs that a formula may ask for. Each is checked before its arrays are made."""

import numpy as np

from tfbayes.errors import ModelError

MOST_COLUMNS, MOST_CELLS, MOST_BASIS_COLUMNS = 5_000, 500_000_000, 500
MOST_GROUP_TERMS = 100
_FEW_LEVELS = 20


def require_small_design(text: str, columns: int, rows: int) -> None:
    if columns > MOST_COLUMNS or columns * rows > MOST_CELLS:
        raise ModelError(
            f"{text[:200]} needs at least {columns:,} columns on {rows:,} rows, but the limit is "
            f"{MOST_COLUMNS:,} columns and {MOST_CELLS:,} cells. Leave out interactions, model "
            "many levels as groups, with (1 | a:b), or pass many rows as a dataset."
        )


def require_small_basis(size: float) -> None:
    if size > MOST_BASIS_COLUMNS:
        raise ModelError(
            f"A curve of {size:,} columns is past the limit of {MOST_BASIS_COLUMNS}. Ask for fewer."
        )


def refuse_continuous(text: str, levels: list, rows: int, may_be_ids: bool) -> None:
    """Refuse numbers as categories if most rows have one of their own."""
    if np.asarray(levels).dtype.kind not in "iuf":
        return
    share = 0.5 if np.any(np.mod(levels, 1)) else 1.0 if may_be_ids else 0.9
    if len(levels) > max(_FEW_LEVELS, share * rows):
        raise ModelError(
            f"{text} has {len(levels):,} different numbers in {rows:,} rows, past the limit of "
            f"{share:.0%} for categories. Use it as a number, or in s(). If its values are "
            "labels, use astype('category')."
        )
