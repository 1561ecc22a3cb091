"""The queue stage: holds a request until an endpoint has a place and cache room for it."""

import asyncio
import time
from collections.abc import Callable, Sequence

from msgspec import structs

from bus.cache import Queued
from bus.catalog import Rule
from gateway.dialects.dialect import CHAT
from gateway.endpoints.endpoint import Endpoint
from gateway.errors import ApiError, ClientGone
from gateway.proxy.router import Route, Router
from gateway.proxy.wake import Wake
from gateway.request import ParsedRequest
from gateway.state import GatewayState
from gateway.waiting import Ticket

# Only an engine's tokenizer knows whether a prompt is too long, and an engine says so at once.
# So this many prompts that seem to exceed the window pass a destination's queue at a time.
MAX_OVERSIZED = 4


class Wait:
    """One request's time in the queues. It waits again if it is tried at a second endpoint."""

    _ticket: Ticket | None = None
    _outcome: asyncio.Future[Route | None] | None = None  # while it waits
    seconds = 0.0
    _wake_seconds = 0.0  # of `seconds`

    def __init__(self, state: GatewayState, router: Router, request: ParsedRequest) -> None:
        self._state = state
        self._router = router
        self._request = request
        self.wake = Wake(state, request)

    @property
    def destination(self) -> str:
        return self._ticket.destination if self._ticket else self.wake.destination

    @property
    def was_paused(self) -> bool:
        """Whether the queue gave its conversation's room away after the previous turn."""
        return self._ticket is not None and self._ticket.resumes

    async def until_awake(self, rules: list[Rule], route: Route | None) -> bool:
        """Waits if a rule before `route`'s leads to a sleeping model. Returns whether it did."""
        rule = self.wake.rule_to_await(rules, route, self.seconds)
        if rule is None:
            self._state.counters.overflows += bool(route) and self.wake.has_overflowed
            return False
        self.close()
        began = time.monotonic()
        try:
            await self.wake.wait(rule, self.seconds)
        finally:
            waited = time.monotonic() - began
            self.seconds += waited
            self._wake_seconds += waited
        return True

    async def until_admitted(
        self, route: Route, rules: list[Rule], eligible: Callable[[Endpoint], bool]
    ) -> Route | None:
        """The route by which to send it now, or None if it must be routed again.

        That is `route`, or else leads to an `eligible` endpoint. Raises ApiError or ClientGone.
        """
        self.close()  # what it had for an earlier try
        queues, request = self._state.queues, self._request
        endpoint, destination = route.endpoint, route.rule.destination
        queue = queues.destinations.get(destination)
        if request.only_endpoint:
            return route
        if queue is None or endpoint.url not in queue.available:
            if endpoint.draining or endpoint not in self._router.endpoints.of(destination):
                return None  # it has left since the request was routed
            self._state.update_queues()  # it may have just come up
            if queue is None or endpoint.url not in queue.available:
                return route  # a last resort, which the queue does not hand out
        event = route.event(Queued, request, self._state.name, time.time())
        self._ticket = Ticket.of(event, time.monotonic() - self.seconds, queue.counts_room)
        if queues.start_at_once(self._ticket):
            return route
        self._ticket.seems_too_long = self._exceeds(route, queue.costs.token_scale)
        if self._ticket.seems_too_long and len(queue.oversized) < MAX_OVERSIZED:
            queue.oversized.add(request.head.request_id)
            return structs.replace(route, seems_too_long=True)
        self._route, self._rules, self._eligible = route, rules, eligible
        admitted = await self._wait(self._ticket, event)
        if admitted and self._ticket.started_at is None:  # it overflowed
            return await self.until_admitted(admitted, rules, eligible)
        return admitted

    def hang_up(self) -> None:
        self.wake.hang_up()
        if self._ticket and self._outcome and not self._outcome.done():
            self._outcome.set_exception(ClientGone())
            self.close()

    def close(self) -> None:
        """Gives up a place that was granted and not used."""
        if self._ticket:
            self._state.queues.leave(self._ticket)

    def send_to(self, urls: Sequence[str]) -> str:
        endpoints = self._router.endpoints.of(self._route.rule.destination)
        route = self._router.route_among(
            self._request, self._route, [each for each in endpoints if each.url in urls]
        )
        self._end(route)
        return route.endpoint.url

    def refuse(self, error: ApiError) -> None:
        may_overflow = error.status == 429 and self._route.rule.overflow_after_seconds is not None
        if self._outcome and not self._outcome.done() and not (may_overflow and self._overflow()):
            self._outcome.set_exception(error)

    def route_again(self) -> None:
        self._end(None)

    async def _wait(self, ticket: Ticket, event: Queued) -> Route | None:
        queues, request, route = self._state.queues, self._request, self._route
        queue = queues.destinations[ticket.destination]
        size, key = sum(map(len, request.fields.values())), request.head.key.id
        queues.queued_bytes.take(key, size, queue.retry_after(ticket))
        ticket.has_cache = 2 * route.held_tokens > request.prompt.tokens
        ticket.excluded, ticket.wake_seconds = self._excluded(), self._wake_seconds
        event = structs.replace(
            event, has_cache=ticket.has_cache, excluded=ticket.excluded, waited_seconds=self.seconds
        )
        outcome = self._outcome = asyncio.Future[Route | None]()
        is_held = False
        try:
            queues.wait(ticket, self, event)
            is_held = not outcome.done()  # a warm turn, for one, passes those that wait
            if route.rule.overflow_after_seconds is not None:
                await asyncio.wait([outcome], timeout=route.rule.overflow_after_seconds)
                while not outcome.done():
                    if self._overflow():
                        queues.leave(ticket)
                    else:
                        await asyncio.wait([outcome], timeout=1.0)  # a fallback may come up
            return await outcome
        finally:
            if is_held:
                self.seconds = time.monotonic() - ticket.arrived_at
            self._outcome = None
            del outcome, self._eligible  # both may refer back to this frame or object
            queues.queued_bytes.give_back(key, size)

    def _excluded(self) -> tuple[str, ...]:
        """The destination's endpoints that lack the model, or have already failed this request."""
        endpoints, route = self._router.endpoints, self._route
        model = route.rule.upstream_model or self._request.model
        serving = endpoints.serving(route.rule.destination, model)
        return tuple(
            each.url
            for each in endpoints.of(route.rule.destination)
            if each is not route.endpoint and not (each in serving and self._eligible(each))
        )

    def _overflow(self) -> bool:
        """Ends the wait if a rule of a later priority has an endpoint that is up."""
        later = [rule for rule in self._rules if rule.priority > self._route.rule.priority]
        route = self._router.route(
            self._request, later, lambda each: each.is_ready and self._eligible(each), ()
        )
        self.wake.rule_to_await(later, route, self.seconds)  # asks a fallback that sleeps to start
        if route:
            self._state.counters.overflows += 1
            self._end(route)
        return route is not None

    def _end(self, route: Route | None) -> None:
        if self._outcome and not self._outcome.done():
            self._outcome.set_result(route)

    def _exceeds(self, route: Route, token_scale: float) -> bool:
        request, rule = self._request, route.rule
        window = route.endpoint.window_of(rule.upstream_model or request.model)
        # Embeddings and completions may hold a list of prompts, whose sum says nothing.
        is_one_prompt = (
            request.api.route == CHAT or bytes(request.fields.get("prompt", b""))[:1] == b'"'
        )
        return bool(window and is_one_prompt and request.prompt.tokens * token_scale > window)
