"""The importer of unfinished format 1 checkpoints. It is frozen: it calls no tuning code.

Such a folder is a journal. Its `piece-*.npz` files hold entries, each with a `stage` (its `index`,
`kernel` and `steps`), the steps `done` in it, the `state` after them, and their `records`. The
tuning itself was never stored, so chains are tuned again from their stored positions.
"""

import itertools
from pathlib import Path

import numpy as np

from tfbayes.annotations import Stored
from tfbayes.errors import ModelError
from tfbayes.runtime import archive
from tfbayes.runtime.block import join_records, num_rows
from tfbayes.runtime.checkpoints.snapshot import Snapshot, StageProgress
from tfbayes.runtime.replicas import Replicas

SCHEDULE = "format 1"
_GRADIENT_KERNELS = ("chees", "nuts")
# The columns of a state's `counts`, for gradient kernels and for Metropolis.
_GRADIENT_COUNTS = ("acceptance", "gradients", "divergences", "invalid", "cut_off")
_METROPOLIS_COUNTS = ("accepted", "invalid")

Frame = tuple[np.ndarray, np.ndarray]


def read(folder: Path, replicas: Replicas, settings: dict[str, Stored]) -> Snapshot | None:
    """The journal in `folder` as a snapshot, or None if there is none. No file is changed."""
    if not (stages := _stages(folder, replicas)):
        return None
    last = stages[-1]
    if last.stage["kernel"] == "vi":
        # A network may have been trained first, with fewer parameters than a family has.
        size = last.state["parameters"].shape
        fitted = [each for each in stages if each.state["parameters"].shape == size]
        return Snapshot("fitting", SCHEDULE, {"stages": fitted}, {}, last.stage["index"])
    return Snapshot("warm-up", SCHEDULE, *_chains(stages, settings), last.stage["index"])


def _stages(folder: Path, replicas: Replicas) -> list[StageProgress]:
    def entries(index: int) -> list[dict[str, Stored]]:
        path = folder / f"piece-{index:06d}.npz"
        remedy = f"To go on from before it, delete {path.name} and all later pieces."
        return archive.read_kind(path, "piece", remedy)["entries"]

    counts = replicas.share(np.array([len(list(folder.glob("piece-*.npz")))]))
    if counts.max() > counts.min() + 2:
        raise ModelError(
            f"The workers' checkpoints hold {counts.ravel().astype(int).tolist()} pieces, so some "
            f"are lost. Copy the fullest worker's files to the others; this one's are in {folder}."
        )
    pieces = [entries(index) for index in range(int(counts.min()))]
    if pieces:  # Ctrl-C can end the workers' last pieces at different steps.
        last = pieces[-1][-1]
        ends = replicas.share(np.array([last["stage"]["index"], last["done"]]))
        pieces = pieces[:-1] if (ends != ends[0]).any() else pieces
    stages = []
    for stage, group in itertools.groupby(itertools.chain(*pieces), lambda each: each["stage"]):
        *earlier, end = group
        records = join_records([each["records"] for each in (*earlier, end)])
        stages.append(StageProgress(stage, end["done"], end["state"], [records]))
    return stages


def _chains(stages: list[StageProgress], settings: dict[str, Stored]) -> tuple[dict, dict]:
    """The last positions and, for a run that was sampling, its draws and their counters."""
    last = stages[-1]
    if "position" not in last.state:  # It was still weighing a proposal's trial draws.
        return {}, {}
    content: dict[str, Stored] = {"positions": last.state["position"]}
    is_gradient = last.stage["kernel"] in _GRADIENT_KERNELS
    attempts = _attempts(stages) if is_gradient else _metropolis_attempts(stages, settings)
    kept = join_records([each.records[0] for each in attempts[-1]]) if attempts else {}
    if not num_rows(kept):
        return content, {}
    names = _GRADIENT_COUNTS if is_gradient else _METROPOLIS_COUNTS
    content["inherited"] = {
        "positions": last.state["position"],
        "counts": dict(zip(names, last.state["counts"].T, strict=True)),
        "steps": sum(each.done for each in attempts[-1]),
        "retries": len(attempts) - 1,
        "move": last.stage["kernel"] if is_gradient else None,
    }
    return content, kept


def _attempts(stages: list[StageProgress]) -> list[list[StageProgress]]:
    """The sampling stages by attempt: they lack `log_length`, and each retry had new steps."""
    chains = (each for each in stages if each.stage["kernel"] in _GRADIENT_KERNELS)
    sampling = (each for each in chains if "log_length" not in each.records[0])
    groups = itertools.groupby(sampling, lambda each: each.state["log_step"].tobytes())
    return [list(group) for _, group in groups]


def _metropolis_attempts(stages: list[StageProgress], settings: dict[str, Stored]) -> list[list]:
    """The sampling stages of Metropolis: one attempt, after a warm-up of known length."""
    chains = [each for each in stages if "counts" in each.state]
    num_warmup, is_tuned = settings["num_warmup"], "log_step" in chains[-1].state
    if num_warmup is None:
        dim = chains[-1].state["position"].shape[1]
        num_warmup = min(1000 + 400 * dim, 40_000) if is_tuned else 1000
    ends = np.cumsum([each.stage["steps"] for each in chains])
    sampling = [each for each, end in zip(chains, ends, strict=True) if end > num_warmup]
    return [sampling] if sampling else []


def variational_frames(stages: list[StageProgress], first: Frame) -> list[Frame]:
    """The location and scale in whose coordinates each stage of a Gaussian fit moved.

    A stage began in the last one's frame, or in one centred on its last or its mean parameters.
    The recorded means and sds of its first and last steps show which.
    """
    frames, steps_averaged = [first], 0
    for before, stage in itertools.pairwise(stages):
        steps_averaged += before.done
        state, frame = before.state, frames[-1]
        centres = state["parameters"][0], state["total"][0] / steps_averaged
        candidates = [_moved(frame, centres[0]), _moved(frame, centres[1]), frame]
        rows = stage.records[0]["row"][:, 0, 1:]
        starts = [*candidates[:2], candidates[0]]
        ends = [_moved(each, stage.state["parameters"][0]) for each in candidates]
        errors = [_gap(a, rows[0]) + _gap(b, rows[-1]) for a, b in zip(starts, ends, strict=True)]
        frames.append(candidates[int(np.argmin(errors))])
        steps_averaged *= frames[-1] is frame
    return frames


def _moved(frame: Frame, parameters: np.ndarray) -> Frame:
    (loc, scale), dim = frame, len(frame[0])
    shift, sd = parameters[:dim], np.exp(parameters[dim : 2 * dim], dtype=np.float64)
    if scale.ndim == 1:
        return loc + scale * shift, scale * sd
    mixing = np.tril(parameters[2 * dim :].reshape(dim, dim), -1) / np.sqrt(dim) + np.eye(dim)
    return loc + scale @ shift, scale @ (sd[:, None] * mixing)


def _gap(frame: Frame, row: np.ndarray) -> float:
    (loc, scale), (means, sds) = frame, row.reshape(2, -1)
    sd = scale if scale.ndim == 1 else np.linalg.norm(scale, axis=1)
    return float(np.sum((np.abs(loc[: len(sds)] - means) + np.abs(sd[: len(sds)] - sds)) / sds))
