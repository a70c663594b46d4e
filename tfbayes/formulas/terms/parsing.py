"""Expanding a formula in lme4's notation into its terms, by R's rules."""

import re
from collections.abc import Collection, Iterable
from typing import NamedTuple, NoReturn

from tfbayes.errors import ModelError
from tfbayes.formulas.expressions import limits
from tfbayes.formulas.expressions.syntax import STRING, Code, tidied
from tfbayes.formulas.terms import TERMS
from tfbayes.formulas.terms.columns import Terms
from tfbayes.formulas.terms.group import GroupSyntax

_TOKEN = re.compile(rf"{STRING}|`[^`]+`|[\w.]+|\*\*|\|\||%in%|\S")
_NUMBER = re.compile(r"(\d+\.?\d*|\.\d+)(e\d*)?")
_IN_I = "For arithmetic, use I(), as in I(x^2) or I(x / 10)"


class Parsed(NamedTuple):
    """A formula's parts. `calls` are the terms from `TERMS`, as text."""

    response: str
    fixed: Terms
    calls: list[str]
    groups: list[GroupSyntax]


def sides(text: str) -> tuple[str, str]:
    tildes = [each for each, depth in _tokens(text) if each[0] == "~" and not depth]
    if len(tildes) != 1 or not text[: tildes[0].start()].strip():
        raise ModelError(f'The formula {text!r} needs a response and one ~, as in "y ~ x".')
    return text[: tildes[0].start()].strip(), text[tildes[0].end() :]


def parse(text: str, columns: Collection[str], dot: Collection[str]) -> Parsed:
    """`columns` are the table's, and `dot` those that a "." stands for."""
    return _Parser(text, columns, dot).parsed()


def _tokens(text: str) -> Iterable[tuple[re.Match, int]]:
    """Each token, with the number of brackets that are open after it."""
    depth = 0
    for token in _TOKEN.finditer(text):
        depth += (token[0] in ("(", "[", "{")) - (token[0] in (")", "]", "}"))
        yield token, depth


def _call_name(code: Code) -> str | None:
    name, bracket, _ = code.text.partition("(")
    return name if bracket and name in TERMS and not code.is_name else None


def _distinct(terms: Iterable[tuple[Code, ...]]) -> Terms:
    """The first of each term. The order and the repeats of a term's variables do not matter."""
    found: dict[frozenset, tuple[Code, ...]] = {}
    for term in terms:
        found.setdefault(frozenset(term), tuple(dict.fromkeys(term)))
        limits.require_small_design("The formula", len(found), 1)
    return list(found.values())


def _with_intercept(terms: Terms, has_intercept: bool) -> Terms:
    return sorted([(), *terms] if has_intercept else terms, key=len)


class _Parser:
    """Recursive descent, from the loosest operators to the tightest: + -, * /, %in%, : and ^."""

    def __init__(self, text: str, columns: Collection[str], dot: Collection[str]) -> None:
        self._text, self._columns, self._dot = text, columns, dot
        self._response, self._right = sides(text)
        self._tokens, self._place = list(_tokens(self._right)), 0
        # The last 0 or 1 decides on the intercept. After a minus, each means the other.
        self._intercept: bool | None = None
        self._is_removing = False
        self._groups: dict[Code, list[GroupSyntax]] = {}

    def parsed(self) -> Parsed:
        terms = self._sum()
        if self._peek():
            self._unexpected()
        if any(Code(self._response.strip("`"), True) in term for term in terms):
            self._refuse("the response is on both sides. Leave it out on the right")
        if any(len(term) > 1 and self._stands_alone(term) for term in terms):
            self._refuse(
                f"a group term, {', '.join(f'{name}()' for name in TERMS)} or the like is part of "
                "an interaction. Add each by itself, with +. For slopes that vary by group, write "
                "(x | group)"
            )
        fixed = [term for term in terms if not self._stands_alone(term)]
        calls = [term[0].text for term in terms if _call_name(term[0])]
        groups = [each for term in terms for each in self._groups.get(term[0], ())]
        fixed = _with_intercept(fixed, self._intercept is not False)
        return Parsed(self._response, fixed, calls, groups)

    def _stands_alone(self, term: tuple[Code, ...]) -> bool:
        return any(code in self._groups or _call_name(code) for code in term)

    def _refuse(self, reason: str) -> NoReturn:
        raise ModelError(f"The formula {self._text!r} cannot be read: {reason}.")

    def _unexpected(self) -> NoReturn:
        if (token := self._peek()) in ("|", "||"):
            self._refuse("each | needs its own brackets, as in (1 + x | group)")
        if not token:
            self._refuse("it ends where a term or a closing bracket should come")
        self._refuse(f"{token} is out of place. Put an unusual name in backticks. {_IN_I}")

    def _peek(self) -> str:
        return self._tokens[self._place][0][0] if self._place < len(self._tokens) else ""

    def _take(self, *symbols: str) -> str:
        token = self._peek() if self._peek() in symbols else ""
        self._place += bool(token)
        return token

    def _sum(self) -> Terms:
        terms: Terms = []
        while True:
            is_minus = False
            while sign := self._take("+", "-"):
                is_minus ^= sign == "-"
            self._is_removing ^= is_minus
            others = self._product()
            self._is_removing ^= is_minus
            terms = self._without(terms, others) if is_minus else _distinct(terms + others)
            if self._peek() not in ("+", "-"):
                return terms

    def _without(self, terms: Terms, others: Terms) -> Terms:
        if any(map(self._stands_alone, others)):
            self._refuse("a group term, an offset or a smooth cannot be subtracted. Leave it out")
        for code in (code for term in others for code in term):
            if code.is_name and self._columns and code.text not in self._columns:
                self._refuse(f"it takes away '{code.text}', but the columns are {[*self._columns]}")
        removed = set(map(frozenset, others))
        return [term for term in terms if frozenset(term) not in removed]

    def _product(self) -> Terms:
        terms = self._nesting()
        while symbol := self._take("*", "/"):
            others = self._nesting()
            if symbol == "*":
                terms = _distinct(terms + others + self._crossed(terms, others))
            else:
                terms = _distinct(terms + self._crossed(_joined(terms), others))
        return terms

    def _nesting(self) -> Terms:
        terms = self._interaction()
        while self._take("%in%"):
            terms = self._crossed(terms, _joined(self._interaction()))
        return terms

    def _interaction(self) -> Terms:
        terms = self._power()
        while self._take(":"):
            terms = self._crossed(terms, self._power())
        return terms

    def _crossed(self, terms: Terms, others: Terms) -> Terms:
        if not terms or not others or (terms == others and len(terms) == 1):
            self._refuse(f"a term is crossed with a number, or with itself. {_IN_I}")
        return _distinct(term + other for term in terms for other in others)

    def _power(self) -> Terms:
        terms = crossed = self._atom()
        if self._take("^", "**"):
            if len(terms) < 2 or not self._peek().isdecimal() or int(self._peek()) < 1:
                self._refuse(f"a power gives the interactions of a sum, as in (a + b)^2. {_IN_I}")
            for _ in range(min(int(self._take(self._peek())), len(terms)) - 1):
                crossed = self._crossed(crossed, terms)
        return crossed

    def _atom(self) -> Terms:
        token, first = self._peek(), self._place
        if self._take("("):
            return self._bracket()
        if self._take("."):
            if not self._dot:
                self._refuse("no other column is known for the dot to stand for. Name the terms")
            return [(Code(name, True),) for name in self._dot]
        if self._take("0", "1"):
            self._intercept = (token == "1") != self._is_removing
            return []
        if _NUMBER.fullmatch(token):
            self._refuse(f"the number {token} is no term. {_IN_I}")
        if not re.match(r"[\w.{]|`.", token):
            self._unexpected()
        self._place += token != "{"
        while self._peek() in ("(", "[", "{"):
            depth = self._tokens[self._place][1]
            while self._peek() and self._tokens[self._place][1] >= depth:
                self._place += 1
            if not self._take(")", "]", "}"):
                self._unexpected()
        if self._place == first + 1:
            return [(Code(token.strip("`"), True),)]
        code = self._right[self._tokens[first][0].start() : self._tokens[self._place - 1][0].end()]
        return [(Code(tidied(code[1:-1] if token == "{" else code)),)]

    def _bracket(self) -> Terms:
        outer, self._intercept = self._intercept, None
        terms = self._sum()
        if bar := self._take("|", "||"):
            terms, self._intercept = self._group(terms, bar == "|"), None
        if not self._take(")"):
            self._unexpected()
        self._intercept = outer if self._intercept is None else self._intercept
        return terms

    def _group(self, terms: Terms, is_correlated: bool) -> Terms:
        """One term that stands for a group term for each factor in `a/b` or `a + b`."""
        if any(map(self._stands_alone, terms)):
            self._refuse(
                f"{', '.join(f'{name}()' for name in TERMS)} and group terms cannot vary by group. "
                "Columns, their interactions, and functions such as poly() and ns() can"
            )
        terms, factors = _with_intercept(terms, self._intercept is not False), self._sum()
        if not factors or not all(code.is_name for each in factors for code in each):
            self._refuse(
                "after | come the names of columns, as in g, a:b or a/b. Any column will do as it "
                "is, also one of integers"
            )
        names = [tuple(code.text for code in each) for each in sorted(factors, key=len)]
        self._groups[code := Code(f"|{len(self._groups)}")] = [
            GroupSyntax(terms, each, is_correlated) for each in names
        ]
        return [(code,)]


def _joined(terms: Terms) -> Terms:
    """The one term that has all the variables of these."""
    return _distinct([sum(terms, ())] if terms else [])
