"""`Handle`: what users hold in place of a `Problem`, whose members are not public API."""

from collections.abc import Callable
from typing import Any, TypeVar

import tensorflow as tf

from tfbayes.data.rows.streams import is_dataset
from tfbayes.models.problem import Problem
from tfbayes.runtime.collectives import is_in_cluster
from tfbayes.runtime.replicas import Replicas

# Builds a problem, with the given replicas sharing the reading of its dataset.
Build = Callable[[Replicas], Problem]


class Handle:
    """The base of `Target` and `Model`. `hold` gives it its problem."""

    _get: Build

    @property
    def dtype(self) -> tf.DType:
        """The dtype of the parameters."""
        return self._get(Replicas()).dtype

    def __repr__(self) -> str:
        return repr(self._get(Replicas()))


Held = TypeVar("Held", bound=Handle)


def hold(handle: Held, build: Build, data: Any = None) -> Held:
    """Build the problem now or, for a dataset in a cluster, once a method brings a strategy."""
    built: dict[int, Problem] = {}

    def on_first_use(replicas: Replicas) -> Problem:
        """It is identical for any number of workers, but all must take part in building it."""
        if (count := replicas.num_workers) not in built and (count > 1 or not built):
            built[count] = build(replicas)
        return built[max(built)]

    now = None if is_dataset(data) and is_in_cluster() else build(Replicas())
    handle._get = on_first_use if now is None else lambda _: now  # noqa: SLF001 (its own module)
    return handle


def holding(kind: type[Held], build: Build, data: Any = None) -> Held:
    """A new handle, for the functions that return a ready model."""
    return hold(object.__new__(kind), build, data)


def problem_of(handle: Handle, replicas: Replicas | None = None) -> Problem:
    return handle._get(replicas or Replicas()).checked()  # noqa: SLF001 (its own module)
