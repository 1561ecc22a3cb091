"""The one fold from facts to an index, the same in every gateway and in the observer."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial

from bus.cache import Answered, Dispatched, IndexFact, Load, MarksReport, Restarted
from gateway.routing.index.base import RECENT_REQUESTS, Held, Holdings
from gateway.routing.index.estimated import Estimated
from gateway.routing.index.exact import Exact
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
        self.endpoints: dict[str, Holdings] = {}
        self._on_event = on_event
        self._noted: list[IndexFact] = []
        self._noted_hashes = b""

    def fold(self, fact: IndexFact) -> None:
        self.note(fact)
        self.catch_up()

    def note(self, fact: IndexFact) -> None:
        """Folds a fact later, with others, which costs less; at once if `held` would miss it."""
        if isinstance(fact, Dispatched):
            holdings = self.endpoints.get(fact.endpoint) or self._add(fact.endpoint)
            holdings.recent.append(fact.at)
            self._noted_hashes += fact.chain.hashes
        self._noted.append(fact)
        if len(self._noted) >= MAX_NOTED or len(self._noted_hashes) >= MAX_NOTED_BYTES:
            self.catch_up()

    def catch_up(self) -> None:
        facts, self._noted, self._noted_hashes = self._noted, [], b""
        for fact in facts:
            if not isinstance(fact, Load):
                self._apply(fact, self.endpoints.get(fact.endpoint))

    def held(self, endpoint: str, prefix: Prefix) -> Held:
        if (holdings := self.endpoints.get(endpoint)) is None:
            return Held()
        held = holdings.held(prefix)
        following = prefix.packed[8 * held.segments : 8 * held.segments + 8]
        may_differ = held.is_tip or (held.segments and not held.forks)
        if self._noted and (may_differ or following in self._noted_hashes):
            self.catch_up()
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

    def boot(self, endpoint: str, boot_id: str) -> Exact:
        """The holdings of an ACE engine, which are empty if this boot is a new one."""
        holdings = self.endpoints.get(endpoint)
        if not isinstance(holdings, Exact) or holdings.boot_id != boot_id:
            holdings = self.endpoints[endpoint] = Exact(self._listener(endpoint), boot_id)
        return holdings

    def expire(self, now: float) -> None:
        """Lets go of requests whose ends were never heard of. Call it now and then."""
        for holdings in self.endpoints.values():
            if isinstance(holdings, Exact):
                holdings.lapse(now)
            elif isinstance(holdings, Estimated):
                holdings.abandon(now - LONGEST_REQUEST_SECONDS)

    def forget(self, endpoint: str) -> None:
        self.endpoints.pop(endpoint, None)

    def _apply(self, fact: IndexFact, holdings: Holdings | None) -> None:
        if isinstance(fact, Dispatched) and holdings:
            holdings.dispatched(fact)
            holdings.shrink(self._nodes_each(), fact.at)
        elif isinstance(fact, Answered) and holdings:
            holdings.answered(fact)
        elif isinstance(fact, MarksReport):
            engine = self.boot(fact.endpoint, fact.boot_id)
            engine.reported(fact)
            engine.shrink(self._nodes_each(), fact.at)
        elif isinstance(fact, Restarted) and isinstance(holdings, Estimated):
            holdings.lose(fact.at, fact.at, "restarted")

    def _add(self, endpoint: str) -> Holdings:
        holdings = self.endpoints[endpoint] = Estimated(self._listener(endpoint))
        return holdings

    def _listener(self, endpoint: str) -> Listener | None:
        return partial(self._on_event, endpoint) if self._on_event else None

    def _nodes_each(self) -> int:
        return max(MIN_NODES_EACH, MAX_NODES // len(self.endpoints))
