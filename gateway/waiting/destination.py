"""One destination's scheduler, kept in step with its endpoints, and its figures for a heartbeat."""

import asyncio
from collections import Counter
from collections.abc import Callable, Collection, Sequence

from bus.catalog import Destination
from bus.presence import EndpointLoad, QueueStatus
from gateway.endpoints.endpoint import Endpoint
from gateway.endpoints.health import State
from gateway.queue import EndpointState, Scheduler
from gateway.waiting.sleep import Held
from gateway.waiting.ticket import Ticket, Waiter

MAX_RETRY_AFTER = 60  # OpenAI's and Anthropic's clients ignore a longer one


class DestinationQueue(Scheduler):
    def __init__(self) -> None:
        super().__init__()
        self.available: dict[str, EndpointState] = {}  # where waiting requests may be sent
        self.up: frozenset[str] = frozenset()
        self.counts_room = False  # the size of at least one endpoint's cache is known
        self.waiters: dict[Ticket, Waiter] = {}  # the requests that wait in this gateway
        self.oversized: set[str] = set()  # requests that passed the queue, to be refused
        self.timer: asyncio.TimerHandle | None = None

    def update(
        self,
        settings: Destination,
        endpoints: Sequence[Endpoint],
        capacity: Callable[[Endpoint], int | None],
    ) -> bool:
        """Returns whether the available endpoints, or their health, have changed."""
        self.max_queue_seconds = settings.max_queue_seconds
        before = self.available, self.up
        # As in routing, a prefill engine gets whole requests only where no other engine is left.
        serving = [each for each in endpoints if not each.draining]
        serving = [each for each in serving if each.role != "prefill"] or serving
        states = {url: state for url, state in self.endpoints.items() if state.in_flight}
        for endpoint in endpoints:
            if endpoint.role != "prefill" or endpoint in serving:
                url = endpoint.url
                state = states[url] = self.endpoints.get(url) or EndpointState(url)
                state.capacity_tokens = capacity(endpoint)
                state.max_in_flight = settings.max_in_flight or endpoint.slots
                state.is_degraded = endpoint.health.state is State.DEGRADED
        self.endpoints = states
        up = [each for each in serving if each.health.up]
        self.up = frozenset(each.url for each in up)
        # An endpoint's health may be out of date, so with none up, all are tried within limits.
        self.available = {each.url: states[each.url] for each in up or serving}
        self.counts_room = any(each.capacity_tokens for each in states.values())
        return before != (self.available, self.up)

    def retry_after(self, ticket: Ticket) -> int:
        return min(MAX_RETRY_AFTER, 1 + int(self.expected_wait(ticket)))

    def status(self, name: str, now: float, held: Collection[Held]) -> QueueStatus:
        """`held` wait for the destination to wake. That wait is no overload, and is not timed."""
        priorities = [each.flow.priority for each in self.waiters]
        waits = (now - each.arrived_at - each.wake_seconds for each in self.waiters)
        return QueueStatus(
            destination=name,
            waiting=dict(Counter(priorities + [each.priority for each in held])),
            longest_wait_seconds=max(waits, default=0.0),
        )

    def loads(self, now: float) -> dict[str, EndpointLoad]:
        """By endpoint, in the engine's tokens."""
        waiting: Counter[str] = Counter()
        waiting_tokens: Counter[str] = Counter()
        for turn in self.waiting.turns:
            waiting[turn.endpoint] += 1
            waiting_tokens[turn.endpoint] += turn.tokens
        loads, scale = {}, self.costs.token_scale
        for url, state in self.endpoints.items():
            working_set = state.working_set
            working_set.expire(now)
            running_tokens = working_set.running_tokens()
            loads[url] = EndpointLoad(
                running=state.requests,
                idle=len(working_set.idle),
                waiting=waiting[url],
                running_tokens=round(running_tokens * scale),
                idle_tokens=round((working_set.tokens - running_tokens) * scale),
                waiting_tokens=round(waiting_tokens[url] * scale),
                capacity_tokens=state.capacity_tokens,
                max_in_flight=state.limit,
            )
        return loads
