"""Finds an endpoint that will answer: fallbacks, retries, and a second try beside a hang."""

import asyncio
import time
from collections.abc import Callable

from bus.catalog import Rule
from gateway.attempt import Attempt
from gateway.endpoint import Endpoint
from gateway.errors import ApiError, BadRequest, ClientGone
from gateway.injection import steering_fields
from gateway.job import Job
from gateway.replica import Replica
from gateway.rules import in_order
from gateway.selection import select
from gateway.upstream import Unreachable, UpstreamError

MAX_DELIVERIES = 2  # so that a request that crashes engines cannot take them all
MAX_ATTEMPTS = 8  # with those that could not connect


class Dispatch:
    def __init__(self, replica: Replica, job: Job, rules: list[Rule]) -> None:
        self.attempt: Attempt | None = None  # the one that answered, or else the latest
        self._replica = replica
        self._job = job
        self.rules = in_order(_permitting(replica, job, rules), job.conversation)
        self._attempts: list[Attempt] = []
        self._deliveries = 0
        self._error: ApiError | None = None
        self._worth_repeating: Endpoint | None = None
        self._hedge: asyncio.Task[bytes | None] | None = None
        self._hung_up = False

    @property
    def tried(self) -> list[Endpoint]:
        return [attempt.endpoint for attempt in self._attempts]

    async def begin(self) -> bytes:
        """The reply of `self.attempt`, whole or its first bytes. Raises ApiError or ClientGone."""
        while attempt := self._next(last_resort=True):
            self.attempt = attempt
            body = await self._try(attempt)
            if body is None and self._hedge:
                body = await self._hedge
            if body is not None:
                self._abort_others("another endpoint answered first")
                return body
        if self._hung_up:
            raise ClientGone
        raise self._error or _no_endpoint(self._job.model, "none is registered, ready or undrained")

    def hang_up(self) -> None:
        self._hung_up = True
        for attempt in self._attempts:
            attempt.abort("the client hung up")

    def close(self) -> None:
        for attempt in self._attempts:
            attempt.settle()
        if self._hedge:
            self._hedge.cancel()

    async def _try(self, attempt: Attempt) -> bytes | None:
        """None if it failed, having noted why, and whether another may be tried."""
        try:
            return await attempt.begin()
        except Unreachable as error:
            self._deliveries -= 1
            self._error = self._error or _no_endpoint(self._job.model, str(error))
        except UpstreamError as error:
            if not attempt.aborted:  # it may only have closed an idle connection as that was used
                self._worth_repeating = attempt.endpoint
            self._error = ApiError(502, "engine_failed", f"The engine did not answer: {error}.")
        except ApiError as error:
            self._error = error
            if error.status < 500 and error.status != 429:
                self._deliveries = MAX_DELIVERIES
        attempt.settle()
        return None

    def _on_stall(self) -> None:
        """A hung engine looks just like one that is very busy, so the first try is left running."""
        if self._hedge is None and (spare := self._next(last_resort=False)):
            self._hedge = asyncio.create_task(self._race(spare))

    async def _race(self, spare: Attempt) -> bytes | None:
        body = await self._try(spare)
        if body is not None and not (self.attempt and self.attempt.first_byte_at):
            self.attempt = spare
            self._abort_others("another endpoint answered first")
        return body

    def _abort_others(self, cause: str) -> None:
        for attempt in self._attempts:
            if attempt is not self.attempt:
                attempt.abort(cause)

    def _next(self, last_resort: bool) -> Attempt | None:
        spent = self._deliveries >= MAX_DELIVERIES or len(self._attempts) >= MAX_ATTEMPTS
        if spent or self._hung_up:
            return None
        tried = self.tried
        choice = self._first(lambda each: each.health.up and each not in tried)
        if not choice and last_resort:
            # What is known of health can be stale, and to try costs less than to refuse.
            again, self._worth_repeating = self._worth_repeating, None
            choice = self._first(lambda each: each is again or each not in tried)
        if not choice:
            return None
        rule, endpoints = choice
        replica, job = self._replica, self._job
        chain = job.chain(rule.upstream_model or rule.model_alias)
        endpoint, own_tokens = select(replica, job, chain, endpoints, time.time())
        self._deliveries += 1
        self._attempts.append(
            Attempt(replica, job, rule, chain, endpoint, own_tokens, self._on_stall)
        )
        return self._attempts[-1]

    def _first(self, fits: Callable[[Endpoint], bool]) -> tuple[Rule, list[Endpoint]] | None:
        for rule in self.rules:
            endpoints = self._replica.endpoints.of(rule.destination)
            if fitting := [each for each in endpoints if not each.draining and fits(each)]:
                return rule, fitting
        return None


def _permitting(replica: Replica, job: Job, rules: list[Rule]) -> list[Rule]:
    """The rules whose destinations allow the steering fields that this request has."""
    for name in steering_fields(job.fields):
        allowing = {
            each.name for each in replica.destinations.values() if name in each.allowed_fields
        }
        rules = [rule for rule in rules if rule.destination in allowing]
        if not rules:
            raise BadRequest(
                f"`{name}` steers the engine's internals and is not allowed. Remove it, or ask "
                "for it to be added to the destination's allowed_fields.",
                name,
            )
    return rules


def _no_endpoint(model: str, cause: str) -> ApiError:
    message = f"No endpoint for `{model}` is up: {cause}. Try again soon."
    return ApiError(503, "no_endpoint", message, retry_after=1)
