"""The starting point: checking it, spreading chains around it, and measuring scales at it."""

import numpy as np
import tensorflow as tf

from tfbayes.annotations import Nest
from tfbayes.diagnostics.remedies import sentence
from tfbayes.errors import ModelError
from tfbayes.inference.core.evaluation import Evaluator
from tfbayes.models.probe import Probe, probe_points


def check_start(run: Evaluator, needed_by: str | None) -> tuple[np.ndarray, Probe]:
    """Find a start with a finite density, and return it with the problem's probe.

    `needed_by` names a method that must have a gradient. For others, `run.has_gradient` is cleared
    if there is no usable one.
    """
    problem, key = run.problem, ("start", run.has_gradient)
    start = run.cast(problem.memo.entries.get(key, problem.start))
    probe, gradient = _probe(run, start, needed_by)
    if not _is_usable(probe["log_prob"][0], gradient) and (found := _search(run)) is not None:
        start = problem.memo.get(key, lambda: found)
        probe, gradient = _probe(run, start, needed_by)
    if not np.isfinite(log_prob := probe["log_prob"][0]):
        fault = f"The log density is {log_prob} at the starting point, where"
        outside = f"If that is outside the support, {run.remedies.support}."
        inside = "If it is inside, a term underflows or overflows there."
        raise _no_start(run, f"{fault} {_culprits(run, start)}.", f"{outside} {inside}")
    if not _is_usable(log_prob, gradient):
        names = [run.layout.free.label(i) for i in np.flatnonzero(~np.isfinite(gradient))[:5]]
        if needed_by:
            fault = "The gradient of the log density is not finite at the starting point, for"
            advice = "Look for a kink or a boundary there, and check both branches of any tf.where."
            raise _no_start(run, f"{fault} {', '.join(map(repr, names))}.", advice)
        run.has_gradient = False
    return start, probe


def _probe(run: Evaluator, start: np.ndarray, needed_by: str | None) -> tuple[Probe, Nest]:
    """The probe, and the gradient at the start, which is 0 if the run goes without."""
    points = probe_points(start)
    missing = "it runs NumPy or SciPy code" if run.density.in_python else None
    if run.has_gradient and not missing:
        try:
            log_prob, gradients = run.evaluate_with_gradients(points)
            return {"points": points, "log_prob": log_prob}, gradients[0]
        except LookupError as error:
            missing = f"TensorFlow cannot differentiate it ({error})"
    if missing and needed_by:
        raise ModelError(
            f"{needed_by} needs the gradient of the log density, but {missing}. Write it in "
            "TensorFlow ops, or use metropolis_hastings or smc_sample, which need no gradient."
        )
    run.has_gradient = False
    return {"points": points, "log_prob": run.evaluate(points)}, 0.0


def _is_usable(log_prob: Nest, gradient: Nest) -> Nest:
    return np.isfinite(log_prob) & np.isfinite(np.atleast_1d(gradient)).all(axis=-1)


def _search(run: Evaluator) -> np.ndarray | None:
    """The most probable usable point in the first batch of fallback starts that has any."""
    for points in filter(len, run.problem.other_starts()):
        state = state_at(run, points)
        usable = _is_usable(state["log_prob"], state.get("gradient", 0.0))
        if usable.any():
            return state["position"][np.argmax(np.where(usable, state["log_prob"], -np.inf))]
    return None


def _no_start(run: Evaluator, fault: str, advice: str) -> ModelError:
    searched = next(run.problem.other_starts(), None) is not None
    tried = " No draw of the prior is any better." if searched else ""
    values = run.layout.constrain(tf.constant(run.cast(run.problem.start)))
    usual = f"{advice} {sentence(run.remedies.start)}."
    return ModelError(f"{fault}{tried} {run.problem.parameters.explain_start(values) or usual}")


def _culprits(run: Evaluator, start: np.ndarray) -> str:
    """Name the parameters whose change alone makes the density finite, or else all of them."""
    free, values = run.layout.free, run.constrain(start[None])
    blamed = []
    for name in list(free.shapes)[:20]:
        trials = np.tile(start, (6, 1))
        part = free.from_columns(trials)[name]
        constants = np.multiply.outer([0.5, 10, -10], np.ones_like(part[0]))
        part[:] = [np.abs(part[0]) + 1, part[0] + 0.5, part[0] - 1, *constants]
        if np.isfinite(run.evaluate(trials)).any():
            blamed.append(name)
    names = blamed or list(free.shapes)[:20]
    shown = {k: np.array2string(values[k][0], threshold=6, precision=4) for k in names}
    return ", ".join(f"'{name}' is {text.rstrip('.')}" for name, text in shown.items())


def spread_starts(
    run: Evaluator, start: np.ndarray, rng: np.random.Generator, count: int, radius: Nest
) -> dict[str, np.ndarray]:
    """A chain state with `count` points around the start. The first is the start itself."""
    offsets = rng.uniform(-1, 1, (count, run.dim)) * radius
    offsets[0] = 0
    for attempt in range(12):
        state = state_at(run, start + offsets)
        floor = state["log_prob"][0] - 50 - 2 * run.dim
        usable = _is_usable(state["log_prob"], state.get("gradient", 0.0))
        bad = ~(usable & (state["log_prob"] >= floor))
        if not bad.any():
            break
        offsets[bad] *= 0.2 if attempt < 10 else 0.0
    return state


def state_at(run: Evaluator, points: np.ndarray) -> dict[str, np.ndarray]:
    points = run.cast(points)
    if not run.has_gradient:
        return {"position": points, "log_prob": run.evaluate(points)}
    log_prob, gradient = run.evaluate_with_gradients(points)
    return {"position": points, "log_prob": log_prob, "gradient": gradient}


def axis_scales(run: Evaluator, point: np.ndarray) -> np.ndarray:
    """For each axis, about the distance over which the log density bends by one unit."""
    scales, centre = np.ones(run.dim), float(run.evaluate(point[None])[0])
    if run.dim > 2000:
        return scales
    unit = max(1.0, 100 * np.finfo(run.dtype.name).eps * abs(centre))
    for attempt in range(12):
        steps = np.diag(scales)
        changes = run.evaluate(np.concatenate([point + steps, point - steps])).reshape(2, -1)
        changes = changes.astype(np.float64) - centre
        finite = np.isfinite(changes)
        bend = np.abs(np.where(finite, changes, 0).sum(axis=0)) / unit
        factor = np.where(finite.any(axis=0), np.maximum(bend, 1e-4) ** -0.5, 0.1)
        factor = np.where(finite.all(axis=0), factor, np.minimum(factor, 1.0))
        if np.all(np.abs(np.log(factor)) < 0.7):
            break
        # Damped, since a wall that is steeper than a parabola would make this swing.
        scales *= np.clip(factor, 0.03, 30) ** (1 if attempt < 5 else 0.5)
    return scales
