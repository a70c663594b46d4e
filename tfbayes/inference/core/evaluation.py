"""`Evaluator`: a problem's density at any flat points, from the host."""

import contextlib
from collections.abc import Iterator
from typing import Generic

import numpy as np

from tfbayes.annotations import Nest
from tfbayes.models.densities.for_chains import ChainDensity
from tfbayes.models.densities.summed import SummedDensity
from tfbayes.models.parameters.layout import constrain
from tfbayes.models.probe import Probe
from tfbayes.models.problem import Problem, Structure
from tfbayes.runtime.compiled.program import Mode, map_rows
from tfbayes.runtime.dataflow.function import Dataflow

_BATCH_COST = 2**24
# Compiling takes about as long as this much work. Searches make about so many small calls.
_WORTH_COMPILING, _USUAL_CALLS = 2**31, 16
# With more work than these in a point, it is not padded to a batch, and its rows are pooled.
_WORTH_A_CALL, _WORTH_POOLING = 2**17, 2**13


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
        return flow.work <= _WORTH_A_CALL if flow else not self.is_expensive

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
        # Only a few sizes, since each is compiled.
        size = self.batch_size(1024 if len(points) > 256 else 16)
        flow = None if self.sums else self._flow(with_gradient=name != "values")
        size = 1 if len(points) < size <= 16 and not self.takes_batches else size
        if self.sums:
            return self.sums.evaluate(name, self.cast(points), size)
        is_quick = flow and max(len(points), _USUAL_CALLS * size) * flow.work < _WORTH_COMPILING
        mode: Mode = "light" if is_quick and not self.jit_compile else self.jit_compile
        if self._pooled:
            program = self.cache.program(flow, self._pooled.values_and_gradients, mode)
            found = map_rows(program, self.cast(points), size, self._pooled.data)
            return found[0] if name == "values" else found
        program = self.cache.program(name, getattr(self.density, name), mode)
        return map_rows(program, self.cast(points), size, self.data)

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
