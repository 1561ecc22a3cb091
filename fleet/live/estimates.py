"""Builds tree reports for the engines that have none, from the gateways' index events."""

import time
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from bus import cache as wire
from bus.grant import is_internal
from bus.tree_rows import reported_event, reported_node
from gateway.routing.index import Index
from radix_cache import Prefix, events

_KEEP_HIDDEN_SECONDS = (
    60  # an estimate outlasts a restart of the gateways, as the engine's cache does
)


@dataclass
class _EndpointState:
    """One endpoint's nodes, and what happened since its last report."""

    rows: dict[int, events.NodeRow] = field(default_factory=dict)
    touched: set[int] = field(default_factory=set)
    pending_events: list[wire.NodeEvent] = field(default_factory=list)
    requests: list[tuple[str, int]] = field(default_factory=list)
    next_report: int = 0  # 0 while it is not shown
    seen_at: float = field(default_factory=time.monotonic)


class Estimates:
    def __init__(self) -> None:
        self._index = Index(on_event=self._record)
        self._states: defaultdict[str, _EndpointState] = defaultdict(_EndpointState)
        self._hosted: Collection[str] = ()
        self._now = 0.0

    def apply(self, index_events: Iterable[wire.IndexEvent]) -> list[wire.TreeReport]:
        """Applies the events, and returns a report for each shown endpoint that they affect."""
        urls = set()
        for event in index_events:
            if not isinstance(event, wire.Dispatched | wire.Answered | wire.Restarted):
                continue
            if event.endpoint in self._hosted:
                continue
            self._now = event.at
            self._index.apply(event)
            urls.add(event.endpoint)
            if isinstance(event, wire.Dispatched) and not is_internal(event.request_id):
                self._record_request(event)
        return [self._report(url) for url in urls if self._states[url].next_report]

    def show(self, outside: Collection[str], hosted: Collection[str]) -> list[wire.TreeReport]:
        """Sets the current endpoints, and returns a first report for each new outside one."""
        self._hosted = hosted
        self._index.expire(time.time())
        now = time.monotonic()
        for url, state in list(self._states.items()):
            if url in outside:
                state.seen_at = now
            elif url in hosted or now - state.seen_at > _KEEP_HIDDEN_SECONDS:
                del self._states[url]
                self._index.forget(url)
        return [self._report(url) for url in outside if not self._states[url].next_report]

    def hide(self, url: str) -> None:
        if state := self._states.get(url):
            state.next_report = 0
            state.touched, state.pending_events, state.requests = set(), [], []

    def _record_request(self, event: wire.Dispatched) -> None:
        state, tree = self._states[event.endpoint], self._index.endpoints[event.endpoint].tree
        if state.next_report and event.chain.hashes:
            match = tree.match(Prefix(event.chain.hashes, event.chain.tenant))
            if match.length:
                state.requests.append((event.request_id, match.node.node_id))

    def _record(self, url: str, event: events.Event) -> None:
        state, row = self._states[url], event.node
        events.apply(state.rows, event)
        if not state.next_report:
            return
        state.touched.add(row.node_id)
        if event.child is not None:
            state.touched.add(event.child)
        if event.kind is not events.EventKind.TOUCH:
            state.pending_events.append(reported_event(event, row.namespace, self._now))

    def _report(self, url: str) -> wire.TreeReport:
        state, index = self._states[url], self._index.endpoints.get(url)
        whole = not state.next_report
        changed = sorted(state.rows if whole else state.touched)
        rows = [state.rows[each] for each in changed if each in state.rows]
        report = wire.TreeReport(
            endpoint=url,
            boot_id="estimate",
            sequence=state.next_report,
            whole=whole,
            at=self._now,
            capacity_tokens=(index and index.capacity) or 0,
            nodes=tuple(reported_node(row, row.namespace) for row in rows),
            removed=tuple(each for each in changed if each not in state.rows),
            events=tuple(state.pending_events),
            requests=tuple(state.requests),
        )
        state.next_report += 1
        state.touched, state.pending_events, state.requests = set(), [], []
        return report
