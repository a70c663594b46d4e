"""Sequential Monte Carlo with adaptive tempering.

Particles are split into islands, which share their temperatures and tuning but resample separately.
The variance between islands gives the evidence's standard error and the effective sample size.
"""

import numpy as np
import scipy.optimize
import scipy.special

from tfbayes.diagnostics import checks, statistics
from tfbayes.diagnostics.verdict import Doubt
from tfbayes.errors import InferenceError
from tfbayes.inference.core.candidates import draw_weighed, log_densities, uncovered_support
from tfbayes.inference.core.proposals import Proposal, from_prior
from tfbayes.inference.core.run import Run
from tfbayes.inference.weighted.fitted_proposal import fit_proposal, missed_mass, weighted_gaussian
from tfbayes.inference.weighted.smc_moves import move_stepper
from tfbayes.ops.mcmc.metric import DenseMetric
from tfbayes.results.posterior import Posterior

ISLANDS = 16
_KEPT_ESS = 0.7
_MAX_TEMPERATURES = 500
_MAX_ROUNDS = 12
_MAX_CORRELATION = 0.25
_MAX_DIVERGENCE_RATE = 0.002


def default_base(run: Run) -> Proposal:
    return from_prior(run.problem) if run.problem.observations else fit_proposal(run, widened=True)


class _Particles:
    """Particles tempered from `base` to the target. `log_ratio` is log target less log base."""

    def __init__(self, run: Run, base: Proposal, count: int) -> None:
        self.run, self.base = run, base
        self.initial = draw_weighed(run, base, count)
        self.points, self.log_target = self.initial.points, self.initial.log_target
        self.log_ratio = self.initial.log_weights.astype(np.float64)
        self._stepper, self._state_at = move_stepper(run, base, count)
        self._step_size = 0.5 * run.dim**-0.25 if run.has_gradient else 2.38 / np.sqrt(run.dim)
        self.acceptance_rate = self.divergence_rate = 0.0
        self.num_steps = self.num_temperatures = 0

    def resample(self, log_weights: np.ndarray) -> None:
        """Resample within groups of particles, one for each row of `log_weights`."""
        size, rng = log_weights.shape[1], self.run.rng
        weights = map(statistics.normalise, log_weights)
        chosen = [statistics.resample(row, size, rng.random()) for row in weights]
        order = np.concatenate([size * group + own for group, own in enumerate(chosen)])
        self.points, self.log_ratio = self.points[order], self.log_ratio[order]

    def move(self, beta: float) -> None:
        """Run MCMC at `beta` until `log_ratio` has decorrelated, tuning the step between rounds."""
        run, factor = self.run, weighted_gaussian(self.points).scale
        metric = DenseMetric(run.cast(factor), run.cast(np.linalg.inv(factor)))
        shared = {"data": run.data, "proposal": self.base.params}
        shared |= {"beta": run.cast(beta), "metric": metric}
        state, before = self._state_at(self.points, shared), _ranks(self.log_ratio)
        steps, target_rate = (2, 0.65) if run.has_gradient else (4 + 3 * run.dim, 0.3)
        for _ in range(_MAX_ROUNDS):
            leapfrogs = int(np.clip(np.ceil(1.3 / self._step_size), 1, 16))
            tuning = {"step_size": run.cast(self._step_size), "num_steps": np.int32(leapfrogs)}
            state, records = run.runner.run(self._stepper, state, shared | tuning, steps)
            self.num_steps += steps
            run.num_gradients += steps * leapfrogs * len(self.points) * run.has_gradient
            self.acceptance_rate = float(records["acceptance_rate"].mean())
            self.divergence_rate = records["divergences"].sum() / (steps * len(self.points))
            self._step_size *= np.exp(1.5 * (self.acceptance_rate - target_rate))
            self.points = state["position"]
            self.log_target, log_base = log_densities(run, self.base, self.points)
            self.log_ratio = self.log_target - log_base
            if not np.mean(before * _ranks(self.log_ratio)) > _MAX_CORRELATION:
                break


def _ranks(values: np.ndarray) -> np.ndarray:
    """Standardised ranks, so that the mean of a product is a rank correlation."""
    return (np.argsort(np.argsort(values)) / len(values) - 0.5) * np.sqrt(12)


def _next_increase(log_ratio: np.ndarray, room: float) -> float:
    """The largest rise in beta that keeps enough of the possible effective sample size."""
    finite = log_ratio[np.isfinite(log_ratio)]
    finite = finite - finite.max()

    def surplus(log_rise: float) -> float:
        return statistics.weights_ess(np.exp(log_rise) * finite) / len(finite) - _KEPT_ESS

    if surplus(np.log(room)) >= 0:
        return room
    # No lower than this, or single precision could not tell beta from 0.
    lowest = min(np.log(1e-30), np.log(room))
    if surplus(lowest) <= 0:
        return float(np.exp(lowest))
    return float(np.exp(scipy.optimize.brentq(surplus, lowest, np.log(room), xtol=0.01)))


def temper(run: Run, base: Proposal, num_draws: int) -> Posterior:
    particles = _Particles(run, base, -(-num_draws // ISLANDS) * ISLANDS)
    beta, evidences = 0.0, np.zeros(ISLANDS)
    if not np.isfinite(particles.log_ratio).reshape(ISLANDS, -1).any(axis=1).all():
        raise InferenceError(
            "Too few of the starting particles lie in the target's support. Give a proposal that "
            f"covers it, {run.remedies.support}, or raise num_draws."
        )
    run.progress.begin("tempering")
    while beta < 1:
        particles.num_temperatures += 1
        if particles.num_temperatures > _MAX_TEMPERATURES:
            raise InferenceError(
                f"Tempering reached only beta = {beta:.3g} in {_MAX_TEMPERATURES} stages. Start "
                "from a proposal closer to the target, and check that the target has finite mass."
            )
        rise = _next_increase(particles.log_ratio, 1 - beta)
        beta = 1.0 if rise >= 1 - beta else beta + rise
        log_weights = rise * particles.log_ratio.reshape(ISLANDS, -1)
        evidences += scipy.special.logsumexp(log_weights, axis=1) - np.log(log_weights.shape[1])
        particles.resample(log_weights)
        particles.move(beta)
    return _posterior(particles, evidences, log_weights, num_draws)


def _posterior(
    particles: _Particles, evidences: np.ndarray, last_weights: np.ndarray, num_draws: int
) -> Posterior:
    """Merge the islands in proportion to their evidences, and judge the result."""
    run, base = particles.run, particles.base
    shares = statistics.normalise(evidences)
    # 1.09 widens a normal interval to that of a t with 15 degrees of freedom.
    error = 1.09 * np.std(shares * ISLANDS, ddof=1) / np.sqrt(ISLANDS)
    evidence = scipy.special.logsumexp(evidences) - np.log(ISLANDS), error
    by_island = particles.points.reshape(ISLANDS, -1, run.dim).astype(np.float64)
    means = by_island.mean(axis=1)
    scatter = np.square(shares) @ np.square(means - shares @ means) * ISLANDS / (ISLANDS - 1)
    with np.errstate(all="ignore"):
        sizes = np.minimum(by_island.var(axis=(0, 1)) / scatter, num_draws)
    particles.resample(np.repeat(evidences, by_island.shape[1])[None])
    particles.move(1.0)
    kept = run.rng.permutation(len(particles.points))[:num_draws]
    points, log_target = particles.points[kept], run.cast(particles.log_target[kept])
    ess, label = float(sizes.min()), run.layout.free.label
    num_invalid = 0 if base.key == "prior" else particles.initial.num_invalid
    doubts = checks.invalid_density(num_invalid, run.remedies)
    doubts += checks.precision(log_target, points, label, run.remedies, run.evaluate)
    if not (ess >= checks.MIN_ESS / 2 and error < 0.3):
        sentence = (
            "Independent groups of particles disagree: the effective sample size (ESS) of "
            f"{label(int(np.argmin(sizes)))} is about {ess:.0f}, and the log evidence is uncertain "
            f"by {error:.2f}. Raise num_draws, or start from a proposal closer to the target."
        )
        doubts.append(Doubt("particles_disagree", sentence))
    if particles.divergence_rate > _MAX_DIVERGENCE_RATE:
        sentence = (
            f"{particles.divergence_rate:.1%} of the last moves diverged, so the particles may not "
            "reach the narrowest parts of the posterior. Reparameterise it: non-centre a hierarchy."
        )
        doubts.append(Doubt("divergences", sentence))
    if base.key != "prior":
        efficiency = statistics.weights_ess(last_weights) / last_weights.size
        doubts += checks.heavy_tail(statistics.pareto_k(last_weights), efficiency, "last weights")
        doubts += uncovered_support(run, base, particles.initial)
        doubts += missed_mass(run, base, particles.log_ratio)
    info = {
        "ess": ess,
        "acceptance_rate": particles.acceptance_rate,
        "num_temperatures": particles.num_temperatures,
        "num_steps": particles.num_steps,
        "num_gradients": run.num_gradients,
    }
    report, values = run.report(doubts, info, evidence, draws=points), run.constrain(points[None])
    return Posterior(report, values, None, {"lp": log_target[None]}, "particles")
