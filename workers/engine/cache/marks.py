"""Know which of the gateway's marks the tree holds, and what changed since it was last told.

A mark is anchored to the slot of its last token. The tree drops leaves first, so while it owns
that slot it holds the whole prefix, however the nodes above were split.
"""

from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from bus.cache import Chain
from radix_cache import Slots


@dataclass(eq=False, slots=True)
class _Mark:
    tenant: str
    hash: int
    parent: "_Mark | None"
    depth: int
    # Several, when what follows a mark changes how the text before it is rendered or tokenized.
    anchors: set[int] = field(default_factory=set)


class MarkLedger:
    def __init__(self, limit: int) -> None:
        """Prompts can differ in their marks and not in their tokens, so marks need a `limit`."""
        self._limit = limit
        self._marks: OrderedDict[tuple[str, int], _Mark] = OrderedDict()  # children before parents
        self._anchored: dict[int, set[_Mark]] = {}
        self._stored: set[_Mark] = set()
        self._dropped: set[_Mark] = set()

    def hold(self, tenant: str, marks: Iterable[tuple[int, int]], slots: Slots) -> None:
        """Record the marks that lie within a stored prefix, given that prefix's slots."""
        chain: dict[tuple[str, int], _Mark] = {}
        last = None
        for hash_, depth in marks:
            if depth > len(slots):
                break
            key, slot = (tenant, hash_), int(slots[max(depth, 1) - 1])
            last = self._marks.setdefault(key, _Mark(tenant, hash_, last, depth))
            last.anchors.add(slot)
            self._anchored.setdefault(slot, set()).add(last)
            chain[key] = last
        for key in reversed(chain):
            self._marks.move_to_end(key)
        if last:
            self._stored.add(last)
        while len(self._marks) > self._limit:
            oldest = next(iter(self._marks.values()))
            for slot in list(oldest.anchors):
                self._unanchor(oldest, slot)

    def lose(self, slots: Slots) -> None:
        for slot in self._anchored.keys() & slots.tolist():
            for mark in list(self._anchored[slot]):
                self._unanchor(mark, slot)

    def changes(self) -> tuple[tuple[Chain, ...], tuple[Chain, ...]]:
        """The chains dropped, and those stored, since the last call."""
        dropped = [mark for mark in self._dropped if mark.parent not in self._dropped]
        held = {survivor for mark in self._stored if (survivor := _deepest_held(mark))}
        self._dropped, self._stored = set(), set()
        return tuple(map(_chain, dropped)), tuple(map(_chain, held))

    def everything(self) -> tuple[Chain, ...]:
        parents = {mark.parent for mark in self._marks.values()}
        return tuple(_chain(mark) for mark in self._marks.values() if mark not in parents)

    def _unanchor(self, mark: _Mark, slot: int) -> None:
        self._anchored[slot].remove(mark)
        if not self._anchored[slot]:
            del self._anchored[slot]
        mark.anchors.remove(slot)
        if not mark.anchors:
            del self._marks[mark.tenant, mark.hash]
            self._dropped.add(mark)


def _deepest_held(mark: _Mark | None) -> _Mark | None:
    while mark and not mark.anchors:
        mark = mark.parent
    return mark


def _chain(last: _Mark) -> Chain:
    marks = [last]
    while parent := marks[-1].parent:
        marks.append(parent)
    marks.reverse()
    depths = np.maximum.accumulate([mark.depth for mark in marks])
    hashes = np.array([mark.hash for mark in marks], "<i8")
    return Chain(last.tenant, hashes.tobytes(), np.diff(depths, prepend=0).astype("<i8").tobytes())
