"""The tree's events: enough for a listener to mirror it exactly, starting from a snapshot."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import StrEnum

from radix_cache.node import Retention, Tier


class EventKind(StrEnum):
    INSERT = "insert"
    HIT = "hit"
    TOUCH = "touch"  # only `ref_count` or `last_accessed` changed
    SPLIT = "split"
    MERGE = "merge"
    EVICT = "evict"
    DEMOTE = "demote"
    PROMOTE = "promote"
    PIN = "pin"  # a retention began
    UNPIN = "unpin"  # a retention ended


@dataclass(slots=True)
class NodeRow:
    """A node as events and snapshots show it, without its key or slots."""

    node_id: int
    parent: int | None
    namespace: str
    depth: int  # key elements from the root to the node's end
    size: int  # tokens
    ref_count: int
    last_accessed: float
    hits: int
    tier: Tier | None  # the first component's fastest copy; None if it has none
    retention: Retention


@dataclass(slots=True)
class Event:
    kind: EventKind
    node: NodeRow  # after the change; for `evict` and `merge`, just before the node went
    child: int | None = None  # `split` and `merge`: the lower half, which keeps its id
    reason: str | None = None  # `evict`
    age: float = 0.0  # `evict`: the time since the node was last used


Listener = Callable[[Event], None]


def apply(rows: dict[int, NodeRow], event: Event) -> None:
    """Bring a mirror of the tree, keyed by node id, up to date with one event."""
    row = event.node
    if event.kind in (EventKind.EVICT, EventKind.MERGE):
        del rows[row.node_id]
    else:
        rows[row.node_id] = row
    if event.child is not None:
        child = rows[event.child]
        if event.kind is EventKind.SPLIT:
            rows[event.child] = replace(child, parent=row.node_id, size=child.size - row.size)
        else:
            rows[event.child] = replace(child, parent=row.parent, size=child.size + row.size)
