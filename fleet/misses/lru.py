"""A bounded map that evicts the least recently written keys."""

from collections.abc import Iterable
from itertools import islice
from typing import Generic, TypeVar

from msgspec import Struct

T = TypeVar("T")

# Finding a dict's first key means passing every deleted one, so keys are forgotten in batches.
_SPARE_SHARE = 0.01


class LruMap(Struct, Generic[T]):
    """Keeps the last `size` keys, and up to a hundredth more.

    Within one write, the last key is evicted first, so a prompt always keeps a prefix.
    """

    size: int
    values: dict[int, T] = {}  # oldest first

    def __len__(self) -> int:
        return len(self.values)

    def get(self, key: int) -> T | None:
        return self.values.get(key)

    def update(self, items: Iterable[tuple[int, T]]) -> None:
        values = self.values
        for key, value in reversed(dict(items).items()):
            values.pop(key, None)
            values[key] = value
        excess = len(values) - self.size
        if excess > _SPARE_SHARE * self.size:
            for key in list(islice(values, excess)):
                del values[key]

    def touch(self, keys: Iterable[int], value: T) -> None:
        """Marks the keys as recently written. Keys that are new get `value`."""
        self.update((key, self.values.get(key, value)) for key in keys)
