"""A map that forgets what has gone longest without being written."""

from collections.abc import Iterable
from itertools import islice
from typing import Generic, TypeVar

T = TypeVar("T")

# Finding a dict's first key means passing every deleted one, so keys are forgotten in batches.
_SPARE_SHARE = 0.01


class LruMap(Generic[T]):
    """Keeps the last `size` keys, and up to a hundredth more.

    Of one write the last key is forgotten first, so what stays of a prompt is a prefix of it.
    """

    def __init__(self, size: int) -> None:
        self._size = size
        self._values: dict[int, T] = {}  # oldest first

    def __len__(self) -> int:
        return len(self._values)

    def get(self, key: int) -> T | None:
        return self._values.get(key)

    def update(self, items: Iterable[tuple[int, T]]) -> None:
        values = self._values
        for key, value in reversed(dict(items).items()):
            values.pop(key, None)
            values[key] = value
        if (excess := len(values) - self._size) > _SPARE_SHARE * self._size:
            for key in list(islice(values, excess)):
                del values[key]

    def touch(self, keys: Iterable[int], value: T) -> None:
        """Renews these keys. Only those that have no value get this one."""
        self.update((key, self._values.get(key, value)) for key in keys)
