"""A map that forgets what has gone longest without being written."""

from collections.abc import Iterable
from typing import Generic, TypeVar

T = TypeVar("T")


class Recent(Generic[T]):
    """Keeps at least the last `size` keys, and at most twice as many, in two generations.

    One write lands in one generation, so the segments of a prompt are forgotten together.
    """

    def __init__(self, size: int) -> None:
        self._size = size
        self._young: dict[int, T] = {}
        self._old: dict[int, T] = {}

    def __len__(self) -> int:
        return len(self._young) + len(self._old)

    def get(self, key: int) -> T | None:
        found = self._young.get(key)
        return self._old.get(key) if found is None else found

    def update(self, items: Iterable[tuple[int, T]]) -> None:
        self._age()
        self._young.update(items)

    def keep(self, keys: Iterable[int], value: T) -> None:
        """Renews these keys. Only those that have no value get this one."""
        self._age()
        young, old = self._young, self._old
        young.update({key: old.get(key, value) for key in keys if key not in young})

    def _age(self) -> None:
        if len(self._young) >= self._size:
            self._young, self._old = {}, self._young
