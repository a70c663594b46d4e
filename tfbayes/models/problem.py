"""`Problem`: what a method may know of a target."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, Self

import numpy as np
import tensorflow as tf

from tfbayes.diagnostics.remedies import Remedies
from tfbayes.diagnostics.verdict import Doubt
from tfbayes.models import angles, corrections
from tfbayes.models.corrections import Correction
from tfbayes.models.densities.density import Density
from tfbayes.models.layout import Layout, with_bijectors
from tfbayes.models.supports import Angle
from tfbayes.runtime.compiled.program import ProgramCache


class Problem(ABC):
    """A log density over named parameters, with its data. Users hold it inside a `Target`.

    A problem on new data is a shallow copy, and so shares the `cache`.

    Attributes:
        name: The class that users know it by. A checkpoint recognises a run by the `repr`.
        layout: The map between the named parameters and one flat, unconstrained vector.
        start: The flat point at which methods begin.
        data: A nest of tensors. It is an argument of every program, so that new data of the same
            shapes need no new compile.
        cache: The compiled programs.
        remedies: What its user can do about a fault.
        doubts: What is known to be wrong with it. Every verdict starts with these.
        found: What methods have worked out from the data, such as a better start, for later calls.
        corrections: Where release 0.1.0 read the same arguments otherwise.
        read_as_before: Makes the problem with its data read as that release read them, if they
            are now read otherwise.
    """

    remedies: Remedies

    def __init__(self, name: str, layout: Layout, start: np.ndarray, batched: bool = False) -> None:
        self.name, self.layout, self.start, self._batched = name, layout, start, batched
        self.data: Any = ()
        self.cache = ProgramCache()
        self.doubts: list[Doubt] = []
        self.found: dict[Any, Any] = {}
        self.corrections: list[Correction] = corrections.of_layout(layout)
        self.read_as_before: Callable[[], Problem] | None = None
        self._uncut: tuple[Layout, np.ndarray, ProgramCache] | None = None

    @abstractmethod
    def log_prob(self, params: Any, data: Any) -> Any:
        """The unnormalised log density of constrained `params`, in the user's structure."""

    @abstractmethod
    def with_data(self, *data: Any) -> Self:
        """The same problem on other data."""

    def prepare(self) -> None:  # noqa: B027 (most are checked as they are made)
        """Make any check that waits for the first method."""

    def other_starts(self) -> Iterator[np.ndarray]:
        """Batches of flat points to try, should `start` have no density or no gradient."""
        return iter(())

    def explain_start(self) -> str | None:
        """A cause, with its remedy, of finding no start."""
        return None

    @property
    def is_streamed(self) -> bool:
        """If so, `data` holds only a weighted sample of the rows."""
        return False

    def with_all_rows(self) -> Self:
        """The same problem, not streamed."""
        return self

    @property
    def cost(self) -> int:
        """About how many numbers a point takes, on all rows."""
        return self.density().cost

    def fingerprinted(self, as_before: bool) -> Any:
        """The tensors by which a checkpoint knows the data, now or in release 0.1.0."""
        return self.data

    def copy_for_new_data(self) -> Self:
        """A copy that has forgotten all that was found from the data."""
        other = copy.copy(self)
        other.doubts, other.found = [], {}
        if self._uncut:
            other.layout, other.start, other.cache = self._uncut
            other.corrections = [
                each for each in self.corrections if each is not corrections.ANGLES
            ]
        return other

    def follow_with(self, *data: Any) -> None:
        """Make `read_as_before` give its problem the new `data` too."""
        if first := self.read_as_before:
            data = copy.deepcopy(data)
            self.read_as_before = lambda: first().with_data(*data)

    def centre_angles(self) -> None:
        """Mark the parameters that are angles, and cut their circles opposite their modes."""
        if not (lows := angles.full_turns(self.layout)):
            return
        layout, start, cache = self._uncut = self.layout, self.start, self.cache
        centres = angles.find_centres(self.log_prob, layout, start, self.data, self._batched)
        # A mode within a quarter turn of the middle is far enough from the usual cut.
        moved = {k: v for k, v in centres.items() if np.any(abs(v - lows[k] - np.pi) > 1.6)}
        bijectors = {name: Angle(lows[name], centre) for name, centre in moved.items()}
        self.layout = with_bijectors(layout, bijectors, angles={k: lows[k] for k in centres})
        if moved:
            values = layout.free.from_columns(start)
            self.start = layout.free.to_columns(values | {k: 0 * values[k] for k in moved})
            key = tuple((name, centre.tobytes()) for name, centre in moved.items())
            self.cache = cache.get(("angles", key), ProgramCache)
            self.corrections = [*self.corrections, corrections.ANGLES]

    def as_before(self) -> "Problem | None":
        """The problem as release 0.1.0 read it, or None if it read the same."""
        if not self.corrections:
            return None
        other = (self.read_as_before() if self.read_as_before else self).copy_for_new_data()
        other.layout, other.cache = corrections.old_layout(other.layout), ProgramCache()
        other.corrections, other.read_as_before = [], None
        return other

    @property
    def dtype(self) -> tf.DType:
        return self.layout.dtype

    @property
    def probe_data(self) -> Any:
        """The data on which the start is checked. A few weighted rows may stand in for all."""
        return self.data

    @property
    def data_shapes(self) -> tuple:
        return tuple((tuple(part.shape), part.dtype) for part in tf.nest.flatten(self.data))

    def density(self) -> Density:
        """The log density of flat points, checked once for each shape of data."""
        return self.cache.get(
            ("density", self.data_shapes),
            lambda: Density(self.log_prob, self.layout, self.start, self.data, self._batched),
        )

    def __repr__(self) -> str:
        shapes = ", ".join(f"{name}: {shape}" for name, shape in self.layout.schema.shapes.items())
        return f"{self.name}({shapes}; {self.dtype.name})"
