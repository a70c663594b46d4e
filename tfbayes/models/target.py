"""`Target`: a problem given as a log density."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Self, TypeVar

import numpy as np
import tensorflow as tf

from tfbayes import options
from tfbayes.annotations import Distribution, Nest
from tfbayes.data.alignment import check_rows
from tfbayes.data.reader import Reader, first_that_runs, readers
from tfbayes.data.rows.streams import is_dataset
from tfbayes.diagnostics import checks, remedies
from tfbayes.errors import ModelError, warn_at_caller
from tfbayes.models.angles import with_centred_angles
from tfbayes.models.joints.problem import joint_problem, pinned_rows
from tfbayes.models.parameters.distributions import Named, Pinned, as_named, is_distribution
from tfbayes.models.parameters.start import flat_start, layout_from_init, typical_start
from tfbayes.models.problem import Parameters, Problem, describe
from tfbayes.runtime.collectives import is_in_cluster
from tfbayes.runtime.compiled.program import ProgramCache
from tfbayes.runtime.pickling import Picklable
from tfbayes.runtime.replicas import Replicas

# Builds a problem, with the given replicas sharing the reading of its dataset.
Build = Callable[[Replicas], Problem]


class Target(Picklable):
    """An unnormalised log density, with the structure and constraints of its parameters.

    Compiled programs are cached on the target, so keep it to reuse them. NumPy arrays and numbers
    that `log_prob` closes over are read once; pass what changes as `data`.

    Args:
        log_prob: Maps one point, and `data` if that is given, to a scalar.
        init: A number, an array, or any nest of dicts, lists and named tuples of them: the
            structure, the shapes and a valid start. A list of plain numbers is one array.
        constraints: TFP bijectors that mirror `init`, where a dict may leave names out; or one
            joint bijector. `log_prob` and the results hold constrained values, and the Jacobians
            are added for you.
        data: An array, a DataFrame, or a dict or tuple of them. Floats are cast to `dtype`.
        batched: Whether `log_prob` already takes a leading batch axis.
        dtype: float32 or float64. By default float64 if `init` holds a float64 array or tensor.
    """

    _get: Build  # Set by `hold`. The `Problem` is hidden, since its members are not public API.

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
        options.require_eager()
        if not callable(log_prob):
            raise ModelError(f"log_prob must be callable, not {type(log_prob).__name__}.")
        layout, values = layout_from_init(init, constraints, dtype)
        parameters = Parameters(layout, flat_start(layout, values))
        density = WrittenDensity(type(self).__name__, log_prob, parameters, batched)
        hold(self, lambda _: density_problem(density, data))

    def with_data(self, data: Any) -> Self:
        """The same problem on other data. Data of the same shapes reuse the compiled programs."""
        density = self._get(Replicas()).structure
        if density.reader is None:
            raise ModelError(
                "This target has no data to replace. Make it with data=..., and a log_prob that "
                "takes (params, data)."
            )
        return holding(type(self), lambda _: density.on(data).checked())

    @property
    def dtype(self) -> tf.DType:
        """The dtype of the parameters."""
        return self._get(Replicas()).dtype

    def __repr__(self) -> str:
        return repr(self._get(Replicas()))


Held = TypeVar("Held", bound=Target)


def hold(target: Held, build: Build, data: Any = None) -> Held:
    """Build the problem now or, for a dataset in a cluster, once a method brings a strategy."""
    options.require_eager()
    built: dict[int, Problem] = {}

    def on_first_use(replicas: Replicas) -> Problem:
        """The problem is the same for any number of workers, but all must help to build it."""
        if (count := replicas.num_workers) not in built and (count > 1 or not built):
            built[count] = build(replicas)
        return built[max(built)]

    now = None if is_dataset(data) and is_in_cluster() else build(Replicas())
    target._get = on_first_use if now is None else lambda _: now  # noqa: SLF001 (its own module)
    return target


def holding(kind: type[Held], build: Build, data: Any = None) -> Held:
    """A new target of class `kind`, made without calling its constructor."""
    return hold(object.__new__(kind), build, data)


def problem_of(target: Target, replicas: Replicas | None = None) -> Problem:
    return target._get(replicas or Replicas()).checked()  # noqa: SLF001 (its own module)


@dataclass(frozen=True, eq=False)
class WrittenDensity:
    """The user's log density function, and the reader of its data."""

    name: str
    function: Callable[..., Any]
    parameters: Parameters
    is_batched: bool = False
    reader: Reader | None = None
    example: Any = None  # The data that `reader` was learned from.
    data: Any = None  # The data of this problem.
    cache: ProgramCache = field(default_factory=ProgramCache)

    def on(self, data: Any) -> Problem["WrittenDensity"]:
        function, reader, layout = self.function, self.reader, self.parameters.layout
        check_rows({"data": data})
        tensors = reader.read(data) if reader else ()

        def log_prob(params: Any, data: Nest) -> tf.Tensor:
            arguments = [reader.present(data, layout.dtype)] if reader else []
            return function(params, *arguments)

        return Problem(
            kind="density",
            structure=replace(self, data=data),
            description=describe(self.name, layout),
            parameters=self.parameters,
            log_prob=log_prob,
            is_batched=self.is_batched,
            data=tensors,
            probe_data=tensors,
            fingerprint=tensors,
            check=checked_density,
            remedies=remedies.TARGET,
            cache=self.cache,
        )


def density_problem(density: WrittenDensity, data: Any) -> Problem[WrittenDensity]:
    """Build a `Target`'s problem. Without data, `log_prob` is first called by a method."""
    if data is None:
        return density.on(None)

    def attempt(reader: Reader) -> Problem:
        trial = replace(density, reader=reader, example=data, cache=ProgramCache())
        return trial.on(data).checked()

    return first_that_runs(attempt, readers(data, "data", density.parameters.layout.dtype, True))


def checked_density(problem: Problem) -> Problem:
    """Try out the density, whose code is the `function` of the problem's structure."""
    density = problem.density()
    density.rehearse(problem.data)
    written = problem.structure.function
    problem.cache.get("not random", lambda: density.refuse_if_random(written))
    doubts = tuple(checks.broadcast(density.broadcast, "log_prob"))
    for doubt in doubts:  # Now, and not only after a long run.
        warn_at_caller(doubt.sentence, UserWarning)
    return with_centred_angles(replace(problem, doubts=doubts))


# Distributions have nowhere to keep compiled programs, so their problems are kept, by value.
_DISTRIBUTION_PROBLEMS = ProgramCache(size=8)


def as_problem(
    target: Any, examples: Callable[[], Any] | None = None, replicas: Replicas | None = None
) -> Problem:
    """The checked `Problem` of anything that a method takes as its target.

    A bare function starts at 0, or else at the most probable of a batch of `examples()`.
    `replicas` share the reading of a dataset.
    """
    options.require_eager()
    if isinstance(target, Problem):
        return target.checked()
    if isinstance(target, Target):
        return problem_of(target, replicas)
    if isinstance(target, Pinned):
        return _DISTRIBUTION_PROBLEMS.get(target, lambda: _from_pinned(target))
    if is_distribution(target):
        named = as_named(target, "target")
        return _DISTRIBUTION_PROBLEMS.get(named.key(), lambda: _from_distribution(named))
    if callable(target):
        return _from_function(target, examples() if examples else None)
    raise ModelError(
        "The target must be a Target, a Model, a TFP distribution or a log density function, not "
        f"{type(target).__name__}."
    )


def _from_pinned(joint: Distribution) -> Problem:
    """With one array of observations, it is a model that can be checked and cross-validated."""
    if (model := pinned_rows(joint)) is None:
        return _from_distribution(as_named(joint, "target"))
    problem = joint_problem(model, "Target")
    return replace(problem, check=checked_density, remedies=remedies.DISTRIBUTION).checked()


def _from_distribution(named: Named) -> Problem:
    layout = named.layout()
    start = typical_start(named, layout)
    parameters = Parameters(layout, start, None, lambda n, seed, _: named.sample(n, seed), False)
    density = WrittenDensity("Target", lambda k: named.log_prob(named.schema.unpack(k)), parameters)
    return replace(density.on(None), remedies=remedies.DISTRIBUTION).checked()


def _from_function(log_prob: Callable[..., Any], batch: Any) -> Problem:
    first = 0.0 if batch is None else tf.nest.map_structure(lambda part: part[0], batch)
    problem = replace(problem_of(Target(log_prob, first)), remedies=remedies.BARE_FUNCTION)
    if batch is None:
        return problem
    schema = problem.layout.schema
    points = tf.cast(schema.to_columns(schema.unpack(batch)), problem.dtype)
    values = problem.density().values(points, ()).numpy()
    best = np.argmax(np.where(np.isfinite(values), values, -np.inf))
    return problem.with_parameters(start=points[best].numpy())
