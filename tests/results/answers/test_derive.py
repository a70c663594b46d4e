"""`derive` finds entries by label, and gives labels only where they are right."""

import numpy as np
import pytest
import tensorflow as tf

import tfbayes as tb
from tests.results import handmade


@pytest.fixture(scope="module")
def fit(linreg):
    return handmade.posterior(linreg.model, linreg.draws(200)[None])


@pytest.mark.parametrize("library", [np, tf])
def test_labels_follow_elementwise_work_only(fit, library):
    def fn(p):
        b = p["coefficients"]
        return {
            "odds": library.exp(b) * p["intercept"],
            "up": b > 0,
            "reversed": b[::-1],
            "sorted": library.sort(b),
            "summed": library.cumsum(b),
            "one": p["coefficients[dose]"],
        }

    found = fit.derive(fn)
    unlabelled = [f"{name}[{k}]" for name in ("reversed", "sorted", "summed") for k in (0, 1)]
    labelled = ["odds[age]", "odds[dose]", "up[age]", "up[dose]", "one"]
    assert sorted(found.summary().index) == sorted(labelled + unlabelled)
    np.testing.assert_array_equal(found.draws["one"], fit.draws["coefficients"][..., 1])


def test_an_entry_that_is_not_found_offers_the_near_ones(fit):
    for ask in (lambda: fit.derive(lambda p: p["dose"]), lambda: fit.summary("coefficients[dos]")):
        with pytest.raises(tb.ModelError, match=r"Did you mean 'coefficients\[dose\]'\?"):
            ask()
