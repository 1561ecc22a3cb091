"""Converts a radix tree's nodes and events into bus messages.

The bus and the tree do not import each other, so `Row` and `RowEvent` give the shapes of
`radix_cache.NodeRow` and `radix_cache.Event`.
"""

from typing import Protocol, cast

from bus.cache import EventKind, Node, NodeEvent, Retention, Tier


class Row(Protocol):
    node_id: int
    parent: int | None
    size: int
    ref_count: int
    last_accessed: float
    hits: int

    @property
    def tier(self) -> str | None: ...
    @property
    def retention(self) -> str: ...


class RowEvent(Protocol):
    reason: str | None
    age: float

    @property
    def kind(self) -> str: ...
    @property
    def node(self) -> Row: ...


def reported_node(row: Row, tenant: str) -> Node:
    return Node(
        node_id=row.node_id,
        parent=row.parent,
        tokens=row.size,
        ref_count=row.ref_count,
        last_accessed=row.last_accessed,
        hits=row.hits,
        tier=cast(Tier, str(row.tier or "disk")),  # None: its last copy, on disk, just failed
        retention=cast(Retention, str(row.retention)),
        tenant=tenant,
    )


def reported_event(event: RowEvent, tenant: str, at: float) -> NodeEvent:
    return NodeEvent(
        kind=cast(EventKind, str(event.kind)),
        node_id=event.node.node_id,
        tokens=event.node.size,
        tenant=tenant,
        at=at,
        reason=event.reason or "",
        age=event.age,
        hits=event.node.hits,
        parent=event.node.parent,
    )
