"""`Evaluator`: a problem's density at any flat points, from the host."""

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Generic

import numpy as np

from tfbayes.annotations import Nest
from tfbayes.models.densities.for_chains import ChainDensity, usual_width
from tfbayes.models.densities.hoisting import LightFunction
from tfbayes.models.densities.summed import SummedDensity
from tfbayes.models.parameters.layout import constrain
from tfbayes.models.probe import Probe
from tfbayes.models.problem import Problem, Structure
from tfbayes.runtime.compiled.fused_loop import is_cpu_only
from tfbayes.runtime.compiled.program import ProgramCache, map_rows
from tfbayes.runtime.dataflow.function import Dataflow

_BATCH_COST = 2**24
# Compiling takes about as long as this much work. Searches make about so many small calls.
_WORTH_COMPILING, _USUAL_CALLS = 2**31, 16
# The most work in a call that is mostly padding. Past the second in a point, rows are pooled.
_WORTH_A_CALL, _WORTH_POOLING = 2**21, 2**13
# The batch for a loop or for much work, where padding is costly. So many chains share a thread.
_NARROW = 4


class Evaluator(Generic[Structure]):
    """Evaluates the log density on `data` or, if `sums` is set, as a sum over parts of the rows.

    Attributes:
        has_gradient: Whether the gradient exists and is to be used.
    """

    def __init__(
        self, problem: Problem[Structure], data: Nest, jit_compile: bool | None, has_gradient: bool
    ) -> None:
        self.problem, self.data = problem, data
        self.jit_compile, self.has_gradient = jit_compile, has_gradient
        self.layout, self.cache, self.remedies = problem.layout, problem.cache, problem.remedies
        self.dim, self.dtype = self.layout.size, self.layout.dtype
        self.density = problem.density()
        self.sums: SummedDensity | None = None
        self.num_gradients = 0
        self._pooled: ChainDensity | None = None
        self._light = ProgramCache()

    @property
    def _call_cost(self) -> int:
        return self.sums.part_cost if self.sums else self.density.cost

    @property
    def is_expensive(self) -> bool:
        return self._call_cost > 2**15

    @property
    def takes_batches(self) -> bool:
        """Whether a few points are better padded to a batch than evaluated one by one."""
        flow = None if self.sums else self._flow(self.has_gradient)
        if flow:
            return _NARROW * flow.work <= _WORTH_A_CALL
        return not self.is_expensive or (self.density.has_small_loop and not self.sums)

    @contextlib.contextmanager
    def on_sample(self) -> Iterator[None]:
        """In this context a stream's weighted sample stands in for it, so no pass is needed."""
        sums, self.sums = self.sums, None if self.problem.is_streamed else self.sums
        try:
            yield
        finally:
            self.sums = sums

    def batch_size(self, most: int) -> int:
        """The largest power of two, up to `most`, that this density can take at once."""
        return min(most, 1 << max(_BATCH_COST // self._call_cost, 1).bit_length() - 1)

    def cast(self, values: Nest) -> np.ndarray:
        with np.errstate(over="ignore"):
            return np.asarray(values, self.dtype.as_numpy_dtype)

    def evaluate(self, points: np.ndarray) -> np.ndarray:
        """The log density of flat points."""
        if self.has_gradient and len(points) <= 256:  # That program is compiled anyway.
            return self.evaluate_with_gradients(points)[0]
        return self._evaluate("values", points)

    def evaluate_with_gradients(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        self.num_gradients += len(points)
        return self._evaluate("values_and_gradients", points)

    def _evaluate(self, name: str, points: np.ndarray) -> Nest:
        flow = None if self.sums else self._flow(with_gradient=name != "values")
        size = self._size_for(len(points), flow)
        if self.sums:
            return self.sums.evaluate(name, self.cast(points), size)
        data = self._pooled.data if self._pooled else self.data
        if flow and self._is_light(flow, max(len(points), _USUAL_CALLS * size)):
            make = partial(LightFunction, flow, data, self.cache, size)
            found = self._light.get((flow, size), make)(self.cast(points))
        else:
            code: Nest = self._pooled.flow if self._pooled else getattr(self.density, name)
            program = self.cache.program(code if self._pooled else name, code, self.jit_compile)
            found = map_rows(program, self.cast(points), size, data)
        return found[0] if self._pooled and name == "values" else found

    def _size_for(self, count: int, flow: Dataflow | None) -> int:
        """Only a few sizes, since each is compiled. The small ones are those that chains take."""
        if count > 256:
            return self.batch_size(1024)
        if not (flow or self.sums) and self.density.has_small_loop:
            return _NARROW
        is_heavy = flow and flow.work > _WORTH_A_CALL // 16
        size = self.batch_size(_NARROW if is_heavy else usual_width(flow, self.dim) or 16)
        return 1 if count < size and not self.takes_batches else size

    def _is_light(self, flow: Dataflow, count: int) -> bool:
        is_quick = count * flow.work < _WORTH_COMPILING
        return not self.jit_compile and (is_quick or (is_cpu_only() and not flow.suits_xla))

    def _flow(self, with_gradient: bool) -> Dataflow | None:
        return self._pooled.flow if self._pooled else self.density.flow(self.data, with_gradient)

    def pool_rows(self, probe: Probe) -> None:
        """From now on evaluate on pooled rows, if that is possible and saves much."""
        flow = self.density.flow(self.data) if self.has_gradient else None
        if flow and flow.work > _WORTH_POOLING and self.data is self.problem.data:
            cheapest = ChainDensity.cheapest(self.problem, probe)
            self._pooled = cheapest if cheapest.key else None

    def constrain(self, flat: np.ndarray) -> dict[str, np.ndarray]:
        return constrain(self.layout, self.cache, flat)
