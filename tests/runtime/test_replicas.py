import signal
import sys

import numpy as np
import pytest
import tensorflow as tf

import tfbayes as tb
from tests import shards
from tests.runtime import jobs

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="It needs POSIX processes.")


@pytest.fixture(scope="module")
def mirrored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mirrored")
    with jobs.Child("two_devices", folder, log=folder / "log") as child:
        return folder, child.listen()


@pytest.mark.slow
def test_importing_changes_no_global_state(mirrored):
    assert mirrored[1]["changed"] == []


@pytest.mark.parametrize("name", [*jobs.CALLS, "batches"])
@pytest.mark.slow
def test_two_replicas_find_the_exact_posterior(mirrored, name):
    result = tb.load(mirrored[0] / name, jobs.model())
    jobs.assert_exact(result)
    if isinstance(result, tb.Posterior):  # Replicas with one random stream would move together.
        correlation = np.corrcoef(np.diff(result.draws["intercept"]))
        assert np.abs(np.diag(correlation, len(correlation) // 2)).mean() < 0.3


@pytest.mark.parametrize("method", jobs.CALLS)
@pytest.mark.slow
def test_a_seed_repeats_under_a_strategy_even_inside_its_scope(mirrored, method):
    assert mirrored[1][f"{method} repeats"]


@pytest.mark.parametrize("method", jobs.CALLS)
@pytest.mark.slow
def test_every_program_runs_on_the_device_in_scope(mirrored, method):
    assert mirrored[1][f"{method} on CPU:1"] == ["CPU:1"]


@pytest.mark.slow
def test_two_devices_can_split_the_rows(mirrored):
    shards.assert_exact_logistic(tb.load(mirrored[0] / "rows"))
    shards.assert_exact_logistic(tb.load(mirrored[0] / "laplace.npz"))
    assert mirrored[1]["parts on"] == ["CPU:0", "CPU:1"]
    assert mirrored[1]["predictions differ by"] < 1e-6
    assert mirrored[1]["networks differ by"] < 1e-4


@pytest.mark.slow
def test_what_cannot_be_split_is_refused(mirrored):
    assert "multiple of 2" in mirrored[1]["uneven"]
    with pytest.raises(tb.ModelError, match="tf.distribute.Strategy"):
        jobs.call("sample", strategy="mirrored")
    with pytest.raises(tb.ModelError, match="number of replicas"):
        jobs.call("sample", checkpoint=mirrored[0] / "sample")


@pytest.mark.parametrize(
    "strategy", [tf.distribute.get_strategy, lambda: tf.distribute.OneDeviceStrategy("CPU:0")]
)
def test_a_strategy_of_one_replica_changes_nothing(strategy, unbroken):
    result = jobs.call("metropolis_hastings", strategy=strategy())
    assert jobs.digest(result) == jobs.digest(unbroken("metropolis_hastings"))


@pytest.mark.slow
def test_when_a_worker_dies_the_other_says_so_and_both_resume_exactly(tmp_path, isolated):
    with jobs.Child("cluster", tmp_path, log=tmp_path / "log", prefix=isolated) as child:
        broken = child.listen()
        survivor, dead = broken["facts"]
        assert broken["codes"][1] == -signal.SIGKILL, child.log.read_text()
        assert "Another worker has stopped" in survivor.pop("error", child.log.read_text())
        with pytest.raises(tb.ModelError, match="holds no result"):
            tb.load(tmp_path / "metropolis_hastings")
        assert list((tmp_path / "metropolis_hastings").glob("snapshot-*"))
        resumed = child.listen()
    first, second = resumed["facts"]
    assert resumed["codes"] == [0, 0] and first == second
    assert first.pop("no seed") != survivor["unbroken"]
    assert first["metropolis_hastings"] == survivor["unbroken"] == dead["unbroken"]
    for method in first:
        jobs.assert_exact(tb.load(tmp_path / method))


@pytest.mark.parametrize("method", jobs.CALLS)
def test_a_gpu_finds_the_exact_posterior(method):
    if not tf.config.list_physical_devices("GPU"):
        pytest.skip("There is no GPU.")
    with tf.device("GPU:0"):
        jobs.assert_exact(jobs.call(method))
