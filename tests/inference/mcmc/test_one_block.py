"""The one-block sampler, on densities whose moments are known."""

import numpy as np
import pandas as pd
import pytest
import scipy.stats
import tensorflow as tf

import tfbayes as tb
from tests.problems import assert_moments
from tfbayes.inference.core.run import Run
from tfbayes.inference.mcmc.one_block.chains import sample_in_one_block
from tfbayes.inference.mcmc.one_block.collapsed import Collapsed
from tfbayes.inference.mcmc.one_block.mixture import Mixture, Squash
from tfbayes.inference.mcmc.one_block.proposal import Proposal, fit_proposal
from tfbayes.inference.mcmc.policy import ChainOptions
from tfbayes.models.target import problem_of
from tfbayes.runtime.checkpoints.folder import Checkpoint

OPTIONS = ChainOptions("auto", 4000, None, None, None, 1, None)


def collapsed(log_prob):
    problem = problem_of(tb.Target(log_prob, np.zeros(2), dtype=tf.float64))
    return Collapsed(problem, np.zeros((1, 2)), 1e-6)


def sampled(own, proposal):
    run = Run("sample", own.problem, 0, False, None)
    run.modes = []
    return run.execute(lambda: sample_in_one_block(run, own, proposal, OPTIONS))


def bent(x):
    """The log of an exponential, as a scale's posterior is near 0, and a normal that follows it."""
    return x[0] - tf.exp(x[0]) - 0.5 * ((x[1] - tf.exp(x[0])) / 0.2) ** 2


BENT = [-np.euler_gamma, 1], [np.pi**2 / 6, 1.04]


def test_a_long_bent_tail_is_covered():
    found = sampled(own := collapsed(bent), fit_proposal(own))
    assert found.diagnostics.ok and found.info["acceptance_rate"] > 0.6
    assert_moments(found, *BENT, min_ess=4000, kurtosis=9)


def test_two_modes_get_their_own_shares():
    def two(x):
        near, far = (tf.reduce_sum(((x - centre) / 0.3) ** 2) for centre in (0.0, [-3.0, 2.0]))
        return tf.reduce_logsumexp([np.log(0.25) - near / 2, np.log(0.75) - far / 2])

    found = sampled(own := collapsed(two), fit_proposal(own))
    assert found.diagnostics.ok
    assert_moments(found, [-2.25, 1.5], 0.09 + 0.1875 * np.array([9, 4]), min_ess=4000)


def test_a_proposal_at_which_chains_stick_is_fitted_again():
    squash = Squash.around(np.zeros(2), np.ones(2))
    narrow = Mixture.near(
        np.ones(1), np.array([[0, 1.0]]), np.array([[[0.3, 0.2], [0.2, 0.3]]]), squash
    )
    found = sampled(collapsed(bent), Proposal(narrow.guarded(0.08, 2), 0.5))
    assert found.diagnostics.ok and found.draws.shape[1] < 3000
    assert_moments(found, *BENT, min_ess=4000, kurtosis=9)


def test_the_graph_draws_what_the_mixtures_density_says():
    squash = Squash(np.array([1.0]), np.array([0.5]))
    mixture = Mixture.near(
        np.array([0.3, 0.7]), np.array([[-2.0], [1]]), np.full((2, 1, 1), 2.0), squash
    )
    points, log_density = map(np.array, mixture.draw(20_000, tf.constant([0, 1])))
    points, log_density = (each[np.isfinite(log_density)] for each in (points, log_density))
    np.testing.assert_allclose(log_density, mixture.log_density(points), atol=1e-8)
    grid = np.linspace(-40, 40, 40_001)
    total = np.cumsum(np.exp(mixture.log_density(grid[:, None])))
    for shift, fits in ((0, True), (0.2, False)):
        shares = np.interp(points[:, 0] + shift, grid, total / total[-1])
        assert (scipy.stats.kstest(shares, "uniform").pvalue > 1e-4) == fits


@pytest.mark.filterwarnings("ignore::tfbayes.InferenceWarning")
def test_an_interrupted_run_goes_on_to_the_same_draws(tmp_path, monkeypatch):
    table = pd.DataFrame({"t": range(20), "y": np.random.default_rng(0).normal(size=20).cumsum()})
    model, settings = tb.regression("y ~ trend(t)", table), {"seed": 0, "num_draws": 150}
    whole, add, calls = tb.sample(model, **settings), Checkpoint.add, iter(range(3))

    def interrupting(*arguments):
        add(*arguments)
        if next(calls, None) is None:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Checkpoint, "add", interrupting)
        tb.sample(model, checkpoint=tmp_path, **settings)
    resumed = tb.sample(model, checkpoint=tmp_path, **settings)
    assert resumed.info["method"] == "one block"
    np.testing.assert_array_equal(resumed.draws["trend(t)"], whole.draws["trend(t)"])
