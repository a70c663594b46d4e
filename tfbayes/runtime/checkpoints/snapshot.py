"""`Snapshot`: all that a method needs to resume."""

from dataclasses import dataclass, field
from typing import NamedTuple

from tfbayes.annotations import Stored
from tfbayes.runtime.block import Records, State, num_rows


class StageProgress(NamedTuple):
    """How far the runner got in one stage.

    Attributes:
        stage: Its `index` in the run, its `stepper`'s name, its `steps`, and whether it is `kept`.
        done: The steps taken.
        state: The state after them.
        records: Their records, in blocks.
    """

    stage: dict[str, Stored]
    done: int
    state: State
    records: list[Records]


@dataclass(frozen=True)
class Snapshot:
    """A method's state between two stages, and the runner's progress since.

    Attributes:
        phase: "warm-up", "sampling" or "fitting".
        schedule: The version of the tuning schedule. Only that version can read its plan.
        content: The method's own state, tuning and counters, as JSON values and arrays.
        kept: The records, [step, batch, ...], that will be part of the result.
        num_stages: The stages begun so far. Each has its own random stream.
        rng: The state of the host's random generator.
        num_gradients: The gradients counted so far.
        since: The stages begun after this point.
    """

    phase: str
    schedule: str
    content: dict[str, Stored]
    kept: Records = field(default_factory=dict)
    num_stages: int = 0
    rng: dict[str, Stored] | None = None
    num_gradients: int = 0
    since: tuple[StageProgress, ...] = ()

    @property
    def latest_state(self) -> State:
        """The state after the last saved step. Empty if no stage has begun since the snapshot."""
        return self.since[-1].state if self.since else {}

    @property
    def kept_blocks(self) -> list[Records]:
        """All records that will be part of the result, from before and after the snapshot."""
        later = [block for each in self.since if each.stage["kept"] for block in each.records]
        return [self.kept, *later]

    @property
    def num_all_kept(self) -> int:
        return sum(map(num_rows, self.kept_blocks))
