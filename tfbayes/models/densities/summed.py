"""A log density as its prior plus a sum over parts of the rows, on every device and worker.

The sum is in float64. In float32, that of a million rows would round away a tenth of a nat.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial

import numpy as np
import tensorflow as tf

from tfbayes.annotations import Nest
from tfbayes.data.rows import limits
from tfbayes.data.rows.nests import Batch, batch_of, length, row_bytes, take
from tfbayes.models.densities.density import Density
from tfbayes.models.densities.for_chains import ChainDensity, pooled, value_is_expensive
from tfbayes.models.problem import Problem
from tfbayes.runtime.compiled.program import map_rows
from tfbayes.runtime.memory import require_memory
from tfbayes.runtime.replicas import Replicas

# The numbers that a point takes in one part: few enough for a CPU's cache, or enough to fill a GPU.
_PART_COST_ON_CPU, _PART_COST_ON_GPU = 2**18, 2**26
# Each part is a node in the graph of a step.
_MOST_PARTS_A_DEVICE = 128


class SummedDensity:
    """Evaluates the sum over this worker's rows and the others'. All must make the same calls.

    With `must_hold`, this worker's rows are held in memory, however many they are.
    """

    def __init__(
        self, problem: Problem, replicas: Replicas, jit_compile: bool | None, must_hold: bool
    ) -> None:
        self._problem, self._replicas, self._jit_compile = problem, replicas, jit_compile
        self._constants = {"constants": problem.data["constants"]}
        count, size = problem.observed.rows.own_count(replicas), row_bytes(batch_of(problem.data))
        holds = must_hold or not problem.is_streamed or count * size <= limits.RESIDENT_BYTES
        row_cost = problem.cost / problem.num_rows
        self._size = _part_size(count, row_cost, replicas, None if holds else size)
        self.part_cost = math.ceil(self._size * row_cost)  # The numbers computed in one part.
        self._key = ("parts", self._size, replicas.num_workers, *replicas.devices)
        self._held_bytes = count * size * problem.is_streamed if holds else None
        prior = partial(Density, partial(_log_prior, problem), problem.layout, problem.start)
        self._prior = problem.cache.get("prior", partial(prior, self._constants))

    def _parts(self) -> Iterable[Batch]:
        if self._held_bytes is None:
            return self._read_parts()
        return self._problem.memo.get(self._key, partial(self._hold_parts, self._held_bytes))

    def _hold_parts(self, num_bytes: int) -> list[Batch]:
        what = "This method needs all rows at every step, and holding this worker's"
        remedy = 'Add workers, or use method="stochastic", fit_vi or fit_laplace.'
        require_memory(1.2 * num_bytes, what, remedy, on_device=True)
        return list(self._read_parts())

    def _read_parts(self) -> Iterator[Batch]:
        """Parts of one size, so that one program serves all. A short one repeats its last row."""
        size, parts = self._size, self._problem.observed.rows.parts(self._replicas, self._size)
        for rows, device in zip(parts, itertools.cycle(self._replicas.devices), strict=False):
            if (count := length(rows)) < size:
                rows = take(rows, np.minimum(np.arange(size), count - 1))
            with tf.device(device):
                part = tf.nest.map_structure(tf.identity, rows | self._constants)
            yield part | {"count": tf.constant(count, tf.int64)}

    def _term(self, part: Batch) -> Density:
        shapes = ((tuple(each.shape), each.dtype) for each in tf.nest.flatten(part))
        problem, key = self._problem, ("row terms", *sorted(part), *shapes)
        arguments = partial(_log_likelihood, problem), problem.layout, problem.start, part
        return problem.cache.get(
            key, partial(Density, *arguments, is_term=True, is_network=problem.kind == "network")
        )

    def evaluate(self, name: str, points: np.ndarray, size: int) -> Nest:
        """Sum the "values" or "values_and_gradients" over all rows, `size` points at a time."""
        cache, replicas = self._problem.cache, self._replicas

        def of_part(part: Batch) -> Nest:
            term = self._term(part)
            program = cache.program((name, term), getattr(term, name), self._jit_compile)
            return map_rows(program, points, size, part)

        def own_sum() -> Nest:
            total = tf.nest.map_structure(lambda each: np.zeros(each.shape), prior)
            for found in replicas.on_devices(of_part, self._parts()):
                total = tf.nest.map_structure(np.add, total, found)
            return total

        program = cache.program((name, self._prior), getattr(self._prior, name), self._jit_compile)
        prior = map_rows(program, points, size, self._constants)
        total = tf.nest.map_structure(np.add, prior, replicas.sum(replicas.everywhere(own_sum)))
        return total if name == "values" else (total[0], total[1].astype(points.dtype))

    def for_chains(self, num_chains: int, probe_points: np.ndarray) -> ChainDensity:
        """Graph code for all chains at once. Each part is compiled, and the sums join them."""
        problem, replicas, key = self._problem, self._replicas, ("chain density", self._key)
        points = np.resize(probe_points, (num_chains, probe_points.shape[1]))

        def compile_parts() -> tuple[list, list[list[Callable]], bool]:
            parts, codes, is_expensive = problem.memo.get(key, lambda: self._cheapest(probe_points))
            data = [self._constants, *parts]
            pairs = list(zip([self._prior.values_and_gradients, *codes], data, strict=True))
            whole = [self._compiled(*pair, points, True) for pair in pairs]
            cheap = [self._compiled(*pair, points, not is_expensive) for pair in pairs]
            return data, [whole, cheap], is_expensive

        data, calls, is_expensive = replicas.everywhere(compile_parts)
        whole, cheap = (partial(_graph_sum, replicas, each) for each in calls)
        # Workers whose rows pool differently must still take the same sums.
        is_expensive = any(replicas.all_gather(lambda: is_expensive))
        code_key = (self._key, replicas.strategy, is_expensive, *calls[0])
        gradient_only = cheap if is_expensive else None
        return ChainDensity(whole, data, problem.cost, code_key, gradient_only, is_summed=True)

    def _cheapest(self, points: np.ndarray) -> tuple[list, list[Callable], bool]:
        """This worker's parts, pooled if possible, their code, and whether values are costly."""
        if not (parts := list(self._parts())):
            return [], [], False
        terms, cache = [self._term(part) for part in parts], self._problem.cache
        if len(set(terms)) == 1 and (flow := terms[0].flow(parts[0])):
            program = cache.program(flow, flow, "light")
            expected = np.sum([map_rows(program, points, 1, part) for part in parts], 0)
            if found := pooled(terms[0], cache, parts, points, expected):
                return [found.data], [found.values_and_gradients], value_is_expensive(found.flow)
        codes = [term.values_and_gradients for term in terms]
        return parts, codes, value_is_expensive(terms[0].flow(parts[0], with_gradient=True))

    def _compiled(self, code: Callable, data: Nest, points: np.ndarray, with_values: bool) -> Nest:
        def joined(points: tf.Tensor, data: Nest) -> tf.Tensor:
            values, gradients = (tf.cast(each, tf.float64) for each in code(points, data))
            values = values if with_values else tf.zeros(values.shape, tf.float64)
            return tf.concat([values[:, None], gradients], 1)

        program = self._problem.cache.program((code, with_values), joined, self._jit_compile)
        return program.trace_for(points, data).concrete


def _graph_sum(replicas: Replicas, calls: list, points: tf.Tensor, data: list) -> tuple:
    """Add up the parts on their devices. The first of `calls` and of `data` is the prior's."""
    prior = calls[0](points, *tf.nest.flatten(data[0]))
    terms = [tf.zeros_like(prior)]
    devices = itertools.cycle(replicas.devices)
    for call, part, device in zip(calls[1:], data[1:], devices, strict=False):
        with tf.device(device):
            terms.append(call(points, *tf.nest.flatten(part)))
    # In a fixed order, which `add_n` does not keep, so that a run can be repeated.
    total = prior + replicas.sum_in_graph(tf.reduce_sum(tf.stack(terms), 0), points)
    return total[:, 0], tf.cast(total[:, 1:], points.dtype)


def _part_size(count: int, row_cost: float, replicas: Replicas, streamed_bytes: int | None) -> int:
    """The number of rows in a part. `streamed_bytes` is a row's size, if the rows are not held."""
    num_devices = len(replicas.devices)
    best_cost = _PART_COST_ON_CPU if replicas.on_cpu else _PART_COST_ON_GPU
    each = max(math.ceil(count * row_cost / best_cost / num_devices), 1)
    if streamed_bytes is None:
        each = min(each, _MOST_PARTS_A_DEVICE)
    else:
        each = max(each, math.ceil(count * streamed_bytes / limits.WINDOW_BYTES))
    return max(math.ceil(count / min(each * num_devices, max(count, 1))), 2)


def _log_prior(problem: Problem, params: Nest, data: Nest) -> tf.Tensor:
    assert problem.parameters.log_prior
    return problem.parameters.log_prior(problem.layout.schema.unpack(params), data["constants"])


def _log_likelihood(problem: Problem, params: Nest, part: Batch) -> tf.Tensor:
    terms = problem.observed.likelihood.log_prob(problem.layout.schema.unpack(params), part)
    is_real = tf.range(terms.shape[0], dtype=tf.int64) < part["count"]
    return tf.reduce_sum(tf.where(is_real, tf.cast(terms, tf.float64), np.float64(0)))
