"""A checkpoint folder: the run's identity, its latest snapshots, and its kept draws."""

import copy
import math
import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import numpy as np

from tfbayes.annotations import Stored
from tfbayes.errors import InferenceError, ModelError
from tfbayes.runtime import archive, seeds
from tfbayes.runtime.block import num_rows
from tfbayes.runtime.checkpoints.identity import differences
from tfbayes.runtime.checkpoints.snapshot import Snapshot, StageProgress
from tfbayes.runtime.checkpoints.snapshot_files import SnapshotFiles, copy_newest
from tfbayes.runtime.replicas import Replicas

RESULT_FILE = "result.npz"
PARTIAL_FILE = "partial.npz"
_IDENTITY_FILE = "run.npz"
_PROGRESS_FILES = ("snapshot-*.npz", "draws-*.npz", "piece-*.npz")
_SAVE_SECONDS = 2.0
# A window of warm-up is written whole each time, so one larger than this is saved less often.
_QUICK_TO_WRITE_BYTES = 2**24


class _Pending(NamedTuple):
    """The current snapshot. `drops_draws` says that the kept draws on disk are out of date."""

    snapshot: Snapshot
    is_unsaved: bool
    drops_draws: bool


class Checkpoint:
    """One worker's checkpoint folder, locked from creation until `close`.

    Args:
        identity: What must be the same for a run to resume: JSON values, compared exactly, and
            arrays, compared up to rounding.
        seed: The user's seed. None adopts the seed of the run in the folder.
        hint: Added to the error if the folder is from another run.
        is_portable: Whether the run may resume on other workers than those that began it.
        implied: The values of any keys that the folder's identity lacks.

    Attributes:
        resumed: The snapshot to resume from, if the folder has one.
    """

    def __init__(
        self,
        folder: str | os.PathLike,
        identity: dict[str, Stored],
        seed: Any,
        replicas: Replicas,
        hint: str = "",
        is_portable: bool = False,
        implied: Stored = None,
    ) -> None:
        self._hint, self._is_portable, self._implied = hint, is_portable, implied or {}
        self.folder = _own_folder(folder, replicas)
        if self.folder.exists() and not self.folder.is_dir():
            raise ModelError(f"checkpoint must be a folder, but {self.folder} is a file.")
        self.folder.mkdir(parents=True, exist_ok=True)
        self._lock = filelock.FileLock(self.folder / "lock")
        try:
            self._lock.acquire(blocking=False)
        except filelock.Timeout:
            raise InferenceError(
                f"The checkpoint {self.folder} is in use by another run. Wait for that run to "
                "end, or give this one a folder of its own."
            ) from None
        try:
            self._open(archive.local_path(folder), identity, seed, replicas)
        except BaseException:
            self.close()
            raise

    def _open(self, root: Path, identity: dict[str, Stored], seed: Any, replicas: Replicas) -> None:
        runs = replicas.everywhere(lambda: _runs_here(root, self.folder))
        stored = next(iter(runs.values()), None)
        self.seed = seeds.root_seed(seed)
        if seed is None:
            found = replicas.all_gather(lambda: [stored and stored["seed"], self.seed])
            self.seed = next((old for old, _ in found if old), found[0][1])
        identity = identity | {"seed": self.seed}
        finished = replicas.everywhere(lambda: self._check(stored, identity))
        if not (path := self.folder / _IDENTITY_FILE).exists():
            self._saving(lambda: archive.write(path, "run", identity))
        for leftover in self.folder.glob(f".*{archive.TEMPORARY_SUFFIX}"):
            leftover.unlink()
        self.finished = bool(replicas.share(np.array([finished])).all())
        if self._is_portable and not self.finished:
            others = [k for k in runs if k != self.folder and not differences(runs[k], identity)]
            self._saving(lambda: copy_newest(self.folder, others, replicas))
        self._files = SnapshotFiles(self.folder)
        self.resumed = None if self.finished else self._files.read_latest(replicas)
        self._pending: _Pending | None = None
        self._is_replaying = False
        self._unsaved_seconds = math.inf  # So that the first block is saved at once.

    def _check(self, stored: dict[str, Stored] | None, identity: dict[str, Stored]) -> bool:
        """Refuse a folder of another run. Returns whether the folder holds a finished result."""
        if changed := stored and differences(self._implied | stored, identity):
            raise ModelError(
                f"The checkpoint {self.folder} is from a run with different "
                f"{', '.join(changed)}. Repeat the call that made it, or choose another "
                f"folder. Nothing in it was changed.{self._hint}"
            )
        finished = (self.folder / RESULT_FILE).exists()
        is_used = finished or any(any(self.folder.glob(pattern)) for pattern in _PROGRESS_FILES)
        if is_used and not (self.folder / _IDENTITY_FILE).exists():
            raise ModelError(
                f"The checkpoint {self.folder} holds results but no {_IDENTITY_FILE} to say what "
                "they are. Restore that file, or choose another folder."
            )
        return finished

    def resume_from(self, snapshot: Snapshot) -> None:
        """Resume from `snapshot`. The method must repeat its `mark` and the stages after it."""
        self._pending, self._is_replaying = _Pending(snapshot, False, False), True

    def mark(self, snapshot: Snapshot) -> None:
        """Take `snapshot` as the point that the coming stages start from."""
        if self._is_replaying:
            self._is_replaying = False
            return
        before = self._pending.snapshot if self._pending else self.resumed
        # A sampler drops its draws when it tries again with smaller steps.
        dropped = before is not None and before.num_all_kept > num_rows(snapshot.kept)
        drops_draws = dropped or (self._pending is not None and self._pending.drops_draws)
        # The method goes on to change its arrays in place.
        snapshot = replace(snapshot, content=copy.deepcopy(snapshot.content))
        self._pending = _Pending(snapshot, True, drops_draws)
        if dropped or (before is not None and before.phase != snapshot.phase):
            self.flush()

    def progress_in(self, stage: dict[str, Stored]) -> StageProgress | None:
        """The saved progress of `stage`, if there is any."""
        for each in self._pending.snapshot.since if self._pending else ():
            if each.stage == stage:
                return each
            if each.stage["index"] == stage["index"]:
                raise InferenceError(
                    f"The checkpoint {self.folder} was written with a different schedule. Resume "
                    "it with the release of tfbayes that began it, or choose another folder."
                )
        return None

    def add(self, progress: StageProgress, seconds: float) -> None:
        """Add one block's state and records to the snapshot, and write it if a save is due."""
        if self._pending is None:
            return
        since = self._pending.snapshot.since
        if since and since[-1].stage == progress.stage:
            progress = progress._replace(records=since[-1].records + progress.records)
            since = since[:-1]
        snapshot = replace(self._pending.snapshot, since=(*since, progress))
        # One assignment, so that Ctrl-C cannot leave half of it.
        self._pending = _Pending(snapshot, True, self._pending.drops_draws)
        self._unsaved_seconds += seconds
        rewritten = [] if progress.stage["kept"] else progress.records
        size = sum(value.nbytes for block in rewritten for value in block.values())
        if self._unsaved_seconds >= _SAVE_SECONDS * (1 + size / _QUICK_TO_WRITE_BYTES):
            self.flush()

    def flush(self) -> None:
        pending = self._pending
        if pending and pending.is_unsaved:
            self._saving(lambda: self._files.write(pending.snapshot, pending.drops_draws))
            self._pending = _Pending(pending.snapshot, False, False)
            self._unsaved_seconds = 0.0

    def finish(self, save: Callable[[Path], None]) -> None:
        self.flush()
        self._saving(lambda: save(self.folder / RESULT_FILE))
        (self.folder / PARTIAL_FILE).unlink(missing_ok=True)

    def close(self) -> None:
        self._lock.release()

    def _saving(self, save: Callable[[], None]) -> None:
        try:
            save()
        except OSError as error:
            raise InferenceError(
                f"The checkpoint could not be written: {error}. Its files are intact. Free some "
                "disk space, then make the same call again to go on."
            ) from error


def stored_identity(folder: str | os.PathLike | None, replicas: Replicas) -> dict[str, Stored]:
    """The identity of the run in the first worker's folder that holds one, or else empty."""
    if folder is None:
        return {}
    own, root = _own_folder(folder, replicas), archive.local_path(folder)
    found = replicas.all_gather(lambda: next(iter(_runs_here(root, own).values()), {}))
    return next(filter(None, found), {})


def _runs_here(root: Path, own: Path) -> dict[Path, dict[str, Stored]]:
    """The identity in this worker's folder, or else those of row-split runs under `root`."""
    if (own / _IDENTITY_FILE).exists():
        return {own: archive.read(own / _IDENTITY_FILE)[1]}
    paths = [*root.glob(_IDENTITY_FILE), *sorted(root.glob(f"worker-*/{_IDENTITY_FILE}"))]
    found = {path.parent: archive.read(path)[1] for path in paths}
    return {folder: each for folder, each in found.items() if each.get("split") == "rows"}


def _own_folder(folder: str | os.PathLike, replicas: Replicas) -> Path:
    if not isinstance(folder, str | os.PathLike) or folder == "":
        raise ModelError(f"checkpoint must be the path of a folder, not {folder!r}.")
    return archive.local_path(folder) / (f"worker-{replicas.worker}" if replicas.worker else "")
