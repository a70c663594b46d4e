"""`regression`: a `Model` from a formula and a table."""

import re
from typing import Any, Self

from formulaic.utils.context import capture_context

from tfbayes import options
from tfbayes.data.rows.streams import is_stream
from tfbayes.errors import ModelError
from tfbayes.formulas.dataset import open_table
from tfbayes.formulas.problem import RegressionProblem
from tfbayes.formulas.table import Specification
from tfbayes.likelihoods.responses import RESPONSES
from tfbayes.models.model import Model, ReadyMadeModel
from tfbayes.models.opening import now_or_later
from tfbayes.runtime.replicas import Replicas

_PRIORS_SHOWN = 40


def regression(
    formula: Any,
    data: Any,
    *,
    family: str = "gaussian",
    priors: Any = None,
    trials: Any = None,
    censored: Any = None,
    row_weights: Any = None,
    missing: str = "refuse",
) -> Model:
    """A regression in lme4's notation, in float64. Printing it shows its priors.

    A formula is Python code, like the rest of your script. Never pass one that came from a file or
    from another person's input.

    Args:
        formula: Such as "y ~ x * g + s(t) + offset(log(n)) + (1 + x | subject)". In a list, the
            later ones predict the family's own parameters, as in "noise_scale ~ x".
        data: A DataFrame, a dict of columns, or a `tf.data.Dataset` of such dicts, which is
            streamed if large. Columns that are not used do not matter.
        family: "gaussian", "student", "lognormal", "gamma", "weibull", "beta", "bernoulli",
            "binomial", "poisson", "negative_binomial", "zero_inflated_poisson", "ordinal" or
            "categorical".
        priors: TFP distributions by the names of parameters, or of single coefficients, as in
            "coefficients[x]". The defaults are weak, and scale with the data.
        trials: For "binomial": a column's name, a number, or one number a row.
        censored: A column's name or an array, as for `Model`.
        row_weights: A column's name or an array, as for `Model`.
        missing: "drop" leaves out the rows that have a missing value, and says how many.
    """
    formulas = [formula] if isinstance(formula, str) else formula
    if not (
        isinstance(formulas, list | tuple)
        and formulas
        and all(isinstance(k, str) for k in formulas)
    ):
        raise ModelError(
            f'formula must be text, such as "y ~ x", or a list of such, not {formula!r}.'
        )
    if RESPONSES[options.choice("family", family, RESPONSES)].has_trials != (trials is not None):
        raise ModelError('trials and family="binomial" go together. Pass both, or neither.')
    drops = options.choice("missing", missing, ("refuse", "drop")) == "drop"
    # Only the variables that are named, so that the caller's others can be freed.
    scope, words = capture_context(1) or {}, re.findall(r"\w+", " ".join(formulas))
    context = {word: scope[word] for word in words if word in scope}
    spec = Specification(
        [*formulas], family, priors, _beside(trials, censored, row_weights), drops, context
    )
    return Regression(spec, data)


def _beside(trials: Any, censored: Any, row_weights: Any) -> dict[str, Any]:
    given = {"trials": trials, "censored": censored, "row_weights": row_weights}
    return {name: value for name, value in given.items() if value is not None}


class Regression(ReadyMadeModel):
    _problem: RegressionProblem

    def __init__(self, spec: Specification, data: Any) -> None:
        def open_among(replicas: Replicas) -> RegressionProblem:
            return RegressionProblem(
                spec, open_table(spec, data, replicas) if is_stream(data) else data
            )

        super().__init__(now_or_later(data, open_among))
        self._spec = spec

    def with_data(  # type: ignore[override]
        self, data: Any, *, trials: Any = None, censored: Any = None, row_weights: Any = None
    ) -> Self:
        """The same formulas on another table, with its own levels and default priors."""
        beside = self._spec.beside | _beside(trials, censored, row_weights)
        return type(self)(self._spec._replace(beside=beside), data)

    def __repr__(self) -> str:
        problem = self._problem
        priors = [f"  {name} ~ {text}" for name, text in problem.priors_in_words().items()]
        if (hidden := len(priors) - _PRIORS_SHOWN) > 0:
            priors[_PRIORS_SHOWN // 2 : -_PRIORS_SHOWN // 2] = [f"  ... and {hidden:,} more"]
        formulas, family = "; ".join(problem.spec.formulas), problem.spec.family
        title = f"Regression({formulas}: {family}, {problem.num_rows:,} rows)"
        return "\n".join([title, *priors])
