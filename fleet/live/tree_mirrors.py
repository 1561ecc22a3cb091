"""Mirrors every endpoint's prefix tree, and streams the changes to WebSocket subscribers."""

import threading
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

import msgspec

from bus.cache import TreeReport
from fleet.live.frame_queue import FrameQueue
from fleet.live.hit_counts import EndpointCounts
from fleet.live.mirror import Change, Tree, TreeMirror
from fleet.live.queues import QueueView
from fleet.live.thrash import Thrash

_EVICTIONS_KEPT = 50


class Names(NamedTuple):
    destination: str = ""
    replica: str = ""


class TreeMirrors:
    """Write only on the event loop; read on any thread. A change and its frame are made
    together, so a subscriber sees each change once: in its snapshot, or in a later frame.
    """

    def __init__(self) -> None:
        self.mirrors: dict[str, TreeMirror] = {}
        self._names: Mapping[str, Names] = {}
        self._evictions: deque[dict[str, object]] = deque(maxlen=_EVICTIONS_KEPT)
        self._queues: set[FrameQueue] = set()
        self._lock = threading.Lock()

    def apply(self, report: TreeReport, *, exact: bool) -> bool:
        """Returns False after a sequence gap. The last tree is then kept until a snapshot comes."""
        mirror = self.mirrors.get(report.endpoint)
        continues = mirror is not None and mirror.continues(report)
        whole = report.whole or report.sequence == 0
        if not (continues or whole):
            if mirror:
                mirror.mark_unsynced()
            return False
        mirror = mirror or TreeMirror(report.endpoint, exact=exact)
        # Events cannot explain a tree that was replaced, so browsers get a snapshot instead.
        replaced = not continues and bool(mirror.nodes or (report.whole and report.nodes))
        with self._lock:
            mirror.summary.exact = exact
            names = self._names.get(report.endpoint, Names())
            mirror.summary.destination, mirror.summary.replica = names
            change = mirror.apply(report, whole=whole)
            self.mirrors[report.endpoint] = mirror
        events = [msgspec.structs.asdict(e) | {"endpoint": report.endpoint} for e in report.events]
        self._evictions.extend(event for event in events if event["kind"] == "evict")
        if replaced:
            self._send_snapshot()
        else:
            self._send_events(events, change)
        return True

    def set_names(self, names: Mapping[str, Names]) -> None:
        """`names` is by URL."""
        self._names = names
        for url, mirror in self.mirrors.items():
            summary = mirror.summary
            if url in names and (summary.destination, summary.replica) != names[url]:
                summary.destination, summary.replica = names[url]
                self._send_summary(mirror)

    def set_hit_counts(self, url: str, counts: EndpointCounts) -> None:
        mirror = self.mirrors.get(url)
        if mirror is None or mirror.tenants == counts.tenants:
            return
        summary, before = mirror.summary, mirror.tenants
        with self._lock:
            summary.prompt_tokens = counts.total.prompt_tokens
            summary.cached_tokens = counts.total.cached_tokens
            summary.counted_since = counts.since
            mirror.tenants = dict(counts.tenants)
        if before.keys() - counts.tenants.keys():
            self._send_snapshot()  # a change cannot remove a tenant
        else:
            changed = dict(counts.tenants.items() - before.items())
            self._send_events([], Change(**msgspec.structs.asdict(summary), tenants=changed))

    def set_thrashing(self, thrashing: Mapping[str, Thrash]) -> None:
        for url, mirror in self.mirrors.items():
            if mirror.summary.thrash != thrashing.get(url):
                mirror.summary.thrash = thrashing.get(url)
                self._send_summary(mirror)

    def set_queues(self, views: Mapping[str, QueueView]) -> None:
        for url, mirror in self.mirrors.items():
            summary, view = mirror.summary, views.get(url, QueueView())
            if (summary.load, summary.queue) != view:
                summary.load, summary.queue = view
                mirror.update_capacity()
                self._send_summary(mirror)

    def forget(self, url: str) -> None:
        with self._lock:
            del self.mirrors[url]
        self._send_snapshot()

    def as_json(self) -> bytes:
        return msgspec.json.encode({"endpoints": self.trees()})

    def pins(self) -> dict[str, frozenset[str]]:
        """The names of the pins that each ACE engine reports, by URL."""
        with self._lock:
            synced = (each for each in self.mirrors.values() if each.synced)
            return {each.summary.url: each.pins for each in synced if each.pins is not None}

    def requests_through(self, url: str, node_id: int, limit: int) -> list[str]:
        with self._lock:
            mirror = self.mirrors.get(url)
            return mirror.requests.through(node_id, mirror.nodes, limit) if mirror else []

    @contextmanager
    def subscribe(self) -> Iterator[FrameQueue]:
        queue = FrameQueue(self._snapshot)
        self._queues.add(queue)
        try:
            yield queue
        finally:
            self._queues.remove(queue)

    def trees(self) -> list[Tree]:
        with self._lock:
            return [self.mirrors[url].tree() for url in sorted(self.mirrors)]

    def _snapshot(self) -> str:
        evictions = list(self._evictions)
        return _frame(type="snapshot", endpoints=self.trees(), recent_evictions=evictions)

    def _send_snapshot(self) -> None:
        if self._queues:
            self._send(self._snapshot())

    def _send_summary(self, mirror: TreeMirror) -> None:
        self._send_events([], Change(**msgspec.structs.asdict(mirror.summary)))

    def _send_events(self, events: list[dict[str, object]], change: Change) -> None:
        if self._queues:
            self._send(_frame(type="events", events=events, changes=[change]))

    def _send(self, frame: str) -> None:
        for queue in self._queues:
            queue.put(frame)


def _frame(**content: object) -> str:
    return msgspec.json.encode(content).decode()


tree_mirrors = TreeMirrors()
