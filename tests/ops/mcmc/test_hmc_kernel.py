"""The HMC kernel in a user's own graph, alone and with a finished run's tuning."""

import numpy as np
import pytest
import scipy.stats
import tensorflow as tf
import tensorflow_probability as tfp

import tfbayes as tb

tfb, tfd = tfp.bijectors, tfp.distributions
Kernel = tb.ops.HamiltonianMonteCarlo
CHAINS = 2000


def last_state(kernel, state, steps, jit_compile=False):
    @tf.function(autograph=False, jit_compile=jit_compile)
    def run():
        trace = lambda _, results: results  # noqa: E731
        given = {"kernel": kernel, "trace_fn": trace, "seed": (1, 2)}
        return tfp.mcmc.sample_chain(1, state, num_burnin_steps=steps, **given)

    return tf.nest.map_structure(lambda part: part.numpy()[0], run())


def is_normal(values, sd=1.0):
    return scipy.stats.kstest(np.ravel(values / sd), "norm").pvalue > 1e-5


def test_chains_of_several_parts_reach_the_target_and_tfp_tunes_the_step():
    def log_prob(a, b):
        return -0.5 * (a**2 + tf.reduce_sum((b / 2) ** 2, -1))

    kernel = tfp.mcmc.DualAveragingStepSizeAdaptation(Kernel(log_prob, 0.01, 4), 40)
    (a, b), results = last_state(kernel, [tf.ones([2, 1000]), tf.ones([2, 1000, 3])], 80)
    assert is_normal(a) and is_normal(b, 2) and not is_normal(b)
    own = results.inner_results
    # On a normal the acceptance rate rises and falls with the step, so only the step is pinned.
    assert 0.8 < own.step_size < 2 and 0.5 < own.is_accepted.mean() < 1
    np.testing.assert_allclose(own.target_log_prob, log_prob(a, b), 1e-4)


def stretched(point):
    """Badly scaled and constrained. It takes one point or a batch."""
    wide = tfd.Normal(np.zeros(2), [1e-3, 1e3]).log_prob(point["x"])
    return tf.reduce_sum(wide, -1) + tfd.LogNormal(np.float64(0), 1).log_prob(point["scale"])


def test_a_finished_runs_tuning_brings_its_mass_matrix_and_constraints(tmp_path):
    init = {"x": np.zeros(2), "scale": np.float64(1)}
    target = tb.Target(stretched, init, constraints={"scale": tfb.Exp()})
    tb.sample(target, seed=0).save(tmp_path / "run")
    state = {"x": np.zeros((CHAINS, 2)), "scale": np.ones(CHAINS)}
    tuned = Kernel(stretched, tuning=tb.load(tmp_path / "run", target))
    found, results = last_state(tuned, state, 20)
    assert is_normal(found["x"], [1e-3, 1e3]) and is_normal(np.log(found["scale"]))
    np.testing.assert_allclose(results.target_log_prob, stretched(found))
    assert not is_normal(last_state(Kernel(stretched, 1e-3), state, 20)[0]["x"][:, 1], 1e3)
    with pytest.raises(tb.ModelError, match="The tuning is for"):
        Kernel(lambda x: -x, tuning=tuned.parameters["tuning"]).bootstrap_results(np.zeros(4))
    with pytest.raises(tb.ModelError, match="load it with its problem"):
        Kernel(stretched, tuning=tb.load(tmp_path / "run"))


@pytest.mark.slow
def test_the_tuning_straightens_a_funnel_under_xla():
    def funnel(v, x):
        inner = tfd.Normal(np.float64(0), tf.exp(v / 2)[..., None]).log_prob(x)
        return tfd.Normal(np.float64(0), 3).log_prob(v) + tf.reduce_sum(inner, -1)

    target = tb.Target(lambda p: funnel(p["v"], p["x"]), {"v": np.float64(0), "x": np.zeros(9)})
    tuning, state = tb.sample(target, seed=0).tuning, [np.zeros(CHAINS), np.ones((CHAINS, 9))]
    (v, x), _ = last_state(Kernel(funnel, tuning=tuning), state, 200, jit_compile=True)
    assert is_normal(v, 3) and is_normal(x[:, 0], np.exp(v / 2))
    assert not is_normal(last_state(Kernel(funnel, 0.5), state, 200)[0][0], 3)
