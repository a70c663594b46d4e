"""What text in a column may really be: a number, a missing value, or another label misspelt."""

import html
import re
import unicodedata
from typing import Any

import numpy as np
import pandas as pd

# A label on fewer rows than this may be a slip.
MANY_ROWS = 5
_MISSING = re.compile(r"\?+|#(N/A|DIV/0!|VALUE!|REF!|NAME\?|NUM!|NULL!)")
_MAYBE_MISSING = re.compile(r"\.|-+|[Nn]/[Aa]|n\.a\.|NA|NULL|NaN|nan|<NA>")
_DITTO = re.compile(r"""-? ?(["“”„〃″]{1,2}|''|,,) ?-?|ditto|do\.""", re.I)
_NO_NUMBER = re.compile(r"[\W_]+|n\W?a\W?|nan|null|missing|unknown|\([\d.,]+\)|[\d.,]+-", re.I)
_RANGE = re.compile(r"[<>≤≥]=? ?\d+|\d+ ?(\+|[-–] ?\d+|or \w+)")
# Terminal colours, HTML tags, accents, and characters that do not print.
_UNSEEN = re.compile(r"\x1b\[[\d;]*m|</?[a-z]+ ?/?>|[\u0300-\u036f\0\xad\u200b-\u200f\ufeff]")
_WRAPPED = re.compile(r"^([*_`'\"]+)(.+?)\1$")
# Punctuation at the end or between letters, and spaces. "1.5", "1 2" and "A-" keep theirs.
_IDLE = re.compile(r"[.,;:!?]+$|(?<=[^\W\d])[-_.,'’]+(?= ?[^\W\d])|(?<!\d) | (?!\d)")


def looks_numeric(column: pd.Series) -> pd.Series:
    """Numbers in any common spelling: 1,5 and 1 234.5 and $12 and 3%."""
    digits = column.astype(str).str.replace("[\\s\xa0\u202f,.'%$€£−]", "", regex=True)
    return np.isfinite(pd.to_numeric(digits, errors="coerce").astype(float))


def are_levels_beside_numbers(numbers: pd.Series, words: pd.Series, name: Any) -> bool:
    """Whether a few labels are levels, as 0, 1, 2 and "3+" are, and not numbers with slips.

    `numbers` and `words` count the rows of each label, in the column of that `name`.
    """

    def is_level(word: str, count: int) -> bool:
        is_slip = word == name or _MISSING.fullmatch(word) or _NO_NUMBER.fullmatch(word)
        return bool(_RANGE.fullmatch(word)) or (count >= MANY_ROWS and not is_slip)

    return (
        len(words) > 0
        and numbers.mean() >= MANY_ROWS
        and all(re.fullmatch(r"-?\d+", str(each)) for each in numbers.index)
        and all(is_level(str(word), count) for word, count in words.items())
    )


def missing_marks(counts: pd.Series) -> list[Any]:
    """The labels that stand for a missing value. `counts` has the number of rows of each."""
    texts = [str(label) for label in counts.index]
    is_boolean = {"true", "false"} <= {each.lower() for each in texts}

    def is_mark(text: str, count: int) -> bool:
        if is_boolean:
            return text.lower() not in ("true", "false")
        is_rare = count < MANY_ROWS and "+" not in texts
        return bool(_MISSING.fullmatch(text) or (is_rare and _MAYBE_MISSING.fullmatch(text)))

    return [label for label, count in counts.items() if is_mark(str(label), count)]


def ditto_marks(labels: pd.Index) -> list[Any]:
    """The labels that stand for the one above, unless other labels are punctuation too."""
    marks = [label for label in labels if _DITTO.fullmatch(str(label))]
    is_of_words = all(re.search(r"\w", str(each)) for each in labels if each not in marks)
    return marks if is_of_words else []


def two_spellings(labels: pd.Index) -> tuple[Any, Any] | None:
    """The first two labels that differ only in case, accents, spaces, punctuation or markup."""
    seen: dict[str, Any] = {}
    for label in labels:
        if (key := _folded(str(label))) in seen:
            return seen[key], label
        seen[key] = label
    return None


def _folded(label: str) -> str:
    if re.fullmatch(r"([a-z])\1", label.lower()):  # Genotypes, such as AA and Aa, do differ.
        return label
    text = _UNSEEN.sub("", unicodedata.normalize("NFKD", html.unescape(label)).casefold())
    return _IDLE.sub("", _WRAPPED.sub(r"\2", " ".join(text.split()))) or label
