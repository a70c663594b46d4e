"""The core methods as tensor-in, tensor-out graph ops.

They work inside a `tf.function` (with or without XLA), a `tf.data` map or a Keras layer. A
`log_prob` here takes a leading batch axis, and a `seed` is a stateless pair. XLA drops asserts,
so faults come back as flags and counts for the caller to check.
"""

from tfbayes.ops.importance import importance_sample
from tfbayes.ops.mcmc.hmc_kernel import HamiltonianMonteCarlo
from tfbayes.ops.mcmc.metropolis import MetropolisHastings
from tfbayes.ops.rejection import rejection_sample
from tfbayes.ops.vi.variational import vi_step

__all__ = [
    "HamiltonianMonteCarlo",
    "MetropolisHastings",
    "importance_sample",
    "rejection_sample",
    "vi_step",
]
