"""The one driver of Markov chains: warm up, draw, perhaps try again, and judge."""

from functools import partial

import numpy as np

from tfbayes.annotations import Stored
from tfbayes.inference.mcmc import drawing
from tfbayes.inference.mcmc.chains import Chains, stored_positions
from tfbayes.inference.mcmc.policy import ChainOptions, Ledger, Plan, Policy
from tfbayes.results.posterior import Posterior
from tfbayes.runtime.block import Records

WARM_UP, SAMPLING = "warm-up", "sampling"


def run_chains(chains: Chains, policy: Policy, options: ChainOptions) -> Posterior:
    run, budget = chains.run, policy.budget
    snapshot = run.resumed
    kept, wanted = snapshot.kept if snapshot else {}, None
    if snapshot and snapshot.phase == SAMPLING:
        run.go_on_from(snapshot)
        chains.restore(snapshot.content["chains"])
        ledger, wanted = snapshot.content["ledger"], snapshot.content["wanted"]
    else:
        inherited = snapshot.content.get("inherited") if snapshot else None
        warm_up(chains, policy, options.num_warmup, inherited)
        chains.reset_counts()
        ledger = budget.open(chains, options, inherited["retries"] if inherited else 0)
        if inherited:
            _take_up(chains, inherited, ledger)

    def mark(kept: Records, wanted: int) -> None:
        content = {"chains": chains.snapshot(), "ledger": ledger, "wanted": wanted}
        run.mark(SAMPLING, policy.version, content, kept)

    while True:  # Every budget allows only so many retries.
        goal = budget.goal(chains, options, ledger)
        should_stop = partial(budget.should_stop, chains, options, ledger)
        draws = drawing.draw(chains, goal, should_stop, mark, kept, wanted)
        if ledger.get("keeps_draws") or not budget.retry(chains, options, ledger, draws):
            return drawing.posterior(run, draws, *policy.judge(chains, draws, goal))
        if plan := ledger.pop("warm_up", None):
            _run_windows(chains, policy, plan, {}, None)
            ledger = budget.open(chains, options, 0)
        chains.reset_counts()
        kept, wanted = {}, None


def warm_up(
    chains: Chains, policy: Policy, num_warmup: int | None, inherited: dict | None = None
) -> None:
    """Tune in exactly `num_warmup` steps or, with None, in as many as the schedule needs.

    `inherited` describes draws that a run kept before it lost its tuning.
    """
    run, snapshot = chains.run, chains.run.resumed
    kept, positions = snapshot.kept if snapshot else {}, stored_positions(run)
    plan: Plan | None = None
    if snapshot and snapshot.schedule == policy.version:
        run.go_on_from(snapshot)
        plan = snapshot.content.get("plan")
        if plan is not None:
            chains.restore(snapshot.content["chains"])
    elif snapshot:
        draws = ", and every draw so far is kept" if inherited else ""
        run.go_past(snapshot, f"warm-up starts again from the stored positions{draws}")
    if plan is None:
        run.mark(WARM_UP, policy.version, {"positions": positions, "inherited": inherited}, kept)
        plan = policy.schedule.begin(chains, num_warmup, positions)
    _run_windows(chains, policy, plan, kept, inherited)


def _run_windows(
    chains: Chains, policy: Policy, first: Plan, kept: Records, inherited: dict | None
) -> None:
    run = chains.run
    run.recover = lambda: None  # Any earlier draws have been dropped.
    plan: Plan | None = first
    run.progress.begin("warm-up", first.get("length"))
    run.progress.advance(chains.num_steps)
    while plan is not None:
        content = {"chains": chains.snapshot(), "plan": plan, "inherited": inherited}
        run.mark(WARM_UP, policy.version, content, kept)
        plan = policy.schedule.run_window(chains, plan)


def _take_up(chains: Chains, inherited: dict[str, Stored], ledger: Ledger) -> None:
    """Put newly tuned chains back at the end of the inherited draws, so that each is unbroken."""
    chains.place(inherited["positions"])
    if inherited["move"]:
        chains.set_tuning(chains.tuning() | {"move": inherited["move"]})
    counts, none = inherited["counts"], np.zeros(chains.num_chains)
    chains.state["counts"] = np.stack([counts.get(name, none) for name in chains.COUNTED], 1)
    chains.counted_steps = inherited["steps"]
    chains.num_steps += inherited["steps"]
    ledger["keeps_draws"] = True
