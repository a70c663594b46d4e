"""Moving NumPy points, with their densities and gradients, into and out of a reparameterisation."""

from collections.abc import Callable

import numpy as np
import tensorflow as tf

from tfbayes.ops.mcmc.hamiltonian import Point
from tfbayes.ops.mcmc.reparameterisation import Curve, Reparameterisation, Shear

# Maps positions to points: those positions in the run's dtype, their log densities and gradients.
Evaluate = Callable[[np.ndarray], Point]


def straighten(change: Reparameterisation | Curve | Shear, points: Point) -> Point:
    return _on_host(change.straighten, points)


def bend(change: Curve | Shear, positions: np.ndarray) -> np.ndarray:
    return _on_host(change.bend, Point(positions, positions[:, 0], positions)).position


def sheared(shear: Shear, evaluate: Evaluate) -> Evaluate:
    return lambda positions: straighten(shear, evaluate(bend(shear, positions)))


def take_points(points: Point, chosen: np.ndarray | slice) -> Point:
    return Point(*(part[chosen] for part in points))


def _on_host(change: Callable[[Point], Point], points: Point) -> Point:
    with tf.device("CPU"):
        return Point(*(part.numpy() for part in change(Point(*map(tf.constant, points)))))
