"""Arithmetic on angles, for tensors and NumPy arrays alike."""

import math

from tfbayes.annotations import Nest

TURN = 2 * math.pi


def wrap(angles: Nest, low: Nest) -> Nest:
    """Wrap angles into [low, low + 2 pi)."""
    return (angles - low) % TURN + low
