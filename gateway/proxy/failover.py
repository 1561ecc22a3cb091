"""Routes and sends until an endpoint answers: retries, fallbacks, and a hedge beside a hang."""

import asyncio
import logging

from msgspec import structs

from bus.catalog import Rule
from gateway.endpoints.endpoint import Endpoint
from gateway.errors import ApiError, ClientGone
from gateway.proxy.attempt import Attempt
from gateway.proxy.recorder import AttemptResult, Recorder
from gateway.proxy.router import Router
from gateway.request import ParsedRequest
from gateway.upstream import Unreachable, UpstreamError

MAX_DELIVERIES = 2  # so that a request that crashes engines cannot take them all
MAX_ATTEMPTS = 8  # with those that could not connect

log = logging.getLogger(__name__)


class Failover:
    def __init__(
        self, router: Router, recorder: Recorder, request: ParsedRequest, rules: list[Rule]
    ) -> None:
        """`rules` are in the order in which to try them."""
        self.attempt: Attempt | None = None  # the one that answered, or else the latest
        self._router = router
        self._recorder = recorder
        self._request = request
        self._rules = rules
        self._attempts: list[Attempt] = []
        self._prefill: Attempt | None = None
        self._most_cached: int | None = None
        self._deliveries = 0
        self._error: ApiError | None = None
        self._retry_endpoint: Endpoint | None = None
        self._hedge: asyncio.Task[bool] | None = None
        self._hung_up = False

    async def send(self) -> Attempt:
        """The attempt whose reply has begun. Raises ApiError or ClientGone."""
        while attempt := self._next(last_resort=True) or await self._wait_for_new_endpoint():
            self.attempt = attempt
            if attempt.endpoint.role == "decode" and self._prefill is None:
                await self._prefill_elsewhere(attempt)
            if await self._try(attempt) or (self._hedge and await self._hedge):
                self._abort("another endpoint answered first", but=self.attempt)
                return self.attempt
        if self._hung_up:
            raise ClientGone
        raise self._error or self._no_endpoint("none is registered, ready or undrained")

    def hang_up(self) -> None:
        self._hung_up = True
        self._abort("the client hung up")

    def close(self) -> AttemptResult | None:
        """Ends every attempt. The result is that of `self.attempt`."""
        for attempt in self._attempts:
            attempt.finish()
        if self._hedge:
            self._hedge.cancel()
        self._error = self._hedge = None  # their tracebacks refer back to this object
        return self.attempt.finish() if self.attempt else None

    async def _try(self, attempt: Attempt) -> bool:
        """Whether the reply has begun. A failure is noted, with whether to try elsewhere."""
        try:
            await attempt.send()
        except Unreachable as error:
            self._log(attempt, str(error))
            self._deliveries -= 1
            self._error = self._error or self._no_endpoint(str(error))
        except UpstreamError as error:
            self._log(attempt, str(error))
            if not attempt.aborted:  # the engine may only have closed an idle connection
                self._retry_endpoint = attempt.endpoint
            status = 504 if attempt.aborted else 502
            self._error = ApiError(status, "engine_failed", f"The engine did not answer: {error}.")
        except ApiError as error:
            self._log(attempt, f"it answered {error.status}")  # its words may quote the prompt
            self._error = error
            if error.status < 500 and error.status != 429:
                self._deliveries = MAX_DELIVERIES
        else:
            return True
        attempt.finish()
        return False

    async def _prefill_elsewhere(self, decode: Attempt) -> None:
        """Asks a prefill engine for one token, so that the decode engine can pull the prompt.

        After any failure here, the decode engine prefills for itself.
        """
        route = self._router.route_prefill(self._request, decode.route)
        if route is None:
            return
        prefill = self._prefill = Attempt(
            self._request.prefill_only(),
            route,
            self._recorder,
            on_stall=lambda: prefill.abort("it has stalled"),
        )
        try:
            await prefill.send()
        except (ApiError, Unreachable):
            self._log(prefill, "it refused the prefill")
        except UpstreamError as error:
            self._log(prefill, str(error))
            self._deliveries += 1  # the request may have crashed the engine
        else:
            prefill.whole_reply()
            self._most_cached = prefill.finish().counts.cached or 0
            decode.route = structs.replace(
                decode.route, pull_from=route.endpoint.url, most_cached=self._most_cached
            )
            self._recorder.counters.split_prefills += 1
        finally:
            prefill.finish()

    def _on_stall(self) -> None:
        """A hung engine looks just like one that is very busy, so the first try is left running."""
        if self._hedge is None and (spare := self._next(last_resort=False)):
            self._hedge = asyncio.create_task(self._race(spare))

    async def _race(self, spare: Attempt) -> bool:
        answered = await self._try(spare)
        if answered and not (self.attempt and self.attempt.first_byte_at):
            self.attempt = spare
            self._abort("another endpoint answered first", but=spare)
        return answered

    def _abort(self, cause: str, but: Attempt | None = None) -> None:
        for attempt in (*self._attempts, self._prefill):
            if attempt and attempt is not but:
                attempt.abort(cause)

    async def _wait_for_new_endpoint(self) -> Attempt | None:
        """In a rolling restart, waits briefly for the replacement endpoint, then retries there."""
        if not (self.attempt and self._may_try()):
            return None
        await self._router.endpoints.wait_for_loading_engine(self.attempt.route.rule.destination)
        return self._next(last_resort=False)

    def _may_try(self) -> bool:
        exhausted = self._deliveries >= MAX_DELIVERIES or len(self._attempts) >= MAX_ATTEMPTS
        return not (exhausted or self._hung_up)

    def _next(self, last_resort: bool) -> Attempt | None:
        if not self._may_try():
            return None
        request, rules, router = self._request, self._rules, self._router
        tried = [attempt.endpoint for attempt in self._attempts]
        route = router.route(request, rules, lambda it: it.health.up and it not in tried, tried)
        if not route and last_resort:
            # An endpoint's health may be out of date, and trying it costs less than refusing.
            again, self._retry_endpoint = self._retry_endpoint, None
            route = router.route(request, rules, lambda it: it is again or it not in tried, tried)
        if not route:
            return None
        if self._most_cached is not None:
            route = structs.replace(route, most_cached=self._most_cached)
        self._deliveries += 1
        self._recorder.counters.retries += bool(tried)
        self._attempts.append(Attempt(request, route, self._recorder, self._on_stall))
        return self._attempts[-1]

    def _log(self, attempt: Attempt, cause: str) -> None:
        fields = {"request_id": self._request.head.request_id, "endpoint": attempt.endpoint.url}
        log.info("A try failed: %s.", cause, extra=fields)

    def _no_endpoint(self, cause: str) -> ApiError:
        message = f"No endpoint for `{self._request.model}` is up: {cause}. Try again soon."
        return ApiError(503, "no_endpoint", message, retry_after=1)
