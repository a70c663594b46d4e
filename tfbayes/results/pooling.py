"""`pool`: one posterior from the fits of several imputed tables."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from tfbayes.annotations import Values
from tfbayes.diagnostics.verdict import Diagnostics, Doubt, announce
from tfbayes.errors import ModelError
from tfbayes.results.base import Result, internals
from tfbayes.results.posterior import Posterior
from tfbayes.results.report import POOL, Report

_DRAWS_OF_EACH, _COMPARED_DRAWS = 2000, 4
# The most by which few tables may leave an sd short of what Rubin's rules give.
_MOST_SHORTFALL = 0.15


def pool(results: Iterable[Any]) -> Posterior:
    """One `Posterior` from fits of one model to several imputed tables, which count equally.

    It predicts. For what depends on the training rows, pool each fit's answer, as in
    `pool([fit.contrast("dose") for fit in fits])`. `info["missing_information"]` is the largest
    share of a parameter's variance that lies between the tables.

    Args:
        results: At least two, from any method, with the same parameters.
    """
    given = results.values() if isinstance(results, Mapping) else results
    fits = [*given] if isinstance(given, Iterable) else []
    if len(fits) < 2 or not all(isinstance(each, Result) for each in fits):
        raise ModelError("pool takes a list of at least two results, one for each imputed table.")
    reports = [internals(each)[0] for each in fits]
    for place, each in enumerate(reports):
        _require_alike(reports[0], each, place)
    draws = [internals(each)[1].equal_draws(_DRAWS_OF_EACH) for each in fits]
    count = min(len(next(iter(each.values()))) for each in draws)
    draws = [internals(each)[1].equal_draws(count) for each in fits]
    for each, own in zip(fits[1:], draws[1:], strict=True):
        _require_one_meaning(fits[0], each, {k: v[:_COMPARED_DRAWS] for k, v in own.items()})
    values = {name: np.stack([each[name] for each in draws]) for name in draws[0]}
    info, doubts = _between_tables(reports[0], values)
    for place, verdict in enumerate(each.diagnostics for each in reports):
        pairs = zip(verdict.codes, verdict.problems, strict=True)
        doubts += [Doubt(code, f"In result {place}: {text}") for code, text in pairs]  # type: ignore[arg-type]
    unchecked = dict.fromkeys(text for each in reports for text in each.diagnostics.unchecked)
    announce(verdict := Diagnostics(tuple(doubts), tuple(unchecked)))
    report = Report(POOL, reports[0].schema, None, None, info, verdict)
    if all(each.problem for each in reports):
        first = reports[0]
        report = replace(
            report, problem=first.problem, probe=first.probe, signature=first.signature
        )
    flat = {name: each.reshape(1, -1, *each.shape[2:]) for name, each in values.items()}
    return Posterior(report, flat, None, {}, "particles")


def _require_alike(first: Report, other: Report, place: int) -> None:
    if other.method == POOL:
        raise ModelError(f"Result {place} is pooled already. Pool all the tables' fits at once.")
    if other.problem and other.problem.kind == "network":
        raise ModelError(
            "The weights of networks cannot be pooled. Pool an answer of each, such as average(x)."
        )
    problems = (each.problem for each in (first, other) if each.problem)
    responses = {each.observations.names.response for each in problems if each.observations}
    if len(responses) > 1:
        raise ModelError(f"The results are of different responses, {sorted(responses)}.")
    if (ours := first.schema.labels()) != (theirs := other.schema.labels()):
        odd = sorted({*ours} ^ {*theirs})[:4] or "another order"
        raise ModelError(
            f"Result {place} does not have the parameters of the first: it differs in {odd}. Fit "
            "one model to each table, with the same categories."
        )


def _require_one_meaning(first: Result, other: Result, draws: Values) -> None:
    """The same parameters must give the same predictions under both models."""
    found, rows = [], None
    for report, fitted in map(internals, (first, other)):
        if not (report.problem and (predictor := report.problem.predictor)):
            return
        rows = predictor.own_rows() if rows is None else rows
        if rows is None:
            return
        found.append(predictor.mixture(fitted, draws, None, predictor.read(rows)).moments())
    tolerance = 1e-3 * np.sqrt(found[0].epistemic) + 1e-6 * np.abs(found[0].mean)
    if np.any(np.abs(found[0].mean - found[1].mean) > tolerance):
        raise ModelError(
            "The parameters mean different things in these fits, as under two links, or when "
            "scale(), poly() or a spline learns from an imputed column. Write such terms with "
            "fixed numbers, as in I((x - 50) / 10), or pool an answer of each fit, such as slope()."
        )


def _between_tables(report: Report, values: Values) -> tuple[dict[str, Any], list[Doubt]]:
    """Facts for `info`, and a doubt if the tables are too few for how much they differ."""
    columns = report.schema.to_columns(values).astype(float)
    count, between = len(columns), columns.mean(1).var(0, ddof=1)
    within = columns.var(1).mean(0) + 1e-300 + np.square(1e-12 * columns.mean((0, 1)))
    rubin = within + (1 + 1 / count) * between
    share = float(np.max(1 - within / rubin))
    info = {"num_tables": count, "missing_information": share}
    info["ess"] = 1 / (share / count + 1 / columns[..., 0].size)
    shortfalls = 1 - np.sqrt(1 - 2 * between / count / rubin)
    if not shortfalls.max() > _MOST_SHORTFALL:
        return info, []
    sentence = (
        f"{count} tables are too few for how much they differ: the sd of "
        f"{report.schema.label(shortfalls.argmax())} is about {shortfalls.max():.0%} too small. "
        "Impute at least 20."
    )
    return info, [Doubt("too_few_draws", sentence)]
