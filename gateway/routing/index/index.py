"""The one fold from facts to an index, the same in every gateway and in the observer."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial

from bus.cache import Answered, Dispatched, IndexEvent, Load, MarksReport, Restarted
from gateway.routing.index.base import RECENT_REQUESTS, EndpointIndex, PrefixMatch
from gateway.routing.index.estimated import EstimatedIndex
from gateway.routing.index.exact import ExactIndex
from radix_cache import Event, Prefix
from radix_cache.events import Listener

MAX_NODES = 60_000  # shared among the endpoints
MIN_NODES_EACH = 5_000
LONGEST_REQUEST_SECONDS = 600.0
STREAK = 5
MAX_NOTED = 128
MAX_NOTED_BYTES = 8192


class Index:
    """`on_event` hears of each change to an endpoint's tree, with that endpoint's URL."""

    def __init__(self, on_event: Callable[[str, Event], None] | None = None) -> None:
        self.endpoints: dict[str, EndpointIndex] = {}
        self._on_event = on_event
        self._noted: list[IndexEvent] = []
        self._noted_hashes = b""

    def apply(self, event: IndexEvent) -> None:
        self.enqueue(event)
        self.flush()

    def enqueue(self, event: IndexEvent) -> None:
        """Folds a fact later, with others, which costs less; at once if `held` would miss it."""
        if isinstance(event, Dispatched):
            holdings = self.endpoints.get(event.endpoint) or self._add(event.endpoint)
            holdings.recent.append(event.at)
            self._noted_hashes += event.chain.hashes
        self._noted.append(event)
        if len(self._noted) >= MAX_NOTED or len(self._noted_hashes) >= MAX_NOTED_BYTES:
            self.flush()

    def flush(self) -> None:
        events, self._noted, self._noted_hashes = self._noted, [], b""
        for event in events:
            if not isinstance(event, Load):
                self._apply(event, self.endpoints.get(event.endpoint))

    def held(self, endpoint: str, prefix: Prefix) -> PrefixMatch:
        if (holdings := self.endpoints.get(endpoint)) is None:
            return PrefixMatch()
        held = holdings.held(prefix)
        following = prefix.packed[8 * held.segments : 8 * held.segments + 8]
        may_differ = held.is_tip or (held.segments and not held.forks)
        if self._noted and (may_differ or following in self._noted_hashes):
            self.flush()
            return self.held(endpoint, prefix)
        return held

    def recent(self, endpoints: Sequence[str]) -> list[int]:
        """Requests that each was sent while the busiest was sent its last RECENT_REQUESTS.

        While one endpoint gets every request, only that streak counts: however even things
        were before, the others are idle now.
        """
        times = [self.endpoints[url].recent if url in self.endpoints else [] for url in endpoints]
        since = max([sent[0] if len(sent) == RECENT_REQUESTS else 0.0 for sent in times])
        *others, latest = sorted(times, key=lambda sent: sent[-1] if sent else 0.0)
        if others and others[-1] and len(latest) >= STREAK and latest[-STREAK] > others[-1][-1]:
            since = latest[-STREAK]
        return [len(sent) - bisect_left(sent, since) for sent in times]

    def boot(self, endpoint: str, boot_id: str) -> ExactIndex:
        """The holdings of an ACE engine, which are empty if this boot is a new one."""
        holdings = self.endpoints.get(endpoint)
        if not isinstance(holdings, ExactIndex) or holdings.boot_id != boot_id:
            holdings = self.endpoints[endpoint] = ExactIndex(self._listener(endpoint), boot_id)
        return holdings

    def expire(self, now: float) -> None:
        """Lets go of requests whose ends were never heard of. Call it now and then."""
        for holdings in self.endpoints.values():
            if isinstance(holdings, ExactIndex):
                holdings.expire_pending(now)
            elif isinstance(holdings, EstimatedIndex):
                holdings.abandon(now - LONGEST_REQUEST_SECONDS)

    def forget(self, endpoint: str) -> None:
        self.endpoints.pop(endpoint, None)

    def _apply(self, event: IndexEvent, holdings: EndpointIndex | None) -> None:
        if isinstance(event, Dispatched) and holdings:
            holdings.dispatched(event)
            holdings.shrink(self._nodes_each(), event.at)
        elif isinstance(event, Answered) and holdings:
            holdings.answered(event)
        elif isinstance(event, MarksReport):
            engine = self.boot(event.endpoint, event.boot_id)
            engine.reported(event)
            engine.shrink(self._nodes_each(), event.at)
        elif isinstance(event, Restarted) and isinstance(holdings, EstimatedIndex):
            holdings.lose(event.at, event.at, "restarted")

    def _add(self, endpoint: str) -> EndpointIndex:
        holdings = self.endpoints[endpoint] = EstimatedIndex(self._listener(endpoint))
        return holdings

    def _listener(self, endpoint: str) -> Listener | None:
        return partial(self._on_event, endpoint) if self._on_event else None

    def _nodes_each(self) -> int:
        return max(MIN_NODES_EACH, MAX_NODES // len(self.endpoints))
