import errno
import shutil
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow_probability as tfp

import tfbayes as tb
from tests import shards
from tests.runtime import jobs
from tfbayes.legacy.checkpoints import IMPLIED
from tfbayes.runtime import archive, seeds
from tfbayes.runtime.checkpoints import folder as checkpoint
from tfbayes.runtime.checkpoints.folder import Checkpoint
from tfbayes.runtime.checkpoints.snapshot import Snapshot, StageProgress
from tfbayes.runtime.progress import Progress
from tfbayes.runtime.replicas import Replicas
from tfbayes.runtime.runner import Runner

WALK = "metropolis_hastings"


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(checkpoint, "_SAVE_SECONDS", 0.0)
        patch.setattr(Runner, "_affordable_steps", lambda *_: 500)
        jobs.call(WALK, checkpoint=folder)
    return folder


@pytest.fixture
def unfinished(whole, tmp_path):
    folder = shutil.copytree(whole, tmp_path / "run")
    last = [sorted(folder.glob(f"{kind}-*"))[-1] for kind in ("snapshot", "draws")]
    for path in [folder / "result.npz", *last]:
        path.unlink()
    return folder


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.glob("*.npz")}


@pytest.mark.parametrize("method", jobs.CALLS)
def test_draws_do_not_depend_on_blocks_or_the_progress_bar(
    method, unbroken, steps_run, monkeypatch, capsys
):
    expected, lengths = unbroken(method), np.random.default_rng(0)
    steps_run.clear()
    monkeypatch.setattr(Runner, "_affordable_steps", lambda *_: int(lengths.integers(1, 60)))
    assert jobs.digest(jobs.call(method, progress=True)) == jobs.digest(expected)
    assert max(steps_run) < 60 and method in capsys.readouterr().err


@pytest.mark.parametrize("method", jobs.CALLS)
def test_a_finished_folder_answers_without_running(method, unbroken, steps_run, tmp_path):
    first = jobs.call(method, checkpoint=str(tmp_path / "new" / "run"))
    steps_run.clear()
    again = jobs.call(method, checkpoint=tmp_path / "new" / "run")
    assert not steps_run
    assert jobs.digest(again) == jobs.digest(first) == jobs.digest(unbroken(method))
    np.testing.assert_array_equal(again.predict([1.0]).mean(), first.predict([1.0]).mean())


def test_without_a_seed_the_folders_own_is_taken_up(unfinished, unbroken):
    resumed = jobs.call(WALK, checkpoint=unfinished, seed=None)
    assert jobs.digest(resumed) == jobs.digest(unbroken(WALK))


@pytest.mark.parametrize(
    "change, named",
    [
        (lambda: {"seed": 2}, "seed"),
        (lambda: {"num_draws": 1501}, "num_draws"),
        (lambda: {"thin": 1, "num_chains": 4}, "num_chains, thin"),
        (lambda: {"step_size": 0.1}, "step_size"),
        (
            lambda: {
                "proposal": {
                    "coefficients": tfp.distributions.Normal([2.0], 1.0),
                    "intercept": tfp.distributions.Normal(1.0, 1.0),
                }
            },
            "proposal",
        ),
        (lambda: {"target": jobs.model().with_data(jobs.X, jobs.Y + 1e-9)}, "data"),
        (
            lambda: {"target": tb.linear_regression(jobs.X, jobs.Y, prior_scale=6, noise_scale=1)},
            "log density",
        ),
    ],
)
def test_a_folder_from_another_run_is_refused_and_left_alone(unfinished, change, named):
    before = contents(unfinished)
    with pytest.raises(tb.ModelError, match=f"different .*{named}"):
        jobs.call(WALK, checkpoint=unfinished, **change())
    assert contents(unfinished) == before


def test_another_method_or_optimiser_is_refused(whole, tmp_path):
    with pytest.raises(tb.ModelError, match="different method"):
        jobs.call("sample", checkpoint=whole)
    jobs.call("fit_vi", checkpoint=tmp_path, num_steps=10)
    with pytest.raises(tb.ModelError, match="different optimizer"):
        jobs.call("fit_vi", checkpoint=tmp_path, num_steps=10, optimizer=keras.optimizers.SGD())


@pytest.mark.parametrize("harm", ["truncated", "deleted", "replaced"])
def test_damaged_draws_are_named_and_the_remedy_works(unfinished, unbroken, steps_run, harm):
    expected, path = unbroken(WALK), unfinished / "draws-000003.npz"
    if harm == "deleted":
        path.unlink()
    else:
        other = (unfinished / "run.npz").read_bytes()
        path.write_bytes(path.read_bytes()[:-40] if harm == "truncated" else other)
    with pytest.raises(tb.ModelError, match="delete draws-000003.npz and all later"):
        jobs.call(WALK, checkpoint=unfinished)
    for later in unfinished.glob("draws-*"):
        if later >= path:
            later.unlink()
    steps_run.clear()
    assert jobs.digest(jobs.call(WALK, checkpoint=unfinished)) == jobs.digest(expected)
    assert sum(steps_run) == 3000  # Warm-up was not lost with them.


def test_a_damaged_snapshot_is_named_and_the_remedy_works(unfinished, unbroken):
    path = max(unfinished.glob("snapshot-*"))
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(tb.ModelError, match=f"delete {path.name}"):
        jobs.call(WALK, checkpoint=unfinished)
    path.unlink()
    assert jobs.digest(jobs.call(WALK, checkpoint=unfinished)) == jobs.digest(unbroken(WALK))


def test_only_kept_draws_and_a_few_snapshots_are_stored(whole, unbroken):
    pieces = [archive.read(path)[1]["position"] for path in sorted(whole.glob("draws-*"))]
    np.testing.assert_array_equal(
        np.concatenate(pieces)[..., 1].T, unbroken(WALK).draws["intercept"]
    )
    assert len(list(whole.glob("snapshot-*"))) == 4


@pytest.mark.stored_seeds
def test_an_option_that_is_newer_than_a_folder_is_compared_with_its_old_value(tmp_path):
    folder = shutil.copytree(Path(__file__).parent / "unfinished_format_1/sample", tmp_path / "run")
    with pytest.raises(tb.ModelError, match="with different split"):
        jobs.call("sample", checkpoint=folder, num_chains=4, split="rows")


@pytest.mark.parametrize("method", jobs.CALLS)
def test_every_option_newer_than_format_1_has_an_old_value(method, tmp_path):
    jobs.call(method, checkpoint=tmp_path)
    first = Path(__file__).parent / "unfinished_format_1" / method
    new, old = (set(archive.read(each / "run.npz")[1]) for each in (tmp_path, first))
    assert new - old <= {*IMPLIED, "learned"}


def test_a_full_disk_stops_the_run_and_loses_nothing(unfinished, unbroken, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    before = contents(unfinished)
    with monkeypatch.context() as patch:
        patch.setattr(archive.os, "fsync", full)
        with pytest.raises(tb.InferenceError, match="No space left.*same call again"):
            jobs.call(WALK, checkpoint=unfinished)
    assert contents(unfinished) == before
    (unfinished / f".half-written{archive.TEMPORARY_SUFFIX}").write_bytes(b"PK")
    assert jobs.digest(jobs.call(WALK, checkpoint=unfinished)) == jobs.digest(unbroken(WALK))
    assert not list(unfinished.glob(f"*{archive.TEMPORARY_SUFFIX}"))


def test_what_is_no_checkpoint_is_refused(unfinished):
    with pytest.raises(tb.ModelError, match="is a file"):
        jobs.call(WALK, checkpoint=unfinished / "run.npz")
    with pytest.raises(tb.ModelError, match="folder"):
        jobs.call(WALK, checkpoint=True)
    with pytest.raises(tb.ModelError, match="holds no result"):
        tb.load(unfinished)
    (unfinished / "run.npz").unlink()
    with pytest.raises(tb.ModelError, match="no run.npz"):
        jobs.call(WALK, checkpoint=unfinished)


def test_ctrl_c_without_a_checkpoint_hands_over_every_draw_shown(unbroken, monkeypatch):
    expected = unbroken(WALK).draws["intercept"]

    def interrupt(self, count):
        self._done += count
        if self._phase == "sampling" and self._done > 1000:
            raise KeyboardInterrupt

    monkeypatch.setattr(Runner, "_affordable_steps", lambda *_: 100)
    monkeypatch.setattr(Progress, "advance", interrupt)
    with pytest.raises(KeyboardInterrupt) as caught:
        jobs.call(WALK)
    shown = 1100 // jobs.CALLS[WALK]["thin"]
    np.testing.assert_array_equal(caught.value.partial.draws["intercept"], expected[:, :shown])


def saved_steps(folder, count):
    saved = Checkpoint(folder, {}, 0, Replicas())
    saved.mark(Snapshot("sampling", "", {}))
    for done in range(1, count + 1):
        block = {"x": np.full((1, 1), done)}
        saved.add(StageProgress({"index": 1, "kept": True}, done, {}, [block]), seconds=60)
    saved.close()


# Whether the peer has finished, and then its newest snapshots: number, stage and steps done.
@pytest.mark.parametrize(
    "snapshots, kept",
    [(None, 3), ([1, 0, 2, 0, 0, 1, -1, -1, -1], 2), ([2, 0, 7, 1, 0, 2, 0, 0, 1], 2)],
    ids=["level", "peer behind", "last snapshots end apart"],
)
def test_workers_go_on_from_the_last_snapshot_that_all_of_them_have(tmp_path, snapshots, kept):
    saved_steps(tmp_path, 3)
    saved = Checkpoint(tmp_path, {}, 0, jobs.WithAPeer(None, snapshots))
    (stage,) = saved.resumed.since
    assert stage.done == kept and stage.records[0]["x"].ravel().tolist() == [1, 2, 3][:kept]
    assert len(list(tmp_path.glob("snapshot-*"))) == len(list(tmp_path.glob("draws-*"))) == kept
    saved.close()


def portable_steps(root, counts):
    """A run split by rows, whose workers had saved so many steps."""
    for worker, count in enumerate(counts):
        saved_steps(folder := root / (f"worker-{worker}" if worker else ""), count)
        identity = {"split": "rows", "temperature": 1, "seed": seeds.root_seed(0)}
        archive.write(folder / "run.npz", "run", identity)


def steps_resumed(roots, **identity):
    def work(replicas):
        saved = Checkpoint(
            roots[replicas.worker],
            {"split": "rows", "temperature": 1, **identity},
            0,
            replicas,
            "",
            True,
        )
        saved.close()
        return saved.resumed.since[0].records[0]["x"].ravel().tolist()

    return shards.on_threads(len(roots), work)


def test_a_run_split_by_rows_goes_on_from_the_fullest_copy_that_is_whole(tmp_path):
    portable_steps(tmp_path, [4, 3])
    (tmp_path / "draws-000001.npz").write_bytes(b"damaged")
    assert steps_resumed([tmp_path] * 3) == [[1, 2, 3]] * 3


def test_it_goes_on_when_the_first_machine_is_lost_and_the_rest_move_up(tmp_path):
    portable_steps(tmp_path / "all", [2, 2, 3])
    for worker in "12":
        shutil.copytree(tmp_path / f"all/worker-{worker}", tmp_path / f"{worker}/worker-{worker}")
    assert steps_resumed([tmp_path / "1", tmp_path / "2"]) == [[1, 2, 3]] * 2


def test_a_refused_call_leaves_nothing_with_a_new_worker(tmp_path):
    portable_steps(tmp_path / "old", [2])
    roots = [tmp_path / "old", tmp_path / "new"]
    assert all("different temperature" in str(k) for k in steps_resumed(roots, temperature=2))
    assert steps_resumed(roots) == [[1, 2]] * 2


def test_a_worker_that_lost_its_folder_does_not_cost_the_others_theirs(tmp_path):
    saved_steps(tmp_path, 5)
    before = contents(tmp_path)
    with pytest.raises(tb.ModelError, match="Copy the fullest"):
        Checkpoint(tmp_path, {}, 0, jobs.WithAPeer(None, [-1] * 9))
    assert contents(tmp_path) == before
