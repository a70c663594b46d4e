"""Real workers, each with a shard of the rows."""

import signal

import numpy as np
import pytest

import tfbayes as tb
from tests import shards
from tests.runtime import jobs, sharded_cluster

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("small_memory")]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, isolated):
    """The folder, and the outcome of each round."""
    folder = tmp_path_factory.mktemp("sharded")
    shards.write(folder)
    with jobs.Child("sharded_cluster", folder, log=folder / "log", prefix=isolated) as child:
        rounds = [child.listen() for _ in range(3)]
    assert rounds[-1]["codes"] == [0, 0, 0], (folder / "log").read_text()[-6000:]
    return folder, rounds


def test_when_one_is_killed_the_others_say_so(cluster):
    for outcome, dead in zip(cluster[1], (2, 0), strict=False):
        assert outcome["codes"][dead] == -signal.SIGKILL
        survivors = outcome["facts"][:dead] + outcome["facts"][dead + 1 :]
        assert all("Another worker has stopped" in each["error"] for each in survivors)


def test_the_run_goes_on_with_other_numbers_of_workers_and_is_exact(cluster):
    folder, (*_, last) = cluster
    assert len({each["digest"] for each in last["facts"]}) == 1
    # Of ten steps each. The first two rounds left half of the draws to take.
    assert all(each["blocks"] <= 12 and each["split"] == "rows" for each in last["facts"])
    model = shards.logistic(shards.pairs(shards.files(folder)))
    shards.assert_exact_logistic(tb.load(folder / "run", model))


def test_each_reads_only_its_own_files(cluster):
    assert [each["opened"] for each in cluster[1][-1]["facts"]] == [["0"], ["1"], ["2", "3"]]


@pytest.mark.parametrize("method", ["laplace", "vi", "stochastic"])
def test_the_other_methods_find_the_posterior_on_every_worker(cluster, method):
    results = [tb.load(cluster[0] / f"{method}-{worker}.npz") for worker in range(3)]
    assert all(each.mean() == results[0].mean() for each in results)
    shards.assert_exact_logistic(results[0])


@pytest.mark.parametrize("name", ["regression", "network"])
def test_laplace_predicts_as_it_does_on_one_worker(cluster, name):
    model = getattr(sharded_cluster, name)(shards.files(cluster[0]))
    x = shards.TABLE if name == "regression" else shards.X[:, None]
    shared = tb.load(cluster[0] / f"{name}-1.npz", model).predict(x)
    alone = tb.fit_laplace(model, seed=1).predict(x)
    np.testing.assert_allclose(shared.mean(), alone.mean(), atol=1e-5)
    np.testing.assert_allclose(shared.epistemic_variance(), alone.epistemic_variance(), rtol=1e-3)


def test_predictions_come_in_the_order_of_the_dataset(cluster):
    model = shards.logistic(shards.pairs(shards.files(cluster[0])))
    alone = tb.load(cluster[0] / "laplace-0.npz", model).predict(shards.X)
    np.testing.assert_allclose(np.load(cluster[0] / "means.npy"), alone.mean(), rtol=1e-5)
    for each in cluster[1][-1]["facts"]:
        assert each["score"] == pytest.approx(alone.log_prob(shards.CLASS).sum(), rel=1e-5)


def test_workers_that_disagree_are_all_refused(cluster):
    for each in cluster[1][-1]["facts"]:
        assert "models differ in their data" in each["other rows"]
        assert "different values of seed" in each["other seeds"]
