"""A node of the block tree, and the record of the nodes that changed since the last report."""

from collections import deque
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

from bus import cache
from bus.cache import EventKind, NodeEvent, Tier
from workers.kv_events.wire import BlockHash

MAX_UNREPORTED = 10_000  # events, and requests; a report's nodes are right without them


@dataclass(eq=False, slots=True)
class Node:
    """Consecutive blocks that one request stored, and that have the same copies."""

    parent: "Node | None"
    start: int  # the tokens before it
    hashes: list[BlockHash]
    block_tokens: int
    rank: int
    tenant: str
    request_id: str
    last_accessed: float
    copies: dict[Tier, int] = field(default_factory=dict)  # a tier with none is left out
    children: set["Node"] = field(default_factory=set)
    hits: int = 0
    tier: Tier | None = None  # as reported. None: it or an ancestor is gone, so it has no use
    id: int = 0

    @property
    def tokens(self) -> int:
        return len(self.hashes) * self.block_tokens

    @property
    def end(self) -> int:
        return self.start + self.tokens


class Changes(NamedTuple):
    nodes: tuple[cache.Node, ...]
    removed: tuple[int, ...]
    events: tuple[NodeEvent, ...]
    requests: tuple[tuple[str, int], ...]


class Journal:
    def __init__(self) -> None:
        self.nodes: dict[int, Node] = {}  # those that reports show, by id
        self.requests: deque[tuple[str, int]] = deque(maxlen=MAX_UNREPORTED)
        self._events: deque[NodeEvent] = deque(maxlen=MAX_UNREPORTED)
        self._changed: set[int] = set()
        self._unreported: set[int] = set()
        self._ids = count(1)

    def add(self, node: Node) -> None:
        node.id = next(self._ids)
        self.nodes[node.id] = node
        self._changed.add(node.id)
        self._unreported.add(node.id)

    def update(self, node: Node) -> None:
        self._changed.add(node.id)

    def remove(self, node: Node) -> None:
        del self.nodes[node.id]
        if node.id in self._unreported:
            self._unreported.remove(node.id)
            self._changed.remove(node.id)
        else:
            self._changed.add(node.id)

    def note(self, kind: EventKind, node: Node, now: float, reason: str = "") -> None:
        self._events.append(
            NodeEvent(
                kind=kind,
                node_id=node.id,
                tokens=node.tokens,
                tenant=node.tenant,
                at=now,
                reason=reason,
                age=max(0.0, now - node.last_accessed),
                hits=node.hits,
                parent=node.parent.id if node.parent else None,
            )
        )

    def changes(self, *, whole: bool) -> Changes:
        """What changed since the last call. With `whole`, every node."""
        ids = sorted(self.nodes if whole else self._changed)
        changes = Changes(
            nodes=tuple(_reported(self.nodes[each]) for each in ids if each in self.nodes),
            removed=tuple(each for each in ids if each not in self.nodes),
            events=tuple(self._events),
            requests=tuple(self.requests),
        )
        for record in (self._changed, self._unreported, self._events, self.requests):
            record.clear()
        return changes


def _reported(node: Node) -> cache.Node:
    assert node.tier
    return cache.Node(
        node_id=node.id,
        parent=node.parent.id if node.parent else None,
        tokens=node.tokens,
        ref_count=0,  # the events do not say which blocks are in use
        last_accessed=node.last_accessed,
        hits=node.hits,
        tier=node.tier,
        tenant=node.tenant,
    )
