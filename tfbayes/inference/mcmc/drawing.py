"""Drawing from tuned chains until there are enough draws, and the checks that all chains get."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tfbayes.annotations import Stored
from tfbayes.diagnostics import checks, convergence
from tfbayes.diagnostics.convergence import Convergence
from tfbayes.diagnostics.verdict import Doubt
from tfbayes.inference.core.run import Run
from tfbayes.inference.mcmc.chains import Chains
from tfbayes.results.posterior import Posterior
from tfbayes.runtime.block import Records, join_records, num_rows
from tfbayes.runtime.memory import require_memory

# Maps [chain, draw, ...] values to the quantities whose convergence is judged, and their labels.
Quantities = Callable[[dict[str, np.ndarray]], tuple[np.ndarray, checks.Label]]

_MAX_AUTOMATIC_BYTES = 2**31
# Past this many numbers, only the slowest parameters get the full diagnosis.
_MAX_DIAGNOSED_NUMBERS = 2**20
_MIN_DIAGNOSED_COLUMNS = 48


def require_room(run: Run, num_chains: int, num_draws: int | None) -> None:
    size = num_chains * ((num_draws or 100) + 32) * _bytes_per_draw(run)
    what = f"{num_chains:,} chains of {num_draws or 100:,} draws"
    require_memory(size, what, "Lower num_draws or num_chains; thin runs as long and keeps fewer.")


def room_for_draws(chains: Chains) -> int:
    """The most draws a chain that fit the memory limit of a run with no `num_draws`."""
    return _MAX_AUTOMATIC_BYTES // (chains.num_chains * _bytes_per_draw(chains.run))


def _bytes_per_draw(run: Run) -> int:
    copies = 1 + run.layout.is_constrained()
    return (copies * run.layout.schema.size + 6) * run.dtype.size


@dataclass(frozen=True)
class Goal:
    """When to stop drawing: at `num_draws` a chain if given, else at `target_ess` or the cap."""

    num_draws: int | None
    thin: int
    target_ess: int
    first_draws: int
    max_draws: int
    monitor: Quantities | None = None
    superchains: bool = False
    tail_ess: int = checks.MIN_ESS
    most_growth: float = 4.0  # Of the draws, from one round to the next.


@dataclass(frozen=True)
class Draws:
    """Kept draws, with records as [draw, chain, ...] and values as [chain, draw, ...]."""

    records: Records
    values: dict[str, np.ndarray]
    columns: np.ndarray
    label: checks.Label
    found: Convergence | None

    @property
    def count(self) -> int:
        return len(self.records["position"])


def draw(
    chains: Chains,
    goal: Goal,
    should_stop: Callable[[float, Draws | None], bool],
    mark: Callable[[Records, int], object],
    kept: Records,
    wanted: int | None,
) -> Draws:
    """Add to the `kept` draws, in rounds, until the goal is met.

    Args:
        should_stop: Called after each round, with the factor by which the draws must still grow.
        mark: Checkpoints the draws so far before each round, and the number `wanted` after it.
        wanted: That number for the first round, if the run is resumed.
    """
    run, count = chains.run, num_rows(kept)
    cap = min(goal.max_draws, room_for_draws(chains))
    most = goal.num_draws or max(cap, convergence.MIN_DRAWS, count)
    wanted = wanted or goal.num_draws or max(min(goal.first_draws, most), count)
    run.runner.finished_records = {}
    run.recover = lambda: _interrupted(run, join_records([kept, run.runner.finished_records]))
    run.progress.begin("sampling", wanted * goal.thin)
    run.progress.advance(count * goal.thin)
    while True:  # `wanted` grows by a tenth or more each time, up to `most`.
        mark(kept, wanted)
        run.progress.expect(wanted * goal.thin)
        steps = (wanted - count) * goal.thin
        records = chains.advance(steps, goal.thin, chains.TUNING_RECORDS, kept=True)
        kept, count = join_records([kept, records]), wanted
        run.runner.finished_records = {}
        # A rough estimate saves the full diagnosis, which can take longer than the draws did.
        need = _rough_shortfall(kept, goal) if count < most else 0.0
        draws, ess = None, goal.target_ess / max(need, 1)
        if need <= 1.1:
            draws = _diagnose(run, kept, goal)
            need = _shortfall(draws.found, goal) if draws.found else np.inf
            ess = draws.found.ess_bulk.min() if draws.found else 0.0
        run.progress.note(f"ESS {ess:,.0f} of {goal.target_ess:,}")
        hopeless = count > 8 * goal.first_draws and count * need > 10 * most
        if count >= most or need <= 1 or should_stop(need, draws) or hopeless:
            return draws or _diagnose(run, kept, goal)
        wanted = min(most, int(count * np.clip(1.07 * need, 1.1, goal.most_growth)) + 1)


def _diagnose(run: Run, records: Records, goal: Goal | None) -> Draws:
    by_draw = run.constrain(records["position"])
    values = {name: np.swapaxes(value, 0, 1) for name, value in by_draw.items()}
    schema = run.layout.schema
    columns = np.swapaxes(records["position"], 0, 1)
    label: checks.Label = schema.label
    if goal and goal.monitor:
        columns, label = goal.monitor(values)
    elif run.layout.is_constrained():
        columns = schema.unwrapped(schema.to_columns(values))
        if schema.size > run.dim:  # Entries such as a Cholesky factor's zeros never move.
            moving = np.flatnonzero(np.ptp(columns, axis=(0, 1)) != 0)
            if len(moving) >= run.dim:
                columns, label = columns[..., moving], lambda index: schema.label(moving[index])
    found = None
    if goal and columns.shape[1] >= convergence.MIN_DRAWS:
        room = max(_MAX_DIAGNOSED_NUMBERS // columns[..., 0].size, _MIN_DIAGNOSED_COLUMNS)
        leeway = 1.0 if goal.monitor else convergence.leeway_for(columns.shape[2], len(columns))
        if not goal.monitor and room < columns.shape[2] // 2:
            slowest, of_all = convergence.slowest_columns(columns, room), label
            columns, label = columns[..., slowest], lambda index: of_all(slowest[index])
        most = max(convergence.MAX_DRAWS, 8 * goal.target_ess)
        found = convergence.measure(columns, most, goal.superchains)._replace(leeway=leeway)
    return Draws(records, values, columns, label, found)


def _rough_shortfall(records: Records, goal: Goal) -> float:
    """Estimate `_shortfall` from the lag-1 autocorrelation. Gives 0 where that is unreliable."""
    positions = records["position"]
    if goal.monitor or len(positions) < convergence.MIN_DRAWS or positions.size > 2**20:
        return 0.0
    with np.errstate(all="ignore"):
        centred = positions - positions.mean(axis=(0, 1))
        lag = np.einsum("tcd,tcd->d", centred[1:], centred[:-1])
        lag = np.max(lag / np.einsum("tcd,tcd->d", centred, centred))
        need = goal.target_ess * (1 + lag) / (1 - lag) / positions[..., 0].size
    # Heavy tails inflate it, so it is trusted only while the draws are few.
    return float(need) if np.isfinite(need) and len(positions) <= goal.first_draws else 0.0


def _shortfall(found: Convergence, goal: Goal) -> float:
    """The factor by which the draws must grow to reach the goals for ESS and R-hat."""
    r_hat = (found.r_hat if found.nested_r_hat is None else found.nested_r_hat).max()
    needs = (
        max(goal.target_ess, checks.MIN_ESS) * 1.01 / found.ess_bulk.min(),
        goal.tail_ess / found.ess_tail.min(),
        (r_hat - 1) / ((checks.MAX_R_HAT - 1) * found.leeway - 0.0005),
        (found.r_hat.max() - 1) / 0.19,
    )
    return float(np.nan_to_num(np.max(needs), nan=np.inf))


def judge(run: Run, draws: Draws, goal: Goal, remedy: str) -> tuple[list[Doubt], dict[str, Stored]]:
    """Check precision, R-hat and ESS, as for all chains. Returns doubts and entries for `info`."""
    lp, points = draws.records["lp"], draws.records["position"]
    doubts = checks.precision(
        lp, points, run.layout.free.label, run.remedies, run.evaluate, bool(run.sums)
    )
    if (found := draws.found) is None:
        sentence = f"{draws.count} draws a chain are too few to judge. Raise num_draws."
        return [*doubts, Doubt("too_few_draws", sentence)], {}
    doubts += checks.chains(found, draws.label, remedy)
    ess = float(found.ess_bulk.min())
    facts = {} if goal.num_draws else {"reached_target_ess": ess >= goal.target_ess}
    if draws.columns[..., 0].size >= 2 * max(convergence.MAX_DRAWS, 8 * goal.target_ess):
        ess = float(convergence.batch_means_ess(draws.columns).min())
    return doubts, {"ess": ess, "r_hat": float(found.r_hat.max()), **facts}


def posterior(run: Run, draws: Draws, doubts: list[Doubt], info: dict[str, Stored]) -> Posterior:
    stats = {name: value.T for name, value in draws.records.items() if name != "position"}
    report = run.report(doubts, info, draws=draws.records["position"])
    return Posterior(report, draws.values, None, stats, "markov")


def _interrupted(run: Run, records: Records) -> Posterior | None:
    if not num_rows(records):
        return None
    return posterior(run, _diagnose(run, records, None), [checks.INTERRUPTED], {})
