"""Keys as packed bytes, so that comparing a run of elements is one `memcmp`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

WIDTH = 8  # bytes in one id

Ids = Sequence[int] | NDArray[np.integer[Any]]


class Prefix:
    """A run of int64 ids in a namespace. Pack it once, and use it on any number of trees."""

    __slots__ = ("count", "namespace", "packed")

    def __init__(self, ids: Ids | bytes, namespace: str = "") -> None:
        self.packed = ids if isinstance(ids, bytes) else np.asarray(ids, np.int64).tobytes()
        self.count, rest = divmod(len(self.packed), WIDTH)
        self.namespace = namespace
        if rest:
            raise ValueError(f"packed ids take {WIDTH} bytes each, but {rest} are left over")

    def __len__(self) -> int:
        return self.count

    def head(self, count: int) -> Prefix:
        """The first `count` ids, sharing this prefix's memory."""
        head = Prefix(self.packed, self.namespace)
        head.count = max(0, min(count, self.count))
        return head


@dataclass(frozen=True, slots=True)
class Layout:
    """How ids form key elements, and elements form pages.

    A bigram element is an id together with the next one. Pairs are never built: a run of n
    elements is read from n + 1 ids, so neighbouring runs overlap by one id.
    """

    page_size: int
    overlap: int

    def elements(self, prefix: Prefix) -> int:
        return max(0, prefix.count - self.overlap)

    def floor(self, length: int) -> int:
        return length - length % self.page_size

    def ceil(self, length: int) -> int:
        return length + -length % self.page_size

    def cut(self, packed: bytes, start: int, stop: int) -> bytes:
        return packed[start * WIDTH : (stop + self.overlap) * WIDTH]

    def shared(self, edge: bytes, packed: bytes, start: int, stop: int) -> int:
        """How many elements of `edge` agree with those from `start` to `stop`, in whole pages."""
        ids = min(len(edge) // WIDTH, stop - start + self.overlap)
        view, offset = memoryview(edge), start * WIDTH
        # Bisect, comparing only the part in doubt: linear in all, and nothing is copied.
        agreed, limit = 0, ids
        while agreed < limit:
            middle = (agreed + limit + 1) // 2
            if packed.startswith(view[agreed * WIDTH : middle * WIDTH], offset + agreed * WIDTH):
                agreed = middle
            else:
                limit = middle - 1
        return self.floor(agreed - self.overlap)
