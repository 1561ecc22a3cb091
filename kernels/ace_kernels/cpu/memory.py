"""Zeroed memory that is committed only when written, in huge pages where Linux offers them."""

import contextlib
import ctypes
import mmap

import torch
from torch import Tensor

HUGE_PAGE = 2 << 20
CACHE_LINE = 64
MADV_POPULATE_WRITE = 23
ARENA_BYTES = 256 << 20


def round_up(value: int, multiple: int) -> int:
    return value + -value % multiple


def reserve(size: int) -> Tensor:
    try:
        mapping = mmap.mmap(-1, size + HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except (OSError, OverflowError) as error:
        raise MemoryError(f"The system refused to reserve {size / 1e9:.1f} GB.") from error
    if advice := getattr(mmap, "MADV_HUGEPAGE", None):
        with contextlib.suppress(OSError):
            mapping.madvise(advice)
    memory = torch.frombuffer(mapping, dtype=torch.uint8)
    start = -memory.data_ptr() % HUGE_PAGE
    return memory[start : start + size]


def commit(memory: Tensor) -> None:
    """Take the page faults of reserved memory now, on Linux 5.14 or later. No byte changes."""
    skipped = memory.data_ptr() % mmap.PAGESIZE
    start, size = ctypes.c_void_p(memory.data_ptr() - skipped), memory.nbytes + skipped
    ctypes.CDLL(None).madvise(start, ctypes.c_size_t(size), MADV_POPULATE_WRITE)


class Arena:
    """Lays matrices end to end, so that small ones share huge pages."""

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def take(self, size: int) -> Tensor:
        size = round_up(size, CACHE_LINE)
        if size > len(self._free):
            self._free = reserve(max(size, ARENA_BYTES))
        taken, self._free = self._free[:size], self._free[size:]
        return taken
