"""`Curve`: the expression of a nonlinear formula, as graph code."""

import ast
import functools
import inspect
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tfbayes.annotations import Nest
from tfbayes.errors import ModelError
from tfbayes.formulas.expressions.syntax import Code, name_of, names_in, text_of, tree_of

# The base of a power is raised by this, so that a dose of 0 leaves the slopes finite.
_TINY, _LARGEST_LOG = 1e-300, 300.0


def _exp(x: tf.Tensor) -> tf.Tensor:
    """An overflow would make the slope of 1 / (1 + exp(x)) NaN, where it is 0."""
    return tf.exp(tf.minimum(x, _LARGEST_LOG))


def _log(x: tf.Tensor, base: Nest = None) -> tf.Tensor:
    return tf.math.log(x) if base is None else tf.math.log(x) / tf.math.log(base)


def _indicator(test: Callable) -> Callable:
    return lambda one, other: tf.cast(test(one, other), tf.float64)


FUNCTIONS: dict[str, Callable] = {
    **{name: getattr(tf.math, name) for name in ("abs", "expm1", "log1p", "sqrt")},
    **{name: getattr(tf, name) for name in ("sin", "cos", "tan", "atan", "sinh", "cosh", "tanh")},
    "exp": _exp,
    "log": _log,
    "log2": lambda x: tf.math.log(x) / np.log(2),
    "log10": lambda x: tf.math.log(x) / np.log(10),
    "plogis": lambda q: tf.sigmoid(q),
    "qlogis": lambda p: tf.math.log(p) - tf.math.log1p(-p),
    "pmin": lambda first, *others: functools.reduce(tf.minimum, others, first),
    "pmax": lambda first, *others: functools.reduce(tf.maximum, others, first),
    "ifelse": lambda test, yes, no: tf.where(test != 0, yes, no),
    "I": lambda x: x,
}
_OPERATORS: dict[str, Callable] = {
    **{"Add": tf.add, "Sub": tf.subtract, "Mult": tf.multiply, "Div": tf.divide},
    **{"USub": tf.negative, "UAdd": tf.identity},
    **{"Lt": _indicator(tf.less), "LtE": _indicator(tf.less_equal)},
    **{"Gt": _indicator(tf.greater), "GtE": _indicator(tf.greater_equal)},
    "Pow": lambda base, power: _exp(power * tf.math.log(base + _TINY)),
    "known power": lambda base, power: tf.pow(base + _TINY, power),
}


class _Node(NamedTuple):
    """An operation on other nodes, or else the "parameter" or the "part" at a place."""

    kind: str
    arguments: tuple = ()
    place: int = 0


class Curve:
    """An expression in columns and in the `names` of parameters.

    Attributes:
        parts: Its largest pieces that hold no parameter. Each is worked out as any term is.
    """

    def __init__(self, text: str, names: Sequence[str], columns: Collection[str]) -> None:
        self.text, self.names = text.strip(), [*names]
        self.parts: list[Code] = []
        if both := [name for name in names if name in columns]:
            raise ModelError(f"{both} is both a column and a parameter of the curve. Rename one.")
        tree = tree_of(self.text, [*columns, *names])
        if unused := [name for name in names if name not in names_in(tree)]:
            raise ModelError(
                f"There is a formula for {unused}, but the curve {self.text} has no such name, and "
                "nor has the family. Correct its spelling, or leave it out."
            )
        self._root = self._read(tree)

    def __call__(self, parameters: Sequence[Nest], parts: Sequence[Nest]) -> tf.Tensor:
        def value(node: _Node) -> tf.Tensor:
            if not node.arguments:
                return tf.convert_to_tensor((parts, parameters)[node.kind != "part"][node.place])
            return (FUNCTIONS | _OPERATORS)[node.kind](*map(value, node.arguments))

        return value(self._root)

    def _is_known(self, tree: ast.expr) -> bool:
        return not set(names_in(tree)) & set(self.names)

    def _read(self, tree: ast.expr) -> _Node:
        if self._is_known(tree):
            if (code := Code(text_of(tree))) not in self.parts:
                self.parts.append(code)
            return _Node("part", place=self.parts.index(code))
        kind, arguments = "", []
        match tree:
            case ast.Name(name):
                return _Node("parameter", place=self.names.index(name_of(name)))
            case ast.BinOp(left, ast.Pow(), right) if self._is_known(right):
                kind, arguments = "known power", [left, right]
            case ast.BinOp(left, symbol, right):
                kind, arguments = type(symbol).__name__, [left, right]
            case ast.Compare(left, [test], [right]):
                kind, arguments = type(test).__name__, [left, right]
            case ast.UnaryOp(sign, operand):
                kind, arguments = type(sign).__name__, [operand]
            case ast.Call(ast.Name(name) | ast.Attribute(ast.Name("np"), name), given, []):
                kind, arguments = name * _takes(name, len(given)), given
        if kind not in FUNCTIONS | _OPERATORS:
            raise ModelError(
                f"{text_of(tree)} cannot be worked out for a parameter. Those take + - * / ^ < > "
                f"and the functions {', '.join(FUNCTIONS)}, with plain arguments. Groups and "
                "smooths belong in a parameter's own formula. For other code, write a Model."
            )
        return _Node(kind, tuple(map(self._read, arguments)))


def _takes(name: str, count: int) -> bool:
    """Whether there is such a function of so many arguments."""
    if name not in FUNCTIONS:
        return False
    given = [k for k in inspect.signature(FUNCTIONS[name]).parameters.values() if k.name != "name"]
    least = sum(k.default is k.empty and k.kind != k.VAR_POSITIONAL for k in given)
    return least <= count <= (count if given[-1].kind == given[-1].VAR_POSITIONAL else len(given))
