"""Splitting a formula in lme4's notation into parts that formulaic can parse."""

import re
from typing import NamedTuple

from formulaic import Formula, SimpleFormula
from formulaic.errors import FormulaicError
from formulaic.parser.algos.tokenize import tokenize
from formulaic.parser.types import Token

from tfbayes.errors import ModelError
from tfbayes.formulas.terms import TERMS
from tfbayes.formulas.terms.group import GroupSyntax

_PLACEHOLDER = "_group_term_"


class Parsed(NamedTuple):
    """A formula's parts. `calls` are the terms from `TERMS`, as text."""

    response: str
    fixed: SimpleFormula
    calls: list[str]
    groups: list[GroupSyntax]


def parse(text: str) -> Parsed:
    try:
        return _parse(text)
    except (FormulaicError, SyntaxError) as error:
        # formulaic colours the place of the fault for a terminal.
        reason = re.sub(r"\x1b\[[\d;]*m", "", str(error))
        raise ModelError(f"The formula {text!r} cannot be read: {reason}") from error


def _parse(text: str) -> Parsed:
    tildes = [each.source_start for each in tokenize(text) if _is_operator(each, "~")]
    if len(tildes) != 1 or not text[: tildes[0]].strip():
        raise ModelError(f'The formula {text!r} needs a response and one ~, as in "y ~ x".')
    response, rest = text[: tildes[0]].strip(), text[tildes[0] + 1 :]
    groups: list[GroupSyntax] = []
    for start, bar, stop in reversed(_group_spans(rest)):
        groups[:0] = _group_terms(rest[start + 1 : bar], rest[bar + 1 : stop])
        rest = f"{rest[:start]} {_PLACEHOLDER} {rest[stop + 1 :]}"
    fixed, calls = [], []
    for term in Formula(rest):
        exprs = [factor.expr for factor in term.factors]
        own = [k for k in exprs if k.startswith(tuple(f"{name}(" for name in TERMS))]
        if (own or _PLACEHOLDER in exprs) and len(exprs) > 1:
            raise ModelError(
                f"In {text!r}, a group term, {', '.join(f'{name}()' for name in TERMS)} or the "
                "like is part of an interaction. Add each by itself, with +. For slopes that vary "
                "by group, write (x | group)."
            )
        calls += own
        fixed += [] if own or _PLACEHOLDER in exprs else [term]
    return Parsed(response, SimpleFormula(fixed), calls, groups)


def _is_operator(token: Token, symbol: str) -> bool:
    """The tokeniser joins neighbouring operators, as in `~ -1`."""
    return token.kind.name == "OPERATOR" and token.token.startswith(symbol)


def _group_spans(text: str) -> list[tuple[int, int, int]]:
    """For each `(a | b)`, the positions of its opening bracket, its bar and its closing bracket."""
    spans: list[tuple[int, int, int]] = []
    depth, start, bar = 0, 0, None
    for token in tokenize(text):
        if _is_operator(token, "|"):
            if depth != 1 or bar is not None:
                rule = "each | needs its own brackets, as in (1 + x | group)"
                raise ModelError(f"In {text.strip()!r}, {rule}.")
            bar = token.source_start
        elif token.kind.name == "CONTEXT":
            depth += 1 if token.token in "([" else -1
            start = token.source_start if depth == 1 and token.token == "(" else start
            if depth == 0 and bar is not None:
                spans, bar = [*spans, (start, bar, token.source_start)], None
    return spans


def _group_terms(terms: str, factors: str) -> list[GroupSyntax]:
    """One group term for each factor that `a/b` or `a + b` stands for."""
    found = [term.factors for term in Formula(f"0 + {factors.removeprefix('|')}")]
    if not found or any(k.eval_method.name != "LOOKUP" for each in found for k in each):
        raise ModelError(
            f"After | come the names of columns, as in g, a:b or a/b, and not {factors.strip()!r}. "
            "Any column will do as it is, also one of integers."
        )
    names, is_correlated = [tuple(k.expr for k in each) for each in found], factors[:1] != "|"
    return [GroupSyntax(Formula(terms), each, is_correlated) for each in names]
