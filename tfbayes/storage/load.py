"""Loading a saved result or a checkpoint, with the problem as it was when that was written."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from tfbayes.annotations import Stored
from tfbayes.errors import ModelError
from tfbayes.formulas.coordinates.layout import RegressionLayout
from tfbayes.inference.core.run import Resumption
from tfbayes.legacy import checkpoints as legacy_checkpoints
from tfbayes.legacy import readings as legacy_readings
from tfbayes.legacy import results as legacy_results
from tfbayes.models.parameters.distributions import is_distribution
from tfbayes.models.parameters.layout import Layout
from tfbayes.models.parameters.schema import Schema
from tfbayes.models.probe import has_density
from tfbayes.models.problem import Problem
from tfbayes.models.target import Target, as_problem
from tfbayes.networks.linearised.surrogate import Linearised
from tfbayes.results.approximation import Approximation
from tfbayes.results.posterior import Posterior
from tfbayes.results.report import Report
from tfbayes.results.surrogates import Surrogate
from tfbayes.runtime import archive
from tfbayes.runtime.checkpoints.folder import PARTIAL_FILE, RESULT_FILE, stored_identity
from tfbayes.runtime.checkpoints.identity import is_close, is_same
from tfbayes.runtime.replicas import Replicas

_JUDGED_DRAWS = 1000
_REMEDY = "Pass the model that the result came from."
_OF_UPDATES = " This one was updated, so make the model with all its rows, the new ones too."
_Result = Posterior | Approximation


def load(
    path: str | os.PathLike, model: Any = None, *, max_bytes: int = archive.MAX_BYTES
) -> Posterior | Approximation:
    """Read a result that `save` wrote, or the one in a checkpoint folder.

    Args:
        path: A file, or a checkpoint folder whose run finished or was stopped with Ctrl-C.
        model: The problem that the result came from, needed to predict. Another one is refused.
        max_bytes: A file that declares more than this, 64 GiB by default, is refused.
    """
    file = archive.local_path(path)
    if file.is_dir():
        found = [file / name for name in (RESULT_FILE, PARTIAL_FILE) if (file / name).exists()]
        if not found:
            raise ModelError(
                f"The folder {file} holds no result. If it is the checkpoint of an unfinished run, "
                "make the same call again to finish it."
            )
        file = found[0]
    return _read_result(file, model, max_bytes)


def _read_result(path: Path, model: Any, max_bytes: int = archive.MAX_BYTES) -> _Result:
    kind, content = archive.read(path, max_bytes)
    try:
        if kind not in ("posterior", "approximation"):
            raise ValueError(f"it holds a {kind!r}, not a result")
        return _restore(kind, legacy_results.upgraded(content), model)
    except ModelError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise archive.damaged(path, error) from error


def _as_learned(problem: Problem, learned: Stored) -> Problem | None:
    """The problem with a file's encodings, default priors and coordinates, if they fit it."""
    if not (learned and problem.restore) or is_same(learned, problem.learned):
        return problem
    try:
        return problem.restore(learned)
    except (LookupError, TypeError, ValueError):
        return None


def _restore(kind: str, content: Stored, model: Any) -> _Result:
    report = Report.restored(content)
    if model is None:
        return _build(kind, content, report)
    if not (signature := report.signature):
        raise ModelError("This result came from derive, and has no model. Load it without one.")
    problem = _as_problem(model, report.schema, signature["points"])
    if "values" not in signature:
        return _restore_old(kind, content, report, problem)
    as_stored = _as_learned(problem, signature["learned"])
    fault = _other_parameters((problem := as_stored or problem).layout.schema, report.schema)
    if (
        fault
        or not as_stored
        or not has_density(problem, signature["values"], signature["log_prob"])
    ):
        raise _mismatch(problem, fault, _OF_UPDATES * ("num_updates" in report.info))
    return _build(kind, content, replace(report, problem=problem))


def _restore_old(kind: str, content: Stored, report: Report, given: Problem) -> _Result:
    for reading in legacy_readings.earlier_readings(given):
        problem = reading.problem
        is_alike = not _other_parameters(problem.layout.schema, report.schema)
        if is_alike and legacy_results.matches(problem, report.signature):
            result = _build(kind, content, replace(report, problem=problem))
            if reading.faults:
                is_fit = isinstance(result, Approximation)
                draws = (result.sample(_JUDGED_DRAWS, seed=0) if is_fit else result).draws  # type: ignore[union-attr]
                reading.refuse_if_spoiled(report.schema.unpack(draws), "The file")
            return result
    fault = _other_parameters(given.layout.schema, report.schema)
    raise _mismatch(given, fault, legacy_readings.hint(given))


def _build(kind: str, content: Stored, report: Report) -> _Result:
    draws, schema = content["draws"], report.schema
    if kind == "posterior":
        stats, log_weights = content["sample_stats"], content["log_weights"]
        _check_draws(draws, schema, [*stats.values(), *[log_weights] * (log_weights is not None)])
        linearised = content["linearised"] and Linearised(**content["linearised"])
        return Posterior(report, draws, log_weights, stats, content["dependence"], linearised)
    surrogate = Surrogate.KINDS[content["family"]](**content["fit"])
    layout = _layout(content, report)
    if layout is None or draws is not None:
        _check_draws(draws, schema, [])
    moments = surrogate.moments()
    if layout and moments and any(each.shape != (layout.size,) for each in moments):
        raise ValueError("the fit does not have the declared size")
    return Approximation(report, surrogate, layout, draws, content["summary"])


def _layout(content: Stored, report: Report) -> Layout | None:
    """The coordinates of a fit: the model's if they are the same, and otherwise the file's."""
    problem, signature, stored = report.problem, report.signature, content["layout"]
    if problem and ("values" not in signature or _has_coordinates(problem.layout, signature)):
        return problem.layout
    if stored:
        return (RegressionLayout if "blocks" in stored else Layout).restored(report.schema, stored)
    if problem:
        raise ModelError(f"The model does not match the file: its constraints differ. {_REMEDY}")
    return None


def _has_coordinates(layout: Layout, signature: Stored) -> bool:
    if signature["points"].shape[1] != layout.size:
        return False
    found = layout.constrain(tf.constant(signature["points"].astype(layout.dtype.name)))
    return all(is_close(found[name].numpy(), each) for name, each in signature["values"].items())


def _as_problem(model: Any, schema: Schema, points: np.ndarray) -> Problem:
    """A bare function has no shapes of its own, so it takes the file's."""
    if is_distribution(model) or not callable(model):
        return as_problem(model)
    if points.shape[1] != schema.size:
        raise ModelError("The result has constraints. Pass its Target, not a bare function.")
    return as_problem(Target(model, schema.pack(schema.from_columns(points[0]))))


def _check_draws(draws: dict[str, np.ndarray], schema: Schema, by_draw: list[np.ndarray]) -> None:
    arrays = [*draws.values(), *by_draw]
    shapes = {name: value.shape[2:] for name, value in draws.items()}
    aligned = len({each.shape[:2] for each in arrays}) == 1 and arrays[0].ndim >= 2
    if shapes != schema.shapes or not aligned:
        raise ValueError("the draws do not have the declared shapes")


def _other_parameters(given: Schema, saved: Schema) -> str | None:
    for name in {**saved.shapes, **given.shapes}:
        old, new = (schema.shapes.get(name, "absent") for schema in (saved, given))
        # A file from a release that found fewer labels has none to compare.
        if name in saved.coordinates or name in saved.axes:
            old, new = (k.coordinates.get(name) or k.axes.get(name) or new for k in (saved, given))  # type: ignore[assignment]
        if old != new:
            return f"parameter '{name}' is {old} in the file and {new} in the model. {_REMEDY}"
    if (order := list(saved.shapes)) != list(given.shapes):
        return f"its parameters must be in the order {order}, not {list(given.shapes)}."
    return None


def _mismatch(problem: Problem, fault: str | None, hint: str = "") -> ModelError:
    fault = fault or (
        f"it has the parameters {', '.join(problem.layout.schema.shapes)}, but another log "
        f"density. Its data, prior, likelihood or constraints differ. {_REMEDY}"
    )
    return ModelError(f"The model does not match the file: {fault}{hint}")


def open_checkpoint(
    folder: str | os.PathLike | None, problem: Problem, replicas: Replicas
) -> Resumption:
    stored = stored_identity(folder, replicas)
    found = Resumption(problem, replicas, folder, stored, lambda path: _read_result(path, problem))
    if stored and "learned" not in stored:
        return legacy_checkpoints.resumed(found)
    return found._replace(problem=_as_learned(problem, stored.get("learned")) or problem)
