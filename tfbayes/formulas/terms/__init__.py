"""The terms of a formula, and the table of those that are written as calls."""

from tfbayes.formulas.terms.offset import Offset
from tfbayes.formulas.terms.smooth import Smooth
from tfbayes.formulas.terms.term import CallTerm

TERMS: dict[str, type[CallTerm]] = {"offset": Offset, "s": Smooth}
