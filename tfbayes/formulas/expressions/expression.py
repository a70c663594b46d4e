"""`Expression`: a formula's code, worked out in floats and with the training rows' summaries."""

import ast
import builtins
import functools
import inspect
import operator
from collections import ChainMap
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from tfbayes.annotations import Stored
from tfbayes.errors import ModelError
from tfbayes.formulas.expressions import unlike_r
from tfbayes.formulas.expressions.functions import CONSTANTS, FUNCTIONS, ON_LABELS
from tfbayes.formulas.expressions.syntax import INFIX, identifier, name_of

_OPERATORS: dict[object, Callable] = {
    **{ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Pow: operator.pow},
    **{ast.Div: operator.truediv, ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod},
    **{ast.USub: operator.neg, ast.UAdd: operator.pos, ast.MatMult: operator.matmul},
    **{ast.Not: np.logical_not, ast.Invert: np.logical_not},
    **{ast.And: np.logical_and, ast.Or: np.logical_or},
    **{ast.Eq: operator.eq, ast.NotEq: operator.ne, ast.Lt: operator.lt, ast.LtE: operator.le},
    **{ast.Gt: operator.gt, ast.GtE: operator.ge},
    **{INFIX["%%"]: operator.mod, INFIX["%/%"]: operator.floordiv},
    INFIX["%in%"]: lambda x, values: pd.Series(x).isin(np.ravel(values)),
}
_LABEL_METHODS = ("astype", "map", "apply", "isin")


class Expression:
    """Code that is evaluated on a table whose columns are checked, and whose index is the default.

    Args:
        scope: The caller's variables and functions.
        state: What each stateful transform has learned, by its text. It is filled in if empty.
        term: The function of the outermost call, if that is one of `TERMS`.

    Attributes:
        is_opaque: Whether it has run code other than the formulas' own functions, or read a
            variable that can change. Only then can it behave otherwise than it did in training.
    """

    def __init__(
        self, tree: ast.expr, scope: Mapping[str, Any], state: Stored, term: Callable | None
    ) -> None:
        self._tree, self._scope, self._state, self._term = tree, scope, state, term
        self._summaries: dict[ast.expr, Any] = {}
        self._is_learning = self._is_checked = self.is_opaque = False

    def __call__(self, table: pd.DataFrame, keep_summaries: bool = False) -> Any:
        """With `keep_summaries`, parts such as x.mean() keep the value that they have here."""
        self._is_learning = keep_summaries
        with np.errstate(all="ignore"):
            value = self._value(self._tree, table)
        self._is_checked = True
        return value

    def _value(self, node: ast.expr, table: pd.DataFrame) -> Any:
        if node in self._summaries:
            return self._summaries[node]
        value = self._computed(node, table)
        is_call = isinstance(node, ast.Call | ast.Subscript)
        if self._is_learning and is_call and _is_summary(value, len(table)):
            self._summaries[node] = value
        return value

    def _computed(self, node: ast.expr, table: pd.DataFrame) -> Any:
        value = functools.partial(self._value, table=table)
        match node:
            case ast.Name(name):
                return self._variable(name_of(name), table)
            case ast.BinOp(ast.BinOp(left, _, ast.Name(name)), _, right) if name in _OPERATORS:
                sides = _floats(value(left)), _floats(value(right))
                if name == INFIX["%in%"]:
                    self._check_kinds(*sides)
                return _OPERATORS[name](*sides)
            case ast.BinOp(left, symbol, right):
                return _OPERATORS[type(symbol)](_floats(value(left)), _floats(value(right)))
            case ast.UnaryOp(symbol, operand):
                return _OPERATORS[type(symbol)](_floats(value(operand)))
            case ast.BoolOp(symbol, operands):
                return functools.reduce(_OPERATORS[type(symbol)], map(value, operands))
            case ast.Compare(left, [symbol], [right]) if type(symbol) in _OPERATORS:
                self._check_kinds(*(sides := (value(left), value(right))))
                return _compared(symbol, *sides)
            case ast.Attribute(owner, name):
                found = value(owner)
                return getattr(found if name in _LABEL_METHODS else _argument(found), name)
            case ast.Subscript(owner, index):
                whole, places, self.is_opaque = value(owner), _as_index(value(index)), True
                if not self._is_checked and self._is_of_r(owner, table):
                    unlike_r.refuse_positions(whole, places)
                return whole[places]
            case ast.List(parts) | ast.Tuple(parts):
                found = [_argument(value(part)) for part in parts]
                return found if isinstance(node, ast.List) else tuple(found)
            case ast.Slice(lower, upper, step):
                return slice(*(None if k is None else value(k) for k in (lower, upper, step)))
            case ast.Call():
                return self._called(node, table)
        self.is_opaque |= not isinstance(node, ast.Constant)
        own = {identifier(name): _argument(column) for name, column in table.items()}
        names = {**FUNCTIONS, **CONSTANTS, **self._scope, **own}
        return eval(compile(ast.Expression(node), "formula", "eval"), names)

    def _variable(self, name: str, table: pd.DataFrame) -> Any:
        known = ChainMap(dict(self._scope), CONSTANTS, FUNCTIONS, vars(builtins))
        if name not in table and name not in known:
            raise NameError(
                f"'{name}' is unknown. Each name must be a column of the table, or be defined "
                "where regression is called"
            )
        if name in table:
            return table[name]
        self.is_opaque |= name in self._scope and not pd.api.types.is_scalar(known[name])
        return known[name]

    def _check_kinds(self, one: Any, other: Any) -> None:
        if not self._is_checked:  # Later rows may hold only some of a mixed column's kinds.
            unlike_r.refuse_text_beside_numbers(one, other)

    def _is_of_r(self, node: ast.expr, table: pd.DataFrame) -> bool:
        """Whether a value is a column or is made by R's functions, and is no Python object."""
        match node:
            case ast.Name(name):
                return name_of(name) in table
            case ast.Call(ast.Name(name)):
                return self._function(name_of(name)) in FUNCTIONS.values()
            case ast.Subscript(inner) | ast.UnaryOp(_, inner):
                return self._is_of_r(inner, table)
            case ast.BinOp(left, _, right):
                return self._is_of_r(left, table) or self._is_of_r(right, table)
        return False

    def _function(self, name: str) -> Callable:
        """As in R, a variable does not hide a function of its name, but the caller's own does."""
        own = self._scope.get(name)
        # math's functions take no columns, and scikit-learn's scale remembers nothing.
        is_import = str(getattr(own, "__module__", "")).startswith(("math", "sklearn"))
        if name in FUNCTIONS and (is_import or not inspect.isroutine(own)):
            return FUNCTIONS[name]
        for function in (own, CONSTANTS.get(name), vars(builtins).get(name)):
            if callable(function):
                return function
        raise ModelError(
            f"There is no function {name}(). A formula has terms that stand by themselves, such as "
            f"s(x), offset(x) and (x | group); the functions {', '.join(FUNCTIONS)}; and those "
            "defined where regression is called."
        )

    def _called(self, node: ast.Call, table: pd.DataFrame) -> Any:
        if self._term and node is self._tree:
            function = self._term
        elif isinstance(node.func, ast.Name):
            function = self._function(name_of(node.func.id))
        else:
            function = self._value(node.func, table)
        arguments = [self._value(each, table) for each in node.args]
        keywords = {str(k.arg): _argument(self._value(k.value, table)) for k in node.keywords}
        if isinstance(function, np.ufunc) and len(arguments) > function.nin:
            raise TypeError(
                f"{function.__name__} got too many arguments"
            )  # It would overwrite one.
        is_numeric = function in FUNCTIONS.values() or isinstance(function, np.ufunc)
        self.is_opaque |= not (is_numeric or function is self._term)
        if getattr(node.func, "attr", "") in ("isin", "eq", "ne") and len(arguments) == 1:
            self._check_kinds(getattr(function, "__self__", None), *arguments)
        if function not in ON_LABELS.values():
            arguments = [*map(_floats if is_numeric else _argument, arguments)]
        if getattr(function, "__is_stateful_transform__", False):
            keywords["_state"] = self._state.setdefault(ast.unparse(node), {})
        return function(*arguments, **keywords)


def _is_summary(value: Any, rows: int) -> bool:
    if isinstance(value, np.ndarray | pd.Series | pd.DataFrame):
        return rows not in value.shape
    # pandas takes formulaic's wrapped dicts of columns for numbers.
    return pd.api.types.is_scalar(value) and not isinstance(value, dict)


def _floats(value: Any) -> Any:
    """Integers overflow, and booleans add as a logical or."""
    is_array = isinstance(value, np.ndarray | np.generic | pd.Series)
    is_narrow = is_array and value.dtype.kind in "biuf" and value.dtype != np.float64
    return value.astype(np.float64) if is_narrow else value


def _argument(value: Any) -> Any:
    """A column of numbers as floats. Booleans stay, since the function may select by them."""
    return _floats(value) if isinstance(value, pd.Series) and value.dtype.kind != "b" else value


def _as_index(value: Any) -> Any:
    is_whole = isinstance(value, pd.Series) and value.dtype.kind == "f" and not (value % 1).any()
    return value.astype(np.int64) if is_whole else value


def _compared(symbol: ast.cmpop, *sides: Any) -> Any:
    if any(np.any(pd.isna(side)) for side in sides):
        raise ModelError("A value that is compared is not a number. Drop such rows.")
    if isinstance(symbol, ast.Eq | ast.NotEq):  # pandas refuses two different sets of categories.
        sides = tuple(
            k.astype(object) if getattr(k, "dtype", "") == "category" else k for k in sides
        )
    return _OPERATORS[type(symbol)](*sides)
