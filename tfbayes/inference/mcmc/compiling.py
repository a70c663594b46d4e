"""Whether compiling the chains' program would repay its time.

The seconds here are counted from the work, and never read from a clock, so a seed fixes the draws.
"""

from tfbayes.runtime.dataflow.function import Dataflow

_SMALL_WORK = 2**14
# A plain graph's time for an op, and for each number that it computes.
_AN_OP, _A_NUMBER = 7e-7, 1e-9
# The ops on all coordinates in a leapfrog step, and those that a reparameterisation adds.
_LEAPFROG_OPS, _CURVE_OPS = 40, 80
# XLA's time for the sampler and for each op of the density, and the share of a run that it saves.
_COMPILING, _COMPILING_AN_OP, _SHARE_SAVED = 1.0, 2e-3, 0.8


def seconds_a_gradient(work: int, num_ops: int, dim: int, width: int, is_curved: bool) -> float:
    """The time of one leapfrog step of `width` chains, in a plain graph."""
    own_ops = _LEAPFROG_OPS + _CURVE_OPS * is_curved
    return _AN_OP * (num_ops + own_ops) + _A_NUMBER * width * (work + own_ops * dim)


def is_small(flow: Dataflow | None, dim: int) -> bool:
    """Whether starting the ops takes longer than their work, so that more chains cost little."""
    return flow is not None and flow.work + _LEAPFROG_OPS * dim < _SMALL_WORK


def is_repaid(seconds: float, num_ops: int) -> bool:
    return _SHARE_SAVED * seconds > _COMPILING + _COMPILING_AN_OP * num_ops
