"""One component's slots in one file. Their checksums are kept apart, and saved with the index."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import pairwise
from pathlib import Path
from zlib import crc32

import numpy as np

from radix_cache import Slots
from workers.engine.cache.tiers.storage import Rows

UNWRITTEN = 0


class FileStorage:
    """Slots in a file. A torn, stale or foreign slot fails its checksum, so no fsync is needed."""

    def __init__(self, path: Path, slots: int, slot_bytes: int) -> None:
        self.checksums = np.zeros(slots, np.int64)
        self._path = path
        self._slot_bytes = slot_bytes

    def read(self, slots: Slots) -> Rows:
        rows = np.zeros((len(slots), self._slot_bytes), np.uint8)
        with self._opened(os.O_RDONLY) as file:
            for offset, part in self._contiguous_runs(slots, rows):
                os.preadv(file, [part], offset)
        if not np.array_equal(_checksums(rows), self.checksums[slots]):
            raise OSError(errno.EBADMSG, "a checksum does not match", str(self._path))
        return rows

    def write(self, slots: Slots, rows: Rows) -> None:
        self.checksums[slots] = UNWRITTEN
        rows = np.ascontiguousarray(rows)
        with self._opened(os.O_WRONLY | os.O_CREAT) as file:
            for offset, part in self._contiguous_runs(slots, rows):
                written = 0
                while written < len(part):
                    written += os.pwrite(file, part[written:], offset + written)
        self.checksums[slots] = _checksums(rows)

    def trim(self) -> None:
        """Give back the room after the last slot that is in use."""
        slots = int(np.flatnonzero(self.checksums).max(initial=-1)) + 1
        with suppress(OSError), self._opened(os.O_WRONLY) as file:
            os.ftruncate(file, min(slots * self._slot_bytes, os.fstat(file).st_size))

    @contextmanager
    def _opened(self, flags: int) -> Iterator[int]:
        file = os.open(self._path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600)
        try:
            yield file
        finally:
            os.close(file)

    def _contiguous_runs(self, slots: Slots, rows: Rows) -> Iterator[tuple[int, memoryview]]:
        """Each run of neighbouring slots: where it lies in the file, and its rows."""
        breaks = np.flatnonzero(np.diff(slots) != 1) + 1
        for start, stop in pairwise([0, *breaks.tolist(), len(slots)]):
            yield int(slots[start]) * self._slot_bytes, rows[start:stop].reshape(-1).data


def _checksums(rows: Rows) -> Slots:
    return np.array([crc32(row.data) + 1 for row in rows], np.int64)  # never UNWRITTEN
