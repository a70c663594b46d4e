"""The progress bar."""

import importlib.util
import math
import sys
import time
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tqdm import tqdm

_DELAY_SECONDS = 1.0
# Update rarely, since a log file keeps every line that a terminal would overwrite.
_LOG_FILE_OPTIONS = {"mininterval": 30.0, "maxinterval": 60.0, "miniters": 1}


class Progress:
    """A progress bar, shown at once if `show` is True, never if False, and after 1 s if None."""

    def __init__(self, name: str, show: bool | None) -> None:
        self._name = name
        self._due = math.inf if show is False else time.monotonic() + _DELAY_SECONDS * (not show)
        self._bar: tqdm | None = None
        self.begin("starting")

    def begin(self, phase: str, total: int | None = None, unit: str = "step") -> None:
        self._phase, self._total, self._unit, self._done = phase, total, unit, 0
        self.note("")
        if self._bar is not None:
            self._bar.unit, self._bar.total, self._bar.initial = unit, total, 0
            self._bar.set_description(f"{self._name}: {phase}", refresh=False)
            self._bar.reset(total)

    def expect(self, total: int) -> None:
        self._total = total
        if self._bar is not None:
            self._bar.total = total

    def note(self, text: str) -> None:
        """Show `text` beside the bar, until the next phase."""
        self._note = text
        if self._bar is not None:
            self._bar.set_postfix_str(text, refresh=False)

    def advance(self, count: int) -> None:
        self._done += count
        if self._bar is not None:
            self._bar.update(count)
        elif time.monotonic() >= self._due:
            # Slow to import, and short runs never need it. In a notebook without ipywidgets,
            # tqdm.auto would warn before it chose the text bar.
            module = "tqdm.auto" if importlib.util.find_spec("ipywidgets") else "tqdm"
            self._bar = importlib.import_module(module).tqdm(
                desc=f"{self._name}: {self._phase}",
                total=self._total,
                initial=self._done,
                unit=self._unit,
                postfix=self._note,
                leave=False,
                **({} if _is_interactive() else _LOG_FILE_OPTIONS),
            )

    def close(self) -> None:
        if self._bar is not None:
            if not _is_interactive():
                self._bar.refresh()  # So that the log shows where it ended.
            self._bar.close()


def _is_interactive() -> bool:
    return "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
