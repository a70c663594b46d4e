"""Checkpoints that were begun in formats 1 to 3."""

from dataclasses import replace

import numpy as np

from tfbayes.annotations import Nest, Stored
from tfbayes.inference.approximate.descent import Descent
from tfbayes.inference.core.run import Resumption
from tfbayes.inference.mcmc import driver
from tfbayes.inference.mcmc.chains import Chains
from tfbayes.inference.mcmc.gradient_chains import GradientChains
from tfbayes.inference.mcmc.policy import ChainOptions, Policy
from tfbayes.legacy import journal, readings, results
from tfbayes.models.probe import data_digest, probe_points
from tfbayes.results.surrogates import Gaussian

# For each option that is newer than format 1, the value that gives the behaviour from before it.
IMPLIED: Stored = {"num_epochs": None, "batch_size": None, "temperature": None, "split": "chains"}


def resumed(today: Resumption) -> Resumption:
    """`today`, with the problem that began the run, and the means to read its progress."""
    stored, candidates = today.stored, readings.earlier_readings(today.problem)
    probe = {"points": probe_points(stored["start"]), "log_prob": stored["log density"]}

    def began_it(reading: readings.Reading) -> bool:
        has_data = stored["data"] == data_digest(reading.problem)
        return has_data and results.matches(reading.problem, probe)

    first = next(candidates)
    reading = first if began_it(first) else next(filter(began_it, candidates), first)
    reading.refuse_if_spoiled(None, "The checkpoint")
    # Earlier releases had no mini-batch chains, or chose them whenever a temperature was given.
    in_batches = False if "num_epochs" not in stored else bool(stored["temperature"]) or None
    problem = reading.problem
    problem = replace(problem, refusal=None) if problem.refusal else problem
    return today._replace(
        problem=problem.with_parameters(start=stored["start"]) if reading.faults else problem,
        stored=IMPLIED | stored,
        hint=readings.hint(today.problem),
        in_batches=in_batches if stored["method"] == "sample" else None,
        temperature=readings.default_temperature(problem) if "temperature" in stored else 1.0,
        signature=probe if reading.faults else None,
        read_journal=lambda folder, settings: journal.read(folder, today.replicas, settings),
        take_up=_take_up,
    )


def _take_up(engine: Chains | Descent, *others: Nest) -> None:
    if isinstance(engine, Descent):
        _take_up_fit(engine)
    elif engine.run.resumed and engine.run.resumed.content.get("inherited"):
        _take_up_draws(engine, *others)


def _take_up_fit(descent: Descent) -> None:
    """Resume a variational fit. Call it after `descent.begin`, which sets the first frame."""
    assert descent.run.resumed
    stages, frame = descent.run.resumed.content["stages"], descent.frame
    if stages[-1].state["parameters"].shape[1:] == descent.average.shape:  # Else it was training.
        first = frame.loc, frame.scale
        frames = journal.variational_frames(stages, first) if descent.rewhitens else []
        descent.take_over(stages, [Gaussian(*each) for each in frames])


def _take_up_draws(chains: Chains, policy: Policy, options: ChainOptions) -> None:
    """Tune again, and make an ordinary snapshot of chains at the end of their stored draws."""
    run, snapshot = chains.run, chains.run.resumed
    assert snapshot
    inherited, checkpoint = snapshot.content["inherited"], run.runner.checkpoint
    content = {"positions": inherited["positions"]}
    # Nothing is saved meanwhile, so a run that is cut off begins this again.
    run.resumed = replace(snapshot, schedule=journal.SCHEDULE, content=content, since=())
    run.runner.checkpoint = None
    driver.warm_up(chains, policy, options.num_warmup)
    run.runner.checkpoint = checkpoint
    chains.reset_counts()
    ledger = policy.budget.open(chains, options) | {"keeps_draws": True}
    if isinstance(chains, GradientChains) and "retries" in ledger:
        chains.set_step_size(0.55 ** inherited["retries"] * chains.step_size)
    chains.place(inherited["positions"])
    if inherited["move"]:
        chains.set_tuning(chains.tuning() | {"move": inherited["move"]})
    counts, none = inherited["counts"], np.zeros(chains.num_chains)
    chains.state["counts"] = np.stack([counts.get(name, none) for name in chains.COUNTED], 1)
    chains.counted_steps = inherited["steps"]
    chains.num_steps += inherited["steps"]
    run.resumed = driver.mark_sampling(chains, policy, ledger, snapshot.kept, None)
    if checkpoint:
        checkpoint.flush()
