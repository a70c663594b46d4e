"""Recognising angles, and moving the place where their range's ends meet away from the mass.

Every method needs a bijection onto the line, so the circle is cut open somewhere. Cut opposite the
mode, a posterior that straddles the ends of the range is one ordinary bump.
"""

import math
from dataclasses import replace

import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp
from scipy.optimize import minimize

from tfbayes.annotations import Bijector, Values
from tfbayes.models.densities.density import Density
from tfbayes.models.parameters.layout import Layout, with_bijectors
from tfbayes.models.parameters.supports import Angle
from tfbayes.models.problem import Problem
from tfbayes.ops.circle import TURN, wrap
from tfbayes.runtime.compiled.program import ProgramCache, to_numpy

_DIRECTIONS = 8
_MAX_ITERATIONS = 60


def with_centred_angles(problem: Problem) -> Problem:
    """Mark the parameters that are angles, and cut their circles opposite their modes."""
    layout = problem.layout
    if not (lows := _full_turns(layout)):
        return problem
    centres = _find_centres(problem, lows)
    # A mode within a quarter turn of the middle is far enough from the usual cut.
    moved = {k: v for k, v in centres.items() if np.any(abs(v - lows[k] - np.pi) > 1.6)}
    bijectors = {name: Angle(lows[name], centre) for name, centre in moved.items()}
    values = layout.free.from_columns(problem.start)
    problem = problem.with_parameters(
        layout=with_bijectors(layout, bijectors, angles={name: lows[name] for name in centres}),
        start=layout.free.to_columns(values | {name: 0 * values[name] for name in moved}),
    )
    key = ("angles", *((name, centre.tobytes()) for name, centre in moved.items()))
    return replace(problem, cache=problem.cache.get(key, ProgramCache)) if moved else problem


def _full_turns(layout: Layout) -> dict[str, float]:
    """The low end of each parameter's range that is 2 pi wide."""
    found = {}
    for name, bijector in layout.bijectors.items():
        if isinstance(bijector, tfp.bijectors.Sigmoid) and bijector.low is not None:
            low, high = (np.asarray(tf.convert_to_tensor(v)) for v in (bijector.low, bijector.high))
            if np.ptp(low) == 0 and np.allclose(high - low, TURN, rtol=1e-4):
                found[name] = float(low.flat[0])
    return found


def _find_centres(problem: Problem, lows: dict[str, float]) -> dict[str, np.ndarray]:
    """For each parameter that is an angle, the direction of its mode, to an eighth of a turn.

    A parameter is an angle if its range is a full turn, and the density agrees at the two ends.
    """
    layout, start, data = problem.layout, problem.start, problem.data
    free = with_bijectors(layout, {name: _winding(low) for name, low in lows.items()})
    density = Density(problem.log_prob, free, start, data, problem.is_batched)
    has_gradient = not density.in_python
    code = density.values_and_gradients if has_gradient else lambda *a: (density.values(*a),)
    program = ProgramCache().program("angles", code, False)

    def evaluate(point: np.ndarray) -> list[np.ndarray]:
        return [each[0] for each in to_numpy(program(tf.constant(point[None], free.dtype), data))]

    def placed(point: np.ndarray, angles: Values) -> np.ndarray:
        values = free.free.from_columns(point)
        return free.free.to_columns(values | {k: 0 * values[k] + v for k, v in angles.items()})

    # Slightly off the start, where a weight of zero could hide an angle.
    point = placed(start + 0.1 * np.cos(np.arange(len(start))), {k: v + 2 for k, v in lows.items()})
    gap = math.sqrt(np.finfo(start.dtype).eps)

    def is_periodic(name: str) -> bool:
        shape = free.free.shapes[name]
        alternate = np.resize([1, -1], shape)
        inside, further, *across = (
            float(evaluate(placed(point, {name: lows[name] + gap * side}))[0])
            for side in (1, 3, -1, -alternate)
        )
        slack = 4 * abs(further - inside) + gap * (1 + 30 * gap * abs(inside)) * math.prod(shape)
        return all(abs(each - inside) <= slack for each in across)

    if not (angles := [name for name in lows if is_periodic(name)]):
        return {}
    trials = [
        placed(point, {name: lows[name] + TURN * (k + 0.3) / _DIRECTIONS for name in angles})
        for k in range(_DIRECTIONS)
    ]
    point = max(trials, key=lambda each: np.nan_to_num(evaluate(each)[0], nan=-np.inf))

    def objective(point: np.ndarray) -> tuple[float, np.ndarray]:
        value, slope = (np.nan_to_num(each, nan=-1e30) for each in evaluate(point))
        return -float(value), -slope.astype(np.float64)

    if has_gradient:
        options = {"maxiter": _MAX_ITERATIONS, "maxfun": 2 * _MAX_ITERATIONS}
        point = minimize(objective, point, jac=True, method="L-BFGS-B", options=options).x
    modes, eighth = free.free.from_columns(np.nan_to_num(point)), TURN / _DIRECTIONS
    return {
        name: wrap(lows[name] + eighth * np.round((modes[name] - lows[name]) / eighth), lows[name])
        for name in angles
    }


def _winding(low: float) -> Bijector:
    """Wrap the line onto the circle. This is not one to one, so is only for finding a mode."""
    return tfp.bijectors.Inline(
        lambda x: wrap(x, low), forward_log_det_jacobian_fn=tf.zeros_like, forward_min_event_ndims=0
    )
