"""The cheapest form of a problem's density, for chains that take very many gradients of it."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tfbayes.annotations import Nest
from tfbayes.data.pooling import pool
from tfbayes.models.densities.density import Density
from tfbayes.models.problem import Problem
from tfbayes.runtime.checkpoints.identity import is_close
from tfbayes.runtime.compiled.program import ProgramCache, to_numpy
from tfbayes.runtime.dataflow import row_sums
from tfbayes.runtime.dataflow.function import Dataflow, arguments_like, fixed_code, work_of
from tfbayes.runtime.dataflow.writing import Code, bundle

# A sum over fewer rows costs little beside the rest of a step.
_LEAST_ROWS = 256
# Leaving the value out puts the density in the program twice, so it must save this much work, and
# this share.
_LEAST_SAVED, _LEAST_SHARE_SAVED = 2**10, 0.3


class ChainDensity(NamedTuple):
    """The problem's log density and its gradient, as MCMC chains evaluate them."""

    values_and_gradients: Nest  # Graph code on `(points, data)`.
    data: Nest
    cost: int  # About how many numbers one evaluation computes.
    key: tuple = ()  # Identifies the code among the forms of one problem's density.
    gradient_only: Nest = None  # Code for steps that ignore the values, if that saves much.
    is_summed: bool = False  # Whether it is a float64 sum over parts, which XLA cannot compile.
    num_ops: int = 0  # Known once it is `hoisted`.

    @classmethod
    def plain(cls, problem: Problem) -> "ChainDensity":
        density = problem.density()
        code = density.flow(problem.data, with_gradient=True) or density.values_and_gradients
        return cls(code, problem.data, density.cost)

    @classmethod
    def cheapest(cls, problem: Problem, probe: dict[str, np.ndarray]) -> "ChainDensity":
        def pooled_if_possible() -> ChainDensity:
            expected = probe["points"], probe["log_prob"]
            found = pooled(problem.density(), problem.cache, [problem.data], *expected)
            return found or cls.plain(problem)

        return problem.memo.get("chain density", pooled_if_possible)

    @property
    def flow(self) -> Dataflow | None:
        code = self.values_and_gradients
        return code if isinstance(code, Dataflow) else None

    def hoisted(self, cache: ProgramCache, width: int, is_light: bool) -> "ChainDensity":
        """For `width` chains, with all that no parameter changes worked out ahead, as the data.

        Its key then stands for the code alone, which problems of one form share.
        """
        assert self.flow
        choices = ((0, 1), (1,))[: 1 + value_is_expensive(self.flow)]
        ahead, codes = self.flow.hoisted(width, choices, is_bundled=is_light)
        data = cache.program(ahead, ahead, "light")(*_on_this_device(self.data))
        data = [bundle(data)] if is_light and data else data
        whole, *others = (partial(_run, each) for each in codes)
        key, cheaper = tuple(each.digest for each in codes), next(iter(others), None)
        return ChainDensity(whole, data, self.cost, key, cheaper, num_ops=codes[-1].num_ops)


def _on_this_device(data: Nest) -> list[tf.Tensor]:
    """A program that passes an argument on would leave it where it was."""
    return [*map(tf.identity, tf.nest.flatten(data))]


def _run(code: Code, points: tf.Tensor, data: list) -> tuple[tf.Tensor, tf.Tensor]:
    *values, gradients = code(points, *data)
    return values[0] if values else tf.zeros(points.shape[:1], points.dtype), gradients


def value_is_expensive(flow: Dataflow | None) -> bool:
    """Whether the gradient of a density alone is much less work than both it and the value."""
    if flow is None:
        return False
    saved = flow.work - work_of(flow.outputs[1:])
    return saved > max(_LEAST_SAVED, _LEAST_SHARE_SAVED * flow.work)


def pooled(
    density: Density, cache: ProgramCache, parts: list, points: np.ndarray, expected: np.ndarray
) -> ChainDensity | None:
    """The density of all `parts` of the data, with its sums over rows on fewer, weighted rows.

    None unless that is possible, and gives the `expected` values at the points.
    """
    flow, whole = density.flow(parts[0]), density.flow(parts[0], with_gradient=True)
    if not (flow and whole):
        return None
    rows = {}
    for found in cache.get(("row sums", flow), lambda: row_sums.find(flow.outputs, _LEAST_ROWS)):
        columns = cache.get(found, partial(fixed_code, flow.shared, found.columns))
        program, pieces = cache.program(columns, columns, "light"), []
        for part in parts:
            if not (own := pool(to_numpy(program(*_on_this_device(part))), found.degree)):
                break
            pieces.append(own)
        else:
            rows[found] = tf.nest.map_structure(lambda *each: np.concatenate(each), *pieces)
    if not rows:
        return None

    def rebuilt() -> tuple[Dataflow, Dataflow]:
        given = arguments_like([*rows.values()], varies=False)
        sums = {each.total: each.over(*own) for each, own in zip(rows, given, strict=True)}
        total = row_sums.substituted(flow.outputs, sums)
        value = replace(flow, shared=((*flow.shared, given),), outputs=total)
        return value, value.with_gradient()

    key = "pooled", *rows, *(len(weights) for _, weights in rows.values())
    value, code = cache.get(key, rebuilt)
    data = parts[0], tf.nest.map_structure(tf.constant, [*rows.values()])
    if not is_close(cache.program(value, value, "light")(points, data).numpy(), expected):
        return None
    return ChainDensity(code, data, max(density.cost * code.work // whole.work, 1), key)
