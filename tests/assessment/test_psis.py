"""Pareto smoothing of many rows at once, against arviz-stats on one row at a time."""

import numpy as np
import pytest
from arviz_stats.base import array_stats
from scipy.special import log_softmax, logsumexp

from tfbayes.assessment import psis


def by_arviz(terms, removed):
    log_weights, k = array_stats.psislw(removed * terms)
    return logsumexp(terms + log_weights), logsumexp(terms, b=1 / len(terms)), k


def unsmoothed(terms):
    return logsumexp(terms + log_softmax(-terms))


@pytest.mark.parametrize("num_draws", [30, 225, 4000])
def test_the_values_are_those_of_arviz_stats(num_draws):
    rng = np.random.default_rng(0)
    terms = -0.5 * (np.geomspace(0.01, 3, 80)[:, None] * rng.normal(size=(80, num_draws)) + 1) ** 2
    removed, before = np.resize([1, 1, 0.3], 80), terms.copy()
    wanted = np.transpose([by_arviz(*each) for each in zip(terms, removed, strict=True)])
    assert wanted[2].min() < 0.3 and wanted[2].max() > 1
    np.testing.assert_allclose(psis.left_out(terms, removed), wanted, 1e-8, 1e-9)
    np.testing.assert_array_equal(terms, before)
    assert abs(unsmoothed(terms[-2]) - wanted[0, -2]) > 1e-3  # So smoothing shows.


def test_rows_without_a_tail_to_fit():
    terms = np.random.default_rng(0).normal(-1, 0.1, (8, 4000))
    terms[0] = -2  # Equal weights.
    terms[1, :500] = -3  # The largest weights are tied.
    terms[2, 0] = -900  # All other weights underflow.
    terms[3, 0] = terms[7, 0] = -np.inf
    terms[4, 0], terms[5, 0] = np.nan, np.inf
    outside, inside, k = psis.left_out(terms, np.array([1, 1, 1, 1, 1, 1, 0, 0.0]))
    np.testing.assert_array_equal(k, [0, 0, np.inf, np.inf, np.inf, np.inf, 0, 0])
    np.testing.assert_allclose(inside, logsumexp(terms, 1) - np.log(4000))
    np.testing.assert_allclose(outside, [*map(unsmoothed, terms[:3]), *inside[3:]])
    for few in (terms[6:7, :20], terms[6:7, :2]):
        outside, _, k = psis.left_out(few, np.ones(1))
        assert k == np.inf and outside == pytest.approx(unsmoothed(few[0]))
