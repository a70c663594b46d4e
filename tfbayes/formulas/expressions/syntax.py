"""Reading the code in a formula's calls, which is Python with R's operators and names."""

import ast
import contextlib
import keyword
import re
import unicodedata
from collections.abc import Collection
from typing import NamedTuple

from tfbayes.errors import ModelError

STRING = r"""(?:'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*")"""
# R's %op% becomes "@ name @", which Python parses. & | and ! take R's low precedence.
INFIX = {"%%": "_modulo_", "%/%": "_quotient_", "%in%": "_among_"}
_OPERATORS = {"^": "**", "&": " and ", "|": " or ", "!": " not "}
_OPERATORS |= {symbol: f" @ {name} @ " for symbol, name in INFIX.items()}
_TOKEN = re.compile(
    rf"\bQ\((?P<string>{STRING})\)|{STRING}|`(?P<quoted>[^`]*)`|%%|%/%|%in%|[&|^]|!(?!=)"
    r"|(?<![\w.])(?P<name>[^\W\d][\w.]*)(?=\s*(?P<next>\(|=(?!=)|))"
)
_ESCAPE = "_0x"


class Code(NamedTuple):
    """One variable of a formula: the name of a column, or an expression."""

    text: str
    is_name: bool = False


def identifier(name: str) -> str:
    """A Python name for any column. Python would read some letters, such as µ, as others."""
    is_plain = name.isascii() and name.isidentifier() and not keyword.iskeyword(name)
    return name if is_plain and not name.startswith(_ESCAPE) else _ESCAPE + name.encode().hex()


def name_of(escaped: str) -> str:
    return re.sub(rf"\b{_ESCAPE}([0-9a-f]*)", lambda k: bytes.fromhex(k[1]).decode(), escaped)


def tree_of(text: str, columns: Collection[str]) -> ast.expr:
    """The syntax tree of an expression. A column's name may hold dots, or be a Python keyword."""

    def translated(token: re.Match) -> str:
        if token["string"] or token["quoted"]:
            return identifier(token["quoted"] or ast.literal_eval(token["string"]))
        if not token["name"] or token["next"] == "=":
            return _OPERATORS.get(token[0], token[0])
        parts, is_call = token["name"].split("."), token["next"] == "("
        for count in range(len(parts) - is_call, 0, -1):
            if (name := ".".join(parts[:count])) in columns:
                return ".".join([identifier(name), *parts[count:]])
        return identifier(token[0]) if parts[0] in ("as", "is") and parts[1:] else token[0]

    try:
        tree = ast.parse(_TOKEN.sub(translated, " ".join(text.splitlines())).strip(), mode="eval")
    except SyntaxError as error:
        raise ModelError(
            f"{text} cannot be read: {error.msg}. Put an unusual name in backticks, or work the "
            "term out as a column of the table."
        ) from error
    for node in ast.walk(tree):
        match node:
            case ast.BinOp(ast.BinOp(op=ast.Mult() | ast.Div()) as left, _, ast.Name(name)):
                if name in INFIX.values() and left.col_offset == node.col_offset:
                    raise ModelError(f"In {text}, put brackets around the %-operator's two sides.")
    return tree.body


def text_of(tree: ast.expr) -> str:
    """Text that `tree_of` reads as this tree."""
    return re.sub(rf"\b{_ESCAPE}\w*", lambda k: f"`{name_of(k[0])}`", ast.unparse(tree))


def tidied(text: str) -> str:
    """An expression with Python's usual spacing and quotes, unless that changes its meaning."""
    with contextlib.suppress(SyntaxError, ModelError):
        plain = re.sub(rf"{STRING}|`([^`]+)`", lambda k: identifier(k[1]) if k[1] else k[0], text)
        tidy = text_of(ast.parse(plain.strip(), mode="eval").body).replace(" ^ ", "^")
        is_same = ast.dump(tree_of(tidy, ())) == ast.dump(tree_of(text, ()))
        if is_same and unicodedata.is_normalized("NFKC", plain):
            return tidy
    return text.strip()


def names_in(tree: ast.expr, operands_only: bool = False) -> list[str]:
    """The names that are not called, from left to right.

    With `operands_only`, not those that serve as options or look-up tables, or whose parts do.
    """
    skipped: list[ast.AST] = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Call):
            is_look_up = getattr(node.func, "attr", "") in ("map", "isin", "replace")
            skipped += [node.func, *(node.args if is_look_up and operands_only else ())]
        elif operands_only and isinstance(node, ast.Attribute | ast.Subscript | ast.keyword):
            skipped.append(node.value)
    found = [k for k in ast.walk(tree) if isinstance(k, ast.Name) and k not in skipped]
    return list(dict.fromkeys(name_of(k.id) for k in sorted(found, key=lambda k: k.col_offset)))
