import numpy as np
import pytest
import scipy.stats
import tensorflow as tf

from tfbayes.ops import random

SEED = tf.constant([1, 2])


@pytest.mark.parametrize("compiled", [False, True])
def test_many_normals_are_standard_normal(compiled):
    draw = tf.function(random.many_normals, jit_compile=compiled)
    draws = draw([1001, 99], SEED, tf.float64).numpy()
    assert draws.shape == (1001, 99) and draws.dtype == np.float64
    assert scipy.stats.kstest(draws.ravel(), "norm").pvalue > 1e-3
    assert scipy.stats.kstest(1.05 * draws.ravel(), "norm").pvalue < 1e-3


def test_normals_that_share_a_radius_are_independent():
    first, second = random.many_normals([2, 100_000], SEED, tf.float32).numpy()
    assert scipy.stats.pearsonr(first, second).pvalue > 1e-3
    assert scipy.stats.pearsonr(first**2, second**2).pvalue > 1e-3
