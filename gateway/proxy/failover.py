"""Finds an endpoint that will answer: fallbacks, retries, and a second try beside a hang."""

import asyncio
import logging
import time
from collections.abc import Callable

from bus.catalog import Rule
from gateway.endpoints.endpoint import Endpoint
from gateway.errors import ApiError, BadRequest, ClientGone
from gateway.proxy.attempt import Attempt
from gateway.proxy.selection import select
from gateway.proxy.split_prefill import prefill_for
from gateway.proxy.upstream_body import steering_fields
from gateway.request import ParsedRequest
from gateway.routing.rules import in_order
from gateway.state import GatewayState
from gateway.upstream import Unreachable, UpstreamError
from gateway.upstream.token_counts import reported_in

MAX_DELIVERIES = 2  # so that a request that crashes engines cannot take them all
MAX_ATTEMPTS = 8  # with those that could not connect

log = logging.getLogger(__name__)


class Failover:
    def __init__(self, state: GatewayState, job: ParsedRequest, rules: list[Rule]) -> None:
        self.attempt: Attempt | None = None  # the one that answered, or else the latest
        self._state = state
        self._job = job
        self.rules = in_order(_permitting(state, job, rules), job.conversation)
        self._attempts: list[Attempt] = []
        self._prefill: Attempt | None = None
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
        while attempt := self._next(last_resort=True) or await self._next_newcomer():
            self.attempt = attempt
            if attempt.endpoint.role == "decode" and self._prefill is None:
                await self._prefill_apart(attempt)
            body = await self._try(attempt)
            if body is None and self._hedge:
                body = await self._hedge
            if body is not None:
                self._abort("another endpoint answered first", but=self.attempt)
                return body
        if self._hung_up:
            raise ClientGone
        raise self._error or _no_endpoint(self._job.model, "none is registered, ready or undrained")

    def hang_up(self) -> None:
        self._hung_up = True
        self._abort("the client hung up")

    def close(self) -> None:
        for attempt in self._attempts:
            attempt.settle()
        if self._hedge:
            self._hedge.cancel()
        self._error = self._hedge = None  # their tracebacks lead back here

    async def _try(self, attempt: Attempt) -> bytes | None:
        """None if it failed, having noted why, and whether another may be tried."""
        try:
            return await attempt.begin()
        except Unreachable as error:
            self._log(attempt, str(error))
            self._deliveries -= 1
            self._error = self._error or _no_endpoint(self._job.model, str(error))
        except UpstreamError as error:
            self._log(attempt, str(error))
            if not attempt.aborted:  # it may only have closed an idle connection as that was used
                self._worth_repeating = attempt.endpoint
            status = 504 if attempt.aborted else 502
            self._error = ApiError(status, "engine_failed", f"The engine did not answer: {error}.")
        except ApiError as error:
            self._log(attempt, f"it answered {error.status}")  # its words may quote the prompt
            self._error = error
            if error.status < 500 and error.status != 429:
                self._deliveries = MAX_DELIVERIES
        attempt.settle()
        return None

    async def _prefill_apart(self, decode: Attempt) -> None:
        """Whatever goes wrong, the decode engine can still prefill for itself."""
        prefill = self._prefill = prefill_for(self._state, self._job, decode)
        if prefill is None:
            return
        try:
            body = await prefill.begin()
        except (ApiError, Unreachable):
            self._log(prefill, "it refused the prefill")
        except UpstreamError as error:
            self._log(prefill, str(error))
            self._deliveries += 1  # the request may have crashed it
        else:
            self._job.most_cached = reported_in(body).counts().cached or 0
            decode.pull_from = prefill.endpoint.url
            self._state.counters.split_prefills += 1
        finally:
            prefill.settle()

    def _log(self, attempt: Attempt, cause: str) -> None:
        fields = {"request_id": self._job.request_id, "endpoint": attempt.endpoint.url}
        log.info("A try failed: %s.", cause, extra=fields)

    def _on_stall(self) -> None:
        """A hung engine looks just like one that is very busy, so the first try is left running."""
        if self._hedge is None and (spare := self._next(last_resort=False)):
            self._hedge = asyncio.create_task(self._race(spare))

    async def _race(self, spare: Attempt) -> bytes | None:
        body = await self._try(spare)
        if body is not None and not (self.attempt and self.attempt.first_byte_at):
            self.attempt = spare
            self._abort("another endpoint answered first", but=spare)
        return body

    def _abort(self, cause: str, but: Attempt | None = None) -> None:
        for attempt in (*self._attempts, self._prefill):
            if attempt and attempt is not but:
                attempt.abort(cause)

    async def _next_newcomer(self) -> Attempt | None:
        """The engine that turned the request away may have been stopped for one that is back."""
        if not (self.attempt and self._may_try()):
            return None
        await self._state.endpoints.await_newcomer(self.attempt.rule.destination)
        return self._next(last_resort=False)

    def _may_try(self) -> bool:
        spent = self._deliveries >= MAX_DELIVERIES or len(self._attempts) >= MAX_ATTEMPTS
        return not (spent or self._hung_up)

    def _next(self, last_resort: bool) -> Attempt | None:
        if not self._may_try():
            return None
        tried = self.tried
        found = self._first(lambda each: each.health.up and each not in tried)
        if not found and last_resort:
            # What is known of health can be stale, and to try costs less than to refuse.
            again, self._worth_repeating = self._worth_repeating, None
            found = self._first(lambda each: each is again or each not in tried)
        if not found:
            return None
        rule, endpoints = found
        state, job = self._state, self._job
        chain = job.chain(rule.upstream_model or rule.model_alias)
        choice = select(state, job, chain, endpoints, time.time())
        self._deliveries += 1
        state.counters.retries += bool(tried)
        self._attempts.append(Attempt(state, job, rule, chain, choice, self._on_stall))
        return self._attempts[-1]

    def _first(self, fits: Callable[[Endpoint], bool]) -> tuple[Rule, list[Endpoint]] | None:
        only = self._job.only_endpoint
        for rule in self.rules:
            if fitting := [
                each
                for each in self._state.endpoints.of(rule.destination)
                if (each.url == only if only else not each.draining) and fits(each)
            ]:
                return rule, [each for each in fitting if each.role != "prefill"] or fitting
        return None


def _permitting(state: GatewayState, job: ParsedRequest, rules: list[Rule]) -> list[Rule]:
    """The rules whose destinations allow the steering fields that this request has."""
    for name in steering_fields(job.fields):
        allowing = {
            each.name for each in state.destinations.values() if name in each.allowed_fields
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
