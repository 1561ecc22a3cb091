"""A least-recently-used cache with a budget in bytes."""

import threading
from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

V = TypeVar("V")

_ENTRY_BYTES = 600  # what Python spends on an entry, beside its text and arrays


class LruCache(Generic[V]):
    """A thread-safe LRU cache. Namespaces share no entry, so timing leaks nothing between them."""

    def __init__(self, budget: int) -> None:
        self._room = budget
        self._entries: OrderedDict[tuple[Hashable, Hashable], tuple[V, int]] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, namespace: Hashable, key: Hashable) -> V | None:
        with self._lock:
            entry = self._entries.get((namespace, key))
            if entry is None:
                return None
            self._entries.move_to_end((namespace, key))
            return entry[0]

    def put(self, namespace: Hashable, key: Hashable, value: V, size: int) -> None:
        entry = value, size + _ENTRY_BYTES
        with self._lock:
            if self._entries.setdefault((namespace, key), entry) is entry:
                self._room -= entry[1]
            while self._room < 0:
                self._room += self._entries.popitem(last=False)[1][1]
