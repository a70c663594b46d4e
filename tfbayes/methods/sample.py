"""`sample`: the default sampler."""

import os
from dataclasses import asdict
from typing import Any

from tfbayes import options
from tfbayes.errors import ModelError
from tfbayes.inference.core.run import Run
from tfbayes.inference.core.splitting import SPLITS
from tfbayes.inference.mcmc.moves import MOVES
from tfbayes.inference.mcmc.one_block.chains import sample_in_one_block
from tfbayes.inference.mcmc.one_block.collapsed import Collapsed
from tfbayes.inference.mcmc.one_block.proposal import Proposal, fit_proposal
from tfbayes.inference.mcmc.policy import ChainOptions
from tfbayes.inference.stochastic.batch_schedule import BatchOptions
from tfbayes.methods.engines import ENGINES, check_temperature
from tfbayes.methods.refitting import refittable
from tfbayes.models.problem import Problem
from tfbayes.models.target import as_problem
from tfbayes.results.posterior import Posterior
from tfbayes.runtime import blas
from tfbayes.runtime.callbacks import (
    OF_GRADIENT_CHAINS,
    OF_METROPOLIS,
    OF_MINI_BATCH_CHAINS,
    Callbacks,
)
from tfbayes.runtime.precision import without_tf32
from tfbayes.runtime.replicas import replicas_of
from tfbayes.runtime.within import within
from tfbayes.storage.load import open_checkpoint

_ONE_BLOCK = "one block"


@refittable
@without_tf32
@within(blas.one_thread)
def sample(
    target: Any,
    *,
    method: str = "auto",
    target_ess: int = 4000,
    num_draws: int | None = None,
    num_warmup: int | None = None,
    num_chains: int | None = None,
    thin: int = 1,
    target_accept: float | None = None,
    num_epochs: float | None = None,
    batch_size: int | None = None,
    temperature: float | None = None,
    seed: Any = None,
    progress: bool | None = None,
    jit_compile: bool | None = None,
    callbacks: Any = None,
    checkpoint: str | os.PathLike | None = None,
    strategy: Any = None,
    split: str = "auto",
) -> Posterior:
    """Gradient MCMC that tunes itself and stops when it has enough.

    Args:
        target: A `Target`, a `Model`, a TFP distribution or a log density function.
        method: "chees" is HMC with one learned, jittered length. "delayed" also takes an unstable
            trajectory again, in finer steps. "nuts" is NUTS. "auto" starts with the first, and goes
            on to the others only if the posterior needs them. "stochastic" takes a mini-batch of
            rows a step and has no acceptance test. "auto" picks it for a large network, or when
            given `num_epochs` or `batch_size`.
        target_ess: The smallest bulk ESS to reach. The run stops short at about 100 draws or 2,500
            gradients for each effective draw wanted, or at 2 GB of draws, and says so in
            `info["reached_target_ess"]`.
        num_draws: Draws kept for each chain, in place of `target_ess`.
        num_warmup: Tuning steps. By default as many as the problem needs.
        num_chains: By default chosen from the problem's size and the device.
        thin: Keep every `thin`-th step.
        target_accept: The harmonic mean of the acceptance rates to aim at. By default 0.75, with
            smaller steps if transitions diverge.
        num_epochs: For "stochastic", each chain's passes over the rows. A large network takes 22.
        batch_size: For "stochastic", the rows in a step. By default 128.
        temperature: For "stochastic" on a nonlinear network: each row counts for 1 / `temperature`.
            By default 1, which is the posterior.
        callbacks: Keras callbacks that watch the run, such as `TensorBoard` or `CSVLogger`.
        checkpoint: A folder to save to, and to go on from.
        strategy: A `tf.distribute.Strategy` over whose replicas the work is split.
        split: "chains" gives each replica some of the chains, and all rows. "rows" gives each some
            of the rows, and sums over them at every gradient; mini-batch chains then share only
            the reading. "auto" takes rows for a streamed dataset, or where a gradient is expensive.
    """
    chosen = ChainOptions(
        options.choice("method", method, ("auto", *MOVES, "stochastic")),
        options.count("target_ess", target_ess),
        options.optional_count("num_draws", num_draws),
        options.optional_count("num_warmup", num_warmup, 0),
        options.optional_count("num_chains", num_chains),
        options.count("thin", thin),
        options.positive_number("target_accept", target_accept),
    )
    if (chosen.target_accept or 0) >= 1:
        raise ModelError(f"target_accept must lie between 0 and 1, not {target_accept}.")
    options.choice("split", split, SPLITS)
    problem = as_problem(target, replicas=(replicas := replicas_of(strategy)))
    batches = BatchOptions(
        options.positive_number("num_epochs", num_epochs),
        options.optional_count("batch_size", batch_size),
        options.positive_number("temperature", temperature),
    )
    saved = open_checkpoint(checkpoint, problem, replicas)
    in_batches = _takes_batches(problem, chosen, batches, saved.in_batches)
    engines, settings = ENGINES[problem.kind], asdict(chosen) | asdict(batches)
    is_free = chosen.method == "auto" and not (in_batches or target_accept or jit_compile)
    # A checkpoint goes on with the sampler that began it.
    is_free = is_free and split != "rows" and saved.stored.get(_ONE_BLOCK, not saved.stored)
    if found := is_free and _one_block(saved.problem):
        saved = saved._replace(problem=found[0].problem)
        run: Run = Run("sample", saved, seed, progress, jit_compile)
        run.runner.callbacks, settings[_ONE_BLOCK] = Callbacks(callbacks, OF_METROPOLIS), True
        return run.execute(lambda: sample_in_one_block(run, *found, chosen), settings)
    run = Run(
        "sample", saved, seed, progress, jit_compile, gradient=True, split=split, streams=in_batches
    )
    measures = OF_MINI_BATCH_CHAINS if in_batches else OF_GRADIENT_CHAINS
    run.runner.callbacks = Callbacks(callbacks, measures)
    if in_batches:
        return run.execute(lambda: engines.sample_in_batches(run, chosen, batches), settings)
    return run.execute(lambda: engines.sample(run, chosen), settings)


def _one_block(problem: Problem) -> tuple[Collapsed, Proposal] | None:
    def find() -> tuple[Collapsed, Proposal] | None:
        collapsed = ENGINES[problem.kind].collapse(problem)
        proposal = collapsed and fit_proposal(collapsed)
        return (collapsed, proposal) if collapsed and proposal else None

    return problem.memo.get(_ONE_BLOCK, find)


def _takes_batches(
    problem: Problem, chosen: ChainOptions, batches: BatchOptions, began_so: bool | None
) -> bool:
    """Whether to take mini-batches. An old checkpoint's choice, `began_so`, beats the default."""
    is_asked = bool(chosen.method == "stochastic" or batches.num_epochs or batches.batch_size)
    if is_asked and problem.observations is None:
        raise ModelError(
            "Mini-batches need a likelihood by rows, and a Target has none. Describe the problem "
            'with Model, or leave out method="stochastic", num_epochs and batch_size.'
        )
    is_exact = chosen.method in MOVES or chosen.target_accept
    if is_asked and is_exact:
        raise ModelError(
            'num_epochs and batch_size are for method="stochastic", which has no target_accept. '
            "Leave out the options of the other method."
        )
    check_temperature(problem, batches.temperature)
    by_default = ENGINES[problem.kind].prefers_batches(problem) if began_so is None else began_so
    in_batches = is_asked or (by_default and not is_exact)
    if batches.temperature not in (None, 1) and not in_batches:
        raise ModelError('temperature is for method="stochastic". Pass that too, or leave it out.')
    return in_batches
