"""Collect cycles and return free memory just after a step is launched, so that no device waits."""

import ctypes
import gc
import time

_YOUNG_OBJECTS = 10_000  # net allocations between two collections of the young
_YOUNG_PER_FULL = 100  # young collections per full one, in an engine that is never idle
_SECONDS_BETWEEN_TRIMS = 10.0

# glibc keeps the holes that a cache's churn leaves in its heaps. No other libc has this function.
_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)


class GcController:
    def __init__(self) -> None:
        self._since_full = 0
        self._next_trim = 0.0

    def freeze_and_disable(self) -> None:
        """Called after loading, so that the collector never walks torch's objects again."""
        gc.collect()
        gc.freeze()
        gc.disable()

    def collect(self, *, idle: bool = False) -> None:
        if gc.get_count()[0] > _YOUNG_OBJECTS:
            gc.collect(1)
            self._since_full += 1
        if self._since_full >= (1 if idle else _YOUNG_PER_FULL):
            gc.collect()
            self._since_full = 0
        if _malloc_trim and time.monotonic() >= self._next_trim:
            self._next_trim = time.monotonic() + _SECONDS_BETWEEN_TRIMS
            _malloc_trim(0)
