import functools

import pytest

from tests.runtime import jobs
from tfbayes.runtime.replicas import Local


@pytest.fixture(scope="session")
def unbroken():
    """By method, the result of a run with no checkpoint and no interruption."""
    return functools.cache(jobs.call)


@pytest.fixture
def steps_run(monkeypatch):
    """The length of each block that is really computed, as opposed to read from a journal."""
    lengths, run = [], Local.run

    def counted(self, program, states, shared, controls):
        lengths.append(int(controls[0, 4] - controls[0, 3]))
        return run(self, program, states, shared, controls)

    monkeypatch.setattr(Local, "run", counted)
    return lengths
