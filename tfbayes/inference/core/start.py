"""The starting point: checking it, spreading chains around it, and measuring scales at it."""

from typing import TYPE_CHECKING, Any

import numpy as np

from tfbayes.diagnostics.remedies import sentence
from tfbayes.errors import ModelError
from tfbayes.inference.core.resumption import probe_points

if TYPE_CHECKING:
    from tfbayes.inference.core.run import Run


def check_start(run: "Run", needs_gradient: bool) -> dict[str, np.ndarray]:
    """Settle `run.start` where the density is finite, with a gradient if one is needed.

    Returns the problem's probe: two flat points, and the log density at them.
    """
    problem, wants_gradient = run.problem, run.has_gradient
    run.start = run.cast(problem.found.get(("start", wants_gradient), problem.start))
    probe, gradient = _probe(run, needs_gradient)
    if not _is_usable(probe["log_prob"][0], gradient) and (found := _search(run)) is not None:
        run.start = problem.found["start", wants_gradient] = found
        probe, gradient = _probe(run, needs_gradient)
    if not np.isfinite(log_prob := probe["log_prob"][0]):
        raise _no_start(
            run,
            f"The log density is {log_prob} at the starting point, where {_culprits(run)}.",
            f"If that is outside the support, {run.remedies.support}. If it is inside, a term "
            "underflows or overflows there.",
        )
    if not _is_usable(log_prob, gradient):
        names = [run.layout.free.label(i) for i in np.flatnonzero(~np.isfinite(gradient))[:5]]
        if needs_gradient:
            raise _no_start(
                run,
                "The gradient of the log density is not finite at the starting point, for "
                f"{', '.join(map(repr, names))}.",
                "Look for a kink or a boundary there, and check both branches of any tf.where.",
            )
        run.has_gradient = False
    return probe


def _probe(run: "Run", needs_gradient: bool) -> tuple[dict[str, np.ndarray], Any]:
    """The probe, and the gradient at the start, which is 0 if the run goes without."""
    points = probe_points(run.start)
    missing = "it runs NumPy or SciPy code" if run.density.in_python else None
    if run.has_gradient and not missing:
        try:
            log_prob, gradients = run.evaluate_with_gradients(points)
            return {"points": points, "log_prob": log_prob}, gradients[0]
        except LookupError as error:
            missing = f"TensorFlow cannot differentiate it ({error})"
    if missing and needs_gradient:
        raise ModelError(
            f"{run.method} needs the gradient of the log density, but {missing}. Write it in "
            "TensorFlow ops, or use metropolis_hastings or smc_sample, which need no gradient."
        )
    run.has_gradient = False
    return {"points": points, "log_prob": run.evaluate(points)}, 0.0


def _is_usable(log_prob: Any, gradient: Any) -> Any:
    return np.isfinite(log_prob) & np.isfinite(np.atleast_1d(gradient)).all(axis=-1)


def _search(run: "Run") -> np.ndarray | None:
    """The most probable usable point, in the first batch of the problem's others that has one."""
    for points in filter(len, run.problem.other_starts()):
        state = state_at(run, points)
        usable = _is_usable(state["log_prob"], state.get("gradient", 0.0))
        if usable.any():
            return state["position"][np.argmax(np.where(usable, state["log_prob"], -np.inf))]
    return None


def _no_start(run: "Run", fault: str, advice: str) -> ModelError:
    searched = next(run.problem.other_starts(), None) is not None
    tried = " No draw of the prior is any better." if searched else ""
    cause = run.problem.explain_start() or f"{advice} {sentence(run.remedies.start)}."
    return ModelError(f"{fault}{tried} {cause}")


def _culprits(run: "Run") -> str:
    """The parameters that can each mend the density by moving alone, or else all of them."""
    free, values = run.layout.free, run.constrain(run.start[None])
    blamed = []
    for name in list(free.shapes)[:20]:
        trials = np.tile(run.start, (6, 1))
        part = free.from_columns(trials)[name]
        part[:] = [
            np.abs(part[0]) + 1,
            part[0] + 0.5,
            part[0] - 1,
            *np.multiply.outer([0.5, 10, -10], np.ones_like(part[0])),
        ]
        if np.isfinite(run.evaluate(trials)).any():
            blamed.append(name)
    return ", ".join(
        f"'{name}' is {np.array2string(values[name][0], threshold=6, precision=4).rstrip('.')}"
        for name in blamed or list(free.shapes)[:20]
    )


def spread_starts(run: "Run", count: int, radius: Any) -> dict[str, np.ndarray]:
    """A chain state with `count` points around the start. The first is the start itself."""
    offsets = run.rng.uniform(-1, 1, (count, run.dim)) * radius
    offsets[0] = 0
    for attempt in range(12):
        state = state_at(run, run.start + offsets)
        floor = state["log_prob"][0] - 50 - 2 * run.dim
        bad = ~(np.isfinite(state["log_prob"]) & (state["log_prob"] >= floor))
        if run.has_gradient:
            bad |= ~np.isfinite(state["gradient"]).all(axis=1)
        if not bad.any():
            break
        offsets[bad] *= 0.2 if attempt < 10 else 0.0
    return state


def state_at(run: "Run", points: np.ndarray) -> dict[str, np.ndarray]:
    points = run.cast(points)
    if not run.has_gradient:
        return {"position": points, "log_prob": run.evaluate(points)}
    log_prob, gradient = run.evaluate_with_gradients(points)
    return {"position": points, "log_prob": log_prob, "gradient": gradient}


def axis_scales(run: "Run", point: np.ndarray) -> np.ndarray:
    """For each axis, about the distance over which the log density bends by one unit."""
    scales, centre = np.ones(run.dim), float(run.evaluate(point[None])[0])
    if run.dim > 2000:
        return scales
    unit = max(1.0, 100 * np.finfo(run.start.dtype).eps * abs(centre))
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
