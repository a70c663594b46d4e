"""A result's fitted density, as the prior of a later model or as a proposal."""

import weakref
from abc import abstractmethod
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from tfbayes.annotations import Distribution, Nest, Values
from tfbayes.diagnostics.verdict import Diagnostics, Doubt, extended
from tfbayes.models.parameters.layout import Layout
from tfbayes.models.parameters.schema import Schema

_MOST_DRAWS, _LEAST_DRAWS, _MOST_NUMBERS = 20_000, 200, 2**23
_IN_THE_TAIL = (
    "The posterior lies far out in the tail of its prior, which was fitted to an earlier result "
    "and is not known there. The new rows disagree with the old: check them, or use update."
)


@dataclass(frozen=True, eq=False)
class FittedDensity:
    """A density over named values, with the members of `Independent` and `Joint`.

    Attributes:
        flat_in: Makes the distribution of the flat vector, which `coordinates` name and constrain.
            TFP's mixtures cannot be pickled, so none is held.
        verdict: Whether it can be trusted to be the earlier posterior.
    """

    coordinates: Layout
    flat_in: Callable[[tf.DType], Distribution]
    verdict: Diagnostics
    encodings: Any = None  # The earlier model's `Encodings`, if it was a written one.

    @property
    def flat(self) -> Distribution:
        return self.flat_in(self.coordinates.dtype)

    @property
    def schema(self) -> Schema:
        return self.coordinates.schema

    @property
    def dtypes(self) -> dict[str, tf.DType]:
        return dict.fromkeys(self.schema.shapes, self.coordinates.dtype)

    def log_prob(self, values: Values) -> tf.Tensor:
        point = tf.identity(self.coordinates.unconstrain(values))
        return self.flat.log_prob(point) - self.coordinates.log_det(point)

    def sample(self, count: int | None, seed: Nest) -> Values:
        points = self.flat.sample(() if count is None else count, seed=seed)
        return self.coordinates.constrain(tf.identity(points))

    def distributions(self, values: Values) -> dict[str, Distribution]:
        return {}

    def layout(self) -> Layout:
        return self.coordinates

    def key(self) -> Hashable:
        return self

    def judge_as_prior(self, draws: Values) -> Diagnostics:
        """Pass on the earlier doubts, and check that the later `draws` lie where it has mass."""
        said = zip(self.verdict.codes, self.verdict.problems, strict=True)
        doubts = [Doubt(code, f"In the result that is the prior: {text}") for code, text in said]  # type: ignore[arg-type]
        count = int(np.clip(_MOST_NUMBERS // self.coordinates.size, _LEAST_DRAWS, _MOST_DRAWS))
        own = self.flat.log_prob(self.flat.sample(count, seed=tf.constant((0, 0))))
        later = self.coordinates.unconstrain({k: tf.constant(v) for k, v in draws.items()})
        is_outside = np.median(self.flat.log_prob(later)) < np.min(own)
        return extended(
            Diagnostics(), doubts + [Doubt("prior_conflict", _IN_THE_TAIL)] * bool(is_outside)
        )


class HasDensity:
    """A result, as the packages below it see one."""

    @abstractmethod
    def _density(self) -> FittedDensity: ...


# A TFP distribution does not show the constraints and the verdict that it was made from.
_ORIGINS: "weakref.WeakKeyDictionary[Distribution, FittedDensity]" = weakref.WeakKeyDictionary()


def remember(distribution: Distribution, density: FittedDensity) -> Distribution:
    _ORIGINS[distribution] = density
    return distribution


def density_of(value: Any) -> FittedDensity | None:
    """The density of a result or of its `distribution`, and None for anything else."""
    if isinstance(value, HasDensity):
        return value._density()  # noqa: SLF001 (its own module)
    is_hashable = isinstance(value, Hashable) and hasattr(value, "log_prob")
    return _ORIGINS.get(value) if is_hashable else None
