"""Choosing among the plots of a result, and gathering what each one shows."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tfbayes.assessment.loo import NUM_DRAWS
from tfbayes.diagnostics import statistics
from tfbayes.errors import ModelError
from tfbayes.prediction.predictor import Fitted, Predictor
from tfbayes.results.draws import DrawSet
from tfbayes.results.plots.check import check
from tfbayes.results.plots.components import components
from tfbayes.results.plots.effects import effects
from tfbayes.results.plots.forest import forest
from tfbayes.results.plots.impact import impact
from tfbayes.results.plots.pairs import pairs
from tfbayes.results.plots.request import Request
from tfbayes.results.plots.run import run
from tfbayes.results.plots.studies import studies
from tfbayes.results.report import Report

_IN_A_FOREST, _PAIRED = 50, 4
# The options that belong to one kind of plot.
_OWNERS = {"data": "effects", "sort": "forest", "population": "forest"}


class Plotted(NamedTuple):
    """A result's parts. Each is found only if a plot needs it."""

    report: Report
    draws: Callable[[], DrawSet]
    model: Callable[[], tuple[Predictor, Fitted]]
    quantiles: Callable[[np.ndarray, list[int]], np.ndarray]
    worth_showing: Callable[[int], list[int]]


def plot(result: Plotted, kind: str | None, request: Request, flags: dict[str, bool | None]) -> Any:
    for name, value in flags.items():
        if value is not None and kind != _OWNERS[name]:
            raise ModelError(f'{name} is an option of plot("{_OWNERS[name]}"). Leave it out.')
    if kind is None and request.names is None and "observed" in result.report.history:
        return impact(result.draws().flat()["pointwise"], result.report, request)
    if kind == "check":
        return check(*result.model(), request)
    if kind == "components":
        return components(*result.model(), request)
    if kind == "studies":
        return studies(*result.model(), request)
    if kind == "effects":
        return effects(*result.model(), request, bool(flags["data"]))
    if kind not in ("forest", "pairs"):
        return run(result.draws(), result.report, kind, request)
    schema, most = result.report.schema, _IN_A_FOREST if kind == "forest" else _PAIRED
    chosen = result.worth_showing(most) if request.names is None else schema.find(request.names)
    if kind == "pairs":
        rows = (draws := result.draws()).evenly(NUM_DRAWS)
        columns = schema.to_columns(draws.flat(rows))[:, chosen]
        is_divergent = draws.stats.get("diverging", np.zeros(draws.shape)).ravel()[rows]
        return pairs(columns, [*map(schema.label, chosen)], is_divergent.astype(bool), request)
    levels = _population_levels(result, chosen) if flags["population"] else {}

    def quantiles(probabilities: np.ndarray) -> np.ndarray:
        found = result.quantiles(probabilities, chosen)
        if levels:
            columns, places = (draws := result.draws()).columns, np.isin(chosen, [*levels])
            own = np.array(chosen)[places]
            sums = columns[..., own] + columns[..., [levels[index] for index in own]]
            found[:, places] = statistics.quantile(sums, draws.weights, probabilities)
        return found

    medians = result.quantiles(np.array([0.5]), [*levels.values()])[0] if levels else []
    centres = dict(zip(levels, medians, strict=True))
    return forest(schema, chosen, quantiles, centres, request, flags["sort"] is not False)


def _population_levels(result: Plotted, chosen: list[int]) -> dict[int, int]:
    """For each chosen column that is a group's effect, the column of its population's level."""
    schema, known = result.report.schema, result.model()[0].population_levels()
    columns = {label: schema.find(label)[0] for each in known.values() for label in each if label}
    located = {index: schema.locate(index) for index in chosen}
    labels = {index: known[name][at[-1]] for index, (name, at) in located.items() if name in known}
    if not any(labels.values()):
        raise ModelError(
            "population=True needs the effects of a regression's group among names, and a term "
            "that is in the formula outside the group too. Otherwise add them up with derive."
        )
    return {index: columns[label] for index, label in labels.items() if label}
