"""Collect the tree's events, and report what changed as bus messages."""

import time
from collections import deque
from dataclasses import dataclass

from bus import cache as bus
from bus.tree_rows import reported_event, reported_node
from radix_cache import Event, EventKind, NodeRow
from radix_cache.events import apply
from workers.engine.cache.reuse_limits import tenant_of

MAX_EVENTS = 2_000  # per report; the nodes stay exact when older events are dropped


@dataclass(frozen=True, slots=True)
class TreeChanges:
    nodes: tuple[bus.Node, ...]  # parents first
    removed: tuple[int, ...]
    events: tuple[bus.NodeEvent, ...]
    requests: tuple[tuple[str, int], ...]


class TreeJournal:
    def __init__(self) -> None:
        self._rows: dict[int, NodeRow] = {}
        self._reported: set[int] = set()
        self._changed: set[int] = set()
        self._events: deque[tuple[Event, float]] = deque(maxlen=MAX_EVENTS)
        self._requests: deque[tuple[str, int]] = deque(maxlen=MAX_EVENTS)

    def record(self, event: Event) -> None:
        apply(self._rows, event)
        self._changed.add(event.node.node_id)
        if event.child is not None:
            self._changed.add(event.child)
        if event.kind is not EventKind.TOUCH:
            self._events.append((event, time.time()))

    def ended(self, request_id: str, node_id: int) -> None:
        self._requests.append((request_id, node_id))

    def changes(self, *, whole: bool) -> TreeChanges:
        """What changed since the last call or, if `whole`, every node."""
        living = self._changed & self._rows.keys()
        removed = (self._changed - living) & self._reported
        self._reported |= living
        self._reported -= removed
        rows = self._rows.values() if whole else (self._rows[node_id] for node_id in living)
        changes = TreeChanges(
            nodes=tuple(
                reported_node(row, tenant_of(row.namespace))
                for row in sorted(rows, key=lambda row: row.depth)
            ),
            removed=() if whole else tuple(removed),
            events=tuple(
                reported_event(event, tenant_of(event.node.namespace), at)
                for event, at in self._events
            ),
            requests=tuple(self._requests),
        )
        self._changed.clear()
        self._events.clear()
        self._requests.clear()
        return changes
