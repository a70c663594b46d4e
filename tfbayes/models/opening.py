"""Putting off the reading of a dataset until it is known which workers will share it."""

from collections.abc import Callable
from typing import Any

from tfbayes.data.rows.streams import is_stream
from tfbayes.models.problem import Problem
from tfbayes.runtime.collectives import is_in_cluster
from tfbayes.runtime.replicas import Replicas

Open = Callable[[Replicas], Problem]


class Unopened:
    """A problem that is made at its first use. It is the same, whoever shares the reading."""

    def __init__(self, open_among: Open) -> None:
        self._open_among = open_among
        self._by_num_workers: dict[int, Problem] = {}

    def among(self, replicas: Replicas) -> Problem:
        """Workers open it together even if some have opened it alone, since all must take part."""
        opened, count = self._by_num_workers, replicas.num_workers
        if count not in opened and (count > 1 or not opened):
            opened[count] = self._open_among(replicas)
        return opened[max(opened)]


def now_or_later(data: Any, open_among: Open) -> Problem | Unopened:
    """A model has no strategy, so on one of several workers its dataset waits for a method's."""
    return Unopened(open_among) if is_stream(data) and is_in_cluster() else open_among(Replicas())
