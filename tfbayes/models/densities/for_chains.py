"""The cheapest form of a problem's density, for chains that take very many gradients of it."""

import math
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tfbayes.annotations import Nest
from tfbayes.data.pooling import pool
from tfbayes.models.densities.density import Density
from tfbayes.models.densities.hoisting import hoist, on_this_device
from tfbayes.models.problem import Problem
from tfbayes.runtime.checkpoints.identity import is_close
from tfbayes.runtime.compiled import graphs
from tfbayes.runtime.compiled.program import ProgramCache, to_numpy
from tfbayes.runtime.dataflow import row_sums
from tfbayes.runtime.dataflow.function import Dataflow, arguments_like, fixed_code, work_of
from tfbayes.runtime.dataflow.node import varying
from tfbayes.runtime.dataflow.writing import Code

# A sum over fewer rows costs little beside the rest of a step.
_LEAST_ROWS = 256
# Leaving the value out puts the density in the program twice, so it must save this much work, and
# this share.
_LEAST_SAVED, _LEAST_SHARE_SAVED = 2**10, 0.3
# In a plain graph, starting an op takes as long as this much work, and calling XLA as so many ops.
_AN_OP, _OPS_IN_A_CALL = 600, 60
# Below these, starting a leapfrog step's ops takes longer than their work for 32 or 16 points.
_TINY_WORK, _SMALL_WORK = 10_000, 2**14
_LEAPFROG_WORK = 40  # For each coordinate.


class ChainDensity(NamedTuple):
    """The problem's log density and its gradient, as MCMC chains evaluate them."""

    values_and_gradients: Nest  # Graph code on `(points, data)`.
    data: Nest
    cost: int  # About how many numbers one evaluation computes.
    key: tuple = ()  # Identifies the code among the forms of one problem's density.
    gradient_only: Nest = None  # Code for steps that ignore the values, if that saves much.
    is_summed: bool = False  # Whether it is a float64 sum over parts, which XLA cannot compile.
    num_ops: int = 0  # What a plain graph runs for one gradient, once that is known.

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
        flow, hoisted = self.flow, self.flow.hoisted(width, is_light)
        codes = [hoisted.code()]
        if value_is_expensive(flow, _AN_OP // width if is_light else 0):
            codes.append(hoisted.code(skipped=1))
        data = hoist(flow, self.data, cache, width, is_light)
        whole, *others = (partial(_run, each) for each in codes)
        key, cheaper = tuple(each.digest for each in codes), next(iter(others), None)
        return ChainDensity(whole, data, self.cost, key, cheaper, num_ops=codes[-1].num_ops)

    def compiled_apart(self, cache: ProgramCache, points: np.ndarray) -> "ChainDensity | None":
        """For a light sampler: a call of the program that XLA compiled to check the start."""
        program = cache.program("values_and_gradients", self.values_and_gradients, None)
        compiled = program.trace_for(points, self.data).compiled_part
        if not graphs.is_for_xla(compiled):
            return None
        return self._replace(values_and_gradients=compiled, key=(compiled,), num_ops=_OPS_IN_A_CALL)


def usual_width(flow: Dataflow | None, dim: int) -> int | None:
    """So many points take little longer than one does. None if a single one is much work."""
    work = flow.work + _LEAPFROG_WORK * dim if flow else math.inf
    is_tiny = work + dim**2 / 2 < _TINY_WORK  # With the products by a dense mass matrix.
    return 32 if is_tiny else 16 if work < _SMALL_WORK else None


def _run(code: Code, points: tf.Tensor, data: list) -> tuple[tf.Tensor, tf.Tensor]:
    *values, gradients = code(points, *data)
    return values[0] if values else tf.zeros(points.shape[:1], points.dtype), gradients


def value_is_expensive(flow: Dataflow | None, an_op: int = 0) -> bool:
    """Whether the gradient of a density alone is much less work than both it and the value.

    `an_op` is the work that starting an op counts for.
    """
    if flow is None:
        return False
    whole, alone = (work_of(k) + an_op * len(varying(k)) for k in (flow.outputs, flow.outputs[1:]))
    return whole - alone > max(_LEAST_SAVED, _LEAST_SHARE_SAVED * whole)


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
            if not (own := pool(to_numpy(program(*on_this_device(part))), found.degree)):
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
