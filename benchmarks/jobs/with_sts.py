"""`tfp.sts`'s own fits, under XLA."""

import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp
import tf_keras

from benchmarks.harness import timed
from benchmarks.series_cases import case

sts = tfp.sts
NUM_CHAINS, NUM_DRAWS, VARIATIONAL_STEPS = 4, 100, 200


def structure_of(own):
    seen = {"observed_time_series": own.y}
    parts = [(sts.LocalLinearTrend if own.has_slope else sts.LocalLevel)(**seen)]
    parts += [sts.Seasonal(own.period, **seen)] if own.period else []
    if own.columns is not None:
        parts.append(sts.LinearRegression(own.columns - own.columns.mean(0)))
    return sts.Sum(parts, **seen)


def fitted_surrogate(structure, y):
    surrogate = sts.build_factored_surrogate_posterior(structure)
    log_prob, optimizer = structure.joint_distribution(y).log_prob, tf_keras.optimizers.Adam(0.1)
    tfp.vi.fit_surrogate_posterior(
        log_prob, surrogate, optimizer, VARIATIONAL_STEPS, jit_compile=True
    )
    return surrogate


def hmc(name):
    """`fit_with_hmc` cannot make its variational start inside a function, so it is given one."""
    structure = structure_of(own := case(name))
    names = [each.name for each in structure.parameters]

    @tf.function(jit_compile=True, autograph=False)
    def chains(start, steps):
        settings = {"chain_batch_shape": [NUM_CHAINS], "seed": tf.constant([0, 1])}
        settings |= {"initial_state": start, "initial_step_size": steps}
        return sts.fit_with_hmc(structure, own.y, NUM_DRAWS, **settings)[0]

    def run():
        surrogate = fitted_surrogate(structure, own.y)
        start, normals = surrogate.sample(NUM_CHAINS), surrogate.distribution.sample_distributions()
        found = chains([start[k] for k in names], [normals[0][k].stddev() for k in names])
        return [each.numpy() for each in found]

    seconds, draws = timed(run)
    columns = np.concatenate([each.reshape(NUM_DRAWS, NUM_CHAINS, -1) for each in draws], -1)
    ess = tfp.mcmc.effective_sample_size(
        columns, filter_beyond_positive_pairs=True, cross_chain_dims=1
    )
    yield {"seconds": seconds, "ess": float(np.min(ess))}


def variational(name):
    structure = structure_of(own := case(name))
    yield {"seconds": timed(lambda: fitted_surrogate(structure, own.y).sample(4000))[0]}
