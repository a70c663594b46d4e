"""Plots for a paper: what they show, and that their labels can be read."""

import itertools

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest

import tfbayes as tb
from tests.results.answers.test_averages import near_start

JOBS = ["Skilled manual worker", "Managerial and professional", "Unemployed, seeking work"]
TABLE = pd.DataFrame({"time": np.arange(96) / 12, "month": np.arange(96) % 12})
TABLE["job"], TABLE["site"] = np.repeat(JOBS, 32), np.arange(96) % 5
TABLE["income"], TABLE["y"] = np.random.default_rng(0).normal(size=(2, 96)) * [[1e5], [1]]


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


@pytest.fixture(scope="module")
def fit():
    return near_start(tb.regression("y ~ job * time + income + (1 | site)", TABLE))


def test_effects_show_interactions_and_say_what_is_held(fit):
    figure = fit.plot("effects", prob=0.8, data=True)
    assert [ax.get_xlabel() for ax in figure.axes] == ["job", "time", "income", "time"]
    assert "80%" in figure.get_suptitle() and "time = 3.958" in figure.get_supxlabel()
    slopes = [np.polyfit(*line.get_data(), 1)[0] for line in figure.axes[-1].lines]
    np.testing.assert_allclose(slopes, fit.slope("time", by="job").mean(), 1e-5)
    assert [k.get_text() for k in figure.axes[-1].get_legend().get_texts()] == sorted(JOBS)
    assert all(label.get_rotation() for label in figure.axes[0].get_xticklabels())
    with pytest.raises(tb.ModelError, match="Did you mean 'job'"):
        fit.plot("effects", names=["time:jobs"])


def test_a_forest_sorts_sets_unlike_values_apart_and_adds_the_population(fit):
    labels = [ax.get_yticklabels() for ax in fit.plot("forest", names="coefficients").axes]
    assert [each.get_text() for each in labels[-1]] == ["coefficients[income]"]
    (ax,) = fit.plot("forest", names="site", population=True, prob=0.6).axes
    levels = fit.draws["site"][0, ..., 0] + fit.draws["intercept"][0, :, None]
    order = np.argsort(-np.median(levels, 0))
    ends = np.array(ax.collections[0].get_segments())[..., 0]
    np.testing.assert_allclose(ends, np.quantile(levels, [0.2, 0.8], 0).T[order])
    with pytest.raises(tb.ModelError, match='option of plot\\("forest"\\)'):
        fit.plot("pairs", population=True)


@pytest.mark.slow
def test_a_seasonal_series_is_one_line_unless_it_is_split():
    prediction = near_start(tb.regression("y ~ time + C(month)", TABLE)).predict(TABLE)
    assert [len(line.get_xdata()) for line in prediction.plot("time").lines] == [96]
    assert len(prediction.plot("time", by="job").get_legend().get_texts()) == 4
    titles = [ax.get_title() for ax in prediction.plot("time", by="month")]
    assert titles == [f"month = {month}" for month in range(12)]


@pytest.mark.slow
@pytest.mark.parametrize("kind", [None, "density", "forest", "pairs", "check", "effects"])
def test_every_plot_takes_axes_and_has_labels_that_stand_apart(fit, kind):
    figure = fit.plot(kind)
    figure.draw_without_rendering()
    assert not figure.get_suptitle().startswith("by hand")
    boxes = [ax.get_tightbbox() for ax in figure.axes]
    assert not any(one.overlaps(other) for one, other in itertools.combinations(boxes, 2))
    figure, ax = plt.subplots()
    count = len(plt.get_fignums())
    assert fit.plot(kind, prob=0.5, ax=ax) is figure
    assert ax.has_data() and len(plt.get_fignums()) == count
