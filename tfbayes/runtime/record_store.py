"""A stage's records, gathered on the host."""

from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from tfbayes.runtime.block import Records

_WORTH_A_THREAD_BYTES = 2**20


class RecordStore:
    """Preallocated [step, batch, ...] arrays, filled block by block with the replicas' records.

    The first write to new memory can take as long as a cheap block, so a large block is copied
    while the next one runs. Only one copy is pending at a time, which bounds the memory.
    """

    def __init__(self, length: int) -> None:
        self._length, self._count = length, 0
        self._arrays: Records = {}
        self._thread = ThreadPoolExecutor(1)
        self._copying: Future | None = None

    def add(self, records: dict[str, list[np.ndarray]]) -> None:
        self._wait()
        if sum(pieces[0].nbytes for pieces in records.values()) < _WORTH_A_THREAD_BYTES:
            self._copy(records)
        else:
            self._copying = self._thread.submit(self._copy, records)

    def finish(self) -> Records:
        """Wait for the last copy, and return the rows that have been filled."""
        self._thread.shutdown()
        self._wait()
        return {name: array[: self._count] for name, array in self._arrays.items()}

    def _wait(self) -> None:
        if self._copying:
            self._copying.result()

    def _copy(self, records: dict[str, list[np.ndarray]]) -> None:
        added = 0
        for name, pieces in records.items():
            added, width, *shape = pieces[0].shape
            if name not in self._arrays:
                size = (self._length, width * len(pieces), *shape)
                self._arrays[name] = np.empty(size, pieces[0].dtype)
            rows = self._arrays[name][self._count : self._count + added]
            np.concatenate(pieces, axis=1, out=rows)
        self._count += added
