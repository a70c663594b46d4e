"""Tuning a network's result on its validation rows, and adding what they show to its verdict."""

from dataclasses import replace
from functools import partial
from typing import TypeVar

import numpy as np

from tfbayes.assessment import scores
from tfbayes.data.rows.nests import (
    some_rows,
)
from tfbayes.diagnostics.verdict import extended
from tfbayes.networks.heads import NOISE
from tfbayes.networks.network import BayesianNetwork
from tfbayes.networks.predictor import NetworkPredictor
from tfbayes.networks.validation import judge
from tfbayes.networks.validation.spread import TUNING_DRAWS, TUNING_ROWS, best_spread
from tfbayes.prediction.adjusted import Calibration
from tfbayes.prediction.joined import over_replicas
from tfbayes.results.base import Result, internals
from tfbayes.runtime.replicas import Replicas

AnyResult = TypeVar("AnyResult", bound=Result)


def calibrated(
    result: AnyResult,
    network: BayesianNetwork,
    spread: float | None = None,
    replicas: Replicas | None = None,
) -> AnyResult:
    """`spread` is given if the method has tuned it already."""
    if network.validation is None:
        return result
    inside, head = internals(result), network.head
    spread = spread or _tune_on_draws(network, inside.fitted.equal_draws(TUNING_DRAWS))
    y = network.validation["y"].numpy()
    fitted = inside.fitted._replace(calibration=Calibration(spread, np.zeros(0)))
    forecast = partial(NetworkPredictor(network.observations, network).on_own_scale, fitted)
    moments = over_replicas(network.validation["x"], forecast, replicas or Replicas()).moments()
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


def _tune_on_draws(network: BayesianNetwork, draws: dict[str, np.ndarray]) -> float:
    rows = some_rows(network.validation, TUNING_ROWS)
    each = [dict(zip(draws, values, strict=True)) for values in zip(*draws.values(), strict=True)]
    outputs = np.stack([network.all_outputs(one, rows["x"]) for one in each], -1)
    noise = network.noise_scale
    if NOISE in draws:
        noise = np.sqrt(np.square(draws[NOISE], dtype=float).mean(0))
    return best_spread(network.head, outputs, noise, rows["y"].numpy()).spread
