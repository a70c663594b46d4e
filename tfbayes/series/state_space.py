"""`StateSpace`: the matrices of a whole `tfp.sts` model, for a batch of parameter values."""

import itertools
from typing import Any, NamedTuple

import numpy as np
import scipy.linalg
import tensorflow as tf
import tensorflow_probability as tfp

from tfbayes.annotations import Nest, Values
from tfbayes.errors import ModelError
from tfbayes.ops.kalman import System
from tfbayes.series.components import FORMS, Form

MOST_STATES = 100
_NOISE = "observation_noise_scale"
# What TFP gives a lone seasonal component whose effects sum to 0. Other lone ones have no noise.
_NOISE_OF_SEASONS = 1e-4


class _Part(NamedTuple):
    name: str
    prefix: str  # Of its parameters' names.
    component: Any
    form: Form


def _parts_of(structure: Any, prefix: str = "") -> list[_Part]:
    if not prefix and type(structure) is tfp.sts.Sum:
        return [part for each in structure.components for part in _parts_of(each, f"{each.name}_")]
    if type(structure) not in FORMS:
        known = ", ".join(each.__name__ for each in FORMS)
        raise ModelError(
            f"time_series takes a component of tfp.sts, or one Sum of them, and has {known}. It "
            f"was given a {type(structure).__name__}. For others, sample the structure's "
            "joint_distribution(y)."
        )
    if structure.batch_shape != ():
        raise ModelError(
            f"{structure.name} is a batch of models, of shape {structure.batch_shape}. Make one "
            "structure for each series, from a y of shape (steps,)."
        )
    return [_Part(structure.name.rstrip("/"), prefix, structure, FORMS[type(structure)](structure))]


class StateSpace:
    """The components' states, one after another.

    Attributes:
        names: Of the components, in the order in which the smoother gives them.
        size: The number of states.
        noise_shape: The random numbers that a path needs at its start, and at each step.
    """

    def __init__(self, structure: Any) -> None:
        self._parts, self._is_sum = _parts_of(structure), type(structure) is tfp.sts.Sum
        self.names, forms = [k.name for k in self._parts], [k.form for k in self._parts]
        ends = np.cumsum([0, *(len(each.transition) for each in forms)])
        self.size, self._spans = max(int(ends[-1]), 1), [*itertools.pairwise(ends)]
        if self.size > MOST_STATES:
            raise ModelError(
                f"The model has {self.size:,} states, past the limit of {MOST_STATES}. For a long "
                "period, use tfp.sts.SmoothSeasonal with a few frequencies."
            )
        self._offset = np.ravel(structure.constant_offset if self._is_sum else 0.0).astype(float)
        priors = [k.component.initial_state_prior for k in self._parts if len(k.form.transition)]
        self._mean = self._padded([np.asarray(k.mean(), float)[:, None] for k in priors]).sum(1)
        self._root = self._padded([np.asarray(k.scale.to_dense(), float) for k in priors])
        sources = sum(columns.shape[1] for each in forms for columns in each.noise.values())
        self.noise_shape = self._root.shape[1], 1 + max(sources, 1)
        arrays = [self._offset, self._mean, self._root, *(k.observation for k in forms)]
        if not all(np.isfinite(k).all() for k in arrays + [*self.designs().values()]):
            raise ModelError(
                "The structure holds NaN, in its priors or in a design matrix. Fill in any gaps of "
                "a design matrix, and make the structure from a series that has finite values."
            )

    def _padded(self, blocks: list[np.ndarray]) -> np.ndarray:
        """A model of regressions alone gets one state, which stays 0."""
        found = scipy.linalg.block_diag(np.zeros((0, 0)), *blocks)
        return found if found.size else np.zeros((self.size, 1))

    def designs(self) -> dict[str, np.ndarray]:
        """By the prefix of its parameters, the design matrix of each regression without states."""
        return {k.prefix: k.form.design for k in self._parts if k.form.design is not None}

    def require_steps(self, count: int) -> None:
        for each in self._parts:
            rows = each.form.observation if each.form.design is None else each.form.design
            if rows.ndim == 2 and len(rows) < count:
                raise ModelError(
                    f"The design matrix of {each.name} has {len(rows):,} rows, but {count:,} steps "
                    "are needed. Give it a row for every step, those to forecast too."
                )

    def _in_all_states(self, place: int, own: Nest) -> Nest:
        start, stop = self._spans[place]
        return tf.pad(own, [(0, 0), (start, self.size - stop)])

    def system(self, values: Values, count: int) -> System:
        """Graph code for `count` steps. The `values` are float64, with a first axis of points."""
        steps, points = np.arange(count), next(iter(values.values())).shape[0]
        is_moving = [k.form.moves(steps) if k.form.moves else steps >= 0 for k in self._parts]
        kinds, of_step = np.unique(is_moving, axis=1, return_inverse=True)
        observations = np.zeros((count, len(self._parts), self.size))
        offsets, scales, rows, drift = [], [], [], tf.zeros([points, self.size], tf.float64)
        for place, (_, prefix, component, form) in enumerate(self._parts):
            own = {each.name: values[prefix + each.name] for each in component.parameters}
            start, stop = self._spans[place]
            observations[:, place, start:stop] = np.atleast_2d(form.observation)[:count]
            scales += [own[k] for k, columns in form.noise.items() for _ in columns.T]
            if form.row:
                coefficients = tf.transpose(self._in_all_states(place, form.row[1](own)))
                rows.append((np.eye(self.size)[start + form.row[0]], coefficients))
            drift += self._in_all_states(place, form.drift(own)) if form.drift else 0
            if form.design is not None and form.weights:
                offsets.append(tf.matmul(form.design[:count], form.weights(own), transpose_b=True))
            else:
                offsets.append(tf.zeros([count, points], tf.float64))
        offsets[self._level] += self._offset[steps.clip(max=len(self._offset) - 1), None]
        transitions, roots = zip(*map(self._matrices, kinds.T), strict=True)
        return System(
            of_step.astype(np.int32),
            np.array(transitions),
            rows,
            np.array(roots),
            tf.stack(scales) if scales else tf.zeros([1, points], tf.float64),
            tf.transpose(drift),
            observations,
            tf.stack(offsets, 1),
            self.noise(values, points),
            self._mean,
            self._root,
        )

    @property
    def _level(self) -> int:
        """The component that is shown with the constant offset: the first trend, if any."""
        return int(
            np.argmax(["level_scale" in k.form.noise and not _is_ar(k) for k in self._parts])
        )

    def noise(self, values: Values, points: int) -> Nest:
        if self._is_sum:
            return values[_NOISE]
        is_seasonal = getattr(self._parts[0].component, "constrain_mean_effect_to_zero", False)
        return np.full(points, _NOISE_OF_SEASONS * is_seasonal)

    def _matrices(self, is_moving: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        transitions, roots = [], []
        for moves, form in zip(is_moving, (each.form for each in self._parts), strict=True):
            transitions.append(form.transition if moves else np.eye(len(form.transition)))
            roots.append(moves * np.hstack([form.transition[:, :0], *form.noise.values()]))
        return self._padded(transitions), self._padded(roots)


def _is_ar(part: _Part) -> bool:
    return type(part.component) is tfp.sts.Autoregressive
