"""`metropolis_hastings`."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from tfbayes import options
from tfbayes.annotations import Stored
from tfbayes.errors import ModelError
from tfbayes.inference.core.candidates import log_densities
from tfbayes.inference.core.proposals import problem_and_proposal
from tfbayes.inference.core.run import Run
from tfbayes.inference.mcmc.chains import default_num_chains
from tfbayes.inference.mcmc.drawing import require_room
from tfbayes.inference.mcmc.driver import run_chains
from tfbayes.inference.mcmc.metropolis.hastings import ConditionalProposalChains, Independence
from tfbayes.inference.mcmc.metropolis.policy import metropolis_policy
from tfbayes.inference.mcmc.metropolis.walk import RandomWalk
from tfbayes.inference.mcmc.policy import ChainOptions
from tfbayes.methods.refitting import refittable
from tfbayes.models.target import Target, as_problem
from tfbayes.results.posterior import Posterior
from tfbayes.runtime.callbacks import OF_METROPOLIS, Callbacks
from tfbayes.runtime.precision import without_tf32
from tfbayes.runtime.replicas import replicas_of
from tfbayes.storage.load import open_checkpoint

_TARGET_ESS = 4000


@refittable
@without_tf32
def metropolis_hastings(
    target: Any,
    proposal: Any = None,
    *,
    step_size: Any = None,
    num_draws: int | None = None,
    num_warmup: int | None = None,
    num_chains: int | None = None,
    thin: int = 1,
    seed: Any = None,
    progress: bool | None = None,
    jit_compile: bool | None = None,
    callbacks: Any = None,
    checkpoint: str | os.PathLike | None = None,
    strategy: Any = None,
) -> Posterior:
    """Metropolis-Hastings on a batch of chains. It needs no gradient.

    Args:
        target: A `Target`, a `Model`, a TFP distribution or a log density function.
        proposal: None for a Gaussian random walk on the unconstrained values; a distribution or
            an `Approximation`, for an independence sampler; or a function from the current point
            to a distribution.
        step_size: The walk's standard deviation: a number, or one for each parameter. None learns
            its scale and covariance in warm-up.
        num_draws: Draws kept for each chain. None goes on until the smallest bulk ESS is 4,000
            and R-hat passes, up to 200,000 draws.
        num_warmup: Steps dropped. By default 1,000, and 400 more a dimension for a learned walk.
        num_chains: By default 8. The first chain of a walk starts at `init`, the rest near it.
        thin: Keep every `thin`-th step.
        callbacks: Keras callbacks that watch the run, such as `TensorBoard` or `CSVLogger`.
        checkpoint: A folder to save to, and to go on from.
        strategy: A `tf.distribute.Strategy` over whose replicas the chains are split.
    """
    num_draws, thin = options.optional_count("num_draws", num_draws), options.count("thin", thin)
    num_warmup = options.optional_count("num_warmup", num_warmup, 0)
    if proposal is not None and step_size is not None:
        raise ModelError("step_size is for the default random walk. Leave it or proposal out.")
    replicas = replicas_of(strategy)
    target = as_problem(target, replicas=replicas) if isinstance(target, Target) else target
    fixed = None if callable(proposal) else proposal
    problem, independent = problem_and_proposal(target, fixed)
    saved = open_checkpoint(checkpoint, problem, replicas)
    run: Run = Run("metropolis_hastings", saved, seed, progress, jit_compile)
    run.runner.callbacks = Callbacks(callbacks, OF_METROPOLIS)
    if run.problem is not problem:  # A checkpoint's run may have other coordinates.
        independent = problem_and_proposal(run.problem, fixed)[1]
    count = options.optional_count("num_chains", num_chains) or default_num_chains(run, 8)
    require_room(run, count, num_draws)
    scale = None if step_size is None else _step_scales(run, step_size)
    conditional = ConditionalProposalChains(run, count, proposal) if callable(proposal) else None
    chosen = ChainOptions("metropolis", _TARGET_ESS, num_draws, num_warmup, count, thin, None)

    def body() -> Posterior:
        own = conditional or (independent and Independence(run, count, independent))
        chains = own or RandomWalk(run, count, scale)
        return run_chains(chains, metropolis_policy(chains), chosen)

    settings: Stored = {"num_draws": num_draws, "num_warmup": num_warmup}
    settings |= {"num_chains": count, "thin": thin}
    settings["step_size"] = None if scale is None else scale.tolist()
    settings["proposal"] = conditional and conditional.fingerprint
    if independent and checkpoint is not None:
        settings["proposal"] = log_densities(run, independent, run.probe["points"])[1]
    return run.execute(body, settings)


def _step_scales(run: Run, step_size: Any) -> np.ndarray:
    free = run.layout.free
    try:
        if isinstance(step_size, Mapping) or free.lone:
            given = step_size if isinstance(step_size, Mapping) else free.unpack(step_size)
            whole = {name: np.broadcast_to(given[name], k) for name, k in free.shapes.items()}
            step_size = free.to_columns(whole)
        scales = np.broadcast_to(np.asarray(step_size, np.float64), run.dim)
    except (KeyError, TypeError, ValueError) as error:
        wanted = f"a number, or mirror the parameters {free.shapes}"
        raise ModelError(f"step_size must be {wanted}: {error}") from error
    if not np.all((scales > 0) & np.isfinite(scales)):
        raise ModelError(f"step_size must be positive and finite, not {step_size!r}.")
    return scales
