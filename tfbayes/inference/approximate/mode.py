"""Finding the posterior's mode and the Hessian there, on the host."""

from typing import NamedTuple

import numpy as np
import scipy.optimize

from tfbayes.inference.core.run import Run
from tfbayes.inference.core.start import axis_scales
from tfbayes.results.surrogates import Gaussian

_ROUNDS = 12
_PROBES = 32
# For whitened gradients summed over parts of the rows, whose rounding would prolong the search.
_SUMMED_GRADIENT_TOLERANCE = 5e-3


class Mode(NamedTuple):
    """A Gaussian at a mode. A failed search has a `fault`: "saddle", "flat" or "unbounded"."""

    gaussian: Gaussian
    log_prob: float
    fault: str | None = None
    direction: np.ndarray | None = None


def find_mode(run: Run, dense: bool = True) -> Mode:
    """Alternate L-BFGS with whitening by the Hessian, or by its diagonal, until both agree."""
    if run.problem.is_streamed:  # Every evaluation is a pass, so get as near as a sample allows.
        with run.on_sample():
            rough = _search(run, dense, None)
        return _search(run, dense, None if rough.fault else rough.gaussian)
    return _search(run, dense, None)


def difference_width(run: Run) -> float:
    """In sds: wide enough to outweigh rounding, and more so for a second difference."""
    return (1e-3 if run.dtype.size == 8 else 0.05) * (1 if run.has_gradient else 4)


def _search(run: Run, dense: bool, guess: Gaussian | None) -> Mode:
    point = run.best_start.astype(np.float64)
    width = difference_width(run)
    frame = guess or Gaussian(point, axis_scales(run, point))
    log_prob, fault, direction = -np.inf, "unbounded", None
    run.progress.begin("finding the mode", _ROUNDS, "round")
    for attempt in range(_ROUNDS):
        point = _maximise(run, frame, width)
        before, log_prob = log_prob, float(run.evaluate(point[None])[0])
        frame = Gaussian(point, frame.scale if attempt or guess else axis_scales(run, point))
        gradient = whitened_gradients(run, frame, np.zeros((1, run.dim)), width)[1][0]
        curvatures, axes = _curvatures(run, frame, width, dense)
        run.progress.advance(1)
        if not (np.isfinite(curvatures).all() and np.isfinite(gradient).all()):
            return Mode(frame, log_prob, "unbounded", frame.stretch(np.ones(run.dim)))
        weakest = np.argmin(curvatures)
        direction = frame.stretch(axes[:, weakest] if dense else np.arange(run.dim) == weakest)
        stationary = np.abs(gradient).max() < 0.02 or log_prob - before < 1e-6
        if stationary and curvatures[weakest] < -0.1:
            return Mode(frame, log_prob, "saddle", direction)
        fault = "flat" if stationary else "unbounded"
        stretch = np.clip(np.abs(curvatures), 1e-4, 1e12) ** -0.5
        scale = _triangular(frame.stretch((axes * stretch).T)) if dense else frame.scale * stretch
        if not 1e-15 < np.abs(scale).max() < 1e15 or (dense and _is_degenerate(scale, run)):
            break
        frame = Gaussian(point, scale)
        if stationary and curvatures.min() > 0 and np.abs(np.log(stretch)).max() < 0.4:
            return Mode(frame, log_prob)
    return Mode(frame, log_prob, fault, direction)


def _maximise(run: Run, frame: Gaussian, width: float) -> np.ndarray:
    worst = -float(run.evaluate(frame.loc[None])[0])

    def objective(white: np.ndarray) -> tuple[float, np.ndarray]:
        values, gradients = whitened_gradients(run, frame, white[None], width)
        if np.isfinite(values[0]) and np.isfinite(gradients).all():
            return -values[0], -gradients[0]
        # L-BFGS gives up at an infinite value, but steps back from a high one.
        return worst + 1 + np.square(white).sum(), 2 * white

    tolerance = _SUMMED_GRADIENT_TOLERANCE if run.sums else 1e-5
    settings = {"maxiter": 200, "maxfun": 400, "ftol": 0.0, "gtol": tolerance, "maxcor": 20}
    start = np.zeros(run.dim)
    found = scipy.optimize.minimize(objective, start, jac=True, method="L-BFGS-B", options=settings)
    return frame.loc + frame.stretch(found.x)


def whitened_gradients(
    run: Run, frame: Gaussian, white: np.ndarray, width: float
) -> tuple[np.ndarray, np.ndarray]:
    """Values and gradients at whitened points: by differences, if there is no gradient."""
    with np.errstate(all="ignore"):
        if run.has_gradient:
            values, gradients = run.evaluate_with_gradients(frame.loc + frame.stretch(white))
            pulled = gradients * frame.scale if frame.scale.ndim == 1 else gradients @ frame.scale
            return values.astype(np.float64), pulled
        steps = width * np.concatenate([np.zeros((1, run.dim)), np.eye(run.dim), -np.eye(run.dim)])
        values = np.stack([run.evaluate(frame.loc + frame.stretch(row + steps)) for row in white])
        ahead, behind = np.split(values[:, 1:].astype(np.float64), 2, axis=1)
        return values[:, 0].astype(np.float64), (ahead - behind) / (2 * width)


def _curvatures(
    run: Run, frame: Gaussian, width: float, dense: bool
) -> tuple[np.ndarray, np.ndarray]:
    """The whitened Hessian's eigenvalues and vectors, or its diagonal from random probes."""
    signs = np.random.default_rng(0).choice([-1.0, 1.0], (_PROBES, run.dim))
    probes = np.eye(run.dim) if dense or run.dim <= 2000 else signs
    ahead, behind = (
        whitened_gradients(run, frame, sign * width * probes, width)[1] for sign in (1, -1)
    )
    with np.errstate(all="ignore"):
        products = (behind - ahead) / (2 * width)
    if not dense or not np.isfinite(products).all():
        return (products * probes).sum(axis=0) / np.square(probes).sum(axis=0), probes
    return np.linalg.eigh((products + products.T) / 2)


def _triangular(rows: np.ndarray) -> np.ndarray:
    """The lower factor of `rows.T @ rows`, without squaring its condition number."""
    upper = np.linalg.qr(rows, mode="r")
    return (upper * np.sign(np.diag(upper))[:, None]).T


def _is_degenerate(factor: np.ndarray, run: Run) -> bool:
    """Whether some parameter is fixed by the others to within rounding."""
    conditional = np.diag(factor) / np.linalg.norm(factor, axis=1)
    return bool(conditional.min() < (1e-7 if run.dtype.size == 8 else 1e-4))
