"""The progress bar."""

import time
import warnings
from typing import Any

_A_MOMENT = 1.0


class Progress:
    """Shown at once if `show` is True, never if False, and after a moment if None."""

    def __init__(self, name: str, show: bool | None) -> None:
        self._name = name
        self._due = float("inf") if show is False else time.monotonic() + _A_MOMENT * (not show)
        self._bar: Any = None
        self.begin("starting")

    def begin(self, phase: str, total: int | None = None, unit: str = "step") -> None:
        self._phase, self._total, self._unit, self._done = phase, total, unit, 0
        if self._bar is not None:
            self._bar.unit, self._bar.total, self._bar.initial = unit, total, 0
            self._bar.set_description(f"{self._name}: {phase}", refresh=False)
            self._bar.reset(total)

    def expect(self, total: int) -> None:
        self._total = total
        if self._bar is not None:
            self._bar.total = total

    def advance(self, count: int) -> None:
        self._done += count
        if self._bar is not None:
            self._bar.update(count)
        elif time.monotonic() >= self._due:
            with warnings.catch_warnings():
                # A notebook without ipywidgets gets a text bar, which needs no apology.
                warnings.filterwarnings("ignore", "IProgress not found")
                from tqdm.auto import tqdm  # Slow to import, and short runs never need it.

            self._bar = tqdm(
                desc=f"{self._name}: {self._phase}",
                total=self._total,
                initial=self._done,
                unit=self._unit,
                leave=False,
            )

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
