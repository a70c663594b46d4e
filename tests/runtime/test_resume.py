"""Runs that are killed or interrupted in another process, and taken up in this one."""

import importlib
import shutil
import signal
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import tfbayes as tb
from tests import shards
from tests.runtime import jobs
from tfbayes.runtime.checkpoints import folder as checkpoints
from tfbayes.runtime.progress import Progress
from tfbayes.runtime.replicas import Replicas

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="It needs POSIX signals.")


@pytest.fixture(scope="module")
def aftermath(tmp_path_factory):
    root = tmp_path_factory.mktemp("killed")
    with jobs.Child("victim", root, log=root / "log") as child:
        child.listen()
        child.process.send_signal(signal.SIGINT)
        kept = child.listen()["kept"]
        child.listen()
        with pytest.raises(tb.InferenceError) as refusal:
            jobs.call("sample", checkpoint=root / "sample-late")
        child.process.kill()
        assert child.process.wait() == -signal.SIGKILL
    return SimpleNamespace(root=root, kept=kept, refusal=str(refusal.value))


def files_of_draws(folder):
    return {
        path.name: (path.stat().st_ino, path.stat().st_mtime_ns, path.read_bytes())
        for path in folder.glob("draws-*")
    }


@pytest.mark.parametrize("moment", ["early", "late", "interrupted"])
@pytest.mark.parametrize("method", jobs.CALLS)
def test_the_same_call_goes_on_to_the_very_same_result(
    aftermath, unbroken, steps_run, method, moment
):
    expected, folder = unbroken(method), aftermath.root / f"{method}-{moment}"
    before = files_of_draws(folder)
    steps_run.clear()
    assert jobs.digest(jobs.call(method, checkpoint=folder)) == jobs.digest(expected)
    assert 0 < sum(steps_run) <= expected.info["num_steps"] - 25
    assert bool(before) == (moment != "early" or method == "fit_vi")
    assert before.items() < files_of_draws(folder).items()
    assert jobs.digest(tb.load(folder)) == jobs.digest(expected)


def test_another_seed_gives_another_result(unbroken):
    assert jobs.digest(jobs.call("sample", seed=2)) != jobs.digest(unbroken("sample"))


def test_a_second_process_is_refused_while_the_first_lives(aftermath):
    assert "in use by another run" in aftermath.refusal


def test_ctrl_c_stops_an_endless_run_and_keeps_its_draws(aftermath, tmp_path):
    partial = tb.load(shutil.copytree(aftermath.root / "endless", tmp_path / "copy"), jobs.model())
    assert partial.draws["intercept"].shape == (8, aftermath.kept) and aftermath.kept >= 1
    assert "interrupted" in partial.diagnostics.problems[0]
    mean, sd = jobs.exact()
    assert np.all(np.abs(partial.draws["intercept"] - mean[1]) < 6 * sd[1])


@pytest.mark.parametrize("method", ["fit_vi", "sample"])
@pytest.mark.slow
def test_mini_batches_on_shards_go_on_with_fewer_workers(
    method, tmp_path, small_memory, monkeypatch
):
    """The workers are threads, whose replicas stand in for a strategy."""
    for name in ("vi", "sample"):
        module = importlib.import_module(f"tfbayes.methods.{name}")
        monkeypatch.setattr(module, "replicas_of", lambda given: given or Replicas())
    monkeypatch.setattr("tfbayes.models.target.is_in_cluster", lambda: True)
    rows, advance = shards.pairs(shards.write(tmp_path)), Progress.advance
    options = (
        {"num_steps": 800} if method == "fit_vi" else {"method": "stochastic", "target_ess": 1000}
    )

    def call(replicas):
        model, folder = shards.logistic(rows), tmp_path / "run"
        return getattr(tb, method)(model, strategy=replicas, checkpoint=folder, seed=0, **options)

    def stop(self, count):
        advance(self, count)
        if self._phase in ("fitting", "sampling") and self._done >= 500:
            raise tb.InferenceError("Stopped.")

    with monkeypatch.context() as patch:
        patch.setattr(Progress, "advance", stop)
        patch.setattr(checkpoints, "_SAVE_SECONDS", 0.0)
        assert list(map(str, shards.on_threads(3, call))) == ["Stopped."] * 3
    assert jobs.latest_snapshot(tmp_path / "run")["num_kept"] > 0
    first, second = shards.on_threads(2, call)
    assert jobs.digest(first) == jobs.digest(second)
    shards.assert_exact_logistic(first)
