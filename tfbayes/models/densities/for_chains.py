"""The cheapest form of a problem's density, for chains that take very many gradients of it."""

from typing import Any, NamedTuple

import numpy as np

from tfbayes.models.densities.pooled import LEAST_ROWS, Pooling
from tfbayes.models.problem import Problem


class ChainDensity(NamedTuple):
    """The same function as the problem's `Density`.

    Attributes:
        values_and_gradients: Graph code on `(points, data)`.
        cost: About how many numbers a point takes.
        key: Equal for two of one problem if they have the same code.
        gradient_only: The same for where the values go unused, if the gradient alone costs much less.
        is_summed: Whether it is a float64 sum over parts of the rows, which XLA cannot compile.
    """

    values_and_gradients: Any
    data: Any
    cost: int
    key: tuple = ()
    gradient_only: Any = None
    is_summed: bool = False

    @classmethod
    def plain(cls, problem: Problem) -> "ChainDensity":
        density = problem.density()
        return cls(density.values_and_gradients, problem.data, density.cost)

    @classmethod
    def cheapest(cls, problem: Problem, probe: dict[str, np.ndarray]) -> "ChainDensity":
        density = problem.density()
        if density.is_batched or density.cost < LEAST_ROWS:
            return cls.plain(problem)

        def pooled_if_possible() -> ChainDensity:
            pooling = Pooling.of(density, problem.cache, probe["points"][0], problem.data)
            pooled = pooling.over([problem.data], probe["points"], probe["log_prob"])
            found = cls(*pooled) if pooled else cls.plain(problem)
            is_expensive = pooling.value_is_expensive(found.cost)
            gradient_only = found.values_and_gradients if is_expensive else None
            return found._replace(key=(*found.key, is_expensive), gradient_only=gradient_only)

        return problem.memo.get("chain density", pooled_if_possible)
