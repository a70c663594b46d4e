"""The state-space form of each component of `tfp.sts`, with the states that TFP gives it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import scipy.linalg
import tensorflow as tf
import tensorflow_probability as tfp

from tfbayes.annotations import Nest, Values

sts = tfp.sts


class Form(NamedTuple):
    """A component. Its functions take its own parameters, with a first axis of points.

    Attributes:
        transition: The constant part of the matrix that takes the states a step on.
        observation: How `y` reads the states: one row, or one for each step.
        noise: By the name of a scale, the columns that it multiplies in the states' noise.
        moves: Whether the states move after each of some steps. By default they always do.
        row: The place of a row of the transition that has parameters, and that row.
        drift: What is added to the states at each step.
        design: For a regression without states, its columns, and `weights` their coefficients.
    """

    transition: np.ndarray
    observation: np.ndarray
    noise: dict[str, np.ndarray]
    moves: Callable[[np.ndarray], np.ndarray] | None = None
    row: tuple[int, Callable[[Values], tf.Tensor]] | None = None
    drift: Callable[[Values], tf.Tensor] | None = None
    design: np.ndarray | None = None
    weights: Callable[[Values], tf.Tensor] | None = None


def _first(size: int) -> np.ndarray:
    return np.eye(size)[0]


def _matrix(design: Nest) -> np.ndarray:
    return np.asarray(design.to_dense() if hasattr(design, "to_dense") else design, float)


def _level(_: Any) -> Form:
    return Form(np.eye(1), _first(1), {"level_scale": np.eye(1)})


def _trend(_: Any) -> Form:
    noise = dict(zip(("level_scale", "slope_scale"), np.eye(2)[..., None], strict=True))
    return Form(np.triu(np.ones((2, 2))), _first(2), noise)


def _damped_trend(component: Any) -> Form:
    def row(own: Values) -> tf.Tensor:
        return own["autoregressive_coef"][:, None] * np.eye(2)[1]

    def drift(own: Values) -> tf.Tensor:
        return (own["slope_mean"] * (1 - own["autoregressive_coef"]))[:, None] * np.eye(2)[1]

    transition = np.array([[1.0, 1.0], [0.0, 0.0]])
    return _trend(component)._replace(transition=transition, row=(1, row), drift=drift)


def _seasonal(component: Any) -> Form:
    """The states are the seasons' effects from the present one on, perhaps less their mean."""
    count, lengths = component.num_seasons, np.squeeze(component.num_steps_per_season)
    ends = np.cumsum(np.full(count, lengths) if lengths.ndim == 0 else lengths)
    turn, noise = np.roll(np.eye(count), 1, 1), np.eye(count)[:, -1:]
    if component.constrain_mean_effect_to_zero:
        turn = (turn @ np.r_[np.eye(count - 1), -np.ones((1, count - 1))])[:-1]
        noise = np.full((count - 1, 1), 1 / count)

    def moves(steps: np.ndarray) -> np.ndarray:
        return np.isin(steps % ends[-1], ends - 1)

    drifts = {"drift_scale": noise} if component.allow_drift else {}
    return Form(turn, _first(len(turn)), drifts, moves)


def _smooth_seasonal(component: Any) -> Form:
    angles = (
        2 * np.pi * np.asarray(component.frequency_multipliers, float) / float(component.period)
    )
    turns = ([[np.cos(k), np.sin(k)], [-np.sin(k), np.cos(k)]] for k in angles)
    drifts = {"drift_scale": np.eye(2 * len(angles))} if component.allow_drift else {}
    return Form(scipy.linalg.block_diag(*turns), np.tile(_first(2), len(angles)), drifts)


def _autoregressive(component: Any) -> Form:
    order = component.latent_size
    noise, row = {"level_scale": _first(order)[:, None]}, (0, lambda own: own["coefficients"])
    return Form(np.eye(order, k=-1), _first(order), noise, row=row)


def _dynamic_regression(component: Any) -> Form:
    same = np.eye((design := _matrix(component.design_matrix)).shape[-1])
    return Form(same, design, {"drift_scale": same})


def _regression(component: Any) -> Form:
    design = _matrix(component.design_matrix)
    return Form(np.eye(0), np.zeros(0), {}, design=design, weights=lambda own: own["weights"])


def _sparse_regression(component: Any) -> Form:
    size = float(component.weights_prior_scale)

    def weights(own: Values) -> tf.Tensor:
        common = size * own["global_scale_noncentered"] * tf.sqrt(own["global_scale_variance"])
        local = own["local_scales_noncentered"] * tf.sqrt(own["local_scale_variances"])
        return own["weights_noncentered"] * local * common[:, None]

    return _regression(component)._replace(weights=weights)


FORMS: dict[type, Callable[[Any], Form]] = {
    sts.LocalLevel: _level,
    sts.LocalLinearTrend: _trend,
    sts.SemiLocalLinearTrend: _damped_trend,
    sts.Seasonal: _seasonal,
    sts.SmoothSeasonal: _smooth_seasonal,
    sts.Autoregressive: _autoregressive,
    sts.DynamicLinearRegression: _dynamic_regression,
    sts.LinearRegression: _regression,
    sts.SparseLinearRegression: _sparse_regression,
}
