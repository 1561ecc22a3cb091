"""Holds what workers need to know of finished requests, until Redis has taken it."""

import asyncio
from collections import defaultdict, deque

from bus.cache import FinishedRequest
from bus.link import BusError, Link
from bus.topics import finished_requests

MAX_UNSENT = 5_000


class FinishedRequests:
    def __init__(self) -> None:
        self._unsent: deque[tuple[str, FinishedRequest]] = deque(maxlen=MAX_UNSENT)
        self._due = asyncio.Event()

    def add(self, kv_events_id: str, request: FinishedRequest) -> None:
        self._unsent.append((kv_events_id, request))
        self._due.set()

    async def deliver(self, link: Link) -> None:
        """Waits until there is a request to deliver. Raises BusError, and then keeps them."""
        await self._due.wait()
        self._due.clear()
        sending, self._unsent = self._unsent, deque(maxlen=MAX_UNSENT)
        batches = defaultdict(list)
        for kv_events_id, request in sending:
            batches[kv_events_id].append(request)
        try:
            await link.publish_to((finished_requests(to), each) for to, each in batches.items())
        except BusError:
            sending += self._unsent
            self._unsent = sending
            self._due.set()
            raise
