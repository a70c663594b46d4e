"""Regressions that earlier code stored. Every later release must read them as it did.

`stored_regressions.write` wrote each folder, with the code of its format. Never write them again.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import tfbayes as tb
from tests.results import stored_regressions as stored
from tests.runtime import jobs
from tfbayes.runtime import archive

FOLDERS = {3: Path(__file__).parent / "format_3" / "regressions"}


@pytest.mark.parametrize("version", FOLDERS)
@pytest.mark.parametrize("name", stored.RESULTS)
def test_a_stored_regression_reports_what_it_did(name, version):
    path, model = FOLDERS[version] / f"{name}.npz", stored.RESULTS[name][0]()
    expected = json.loads((FOLDERS[version] / "readings.json").read_text())[name]
    found = stored.readings(name, tb.load(path, model))
    assert found.pop("labels") == expected.pop("labels")
    for key, values in expected.items():
        np.testing.assert_allclose(found[key], values, rtol=1e-5, atol=1e-8, err_msg=key)
    alone = tb.load(path).summary()[["mean", "sd"]]
    np.testing.assert_allclose(np.ravel(alone), expected["summary"], rtol=1e-5, atol=1e-8)


@pytest.mark.stored_seeds
@pytest.mark.filterwarnings("ignore:The checkpoint was made")
@pytest.mark.parametrize("version", FOLDERS)
@pytest.mark.parametrize("name", stored.UNFINISHED)
def test_an_unfinished_regression_keeps_what_it_had_and_finishes_right(name, version, tmp_path):
    build, method, options, _ = stored.UNFINISHED[name]
    source, model = FOLDERS[version] / f"unfinished_{name}", build()
    result = stored.call(model, method, options, checkpoint=shutil.copytree(source, tmp_path / "c"))
    assert result.diagnostics.ok or method == "fit_vi", result.diagnostics

    # The slope is nearly orthogonal to the groups, so least squares has its mean.
    table = stored.table()
    design = np.c_[table["x"], table["g"].to_numpy()[:, None] == table["g"].unique().to_numpy()]
    design = np.c_[design, table["kind"] == "b"] if name == "linear" else design
    slope = result.summary("coefficients[x]").iloc[0]
    assert abs(slope["mean"] - np.linalg.lstsq(design, table["real"])[0][0]) < 0.15 * slope["sd"]

    if method == "sample":
        partial = tb.load(source, model).to_dataframe()
        assert len(partial) >= 100
        np.testing.assert_allclose(result.to_dataframe().loc[partial.index], partial, rtol=1e-9)
    else:
        pieces = range(*jobs.latest_snapshot(source)["pieces"])
        rows = np.concatenate(
            [archive.read(source / f"draws-{k:06d}.npz")[1]["row"] for k in pieces]
        )
        np.testing.assert_array_equal(result.history.to_numpy()[: len(rows), 1:], rows[:, 0, 1:])
