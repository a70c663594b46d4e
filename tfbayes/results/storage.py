"""Loading saved results."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from tfbayes.errors import ModelError
from tfbayes.models.layout import Schema
from tfbayes.models.probe import check_probe
from tfbayes.models.target import Target, as_target
from tfbayes.results import linearised  # noqa: F401 (it registers its kind of surrogate)
from tfbayes.results.approximation import Approximation
from tfbayes.results.base import Report
from tfbayes.results.constraints import restore_layout
from tfbayes.results.posterior import Posterior
from tfbayes.results.records import Diagnostics, Estimate
from tfbayes.results.surrogates import Surrogate
from tfbayes.runtime import archive
from tfbayes.runtime.checkpoint import PARTIAL_FILE, RESULT_FILE


def load(
    path: str | os.PathLike, model: Any = None, *, max_bytes: int = archive.MAX_BYTES
) -> Posterior | Approximation:
    """Read a result that `save` wrote, or the one in a checkpoint folder.

    Args:
        path: A file, or a checkpoint folder whose run finished or was stopped with Ctrl-C.
        model: The problem that the result came from, needed to predict. Another one is refused.
        max_bytes: A file that declares more than this, 64 GiB by default, is refused.
    """
    path = _result_file(Path(path))
    kind, content = archive.read(path, max_bytes)
    target = None if model is None else as_target(model)
    try:
        return _restore(kind, content, target)
    except ModelError:
        raise
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise archive.damaged(path, error) from error


def _result_file(path: Path) -> Path:
    if not path.is_dir():
        return path
    for name in (RESULT_FILE, PARTIAL_FILE):
        if (path / name).exists():
            return path / name
    raise ModelError(
        f"The folder {path} holds no result. If it is the checkpoint of an unfinished run, make "
        "the same call again to finish it."
    )


def _restore(kind: str, content: dict[str, Any], target: Target | None) -> Any:
    if kind not in ("posterior", "approximation"):
        raise ValueError(f"it holds a {kind!r}, not a result")
    stored = content["schema"]
    shapes = {name: tuple(shape) for name, shape in stored["shapes"].items()}
    schema = Schema(shapes, stored["lone"], stored["coordinates"])
    if target is not None:
        _check_schema(schema, target._layout.schema)
        check_probe(target, content["probe"])
    diagnostics = Diagnostics(tuple(content["problems"]))
    evidence = content["log_evidence"]
    report = Report(
        content["method"],
        schema,
        target,
        content["probe"],
        content["info"],
        diagnostics,
        evidence and Estimate(*map(np.float64, evidence), diagnostics),
        content["history"],
    )
    draws = content["draws"]
    if draws is not None and {name: value.shape[2:] for name, value in draws.items()} != shapes:
        raise ValueError("the draws do not have the declared shapes")
    if kind == "posterior":
        stats, dependence = content["sample_stats"], content["dependence"]
        return Posterior(report, draws, content["log_weights"], stats, dependence)
    surrogate = Surrogate.KINDS[content["family"]](**content["fit"])
    layout = (
        target._layout
        if target
        else content["layout"] and restore_layout(schema, content["layout"])
    )
    return Approximation(report, surrogate, layout, draws)


def _check_schema(saved: Schema, given: Schema) -> None:
    for name in {**saved.shapes, **given.shapes}:
        old, new = (
            schema.coordinates.get(name, schema.shapes.get(name, "absent"))
            for schema in (saved, given)
        )
        if old != new:
            raise ModelError(
                f"The model does not match the file: parameter '{name}' is {old} in the file and "
                f"{new} in the model. Pass the model that the result came from."
            )
    if list(saved.shapes) != list(given.shapes):
        raise ModelError(
            f"The model does not match the file: its parameters must be in the order "
            f"{list(saved.shapes)}, not {list(given.shapes)}."
        )
