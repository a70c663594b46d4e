"""Fitting a heavy-tailed proposal: a short Markov chain finds the mass, and weights refine it."""

from dataclasses import replace

import numpy as np

from tfbayes.diagnostics import statistics
from tfbayes.diagnostics.verdict import Doubt
from tfbayes.inference.core.candidates import draw_weighed, log_densities
from tfbayes.inference.core.proposals import Proposal, student_t
from tfbayes.inference.core.run import Run
from tfbayes.inference.mcmc.driver import warm_up
from tfbayes.inference.mcmc.gradient_chains import GradientChains
from tfbayes.inference.mcmc.gradient_policy import METRIC, POLICY
from tfbayes.inference.mcmc.metropolis.policy import metropolis_policy
from tfbayes.inference.mcmc.metropolis.walk import RandomWalk
from tfbayes.results.surrogates import Gaussian
from tfbayes.runtime.memory import require_memory

_PILOT_CHAINS = 16
_TRIAL_DRAWS = 8192
_MAX_MISSED = 0.01


def weighted_gaussian(points: np.ndarray, weights: np.ndarray | None = None) -> Gaussian:
    """The points' mean and covariance, with correlations shrunk to suit their number."""
    weights = np.full(len(points), 1 / len(points)) if weights is None else weights
    points, weights = points[weights > 0].astype(np.float64), weights[weights > 0]
    points = np.clip(points, -1e100, 1e100)
    mean = weights @ points
    centred = (points - mean) * np.sqrt(weights)[:, None]
    sd = np.maximum(np.linalg.norm(centred, axis=0), 1e-12 * np.abs(mean) + 1e-30)
    correlation = (centred / sd).T @ (centred / sd)
    # Shrink as far as the correlations could be mere noise, which spares the strong ones.
    off = correlation[~np.eye(len(mean), dtype=bool)]
    noise = np.square(weights).sum() * np.square(1 - off**2).sum()
    shrink = np.clip(noise / max(np.square(off).sum(), 1e-30), 0, 1)
    shrink = shrink if shrink > 0.3 or len(points) < 2 * len(mean) else 0.0
    correlation = (1 - shrink) * correlation + (shrink + 1e-10) * np.eye(len(mean))
    return Gaussian(mean, sd[:, None] * np.linalg.cholesky(correlation))


def pilot_draws(run: Run) -> np.ndarray:
    """Rough posterior draws from a short MCMC run, of shape [count, dim]."""
    require_memory(64.0 * run.dim**2, "A fitted proposal", "Use sample or fit_vi at this size.")
    if run.has_gradient:
        chains = GradientChains(run, "auto", _PILOT_CHAINS, METRIC)
        warm_up(chains, POLICY, None)
        return chains.advance(256)["position"].reshape(-1, run.dim)
    walk = RandomWalk(run, _PILOT_CHAINS, None)
    warm_up(walk, metropolis_policy(walk), None)
    return walk.advance(256 * run.dim, thin=run.dim)["position"].reshape(-1, run.dim)


def fit_student_t(run: Run, draws: np.ndarray) -> tuple[Gaussian, float]:
    """Fit the location, scale and degrees of freedom of a t with stable importance weights."""
    pilot = weighted_gaussian(draws)
    low, centre, high = np.quantile(draws, [0.16, 0.5, 0.84], axis=0)
    # With very heavy tails the draws' mean and variance are useless, and their quantiles are not.
    narrowing = np.clip((high - low) / 2 / pilot.sd, 1e-6, 1)
    robust = Gaussian(centre.astype(np.float64), narrowing[:, None] * pilot.scale)
    trials = []
    for shape, degrees in ((pilot, max(5.0, run.dim / 2)), (pilot, 3.0), (robust, 1.0)):
        weighed = draw_weighed(run, student_t(shape, degrees, run.dtype), _TRIAL_DRAWS)
        if not np.isfinite(weighed.log_weights).any():
            continue
        ess = statistics.weights_ess(weighed.log_weights)
        light = statistics.pareto_k(weighed.log_weights) < 0.3
        trials.append((light, ess, shape, degrees, weighed))
        if light and ess > 0.3 * _TRIAL_DRAWS:
            break
    if not trials:
        return pilot, 1.0
    _, ess, shape, degrees, weighed = max(trials, key=lambda trial: trial[:2])
    for _ in range(3 if degrees > 2 else 0):
        refit = weighted_gaussian(weighed.points, statistics.normalise(weighed.log_weights))
        weighed = draw_weighed(run, student_t(refit, degrees, run.dtype), _TRIAL_DRAWS)
        if not np.isfinite(weighed.log_weights).any():
            break
        if (refit_ess := statistics.weights_ess(weighed.log_weights)) < 1.02 * ess:
            break
        shape, ess = refit, refit_ess
    return shape, degrees


def fit_proposal(run: Run, widened: bool = False) -> Proposal:
    draws = pilot_draws(run)
    shape, degrees = fit_student_t(run, draws)
    if widened:
        shape = Gaussian(shape.loc, (1 + 4 / np.sqrt(run.dim)) * shape.scale)
        degrees = min(degrees, 5.0)
    return replace(student_t(shape, degrees, run.dtype), witnesses=draws)


def missed_mass(run: Run, proposal: Proposal, log_ratios: np.ndarray) -> list[Doubt]:
    """Check whether the pilot chains found higher importance weights than any draw has.

    Weights cannot show a region that was never drawn from, such as the neck of a funnel.
    """
    if proposal.witnesses is None:
        return []
    log_target, log_proposal = log_densities(run, proposal, proposal.witnesses)
    share = np.mean(log_target - log_proposal > log_ratios.max() + 0.1)
    if share <= _MAX_MISSED + 5 / len(log_ratios):
        return []
    sentence = (
        f"The draws miss part of the posterior: a pilot Markov chain spent {share:.0%} of its "
        "time where none of them reach. Use sample, or reparameterise: non-centre a hierarchy."
    )
    return [Doubt("missed_mass", sentence)]
