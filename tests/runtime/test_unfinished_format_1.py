"""Runs cut off at format version 1. Every later release must finish them, so never rewrite them."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import tfbayes as tb
from tests.runtime import jobs, stored_runs
from tfbayes.legacy import journal
from tfbayes.runtime import archive

pytestmark = [
    pytest.mark.stored_seeds,
    pytest.mark.filterwarnings("ignore:The checkpoint was made"),
]

FOLDER = Path(__file__).parent / "unfinished_format_1"
# The draws a chain that each folder holds. The others were cut off in warm-up or in fitting.
NUM_KEPT = {
    "sample": 128,
    "sample_low_rank": 23,
    "sample_after_nuts": 23,
    "sample_network": 46,
    "metropolis_thinned": 69,
}


def stored_records(name, key):
    paths = sorted((FOLDER / name).glob("piece-*"))
    entries = [entry for path in paths for entry in archive.read(path)[1]["entries"]]
    return [entry["records"][key] for entry in entries if key in entry["records"]]


def assert_keeps_its_draws(name, result):
    positions = np.concatenate(stored_records(name, "position"))
    stored_runs.assert_begins_with(result, positions[-NUM_KEPT[name] :])


@pytest.mark.parametrize("name", [path.name for path in sorted(FOLDER.iterdir())])
def test_an_unfinished_run_keeps_what_it_had_and_finishes_right(name, tmp_path):
    folder = shutil.copytree(FOLDER / name, tmp_path / name)
    stored = {path: path.read_bytes() for path in folder.glob("piece-*")}
    with pytest.warns(UserWarning, match="from the stored (positions|parameters)"):
        result = stored_runs.call(name, folder)
    assert all(path.read_bytes() == content for path, content in stored.items())
    stored_runs.assert_right(name, result)
    if name in NUM_KEPT:
        assert_keeps_its_draws(name, result)
    elif isinstance(result, tb.Approximation):
        rows = np.concatenate(stored_records(name, "row"))[:, 0]
        history = result.history.to_numpy()
        np.testing.assert_array_equal(history[: len(rows), 1:], rows[:, 1:])
        # Its next step is from where it stopped: one step moves a mean by well under an sd.
        (mean, sd), following = np.split(rows[-1, 1:], 2), np.split(history[len(rows), 1:], 2)
        assert np.all(np.abs(following - np.stack([mean, sd])) < 0.2 * sd)


@pytest.mark.parametrize("phase", ["warm-up", "sampling"])
def test_an_import_that_is_cut_off_in_turn_loses_no_draw(phase, cut_off, tmp_path):
    once, twice = (shutil.copytree(FOLDER / "sample", tmp_path / each) for each in "ab")
    cut_off(lambda: stored_runs.call("sample", twice), phase, 20 if phase == "warm-up" else 150)
    result = stored_runs.call("sample", twice)
    assert_keeps_its_draws("sample", result)
    assert jobs.digest(result) == jobs.digest(stored_runs.call("sample", once))


def test_a_damaged_piece_is_named_and_the_remedy_works(tmp_path):
    folder = shutil.copytree(FOLDER / "sample", tmp_path / "run")
    (folder / "piece-000005.npz").write_bytes(b"PK")
    with pytest.raises(tb.ModelError, match="delete piece-000005.npz and all later"):
        stored_runs.call("sample", folder)
    for index in (5, 6):
        (folder / f"piece-00000{index}.npz").unlink()
    jobs.assert_exact(stored_runs.call("sample", folder))


@pytest.mark.parametrize(
    "answers, kept",
    [((None, None), 128), (([6], None), 0), ((None, [1, 7]), 0)],
    ids=["level", "peer behind", "last pieces end apart"],
)
def test_workers_import_the_pieces_that_all_of_them_have(answers, kept):
    snapshot = journal.read(FOLDER / "sample", jobs.WithAPeer(*answers), {})
    assert len(snapshot.kept.get("lp", ())) == kept
    with pytest.raises(tb.ModelError, match="Copy the fullest"):
        journal.read(FOLDER / "sample", jobs.WithAPeer([0]), {})
