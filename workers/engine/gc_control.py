"""Run Python's cycle collector between steps, so that it never pauses one."""

import gc

_YOUNG_OBJECTS = 10_000  # net allocations between two collections of the young
_YOUNG_PER_FULL = 100  # in an engine that is never idle


class Garbage:
    def __init__(self) -> None:
        self._since_full = 0

    def take_over(self) -> None:
        """Call it once all is loaded: torch's own objects are then never walked again."""
        gc.collect()
        gc.freeze()
        gc.disable()

    @property
    def due(self) -> bool:
        return gc.get_count()[0] > _YOUNG_OBJECTS

    def collect(self, *, idle: bool = False) -> None:
        if self.due:
            gc.collect(1)
            self._since_full += 1
        if self._since_full >= (1 if idle else _YOUNG_PER_FULL):
            gc.collect()
            self._since_full = 0
