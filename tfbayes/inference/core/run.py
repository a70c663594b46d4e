"""One call of a method: its checked problem, its runner, and how it starts and ends."""

import contextlib
import copy
import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, Generic, TypeVar, cast

import numpy as np

from tfbayes import options
from tfbayes.diagnostics.verdict import Diagnostics, Doubt, announce
from tfbayes.errors import warn_at_caller
from tfbayes.inference.core import format_1, splitting
from tfbayes.inference.core.resumption import digest_like, problem_that_began
from tfbayes.inference.core.start import check_start
from tfbayes.models.densities.summed import SummedDensity
from tfbayes.models.probe import possible_corrections
from tfbayes.models.problem import Problem
from tfbayes.models.row_problem import RowProblem
from tfbayes.models.values import constrain
from tfbayes.results.base import Report, Result
from tfbayes.results.estimate import Estimate
from tfbayes.results.storage import read_result
from tfbayes.runtime import seeds
from tfbayes.runtime.block import Records
from tfbayes.runtime.checkpoints.folder import (
    PARTIAL_FILE,
    RESULT_FILE,
    Checkpoint,
    stored_identity,
)
from tfbayes.runtime.checkpoints.snapshot import Snapshot
from tfbayes.runtime.compiled.program import map_rows
from tfbayes.runtime.progress import Progress
from tfbayes.runtime.replicas import Replicas
from tfbayes.runtime.runner import Runner

P = TypeVar("P", bound=Problem)
Outcome = TypeVar("Outcome", bound=Result)

_BATCH_COST = 2**24
# A step that computes fewer numbers than this gains nothing from a second thread.
_WORTH_TWO_THREADS = 2**14


class Run(Generic[P]):
    """A problem, checked at its start, and the means to run it.

    Args:
        gradient: True if the method needs one, None if it can use one, and False if it never does.
        checkpoint: A folder to save to, and to go on from.
        split: What the `replicas` divide: "chains", "rows", or "auto" to choose.
        streams: Whether the method can leave a stream's rows where they are.

    Attributes:
        has_gradient: Whether the gradient is there to be used.
        recover: Set by a method to make a result of what it has, should it be interrupted.
        resumed: The snapshot to go on from, if the run has a checkpoint that holds one.
        readers: The replicas that share the rows.
        sums: The density, if it is a sum over parts of the rows.
        num_parts: The replicas that take steps of their own. A resumed run keeps its number.
    """

    def __init__(
        self,
        method: str,
        problem: P,
        seed: Any,
        progress: bool | None,
        jit_compile: bool | None,
        *,
        gradient: bool | None = False,
        replicas: Replicas | None = None,
        split: str = "chains",
        checkpoint: str | os.PathLike | None = None,
        streams: bool = False,
    ) -> None:
        self.replicas = replicas or Replicas()
        self._folder, self._stored = checkpoint, stored_identity(checkpoint, self.replicas)
        self._given, problem = problem, cast(P, problem_that_began(problem, self._stored))
        split = splitting.first_choice(split, problem, self._stored)
        problem = problem if streams or split == "rows" else problem.with_all_rows()
        self.method, self.problem, self._user_seed = method, problem, seed
        self.jit_compile = options.flag("jit_compile", jit_compile)
        self.layout, self.cache = problem.layout, problem.cache
        self.dim, self.dtype = self.layout.size, self.layout.dtype
        self.remedies = problem.remedies
        self.progress = Progress(method, options.flag("progress", progress))
        root = seeds.root_seed(seed)
        root = self.replicas.from_each(lambda: root)[0] if seed is None else root
        self.runner = Runner(self.cache, root, self.progress, self.jit_compile, self.replicas)
        self.rng = np.random.default_rng(root)
        self.density = problem.density()
        self.start = self.cast(problem.start)
        self.recover: Callable[[], Any] = lambda: None
        self.resumed: Snapshot | None = None
        self.num_gradients = 0
        self.has_gradient = gradient is not False
        self.data, self.sums = problem.probe_data, cast(SummedDensity | None, None)
        self.probe = check_start(self, needs_gradient=bool(gradient))
        self.data = problem.data
        self._divide(split, streams)

    def _divide(self, split: str, streams: bool) -> None:
        problem, replicas = self.problem, self.replicas
        if split == "auto":
            is_worthwhile = not streams and splitting.rows_are_worthwhile(self)
            split = "rows" if is_worthwhile else "chains"
        self.split, self.readers = split, replicas if split == "rows" else Replicas()
        self.num_parts = replicas.count
        if split == "rows":
            self.num_parts = self._stored.get(
                "number of replicas", replicas.count if streams else 1
            )
        splitting.require_one_problem(self)
        if isinstance(problem, RowProblem) and (split == "rows" or problem.is_streamed):
            self.sums = SummedDensity(problem, self.readers, self.jit_compile, not streams)

    def execute(
        self,
        body: Callable[[], Outcome],
        settings: dict[str, Any] | None = None,
    ) -> Outcome:
        """Run `body`, or fetch its result from a finished checkpoint, and announce the verdict."""
        settings = settings or {}
        if self.split == "rows":
            splitting.require_one_call(self.replicas, settings | {"seed": self.runner.seed})
        saved = None if self._folder is None else self._open(self._folder, settings)
        try:
            if saved and saved.finished:
                result: Any = read_result(saved.folder / RESULT_FILE, self._given)
            else:
                if saved:
                    self.resumed = saved.resumed or format_1.read(
                        saved.folder, self.replicas, settings
                    )
                result = body()
                if saved:
                    saved.finish(result.save)
                if saved and self.problem is not self._given:  # Loading judges an old reading.
                    result = read_result(saved.folder / RESULT_FILE, self._given)
        except KeyboardInterrupt as interrupt:
            self._keep_finished_work(interrupt, saved)
            raise
        finally:
            self.progress.close()
            self.replicas.close()
            if saved:
                saved.close()
        announce(result.diagnostics)
        return result

    def _open(self, folder: str | os.PathLike, settings: dict[str, Any]) -> Checkpoint:
        identity = {
            "method": self.method,
            **settings,
            "number of replicas": self.num_parts,
            "split": self.split,
            "jit_compile": self.jit_compile,
            "parameters": repr(self.problem),
            "data": digest_like(self.problem, self._stored),
            "start": self.start,
            "log density": self.probe["log_prob"],
        }
        hint = possible_corrections(self.problem)
        saved = Checkpoint(
            folder, identity, self._user_seed, self.replicas, hint, self.split == "rows"
        )
        self.runner.checkpoint, self.runner.seed = saved, saved.seed
        self.rng = np.random.default_rng(saved.seed)
        return saved

    def mark(self, phase: str, schedule: str, content: dict[str, Any], kept: Records) -> None:
        """Tell the checkpoint, if there is one, all that the method needs to go on from here.

        The arguments are those of `Snapshot`. A resumed method must make this very call first.
        """
        if self.runner.checkpoint:
            rng = dict(self.rng.bit_generator.state)
            counters = self.runner.num_stages, rng, self.num_gradients
            self.runner.checkpoint.mark(Snapshot(phase, schedule, content, kept, *counters))

    def go_on_from(self, snapshot: Snapshot) -> None:
        """Go back to the snapshot's mark. The runner answers from what was saved since."""
        assert self.runner.checkpoint and snapshot.rng
        self.runner.checkpoint.go_on_from(
            replace(snapshot, content=copy.deepcopy(snapshot.content))
        )
        self.rng.bit_generator.state = snapshot.rng
        self.runner.num_stages, self.num_gradients = snapshot.num_stages, snapshot.num_gradients

    def go_past(self, snapshot: Snapshot, what_follows: str | None) -> None:
        """Leave a snapshot of another schedule behind, and use none of its random streams again."""
        self.runner.num_stages = snapshot.num_stages + len(snapshot.since)
        self.num_gradients += snapshot.num_gradients
        if what_follows:
            warn_at_caller(
                "The checkpoint was made by a release of tfbayes that tunes differently, so "
                f"{what_follows}. The result is valid, but its draws differ from an unbroken "
                "run's.",
                UserWarning,
            )

    def _keep_finished_work(self, interrupt: Any, saved: Checkpoint | None) -> None:
        if saved:
            saved.flush()
            interrupt.add_note(f"The same call goes on from the checkpoint in {saved.folder}.")
        interrupt.partial = self.recover()
        if interrupt.partial is not None:
            interrupt.add_note(
                "The result so far is this exception's `partial`; in a notebook, "
                "`sys.last_value.partial`."
            )
            if saved:
                interrupt.partial.save(saved.folder / PARTIAL_FILE)

    @property
    def split_facts(self) -> dict[str, str]:
        """For `info`."""
        return {"split": self.split} if self.replicas.count > 1 else {}

    @property
    def _call_cost(self) -> int:
        return self.sums.part_cost if self.sums else self.density.cost

    def num_replicas(self, members: int, cost_each: float) -> int:
        """The parts that a batch is split into. It never depends on the number of cores."""
        if self.replicas.strategy is not None or self.split == "rows":
            return self.num_parts
        worthwhile = members % 2 == 0 and members * cost_each >= _WORTH_TWO_THREADS
        return 2 if worthwhile and self.replicas.on_cpu and not self.density.in_python else 1

    @contextlib.contextmanager
    def on_sample(self) -> Iterator[None]:
        """Inside, a stream's weighted sample stands in for it, so that no pass is needed."""
        sums, self.sums = self.sums, None if self.problem.is_streamed else self.sums
        try:
            yield
        finally:
            self.sums = sums

    def batch_size(self, most: int) -> int:
        """The largest power of two, up to `most`, that this density can take at once."""
        return min(most, 1 << max(_BATCH_COST // self._call_cost, 1).bit_length() - 1)

    def cast(self, values: Any) -> np.ndarray:
        with np.errstate(over="ignore"):
            return np.asarray(values, self.dtype.as_numpy_dtype)

    def evaluate(self, points: np.ndarray) -> np.ndarray:
        """The log density of flat points."""
        if self.has_gradient and len(points) <= 256:  # That program is compiled anyway.
            return self.evaluate_with_gradients(points)[0]
        return self._evaluate("values", points)

    def evaluate_with_gradients(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        self.num_gradients += len(points)
        return self._evaluate("values_and_gradients", points)

    def _evaluate(self, name: str, points: np.ndarray) -> Any:
        # Only a few sizes, since each is compiled.
        size = self.batch_size(1024 if len(points) > 256 else 16)
        size = 1 if len(points) < size and self._call_cost > 2**15 and size <= 16 else size
        if self.sums:
            return self.sums.evaluate(name, self.cast(points), size)
        program = self.cache.program(name, getattr(self.density, name), self.jit_compile)
        return map_rows(program, self.cast(points), size, self.data)

    def constrain(self, flat: np.ndarray) -> dict[str, np.ndarray]:
        return constrain(self.layout, self.cache, flat)

    def report(
        self,
        problems: list[Doubt],
        info: dict[str, Any],
        evidence: tuple[float, float] | None = None,
        history: dict[str, np.ndarray] | None = None,
        unchecked: tuple[str, ...] = (),
    ) -> Report:
        diagnostics = Diagnostics((*self.problem.doubts, *problems), unchecked)
        return Report(
            method=self.method,
            schema=self.layout.schema,
            problem=self.problem,
            probe=self.probe,
            info={k: v.item() if isinstance(v, np.generic) else v for k, v in info.items()},
            diagnostics=diagnostics,
            log_evidence=evidence
            and Estimate(np.float64(evidence[0]), np.float64(evidence[1]), diagnostics),
            history=history or {},
        )
