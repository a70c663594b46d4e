"""The one driver of Markov chains: warm up, draw, perhaps try again, and judge."""

from functools import partial

from tfbayes.inference.mcmc import drawing
from tfbayes.inference.mcmc.chains import Chains, stored_positions
from tfbayes.inference.mcmc.policy import ChainOptions, Ledger, Plan, Policy
from tfbayes.results.posterior import Posterior, with_tuning
from tfbayes.runtime.block import Records
from tfbayes.runtime.checkpoints.snapshot import Snapshot

WARM_UP, SAMPLING = "warm-up", "sampling"


def run_chains(chains: Chains, policy: Policy, options: ChainOptions) -> Posterior:
    run, budget = chains.run, policy.budget
    run.checkpoint.take_up(chains, policy, options)
    snapshot = run.resumed
    kept, wanted = snapshot.kept if snapshot else {}, None
    if snapshot and snapshot.phase == SAMPLING:
        run.resume_from(snapshot)
        chains.restore(snapshot.content["chains"])
        ledger, wanted = snapshot.content["ledger"], snapshot.content["wanted"]
    else:
        warm_up(chains, policy, options.num_warmup)
        chains.reset_counts()
        ledger = budget.open(chains, options)

    while True:  # Every budget allows only so many retries.
        goal = budget.goal(chains, options, ledger)
        should_stop = partial(budget.should_stop, chains, options, ledger)
        mark = partial(mark_sampling, chains, policy, ledger)
        draws = drawing.draw(chains, goal, should_stop, mark, kept, wanted)
        if ledger.get("keeps_draws") or not budget.retry(chains, options, ledger, draws):
            found = drawing.posterior(run, draws, *policy.judge(chains, draws, goal))
            return with_tuning(found, chains.tuning()) if policy.metric else found
        if plan := ledger.pop("warm_up", None):
            _run_windows(chains, policy, plan)
            ledger = budget.open(chains, options)
        chains.reset_counts()
        kept, wanted = {}, None


def mark_sampling(
    chains: Chains, policy: Policy, ledger: Ledger, kept: Records, wanted: int | None
) -> Snapshot:
    content = {"chains": chains.content(), "ledger": ledger, "wanted": wanted}
    return chains.run.mark(SAMPLING, policy.version, content, kept)


def warm_up(chains: Chains, policy: Policy, num_warmup: int | None) -> None:
    """Tune in exactly `num_warmup` steps or, with None, in as many as the schedule needs."""
    run, snapshot = chains.run, chains.run.resumed
    positions, plan = stored_positions(run), None
    if snapshot and snapshot.schedule == policy.version:
        run.resume_from(snapshot)
        if (plan := snapshot.content.get("plan")) is not None:
            chains.restore(snapshot.content["chains"])
    elif snapshot:
        run.go_past(snapshot, "warm-up starts again from the stored positions")
    if plan is None:
        run.mark(WARM_UP, policy.version, {"positions": positions}, {})
        plan = policy.schedule.begin(chains, num_warmup, positions)
    _run_windows(chains, policy, plan)


def _run_windows(chains: Chains, policy: Policy, first: Plan) -> None:
    run = chains.run
    run.recover = lambda: None  # Any earlier draws have been dropped.
    plan: Plan | None = first
    run.progress.begin("warm-up", first.get("length"))
    run.progress.advance(chains.num_steps)
    while plan is not None:
        run.mark(WARM_UP, policy.version, {"chains": chains.content(), "plan": plan}, {})
        plan = policy.schedule.run_window(chains, plan)
