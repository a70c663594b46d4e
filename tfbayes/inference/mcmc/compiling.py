"""Whether compiling the chains' program would repay its time.

The seconds here are counted from the work, and never read from a clock, so a seed fixes the draws.
"""

# The seconds that XLA saves over a plain graph, for each op and for each number that it computes.
_AN_OP, _A_NUMBER = 5e-7, 8e-10
# The ops on all coordinates in a leapfrog step, and those that a reparameterisation adds.
_LEAPFROG_OPS, _CURVE_OPS = 30, 60
# XLA's time for the sampler, for each op of the density, and for a reparameterisation. These are
# about two thirds of what it takes, since later calls gain too.
_COMPILING, _COMPILING_AN_OP, _COMPILING_A_CURVE = 1.0, 3e-3, 1.0


def saved_a_gradient(work: int, num_ops: int, dim: int, width: int, is_curved: bool) -> float:
    """The seconds that compiling saves in one leapfrog step of `width` chains."""
    own_ops = _LEAPFROG_OPS + _CURVE_OPS * is_curved
    return _AN_OP * (num_ops + own_ops) + _A_NUMBER * width * (work + own_ops * dim)


def seconds_to_compile(num_ops: int, is_curved: bool) -> float:
    return _COMPILING + _COMPILING_AN_OP * num_ops + _COMPILING_A_CURVE * is_curved
