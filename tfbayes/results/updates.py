"""`update`, and the tables of the methods that carry it out. `methods/` fills them in."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple, Self

from tfbayes import options
from tfbayes.annotations import Nest
from tfbayes.errors import ModelError
from tfbayes.models.problem import Problem
from tfbayes.prediction.predictor import Predictor
from tfbayes.results.report import Report


class NewRows(NamedTuple):
    """The rows that `update` adds, as the user gave them."""

    x: Any
    y: Any = None
    row_weights: Any = None
    censored: Any = None
    trials: Any = None

    @property
    def extra_columns(self) -> dict[str, Any]:
        given = list(self._asdict().items())[2:]
        return {name: value for name, value in given if value is not None}


# By their names: the public methods, and functions of a result, `NewRows`, a seed and `progress`.
METHODS: dict[str, Callable[..., Any]] = {}
UPDATERS: dict[str, Callable[[Any, NewRows, Any, bool | None], Any]] = {}


class Updatable:
    _report: Report

    def update(
        self,
        x: Any,
        y: Any = None,
        *,
        row_weights: Any = None,
        censored: Any = None,
        trials: Any = None,
        seed: Any = None,
        progress: bool | None = None,
    ) -> Self:
        """The result with more rows added, under the same priors and encodings.

        A Laplace fit has their curvature added, and draws are reweighted and moved. Where that
        would not match a fit of all rows, one is made. `info["update"]` says which it was.

        Args:
            x: The new rows, as the model was given its own. For a formula, a table that has the
                response too, and then `y` is left out.
            row_weights: For the new rows, as in the model. So are `censored` and `trials`.
        """
        self._model("add rows")
        if (method := self._report.method) not in UPDATERS:
            raise ModelError(f"A result from {method} takes no more rows. Make it again with all.")
        if method in ("fit_laplace", "fit_vi") and hasattr(self, "draws"):
            raise ModelError("These are draws of a fit. Update the fit, and sample from that.")
        new = NewRows(x, y, row_weights, censored, trials)
        return UPDATERS[method](self, new, seed, options.flag("progress", progress))

    @abstractmethod
    def _model(self, action: str) -> tuple[Problem, Predictor]: ...


def as_update(result: Nest, before: Updatable, route: str) -> Nest:
    """The result as an update of `before`, whose method's options it keeps."""
    old, new = before._report, result._report  # noqa: SLF001 (its own module)
    info = new.info | {"update": route, "num_updates": old.info.get("num_updates", 0) + 1}
    return replace(result, _report=replace(new, info=info, options=old.options))
