"""Copying the newest checkpoint to every worker, so that a run can resume on other workers."""

from pathlib import Path

import numpy as np

from tfbayes.runtime import archive
from tfbayes.runtime.checkpoints.snapshot_files import SnapshotFiles
from tfbayes.runtime.replicas import Replicas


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

        def read(path: Path = folder / name) -> np.ndarray | None:
            return np.fromfile(path, np.uint8) if is_source else None

        content = replicas.all_gather(read)[source]
        if receives:  # Only the base name, so that another worker cannot choose the path.
            archive.write_atomically(own / Path(name).name, content.tofile)
