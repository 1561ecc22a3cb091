"""Applies index events to each endpoint's index, alike in every gateway and in the observer."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial

from bus.cache import (
    Answered,
    Dequeued,
    Dispatched,
    IndexEvent,
    Load,
    MarksReport,
    Queued,
    Restarted,
)
from gateway.routing.index.base import RECENT_REQUESTS, EndpointIndex, PrefixMatch
from gateway.routing.index.estimated import EstimatedIndex
from gateway.routing.index.exact import ExactIndex
from radix_cache import Event, Prefix
from radix_cache.events import Listener

MAX_NODES = 60_000  # shared among the endpoints
MIN_NODES_EACH = 5_000
LONGEST_REQUEST_SECONDS = 600.0
STREAK = 5
MAX_QUEUED = 128
MAX_QUEUED_BYTES = 8192


class Index:
    """`on_event` is called for each change to an endpoint's tree, with that endpoint's URL."""

    def __init__(self, on_event: Callable[[str, Event], None] | None = None) -> None:
        self.endpoints: dict[str, EndpointIndex] = {}
        self._on_event = on_event
        self._queued: list[IndexEvent] = []
        self._queued_hashes = b""

    def apply(self, event: IndexEvent) -> None:
        self.enqueue(event)
        self.flush()

    def enqueue(self, event: IndexEvent) -> None:
        """Queues an event for the next batch. `match` flushes first if its answer may change."""
        if isinstance(event, Dispatched):
            index = self.endpoints.get(event.endpoint) or self._add(event.endpoint)
            index.recent.append(event.at)
            self._queued_hashes += event.chain.hashes
        self._queued.append(event)
        if len(self._queued) >= MAX_QUEUED or len(self._queued_hashes) >= MAX_QUEUED_BYTES:
            self.flush()

    def flush(self) -> None:
        events, self._queued, self._queued_hashes = self._queued, [], b""
        for event in events:
            if not isinstance(event, Load | Queued | Dequeued):
                self._apply(event, self.endpoints.get(event.endpoint))

    def match(self, endpoint: str, prefix: Prefix) -> PrefixMatch:
        if (index := self.endpoints.get(endpoint)) is None:
            return PrefixMatch()
        match = index.match(prefix)
        following = prefix.packed[8 * match.segments : 8 * match.segments + 8]
        may_differ = match.is_tip or (match.segments and not match.forks)
        if self._queued and (may_differ or following in self._queued_hashes):
            self.flush()
            return self.match(endpoint, prefix)
        return match

    def recent(self, endpoints: Sequence[str]) -> tuple[list[int], int | None]:
        """Requests that each was sent while the busiest was sent its last RECENT_REQUESTS.

        It also gives the position of the endpoint that got the last STREAK requests, if one did.
        """
        times = [self.endpoints[url].recent if url in self.endpoints else [] for url in endpoints]
        since = max([sent[0] if len(sent) == RECENT_REQUESTS else 0.0 for sent in times])
        counts = [len(sent) - bisect_left(sent, since) for sent in times]
        lasts = [sent[-1] if sent else 0.0 for sent in times]
        latest = lasts.index(max(lasts))
        lasts[latest] = 0.0
        has_streak = len(times[latest]) >= STREAK and times[latest][-STREAK] > max(lasts) > 0
        return counts, latest if has_streak else None

    def boot(self, endpoint: str, boot_id: str) -> ExactIndex:
        """The index of a reported cache, which is empty if this boot is a new one."""
        index = self.endpoints.get(endpoint)
        if not isinstance(index, ExactIndex) or index.boot_id != boot_id:
            index = self.endpoints[endpoint] = ExactIndex(self._listener(endpoint), boot_id)
        return index

    def expire(self, now: float) -> None:
        """Forgets requests whose end was never reported. Call it periodically."""
        for index in self.endpoints.values():
            if isinstance(index, ExactIndex):
                index.expire_pending(now)
            elif isinstance(index, EstimatedIndex):
                index.expire_open(now - LONGEST_REQUEST_SECONDS)

    def forget(self, endpoint: str) -> None:
        self.endpoints.pop(endpoint, None)

    def _apply(self, event: IndexEvent, index: EndpointIndex | None) -> None:
        if isinstance(event, Dispatched) and index:
            index.dispatched(event)
            index.shrink(self._nodes_each(), event.at)
        elif isinstance(event, Answered) and index:
            index.answered(event)
        elif isinstance(event, MarksReport):
            engine = self.boot(event.endpoint, event.boot_id)
            engine.reported(event)
            engine.shrink(self._nodes_each(), event.at)
        elif isinstance(event, Restarted) and isinstance(index, EstimatedIndex):
            index.drop_older(event.at, event.at, "restarted")

    def _add(self, endpoint: str) -> EndpointIndex:
        index = self.endpoints[endpoint] = EstimatedIndex(self._listener(endpoint))
        return index

    def _listener(self, endpoint: str) -> Listener | None:
        return partial(self._on_event, endpoint) if self._on_event else None

    def _nodes_each(self) -> int:
        return max(MIN_NODES_EACH, MAX_NODES // len(self.endpoints))
