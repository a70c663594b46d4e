"""Choosing a mass matrix, and perhaps a reparameterisation, from a window of warm-up draws."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tfbayes.inference.core.run import Run
from tfbayes.inference.core.start import state_at
from tfbayes.inference.mcmc.geometry.curve_fit import CurveFitter
from tfbayes.inference.mcmc.geometry.metric_fit import MetricFit
from tfbayes.inference.mcmc.geometry.points import straighten
from tfbayes.inference.mcmc.gradient_chains import GradientChains
from tfbayes.ops.mcmc.hamiltonian import Point
from tfbayes.ops.mcmc.reparameterisation import Reparameterisation

# Few enough points to go through the program that checked the start, so that none is compiled.
_POINTS_PER_CALL = 15


class _Candidate(NamedTuple):
    reparameterisation: Reparameterisation | None
    fit: MetricFit
    centre: np.ndarray


@dataclass(frozen=True)
class Shaping:
    """Fits a mass matrix and, where that whitens badly, a non-centring reparameterisation too."""

    # Reparameterising is tried if the mass matrix leaves this spread. It costs a compile and host
    # time, so larger problems must need it more, or have enough draws to fit a slight funnel.
    spread_worth_a_curve: float = 1.25
    large_spread: float = 2.0
    small_dim: int = 200
    large_dim: int = 1000
    many_draws: int = 400
    # The spread that a mass matrix leaves in its own window understates a funnel, so a
    # reparameterisation is kept unless it leaves this many times more.
    leeway: float = 1.1
    curve: CurveFitter = CurveFitter()

    def adopt(self, chains: GradientChains, points: Point, correlated: bool) -> float:
        """Give the chains the coordinates that best whiten `points`. Returns the spread left."""
        count, dim = points.position.shape
        old = chains.reparameterisation

        def fit_under(change: Reparameterisation | None) -> _Candidate:
            moved = straighten(change, points) if change else points
            draws, gradients = (each - each.mean(0) for each in (moved.position, moved.gradient))
            previous = chains.scale
            if change or old:  # Scales in one parameterisation say nothing about another's.
                previous = np.where(draws.any(0), draws.std(0), previous)
            fit = chains.fitter.fit(draws, gradients, previous, correlated)
            return _Candidate(change, fit, moved.position.mean(0))

        best = fit_under(old and tf.nest.map_structure(partial(np.asarray, dtype=float), old))
        is_cheap = dim <= self.small_dim or (dim <= self.large_dim and count >= self.many_draws)
        needed = self.spread_worth_a_curve if is_cheap else self.large_spread
        if best.fit.spread > needed or (old and is_cheap):
            found = self.curve.fit(points, partial(_evaluate, chains.run), chains.run.rng)
            new = min(map(fit_under, found), key=lambda each: each.fit.spread, default=best)
            best = new if new.fit.spread < self.leeway * best.fit.spread else best
        chains.set_reparameterisation(best.reparameterisation)
        chains.adopt(best.fit, best.centre)
        return best.fit.spread


def _evaluate(run: Run, positions: np.ndarray) -> Point:
    parts = np.split(positions, range(_POINTS_PER_CALL, len(positions), _POINTS_PER_CALL))
    states = [state_at(run, part) for part in parts]
    joined = (np.concatenate([k[name] for k in states], dtype=float) for name in Point._fields)
    return Point(*joined)
