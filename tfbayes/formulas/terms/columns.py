"""`Columns`: the matrix of some terms, made alike for the training rows and for new ones."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterable

import numpy as np
import pandas as pd
from formulaic import ModelSpec, SimpleFormula
from formulaic.parser.types import Factor, Term

from tfbayes.annotations import Nest, Stored
from tfbayes.data import columns
from tfbayes.data.table import require_columns
from tfbayes.errors import ModelError
from tfbayes.formulas.expressions import limits
from tfbayes.formulas.expressions.syntax import Code
from tfbayes.formulas.expressions.variable import Training, Variable, columns_of

# Each term is a product of variables. The intercept is the empty product, and comes first.
Terms = list[tuple[Code, ...]]
# Variables whose columns are multiplied, each with whether it is coded by contrasts.
Block = list[tuple[Variable, bool]]


def columns_used(terms: Iterable[tuple[Code, ...]], frame: pd.DataFrame) -> list[str]:
    """The columns that terms read: every bare name, and any name in a call that is a column."""
    codes = dict.fromkeys(code for term in terms for code in term)
    return list(dict.fromkeys(name for code in codes for name in columns_of(code, frame.columns)))


def one_term(code: str) -> Terms:
    return [(Code(code),)]


def learn_variables(
    terms: Terms, training: Training, call: Callable | None = None
) -> dict[Code, Variable]:
    """The terms' variables. Their transforms' state is shared with `training.encodings`."""
    state = _from_stored(training.encodings.get(key := _as_text(terms), {"items": []}))
    codes = dict.fromkeys(code for term in terms for code in term)
    variables = {code: Variable(code, training, state, call) for code in codes}
    with contextlib.suppress(TypeError):  # The user's own transform is learned again instead.
        training.encodings[key] = _as_stored(state)
    return variables


class Columns:
    """The model matrix of some terms. Transforms and categories remember the training rows.

    Args:
        call: The function that evaluates a term from `TERMS`.

    Attributes:
        names: The table's columns that the terms read.
        labels: The names of the matrix's columns, without any intercept. `owners` has their terms.
    """

    def __init__(self, terms: Terms, training: Training, call: Callable | None = None) -> None:
        frame, text = training.frame, _as_text(terms)
        self.names, self.has_intercept = columns_used(terms, frame), () in terms
        require_columns(frame, self.names)
        variables = learn_variables(terms, training, call)
        self._variables = list(variables.values())
        for each in self._variables:
            if each.levels and all(frame[name].dtype != "category" for name in each.names):
                limits.refuse_continuous(each.text, each.levels, len(frame), False)
        for term in terms:  # A first bound, since listing a long product's blocks is slow.
            size = math.prod(_width(variables[code], False) for code in term)
            limits.require_small_design(_as_text([term]), size, len(frame))
        self._blocks = _blocks(terms, variables)
        size = sum(math.prod(_width(*part) for part in block) for block in self._blocks)
        limits.require_small_design(text, size, len(frame))
        for each in self._variables:
            each.require_rows_stand_alone(frame)
        parts = dict.fromkeys(part for block in self._blocks for part in block)
        self._codings = {part: _coding(*part) for part in parts}
        # The first variable of a product varies fastest, as in R.
        names = ([self._codings[part][0] for part in block[::-1]] for block in self._blocks)
        self.labels = [":".join(k[::-1]) for each in names for k in itertools.product(*each)]
        sizes = [math.prod(_width(*part) for part in block) for block in self._blocks]
        self.owners = [*np.repeat([":".join(k.text for k, _ in b) for b in self._blocks], sizes)]

    def read(self, frame: pd.DataFrame) -> np.ndarray:
        require_columns(frame, self.names)
        values, blocks = {k: k.read(frame) for k in self._variables}, [np.ones((len(frame), 0))]
        for block in self._blocks:
            product = np.ones((len(frame), 1))
            for variable, is_reduced in block:
                coding, value = self._codings[variable, is_reduced][1], values[variable]
                own = value[:, int(is_reduced) :] if coding is None else coding[value]
                with np.errstate(all="ignore"):
                    product = (own[:, :, None] * product[:, None]).reshape(len(frame), -1)
            blocks.append(product)
        matrix = np.concatenate(blocks, 1)
        for place in np.flatnonzero(~np.isfinite(matrix).all(0)):
            column = pd.Series(matrix[:, place], frame.index, name=self.labels[place])
            remedy = "Drop such rows, or change the transform."
            columns.reject_rows(column, ~np.isfinite(column), "no finite value", remedy)
        return matrix


def _as_text(terms: Terms) -> str:
    return " + ".join(":".join(code.text for code in term) or "1" for term in terms)


def _width(variable: Variable, is_reduced: bool) -> int:
    return len(variable.levels or variable.labels) - is_reduced


def _blocks(terms: Terms, variables: dict[Code, Variable]) -> list[Block]:
    """Where categories need contrasts for a full rank, as formulaic finds on two rows."""
    names = {code: f"v{place}" for place, code in enumerate(variables)}
    named = {names[code]: each for code, each in variables.items()}
    kinds = {k: pd.Categorical([0, 1]) if v.spans_intercept else [0, 1] for k, v in named.items()}
    factors = (
        [Factor(names[k]) for k in term] or [Factor("1", eval_method="literal")] for term in terms
    )
    spec = ModelSpec(SimpleFormula(map(Term, factors)), output="numpy")
    structure = spec.get_model_matrix(pd.DataFrame(kinds, range(2))).model_spec.structure
    blocks = (block.factors for term in structure for block in term.scoped_terms)
    return [[(named[k.factor.expr], k.reduced) for k in block] for block in blocks if block]


def _coding(variable: Variable, is_reduced: bool) -> tuple[list[str], np.ndarray | None]:
    """A variable's labels and, for categories, its columns at each level: "g=b" is an indicator."""
    text, levels, contrasts = variable.text, variable.levels, variable.contrasts
    if not levels:
        return variable.labels[int(is_reduced) :], None
    if not is_reduced or len(levels) == 1:
        own = slice(int(is_reduced), None)
        return [f"{text}={k}" for k in levels][own], np.eye(len(levels))[:, own]
    try:
        matrix = contrasts.get_coding_matrix(levels)
    except ValueError as error:
        raise ModelError(f"The contrasts of {text} do not fit its levels, {levels[:8]}.") from error
    mark = contrasts.get_factor_format(levels).format(name="", field="")[1:-1].removeprefix("T.")
    labels = [text] if variable.is_logical else [f"{text}={mark}{k}" for k in matrix.columns]
    return labels, matrix.to_numpy(float)


def _as_stored(state: Nest) -> Stored:
    """A dict is stored as its items, since JSON would turn its keys into text."""
    if isinstance(state, dict):
        return {"items": [[_as_stored(key), _as_stored(part)] for key, part in state.items()]}
    if isinstance(state, list):
        return [*map(_as_stored, state)]
    is_numbers = isinstance(state, np.ndarray | np.generic) and state.dtype.kind in "biuf"
    if not (is_numbers or isinstance(state, str | int | float | None)):
        raise TypeError(f"A file cannot hold a {type(state).__name__}.")
    return state


def _from_stored(stored: Stored) -> Nest:
    if isinstance(stored, dict):
        return {key: _from_stored(part) for key, part in stored["items"]}
    return [*map(_from_stored, stored)] if isinstance(stored, list) else stored
