"""`Target`: a problem given as a log density."""

import copy
from collections.abc import Callable, Iterator
from typing import Any, Self

import numpy as np
import tensorflow as tf

from tfbayes.data.alignment import check_rows
from tfbayes.data.reader import Reader
from tfbayes.data.readings import first_that_works, level_choices, readers
from tfbayes.diagnostics import checks, remedies
from tfbayes.errors import ModelError, warn_at_caller
from tfbayes.models import corrections
from tfbayes.models.distributions import Named, as_named, is_distribution
from tfbayes.models.layout import Layout, flat_start, layout_from_init
from tfbayes.models.opening import Unopened
from tfbayes.models.prior_start import other_starts, typical_start
from tfbayes.models.problem import Problem
from tfbayes.runtime.compiled.program import ProgramCache
from tfbayes.runtime.replicas import Replicas


class Handle:
    """What users hold. It keeps its `Problem`, whose members are not public API, out of sight."""

    def __init__(self, problem: Problem | Unopened) -> None:
        self._held = problem

    @property
    def _problem(self) -> Any:
        return self._among(Replicas())

    def _among(self, replicas: Replicas) -> Any:
        return self._held.among(replicas) if isinstance(self._held, Unopened) else self._held

    @property
    def dtype(self) -> tf.DType:
        """The dtype of the parameters."""
        return self._problem.dtype

    def _holding(self, problem: Problem | Unopened) -> Self:
        other = copy.copy(self)
        Handle.__init__(other, problem)
        return other

    def __repr__(self) -> str:
        return repr(self._problem)


class Target(Handle):
    """An unnormalised log density, with the structure and constraints of its parameters.

    Compiled programs are cached on the target, so keep it to reuse them. NumPy arrays and numbers
    that `log_prob` closes over are read once; pass what changes as `data`.

    Args:
        log_prob: Maps one point, and `data` if that is given, to a scalar.
        init: A number, an array or a dict of them: the structure, the shapes and a valid start.
        constraints: TFP bijectors that mirror `init`; a dict may leave names out. `log_prob` and
            the results hold constrained values, and the Jacobians are added for you.
        data: An array, a DataFrame, or a dict or tuple of them. Floats are cast to `dtype`.
        batched: Whether `log_prob` already takes a leading batch axis.
        dtype: float32 or float64. By default float64 if `init` holds a float64 array or tensor.
    """

    def __init__(
        self,
        log_prob: Callable[..., Any],
        init: Any,
        *,
        constraints: Any = None,
        data: Any = None,
        batched: bool = False,
        dtype: Any = None,
    ) -> None:
        if not callable(log_prob):
            raise ModelError(f"log_prob must be callable, not {type(log_prob).__name__}.")
        layout, values = layout_from_init(init, constraints, dtype)
        start = flat_start(layout, values)
        super().__init__(
            FunctionProblem(type(self).__name__, log_prob, layout, start, data, batched)
        )

    def with_data(self, data: Any) -> Self:
        """The same problem on other data. Data of the same shapes reuse the compiled programs."""
        return self._holding(self._problem.with_data(data))


class FunctionProblem(Problem):
    """A function of the parameters, and of `data` if there are any."""

    remedies = remedies.TARGET

    def __init__(
        self,
        name: str,
        function: Callable[..., Any],
        layout: Layout,
        start: np.ndarray,
        data: Any = None,
        batched: bool = False,
        declared: bool = True,
    ) -> None:
        """`declared` is whether categories that no row has may keep their codes."""
        super().__init__(name, layout, start, batched)
        self._function, self._is_prepared = function, False
        self._reader: Reader | None = None
        if data is None:
            return
        check_rows({"data": data})

        def attempt(reader: Reader) -> None:
            self._reader, self.data, self.cache = reader, reader.read(data), ProgramCache()
            self.prepare()

        def with_levels(all_levels: bool) -> bool:
            first_that_works(attempt, readers(data, "data", self.dtype, True, all_levels))
            return all_levels

        if first_that_works(with_levels, level_choices(data, declared)):
            arguments = name, function, layout, start, copy.deepcopy(data), batched
            self.corrections = [*self.corrections, corrections.LEVELS_OF_X]
            self.read_as_before = lambda: FunctionProblem(*arguments, declared=False)

    def log_prob(self, params: Any, data: Any) -> Any:
        if self._reader is None:
            return self._function(params)
        return self._function(params, self._reader.present(data, self.dtype))

    def prepare(self) -> None:
        if self._is_prepared:
            return
        density = self.density()
        density.rehearse(self.start, self.data)
        self.doubts = checks.broadcast(density.broadcast, "log_prob")
        self.centre_angles()
        self._is_prepared = True
        for doubt in self.doubts:  # Now, and not only after a long run.
            warn_at_caller(doubt.sentence, UserWarning)

    def with_data(self, *given: Any) -> Self:
        (data,) = given
        if self._reader is None:
            raise ModelError(
                "This target has no data to replace. Make it with data=..., and a log_prob that "
                "takes (params, data)."
            )
        check_rows({"data": data})
        other = self.copy_for_new_data()
        other.data, other._is_prepared = self._reader.read(data), False  # noqa: SLF001
        other.prepare()
        other.follow_with(data)
        return other


class _DistributionProblem(FunctionProblem):
    remedies = remedies.DISTRIBUTION

    def __init__(self, named: Named) -> None:
        def log_prob(params: Any) -> tf.Tensor:
            return named.log_prob(named.schema.unpack(params))

        self._named, layout = named, named.layout()
        super().__init__("Target", log_prob, layout, typical_start(named, layout))

    def other_starts(self) -> Iterator[np.ndarray]:
        return other_starts(self._named.sample, self.layout, self.start, False)


# Distributions have nowhere to keep compiled programs, so their problems are kept, by value.
_DISTRIBUTION_PROBLEMS = ProgramCache(size=8)


def as_problem(
    target: Any, examples: Callable[[], Any] | None = None, replicas: Replicas | None = None
) -> Problem:
    """The checked `Problem` of anything that a method takes as its target.

    A bare function starts at 0, or else at the most probable of a batch of `examples()`.
    `replicas` share the reading of a dataset.
    """
    if isinstance(target, Problem):
        problem = target
    elif isinstance(target, Handle):
        problem = target._among(replicas or Replicas())  # noqa: SLF001 (the one way past the handle)
    elif is_distribution(target):
        named = as_named(target, "target")
        problem = _DISTRIBUTION_PROBLEMS.get(named.key(), lambda: _DistributionProblem(named))
    elif callable(target):
        problem = _from_function(target, examples() if examples else None)
    else:
        raise ModelError(
            "The target must be a Target, a Model, a TFP distribution or a log density function, "
            f"not {type(target).__name__}."
        )
    problem.prepare()
    return problem


def _from_function(log_prob: Callable[..., Any], batch: Any) -> Problem:
    first = 0.0 if batch is None else tf.nest.map_structure(lambda part: part[0], batch)
    problem = as_problem(Target(log_prob, first))
    problem.remedies = remedies.BARE_FUNCTION
    if batch is not None:
        schema = problem.layout.schema
        points = tf.cast(schema.to_columns(schema.unpack(batch)), problem.dtype)
        values = problem.density().values(points, ()).numpy()
        problem.start = points[np.argmax(np.where(np.isfinite(values), values, -np.inf))].numpy()
    return problem
