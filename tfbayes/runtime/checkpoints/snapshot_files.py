"""A folder's snapshots, which replace one another, and its kept draws, which are appended."""

import contextlib
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tfbayes.annotations import Stored
from tfbayes.errors import ModelError
from tfbayes.runtime import archive
from tfbayes.runtime.block import Records, join_records, num_rows
from tfbayes.runtime.checkpoints.snapshot import Snapshot, StageProgress
from tfbayes.runtime.replicas import Replicas

# A worker that died can be one snapshot behind the rest, and Ctrl-C can put another one ahead.
_MAX_LAG = 2
_PLAIN_FIELDS = ("phase", "schedule", "content", "num_stages", "rng", "num_gradients")


class _Entry(NamedTuple):
    """A snapshot file. Its kept draws are the `num_kept` rows of the files numbered `pieces`."""

    serial: int
    pieces: range
    num_kept: int


class SnapshotFiles:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._entries: list[_Entry] = []

    def read_latest(self, replicas: Replicas) -> Snapshot | None:
        """Read the newest snapshot that is complete on every worker, and delete newer ones."""
        serials = self._numbers("snapshot")
        contents = {serial: self._read_snapshot(serial) for serial in serials}
        contents = {serial: each for serial, each in contents.items() if self._has_draws(each)}
        chosen = self._agree(contents, replicas)
        self._entries = [
            _Entry(serial, range(*each["pieces"]), each["num_kept"])
            for serial, each in contents.items()
            if serial <= chosen
        ]
        snapshot = self._with_draws(contents[chosen]) if self._entries else None
        self._delete_the_rest()
        return snapshot

    def newest_readable(self) -> tuple[int, list[str]]:
        """The newest readable snapshot's number, or -1, and its files in the order to copy them."""
        for serial in reversed(self._numbers("snapshot")):
            with contextlib.suppress(ModelError):
                self._with_draws(content := self._read_snapshot(serial))
                draws = [self._path("draws", index).name for index in range(*content["pieces"])]
                return serial, [*draws, self._path("snapshot", serial).name]
        return -1, []

    def write(self, snapshot: Snapshot, drops_draws: bool) -> None:
        """Write a snapshot and its new kept draws. `drops_draws` starts a new series of those."""
        last = self._entries[-1] if self._entries else _Entry(-1, range(0), 0)
        stop = last.pieces.stop
        first = stop if drops_draws else last.pieces.start
        saved = 0 if drops_draws else last.num_kept
        new = _rows_from(snapshot.kept_blocks, saved)
        if num_rows(new):
            archive.write(self._path("draws", stop), "draws", new)
            stop += 1
        entry = _Entry(last.serial + 1, range(first, stop), saved + num_rows(new))
        content = {name: getattr(snapshot, name) for name in _PLAIN_FIELDS}
        content |= {"pieces": [first, stop], "num_kept": entry.num_kept}
        content["since"] = [_as_stored(each) for each in snapshot.since]
        archive.write(self._path("snapshot", entry.serial), "snapshot", content)
        entries = [*self._entries, entry]
        # Keep the newest snapshot without draws, as a fallback if a file of draws is damaged.
        without_draws = [each for each in entries if not each.pieces][-1:]
        recent = entries[-1 - _MAX_LAG :]
        self._entries = [each for each in entries if each in recent or each in without_draws]
        self._delete_the_rest()

    def _agree(self, contents: dict[int, Stored], replicas: Replicas) -> int:
        """The number of the newest snapshot that all workers have, or -1."""
        own = np.full((_MAX_LAG + 1, 3), -1)
        for row, (serial, each) in zip(own, reversed(contents.items()), strict=False):
            row[:] = serial, each["num_stages"], sum(stage["done"] for stage in each["since"])
        workers = replicas.share(own.ravel()).reshape(-1, *own.shape).astype(int)
        common = set.intersection(*({tuple(row) for row in rows} for rows in workers))
        chosen = int(max(common)[0]) if common else -1
        if workers[:, 0, 0].max() > chosen + _MAX_LAG:
            raise ModelError(
                f"The workers' checkpoints end at the snapshots {workers[:, 0, 0].tolist()}, so "
                f"some are lost. Copy the fullest worker's files to the others; this one's are in "
                f"{self._folder}."
            )
        return chosen

    def _has_draws(self, content: dict[str, Stored]) -> bool:
        """Whether a snapshot's last file of draws exists. Earlier gaps are reported on reading."""
        first, stop = content["pieces"]
        return first == stop or self._path("draws", stop - 1).exists()

    def _with_draws(self, content: dict[str, Stored]) -> Snapshot:
        rows = join_records([self._read_draws(index) for index in range(*content["pieces"])])
        since: list[StageProgress] = []
        stop = content["num_kept"]
        for each in reversed(content["since"]):
            records = each["records"]
            if each["stage"]["kept"]:
                span = slice(stop - each["num_kept"], stop)
                records, stop = {name: value[span] for name, value in rows.items()}, span.start
            since.insert(0, StageProgress(each["stage"], each["done"], each["state"], [records]))
        kept = {name: value[:stop] for name, value in rows.items()}
        return Snapshot(**{k: content[k] for k in _PLAIN_FIELDS}, kept=kept, since=tuple(since))

    def _read_snapshot(self, serial: int) -> dict[str, Stored]:
        path = self._path("snapshot", serial)
        remedy = f"To go on from an earlier snapshot, delete {path.name}."
        return archive.read_kind(path, "snapshot", remedy)

    def _read_draws(self, index: int) -> Records:
        path = self._path("draws", index)
        remedy = f"To go on from before it, delete {path.name} and all later draws."
        return archive.read_kind(path, "draws", remedy)

    def _delete_the_rest(self) -> None:
        for serial in self._numbers("snapshot"):
            if not any(serial == each.serial for each in self._entries):
                self._path("snapshot", serial).unlink()
        for index in self._numbers("draws"):
            if not any(index in each.pieces for each in self._entries):
                self._path("draws", index).unlink()

    def _numbers(self, kind: str) -> list[int]:
        paths = self._folder.glob(f"{kind}-*.npz")
        endings = (path.stem.removeprefix(f"{kind}-") for path in paths)
        return sorted(int(each) for each in endings if each.isdigit() and len(each) >= 6)

    def _path(self, kind: str, number: int) -> Path:
        return self._folder / f"{kind}-{number:06d}.npz"


def _as_stored(progress: StageProgress) -> dict[str, Stored]:
    """A stage's entry in a snapshot file. Kept records go in the files of draws instead."""
    stored = {"stage": progress.stage, "done": progress.done, "state": progress.state}
    if progress.stage["kept"]:
        return stored | {"records": None, "num_kept": sum(map(num_rows, progress.records))}
    return stored | {"records": join_records(progress.records)}


def _rows_from(blocks: list[Records], start: int) -> Records:
    chosen = []
    for block in blocks:
        if start < num_rows(block):
            chosen.append({name: value[start:] for name, value in block.items()})
        start = max(start - num_rows(block), 0)
    return join_records(chosen)


def copy_newest(own: Path, others: list[Path], replicas: Replicas) -> None:
    """Replace the files in `own` by the newest readable snapshot that any worker can see.

    `others` are folders of the same run on this disk, from when this machine had another worker
    index. A kill midway leaves a folder without snapshots, which the next start fills again.
    """
    if replicas.num_workers == 1 and not others:
        return
    found = [(SnapshotFiles(each).newest_readable(), each) for each in (own, *others)]
    (serial, names), folder = max(found, key=lambda each: each[0][0])
    # On a shared disk, a folder's owner must win over those who merely see it.
    offers = replicas.all_gather(lambda: [serial, folder == own, names])
    source = max(range(len(offers)), key=lambda worker: offers[worker][:2])
    is_source = replicas.worker == source
    names = offers[source][2]
    receives = bool(names) and not (is_source and folder == own)
    for pattern in ("snapshot-*.npz", "draws-*.npz") if receives else ():
        for path in own.glob(pattern):
            path.unlink()
    for name in names:
        read = partial(np.fromfile, folder / name, np.uint8) if is_source else lambda: None
        content = replicas.all_gather(read)[source]
        if receives:  # Only the base name, so that another worker cannot choose the path.
            archive.write_atomically(own / Path(name).name, content.tofile)
