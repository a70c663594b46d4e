"""Importance sampling: weighting a proposal's draws, and judging the weights."""

import numpy as np
import scipy.special

from tfbayes.diagnostics import checks, statistics
from tfbayes.diagnostics.verdict import Doubt
from tfbayes.errors import InferenceError
from tfbayes.inference.core.candidates import draw_weighed, uncovered_support
from tfbayes.inference.core.proposals import Proposal
from tfbayes.inference.core.run import Run
from tfbayes.inference.weighted.fitted_proposal import missed_mass
from tfbayes.results.posterior import Posterior


def log_mean_weight(log_weights: np.ndarray) -> tuple[float, float]:
    """Estimate the log evidence as the log of the mean weight. Also gives its standard error."""
    count = log_weights.size
    value = scipy.special.logsumexp(log_weights.astype(np.float64)) - np.log(count)
    return value, np.sqrt(max(1 / statistics.weights_ess(log_weights) - 1 / count, 0))


def draw_and_judge(run: Run, proposal: Proposal, num_draws: int, normalized: bool) -> Posterior:
    draws = draw_weighed(run, proposal, num_draws)
    if not np.isfinite(draws.log_weights).any():
        raise InferenceError(
            f"None of the {num_draws:,} draws has any weight: the proposal misses the target's "
            "support. Move or widen it, or leave it out to have one fitted."
        )
    ess = statistics.weights_ess(draws.log_weights)
    pareto_k = statistics.pareto_k(draws.log_weights)
    evidence = log_mean_weight(draws.log_weights)
    doubts = checks.invalid_density(draws.num_invalid, run.remedies)
    doubts += checks.weights(ess, pareto_k, num_draws)
    doubts += uncovered_support(run, proposal, draws)
    doubts += missed_mass(run, proposal, draws.log_weights)
    weights = statistics.normalise(draws.log_weights)
    likely = statistics.resample(weights, 256)
    label = run.layout.free.label
    doubts += checks.precision(
        draws.log_target[likely], draws.points[likely], label, run.remedies, run.evaluate
    )
    if normalized and abs(evidence[0]) > 5 * evidence[1] + 1e-3:
        sentence = (
            f"normalized=True, but the target seems to integrate to {np.exp(evidence[0]):.4g}, "
            "not 1. Leave normalized out."
        )
        doubts.append(Doubt("not_normalized", sentence))
    info = {"ess": ess, "pareto_k": pareto_k, "num_invalid": draws.num_invalid}
    info["normalized"] = bool(normalized)
    resampled = draws.points[statistics.resample(weights, min(num_draws, 4000))]
    report = run.report(doubts, info, evidence, draws=resampled)
    values = run.constrain(draws.points[None])
    return Posterior(report, values, draws.log_weights[None], {"lp": draws.log_target[None]})
