"""Recognising a problem again: by a digest of its data, and by its density at a few points."""

import hashlib

import numpy as np
import tensorflow as tf

from tfbayes.annotations import Stored, Values
from tfbayes.models.problem import Problem
from tfbayes.runtime.checkpoints.identity import is_close
from tfbayes.runtime.compiled.program import map_rows, to_numpy

# Two flat `points`, and the `log_prob` of the flat density at them.
Probe = dict[str, np.ndarray]


def data_digest(problem: Problem) -> str:
    def digest() -> str:
        total = hashlib.sha256()
        for part in tf.nest.flatten(problem.fingerprint):
            content = tf.io.serialize_tensor(part) if part.dtype == tf.string else None
            total.update(f"{part.shape}{part.dtype.name}".encode())
            total.update(part.numpy().tobytes() if content is None else content.numpy())
        return total.hexdigest()

    return problem.memo.get("digest", digest)


def probe_points(start: np.ndarray) -> np.ndarray:
    """The flat points at which a problem is recognised. Checkpoints store only the first."""
    return np.array([start, start + 0.1 * np.cos(np.arange(len(start)))], start.dtype)


def log_prob_at(problem: Problem, points: np.ndarray) -> np.ndarray:
    """The flat log density at a few points, without the cost of compiling."""
    program = problem.cache.program(("probe", problem.data_shapes), problem.density().values, False)
    points = points.astype(problem.dtype.as_numpy_dtype)
    return np.concatenate([program(point[None], problem.probe_data).numpy() for point in points])


def signature(problem: Problem, probe: Probe) -> Stored:
    """The probe that a file stores to recognise its model. `log_prob` has no Jacobian."""
    values, log_det = problem.layout.constrain_with_log_det(tf.constant(probe["points"]))
    constrained = {"values": to_numpy(values), "log_prob": probe["log_prob"] - log_det.numpy()}
    return {"points": probe["points"], **constrained, "learned": problem.learned}


def has_density(problem: Problem, values: Values, log_prob: np.ndarray) -> bool:
    """Whether the problem has this log density at these constrained points."""
    tensors = {name: tf.constant(value, problem.dtype) for name, value in values.items()}
    return is_close(problem.density().constrained(tensors, problem.probe_data), log_prob)


def constrained_log_prob(problem: Problem, grid: np.ndarray) -> np.ndarray:
    """The user's own log density along `grid`, for a problem with one value. -inf outside."""
    layout = problem.layout
    values = layout.schema.from_columns(grid[:, None].astype(layout.dtype.as_numpy_dtype))
    flat = layout.unconstrain({name: tf.constant(value) for name, value in values.items()})
    program = problem.cache.program(("probe", problem.data_shapes), problem.density().values, False)
    size = int(np.clip(2**24 // problem.density().cost, 1, len(grid)))
    log_prob = map_rows(program, flat.numpy(), size, problem.data) - layout.log_det(flat).numpy()
    return np.where(np.isfinite(log_prob), log_prob, -np.inf)
