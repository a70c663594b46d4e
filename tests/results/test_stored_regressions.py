"""Regressions that earlier code stored. Every later release must read them as it did.

`stored_regressions.write` wrote each folder, with the code of its format. Never write them again.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import tensorflow_probability as tfp

import tfbayes as tb
from tests.results import stored_regressions as stored
from tests.runtime import jobs
from tfbayes.formulas import pilot
from tfbayes.formulas.parameters import defaults
from tfbayes.models.probe import log_prob_at, probe_points
from tfbayes.models.target import as_problem
from tfbayes.runtime import archive

FOLDERS = {k: Path(__file__).parent / f"format_{k}" / "regressions" for k in (3, 4)}


def each_file(names):
    """The readings of an approximation come from draws with a seed of our own."""
    marks = {k: [pytest.mark.stored_seeds] * (stored.RESULTS[k][1] != "sample") for k in names}
    return pytest.mark.parametrize("name", [pytest.param(k, marks=marks[k]) for k in names])


def assert_reports_what_it_did(name, version):
    path, model = FOLDERS[version] / f"{name}.npz", stored.RESULTS[name][0]()
    expected = json.loads((FOLDERS[version] / "readings.json").read_text())[name]
    found = stored.readings(name, tb.load(path, model))
    assert found.pop("labels") == expected.pop("labels")
    for key, values in expected.items():
        np.testing.assert_allclose(found[key], values, rtol=1e-5, atol=1e-8, err_msg=key)
    alone = tb.load(path).summary()[["mean", "sd"]]
    np.testing.assert_allclose(np.ravel(alone), expected["summary"], rtol=1e-5, atol=1e-8)


@pytest.mark.parametrize("version", FOLDERS)
@each_file(stored.RESULTS)
def test_a_stored_regression_reports_what_it_did(name, version):
    assert_reports_what_it_did(name, version)


@pytest.mark.parametrize("version", FOLDERS)
@each_file(["gaussian", "ordinal", "vi", "linear"])
def test_new_default_priors_and_a_new_pilot_leave_a_stored_file_as_it_was(
    name, version, monkeypatch
):
    def probe():
        problem = as_problem(stored.RESULTS[name][0]())
        return log_prob_at(problem, probe_points(problem.start))

    before = probe()
    for constant in ("WEAK", "WEAK_BEHIND_A_LINK", "_GROUP_SD", "_SMOOTH_SD"):
        monkeypatch.setattr(defaults, constant, 0.7)
    monkeypatch.setattr(defaults, "cutpoints", lambda: tfp.distributions.Cauchy(np.float64(0), 2))
    monkeypatch.setattr(pilot, "_SWEEPS", 1)
    assert np.abs(probe() - before).min() > 0.1
    assert_reports_what_it_did(name, version)


@pytest.mark.parametrize("version", FOLDERS)
def test_a_stored_regression_refuses_other_data_and_other_priors(version):
    formula, table = "real ~ x + (1 | g)", stored.table()
    prior = {"noise_scale": tfp.distributions.HalfNormal(0.5)}
    # Format 3 holds the density only in coordinates that move with a shift of every row.
    shift = 0.5 if version > 3 else 0.5 * (table.index == 0)
    for other in (
        tb.regression(formula, table.assign(real=table["real"] + shift)),
        tb.regression(formula, table.assign(x=table["x"] ** 2)),
        tb.regression(formula, table, priors=prior),
    ):
        with pytest.raises(tb.ModelError, match="does not match the file"):
            tb.load(FOLDERS[version] / "laplace.npz", other)


def test_a_model_whose_rows_lie_beyond_the_stored_knots_is_refused():
    formula, table = stored.FAMILIES["beta"][0], stored.table()
    other = tb.regression(formula, table.assign(t=table["t"] + 10), family="beta")
    with pytest.raises(tb.ModelError, match="does not match the file"):
        tb.load(FOLDERS[4] / "beta.npz", other)


def test_a_regressions_approximation_is_stored_without_draws(tmp_path):
    fit = stored.call(stored.grouped(), "fit_laplace", {})
    fit.save(path := tmp_path / "fit.npz")
    with np.load(path) as file:
        assert json.loads(file["header"].item())["library"] == tb.__version__
    assert path.stat().st_size < 50_000
    draws, again = (each.sample(50, seed=0).draws for each in (fit, tb.load(path)))
    np.testing.assert_allclose(again["g"], draws["g"], rtol=1e-9)


@pytest.mark.stored_seeds
@pytest.mark.filterwarnings("ignore:The checkpoint was made")
@pytest.mark.parametrize("version", FOLDERS)
@pytest.mark.parametrize("name", stored.UNFINISHED)
@pytest.mark.slow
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
