"""Converts a radix tree's nodes and events into bus messages."""

from typing import cast

from bus.cache import EventKind, Node, NodeEvent, Retention, Tier
from radix_cache import Event, NodeRow


def reported_node(row: NodeRow, tenant: str) -> Node:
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


def reported_event(event: Event, tenant: str, at: float) -> NodeEvent:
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
