"""The wake stage: holds a request whose rule leads to a sleeping deployment, until that is up."""

import asyncio
import time
from collections.abc import Sequence
from math import inf

from bus.catalog import Rule
from gateway.errors import ApiError
from gateway.proxy.router import Route
from gateway.request import ParsedRequest
from gateway.state import GatewayState
from gateway.waiting.queues import stopping
from gateway.waiting.sleep import Held

RETRY_AFTER_SECONDS = 5
_FALLBACK_POLL_SECONDS = 1.0  # once it may overflow: a fallback may come up


class Wake:
    """One request's wait for sleeping deployments."""

    destination = ""  # the last that it waited for, or found failed
    has_failed = False  # one of them could not start
    has_overflowed = False  # the last `rule_to_await` passed over one that is waking
    _held: Held | None = None

    def __init__(self, state: GatewayState, request: ParsedRequest) -> None:
        self._state = state
        self._request = request

    def rule_to_await(
        self, rules: Sequence[Rule], route: Route | None, waited: float
    ) -> Rule | None:
        """The first rule before `route`'s that is worth a wait. None: go by `route`.

        A deployment that is passed over is still asked to start, for the requests to come.
        """
        sleeping, request = self._state.sleeping, self._request
        if request.only_endpoint or not sleeping.may_sleep:
            return None
        last_resort, self.has_overflowed = None, False
        for rule in rules[: rules.index(route.rule)] if route else rules:
            state = sleeping.state(rule.destination)
            if state == "awake":
                continue
            sleeping.wake(rule.destination)
            if state == "wakes" and waited < self._patience(rule):
                return rule
            if state == "failed":
                self.destination, self.has_failed = rule.destination, True
            else:
                last_resort = last_resort or rule
                self.has_overflowed |= state == "wakes"
        return None if route else last_resort

    async def wait(self, rule: Rule, waited: float) -> None:
        """Returns when the request should be routed again. Raises ApiError."""
        state, request = self._state, self._request
        self.destination = rule.destination
        limit = self._max_queue_seconds(rule)
        if state.queues.is_stopping:
            raise stopping()
        if waited >= limit:
            message = (
                f"The model `{request.model}` was asleep, and has not woken within {limit:g} s. "
                "It is still starting. Try again later."
            )
            raise ApiError(429, "queue_timeout", message, retry_after=RETRY_AFTER_SECONDS)
        seconds = min(self._patience(rule), limit) - waited
        size, key = sum(map(len, request.fields.values())), request.head.key
        state.queues.queued_bytes.take(key.id, size, RETRY_AFTER_SECONDS)
        held = self._held = Held(request.flow.priority, time.monotonic() - waited, asyncio.Future())
        state.sleeping.held[rule.destination].add(held)
        try:
            await asyncio.wait(
                [held.released], timeout=seconds if seconds > 0 else _FALLBACK_POLL_SECONDS
            )
        finally:
            self._held = None
            state.sleeping.held[rule.destination].discard(held)
            state.queues.queued_bytes.give_back(key.id, size)

    def hang_up(self) -> None:
        if self._held and not self._held.released.done():
            self._state.sleeping.held[self.destination].discard(self._held)
            self._held.released.set_result(None)

    def error(self) -> ApiError | None:
        """The cause stays in the console, since it may name the worker's files."""
        if not self.has_failed:
            return None
        message = (
            f"The model `{self._request.model}` could not be woken: its engine failed to start. "
            "The deployment's page in the console has the cause."
        )
        return ApiError(503, "wake_failed", message, retry_after=RETRY_AFTER_SECONDS)

    def _patience(self, rule: Rule) -> float:
        """The wait after which it goes to a fallback, if there is one."""
        if rule.overflow_after_seconds is None:
            return inf
        return min(rule.overflow_after_seconds, self._max_queue_seconds(rule))

    def _max_queue_seconds(self, rule: Rule) -> float:
        return self._request.head.routing_table.destination(rule.destination).max_queue_seconds
