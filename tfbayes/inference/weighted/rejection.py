"""Rejection sampling: gathering draws under an envelope, and raising it if it fails."""

from dataclasses import dataclass, field

import numpy as np
import tensorflow as tf

from tfbayes.annotations import Nest
from tfbayes.diagnostics import checks
from tfbayes.diagnostics.verdict import Doubt
from tfbayes.errors import InferenceError
from tfbayes.inference.core import candidates
from tfbayes.inference.core.proposals import Proposal, student_t
from tfbayes.inference.core.run import Run
from tfbayes.inference.weighted import envelope
from tfbayes.inference.weighted.fitted_proposal import fit_student_t, pilot_draws
from tfbayes.ops import rejection
from tfbayes.results.posterior import Posterior
from tfbayes.runtime.block import Records

_MARGIN = 0.02
_MAX_RESTARTS = 8
_HISTORY = 10_000


@dataclass
class _Attempt:
    """The draws and counts under one k. `violation` is a point where the target exceeded it."""

    log_k: float
    points: np.ndarray
    num_kept: int = 0
    num_accepted: int = 0
    num_candidates: int = 0
    num_invalid: int = 0
    probability_sums: np.ndarray = field(default_factory=lambda: np.zeros(2))
    history: np.ndarray = field(default_factory=lambda: np.zeros(0))
    violation: np.ndarray | None = None

    @property
    def acceptance_rate(self) -> float:
        return self.num_accepted / max(self.num_candidates, 1)


def draw_under_envelope(
    run: Run, proposal: Proposal | None, log_k: float | None, num_draws: int, limit: int
) -> Posterior:
    peak = None
    if proposal is None:
        proposal, peak = _fit_envelope(run)
    elif log_k is None:
        peak = envelope.find_peak(run, proposal)
    for _ in range(_MAX_RESTARTS):
        if peak is not None and peak.is_unbounded:
            raise envelope.no_finite_k(run, peak)
        if peak is not None and log_k is not None:
            raise envelope.k_too_small(run, peak, log_k)
        found = peak.log_ratio + _MARGIN if peak and np.isfinite(peak.log_ratio) else 0.0
        attempt = _gather(run, proposal, found if log_k is None else log_k, num_draws, limit)
        if attempt.violation is None:
            break
        peak = envelope.find_peak(run, proposal, attempt.violation)
    else:
        raise InferenceError(
            f"k was raised {_MAX_RESTARTS} times and the envelope still fails, so probably no "
            "finite k exists. Use a proposal with heavier tails, or another method."
        )
    if attempt.num_kept < num_draws:
        raise InferenceError(
            f"Stopped at max_candidates = {limit:,} with {attempt.num_kept:,} of {num_draws:,} "
            f"draws: the acceptance rate is {attempt.acceptance_rate:.3g}. Use a proposal closer "
            "to the target, raise max_candidates, or use sample. The draws so far are this "
            "error's `draws`.",
            partial=_unfinished(run, attempt),
            acceptance_rate=attempt.acceptance_rate,
        )
    return _posterior(run, attempt, candidates.uncovered_support(run, proposal))


def _fit_envelope(run: Run) -> tuple[Proposal, envelope.Peak]:
    """Fit a few t distributions to the target, and choose the one that needs the smallest k."""
    shape, degrees = fit_student_t(run, pilot_draws(run))
    proposals = [student_t(shape, each, run.dtype) for each in sorted({degrees, 3.0, 1.0})]
    fits = [(proposal, envelope.find_peak(run, proposal)) for proposal in proposals]
    return min(fits, key=lambda fit: (fit[1].is_unbounded, fit[1].log_ratio))


def _record(weighed: candidates.Weighed, uniform: tf.Tensor, shared: Nest) -> Records:
    kept, probability = rejection.accept(weighed.log_weights, shared["log_k"], uniform)
    records = {"points": weighed.points, "kept": kept, "probability": probability}
    return records | {"num_invalid": weighed.num_invalid[None]}


def _gather(run: Run, proposal: Proposal, log_k: float, num_draws: int, limit: int) -> _Attempt:
    replicas = run.num_replicas(2, 2**17)
    stepper, size = candidates.candidate_stepper(
        run, "rejection", proposal, 2**17, _record, replicas
    )
    shared = {**candidates.shared_inputs(run, proposal), "log_k": run.cast(log_k)}
    attempt = _Attempt(log_k, np.empty((num_draws, run.dim), run.start.dtype))
    run.recover = lambda: _unfinished(run, attempt)
    run.progress.begin("drawing", num_draws, "draw")
    ceiling = np.exp(rejection.ENVELOPE_SLACK + 4 * np.finfo(run.start.dtype).eps * abs(log_k))
    for batch in run.runner.stream(stepper, shared, -(-limit // size)):
        room = limit - attempt.num_candidates
        points, kept, probability = (batch[k][0, :room] for k in ("points", "kept", "probability"))
        if probability.max() > ceiling:
            attempt.violation = points[probability.argmax()]
            break
        accepted = np.flatnonzero(kept)
        taken = accepted[: num_draws - attempt.num_kept]
        attempt.points[attempt.num_kept :][: len(taken)] = points.take(taken, axis=0)
        attempt.num_kept += len(taken)
        if len(attempt.history) < _HISTORY:
            used = taken[-1] + 1 if attempt.num_kept == num_draws else None
            attempt.history = np.append(attempt.history, probability[:used][:_HISTORY])[:_HISTORY]
        attempt.num_accepted += len(accepted)
        attempt.num_candidates += len(kept)
        attempt.num_invalid += int(batch["num_invalid"].sum())
        attempt.probability_sums += probability.sum(), np.square(probability).sum()
        run.progress.advance(len(taken))
        if attempt.num_kept == num_draws or attempt.num_candidates == limit:
            break
    return attempt


def _unfinished(run: Run, attempt: _Attempt) -> Posterior:
    sentence = f"The run stopped early, with {attempt.num_kept:,} draws. Run it again to the end."
    return _posterior(run, attempt, [Doubt("interrupted", sentence)])


def _posterior(run: Run, attempt: _Attempt, doubts: list[Doubt]) -> Posterior:
    points, evidence = attempt.points[: attempt.num_kept], None
    doubts = doubts + checks.invalid_density(attempt.num_invalid, run.remedies)
    if len(points):
        log_prob = run.evaluate(points[:16])
        doubts += checks.precision(
            log_prob, points, run.layout.free.label, run.remedies, run.evaluate
        )
        mean, square = attempt.probability_sums / attempt.num_candidates
        error = np.sqrt(max(square / mean**2 - 1, 0) / attempt.num_candidates)
        evidence = attempt.log_k + np.log(mean), error
    info = {
        "acceptance_rate": attempt.acceptance_rate,
        "log_k": attempt.log_k,
        "num_candidates": attempt.num_candidates,
        "ess": float(len(points)),
        "num_invalid": attempt.num_invalid,
    }
    report = run.report(doubts, info, evidence, {"acceptance_rate": attempt.history}, (), points)
    return Posterior(report, run.constrain(points[None]))
