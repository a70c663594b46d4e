"""A new move takes one definition and one row of the table, as docs/contributing.md shows."""

import re
from pathlib import Path

import numpy as np
import pytest

import tfbayes as tb
from tests import problems
from tests.runtime import stored_runs
from tfbayes.inference.mcmc.moves import MOVES


@pytest.fixture
def langevin(monkeypatch):
    page = (Path(__file__).parents[3] / "docs" / "contributing.md").read_text(encoding="utf-8")
    namespace = {}
    section = page.partition("## Adding a gradient sampler")[2]
    exec(re.search(r"```python\n(.*?)```", section, re.DOTALL)[1], namespace)
    monkeypatch.setitem(MOVES, "langevin", namespace["MOVE"])


def test_a_new_move_samples_a_regression(langevin):
    model, mean, covariance, _ = problems.linear_gaussian()
    result = tb.sample(model, method="langevin", seed=0)
    problems.assert_moments(result, mean, np.diag(covariance), "coefficients")
    assert result.info["method"] == "langevin" and np.all(result.sample_stats["n_steps"] == 1)


def test_a_new_move_samples_a_network(langevin):
    result = tb.sample(stored_runs.network(), method="langevin", num_draws=3000, seed=0)
    stored_runs.assert_right("sample_network", result)
    assert result.info["method"] == "langevin" and np.all(result.sample_stats["n_steps"] == 1)


def test_a_name_that_is_not_in_the_table_is_refused():
    with pytest.raises(tb.ModelError, match="method must be one of"):
        tb.sample(problems.worked_example(), method="langevin")
