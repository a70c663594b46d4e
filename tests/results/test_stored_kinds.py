"""Files of processes, series, curves, the horseshoe and imputation, which every release must read.

`stored_regressions.write` wrote the folder from `stored_kinds`. Never write it again.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import tfbayes as tb
from tests.results import stored_kinds as stored
from tests.results.stored_regressions import call

FOLDER = Path(__file__).parent / "format_4" / "kinds"


@pytest.mark.stored_seeds
@pytest.mark.parametrize("name", stored.RESULTS)
def test_a_stored_result_reports_what_it_did(name):
    path, model = FOLDER / f"{name}.npz", stored.RESULTS[name][0]()
    expected = json.loads((FOLDER / "readings.json").read_text())[name]
    found = stored.readings(name, tb.load(path, model))
    assert found.pop("labels") == expected.pop("labels")
    for key, values in expected.items():
        np.testing.assert_allclose(found[key], values, rtol=1e-5, atol=1e-8, equal_nan=False)
    alone = tb.load(path).summary()[["mean", "sd"]]
    np.testing.assert_allclose(np.ravel(alone), expected["summary"], rtol=1e-5, atol=1e-8)


@pytest.mark.slow
@pytest.mark.stored_seeds
@pytest.mark.parametrize("name", stored.UNFINISHED)
def test_an_unfinished_run_goes_on(name, tmp_path):
    build, method, options, _ = stored.UNFINISHED[name]
    folder = shutil.copytree(FOLDER / f"unfinished_{name}", tmp_path / "run")
    before = tb.load(folder).draws["intercept"]
    found, fresh = (call(build(), method, options, **k) for k in ({"checkpoint": folder}, {}))
    assert found.info["method"] == name.replace("_", " ") and 0 < before.shape[1] < 80
    np.testing.assert_allclose(found.draws["intercept"][:, : before.shape[1]], before)
    ours, theirs = (each.summary("coefficients[x]").iloc[0] for each in (found, fresh))
    assert abs(ours["mean"] - theirs["mean"]) < 0.5 * theirs["sd"]
