"""Every destination's queue, with the requests of all gateways in it.

Each gateway keeps its own copy from the index stream. The one that first sees a place come free
gives it to the request that is next, wherever that waits, and tells the others by `Dequeued`.
"""

import asyncio
import time
from collections.abc import Callable, Iterable, Sequence
from math import inf

from msgspec import structs

from bus.cache import (
    Answered,
    Dequeued,
    Dispatched,
    IndexEvent,
    Load,
    MarksReport,
    Queued,
    RequestEvent,
)
from bus.catalog import Destination
from gateway.endpoints.endpoint import Endpoint
from gateway.endpoints.registry import Endpoints
from gateway.errors import ApiError
from gateway.queue import Usage
from gateway.waiting.destination import DestinationQueue
from gateway.waiting.peers import Peers
from gateway.waiting.queued_bytes import QueuedBytes
from gateway.waiting.ticket import Ticket, Waiter

REPEAT_SECONDS = 10.0  # a waiting request is announced again, for gateways that have missed it
STOP_SECONDS = 5.0


class Queues:
    def __init__(
        self,
        endpoints: Endpoints,
        capacity: Callable[[Endpoint], int | None],
        publish: Callable[[IndexEvent], None],
    ) -> None:
        self.destinations: dict[str, DestinationQueue] = {}
        self.queued_bytes = QueuedBytes()
        self._peers = Peers()
        self._refuse_from = inf
        self._endpoints = endpoints
        self._capacity = capacity
        self._publish = publish
        self._tickets: dict[str, Ticket] = {}  # by request id
        self._announcements: dict[Ticket, tuple[Queued, float]] = {}  # with when to repeat each

    def update(self, destinations: Iterable[Destination]) -> None:
        """Follows the catalog and the endpoints. Call it when they change, and periodically."""
        now = time.monotonic()
        for gateway in self._peers.take_silent(now):
            self._forget(gateway)
        settings = {name: Destination(name=name) for name in self.destinations}
        current = {each.name: each for each in destinations}
        for name, destination in (settings | current).items():
            queue = self.destinations.get(name) or DestinationQueue()
            self.destinations[name] = queue
            if queue.update(destination, self._endpoints.of(name), self._capacity):
                self._reroute_stranded(queue)
            if self.is_stopping:
                for ticket in list(queue.waiters):
                    self._refuse(ticket, stopping())
            if queue.waiters:
                self._schedule(queue)
            if name not in current and not queue.endpoints and not queue.waiting.turns:
                del self.destinations[name]
        self._repeat_announcements(now)

    def start_at_once(self, ticket: Ticket) -> bool:
        """Whether a request has started where it was routed. If not, it may `wait`."""
        queue, now = self.destinations[ticket.destination], time.monotonic()
        queue.arrive(ticket)
        if not queue.admits(ticket, now):
            return False
        self._tickets[ticket.request_id] = ticket
        queue.start(ticket, ticket.endpoint, now)
        return True

    def wait(self, ticket: Ticket, waiter: Waiter, event: Queued) -> None:
        """The waiter may be called before this returns."""
        queue = self.destinations[ticket.destination]
        self._tickets[ticket.request_id] = ticket
        queue.waiters[ticket] = waiter
        self._announcements[ticket] = event, time.monotonic() + REPEAT_SECONDS
        self._publish(event)
        queue.enqueue(ticket)
        self._schedule(queue)

    def leave(self, ticket: Ticket) -> None:
        """Gives up a request's turn or place, if it still has one."""
        if self._tickets.get(ticket.request_id) is ticket:
            self._schedule(self._withdraw(ticket))
        queue = self.destinations.get(ticket.destination)
        if queue and ticket.request_id in queue.oversized:
            queue.oversized.remove(ticket.request_id)
            following = next((each for each in queue.waiters if each.seems_too_long), None)
            if following:
                self._reroute(following)

    def first_token(self, request_id: str) -> None:
        ticket = self._tickets.get(request_id)
        if ticket and ticket.started_at is not None:
            queue = self.destinations[ticket.destination]
            queue.first_token(ticket, time.monotonic())
            if queue.waiters:
                self._schedule(queue)

    def dispatched(self, event: Dispatched) -> None:
        """Counts a request that was sent, also if it did not pass through the queue."""
        ticket = self._tickets.get(event.request_id)
        if ticket and ticket.started_at is not None and ticket.endpoint == event.endpoint:
            return
        queue = self.destinations.get(event.destination)
        if queue and event.endpoint in queue.endpoints:
            queue.start(self._replace(event, queue), event.endpoint, time.monotonic())

    def answered(self, event: Answered) -> None:
        queue = self._end(event)
        if queue and queue.waiting.turns:
            self._schedule(queue)

    def apply_from_peer(self, events: Sequence[IndexEvent]) -> None:
        """Schedules only after all the events, since a place that one frees, the next may fill."""
        load = events[0]
        if isinstance(load, MarksReport):
            self._free_evicted_room(load)
        if not isinstance(load, Load):
            return
        if self._peers.has_gap(load, time.monotonic()):
            self._forget(load.gateway)
        for event in events:
            self._apply(event)
        for request_id in load.first_tokens:
            self.first_token(request_id)
        for queue in self.destinations.values() if self._announcements else ():
            if queue.waiters:
                self._schedule(queue)

    @property
    def is_stopping(self) -> bool:
        return time.monotonic() >= self._refuse_from

    def stop(self) -> None:
        """The gateway is stopping: what still waits in a few seconds is refused."""
        self._refuse_from = min(self._refuse_from, time.monotonic() + STOP_SECONDS)

    def _schedule(self, queue: DestinationQueue) -> None:
        """Ends every wait that can end now, and sets a timer for the next."""
        now = time.monotonic()
        while decision := queue.next(queue.available.values(), now):
            ticket, urls = decision
            assert isinstance(ticket, Ticket)
            if urls:
                self._publish(self._start(ticket, urls))
            elif ticket in queue.waiters:
                self._refuse(ticket, _timed_out(queue, ticket))
            else:
                self._remove(ticket)  # its own gateway refuses it
        if queue.timer:
            queue.timer.cancel()
        if queue.waiters and queue.wake_at < inf:
            seconds = max(queue.wake_at - now, 0.001)  # the event loop counts milliseconds
            queue.timer = asyncio.get_running_loop().call_later(seconds, self._schedule, queue)

    def _start(self, ticket: Ticket, urls: Sequence[str]) -> Dequeued:
        waiter = self._stop_waiting(ticket)
        url = waiter.send_to(urls) if waiter else urls[0]
        self.destinations[ticket.destination].start(ticket, url, time.monotonic())
        return Dequeued(request_id=ticket.request_id, endpoint=url)

    def _end(self, event: Answered) -> DestinationQueue | None:
        ticket = self._tickets.get(event.request_id)
        if not ticket or ticket.started_at is None or ticket.endpoint != event.endpoint:
            return None
        if event.output_tokens is None:
            return self._remove(ticket)
        queue, now = self.destinations[ticket.destination], time.monotonic()
        del self._tickets[event.request_id]
        usage = Usage(event.prompt_tokens, event.cached_tokens, event.output_tokens)
        queue.finish(ticket, usage, now)
        return queue

    def _apply(self, event: IndexEvent) -> None:
        if isinstance(event, Dispatched):
            self.dispatched(event)
        elif isinstance(event, Answered):
            self._end(event)
        elif isinstance(event, Queued):
            self._peer_queued(event)
        elif isinstance(event, Dequeued):
            self._peer_dequeued(event)

    def _free_evicted_room(self, report: MarksReport) -> None:
        for queue in self.destinations.values() if report.dropped else ():
            if endpoint := queue.endpoints.get(report.endpoint):
                for chain in report.dropped:
                    endpoint.working_set.evicted(memoryview(chain.hashes).cast("q"))
                if queue.waiters:
                    self._schedule(queue)

    def _peer_queued(self, event: Queued) -> None:
        queue = self.destinations.get(event.destination)
        if queue and event.request_id not in self._tickets:
            queue.enqueue(self._replace(event, queue))

    def _peer_dequeued(self, event: Dequeued) -> None:
        ticket = self._tickets.get(event.request_id)
        if ticket is None:
            return
        available = self.destinations[ticket.destination].available.keys() - set(ticket.excluded)
        if not event.endpoint:
            self._remove(ticket)
        elif ticket.started_at is None and event.endpoint in available:
            self._start(ticket, [event.endpoint])

    def _replace(self, event: RequestEvent, queue: DestinationQueue) -> Ticket:
        """A new ticket for a request, in place of any that it had."""
        if event.request_id in self._tickets:
            self._remove(self._tickets[event.request_id])
        ticket = Ticket.of(event, time.monotonic(), queue.counts_room)
        self._tickets[event.request_id] = ticket
        queue.arrive(ticket)
        return ticket

    def _remove(self, ticket: Ticket) -> DestinationQueue:
        self._stop_waiting(ticket)
        del self._tickets[ticket.request_id]
        queue = self.destinations[ticket.destination]
        queue.cancel(ticket)
        return queue

    def _stop_waiting(self, ticket: Ticket) -> Waiter | None:
        self._announcements.pop(ticket, None)
        return self.destinations[ticket.destination].waiters.pop(ticket, None)

    def _withdraw(self, ticket: Ticket) -> DestinationQueue:
        self._publish(Dequeued(request_id=ticket.request_id))
        return self._remove(ticket)

    def _refuse(self, ticket: Ticket, error: ApiError) -> None:
        self.destinations[ticket.destination].waiters[ticket].refuse(error)
        self._withdraw(ticket)

    def _forget(self, gateway: str) -> None:
        for ticket in [each for each in self._tickets.values() if each.gateway == gateway]:
            self._remove(ticket)

    def _reroute_stranded(self, queue: DestinationQueue) -> None:
        for ticket in list(queue.waiters):
            if queue.up <= set(ticket.excluded):
                self._reroute(ticket)

    def _reroute(self, ticket: Ticket) -> None:
        self.destinations[ticket.destination].waiters[ticket].route_again()
        self._withdraw(ticket)

    def _repeat_announcements(self, now: float) -> None:
        for ticket, (event, repeat_at) in self._announcements.items():
            if now >= repeat_at:
                self._announcements[ticket] = event, now + REPEAT_SECONDS
                self._publish(structs.replace(event, waited_seconds=now - ticket.arrived_at))


def _timed_out(queue: DestinationQueue, ticket: Ticket) -> ApiError:
    message = (
        f"The engines are busy: no place came free within {queue.max_queue_seconds:g} s. "
        "Try again later."
    )
    return ApiError(429, "queue_timeout", message, retry_after=queue.retry_after(ticket))


def stopping() -> ApiError:
    message = "This gateway is stopping, and had not sent the request on. Send it again."
    return ApiError(503, "shutting_down", message, retry_after=1)
