"""One call of a method: its checked problem, its runner, and how it starts and ends."""

import copy
import os
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from tfbayes import options
from tfbayes.annotations import Nest, Stored
from tfbayes.diagnostics.verdict import Diagnostics, Doubt, announce
from tfbayes.errors import ModelError, warn_at_caller
from tfbayes.inference.core import splitting
from tfbayes.inference.core.evaluation import Evaluator
from tfbayes.inference.core.modes.coverage import check_coverage
from tfbayes.inference.core.modes.search import Mode, find_modes, joined
from tfbayes.inference.core.start import check_start
from tfbayes.models.densities.summed import SummedDensity
from tfbayes.models.probe import data_digest
from tfbayes.models.problem import Problem, Structure
from tfbayes.results.base import Result, with_priors_checked
from tfbayes.results.estimate import Estimate
from tfbayes.results.report import Report
from tfbayes.results.surrogates import Gaussian
from tfbayes.runtime import seeds
from tfbayes.runtime.block import Records
from tfbayes.runtime.checkpoints.folder import PARTIAL_FILE, RESULT_FILE, Checkpoint
from tfbayes.runtime.checkpoints.snapshot import Snapshot
from tfbayes.runtime.progress import Progress
from tfbayes.runtime.replicas import Replicas
from tfbayes.runtime.runner import Runner

AnyResult = TypeVar("AnyResult", bound=Result)

# A step that computes fewer numbers than this gains nothing from a second thread.
_WORTH_TWO_THREADS = 2**14


class Resumption(NamedTuple):
    """A checkpoint folder, with the problem as it was when the run in it began.

    Attributes:
        replicas: The replicas that make the run.
        stored: The identity of the run in the folder. It is empty if there is none yet.
        load: Reads a result, with the problem as the user gave it.

    The rest is for folders of earlier formats:
        hint: A sentence to add to the error, if the folder is from another run.
        in_batches: Whether `sample` took mini-batches, if today's choice could differ.
        temperature: What a `temperature` that is left out meant when the run began.
        signature: The old probe of the density, by which the result must recognise its model.
        read_journal: Gives a snapshot of a folder that has none, for the method's settings.
        take_up: Lets an engine resume from such a snapshot.
    """

    problem: Problem
    replicas: Replicas
    folder: str | os.PathLike | None
    stored: Stored
    load: Callable[[Path], Any] = str
    hint: str = ""
    in_batches: bool | None = None
    temperature: float = 1.0
    signature: Stored = None
    read_journal: Callable[[Path, Stored], Snapshot | None] = lambda folder, settings: None
    take_up: Callable[..., None] = lambda *engine: None


class Run(Evaluator[Structure]):
    """A problem, checked at its start, and the means to run it.

    Args:
        problem: The problem itself, or a `Resumption` that gives it with a checkpoint folder and
            the replicas.
        gradient: True if the method needs one, None if it can use one, and False if it never does.
        split: What the `replicas` divide: "chains", "rows", or "auto" to choose.
        streams: Whether the method can leave a stream's rows where they are.

    Attributes:
        recover: Set by a method to make a result of what it has, should it be interrupted.
        resumed: The snapshot to go on from, if the run has a checkpoint that holds one.
        readers: The replicas that share the rows.
        num_parts: The replicas that take steps of their own. A resumed run keeps its number.
    """

    def __init__(
        self,
        method: str,
        problem: Problem[Structure] | Resumption,
        seed: Any,
        progress: bool | None,
        jit_compile: bool | None,
        *,
        gradient: bool | None = False,
        replicas: Replicas | None = None,
        split: str = "chains",
        streams: bool = False,
    ) -> None:
        self.method, self._user_seed = method, seed
        if isinstance(problem, Problem):
            problem = Resumption(problem, replicas or Replicas(), None, {})
        self.checkpoint, self.replicas = problem, problem.replicas
        problem, replicas = self.checkpoint.problem, self.replicas
        if problem.refusal:
            raise ModelError(problem.refusal)
        problem = problem.refined()
        split = splitting.first_choice(split, problem, self.checkpoint.stored)
        problem = problem if streams or split == "rows" else problem.in_memory()
        jit_compile = options.flag("jit_compile", jit_compile)
        self.progress = Progress(method, options.flag("progress", progress))
        root = seeds.root_seed(seed)
        root = replicas.all_gather(lambda: root)[0] if seed is None else root
        self.runner = Runner(problem.cache, root, self.progress, jit_compile, replicas)
        self.rng = np.random.default_rng(root)
        self.recover: Callable[[], Nest] = lambda: None
        self.resumed: Snapshot | None = None

        trial = Evaluator(problem, problem.probe_data, jit_compile, gradient is not False)
        self.start, self.probe = check_start(trial, method if gradient else None)
        super().__init__(problem, problem.data, jit_compile, trial.has_gradient)
        self.num_gradients = trial.num_gradients

        if split == "auto":
            by_rows = not streams and splitting.rows_are_worthwhile(problem, self.probe, replicas)
            split = "rows" if by_rows else "chains"
        self.split, self.readers = split, replicas if split == "rows" else Replicas()
        self.num_parts = replicas.count if streams or split != "rows" else 1
        if split == "rows":
            self.num_parts = self.checkpoint.stored.get("number of replicas", self.num_parts)
        splitting.require_one_problem(problem, self.probe, replicas, split)
        if split == "rows" or problem.is_streamed:
            self.sums = SummedDensity(problem, self.readers, jit_compile, not streams)

    @cached_property
    def modes(self) -> list[Mode]:
        """From the heaviest down, if the posterior is found to have several."""
        problem = self.problem
        # Each worker searches by itself, on the rows that the start was checked on.
        find = problem.own_modes
        known = problem.memo.get("own modes", lambda: find(problem)) if find else []
        if not problem.seeks_modes:
            return known

        def search() -> list[Mode]:
            own = Evaluator(problem, problem.probe_data, self.jit_compile, self.has_gradient)
            own.pool_rows(self.probe)
            return find_modes(own, self.start)

        found = problem.memo.get(("modes", self.has_gradient), search)
        return joined(known, found)

    @property
    def best_mode(self) -> Gaussian | None:
        """Of several modes, the heaviest. A tie goes to the one nearest the start."""
        tied = [k.gaussian for k in self.modes if k.log_mass > self.modes[0].log_mass - 1]
        return min(tied, key=lambda each: np.linalg.norm(each.loc - self.start), default=None)

    @property
    def best_start(self) -> np.ndarray:
        return self.cast(self.best_mode.loc) if self.best_mode else self.start

    def execute(self, body: Callable[[], AnyResult], settings: Stored = None) -> AnyResult:
        """Run `body`, or fetch its result from a finished checkpoint, and announce the verdict."""
        settings = settings or {}
        if self.split == "rows":
            splitting.require_one_call(self.replicas, settings | {"seed": self.runner.seed})
        origin = self.checkpoint
        saved = None if origin.folder is None else self._open(origin.folder, settings)
        try:
            self.runner.callbacks.begin()
            if saved and saved.finished:
                result = origin.load(saved.folder / RESULT_FILE)
            else:
                if saved:
                    self.resumed = saved.resumed or origin.read_journal(saved.folder, settings)
                result = with_priors_checked(body())
                if saved:
                    saved.finish(result.save)
                if saved and origin.signature:  # Loading refuses what an old release got wrong.
                    result = origin.load(saved.folder / RESULT_FILE)
        except KeyboardInterrupt as interrupt:
            self._keep_finished_work(interrupt, saved)
            raise
        finally:
            self.progress.close()
            self.replicas.close()
            if saved:
                saved.close()
            self.runner.callbacks.end()
        announce(result.diagnostics)
        return result

    def _open(self, folder: str | os.PathLike, settings: Stored) -> Checkpoint:
        identity = {
            "method": self.method,
            **settings,
            "number of replicas": self.num_parts,
            "split": self.split,
            "jit_compile": self.jit_compile,
            "parameters": repr(self.problem),
            "data": data_digest(self.problem),
            "start": self.start,
            "log density": self.probe["log_prob"],
        }
        stored, hint, seed = self.checkpoint.stored, self.checkpoint.hint, self._user_seed
        identity["learned"] = stored.get("learned", self.problem.learned)
        is_portable = self.split == "rows"
        saved = Checkpoint(folder, identity, seed, self.replicas, hint, is_portable, stored)
        self.runner.checkpoint, self.runner.seed = saved, saved.seed
        self.rng = np.random.default_rng(saved.seed)
        return saved

    def mark(self, phase: str, schedule: str, content: Stored, kept: Records) -> Snapshot:
        """Tell the checkpoint, if there is one, all that the method needs to go on from here.

        The arguments are those of `Snapshot`. A resumed method must make this very call first.
        """
        counters = self.runner.num_stages, dict(self.rng.bit_generator.state), self.num_gradients
        snapshot = Snapshot(phase, schedule, content, kept, *counters)
        if self.runner.checkpoint:
            self.runner.checkpoint.mark(snapshot)
        return snapshot

    def resume_from(self, snapshot: Snapshot) -> None:
        """Resume at the snapshot's mark. The runner replays the stages that were saved since."""
        assert self.runner.checkpoint and snapshot.rng
        content = copy.deepcopy(snapshot.content)
        self.runner.checkpoint.resume_from(replace(snapshot, content=content))
        self.rng.bit_generator.state = snapshot.rng
        self.runner.num_stages, self.num_gradients = snapshot.num_stages, snapshot.num_gradients

    def go_past(self, snapshot: Snapshot, what_follows: str | None) -> None:
        """Skip a snapshot of another tuning schedule, without reusing its random streams."""
        self.runner.num_stages = snapshot.num_stages + len(snapshot.since)
        self.num_gradients += snapshot.num_gradients
        if what_follows:
            warn_at_caller(
                "The checkpoint was made by a release of tfbayes that tunes differently, so "
                f"{what_follows}. The result is valid, but its draws differ from an unbroken "
                "run's.",
                UserWarning,
            )

    def _keep_finished_work(self, interrupt: Nest, saved: Checkpoint | None) -> None:
        if saved:
            saved.flush()
            interrupt.add_note(f"The same call goes on from the checkpoint in {saved.folder}.")
        interrupt.partial = self.recover()
        if interrupt.partial is not None:
            where = "this exception's `partial`; in a notebook, `sys.last_value.partial`"
            interrupt.add_note(f"The result so far is {where}.")
            if saved:
                interrupt.partial.save(saved.folder / PARTIAL_FILE)

    @property
    def split_facts(self) -> dict[str, str]:
        """The entries of `info` that say how the work was divided."""
        return {"split": self.split} if self.replicas.count > 1 else {}

    def num_replicas(self, members: int, cost_each: float) -> int:
        """How many parts a batch is split into. It never depends on the number of cores."""
        if self.replicas.strategy is not None or self.split == "rows":
            return self.num_parts
        worthwhile = members % 2 == 0 and members * cost_each >= _WORTH_TWO_THREADS
        return 2 if worthwhile and self.replicas.on_cpu and not self.density.in_python else 1

    def report(
        self,
        problems: list[Doubt],
        info: dict[str, Any],
        evidence: tuple[float, float] | None = None,
        history: dict[str, np.ndarray] | None = None,
        unchecked: tuple[str, ...] = (),
        draws: np.ndarray | None = None,
    ) -> Report:
        """`draws` are flat and equally weighted. If given, they are checked against the modes."""
        if draws is not None and self.modes:
            missed, remarks = check_coverage(self, self.modes, draws.reshape(-1, self.dim))
            problems, unchecked = problems + missed, unchecked + remarks
        diagnostics = Diagnostics((*self.problem.doubts, *problems), unchecked)
        info = {k: v.item() if isinstance(v, np.generic) else v for k, v in info.items()}
        value, error = np.array(evidence or (np.nan, np.nan), np.float64)
        estimate = Estimate(value, error, diagnostics) if evidence else None
        origin = self.method, self.layout.schema, self.problem, self.probe
        signature = self.checkpoint.signature
        return Report(*origin, info, diagnostics, estimate, history or {}, signature=signature)
