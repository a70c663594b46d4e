"""Tuning a network's result on its validation rows, and adding what they show to its verdict."""

from dataclasses import replace
from typing import TypeVar

import numpy as np

from tfbayes.diagnostics.verdict import extended
from tfbayes.models.row_problem import some_rows
from tfbayes.networks.problem import NOISE, NetworkProblem
from tfbayes.networks.validation import judge
from tfbayes.networks.validation.spread import TUNING_DRAWS, TUNING_ROWS, best_spread
from tfbayes.prediction import scores
from tfbayes.prediction.adjusted import Calibration
from tfbayes.prediction.joined import over_replicas
from tfbayes.results.base import Result, internals
from tfbayes.runtime.replicas import Replicas

Outcome = TypeVar("Outcome", bound=Result)


def calibrated(
    result: Outcome,
    problem: NetworkProblem,
    spread: float | None = None,
    replicas: Replicas | None = None,
) -> Outcome:
    """`spread` is given if the method has tuned it already."""
    if problem.validation is None:
        return result
    inside, head = internals(result), problem.head
    spread = spread or _tune_on_draws(problem, inside.draws_for_prediction(TUNING_DRAWS))
    y = problem.validation["y"].numpy()
    at_spread = problem.with_spread(spread)
    moments = over_replicas(
        problem.validation["x"],
        lambda x: inside.forecast(at_spread, x, None),
        replicas or Replicas(),
    ).moments()
    if head.is_classifier:
        shares, classes = scores.by_class(moments.mean, y)
        own = shares[np.arange(len(classes)), classes]
        errors, doubts = 1 - own, judge.of_classes(shares, classes)
        facts = {"temperature": spread, "validation_log_prob": np.log(own + 1e-30).mean()}
    else:
        seen = ~np.isnan(y)
        errors = ((y - moments.mean) / np.sqrt(moments.epistemic + moments.aleatoric))[seen]
        doubts = judge.of_numbers(head, errors, moments.mean[seen], y[seen])
        facts = {"noise_factor": spread}
    report = inside.report
    info = report.info | {name: float(value) for name, value in facts.items()}
    if NOISE in info:
        info[NOISE] = info[NOISE] * spread
    calibration = Calibration(spread, np.sort(np.abs(errors)))
    diagnostics = extended(report.diagnostics, doubts)
    return inside.with_report(
        replace(report, info=info, diagnostics=diagnostics, calibration=calibration)
    )


def _tune_on_draws(problem: NetworkProblem, draws: dict[str, np.ndarray]) -> float:
    rows, constants = some_rows(problem.validation, TUNING_ROWS), problem.data["constants"]
    each = [dict(zip(draws, values, strict=True)) for values in zip(*draws.values(), strict=True)]
    outputs = np.stack([problem.all_outputs(one, rows["x"], constants) for one in each], -1)
    noise = problem.noise_scale
    if NOISE in draws:
        noise = np.sqrt(np.square(draws[NOISE], dtype=float).mean(0))
    return best_spread(problem.head, outputs, noise, rows["y"].numpy()).spread
