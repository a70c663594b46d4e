"""The methods that weigh draws from a proposal: importance and rejection sampling, and SMC."""

from typing import Any

from tfbayes import options
from tfbayes.errors import ModelError
from tfbayes.inference.core.proposals import problem_and_proposal
from tfbayes.inference.core.run import Run
from tfbayes.inference.weighted.fitted_proposal import fit_proposal
from tfbayes.inference.weighted.importance import draw_and_judge
from tfbayes.inference.weighted.rejection import draw_under_envelope
from tfbayes.inference.weighted.smc import ISLANDS, default_base, temper
from tfbayes.methods.refitting import refittable
from tfbayes.results.posterior import Posterior
from tfbayes.runtime.memory import require_memory
from tfbayes.runtime.precision import without_tf32


@refittable
@without_tf32
def importance_sample(
    target: Any,
    proposal: Any = None,
    *,
    num_draws: int = 20_000,
    normalized: bool = False,
    seed: Any = None,
    progress: bool | None = None,
    jit_compile: bool | None = None,
) -> Posterior:
    """Weigh draws from a proposal by the target, and estimate the log evidence.

    Args:
        target: A `Target`, a `Model`, a TFP distribution or a log density function.
        proposal: A distribution over the constrained values, or an `Approximation`. None fits a
            multivariate t and adapts it.
        num_draws: The number of draws.
        normalized: Says that the target integrates to 1. `expectation` then uses the weights as
            they are, without dividing by their sum, and the verdict checks the claim.
    """
    num_draws = options.count("num_draws", num_draws)
    problem, given = problem_and_proposal(target, proposal)
    size = num_draws * (2 * problem.layout.schema.size + 6) * problem.dtype.size
    require_memory(size, f"{num_draws:,} draws", "Lower num_draws.")
    gradient = False if given else None
    run = Run("importance_sample", problem, seed, progress, jit_compile, gradient=gradient)
    return run.execute(
        lambda: draw_and_judge(run, given or fit_proposal(run), num_draws, normalized)
    )


@refittable
@without_tf32
def rejection_sample(
    target: Any,
    proposal: Any = None,
    *,
    log_k: float | None = None,
    num_draws: int = 4000,
    max_candidates: int | None = None,
    seed: Any = None,
    progress: bool | None = None,
    jit_compile: bool | None = None,
) -> Posterior:
    """Exact, independent draws from under the envelope k times the proposal.

    The envelope is checked at every candidate. If a given k fails, `InferenceError` has the
    `point` and the `log_k` needed. If a found one fails, it is raised and the run starts again.

    Args:
        target: A `Target`, a `Model`, a TFP distribution or a log density function.
        proposal: A distribution over the constrained values, or an `Approximation`. None fits one.
        log_k: The log of k. None finds it.
        num_draws: The number of draws to keep.
        max_candidates: Where to give up, with an `InferenceError` that has the `acceptance_rate`
            and the `draws` so far. By default 200 for each draw, and at least 10 million.
    """
    num_draws = options.count("num_draws", num_draws)
    limit = options.optional_count("max_candidates", max_candidates) or max(10**7, 200 * num_draws)
    if log_k is not None:
        log_k = options.finite_number("log_k", log_k)
        if proposal is None:
            raise ModelError("log_k belongs to a proposal. Give that too, or leave log_k out.")
    problem, given = problem_and_proposal(target, proposal)
    size = num_draws * 2 * problem.layout.schema.size * problem.dtype.size
    require_memory(size, f"{num_draws:,} draws", "Lower num_draws.")
    gradient = False if given else None
    run = Run("rejection_sample", problem, seed, progress, jit_compile, gradient=gradient)
    return run.execute(lambda: draw_under_envelope(run, given, log_k, num_draws, limit))


@refittable
@without_tf32
def smc_sample(
    target: Any,
    proposal: Any = None,
    *,
    num_draws: int = 8000,
    seed: Any = None,
    progress: bool | None = None,
    jit_compile: bool | None = None,
) -> Posterior:
    """Temper particles from a broad distribution to the target, and estimate the log evidence.

    It weighs separate modes correctly, provided that the start covers them. Its moves are HMC
    where there is a gradient, and a random walk otherwise.

    Args:
        target: A `Target`, a `Model`, a TFP distribution or a log density function.
        proposal: Where to start: a distribution over the constrained values, or an earlier
            result. None is a `Model`'s prior, or else a fitted and widened t.
        num_draws: The number of particles, at least 64.
    """
    num_draws = options.count("num_draws", num_draws, 4 * ISLANDS)
    problem, base = problem_and_proposal(target, proposal)
    dim = problem.layout.size
    size = 64.0 * dim * (2 * num_draws + dim)
    require_memory(size, f"{num_draws:,} particles", "Lower num_draws.", on_device=True)
    run = Run("smc_sample", problem, seed, progress, jit_compile, gradient=None)
    return run.execute(lambda: temper(run, base or default_base(run), num_draws))
