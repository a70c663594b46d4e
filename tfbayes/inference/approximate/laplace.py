"""Laplace's approximation: a Gaussian at the mode, with the curvature there."""

import numpy as np

from tfbayes.diagnostics.remedies import sentence
from tfbayes.errors import InferenceError
from tfbayes.inference.approximate.fit_check import check_fit
from tfbayes.inference.approximate.mode import Mode, find_mode
from tfbayes.inference.core.run import Run
from tfbayes.results.approximation import Approximation
from tfbayes.runtime.memory import require_memory

_MAX_AUTOMATIC_FULL = 2000
_FAULTS = {
    "saddle": "The search stopped at a saddle or a minimum, not a mode: the log density curves "
    "upwards along {names}. {start}; if there are several modes, use smc_sample.",
    "flat": "The log density is flat along {names}, so it has no curvature to fit. Give those "
    "parameters a prior, remove one that is redundant, or use sample.",
    "unbounded": "No mode was found: the log density keeps rising, or is not smooth, along "
    "{names}. Give every parameter a proper prior, non-centre a hierarchy, or use sample.",
}


def gaussian_at_mode(run: Run, curvature: str) -> Approximation:
    if curvature == "auto":
        curvature = "full" if run.dim <= _MAX_AUTOMATIC_FULL else "diagonal"
    if curvature == "full":
        what = f"A full curvature matrix for {run.dim:,} parameters"
        require_memory(64.0 * run.dim**2, what, 'Use curvature="diagonal".')
    mode = _check_curvature(run, find_mode(run, dense=curvature == "full"))
    if mode.fault:
        words = {"names": _names_along_fault(run, mode), "start": sentence(run.remedies.start)}
        raise InferenceError(_FAULTS[mode.fault].format(**words))
    return approximation_at(run, mode, curvature)


def approximation_at(run: Run, mode: Mode, curvature: str) -> Approximation:
    """The result for a mode that has been found, checked by importance weights."""
    gaussian = mode.gaussian
    value = mode.log_prob - float(gaussian.log_prob(gaussian.loc[None])[0])
    check = check_fit(run, gaussian, "Use sample, or fit_vi with a richer family.")
    error = np.hypot(check.evidence[0] - value, check.evidence[1]) if check.evidence else np.inf
    values = {name: value[0] for name, value in run.constrain(run.cast([gaussian.loc])).items()}
    info = check.info | {"curvature": curvature, "mode": run.layout.schema.pack(values)}
    info["num_gradients"] = run.num_gradients
    report = run.report(check.doubts, info, (value, error), draws=check.draws)
    return Approximation(report, gaussian, run.layout)


def _check_curvature(run: Run, mode: Mode) -> Mode:
    """Catch a curvature that is only rounding: one sd out, the log density must fall by ~1/2."""
    gaussian = mode.gaussian
    if mode.fault or run.dim > _MAX_AUTOMATIC_FULL:
        return mode
    steps = gaussian.stretch(np.eye(run.dim))
    sides = run.evaluate(gaussian.loc + np.concatenate([steps, -steps])).reshape(2, -1)
    fall = mode.log_prob - np.where(np.isnan(sides), -np.inf, sides).max(axis=0)
    odd = np.flatnonzero(~((np.abs(fall) > 0.01) & (fall < 25)))
    return Mode(gaussian, mode.log_prob, "flat", steps[odd[0]]) if odd.size else mode


def _names_along_fault(run: Run, mode: Mode) -> str:
    size = np.abs(np.nan_to_num(np.asarray(mode.direction) / mode.gaussian.sd))
    largest = np.flatnonzero(size >= 0.3 * size.max())[:6]
    return ", ".join(repr(run.layout.free.label(index)) for index in largest)
