"""The terms of a gappy column's own regression.

They are the formulas' own, wherever their columns are at hand. A term that the response depends on
and the gaps' model lacks would take the gappy column's place, and bias both coefficients.
"""

from collections.abc import Sequence

import pandas as pd

from tfbayes.data import columns
from tfbayes.formulas.expressions.syntax import Code
from tfbayes.formulas.imputation.gappy import Gappy
from tfbayes.formulas.terms.columns import Terms, columns_used, one_term
from tfbayes.formulas.terms.parsing import Parsed


def of_gaps(
    parsed: list[Parsed], frame: pd.DataFrame, complete: list[str], earlier: Sequence[Gappy]
) -> tuple[Terms, list[str], bool]:
    """The fixed terms, the calls, and whether all are linear in the `earlier` numbers."""
    by_name = {each.name: each for each in earlier}
    calls = dict.fromkeys(call for each in parsed for call in each.calls)
    offsets = [call for call in calls if call.startswith("offset(")]
    terms = [term for each in parsed for term in each.fixed]
    terms += [term for each in parsed for group in each.groups for term in group.terms]
    terms += [(Code("I" + call.removeprefix("offset")),) for call in offsets]
    factors = [name for each in parsed for group in each.groups for name in group.factor]

    def is_at_hand(term: tuple[Code, ...]) -> bool:
        return {*columns_used([term], frame)} <= {*complete, *by_name, *factors}

    terms = [*{frozenset(term): term for term in terms if term and is_at_hand(term)}.values()]
    smooths = [k for k in calls if k not in offsets and is_at_hand(*one_term(k))]
    read = [columns_used([k], frame) for k in (*terms, *(one_term(k)[0] for k in smooths))]
    numbers = [(len(own), by_name[k]) for own in read for k in own if k in by_name]
    is_linear = all(each.levels or (count == 1 and each.is_straight) for count, each in numbers)
    used = {name for own in read for name in own}
    terms += [
        (Code(k, True),) for k in complete if k not in used and frame[k].dtype.kind not in "mM"
    ]
    terms += [(_alone(each, frame[each.name]),) for each in earlier if each.name not in used]
    return sorted([(), *terms], key=len), smooths, is_linear


def _alone(gappy: Gappy, column: pd.Series) -> Code:
    if gappy.is_log:
        return Code(f"np.log(`{gappy.name}` + {gappy.shift!r})")
    is_coded = len(gappy.levels or ()) > 2 and not columns.find_levels(column)
    return Code(f"factor(`{gappy.name}`)") if is_coded else Code(gappy.name, True)
