import functools

import pytest

from tests.runtime import jobs, workers
from tfbayes.runtime.progress import Progress
from tfbayes.runtime.replicas import Replicas
from tfbayes.runtime.runner import Runner


@pytest.fixture(scope="session")
def unbroken():
    """By method, the result of a run with no checkpoint and no interruption."""
    return functools.cache(jobs.call)


@pytest.fixture
def steps_run(monkeypatch):
    """The length of each block that is really computed, as opposed to read from a checkpoint."""
    lengths, run = [], Replicas.run

    def counted(self, program, states, shared, controls):
        lengths.append(int(controls[0, 4] - controls[0, 3]))
        return run(self, program, states, shared, controls)

    monkeypatch.setattr(Replicas, "run", counted)
    return lengths


@pytest.fixture
def cut_off(monkeypatch):
    """Make a call, and interrupt it after so many steps of the `nth` phase of that name."""

    def cut(call, phase, steps, nth=1):
        begun, begin, advance = [], Progress.begin, Progress.advance

        def count_phases(self, name, *arguments):
            begun.append(name)
            begin(self, name, *arguments)

        def interrupt(self, count):
            advance(self, count)
            if self._phase == phase and begun.count(phase) >= nth and self._done >= steps:
                raise KeyboardInterrupt

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt) as caught:
            patch.setattr(Progress, "begin", count_phases)
            patch.setattr(Progress, "advance", interrupt)
            patch.setattr(Runner, "_affordable_steps", lambda *_: 7)
            call()
        return caught.value.partial

    return cut


@pytest.fixture(scope="session")
def isolated():
    reason = "Workers listen on every interface, and no network namespace can be made."
    return workers.loopback_only() or pytest.skip(reason)
