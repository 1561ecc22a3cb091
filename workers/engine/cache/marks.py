"""Track which of the gateway's marks the tree holds, and what changed since the last report.

A mark is anchored to the node of its last token, through splits and merges, in whichever tier.
The tree removes leaves first, so while that node lives, so does the whole prefix.
"""

from collections import OrderedDict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Annotated

import numpy as np
from msgspec import Meta, Struct

from bus.cache import Chain
from radix_cache import Event, EventKind, Node
from workers.engine.cache.reuse_limits import MarkDepths, tenant_of

MarkHash = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]


class SavedMark(Struct, frozen=True, array_like=True):
    hash: MarkHash
    parent: int | None  # the parent's position in the list, always an earlier one
    anchors: dict[int, int]  # the mark's depth, by node id


@dataclass(eq=False, slots=True)
class _Mark:
    tenant: str
    hash: int
    parent: "_Mark | None"
    depth: int
    # The mark's depth by node id. It has several if later text changes how it is tokenized.
    anchors: dict[int, int] = field(default_factory=dict)


class MarkIndex:
    def __init__(self, limit: int) -> None:
        """Prompts can differ in their marks and not in their tokens, so marks need a `limit`."""
        self._limit = limit
        self._marks: OrderedDict[tuple[str, int], _Mark] = OrderedDict()  # children before parents
        self._anchored: dict[int, set[_Mark]] = {}
        self._stored: set[_Mark] = set()
        self._dropped: set[_Mark] = set()

    def hold(self, marks: MarkDepths, end: Node) -> None:
        """Record the marks that lie within the stored prefix that ends with this node."""
        tenant, path = tenant_of(end.namespace), list(end.upward())
        chain: dict[tuple[str, int], _Mark] = {}
        last = None
        for hash_, depth in marks:
            while path and path[-1].depth < depth:
                path.pop()
            if not path:
                break
            key = tenant, hash_
            if key not in self._marks:
                self._marks[key] = _Mark(tenant, hash_, last, depth)
            last = chain[key] = self._marks[key]
            self._anchor(last, path[-1].node_id, depth)
        for key in reversed(chain):
            self._marks.move_to_end(key)
        if last:
            self._stored.add(last)
        while len(self._marks) > self._limit:
            oldest = next(iter(self._marks.values()))
            for node_id in list(oldest.anchors):
                self._unanchor(oldest, node_id)

    def follow(self, event: Event) -> None:
        node_id = event.node.node_id
        if event.kind is EventKind.EVICT:
            for mark in list(self._anchored.get(node_id, ())):
                self._unanchor(mark, node_id)
        elif event.child is not None:
            split = event.kind is EventKind.SPLIT
            old, new = (event.child, node_id) if split else (node_id, event.child)
            for mark in list(self._anchored.get(old, ())):
                if mark.anchors[old] <= event.node.depth:
                    self._anchor(mark, new, mark.anchors[old])
                    self._unanchor(mark, old)

    def changes(self) -> tuple[tuple[Chain, ...], tuple[Chain, ...]]:
        """The chains dropped, and those stored, since the last call."""
        dropped = [mark for mark in self._dropped if mark.parent not in self._dropped]
        held = {survivor for mark in self._stored if (survivor := _deepest_held(mark))}
        self._dropped, self._stored = set(), set()
        return tuple(map(_chain, dropped)), tuple(map(_chain, held))

    def everything(self) -> tuple[Chain, ...]:
        parents = {mark.parent for mark in self._marks.values()}
        return tuple(_chain(mark) for mark in self._marks.values() if mark not in parents)

    def along(self, end: Node) -> MarkDepths:
        """The longest chain of marks on the way to this node."""
        for node in end.upward():
            if marks := self._anchored.get(node.node_id):
                longest = max(map(_ancestors, marks), key=len)
                return tuple((mark.hash, mark.depth) for mark in longest)
        return ()

    def saved(self) -> list[SavedMark]:
        positions: dict[_Mark | None, int | None] = {None: None}
        saved: list[SavedMark] = []
        for mark in reversed(self._marks.values()):
            if mark.parent in positions:
                positions[mark] = len(saved)
                saved.append(SavedMark(mark.hash, positions[mark.parent], dict(mark.anchors)))
        return saved

    def restore(self, saved: Iterable[SavedMark], nodes: Mapping[int, Node]) -> None:
        """Restores the marks whose nodes were restored. `nodes` is keyed by their saved ids."""
        restored: dict[int | None, _Mark | None] = {None: None}
        for position, each in enumerate(saved):
            for former_id, depth in each.anchors.items():
                node = nodes.get(former_id)
                if node and each.parent in restored and 0 <= depth <= node.depth:
                    key = tenant_of(node.namespace), each.hash
                    mark = self._marks.setdefault(key, _Mark(*key, restored[each.parent], depth))
                    self._marks.move_to_end(key, last=False)
                    self._anchor(mark, node.node_id, depth)
                    restored[position] = mark

    def _anchor(self, mark: _Mark, node_id: int, depth: int) -> None:
        mark.anchors[node_id] = depth
        self._anchored.setdefault(node_id, set()).add(mark)

    def _unanchor(self, mark: _Mark, node_id: int) -> None:
        self._anchored[node_id].remove(mark)
        if not self._anchored[node_id]:
            del self._anchored[node_id]
        del mark.anchors[node_id]
        if not mark.anchors:
            del self._marks[mark.tenant, mark.hash]
            self._dropped.add(mark)


def _deepest_held(mark: _Mark | None) -> _Mark | None:
    while mark and not mark.anchors:
        mark = mark.parent
    return mark


def _ancestors(last: _Mark) -> list[_Mark]:
    marks = [last]
    while parent := marks[-1].parent:
        marks.append(parent)
    return marks[::-1]


def _chain(last: _Mark) -> Chain:
    marks = _ancestors(last)
    depths = np.maximum.accumulate([mark.depth for mark in marks])
    hashes = np.array([mark.hash for mark in marks], "<i8")
    return Chain(last.tenant, hashes.tobytes(), np.diff(depths, prepend=0).astype("<i8").tobytes())
