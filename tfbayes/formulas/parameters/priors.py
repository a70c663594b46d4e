"""A regression's priors by name: the user's, and the defaults, which files store."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp

from tfbayes.annotations import Bijector, Distribution, Nest, Stored
from tfbayes.errors import ModelError
from tfbayes.formulas.shrinkage.horseshoe import Horseshoe
from tfbayes.likelihoods.families.custom import in_dtype
from tfbayes.models.parameters.supports import support

tfb, tfd = tfp.bijectors, tfp.distributions


class Priors:
    """The user's priors and the defaults. A prior whose name is never looked up is refused.

    Attributes:
        defaults: By parameter, the class name and the numbers of its default prior, and any
            `mixing`. Any that are passed in, from a file, replace today's.
    """

    def __init__(self, given: Any, defaults: Stored = None) -> None:
        if not isinstance(given, Mapping | None):
            raise ModelError("priors must be a dict from the names of parameters to distributions.")
        self._given = {name: _in_float64(name, each) for name, each in (given or {}).items()}
        self._asked: dict[str, None] = {}
        self.defaults: dict[str, Stored] = dict(defaults or {})

    def given(
        self, name: str, shape: tuple[int, ...] = (), may_be_fixed: bool = False
    ) -> Distribution | None:
        """The user's prior, which broadcasts to `shape`, if any. A number is a `Deterministic`."""
        self._asked[name] = None
        prior = self._given.get(name)
        if isinstance(prior, Horseshoe):
            raise ModelError(
                f"A horseshoe is for all the coefficients, and not for '{name}'. Write priors="
                '{"coefficients": horseshoe()}. One with a prior of its own is then not shrunk.'
            )
        if isinstance(prior, tfd.Deterministic) and not may_be_fixed:
            raise ModelError(
                f"A number fixes a scale or a family's own parameter, but '{name}' takes a TFP "
                "distribution. For a known coefficient, write its term as offset(2 * x)."
            )
        if prior is not None and (own := _shape_of(prior)) not in ((), shape):
            raise ModelError(
                f"The prior of '{name}' has shape {own}, and the parameter has {shape}. Give one "
                "distribution for all its entries, or one for each."
            )
        return prior

    def horseshoe(self, name: str) -> Horseshoe | None:
        self._asked[name] = None
        return prior if isinstance(prior := self._given.get(name), Horseshoe) else None

    def any_shape(self, name: str) -> Distribution | None:
        """The user's prior, if that is a distribution, without the checks of `given`."""
        return prior if isinstance(prior := self._given.get(name), tfd.Distribution) else None

    def default(self, name: str, todays: Distribution) -> Distribution:
        given = _arguments(todays).items()
        numbers = {k: v if k == "dimension" else np.asarray(v, np.float64) for k, v in given}
        stored = self.defaults.setdefault(name, {"kind": type(todays).__name__, "numbers": numbers})
        if not issubclass(kind := getattr(tfd, stored["kind"]), tfd.Distribution):
            raise ValueError(f"{stored['kind']} is not a distribution")
        return kind(**stored["numbers"])

    def mixing(self, name: str, todays: Callable[[], np.ndarray | None]) -> np.ndarray | None:
        """The matrix that orthogonalises a default prior, if any. Ask before `default`."""
        key = f"mixing of {name}"
        if name not in self.defaults and (matrix := todays()) is not None:
            self.defaults[key] = matrix
        return self.defaults.get(key)

    def refuse_unknown(self) -> None:
        if unknown := [name for name in self._given if name not in self._asked]:
            raise ModelError(f"priors names {unknown}, but this model takes {list(self._asked)}.")


def _shape_of(prior: Distribution) -> tuple[int, ...]:
    return (*prior.batch_shape, *prior.event_shape)


def _arguments(prior: Distribution) -> dict[str, Nest]:
    return {k: v for k, v in prior.parameters.items() if not isinstance(v, bool | str | None)}


def _in_float64(name: str, prior: Any) -> Distribution | Horseshoe:
    if isinstance(prior, Horseshoe):
        return prior
    if not isinstance(prior, tfd.Distribution):
        with contextlib.suppress(ValueError):
            if (numbers := np.asarray(prior)).dtype.kind in "iuf":
                return tfd.Deterministic(numbers.astype(np.float64))
    return in_dtype(name, prior, tf.float64)


def constraint(prior: Distribution) -> Bijector | None:
    """The bijector onto a prior's support, or None if that is the whole line."""
    bijector = support(prior)
    return None if isinstance(bijector, tfb.Identity) else bijector


def positive_constraint(name: str, prior: Distribution, is_share: bool) -> Bijector:
    bijector = constraint(prior)
    shape = (2, *_shape_of(prior))
    far = np.reshape([-30.0, 30.0], (2, *[1] * (len(shape) - 1))) * np.ones(shape)
    ends = far if bijector is None else bijector.forward(far).numpy()
    if bijector is None or ends.min() < 0 or (is_share and ends.max() > 1):
        remedy = f"Use one such as {'tfd.Beta(2, 2)' if is_share else 'tfd.HalfNormal(1)'}."
        raise ModelError(f"The prior of '{name}' allows values that it cannot take. {remedy}")
    # The log is the natural scale of a spread, whatever its units.
    is_half_line = ends.min() < 1e-9 and ends.max() > 20 and bijector.forward_min_event_ndims == 0
    is_unbounded = is_half_line and np.all(bijector.forward(1e6 * np.abs(far)) > 1e6)
    return tfb.Exp() if is_unbounded else bijector


def inside(bijector: Bijector, value: Nest) -> np.ndarray:
    """The unconstrained form of `value`, or 0 where it is outside the support."""
    with np.errstate(all="ignore"):
        free = np.asarray(bijector.inverse(np.asarray(value, np.float64)))
    return np.where(np.isfinite(free), free, 0.0)


def draw(prior: Distribution, count: int, shape: tuple[int, ...], seed: tf.Tensor) -> tf.Tensor:
    return prior.sample((count, *shape[: len(shape) - len(_shape_of(prior))]), seed=seed)


def describe(prior: Distribution) -> str:
    def text(value: Nest) -> str:
        if isinstance(value, tfd.Distribution):
            return describe(value)
        numbers = [f"{each:.3g}" for each in np.ravel(value)]
        return numbers[0] if len(numbers) == 1 else f"[{', '.join(numbers)}]"

    shown = ", ".join(f"{key}={text(value)}" for key, value in _arguments(prior).items())
    return f"{type(prior).__name__}({shown})"
