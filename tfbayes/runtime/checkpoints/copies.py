"""Giving every worker the fullest one's checkpoint, so that a run can go on with other workers."""

from pathlib import Path

import numpy as np

from tfbayes.runtime import archive
from tfbayes.runtime.replicas import Local


def copy_fullest(folder: Path, replicas: Local) -> None:
    """A kill midway leaves a folder without snapshots, which the next start fills again."""

    def names() -> list[list[str]]:
        patterns = ("draws-*.npz", "snapshot-*.npz")
        return [sorted(path.name for path in folder.glob(each)) for each in patterns]

    found = replicas.from_each(names)
    source = max(range(len(found)), key=lambda worker: found[worker][1][-1:])
    is_source = replicas.worker == source
    draws, snapshots = found[replicas.worker]
    for name in () if is_source else (*snapshots, *draws):
        (folder / name).unlink()
    for place in range(sum(map(len, found[source]))):

        def read(at: int = place) -> np.ndarray | None:
            return np.fromfile(folder / [*draws, *snapshots][at], np.uint8) if is_source else None

        content = replicas.from_each(read)[source]
        # Another worker's word is never used as a path.
        name = Path(sum(found[source], [])[place]).name
        if not is_source:
            archive.write_atomically(folder / name, content.tofile)
